"""Reads and checks the fields that several methods have in their `quantization_config`."""

from collections.abc import Mapping
from reprlib import repr as brief
from typing import Any

from tritium import values
from tritium.errors import InputError

Config = Mapping[str, Any]


def one_of(config: Config, method: str, field: str, *allowed: Any) -> Any:
    """Return a field's value, which must be among `allowed`. The first of those is the default."""
    value = allowed[0] if config.get(field) is None else config[field]
    if isinstance(value, str):
        value = value.lower()
    if value not in allowed:
        raise InputError(f"{method} with {field}={brief(value)} is not supported, only {', '.join(map(repr, allowed))}")
    return value


def read_group_size(config: Config, default: int = 128) -> int:
    """Return how many inputs share a scale, with 0 in place of the configs' -1 for all."""
    return max(values.integer("group_size", config.get("group_size") or default, -1), 0)


def read_block_shape(value: Any, field: str) -> tuple[int, int]:
    """Return the rows and columns of a block that is given as [128, 128] or as "128x128"."""
    sizes = value.split("x") if isinstance(value, str) else value
    if len(sizes) != 2:
        raise InputError(f"{field} must be two sizes, got {brief(value)}")
    numbers = [int(size) if str(size).isdigit() else size for size in sizes]
    return values.integer(field, numbers[0], 1), values.integer(field, numbers[1], 1)
