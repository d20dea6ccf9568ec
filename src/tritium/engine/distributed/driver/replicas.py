"""The ranks of a distributed engine, as the workers of its replicas.

The driver, which is the caller's process, has every scheduler. Each replica or attention group gets a runner, an
encoder and page movers that only send commands to its ranks.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tritium.batch.request import Plan
from tritium.engine.config.options import Options
from tritium.engine.core.stages.encoders import EncoderRun
from tritium.engine.distributed.commands import (
    CheckCanary,
    GetStats,
    Ready,
    RebalanceExperts,
    RunEncoder,
    SwitchProfiler,
)
from tritium.engine.distributed.driver.agreement import align_plans, step_forms
from tritium.engine.distributed.driver.kv_tiers import RemoteStore, RemoteTransfers
from tritium.engine.distributed.driver.remote_runner import RemoteRunner
from tritium.engine.distributed.driver.weight_updates import on_every_rank
from tritium.engine.distributed.driver.worker_pool import WorkerPool
from tritium.engine.distributed.plans import feature_name
from tritium.engine.kv_transfer.movers import PageMovers
from tritium.engine.replica_workers import ReplicaWorker, WorkerGroup
from tritium.engine.weight_update.commands import UpdateCommand
from tritium.engine.worker.kv_canary import CanaryCheck, CanaryFault
from tritium.engine.worker.models import Models
from tritium.engine.worker.profiler import ProfileSettings
from tritium.kernels.runtime.dispatch import Kernels

_SUMMED_STATS = ("weight_bytes", "pool_bytes", "compiles_after_start", "experts_moved")
_RANK_STATS = ("pid", "device", "weight_bytes", "pool_bytes")
_STEP_FORMS = ("padded", "packed", "halves")


class Lockstep:
    """The attention groups that share their MLPs, and so take each step together. Without DP attention there is one."""

    def __init__(self, options: Options, pool: WorkerPool, runners: Sequence[RemoteRunner]) -> None:
        self.options = options
        self.pool = pool
        self.runners = runners
        self.num_steps = 0
        self.step_forms = Counter[str]()

    def align(self, plans: Sequence[Plan | None]) -> list[Plan | None]:
        """Return the groups' plans at the sizes that their collectives need. A group without one is sent padding."""
        self._rebalance_experts_if_due()
        agreed_plans = align_plans(plans, self.options, self.runners[0].limits.chunk_size)
        self.step_forms.update(step_forms(agreed_plans[0]))
        self.num_steps += 1

        # Every rank runs the other groups' tokens too, so it needs their LoRA adapters.
        loads = [load for plan in agreed_plans for load in plan.loads]
        if loads:
            agreed_plans = [replace(plan, loads=loads) for plan in agreed_plans]

        aligned_plans: list[Plan | None] = []
        for runner, plan, agreed_plan in zip(self.runners, plans, agreed_plans, strict=True):
            if plan is None:
                runner.send_padding(agreed_plan)
            aligned_plans.append(None if plan is None else agreed_plan)
        return aligned_plans

    def _rebalance_experts_if_due(self) -> None:
        options = self.options
        if options.enable_eplb and self.num_steps and self.num_steps % options.eplb_rebalance_num_iterations == 0:
            ranks = [rank for runner in self.runners for rank in runner.ranks]
            self.pool.ask(ranks, RebalanceExperts())


