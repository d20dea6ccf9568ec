"""The order of an update or a loan, over all of an engine's devices. It runs on neither the loop's thread nor a rank's.

An update is staged while steps go on. New requests are then held back, the open ones finish, and every device writes.
So one model gives a request all its tokens, and no page of the old weights is in use when the caches are emptied.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from torch import Tensor

from tritium.engine.core.engine_core import EngineCore
from tritium.errors import InputError

if TYPE_CHECKING:
    from tritium.engine.core.thread import CoreThread

TAGS = "weights", "kv_cache", "cuda_graph"
_POLL_SECONDS = 0.005
_STORAGE_SECONDS = 60  # for the last writes of pages, once no request is open
_REFUSAL = "the engine's memory is released; it takes requests again after resume_memory_occupation"

# Has every device's `WeightUpdateWorker` do an action, and gives their answers.
Everywhere = Callable[..., list[Any]]


class Updater:
    def __init__(self, everywhere: Everywhere, devices: int, on_gpu: bool, is_fallback: bool) -> None:
        self.everywhere, self.devices, self.on_gpu, self.is_fallback = everywhere, devices, on_gpu, is_fallback
        self.lock = threading.Lock()  # whoever calls a method holds it
        self.groups: dict[str, bool] = {}  # whether each uses NCCL
        self.released: set[str] = set()

    def join(self, host: str, port: int, rank_offset: int, size: int, name: str, backend: str | None) -> None:
        uses_nccl = backend == "nccl" if backend else self.on_gpu
        if uses_nccl and not self.on_gpu:
            raise InputError("backend='nccl' needs an engine on a GPU; use 'gloo'")
        if rank_offset + self.devices > size:
            raise InputError(
                f"world_size={size} has no room for this engine's {self.devices} ranks from rank_offset={rank_offset}"
            )
        with self.leaving_on_failure(name):
            place = {"host": host, "port": port, "rank_offset": rank_offset, "size": size}
            self.everywhere("join", **place, name=name, uses_nccl=uses_nccl)
        self.groups[name] = uses_nccl

    @contextmanager
    def leaving_on_failure(self, name: str) -> Iterator[None]:
        """Broadcasts that were not all received would be taken for the next update's."""
        try:
            yield
        except InputError as error:
            self.everywhere("leave", name=name)
            if self.groups.pop(name, None) is None:
                raise
            raise InputError(f"{error}. The engine has left group {name!r}; join it again") from None

    def from_disk(self, loop: "CoreThread", model_path: str, aborts: bool) -> None:
        # While transformers loads, it changes torch's default dtype, which its code in a step may rely on.
        self._update(loop, lambda: self.everywhere("read", model_path=model_path), aborts, alone=self.is_fallback)

    def from_tensors(self, loop: "CoreThread", tensors: dict[str, Tensor], aborts: bool) -> None:
        def stage() -> None:
            self.everywhere("expect", names=list(tensors), shapes=[each.shape for each in tensors.values()])
            for name, each in tensors.items():
                tensor = each if self.devices == 1 else each.to("cpu", copy=True)
                self.everywhere("take", name=name, tensor=tensor, is_lent=self.devices == 1)

        self._update(loop, stage, aborts)

    def from_group(self, loop: "CoreThread", group: str, declared: dict[str, Any], aborts: bool) -> None:
        def stage() -> None:
            self.everywhere("receive", group=group, **declared)
            until_received.close()

        if group not in self.groups:
            raise InputError(f"the engine is in no group named {group!r}; call init_weights_update_group first")
        with ExitStack() as until_received:
            until_received.enter_context(self.leaving_on_failure(group))
            # Two NCCL communicators that run at once can deadlock, and a step may need all the memory that is free.
            self._update(loop, stage, aborts, alone=self.groups[group])

    def release(self, loop: "CoreThread", tags: list[str], aborts: bool) -> None:
        if not (tags := [each for each in tags if each not in self.released]):
            return

        def lend(core: EngineCore) -> None:
            self.everywhere("offer", tags=tags)
            if "kv_cache" in tags:
                core.empty_device()
            self.everywhere("lend")
            self.released.update(tags)

        loop.call(lambda core: core.refuse(_REFUSAL)).result()
        try:
            with self._quiet(loop, aborts):
                loop.call_alone(lend).result()
        finally:
            self.everywhere("discard")
            if not self.released:
                loop.call(lambda core: core.refuse(None)).result()

    def resume(self, loop: "CoreThread", tags: list[str]) -> None:
        def take_back(core: EngineCore) -> None:
            for tag in tags:
                self.everywhere("take_back", tag=tag)
                self.released.discard(tag)
            if self.released <= {"cuda_graph"}:
                self.everywhere("capture")
                self.released.clear()
                core.refuse(None)

        if self.released & {*tags}:
            loop.call_alone(take_back).result()

    def _update(self, loop: "CoreThread", stage: Callable[[], object], aborts: bool, alone: bool = False) -> None:
        """If it must be staged `alone`, no step runs meanwhile."""

        def commit(core: EngineCore) -> None:
            self.everywhere("commit")
            core.forget_weights(identities[0])

        try:
            with self._quiet(loop, aborts) if alone else nullcontext():
                stage()
                identities = self.everywhere("finish")
                if any(each != identities[0] for each in identities):
                    raise InputError("the ranks did not all get the same weights")
                with nullcontext() if alone else self._quiet(loop, aborts):
                    loop.call(commit).result()
        finally:
            self.everywhere("discard")

    @contextmanager
    def _quiet(self, loop: "CoreThread", aborts: bool) -> Iterator[None]:
        """Within it no request runs, and no page is on its way anywhere."""
        loop.call(lambda core: core.hold(aborts)).result()
        try:
            deadline = time.monotonic() + _STORAGE_SECONDS
            while not (state := loop.call(lambda core: (core.idle, core.is_serving)).result())[0]:
                if state[1]:
                    deadline = time.monotonic() + _STORAGE_SECONDS
                elif time.monotonic() > deadline:
                    raise InputError(f"nothing was changed: KV storage is still busy after {_STORAGE_SECONDS} seconds")
                time.sleep(_POLL_SECONDS)
            yield
        finally:
            loop.call(lambda core: core.let_in()).result()
