import random
from dataclasses import replace

import pytest
import torch

from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import INTERPRETER
from tritium.kernels.sparse import indexer_triton as indexing_triton
from tritium.kernels.sparse.indexer import select_entries, selection_sample
from tritium.perf.check.ops import launches


def small(seed=0):
    return Inputs(torch.device("cpu"), torch.float32, full_size=False, seed=seed)


def triton(programs):
    config = {"programs": programs, "lanes": 64, "BLOCK_N": 128}
    implementation = replace(select_entries.implementations["triton"], default=lambda *_: config)
    return Binding(select_entries, implementation, INTERPRETER)


def by_sorting(q, weights, cache, page_ids, rows, starts, seq_lens, uniform, count, page_size, ratio):
    out = torch.full((len(q), count), -1, dtype=torch.int32)
    for row, length, start, stop in zip(rows, seq_lens, starts, starts[1:], strict=False):
        for token in range(start, stop):
            ends = torch.arange(length - (stop - token) + 1)[ratio - 1 :: ratio]
            keys = cache[page_ids[row, ends // page_size], ends % page_size // ratio]
            best = ((keys @ q[token].T).relu() @ weights[token]).argsort(descending=True, stable=True)[:count]
            out[token, : len(best)] = best.sort().values
    return out


@pytest.mark.parametrize("seed", range(4))
def test_the_selection_is_that_of_a_stable_sort(seed, monkeypatch):
    rng = random.Random(seed)
    query_lens = [rng.randint(1, 4) if seed % 3 else 1 for _ in range(rng.randint(1, 2))]
    seq_lens = [length + rng.choice([0, 7, 33, rng.randint(0, 600)]) for length in query_lens]
    shape = rng.choice([1, 3, 20]), 16, rng.choice([1, 8, 40]), rng.choice([1, 3, 16]), rng.choice([1, 1, 4])
    args = selection_sample(small(seed), query_lens, seq_lens, shape, rng.randint(0, 1), rng.choice([1, 8])).args
    monkeypatch.setattr(indexing_triton, "SCRATCH_SCORES", rng.choice([1, 1 << 20]))
    expected = by_sorting(*args)
    assert select_entries(*args).equal(expected)
    assert triton(rng.choice([1, 12 * len(args[0])]))(*args).equal(expected)


def test_scores_that_are_not_numbers_still_select_entries_that_exist():
    args = selection_sample(small(), [2], [40], (2, 16, 6, 4, 1)).args
    args[1][0], args[1][1] = torch.nan, -torch.inf
    for selected in select_entries(*args), triton(1)(*args):
        assert (selected.diff() > 0).all()
        assert 0 <= selected.min() <= selected.max() < 40


def test_a_large_prefill_has_a_bounded_scratch():
    q, weights, cache = (torch.empty(each, device="meta") for each in ((8192, 64, 128), (8192, 64), (9, 64, 128)))
    layout = (torch.empty(each, dtype=torch.int32, device="meta") for each in ((2, 2**14), 1, 2, 1))
    sample = selection_sample(small(), [1], [1], (1, 16, 1, 1, 1))._replace(
        args=(q, weights, cache, *layout, False, 2048, 64, 1)
    )
    scratches = {each.args[7].nbytes for each in launches(triton(528), sample) if each.name == "_score_entries"}
    assert scratches == {256 << 20}
