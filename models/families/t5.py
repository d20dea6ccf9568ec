"""T5, T5 1.1 and Flan-T5: no positions but a learned bias by distance, which all layers share."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritium import register_model
from tritium.layers import MLP, Attention, GatedMLP, Kernels, RMSNorm, parameter
from tritium.models.families.whisper import CrossLayer
from tritium.models.layers.attention import CrossAttention
from tritium.models.multimodal.model import EncoderDecoder
from tritium.models.weights.slots import Slot

# Nothing in the model bounds either side. It was trained on 512 tokens, and the encoder's scores are quadratic.
_LONGEST = 4096


class DistanceBias(nn.Module):
    """[heads, distances], from the checkpoint's entry for each bucket of distances."""

    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__()
        self.buckets, self.farthest = config.relative_attention_num_buckets, config.relative_attention_max_distance
        self.weight = parameter(kernels, config.num_heads, self.farthest + 1)

    def slots(self, name: str) -> Iterator[Slot]:
        from transformers.models.t5.modeling_t5 import T5Attention

        buckets = T5Attention._relative_position_bucket(
            -torch.arange(self.farthest + 1), False, self.buckets, self.farthest
        )
        yield Slot(f"{name}.weight", self.weight, (self.buckets, len(self.weight)), lambda stored: stored[buckets].t())


@register_model("T5ForConditionalGeneration")
class T5(EncoderDecoder):
    model_type, towers = "t5", ("encoder",)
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
    encoder: Any

    @classmethod
    def text_config(cls, config: Any) -> Any:
        text = copy.copy(config)
        text.num_hidden_layers = config.num_decoder_layers
        return text

    @classmethod
    def longest(cls, config: Any) -> int:
        return _LONGEST

    longest_source = longest

    def drop_layers(self, config: Any) -> None:
        config.num_decoder_layers = 0

    def tower(self, base: nn.Module, name: str) -> nn.Module:
        tower: Any = base.get_submodule(name)
        tower.embed_tokens = None  # it shares ours
        return tower

    def build(self, config: Any, kernels: Kernels) -> None:
        super().build(config, kernels)
        self.distance_bias = DistanceBias(config, kernels)
        self.logit_scale = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0

    def make_norm(self, config: Any, kernels: Kernels, width: int) -> RMSNorm:
        return RMSNorm(kernels, width, config.layer_norm_epsilon)

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        attention = Attention(config, kernels, rotary=None, scale=1.0, distance_bias=self.distance_bias.weight)
        mlp = (GatedMLP if config.is_gated_act else MLP)(kernels, config.d_model, config.d_ff, config.dense_act_fn)
        norms: list[nn.Module] = [self.make_norm(config, kernels, config.d_model) for _ in range(3)]
        return CrossLayer(norms, attention, CrossAttention(config, kernels, scale=1.0), mlp)

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        embeds = self.embed_tokens.forward(inputs["input_ids"][0].int())[None]  # its hooks are for steps
        return [self.encoder(inputs_embeds=embeds).last_hidden_state[0]]
