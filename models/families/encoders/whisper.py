"""Whisper."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from tritium import register_model
from tritium.layers import MLP, Attention, Cache, Context, Embedding, Kernels, LayerNorm, Step
from tritium.models.layers.attention.standard import CrossAttention
from tritium.models.multimodal.model import EncoderDecoder
from tritium.models.multimodal.processors import WhisperProcessor


class CrossAttentionLayer(nn.Module):
    """A pre-norm decoder layer with three blocks: self-attention, attention to the encoder's output, and an MLP."""

    def __init__(
        self, norms: list[nn.Module], attention: Attention, cross_attention: CrossAttention, mlp: nn.Module
    ) -> None:
        super().__init__()
        self.self_attn_layer_norm, self.encoder_attn_layer_norm, self.final_layer_norm = norms
        self.self_attn = attention
        self.encoder_attn = cross_attention
        self.mlp = mlp

    def forward(
        self, hidden: Tensor, residual: Tensor, context: Context, caches: tuple[Cache, Cache]
    ) -> tuple[Tensor, Tensor]:
        """Return the MLP's output and the residual stream, each [tokens, hidden]."""
        self_cache, encoder_cache = caches
        hidden, residual = self.self_attn_layer_norm(hidden, residual)
        hidden = self.self_attn(hidden, context, self_cache)
        hidden, residual = self.encoder_attn_layer_norm(hidden, residual)
        hidden = self.encoder_attn(hidden, context, encoder_cache)
        hidden, residual = self.final_layer_norm(hidden, residual)
        return self.mlp(hidden, context), residual


@register_model("WhisperForConditionalGeneration")
class Whisper(EncoderDecoder):
    """Whisper: a decoder with learned positions, which attends to the encoding of 30 seconds of audio."""

    model_type = "whisper"
    towers = ("encoder",)
    processor = WhisperProcessor
    renames = {
        r"^decoder\.layer_norm": "norm",
        r"^(decoder\..*)out_proj": r"\1o_proj",
        r"^(decoder\..*)fc1": r"\1mlp.up_proj",
        r"^(decoder\..*)fc2": r"\1mlp.down_proj",
        r"^decoder\.": "",
        r"^proj_out": "lm_head",
    }
    encoder: nn.Module

    @classmethod
    def text_config(cls, config: Any) -> Any:
        """Return a copy of the config with the decoder's sizes under the usual names, which mean the encoder's."""
        decoder_config = copy.copy(config)
        decoder_config.num_hidden_layers = config.decoder_layers
        decoder_config.num_attention_heads = config.decoder_attention_heads
        return decoder_config

    @classmethod
    def longest(cls, config: Any) -> int:
        """Return the most tokens that the decoder takes."""
        return config.max_target_positions

    @classmethod
    def longest_source(cls, config: Any) -> int:
        """Return the number of positions in the encoder's output."""
        return config.max_source_positions

    def drop_text_layers(self, config: Any) -> None:
        """Change the config so that transformers builds no decoder layers."""
        config.decoder_layers = 0

    def build(self, config: Any, kernels: Kernels) -> None:
        """Also build the table of position embeddings."""
        super().build(config, kernels)
        self.embed_positions = Embedding(kernels, config.max_target_positions, config.hidden_size)

    def embed(self, step: Step) -> tuple[Tensor, ...]:
        """Return the token and position embeddings, which the first norm adds."""
        return self.embed_tokens(step.input_ids), self.embed_positions(step.positions[0])

    def make_norm(self, config: Any, kernels: Kernels, width: int) -> LayerNorm:
        """Build a LayerNorm with torch's default epsilon, since the config has none."""
        return LayerNorm(kernels, width, eps=1e-5)

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a decoder layer. Every projection has a bias, except those of the keys."""
        attention = Attention(config, kernels, rotary=None, qkv_bias=True, out_bias=True)
        attention.qkv_proj.unbiased = ("k_proj",)
        mlp = MLP(kernels, config.hidden_size, config.decoder_ffn_dim, config.activation_function, bias=True)
        norms: list[nn.Module] = [self.make_norm(config, kernels, config.hidden_size) for _ in range(3)]
        cross_attention = CrossAttention(config, kernels, bias=True)
        return CrossAttentionLayer(norms, attention, cross_attention, mlp)

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        """Return the encoder's output [positions, hidden] for the mel spectrogram of one window."""
        return [self.encoder(inputs["input_features"]).last_hidden_state[0]]