class RankWorkers:
    """The `Workers` of an engine with several devices. `ready` has each rank's report from its start."""

    def __init__(
        self, options: Options, pool: WorkerPool, models: Models, kernels: Kernels, ready: Sequence[Ready]
    ) -> None:
        self.pool = pool
        self.wakeup = pool.news
        self.lost = pool.lost
        self.is_local = False
        self.on_gpu = kernels.runs_on.type == "cuda"
        self.end_ranks = weakref.finalize(self, pool.close)  # also if nothing closes the engine

        self.locksteps: list[Lockstep] = []
        groups = []
        for ranks_by_group in pool.layout.ranks_by_scheduler():  # the ranks of each attention group
            runners = [RemoteRunner(models, kernels, pool, ranks) for ranks in ranks_by_group]
            lockstep = Lockstep(options, pool, runners)
            self.locksteps.append(lockstep)
            groups.append(WorkerGroup([_replica_worker(options, runner, ready) for runner in runners], lockstep.align))
        self.groups: Sequence[WorkerGroup] = groups

    def update_weights(self, command: UpdateCommand) -> list[Any]:
        return on_every_rank(self.pool, command)

    def switch_profilers(self, settings: ProfileSettings | None) -> list[str | None]:
        with self.pool.allowing_silence():  # torch may hold the interpreter's lock while it collects a long trace
            answers = self.pool.ask(range(self.pool.layout.size), SwitchProfiler(settings), is_timed=False)
            return [answer.result() for answer in answers]

    def stats(self) -> dict[str, Any]:
        """Return the ranks' statistics: sums, except for what several ranks count alike."""
        layout = self.pool.layout
        by_rank = [answer.result() for answer in self.pool.ask(range(layout.size), GetStats())]
        stats: dict[str, Any] = {name: sum(rank[name] for rank in by_rank) for name in _SUMMED_STATS}
        stats["ranks"] = [{name: rank[name] for name in _RANK_STATS} for rank in by_rank]

        first_ranks = [runner.ranks[0] for lockstep in self.locksteps for runner in lockstep.runners]
        stats["graph_replays"] = sum(by_rank[rank]["graph_replays"] for rank in first_ranks)
        stage_leaders = by_rank[:: layout.stage_size][: layout.stages]
        stats["compiled_layers"] = sum(rank["compiled_layers"] for rank in stage_leaders)
        stats["compile_seconds"] = max(rank["compile_seconds"] for rank in by_rank)
        expert_loads = [rank["expert_load"] for rank in by_rank[:: layout.attention_size]]
        stats["expert_load"] = np.sum(expert_loads, 0).tolist()
        for name in ("kernels", "tuning"):
            stats[name] = {}
            for rank in reversed(by_rank):  # where ranks differ, the first one's choice is shown
                stats[name] |= rank[name]
        stats["step_forms"] = {
            form: sum(lockstep.step_forms[form] for lockstep in self.locksteps) for form in _STEP_FORMS
        }
        return stats

    def close(self, error: BaseException | None = None) -> None:
        self.pool.close(error)
        self.end_ranks.detach()


def _replica_worker(options: Options, runner: RemoteRunner, ready: Sequence[Ready]) -> ReplicaWorker:
    """Return the parts through which a replica reaches the ranks of its runner."""
    return ReplicaWorker(
        runner,
        ready[runner.ranks[0]].num_pages,
        encode=partial(_encode_on_ranks, runner) if runner.model.features else None,
        check_canary=partial(_check_canary_on_ranks, runner) if options.enable_kv_canary else None,
        page_movers=_remote_page_movers(runner, [ready[rank] for rank in runner.ranks]),
    )


def _encode_on_ranks(runner: RemoteRunner, run: EncoderRun) -> None:
    """Have a replica's ranks run the encoder. They keep the features by name; the driver's entries have no values."""
    command = RunEncoder(
        name=feature_name(*run.entry.key),
        num_tokens=run.entry.features.shape[1],
        start=run.start,
        stop=run.stop,
        parts=run.inputs,
        cached_names=[feature_name(*key) for key in run.cached_keys],
    )
    failures = [answer.result() for answer in runner.workers.ask(runner.ranks, command)]
    for failure in failures:
        if failure:
            raise RuntimeError(failure)


def _check_canary_on_ranks(runner: RemoteRunner, check: CanaryCheck) -> list[CanaryFault]:
    """Have each of a replica's ranks check its own shard of the KV cache, and return the faults of all."""
    faults = []
    for rank, answer in zip(runner.ranks, runner.workers.ask(runner.ranks, CheckCanary(check)), strict=True):
        for fault in answer.result().faults:
            faults.append(CanaryFault(fault.row, f"on rank {rank}, {fault.description}"))
    return faults


def _remote_page_movers(runner: RemoteRunner, ready: Sequence[Ready]) -> PageMovers | None:
    """Return the KV page movers for the ranks with these reports, or None if pages never leave the device."""
    first = ready[0]
    if first.identity is None:
        return None
    shard_bytes = np.array([rank.host_page_bytes for rank in ready])  # [ranks, cache groups]
    transfers = RemoteTransfers(runner, first.host_pages, shard_bytes.sum(0).tolist())
    store = RemoteStore(runner, int(shard_bytes.max())) if first.has_store else None
    return PageMovers(transfers, store, first.identity)
