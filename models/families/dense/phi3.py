"""Phi-3 and Phi-4."""

from typing import Any

from torch import nn

from tritium import register_model
from tritium.layers import Attention, GatedMLP, Kernels, Rotary
from tritium.models.families.dense.llama import PreNormDecoder


@register_model("Phi3ForCausalLM")
class Phi3(PreNormDecoder):
    """Phi-3: Llama with fused weights in the checkpoint, a partial rotary embedding and LongRoPE."""

    model_type = "phi3"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build attention from one stored `qkv_proj`."""
        return Attention(config, kernels, rotary=Rotary(partial=True), window=config.sliding_window, fused=True)

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a gated MLP from one stored `gate_up_proj`."""
        return GatedMLP(kernels, config.hidden_size, config.intermediate_size, config.hidden_act, fused=True)
