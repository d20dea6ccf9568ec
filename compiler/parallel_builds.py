"""Compiles many Triton kernels at once. One by one, as they are first launched, they would use a single core."""

import os
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tritium.kernels.runtime.launch import Launch, divert

_MAX_THREADS = 16
_ALLOCATORS = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}


class _ZeroedOutputs(TorchFunctionMode):
    """Fills new tensors with zeros.

    torch's own ops still run on the outputs of the kernels that do not. A zero is a valid index and count, where
    leftover memory could trip an assertion on the device, which ends CUDA for the whole process.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return result.zero_() if function in _ALLOCATORS else result


@contextmanager
def only_compiling() -> Iterator[None]:
    """Launches on a GPU do not run inside, and are compiled by the end. One that fails does so again when it runs."""
    import triton

    kernels: dict[Hashable, Any] = {}

    def submit(launch: Launch) -> None:
        if (variant := (launch.kernel, launch.variant())) not in kernels:
            kernels[variant] = launch.on_gpu(only_compile=True)

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as pool:
        with triton.AsyncCompileMode(pool, ignore_errors=True), divert(submit), _ZeroedOutputs():
            yield
        # Triton 3.6 also builds a C launcher for each signature. Those that were compiled before have theirs.
        fresh = filter(None, (each.kernel for each in kernels.values() if isinstance(each, triton.FutureKernel)))
        for each in {tuple(each.src.signature.values()): each for each in fresh}.values():
            pool.submit(triton.runtime.driver.active.launcher_cls, each.src, each.metadata)
