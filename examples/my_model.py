"""A model in a file of your own: Granite, which is Llama with four multipliers.

tritium verify M --plugin examples/my_model.py --tiny
"""

from typing import Any

from torch import Tensor, nn

import tritium
from tritium.layers import Attention, Cache, Context, Decoder, GatedMLP, Kernels, RMSNorm, Step


class GraniteLayer(nn.Module):
    """One decoder layer. Its modules have the same names as in the checkpoint."""

    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__()
        hidden = config.hidden_size
        bias = config.attention_bias
        self.input_layernorm = RMSNorm(kernels, hidden, config.rms_norm_eps)
        self.self_attn = Attention(config, kernels, qkv_bias=bias, out_bias=bias, scale=config.attention_multiplier)
        self.post_attention_layernorm = RMSNorm(kernels, hidden, config.rms_norm_eps)
        self.mlp = GatedMLP(kernels, hidden, config.intermediate_size, config.hidden_act, bias=config.mlp_bias)
        self.multiplier = config.residual_multiplier

    def forward(self, hidden: Tensor, residual: Tensor, context: Context, cache: Cache) -> tuple[Tensor, Tensor]:
        """Run the layer. `hidden` and `residual` are [tokens, hidden], and their sum is the residual stream."""
        hidden, residual = self.input_layernorm(hidden, residual)
        hidden = self.self_attn(hidden, context, cache) * self.multiplier
        hidden, residual = self.post_attention_layernorm(hidden, residual)
        return self.mlp(hidden) * self.multiplier, residual


@tritium.register_model("GraniteForCausalLM")
class Granite(Decoder):
    """Llama, with multipliers on the embeddings, the attention scores, each block's output and the logits."""

    def build(self, config: Any, kernels: Kernels) -> None:
        """Build the embedding and the final norm, and read their multipliers."""
        super().build(config, kernels)
        self.multiplier = config.embedding_multiplier
        self.logit_scale = 1 / config.logits_scaling

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build layer `index`."""
        return GraniteLayer(config, kernels)

    def embed(self, step: Step) -> tuple[Tensor, ...]:
        """Return the first layer's input, with the embeddings scaled."""
        hidden, residual = super().embed(step)
        return hidden * self.multiplier, residual
