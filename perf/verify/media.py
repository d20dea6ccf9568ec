"""Makes a tiny encoder and random media for it from a model's config alone, so that `verify` can run the model.

A tower is a multimodal model's vision or audio encoder.
"""

from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritium.batch.media import Media, Part

_TEXT_TOKEN = 7  # an ordinary token, to put between two items
_SECONDS_PER_FRAME = 0.8

# Each of these sizes is set only if the tower's config has a field of that name.
_TINY_TOWER = {
    "depth": 2,
    "num_heads": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "hidden_size": 32,
    "embed_dim": 32,
    "patch_size": 4,
    "image_size": 32,
    "d_model": 32,
    "max_source_positions": 30,
    "num_position_embeddings": 16,
    "num_layers": 2,
    "num_decoder_layers": 2,
    "relative_attention_max_distance": 40,
    "window_size": 16,
    "pos_emb_height": 5,
    "pos_emb_width": 5,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 48,
}
_TINY_PROJECTOR = {"mm_tokens_per_image": 16, "scale_factor": 2, "projection_hidden_size": 32}


class MediaExample(NamedTuple):
    """Random media, in the form that the engine takes and in the form that transformers takes."""

    ids: list[int]  # the placeholder tokens to put into a sequence; an encoder-decoder model has none
    items: list[Media]
    inputs: dict[str, Tensor]  # keyword arguments of transformers' model

    def placed(self, config: Any, ids: list[int]) -> list[Media]:
        """Set the positions of each item's placeholders in the sequence `ids`, and return the items."""
        for item in self.items:
            placeholder = getattr(config, f"{item.modality}_token_id")
            item.places = np.flatnonzero(np.equal(ids, placeholder))
        return self.items

    def inputs_for(self, config: Any, ids: Tensor) -> dict[str, Tensor]:
        """Return all keyword arguments of transformers' model for the sequence `ids` [tokens] with these media."""
        if config.is_encoder_decoder:
            return {"decoder_input_ids": ids[None], **self.inputs}

        inputs = {"input_ids": ids[None], **self.inputs}
        is_gemma = config.model_type == "gemma3"
        if self.items and (is_gemma or self.inputs.keys() & {"image_grid_thw", "image_position_ids"}):
            token_types = torch.zeros_like(ids)
            token_types[ids == config.image_token_id] += 1
            token_types[ids == getattr(config, "video_token_id", -1)] += 2
            name = "token_type_ids" if is_gemma else "mm_token_type_ids"
            inputs[name] = token_types[None]
        return inputs


def shrink_tower(settings: dict[str, Any]) -> None:
    """Make the encoder of a config tiny, in place. The config's text part must be tiny already."""
    if settings.get("model_type") == "gemma4":
        settings["audio_config"] = None  # it is never run
        settings["vision_soft_tokens_per_image"] = 12
        if not settings.get("vision_config"):
            return
    tower = settings.get("vision_config") or settings.get("audio_config") or settings
    text_width = settings.get("text_config", {}).get("hidden_size")
    sizes: dict[str, Any] = {
        **_TINY_TOWER,
        "out_hidden_size": text_width,
        "fullatt_block_indexes": [1],
        "deepstack_visual_indexes": [0, 1],
    }
    if "embed_dim" in tower:
        sizes["hidden_size"] = text_width  # Qwen2-VL's name for the width of its output
    if "pixel_shuffle_ratio" in tower:  # Llama 4's adapter takes the joined patches as its `intermediate_size`
        sizes["intermediate_size"] = round(sizes["hidden_size"] / tower["pixel_shuffle_ratio"] ** 2)
        sizes |= dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 48)
    if tower.get("model_type") == "pixtral":
        sizes["head_dim"] = sizes["hidden_size"] // sizes["num_attention_heads"]
    tower |= {name: size for name, size in sizes.items() if name in tower}
    settings |= {name: size for name, size in _TINY_PROJECTOR.items() if name in settings}


