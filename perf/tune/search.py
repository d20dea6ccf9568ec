"""Which candidate to time next, and whether a finalist has clearly beaten the default."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

import numpy as np

from tritium.perf.tune.cases import Candidate

FINALISTS, ROUNDS = 3, 15
# A finalist must be this much faster in the median round, and faster in this many rounds. Between equals, one in 57
# wins that many by chance.
MARGIN, WINS = 0.03, 12
# One that needs the weights in another form costs as much memory again, so it must gain more.
COSTLY_MARGIN = 0.10
_EXHAUSTIVE = 8
_CLIFF = math.log(2)  # how much slower than the best a candidate is does not matter beyond this


def explore(
    pool: Sequence[Candidate], first: Sequence[Candidate], times: Mapping[Candidate, float | None]
) -> Iterator[Candidate]:
    """Give `first`, then the most promising of the pool, until a quarter of it has been tried.

    The caller enters each time, or None for a failure, in `times` before it asks again. The order depends only on
    those, so a resumed run goes on where the last one stopped.
    """
    yield from (each for each in first if each not in times)
    allowance = max(len(pool) // 4, min(len(pool), len(first) + _EXHAUSTIVE))
    while (tried := sum(each in times for each in pool)) < allowance:
        untried = [each for each in pool if each not in times]
        mean, spread = _predict(times, untried)
        # Look widely at first, and close to the best at the end.
        yield untried[int(np.argmin(mean - 3 * (1 - tried / allowance) * spread))]


def _predict(times: Mapping[Candidate, float | None], untried: list[Candidate]) -> tuple[np.ndarray, np.ndarray]:
    """A Gaussian process over the logarithms of the settings, for the logarithm of the time."""
    best = min((seconds for seconds in times.values() if seconds), default=None)
    if best is None:
        return np.zeros(len(untried)), np.zeros(len(untried))
    known = np.array([min(math.log(seconds / best), _CLIFF) if seconds else _CLIFF for seconds in times.values()])
    everyone = [*times, *untried]
    axes = sorted({name for each in everyone for name, _ in each.config})
    places = np.array([[math.log2(1 + abs(dict(each.config).get(name, 0))) for name in axes] for each in everyone])
    # Ranks, so that a value far from the others, such as "off", is one step from its neighbour.
    for column in places.T:
        column[:] = np.unique(column, return_inverse=True)[1]
        column /= max(column.max(), 1)
    gaps = (places[:, None] - places[None, : len(known)]) ** 2
    # One part lets each setting have its own effect everywhere; the other lets settings interact nearby.
    alone = np.exp(-2 * gaps).mean(-1) if axes else 1
    names = np.array([each.implementation for each in everyone])
    kernel = (alone + np.exp(-gaps.sum(-1))) / 2 * (names[:, None] == names[None, : len(known)])
    solved = np.linalg.solve(kernel[: len(known)] + 0.003 * np.eye(len(known)), kernel[len(known) :].T).T
    variance = np.maximum(1 - (solved * kernel[len(known) :]).sum(1), 0)
    return known.mean() + solved @ (known - known.mean()), np.sqrt(variance) * max(known.std(), 0.05)


def finalists(default: Candidate, times: Mapping[Candidate, float | None]) -> list[Candidate]:
    """The fastest few that could, given the noise of one trial, be faster than the default."""
    bound = 1.25 * (times.get(default) or math.inf)
    timed = {each: seconds for each, seconds in times.items() if seconds and seconds < bound and each != default}
    return sorted(timed, key=timed.__getitem__)[:FINALISTS]


def winner(samples: Sequence[Sequence[float]], costly: Sequence[bool] = ()) -> int:
    """Of interleaved samples, the default's first: the place of the fastest clear winner, or else 0."""
    clear = {}
    for place, own in enumerate(samples[1:], 1):
        ratios = [mine / theirs for mine, theirs in zip(own, samples[0], strict=True)]
        margin = COSTLY_MARGIN if costly and costly[place] else MARGIN
        if median(ratios) <= 1 - margin and sum(ratio < 1 for ratio in ratios) >= WINS:
            clear[place] = median(ratios)
    return min(clear, key=clear.__getitem__, default=0)


def keeps_up(default: Sequence[float], own: Sequence[float]) -> bool:
    return median(mine / theirs for mine, theirs in zip(own, default, strict=True)) <= 1 + MARGIN
