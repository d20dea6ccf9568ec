"""Runs a launch's programs one after another. Compiled kernels can still be used in the same process."""

import inspect
import threading
from collections.abc import Iterable
from itertools import product
from typing import Any

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.language import target_info
from triton.runtime import interpreter, jit
from triton.runtime.errors import InterpreterError

from tritium.kernels.runtime.interpreter.call import KernelCall
from tritium.kernels.runtime.interpreter.language import changed, language
from tritium.kernels.runtime.interpreter.memory import Memory, Traffic
from tritium.kernels.runtime.interpreter.rewriting import rewritten

# The interpreter patches `triton.language` for the whole process, so nothing else may use it meanwhile.
LANGUAGE_LOCK = threading.RLock()

Program = tuple[int, ...]  # a program's ids along the three axes of the grid


def interpret(launch: KernelCall, capability: int = 90) -> Traffic:
    """Run a launch on CPU tensors. An access that leaves the argument that it started in is an error.

    A kernel that asks `tl.target_info` for its GPU is told `capability`.
    """
    memory = Memory(launch)
    run_programs(memory, product(*map(range, grid_of(launch))), capability)
    return memory.traffic


def grid_of(launch: KernelCall) -> tuple[int, ...]:
    """Return a launch's grid, padded with ones to three axes."""
    return (*launch.grid, 1, 1)[:3]


def run_programs(memory: Memory, programs: Iterable[Program], capability: int) -> None:
    """Run some programs of the launch that `memory` was made for."""
    changes = [
        (interpreter.interpreter_semantic, "builder", memory),
        (target_info, "cuda_capability_geq", lambda major, minor=0: capability >= 10 * major + minor),
        (jit.JITFunction, "__call__", _call_device_function),
    ]
    with LANGUAGE_LOCK, changed(language()), changed(changes), np.errstate(all="ignore"):
        arguments = _arguments(memory)
        function = rewritten(memory.launch.kernel.fn)
        memory.set_grid_dim(*grid_of(memory.launch))
        try:
            for program in programs:
                memory.set_grid_idx(*program)
                function(**arguments)
        except Exception as error:
            raise InterpreterError(repr(error)) from error


def _arguments(memory: Memory) -> dict[str, Any]:
    """Return the kernel's arguments by name, with the types that they have on a GPU."""
    arguments = {}
    for parameter in memory.launch.kernel.params:
        value = memory.arguments.get(parameter.name, parameter.default)
        if value is inspect.Parameter.empty:
            continue
        if parameter.is_constexpr:
            arguments[parameter.name] = value
        elif isinstance(value, bool):
            arguments[parameter.name] = tl.tensor(memory.get_int1(value), tl.int1)
        elif isinstance(value, float):  # as a Python number, it would not widen a 16-bit tile that it multiplies
            arguments[parameter.name] = tl.tensor(memory.get_fp32(value), tl.float32)
        elif isinstance(value, int) and 2**31 <= value < 2**63:
            arguments[parameter.name] = tl.tensor(memory.get_int64(value), tl.int64)
        elif isinstance(value, Tensor):
            pointer = interpreter._implicit_cvt(value)
            pointer.handle.data[0] = memory.address_of(parameter.name)
            arguments[parameter.name] = pointer
        else:
            arguments[parameter.name] = interpreter._implicit_cvt(value)
    return arguments


def _call_device_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Interpret a Triton function that a kernel calls."""
    return rewritten(function.fn)(*args, **kwargs)
