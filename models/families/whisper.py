"""Whisper: a decoder with learned positions that attends to 30 seconds of sound."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from tritium import register_model
from tritium.layers import MLP, Attention, Cache, Context, Embedding, Kernels, LayerNorm, Step
from tritium.models.layers.attention import CrossAttention
from tritium.models.multimodal.model import EncoderDecoder
from tritium.models.multimodal.processors import Windows


class CrossLayer(nn.Module):
    """Self-attention, attention to the encoder and an MLP, each after its norm."""

    def __init__(self, norms: list[nn.Module], attention: Attention, cross: CrossAttention, mlp: nn.Module) -> None:
        super().__init__()
        self.self_attn_layer_norm, self.encoder_attn_layer_norm, self.final_layer_norm = norms
        self.self_attn, self.encoder_attn, self.mlp = attention, cross, mlp

    def forward(
        self, hidden: Tensor, residual: Tensor, context: Context, caches: tuple[Cache, Cache]
    ) -> tuple[Tensor, Tensor]:
        hidden, residual = self.self_attn_layer_norm(hidden, residual)
        hidden, residual = self.encoder_attn_layer_norm(self.self_attn(hidden, context, caches[0]), residual)
        hidden, residual = self.final_layer_norm(self.encoder_attn(hidden, context, caches[1]), residual)
        return self.mlp(hidden), residual


@register_model("WhisperForConditionalGeneration")
class Whisper(EncoderDecoder):
    model_type, towers, processor = "whisper", ("encoder",), Windows
    renames = {
        r"^decoder\.layer_norm": "norm",
        r"^(decoder\..*)out_proj": r"\1o_proj",
        r"^(decoder\..*)fc1": r"\1mlp.up_proj",
        r"^(decoder\..*)fc2": r"\1mlp.down_proj",
        r"^decoder\.": "",
        r"^proj_out": "lm_head",
    }
    encoder: Any

    @classmethod
    def text_config(cls, config: Any) -> Any:
        text = copy.copy(config)  # its usual names stand for the encoder's sizes
        text.num_hidden_layers, text.num_attention_heads = config.decoder_layers, config.decoder_attention_heads
        return text

    @classmethod
    def longest(cls, config: Any) -> int:
        return config.max_target_positions

    @classmethod
    def longest_source(cls, config: Any) -> int:
        return config.max_source_positions

    def drop_layers(self, config: Any) -> None:
        config.decoder_layers = 0

    def build(self, config: Any, kernels: Kernels) -> None:
        super().build(config, kernels)
        self.embed_positions = Embedding(kernels, config.max_target_positions, config.hidden_size)

    def embed(self, step: Step) -> tuple[Tensor, ...]:
        return self.embed_tokens(step.input_ids), self.embed_positions(step.positions[0])

    def make_norm(self, config: Any, kernels: Kernels, width: int) -> LayerNorm:
        return LayerNorm(kernels, width, 1e-5)

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        attention = Attention(config, kernels, rotary=None, qkv_bias=True, out_bias=True)
        attention.qkv_proj.unbiased = ("k_proj",)
        mlp = MLP(kernels, config.hidden_size, config.decoder_ffn_dim, config.activation_function, bias=True)
        norms: list[nn.Module] = [self.make_norm(config, kernels, config.hidden_size) for _ in range(3)]
        return CrossLayer(norms, attention, CrossAttention(config, kernels, bias=True), mlp)

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        return [self.encoder(inputs["input_features"]).last_hidden_state[0]]
