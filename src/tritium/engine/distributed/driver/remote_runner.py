"""The runner of a replica whose steps run on ranks.

A *piece* holds one request's logprobs, hidden states or the like, for the positions of one step. A *span* is the range
of a request's positions that one step covers. A *declared output* is a per-token tensor that a model offers besides its
logits, such as `routed_experts`.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from tritium.batch.cache.pages import PageAllocator
from tritium.batch.request import Plan
from tritium.batch.tables import Shape
from tritium.compiler.streams import HostEvent, Stream
from tritium.engine.distributed.commands import GetDraftTokens, RunStep, SampleUnderMasks, StepOutput
from tritium.engine.distributed.driver.worker_pool import WorkerPool
from tritium.engine.distributed.plans import plan_to_send
from tritium.engine.worker.interface import Result
from tritium.engine.worker.models import Models
from tritium.engine.worker.readout import Piece
from tritium.kernels.runtime.dispatch import Kernels
from tritium.messaging import sent_fields


class _RemoteStep(HostEvent):
    """The start and end event of a step that runs on ranks. It completes once each pipeline stage has answered."""

    def __init__(self, answers: list[Future[StepOutput]]) -> None:
        self.answers = answers  # by stage
        self.unfilled_result: Result | None = None
        self.milliseconds = 0.0

    def query(self) -> bool:
        """Return whether every stage has answered."""
        return all(answer.done() for answer in self.answers)

    def synchronize(self) -> None:
        """Wait for the answers, and fill the step's result from them."""
        result = self.unfilled_result
        if result is None:
            return
        self.unfilled_result = None  # the result refers to this event, and a cycle would outlive both
        stages = [answer.result() for answer in self.answers]
        for name in sent_fields(Result):
            setattr(result, name, getattr(stages[-1].result, name))
        result.pieces = _merge_pieces(result.plan, [stage.result for stage in stages])
        self.milliseconds = max(stage.milliseconds for stage in stages)

    def elapsed_time(self, end: Any, /) -> float:
        """Return the milliseconds that the slowest stage took."""
        return self.milliseconds


def _merge_pieces(plan: Plan, stages: list[Result]) -> list[Piece]:
    """Return the last stage's pieces, with the plan's spans and with the declared outputs of every stage."""
    # A stage fills its own layers' part of a declared output, and leaves zeros in the rest.
    earlier_sums: dict[tuple[int, str], Any] = {}
    for stage in stages[:-1]:
        for piece in stage.pieces:
            key = (piece.span.entry, piece.kind)
            earlier_sums[key] = earlier_sums.get(key, 0) + piece.tensors[0]
    spans = {span.entry: span for span in plan.spans}
    pieces = []
    for piece in stages[-1].pieces:
        key = (piece.span.entry, piece.kind)
        tensors = (piece.tensors[0] + earlier_sums[key],) if key in earlier_sums else piece.tensors
        pieces.append(piece._replace(span=spans[piece.span.entry], tensors=tensors))
    return pieces


class RemoteRunner:
    """The `StepRunner` of one scheduler's ranks. Its own models have no weights."""

    def __init__(self, models: Models, kernels: Kernels, workers: WorkerPool, ranks: list[int]) -> None:
        self.models = models
        self.model = models.target
        self.limits = models.limits
        self.kernels = kernels
        self.stream = Stream()
        self.workers = workers
        self.ranks = ranks
        self.leads = ranks[:: workers.layout.attention_size]  # the rank of each stage that answers

    def launch(self, plan: Plan, allocators: Sequence[PageAllocator]) -> Result:
        """Send the ranks a step. If it needs grammar masks, they run its forward pass while those are computed."""
        step = _RemoteStep(self.workers.ask(self.ranks, RunStep(plan_to_send(plan)), self.leads))
        result = Result(plan, Shape(0, 0, uniform=False), started=step)  # the ranks choose the shape
        result.landed = step
        step.unfilled_result = result
        if plan.draft and len(plan.grammar_entries):
            (draft_tokens,) = self.workers.ask(self.leads[-1:], GetDraftTokens())
            result.wait_for_drafts = draft_tokens.result
        return result

    def finish(self, result: Result) -> None:
        """Send the grammar masks, if the step has any. Otherwise the ranks have sampled without being told."""
        if result.masks is not None:
            self.workers.ask(self.ranks, SampleUnderMasks(result.masks), answering=())

    def send_padding(self, plan: Plan) -> None:
        """Have the ranks run a step without requests, so that they join the other attention groups' collectives."""
        self.workers.ask(self.ranks, RunStep(plan_to_send(plan)), self.leads)
