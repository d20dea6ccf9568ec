"""Gemma 3 with pictures, whose tokens all see each other."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from tritium import register_model
from tritium.batch.media import MAX_SPANS
from tritium.layers import Kernels
from tritium.models.families.gemma import Gemma3
from tritium.models.multimodal.model import Multimodal
from tritium.models.multimodal.processors import Squares


@register_model("Gemma3ForConditionalGeneration")
class Gemma3Vision(Multimodal, Gemma3):
    model_type, towers, processor, spans = "gemma3", ("vision_tower", "multi_modal_projector"), Squares, MAX_SPANS
    renames = {r"^language_model\.(model\.)?": "", r"^vision_tower\.vision_model\.": "vision_tower."}
    vision_tower: Any
    multi_modal_projector: Any

    @classmethod
    def two_way_span(cls, config: Any) -> int:
        return config.mm_tokens_per_image

    def build(self, config: Any, kernels: Kernels) -> None:
        super().build(config, kernels)
        self.logit_cap = None  # transformers applies it in the text model alone

    def attention_traits(self, config: Any, kernels: Kernels, index: int) -> dict[str, Any]:
        return super().attention_traits(config, kernels, index) | {"two_way_spans": True}

    def tower(self, base: nn.Module, name: str) -> nn.Module:
        return getattr(tower := base.get_submodule(name), "vision_model", tower)

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        return [self.multi_modal_projector(self.vision_tower(**inputs).last_hidden_state).flatten(0, 1)]
