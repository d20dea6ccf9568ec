"""Turns a call of one of Inductor's C++ kernels into a launch of generated.h, which a native graph can hold."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from torch import Tensor

from tritium.kernels.native.library import Library, encode_launch

_NUM_ARGUMENTS = 48  # generated.h has the same number


def encode_generated(native: Library, kernel: Callable[..., None], args: Sequence[Any]) -> bytes | None:
    """Return the words of a launch that calls `kernel(*args)`, or None if only Python can make that call."""
    address = _address_of(kernel)
    fields = [argument.data_ptr() if isinstance(argument, Tensor) else argument for argument in args]
    if address is None or len(fields) > _NUM_ARGUMENTS or any(type(field) is not int for field in fields):
        return None
    padding = [0] * (_NUM_ARGUMENTS - len(fields))
    return encode_launch(native, "generated", [], [address, *fields, *padding])


@cache
def _address_of(kernel: Any) -> int | None:
    """Return the address of the C function behind a kernel's Python binding, which is alone in its module."""
    try:
        function = ctypes.CDLL(kernel.__self__.__file__)["kernel"]
    except (OSError, AttributeError):
        return None
    return ctypes.cast(function, ctypes.c_void_p).value
