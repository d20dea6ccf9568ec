"""The frontend's half of a core in another process: stand-ins for its `CoreClient`, its adapters and its grammars.

`messages` explains jobs' numbers and leases.
"""

import asyncio
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from tritium.batch.media import Media, Part
from tritium.batch.params import SamplingParams
from tritium.batch.request import LoRAWeights, Request
from tritium.engine.core.hooks.draft_feedback import DraftCounts
from tritium.engine.core.job import Job, Update
from tritium.engine.frontend.core_client import CoreClient
from tritium.engine.frontend.grammars import Grammar
from tritium.engine.frontend.prompt.transcription import Transcription
from tritium.engine.kv_transfer.room import Room
from tritium.engine.remote.messages import CoreSide, FrontendSide, SentJob, SentUpdate, unpack_tokens
from tritium.errors import EngineError
from tritium.messaging.peer import Peer

_PREPROCESSING_THREADS = 2


@dataclass(eq=False)
class _LeasedGrammar(Grammar):
    """A grammar that has compiled in the core's process."""

    lease: int = 0


class _LeasedMatrices(dict[str, Any]):
    """Stands for an adapter's matrices, which stay in the core's process. It is empty."""

    lease: int


@dataclass(slots=True)
class _OpenJob:
    """The copy of a job that runs in the core's process."""

    job: Job
    deliver_tokens: Callable[[Sequence[int]], None] | None  # the job's
    num_tokens: int = 0  # that it has been given
    latest: Update | None = None  # the latest update that came whole, whose other fields streamed tokens repeat


class _Step(NamedTuple):
    """The arguments of one `take_step`."""

    updates: list[SentUpdate]
    job_numbers: list[int]
    token_ids: list[int]


class RemoteCore:
    """Has the members of `CoreClient`, for a core in the process at the other end of `peer`.

    It also implements `FrontendSide`. Jobs get their updates on `event_loop`, those of a whole step in one callback.
    """

    def __init__(self, peer: Peer, event_loop: asyncio.AbstractEventLoop) -> None:
        self.stop_reason: str | None = None
        self.core_side = peer.proxy("core_side", CoreSide)
        self.on_forget_media: Callable[[], None] = lambda: None
        self._core_client = peer.proxy("core_client", CoreClient)
        self._event_loop = event_loop
        self._job_numbers = itertools.count()
        self._open_jobs: dict[int, _OpenJob] = {}
        self._steps: deque[_Step] = deque()  # that have been received, and not delivered yet
        self._numbers: dict[Job, int] = {}
        self._media_threads = ThreadPoolExecutor(_PREPROCESSING_THREADS, "tritium-media")
        peer.offer("frontend_side", self, FrontendSide)
        peer.closed.add_done_callback(lambda _: self._fail_all(peer.closed_message))

    def __getattr__(self, name: str) -> Any:
        """Return one of the methods of `CoreClient` that take and give plain values."""
        return getattr(self._core_client, name)

    # The methods of `CoreClient` that need more than forwarding.

    def submit(self, jobs: list[Job]) -> Future[None]:
        """Send jobs to the core, which takes all of them or none."""
        if self.stop_reason:
            raise EngineError(self.stop_reason)
        sent_jobs = []
        previous = None
        for job in jobs:
            sent_jobs.append(_describe(job, next(self._job_numbers), previous))
            previous = job
        for job, sent in zip(jobs, sent_jobs, strict=True):
            self._open_jobs[sent.number] = _OpenJob(job, job.deliver_tokens)
            self._numbers[job] = sent.number

        def forget_if_refused(outcome: Future[None]) -> None:
            if outcome.exception():
                for job in jobs:
                    self._forget(job)

        submission = self.core_side.submit(sent_jobs)
        submission.add_done_callback(forget_if_refused)
        return submission

    def abort(self, jobs: list[Job], message: str) -> Future[None]:
        """End those of the jobs that are still open."""
        numbers = [number for number in map(self._numbers.get, jobs) if number is not None]
        return self.core_side.abort(numbers, message)

    def flush(self) -> bool:
        """Forget cached prefixes and media, in the core and in every frontend."""
        self.core_side.forget_media()
        return self._core_client.flush()

    # `FrontendSide`, on the receiving thread.

    def take_step(self, updates: list[SentUpdate], job_numbers: np.ndarray, token_ids: np.ndarray) -> None:
        self._steps.append(_Step(updates, job_numbers.tolist(), token_ids.tolist()))
        self._on_event_loop(self._deliver_steps)

    def take_tokens(self, packed: bytes) -> None:
        self.take_step([], *unpack_tokens(packed))

    def take_failures(self, messages: dict[int, str], stop_reason: str | None) -> None:
        self.stop_reason = self.stop_reason or stop_reason
        self._on_event_loop(self._deliver_failures, messages)

    def load_media(self, number: int, index: int) -> Future[list[Part]]:
        open_job = self._open_jobs.get(number)
        if open_job is None:
            raise EngineError("the request has ended")
        return self._media_threads.submit(_media_of(open_job.job)[index].load)

    def forget_media(self) -> None:
        self.on_forget_media()

    def _fail_all(self, reason: str) -> None:
        self.take_failures(dict.fromkeys(self._open_jobs.copy(), self.stop_reason or reason), reason)

    def _on_event_loop(self, function: Callable[..., None], *args: Any) -> None:
        with suppress(RuntimeError):  # the event loop has closed
            self._event_loop.call_soon_threadsafe(function, *args)

    # Delivery, on the event loop.

    def _deliver_steps(self) -> None:
        """Give each job its updates and its streamed tokens. It gets the tokens of several steps as one."""
        new_tokens: dict[int, list[int]] = {}
        for _ in range(len(self._steps)):
            step = self._steps.popleft()
            for sent in step.updates:
                if sent.number in new_tokens:
                    self._deliver_tokens({sent.number: new_tokens.pop(sent.number)})
                self._deliver_update(sent)
            for number, token_id in zip(step.job_numbers, step.token_ids, strict=True):
                if number in new_tokens:
                    new_tokens[number].append(token_id)
                else:
                    new_tokens[number] = [token_id]
        self._deliver_tokens(new_tokens)

    def _deliver_tokens(self, new_tokens: dict[int, list[int]]) -> None:
        """Give streamed tokens to their jobs, by the jobs' numbers."""
        for number, token_ids in new_tokens.items():
            open_job = self._open_jobs[number]
            open_job.num_tokens += len(token_ids)
            if open_job.deliver_tokens is not None:
                open_job.deliver_tokens(token_ids)
            else:
                assert open_job.latest
                open_job.job.deliver(open_job.latest._replace(token_ids=token_ids, pieces=[]))

    def _deliver_update(self, sent: SentUpdate) -> None:
        """Bring a job's copy up to date, and give it an update without the tokens that it has already."""
        open_job = self._open_jobs.get(sent.number)
        if open_job is None:  # its submission failed together with the engine
            return
        job = open_job.job
        job.request.cached_tokens = job.request.cached_source = sent.cached_tokens
        if sent.draft_tally is not None:
            job.attachments[DraftCounts] = DraftCounts(sent.draft_tally)
        tokens = sent.update.token_ids[open_job.num_tokens - sent.first_token :]
        open_job.num_tokens += len(tokens)
        open_job.latest = update = sent.update._replace(job=job, token_ids=tokens)
        if update.finish_reason:
            self._forget(job)
        job.deliver(update)

    def _deliver_failures(self, messages: dict[int, str]) -> None:
        for number, message in messages.items():
            if open_job := self._open_jobs.get(number):
                open_job.job.deliver(EngineError(message))

    def _forget(self, job: Job) -> None:
        number = self._numbers.pop(job, None)
        if number is not None:
            del self._open_jobs[number]


