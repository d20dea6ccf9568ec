"""Checks of single values from users. Each returns the plain Python value or names the field, value and limit."""

import math
import sys
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any

from tritium.errors import InputError


def integer(field: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{field} must be an integer{_span(low, high)}, got {brief(value)}")
    return int(value)


def number(field: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    """With `above`, `low` itself is excluded. NaN is in no range."""
    real: Any = value
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= real <= high or (above and real == low):
        span = f" above {low:g} and at most {high:g}" if above else _span(low, high)
        raise InputError(f"{field} must be a number{span}, got {brief(value)}")
    return float(value) if real >= -sys.float_info.max else -math.inf


def flag(field: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{field} must be true or false, got {brief(value)}")
    return value


def text(field: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{field} must be a string, got {brief(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{field} is not valid Unicode: a lone surrogate at character {error.start}") from None
    return value


def token_ids(field: str, value: Any, vocab_size: int) -> list[int]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple | set | frozenset | range):
        raise InputError(f"{field} must be a list of token ids, got {brief(value)}")
    ids = list(value)
    if ids and not (set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size):
        limit = f"(the vocabulary has {vocab_size} tokens)"
        return [integer(f"{field}[{i}] {limit}", token, 0, vocab_size - 1) for i, token in enumerate(ids)]
    return ids


def _span(low: float, high: float) -> str:
    if math.isinf(high):
        return "" if math.isinf(low) else f" of at least {low}"
    return f" from {low} to {high}"
