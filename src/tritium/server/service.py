"""The engine as routes use it: a bounded queue, preparation off the event loop, and one place that frees requests."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Request

from tritium.engine.api import Engine
from tritium.engine.config.options import Options
from tritium.engine.core.engine_core import EngineCore
from tritium.engine.frontend.arguments import Arguments, EncodeArguments
from tritium.engine.frontend.call import Call
from tritium.engine.frontend.output_processor import Output
from tritium.engine.frontend.result_sizes import check_result_sizes
from tritium.errors import EngineError, InputError
from tritium.media.access import Access, access
from tritium.server.metrics import Metrics
from tritium.server.options import ServerOptions

MAX_BATCH = 2048  # prompts times samples, in one request
_log = logging.getLogger("tritium.requests")
# Each kind of slow work has threads of its own, so that it holds up no other kind.
_THREADS = {"quick": 4, "long": 4, "grammar": 16, "media": 32, "scoring": 32, "adapters": 1}
Made = TypeVar("Made")
Relay = Callable[[AsyncIterator[Output]], AsyncIterator[Output]]


@dataclass
class Exchange:
    """What one HTTP request holds."""

    started: float = field(default_factory=time.perf_counter)
    places: int = 0
    cleanups: list[Callable[[], object]] = field(default_factory=list)


_exchange: ContextVar[Exchange] = ContextVar("exchange")


class Service:
    def __init__(self, engine: Engine, engine_options: Options, options: ServerOptions, is_local: bool) -> None:
        self.engine, self.input_processor, self.engine_options, self.options = (
            engine,
            engine.input_processor,
            engine_options,
            options,
        )
        self.name, self.created = options.served_model_name or engine_options.model_path, int(time.time())
        self.weights_path = engine_options.model_path  # until an update from disk
        running = engine_options.max_running_requests * engine_options.dp_size
        self.capacity, self.taken = running + options.max_queued_requests, 0
        self.is_local = is_local  # whether it listens on loopback only
        self.may_administer, self.draining, self.open_exchanges = is_local or bool(options.api_key), False, 0
        folder = options.allowed_local_media_path
        domains = (name.strip("[] ").lower() for each in options.allowed_media_domains for name in each.split(","))
        self.access = Access(Path(folder).expanduser().resolve() if folder else None, tuple(domains))
        self.probe: asyncio.Task[None] | None = None  # of health
        self.metrics = Metrics(self.name)
        self.threads = {pool: ThreadPoolExecutor(count, f"tritium-{pool}") for pool, count in _THREADS.items()}

    @contextmanager
    def exchange(self) -> Iterator[None]:
        """However a request ends, a hang-up included, its jobs and its places in the queue are freed here."""
        token = _exchange.set(exchange := Exchange())
        self.open_exchanges += 1
        try:
            yield
        finally:
            self.open_exchanges, self.taken = self.open_exchanges - 1, self.taken - exchange.places
            _exchange.reset(token)
            for cleanup in exchange.cleanups:
                cleanup()

    def adapter_for(self, model: str, lora_path: Any = None) -> Any:
        """The `lora_path` of a request, whose `model` may be `base:adapter`. Otherwise any model's name will do."""
        adapters = self.input_processor.adapters
        if model.startswith(f"{self.name}:"):
            named = model.removeprefix(f"{self.name}:")
        elif model != self.name and model in adapters.loaded:
            # Once it was unloaded, its name alone would quietly mean the base model.
            raise InputError(f"{model!r} is an adapter; ask for the model {f'{self.name}:{model}'!r}")
        elif model != self.name and ":" in model:
            named = model.partition(":")[2]
        else:
            return lora_path
        if not adapters.is_enabled:
            raise InputError(
                f"model names the adapter {named[:200]!r}, but this server has only {self.name!r}; "
                "if the colon is part of a model's name, give that name as --served-model-name"
            )
        if lora_path not in (None, named):
            raise InputError(f"model names the adapter {named[:200]!r}, and lora_path another")
        return named

    def on_exit(self, cleanup: Callable[[], object]) -> None:
        _exchange.get().cleanups.append(cleanup)

    def reserve(self, count: int) -> None:
        """Hold this many places in all."""
        exchange = _exchange.get()
        if count > (most := min(MAX_BATCH, self.capacity)):
            raise InputError(f"the request has {count} prompts and samples; the limit is {most}")
        if self.taken - exchange.places + count > self.capacity:
            self.metrics.refused.inc()
            raise HTTPException(429, "the queue is full; try again shortly")
        self.taken, exchange.places = self.taken - exchange.places + count, count

    async def off_loop(self, work: Callable[[], Made], pool: str = "quick") -> Made:
        rules = replace(self.access)

        def guarded() -> Made:
            access.set(rules)
            return work()

        try:
            return await asyncio.get_running_loop().run_in_executor(self.threads[pool], guarded)
        finally:
            rules.hang_up()

    def pool_for(self, shares: Sequence[Arguments | EncodeArguments]) -> str:
        if any(map(self.input_processor.has_media, shares)):
            return "media"
        if self.input_processor.are_long(shares):
            return "long"
        return "grammar" if any(map(self.input_processor.has_grammar, shares)) else "quick"

    async def prepare(self, shares: Sequence[Arguments | EncodeArguments], stream: bool) -> Call:
        if not shares:
            raise InputError("the request has no prompt")
        params = [getattr(each, "sampling_params", None) for each in shares]
        samples = (each.get("n", 1) if isinstance(each, dict) else 1 for each in params)
        self.reserve(sum(n if isinstance(n, int) and n > 0 else 1 for n in samples))
        places = [f"prompt {i}" if len(shares) > 1 else None for i in range(len(shares))]
        placed = zip(places, shares, strict=True)

        def make_call() -> Call:
            call = self.engine._call(placed, stream)
            # A program may hold as many results as it likes, but a server shares its memory.
            check_result_sizes(call.jobs, self.input_processor.result_widths)
            call.limit_logprobs()
            return call

        return await self.off_loop(make_call, self.pool_for(shares))

    async def start(self, shares: Sequence[Arguments | EncodeArguments], stream: bool = False) -> AsyncIterator[Output]:
        return await self.submit(await self.prepare(shares, stream))

    async def submit(self, call: Call, relay: Relay | None = None) -> AsyncIterator[Output]:
        """Any refusal is raised here, before a stream's status line is sent. `relay` may change the outputs."""
        self.on_exit(call.abandon)
        outputs = await call.async_outputs()
        return self._counted(relay(outputs) if relay else outputs, _exchange.get().started)

    async def complete(self, shares: Sequence[Arguments | EncodeArguments]) -> list[Any]:
        return await in_order(await self.start(shares))

    async def ask(self, question: Callable[[EngineCore], Made]) -> Made:
        return await asyncio.wrap_future(self.engine._loop.call(question))

    def check_whole(self, output: Output) -> None:
        """For a format that has no way to say that a result was cut off."""
        if (reason := output["meta_info"]["finish_reason"] or {})["type"] == "abort":
            raise EngineError(reason["message"])

    def finished(self, metas: Iterable[Any], started: float | None = None) -> None:
        seconds = time.perf_counter() - (started or _exchange.get().started)
        for meta in metas:
            self.metrics.count(meta, seconds)
            counts = meta["prompt_tokens"], meta["cached_tokens"], meta.get("completion_tokens", 0)
            line = "%.80a: %d prompt tokens, %d cached, %d new, %s after %.2f s"
            _log.info(line, meta["id"], *counts, meta["finish_reason"]["type"], seconds)

    async def _counted(self, outputs: AsyncIterator[Output], started: float) -> AsyncIterator[Output]:
        latest: dict[int, float] = {}
        async for output in outputs:
            now, index, has_ended = time.perf_counter(), output["index"], output["meta_info"]["finish_reason"]
            if index in latest:
                self.metrics.between_tokens.observe(now - latest[index])
            elif not has_ended:
                self.metrics.first_token.observe(now - started)
            latest[index] = now
            if has_ended:
                self.finished([output["meta_info"]], started)
                if "status_code" in has_ended:
                    raise EngineError(has_ended["message"])
            yield output


async def in_order(outputs: AsyncIterator[Output]) -> list[Any]:
    return sorted([each async for each in outputs], key=lambda each: each["index"])


async def _service(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service)]
