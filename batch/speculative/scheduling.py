"""The scheduler of an engine that speculates: a step in which every row decodes may also verify drafts."""

from collections.abc import Sequence

import numpy as np

from tritium.batch.limits import Draft, Limits
from tritium.batch.request import Admission, PageWrites, Plan, Request
from tritium.batch.scheduler import Scheduler
from tritium.batch.speculative.draft_length import DraftLengthPolicy
from tritium.kernels.speculative.accept import NOT_REACHED


class DraftingScheduler(Scheduler):
    def __init__(
        self, limits: Limits, num_pages: Sequence[int], draft_policy: DraftLengthPolicy, *, cache_prefixes: bool = True
    ) -> None:
        super().__init__(limits, num_pages, cache_prefixes=cache_prefixes)
        self.draft_policy, self.undrafted = (
            draft_policy,
            np.zeros(limits.rows, bool),
        )  # no step with such a row has drafts

    def settle(self, plan: Plan, sampled: np.ndarray) -> list[Request]:
        """A step with drafts gives runs [entries, depth + 1]."""
        return super().settle(plan, self._take_runs(plan, sampled) if plan.draft else sampled)

    def _widen(self, rows: np.ndarray, page_writes: list[list[PageWrites]]) -> Draft | None:
        """The roots are planned already. No request is ever retracted to make room for drafts."""
        if self.undrafted[rows].any():
            return None
        before = self.planned[rows] - 1
        useful, room = (self.final_len[rows] - before).max() - 2, (self.context_len[rows] - before).min()
        draft = self.draft_policy.choose(rows, int(useful), int(room))
        if draft is None or (grown := self._grow(rows, before + draft.reach)) is None:
            return None
        for writes, more in zip(page_writes, grown, strict=False):
            writes.append(more)
        self.planned[rows] += draft.depth
        return draft

    def _take_runs(self, plan: Plan, runs: np.ndarray) -> np.ndarray:
        """Append each run up to the last token that its request wants, and return those last tokens."""
        assert plan.draft
        rows, columns, accepted = plan.rows, np.arange(runs.shape[1]), (runs[:, 1:] != NOT_REACHED).sum(1)
        rejected = plan.draft.depth - accepted
        self.planned[rows] -= rejected
        for span in plan.spans:
            span.request.unread_from -= int(rejected[span.entry])
        last = np.minimum(accepted, self.final_len[rows] - self.known[rows] - 1) * self.live[rows]
        last = (self.stops[rows[:, None], runs.clip(0)] | (columns == last[:, None])).argmax(1)
        entries, columns = np.nonzero(columns < last[:, None])
        self.tokens[rows[entries], self.known[rows[entries]] + columns] = runs[entries, columns]
        self.known[rows] += last
        self.draft_policy.count(plan.draft, *(each[self.live[rows]] for each in (rows, accepted, last)))
        return runs[np.arange(len(rows)), last]

    def _trim(self, plan: Plan) -> None:
        """The pages of rejected drafts come back once no step can write to them."""
        super()._trim(plan)
        rows = plan.rows[(plan.logit_lens > 0) & self.live[plan.rows] & (self.in_flight[plan.rows] == 0)]
        for ledger in self.growing:
            ledger.roll_back(rows, self.planned[rows])

    def _may_retry(self, row: int, plan: Plan) -> bool:
        """A rejected draft may have overflowed, so the second try has none."""
        if plan.draft:
            self.requests[row].takes_drafts = False
        return plan.draft is not None or super()._may_retry(row, plan)

    def _admit(self, uploads: int, page_writes: list[list[PageWrites]]) -> Admission | None:
        if admission := super()._admit(uploads, page_writes):
            row, request = admission.row, admission.request
            self.undrafted[row] = self.guided[row] or not request.takes_drafts
            self.draft_policy.tallies[row] = 0 if request.tally is None else request.tally
        return admission

    def _close(self, row: int) -> None:
        self.requests[row].tally = self.draft_policy.tallies[row].copy()
        super()._close(row)
