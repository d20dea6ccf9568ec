"""The step loop. One thread owns it."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tritium.batch.cache.pages import LeakError
from tritium.batch.request import Plan, Request
from tritium.batch.scheduler import Scheduler
from tritium.engine.config.options import Options
from tritium.engine.core.hooks.canary import Canary
from tritium.engine.core.hooks.draft_feedback import DraftFeedback
from tritium.engine.core.hooks.grammar_masks import GrammarMasks
from tritium.engine.core.job import Job
from tritium.engine.core.planning import choose_planner
from tritium.engine.core.readouts import deliver_pieces
from tritium.engine.core.stages.adapters import AdapterStage
from tritium.engine.core.stages.encoders import EncoderStage
from tritium.engine.core.step_hook import StepHook
from tritium.engine.worker.interface import Result, StepRunner
from tritium.engine.worker.runner import Runner
from tritium.engine.worker.speculative.decoding import draft_policy_for
from tritium.errors import EngineError, InputError

if TYPE_CHECKING:
    from tritium.engine.kv_transfer.disaggregation import Handover
    from tritium.engine.kv_transfer.stage import Flow, Tiers
    from tritium.engine.weight_update.updater import Updater

_log = logging.getLogger("tritium")
MAX_STEP_RECORDS = 1 << 16


class StepRecord(NamedTuple):
    step: int
    tokens: int
    padded_tokens: int
    requests: int
    device_seconds: float
    settled_at: float  # by time.perf_counter


class Unavailable(EngineError, ValueError):
    """A request that the engine does not take for now. As a `ValueError`, it harms only its caller."""


class EngineCore:
    updater: "Updater"  # whoever starts the core sets it

    def __init__(
        self, options: Options, runner: StepRunner, num_pages: list[int], identity: dict[str, Any] | None = None
    ) -> None:
        """With an `identity`, pages may leave the device."""
        self.runner = runner
        limits = runner.limits.within(num_pages)
        self.draft_policy = draft_policy_for(runner.models, runner.kernels)
        self.scheduler = Scheduler(limits, num_pages, self.draft_policy, cache_prefixes=not options.disable_radix_cache)
        self.encoders = EncoderStage(runner, options.encoder_cache_size << 20) if runner.model.features else None
        self.canary = (
            Canary(runner, self.scheduler) if options.enable_kv_canary and isinstance(runner, Runner) else None
        )
        self.plan, self.depth, self.plans_ahead = choose_planner(options, self.scheduler, runner.model)
        self.hooks: list[StepHook] = [GrammarMasks(self.scheduler, self.plans_ahead)]
        if self.draft_policy:
            self.hooks.append(DraftFeedback(self.draft_policy))
        self.enter: Callable[[Request], None] = self.scheduler.add
        self.adapters = AdapterStage(options.max_loras_per_batch, self.enter, self.plan) if options.has_lora else None
        if self.adapters:
            self.enter, self.plan = self.adapters.add, self.adapters.plan
        self.in_flight: deque[Result] = deque()
        self.jobs: dict[Request, Job] = {}
        self.named: dict[str, set[Job]] = {}
        self.held: dict[Job, None] | None = None  # while new jobs must wait outside
        self.refusal: str | None = None  # while they are turned away
        self.steps, self.device_seconds = 0, 0.0
        self.records: deque[StepRecord] = deque(maxlen=MAX_STEP_RECORDS)
        self.on_settle: Callable[[Plan, StepRecord, np.ndarray], None] | None = None  # for benchmarks
        self.on_close: Callable[[], None] | None = None
        self.lost: Future[None] = Future()  # why it cannot go on; any thread may say so
        self.tiers: Tiers | None = None
        self.handover: Handover | None = None
        if identity:
            self._open_tiers(options, identity)

    @property
    def idle(self) -> bool:
        return not self.is_serving and not self.scheduler.requests and (not self.tiers or self.tiers.idle)

    @property
    def is_serving(self) -> bool:
        return len(self.jobs) > len(self.held or ())

    @property
    def must_wait(self) -> bool:
        """Whether the next step can only be launched once an earlier one has landed."""
        needs_masks = any(hook.would_block() for hook in self.hooks)
        return len(self.in_flight) >= (1 if needs_masks else self.depth)

    def step(self, waits: bool = True) -> None:
        """Launch the next step, and only then wait for the one before it. Without `waits`, mind `must_wait`."""
        if self.tiers:
            self.tiers.advance(may_nap=waits and self.scheduler.idle and not (self.encoders and self.encoders.waiting))
        if self.encoders:
            self.encode()
        plan = self.plan()
        if self.tiers:
            self.tiers.move(plan)
        if plan:
            result = self.runner.launch(plan, self.scheduler.ledgers)
            for hook in self.hooks:
                hook.before_sampling(result, self)
            self.runner.finish(result)
            self.in_flight.append(result)
            self.steps += 1
        if waits and (len(self.in_flight) == self.depth or (self.in_flight and not plan)):
            self._settle()
        # A step that has already landed, as each has on a CPU, has no reason to wait.
        while self.in_flight and self.in_flight[0].landed.query():
            self._settle()
        if self.scheduler.idle:
            self.scheduler.check_idle()

    def encode(self) -> bool:
        """One step's share of the encoder's work. False once none is left."""
        for request, failure in self.encoders.advance(may_wait=self.scheduler.idle) if self.encoders else ():
            if failure:
                self.abort([self.jobs[request]], failure)
            else:
                self.enter(request)
        return bool(self.encoders and self.encoders.waiting)

    def submit(self, jobs: list[Job]) -> None:
        """Queue all the jobs or none."""
        if taken := next((name for job in jobs for name in job.names if name in self.named), None):
            raise InputError(f"rid {taken!r} belongs to a request that has not finished")
        for job in jobs:
            self.accept(job)

    def accept(self, job: Job) -> None:
        if self.refusal:
            raise Unavailable(self.refusal)
        for name in job.names:
            self.named.setdefault(name, set()).add(job)
        if self.held is None:
            self._start(job)
        else:
            self.jobs[job.request], self.held[job] = job, None

    def refuse(self, reason: str | None) -> None:
        self.refusal = reason

    def hold(self, aborts: bool) -> None:
        """Keep new jobs waiting until `let_in`, so that the core goes idle once the open ones have ended."""
        self.held = {}
        self.abort(self.jobs.values() if aborts else (), "aborted by abort_all_requests")

    def let_in(self) -> None:
        held, self.held = self.held, None
        for job in held or ():
            self._start(job)

    def queue(self, request: Request) -> None:
        """For a request whose pages have come."""
        if not self.encoders or self.encoders.add(request):
            self.enter(request)

    def update(self, job: Job) -> None:
        """Its request has new tokens."""
        if found := job.stop_string():
            self.scheduler.finish(job.request, {"type": "stop", "matched": found[0]})
            job.request.tokens = job.request.tokens[: len(job.request.tokens) - found[1]]
        if not job.is_withheld or (job.request.finish_reason or {}).get("type") == "abort":
            self._report(job)
        elif self.adapters and job.request.finish_reason:  # a slow peer must not keep others from a slot
            self.adapters.release(job.request)

    def fail(self, job: Job, message: str) -> None:
        """An abort that is no fault of the request's."""
        self.abort([job], message, status_code=503)

    def abort(self, jobs: Iterable[Job], message: str, **more: Any) -> None:
        for job in list(jobs):
            if job.request in self.jobs:
                self.scheduler.finish(job.request, {"type": "abort", "message": message, **more})
                self._report(job)

    def abort_job(self, job: Job, message: str, status_code: int | None = None) -> None:
        self.abort([job], message, **({"status_code": status_code} if status_code else {}))

    def abort_named(self, name: str) -> None:
        self.abort(self.named.get(name, ()), "aborted by abort_request")

    def drain(self) -> None:
        while self.in_flight:
            self._settle()

    def settle_landed(self) -> None:
        while self.in_flight and self.in_flight[0].landed.query():
            self._settle()

    def last_writes(self) -> list[Future[None]]:
        """Finish the copies between tiers, and give what storage must finish to have all pages."""
        return [write] if self.tiers and (write := self.tiers.settle()) else []

    def flush(self, keeps_features: bool = False) -> bool:
        self.drain()
        if self.tiers:
            self.tiers.flush()
        self.empty_device(keeps_features)
        return not self.scheduler.requests

    def empty_device(self, keeps_features: bool = False) -> None:
        for ledger in self.scheduler.ledgers:
            ledger.flush()
        if self.encoders and not keeps_features:
            self.encoders.evict(0)

    def forget_weights(self, successor: list[Any]) -> None:
        """Drop all that the old weights computed. The core must be idle; `successor` identifies the new ones."""
        self.flush()
        trees = [each.tree for each in (*self.scheduler.ledgers, *(self.tiers.groups if self.tiers else ()))]
        if any(tree.pages for tree in trees) or (self.encoders and self.encoders.cache):
            raise LeakError("idle, yet something that the old weights computed is still held")
        if self.tiers:
            self.tiers.rename(successor)

    def close(self) -> None:
        """Finish what is on its way to storage, and end the threads."""
        if self.on_close:
            self.on_close()
        if self.handover:
            self.handover.close()
        if self.tiers:
            self.tiers.close()

    def stats(self) -> dict[str, Any]:
        scheduler, runner = self.scheduler, self.runner
        if not self.jobs:
            self.drain()  # a step launched ahead of the last token still holds pages
        ledgers = scheduler.ledgers
        counts = {name: value for hook in self.hooks for name, value in hook.stats().items()}
        verified, drafted, accepted = (counts.get(k, 0) for k in ("verified_runs", "drafted_tokens", "accepted_tokens"))
        return {
            "steps": self.steps,
            "retractions": scheduler.retractions,
            "running_requests": int(scheduler.live.sum()),
            "waiting_requests": len(self.jobs) - int(scheduler.live.sum()),
            "pages_total": sum(ledger.num_pages for ledger in ledgers),
            "pages_free": sum(ledger.num_free for ledger in ledgers),
            "pages_cached": sum(len(ledger.tree.pages) for ledger in ledgers),
            "pages_held": sum(ledger.num_pages - ledger.available for ledger in ledgers),
            "encoder_runs": self.encoders.runs if self.encoders else 0,
            "encoder_cache_bytes": self.encoders.bytes if self.encoders else 0,
            "drafted_tokens": drafted,
            "accepted_tokens": accepted,
            "accept_length": 1 + accepted / max(verified, 1),
            "cache_tiers": self.tiers.stats() if self.tiers else {},
            "canary_faults": self.canary.faults if self.canary else 0,
            "bootstrap_port": self.handover and self.handover.exchange.port,
            "device_seconds": self.device_seconds,
            **runner.stats([ledger.num_pages for ledger in ledgers]),
        }

    def _start(self, job: Job) -> None:
        self.jobs[job.request] = job
        if self.tiers:
            self.tiers.add(job.request, self.handover.flow(job) if self.handover and job.room else self._fetch(job))
        else:
            self.queue(job.request)

    def _fetch(self, job: Job) -> "Flow[None]":
        yield from self.tiers.prefetch(job.request) if self.tiers else ()
        self.queue(job.request)

    def _open_tiers(self, options: Options, identity: dict[str, Any]) -> None:
        """Their libraries are imported only now."""
        from tritium.engine.kv_transfer.stage import open_movers

        assert isinstance(self.runner, Runner)
        layers = self.runner.kv_cache.layers + (self.canary.layers if self.canary else [])
        device_pages = [each.num_pages for each in self.scheduler.growing]
        self.add_tiers(options, open_movers(options, self.runner, layers, device_pages, identity), identity)

    def add_tiers(self, options: Options, movers: tuple[Any, Any], identity: dict[str, Any]) -> None:
        from tritium.engine.kv_transfer.stage import Tiers

        self.tiers = Tiers(options, self.scheduler, *movers, identity)
        if options.disaggregation_mode:
            from tritium.engine.kv_transfer.disaggregation import Handover

            try:
                self.handover = Handover(options, self.tiers, self)
            except BaseException:
                self.tiers.close()
                raise

    def _settle(self) -> None:
        result = self.in_flight.popleft()
        result.landed.synchronize()
        if result.plan.part[0] < result.plan.part[1]:
            self.device_seconds += result.started.elapsed_time(result.landed) / 1000
            return
        self._record(result)
        plan, sampled = result.plan, result.sampled.numpy()
        for row, fault in self.canary.check(result) if self.canary else ():
            self.scheduler.failed[row] = True  # so its pages leave the cache
            if self.scheduler.live[row]:
                job = self.jobs[self.scheduler.requests[row]]
                _log.error(message := f"the KV canary failed for request {job.names[-1]!r}: {fault}")
                self.fail(job, message)
        deliver_pieces(result, sampled, self.jobs)
        updated = self.scheduler.settle(plan, sampled)
        for hook in self.hooks:
            hook.after_settle(result)
        for request in updated:
            job = self.jobs[request]
            if request.row is None and not request.finish_reason:  # it failed, and will try again
                if len(request.tokens) == request.prompt_len:
                    del job.pieces[job.kept_pieces :]
                continue
            self.update(job)

    def _record(self, result: Result) -> None:
        plan, seconds = result.plan, result.started.elapsed_time(result.landed) / 1000
        sizes = plan.tokens, result.shape.tokens, len(plan.rows)
        self.records.append(StepRecord(self.steps - len(self.in_flight), *sizes, seconds, time.perf_counter()))
        self.device_seconds += seconds
        if self.on_settle:
            self.on_settle(plan, self.records[-1], result.sampled.numpy().copy())

    def _report(self, job: Job) -> None:
        if (request := job.request).finish_reason:
            del self.jobs[request]
            for hook in self.hooks:
                hook.release(job)
            if self.held:
                self.held.pop(job, None)
            if self.tiers:
                self.tiers.release(request)
            if self.adapters:
                self.adapters.release(request)
            if job.go_on():
                self._start(job)
            else:
                for name in job.names:
                    self.named[name].remove(job)
                    if not self.named[name]:
                        del self.named[name]
            if self.encoders:
                self.encoders.release(request)
        job.send()
