"""Gemma 2 and Gemma 3's text model: a norm on both sides of each block, and local layers between global ones."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from tritium import InputError, register_model
from tritium.layers import (
    Attention,
    Cache,
    Context,
    Decoder,
    Embedding,
    GatedMLP,
    Kernels,
    RMSNorm,
    Rotary,
    layer_window,
)


class SandwichLayer(nn.Module):
    def __init__(self, norms: list[nn.Module], attention: Attention, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = norms[:2]
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norms[2:]
        self.self_attn, self.mlp = attention, mlp

    def forward(self, hidden: Tensor, residual: Tensor, context: Context, cache: Cache) -> tuple[Tensor, Tensor]:
        hidden, residual = self.input_layernorm(hidden, residual)
        hidden = self.post_attention_layernorm(self.self_attn(hidden, context, cache))
        hidden, residual = self.pre_feedforward_layernorm(hidden, residual)
        return self.post_feedforward_layernorm(self.mlp(hidden)), residual


@register_model("Gemma2ForCausalLM")
class Gemma2(Decoder):
    model_type = "gemma2"

    def build(self, config: Any, kernels: Kernels) -> None:
        if getattr(config, "use_bidirectional_attention", False):
            raise InputError("use_bidirectional_attention is not supported")
        self.embed_tokens = Embedding(kernels, config.vocab_size, config.hidden_size, config.hidden_size**0.5)
        self.norm = self.make_norm(config, kernels, config.hidden_size)
        self.logit_cap = config.final_logit_softcapping

    def make_norm(self, config: Any, kernels: Kernels, width: int) -> RMSNorm:
        return RMSNorm(kernels, width, config.rms_norm_eps, offset=1.0)

    def attention_traits(self, config: Any, kernels: Kernels, index: int) -> dict[str, Any]:
        return {"soft_cap": config.attn_logit_softcapping}

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        attention = Attention(
            config,
            kernels,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            scale=config.query_pre_attn_scalar**-0.5,
            window=layer_window(config, index),
            **self.attention_traits(config, kernels, index),
        )
        mlp = GatedMLP(kernels, config.hidden_size, config.intermediate_size, config.hidden_activation)
        return SandwichLayer([self.make_norm(config, kernels, config.hidden_size) for _ in range(4)], attention, mlp)


@register_model("Gemma3ForCausalLM", "Gemma3TextModel")
class Gemma3(Gemma2):
    model_type = "gemma3_text"

    def attention_traits(self, config: Any, kernels: Kernels, index: int) -> dict[str, Any]:
        rotary = Rotary(layer_type=config.layer_types[index])
        return {"rotary": rotary, "qk_norm": partial(self.make_norm, config, kernels)}
