"""Rotary angles for every position, with the checkpoint's scaling. The frequencies are transformers' own."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tritium.errors import InputError, unknown_name

# "dynamic" equals "default" up to max_position_embeddings, and the context never goes past that.
_SCALINGS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")


class Rotary(NamedTuple):
    """How a layer rotates its queries and keys."""

    interleaved: bool = False  # each dimension pairs with the next, not with its twin in the other half
    partial: bool = False  # only the config's partial_rotary_factor of a head turns
    layer_type: str | None = None  # its entry, if `rope_parameters` has one for each type of layer
    dim: int = 0
    axes: tuple[int, ...] = ()  # M-RoPE: the axis of the positions that each frequency follows

    def parameters(self, config: Any) -> dict[str, Any]:
        return config.rope_parameters[self.layer_type] if self.layer_type else config.rope_parameters

    def of(self, config: Any, head_dim: int) -> "Rotary":
        """With the number of dimensions that turn."""
        factor = self.parameters(config).get("partial_rotary_factor", 1) if self.partial else 1
        return self._replace(dim=self.dim or int(head_dim * factor))


def rope_settings(config: Any) -> Iterator[dict[str, Any]]:
    given = getattr(config, "rope_parameters", None) or {}
    return (each for each in (given, *given.values()) if isinstance(each, dict) and "rope_type" in each)


def longest_context(config: Any) -> int:
    """YaRN is switched on by adding it to a config, whose max_position_embeddings then understates the reach."""
    if not isinstance(longest := getattr(config, "max_position_embeddings", None), int) or longest < 1:
        raise InputError("its config has no max_position_embeddings")
    for rope in rope_settings(config):
        if rope["rope_type"] == "yarn" and rope.get("factor"):
            return max(longest, int(rope["factor"] * rope.get("original_max_position_embeddings", longest)))
    return longest


def switch_length(config: Any) -> int:
    """LongRoPE gives a sequence that is longer than this other angles at every position. 0 without it."""
    long = (rope for rope in rope_settings(config) if rope["rope_type"] == "longrope")
    return min((rope["original_max_position_embeddings"] for rope in long), default=0)


def cos_sin_table(config: Any, rotary: Rotary, length: int, device: torch.device) -> Tensor:
    """[positions, rotary.dim] in float32: each position's cosines, then its sines.

    With a switch, the rows of short sequences come first, then those of long ones from position 0.
    """
    switch = switch_length(config)
    parts = (switch, length) if 0 < switch < length else (length,)
    return torch.cat([_angles(config, rotary, each, device) for each in parts])


def column_axes(rotary: Rotary, device: torch.device) -> Tensor:
    """For each column of its table."""
    if 2 * len(rotary.axes) != rotary.dim:
        raise InputError(f"mrope_section sums to {len(rotary.axes)}, and a head has {rotary.dim // 2} frequencies")
    return torch.tensor(rotary.axes * 2, dtype=torch.int32, device=device)


def _angles(config: Any, rotary: Rotary, length: int, device: torch.device) -> Tensor:
    rope = rotary.parameters(config)
    if (kind := rope["rope_type"]) not in _SCALINGS:
        raise unknown_name("rope_type", kind, _SCALINGS, suggest=False)
    if kind == "default":
        exponents = torch.arange(0, rotary.dim, 2, dtype=torch.float32) / rotary.dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        seq_len = length if kind == "longrope" else None
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, seq_len=seq_len, layer_type=rotary.layer_type)
    if 2 * len(frequencies) != rotary.dim:
        raise InputError(
            f"the config rotates {2 * len(frequencies)} dimensions (partial_rotary_factor), and the model {rotary.dim}"
        )
    angles = torch.arange(length, dtype=torch.float32, device=device)[:, None] * frequencies.to(device)
    return torch.cat([angles.cos(), angles.sin()], -1).mul_(scale)
