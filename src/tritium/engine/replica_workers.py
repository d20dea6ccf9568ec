"""Defines `Workers`, the devices that an engine's replicas run on, and implements it for one device in this process.

engine/distributed/driver/replicas.py has the other case, in which the workers are ranks.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, Protocol

from tritium.batch.request import Plan
from tritium.compiler.streams import Stream
from tritium.engine.config.options import Options
from tritium.engine.core.stages.encoders import EncoderRun, encode_locally
from tritium.engine.kv_transfer.movers import PageMovers, open_movers
from tritium.engine.weight_update.commands import UpdateCommand
from tritium.engine.weight_update.worker import WeightUpdateWorker
from tritium.engine.worker.interface import StepRunner
from tritium.engine.worker.kv_canary import CanaryCheck, CanaryFault, CanaryTags
from tritium.engine.worker.profiler import DeviceProfiler, ProfileSettings
from tritium.engine.worker.runner import Runner
from tritium.engine.worker.startup import start_runner
from tritium.errors import EngineError
from tritium.models.choice import ModelChoice


class ReplicaWorker(NamedTuple):
    """The device or ranks of one replica. A part is None if no feature needs it."""

    runner: StepRunner
    num_pages: list[int]  # of each cache group
    encode: Callable[[EncoderRun], None] | None = None
    check_canary: Callable[[CanaryCheck], list[CanaryFault]] | None = None
    page_movers: PageMovers | None = None


class WorkerGroup(NamedTuple):
    """The workers of replicas that take each step together."""

    workers: Sequence[ReplicaWorker]
    align: Callable[[Sequence[Plan | None]], list[Plan | None]] | None = None  # see `LockstepGroup`


class Workers(Protocol):
    """All the devices of an engine."""

    groups: Sequence[WorkerGroup]
    wakeup: threading.Event
    lost: Future[None]
    is_local: bool  # the core's own thread drives the device
    on_gpu: bool

    def update_weights(self, command: UpdateCommand) -> list[Any]:
        """Have every device's `WeightUpdateWorker` execute a command, and return their answers."""

    def switch_profilers(self, settings: ProfileSettings | None) -> list[str | None]:
        """Call `switch` on every device's `DeviceProfiler`, and return their answers. No step may be in flight."""

    def stats(self) -> dict[str, Any]:
        """Return the devices' part of `Engine.stats`."""

    def close(self, error: BaseException | None = None) -> None:
        """Free the devices, or end the ranks. Other machines are told of the `error` that ends the engine, if any."""


class LocalWorker:
    """One device, which the core's own thread drives."""

    def __init__(self, worker: ReplicaWorker, update_worker: WeightUpdateWorker | None = None) -> None:
        self.groups: Sequence[WorkerGroup] = [WorkerGroup([worker])]
        self.update_worker = update_worker
        self.wakeup = threading.Event()
        self.lost: Future[None] = Future()
        self.is_local = True
        self.on_gpu = worker.runner.kernels.device.type == "cuda"
        self.profiler = DeviceProfiler(worker.runner.kernels.device, rank=0)

    def update_weights(self, command: UpdateCommand) -> list[Any]:
        update_worker = self.update_worker
        if update_worker is None:
            raise EngineError("the engine has been shut down")
        return [update_worker.execute(command)]

    def switch_profilers(self, settings: ProfileSettings | None) -> list[str | None]:
        return [self.profiler.switch(settings)]

    def stats(self) -> dict[str, Any]:
        (worker,) = self.groups[0].workers
        assert isinstance(worker.runner, Runner)
        return worker.runner.stats(worker.num_pages)

    def close(self, error: BaseException | None = None) -> None:
        """Let go of the device's memory, which an `Updater` that outlives the core would otherwise keep."""
        if self.update_worker:
            self.update_worker.close()
        self.update_worker = None
        self.groups = []


def start_local_worker(options: Options, choice: ModelChoice, stream: Stream | None, record: bool) -> LocalWorker:
    """Load the model on this process's device. `stream` and `record` are those of `start_runner`."""
    runner, num_pages, identity = start_runner(options, choice, stream, record)
    update_worker = WeightUpdateWorker(options, choice, runner, identity)
    canary = CanaryTags(runner, num_pages) if options.enable_kv_canary else None
    worker = ReplicaWorker(
        runner,
        num_pages,
        encode=partial(encode_locally, runner) if runner.model.features else None,
        check_canary=canary.check if canary else None,
        page_movers=open_movers(options, runner, num_pages, identity, canary) if identity else None,
    )
    return LocalWorker(worker, update_worker)
