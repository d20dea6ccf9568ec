"""Drafters that run a model: a smaller one, or a head on the target's hidden states. Its cache groups come after the
target's, so their pages are shared, retracted and freed with those."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritium.batch.limits import Draft, Limits
from tritium.batch.sampler import bind_sampler
from tritium.batch.speculative.lowering import NodeLowering
from tritium.batch.tables import Step
from tritium.engine.worker.speculative.drafter import Drafter
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.sampling import op as sampling
from tritium.kernels.speculative.accept import NOT_REACHED
from tritium.kernels.speculative.perturb import perturb
from tritium.kernels.speculative.tree import TreeTables, grow_tree, prune_tree
from tritium.kernels.step.gather import gather_rows
from tritium.kernels.step.scatter import scatter_rows
from tritium.models.drafters.eagle import Eagle
from tritium.models.layers.attention import Cache
from tritium.models.layers.caches import Context, Pools
from tritium.models.model import Carry, LayerStack, Model, RunLayer


class ModelDrafter(Drafter):
    """A chain is drawn by the target's own sampler, with its noise. A tree's candidates are ranked under that noise."""

    behind = 0  # the slots by which the model's cache lags behind the tokens

    def __init__(
        self, target: Model, kernels: Kernels, limits: Limits, nodes: NodeLowering, model: Model, caches: list[Pools]
    ) -> None:
        super().__init__(target, kernels, limits, nodes.tables)
        assert limits.draft
        self.caches = caches
        self.model, self.nodes, self.vocab_size, self.groups = model, nodes, limits.vocab_size, len(target.groups)
        self.gather, self.sample = kernels.bind(gather_rows), bind_sampler(kernels)
        self.ranks = kernels.ranks.attention
        self.perturb, self.grow, self.prune = map(kernels.bind, (perturb, grow_tree, prune_tree))
        depth, _, k = limits.draft
        self.candidates = TreeTables.allocate(min(limits.rows, limits.drafted_tokens), depth, k, kernels.device)
        self.all_ids = torch.arange(limits.vocab_size, dtype=torch.int32, device=kernels.device)
        self.vocabulary: Tensor | None = None  # the token of each logit, unless that is its index
        # Where its declared inputs are not the target's, it gets padding, and sees a picture as so many tokens 0.
        self.own_inputs = {
            each.name: torch.full((limits.step_tokens, *each.shape), each.pad, dtype=each.dtype, device=kernels.device)
            for each in model.inputs
            if each not in target.inputs
        }
        self.least_id = -1 if any(each.name == "input_embeds" and each in target.inputs for each in model.inputs) else 0

    def start(self, root: Step) -> Tensor:
        """Its hidden states [requests, hidden] that predict the token after each root."""
        raise NotImplementedError

    def run(self, step: Step, features: Tensor | None = None) -> Tensor:
        inputs = step.inputs | {name: buffer[: len(step.input_ids)] for name, buffer in self.own_inputs.items()}
        # A target's table may have more rows of padding than the drafter's.
        ids = step.input_ids.clamp(self.least_id, self.model.vocab_size - 1)
        own = step._replace(input_ids=ids, slots=step.slots[self.groups :], page_ids=step.page_ids[self.groups :])
        return self.model(
            own._replace(inputs=inputs if features is None else inputs | {"features": features}), self.caches
        )

    def propose(self, root: Step, draft: Draft) -> tuple[Tensor, Tensor | None]:
        return (self._chain(root, draft.depth), None) if draft.branches == 1 else self._tree(root, draft)

    def _chain(self, root: Step, depth: int) -> Tensor:
        tables, rows, hidden, ids = self.tables, root.logit_rows, self.start(root), [root.input_ids[:, None]]
        settings = tables.tokens, tables.ints, tables.floats, tables.history, tables.bias
        for level in range(depth):
            if level:
                hidden = self.run(self.nodes.expand(root, ids[-1], None, level, self.behind), hidden)
            logits = self.model.head(hidden)
            if self.vocabulary is not None or logits.shape[1] != self.vocab_size:
                logits, own = logits.new_full((len(logits), self.vocab_size), -torch.inf), self._tokens_of(logits)
                logits[:, own[1]] = own[0]
            ids.append(
                self.sample(logits, rows, tables.lengths + level, *settings)[:, None].clamp(0, self.vocab_size - 1)
            )
        chain = torch.cat(ids, 1)
        # The sampler has counted the guesses for its penalties.
        counted = (tables.ints[:, sampling.ADJUSTED].index_select(0, root.rows) != 0) & (rows >= 0)
        places, back = root.rows.long()[:, None] * self.vocab_size + chain[:, 1:], counted.int() * -sampling.GENERATED
        tables.history.view(-1).scatter_add_(0, places.flatten(), back.repeat_interleave(depth))
        return chain

    def _tree(self, root: Step, draft: Draft) -> tuple[Tensor, Tensor]:
        tables, k, hidden = self.tables, draft.branches, self.start(root)
        scores, tokens, expanded, parents = self.candidates.first(len(hidden))
        for level in range(draft.depth):
            logits, ids = self._tokens_of(self.model.head(hidden))
            settings = tables.lengths, tables.ints, tables.floats, tables.bias
            logprobs, columns = self.perturb(logits, ids, root.logit_rows, *settings, level).log_softmax(1).topk(k)
            fresh, origins = self.grow(logprobs, ids.take(columns), scores, tokens, expanded, parents, level)
            if level + 1 < draft.depth:
                step = self.nodes.expand(root, fresh, parents, 1 + level * k, self.behind)
                hidden = self.run(step, self.gather(hidden, origins, None) if self.behind else None)
        ids, above = self.prune(root.input_ids, scores, tokens, expanded, k, draft.depth, draft.nodes)
        return self.ranks.broadcast(ids), self.ranks.broadcast(above)

    def _tokens_of(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The logits that stand for one of the target's tokens, and those tokens."""
        ids = self.all_ids[: logits.shape[1]] if self.vocabulary is None else self.vocabulary
        return logits[:, : len(ids)].contiguous(), ids


