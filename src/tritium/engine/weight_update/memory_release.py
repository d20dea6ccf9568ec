"""Frees a runner's memory and takes it back.

A storage is shrunk to nothing and later grown again, so every view of it stays valid. Its address changes, so graphs
are captured anew.
"""

import ctypes
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves

from tritium.compiler.graphs import capturer
from tritium.compiler.memory import free_unused_memory
from tritium.compiler.native_graphs import NativeGraph, native_capturer
from tritium.engine.config.options import Options
from tritium.engine.worker.runner import Runner
from tritium.engine.worker.warm_up import WarmUp
from tritium.errors import InputError
from tritium.kernels.native.library import GRAPH_TOKENS


class Loan:
    """Some tensors' storages. If their contents are kept, a GPU's wait in host memory and a CPU's in a file."""

    def __init__(self, tensors: Iterable[Tensor], keeps_contents: bool) -> None:
        storages = {each._cdata: each for each in (t.untyped_storage() for t in tensors if not t.is_meta)}
        # One that maps a file is the system's to drop.
        self.sizes = [(each, each.nbytes()) for each in storages.values() if each.resizable() and each.nbytes()]
        self.copies: dict[int, UntypedStorage] = {}
        self.file: IO[bytes] | None = None
        for storage, size in self.sizes if keeps_contents else ():
            if storage.device.type != "cpu":
                self.copies[storage._cdata] = UntypedStorage(size).copy_(storage)
            else:
                self.file = self.file or tempfile.TemporaryFile(prefix="tritium-weights-")  # noqa: SIM115
                self.file.write(_memory(storage))
        if self.file:
            self.file.flush()

    def free(self) -> None:
        for storage, _ in self.sizes:
            storage.resize_(0)

    def take_back(self) -> None:
        """All or nothing."""
        try:
            if self.file:
                self.file.seek(0)
            for storage, size in self.sizes:
                storage.resize_(size)
                if self.copies:
                    storage.copy_(self.copies[storage._cdata])
                elif self.file and self.file.readinto(_memory(storage)) != size:  # type: ignore[attr-defined]
                    raise OSError("the file of the weights has been cut short")
        except BaseException:
            self.free()
            raise

    def __del__(self) -> None:
        if self.file:
            with suppress(OSError):
                self.file.close()


class MemoryRelease:
    def __init__(self, options: Options, runner: Runner) -> None:
        self.runner, self.kernels = runner, runner.kernels
        self.records_lazily = any(isinstance(each, NativeGraph) for each in runner.graphs.values())
        self.has_graphs = bool(runner.graphs)
        self.most_recorded = min(options.cuda_graph_max_bs or GRAPH_TOKENS, GRAPH_TOKENS)
        self.offered: dict[str, Loan] = {}
        self.lent: dict[str, Loan] = {}

    def offer(self, tags: list[str]) -> None:
        """The part of a release that can fail. It frees nothing."""
        self.runner.stream.record().synchronize()
        pools = (pool for _, cache in self.runner.kv_cache.layers for pool in cache)
        tensors = {"weights": self._weights(), "kv_cache": pools}
        try:
            self.offered = {tag: Loan(tensors[tag], tag == "weights") for tag in tags if tag in tensors}
        except (OSError, RuntimeError, MemoryError) as error:
            raise InputError(f"nothing was released, since the weights cannot be put aside: {error}") from None

    def lend(self) -> None:
        self.runner.graphs.clear()
        while self.offered:
            tag, self.lent[tag] = self.offered.popitem()
            self.lent[tag].free()
        self._give_to_the_system()

    def take_back(self, tag: str) -> None:
        if tag not in self.lent:  # this rank had room at an earlier try
            return
        try:
            self.lent[tag].take_back()
        except (OSError, RuntimeError, MemoryError) as error:
            self._give_to_the_system()
            raise InputError(f"{tag} cannot be resumed, and stays released: {str(error)[:300]}") from None
        del self.lent[tag]
        for binding in self.kernels.bound.values() if tag == "weights" else ():
            binding.packed = {weight.data_ptr(): (weight, forms) for weight, forms in binding.packed.values()}

    def capture(self) -> None:
        """Replace every graph. All ranks of a replica must do so together."""
        runner = self.runner
        if self.records_lazily:
            WarmUp(runner).record_lazily(self.most_recorded, native_capturer())
        elif self.has_graphs:
            WarmUp(runner).capture_graphs(capturer(self.kernels.device))

    def _weights(self) -> Iterator[Tensor]:
        drafter = self.runner.models.drafter
        for model in self.runner.model, drafter:
            yield from () if model is None else model.parameters()
        forms = [forms for each in self.kernels.bound.values() for _, forms in each.packed.values()]
        yield from (each for each in tree_leaves(forms) if isinstance(each, Tensor) and each.layout == torch.strided)

    def _give_to_the_system(self) -> None:
        free_unused_memory()
        trim_heap()


def trim_heap() -> None:
    """glibc keeps what it took for blocks of up to 32 MiB."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _memory(storage: UntypedStorage) -> Any:
    """Once numpy has seen a storage, it cannot be resized."""
    return (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
