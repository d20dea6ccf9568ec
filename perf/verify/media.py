"""What `verify` needs for a model with an encoder, from its config alone: a tiny tower, and random media for it."""

from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritium.batch.media import Media, Part

_TEXT = 7  # an ordinary token, between two items
_SECONDS_A_FRAME = 0.8


class Example(NamedTuple):
    ids: list[int]  # to put into a sequence; an encoder-decoder has none
    items: list[Media]
    inputs: dict[str, Tensor]  # the same media, as transformers' model takes it

    def placed(self, config: Any, ids: list[int]) -> list[Media]:
        for item in self.items:
            item.places = np.flatnonzero(np.equal(ids, getattr(config, f"{item.modality}_token_id")))
        return self.items

    def inputs_for(self, config: Any, ids: Tensor) -> dict[str, Tensor]:
        if config.is_encoder_decoder:
            return {"decoder_input_ids": ids[None], **self.inputs}
        name = {"gemma3": "token_type_ids"}.get(config.model_type, "mm_token_type_ids")
        if self.items and (name == "token_type_ids" or "image_grid_thw" in self.inputs):
            kinds = (ids == config.image_token_id) + 2 * (ids == getattr(config, "video_token_id", -1))
            return {"input_ids": ids[None], name: kinds[None], **self.inputs}
        return {"input_ids": ids[None], **self.inputs}


def shrink_tower(settings: dict[str, Any]) -> None:
    """Changes a config whose text part is tiny already."""
    tower = settings.get("vision_config") or settings.get("audio_config") or settings
    hidden = settings.get("text_config", {}).get("hidden_size")
    sizes = {"depth": 2, "num_heads": 2, "num_attention_heads": 2, "hidden_size": 32, "embed_dim": 32, "patch_size": 4}
    sizes |= {"image_size": 32, "d_model": 32, "max_source_positions": 30, "num_position_embeddings": 16}
    sizes |= {"num_layers": 2, "num_decoder_layers": 2, "relative_attention_max_distance": 40, "window_size": 16}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
    more = {"out_hidden_size": hidden, "fullatt_block_indexes": [1], "deepstack_visual_indexes": [0, 1]}
    more |= {"hidden_size": hidden} if "embed_dim" in tower else {}  # Qwen2-VL's name for the width of its output
    tower |= {name: value for name, value in (sizes | more).items() if name in tower}
    settings |= {name: value for name, value in (("mm_tokens_per_image", 16), ("scale_factor", 2)) if name in settings}


def example(config: Any, variant: int) -> Example:
    generator = torch.Generator().manual_seed(variant)

    def noise(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator) * 2 - 1

    def item(modality: str, parts: list[dict[str, Tensor]], tokens: int, **layout: Any) -> Media:
        digest, loaded = sha256(f"{modality}{variant}".encode()).digest(), [Part(each, 16, tokens) for each in parts]
        return Media(modality, digest, tokens * len(parts), lambda: loaded, **layout)

    if hasattr(config, "relative_attention_num_buckets"):
        inputs = {"input_ids": torch.randint(config.vocab_size // 2, (1, 13 + 6 * variant), generator=generator)}
        return Example([], [item("text", [inputs], 13 + 6 * variant)], inputs)
    if sound := getattr(config, "audio_config", config if config.is_encoder_decoder else None):
        inputs = {"input_features": noise(1, sound.num_mel_bins, 2 * sound.max_source_positions)}
        if config.is_encoder_decoder:
            return Example([], [item("audio", [inputs], sound.max_source_positions)], inputs)
        inputs["feature_attention_mask"] = (torch.arange(2 * sound.max_source_positions) < 41)[None].long()
        return Example([config.audio_token_id] * 10, [item("audio", [inputs], 10)], inputs)
    vision, picture = config.vision_config, [config.image_token_id]
    if merge := getattr(vision, "spatial_merge_size", 0):
        width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        image, video = noise(6 * merge**2, width), noise(3, 6 * merge**2, width)
        grids = torch.tensor([[1, 2 * merge, 3 * merge]]), torch.tensor([[1, 3 * merge, 2 * merge]])
        step = float(
            np.float32(getattr(vision, "tokens_per_second", 1 / _SECONDS_A_FRAME)) * np.float32(_SECONDS_A_FRAME)
        )
        items = [
            item("image", [{"pixel_values": image, "grid": grids[0]}], 6, grid=(2, 3)),
            item("video", [{"pixel_values": each, "grid": grids[1]} for each in video], 6, grid=(3, 2), time_step=step),
        ]
        inputs = {"pixel_values": image, "image_grid_thw": grids[0], "pixel_values_videos": video.flatten(0, 1)}
        inputs["video_grid_thw"] = grids[1] * torch.tensor([3, 1, 1])
        if hasattr(vision, "tokens_per_second"):
            inputs["second_per_grid_ts"] = torch.tensor([_SECONDS_A_FRAME])
        frame = [config.video_token_id] * 6 + [_TEXT] * config.model_type.startswith("qwen3")
        return Example([*picture * 6, _TEXT, *frame * 3], items, inputs)
    pixels = noise(1, 3, vision.image_size, vision.image_size)
    if tokens := getattr(config, "mm_tokens_per_image", 0):
        return Example(picture * tokens, [item("image", [{"pixel_values": pixels}], tokens)], {"pixel_values": pixels})
    tokens = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
    tile = {"pixel_values": pixels, "pixel_attention_mask": torch.ones_like(pixels[:, 0], dtype=torch.bool)}
    return Example(picture * tokens, [item("image", [tile], tokens)], {"pixel_values": pixels[None]})
