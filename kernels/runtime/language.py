"""Triton's language where it is installed, and a stand-in that lets op files import where it is not."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

__all__ = ["HAS_TRITON", "cdiv", "is_kernel", "jit", "next_power_of_2", "tl"]

try:
    import triton
    import triton.language as tl

    HAS_TRITON = True
except ImportError:
    tl = SimpleNamespace(constexpr=lambda value: value, tensor=object)
    HAS_TRITON = False


def jit(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """Return `triton.jit`, told which integer arguments change between steps, so that no value recompiles."""
    return triton.jit(do_not_specialize=varying) if HAS_TRITON else lambda function: function


def is_kernel(value: object) -> bool:
    """Return whether a value is a Triton function."""
    return HAS_TRITON and isinstance(value, triton.JITFunction)


def cdiv(count: Any, size: int) -> Any:
    """Return `count / size`, rounded up."""
    return (count + size - 1) // size


def next_power_of_2(count: int) -> int:
    """Return the smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
