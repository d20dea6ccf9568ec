"""The table of rotary (RoPE) angles, with the checkpoint's scaling. Scaled frequencies come from transformers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tritium.errors import InputError, unknown_name

# "dynamic" equals "default" up to max_position_embeddings, and the context never goes past that.
_SCALINGS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")


class Rotary(NamedTuple):
    """How a layer rotates its queries and keys."""

    interleaved: bool = False  # a dimension pairs with its neighbour (GPT-J), not with the other half (NeoX)
    partial: bool = False  # only the config's partial_rotary_factor of a head is rotated
    layer_type: str | None = None  # the layer's entry, if `rope_parameters` has one for each type of layer
    dim: int = 0  # the rotated dimensions of a head; `of` fills it in
    axes: tuple[int, ...] = ()  # M-RoPE: the axis of the positions that each frequency follows

    def parameters(self, config: Any) -> dict[str, Any]:
        """Return the config's RoPE settings for this layer."""
        return config.rope_parameters[self.layer_type] if self.layer_type else config.rope_parameters

    def of(self, config: Any, head_dim: int) -> "Rotary":
        """Return a copy with `dim` filled in, for heads of `head_dim`."""
        factor = self.parameters(config).get("partial_rotary_factor", 1) if self.partial else 1
        return self._replace(dim=self.dim or int(head_dim * factor))


def rope_settings(config: Any) -> Iterator[dict[str, Any]]:
    """Return the config's RoPE settings: one dictionary, or one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    candidates = (parameters, *parameters.values())
    return (rope for rope in candidates if isinstance(rope, dict) and "rope_type" in rope)


def longest_context(config: Any) -> int:
    """Return the model's context length in tokens.

    Users turn YaRN on by adding it to a config, whose max_position_embeddings then understates the length.
    """
    max_positions = getattr(config, "max_position_embeddings", None)
    if not isinstance(max_positions, int) or max_positions < 1:
        raise InputError("its config has no max_position_embeddings")
    for rope in rope_settings(config):
        if rope["rope_type"] == "yarn" and rope.get("factor"):
            original_len = rope.get("original_max_position_embeddings", max_positions)
            return max(max_positions, int(rope["factor"] * original_len))
    return max_positions


def switch_length(config: Any) -> int:
    """Return LongRoPE's threshold, or 0 without it. A longer sequence has other angles at every position."""
    long_ropes = (rope for rope in rope_settings(config) if rope["rope_type"] == "longrope")
    return min((rope["original_max_position_embeddings"] for rope in long_ropes), default=0)


def cos_sin_table(config: Any, rotary: Rotary, length: int, device: torch.device) -> Tensor:
    """Return each position's cosines and then its sines, as [positions, rotary.dim] in float32.

    With LongRoPE, the rows for short sequences come first, and then those for long ones, again from position 0.
    """
    switch = switch_length(config)
    table_lens = (switch, length) if 0 < switch < length else (length,)
    return torch.cat([_cos_sin(config, rotary, table_len, device) for table_len in table_lens])


def column_axes(rotary: Rotary, device: torch.device) -> Tensor:
    """Return, for each column of `cos_sin_table`, the axis of M-RoPE's positions that it follows."""
    if 2 * len(rotary.axes) != rotary.dim:
        raise InputError(f"mrope_section sums to {len(rotary.axes)}, and a head has {rotary.dim // 2} frequencies")
    return torch.tensor(rotary.axes * 2, dtype=torch.int32, device=device)


def _cos_sin(config: Any, rotary: Rotary, length: int, device: torch.device) -> Tensor:
    """Return the cosines and sines of the positions of a sequence of `length` tokens."""
    rope = rotary.parameters(config)
    rope_type = rope["rope_type"]
    if rope_type not in _SCALINGS:
        raise unknown_name("rope_type", rope_type, _SCALINGS, suggest=False)
    if rope_type == "default":
        exponents = torch.arange(0, rotary.dim, 2, dtype=torch.float32) / rotary.dim
        frequencies = 1.0 / rope["rope_theta"] ** exponents
        scale = 1.0
    else:
        seq_len = length if rope_type == "longrope" else None
        if rotary.layer_type and config.is_heterogeneous:  # each type of layer has its own size of head
            config = config.per_layer_config[rotary.layer_type]
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config, seq_len=seq_len, layer_type=rotary.layer_type)
    if 2 * len(frequencies) != rotary.dim:
        raise InputError(
            f"the config rotates {2 * len(frequencies)} dimensions (partial_rotary_factor), and the model {rotary.dim}"
        )
    angles = torch.arange(length, dtype=torch.float32, device=device)[:, None] * frequencies.to(device)
    return torch.cat([angles.cos(), angles.sin()], -1).mul_(scale)
