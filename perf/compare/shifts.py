"""Measures how far a noisy metric has moved, and how certain that is.

Sizes are natural logarithms of a ratio, signed so that positive is worse.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

# Of comparisons in which nothing changed, at most this share fails, however many metrics they have.
FALSE_ALARM_RATE = 0.01
# A floor under standard errors, so that identical samples do not divide by zero.
MIN_ERROR = 1e-9
# The sign of a change.
WORSE = 1
BETTER = -1


class Shift(NamedTuple):
    """An estimate of a metric's change.

    Of the compared results, oldest first, those at indices `[base_start, change_start)` are its baseline.
    """

    size: float
    error: float  # the standard error of `size`
    degrees_of_freedom: float
    num_tests: int = 1  # how many tests this one was the best of, which its p-value is corrected for
    base_start: int = 0
    change_start: int = 1

    def p_value(self, direction: int) -> float:
        """Return the one-sided p-value for a change towards `WORSE` or `BETTER`."""
        t_statistic = direction * self.size / self.error
        uncorrected = float(stats.t.sf(t_statistic, self.degrees_of_freedom))
        return min(uncorrected * self.num_tests, 1.0)

    def margin(self) -> float:
        """Return half the width of the 90% confidence interval, which makes an equivalence test at 5%."""
        return float(stats.t.isf(0.05, self.degrees_of_freedom)) * self.error

    def detectable(self, num_metrics: int) -> float:
        """Return the smallest change that would be found four times in five, among this many metrics."""
        significance = FALSE_ALARM_RATE / num_metrics / self.num_tests
        miss_rate = 0.2
        return float(stats.t.isf([significance, miss_rate], self.degrees_of_freedom).sum()) * self.error


def all_positive(runs: Sequence[Sequence[float]]) -> bool:
    """Return whether every sample of every run has a logarithm."""
    return min(map(min, runs)) > 0


def to_shift_scale(runs: Sequence[Sequence[float]], better: str) -> list[np.ndarray]:
    """Return the runs' samples on a scale where a difference is a relative change, and higher is worse.

    That is their logarithm. If a sample is zero or negative, it is their share of the first run's mean instead.
    `better` is the metric's good direction: "lower" or "higher".
    """
    sign = 1 if better == "lower" else -1
    arrays = [np.array(run, float) for run in runs]
    if all_positive(runs):
        return [sign * np.log(samples) for samples in arrays]
    scale = abs(arrays[0].mean()) or max(np.abs(samples).mean() for samples in arrays) or 1
    return [sign * samples / scale for samples in arrays]


def shift_between(base: np.ndarray, head: np.ndarray, paired: bool = False) -> Shift | None:
    """Estimate the shift from the old samples, `base`, to the new, `head`. Return None if a side has only one.

    This is Welch's t-test, or the paired t-test for samples that were taken in alternating rounds.
    """
    if min(len(base), len(head)) < 2:
        return None
    size = float(head.mean() - base.mean())
    if paired:
        error = max(float(stats.sem(head - base)), MIN_ERROR)
        return Shift(size, error, degrees_of_freedom=len(head) - 1)

    # The variances of the two means, and the Welch-Satterthwaite equation.
    base_variance = max(base.var(ddof=1) / len(base), MIN_ERROR**2)
    head_variance = max(head.var(ddof=1) / len(head), MIN_ERROR**2)
    variance = base_variance + head_variance
    degrees_of_freedom = variance**2 / (base_variance**2 / (len(base) - 1) + head_variance**2 / (len(head) - 1))
    return Shift(size, float(np.sqrt(variance)), float(degrees_of_freedom))
