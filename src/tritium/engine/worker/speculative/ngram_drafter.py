"""The NGRAM drafter, which needs no model: it looks each request's newest tokens up among its earlier ones.

A draft's *root* is the request's newest token. A *confidence class* tells the draft length policy how likely a draft is
to be accepted.
"""

import torch
from torch import Tensor

from tritium.batch.limits import DraftShape, Limits
from tritium.batch.tables import Step, Tables
from tritium.engine.worker.speculative.drafter import Drafter, Proposal
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.speculative.ngram_lookup import LONGEST_MATCH, look_up


class NgramDrafter(Drafter):
    """Drafts what followed the longest earlier match. A row's confidence class is the length of that match.

    The look-up runs at the end of every pass, so the host knows each match's length before it pays for drafts.
    """

    priors = tuple(0.95 * length**2 / (length**2 + 8) for length in range(LONGEST_MATCH + 1))

    def __init__(self, kernels: Kernels, limits: Limits, tables: Tables) -> None:
        super().__init__(kernels, limits, tables)
        assert limits.draft
        self.look_up = kernels.bind(look_up)
        self.draft_ids = self.confidence.new_zeros(limits.rows, limits.draft.depth)  # by table row

    def propose(self, root: Step, draft: DraftShape) -> Proposal:
        draft_ids = self.draft_ids.index_select(0, root.rows)[:, : draft.depth]
        return Proposal(torch.cat([root.input_ids[:, None], draft_ids], 1), parents=None)

    def follow(self, step: Step) -> None:
        self.look_up(self.tables.tokens, step.rows, step.seq_lens, self.draft_ids, self.confidence)

    def extend(self, root: Step, runs: Tensor, path: Tensor) -> None:
        is_real = root.seq_lens > 0
        seq_lens = self.tables.lengths.index_select(0, root.rows).where(is_real, 0)
        self.follow(root._replace(seq_lens=seq_lens))
