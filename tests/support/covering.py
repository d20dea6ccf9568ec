"""Covering arrays: a few sets of features that between them hold every pair."""

import random
from itertools import combinations


def pairs_in(features):
    return {frozenset(pair) for pair in combinations(features, 2)}


def covering_array(pairs, complete, costly, tries=30):
    """Return sets of features that cover all `pairs`, by a seeded greedy search.

    `complete(features)` returns the set with all that its features need, or None if it cannot run. The pairs of the
    `costly` feature are covered first, so that few sets have it.
    """
    rng = random.Random(0)
    uncovered = sorted(pairs, key=lambda pair: sorted(map(str, pair)))

    def random_case():
        shuffled = rng.sample(uncovered, len(uncovered))
        return grow_case(sorted(shuffled, key=lambda pair: costly not in pair), complete)

    def gain(case):
        new_pairs = [pair for pair in uncovered if pair <= case]
        return sum(costly in pair for pair in new_pairs), len(new_pairs)

    cases = []
    while uncovered:
        best = max((random_case() for _ in range(tries)), key=gain)
        cases.append(best)
        uncovered = [pair for pair in uncovered if not pair <= best]
    return cases


def grow_case(pairs, complete):
    case = frozenset()
    for pair in pairs:
        if not pair <= case:
            case = complete(case | pair) or case
    return case
