"""Prepares an image for Pixtral, the vision encoder of Mistral 3."""

from typing import Any

import transformers
from PIL import Image

from tritium.batch.media import Part
from tritium.errors import InputError
from tritium.models.fallback.transformers_model import quietly
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.files import reading
from tritium.models.multimodal.processors import Processed, StandaloneProcessor


class PixtralProcessor(StandaloneProcessor):
    """Shrinks an image to fit the encoder. In the prompt, a break token follows each row of its tokens but the last."""

    def __init__(self, checkpoint: Checkpoint, config: Any, max_len: int) -> None:
        super().__init__(checkpoint, config, max_len)
        # Checkpoints that were published for Mistral's own library have no settings, and mean the encoder's size.
        settings = {"size": {"longest_edge": config.vision_config.image_size}} | self.image_settings
        with reading(f"the image processor of {checkpoint.name}"), quietly():
            self.image_processor = transformers.PixtralImageProcessorPil.from_dict(settings)

    def placeholder(self, modality: str) -> str:
        """Return the token that marks an image's place, and that also stands for each of its merged patches."""
        return self.settings.get("image_token", "[IMG]")

    def image(self, image: Image.Image) -> Processed:
        """Process an image into one part, since all of its patches attend to each other."""
        merge_size = self.config.spatial_merge_size
        token_side = self.config.vision_config.patch_size * merge_size  # in pixels
        try:
            pixels = self.image_processor([image], patch_size=token_side, return_tensors="pt")["pixel_values"]
        except ValueError as error:
            raise InputError(
                f"the model's processor refuses its {image.width}x{image.height} pixels: {error}"
            ) from None
        num_rows = pixels.shape[2] // token_side
        num_columns = pixels.shape[3] // token_side
        num_tokens = num_rows * num_columns

        row = self.placeholder("image") * num_columns
        break_token = self.settings.get("image_break_token", "[IMG_BREAK]")
        end_token = self.settings.get("image_end_token", "[IMG_END]")
        text = break_token.join([row] * num_rows) + end_token
        return Processed(text, [Part({"pixel_values": pixels}, cost=num_tokens * merge_size**2, tokens=num_tokens)])