def media_example(config: Any, variant: int) -> MediaExample:
    """Return random media that suit the config's encoder. The same `variant` always gives the same media."""
    maker = _MediaMaker(config, variant)
    if hasattr(config, "relative_attention_num_buckets"):  # T5
        return maker.source_text()
    if config.model_type == "gemma4":
        return maker.pooled_patches() if config.vision_config else MediaExample([], [], {})
    if getattr(config, "audio_config", None) or config.is_encoder_decoder:
        return maker.audio()
    if getattr(config.vision_config, "spatial_merge_size", 0):  # Qwen-VL
        return maker.image_and_video()
    if config.model_type == "kimi_k25":
        return maker.two_patched_images()
    if config.vision_config.model_type == "pixtral":
        return maker.image_in_rows()
    return maker.square_image()


class _MediaMaker:
    """Makes the example for each kind of encoder, from one seed."""

    def __init__(self, config: Any, variant: int) -> None:
        self.config = config
        self.variant = variant
        self.generator = torch.Generator().manual_seed(variant)

    def source_text(self) -> MediaExample:
        """Return tokens for the encoder of a text-to-text model."""
        num_tokens = 13 + 6 * self.variant
        inputs = {"input_ids": torch.randint(self.config.vocab_size // 2, (1, num_tokens), generator=self.generator)}
        return MediaExample([], [self._item("text", [inputs], num_tokens)], inputs)

    def audio(self) -> MediaExample:
        """Return a spectrogram that fills the encoder's window."""
        audio_config = getattr(self.config, "audio_config", self.config)
        num_frames = 2 * audio_config.max_source_positions
        inputs = {"input_features": self._noise(1, audio_config.num_mel_bins, num_frames)}
        if self.config.is_encoder_decoder:
            return MediaExample([], [self._item("audio", [inputs], audio_config.max_source_positions)], inputs)

        # The encoder turns 41 frames into 10 tokens. The other frames are padding.
        inputs["feature_attention_mask"] = (torch.arange(num_frames) < 41)[None].long()
        return MediaExample([self.config.audio_token_id] * 10, [self._item("audio", [inputs], 10)], inputs)

    def image_and_video(self) -> MediaExample:
        """Return an image of 2 x 3 tokens and a video of three frames of 3 x 2 tokens, as flattened patches."""
        vision = self.config.vision_config
        merge = vision.spatial_merge_size
        num_frames = 3
        num_tokens = 6  # of the image, and of each frame
        num_patches = num_tokens * merge**2
        patch_width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        image = self._noise(num_patches, patch_width)
        video = self._noise(num_frames, num_patches, patch_width)
        image_grid = torch.tensor([[1, 2 * merge, 3 * merge]])
        frame_grid = torch.tensor([[1, 3 * merge, 2 * merge]])

        tokens_per_second = getattr(vision, "tokens_per_second", 1 / _SECONDS_PER_FRAME)
        time_step = float(np.float32(tokens_per_second) * np.float32(_SECONDS_PER_FRAME))
        is_video = torch.ones(num_tokens, dtype=torch.bool)
        frames = [{"pixel_values": frame, "grid": frame_grid, "is_video": is_video} for frame in video]
        image_part = {"pixel_values": image, "grid": image_grid, "is_video": ~is_video}
        items = [
            self._item("image", [image_part], num_tokens, grid=(2, 3)),
            self._item("video", frames, num_tokens, grid=(3, 2), time_step=time_step),
        ]

        inputs = {
            "pixel_values": image,
            "image_grid_thw": image_grid,
            "pixel_values_videos": video.flatten(0, 1),
            "video_grid_thw": frame_grid * torch.tensor([num_frames, 1, 1]),
        }
        if hasattr(vision, "tokens_per_second"):
            inputs["second_per_grid_ts"] = torch.tensor([_SECONDS_PER_FRAME])

        image_ids = [self.config.image_token_id] * num_tokens
        frame_ids = [self.config.video_token_id] * num_tokens
        if self.config.model_type.startswith(("qwen3", "qwen4")):  # it has text between a video's frames
            frame_ids.append(_TEXT_TOKEN)
        return MediaExample(image_ids + [_TEXT_TOKEN] + frame_ids * num_frames, items, inputs)

    def pooled_patches(self) -> MediaExample:
        """Return the patches and their positions for an image with as many tokens as the config allows."""
        vision = self.config.vision_config
        side = vision.pooling_kernel_size
        num_columns = getattr(self.config, "vision_soft_tokens_per_image", 280) // 4
        num_tokens = 4 * num_columns
        positions = torch.cartesian_prod(torch.arange(4 * side), torch.arange(num_columns * side)).flip(1)[None]
        pixels = self._noise(1, positions.shape[1], 3 * vision.patch_size**2)
        item = self._item("image", [{"pixel_values": pixels, "pixel_position_ids": positions}], num_tokens)
        inputs = {"pixel_values": pixels, "image_position_ids": positions}
        return MediaExample([self.config.image_token_id] * num_tokens, [item], inputs)

    def two_patched_images(self) -> MediaExample:
        """Return images of 2 x 3 and of 3 x 2 tokens, as Kimi's patches [patches, channels, height, width]."""
        vision = self.config.vision_config
        merge_height, merge_width = vision.merge_kernel_size
        num_tokens = 6  # of each image
        pixels = self._noise(2, num_tokens * merge_height * merge_width, 3, vision.patch_size, vision.patch_size)
        grids = torch.tensor([[1, 2 * merge_height, 3 * merge_width], [1, 3 * merge_height, 2 * merge_width]])
        parts = [{"pixel_values": patches, "grid": grid[None]} for patches, grid in zip(pixels, grids, strict=True)]
        image_ids = [self.config.image_token_id] * num_tokens
        inputs = {"pixel_values": pixels.flatten(0, 1), "image_grid_thw": grids}
        return MediaExample([*image_ids, _TEXT_TOKEN, *image_ids], [self._item("image", parts, num_tokens)], inputs)

    def image_in_rows(self) -> MediaExample:
        """Return an image of 2 x 3 tokens for Pixtral, whose prompt has another token after each row."""
        side = self.config.vision_config.patch_size * self.config.spatial_merge_size
        pixels = self._noise(1, 3, 2 * side, 3 * side)
        inputs = {"pixel_values": pixels, "image_sizes": torch.tensor([pixels.shape[2:]])}
        row_ids = [self.config.image_token_id] * 3 + [_TEXT_TOKEN]
        return MediaExample(row_ids * 2, [self._item("image", [{"pixel_values": pixels}], 6)], inputs)

    def square_image(self) -> MediaExample:
        """Return one image for an encoder that takes a fixed size."""
        vision = self.config.vision_config
        pixels = self._noise(1, 3, vision.image_size, vision.image_size)
        part = {"pixel_values": pixels}
        if num_tokens := getattr(self.config, "mm_tokens_per_image", 0):  # Gemma 3
            inputs = {"pixel_values": pixels}
        elif hasattr(vision, "pixel_shuffle_ratio"):  # Llama 4
            num_tokens = round(vision.image_size // vision.patch_size * vision.pixel_shuffle_ratio) ** 2
            inputs = {"pixel_values": pixels}
        else:  # Idefics 3, whose images are made of tiles
            num_tokens = (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2
            part["pixel_attention_mask"] = torch.ones_like(pixels[:, 0], dtype=torch.bool)
            inputs = {"pixel_values": pixels[None]}
        ids = [self.config.image_token_id] * num_tokens
        return MediaExample(ids, [self._item("image", [part], num_tokens)], inputs)

    def _noise(self, *shape: int) -> Tensor:
        """Return uniform random values from -1 to 1."""
        return torch.rand(shape, generator=self.generator) * 2 - 1

    def _item(self, modality: str, parts: list[dict[str, Tensor]], tokens_per_part: int, **layout: Any) -> Media:
        """Return an item for the engine. Each of `parts` has the encoder's inputs for one part, such as a frame."""
        digest = sha256(f"{modality}{self.variant}".encode()).digest()
        loaded = [Part(inputs, 16, tokens_per_part) for inputs in parts]
        return Media(modality, digest, tokens_per_part * len(parts), lambda: loaded, **layout)
