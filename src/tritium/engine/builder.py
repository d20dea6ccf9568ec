"""Assembles an engine from its options: the workers, and each replica's scheduler, admission stages and step hooks.

This is the only place that decides which features an engine's core gets.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tritium.batch.preemption import Preemption
from tritium.batch.scheduler import Scheduler
from tritium.compiler.streams import Stream
from tritium.engine.config.layout import Layout
from tritium.engine.config.options import Options
from tritium.engine.core.admission import AdmissionStage
from tritium.engine.core.engine_core import EngineCore, LockstepGroup
from tritium.engine.core.hooks.activity import Activity
from tritium.engine.core.hooks.canary import Canary
from tritium.engine.core.hooks.draft_feedback import DraftFeedback
from tritium.engine.core.hooks.grammar_masks import GrammarMasks
from tritium.engine.core.job_table import JobTable
from tritium.engine.core.replica import Planner, Replica
from tritium.engine.core.stages.adapters import AdapterSlots, AdapterStage
from tritium.engine.core.stages.encoders import EncoderStage
from tritium.engine.core.step_hook import StepHook
from tritium.engine.core.step_log import StepLog
from tritium.engine.core.thread import CoreThread
from tritium.engine.distributed.driver.router import Router
from tritium.engine.distributed.launch import start_ranks
from tritium.engine.kv_transfer.prefetch import Prefetcher
from tritium.engine.kv_transfer.stage import PageStage
from tritium.engine.kv_transfer.tiers import CacheTiers
from tritium.engine.planning import choose_planner
from tritium.engine.profiling import Profiling
from tritium.engine.replica_workers import ReplicaWorker, Workers, start_local_worker
from tritium.engine.stats import summarize
from tritium.engine.weight_update.updater import Updater
from tritium.engine.worker.interface import StepRunner
from tritium.engine.worker.speculative.decoding import draft_policy_for
from tritium.models.choice import ModelChoice

if TYPE_CHECKING:  # this module needs aiohttp, which only a disaggregated engine imports
    from tritium.engine.kv_transfer.link import Exchange


class EngineParts(NamedTuple):
    """An engine without its frontend and its thread."""

    core: EngineCore
    updater: Updater


class SharedParts(NamedTuple):
    """The objects that all replicas of an engine share."""

    job_table: JobTable
    step_log: StepLog
    wakeup: threading.Event  # set by any thread to wake the core
    waits_on_device: bool  # see `Replica`
    exchange: "Exchange | None"  # the connections to disaggregated peers


def start_engine(options: Options, choice: ModelChoice) -> tuple[CoreThread, Updater]:
    """Build an engine on a thread of its own, which then runs its core."""
    abandoned: Future[None] = Future()
    updater: Future[Updater] = Future()

    def build() -> EngineCore:
        parts = build_engine(options, choice, abandoned=abandoned)
        updater.set_result(parts.updater)
        return parts.core

    try:
        return CoreThread(build), updater.result()
    except BaseException:
        abandoned.set_result(None)
        raise


def build_engine(
    options: Options,
    choice: ModelChoice,
    stream: Stream | None = None,
    record: bool = False,
    abandoned: Future[None] | None = None,
) -> EngineParts:
    """Start the workers, and build a core over them for the calling thread to drive.

    Tests pass `stream` and `record` to imitate CUDA's streams and graphs on a CPU; ranks have streams of their own.
    Another thread can cancel the start of ranks by completing `abandoned`.
    """
    num_devices = Layout.of(options).size
    workers: Workers
    if num_devices == 1:
        workers = start_local_worker(options, choice, stream, record)
    else:
        workers = start_ranks(options, choice, record, abandoned)
    updater = Updater(workers.update_weights, num_devices, workers.on_gpu, choice.origin == "transformers")
    return EngineParts(build_core(options, workers), updater)


def build_core(options: Options, workers: Workers) -> EngineCore:
    """Build a replica for each of the workers' runners, and a core over them. The core closes the workers."""
    all_movers = [worker.page_movers for group in workers.groups for worker in group.workers if worker.page_movers]
    with ExitStack() as resources, ExitStack() as on_failure:
        resources.push(lambda _type, error, _traceback: workers.close(error))
        for movers in all_movers:
            on_failure.callback(movers.close)  # otherwise its stage closes it
        exchange = _open_exchange(options) if all_movers else None
        if exchange:
            resources.callback(exchange.close)
        shared = SharedParts(JobTable(options.weight_version), StepLog(), workers.wakeup, workers.is_local, exchange)

        groups = []
        replicas: list[Replica] = []
        for group in workers.groups:
            adapter_slots = AdapterSlots(options.max_loras_per_batch) if options.has_lora else None
            first_index = len(replicas)
            for worker in group.workers:
                replicas.append(build_replica(options, len(replicas), worker, shared, adapter_slots))
            groups.append(LockstepGroup(replicas[first_index:], group.align))

        route = Router(replicas).choose
        summarize_stats = partial(summarize, workers=workers, bootstrap_port=exchange.port if exchange else None)
        profiling = Profiling(workers.switch_profilers)
        resources.callback(profiling.close)
        on_failure.pop_all()
        core = EngineCore(
            groups, workers, shared.job_table, shared.step_log, route, summarize_stats, resources.pop_all()
        )
        core.attachments[Profiling] = profiling
        return core


