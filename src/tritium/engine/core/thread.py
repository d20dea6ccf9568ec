"""The thread that builds and drives a core. Other threads reach the core only by sending it calls."""

import gc
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from tritium.compiler.memory import free_unused_memory
from tritium.engine.core.engine_core import EngineCore
from tritium.errors import EngineError, drop_frames

Answer = TypeVar("Answer")

# Starting and stopping wait for the whole device, which is illegal while another engine captures a graph.
_DEVICE_LOCK = threading.Lock()


class CoreThread:
    def __init__(self, build: Callable[[], EngineCore]) -> None:
        self.inbox: SimpleQueue[tuple[Callable[[EngineCore], Any], Future[Any]] | None] = SimpleQueue()
        self.lock = threading.RLock()
        self.stopped: str | None = None  # why no more calls are taken
        ready: Future[None] = Future()
        # Building happens there too: a CUDA stream belongs to a thread, and a second team of CPU threads slows both.
        self.thread = threading.Thread(target=self._run, args=(build, ready), name="tritium", daemon=True)
        self.thread.start()
        try:
            ready.result()
        except BaseException:
            self.inbox.put(None)
            raise

    def call(self, function: Callable[[EngineCore], Answer]) -> Future[Answer]:
        """Run `function` between two steps."""
        future: Future[Answer] = Future()
        with self.lock:
            if self.stopped:
                raise EngineError(self.stopped)
            if not self.thread.is_alive():
                raise EngineError("an engine does not survive a fork; make it in the process that uses it")
            self.inbox.put((function, future))
        return future

    def call_with_device_lock(self, function: Callable[[EngineCore], Answer]) -> Future[Answer]:
        """For one that captures graphs or frees the device."""

        def locked(core: EngineCore) -> Answer:
            with _DEVICE_LOCK:
                return function(core)

        return self.call(locked)

    def stop(self) -> None:
        """Abort what is open, end the thread and free the device."""
        self._close("the engine has been shut down")
        if threading.current_thread() is not self.thread:
            self.thread.join()
            # A finaliser may run this on any thread, so it must not wait; the memory is free to torch either way.
            if _DEVICE_LOCK.acquire(blocking=False):
                try:
                    free_unused_memory()
                finally:
                    _DEVICE_LOCK.release()
            else:
                gc.collect()

    def _close(self, reason: str) -> None:
        with self.lock:
            if not self.stopped:
                self.stopped = reason
                self.inbox.put(None)

    @torch.inference_mode()
    def _run(self, build: Callable[[], EngineCore], ready: Future[None]) -> None:
        with _DEVICE_LOCK:
            try:
                core = build()
            except BaseException as error:
                drop_frames(error)
                free_unused_memory()
                ready.set_exception(error)
                return
        core.lost.add_done_callback(self._wake)
        ready.set_result(None)
        with closing(core):
            self._drive(core)

    def _wake(self, lost: Future[None]) -> None:
        """A core that fails while it is idle must stop too."""
        self.inbox.put((lambda core: lost.result(), Future()))

    def _drive(self, core: EngineCore) -> None:
        try:
            while self._serve_calls(core):
                core.step()
            core.abort(core.jobs.values(), "the engine was shut down")
            core.drain()
        except BaseException as error:
            failure = EngineError(f"the engine failed: {error if isinstance(error, EngineError) else repr(error)}")
            failure.__cause__ = drop_frames(error)
            self._close(str(failure))
            with suppress(InvalidStateError):
                core.lost.set_exception(failure)
            for job in core.jobs.values():
                job.deliver(failure)
            while not self.inbox.empty():
                if (call := self.inbox.get()) and call[1].set_running_or_notify_cancel():
                    call[1].set_exception(failure)

    def _serve_calls(self, core: EngineCore) -> bool:
        """Answer the calls that have come, and wait for more while there is no work. False means stop."""
        for _ in range(self.inbox.qsize() or core.idle):
            if (call := self.inbox.get()) is None:
                return False
            function, future = call
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(core))
                except BaseException as error:
                    future.set_exception(drop_frames(error))
                    if not isinstance(error, ValueError):
                        raise
        return True
