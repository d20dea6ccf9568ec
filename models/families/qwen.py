"""Qwen2, Qwen2.5, Qwen3 and Qwen3-MoE: Llama with biased or normalised queries and keys."""

from functools import partial
from typing import Any

from torch import nn

from tritium import register_model
from tritium.layers import Attention, Experts, Kernels, MoE, layer_window
from tritium.models.families.llama import PreNormDecoder


@register_model("Qwen2ForCausalLM")
class Qwen2(PreNormDecoder):
    model_type = "qwen2"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        return Attention(config, kernels, qkv_bias=True, window=layer_window(config, index))


@register_model("Qwen3ForCausalLM")
class Qwen3(PreNormDecoder):
    model_type = "qwen3"

    def window(self, config: Any, index: int) -> int | None:
        return layer_window(config, index)

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        bias, norm = config.attention_bias, partial(self.make_norm, config, kernels)
        return Attention(config, kernels, qkv_bias=bias, out_bias=bias, qk_norm=norm, window=self.window(config, index))


@register_model("Qwen3MoeForCausalLM")
class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"

    def window(self, config: Any, index: int) -> int | None:
        return config.sliding_window

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
            return super().make_mlp(config, kernels, index)
        experts = Experts(
            kernels, config.num_experts, config.hidden_size, config.moe_intermediate_size, config.hidden_act
        )
        return MoE(kernels, experts, config.num_experts_per_tok, normalise=config.norm_topk_prob)
