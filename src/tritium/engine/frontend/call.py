"""Follows the jobs of one call from their submission to their last update, for a thread or for an event loop.

A *job* is one sample of one prompt, from its submission to its last token. A *piece* holds one request's logprobs,
hidden states or the like, for the positions of one step.
"""

import asyncio
import threading
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Container, Generator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, cast

import numpy as np

from tritium.batch.params import SamplingParams
from tritium.engine.core.job import Job, Update
from tritium.engine.frontend.core_client import CoreClient
from tritium.engine.frontend.inbox import CallInbox, GapObserver, JobInbox
from tritium.engine.frontend.input_processor import InputProcessor
from tritium.engine.frontend.output_processor import Output, OutputProcessor, Progress
from tritium.engine.frontend.result_sizes import (
    check_logprobs,
    check_result_sizes,
    count_prompt_logprobs,
    logprobs_per_position,
)
from tritium.engine.kv_transfer.room import Room
from tritium.errors import EngineError, InputError

Message = Update | BaseException  # what the core delivers to a call

# A listener that is this many updates behind for each job gets them as one, since every result repeats the last.
_MAX_BACKLOG = 64
# An update with more numbers than this is assembled off the event loop.
_LARGE_UPDATE = 1 << 14


class PreparedRequest(NamedTuple):
    """The id, prompt and sampling parameters of one job, before it runs."""

    request_id: str
    prompt_ids: np.ndarray
    prompt_tokens: int  # as its result will count them: for a text encoder-decoder, those of the encoder's input
    params: SamplingParams


