"""A runner whose decode steps may have drafts.

Such a step is one packet, the same as without drafts, and one graph: draft, verify, accept, compact, and extend the
drafter. After any other step the drafter catches up in a graph of its own.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from tritium.batch.limits import Draft, Limits
from tritium.batch.request import Plan
from tritium.batch.speculative.draft_length import DraftLengthPolicy
from tritium.batch.speculative.lowering import NodeLowering
from tritium.batch.tables import Shape, Step
from tritium.compiler.buckets import Buckets, sizes
from tritium.compiler.graphs import Graph
from tritium.compiler.streams import Stream
from tritium.engine.worker.readout import read_out_runs
from tritium.engine.worker.runner import DEPTH, Layer, Result, Runner
from tritium.engine.worker.speculative.drafter import Drafter, NgramDrafter
from tritium.engine.worker.speculative.model_drafters import EagleDrafter, StandaloneDrafter
from tritium.engine.worker.speculative.relaxed_acceptance import favoured
from tritium.engine.worker.speculative.settings import Speculation
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.speculative.accept import accept, compact_cache
from tritium.models.drafters.eagle import Eagle
from tritium.models.model import Model, run_layer

# The first is measured; the second is an H100's arithmetic over its bandwidth, at half the rated speed.
_RIDGES = {"cpu": 6.0, "cuda": 150.0}

Capture = Callable[[Callable[[], Any]], Graph[Any]]


class DraftingRunner(Runner):
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        limits: Limits,
        stream: Stream,
        speculation: Speculation,
        own: Model | None,
    ) -> None:
        """`own` is the drafter's model."""
        super().__init__(model, kernels, limits, stream)
        self.speculation, self.own = speculation, own
        self.nodes = NodeLowering(limits, kernels, self.lowering.tables, self.lowering.buffers.inputs)
        if own is None:
            self.drafter: Drafter = NgramDrafter(model, kernels, limits, self.lowering.tables)
        elif isinstance(own, Eagle):
            self.drafter = EagleDrafter(model, kernels, limits, self.nodes, own)
        else:
            self.drafter = StandaloneDrafter(model, kernels, limits, self.nodes, own)
        self.run_model, self.accept, self.compact = (
            self.drafter.run_target,
            kernels.bind(accept),
            kernels.bind(compact_cache),
        )
        if own:
            self.prepares += [group.prepare(kernels) for group in own.groups]
            self.capturable &= own.capturable
        borrowed = (
            limits.vocab_size * model.hidden_size * kernels.dtype.itemsize if getattr(own, "shares_head", 0) else 0
        )
        share = (own.weight_bytes + borrowed) / model.weight_bytes if own else 0
        self.draft_policy = DraftLengthPolicy(
            limits, speculation.drafts, self.drafter.priors, _RIDGES[kernels.runs_on.type], share
        )
        # Graphs would each keep their own.
        self.hidden, self.logits = (
            torch.zeros(limits.drafted_tokens, width, dtype=kernels.dtype, device=kernels.device)
            for width in (model.hidden_size, limits.vocab_size)
        )
        self.returns = cycle(
            [(stream.staging(limits.drafted_tokens), stream.staging(limits.rows)) for _ in range(DEPTH)]
        )
        self.counts: dict[Draft, list[int]] = {}  # the padded numbers of requests, if steps are padded
        self.own_graphs: dict[Hashable, Graph[Any]] = {}

    @property
    def page_bytes(self) -> list[int]:
        return super().page_bytes + (self._page_bytes(self.own) if self.own else [])

    @property
    def layers(self) -> list[Layer]:
        return super().layers + (self._layers(self.own, self.drafter.caches, len(self.groups)) if self.own else [])

    @property
    def weight_bytes(self) -> int:
        return super().weight_bytes + (self.own.weight_bytes if self.own else 0)

    def allocate(self, num_pages: Sequence[int]) -> None:
        super().allocate(num_pages[: len(self.groups)])
        self.drafter.caches = self._caches(self.own, num_pages[len(self.groups) :]) if self.own else []

    def dry_run(self, shape: Shape, hints: tuple[Any, ...] = ()) -> None:
        super().dry_run(shape, hints)
        with self.dry_running():
            self._follow(shape)

    def dry_run_transforms(self) -> None:
        for draft, count in self._steps(lambda draft: sizes(1, self._most_requests(draft))):
            self._dry_run_and_capture(None, partial(self._speculate, draft, count), None)

    def warm_up(self, buckets: Buckets, capture: Capture) -> None:
        super().warm_up(buckets, capture)
        self.lowering.packet.zero_()
        for shape in self.graphs:
            self._dry_run_and_capture(shape, partial(self._follow, shape), capture)
        self.counts = {draft: sizes(1, self._most_requests(draft)) for draft in self.speculation.drafts}
        for draft, count in sorted(self._steps(self.counts.get), key=lambda each: -each[0].nodes * each[1]):
            is_wanted = bool(self.graphs) and count <= max(buckets.sizes[True], default=0)
            self._dry_run_and_capture(
                (draft, count), partial(self._speculate, draft, count), capture if is_wanted else None
            )
        self.compilations_at_start = self.compilations

    def record_lazily(self, most: int, graph: Capture) -> None:
        super().record_lazily(most, graph)
        for shape in self.graphs if self.own else ():
            self.own_graphs[shape] = graph(partial(self._follow, shape))
        for draft, count in self._steps(lambda draft: range(1, most // draft.width + 1)):
            self.own_graphs[draft, count] = graph(partial(self._speculate, draft, count))

    def _steps(self, counts: Callable[[Draft], Any]) -> Iterator[tuple[Draft, int]]:
        return ((draft, count) for draft in self.speculation.drafts for count in counts(draft))

    def _most_requests(self, draft: Draft) -> int:
        return min(self.limits.drafted_tokens // draft.width, self.limits.rows)

    def _dry_run_and_capture(self, key: Hashable, work: Callable[[], Any], capture: Capture | None) -> None:
        self._prepare([])
        with self.dry_running():
            work()
        if capture and (self.kernels.runs_on.type != "cuda" or self.kernels.captures("ragged")):
            self.own_graphs[key] = capture(work)

    def _begin(self, plan: Plan, sampled: Tensor) -> Result:
        (runs, confidence), count = next(self.returns), len(plan.rows)
        if draft := plan.draft:
            least, buckets = (
                plan.size.requests if plan.size else count,
                () if plan.is_eager else self.counts.get(draft, ()),
            )
            padded, width = next((each for each in buckets if each >= least), least), draft.depth + 1
            shape, runs = Shape(padded * draft.nodes, padded, False), runs[: count * width].view(count, width)
            result = Result(plan, shape, runs, self.stream.record())
        else:
            result = super()._begin(plan, sampled)
        result.confidence = confidence[:count]
        return result

    def _execute(self, layouts: Any, result: Result) -> None:
        if not (draft := result.plan.draft):
            return super()._execute(layouts, result)
        self._prepare(layouts)
        key = None if result.plan.is_eager else (draft, result.shape.requests)
        self.replays += key in self.own_graphs
        result.held = self._run(key, partial(self._speculate, draft, result.shape.requests))

    def _collect(self, result: Result) -> None:
        plan, count = result.plan, len(result.plan.rows)
        if plan.draft:
            (runs, path), result.held = result.held, ()
            result.sampled.copy_(runs[:count], non_blocking=True)
            result.pieces += read_out_runs(plan, self.hidden, self.logits, runs, path, self.model, self.lowering.tables)
        else:
            super()._collect(result)
            self._run(result.shape, partial(self._follow, result.shape))
        assert result.confidence is not None
        result.confidence.copy_(self.drafter.confidence[:count], non_blocking=True)

    def _run(self, key: Hashable, work: Callable[[], Any]) -> Any:
        with self.noting_variants():
            return graph.replay() if (graph := self.own_graphs.get(key)) else work()

    def _follow(self, shape: Shape) -> None:
        self.drafter.follow(self.lowering.buffers.step(shape))

    def _speculate(self, draft: Draft, count: int) -> tuple[Tensor, Tensor]:
        root = self.lowering.expand(Shape(count, count, uniform=True))
        ids, parents = self.drafter.propose(root, draft)
        step = self.nodes.expand(root, ids, parents)
        commits: list[Callable[[Tensor], object]] = []
        caches = list(zip(self.model.layer_groups, self.caches, strict=True))
        hidden = self.run_model(step, [group.tentative(cache, commits) for group, cache in caches], run_layer)
        self.hidden[: len(hidden)], self.logits[: len(hidden)] = hidden, self.model.head(hidden)
        runs, path = self._walk(root, ids, parents, draft.depth)
        for group, cache in caches if parents is not None else ():
            for pools in group.movable(cache):
                self.compact(*pools, step.slots[self.groups.index(group)], path)
        for commit in commits:
            commit(path)
        self.drafter.extend(root, runs, path)
        return runs, path

    def _walk(self, root: Step, ids: Tensor, parents: Tensor | None, depth: int) -> tuple[Tensor, Tensor]:
        """Sample the target level by level, along the guesses that prove right.

        Each draw is the one that a step without drafts would make: the same sampler, noise and penalty counts.
        """
        (count, nodes), tables = ids.shape, self.lowering.tables
        rows, places = root.logit_rows.clone(), root.query_starts[:-1] * nodes
        runs, path = ids.new_zeros(count, depth + 1), ids.new_zeros(count, depth + 1)
        for level in range(depth + 1):
            logits = self.gather(self.logits, places, None)
            if self.speculation.thresholds and level < depth:
                above = torch.arange(-1, nodes - 1, device=ids.device) if parents is None else parents
                settings = tables.floats.index_select(0, root.rows), *self.speculation.thresholds
                logits = favoured(logits, ids, above == places[:, None] % nodes, *settings)
            self.accept(self._sample(logits, rows), ids, parents, places, rows, tables.lengths, runs, path, level)
        return runs, path

    def _layouts(self, *_: Any) -> list[Any]:
        return []  # the host has only bounds on the lengths

    def _prepare(self, layouts: Any) -> None:
        super()._prepare([None] * len(self.prepares))
