"""Triton's interpreter, with every address checked and every byte counted, beside compiled kernels in one process."""

import threading
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter, jit

from tritium.kernels.launch import Launch

# The interpreter patches `triton.language` for the whole process, so nothing else may use it meanwhile.
LANGUAGE_LOCK = threading.RLock()


@dataclass
class Traffic:
    """Bytes that one launch moved, by the name of the kernel's argument."""

    loaded: Counter[str] = field(default_factory=Counter)
    stored: Counter[str] = field(default_factory=Counter)


def interpret(launch: Launch) -> Traffic:
    """Run a launch on CPU tensors. An access that leaves the argument that it started in is an error."""
    spans = {
        name: _span(value)
        for name, value in zip(launch.kernel.arg_names, launch.args, strict=False)
        if isinstance(value, Tensor)
    }
    traffic, builder = Traffic(), interpreter.interpreter_builder
    load, store, patch_tensor = builder.create_masked_load, builder.create_masked_store, interpreter._patch_lang_tensor

    def count(moved: Counter[str], pointers: Any, mask: Any) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            low, high = int(addresses.min()), int(addresses.max()) + width
            name = next((name for name, (start, stop) in spans.items() if start <= low and high <= stop), None)
            if name is None:
                raise IndexError(f"{launch.name} reached outside its arguments")
            moved[name] += addresses.size * width

    def checked_load(pointers: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        count(traffic.loaded, pointers, mask)
        return load(pointers, mask, *rest, **named)

    def checked_store(pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        count(traffic.stored, pointers, mask)
        return store(pointers, value, mask, *rest)

    def patch_tensor_index(tensor: Any, scope: Any) -> None:
        # Triton 3.6 calls int() on a one-element array for a loop's bound, which numpy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    with LANGUAGE_LOCK, ExitStack() as stack, np.errstate(all="ignore"):
        stack.enter_context(patch.object(builder, "create_masked_load", checked_load))
        stack.enter_context(patch.object(builder, "create_masked_store", checked_store))
        stack.enter_context(patch.object(builder, "create_dot", _dot))
        stack.enter_context(patch.object(interpreter, "_patch_lang_tensor", patch_tensor_index))
        # Device functions, `tl.sum` among them, were declared for the compiler and call into `tl.core`.
        stack.enter_context(patch.object(jit.JITFunction, "__call__", _call_device_function))
        stack.callback(interpreter._patch_lang(tl.standard.sum.fn).restore)
        _interpreted(launch.kernel.fn)[launch.grid](*launch.args, **launch.constants)
    return traffic


def _dot(a: Any, b: Any, addend: Any, *_: Any) -> Any:
    """In float64, because BLAS sums a row by its place in the tile, which a GPU does not."""
    total = a.data.astype(np.float64) @ b.data.astype(np.float64) + addend.data
    return interpreter.TensorHandle(total.astype(addend.data.dtype), addend.dtype.scalar)


@cache
def _interpreted(function: Any) -> Any:
    return interpreter.InterpretedFunction(function)


def _call_device_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(function.fn).rewrite()(*args, **kwargs)


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1 if tensor.numel() else 0) * tensor.element_size()
