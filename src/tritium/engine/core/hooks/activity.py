"""The step hook that lets an operator watch a replica: a periodic log line, and histograms of requests' latencies.

The latencies are measured here, and not in a frontend, because only the core sees a request leave the queue, and the
first token of a request that is not streamed.
"""

import logging
import math
from bisect import bisect_left
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from tritium.batch.request import Admission, Request
from tritium.batch.scheduler import Scheduler
from tritium.batch.speculative.draft_length import DraftTotals, totals
from tritium.engine.core.job import Job
from tritium.engine.core.step_hook import ReplicaControl, StepHook
from tritium.engine.stats import LATENCY_BUCKETS
from tritium.engine.worker.interface import Result

_log = logging.getLogger("tritium")


class _Histogram:
    """Counts durations by the first of `LATENCY_BUCKETS` that they do not exceed."""

    def __init__(self) -> None:
        self.bounds = (*map(float, LATENCY_BUCKETS), math.inf)
        self.counts = [0] * len(self.bounds)
        self.total_seconds = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.total_seconds += seconds

    def as_stats(self) -> dict[str, Any]:
        return {"seconds": self.total_seconds, "counts": dict(zip(map(str, self.bounds), self.counts, strict=True))}


@dataclass
class _Period:
    """The steps that one log line covers."""

    started_at: float  # moved on by any time in which the replica was idle
    # The replica's totals when the period began.
    num_generated: int
    drafts: DraftTotals
    # What has happened since.
    num_steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0


class Activity(StepHook):
    """Logs a line after every `log_interval` steps, beginning with `label`, and times requests that have `arrived_at`.

    A step costs it a counter. All other work is done once for a request, or once for a line.
    """

    def __init__(self, scheduler: Scheduler, log_interval: int, label: str) -> None:
        self.scheduler = scheduler
        self.log_interval = log_interval
        self.label = label
        self.period = self._new_period()
        self.idle_since: float | None = self.period.started_at
        self.tokens_per_second = 0.0  # in the last period that has ended

        self.queue_time = _Histogram()
        self.time_to_first_token = _Histogram()
        self.prefilling: dict[Request, float] = {}  # the arrival of each admitted request that has no token yet
        self.prompt_tokens = 0
        self.cached_tokens = 0
        scheduler.on_admission = self._count_admission

    def _count_admission(self, admission: Admission) -> None:
        """Count a request that takes a row, for the first time or after a retraction."""
        now = perf_counter()
        period = self.period
        period.prompt_tokens += len(admission.tokens)
        period.cached_tokens += admission.length
        if self.idle_since is not None:
            period.started_at += now - max(self.idle_since, period.started_at)
            self.idle_since = None

        request = admission.request
        if request.arrived_at is None:
            return
        self.queue_time.observe(now - request.arrived_at)
        self.prefilling[request] = request.arrived_at
        request.arrived_at = None  # so that a later admission is not timed again
        self.prompt_tokens += len(admission.tokens)
        self.cached_tokens += admission.length

    def before_settle(self, result: Result, replica: ReplicaControl) -> None:
        if self.period.num_steps == self.log_interval:
            self._end_period(len(replica.jobs))
        self.period.num_steps += 1

    def after_settle(self, result: Result) -> None:
        """Time the first tokens of this step."""
        if not self.prefilling:
            return
        for request in list(self.prefilling):
            if self._has_first_token(request):
                self.time_to_first_token.observe(perf_counter() - self.prefilling.pop(request))

    def _has_first_token(self, request: Request) -> bool:
        """Return whether a request has a token, or has finished without wanting one, as an embedding does."""
        if request.finish_reason:
            return request.finish_reason["type"] != "abort"
        row = request.row
        if row is None or self.scheduler.requests.get(row) is not request:
            return False
        return self.scheduler.known[row] > request.prompt_len

    def release(self, job: Job) -> None:
        self.prefilling.pop(job.request, None)
        if self.idle_since is None and not self.scheduler.live.any():
            self.idle_since = perf_counter()

    def stats(self) -> dict[str, Any]:
        return {
            "generated_tokens": self.scheduler.num_generated,
            "gen_throughput": self.tokens_per_second if self.scheduler.live.any() else 0.0,
            "served": {
                "prompt_tokens": self.prompt_tokens,
                "cached_tokens": self.cached_tokens,
                "queue_time": self.queue_time.as_stats(),
                "time_to_first_token": self.time_to_first_token.as_stats(),
            },
        }

    def _new_period(self) -> _Period:
        policy = self.scheduler.draft_policy
        drafts = totals(policy.total) if policy else DraftTotals(0, 0, 0)
        return _Period(perf_counter(), self.scheduler.num_generated, drafts)

    def _end_period(self, num_jobs: int) -> None:
        """Begin the next period, and log what has happened in the last."""
        ended = self.period
        self.period = self._new_period()
        seconds = self.period.started_at - ended.started_at
        self.tokens_per_second = (self.period.num_generated - ended.num_generated) / seconds
        if not _log.isEnabledFor(logging.INFO):
            return

        allocators = self.scheduler.allocators
        num_pages = sum(allocator.num_pages for allocator in allocators)
        num_held = num_pages - sum(allocator.available for allocator in allocators)
        num_running = int(self.scheduler.live.sum())
        figures = [
            f"generated {self.tokens_per_second:.1f} tokens/s",
            f"prefilled {(ended.prompt_tokens - ended.cached_tokens) / seconds:.1f} tokens/s",
            f"running {num_running}",
            f"queued {num_jobs - num_running}",
            f"KV pool {num_held / num_pages:.1%}",
        ]
        if ended.prompt_tokens:
            figures.append(f"cache hits {ended.cached_tokens / ended.prompt_tokens:.1%}")
        pairs = zip(self.period.drafts, ended.drafts, strict=True)
        num_verified, num_drafted, num_accepted = (now - before for now, before in pairs)
        if num_drafted:
            figures.append(f"drafts accepted {num_accepted / num_drafted:.1%}")
            figures.append(f"accept length {1 + num_accepted / num_verified:.2f}")
        _log.info("%s%s", self.label, ", ".join(figures))
