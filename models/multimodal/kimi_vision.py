"""What Kimi K2.5's vision encoder, MoonViT, needs besides transformers' modules: its processor and its attention.

transformers' processor needs torchvision, and does not read the settings in Moonshot's spelling.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor, nn

from tritium import values
from tritium.batch.media import Part
from tritium.errors import InputError
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.files import reading
from tritium.models.loading.kimi_tokenizer import read_chat_template
from tritium.models.multimodal.processors import Processed, Processor

_PLACEHOLDER = "<|media_pad|>"


class KimiK25Processor(Processor):
    """Keeps an image at its own resolution if it is within the limits, and pads it with black to whole tokens.

    A square of `merge_size` by `merge_size` patches makes one token.
    """

    def __init__(self, checkpoint: Checkpoint, config: Any, max_len: int) -> None:
        self.config = config
        self.max_len = max_len
        self.patch_size: int = config.vision_config.patch_size
        self.merge_size: int = config.vision_config.merge_kernel_size[0]
        with reading(f"the processor of {checkpoint.name}"):
            self.chat_template = read_chat_template(checkpoint.files)
            settings = _image_settings(checkpoint)
            self.max_patches = values.integer("in_patch_limit", settings.get("in_patch_limit", 16384), 1)
            max_side_patches = settings.get("patch_limit_on_one_side", 512)
            self.max_side = self.patch_size * values.integer("patch_limit_on_one_side", max_side_patches, 1)
            self.mean = torch.tensor(settings.get("image_mean", 0.5))
            self.std = torch.tensor(settings.get("image_std", 0.5))
        if settings.get("fixed_output_tokens") is not None:
            raise InputError(f"the processor of {checkpoint.name} has fixed_output_tokens, which is not supported")

    def placeholder(self, modality: str) -> str:
        """Return the token that marks an image's place in a prompt."""
        return _PLACEHOLDER

    def image(self, image: Image.Image) -> Processed:
        """Process an image into one part."""
        width, height = self._fitted_size(*image.size)
        token_size = self.patch_size * self.merge_size
        token_rows = math.ceil(height / token_size)
        token_columns = math.ceil(width / token_size)
        canvas = Image.new("RGB", (token_columns * token_size, token_rows * token_size))
        canvas.paste(image.resize((width, height), Image.Resampling.BICUBIC))

        pixels = (torch.from_numpy(np.array(canvas)) / 255 - self.mean) / self.std
        patches = rearrange(
            pixels, "(rows y) (columns x) channels -> (rows columns) channels y x", y=self.patch_size, x=self.patch_size
        )
        grid = torch.tensor([[1, token_rows * self.merge_size, token_columns * self.merge_size]])
        num_tokens = token_rows * token_columns
        part = Part({"pixel_values": patches, "grid": grid}, cost=len(patches), tokens=num_tokens)
        return Processed(_PLACEHOLDER * num_tokens, [part])

    def _fitted_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and height of an image once it is within the limits. It is never enlarged."""
        num_patches = max(width // self.patch_size, 1) * max(height // self.patch_size, 1)
        scale = min(1.0, math.sqrt(self.max_patches / num_patches), self.max_side / width, self.max_side / height)
        return max(int(width * scale), 1), max(int(height * scale), 1)


def _image_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the image processor's settings under Moonshot's names, whether Moonshot or transformers saved them."""
    processor_config = checkpoint.optional_json("processor_config.json") or {}
    stored = processor_config.get("image_processor") or checkpoint.optional_json("preprocessor_config.json")
    if stored is None:
        raise InputError(f"{checkpoint.name} has no preprocessor_config.json")
    if "media_proc_cfg" in stored:
        return stored["media_proc_cfg"]
    settings = dict(stored)
    if "max_patches" in stored:
        settings["in_patch_limit"] = stored["max_patches"]
    if "size" in stored:
        settings["patch_limit_on_one_side"] = stored["size"]["max_height"]
    return settings


class MoonViTAttention(nn.Module):
    """The encoder's attention, with its weights as checkpoints have them.

    Those fuse queries, keys and values, and rotate neighbouring columns. transformers' module has them split and
    reordered, so that no stored tensor would fill it as it is.
    """

    def __init__(self, width: int, num_heads: int, like: Tensor) -> None:
        """The weights get the dtype and the device of `like`."""
        super().__init__()
        self.num_heads = num_heads
        self.wqkv = nn.Linear(width, 3 * width, dtype=like.dtype, device=like.device)
        self.wo = nn.Linear(width, width, dtype=like.dtype, device=like.device)

    def forward(self, x: Tensor, cu_seqlens: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> Tensor:
        """Attend within each image. x and the result are [patches, width], and `cu_seqlens` has where images begin."""
        q, k, v = rearrange(
            self.wqkv(x), "patches (part heads d) -> part 1 heads patches d", part=3, heads=self.num_heads
        )
        cos, sin = (table.chunk(2, -1)[0] for table in position_embeddings)  # each has every angle twice
        turns = torch.complex(cos.float(), sin.float())
        num_patches = cu_seqlens.diff().tolist()
        by_image = (part.split(num_patches, 2) for part in (_rotated(q, turns), _rotated(k, turns), v))
        attended = [F.scaled_dot_product_attention(*image) for image in zip(*by_image, strict=True)]
        return self.wo(rearrange(torch.cat(attended, 2), "1 heads patches d -> patches (heads d)"))


def _rotated(x: Tensor, turns: Tensor) -> Tensor:
    """Return x [..., patches, d] with each pair of neighbouring columns multiplied by turns [patches, d / 2]."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)