class StandaloneDrafter(ModelDrafter):
    def start(self, root: Step) -> Tensor:
        return self.run(root)

    def follow(self, step: Step) -> None:
        self.run(step)

    def extend(self, root: Step, runs: Tensor, path: Tensor) -> None:
        self.run(self.nodes.expand(root, torch.cat([root.input_ids[:, None], runs[:, :-1]], 1)))


class _TappedTarget:
    """A `LayerStack` that gives a head its features of each pass of the target.

    The outputs of the tapped layers ride at the end of the carry, so they cross pipeline stages, micro-batches and the
    parts of a split prefill as the carry does.
    """

    def __init__(self, target: LayerStack, head: Eagle, features: Tensor) -> None:
        self.target = target
        self.head = head
        self.features = features

    def run_layers(self, step: Step, caches: Sequence[Any], run: RunLayer, carry: Carry | None, layers: range) -> Carry:
        tapped: list[Tensor] = []
        if carry is not None:
            carry, tapped = _split_off(carry, sum(tap < layers.start for tap in self.head.taps))
        indices = iter(layers)

        def run_and_tap(layer: nn.Module, carry: Carry, context: Context, cache: Cache) -> Carry:
            carry = run(layer, carry, context, cache)
            terms = [tensor for tensor in carry if tensor.is_floating_point()]  # not an indexer's selection
            tapped.extend(sum(terms[1:], terms[0]) for _ in range(self.head.taps.count(next(indices))))
            return carry

        carry = self.target.run_layers(step, caches, run_and_tap, carry, layers)
        return *carry, *tapped

    def finish(self, carry: Carry) -> Tensor:
        carry, tapped = _split_off(carry, len(self.head.taps))
        hidden = self.target.finish(carry)
        self.features[: len(hidden)] = self.head.condense(hidden, tapped)
        return hidden


def _split_off(carry: Carry, num_tapped: int) -> tuple[Carry, list[Tensor]]:
    """Return the target's own carry, and the tapped tensors that follow it."""
    num_carried = len(carry) - num_tapped
    return carry[:num_carried], list(carry[num_carried:])


class EagleDrafter(ModelDrafter):
    """A slot of its cache holds a position's hidden state with the next token, so a root is in it already."""

    behind = 1

    def __init__(
        self, target: Model, kernels: Kernels, limits: Limits, nodes: NodeLowering, model: Eagle, caches: list[Pools]
    ) -> None:
        super().__init__(target, kernels, limits, nodes, model, caches)
        self.head, self.vocabulary, self.scatter = model, model.vocabulary, kernels.bind(scatter_rows)
        self.features, self.latest = (  # of the target's last step; and each row's own last output, with a spare row
            torch.zeros(count, model.hidden_size, dtype=kernels.dtype, device=kernels.device)
            for count in (limits.step_tokens, limits.rows + 1)
        )

    def watch(self, target: LayerStack) -> LayerStack:
        return _TappedTarget(target, self.head, self.features)

    def start(self, root: Step) -> Tensor:
        return self.gather(self.latest, root.rows, None)

    def follow(self, step: Step) -> None:
        """After a request's last token in the step comes the one that it sampled, or the next of its prompt."""
        count, is_real = len(step.input_ids), step.seq_lens > 0
        ids = torch.cat([step.input_ids[1:], step.input_ids.new_zeros(2)])
        ids[step.logit_tokens.where(is_real, count)] = self.tables.tokens[step.rows, step.seq_lens].clamp(min=0)
        inputs = (
            step.inputs | {"input_embeds": step.inputs["input_embeds"].roll(-1, 0)} if self.least_id else step.inputs
        )
        hidden = self.run(step._replace(input_ids=ids[:count], inputs=inputs), self.features[:count])
        self._keep(step, self.gather(hidden, step.logit_tokens, None))

    def extend(self, root: Step, runs: Tensor, path: Tensor) -> None:
        hidden = self.run(self.nodes.expand(root, runs), self.gather(self.features, path.flatten(), None))
        last = root.query_starts[:-1] * runs.shape[1] + (runs[:, 1:] != NOT_REACHED).sum(1, dtype=torch.int32)
        self._keep(root, self.gather(hidden, last, None))

    def _keep(self, step: Step, hidden: Tensor) -> None:
        self.scatter(hidden, step.rows.where(step.seq_lens > 0, len(self.latest) - 1), self.latest)
