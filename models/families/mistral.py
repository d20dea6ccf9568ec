"""Mistral, which is Llama with a sliding window, and Mixtral, which adds experts."""

from typing import Any

from torch import nn

from tritium import register_model
from tritium.layers import Attention, Experts, Kernels, MoE
from tritium.models.families.llama import PreNormDecoder


@register_model("MistralForCausalLM", "MinistralForCausalLM")
class Mistral(PreNormDecoder):
    model_type = "mistral"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        # Only Ministral's config has `layer_types`.
        is_full = (getattr(config, "layer_types", None) or [None] * (index + 1))[index] == "full_attention"
        return Attention(config, kernels, window=None if is_full else config.sliding_window)


@register_model("MixtralForCausalLM")
class Mixtral(PreNormDecoder):
    model_type = "mixtral"
    renames = {"block_sparse_moe": "mlp", r"\.w1\.": ".gate_proj.", r"\.w2\.": ".down_proj.", r"\.w3\.": ".up_proj."}

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        return Attention(config, kernels, window=config.sliding_window)

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        sizes = config.num_local_experts, config.hidden_size, config.intermediate_size
        return MoE(kernels, Experts(kernels, *sizes, config.hidden_act), config.num_experts_per_tok, normalise=True)
