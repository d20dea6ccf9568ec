"""A process for running candidates, so that one that crashes or hangs takes only that process with it."""

import faulthandler
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from tritium.perf.tune.trials import Rejected
from tritium.plugins import load_plugins

# The first comparison imports much of torch. Done here, in the fork server, it costs a fresh worker nothing.
torch.testing.assert_close(torch.ones(1), torch.ones(1))


class OutOfTime(Exception):
    """The run's budget is spent. It is no candidate's fault."""


class Worker:
    def __init__(self, plugins: Sequence[str], deadline: float) -> None:
        self.plugins, self.deadline = plugins, deadline
        self.process: Any = None

    def call(self, timeout: float, function: Callable[..., Any], *args: Any, fresh_after_failure: bool = True) -> Any:
        """`function(*args)` in the process. A failure of any kind raises `Rejected`."""
        if time.monotonic() >= self.deadline:
            raise OutOfTime
        if self.process is None:
            self._start()
        wait = min(timeout, self.deadline - time.monotonic())
        try:
            self.pipe.send((timeout, function, args))
            if not self.pipe.poll(max(wait, 0)):
                self.close()
                raise OutOfTime if wait < timeout else Rejected("hung", f"no answer in {timeout:g} s")
            failure, answer = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(5)
            status = self.process.exitcode
            self.close()
            raise Rejected("crashed", f"its process ended with status {status}") from None
        if failure:
            if fresh_after_failure:
                self.close()  # a wrong kernel may have written anywhere, and a CUDA error outlives its kernel
            raise Rejected(failure, " ".join(answer.split())[-300:])
        return answer

    def close(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.pipe.close()
            self.process = None

    def _start(self) -> None:
        # The fork server imports torch once, so that a fresh worker takes milliseconds.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self.pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self.plugins, torch.get_num_threads()), daemon=True)
        process.start()
        self.process = process
        theirs.close()


def _serve(pipe: Connection, plugins: Sequence[str], threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # what a candidate or a compiler prints is no result
    torch.set_num_threads(threads)
    load_plugins(plugins)
    with suppress(EOFError, OSError), torch.inference_mode():
        while True:
            timeout, function, args = pipe.recv()
            # If the run itself is killed, nobody else would end a worker that hangs.
            faulthandler.dump_traceback_later(timeout + 5, exit=True, file=2)
            try:
                reply: tuple[Any, ...] = None, function(*args)
            except Rejected as rejection:
                reply = rejection.args
            except Exception as error:
                reply = "failed", f"{type(error).__name__}: {error}"
            faulthandler.cancel_dump_traceback_later()
            pipe.send(reply)
