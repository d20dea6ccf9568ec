"""T5, T5 1.1 and Flan-T5."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritium import register_model
from tritium.layers import MLP, Attention, GatedMLP, Kernels, RMSNorm, parameter
from tritium.models.families.encoders.whisper import CrossAttentionLayer
from tritium.models.layers.attention.standard import CrossAttention
from tritium.models.multimodal.model import EncoderDecoder
from tritium.models.weights.slots import Slot

# The limit for both the encoder and the decoder. Nothing in the model bounds either, but it was trained on 512 tokens,
# and the encoder's attention scores take memory that is quadratic in its length.
_MAX_TOKENS = 4096


class DistanceBias(nn.Module):
    """The decoder's relative position bias, as a table [heads, max_distance + 1] with a column for each distance.

    The checkpoint has one entry for each bucket of distances, so loading expands the buckets.
    """

    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__()
        self.num_buckets = config.relative_attention_num_buckets
        self.max_distance = config.relative_attention_max_distance
        self.weight = parameter(kernels, config.num_heads, self.max_distance + 1)

    def slots(self, name: str) -> Iterator[Slot]:
        """Yield the loader's rule (a `Slot`) for filling this table from the stored one [buckets, heads]."""
        from transformers.models.t5.modeling_t5 import T5Attention

        relative_positions = -torch.arange(self.max_distance + 1)
        bucket_ids = T5Attention._relative_position_bucket(
            relative_positions,
            bidirectional=False,
            num_buckets=self.num_buckets,
            max_distance=self.max_distance,
        )
        stored_shape = (self.num_buckets, len(self.weight))
        yield Slot(f"{name}.weight", self.weight, stored_shape, lambda stored: stored[bucket_ids].t())


@register_model("T5ForConditionalGeneration")
class T5(EncoderDecoder):
    """T5: a text encoder-decoder without position embeddings. All layers share one learned bias by distance."""

    model_type = "t5"
    towers = ("encoder",)
    embeds_on_every_stage = True  # the encoder shares the table
    renames = {
        r"^(shared|(en|de)coder\.embed_tokens)\b": "embed_tokens",
        r"^decoder\.final_layer_norm": "norm",
        r"^decoder\..*SelfAttention\.relative_attention_bias": "distance_bias",
        r"^(decoder\..*)\.([qkvo])\b": r"\1.\2_proj",
        r"^(decoder\..*)layer\.0\.SelfAttention": r"\1self_attn",
        r"^(decoder\..*)layer\.1\.EncDecAttention": r"\1encoder_attn",
        r"^(decoder\..*)layer\.2\.DenseReluDense": r"\1mlp",
        r"^(decoder\..*)layer\.0\.layer_norm": r"\1self_attn_layer_norm",
        r"^(decoder\..*)layer\.1\.layer_norm": r"\1encoder_attn_layer_norm",
        r"^(decoder\..*)layer\.2\.layer_norm": r"\1final_layer_norm",
        r"mlp\.wi_0": "mlp.gate_proj",
        r"mlp\.wi(_1)?": "mlp.up_proj",
        r"mlp\.wo": "mlp.down_proj",
        r"^decoder\.block\.": "layers.",
    }
    ignores = (r"encoder_attn\.relative_attention_bias",)
    encoder: nn.Module

    @classmethod
    def text_config(cls, config: Any) -> Any:
        """Return a copy of the config in which `num_hidden_layers` counts the decoder's layers."""
        decoder_config = copy.copy(config)
        decoder_config.num_hidden_layers = config.num_decoder_layers
        return decoder_config

    @classmethod
    def longest(cls, config: Any) -> int:
        """Return the most tokens that the decoder takes."""
        return _MAX_TOKENS

    @classmethod
    def longest_source(cls, config: Any) -> int:
        """Return the most tokens that the encoder takes."""
        return _MAX_TOKENS

    def drop_text_layers(self, config: Any) -> None:
        """Change the config so that transformers builds no decoder layers."""
        config.num_decoder_layers = 0

    def tower(self, base: nn.Module, name: str) -> nn.Module:
        """Return transformers' encoder without its embedding table, since it shares the decoder's."""
        encoder: Any = base.get_submodule(name)
        encoder.embed_tokens = None
        return encoder

    def build(self, config: Any, kernels: Kernels) -> None:
        """Also build the relative position bias, and set the scale of the logits."""
        super().build(config, kernels)
        self.distance_bias = DistanceBias(config, kernels)
        self.logit_scale = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0

    def make_norm(self, config: Any, kernels: Kernels, width: int) -> RMSNorm:
        """Build an RMSNorm, which T5 calls a layer norm."""
        return RMSNorm(kernels, width, config.layer_norm_epsilon)

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a decoder layer. T5 does not scale its attention scores."""
        attention = Attention(config, kernels, rotary=None, scale=1.0, distance_bias=self.distance_bias.weight)
        mlp_class = GatedMLP if config.is_gated_act else MLP
        mlp = mlp_class(kernels, config.d_model, config.d_ff, config.dense_act_fn)
        norms: list[nn.Module] = [self.make_norm(config, kernels, config.d_model) for _ in range(3)]
        cross_attention = CrossAttention(config, kernels, scale=1.0)
        return CrossAttentionLayer(norms, attention, cross_attention, mlp)

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        """Return the encoder's output [tokens, hidden] for one prompt."""
        token_ids = inputs["input_ids"][0].int()
        # Calling `forward` skips the table's hooks, which are meant to see only the decoder's steps.
        embeddings = self.embed_tokens.forward(token_ids)
        return [self.encoder(inputs_embeds=embeddings[None]).last_hidden_state[0]]
