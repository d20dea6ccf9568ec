"""One call's jobs, from submission to their last update, for a thread or an event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Container, Generator
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue

from tritium.engine.core.job import Job, Update
from tritium.engine.core.thread import CoreThread
from tritium.engine.frontend.input_processor import InputProcessor
from tritium.engine.frontend.output_processor import Output, OutputProcessor
from tritium.engine.frontend.result_sizes import check_logprobs, count_prompt_logprobs, logprobs_per_position
from tritium.errors import EngineError, InputError

Message = Update | BaseException

# A listener that is this many updates behind for each job gets them as one, since every result repeats the last.
_MAX_BACKLOG = 64
# An update with more numbers than this is assembled off the event loop.
_LARGE_UPDATE = 1 << 14


class Call:
    """A caller that stops listening, by an exception or by closing its stream, frees its unfinished jobs."""

    def __init__(self, owner: object, loop: CoreThread, input_processor: InputProcessor, jobs: list[Job]) -> None:
        self.owner = owner  # an engine that nothing refers to shuts down, and an open stream must prevent that
        self.loop, self.jobs = loop, jobs
        self.open = {
            job: OutputProcessor(job, i, input_processor.tokenizer, input_processor.token_text)
            for i, job in enumerate(jobs)
        }
        self.num_logprobs: int | None = None  # counted once `limit_logprobs` is called
        group = object()
        for job in jobs:
            job.request.group = group
        names = [job.names[-1] for job in jobs]
        if len(set(names)) < len(names):
            raise InputError(f"rid {next(name for name in names if names.count(name) > 1)!r} is given twice")

    def skip(self, indices: Container[int]) -> None:
        """Leave out the jobs at these indices, before submission. The others keep their indices and their seeds."""
        self.jobs = [job for index, job in enumerate(self.jobs) if index not in indices]
        self.open = {job: self.open[job] for job in self.jobs}

    def limit_logprobs(self) -> None:
        """Make the call fail if its jobs together generate more logprobs than a request may have."""
        self.num_logprobs = sum(map(count_prompt_logprobs, self.jobs))

    def outputs(self) -> Generator[Output, None, None]:
        """Submit now, and give results as they come."""

        def follow() -> Generator[Output | None, None, None]:
            inbox: SimpleQueue[Message] = SimpleQueue()
            try:
                self._submit(inbox.put).result()
                yield None
                while self.open:
                    yield self._take(inbox.get())
            finally:
                self.abandon()

        next(outputs := follow())  # only a generator that has started runs its `finally`
        return outputs  # type: ignore[return-value]

    async def async_outputs(self) -> AsyncGenerator[Output, None]:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def deliver(message: Message) -> None:
            with suppress(RuntimeError):  # the event loop has closed
                event_loop.call_soon_threadsafe(inbox.put_nowait, message)

        async def follow() -> AsyncGenerator[Output | None, None]:
            try:
                await asyncio.wrap_future(self._submit(deliver))
                yield None
                while self.open:
                    backlog = [await inbox.get()]
                    while not inbox.empty():
                        backlog.append(inbox.get_nowait())
                    if len(backlog) > _MAX_BACKLOG * len(self.open):
                        backlog = _merge_updates(backlog)
                    for message in backlog:
                        if _is_large(message):
                            yield await asyncio.to_thread(self._take, message)
                        else:
                            yield self._take(message)
                        await asyncio.sleep(0)  # a queue that is never empty would never let other tasks run
            finally:
                self.abandon()

        await anext(outputs := follow())
        return outputs  # type: ignore[return-value]

    def _submit(self, deliver: Callable[[Message], object]) -> Future[None]:
        jobs = self.jobs
        for job in jobs:
            job.deliver = deliver
        return self.loop.call(lambda core: core.submit(jobs))

    def _take(self, message: Message) -> Output:
        if isinstance(message, BaseException):
            raise message
        if self.num_logprobs is not None:
            self.num_logprobs += len(message.token_ids) * logprobs_per_position(message.job.readout)
            check_logprobs(self.num_logprobs)
        return (self.open.pop(message.job) if message.finish_reason else self.open[message.job]).add(message)

    def abandon(self) -> None:
        if jobs := list(self.open):
            with suppress(EngineError):
                self.loop.call(lambda core: core.abort(jobs, "the caller stopped listening"))


def _is_large(message: Message) -> bool:
    if isinstance(message, BaseException):
        return False
    return sum(tensor.numel() for piece in message.pieces for tensor in piece.tensors) > _LARGE_UPDATE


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
