"""Llama 1 to 3, and the models that share its architecture name, such as SmolLM2."""

from typing import Any

from torch import Tensor, nn

from tritium import register_model
from tritium.layers import Attention, Cache, Context, Decoder, GatedMLP, Kernels, Rotary


class PreNormLayer(nn.Module):
    """Each norm adds the block before it to the residual stream, so the carry is (last block's output, stream)."""

    def __init__(self, norms: list[nn.Module], attention: Attention, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = norms
        self.self_attn, self.mlp = attention, mlp

    def forward(self, hidden: Tensor, residual: Tensor, context: Context, cache: Cache) -> tuple[Tensor, Tensor]:
        hidden, residual = self.input_layernorm(hidden, residual)
        hidden, residual = self.post_attention_layernorm(self.self_attn(hidden, context, cache), residual)
        return self.mlp(hidden, context), residual


class PreNormDecoder(Decoder):
    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        norms = [self.make_norm(config, kernels, config.hidden_size) for _ in range(2)]
        return PreNormLayer(norms, self.make_attention(config, kernels, index), self.make_mlp(config, kernels, index))

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        return Attention(config, kernels)

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        return GatedMLP(kernels, config.hidden_size, config.intermediate_size, config.hidden_act)


@register_model("LlamaForCausalLM")
class Llama(PreNormDecoder):
    model_type = "llama"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        bias = config.attention_bias
        return Attention(config, kernels, rotary=Rotary(interleaved=False), qkv_bias=bias, out_bias=bias)

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        return GatedMLP(kernels, config.hidden_size, config.intermediate_size, config.hidden_act, bias=config.mlp_bias)
