"""The core's half of frontends in other processes: it runs their jobs, and sends each one message for a step.

`messages` explains jobs' numbers and leases.
"""

import itertools
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from tritium.batch.media import Part
from tritium.batch.request import Request
from tritium.engine.core.engine_core import EngineCore
from tritium.engine.core.hooks.draft_feedback import DraftCounts
from tritium.engine.core.job import Job, Update
from tritium.engine.core.thread import CoreThread
from tritium.engine.frontend.core_client import CoreClient
from tritium.engine.frontend.input_processor import InputProcessor
from tritium.engine.frontend.model_facts import ModelFacts
from tritium.engine.frontend.prompt.transcription import Transcription
from tritium.engine.kv_transfer.room import Room
from tritium.engine.remote.messages import AdapterLease, CoreSide, FrontendSide, SentJob, SentUpdate, pack_tokens
from tritium.engine.remote.streams import RowStreams, StreamedTokens, has_plain_stream
from tritium.errors import EngineError
from tritium.messaging.peer import Peer
from tritium.models.lora.encoder import with_adapter

# Requests are encoded in order, so a frontend that hangs while it preprocesses holds up others' media for this long.
_MEDIA_SECONDS = 120
_EMPTY = np.zeros(0, np.int64)
_NO_TOKENS = StreamedTokens(_EMPTY, _EMPTY, _EMPTY)


class FrontendHost:
    """Serves any number of frontends from one core. `input_processor` has the adapters and grammars that they share."""

    def __init__(self, thread: CoreThread, input_processor: InputProcessor) -> None:
        self.thread = thread
        self.core_client = CoreClient(thread)
        self.input_processor = input_processor
        self.sessions: tuple[FrontendSession, ...] = ()  # only the core's thread replaces it
        self._frontend_numbers = itertools.count()
        self._row_streams: list[RowStreams] = []  # by replica
        thread.call(self._attach).result()

    def add(self, peer: Peer) -> None:
        """Serve the frontend at the other end of `peer`. When that closes, the frontend's jobs are aborted."""
        session = FrontendSession(self, peer, next(self._frontend_numbers))

        def join(core: EngineCore) -> None:
            self.sessions += (session,)

        def leave(core: EngineCore) -> None:
            self.sessions = tuple(other for other in self.sessions if other is not session)
            core.abort(session.jobs.copy().values(), "its frontend worker has ended")

        def on_close(_: Future[None]) -> None:
            with suppress(EngineError):
                self.thread.call(leave)

        self.thread.call(join)
        peer.offer("core_side", session, CoreSide)
        peer.offer("core_client", self.core_client)
        peer.closed.add_done_callback(on_close)

    def _attach(self, core: EngineCore) -> None:
        self._row_streams = [RowStreams(replica.scheduler.limits.rows) for replica in core.replicas]
        self.thread.after_step = self._send_outputs

    def _send_outputs(self, core: EngineCore) -> None:
        """Send each frontend what its jobs have got since the last step. This runs on the core's thread."""
        sessions = self.sessions
        for session in sessions:
            for sent in session.updates:
                self._follow_stream(core, session, sent)

        streamed = self._read_streams(core)
        for session in sessions:
            job_numbers = streamed.job_numbers
            token_ids = streamed.token_ids
            if len(token_ids) and len(sessions) > 1:
                is_own = streamed.frontend_numbers == session.number
                job_numbers = job_numbers[is_own]
                token_ids = token_ids[is_own]
            session.send_step(job_numbers, token_ids, self.thread.stopped)

    def _follow_stream(self, core: EngineCore, session: "FrontendSession", sent: SentUpdate) -> None:
        """Read a job's further tokens from the scheduler's arrays, if it is still running and needs nothing else."""
        job = sent.update.job
        if job.request.row is None or not has_plain_stream(job):
            return
        for replica in core.replicas:
            if job.request in replica.jobs:
                self._row_streams[replica.index].follow(replica.scheduler, job, session.number, sent.number)

    def _read_streams(self, core: EngineCore) -> StreamedTokens:
        batches: list[StreamedTokens] = []
        for replica in core.replicas:
            batches += self._row_streams[replica.index].read(replica.scheduler)
        if len(batches) > 1:
            return StreamedTokens(*map(np.concatenate, zip(*batches, strict=True)))
        return batches[0] if batches else _NO_TOKENS


