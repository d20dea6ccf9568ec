"""Checks of single values from users.

Each returns the value as a plain Python type, or raises an `InputError` that names the field, the value and the limit.
"""

import math
import sys
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any

from tritium.errors import InputError


def integer(field: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    """Return an integer from `low` to `high`. A bool is not one."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{field} must be an integer{_describe_range(low, high)}, got {brief(value)}")
    return int(value)


def number(field: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    """Return a number from `low` to `high`. With `above`, `low` itself is excluded. NaN is in no range."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not low <= value <= high or (above and value == low):
        allowed = f" above {low:g} and at most {high:g}" if above else _describe_range(low, high)
        raise InputError(f"{field} must be a number{allowed}, got {brief(value)}")
    if value < -sys.float_info.max:  # an integer may be too large for a float
        return -math.inf
    return float(value)


def flag(field: str, value: Any) -> bool:
    """Return a bool. No other value counts as true or false."""
    if not isinstance(value, bool):
        raise InputError(f"{field} must be true or false, got {brief(value)}")
    return value


def text(field: str, value: Any) -> str:
    """Return a string that can be encoded as UTF-8."""
    if not isinstance(value, str):
        raise InputError(f"{field} must be a string, got {brief(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{field} is not valid Unicode: a lone surrogate at character {error.start}") from None
    return value


def token_ids(field: str, value: Any, vocab_size: int) -> list[int]:
    """Return a list of token ids in the vocabulary, from a collection, an array or a tensor."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple | set | frozenset | range):
        raise InputError(f"{field} must be a list of token ids, got {brief(value)}")
    ids = list(value)
    # A long prompt is checked without a loop in Python, unless something is unusual about it.
    if not ids or (set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size):
        return ids
    limit = f"(the vocabulary has {vocab_size} tokens)"
    return [integer(f"{field}[{index}] {limit}", token, 0, vocab_size - 1) for index, token in enumerate(ids)]


def _describe_range(low: float, high: float) -> str:
    """Return the words for a range in an error, with a leading space, or nothing if it has no bounds."""
    if math.isinf(high):
        return "" if math.isinf(low) else f" of at least {low}"
    return f" from {low} to {high}"
