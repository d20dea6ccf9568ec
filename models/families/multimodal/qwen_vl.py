"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Qwen3-VL-MoE and Qwen3.5: images and video at their own resolution.

They use M-RoPE, in which a token has a position on three axes: time, height and width. Each rotary frequency takes
its angle from one of the axes, and the config's `mrope_section` says how many frequencies each axis gets.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from tritium import register_model
from tritium.layers import MAX_SPANS, Attention, Kernels, ModelSetup, Multimodal, Rotary, TokenInput, layer_window
from tritium.models.families.dense.llama import PreNormDecoder
from tritium.models.families.dense.qwen import Qwen3Moe
from tritium.models.families.hybrids.qwen3_next import Qwen35, Qwen35Moe
from tritium.models.multimodal.qwen_vl_processors import Qwen2VLProcessor, Qwen3VLProcessor

_NUM_AXES = 3
_TIME_AXIS = 0


def _consecutive_axes(sections: Sequence[int]) -> tuple[int, ...]:
    """Return each frequency's axis, where every section is one run of frequencies."""
    axes: list[int] = []
    for section, size in enumerate(sections):
        axes += [section % _NUM_AXES] * size
    return tuple(axes)


def _interleaved_axes(sections: Sequence[int], num_frequencies: int) -> tuple[int, ...]:
    """Return each frequency's axis, where the axes alternate. An axis whose section is full yields to time."""
    axes = []
    for frequency in range(num_frequencies):
        index_in_section, axis = divmod(frequency, _NUM_AXES)
        axes.append(axis if index_in_section < sections[axis] else _TIME_AXIS)
    return tuple(axes)


@register_model("Qwen2VLForConditionalGeneration")
class Qwen2VL(Multimodal, PreNormDecoder):
    """Qwen2-VL: Qwen2 with M-RoPE, behind a vision encoder."""

    model_type = "qwen2_vl"
    towers = ("visual",)
    processor = Qwen2VLProcessor
    spans = MAX_SPANS
    renames = {r"^language_model\.": ""}
    visual: nn.Module

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build Qwen2's attention with M-RoPE."""
        sections = config.rope_parameters.get("mrope_section", (16, 24, 24))
        rotary = Rotary(axes=_consecutive_axes(sections))
        return Attention(config, kernels, rotary=rotary, qkv_bias=True, window=layer_window(config, index))

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        """Return the embeddings [tokens, hidden] of an image, or of some frames of a video."""
        return [self.visual(inputs["pixel_values"], grid_thw=inputs["grid"]).pooler_output]


@register_model("Qwen2_5_VLForConditionalGeneration")
class Qwen25VL(Qwen2VL):
    """Qwen2.5-VL, which differs from Qwen2-VL only in its vision encoder."""

    model_type = "qwen2_5_vl"


@register_model("Qwen3VLForConditionalGeneration")
class Qwen3VL(Qwen2VL):
    """Qwen3-VL: Qwen3 with interleaved M-RoPE and DeepStack.

    In DeepStack, some inner layers of the vision encoder give features too. Each such feature is added to the output
    of one of the first text layers.
    """

    model_type = "qwen3_vl"
    processor = Qwen3VLProcessor

    def __init__(self, config: Any, kernels: Kernels, setup: ModelSetup) -> None:
        super().__init__(config, kernels, setup)
        self.added_inputs = {index: f"deepstack_{index}" for index in range(self.num_deepstack_layers(config))}
        for name in self.added_inputs.values():
            self.inputs.append(TokenInput(name, (self.hidden_size,), kernels.dtype))
            self.features.append(name)

    def num_deepstack_layers(self, config: Any) -> int:
        """Return how many of the first text layers get vision features added to their output."""
        return len(config.vision_config.deepstack_visual_indexes)

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build Qwen3's attention with interleaved M-RoPE."""
        sections = config.rope_parameters.get("mrope_section", (24, 20, 20))
        return Attention(
            config,
            kernels,
            rotary=Rotary(axes=_interleaved_axes(sections, config.head_dim // 2)),
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norm=partial(self.make_norm, config, kernels),
        )

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        """Return the embeddings and then the DeepStack features, each [tokens, hidden]."""
        outputs = self.visual(inputs["pixel_values"], grid_thw=inputs["grid"])
        return [outputs.pooler_output, *outputs.deepstack_features]


@register_model("Qwen3VLMoeForConditionalGeneration")
class Qwen3VLMoe(Qwen3VL, Qwen3Moe):
    """Qwen3-VL with the mixtures of experts of Qwen3-MoE."""

    model_type = "qwen3_vl_moe"

    @classmethod
    def text_config(cls, config: Any) -> Any:
        """Return the config's text part, with the two settings that transformers does not take from it.

        Published text parts lack `tie_word_embeddings`, whose default there is true, and have a head of their own.
        """
        text_config = super().text_config(config)
        text_config.tie_word_embeddings = config.tie_word_embeddings
        text_config.norm_topk_prob = True
        return text_config


@register_model("Qwen3_5ForConditionalGeneration")
class Qwen35VL(Multimodal, Qwen35):
    """Qwen3.5 with its vision encoder, and dense MLPs."""

    model_type = "qwen3_5"
    towers = ("visual",)
    processor = Qwen3VLProcessor
    spans = MAX_SPANS
    ignores = (r"^mtp\.",)
    visual: nn.Module

    def make_rotary(self, config: Any) -> Rotary:
        """Return the text model's partial rotary embedding, with interleaved M-RoPE."""
        sections = config.rope_parameters.get("mrope_section", (11, 11, 10))
        rotary = Rotary(partial=True).of(config, config.head_dim)
        return rotary._replace(axes=_interleaved_axes(sections, rotary.dim // 2))

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        """Return the embeddings [tokens, hidden] of an image, or of some frames of a video."""
        return [self.visual(inputs["pixel_values"], grid_thw=inputs["grid"]).pooler_output]


@register_model("Qwen3_5MoeForConditionalGeneration")
class Qwen35MoeVL(Qwen35VL, Qwen35Moe):
    """Qwen3.5 with its vision encoder, and mixtures of experts."""

    model_type = "qwen3_5_moe"
