"""Collects what the core delivers to a call while its reader is busy, so that the reader gets it as one.

Everything here runs on the reader's event loop. `JobInbox.put_tokens` runs for nearly every streamed token of a server.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter

from tritium.engine.core.job import Update
from tritium.engine.frontend.output_processor import OutputProcessor
from tritium.engine.worker.readout import Piece

# Is told the seconds since a job's previous tokens arrived, and how many have arrived now.
GapObserver = Callable[[float, int], None]


class CallInbox:
    """The jobs of one call that have news, in order, and the failure that ends the call, if any."""

    def __init__(self) -> None:
        self.ready: deque[JobInbox] = deque()
        self.failure: BaseException | None = None
        self._waiter: asyncio.Future[None] | None = None

    def news(self) -> asyncio.Future[None]:
        """Return a future that is done when a job becomes ready, or the call fails."""
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def add(self, job_inbox: "JobInbox") -> None:
        self.ready.append(job_inbox)
        self._wake_reader()

    def fail(self, failure: BaseException) -> None:
        self.failure = self.failure or failure
        self._wake_reader()

    def _wake_reader(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class JobInbox:
    """What one job has got since its reader last looked. It is ready once it has `num_awaited` tokens, or the last.

    While the job's processor has a `shortcut`, tokens go there as they arrive, and the reader sleeps on.
    """

    def __init__(self, call_inbox: CallInbox, processor: OutputProcessor, observe_gap: GapObserver | None) -> None:
        self.call_inbox = call_inbox
        self.processor = processor
        self.observe_gap = observe_gap
        self.arrival_time: float | None = None  # of the latest tokens
        self.token_ids: list[int] = []
        self.pieces: list[Piece] = []
        self.update: Update | None = None  # the latest, whose other fields hold for all these tokens
        self.num_awaited = 1
        self.is_ready = False
        self.has_declined_text = False  # the processor's new text, which its shortcut has left to the reader

    def put(self, message: Update | BaseException) -> None:
        """Take an update, or the failure that came instead."""
        if isinstance(message, BaseException):
            self.call_inbox.fail(message)
            return
        if self.update or message.pieces or message.state != self.processor.state:
            self.update = message
            self.pieces += message.pieces
        self.put_tokens(message.token_ids)
        self.announce_if_due()

    def put_tokens(self, token_ids: Sequence[int]) -> None:
        """Take tokens that come with nothing else."""
        if self.observe_gap is not None:
            now = perf_counter()
            if self.arrival_time is not None:
                self.observe_gap(now - self.arrival_time, len(token_ids))
            self.arrival_time = now

        pending_ids = self.token_ids
        pending_ids += token_ids
        if self.is_ready or len(pending_ids) < self.num_awaited:
            return
        processor = self.processor
        if processor.shortcut is not None and self.update is None:
            try:
                processor.take_tokens(pending_ids)
                pending_ids.clear()
                if processor.shortcut(processor.new_text):
                    return
            except Exception as error:  # our caller has other jobs' tokens to deliver
                processor.shortcut = None
                self.call_inbox.fail(error)
                return
            self.has_declined_text = True
        self.is_ready = True
        self.call_inbox.add(self)

    def announce_if_due(self) -> None:
        """Become ready if there are enough tokens, or the job has ended."""
        has_ended = self.update is not None and self.update.finish_reason is not None
        if not self.is_ready and (has_ended or len(self.token_ids) >= self.num_awaited):
            self.is_ready = True
            self.call_inbox.add(self)

    def take_update(self) -> Update:
        """Empty the inbox, and return all that it held as one update."""
        assert self.update
        merged = self.update._replace(token_ids=self.token_ids, pieces=self.pieces)
        self.token_ids = []
        self.pieces = []
        self.update = None
        return merged
