"""Llama 1 to 3, and the models that share its architecture name, such as SmolLM2."""

from typing import Any

from torch import Tensor, nn

from tritium import register_model
from tritium.layers import Attention, Cache, Context, Decoder, GatedMLP, Kernels, Rotary, norm_then


class PreNormLayer(nn.Module):
    """A transformer layer with a norm before its attention and a norm before its MLP.

    Each residual add is fused into the norm that follows it. A layer therefore takes and returns two tensors
    [tokens, hidden]: the output of the latest block, and the residual stream that this output is still to join.
    """

    hands_mlp_to_norm = True

    def __init__(self, norms: list[nn.Module], attention: Attention, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = norms
        self.self_attn = attention
        self.mlp = mlp

    def forward(self, hidden: Tensor, residual: Tensor, context: Context, cache: Cache) -> tuple[Tensor, Tensor]:
        """Return the MLP's output and the residual stream."""
        hidden, residual = norm_then(self.input_layernorm, self.self_attn, hidden, residual, context, cache)
        return norm_then(self.post_attention_layernorm, self.mlp, hidden, residual, context)


class PreNormDecoder(Decoder):
    """A stack of pre-norm layers. A family overrides `make_attention` or `make_mlp` where it differs."""

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build layer `index` from two norms, an attention block and an MLP."""
        norms = [self.make_norm(config, kernels, config.hidden_size) for _ in range(2)]
        attention = self.make_attention(config, kernels, index)
        mlp = self.make_mlp(config, kernels, index)
        return PreNormLayer(norms, attention, mlp)

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build the attention block of layer `index`."""
        return Attention(config, kernels)

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build the MLP, or the mixture of experts, of layer `index`."""
        return GatedMLP(kernels, config.hidden_size, config.intermediate_size, config.hidden_act)


@register_model("LlamaForCausalLM")
class Llama(PreNormDecoder):
    """Llama: rotary attention and a gated MLP, each with biases if the config asks for them."""

    model_type = "llama"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build attention whose rotary embedding pairs the two halves of a head."""
        bias = config.attention_bias
        return Attention(config, kernels, rotary=Rotary(interleaved=False), qkv_bias=bias, out_bias=bias)

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a gated MLP."""
        return GatedMLP(kernels, config.hidden_size, config.intermediate_size, config.hidden_act, bias=config.mlp_bias)