def build_replica(
    options: Options, index: int, worker: ReplicaWorker, shared: SharedParts, adapter_slots: AdapterSlots | None
) -> Replica:
    """Return the replica that runs on `worker`. `adapter_slots` is shared by the replicas that step together."""
    scheduler = build_scheduler(options, worker.runner, worker.num_pages)
    planner = choose_planner(options, scheduler, worker.runner.model)
    activity = Activity(scheduler, options.decode_log_interval, f"replica {index}: " if options.dp_size > 1 else "")
    return Replica(
        index,
        scheduler,
        worker.runner,
        planner,
        stages=build_stages(options, worker, scheduler, shared, adapter_slots),
        hooks=[*build_hooks(worker, scheduler, planner), activity],
        job_table=shared.job_table,
        step_log=shared.step_log,
        waits_on_device=shared.waits_on_device,
    )


def build_scheduler(options: Options, runner: StepRunner, num_pages: Sequence[int]) -> Scheduler:
    """Return a scheduler over a pool with `num_pages` in each cache group."""
    limits = runner.limits.within(num_pages)
    draft_policy = draft_policy_for(runner.models, runner.kernels)
    preempts = options.enable_priority_scheduling and not options.disable_priority_preemption
    return Scheduler(
        limits,
        num_pages,
        draft_policy,
        cache_prefixes=not options.disable_radix_cache,
        longest_prefix_first=options.schedule_policy == "lpm",
        preemption=Preemption(options.priority_scheduling_preemption_threshold) if preempts else None,
    )


def build_stages(
    options: Options,
    worker: ReplicaWorker,
    scheduler: Scheduler,
    shared: SharedParts,
    adapter_slots: AdapterSlots | None,
) -> list[AdmissionStage]:
    """Return a replica's admission stages, in the order in which a request passes them.

    The slowest come first, so that a request holds no features and no adapter's slot while it waits for a peer.
    """
    stages: list[AdmissionStage] = []
    if worker.page_movers:
        tiers = CacheTiers(options, scheduler, worker.page_movers, shared.wakeup)
        prefetcher = Prefetcher(options, tiers)
        handover = None
        if shared.exchange:
            from tritium.engine.kv_transfer.disaggregation import Handover

            handover = Handover(options, tiers, prefetcher, shared.exchange)
        stages.append(PageStage(tiers, prefetcher, handover))
    if worker.encode:
        capacity = options.encoder_cache_size << 20
        stages.append(EncoderStage(worker.runner, worker.encode, capacity, shared.wakeup))
    if adapter_slots:
        stages.append(AdapterStage(adapter_slots))
    return stages


def build_hooks(worker: ReplicaWorker, scheduler: Scheduler, planner: Planner) -> list[StepHook]:
    """Return a replica's step hooks, in the order in which they run."""
    hooks: list[StepHook] = [GrammarMasks(scheduler, planner.plans_ahead)]
    if scheduler.draft_policy:
        hooks.append(DraftFeedback(scheduler.draft_policy))
    if worker.check_canary:
        hooks.append(Canary(scheduler, worker.check_canary))
    return hooks


def _open_exchange(options: Options) -> "Exchange | None":
    """Open a disaggregated engine's connections. All replicas of a prefill engine listen on one port."""
    if not options.disaggregation_mode:
        return None
    from tritium.engine.kv_transfer.link import Exchange

    address = None
    if options.disaggregation_mode == "prefill":
        address = (options.disaggregation_bootstrap_host or "127.0.0.1", options.disaggregation_bootstrap_port)
    return Exchange(address, options.disaggregation_timeout)