class FrontendSession:
    """The jobs and leases of one frontend. It implements `CoreSide`, which describes the methods."""

    def __init__(self, host: FrontendHost, peer: Peer, number: int) -> None:
        self.host = host
        self.number = number
        self.frontend = peer.proxy("frontend_side", FrontendSide)
        self.input_processor = host.input_processor
        self.jobs: dict[int, Job] = {}  # the open ones, by number
        self.leases: dict[int, Any] = {}
        self._lease_numbers = itertools.count()
        # What waits for the end of the step. Only the core's thread touches these.
        self.updates: list[SentUpdate] = []
        self.failures: dict[int, str] = {}

    # Jobs.

    def submit(self, jobs: list[SentJob]) -> Future[None]:
        built: dict[int, Job] = {}
        group = object()
        for index, sent in enumerate(jobs):
            request = sent.request
            if sent.repeats_prompt:
                previous = jobs[index - 1].request
                request.tokens = previous.tokens
                request.inputs = previous.inputs
                request.params = previous.params
            job = self._build_job(sent)
            job.request.group = group
            built[sent.number] = job

        def forget_if_refused(outcome: Future[None]) -> None:
            if outcome.exception():
                for number in built:
                    self.jobs.pop(number, None)

        self.jobs.update(built)
        submission = self.host.core_client.submit(list(built.values()))
        submission.add_done_callback(forget_if_refused)
        return submission

    def abort(self, numbers: list[int], message: str) -> Future[None]:
        open_jobs = [job for job in map(self.jobs.get, numbers) if job]
        return self.host.core_client.abort(open_jobs, message)

    def _build_job(self, sent: SentJob) -> Job:
        """Return the job that runs for a frontend's copy."""
        request = self._complete_request(sent)
        tokenizer = self.input_processor.tokenizer
        job: Job
        if sent.audio_windows is None:
            job = Job(request, sent.names, tokenizer, sent.stream)
        else:
            transcriber = self.input_processor.reader.transcriber
            assert transcriber
            job = Transcription(transcriber, sent.audio_windows, request, sent.names, tokenizer, sent.stream)
        job.readout = sent.readout
        if sent.room:
            job.attachments[Room] = sent.room
        job.deliver = partial(self._collect, sent.number)
        return job

    def _complete_request(self, sent: SentJob) -> Request:
        """Return a job's request with the parts that do not travel: its adapter, its grammar and its media."""
        request = replace(sent.request, watched=sent.watched)
        for index, item in enumerate(sent.audio_windows or request.items):
            item.load = partial(self._load_media, sent.number, index)
        if sent.grammar_lease is not None:
            request.grammar_matcher = self.input_processor.grammars.matcher_for(self.leases[sent.grammar_lease])
        if sent.adapter_lease is not None:
            request.lora_weights = self.leases[sent.adapter_lease]
            if request.source:  # the frontend has put the adapter into the digest, but had no matrices to add
                adapted = with_adapter(request.source, request.lora_weights)
                request.source = replace(adapted, digest=request.source.digest)
        return request

    def _load_media(self, number: int, index: int) -> list[Part]:
        return self.frontend.load_media(number, index).result(_MEDIA_SECONDS)

    # Outputs, on the core's thread.

    def _collect(self, number: int, message: Update | BaseException) -> None:
        """Keep a job's update or failure for the step's message."""
        if isinstance(message, BaseException):
            self.failures[number] = str(message)
            return
        job = message.job
        draft_tally = None
        if message.finish_reason:
            self.jobs.pop(number, None)
            if DraftCounts in job.attachments:
                draft_tally = job.attachments[DraftCounts].tally
        first_token = job.num_sent - len(message.token_ids)
        self.updates.append(SentUpdate(number, message, first_token, job.cached_tokens, draft_tally))

    def send_step(self, job_numbers: np.ndarray, token_ids: np.ndarray, stop_reason: str | None) -> None:
        """Send the updates that have been collected together with these streamed tokens, and then any failures."""
        if self.updates:
            updates = self.updates
            self.updates = []
            self.frontend.take_step(updates, job_numbers, token_ids)
        elif len(token_ids):
            self.frontend.take_tokens(pack_tokens(job_numbers, token_ids))
        if self.failures or stop_reason:
            self.frontend.take_failures(self.failures, stop_reason)
            self.failures = {}

    # What the frontends share.

    def model_facts(self) -> ModelFacts:
        return self.input_processor.model_facts

    def prepare_prompt(self, ids: np.ndarray) -> tuple[np.ndarray, dict[str, Tensor]]:
        return self.input_processor.prepare_prompt(ids)

    def lease_grammar(self, kind: str, text: str) -> int:
        return self._lease(self.input_processor.grammars.compiled(kind, text))

    def lease_adapter(self, name: Any) -> AdapterLease:
        weights = self.input_processor.adapters.find(name)
        assert weights
        return AdapterLease(self._lease(weights), weights.digest)

    def _lease(self, leased: object) -> int:
        number = next(self._lease_numbers)
        self.leases[number] = leased
        return number

    def end_lease(self, lease: int) -> None:
        del self.leases[lease]

    def adapter_paths(self) -> dict[str, str]:
        return self.input_processor.adapters.paths

    def load_adapter(self, name: Any, path: Any) -> None:
        self.input_processor.adapters.load(name, path)

    def unload_adapter(self, name: Any) -> None:
        self.input_processor.adapters.unload(name)

    def forget_media(self) -> None:
        for session in self.host.sessions:
            session.frontend.forget_media()
