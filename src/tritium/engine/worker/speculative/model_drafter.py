"""Drafting with a model: how chains and trees are grown, and the STANDALONE drafter.

A draft model's cache groups come after the target's in every table. So its pages are shared, retracted and freed along
with the target's, and the scheduler needs to know nothing of it.

A draft's *root* is the request's newest token. A *run* is the tokens that one verify pass gives a request: its accepted
draft tokens, then the target's own. A *declared input* is a tensor that a model takes besides token ids, such as
`input_embeds`.
"""

from abc import abstractmethod

import torch
from torch import Tensor

from tritium.batch.limits import DraftShape, Limits
from tritium.batch.request import SUPPLIED
from tritium.batch.sampler import bind_sampler
from tritium.batch.speculative.lowering import NodeLowering
from tritium.batch.tables import Step
from tritium.engine.worker.speculative.drafter import Drafter, Proposal
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.sampling import op as sampling
from tritium.kernels.speculative.perturb import perturb
from tritium.kernels.speculative.tree import TreeTables, grow_tree, prune_tree
from tritium.kernels.step.gather import gather_rows
from tritium.models.layers.caches import Pools
from tritium.models.model import Model


class ModelDrafter(Drafter):
    """A drafter that runs a model once for each level of a draft.

    A chain is sampled by the target's own sampler, with the noise that the target will use. A tree's candidates are
    ranked under that noise. So at any temperature, a draft model that agrees with the target drafts the very tokens
    that the target samples.
    """

    # Whether the model takes a hidden state with each token, as an EAGLE head does.
    takes_features = False
    # The slots by which the model's KV cache lags behind the request's tokens.
    cache_lag = 0

    def __init__(
        self,
        target: Model,
        kernels: Kernels,
        limits: Limits,
        node_lowering: NodeLowering,
        model: Model,
        caches: list[Pools],
    ) -> None:
        super().__init__(kernels, limits, node_lowering.tables)
        assert limits.draft
        device = kernels.device
        self.model = model
        self.caches = caches
        self.node_lowering = node_lowering
        self.vocab_size = limits.vocab_size  # the target's
        self.first_group = len(target.groups)
        self.ranks = kernels.ranks.attention

        self.gather = kernels.bind(gather_rows)
        self.sample = bind_sampler(kernels)
        self.perturb = kernels.bind(perturb)
        self.grow_tree = kernels.bind(grow_tree)
        self.prune_tree = kernels.bind(prune_tree)

        max_requests = min(limits.rows, limits.drafted_tokens)
        self.candidates = TreeTables.allocate(max_requests, limits.draft.depth, limits.draft.branches, device)
        self.all_ids = torch.arange(limits.vocab_size, dtype=torch.int32, device=device)
        self.vocabulary: Tensor | None = None  # the token of each of the model's logits, unless that is its index

        # A declared input that the model does not share with the target holds only padding.
        self.padding_inputs: dict[str, Tensor] = {}
        self.shares_input_embeds = False
        for declared in model.inputs:
            if declared not in target.inputs:
                shape = limits.step_tokens, *declared.shape
                padding = torch.full(shape, declared.pad, dtype=declared.dtype, device=device)
                self.padding_inputs[declared.name] = padding
            elif declared.name == "input_embeds":
                self.shares_input_embeds = True

    @abstractmethod
    def root_hidden(self, root: Step) -> Tensor:
        """Return the model's hidden states [requests, hidden] that predict the token after each root."""

    def run(self, step: Step, features: Tensor | None = None) -> Tensor:
        """Run the model on a step of the target's tables, and return its hidden states [tokens, hidden]."""
        num_tokens = len(step.input_ids)
        inputs = step.inputs | {name: buffer[:num_tokens] for name, buffer in self.padding_inputs.items()}
        if features is not None:
            inputs["features"] = features
        # A model that cannot take the target's embeddings of an image sees token 0 in their place. And the target's
        # embedding table may have more rows of padding than the model's.
        min_id = SUPPLIED if self.shares_input_embeds else 0
        model_step = step._replace(
            input_ids=step.input_ids.clamp(min_id, self.model.vocab_size - 1),
            slots=step.slots[self.first_group :],
            page_ids=step.page_ids[self.first_group :],
            inputs=inputs,
        )
        return self.model(model_step, self.caches)

    def propose(self, root: Step, draft: DraftShape) -> Proposal:
        if draft.branches == 1:
            return self._propose_chain(root, draft.depth)
        return self._propose_tree(root, draft)

    def _propose_chain(self, root: Step, depth: int) -> Proposal:
        """Sample `depth` tokens, one after the other, with each request's own sampling parameters."""
        tables = self.tables
        sampler_tables = tables.tokens, tables.ints, tables.floats, tables.history, tables.bias
        hidden = self.root_hidden(root)
        columns = [root.input_ids[:, None]]
        for level in range(depth):
            if level:
                step = self.node_lowering.expand(root, columns[-1], None, level, self.cache_lag)
                hidden = self.run(step, hidden if self.takes_features else None)
            logits = self._widen_to_target_vocabulary(self.model.head(hidden))
            sampled = self.sample(logits, root.logit_rows, tables.lengths + level, *sampler_tables)
            columns.append(sampled[:, None].clamp(0, self.vocab_size - 1))
        ids = torch.cat(columns, 1)
        self._undo_penalty_counts(root, ids[:, 1:])
        return Proposal(ids, parents=None)

    def _undo_penalty_counts(self, root: Step, draft_ids: Tensor) -> None:
        """Take back the counts that the sampler has added to each row's history for draft_ids [requests, depth]."""
        tables = self.tables
        has_history = tables.ints[:, sampling.ADJUSTED].index_select(0, root.rows) != 0
        was_counted = has_history & (root.logit_rows >= 0)
        corrections = was_counted.int() * -sampling.GENERATED
        places = root.rows.long()[:, None] * self.vocab_size + draft_ids
        depth = draft_ids.shape[1]
        tables.history.view(-1).scatter_add_(0, places.flatten(), corrections.repeat_interleave(depth))

    def _propose_tree(self, root: Step, draft: DraftShape) -> Proposal:
        """Expand the k likeliest nodes at each level, and keep the likeliest candidates of all levels."""
        tables = self.tables
        sampler_tables = tables.lengths, tables.ints, tables.floats, tables.bias
        k = draft.branches
        hidden = self.root_hidden(root)
        trees = self.candidates.first(len(hidden))
        for level in range(draft.depth):
            logits, token_ids = self._logits_with_token_ids(self.model.head(hidden))
            noisy_logits = self.perturb(logits, token_ids, root.logit_rows, *sampler_tables, level)
            logprobs, columns = noisy_logits.log_softmax(1).topk(k)
            node_ids, origins = self.grow_tree(logprobs, token_ids.take(columns), *trees, level)
            if level + 1 < draft.depth:
                first_node = 1 + level * k
                step = self.node_lowering.expand(root, node_ids, trees.parents, first_node, self.cache_lag)
                features = self.gather(hidden, origins, None) if self.takes_features else None
                hidden = self.run(step, features)

        ids, parents = self.prune_tree(
            root.input_ids, trees.scores, trees.tokens, trees.expanded, k, draft.depth, draft.nodes
        )
        # Rounding could give ranks different trees, so all take the first rank's.
        return Proposal(self.ranks.broadcast(ids), self.ranks.broadcast(parents))

    def _logits_with_token_ids(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the columns of the model's logits that stand for tokens of the target, and those tokens."""
        token_ids = self.all_ids[: logits.shape[1]] if self.vocabulary is None else self.vocabulary
        return logits[:, : len(token_ids)].contiguous(), token_ids

    def _widen_to_target_vocabulary(self, logits: Tensor) -> Tensor:
        """Return the model's logits as [rows, the target's vocab], with minus infinity for the tokens that it lacks."""
        if self.vocabulary is None and logits.shape[1] == self.vocab_size:
            return logits
        widened = logits.new_full((len(logits), self.vocab_size), -torch.inf)
        known_logits, token_ids = self._logits_with_token_ids(logits)
        widened[:, token_ids] = known_logits
        return widened


class StandaloneDrafter(ModelDrafter):
    """Drafts with a smaller language model, which reads the same tokens as the target."""

    def root_hidden(self, root: Step) -> Tensor:
        return self.run(root)

    def follow(self, step: Step) -> None:
        self.run(step)

    def extend(self, root: Step, runs: Tensor, path: Tensor) -> None:
        # The last token of a run is the next pass's root, so it does not enter the cache yet.
        ids = torch.cat([root.input_ids[:, None], runs[:, :-1]], 1)
        self.run(self.node_lowering.expand(root, ids))
