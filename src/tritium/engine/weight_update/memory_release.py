"""Frees a runner's memory for a trainer on the same device, and takes it back.

A storage is shrunk to nothing and later grown again, so every view of it stays valid. Its address changes, so graphs
are captured anew.
"""

import ctypes
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from io import BufferedRandom
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from tritium.compiler.graphs import capturer
from tritium.compiler.memory import free_unused_memory
from tritium.compiler.native_graphs import NativeGraph, native_capturer
from tritium.engine.config.options import Options
from tritium.engine.worker.runner import Runner
from tritium.engine.worker.warm_up import WarmUp
from tritium.errors import InputError
from tritium.kernels.native.huge_pages import move_to_huge_pages
from tritium.kernels.native.library import GRAPH_TOKENS


class _SizedStorage(NamedTuple):
    """A storage and the size that it has while it is not released."""

    storage: UntypedStorage
    num_bytes: int


class ReleasableMemory:
    """The storages of some tensors. Kept contents are saved to host memory from a GPU, and to a file from a CPU."""

    def __init__(self, tensors: Iterable[Tensor], keeps_contents: bool) -> None:
        """Save the contents if they are to be kept. Nothing is freed yet."""
        self.host_copies: dict[int, UntypedStorage] = {}  # by the identity of a GPU's storage
        self.file: BufferedRandom | None = None
        storages = (tensor.untyped_storage() for tensor in tensors if not tensor.is_meta)
        distinct = {storage._cdata: storage for storage in storages}
        # A storage that maps a file cannot be resized, and is the system's to drop.
        self.storages = [
            _SizedStorage(storage, storage.nbytes())
            for storage in distinct.values()
            if storage.resizable() and storage.nbytes()
        ]
        if keeps_contents:
            self._save_contents()

    def free(self) -> None:
        for storage, _ in self.storages:
            storage.resize_(0)

    def restore(self) -> None:
        """Allocate every storage again, with any saved contents. If that fails, all are free again."""
        try:
            if self.file:
                self.file.seek(0)
            for storage, num_bytes in self.storages:
                storage.resize_(num_bytes)
                if self.host_copies:
                    storage.copy_(self.host_copies[storage._cdata])
                elif self.file and self.file.readinto(_as_buffer(storage)) != num_bytes:
                    raise OSError("the file of the weights has been cut short")
        except BaseException:
            self.free()
            raise

    def _save_contents(self) -> None:
        """Copy each storage to where it waits while it is released."""
        for storage, num_bytes in self.storages:
            if storage.device.type != "cpu":
                self.host_copies[storage._cdata] = UntypedStorage(num_bytes).copy_(storage)
                continue
            if self.file is None:
                self.file = tempfile.TemporaryFile(prefix="tritium-weights-")  # noqa: SIM115
            self.file.write(_as_buffer(storage))
        if self.file:
            self.file.flush()

    def __del__(self) -> None:
        if self.file:
            with suppress(OSError):
                self.file.close()


class MemoryRelease:
    """Releases and resumes one device's weights, KV cache and graphs."""

    def __init__(self, options: Options, runner: Runner) -> None:
        self.runner = runner
        self.kernels = runner.kernels
        self.has_graphs = bool(runner.graphs)
        # A CPU's graphs are recorded while their first step runs.
        self.records_lazily = any(isinstance(graph, NativeGraph) for graph in runner.graphs.values())
        self.max_recorded_tokens = min(options.cuda_graph_max_bs or GRAPH_TOKENS, GRAPH_TOKENS)
        self.prepared: dict[str, ReleasableMemory] = {}  # by tag
        self.released: dict[str, ReleasableMemory] = {}

    def prepare(self, tags: list[str]) -> None:
        """Do the part of a release that can fail. Nothing is freed yet."""
        self.runner.stream.record().synchronize()
        try:
            if "weights" in tags:
                self.prepared["weights"] = ReleasableMemory(self.runner.models.weight_tensors(), keeps_contents=True)
            if "kv_cache" in tags:
                pools = (pool for _, cache in self.runner.kv_cache.layers for pool in cache)
                self.prepared["kv_cache"] = ReleasableMemory(pools, keeps_contents=False)
        except (OSError, RuntimeError, MemoryError) as error:
            raise InputError(f"nothing was released, since the weights cannot be put aside: {error}") from None

    def cancel(self) -> None:
        """Forget what was prepared and not released."""
        self.prepared = {}

    def release(self) -> None:
        """Free the graphs and the memory that was prepared."""
        self.runner.graphs.clear()
        while self.prepared:
            tag, memory = self.prepared.popitem()
            self.released[tag] = memory
            memory.free()
        _return_memory_to_system()

    def resume(self, tag: str) -> None:
        """Take back one tag's memory. If there is no room, it stays released."""
        if tag not in self.released:  # this rank had room at an earlier try
            return
        try:
            self.released[tag].restore()
        except (OSError, RuntimeError, MemoryError) as error:
            _return_memory_to_system()
            raise InputError(f"{tag} cannot be resumed, and stays released: {str(error)[:300]}") from None
        del self.released[tag]
        if tag == "weights":
            # A binding finds a packed weight by its address, which has changed.
            for binding in self.kernels.bound.values():
                binding.packed = {weight.data_ptr(): (weight, layouts) for weight, layouts in binding.packed.values()}
            move_to_huge_pages(self.runner.models.weight_tensors())

    def capture_graphs(self) -> None:
        """Replace every graph. All ranks of a replica must do so together."""
        if self.records_lazily:
            WarmUp(self.runner).record_lazily(self.max_recorded_tokens, native_capturer(self.runner.kernels.dtype))
        elif self.has_graphs:
            WarmUp(self.runner).capture_graphs(capturer(self.kernels.device))


def trim_heap() -> None:
    """Make glibc return the freed blocks of up to 32 MiB that it would keep."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _return_memory_to_system() -> None:
    free_unused_memory()
    trim_heap()


def _as_buffer(storage: UntypedStorage) -> Any:
    """Return a storage's bytes without going through numpy, after which it could not be resized."""
    return (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
