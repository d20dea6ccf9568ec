"""Compiles many Triton kernels at once. One by one, as they are first launched, they would use a single core."""

import os
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from tritium.kernels.launch import Launch, divert

_MAX_THREADS = 16


@contextmanager
def only_compiling() -> Iterator[None]:
    """Launches on a GPU do not run inside, and are compiled by the end. One that fails does so again when it runs."""
    import triton

    kernels: dict[Hashable, Any] = {}

    def submit(launch: Launch) -> None:
        if (variant := (launch.kernel, launch.variant())) not in kernels:
            kernels[variant] = launch.on_gpu(only_compile=True)

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as pool:
        with triton.AsyncCompileMode(pool, ignore_errors=True), divert(submit):
            yield
        # Triton 3.6 also builds a C launcher for each signature. Those that were compiled before have theirs.
        fresh = filter(None, (each.kernel for each in kernels.values() if isinstance(each, triton.FutureKernel)))
        for each in {tuple(each.src.signature.values()): each for each in fresh}.values():
            pool.submit(triton.runtime.driver.active.launcher_cls, each.src, each.metadata)
