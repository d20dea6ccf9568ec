"""Orders a weight update or a memory release over all of an engine's devices.

An update is staged while steps go on. New requests are then held back, the open ones finish, and every device writes.
So one model gives a request all its tokens, and no page of the old weights is in use when the caches are emptied.
Only the requests of a paused engine do not finish: they give up their pages, and later go on with the new weights.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from tritium.engine.core.engine_core import EngineCore
from tritium.engine.core.thread import CoreThread
from tritium.engine.weight_update.commands import (
    CaptureGraphs,
    Commit,
    Discard,
    ExpectTensors,
    FinishStaging,
    JoinGroup,
    LeaveGroup,
    PrepareRelease,
    Release,
    Resume,
    StageBroadcasts,
    StageCheckpoint,
    StageTensor,
    TensorSpec,
    UpdateCommand,
)
from tritium.errors import InputError

TAGS = "weights", "kv_cache", "cuda_graph"
_POLL_SECONDS = 0.005
_STORAGE_SECONDS = 60  # for the last writes of pages, once no request is open
_RELEASED_MESSAGE = "the engine's memory is released; it takes requests again after resume_memory_occupation"

# Has every device's `WeightUpdateWorker` execute a command, and returns their answers.
OnAllDevices = Callable[[UpdateCommand], list[Any]]


class Switch(NamedTuple):
    """What an update does besides writing the weights."""

    abort_requests: bool  # the open ones end at once, instead of finishing on the old weights
    weight_version: str | None  # the new weights' label; None keeps the old one


class Updater:
    """Runs the phases of each update and release. Its methods run on neither the core's thread nor a rank's."""

    def __init__(self, on_all_devices: OnAllDevices, num_devices: int, on_gpu: bool, is_fallback: bool) -> None:
        self.on_all_devices = on_all_devices
        self.num_devices = num_devices
        self.on_gpu = on_gpu
        self.is_fallback = is_fallback
        self.lock = threading.Lock()  # whoever calls a method holds it
        self.groups: dict[str, JoinGroup] = {}  # the trainers' groups that the engine is in, by name
        self.released_tags: set[str] = set()

    def join_group(self, group: JoinGroup) -> None:
        """Have every device join a trainer's process group."""
        if group.uses_nccl and not self.on_gpu:
            raise InputError("backend='nccl' needs an engine on a GPU; use 'gloo'")
        if group.rank_offset + self.num_devices > group.world_size:
            raise InputError(
                f"world_size={group.world_size} has no room for this engine's {self.num_devices} ranks from "
                f"rank_offset={group.rank_offset}"
            )
        with self.leaving_on_failure(group.name):
            self.on_all_devices(group)
        self.groups[group.name] = group

    def leave_group(self, group_name: str) -> None:
        """Have every device leave a trainer's process group."""
        if self.groups.pop(group_name, None) is None:
            raise InputError(f"the engine is in no group named {group_name!r}")
        self.on_all_devices(LeaveGroup(group_name))

    @contextmanager
    def leaving_on_failure(self, group_name: str) -> Iterator[None]:
        """Leave a group if the block fails, since broadcasts that were not received would reach the next update."""
        try:
            yield
        except InputError as error:
            self.on_all_devices(LeaveGroup(group_name))
            if self.groups.pop(group_name, None) is None:
                raise
            raise InputError(f"{error}. The engine has left group {group_name!r}; join it again") from None

    def update_from_disk(self, core_thread: CoreThread, model_path: str, switch: Switch) -> None:
        """Replace all weights with a checkpoint's."""

        def stage() -> None:
            self.on_all_devices(StageCheckpoint(model_path))

        # While transformers loads, it changes torch's default dtype, which its code in a step may rely on.
        self._update(core_thread, stage, switch, drains_first=self.is_fallback)

    def update_from_tensors(self, core_thread: CoreThread, tensors: dict[str, Tensor], switch: Switch) -> None:
        """Replace some weights with a caller's tensors. One device reads them where they are."""

        def stage() -> None:
            self.on_all_devices(ExpectTensors([TensorSpec.of(name, values) for name, values in tensors.items()]))
            is_borrowed = self.num_devices == 1
            for name, values in tensors.items():
                sent_values = values if is_borrowed else values.to("cpu", copy=True)
                self.on_all_devices(StageTensor(name, sent_values, is_borrowed))

        self._update(core_thread, stage, switch)

    def update_from_group(
        self, core_thread: CoreThread, group_name: str, tensors: list[TensorSpec], switch: Switch
    ) -> None:
        """Replace some weights with the tensors that a trainer broadcasts."""
        if group_name not in self.groups:
            raise InputError(f"the engine is in no group named {group_name!r}; call init_weights_update_group first")

        def stage() -> None:
            self.on_all_devices(StageBroadcasts(group_name, tensors))
            until_received.close()  # the group is in step again, whatever fails from here on

        with ExitStack() as until_received:
            until_received.enter_context(self.leaving_on_failure(group_name))
            # Two NCCL communicators that run at once can deadlock, and a step may need all the memory that is free.
            self._update(core_thread, stage, switch, drains_first=self.groups[group_name].uses_nccl)

    def release(self, core_thread: CoreThread, tags: list[str], abort_requests: bool) -> None:
        """Refuse new requests, wait for the open ones, and free the memory of some tags."""
        new_tags = [tag for tag in tags if tag not in self.released_tags]
        if not new_tags:
            return

        def free_memory(core: EngineCore) -> None:
            self.on_all_devices(PrepareRelease(new_tags))
            if "kv_cache" in new_tags:
                core.flush_device()
            self.on_all_devices(Release())
            self.released_tags.update(new_tags)

        core_thread.call(lambda core: core.refuse(_RELEASED_MESSAGE)).result()
        try:
            with _drained(core_thread, abort_requests):
                core_thread.call_with_device_lock(free_memory).result()
        finally:
            self.on_all_devices(Discard())
            if not self.released_tags:
                core_thread.call(lambda core: core.refuse(None)).result()

    def resume(self, core_thread: CoreThread, tags: list[str]) -> None:
        """Take back the memory of some tags. Once the weights and the KV cache are back, serve requests again."""

        def take_back(core: EngineCore) -> None:
            """Run on the core's thread, since graphs are captured there."""
            for tag in tags:
                self.on_all_devices(Resume(tag))
                self.released_tags.discard(tag)
            if self.released_tags <= {"cuda_graph"}:
                self.on_all_devices(CaptureGraphs())
                self.released_tags.clear()
                core.refuse(None)

        if self.released_tags.intersection(tags):
            core_thread.call_with_device_lock(take_back).result()

    def _update(
        self, core_thread: CoreThread, stage: Callable[[], None], switch: Switch, drains_first: bool = False
    ) -> None:
        """Stage an update, drain the engine and commit. With `drains_first`, no step runs while it is staged."""

        def commit(core: EngineCore) -> None:
            self.on_all_devices(Commit())
            core.switch_weights(identities[0])
            if switch.weight_version is not None:
                core.set_weight_version(switch.weight_version)

        try:
            with ExitStack() as pause:
                if drains_first:
                    pause.enter_context(_drained(core_thread, switch.abort_requests))
                stage()
                identities = self.on_all_devices(FinishStaging())
                if any(identity != identities[0] for identity in identities):
                    raise InputError("the ranks did not all get the same weights")
                if not drains_first:
                    pause.enter_context(_drained(core_thread, switch.abort_requests))
                core_thread.call(commit).result()
        finally:
            self.on_all_devices(Discard())


@contextmanager
def _drained(core_thread: CoreThread, abort_requests: bool) -> Iterator[None]:
    """Within this context no request runs, and no KV page is on its way anywhere. New requests wait for its end."""
    core_thread.call(lambda core: core.hold(abort_requests)).result()
    try:
        _wait_until_idle(core_thread)
        yield
    finally:
        core_thread.call(lambda core: core.stop_holding()).result()


def _wait_until_idle(core_thread: CoreThread) -> None:
    """Wait for open requests however long they take, and then a limited time for KV storage."""
    deadline = time.monotonic() + _STORAGE_SECONDS
    while True:
        is_idle, is_serving = core_thread.call(lambda core: (core.idle, core.is_serving)).result()
        if is_idle:
            return
        if is_serving:
            deadline = time.monotonic() + _STORAGE_SECONDS
        elif time.monotonic() > deadline:
            raise InputError(f"nothing was changed: KV storage is still busy after {_STORAGE_SECONDS} seconds")
        time.sleep(_POLL_SECONDS)
