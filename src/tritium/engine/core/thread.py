"""The thread that builds and drives an `EngineCore`. Other threads reach the core only by sending it calls."""

import gc
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import torch

from tritium.compiler.memory import free_unused_memory
from tritium.engine.core.engine_core import EngineCore
from tritium.errors import EngineError, drop_frames

Answer = TypeVar("Answer")

# Starting and stopping synchronize the whole device, which is illegal while another engine captures a CUDA graph.
_DEVICE_LOCK = threading.Lock()

_log = logging.getLogger("tritium")


class _Call(NamedTuple):
    """A function to run on the core's thread, and the future of its result."""

    function: Callable[[EngineCore], Any]
    future: Future[Any]


class CoreThread:
    """Builds a core, and then alternates between serving calls and stepping it. It sleeps while the core is idle.

    The constructor returns once `build` has, and raises what that raised.
    """

    def __init__(self, build: Callable[[], EngineCore]) -> None:
        self.inbox: SimpleQueue[_Call | None] = SimpleQueue()  # None tells the thread to end
        self.lock = threading.RLock()
        self.stopped: str | None = None  # why no more calls are taken
        # Runs on the thread after each step, and once more when the core has stopped.
        self.after_step: Callable[[EngineCore], None] = lambda core: None
        ready: Future[None] = Future()
        # The thread also builds the core: a CUDA stream belongs to a thread, and a second pool of CPU threads would
        # slow the first.
        self.thread = threading.Thread(target=self._run, args=(build, ready), name="tritium", daemon=True)
        self.thread.start()
        try:
            ready.result()
        except BaseException:
            self.inbox.put(None)
            raise

    def call(self, function: Callable[[EngineCore], Answer]) -> Future[Answer]:
        """Run `function` between two steps. If it raises anything but a `ValueError`, the engine fails."""
        future: Future[Answer] = Future()
        with self.lock:
            if self.stopped:
                raise EngineError(self.stopped)
            if not self.thread.is_alive():
                raise EngineError("an engine does not survive a fork; make it in the process that uses it")
            self.inbox.put(_Call(function, future))
        return future

    def call_with_device_lock(self, function: Callable[[EngineCore], Answer]) -> Future[Answer]:
        """Like `call`, for a function that captures graphs or frees memory. No other engine does so meanwhile."""

        def call_locked(core: EngineCore) -> Answer:
            with _DEVICE_LOCK:
                return function(core)

        return self.call(call_locked)

    def stop(self) -> None:
        """Abort the open jobs, end the thread and free the device."""
        self._refuse_calls("the engine has been shut down")
        if threading.current_thread() is self.thread:
            return
        self.thread.join()
        # A finaliser may run this on any thread, so it must not wait for the lock. torch can reuse the memory anyway.
        if not _DEVICE_LOCK.acquire(blocking=False):
            gc.collect()
            return
        try:
            free_unused_memory()
        finally:
            _DEVICE_LOCK.release()

    def _refuse_calls(self, reason: str) -> None:
        """Take no more calls, and have the thread end after those that it has."""
        with self.lock:
            if not self.stopped:
                self.stopped = reason
                self.inbox.put(None)

    @torch.inference_mode()
    def _run(self, build: Callable[[], EngineCore], ready: Future[None]) -> None:
        """Build the core, drive it until it stops or fails, and close it. This is the thread's body."""
        with _DEVICE_LOCK:
            try:
                core = build()
            except BaseException as error:
                drop_frames(error)
                free_unused_memory()
                ready.set_exception(error)
                return
        core.lost.add_done_callback(self._wake_to_fail)
        ready.set_result(None)

        with closing(core):
            try:
                while self._serve_calls(core):
                    core.step()
                    self.after_step(core)
                core.abort(core.jobs.values(), "the engine was shut down")
                core.drain()
            except BaseException as error:
                self._fail(core, error)
            self.after_step(core)

    def _wake_to_fail(self, lost: Future[None]) -> None:
        """Send the thread a call that raises why the workers were lost, so that an idle core stops too."""
        self.inbox.put(_Call(lambda core: lost.result(), Future()))

    def _serve_calls(self, core: EngineCore) -> bool:
        """Answer the calls that have come. If there are none and the core is idle, wait for one.

        Return False if the thread must end.
        """
        num_calls = self.inbox.qsize()
        if num_calls == 0 and core.idle:
            num_calls = 1
        for _ in range(num_calls):
            call = self.inbox.get()
            if call is None:
                return False
            if not call.future.set_running_or_notify_cancel():
                continue
            try:
                call.future.set_result(call.function(core))
            except BaseException as error:
                call.future.set_exception(drop_frames(error))
                if not isinstance(error, ValueError):  # which is the caller's fault, and has changed nothing
                    raise
        return True

    def _fail(self, core: EngineCore, error: BaseException) -> None:
        """Tell the workers, the open jobs and the waiting calls that the engine has failed."""
        cause = str(error) if isinstance(error, EngineError) else repr(error)
        failure = EngineError(f"the engine failed: {cause}")
        failure.__cause__ = drop_frames(error)
        _log.info("the engine stops", exc_info=error)  # a script sees the cause in its `EngineError`
        self._refuse_calls(str(failure))
        with suppress(InvalidStateError):
            core.lost.set_exception(failure)
        for job in core.jobs.values():
            job.deliver(failure)
        while not self.inbox.empty():
            call = self.inbox.get()
            if call and call.future.set_running_or_notify_cancel():
                call.future.set_exception(failure)
