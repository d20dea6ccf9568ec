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

    The kernels are skipped, but torch's own ops still read their outputs. A zero is a valid index and count, where
    leftover memory could trip an assertion on the device, which ends CUDA for the whole process.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return result.zero_() if function in _ALLOCATORS else result


@contextmanager
def only_compiling() -> Iterator[None]:
    """Compile the GPU kernels that are launched within this block, in parallel, instead of running them.

    All are compiled when the block ends. A kernel that fails to compile raises its error later, when it runs.
    """
    import triton

    kernels: dict[Hashable, Any] = {}

    def submit(launch: Launch) -> None:
        variant = launch.kernel, launch.variant()
        if variant not in kernels:
            kernels[variant] = launch.on_gpu(only_compile=True)

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as pool:
        with triton.AsyncCompileMode(pool, ignore_errors=True), divert(submit), _ZeroedOutputs():
            yield
        # Triton 3.6 also builds a C launcher for each signature. Those that were compiled before have theirs.
        futures = [kernel for kernel in kernels.values() if isinstance(kernel, triton.FutureKernel)]
        compiled = [future.kernel for future in futures if future.kernel]
        by_signature = {tuple(kernel.src.signature.values()): kernel for kernel in compiled}
        for kernel in by_signature.values():
            pool.submit(triton.runtime.driver.active.launcher_cls, kernel.src, kernel.metadata)
