"""Runs the requests that wait for KV pages as generators on the core's thread, so that nothing there blocks.

Such a generator is a *flow*. It reads as sequential code. To wait, it yields a condition, and is resumed once
that is true. To pass its request on or to fail it, it yields a `StageOutcome`, and goes on at once.
"""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from tritium.batch.request import Request
from tritium.engine.core.admission import StageOutcome

Value = TypeVar("Value")
Condition = Callable[[], object]
Flow = Generator[Condition | StageOutcome, None, Value]


class _Paused(NamedTuple):
    """A flow, and the condition that it waits for."""

    flow: Flow[None]
    can_resume: Condition


class FlowRunner:
    """The flows of one replica's requests, and the cleanups that must wait for other threads."""

    def __init__(self, wakeup: threading.Event) -> None:
        self.wakeup = wakeup
        self.paused: dict[Request, _Paused] = {}
        self.outcomes: list[StageOutcome] = []  # yielded since the last poll
        self.cleanups: dict[Future[Any], Callable[[], object]] = {}

    @property
    def idle(self) -> bool:
        return not self.paused and not self.cleanups

    def run(self, request: Request, flow: Flow[None]) -> None:
        """Run a request's flow until it has to wait, or ends."""
        for yielded in flow:
            if isinstance(yielded, StageOutcome):
                self.outcomes.append(yielded)
            elif not yielded():
                self.paused[request] = _Paused(flow, yielded)
                return

    def poll(self) -> list[StageOutcome]:
        """Resume the flows whose conditions have come true, and return the outcomes since the last poll."""
        for request, (flow, can_resume) in list(self.paused.items()):
            if can_resume():
                del self.paused[request]
                self.run(request, flow)
        outcomes = self.outcomes
        self.outcomes = []
        return outcomes

    def cancel(self, request: Request) -> None:
        """End a request's flow where it waits, which runs its `finally` blocks."""
        paused = self.paused.pop(request, None)
        if paused:
            paused.flow.close()

    def wait_for(self, futures: Sequence[Future[Any]], seconds: float = float("inf")) -> Flow[bool]:
        """Wait until all the futures are done, and return whether they were within `seconds`."""
        deadline = time.monotonic() + seconds
        wakeup = self.wakeup
        pending = list(futures)
        while pending and time.monotonic() < deadline:
            pending[-1].add_done_callback(lambda _: wakeup.set())
            yield lambda: pending[-1].done() or time.monotonic() > deadline
            pending[:] = [future for future in pending if not future.done()]
        return not pending

    def clean_up_after(self, future: Future[Any], cleanup: Callable[[], object]) -> None:
        """Call `cleanup` on the core's thread once a future is done, even if its flow has ended by then."""
        if future.done():
            cleanup()
        else:
            self.cleanups[future] = cleanup

    def run_cleanups(self) -> None:
        """Call the cleanups whose futures are done."""
        done_futures = [future for future in self.cleanups if future.done()]
        for future in done_futures:
            cleanup = self.cleanups.pop(future)
            cleanup()
