"""A scheduler's ranks, as its core sees them: a runner, and an encoder stage, whose work is done elsewhere."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from tritium.batch.cache.pages import PageLedger
from tritium.batch.media import Part
from tritium.batch.request import Plan
from tritium.batch.tables import Shape
from tritium.compiler.streams import HostEvent, Stream
from tritium.engine.core.stages.encoders import EncoderStage, Entry
from tritium.engine.distributed.plans import feature_name, write_plan
from tritium.engine.distributed.wire import Message
from tritium.engine.distributed.worker_pool import WorkerPool
from tritium.engine.worker.readout import Piece
from tritium.engine.worker.runner import Result, Runner
from tritium.engine.worker.startup import Models
from tritium.kernels.runtime.dispatch import Kernels


class Landing(HostEvent):
    """Both events of a step that runs elsewhere. It has passed once each stage has answered."""

    def __init__(self) -> None:
        self.answers: list[Future[Message]] = []
        self.result: Result | None = None
        self.milliseconds = 0.0

    def query(self) -> bool:
        return bool(self.answers) and all(each.done() for each in self.answers)

    def synchronize(self) -> None:
        (result, self.result), stages = (self.result, None), [each.result() for each in self.answers]
        if result is None:
            return
        last, spans = stages[-1], {span.entry: span for span in result.plan.spans}
        result.sampled, result.confidence, result.shape = last["sampled"], last["confidence"], Shape(*last["shape"])
        self.milliseconds = max(each["milliseconds"] for each in stages)
        # A stage fills its own layers' part of a declared output, and leaves zeros in the rest.
        earlier: dict[tuple[int, str], Any] = {}
        for entry, kind, (values,) in (piece for stage in stages[:-1] for piece in stage["pieces"]):
            earlier[entry, kind] = earlier.get((entry, kind), 0) + values
        for entry, kind, tensors in last["pieces"]:
            whole = (tensors[0] + earlier[entry, kind],) if (entry, kind) in earlier else tuple(tensors)
            result.pieces.append(Piece(spans[entry], kind, whole))

    def elapsed_time(self, end: Any, /) -> float:
        return self.milliseconds


class RemoteRunner(Runner):
    """Its own model has no weights. A step waits here until the replica's other groups have planned theirs."""

    def __init__(self, models: Models, kernels: Kernels, workers: WorkerPool, ranks: list[int]) -> None:
        super().__init__(models.target, kernels, models.limits, Stream())
        self.draft_policy = models.runner(kernels, Stream()).draft_policy if models.speculation else None
        self.workers, self.ranks, self.leads = workers, ranks, ranks[:: workers.layout.attention]
        self.unsent: tuple[Plan, Landing, Tensor | None] | None = None

    def launch(self, plan: Plan, ledgers: list[PageLedger]) -> Result:
        landing = Landing()
        landing.result = result = Result(plan, Shape(0, 0, False), torch.empty(0), landing)
        result.landed = landing
        return result

    def finish(self, result: Result) -> None:
        assert isinstance(result.landed, Landing)
        count = len(result.plan.guided)
        self.unsent = result.plan, result.landed, self.masks[:count] if count else None

    def send(self, plan: Plan, counts: list[int] | None, halves: bool) -> None:
        """Its own plan at the agreed size, or one of padding if it had none."""
        (_, landing, masks), self.unsent = self.unsent or (plan, Landing(), None), None
        message = {"do": "step", "plan": write_plan(plan), "masks": masks, "counts": counts, "halves": halves}
        landing.answers = self.workers.ask(self.ranks, message, self.leads)

    def stats(self, num_pages: Sequence[int]) -> dict[str, Any]:
        answers = self.workers.ask(self.ranks, {"do": "stats"})
        return {"ranks": {rank: answer.result() for rank, answer in zip(self.ranks, answers, strict=True)}}


class RemoteEncoders(EncoderStage):
    """Its entries have no values. Ranks keep them by name, and with each new one drop those that are gone here."""

    def __init__(self, runner: RemoteRunner, capacity: int) -> None:
        super().__init__(runner, capacity)
        self.runner = runner

    def _queue(self, parts: list[Part], entry: Entry, stop: int) -> None:
        message = {"do": "encode", "name": feature_name(*entry.key), "kept": [feature_name(*key) for key in self.cache]}
        sizes = {"tokens": entry.features.shape[1], "start": entry.filled, "stop": stop}
        answers = self.runner.workers.ask(
            self.runner.ranks, message | sizes | {"parts": [part.inputs for part in parts]}
        )
        if failure := next(filter(None, [answer.result() for answer in answers]), None):
            raise RuntimeError(failure)
