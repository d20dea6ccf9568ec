"""Llama 1 to 3, and the models that share its architecture name, such as SmolLM2."""

from typing import Any

from torch import Tensor, nn

from tritium.kernels.dispatch import Kernels
from tritium.models.decoder import Decoder
from tritium.models.layers import Attention, Cache, Context, GatedMLP, RMSNorm
from tritium.models.registry import register_model


class LlamaLayer(nn.Module):
    def __init__(self, config: Any, kernels: Kernels, *, mlp_bias: bool = False, **attention: Any) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        self.input_layernorm = RMSNorm(kernels, hidden, config.rms_norm_eps)
        self.self_attn = Attention(kernels, hidden, heads, config.num_key_value_heads, head_dim, **attention)
        self.post_attention_layernorm = RMSNorm(kernels, hidden, config.rms_norm_eps)
        self.mlp = GatedMLP(kernels, hidden, config.intermediate_size, config.hidden_act, mlp_bias)

    def forward(self, hidden: Tensor, residual: Tensor, context: Context, cache: Cache) -> tuple[Tensor, Tensor]:
        hidden, residual = self.input_layernorm(hidden, residual)
        hidden, residual = self.post_attention_layernorm(self.self_attn(hidden, context, cache), residual)
        return self.mlp(hidden), residual


@register_model("LlamaForCausalLM")
class Llama(Decoder):
    def make_layer(self, config: Any, kernels: Kernels) -> nn.Module:
        bias = config.attention_bias
        return LlamaLayer(config, kernels, qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)
