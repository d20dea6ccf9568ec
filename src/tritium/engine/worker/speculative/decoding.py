"""The `Decoding` whose decode steps may have drafts.

Such a step is one packet, the same as without drafts, and one graph: draft, verify, accept, compact, and extend the
drafter. After any other step the drafter catches up in a graph of its own.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.batch.limits import Draft
from tritium.batch.request import Plan
from tritium.batch.speculative.draft_length import DraftLengthPolicy
from tritium.batch.speculative.lowering import NodeLowering
from tritium.batch.tables import Shape, Step
from tritium.compiler.buckets import sizes
from tritium.compiler.graphs import Graph
from tritium.engine.worker.decoding import Lowered, PlainDecoding
from tritium.engine.worker.interface import DEPTH, Result
from tritium.engine.worker.kv_cache import KVCache
from tritium.engine.worker.models import Models
from tritium.engine.worker.readout import read_out_runs
from tritium.engine.worker.speculative.drafter import Drafter, NgramDrafter
from tritium.engine.worker.speculative.model_drafters import EagleDrafter, StandaloneDrafter
from tritium.engine.worker.speculative.relaxed_acceptance import favoured
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.speculative.accept import accept, compact_cache
from tritium.models.drafters.eagle import Eagle

# The first is measured; the second is an H100's arithmetic over its bandwidth, at half the rated speed.
_RIDGES = {"cpu": 6.0, "cuda": 150.0}


def draft_policy_for(models: Models, kernels: Kernels) -> DraftLengthPolicy | None:
    """Return a new policy for a scheduler of these models, or None if they do not speculate."""
    if models.speculation is None:
        return None
    target = models.target
    limits = models.limits
    drafter_bytes = 0
    if models.drafter is not None:
        drafter_bytes = models.drafter.weight_bytes
        if getattr(models.drafter, "shares_head", False):
            drafter_bytes += limits.vocab_size * target.hidden_size * kernels.dtype.itemsize
    priors = NgramDrafter.priors if models.drafter is None else Drafter.priors
    ridge = _RIDGES[kernels.runs_on.type]
    return DraftLengthPolicy(limits, models.speculation.drafts, priors, ridge, drafter_bytes / target.weight_bytes)


class _Proposal(NamedTuple):
    """The drafts of a step, from `lower` to `sample`."""

    draft: Draft
    root: Step
    ids: Tensor  # [requests, nodes]
    parents: Tensor | None
    commits: list[Callable[[Tensor], object]]  # see `CacheGroup.tentative`


class SpeculativeDecoding:
    """Steps without drafts go to `plain`."""

    def __init__(
        self,
        plain: PlainDecoding,
        models: Models,
        kernels: Kernels,
        kv_cache: KVCache,
        graphs: Mapping[Hashable, Graph[Any]],
        is_padded: bool,
    ) -> None:
        """If `is_padded`, a step with drafts runs at one of the sizes that the warm-up has seen."""
        assert models.speculation
        model = models.target
        limits = models.limits
        self.plain = plain
        self.model = model
        self.limits = limits
        self.speculation = models.speculation
        self.stream = plain.stream
        self.lowering = plain.lowering
        self.graphs = graphs
        self.is_padded = is_padded
        self.has_draft_model = models.drafter is not None

        self.nodes = NodeLowering(limits, kernels, self.lowering.tables, self.lowering.buffers.inputs)
        if models.drafter is None:
            self.drafter: Drafter = NgramDrafter(model, kernels, limits, self.lowering.tables)
        elif isinstance(models.drafter, Eagle):
            self.drafter = EagleDrafter(model, kernels, limits, self.nodes, models.drafter, kv_cache.caches[1])
        else:
            self.drafter = StandaloneDrafter(model, kernels, limits, self.nodes, models.drafter, kv_cache.caches[1])
        self.accept = kernels.bind(accept)
        self.compact = kernels.bind(compact_cache)

        # Graphs would each keep their own.
        self.hidden = torch.zeros(limits.drafted_tokens, model.hidden_size, dtype=kernels.dtype, device=kernels.device)
        self.logits = self.hidden.new_zeros(limits.drafted_tokens, limits.vocab_size)
        self.returns = cycle(
            [(self.stream.staging(limits.drafted_tokens), self.stream.staging(limits.rows)) for _ in range(DEPTH)]
        )
        # The padded numbers of requests.
        self.counts = {
            draft: sizes(1, min(limits.drafted_tokens // draft.width, limits.rows)) for draft in self.speculation.drafts
        }

    def shape_of(self, plan: Plan) -> Shape:
        if not (draft := plan.draft):
            return self.plain.shape_of(plan)
        count = plan.size.requests if plan.size else len(plan.rows)
        if self.is_padded and not plan.is_eager:
            count = next((padded for padded in self.counts[draft] if padded >= count), count)
        return _shape(draft, count)

    def lower(self, shape: Shape) -> Lowered:
        if not (draft := shape.draft):
            return self.plain.lower(shape)
        root = self.lowering.expand(Shape(shape.requests, shape.requests, uniform=True))
        ids, parents = self.drafter.propose(root, draft)
        proposal = _Proposal(draft, root, ids, parents, [])
        layers = zip(self.model.layer_groups, self.plain.caches, strict=True)
        caches = [group.tentative(cache, proposal.commits) for group, cache in layers]
        return Lowered(self.nodes.expand(root, ids, parents), caches, proposal)

    def sample(self, lowered: Lowered, hidden: Tensor) -> Any:
        if lowered.state is None:
            return self.plain.sample(lowered, hidden)
        draft, root, ids, parents, commits = lowered.state
        self.hidden[: len(hidden)] = hidden
        self.logits[: len(hidden)] = self.model.head(hidden)
        runs, path = self._walk(root, ids, parents, draft.depth)
        if parents is not None:
            for group, cache in zip(self.model.layer_groups, self.plain.caches, strict=True):
                for pools in group.movable(cache):
                    self.compact(*pools, lowered.step.slots[self.model.groups.index(group)], path)
        for commit in commits:
            commit(path)
        self.drafter.extend(root, runs, path)
        return runs, path

    def finish(self, result: Result) -> None:
        count = len(result.plan.rows)
        runs, confidence = next(self.returns)
        width = result.plan.draft.depth + 1 if result.plan.draft else 1
        result.sampled = runs[: count * width].view(count, width) if result.plan.draft else runs[:count]
        result.confidence = confidence[:count]
        self.stream.run(partial(self._collect, result))

    def dry_run_finish(self, shape: Shape, outputs: Any) -> None:
        if not shape.draft:
            self.plain.dry_run_finish(shape, outputs)
            self._follow(shape)

    def dry_run_sampling(self, row_counts: Sequence[int]) -> None:
        self.plain.dry_run_sampling(row_counts)

    def extra_shapes(self, max_unpadded_tokens: int | None = None) -> list[Shape]:
        shapes = []
        for draft, padded in self.counts.items():
            counts = padded if max_unpadded_tokens is None else range(1, max_unpadded_tokens // draft.width + 1)
            shapes += [_shape(draft, count) for count in counts]
        return sorted(shapes, key=lambda shape: -shape.tokens)

    def extra_graphs(self, shape: Shape) -> Mapping[Hashable, Callable[[], Any]]:
        if shape.draft or not (self.is_padded or self.has_draft_model):
            return {}
        return {("follow", shape): partial(self._follow, shape)}

    def _collect(self, result: Result) -> None:
        plan = result.plan
        count = len(plan.rows)
        if plan.draft:
            runs, path = result.outputs
            result.outputs = None
            result.sampled.copy_(runs[:count], non_blocking=True)
            result.pieces += read_out_runs(plan, self.hidden, self.logits, runs, path, self.model, self.lowering.tables)
        else:
            self.plain.collect(result)
            with self.plain.compilations.noting():
                if graph := self.graphs.get(("follow", result.shape)):
                    graph.replay()
                else:
                    self._follow(result.shape)
        assert result.confidence is not None
        result.confidence.copy_(self.drafter.confidence[:count], non_blocking=True)

    def _follow(self, shape: Shape) -> None:
        self.drafter.follow(self.lowering.buffers.step(shape))

    def _walk(self, root: Step, ids: Tensor, parents: Tensor | None, depth: int) -> tuple[Tensor, Tensor]:
        """Sample the target level by level, along the guesses that prove right.

        Each draw is the one that a step without drafts would make: the same sampler, noise and penalty counts.
        """
        (count, nodes), tables = ids.shape, self.lowering.tables
        rows, places = root.logit_rows.clone(), root.query_starts[:-1] * nodes
        runs, path = ids.new_zeros(count, depth + 1), ids.new_zeros(count, depth + 1)
        for level in range(depth + 1):
            logits = self.plain.gather(self.logits, places, None)
            if self.speculation.thresholds and level < depth:
                above = torch.arange(-1, nodes - 1, device=ids.device) if parents is None else parents
                settings = tables.floats.index_select(0, root.rows), *self.speculation.thresholds
                logits = favoured(logits, ids, above == places[:, None] % nodes, *settings)
            sampled = self.plain.sample_tokens(logits, rows)
            self.accept(sampled, ids, parents, places, rows, tables.lengths, runs, path, level)
        return runs, path


def _shape(draft: Draft, num_requests: int) -> Shape:
    return Shape(num_requests * draft.nodes, num_requests, uniform=False, draft=draft)
