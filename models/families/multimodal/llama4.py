"""Llama 4 with images."""

from collections.abc import Sequence
from typing import Any

from einops import rearrange
from torch import Tensor, nn

from tritium import register_model
from tritium.layers import Multimodal
from tritium.models.families.mixtures.llama4 import Llama4
from tritium.models.multimodal.llama4_processor import Llama4Processor


@register_model("Llama4ForConditionalGeneration")
class Llama4Vision(Multimodal, Llama4):
    """Llama 4's text model behind a vision encoder that reads an image as square tiles."""

    model_type = "llama4"
    towers = ("vision_model", "multi_modal_projector")
    processor = Llama4Processor
    renames = {r"^language_model\.(model\.)?": "", **Llama4.renames}
    vision_model: nn.Module
    multi_modal_projector: nn.Module

    def drop_text_layers(self, config: Any) -> None:
        """Shrink the vocabulary too, since transformers builds this model's embedding and head with its towers."""
        super().drop_text_layers(config)
        config.text_config.vocab_size = 1

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        """Return the embeddings [tokens, hidden] of a batch of tiles."""
        patches = self.vision_model(inputs["pixel_values"]).last_hidden_state
        features = self.multi_modal_projector(patches)
        return [rearrange(features, "tiles tokens hidden -> (tiles tokens) hidden")]
