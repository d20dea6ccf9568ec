"""The streams through which all device work goes.

`Stream` is for a CPU, and runs work at once. `CudaStream` is for a GPU. `DeferredStream` is for tests, and runs work as
late as a GPU might.
"""

import random
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor


class Event(Protocol):
    """The part of `torch.cuda.Event` that the engine uses."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def wait(self) -> None:
        """Make the current stream wait for this event. Call it through that stream's `run`."""

    def elapsed_time(self, end: Any, /) -> float: ...


class HostEvent:
    """An event of a stream on the CPU.

    `advance(wait)` runs some of the stream's queued work. `wait` is True for `synchronize`, and False for `query`.
    """

    def __init__(self, advance: Callable[[bool], None] = lambda wait: None) -> None:
        self.advance = advance
        self.time: float | None = None

    def record(self) -> None:
        """Mark the event as passed, at the current time."""
        self.time = time.perf_counter()

    def query(self) -> bool:
        """Return whether the event has passed, without waiting."""
        if self.time is None:
            self.advance(False)
        return self.time is not None

    def synchronize(self) -> None:
        """Run the stream's queued work until the event has passed."""
        while self.time is None:
            self.advance(True)

    wait = synchronize

    def elapsed_time(self, end: Event, /) -> float:
        """Return the milliseconds from this event to `end`."""
        assert isinstance(end, HostEvent) and end.time is not None and self.time is not None
        return (end.time - self.time) * 1000


class Prefixes(dict[int, Tensor]):
    """The views `tensor[:length]`, by length. Slicing takes tens of microseconds once a step has emptied the caches."""

    MAX_KEPT = 512

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor = tensor

    def __missing__(self, length: int) -> Tensor:
        if len(self) >= self.MAX_KEPT:
            self.clear()
        view = self[length] = self.tensor[:length]
        return view


class Stream:
    """A CPU's stream, and the base of the others. Its work has finished when the call that queues it returns."""

    def staging(self, count: int) -> Tensor:
        """Return a host buffer of `count` int32 words for asynchronous copies. On CUDA it is pinned."""
        return torch.zeros(count, dtype=torch.int32)

    def run(self, work: Callable[[], object]) -> None:
        """Queue work that uses the device. It must not read host state that changes later."""
        work()

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy. The source must stay as it is until a later event has passed."""
        self.run(partial(target.copy_, source, non_blocking=True))

    def record(self) -> Event:
        """Return an event that passes when the work that is queued so far has ended."""
        event = HostEvent()
        event.record()
        return event

    def beside(self) -> "Stream":
        """Return another stream, whose work may overlap with this one's."""
        return Stream()


class CudaStream(Stream):
    """A CUDA stream that becomes the current stream of the thread that makes it."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))
        # This allocates cuBLAS's workspace, which outlives the engine. Later it could land in a much larger block
        # that loading has freed, and would keep all of that block from the driver.
        torch.cuda.current_blas_handle()

    def staging(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, pin_memory=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source if source.is_pinned() else source.pin_memory(), non_blocking=True)

    def record(self) -> Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def beside(self) -> Stream:
        return _SideStream()


class _SideStream(Stream):
    """A second CUDA stream, which is current only while work is queued on it."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()

    def run(self, work: Callable[[], object]) -> None:
        with torch.cuda.stream(self.stream):
            work()

    def record(self) -> Event:
        return self.stream.record_event()


class DeferredStream(Stream):
    """A stream for tests that puts work off until the host waits. A poll runs a seeded, random amount of it.

    The sources of copies are read only then, which exposes a host buffer that is reused too early.
    """

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.queue: deque[Callable[[], object]] = deque()

    def run(self, work: Callable[[], object]) -> None:
        self.queue.append(work)

    def record(self) -> Event:
        event = HostEvent(self._advance)
        self.run(event.record)
        return event

    def beside(self) -> Stream:
        return DeferredStream(self.random.getrandbits(32))

    def _advance(self, wait: bool) -> None:
        """Run one queued item if the host waits, or a random few if it only polls."""
        num_items = 1 if wait else min(self.random.choice((0, 0, 0, 1, 2, 5)), len(self.queue))
        for _ in range(num_items):
            self.queue.popleft()()


def stream_for(device: torch.device) -> Stream:
    """Return a new stream for a device."""
    return CudaStream(device) if device.type == "cuda" else Stream()
