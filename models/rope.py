"""Rotary angles for every position, with the checkpoint's scaling. The frequencies are transformers' own."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tritium.errors import InputError, unknown_name

# "dynamic" equals "default" up to max_position_embeddings, and the context never goes past that.
_SCALINGS = ("default", "linear", "dynamic", "llama3", "yarn")


def longest_context(config: Any) -> int:
    """YaRN is switched on by adding it to a config, whose max_position_embeddings then understates the reach."""
    rope, longest = getattr(config, "rope_parameters", None) or {}, config.max_position_embeddings
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(longest, int(rope["factor"] * rope.get("original_max_position_embeddings", longest)))
    return longest


def cos_sin_table(config: Any, head_dim: int, length: int, device: torch.device) -> Tensor:
    """[length, head_dim] in float32: each position's cosines, then its sines."""
    kind = config.rope_parameters["rope_type"]
    if kind not in _SCALINGS:
        raise unknown_name("rope_type", kind, _SCALINGS, suggest=False)
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, scale = 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    if 2 * len(frequencies) != head_dim:
        raise InputError(
            f"rotating {2 * len(frequencies)} of {head_dim} head dimensions (partial_rotary_factor) is not supported"
        )
    angles = torch.arange(length, dtype=torch.float32, device=device)[:, None] * frequencies.to(device)
    return torch.cat([angles.cos(), angles.sin()], -1).mul_(scale)
