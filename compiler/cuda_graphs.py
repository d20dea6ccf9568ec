"""CUDA graphs that survive garbage collection, the end of other graphs, and an earlier capture that failed."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import torch

Outputs = TypeVar("Outputs", covariant=True)


class CudaGraph(Generic[Outputs]):
    """The launches of one call of `function` on the current stream.

    Graphs of one memory pool overwrite each other's outputs, so those are read before the next replay.
    """

    def __init__(self, function: Callable[[], Outputs], pool: Any = None) -> None:
        self.graph = torch.cuda.CUDAGraph()
        pool = pool or torch.cuda.graph_pool_handle()
        with _without_garbage_collection(), _own_cublas_workspace(), _capturing(self.graph, pool):
            self.outputs = function()

    def replay(self) -> Outputs:
        """Launch the captured work again, and return the same output tensors."""
        self.graph.replay()
        return self.outputs


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Capture the block into `graph`. Only an error from ending the capture means that torch needs repair."""
    # "thread_local" lets other threads, and other engines, use the device meanwhile.
    capture = torch.cuda.graph(graph, pool, torch.cuda.current_stream(), capture_error_mode="thread_local")
    capture.__enter__()
    try:
        yield
    finally:
        try:
            capture.__exit__(None, None, None)
        except RuntimeError:
            _end_invalid_capture(pool)
            raise


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Turn the garbage collector off for a while.

    A finaliser may wait for the device or destroy an older graph, and either invalidates a capture.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Keep the graph from using a cuBLAS workspace that torch may free before the graph's last replay.

    torch caches a workspace for each stream, and release 2.13 frees it whenever a graph of that stream is destroyed.
    Destroying a graph first makes cuBLAS allocate anew, in the capture's pool, which lives as long as the graph.
    Destroying one afterwards keeps later work out of that pool. Release 2.11 never frees the workspace.

    torch's function that frees all workspaces would break the graphs of a trainer in the same process.
    """
    _capture_and_destroy_a_graph()
    yield
    _capture_and_destroy_a_graph()


def _capture_and_destroy_a_graph() -> None:
    """Capture a trivial graph and destroy it, only for the side effects on torch's state."""
    operand = torch.empty(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    operand.zero_()  # torch warns of an empty graph
    graph.capture_end()
    graph.reset()


def _end_invalid_capture(pool: Any) -> None:
    """Undo what torch leaves behind when the driver has invalidated a capture.

    Its allocator would never return the pool to the driver, and its default generator would refuse to sample.
    """
    device = torch.cuda.current_device()
    with suppress(RuntimeError):  # release 2.13 has done this itself
        torch._C._cuda_endAllocateToPool(device, pool)
    if torch.__version__ < "2.14":  # the releases that are known not to do it; releasing twice would abort
        torch._C._cuda_releasePool(device, pool)
    with suppress(RuntimeError):  # a fault on the device fails this too
        _capture_and_destroy_a_graph()
