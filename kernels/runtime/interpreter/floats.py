"""The floating-point types that numpy lacks: bfloat16 and FP8.

A tile of one of them is held as float32 values that the type represents exactly. Arithmetic is therefore numpy's own,
followed by `round_to`. Only memory and bit casts see the type's bits.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]


class Format(NamedTuple):
    """The precision and range of a narrow floating-point type."""

    mantissa_bits: int
    min_exponent: int  # the exponent of the smallest normal value
    largest: float  # the largest finite value


# The keys are Triton's names for the types.
FORMATS = {
    "fp16": Format(10, -14, 65504.0),
    "bf16": Format(7, -126, 2.0**127 * (2 - 2**-7)),
    "fp8e4nv": Format(3, -6, 448.0),
    "fp8e5": Format(2, -14, 57344.0),
}
# The types that are held as float32, and the integers that hold their bits.
BITS: dict[str, Any] = {"bf16": np.dtype(np.uint16), "fp8e4nv": np.dtype(np.uint8), "fp8e5": np.dtype(np.uint8)}
_FP8_NAN = 0x7F


def round_to(values: Array, name: str, toward_zero: bool = False) -> Array:
    """Round to the nearest even value of a type in `FORMATS`, as float32. FP8 saturates, as a GPU's conversion does."""
    values = np.asarray(values, np.float32)
    if name == "bf16" and not toward_zero:
        bits = values.view(np.uint32)
        nearest = (bits + (bits >> 16 & 1) + np.uint32(0x7FFF)) & np.uint32(0xFFFF0000)
        return np.where(np.isnan(values), np.float32("nan"), nearest.view(np.float32))
    if name == "fp16" and not toward_zero:
        return values.astype(np.float16).astype(np.float32)

    float_format = FORMATS[name]
    clipped = np.clip(values, -float_format.largest, float_format.largest).astype(np.float64)
    exponent = np.maximum(np.frexp(clipped)[1] - 1, float_format.min_exponent)
    spacing = np.ldexp(1.0, exponent - float_format.mantissa_bits)
    steps = np.trunc(clipped / spacing) if toward_zero else np.rint(clipped / spacing)
    rounded = (steps * spacing).astype(np.float32)
    return rounded if name.startswith("fp8") else np.where(np.isinf(values), values, rounded)


def decode(bits: Array, name: str) -> Array:
    """Return the float32 values of a type's bits."""
    if name == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return _fp8_values(name)[bits]


def encode(values: Array, name: str) -> Array:
    """Return the bits of float32 values that the type represents exactly."""
    if name == "bf16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    magnitudes = np.searchsorted(_fp8_values(name)[:128], np.abs(values))
    magnitudes = np.where(np.isnan(values), _FP8_NAN, magnitudes)
    return (magnitudes + 128 * np.signbit(values)).astype(np.uint8)


@cache
def _fp8_values(name: str) -> Array:
    """Return the value of each of the 256 bytes."""
    if name == "fp8e5":  # the upper half of a float16
        return (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32)
    exponent, mantissa = np.divmod(np.arange(128), 8)
    positive = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * 2.0 ** (exponent - 10))
    positive[_FP8_NAN] = np.nan
    return np.concatenate([positive, -positive]).astype(np.float32)
