"""Runs candidates in a child process, so that one that crashes or hangs takes only that process with it."""

import faulthandler
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from filelock import FileLock, Timeout

from tritium.perf.tune.trials import Rejected
from tritium.plugins import load_plugins

_MAX_REASON_CHARS = 300
_MAX_POOL_WORKERS = 32

Job = TypeVar("Job")
Result = TypeVar("Result")

# The first comparison imports much of torch. Done here, in the fork server, it costs a fresh worker nothing.
torch.testing.assert_close(torch.ones(1), torch.ones(1))


class OutOfTime(Exception):
    """The run's time budget is spent. No candidate is to blame."""


class Worker:
    """A child process that runs functions on request. It starts at the first call, and again after a `close`."""

    def __init__(self, plugins: Sequence[str], deadline: float) -> None:
        self.plugins = plugins
        self.deadline = deadline  # a time of `time.monotonic()`
        self.process: BaseProcess | None = None

    def call(self, timeout: float, function: Callable[..., Any], *args: Any, restart_after_failure: bool = True) -> Any:
        """Return `function(*args)`, computed in the child process.

        An exception, a crash or a timeout raises `Rejected`. Reaching the deadline raises `OutOfTime`.
        """
        if time.monotonic() >= self.deadline:
            raise OutOfTime
        process = self.process or self._start()
        wait_seconds = min(timeout, self.deadline - time.monotonic())
        try:
            self.pipe.send((timeout, function, args))
            if not self.pipe.poll(max(wait_seconds, 0)):
                self.close()
                if wait_seconds < timeout:
                    raise OutOfTime
                raise Rejected("hung", f"no answer in {timeout:g} s")
            verdict, result = self.pipe.recv()
        except (EOFError, OSError):
            process.join(5)
            status = process.exitcode
            self.close()
            raise Rejected("crashed", f"its process ended with status {status}") from None
        if not verdict:
            return result
        if restart_after_failure:
            self.close()  # a wrong kernel may have written anywhere, and a CUDA error outlives its kernel
        one_line_reason = " ".join(result.split())
        raise Rejected(verdict, one_line_reason[-_MAX_REASON_CHARS:])

    def close(self) -> None:
        """Kill the child process, if there is one."""
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.pipe.close()
            self.process = None

    def stop(self) -> None:
        """Kill the child process from any thread, and keep it from starting again."""
        self.deadline = 0
        if process := self.process:
            process.kill()  # another thread may be waiting for it, and will then clean up

    def _start(self) -> BaseProcess:
        # The fork server imports torch once, so that a fresh worker takes milliseconds.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self.pipe, child_pipe = context.Pipe()
        process = context.Process(target=_serve, args=(child_pipe, self.plugins, torch.get_num_threads()), daemon=True)
        process.start()
        self.process = process
        child_pipe.close()
        return process


class WorkerPool:
    """A worker for each core, for jobs that time nothing."""

    def __init__(self, plugins: Sequence[str], deadline: float) -> None:
        num_workers = min(os.cpu_count() or 1, _MAX_POOL_WORKERS)
        self.workers = [Worker(plugins, deadline) for _ in range(num_workers)]

    def map(self, run: Callable[[Worker, Job], Result], jobs: Sequence[Job]) -> Iterator[tuple[Job, Result]]:
        """Call `run` with an idle worker for each job, in parallel. Yield each job with its result, in order."""
        idle_workers = SimpleQueue[Worker]()
        for worker in self.workers:
            idle_workers.put(worker)

        def run_when_idle(job: Job) -> Result:
            worker = idle_workers.get()
            try:
                return run(worker, job)
            finally:
                idle_workers.put(worker)

        threads = ThreadPoolExecutor(len(self.workers))
        try:
            yield from zip(jobs, threads.map(run_when_idle, jobs), strict=True)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def stop(self) -> None:
        """Kill the workers, and keep them from starting again."""
        for worker in self.workers:
            worker.stop()


@contextmanager
def folder_lock(folder: Path, deadline: float) -> Iterator[None]:
    """Hold a tuning folder, so that runs which share it neither repeat nor disturb each other's work."""
    lock = FileLock(folder / ".lock")
    seconds_left = deadline - time.monotonic()
    try:
        lock.acquire(timeout=max(min(seconds_left, 1e9), 0))
    except Timeout:
        raise OutOfTime from None
    try:
        yield
    finally:
        lock.release()


def _serve(pipe: Connection, plugins: Sequence[str], num_threads: int) -> None:
    """Run the child's loop. Each reply is (None, result) for a success, or (verdict, reason) for a failure."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # what a candidate or a compiler prints goes to stderr, because stdout is for results
    torch.set_num_threads(num_threads)
    load_plugins(plugins)
    with suppress(EOFError, OSError), torch.inference_mode():
        while True:
            timeout, function, args = pipe.recv()
            # If the run itself is killed, nobody else would end a worker that hangs.
            faulthandler.dump_traceback_later(timeout + 5, exit=True, file=2)
            try:
                reply: tuple[Any, ...] = (None, function(*args))
            except Rejected as rejection:
                reply = rejection.args
            except Exception as error:
                reply = ("failed", f"{type(error).__name__}: {error}")
            faulthandler.cancel_dump_traceback_later()
            pipe.send(reply)
