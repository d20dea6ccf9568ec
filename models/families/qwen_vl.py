"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5: pictures and video at their own size, with positions on three axes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from tritium import register_model
from tritium.batch.media import MAX_SPANS
from tritium.layers import Attention, Kernels, Rotary, TokenInput, layer_window
from tritium.models.families.llama import PreNormDecoder
from tritium.models.families.qwen_hybrids import Qwen35, Qwen35Moe
from tritium.models.multimodal.model import Multimodal
from tritium.models.multimodal.processors import Grids, StampedGrids
from tritium.models.setup import Setup


@register_model("Qwen2VLForConditionalGeneration")
class Qwen2VL(Multimodal, PreNormDecoder):
    model_type, towers, processor, spans = "qwen2_vl", ("visual",), Grids, MAX_SPANS
    renames = {r"^language_model\.": ""}
    visual: Any

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        sections = config.rope_parameters.get("mrope_section", (16, 24, 24))
        rotary = Rotary(axes=tuple(i % 3 for i, size in enumerate(sections) for _ in range(size)))
        return Attention(config, kernels, rotary=rotary, qkv_bias=True, window=layer_window(config, index))

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        return [self.visual(inputs["pixel_values"], grid_thw=inputs["grid"]).pooler_output]


@register_model("Qwen2_5_VLForConditionalGeneration")
class Qwen25VL(Qwen2VL):
    model_type = "qwen2_5_vl"


@register_model("Qwen3VLForConditionalGeneration")
class Qwen3VL(Qwen2VL):
    """Some of the tower's layers give features too, which join the stream after the first text layers."""

    model_type, processor = "qwen3_vl", StampedGrids

    def __init__(self, config: Any, kernels: Kernels, setup: Setup) -> None:
        super().__init__(config, kernels, setup)
        self.added = {i: f"deepstack_{i}" for i in range(self.fed_layers(config))}
        self.inputs += [TokenInput(name, (self.hidden_size,), kernels.dtype) for name in self.added.values()]
        self.features += self.added.values()

    def fed_layers(self, config: Any) -> int:
        return len(config.vision_config.deepstack_visual_indexes)

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        sections, bias = config.rope_parameters.get("mrope_section", (24, 20, 20)), config.attention_bias
        rotary = Rotary(axes=tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in range(config.head_dim // 2)))
        norm = partial(self.make_norm, config, kernels)
        return Attention(config, kernels, rotary=rotary, qkv_bias=bias, out_bias=bias, qk_norm=norm)

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        found = self.visual(inputs["pixel_values"], grid_thw=inputs["grid"])
        return [found.pooler_output, *found.deepstack_features]


@register_model("Qwen3_5ForConditionalGeneration")
class Qwen35VL(Multimodal, Qwen35):
    model_type, towers, processor, spans, ignores = "qwen3_5", ("visual",), StampedGrids, MAX_SPANS, (r"^mtp\.",)
    visual: Any

    def make_rotary(self, config: Any) -> Rotary:
        sections = config.rope_parameters.get("mrope_section", (11, 11, 10))
        rotary = Rotary(partial=True).of(config, config.head_dim)
        return rotary._replace(axes=tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in range(rotary.dim // 2)))

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        return [self.visual(inputs["pixel_values"], grid_thw=inputs["grid"]).pooler_output]


@register_model("Qwen3_5MoeForConditionalGeneration")
class Qwen35MoeVL(Qwen35VL, Qwen35Moe):
    model_type = "qwen3_5_moe"
