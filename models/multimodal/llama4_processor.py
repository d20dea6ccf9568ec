"""Prepares an image for Llama 4's vision encoder, with the results of transformers' processor.

The image is scaled to fit a *canvas*, a grid of square tiles, and the rest of the canvas is black. The encoder sees
each tile alone. If there are several, it also sees a thumbnail of the whole image.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor

from tritium.batch.media import Part
from tritium.errors import InputError
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.multimodal.processors import Processed, StandaloneProcessor

_DEFAULTS = {
    "max_patches": 16,  # the most tiles of a canvas
    "resize_to_max_canvas": False,
    "resample": Image.Resampling.BILINEAR,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_INTERPOLATIONS = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}


class Canvas(NamedTuple):
    """A grid of tiles."""

    rows: int
    columns: int


class Llama4Processor(StandaloneProcessor):
    """Cuts an image into square tiles."""

    def __init__(self, checkpoint: Checkpoint, config: Any, max_len: int) -> None:
        super().__init__(checkpoint, config, max_len)
        self.image_settings = _DEFAULTS | self.image_settings
        self.tile_side = config.vision_config.image_size
        resample = self.image_settings["resample"]
        if resample not in _INTERPOLATIONS:
            raise InputError(f"the image processor of {checkpoint.name} has resample={resample!r}; it must be 2 or 3")
        self.interpolation = _INTERPOLATIONS[resample]

    def placeholder(self, modality: str) -> str:
        """Return the token that marks an image's place."""
        return "<|image|>"

    def image(self, image: Image.Image) -> Processed:
        """Process an image into one part for each tile, row by row, and one for any thumbnail."""
        pixels = rearrange(torch.from_numpy(np.array(image)), "height width channels -> 1 channels height width")
        canvas = self._choose_canvas(image.height, image.width)
        height, width = self._fitted_size(image.height, image.width, canvas)
        margins = (0, canvas.columns * self.tile_side - width, 0, canvas.rows * self.tile_side - height)
        padded = F.pad(self._resize(pixels, height, width), margins)
        pattern = "1 channels (rows height) (columns width) -> (rows columns) channels height width"
        tiles = rearrange(padded, pattern, rows=canvas.rows, columns=canvas.columns)
        if len(tiles) > 1:
            tiles = torch.cat([tiles, self._resize(pixels, self.tile_side, self.tile_side)])

        vision = self.config.vision_config
        num_patches = (self.tile_side // vision.patch_size) ** 2
        num_tokens = round(num_patches * vision.pixel_shuffle_ratio**2)
        parts = [Part({"pixel_values": tile}, num_patches, num_tokens) for tile in self._normalise(tiles).split(1)]
        return Processed(_prompt_text(canvas, num_tokens), parts)

    def _choose_canvas(self, height: int, width: int) -> Canvas:
        """Return the canvas that enlarges an image least or, if none holds it, shrinks it least.

        Among equals, it is the one with the fewest tiles.
        """
        max_tiles = self.image_settings["max_patches"]
        scales = {}
        for rows in range(1, max_tiles + 1):
            for columns in range(1, max_tiles // rows + 1):
                scales[Canvas(rows, columns)] = min(rows * self.tile_side / height, columns * self.tile_side / width)
        enlarging = [scale for scale in scales.values() if scale >= 1]
        wants_largest = self.image_settings["resize_to_max_canvas"] or not enlarging
        best_scale = max(scales.values()) if wants_largest else min(enlarging)
        return min((canvas for canvas, scale in scales.items() if scale == best_scale), key=math.prod)

    def _fitted_size(self, height: int, width: int, canvas: Canvas) -> tuple[int, int]:
        """Return an image's height and width on its canvas. Usually only one that is smaller than a tile grows."""
        max_height = canvas.rows * self.tile_side
        max_width = canvas.columns * self.tile_side
        if not self.image_settings["resize_to_max_canvas"]:
            max_height = min(max(height, self.tile_side), max_height)
            max_width = min(max(width, self.tile_side), max_width)
        height_scale = max_height / height
        width_scale = max_width / width
        if width_scale < height_scale:
            return min(max(math.floor(height * width_scale), 1), max_height), max_width
        return max_height, min(max(math.floor(width * height_scale), 1), max_width)

    def _resize(self, pixels: Tensor, height: int, width: int) -> Tensor:
        """Resize uint8 pixels [1, channels, height, width] with the kernel that torchvision calls."""
        return F.interpolate(pixels, (height, width), mode=self.interpolation, antialias=True)

    def _normalise(self, tiles: Tensor) -> Tensor:
        """Return uint8 tiles [tiles, channels, height, width] as floats. Meta's code rounds each step to bfloat16."""
        settings = self.image_settings
        dtype = torch.bfloat16 if settings["do_rescale"] and settings["do_normalize"] else torch.float32
        values = tiles.to(dtype)
        if settings["do_rescale"]:
            values = values * settings["rescale_factor"]
        if settings["do_normalize"]:
            mean = torch.tensor(settings["image_mean"], dtype=dtype).view(-1, 1, 1)
            std = torch.tensor(settings["image_std"], dtype=dtype).view(-1, 1, 1)
            values = (values - mean) / std
        return values.contiguous()


def _prompt_text(canvas: Canvas, tokens_per_tile: int) -> str:
    """Return an image's text in the prompt: its tiles row by row if it has several, and then the whole image."""
    tile = "<|patch|>" * tokens_per_tile
    row = "<|tile_x_separator|>".join([tile] * canvas.columns) + "<|tile_y_separator|>"
    tiles = row * canvas.rows if math.prod(canvas) > 1 else ""
    return f"<|image_start|>{tiles}<|image|>{tile}<|image_end|>"
