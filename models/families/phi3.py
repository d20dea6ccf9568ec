"""Phi-3 and Phi-4: Llama with fused weights, partial rotation and LongRoPE."""

from typing import Any

from torch import nn

from tritium import register_model
from tritium.layers import Attention, GatedMLP, Kernels, Rotary
from tritium.models.families.llama import PreNormDecoder


@register_model("Phi3ForCausalLM")
class Phi3(PreNormDecoder):
    model_type = "phi3"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        return Attention(config, kernels, rotary=Rotary(partial=True), window=config.sliding_window, fused=True)

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        return GatedMLP(kernels, config.hidden_size, config.intermediate_size, config.hidden_act, fused=True)
