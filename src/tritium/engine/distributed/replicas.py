"""The front's loop: a core for each replica or attention group, all stepped by one thread that waits for no step."""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tritium.batch.request import Plan
from tritium.engine.config.options import Options
from tritium.engine.core.engine_core import MAX_STEP_RECORDS, EngineCore, StepRecord
from tritium.engine.core.job import Job
from tritium.engine.distributed.agreement import agree, step_forms
from tritium.engine.distributed.commands import Ready, RebalanceExperts
from tritium.engine.distributed.remote import RemoteEncoders, RemoteRunner
from tritium.engine.distributed.router import Router
from tritium.engine.distributed.worker_pool import WorkerPool
from tritium.engine.weight_update.updater import Updater
from tritium.engine.worker.models import Models
from tritium.errors import EngineError, InputError
from tritium.kernels.runtime.dispatch import Kernels

_NAP_SECONDS = 0.002  # while every replica waits for its ranks; calls are served between naps
_RANK_FIGURES = "pid", "device", "weight_bytes", "pool_bytes"


class Replicas:
    updater: Updater

    def __init__(
        self, options: Options, workers: WorkerPool, models: Models, kernels: Kernels, ready: list[Ready]
    ) -> None:
        self.options, self.workers, self.lost = options, workers, workers.lost
        self.on_settle: Callable[[Plan, StepRecord, np.ndarray], None] | None = None
        self.end = weakref.finalize(self, workers.close)
        self.records: deque[StepRecord] = deque(maxlen=MAX_STEP_RECORDS)
        # The attention groups of a replica share their MLPs, so they take each step together.
        self.teams = [
            [self._core(RemoteRunner(models, kernels, workers, ranks), ready) for ranks in replica]
            for replica in workers.layout.teams()
        ]
        self.cores = [core for team in self.teams for core in team]
        for i, core in enumerate(self.cores):
            core.on_settle = partial(_show_step, weakref.ref(self), i * models.limits.rows)
        self.scheduler, self.runner = self.cores[0].scheduler, self.cores[0].runner  # for what all have in common
        self.router, self.forms, self.team_steps = Router(self.cores), Counter[str](), [0] * len(self.teams)

    @property
    def idle(self) -> bool:
        return all(core.idle for core in self.cores)

    @property
    def is_serving(self) -> bool:
        return any(core.is_serving for core in self.cores)

    @property
    def jobs(self) -> dict[Any, Job]:
        return {request: job for core in self.cores for request, job in core.jobs.items()}

    @property
    def steps(self) -> int:
        return sum(core.steps for core in self.cores)

    def step(self) -> None:
        self.workers.news.clear()
        self.workers.check()
        if not any([self._step_team(i) for i in range(len(self.teams))]) and not self.idle:  # noqa: C419
            self.workers.news.wait(_NAP_SECONDS)

    def submit(self, jobs: list[Job]) -> None:
        """Queue all the jobs or none."""
        for name in {name for job in jobs for name in job.names}:
            if any(name in core.named for core in self.cores):
                raise InputError(f"rid {name!r} belongs to a request that has not finished")
        for job in jobs:
            self.router.choose(job.request).accept(job)

    def abort(self, jobs: Iterable[Job], message: str) -> None:
        listed = list(jobs)
        for core in self.cores:
            core.abort(listed, message)

    def abort_named(self, name: str) -> None:
        self._each(lambda core: core.abort_named(name))

    def refuse(self, reason: str | None) -> None:
        self._each(lambda core: core.refuse(reason))

    def hold(self, aborts: bool) -> None:
        self._each(lambda core: core.hold(aborts))

    def let_in(self) -> None:
        self._each(EngineCore.let_in)

    def empty_device(self) -> None:
        self._each(EngineCore.empty_device)

    def forget_weights(self, successor: list[Any]) -> None:
        self._each(lambda core: core.forget_weights(successor))

    def drain(self) -> None:
        self._each(EngineCore.drain)

    def last_writes(self) -> list[Future[None]]:
        return [write for writes in self._each(EngineCore.last_writes) for write in writes]

    def flush(self) -> bool:
        return all(self._each(EngineCore.flush))

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self.end)
            for core in self.cores:
                stack.enter_context(suppress(EngineError))  # without ranks, there is nothing left to finish
                stack.callback(core.close)

    def stats(self) -> dict[str, Any]:
        """Sums, but for what is the same everywhere."""
        groups = self._each(EngineCore.stats)
        ranks = dict(sorted(pair for group in groups for pair in group.pop("ranks").items()))
        figures, leads = (
            list(ranks.values()),
            [ranks[rank] for rank in range(0, len(ranks), self.workers.layout.attention)],
        )
        merged, verified = (
            _summed(groups),
            sum(int(core.draft_policy.total[1:].sum()) for core in self.cores if core.draft_policy),
        )
        merged |= {
            name: sum(each[name] for each in figures)
            for name in ("weight_bytes", "pool_bytes", "compiles_after_start", "experts_moved")
        }
        return merged | {
            "accept_length": 1 + merged["accepted_tokens"] / max(verified, 1),
            "graph_replays": sum(ranks[core.runner.ranks[0]]["graph_replays"] for core in self.cores),  # type: ignore[attr-defined]
            "expert_load": np.sum([each["expert_load"] for each in leads], 0).tolist(),
            **{name: {k: v for each in figures[::-1] for k, v in each[name].items()} for name in ("kernels", "tuning")},
            "ranks": [{name: each[name] for name in _RANK_FIGURES} for each in figures],
            "steps_by_group": [core.steps for core in self.cores],
            "step_forms": {form: self.forms[form] for form in ("padded", "packed", "halves")},
        }

    def _each(self, work: Callable[[EngineCore], Any]) -> list[Any]:
        return [work(core) for core in self.cores]

    def _step_team(self, index: int) -> bool:
        """Whether it launched a step."""
        team = self.teams[index]
        for core in team:
            core.settle_landed()
        if any(core.must_wait for core in team):
            return False
        for core in team:
            core.step(waits=False)
        runners: list[Any] = [core.runner for core in team]
        if not any(plans := [runner.unsent and runner.unsent.plan for runner in runners]):
            return False
        agreed = agree(plans, self.options, self.scheduler.limits.chunk)
        for runner, plan in zip(runners, agreed, strict=True):
            runner.send(plan)
        self.forms.update(step_forms(agreed[0]))
        self.team_steps[index] += 1
        if self.options.enable_eplb and self.team_steps[index] % self.options.eplb_rebalance_num_iterations == 0:
            self.workers.ask((rank for runner in runners for rank in runner.ranks), RebalanceExperts())
        return True

    def _core(self, runner: RemoteRunner, ready: list[Ready]) -> EngineCore:
        options, first = self.options, ready[runner.ranks[0]]
        core = EngineCore(options, runner, first.num_pages)
        core.records = self.records
        if core.encoders:
            core.encoders = RemoteEncoders(runner, core.encoders.capacity)
        if first.identity:
            from tritium.engine.distributed.remote_tiers import RemoteStore, RemoteTransfers

            sizes = np.array([ready[rank].host_page_bytes for rank in runner.ranks])
            transfers = RemoteTransfers(runner, first.host_pages, sizes.sum(0).tolist())
            store = RemoteStore(runner, int(sizes.max())) if first.has_store else None
            core.add_tiers(options, (transfers, store), first.identity)
        return core


def _show_step(owner: "weakref.ref[Replicas]", first_row: int, plan: Plan, record: StepRecord, sampled: Any) -> None:
    """Whoever watches the steps sees one table, with each group's rows after the last one's."""
    if (replicas := owner()) and replicas.on_settle:
        admissions = [each._replace(row=each.row + first_row) for each in plan.admissions]
        replicas.on_settle(replace(plan, rows=plan.rows + first_row, admissions=admissions), record, sampled)


def _summed(figures: list[Any]) -> Any:
    if isinstance(first := figures[0], dict):
        return {name: _summed([each[name] for each in figures]) for name in first}
    return None if first is None else sum(figures)
