"""The policy that chooses how many tokens to draft in a step: as many as give the most tokens for the time, or none.

Acceptance is measured. Time is estimated from the step's size and never read from a clock, so that the same requests
always run as the same steps.

A *tally* is an array of counters: the number of drafted tokens, then a histogram of how many verified drafts had 0, 1,
... tokens accepted. A draft's *root* is the request's newest token, and a *slot* is one token's place in the KV cache.
"""

from collections.abc import Sequence
from math import hypot
from typing import NamedTuple

import numpy as np

from tritium.batch.limits import DraftShape, Limits

# An acceptance rate is a prior that weighs as much as this many draft tokens, blended with at most so many measured.
_PRIOR_WEIGHT = 3
_MAX_MEASURED_WEIGHT = 48
# Measurements fade by this factor in each step, so that a drafter which was given up is tried again now and then.
_DECAY = 0.996
# The time that a level of drafts takes besides the models' passes, in passes of the target.
_LEVEL_TIME = 0.02
# The estimates are rough, so drafts must promise at least this speed-up.
_MIN_SPEEDUP = 1.1
# Only drafts measure acceptance. After this many steps without any, a draft model is judged by an optimistic rate.
_STEPS_BEFORE_RETRY = 16


class DraftCandidates(NamedTuple):
    """The rows of a step that may draft, and what else the step holds."""

    rows: np.ndarray  # [candidates]
    free_slots: np.ndarray  # [candidates]: the room before the end of the context, from the root's slot on
    max_useful_len: int  # the most draft tokens that any of their requests still has use for
    num_decoding: int  # all decoding rows of the step, candidates or not
    num_prompt_tokens: int


class DraftTotals(NamedTuple):
    """The totals of speculative decoding for one request, or for all of them."""

    num_verified: int  # how often a request's drafts were verified
    num_drafted: int  # draft tokens proposed
    num_accepted: int  # draft tokens accepted


def totals(tally: np.ndarray) -> DraftTotals:
    """Return the totals of a tally: an array of the drafted tokens, then a histogram of accepted lengths."""
    histogram = tally[1:]
    num_accepted = histogram @ np.arange(len(histogram))
    return DraftTotals(int(histogram.sum()), int(tally[0]), int(num_accepted))


