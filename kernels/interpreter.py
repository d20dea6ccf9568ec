"""Triton's interpreter, with every address checked and every byte counted, beside compiled kernels in one process."""

import inspect
import threading
from collections import Counter
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
from torch import Tensor
from triton.language import target_info
from triton.runtime import interpreter, jit
from triton.runtime.errors import InterpreterError

from tritium.kernels.interpreter_language import changed, language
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
    load, store = (partial(getattr(type(builder), f"create_masked_{name}"), builder) for name in ("load", "store"))

    def count(moved: Counter[str], pointers: Any, mask: Any) -> None:
        where, shape = np.asarray(mask.data, bool), pointers.data.shape
        addresses = pointers.data[where if where.shape == shape else np.broadcast_to(where, shape)]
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

    own = [
        (builder, "create_masked_load", checked_load),
        (builder, "create_masked_store", checked_store),
        (builder, "create_dot", _dot),
        (target_info, "cuda_capability_geq", lambda *_: False),  # even beside a GPU
        (jit.JITFunction, "__call__", _call_device_function),
    ]
    with LANGUAGE_LOCK, changed(language()), changed(own), np.errstate(all="ignore"):
        _run(launch)
    return traffic


def _run(launch: Launch) -> None:
    builder, kernel = interpreter.interpreter_builder, launch.kernel
    given = dict(zip(kernel.arg_names, launch.args, strict=False)) | launch.constants
    args = {
        each.name: value if each.is_constexpr else interpreter._implicit_cvt(value)
        for each in kernel.params
        if (value := given.get(each.name, each.default)) is not inspect.Parameter.empty
    }
    function, grid = _rewritten(kernel.fn), (*launch.grid, 1, 1)[:3]
    builder.set_grid_dim(*grid)
    try:
        for program in product(*map(range, grid)):
            builder.set_grid_idx(*program)
            function(**args)
    except Exception as error:
        raise InterpreterError(repr(error)) from error


def _dot(a: Any, b: Any, addend: Any, *_: Any) -> Any:
    """In float64, because BLAS sums a row by its place in the tile, which a GPU does not."""
    total = a.data.astype(np.float64) @ b.data.astype(np.float64) + addend.data
    return interpreter.TensorHandle(total.astype(addend.data.dtype), addend.dtype.scalar)


@cache
def _rewritten(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _call_device_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(function.fn)(*args, **kwargs)


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1 if tensor.numel() else 0) * tensor.element_size()
