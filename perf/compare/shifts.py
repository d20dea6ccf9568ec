"""How far a noisy metric has moved, and how sure that is. Positive is worse, in natural logarithms of a ratio."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

# Of comparisons in which nothing changed, at most this share fails, however many metrics they have.
FALSE_ALARMS = 0.01
LEAST_ERROR = 1e-9


class Shift(NamedTuple):
    size: float
    error: float  # the standard error of `size`
    freedom: float  # its degrees of freedom
    tries: int = 1  # how many tests this one was the best of
    since: int = 0  # the results that it is measured from: these two, as a range
    began: int = 1

    def chance(self, sign: int) -> float:
        """The one-sided p-value for "worse" (1) or "better" (-1)."""
        return min(float(stats.t.sf(sign * self.size / self.error, self.freedom)) * self.tries, 1.0)

    def margin(self) -> float:
        """Half the 90% interval, which is the equivalence test at 5%."""
        return float(stats.t.isf(0.05, self.freedom)) * self.error

    def detectable(self, metrics: int) -> float:
        """The least change that would be found four times in five, among this many metrics."""
        chances = [FALSE_ALARMS / metrics / self.tries, 0.2]
        return float(stats.t.isf(chances, self.freedom).sum()) * self.error


def has_logarithms(runs: Sequence[Sequence[float]]) -> bool:
    return min(map(min, runs)) > 0


def badness(runs: Sequence[Sequence[float]], better: str) -> list[np.ndarray]:
    """The runs on a scale where a difference is a ratio. Zeros have no logarithm, so then it is a share of the mean."""
    sign, arrays = 1 if better == "lower" else -1, [np.array(run, float) for run in runs]
    if has_logarithms(runs):
        return [sign * np.log(each) for each in arrays]
    scale = abs(arrays[0].mean()) or max(np.abs(each).mean() for each in arrays) or 1
    return [sign * each / scale for each in arrays]


def between(base: np.ndarray, head: np.ndarray, paired: bool = False) -> Shift | None:
    """Welch's t-test; or the paired one, for samples that were taken in turns. None if a side has one sample."""
    if min(len(base), len(head)) < 2:
        return None
    size = float(head.mean() - base.mean())
    if paired:
        return Shift(size, max(float(stats.sem(head - base)), LEAST_ERROR), len(head) - 1)
    shares = [max(each.var(ddof=1) / len(each), LEAST_ERROR**2) for each in (base, head)]
    freedom = sum(shares) ** 2 / (shares[0] ** 2 / (len(base) - 1) + shares[1] ** 2 / (len(head) - 1))
    return Shift(size, float(np.sqrt(sum(shares))), float(freedom))
