"""SmolVLM and Idefics 3: a Llama that sees a picture as square tiles."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritium import register_model
from tritium.models.families.llama import Llama
from tritium.models.multimodal.model import Multimodal
from tritium.models.multimodal.processors import Tiles


@register_model("Idefics3ForConditionalGeneration")
class Idefics3(Multimodal, Llama):
    model_type, text_type, towers, processor = "idefics3", "llama", ("vision_model", "connector"), Tiles
    renames = {r"^text_model\.": ""}
    vision_model: Any
    connector: Any

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        size = self.config.vision_config.patch_size
        patches = inputs["pixel_attention_mask"].unfold(1, size, size).unfold(2, size, size).any((-1, -2))
        hidden = self.vision_model(pixel_values=inputs["pixel_values"], patch_attention_mask=patches).last_hidden_state
        return [self.connector(hidden).flatten(0, 1)]


@register_model("SmolVLMForConditionalGeneration")
class SmolVLM(Idefics3):
    model_type = "smolvlm"
