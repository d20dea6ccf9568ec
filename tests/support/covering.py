"""Covering arrays: a few sets of features that between them hold every pair."""

import random
from itertools import combinations


def pairs_in(features):
    return {frozenset(pair) for pair in combinations(features, 2)}


def covering_array(pairs, complete, tries=30):
    """Return sets of features that cover all `pairs`, by a seeded greedy search.

    `complete(features)` returns the set with all that its features need, or None if it cannot run. A feature joins a
    set only where it covers a new pair, so that costly ones run as seldom as they can.
    """
    rng = random.Random(0)
    uncovered = sorted(pairs, key=lambda pair: sorted(map(str, pair)))
    cases = []
    while uncovered:
        candidates = [grow_case(rng.sample(uncovered, len(uncovered)), complete) for _ in range(tries)]
        best = max(candidates, key=lambda case: sum(pair <= case for pair in uncovered))
        cases.append(best)
        uncovered = [pair for pair in uncovered if not pair <= best]
    return cases


def grow_case(pairs, complete):
    case = frozenset()
    for pair in pairs:
        if not pair <= case:
            case = complete(case | pair) or case
    return case
