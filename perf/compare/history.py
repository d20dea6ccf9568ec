"""Where a metric stands against its own past: a step down from its latest level, or a drift away from its best."""

import numpy as np
from scipy import stats

from tritium.perf.compare.shifts import FALSE_ALARMS, LEAST_ERROR, Shift

# In standard deviations of a run's mean: what is still the same level, and what is a run on its own.
_SAME_LEVEL, _OUTLIER = 3.5, 5
# A smaller move between neighbouring runs counts as noise, unless a long history is otherwise quiet.
_LEAST_STEP = 0.12 / np.sqrt(2)


def along(runs: list[np.ndarray]) -> Shift:
    """`runs` has at least two past results, oldest first, and then the head."""
    means = np.array([run.mean() for run in runs])
    noise, freedom = _noise(runs, means)
    head = len(runs) - 1
    since = _level_start(means, head - 1, noise)
    size, error = means[head] - means[since:head].mean(), noise * np.sqrt(1 + 1 / (head - since))
    step = Shift(float(size), float(error), freedom, 2, since, head)

    # A single lucky or bad run sets no level.
    around = np.clip(np.arange(head) - 1, 0, max(head - 3, 0))
    usual = np.array([np.median(means[:head][start : start + 3]) for start in around])
    means[:head] = np.where(abs(means[:head] - usual) > _OUTLIER * noise, usual, means[:head])
    drift = _best_fit(means, _level_start(means, int(usual.argmin()), noise), noise, freedom)
    lasts = means[head] - means[drift.since : drift.began].mean() > drift.size / 2  # else it has been repaired
    dates_it = drift.began < head and drift.chance(1) < FALSE_ALARMS / 100 and drift.size > step.size
    return drift if lasts and drift.size > 0 and (dates_it or drift.chance(1) < min(step.chance(1), 0.1)) else step


def _noise(runs: list[np.ndarray], means: np.ndarray) -> tuple[float, float]:
    """The standard deviation of a run's mean, and its degrees of freedom.

    Samples give it well, unless neighbouring runs differ by more: then the machine differs from day to day.
    """
    freedom = sum(len(run) - 1 for run in runs)
    pooled = sum(((run - run.mean()) ** 2).sum() for run in runs) / max(freedom, 1)
    within = max(float(np.sqrt(pooled * np.mean([1 / len(run) for run in runs]))), LEAST_ERROR)
    moves = np.diff(means[:-1]) / np.sqrt(2)
    typical = np.median(abs(moves)) / stats.norm.ppf(0.75)  # too rough a guide in a short history to cut close to
    is_quiet = typical < 1.5 * within and len(moves) >= 10
    moves = moves[abs(moves) <= (_OUTLIER * within if is_quiet else max(3 * _OUTLIER * typical, _LEAST_STEP))]
    between = float(moves.std(ddof=1) if len(moves) > 6 else np.sqrt((moves**2).mean()))  # a slope is no noise
    own_freedom = (2 * len(moves) + 1) / 3  # neighbouring moves share a run
    if freedom and stats.f.sf((between / within) ** 2, own_freedom, freedom) > 0.02:
        return max(within, between), freedom
    return max(between, LEAST_ERROR), own_freedom


def _level_start(means: np.ndarray, last: int, noise: float) -> int:
    """The first of the consecutive runs up to `last` that are on its level."""
    first = last
    while first and abs(means[first - 1] - means[first : last + 1].mean()) <= (
        _SAME_LEVEL * noise * np.sqrt(1 + 1 / (last + 1 - first))
    ):
        first -= 1
    return first


def _best_fit(means: np.ndarray, since: int, noise: float, freedom: float) -> Shift:
    """Of all steps and ramps after `since`, the one that explains the most."""
    count = len(means) - since
    elapsed = np.maximum(np.arange(count) - np.arange(count - 1)[:, None], 0)
    shapes = np.concatenate([elapsed > 0, elapsed[:-1] / elapsed[:-1, -1:]])  # each goes from 0 to 1
    centred = shapes - shapes.mean(1, keepdims=True)
    products, norms = centred @ means[since:], np.linalg.norm(centred, axis=1)
    best = int(np.argmax(products / norms))
    size, began = products[best] / norms[best] ** 2, since + int(np.argmax(shapes[best] > 0))
    return Shift(float(size), float(noise / norms[best]), freedom, 2 * len(shapes), since, began)
