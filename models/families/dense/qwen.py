"""Qwen2, Qwen2.5, Qwen3 and Qwen3-MoE."""

from functools import partial
from typing import Any

from torch import nn

from tritium import register_model
from tritium.layers import Attention, Experts, Kernels, MoE, layer_window
from tritium.models.families.dense.llama import PreNormDecoder


@register_model("Qwen2ForCausalLM")
class Qwen2(PreNormDecoder):
    """Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

    model_type = "qwen2"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build attention with a QKV bias, and a sliding window if this layer has one."""
        return Attention(config, kernels, qkv_bias=True, window=layer_window(config, index))


@register_model("Qwen3ForCausalLM")
class Qwen3(PreNormDecoder):
    """Qwen3: Llama with a norm on each head's query and key."""

    model_type = "qwen3"

    def window(self, config: Any, index: int) -> int | None:
        """Return the sliding window of layer `index`, or None for full attention."""
        return layer_window(config, index)

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build attention with query and key norms."""
        return Attention(
            config,
            kernels,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norm=partial(self.make_norm, config, kernels),
            window=self.window(config, index),
        )


@register_model("Qwen3MoeForCausalLM")
class Qwen3Moe(Qwen3):
    """Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers."""

    model_type = "qwen3_moe"

    def window(self, config: Any, index: int) -> int | None:
        """Return the sliding window, which is the same in every layer."""
        return config.sliding_window

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a mixture in every `decoder_sparse_step`-th layer but `mlp_only_layers`, else a dense MLP."""
        may_have_experts = index not in config.mlp_only_layers and config.num_experts
        if not may_have_experts or (index + 1) % config.decoder_sparse_step != 0:
            return super().make_mlp(config, kernels, index)
        width = config.moe_intermediate_size
        experts = Experts(kernels, config.num_experts, config.hidden_size, width, config.hidden_act)
        return MoE(kernels, experts, config.num_experts_per_tok, normalise=config.norm_topk_prob)
