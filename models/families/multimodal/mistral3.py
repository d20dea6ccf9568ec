"""Mistral 3: Mistral Small 3.1 and 3.2, Ministral 3 and Devstral Small 2."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritium import InputError, register_model
from tritium.layers import Multimodal
from tritium.models.families.dense.mistral import Ministral3
from tritium.models.multimodal.pixtral_processor import PixtralProcessor


@register_model("Mistral3ForConditionalGeneration")
class Mistral3(Multimodal, Ministral3):
    """Mistral or Ministral 3 behind Pixtral's vision encoder, which reads an image whole, in its own proportions."""

    model_type = "mistral3"
    towers = ("vision_tower", "multi_modal_projector")
    processor = PixtralProcessor
    renames = {r"^language_model\.(model\.)?": ""}
    vision_tower: nn.Module
    multi_modal_projector: nn.Module

    @classmethod
    def text_config(cls, config: Any) -> Any:
        """Return the config's text part. Mistral is Ministral 3 without a temperature, and any other is refused."""
        text_type = config.text_config.model_type
        if text_type not in ("mistral", "ministral3"):
            raise InputError(f"its language model is {text_type!r}; only 'mistral' and 'ministral3' are supported")
        return super().text_config(config)

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        """Return the embeddings [tokens, hidden] of one image [1, channels, height, width], row by row."""
        pixels = inputs["pixel_values"]
        sizes = [tuple(pixels.shape[2:])]
        layers = self.config.vision_feature_layer
        outputs = self.vision_tower(pixels, image_sizes=sizes, output_hidden_states=layers != -1)
        if layers == -1:
            patches = outputs.last_hidden_state
        elif isinstance(layers, int):
            patches = outputs.hidden_states[layers]
        else:
            patches = torch.cat([outputs.hidden_states[layer] for layer in layers], -1)
        return [self.multi_modal_projector(patches[0], sizes)]
