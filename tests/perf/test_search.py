"""The search and the final, on simulated timings."""

import math
import random

import pytest

from tritium.kernels.catalog import ops
from tritium.perf.tune import search
from tritium.perf.tune.cases import Candidate

GRID = [Candidate("triton", tuple(config.items()), "") for config in ops["attention"].implementations["triton"].space]


def surface(seed):
    """A kernel's time on a GPU in outline: waves of programs, padded tiles, latency to hide, and shared memory."""
    rng = random.Random(seed)
    rows, keys, tiles = rng.choice([4, 64, 512]), rng.choice([1024, 4096, 16384]), rng.choice([8, 64, 512])

    def seconds(programs, BLOCK_M, BLOCK_N, num_warps, num_stages):
        shared = 256 * (BLOCK_M + BLOCK_N * num_stages)
        if shared > 227 << 10:
            return None
        blocks = tiles * math.ceil(rows / BLOCK_M)
        splits = min(max(programs // blocks, 1), 64)
        resident = min((227 << 10) // shared, 16 // num_warps)
        busy = min(resident, math.ceil(blocks * splits / 132))
        compute = BLOCK_M * BLOCK_N / (64 * min(BLOCK_M, 16 * num_warps) ** 0.5)
        tile = max(compute, BLOCK_N / 8) * busy + 40 / (num_stages // 2) + 2
        waves = math.ceil(blocks * splits / (132 * resident))
        return waves * (math.ceil(keys / splits / BLOCK_N) * tile + 60) + (splits > 1) * (40 + splits)

    # What no model of the hardware explains: each configuration is off by its own few percent.
    return {each: (time := seconds(**dict(each.config))) and time * rng.uniform(1, 1.03) for each in GRID}


def run_search(costs, rng, noise):
    def timed(candidate):
        return costs[candidate] and costs[candidate] * rng.lognormvariate(0, noise)

    pool, times = list(costs), {}
    for candidate in search.explore(pool, pool[:1], times):
        times[candidate] = timed(candidate)
    entrants = [pool[0], *search.finalists(pool[0], times)]
    return entrants[search.winner([[timed(each) for _ in range(search.ROUNDS)] for each in entrants])], times


@pytest.mark.parametrize("seed", range(20))
def test_a_quarter_of_the_grid_gets_within_3_percent_of_its_best(seed):
    costs = surface(seed)
    chosen, times = run_search(costs, random.Random(seed), noise=0.01)
    assert len(times) <= len(GRID) / 4
    assert costs[chosen] <= 1.03 * min(filter(None, costs.values()))


@pytest.mark.parametrize(("gain", "least", "most"), [(1.0, 95, 100), (0.9, 0, 5)])
def test_with_3_percent_noise_the_default_stays_among_equals_and_yields_to_a_tenth(gain, least, most):
    costs = dict.fromkeys(GRID[:24], gain) | {GRID[0]: 1.0}
    assert least <= sum(run_search(costs, random.Random(seed), 0.03)[0] == GRID[0] for seed in range(100)) <= most


def test_a_resumed_search_goes_on_exactly_where_it_stopped():
    costs = surface(0)
    whole = run_search(costs, random.Random(0), noise=0)[1]
    times = dict(list(whole.items())[:20])
    for candidate in search.explore(GRID, GRID[:1], times):
        times[candidate] = costs[candidate]
    assert list(times) == list(whole)


def test_predicted_candidates_are_measured_in_that_order_and_the_others_are_still_searched():
    costs = surface(0)
    default = GRID[0]
    predicted_us = {candidate: cost for candidate, cost in list(costs.items())[:200] if cost}
    times = {}
    for candidate in search.explore(GRID, [default], times, predicted_us):
        times[candidate] = costs[candidate]
    ranked = sorted(predicted_us.keys() - {default}, key=predicted_us.get)
    num_ranked = len(ranked) // 4
    assert list(times)[: 1 + num_ranked] == [default, *ranked[:num_ranked]]
    others = list(times)[1 + num_ranked :]
    assert others and predicted_us.keys().isdisjoint(others)


@pytest.mark.parametrize("seed", range(5))
def test_a_search_in_batches_builds_a_quarter_of_the_grid_and_ends_near_its_best(seed):
    costs = surface(seed)
    times = {GRID[0]: costs[GRID[0]]}
    while batch := search.next_batch(GRID, times):
        times |= {candidate: costs[candidate] for candidate in batch}
    assert len(times) <= len(GRID) / 4
    assert min(filter(None, times.values())) <= 1.1 * min(filter(None, costs.values()))


@pytest.mark.parametrize(("time", "plain", "costly"), [(0.98, 0, 0), (0.95, 1, 0), (0.85, 1, 1)])
def test_a_winner_must_gain_more_if_it_needs_another_copy_of_the_weights(time, plain, costly):
    samples = [[1.0] * search.ROUNDS, [time] * search.ROUNDS]
    assert (search.winner(samples), search.winner(samples, [False, True])) == (plain, costly)
