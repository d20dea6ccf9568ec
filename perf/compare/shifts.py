"""How far a noisy metric has moved, and how sure that is. Positive is worse, in natural logarithms of a ratio."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

# Of comparisons in which nothing changed, at most this share fails, however many metrics they have.
FALSE_ALARMS = 0.01
# Fewer past results than this are too few to fit a line to.
_SHORTEST_HISTORY = 5
_LEAST_ERROR = 1e-9


class Shift(NamedTuple):
    size: float
    error: float  # the standard error of `size`
    freedom: float  # its degrees of freedom
    tries: int = 1  # how many tests this one was the best of
    began: int | None = None  # in a history, the first result that had moved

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


def badness(runs: Sequence[Sequence[float]], better: str) -> list[np.ndarray]:
    """The runs on a scale where a difference is a ratio. Zeros have no logarithm, so then it is a share of the mean."""
    sign, arrays = 1 if better == "lower" else -1, [np.array(run, float) for run in runs]
    if all((each > 0).all() for each in arrays):
        return [sign * np.log(each) for each in arrays]
    scale = abs(arrays[0].mean()) or max(np.abs(each).mean() for each in arrays) or 1
    return [sign * each / scale for each in arrays]


def between(base: np.ndarray, head: np.ndarray, paired: bool = False) -> Shift | None:
    """Welch's t-test; or the paired one, for samples that were taken in turns. None if a side has one sample."""
    if min(len(base), len(head)) < 2:
        return None
    size = float(head.mean() - base.mean())
    if paired:
        return Shift(size, max(float(stats.sem(head - base)), _LEAST_ERROR), len(head) - 1)
    shares = [max(each.var(ddof=1) / len(each), _LEAST_ERROR**2) for each in (base, head)]
    freedom = sum(shares) ** 2 / (shares[0] ** 2 / (len(base) - 1) + shares[1] ** 2 / (len(head) - 1))
    return Shift(size, float(np.sqrt(sum(shares))), float(freedom))


def along(runs: list[np.ndarray]) -> Shift | None:
    """The step or ramp that best explains the runs' means, of which the last is the one being judged.

    Its error comes from how the runs scatter around it, so a machine that differs from day to day raises no alarm.
    """
    means, count = np.array([run.mean() for run in runs]), len(runs)
    if count <= _SHORTEST_HISTORY:
        pooled = np.concatenate(runs[:-1])
        within = sum(((run - run.mean()) ** 2).sum() for run in runs[:-1])
        if count == 2 or (within > 0 and len(runs[-1]) > 1 and stats.f_oneway(*runs[:-1]).pvalue > 0.05):
            return between(pooled, runs[-1])  # the past results agree as well as their own samples do
        error = float(stats.sem(means[:-1]) * np.sqrt(count))
        return Shift(float(means[-1] - means[:-1].mean()), max(error, _LEAST_ERROR), count - 2)
    since = np.maximum(np.arange(count) - np.arange(count - 1)[:, None], 0)
    shapes = np.concatenate([since > 0, since[:-1] / since[:-1, -1:]])  # each goes from 0 to 1
    centred = shapes - shapes.mean(1, keepdims=True)
    best = int(np.argmax((centred @ means) ** 2 / (centred**2).sum(1)))
    fit, began = stats.linregress(shapes[best], means), int(np.argmax(shapes[best] > 0))
    error = float(np.nan_to_num(fit.stderr))
    shift = Shift(float(fit.slope), max(error, _LEAST_ERROR), count - 2, len(shapes), began)

    # One large change must hide neither a later loss nor a later repair.
    if best < count - 2 and shift.chance(1 if shift.size > 0 else -1) < FALSE_ALARMS:
        later = along(runs[began:])
        if later and later.chance(1) < FALSE_ALARMS and shift.size < 0:
            return later._replace(began=count - 1 if later.began is None else began + later.began)
    if shift.size > 0 and (own := float(means[-1] - fit.intercept)) < shift.size / 2:
        return shift._replace(size=own, began=None)
    return shift
