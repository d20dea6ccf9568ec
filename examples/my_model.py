"""A model in a file of your own: Granite, which is Llama with four multipliers.

tritium verify M --plugin examples/my_model.py --tiny
"""

from typing import Any

from torch import Tensor, nn

import tritium
from tritium.layers import Attention, Cache, Context, Decoder, GatedMLP, Kernels, RMSNorm, Step


class GraniteLayer(nn.Module):
    """Its modules bear their names in the checkpoint. The residual stream is the sum of `hidden` and `residual`."""

    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__()
        hidden, bias = config.hidden_size, config.attention_bias
        self.input_layernorm = RMSNorm(kernels, hidden, config.rms_norm_eps)
        self.self_attn = Attention(config, kernels, qkv_bias=bias, out_bias=bias, scale=config.attention_multiplier)
        self.post_attention_layernorm = RMSNorm(kernels, hidden, config.rms_norm_eps)
        self.mlp = GatedMLP(kernels, hidden, config.intermediate_size, config.hidden_act, bias=config.mlp_bias)
        self.multiplier = config.residual_multiplier

    def forward(self, hidden: Tensor, residual: Tensor, context: Context, cache: Cache) -> tuple[Tensor, Tensor]:
        hidden, residual = self.input_layernorm(hidden, residual)
        hidden = self.self_attn(hidden, context, cache) * self.multiplier
        hidden, residual = self.post_attention_layernorm(hidden, residual)
        return self.mlp(hidden) * self.multiplier, residual


@tritium.register_model("GraniteForCausalLM")
class Granite(Decoder):
    def build(self, config: Any, kernels: Kernels) -> None:
        super().build(config, kernels)
        self.multiplier, self.logit_scale = config.embedding_multiplier, 1 / config.logits_scaling

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        return GraniteLayer(config, kernels)

    def embed(self, step: Step) -> tuple[Tensor, ...]:
        hidden, residual = super().embed(step)
        return hidden * self.multiplier, residual
