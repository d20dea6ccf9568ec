"""Decides which candidate to time next, and whether a finalist has clearly beaten the default."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from statistics import median

import numpy as np

from tritium.perf.tune.cases import Candidate

FINALISTS = 3
ROUNDS = 15
# A finalist must be faster by MARGIN in the median round, and faster at all in MIN_WINS rounds. A finalist that is
# exactly as fast as the default wins that many rounds by chance once in 57 finals.
MARGIN = 0.03
MIN_WINS = 12
# A finalist that needs the weights in another layout doubles their memory, so it must gain more.
COSTLY_MARGIN = 0.10
# However small a quarter of the pool is, this many are tried besides the first ones.
_MIN_EXPLORED = 8
# Candidates that are built in parallel. It is fixed, so that the result does not depend on the machine's cores.
_BATCH_SIZE = 6
# The estimate treats every candidate that is over twice as slow as the best, or that fails, alike.
_MAX_LOG_SLOWDOWN = math.log(2)


def explore(
    pool: Sequence[Candidate],
    first: Sequence[Candidate],
    times: Mapping[Candidate, float | None],
    predicted_us: Mapping[Candidate, float] | None = None,
) -> Iterator[Candidate]:
    """Yield the candidates in `first`, then the most promising ones in the pool, until a quarter of it has been tried.

    Candidates that have a time in `predicted_us` go in that order. Among the others, the times so far decide.

    The caller enters each candidate's time in `times`, or None for a failure, before it asks for the next. The order
    depends only on those times, so a resumed run goes on where the last one stopped.
    """
    predicted_us = predicted_us or {}
    ranked = [candidate for candidate in pool if candidate in predicted_us and candidate not in first]
    ranked.sort(key=predicted_us.__getitem__)
    for candidate in (*first, *ranked[: max(len(ranked) // 4, _MIN_EXPLORED)]):
        if candidate not in times:
            yield candidate
    unranked = [candidate for candidate in pool if candidate not in predicted_us or candidate in first]
    yield from _explore_by_times(unranked, first, times)


def _explore_by_times(
    pool: Sequence[Candidate], first: Sequence[Candidate], times: Mapping[Candidate, float | None]
) -> Iterator[Candidate]:
    """Yield the candidates that the times so far make most promising. Those in `first` have been tried."""
    max_trials = max(len(pool) // 4, min(len(pool), len(first) + _MIN_EXPLORED))
    while True:
        untried = [candidate for candidate in pool if candidate not in times]
        num_tried = len(pool) - len(untried)
        if num_tried >= max_trials:
            return
        mean, std = _estimate(times, untried)
        # Favour uncertain candidates at first, and those close to the best at the end.
        optimism = 3 * (1 - num_tried / max_trials)
        yield untried[int(np.argmin(mean - optimism * std))]


def next_batch(pool: Sequence[Candidate], times: Mapping[Candidate, float | None]) -> list[Candidate]:
    """Return the next few candidates to try side by side, or none once a quarter of the pool has been tried.

    Each is picked as if those before it had come out as expected, which keeps the batch from crowding in one place.
    """
    best_time = min(filter(None, times.values()), default=1.0)
    believed = dict(times)
    batch = []
    for candidate in islice(_explore_by_times(pool, [], believed), _BATCH_SIZE):
        log_slowdown, _ = _estimate(believed, [candidate])
        believed[candidate] = best_time * math.exp(log_slowdown[0])
        batch.append(candidate)
    return batch


def _estimate(times: Mapping[Candidate, float | None], untried: list[Candidate]) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the log of each untried candidate's slowdown against the best so far, with a Gaussian process.

    Return the mean and the standard deviation, both [num_untried].
    """
    best_time = min((time for time in times.values() if time), default=None)
    if best_time is None:
        return np.zeros(len(untried)), np.zeros(len(untried))
    observed = np.array([_log_slowdown(time, best_time) for time in times.values()])

    num_tried = len(times)
    covariance = _covariance([*times, *untried], num_tried)
    among_tried = covariance[:num_tried] + 0.003 * np.eye(num_tried)  # the diagonal is a trial's noise
    untried_to_tried = covariance[num_tried:]
    weights = np.linalg.solve(among_tried, untried_to_tried.T).T
    mean = observed.mean() + weights @ (observed - observed.mean())
    variance = np.maximum(1 - (weights * untried_to_tried).sum(1), 0)
    return mean, np.sqrt(variance) * max(observed.std(), 0.05)


