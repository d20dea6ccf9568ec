"""Speculative decoding on the device: the runner's `Decoding` part for engines that draft.

A verify pass starts from the packet of an ordinary decode step, whose tokens are the *roots*. It has four phases:

1. **Propose.** The drafter grows a chain or a tree of draft tokens from each root.
2. **Verify.** The target runs all their nodes at once.
3. **Accept.** The target is sampled at the root, then at the child that equals the sample, and so on.
4. **Commit.** The caches of the target and of the drafter are brought up to date with the accepted tokens.

Usually all four are one graph. If a request has a grammar, the host must see the draft tokens to compute their masks.
The pass then runs *in phases*, as three graphs: propose, verify, and accept with commit. The host works on the masks
while the device verifies. With pipeline parallelism every pass runs in phases; see `pipeline.py`.

The *packet* is a step's plan, packed into one integer buffer for a single copy to the device. To *lower* it is to
expand it there into positions, cache slots and the other tensors that the layers read. A *run* is the tokens that one
verify pass gives a request: its accepted draft tokens, then the target's own. The *walk* is phase 3's way from the root
down the accepted nodes.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.batch.limits import DraftShape
from tritium.batch.request import Plan
from tritium.batch.speculative.draft_length import DraftLengthPolicy
from tritium.batch.speculative.lowering import NodeLowering
from tritium.batch.tables import Shape, Step
from tritium.compiler.buckets import sizes
from tritium.compiler.graphs import Graph
from tritium.engine.worker.decoding import Lowered, Outputs, PlainDecoding
from tritium.engine.worker.interface import MAX_IN_FLIGHT, Result
from tritium.engine.worker.kv_cache import KVCache
from tritium.engine.worker.models import Models
from tritium.engine.worker.readout import read_out_runs
from tritium.engine.worker.speculative.draft_buffers import DraftBuffers
from tritium.engine.worker.speculative.drafter import Accepted, Drafter, Proposal
from tritium.engine.worker.speculative.eagle_drafter import EagleDrafter
from tritium.engine.worker.speculative.model_drafter import StandaloneDrafter
from tritium.engine.worker.speculative.ngram_drafter import NgramDrafter
from tritium.engine.worker.speculative.pipeline import AbsentDrafter, DraftRelay
from tritium.engine.worker.speculative.relaxed_acceptance import boost_draft_logits
from tritium.engine.worker.split_prefill import WHOLE
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.speculative.accept import NOT_REACHED, accept, compact_cache
from tritium.models.drafters.eagle import Eagle

# The tokens whose arithmetic takes as long as reading the weights. The CPU's figure is measured. The GPU's is an
# H100's arithmetic over its bandwidth, at half the rated speed.
_RIDGE_TOKENS = {"cpu": 6.0, "cuda": 150.0}


def draft_policy_for(models: Models, kernels: Kernels) -> DraftLengthPolicy | None:
    """Return a new policy for a scheduler of these models, or None if they do not speculate."""
    if models.speculation is None:
        return None
    target = models.target
    limits = models.limits
    drafter_bytes = 0
    if models.drafter is not None:
        drafter_bytes = models.drafter.weight_bytes
        if isinstance(models.drafter, Eagle) and models.drafter.shares_head:
            drafter_bytes += limits.vocab_size * target.hidden_size * kernels.dtype.itemsize
    priors = NgramDrafter.priors if models.drafter is None else Drafter.priors
    ridge = _RIDGE_TOKENS[kernels.runs_on.type]
    return DraftLengthPolicy(limits, models.speculation.drafts, priors, ridge, drafter_bytes / target.weight_bytes)


class _Drafted(NamedTuple):
    """A verify pass after its drafts were proposed."""

    shape: Shape
    root: Step  # the decode step of the requests' newest tokens
    proposal: Proposal


class SpeculativeDecoding:
    """The `Decoding` that verifies draft tokens. It hands passes without drafts to `plain`."""

    def __init__(
        self,
        plain: PlainDecoding,
        models: Models,
        kernels: Kernels,
        kv_cache: KVCache,
        graphs: Mapping[Hashable, Graph[Any]],
        is_padded: bool,
    ) -> None:
        """If `is_padded`, a verify pass runs at one of the sizes that the warm-up has seen."""
        assert models.speculation
        limits = models.limits
        self.plain = plain
        self.model = models.target
        self.limits = limits
        self.speculation = models.speculation
        self.stream = plain.stream
        self.lowering = plain.lowering
        self.compilations = plain.compilations
        self.graphs = graphs
        self.is_padded = is_padded
        self.has_draft_model = models.drafter is not None

        self.node_lowering = NodeLowering(limits, kernels, self.lowering.tables, self.lowering.buffers.inputs)
        self.drafter = _make_drafter(models, kernels, kv_cache, self.node_lowering)
        self.draft_buffers = DraftBuffers(limits, kernels, self.stream)
        self.relay = DraftRelay(limits, kernels) if kernels.ranks.pipeline.size > 1 else None
        self.accept_level = kernels.bind(accept)
        self.compact_cache = kernels.bind(compact_cache)
        # The writes that the target's layers hold back until it is known what is accepted; see `CacheGroup.tentative`.
        self.pending_commits: list[Callable[[Tensor], object]] = []

        # The target's outputs at every node. They are static, or else each graph would keep its own.
        max_tokens = limits.drafted_tokens
        num_outputs = max_tokens if self.model.is_last else 0
        self.hidden = torch.zeros(num_outputs, self.model.hidden_size, dtype=kernels.dtype, device=kernels.device)
        logits_dtype = torch.float32 if self.hidden.is_cpu else self.hidden.dtype  # a CPU's head may give float32
        self.logits = self.hidden.new_zeros(num_outputs, limits.vocab_size, dtype=logits_dtype)
        self.host_tokens = cycle([self.stream.staging(max_tokens) for _ in range(MAX_IN_FLIGHT)])
        self.host_confidence = cycle([self.stream.staging(limits.rows) for _ in range(MAX_IN_FLIGHT)])

        # For each shape of draft, the numbers of requests to which a pass is padded.
        self.request_buckets = {
            draft: sizes(1, min(max_tokens // draft.width, limits.rows)) for draft in self.speculation.drafts
        }

    # What the runner calls in each pass, in order.

    def shape_of(self, plan: Plan) -> Shape:
        """Return the padded size at which a plan runs."""
        draft = plan.draft
        if not draft:
            return self.plain.shape_of(plan)
        num_requests = plan.size.requests if plan.size else len(plan.rows)
        if self.is_padded and not plan.is_eager:
            larger_buckets = (bucket for bucket in self.request_buckets[draft] if bucket >= num_requests)
            num_requests = next(larger_buckets, num_requests)
        in_phases = self.relay is not None or len(plan.grammar_entries) > 0
        return _verify_shape(draft, num_requests, in_phases)

    def before_forward(self, result: Result) -> None:
        """If the pass runs in phases, queue the proposal, and its copy to the host if a grammar needs it."""
        shape = result.shape
        if not shape.in_phases:
            return
        self.stream.run(partial(self._propose_and_share, shape))
        if len(result.plan.grammar_entries):
            result.wait_for_drafts = self.draft_buffers.download(shape)

    def lower(self, shape: Shape) -> Lowered:
        """Return the target's step. For a verify pass that holds every node of the drafts."""
        if not shape.draft:
            return self.plain.lower(shape)
        drafted = self._stored_drafts(shape) if shape.in_phases else self._propose(shape)
        self.pending_commits = []
        layers = zip(self.model.layer_groups, self.plain.caches, strict=True)
        caches = [group.tentative(cache, self.pending_commits) for group, cache in layers]
        step = self.node_lowering.expand(drafted.root, drafted.proposal.ids, drafted.proposal.parents)
        return Lowered(step, caches, drafted)

    def sample(self, lowered: Lowered, hidden: Tensor) -> Any:
        """Compute the logits at every node. Unless the pass runs in phases, go on to accept and commit."""
        drafted: _Drafted | None = lowered.state
        if drafted is None:
            return self.plain.sample(lowered, hidden)
        if not self.model.is_last:
            return None
        self.hidden[: len(hidden)] = hidden
        self.logits[: len(hidden)] = self.model.head(hidden)
        if drafted.shape.in_phases:
            return None
        return self._accept_and_commit(drafted)

    def finish(self, result: Result) -> None:
        """Set the result's host tensors, and queue the work that fills them."""
        plan = result.plan
        num_entries = len(plan.rows)
        host_tokens = next(self.host_tokens)
        result.confidence = next(self.host_confidence)[:num_entries]
        if plan.draft:
            run_len = plan.draft.depth + 1
            result.sampled = host_tokens[: num_entries * run_len].view(num_entries, run_len)
            self.stream.run(partial(self._collect_verify_pass, result))
        else:
            result.sampled = host_tokens[:num_entries]
            self.stream.run(partial(self._collect_plain_pass, result))

    # What the warm-up calls.

    def dry_run_before_forward(self, shape: Shape) -> None:
        if shape.in_phases:
            self._propose_phase(shape)
        if shape.in_phases and self.relay:  # this also opens the connections between the stages
            self.relay.share_proposal(self.draft_buffers.load(shape))

    def dry_run_finish(self, shape: Shape, outputs: Any) -> None:
        if shape.in_phases:
            self._accept_phase(shape)
        elif not shape.draft:
            self.plain.dry_run_finish(shape, outputs)
            self._follow_phase(shape)

    def dry_run_sampling(self, row_counts: Sequence[int]) -> None:
        self.plain.dry_run_sampling(row_counts)
        self.draft_buffers.dry_run_masks(self.logits)

    def extra_shapes(self, max_unpadded_tokens: int | None = None) -> list[Shape]:
        """Return the shapes of verify passes, largest first."""
        # A CPU records unpadded graphs one by one, in shared memory. So none can leave its commits for the next.
        can_run_in_phases = max_unpadded_tokens is None or not self.limits.recurrent
        shapes = []
        for draft, buckets in self.request_buckets.items():
            request_counts: Sequence[int] = buckets
            if max_unpadded_tokens is not None:
                request_counts = range(1, max_unpadded_tokens // draft.width + 1)
            for num_requests in request_counts:
                if self.relay is None:
                    shapes.append(_verify_shape(draft, num_requests, in_phases=False))
                if can_run_in_phases:
                    shapes.append(_verify_shape(draft, num_requests, in_phases=True))
        return sorted(shapes, key=lambda shape: -shape.tokens)

    def extra_graphs(self, shape: Shape) -> Mapping[Hashable, Callable[[], Any]]:
        """Return the phases that run outside the graph of this shape. They must be captured right after it."""
        phases: list[Callable[[Shape], Any]] = []
        if shape.in_phases:
            phases = [self._accept_phase, self._propose_phase]
        elif not shape.draft and (self.is_padded or self.has_draft_model):
            phases = [self._follow_phase]
        return {(phase.__name__, shape): partial(phase, shape) for phase in phases}

    # The phases of a verify pass.

    def _propose(self, shape: Shape) -> _Drafted:
        """Lower the roots from the packet, and let the drafter grow its drafts from them."""
        assert shape.draft
        root = self.lowering.expand(_root_shape(shape))
        return _Drafted(shape, root, self.drafter.propose(root, shape.draft))

    def _accept_and_commit(self, drafted: _Drafted) -> Accepted:
        accepted = self._accept(drafted) if self.model.is_last else self._accept_as_last_stage_did(drafted)
        self._commit(drafted, accepted)
        self.drafter.extend(drafted.root, accepted.runs, accepted.path)
        return accepted

    def _accept(self, drafted: _Drafted) -> Accepted:
        """Sample the target level by level, along the draft tokens that prove right.

        Each sample is the one that a step without drafts would take, with the same sampler, noise and penalty counts.
        So the output is the same, and no rejection sampling is needed.
        """
        shape, root, proposal = drafted
        assert shape.draft
        depth = shape.draft.depth
        tables = self.lowering.tables
        thresholds = self.speculation.thresholds

        rows = root.logit_rows.clone()  # -1 once a walk has ended
        places = root.query_starts[:-1] * shape.draft.nodes  # where each walk stands among the pass's tokens
        runs = rows.new_zeros(shape.requests, depth + 1)
        path = rows.new_zeros(shape.requests, depth + 1)
        for level in range(depth + 1):
            logits = self.plain.gather(self.logits, places, None)
            if thresholds and level < depth:
                settings = tables.floats.index_select(0, root.rows)
                logits = boost_draft_logits(logits, proposal, places % shape.draft.nodes, settings, thresholds)
            sampled = self.plain.sample_tokens(logits, rows)
            self.accept_level(sampled, proposal.ids, proposal.parents, places, rows, tables.lengths, runs, path, level)
        return Accepted(runs, path)

    def _accept_as_last_stage_did(self, drafted: _Drafted) -> Accepted:
        """Return what the last pipeline stage accepted, and let the rows' lengths grow as they did there."""
        assert self.relay
        accepted = self.relay.received(drafted.shape)
        num_accepted = (accepted.runs[:, 1:] != NOT_REACHED).sum(1, dtype=torch.int32)
        is_real = drafted.root.seq_lens > 0
        self.lowering.tables.lengths.index_add_(0, drafted.root.rows, num_accepted.where(is_real, 0))
        return accepted

    def _commit(self, drafted: _Drafted, accepted: Accepted) -> None:
        """Make the target's caches hold the accepted tokens, as if they had been decoded one by one."""
        if drafted.proposal.parents is not None:  # a chain's accepted tokens are in the right slots already
            slots = self.node_lowering.slots(drafted.shape.tokens)
            for group, cache in zip(self.model.layer_groups, self.plain.caches, strict=True):
                for pools in group.movable(cache):
                    self.compact_cache(*pools, slots[self.model.groups.index(group)], accepted.path)
        for commit in self.pending_commits:
            commit(accepted.path)
        self.pending_commits = []

    # Work that has a graph of its own. It communicates with other graphs through static buffers.

    def _propose_phase(self, shape: Shape) -> None:
        self.draft_buffers.store(shape, self._propose(shape).proposal)

    def _accept_phase(self, shape: Shape) -> Accepted:
        return self._accept_and_commit(self._stored_drafts(shape))

    def _follow_phase(self, shape: Shape) -> None:
        self.drafter.follow(self.lowering.buffers.step(shape))

    def _stored_drafts(self, shape: Shape) -> _Drafted:
        """Return what `_propose_phase` left in the static buffers."""
        return _Drafted(shape, self.lowering.lowered_step(_root_shape(shape)), self.draft_buffers.load(shape))

    def _propose_and_share(self, shape: Shape) -> None:
        """Leave the pass's drafts in the static buffers, on every pipeline stage."""
        self._replay_or_run(self._propose_phase, shape)
        if self.relay:
            self.relay.share_proposal(self.draft_buffers.load(shape))

    def _accept_and_share(self, shape: Shape) -> Accepted:
        """Accept and commit, on every pipeline stage."""
        if self.relay and not self.model.is_last:
            self.relay.share_accepted(shape, None)
        accepted = self._replay_or_run(self._accept_phase, shape)
        if self.relay and self.model.is_last:
            self.relay.share_accepted(shape, accepted)
        return accepted

    def _replay_or_run(self, phase: Callable[[Shape], Any], shape: Shape) -> Any:
        """Replay a phase's graph if it has one, or else run it."""
        graph = self.graphs.get((phase.__name__, shape))
        with self.compilations.counting():
            # A graph holds the commits of the verify graph that it was captured after, not those of an eager pass.
            if graph and not self.pending_commits:
                return graph.replay()
            return phase(shape)

    # The end of a pass, on the stream.

    def _collect_plain_pass(self, result: Result) -> None:
        """Finish sampling, let the drafter catch up, and start the copies to the host."""
        outputs: Outputs | None = result.outputs
        if outputs is None:  # a later part of a split prefill samples
            return
        self.plain.collect(result)
        if result.plan.part == WHOLE:
            self._replay_or_run(self._follow_phase, result.shape)
        else:  # other steps have rewritten the static buffers, which the graph would read
            with self.compilations.counting():
                self.drafter.follow(outputs.step)
        self._download_confidence(result)

    def _collect_verify_pass(self, result: Result) -> None:
        """Accept under the grammars' masks if the pass runs in phases, and start the copies to the host."""
        plan = result.plan
        accepted: Accepted = result.outputs
        result.outputs = None
        raw_logits = self.logits
        if len(plan.grammar_entries):
            assert result.masks is not None
            if _wants_raw_logprobs(plan):
                raw_logits = self.logits[: plan.tokens].clone()
            with self.compilations.counting():
                self.draft_buffers.apply_masks(self.logits, plan.grammar_entries, result.masks)
        if result.shape.in_phases:
            accepted = self._accept_and_share(result.shape)

        result.sampled.copy_(accepted.runs[: len(plan.rows)], non_blocking=True)
        if plan.spans:
            result.pieces += read_out_runs(
                plan, self.hidden, raw_logits, self.logits, *accepted, self.model, self.lowering.tables
            )
        self._download_confidence(result)

    def _download_confidence(self, result: Result) -> None:
        assert result.confidence is not None
        result.confidence.copy_(self.drafter.confidence[: len(result.plan.rows)], non_blocking=True)


def _make_drafter(models: Models, kernels: Kernels, kv_cache: KVCache, node_lowering: NodeLowering) -> Drafter:
    """Return the drafter that fits the kind of draft model, or the n-gram drafter if there is none."""
    if not models.target.is_last:
        return AbsentDrafter(kernels, models.limits, node_lowering.tables, models.drafter)
    if models.drafter is None:
        return NgramDrafter(kernels, models.limits, node_lowering.tables)
    caches = kv_cache.caches[1]
    if isinstance(models.drafter, Eagle):
        return EagleDrafter(models.target, kernels, models.limits, node_lowering, models.drafter, caches)
    return StandaloneDrafter(models.target, kernels, models.limits, node_lowering, models.drafter, caches)


def _verify_shape(draft: DraftShape, num_requests: int, in_phases: bool) -> Shape:
    return Shape(num_requests * draft.nodes, num_requests, uniform=False, draft=draft, in_phases=in_phases)


def _root_shape(shape: Shape) -> Shape:
    """Return the shape of the decode step that holds a verify pass's roots."""
    return Shape(shape.requests, shape.requests, uniform=True)


def _wants_raw_logprobs(plan: Plan) -> bool:
    """Return whether any request of the plan wants logprobs from before a grammar's mask."""
    readouts = [span.request.readout for span in plan.spans]
    return any(readout and readout.logprobs and not readout.processed for readout in readouts)
