"""Reads a model's tensors on several threads, a little ahead of the thread that puts them in their places.

An `Extent` says where a part of a tensor lies in a file. It is read in *pieces* of at most `PIECE_BYTES`.
"""

import logging
import mmap
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tritium.logs import format_bytes
from tritium.models.loading.tensor_file import PIECE_BYTES, Extent

_NUM_THREADS = 8
PIECES_AHEAD = 16
# There are more buffers than pieces, so that a buffer's copy to the GPU has usually ended before its next turn.
NUM_PINNED_BUFFERS = 24
_OWN_PAGES_BYTES = 128 << 10
PROGRESS_SECONDS = 5.0  # between two log lines

_log = logging.getLogger("tritium")


class _PinnedBuffer(NamedTuple):
    """Host memory through which one piece at a time goes to a GPU."""

    memory: Tensor  # [PIECE_BYTES], uint8
    copied: torch.cuda.Event  # passes when the GPU has taken the latest piece


class _Read(NamedTuple):
    """A piece that a thread is reading."""

    extent: Extent  # of which it is a piece
    values: Tensor  # the whole extent's, on the device
    target: Tensor  # the piece's bytes in `values`
    buffer: _PinnedBuffer | None  # None on a CPU, where the thread reads straight into `target`
    done: Future[None]


class ReadAhead:
    """Brings a planned sequence of extents to a device. Use it in a `with` block, on one thread.

    Beyond the extent that is being taken, at most `PIECES_AHEAD` pieces have been read. On a GPU the host holds only
    the pinned buffers, however large a tensor is.
    """

    def __init__(self, plan: Iterable[Extent], device: torch.device) -> None:
        """`plan` has the extents in the order in which they will be taken."""
        self.device = device
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "tritium-read")
        self._buffers = deque[_PinnedBuffer]()  # from the least recently used one on
        plan = list(plan)
        self._planned_bytes = sum(extent.nbytes for extent in plan)
        self._taken_bytes = 0
        self._logged_at = time.monotonic()
        self._unstarted = self._start_reads(plan)
        self._started = deque[_Read]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._unstarted = iter(())
        self._started.clear()
        while self._buffers:
            self._buffers.pop().copied.synchronize()
        if self.device.type == "cuda":
            # Otherwise a small, lasting tensor could land in the memory of a large one, and keep it from the KV cache.
            torch.cuda.empty_cache()

    def take(self, extent: Extent) -> Tensor:
        """Return an extent's values on the device. One that is not the next in the plan is read on the spot."""
        self._top_up()
        if not self._started or self._started[0].extent != extent:
            return extent.read().to(self.device)

        values = self._started[0].values
        while self._started and self._started[0].values is values:
            read = self._started.popleft()
            read.done.result()
            if read.buffer is not None:
                read.target.copy_(read.buffer.memory[: len(read.target)], non_blocking=True)
                read.buffer.copied.record(torch.cuda.current_stream(self.device))
            self._top_up()
        self._report_progress(extent)
        return values

    def _report_progress(self, taken: Extent) -> None:
        self._taken_bytes += taken.nbytes
        now = time.monotonic()
        if now - self._logged_at >= PROGRESS_SECONDS:
            self._logged_at = now
            percent = 100 * self._taken_bytes // max(self._planned_bytes, 1)
            _log.info("read %d%% of %s of weights for %s", percent, format_bytes(self._planned_bytes), self.device)

    def _top_up(self) -> None:
        while len(self._started) < PIECES_AHEAD and (read := next(self._unstarted, None)):
            self._started.append(read)

    def _start_reads(self, plan: Iterable[Extent]) -> Iterator[_Read]:
        """Hand the plan's next piece to a thread, each time that this generator is advanced."""
        for extent in plan:
            values = self._allocate(extent)
            for piece, target in extent.pieces_of(values):
                buffer = self._next_buffer() if values.is_cuda else None
                on_host = target if buffer is None else buffer.memory[: len(target)]
                done = self._threads.submit(extent.file.read_into, piece, on_host.numpy())
                yield _Read(extent, values, target, buffer, done)

    def _allocate(self, extent: Extent) -> Tensor:
        """Return room for an extent. On a CPU a large one gets pages of its own, since the heap keeps what is freed."""
        if self.device.type != "cpu" or extent.nbytes < _OWN_PAGES_BYTES:
            return torch.empty(extent.shape, dtype=extent.dtype, device=self.device)
        pages = mmap.mmap(-1, extent.nbytes, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(pages, dtype=extent.dtype).view(extent.shape)

    def _next_buffer(self) -> _PinnedBuffer:
        """Return a new buffer or, once there are enough, the least recently used one when the GPU is done with it."""
        if len(self._buffers) < NUM_PINNED_BUFFERS:
            memory = torch.empty(PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            buffer = _PinnedBuffer(memory, torch.cuda.Event())
        else:
            buffer = self._buffers.popleft()
            buffer.copied.synchronize()
        self._buffers.append(buffer)
        return buffer