class Call:
    """The checked requests of one call to the engine. Nothing runs until its outputs or its progress are asked for.

    A caller that stops listening, by an exception or by closing its stream, aborts its unfinished jobs.
    """

    def __init__(self, owner: object, core: CoreClient, input_processor: InputProcessor, jobs: list[Job]) -> None:
        self.owner = owner  # an engine that nothing refers to shuts down, and an open stream must prevent that
        self.core = core
        self.input_processor = input_processor
        self.jobs = jobs
        self._unfinished = {
            job: OutputProcessor(job, index, input_processor.tokenizer, input_processor.token_text)
            for index, job in enumerate(jobs)
        }
        self._num_logprobs: int | None = None  # counted once `limit_result_sizes` is called
        self._num_reported: dict[Job, int] = {}  # the tokens in each job's latest result
        _check_unique_ids(jobs)
        _number_bootstrap_rooms(jobs)
        group = object()  # the scheduler shares its rows fairly between groups
        for job in jobs:
            job.request.group = group

    @property
    def requests(self) -> list[PreparedRequest]:
        """The requests that the call will run, in the order of their results."""
        return [PreparedRequest(job.names[-1], job.prompt, job.prompt_tokens, job.params) for job in self.jobs]

    def skip(self, indices: Container[int]) -> None:
        """Leave out the jobs at these indices, before submission. The others keep their indices and their seeds."""
        self.jobs = [job for index, job in enumerate(self.jobs) if index not in indices]
        self._unfinished = {job: self._unfinished[job] for job in self.jobs}

    def measure_from(self, arrived_at: float) -> None:
        """Count the jobs in the engine's histograms of latency, from this time by `time.perf_counter` on."""
        for job in self.jobs:
            job.request.arrived_at = arrived_at

    def limit_result_sizes(self) -> None:
        """Apply the limits on result size to all jobs together: now to their prompts, and later to their outputs."""
        check_result_sizes(self.jobs, self.input_processor.result_widths)
        self._num_logprobs = sum(map(count_prompt_logprobs, self.jobs))

    def outputs(self) -> Generator[Output, None, None]:
        """Submit the jobs now, and return a generator of their results as they come."""

        def receive_outputs() -> Generator[Output | None, None, None]:
            """Submit the jobs, yield None once they are accepted, and then yield their results."""
            inbox: SimpleQueue[Message] = SimpleQueue()
            try:
                self._submit(inbox.put).result()
                yield None
                while self._unfinished:
                    if output := self._to_output(inbox.get()):
                        yield output
            finally:
                self.abandon()

        outputs = receive_outputs()
        next(outputs)  # only a generator that has started runs its `finally`
        return cast(Generator[Output, None, None], outputs)

    async def async_outputs(self) -> AsyncGenerator[Output, None]:
        """Submit the jobs now, and return an async generator of their results as they come."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def deliver(message: Message) -> None:
            with suppress(RuntimeError):  # the event loop has closed
                event_loop.call_soon_threadsafe(inbox.put_nowait, message)

        async def receive_outputs() -> AsyncGenerator[Output | None, None]:
            """Submit the jobs, yield None once they are accepted, and then yield their results."""
            try:
                await asyncio.wrap_future(self._submit(deliver))
                yield None
                while self._unfinished:
                    backlog = [await inbox.get()]
                    while not inbox.empty():
                        backlog.append(inbox.get_nowait())
                    if len(backlog) > _MAX_BACKLOG * len(self._unfinished):
                        backlog = _merge_updates(backlog)
                    for message in backlog:
                        if _is_large(message):
                            output = await asyncio.to_thread(self._to_output, message)
                        else:
                            output = self._to_output(message)
                        if output:
                            yield output
                        await asyncio.sleep(0)  # a queue that is never empty would never let other tasks run
            finally:
                self.abandon()

        outputs = receive_outputs()
        await anext(outputs)  # only a generator that has started runs its `finally`
        return cast(AsyncGenerator[Output, None], outputs)

    async def async_progress(self, observe_gap: GapObserver | None = None) -> AsyncGenerator[Progress, None]:
        """Submit the jobs now, and return an async generator that gives a job's progress whenever it has news.

        Unlike a result, this copies nothing of the output so far. All that a job has got while the reader was busy
        comes as one.
        """
        progress = self._receive_progress(self._open_inboxes(observe_gap))
        await anext(progress)  # only a generator that has started runs its `finally`
        return cast(AsyncGenerator[Progress, None], progress)

    async def _receive_progress(self, call_inbox: CallInbox) -> AsyncGenerator[Progress | None, None]:
        """Submit the jobs, yield None once they are accepted, and then yield their progress."""
        try:
            await asyncio.wrap_future(self.core.submit(self.jobs))
            yield None
            while self._unfinished:
                if not call_inbox.ready:
                    if call_inbox.failure is not None:
                        raise call_inbox.failure
                    await call_inbox.news()
                    continue

                inbox = call_inbox.ready.popleft()
                inbox.is_ready = False
                inbox.processor.shortcut = None
                if inbox.has_declined_text:
                    inbox.has_declined_text = False
                    inbox.announce_if_due()
                elif inbox.update is None:
                    inbox.processor.take_tokens(inbox.token_ids)
                    inbox.token_ids.clear()
                else:
                    await self._take_update(inbox)
                yield inbox.processor
        finally:
            self.abandon()

    async def _take_update(self, inbox: JobInbox) -> None:
        """Give a job's processor what is in its inbox, without holding up other tasks for long."""
        inbox.num_awaited = self.input_processor.stream_interval  # only the first token waits for no others
        update = inbox.take_update()
        if _is_large(update):
            await asyncio.to_thread(self._take, update)
        else:
            self._take(update)
        if inbox.call_inbox.ready:
            await asyncio.sleep(0)

    def _open_inboxes(self, observe_gap: GapObserver | None) -> CallInbox:
        """Have every job delivered to an inbox on the running event loop."""
        event_loop = asyncio.get_running_loop()
        loop_thread = threading.get_ident()

        def deliver(inbox: JobInbox, message: Message) -> None:
            if threading.get_ident() == loop_thread:
                inbox.put(message)
                return
            with suppress(RuntimeError):  # the event loop has closed
                event_loop.call_soon_threadsafe(inbox.put, message)

        call_inbox = CallInbox()
        for job, processor in self._unfinished.items():
            inbox = JobInbox(call_inbox, processor, observe_gap)
            job.deliver = partial(deliver, inbox)
            job.deliver_tokens = inbox.put_tokens
        return call_inbox

    def abandon(self) -> None:
        """Abort the unfinished jobs without waiting, so that a signal handler or an event loop may call it."""
        jobs = list(self._unfinished)
        if jobs:
            with suppress(EngineError):
                self.core.abort(jobs, "the caller stopped listening")

    def _submit(self, deliver: Callable[[Message], object]) -> Future[None]:
        for job in self.jobs:
            job.deliver = deliver
        return self.core.submit(self.jobs)

    def _to_output(self, message: Message) -> Output | None:
        """Return a job's result after an update, or None if `stream_interval` wants more tokens first."""
        processor = self._take(message)
        num_tokens = len(processor.output_ids)
        num_reported = self._num_reported.get(processor.job)
        is_early = num_reported and num_tokens - num_reported < self.input_processor.stream_interval
        if is_early and not processor.finish_reason:
            return None
        self._num_reported[processor.job] = num_tokens
        return processor.output()

    def _take(self, message: Message) -> OutputProcessor:
        """Give an update to its job's processor and return that, or raise the failure that came instead."""
        if isinstance(message, BaseException):
            raise message
        if self._num_logprobs is not None:
            self._num_logprobs += len(message.token_ids) * logprobs_per_position(message.job.readout)
            check_logprobs(self._num_logprobs)
        processor = self._unfinished[message.job]
        if message.finish_reason:
            del self._unfinished[message.job]
        processor.take(message)
        return processor


def _check_unique_ids(jobs: list[Job]) -> None:
    for rid, count in Counter(job.names[-1] for job in jobs).items():
        if count > 1:
            raise InputError(f"rid {rid!r} is given twice")


def _number_bootstrap_rooms(jobs: list[Job]) -> None:
    """Number the jobs that share a bootstrap room, so that the prefill and the decode side pair them in order."""
    num_seen = Counter[int]()
    for job in jobs:
        room: Room | None = job.attachments.get(Room)
        if room:
            job.attachments[Room] = room._replace(ordinal=num_seen[room.number])
            num_seen[room.number] += 1


def _is_large(message: Message) -> bool:
    if isinstance(message, BaseException):
        return False
    num_values = sum(tensor.numel() for piece in message.pieces for tensor in piece.tensors)
    return num_values > _LARGE_UPDATE


def _merge_updates(messages: list[Message]) -> list[Message]:
    """Return one update for each job, with all that its updates held, and then any failures."""
    by_job: dict[Job, list[Update]] = {}
    failures: list[Message] = []
    for message in messages:
        if isinstance(message, BaseException):
            failures.append(message)
        else:
            by_job.setdefault(message.job, []).append(message)
    merged: list[Message] = []
    for updates in by_job.values():
        token_ids = [token for update in updates for token in update.token_ids]
        pieces = [piece for update in updates for piece in update.pieces]
        merged.append(updates[-1]._replace(token_ids=token_ids, pieces=pieces))
    return merged + failures
