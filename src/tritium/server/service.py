"""The engine as routes use it: a bounded queue, slow work off the event loop, and one place that frees requests."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Request

from tritium.engine.api import Engine
from tritium.engine.frontend.arguments import AnyArguments
from tritium.engine.frontend.call import Call
from tritium.engine.frontend.output_processor import MetaInfo, Output, Progress
from tritium.errors import EngineError, InputError
from tritium.media.access import MediaAccess, current_access
from tritium.server.metrics import Metrics
from tritium.server.options import ServerOptions, split_commas
from tritium.server.processes.counts import ServerCounts
from tritium.server.processes.metric_totals import MetricFamily, list_samples, render_samples
from tritium.server.processes.shared import SharedState
from tritium.server.request_record import note_rid

MAX_BATCH = 2048  # prompts times samples, in one request
# Each kind of slow work has a thread pool of its own, so that it holds up no other kind.
_POOL_SIZES = {"quick": 4, "long": 4, "grammar": 16, "media": 32, "adapters": 1}

_log = logging.getLogger("tritium.requests")

T = TypeVar("T")
OutputFilter = Callable[[AsyncIterator[Progress]], AsyncIterator[Progress]]


@dataclass
class RequestScope:
    """The resources that one HTTP request holds until it ends."""

    started: float = field(default_factory=time.perf_counter)
    num_reserved: int = 0  # places in the queue: one for each sample of each prompt
    num_unfinished: int = 0  # its samples that have been submitted, and have not ended
    cleanups: list[Callable[[], object]] = field(default_factory=list)


_current_scope: ContextVar[RequestScope] = ContextVar("request_scope")


class Service:
    """The state that all routes of one frontend worker share. Only the event loop's thread changes it.

    `counts` and `shared` are common to all workers. Without them, the service is the whole server.
    """

    def __init__(
        self,
        engine: Engine,
        options: ServerOptions,
        is_local: bool,
        counts: ServerCounts | None = None,
        shared: SharedState | None = None,
    ) -> None:
        self.engine = engine
        self.input_processor = engine.input_processor
        self.model_info = engine.model_info
        self.options = options
        self.name = options.served_model_name or engine.options.model_path
        self.counts = counts or ServerCounts.create(num_workers=1)
        self.shared = shared or SharedState.create(options)
        self.created = self.counts.created

        max_running = engine.options.max_running_requests * engine.options.dp_size
        self.capacity = max_running + options.max_queued_requests  # each prompt and sample takes a place

        self.is_local = is_local  # whether the server listens on loopback only
        self.may_administer = is_local or bool(options.api_key)
        self.media_access = _media_access(options)
        self.health_probe: asyncio.Task[None] | None = None
        self.metrics = Metrics(self.name)
        self._pools = {name: ThreadPoolExecutor(size, f"tritium-{name}") for name, size in _POOL_SIZES.items()}
        if shared is None:
            self.shared.metrics.add_worker(self.counted_metrics)

    @property
    def num_reserved(self) -> int:
        """The places of the queue that the requests of all workers hold."""
        return self.counts.num_reserved

    @property
    def num_open_requests(self) -> int:
        """The HTTP requests that all workers are answering."""
        return self.counts.num_open_requests

    @property
    def draining(self) -> bool:
        """Whether the server refuses new requests, and ends once the open ones have."""
        return self.counts.is_draining

    async def counted_metrics(self) -> list[MetricFamily]:
        """Return the metrics that this worker has counted."""
        return list_samples(self.metrics.registry)

    async def render_counted_metrics(self) -> bytes:
        """Return the sum of what all workers have counted, in Prometheus's text format."""
        return render_samples(await self.shared.metrics.gather())

    @contextmanager
    def request_scope(self) -> Iterator[None]:
        """Enclose one HTTP request. However it ends, a disconnect included, its jobs and its places are freed here."""
        scope = RequestScope()
        token = _current_scope.set(scope)
        self.counts.add_open_requests(1)
        try:
            yield
        finally:
            self.counts.free_places(scope.num_reserved)
            self.counts.add_open_requests(-1)
            self.metrics.aborted.inc(scope.num_unfinished)
            _current_scope.reset(token)
            for cleanup in scope.cleanups:
                cleanup()

    def on_exit(self, cleanup: Callable[[], object]) -> None:
        """Call `cleanup` when the current HTTP request ends."""
        _current_scope.get().cleanups.append(cleanup)

    def reserve(self, num_places: int) -> None:
        """Let the current HTTP request hold this many places of the queue in all, or refuse it."""
        scope = _current_scope.get()
        limit = min(MAX_BATCH, self.capacity)
        if num_places > limit:
            raise InputError(f"the request has {num_places} prompts and samples; the limit is {limit}")
        if not self.counts.take_places(num_places - scope.num_reserved, self.capacity):
            self.metrics.refused.inc()
            raise HTTPException(429, "the queue is full; try again shortly")
        scope.num_reserved = num_places

    def adapter_for(self, model: str, lora_path: str | None = None) -> str | None:
        """Return the adapter of a request whose `model` may be `base:adapter`. Any other model's name is ignored."""
        adapters = self.input_processor.adapters
        if model == self.name:
            return lora_path
        if model.startswith(f"{self.name}:"):
            adapter = model.removeprefix(f"{self.name}:")
        elif model in adapters.paths:
            # Once it was unloaded, its name alone would quietly mean the base model.
            full_name = f"{self.name}:{model}"
            raise InputError(f"{model!r} is an adapter; ask for the model {full_name!r}")
        elif ":" in model:
            adapter = model.partition(":")[2]
        else:
            return lora_path
        if not adapters.is_enabled:
            raise InputError(
                f"model names the adapter {adapter[:200]!r}, but this server has only {self.name!r}; "
                "if the colon is part of a model's name, give that name as --served-model-name"
            )
        if lora_path not in (None, adapter):
            raise InputError(f"model names the adapter {adapter[:200]!r}, and lora_path another")
        return adapter

    async def run_in_pool(self, work: Callable[[], T], pool: str = "quick") -> T:
        """Run `work` on a thread, under the server's rules for media. Its downloads end if the request is cancelled."""
        rules = replace(self.media_access)

        def restricted_work() -> T:
            current_access.set(rules)
            return work()

        try:
            return await asyncio.get_running_loop().run_in_executor(self._pools[pool], restricted_work)
        finally:
            rules.cancel_downloads()

    def pool_for(self, prompts: Sequence[AnyArguments]) -> str:
        """Return the thread pool for preparing these prompts, by the slowest kind of work that they need."""
        if any(map(self.input_processor.has_media, prompts)):
            return "media"
        if self.input_processor.are_long(prompts):
            return "long"
        if any(map(self.input_processor.has_grammar, prompts)):
            return "grammar"
        return "quick"

    async def prepare(self, prompts: Sequence[AnyArguments], stream: bool) -> Call:
        """Reserve places for the prompts, and check and tokenize them off the event loop."""
        if not prompts:
            raise InputError("the request has no prompt")
        note_rid(prompts[0].batch_rid or prompts[0].rid)
        self.reserve(sum(map(_count_samples, prompts)))
        labels = [f"prompt {index}" for index in range(len(prompts))] if len(prompts) > 1 else None

        def make_call() -> Call:
            call = self.engine.prepare(prompts, stream=stream, labels=labels)
            call.limit_result_sizes()  # a program may hold as many results as it likes, but a server shares its memory
            return call

        return await self.run_in_pool(make_call, self.pool_for(prompts))

    async def submit(self, call: Call, output_filter: OutputFilter | None = None) -> AsyncIterator[Progress]:
        """Start a call and return its progress. Any refusal is raised here, before a stream's status line is sent."""
        scope = _current_scope.get()
        note_rid(call.jobs[0].names[0])
        call.measure_from(scope.started)
        self.on_exit(call.abandon)
        observe_gap = self.metrics.between_tokens.observe if self.options.enable_metrics else None
        news: AsyncIterator[Progress] = await call.async_progress(observe_gap)
        scope.num_unfinished += len(call.jobs)
        if output_filter:
            news = output_filter(news)
        return self._with_metrics(news, scope.started)

    async def start(self, prompts: Sequence[AnyArguments], stream: bool = False) -> AsyncIterator[Progress]:
        """Prepare and submit prompts, and return their progress as it comes."""
        return await self.submit(await self.prepare(prompts, stream))

    async def complete(self, prompts: Sequence[AnyArguments]) -> list[Output]:
        """Run prompts to their end, and return their results in input order."""
        return await in_order(await self.start(prompts))

    async def _with_metrics(self, news: AsyncIterator[Progress], started: float) -> AsyncIterator[Progress]:
        """Pass progress on, record each request that has finished, and raise for one that the engine failed."""
        async for progress in news:
            finish_reason = progress.finish_reason
            if finish_reason:
                meta_info = progress.meta_info()
                meta_info["cached_tokens"] = progress.job.cached_tokens  # even if results do not report them
                self._record_finished(meta_info, finish_reason["type"], time.perf_counter() - started)
                if "status_code" in finish_reason:
                    raise EngineError(finish_reason["message"])
            progress.reports_cache = self.options.enable_cache_report is not False
            yield progress

    def _record_finished(self, meta_info: MetaInfo, finish_type: str, seconds: float) -> None:
        """Count a finished request in the metrics, and log it."""
        _current_scope.get().num_unfinished -= 1
        self.metrics.count_request(meta_info, seconds)
        if finish_type == "abort":
            self.metrics.aborted.inc()
        _log.info(
            "%.80a: %d prompt tokens, %d cached, %d new, %s after %.2f s",
            meta_info["id"],
            meta_info["prompt_tokens"],
            meta_info["cached_tokens"],
            meta_info["completion_tokens"],
            finish_type,
            seconds,
        )