def _log_slowdown(time: float | None, best_time: float) -> float:
    if not time:
        return _MAX_LOG_SLOWDOWN
    return min(math.log(time / best_time), _MAX_LOG_SLOWDOWN)


def _covariance(candidates: list[Candidate], num_tried: int) -> np.ndarray:
    """Return how alike each candidate is to each of the first `num_tried`, from 0 to 1: [num_candidates, num_tried]."""
    coordinates = _coordinates(candidates)
    num_axes = coordinates.shape[1]
    squared_gaps = (coordinates[:, None] - coordinates[None, :num_tried]) ** 2
    # The additive part lets each axis have its own effect everywhere. The joint part lets axes interact nearby.
    additive = np.exp(-2 * squared_gaps).mean(-1) if num_axes else 1
    joint = np.exp(-squared_gaps.sum(-1))
    names = np.array([candidate.implementation for candidate in candidates])
    same_implementation = names[:, None] == names[None, :num_tried]
    return np.where(same_implementation, (additive + joint) / 2, 0.0)


def _coordinates(candidates: list[Candidate]) -> np.ndarray:
    """Place each candidate on each tuning axis, from 0 to 1: [num_candidates, num_axes].

    A place is the value's rank, so that a value far from the others, such as "off", is one step from its neighbour.
    """
    configs = [dict(candidate.config) for candidate in candidates]
    axes = sorted({axis for config in configs for axis in config})
    coordinates = np.zeros((len(configs), len(axes)))
    for column, axis in enumerate(axes):
        magnitudes = [abs(config.get(axis, 0)) for config in configs]
        _, ranks = np.unique(magnitudes, return_inverse=True)
        coordinates[:, column] = ranks / max(ranks.max(), 1)
    return coordinates


def finalists(default: Candidate, times: Mapping[Candidate, float | None]) -> list[Candidate]:
    """Return the fastest few candidates that could be faster than the default, given the noise of a single trial."""
    cutoff = 1.25 * (times.get(default) or math.inf)
    contenders = {}
    for candidate, time in times.items():
        if time and time < cutoff and candidate != default:
            contenders[candidate] = time
    return sorted(contenders, key=contenders.__getitem__)[:FINALISTS]


def winner(samples: Sequence[Sequence[float]], costly: Sequence[bool] = ()) -> int:
    """Return the index of the fastest entrant that clearly beats the default, or 0 if none does.

    `samples` is [entrants, rounds], with the default first. `costly` marks the entrants that need `COSTLY_MARGIN`.
    """
    median_ratios = {}
    for index in range(1, len(samples)):
        ratios = _time_ratios(samples[0], samples[index])
        margin = COSTLY_MARGIN if costly and costly[index] else MARGIN
        num_wins = sum(ratio < 1 for ratio in ratios)
        if median(ratios) <= 1 - margin and num_wins >= MIN_WINS:
            median_ratios[index] = median(ratios)
    return min(median_ratios, key=median_ratios.__getitem__, default=0)


def keeps_up(default_samples: Sequence[float], samples: Sequence[float]) -> bool:
    """Return whether a candidate is at most `MARGIN` slower than the default in the median round."""
    return median(_time_ratios(default_samples, samples)) <= 1 + MARGIN


def _time_ratios(default_samples: Sequence[float], samples: Sequence[float]) -> list[float]:
    return [time / default_time for time, default_time in zip(samples, default_samples, strict=True)]