class DraftLengthPolicy:
    """Chooses each step's shape of draft, and keeps the statistics of acceptance.

    A drafter puts each row's next draft token in a confidence class (for NGRAM, the length of the match). Each later
    token of the draft lies one class higher. The policy keeps an acceptance rate for each class.
    """

    def __init__(
        self, limits: Limits, drafts: Sequence[DraftShape], priors: Sequence[float], ridge: float, drafter_share: float
    ) -> None:
        """`drafts` are the shapes to choose from, the deepest last, and `priors` has each class's initial rate.

        `ridge` is the number of tokens whose arithmetic takes as long as reading the weights. `drafter_share` is the
        time of the drafter's pass as a fraction of the target's.
        """
        self.drafts = drafts
        self.max_tokens = limits.drafted_tokens
        self.ridge = ridge
        self.drafter_share = drafter_share
        self.priors = np.array(priors)

        num_classes = len(priors)
        max_depth = drafts[-1].depth
        self.levels = np.arange(max_depth)
        # [the first token's class, level]: the class of the token at that level
        self.classes = np.minimum(np.arange(num_classes)[:, None] + self.levels, num_classes - 1)
        self.hits = np.zeros(num_classes)  # accepted draft tokens
        self.tries = np.zeros(num_classes)  # draft tokens whose parent was accepted
        self.steps_without_drafts = 0

        self.confidence = np.zeros(limits.rows, np.int64)  # the class of each row's next draft token
        self.tallies = np.zeros((limits.rows, max_depth + 2), np.int64)  # for each row; see `totals`
        self.total = np.zeros(max_depth + 2, np.int64)  # the tally of all requests so far

    def choose(self, candidates: DraftCandidates) -> DraftShape | None:
        """Return the shape of draft for this step, or None. The candidates that have room for it will draft."""
        self.hits *= _DECAY
        self.tries *= _DECAY
        weights = self.tries + _PRIOR_WEIGHT
        rates = (self.hits + _PRIOR_WEIGHT * self.priors) / weights
        draft = self._fastest_draft(candidates, rates)

        self.steps_without_drafts += 1
        if draft is None and self.drafter_share and self.steps_without_drafts > _STEPS_BEFORE_RETRY:
            standard_errors = np.sqrt(rates * (1 - rates) / weights)
            draft = self._fastest_draft(candidates, np.minimum(rates + standard_errors, 1))
        if draft is not None:
            self.steps_without_drafts = 0
        return draft

    def count(self, draft: DraftShape, rows: np.ndarray, num_accepted: np.ndarray, num_used: np.ndarray) -> None:
        """Record a verified step. `num_used` [rows] leaves out the tokens that were accepted past a request's end."""
        num_classes = len(self.priors)
        levels = self.levels[: draft.depth]
        classes = self.classes[self.confidence[rows], : draft.depth]
        self.hits += np.bincount(classes[levels < num_accepted[:, None]], minlength=num_classes)
        self.tries += np.bincount(classes[levels <= num_accepted[:, None]], minlength=num_classes)
        excess = np.maximum(self.tries / _MAX_MEASURED_WEIGHT, 1)
        self.hits /= excess
        self.tries /= excess

        tallies = np.zeros((len(rows), len(self.total)), np.int64)
        tallies[:, 0] = draft.nodes - 1 - (num_accepted - num_used)
        tallies[np.arange(len(rows)), 1 + num_used] = 1
        self.tallies[rows] += tallies
        self.total += tallies.sum(axis=0)

    def expect(self, rows: np.ndarray, confidence: np.ndarray) -> None:
        """Record the confidence class [rows] that the drafter gives these rows' next draft tokens."""
        self.confidence[rows] = confidence

    def _fastest_draft(self, candidates: DraftCandidates, rates: np.ndarray) -> DraftShape | None:
        """Return the shape that decodes the most tokens for its time at these acceptance `rates` [classes], if any.

        Shapes are ranked as if the step had no prompts. Beside a long chunk any draft would look cheap, however much
        of its arithmetic is wasted.
        """
        if candidates.max_useful_len <= 0:
            return None
        num_decoding = candidates.num_decoding
        # [the first token's class, depth - 1]: the tokens that one row is expected to accept
        expected_lens = rates[self.classes].cumprod(axis=1).cumsum(axis=1)
        row_classes = self.confidence[candidates.rows]

        fastest = None
        best_speed = _MIN_SPEEDUP * num_decoding / self._plain_time(num_decoding)
        for draft in self.drafts:
            drafting_classes = row_classes[candidates.free_slots >= draft.reach]
            num_drafting = len(drafting_classes)
            if not 0 < num_drafting * draft.width <= self.max_tokens:
                continue
            useful_depth = min(draft.depth, candidates.max_useful_len)
            num_tokens = num_decoding + expected_lens[drafting_classes, useful_depth - 1].sum()
            verify_time = self._verify_time(draft, num_drafting)
            num_plain = num_decoding - num_drafting
            speed = num_tokens / (verify_time + self._plain_time(num_plain))
            if speed <= best_speed:
                continue
            if candidates.num_prompt_tokens:
                # Without drafts, these rows would share the prompts' pass and its reading of the weights.
                time_with_drafts = verify_time + self._plain_time(num_plain + candidates.num_prompt_tokens)
                time_without_drafts = self._plain_time(num_decoding + candidates.num_prompt_tokens)
                if num_tokens / time_with_drafts <= _MIN_SPEEDUP * num_decoding / time_without_drafts:
                    continue
            fastest = draft
            best_speed = speed
        return fastest

    def _verify_time(self, draft: DraftShape, num_rows: int) -> float:
        """Estimate the time to propose and verify the drafts of so many rows, and to update the drafter's cache."""
        propose_time = draft.depth * self._pass_time(num_rows * draft.branches)
        extend_time = self._pass_time(num_rows * (draft.depth + 1))
        drafter_time = self.drafter_share * (propose_time + extend_time)
        return self._pass_time(num_rows * draft.nodes) + drafter_time + _LEVEL_TIME * draft.depth

    def _plain_time(self, num_tokens: int) -> float:
        """Estimate the time of a pass without drafts, after which the drafter runs the same tokens."""
        if not num_tokens:
            return 0.0
        return (1 + self.drafter_share) * self._pass_time(num_tokens)

    def _pass_time(self, num_tokens: int) -> float:
        """Estimate a pass of the target, in units of reading its weights. Reading and arithmetic overlap in part."""
        return hypot(1, num_tokens / self.ridge)
