"""How many tokens to guess in a step: as many as give the most tokens for the time, which may be none.

Acceptance is measured. Time is estimated from the step's size and never read from a clock, so that the same requests
always run as the same steps.
"""

from collections.abc import Sequence
from math import hypot

import numpy as np

from tritium.batch.limits import Draft, Limits

# A prior counts as this many guesses, and measurements as at most so many. They fade with each step, so that a drafter
# which was given up is tried again now and then.
_PRIOR_GUESSES, _MOST_GUESSES, _FADING = 3, 48, 0.996
# What a level of drafts costs besides the models, in steps; and the gain for which drafts are worth the doubt.
_LEVEL_COST, _LEAST_GAIN = 0.02, 1.1
# Only drafts measure acceptance. After so many steps without, a drafter's model gets the benefit of the doubt for one.
_PATIENCE = 16


def totals(tally: np.ndarray) -> tuple[int, int, int]:
    """Verified runs, drafted tokens and accepted ones."""
    return int(tally[1:].sum()), int(tally[0]), int(tally[1:] @ np.arange(len(tally) - 1))


class DraftLengthPolicy:
    """A drafter sorts its next guess into a class of confidence, and each later guess of a run lies one class higher.

    `priors` has each class's chance of being accepted. `ridge` is the number of tokens whose arithmetic takes as long
    as reading the weights, and `drafter_share` is a pass of the drafter over one of the target.
    """

    def __init__(
        self, limits: Limits, drafts: Sequence[Draft], priors: Sequence[float], ridge: float, drafter_share: float
    ) -> None:
        self.drafts, self.most_tokens, self.ridge, self.drafter_share = (
            drafts,
            limits.drafted_tokens,
            ridge,
            drafter_share,
        )
        self.priors, self.levels = np.array(priors), np.arange(drafts[-1].depth)
        self.classes = np.minimum(np.arange(len(priors))[:, None] + self.levels, len(priors) - 1)  # [first, level]
        self.hits, self.tries = np.zeros((2, len(priors)))
        self.undrafted_steps = 0
        self.confidence = np.zeros(limits.rows, np.int64)
        # A tally is the drafted tokens, then how many runs had 0, 1, ... of them accepted.
        self.tallies = np.zeros((limits.rows, len(self.levels) + 2), np.int64)
        self.total = np.zeros_like(self.tallies[0])

    def choose(self, rows: np.ndarray, useful: int, room: int) -> Draft | None:
        """For rows of which none wants more than `useful` guesses, and all have `room` for so many slots."""
        self.hits *= _FADING
        self.tries *= _FADING
        rates = (self.hits + _PRIOR_GUESSES * self.priors) / (self.tries + _PRIOR_GUESSES)
        best, self.undrafted_steps = self._best(rates, rows, useful, room), self.undrafted_steps + 1
        if not best and self.drafter_share and self.undrafted_steps > _PATIENCE:
            doubt = np.sqrt(rates * (1 - rates) / (self.tries + _PRIOR_GUESSES))
            best = self._best(np.minimum(rates + doubt, 1), rows, useful, room)
        self.undrafted_steps *= not best
        return best

    def count(self, draft: Draft, rows: np.ndarray, accepted: np.ndarray, used: np.ndarray) -> None:
        """Take in a verified step. Guesses that were accepted past a request's end are left out of its tally."""
        classes, size = self.classes[self.confidence[rows], : draft.depth], len(self.priors)
        self.hits += np.bincount(classes[self.levels[: draft.depth] < accepted[:, None]], minlength=size)
        self.tries += np.bincount(classes[self.levels[: draft.depth] <= accepted[:, None]], minlength=size)
        excess = np.maximum(self.tries / _MOST_GUESSES, 1)
        self.hits /= excess
        self.tries /= excess
        fresh = np.zeros((len(rows), len(self.total)), np.int64)
        fresh[:, 0], fresh[np.arange(len(rows)), used + 1] = draft.nodes - 1 - (accepted - used), 1
        self.tallies[rows] += fresh
        self.total += fresh.sum(0)

    def expect(self, rows: np.ndarray, confidence: np.ndarray) -> None:
        self.confidence[rows] = confidence

    def _best(self, rates: np.ndarray, rows: np.ndarray, useful: int, room: int) -> Draft | None:
        count, by_class = len(rows), np.bincount(self.confidence[rows], minlength=len(rates))
        tokens = count + (by_class @ rates[self.classes].cumprod(1)).cumsum()
        best, best_rate = None, _LEAST_GAIN * count / ((1 + self.drafter_share) * self._pass(count))
        for draft in self.drafts if useful > 0 else ():
            if draft.reach <= room and count * draft.width <= self.most_tokens:
                passes = draft.depth * self._pass(count * draft.branches)
                drafting = self.drafter_share * (passes + self._pass(count * (draft.depth + 1)))
                cost = self._pass(count * draft.nodes) + drafting + _LEVEL_COST * draft.depth
                if (rate := tokens[min(draft.depth, useful) - 1] / cost) > best_rate:
                    best, best_rate = draft, rate
        return best

    def _pass(self, tokens: float) -> float:
        """Reading and arithmetic overlap, but not wholly."""
        return hypot(1, tokens / self.ridge)
