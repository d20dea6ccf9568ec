"""Compares a metric with its own past: for a step from its latest level, and for a drift from its best level.

A run is the samples of one result file, on the scale of `shifts`, where higher is worse. A level is a stretch of
consecutive runs whose means differ only by noise.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from tritium.perf.compare.shifts import FALSE_ALARM_RATE, MIN_ERROR, WORSE, Shift

# In standard deviations of a run's mean: how far a run may be from a level and belong to it, and how far an outlier is.
_SAME_LEVEL_SIGMAS = 3.5
_OUTLIER_SIGMAS = 5
# A smaller move between neighbouring runs counts as noise, unless a long history is otherwise quiet.
_MIN_STEP = 0.12 / np.sqrt(2)
# The head is tested for both a step and a drift.
_NUM_TESTS = 2


class _Noise(NamedTuple):
    """The standard deviation of a run's mean, and the degrees of freedom of that estimate."""

    std: float
    degrees_of_freedom: float


def shift_in_history(runs: list[np.ndarray]) -> Shift:
    """Return the step or the drift, whichever describes the head better.

    `runs` has at least two past results, oldest first, and then the head.
    """
    means = np.array([run.mean() for run in runs])
    noise = _estimate_noise(runs, means)
    head = len(runs) - 1
    step = _step_from_latest_level(means, noise)

    # A single lucky or bad run sets no level, so an outlier is replaced by the median around it.
    past_means = means[:head]
    local_medians = _medians_of_three(past_means)
    is_outlier = abs(past_means - local_medians) > _OUTLIER_SIGMAS * noise.std
    means[:head] = np.where(is_outlier, local_medians, past_means)
    best_level_start = _level_start(means, int(local_medians.argmin()), noise.std)
    drift = _best_step_or_ramp(means, best_level_start, noise)

    base_mean = means[drift.base_start : drift.change_start].mean()
    persists = means[head] - base_mean > drift.size / 2  # otherwise the slowdown has been repaired
    if not (persists and drift.size > 0):
        return step
    drift_p_value = drift.p_value(WORSE)
    clearly_began_earlier = (
        drift.change_start < head and drift_p_value < FALSE_ALARM_RATE / 100 and drift.size > step.size
    )
    is_more_significant = drift_p_value < min(step.p_value(WORSE), 0.1)
    return drift if clearly_began_earlier or is_more_significant else step


def _estimate_noise(runs: list[np.ndarray], means: np.ndarray) -> _Noise:
    """Estimate how much a run's mean varies when the code does not change.

    The samples within each run show that well, unless neighbouring runs differ by more than those samples explain.
    Then the machine differs from day to day, and the moves between runs are the noise.
    """
    within = _noise_within_runs(runs)
    between = _noise_between_runs(means[:-1], within.std)
    if within.degrees_of_freedom:
        variance_ratio = (between.std / within.std) ** 2
        if stats.f.sf(variance_ratio, between.degrees_of_freedom, within.degrees_of_freedom) > 0.02:
            return _Noise(max(within.std, between.std), within.degrees_of_freedom)
    return _Noise(max(between.std, MIN_ERROR), between.degrees_of_freedom)


def _noise_within_runs(runs: list[np.ndarray]) -> _Noise:
    degrees_of_freedom = sum(len(run) - 1 for run in runs)
    sum_of_squares = sum(((run - run.mean()) ** 2).sum() for run in runs)
    pooled_variance = sum_of_squares / max(degrees_of_freedom, 1)
    variance_of_mean = pooled_variance * np.mean([1 / len(run) for run in runs])
    return _Noise(max(float(np.sqrt(variance_of_mean)), MIN_ERROR), degrees_of_freedom)


def _noise_between_runs(past_means: np.ndarray, within_std: float) -> _Noise:
    """Estimate the noise from the moves between neighbouring runs, without the large moves that are real changes."""
    moves = np.diff(past_means) / np.sqrt(2)
    robust_std = np.median(abs(moves)) / stats.norm.ppf(0.75)
    is_long_and_quiet = robust_std < 1.5 * within_std and len(moves) >= 10
    # In a short history the robust estimate is too rough to cut close to.
    wide_cutoff = max(3 * _OUTLIER_SIGMAS * robust_std, _MIN_STEP)
    cutoff = _OUTLIER_SIGMAS * within_std if is_long_and_quiet else wide_cutoff
    moves = moves[abs(moves) <= cutoff]
    # A steady slope is not noise, so with enough moves their mean is taken out.
    std = moves.std(ddof=1) if len(moves) > 6 else np.sqrt((moves**2).mean())
    degrees_of_freedom = (2 * len(moves) + 1) / 3  # fewer than the moves, because neighbouring moves share a run
    return _Noise(float(std), degrees_of_freedom)


def _step_from_latest_level(means: np.ndarray, noise: _Noise) -> Shift:
    head = len(means) - 1
    start = _level_start(means, head - 1, noise.std)
    size = means[head] - means[start:head].mean()
    error = noise.std * np.sqrt(1 + 1 / (head - start))
    return Shift(float(size), float(error), noise.degrees_of_freedom, _NUM_TESTS, start, head)


def _medians_of_three(means: np.ndarray) -> np.ndarray:
    """Return for each run the median of it and its two neighbours. At either end, the window moves inwards."""
    window_starts = np.clip(np.arange(len(means)) - 1, 0, max(len(means) - 3, 0))
    return np.array([np.median(means[start : start + 3]) for start in window_starts])


def _level_start(means: np.ndarray, last: int, noise_std: float) -> int:
    """Return the index of the first run of the level that ends with run `last`."""
    first = last
    while first > 0:
        level = means[first : last + 1]
        tolerance = _SAME_LEVEL_SIGMAS * noise_std * np.sqrt(1 + 1 / len(level))
        if abs(means[first - 1] - level.mean()) > tolerance:
            break
        first -= 1
    return first


def _best_step_or_ramp(means: np.ndarray, start: int, noise: _Noise) -> Shift:
    """Fit every possible step and ramp to the runs from `start` on, and return the one that explains the most."""
    num_runs = len(means) - start
    # elapsed[i, j] is how many runs after run i run j comes, or 0.
    elapsed = np.maximum(np.arange(num_runs) - np.arange(num_runs - 1)[:, None], 0)
    steps = elapsed > 0
    ramps = elapsed[:-1] / elapsed[:-1, -1:]  # a ramp that starts at the last run would repeat the last step
    curves = np.concatenate([steps, ramps])  # [num_curves, num_runs]; each goes from 0 to 1

    # A least-squares fit of each curve.
    centred = curves - curves.mean(1, keepdims=True)
    products = centred @ means[start:]
    norms = np.linalg.norm(centred, axis=1)
    best = int(np.argmax(products / norms))
    return Shift(
        size=float(products[best] / norms[best] ** 2),
        error=float(noise.std / norms[best]),
        degrees_of_freedom=noise.degrees_of_freedom,
        num_tests=_NUM_TESTS * len(curves),
        base_start=start,
        change_start=start + int(np.argmax(curves[best] > 0)),
    )
