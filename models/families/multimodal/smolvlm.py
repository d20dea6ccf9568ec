"""SmolVLM and Idefics 3."""

from collections.abc import Sequence

from einops import rearrange
from torch import Tensor, nn

from tritium import register_model
from tritium.layers import Multimodal
from tritium.models.families.dense.llama import Llama
from tritium.models.multimodal.processors import Idefics3Processor


@register_model("Idefics3ForConditionalGeneration")
class Idefics3(Multimodal, Llama):
    """Idefics 3: Llama behind a vision encoder that reads an image as square tiles."""

    model_type = "idefics3"
    text_type = "llama"
    towers = ("vision_model", "connector")
    processor = Idefics3Processor
    renames = {r"^text_model\.": ""}
    vision_model: nn.Module
    connector: nn.Module

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        """Return the embeddings [tokens, hidden] of a batch of tiles."""
        patch_size = self.config.vision_config.patch_size
        # [tiles, rows, columns, patch_size, patch_size]. Pixels past the last whole patch belong to none.
        pixel_mask = inputs["pixel_attention_mask"].unfold(1, patch_size, patch_size).unfold(2, patch_size, patch_size)
        patch_mask = pixel_mask.any((-1, -2))
        outputs = self.vision_model(pixel_values=inputs["pixel_values"], patch_attention_mask=patch_mask)
        features = self.connector(outputs.last_hidden_state)
        return [rearrange(features, "tiles tokens hidden -> (tiles tokens) hidden")]


@register_model("SmolVLMForConditionalGeneration")
class SmolVLM(Idefics3):
    """SmolVLM, which has the architecture of Idefics 3."""

    model_type = "smolvlm"
