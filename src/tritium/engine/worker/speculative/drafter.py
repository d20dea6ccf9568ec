"""What the runner asks of a drafter, and the one that needs no model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tritium.batch.limits import Draft, Limits
from tritium.batch.tables import Step, Tables
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.speculative.ngram_lookup import LONGEST_MATCH, look_up
from tritium.models.model import LayerStack, Model


class Drafter:
    """Its methods run on the device, inside graphs. `root` is the decode step of the requests' newest tokens."""

    priors: Sequence[float] = (0.8,)  # see `DraftLengthPolicy`

    def __init__(self, target: Model, kernels: Kernels, limits: Limits, tables: Tables) -> None:
        self.target, self.tables = target, tables
        self.confidence = torch.zeros(limits.rows, dtype=torch.int32, device=kernels.device)  # by the step's entry

    def watch(self, target: LayerStack) -> LayerStack:
        """Return what the runner runs in place of the target, so that a drafter can keep what it needs of each pass."""
        return target

    def propose(self, root: Step, draft: Draft) -> tuple[Tensor, Tensor | None]:
        """Tokens [requests, nodes], the root's first; and each one's parent, unless they are a chain."""
        raise NotImplementedError

    def follow(self, step: Step) -> None:
        """Catch up with a step without drafts, which has sampled."""
        raise NotImplementedError

    def extend(self, root: Step, runs: Tensor, path: Tensor) -> None:
        """Catch up with a verified step. runs and path [requests, depth + 1] are what `accept` recorded."""
        raise NotImplementedError


class NgramDrafter(Drafter):
    """It looks up after every step, so the host knows how long each match is before it pays for drafts."""

    priors = tuple(0.95 * length**2 / (length**2 + 8) for length in range(LONGEST_MATCH + 1))

    def __init__(self, target: Model, kernels: Kernels, limits: Limits, tables: Tables) -> None:
        super().__init__(target, kernels, limits, tables)
        assert limits.draft
        self.look_up, self.guesses = kernels.bind(look_up), self.confidence.new_zeros(limits.rows, limits.draft.depth)

    def propose(self, root: Step, draft: Draft) -> tuple[Tensor, None]:
        return torch.cat([root.input_ids[:, None], self.guesses.index_select(0, root.rows)[:, : draft.depth]], 1), None

    def follow(self, step: Step) -> None:
        self.look_up(self.tables.tokens, step.rows, step.seq_lens, self.guesses, self.confidence)

    def extend(self, root: Step, runs: Tensor, path: Tensor) -> None:
        self.follow(root._replace(seq_lens=self.tables.lengths.index_select(0, root.rows).where(root.seq_lens > 0, 0)))
