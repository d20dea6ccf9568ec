"""The object to which `tritium.Engine` delegates weight updates and memory release."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from os import PathLike, fspath
from typing import Any, TypeVar

import torch

from tritium import values
from tritium.engine.core.thread import CoreThread
from tritium.engine.weight_update.arguments import (
    check_named_tensors,
    check_options,
    check_switch,
    check_tags,
    check_tensor_specs,
)
from tritium.engine.weight_update.commands import JoinGroup
from tritium.engine.weight_update.updater import Updater
from tritium.errors import EngineError, drop_frames, unknown_name
from tritium.messaging.peer import quick

DEFAULT_GROUP = "weight_update_group"
_BACKENDS = "nccl", "gloo"
_TICK_SECONDS = 0.25

Value = TypeVar("Value")
Outcome = tuple[bool, str]  # as SGLang gives it. A failure is raised, so the first is always true


class WeightUpdates:
    """Checks the arguments of the engine's update methods, and runs them one at a time, each on a thread of its own.

    An update is all or nothing. Requests that are open when it is ready finish on the old weights, unless
    `abort_all_requests`; later ones wait, and get the new. `flush_cache` changes nothing: old pages always go.

    A frontend in another process calls these methods too, so their types can be sent. `Engine` has the exact types.
    """

    def __init__(self, core_thread: CoreThread, updater: Updater) -> None:
        self._core_thread = core_thread
        self._updater = updater
        self._weights_path: str | None = None

    @quick
    def weights_path(self) -> str | None:
        """Return where the latest update from disk came from, or None if there has been none."""
        return self._weights_path

    def update_weights_from_disk(
        self,
        model_path: Any,
        load_format: str | None = None,
        *,
        abort_all_requests: bool = False,
        weight_version: str | None = None,
    ) -> Outcome:
        """Take all weights from a folder or a model on the hub, whose config must be the running model's."""
        path = values.text("model_path", fspath(model_path) if isinstance(model_path, PathLike) else model_path)
        switch = check_switch(abort_all_requests, weight_version, load_format)

        def update() -> None:
            self._updater.update_from_disk(self._core_thread, path, switch)
            self._weights_path = path

        self._run(update)
        return True, f"the weights are now those of {path}"

    def update_weights_from_tensor(
        self,
        named_tensors: Any,
        load_format: str | None = None,
        flush_cache: bool = True,
        *,
        abort_all_requests: bool = False,
        weight_version: str | None = None,
    ) -> Outcome:
        """Replace some weights or all. Each tensor is unsharded, and named as in a checkpoint or in transformers."""
        switch = check_switch(abort_all_requests, weight_version, load_format, flush_cache)
        tensors = check_named_tensors(named_tensors)
        for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # other streams will read them
        self._run(lambda: self._updater.update_from_tensors(self._core_thread, tensors, switch))
        return True, f"{len(tensors)} tensors were updated"

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = DEFAULT_GROUP,
        backend: str | None = None,
    ) -> Outcome:
        """Join a trainer's group, in place of any of that name. The engine's ranks are those from `rank_offset` on.

        `backend` is nccl or gloo; by default nccl on a GPU.
        """
        group = JoinGroup(
            host=values.text("master_address", master_address),
            port=values.integer("master_port", master_port, 1, 65535),
            rank_offset=values.integer("rank_offset", rank_offset, 1),
            world_size=values.integer("world_size", world_size, 2, 1 << 20),
            name=values.text("group_name", group_name),
            uses_nccl=self._updater.on_gpu if backend is None else backend == "nccl",
        )
        if backend is not None and backend not in _BACKENDS:
            raise unknown_name("backend", backend, _BACKENDS)
        self._run(lambda: self._updater.join_group(group))
        return True, f"the engine has joined group {group.name!r}"

    def destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> Outcome:
        """Leave a trainer's group."""
        group = values.text("group_name", group_name)
        self._run(lambda: self._updater.leave_group(group))
        return True, f"the engine has left group {group!r}"

    def update_weights_from_distributed(
        self,
        names: Any,
        dtypes: Any,
        shapes: Any,
        group_name: str = DEFAULT_GROUP,
        flush_cache: bool = True,
        load_format: str | None = None,
        *,
        abort_all_requests: bool = False,
        weight_version: str | None = None,
    ) -> Outcome:
        """Replace some weights or all with the tensors that the group's rank 0 broadcasts, in this order."""
        group = values.text("group_name", group_name)

        def update() -> None:
            # The trainer is sending already, so even a malformed call puts the group out of step.
            with self._updater.leaving_on_failure(group):
                switch = check_switch(abort_all_requests, weight_version, load_format, flush_cache)
                tensors = check_tensor_specs(names, dtypes, shapes)
            self._updater.update_from_group(self._core_thread, group, tensors, switch)

        self._run(update)
        return True, f"{len(names)} tensors were updated"

    def release_memory_occupation(self, tags: Any = None, *, abort_all_requests: bool = False) -> None:
        """Once the open requests have ended, free the graphs and what `tags` names: by default weights and kv_cache.

        Requests are refused until all of it has been resumed.
        """
        checked_tags = check_tags(tags)
        abort_requests = check_options(abort_all_requests)
        self._run(lambda: self._updater.release(self._core_thread, checked_tags, abort_requests))

    def resume_memory_occupation(self, tags: Any = None) -> None:
        """Take the memory back. The weights are as they were, and the device's cache is empty."""
        checked_tags = check_tags(tags)
        self._run(lambda: self._updater.resume(self._core_thread, checked_tags))

    def _run(self, work: Callable[[], None]) -> None:
        """Do some work on another thread and wait for it, so that an interrupt never ends an update halfway."""

        def work_with_lock() -> None:
            self._core_thread.call(lambda core: None)  # which fails once the engine has stopped
            with self._updater.lock:
                work()

        future = in_thread(work_with_lock)
        while not wait([future], _TICK_SECONDS).done:
            self._raise_if_stopped()
        if future.exception():
            self._raise_if_stopped()
        future.result()

    def _raise_if_stopped(self) -> None:
        if self._core_thread.stopped:
            raise EngineError(self._core_thread.stopped)


def in_thread(work: Callable[[], Value]) -> Future[Value]:
    """Start some work on a new thread, and return its future.

    The thread ends with its work and takes its pool of CPU threads along, which would otherwise slow the core's.
    """
    future: Future[Value] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(drop_frames(error))

    threading.Thread(target=run, name="tritium-update", daemon=True).start()
    return future
