"""Qwen2, Qwen2.5 and Qwen3: Llama with biased or normalised queries and keys."""

from typing import Any

from torch import nn

from tritium.kernels.dispatch import Kernels
from tritium.models.decoder import Decoder
from tritium.models.llama import LlamaLayer
from tritium.models.registry import register_model


@register_model("Qwen2ForCausalLM")
class Qwen2(Decoder):
    def make_layer(self, config: Any, kernels: Kernels) -> nn.Module:
        return LlamaLayer(config, kernels, qkv_bias=True)


@register_model("Qwen3ForCausalLM")
class Qwen3(Decoder):
    def make_layer(self, config: Any, kernels: Kernels) -> nn.Module:
        bias = config.attention_bias
        return LlamaLayer(config, kernels, qkv_bias=bias, out_bias=bias, qk_norm_eps=config.rms_norm_eps)