async def in_order(news: AsyncIterator[Progress]) -> list[Output]:
    """Collect the results of a call that does not stream, in input order."""
    return sorted([progress.output() async for progress in news], key=lambda output: output["index"])


def check_not_aborted(output: Output) -> None:
    """Raise if a request was aborted. Routes call this if their format cannot say that a result was cut off."""
    reason = output["meta_info"]["finish_reason"]
    if reason and reason["type"] == "abort":
        raise EngineError(reason["message"])


def _count_samples(prompt: AnyArguments) -> int:
    """Return a prompt's `n`, which has not been checked yet. A bad value counts as 1, and is refused later."""
    params: Any = getattr(prompt, "sampling_params", None)
    num_samples = params.get("n", 1) if isinstance(params, dict) else 1
    return num_samples if isinstance(num_samples, int) and num_samples > 0 else 1


def _media_access(options: ServerOptions) -> MediaAccess:
    """Return the rules for media that the server's options set."""
    folder = None
    if options.allowed_local_media_path:
        folder = Path(options.allowed_local_media_path).expanduser().resolve()
    domains = tuple(domain.strip("[] ") for domain in split_commas(options.allowed_media_domains))
    return MediaAccess(folder, domains)


async def _service_of(request: Request) -> Service:
    return request.app.state.service


# A route's parameter of this type receives the application's service.
ServiceDep = Annotated[Service, Depends(_service_of)]
