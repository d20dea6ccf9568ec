"""Executes the driver's commands on one rank. The driver makes every decision, and a rank only executes.

A step has *landed* once its results are on the host.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any, NamedTuple, assert_never

import numpy as np
import torch
from torch import Tensor

from tritium.batch.cache.tiers.hierarchy import Page
from tritium.batch.request import Plan
from tritium.compiler.streams import Event
from tritium.engine.config.options import Options
from tritium.engine.core.stages.encoders import run_encoder
from tritium.engine.distributed.commands import (
    AnyAnswer,
    AnyCommand,
    CanaryReport,
    CheckCanary,
    ExportShard,
    GetDraftTokens,
    GetStats,
    HostPage,
    ImportShard,
    MovePages,
    Ready,
    RebalanceExperts,
    RunEncoder,
    RunStep,
    SampleUnderMasks,
    StepOutput,
    StorageStatus,
    SwitchProfiler,
    UpdateOutcome,
    UpdateWeights,
    UseStorageKeys,
    UseStoragePages,
)
from tritium.engine.distributed.plans import PlanReceiver
from tritium.engine.distributed.rank.expert_balancer import ExpertBalancer
from tritium.engine.kv_transfer.identity import namespace, peer_namespace
from tritium.engine.kv_transfer.movers import open_movers
from tritium.engine.weight_update.api import in_thread
from tritium.engine.weight_update.commands import Commit, Release
from tritium.engine.weight_update.worker import WeightUpdateWorker
from tritium.engine.worker.interface import MAX_IN_FLIGHT, Result
from tritium.engine.worker.kv_canary import CanaryTags
from tritium.engine.worker.profiler import DeviceProfiler
from tritium.engine.worker.runner import Runner
from tritium.errors import InputError
from tritium.models.choice import ModelChoice

SendReply = Callable[[AnyAnswer], None]


class _LaunchedStep(NamedTuple):
    """A step whose forward pass is queued, and whose sampling is not."""

    result: Result
    reply: SendReply


class _DeferredReply(NamedTuple):
    """A reply that is sent once some work on the device has finished."""

    event: Event
    send: Callable[[], None]


class Executor:
    """Executes commands on one rank's runner, encoder features, KV tiers and weights."""

    def __init__(
        self,
        options: Options,
        choice: ModelChoice,
        runner: Runner,
        num_pages: list[int],
        identity: dict[str, Any] | None,
        start_thread: Callable[[Callable[[], object]], None],
    ) -> None:
        self.runner = runner
        self.num_pages = num_pages
        self.identity = identity
        ranks = runner.kernels.ranks
        limits = runner.limits
        self.answers_steps = ranks.attention.rank == 0
        self.is_last_stage = ranks.pipeline.is_last
        self.plans = PlanReceiver(self._find_features, self.is_last_stage)
        self.step_slots = threading.Semaphore(MAX_IN_FLIGHT)  # the runner has host buffers for so many steps
        self.unmasked_step: _LaunchedStep | None = None  # it awaits its grammar masks

        self.features: dict[str, Tensor] = {}  # of media items, by `feature_name`
        self.has_encoder = getattr(runner.model, "encodes", False)

        # An attention backend that plans on the host needs a copy of the scheduler's page tables.
        num_rows = limits.rows if runner.attention.preparers else 0
        self.allocators: Any = [
            SimpleNamespace(table=np.zeros((num_rows, limits.row_pages), np.int32)) for _ in num_pages
        ]

        self.balancer = ExpertBalancer(runner.model, runner.kernels) if options.enable_eplb else None
        self.update_worker = WeightUpdateWorker(options, choice, runner, identity, self.balancer)
        self.profiler = DeviceProfiler(runner.kernels.device, ranks.world.rank)

        self.canary = CanaryTags(runner, num_pages) if options.enable_kv_canary else None
        self.transfers: Any = None
        self.store = None
        if identity:
            self.transfers, self.store, _ = open_movers(options, runner, num_pages, identity, self.canary)
            self.peer_namespace = peer_namespace(identity)

        # Steps and copies land on different streams, and neither's reply waits for the other's.
        self.step_replies = SimpleQueue[_DeferredReply]()
        self.copy_replies = SimpleQueue[_DeferredReply]()
        start_thread(partial(self._send_deferred, self.step_replies))
        start_thread(partial(self._send_deferred, self.copy_replies))

    def describe(self, code_in_use: list[str]) -> Ready:
        """Return this rank's report, which the driver needs before it plans a step."""
        pools = self.transfers.pools if self.transfers else []
        return Ready(
            num_pages=self.num_pages,
            host_pages=[len(pool) for pool in pools],
            host_page_bytes=[pool[0].nbytes for pool in pools],
            identity=self.identity,
            has_store=self.store is not None,
            code_in_use=code_in_use,
        )

    def execute(self, command: AnyCommand, reply: SendReply) -> None:
        """Execute a command or start it. `reply` gets the answer, perhaps later and on another thread."""
        match command:
            case RunStep():
                self._run_step(command, reply)
            case GetDraftTokens():
                assert self.unmasked_step and self.unmasked_step.result.wait_for_drafts
                reply(self.unmasked_step.result.wait_for_drafts())
            case SampleUnderMasks(masks):
                self._sample_under_masks(masks)
            case RunEncoder():
                reply(self._run_encoder(command))
            case MovePages():
                self._move_pages(command, reply)
            case UseStorageKeys() | UseStoragePages():
                self._use_storage(command, reply)
            case ExportShard(page):
                reply(self.transfers.export_page(self.peer_namespace, self._host_page(page)))
            case ImportShard(page, encoded):
                reply(self.transfers.import_page(self.peer_namespace, self._host_page(page), encoded))
            case CheckCanary(check):
                assert self.canary
                reply(CanaryReport(self.canary.check(check)))
            case RebalanceExperts():
                assert self.balancer
                self.balancer.rebalance()
                reply(None)
            case GetStats():
                reply(self._stats())
            case SwitchProfiler(settings):
                reply(self.profiler.switch(settings))
            case UpdateWeights() if command.is_ordered:
                reply(self._update_between_steps(command))
            case UpdateWeights():
                # A trainer may keep it waiting for minutes, during which storage must still be served.
                in_thread(lambda: reply(self._try_update(command)))
            case _:
                assert_never(command)

    def _run_step(self, command: RunStep, reply: SendReply) -> None:
        """Launch a step. Its reply follows once it has landed."""
        runner = self.runner
        plan = self.plans.complete(command.plan)
        self.step_slots.acquire()
        self._mirror_page_tables(plan)
        step = _LaunchedStep(runner.launch(plan, self.allocators), reply)
        if len(command.plan.grammar_entries):
            self.unmasked_step = step
        else:
            self._sample_step(step)

    def _sample_under_masks(self, masks: np.ndarray) -> None:
        step = self.unmasked_step
        assert step
        self.unmasked_step = None
        step.result.masks = masks
        self._sample_step(step)

    def _sample_step(self, step: _LaunchedStep) -> None:
        """Queue a step's sampling, and its reply."""
        self.runner.finish(step.result)
        self.step_replies.put(_DeferredReply(step.result.landed, partial(self._finish_step, step.result, step.reply)))

    def _finish_step(self, result: Result, reply: SendReply) -> None:
        if self.answers_steps:
            reply(StepOutput(result, result.started.elapsed_time(result.landed)))
        self.step_slots.release()

    def _mirror_page_tables(self, plan: Plan) -> None:
        for allocator, group_writes in zip(self.allocators, plan.page_writes, strict=False):
            if len(allocator.table):
                for writes in group_writes:
                    allocator.table[writes.rows, writes.columns] = writes.page_ids

    def _run_encoder(self, command: RunEncoder) -> str | None:
        """Compute some of a media item's features. Return why that failed, if it did."""
        self.features = {name: self.features[name] for name in command.cached_names if name in self.features}
        if not self.has_encoder:
            return None
        model = self.runner.model
        try:
            if command.start == 0:
                shape = (len(model.features), command.num_tokens, model.hidden_size)
                self.features[command.name] = torch.empty(shape, dtype=model.dtype, device=self.runner.kernels.device)
            run_encoder(model, command.parts, self.features[command.name][:, command.start : command.stop])
        except Exception as error:  # such as too little memory for one large image
            return str(error) or type(error).__name__
        return None

    def _find_features(self, name: str) -> dict[str, Tensor]:
        if not self.has_encoder:
            return {}
        return dict(zip(self.runner.model.features, self.features[name], strict=True))

    def _move_pages(self, command: MovePages, reply: SendReply) -> None:
        self.transfers.move(command.batch)
        _, landed = self.transfers.in_flight.pop()
        self.copy_replies.put(_DeferredReply(landed, partial(reply, None)))

    def _use_storage(self, command: UseStorageKeys | UseStoragePages, reply: SendReply) -> None:
        """Hand a command to the store's threads, which reply when they are done."""
        store = self.store
        assert store

        def send_status(done: Future[Any]) -> None:
            reply(StorageStatus(set(done.result() or ()), dict(store.counts), store.is_resting))

        future: Future[Any]
        if isinstance(command, UseStorageKeys):
            future = store.find(command.pairs) if command.action == "find" else store.delete(command.pairs)
        else:
            pages = [self._host_page(page) for page in command.pages]
            future = store.write(pages) if command.action == "write" else store.read_batch(pages)
        future.add_done_callback(send_status)

    def _host_page(self, page: HostPage) -> Page:
        memory = self.transfers.pools[page.group][page.page_id]
        return Page(page.group, page.key, memory.numpy().view(np.uint8))

    def _update_between_steps(self, command: UpdateWeights) -> UpdateOutcome:
        """Execute a command that changes what steps read, and forget what the old weights computed."""
        outcome = self._try_update(command)
        is_commit = isinstance(command.command, Commit)
        is_release = isinstance(command.command, Release)
        if is_commit or (is_release and "kv_cache" in self.update_worker.memory_release.released):
            self.features = {}
        if is_commit and self.identity:
            identity = self.identity | {"weights": self.update_worker.weights_identity}
            self.peer_namespace = peer_namespace(identity)
            if self.store:
                self.store.namespace = namespace(identity)
        return outcome

    def _try_update(self, command: UpdateWeights) -> UpdateOutcome:
        try:
            return UpdateOutcome(self.update_worker.execute(command.command))
        except InputError as error:
            return UpdateOutcome(failure=str(error))

    def _stats(self) -> dict[str, Any]:
        return self.runner.stats(self.num_pages) | {
            "pid": os.getpid(),
            "device": str(self.runner.kernels.device),
            "experts_moved": self.balancer.num_moved if self.balancer else 0,
        }

    def _send_deferred(self, replies: SimpleQueue[_DeferredReply]) -> None:
        device = self.runner.kernels.device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        while True:
            deferred = replies.get()
            deferred.event.synchronize()
            deferred.send()
