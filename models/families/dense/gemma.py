"""Gemma 2, and the text model of Gemma 3."""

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
    """A transformer layer with a norm both before and after each of its two blocks."""

    def __init__(self, norms: list[nn.Module], attention: Attention, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = norms[:2]
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norms[2:]
        self.self_attn = attention
        self.mlp = mlp

    def forward(self, hidden: Tensor, residual: Tensor, context: Context, cache: Cache) -> tuple[Tensor, Tensor]:
        """Return the MLP's normalised output and the residual stream, each [tokens, hidden]."""
        hidden, residual = self.input_layernorm(hidden, residual)
        hidden = self.self_attn(hidden, context, cache)
        hidden = self.post_attention_layernorm(hidden)
        hidden, residual = self.pre_feedforward_layernorm(hidden, residual)
        hidden = self.mlp(hidden, context)
        return self.post_feedforward_layernorm(hidden), residual


@register_model("Gemma2ForCausalLM")
class Gemma2(Decoder):
    """Gemma 2: sliding-window layers between full-attention layers, and soft caps on scores and logits."""

    model_type = "gemma2"

    def build(self, config: Any, kernels: Kernels) -> None:
        """Build the embeddings, which are scaled by the square root of their width, and the final norm."""
        if getattr(config, "use_bidirectional_attention", False):
            raise InputError("use_bidirectional_attention is not supported")
        self.embed_tokens = Embedding(kernels, config.vocab_size, config.hidden_size, scale=config.hidden_size**0.5)
        self.norm = self.make_norm(config, kernels, config.hidden_size)
        self.logit_cap = config.final_logit_softcapping

    def make_norm(self, config: Any, kernels: Kernels, width: int) -> RMSNorm:
        """Build an RMSNorm that scales by one plus its stored weight."""
        return RMSNorm(kernels, width, config.rms_norm_eps, offset=1.0)

    def attention_keywords(self, config: Any, kernels: Kernels, index: int) -> dict[str, Any]:
        """Return the arguments of `Attention` that differ between Gemma's versions."""
        return {"soft_cap": config.attn_logit_softcapping}

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build layer `index` from an attention block, a gated MLP and four norms."""
        attention = Attention(
            config,
            kernels,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            scale=config.query_pre_attn_scalar**-0.5,
            window=layer_window(config, index),
            **self.attention_keywords(config, kernels, index),
        )
        mlp = GatedMLP(kernels, config.hidden_size, config.intermediate_size, config.hidden_activation)
        norms: list[nn.Module] = [self.make_norm(config, kernels, config.hidden_size) for _ in range(4)]
        return SandwichLayer(norms, attention, mlp)


@register_model("Gemma3ForCausalLM", "Gemma3TextModel")
class Gemma3(Gemma2):
    """Gemma 3's text model, which normalises queries and keys instead of capping their scores."""

    model_type = "gemma3_text"

    def attention_keywords(self, config: Any, kernels: Kernels, index: int) -> dict[str, Any]:
        """Return the query and key norm, and the rotary embedding of this layer's type."""
        return {
            "rotary": Rotary(layer_type=config.layer_types[index]),
            "qk_norm": partial(self.make_norm, config, kernels),
        }
