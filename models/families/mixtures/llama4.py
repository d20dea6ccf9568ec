"""Llama 4's text model: Scout and Maverick."""

from functools import partial
from typing import Any

from torch import nn

from tritium import InputError, register_model
from tritium.layers import Attention, Experts, GatedMLP, Kernels, MoE, RMSNorm, Rotary, Temperature
from tritium.models.families.dense.llama import PreNormDecoder


@register_model("Llama4ForCausalLM")
class Llama4(PreNormDecoder):
    """Llama 4: three layers of chunked rotary attention, then one of full attention without positions (NoPE)."""

    model_type = "llama4_text"
    renames = {
        r"\.feed_forward\b": ".mlp",
        r"\.mlp\.router\b": ".mlp.gate",
        r"\.shared_expert\b": ".shared_experts",
    }

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build rotary attention with a weightless QK norm, or NoPE attention with a temperature."""
        layer_type = config.layer_types[index]
        if layer_type not in ("full_attention", "chunked_attention"):
            raise InputError(f"layer_types has {layer_type!r}; Llama 4 has only full and chunked attention")
        chunk = config.attention_chunk_size if layer_type == "chunked_attention" else None
        bias = config.attention_bias
        attention = partial(Attention, config, kernels, chunk=chunk, qkv_bias=bias, out_bias=bias)

        has_rope = config.no_rope_layers[index]  # despite its name, the list has 1 for a layer with RoPE
        if not has_rope:
            temperature = Temperature(config.floor_scale, config.attn_scale, offset=1)
            return attention(rotary=None, temperature=temperature if config.attn_temperature_tuning else None)
        if not config.use_qk_norm:
            return attention(rotary=Rotary(interleaved=True))

        # Llama 4 normalises after the rotation, and `Attention` before it. They are equal if it keeps a head's length.
        rope_type = config.rope_parameters["rope_type"]
        if rope_type in ("yarn", "longrope"):
            raise InputError(f"use_qk_norm is not supported with rope_type={rope_type!r}")
        qk_norm = partial(RMSNorm, kernels, eps=config.rms_norm_eps, float32=True, learned=False)
        return attention(rotary=Rotary(interleaved=True), qk_norm=qk_norm)

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a dense MLP, or a shared expert and routed ones whose input is scaled by the router's sigmoid."""
        if index not in config.moe_layers:
            return GatedMLP(kernels, config.hidden_size, config.intermediate_size_mlp, config.hidden_act)
        width = config.intermediate_size
        count = config.num_local_experts
        experts = Experts(kernels, count, config.hidden_size, width, config.hidden_act, shared=width, scales_input=True)
        return MoE(kernels, experts, config.num_experts_per_tok, score="sigmoid", normalise=False)