class Leases:
    """Gets leases of grammars and adapters, and ends each when nothing here refers to it any more."""

    def __init__(self, core_side: CoreSide) -> None:
        self._core_side = core_side
        # The garbage collector may run while a thread sends, so a finaliser leaves the sending to another thread.
        self._unused: SimpleQueue[int] = SimpleQueue()
        threading.Thread(target=self._end_unused, name="tritium-leases", daemon=True).start()

    def grammar(self, kind: str, text: str) -> Grammar:
        """Return a grammar once the core's process has compiled it."""
        grammar = _LeasedGrammar(kind, text, lease=self._core_side.lease_grammar(kind, text))
        weakref.finalize(grammar, self._unused.put, grammar.lease)
        return grammar

    def adapter(self, name: Any) -> LoRAWeights:
        """Return the adapter that has this name now."""
        lease = self._core_side.lease_adapter(name)
        matrices = _LeasedMatrices()
        matrices.lease = lease.number
        weakref.finalize(matrices, self._unused.put, lease.number)
        return LoRAWeights(lease.digest, matrices)

    def _end_unused(self) -> None:
        while True:
            self._core_side.end_lease(self._unused.get())


class RemoteAdapters:
    """The `Adapters` of the core's process. Every look-up asks there, so all frontends see a change at once."""

    def __init__(self, core_side: CoreSide, leases: Leases, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self._core_side = core_side
        self._leases = leases

    @property
    def paths(self) -> dict[str, str]:
        return self._core_side.adapter_paths() if self.is_enabled else {}

    def find(self, name: Any) -> LoRAWeights | None:
        return None if name is None else self._leases.adapter(name)

    def load(self, name: Any, path: Any) -> None:
        self._core_side.load_adapter(name, path)

    def unload(self, name: Any) -> None:
        self._core_side.unload_adapter(name)

    def close(self) -> None:
        """Do nothing: the adapters outlive this frontend."""


def _describe(job: Job, number: int, previous: Job | None) -> SentJob:
    """Return the message for a job that has not started. `previous` is the job before it in its call."""
    request = _first_request(job)
    repeats_prompt = previous is not None and _has_same_prompt(request, _first_request(previous))
    sent_request = request
    if repeats_prompt:
        sent_request = replace(request, tokens=request.tokens[:0], inputs={}, params=SamplingParams())
    matrices: Any = request.lora_weights.weights if request.lora_weights else None
    return SentJob(
        number=number,
        names=job.names,
        stream=job.stream,
        request=sent_request,
        repeats_prompt=repeats_prompt,
        watched=request.watched,
        readout=job.readout,
        room=job.attachments.get(Room),
        adapter_lease=None if matrices is None else matrices.lease,
        grammar_lease=request.grammar_matcher.grammar.lease if request.grammar_matcher else None,
        audio_windows=list(job.windows) if isinstance(job, Transcription) else None,
    )


def _has_same_prompt(request: Request, other: Request) -> bool:
    return request.tokens is other.tokens and request.inputs is other.inputs and request.params is other.params


def _first_request(job: Job) -> Request:
    """Return the request that a job was made from."""
    return job.template if isinstance(job, Transcription) else job.request


def _media_of(job: Job) -> Sequence[Media]:
    return job.windows if isinstance(job, Transcription) else job.request.items
