"""Qwen3-Next and Qwen3.5, in which most layers have a Gated DeltaNet and the others have gated attention."""

from functools import partial
from typing import Any

from torch import nn

from tritium import InputError, register_model
from tritium.layers import Experts, GatedAttention, GatedDeltaNet, Kernels, MoE, RMSNorm, Rotary
from tritium.models.families.dense.llama import PreNormDecoder
from tritium.models.families.hybrids.mamba import MixerLayer


@register_model("Qwen3_5ForCausalLM")
class Qwen35(PreNormDecoder):
    """The text model of Qwen3.5, with dense MLPs."""

    model_type = "qwen3_5_text"
    interleaved = False  # whether the checkpoint stores the DeltaNet's input projections head by head
    renames = {
        r"^language_model\.": "",
        r"\.shared_expert\b": ".shared_experts",
    }
    ignores: tuple[str, ...] = (r"^mtp\.", r"^visual\.")

    def make_norm(self, config: Any, kernels: Kernels, width: int) -> RMSNorm:
        """Build an RMSNorm that scales by one plus its stored weight."""
        return RMSNorm(kernels, width, config.rms_norm_eps, offset=1.0)

    def make_rotary(self, config: Any) -> Rotary:
        """Return the rotary embedding of the attention layers, which covers a part of each head."""
        return Rotary(partial=True)

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build layer `index`, with the token mixer that `layer_types` names."""
        bias = config.attention_bias
        norms = [self.make_norm(config, kernels, config.hidden_size) for _ in range(2)]
        mlp = self.make_mlp(config, kernels, index)
        layer_type = config.layer_types[index]
        if layer_type == "linear_attention":
            delta_net = GatedDeltaNet(config, kernels, interleaved=self.interleaved)
            return MixerLayer(norms, "linear_attn", delta_net, mlp)
        if layer_type != "full_attention":
            raise InputError(f"layer_types has {layer_type!r}, which this family does not")
        attention = GatedAttention(
            config,
            kernels,
            qkv_bias=bias,
            out_bias=bias,
            rotary=self.make_rotary(config),
            qk_norm=partial(self.make_norm, config, kernels),
        )
        return MixerLayer(norms, "self_attn", attention, mlp)


@register_model("Qwen3_5MoeForCausalLM")
class Qwen35Moe(Qwen35):
    """The text model of Qwen3.5, with a mixture of experts in every layer."""

    model_type = "qwen3_5_moe_text"

    def normalises_top_k(self, config: Any) -> bool:
        """Return whether the weights of a token's experts are scaled to sum to one."""
        return True

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a mixture with one shared expert, which has a sigmoid gate of its own."""
        experts = Experts(
            kernels,
            config.num_experts,
            config.hidden_size,
            config.moe_intermediate_size,
            config.hidden_act,
            shared=config.shared_expert_intermediate_size,
        )
        normalise = self.normalises_top_k(config)
        return MoE(kernels, experts, config.num_experts_per_tok, normalise=normalise, shared_gate=True)


@register_model("Qwen3NextForCausalLM")
class Qwen3Next(Qwen35Moe):
    """Qwen3-Next, which has Qwen3.5's blocks in another checkpoint layout, and may mix dense and sparse layers."""

    model_type = "qwen3_next"
    interleaved = True

    def normalises_top_k(self, config: Any) -> bool:
        """Return whether the weights of a token's experts are scaled to sum to one."""
        return config.norm_topk_prob

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a mixture in every `decoder_sparse_step`-th layer but `mlp_only_layers`, else a dense MLP."""
        if config.decoder_sparse_step < 1:
            raise InputError(f"decoder_sparse_step must be at least 1, got {config.decoder_sparse_step}")
        may_have_experts = index not in config.mlp_only_layers and config.num_experts
        if may_have_experts and (index + 1) % config.decoder_sparse_step == 0:
            return super().make_mlp(config, kernels, index)
        return Qwen35.make_mlp(self, config, kernels, index)
