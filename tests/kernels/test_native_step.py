"""The CPU's C++ kernels around the layers, the barrier between kernels, and huge pages."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from native_builds import TESTED_SETS, force_instructions

from support import Bench, fixed, prompt_of
from tritium.batch.tables import Shape
from tritium.kernels.catalog import ops
from tritium.kernels.native import huge_pages, library
from tritium.kernels.native.library import Library
from tritium.kernels.sampling import op as sampling

CPU = torch.device("cpu")
MIB = 1 << 20
pytestmark = pytest.mark.skipif(bool(library.unsupported(CPU, torch.float32)), reason="no native kernels here")
needs_huge_pages = pytest.mark.skipif(not huge_pages.has_huge_pages(), reason="no huge pages here")


def native(name):
    return ops[name].implementations["native"].function


def random_requests(seed, count, vocab, dtype):
    """Return the sampler's arguments for requests with every mix of options, on peaked, flat and masked logits."""
    rng = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(count, vocab, generator=generator)
    ints = torch.randint(-(2**31), 2**31, (count, 8), generator=generator, dtype=torch.int32)
    floats = torch.rand(count, 8, generator=generator)
    for row in range(count):
        logits[row] *= rng.choice([0.1, 2, 4, 30])
        logits[row, torch.rand(vocab, generator=generator) < rng.choice([0, 0, 0.5, 0.998])] = -torch.inf
        ints[row, sampling.TOP_K] = rng.choice([0, 0, 1, 20, 300, vocab])
        ints[row, sampling.PROMPT_LEN] = 2
        ints[row, sampling.MIN_NEW_TOKENS] = rng.choice([0, 9])
        ints[row, sampling.ADJUSTED] = rng.random() < 0.3
        floats[row, sampling.TEMPERATURE] = rng.choice([0, 0.01, 0.7, 1, 1, 3])
        floats[row, sampling.TOP_P] = rng.choice([1, 1, 0.3, 0.9, 0.99])
        floats[row, sampling.MIN_P] = rng.choice([0, 0, 0.05])
        floats[row, sampling.REPETITION] = 1.3
    rows = torch.randperm(count, generator=generator, dtype=torch.int32)
    lengths = torch.randint(2, 8, (count,), generator=generator, dtype=torch.int32)
    tokens = torch.zeros(count, 8, dtype=torch.int32)
    history = torch.randint(12, (count, vocab), generator=generator, dtype=torch.int32)
    bias = torch.randn(count, vocab, generator=generator)
    return logits.to(dtype), rows, lengths, tokens, ints, floats, history, bias


@pytest.mark.parametrize("instructions", TESTED_SETS, ids=lambda instructions: instructions.name)
@pytest.mark.parametrize(("vocab", "dtype"), [(1003, torch.float32), (2048, torch.bfloat16), (5, torch.float16)])
def test_the_sampler_draws_the_references_tokens(monkeypatch, instructions, vocab, dtype):
    force_instructions(monkeypatch, instructions)
    got = random_requests(vocab, 200, vocab, dtype)
    expected = [tensor.clone() for tensor in got]
    assert native("sample")(*got).tolist() == sampling.sample(*expected).tolist()
    assert all(map(torch.equal, got, expected))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_gathered_rows_keep_their_values_whatever_the_tables_dtype_and_strides(stored):
    table = torch.randn(9, 50, generator=torch.Generator().manual_seed(0)).to(stored)
    index = torch.tensor([8, 3, -1, 3, 0, 3], dtype=torch.int32)[::2]
    for view in table[1:, 3:20].repeat(2, 1), table[:, 3:20], table[:, 0:34:2]:
        for args in (view, index, torch.ones(3, 17)), (view, index.abs(), None):
            torch.testing.assert_close(native("gather_rows")(*args), ops["gather_rows"](*args), atol=0, rtol=0)


@pytest.mark.parametrize("stray", [-1, 4])
def test_an_index_outside_the_table_is_refused(stray):
    with pytest.raises(IndexError, match="out of range for a table of 4 rows"):
        native("gather_rows")(torch.ones(4, 8), torch.tensor([0, stray], dtype=torch.int32), None)


def test_a_decode_step_runs_in_the_library_from_its_packet_to_its_token(tiny):
    bench = Bench(tiny)
    bench.run([prompt_of(9)], fixed(12))
    assert set(bench.core.runner.kernels.chosen().values()) == {"native"}
    assert bench.core.runner.graphs[Shape(1, 1, uniform=True)].single_call


def test_threads_that_share_one_core_still_meet_after_each_kernel(monkeypatch):
    """Each kernel of a chain reads what all threads wrote in the one before."""
    table = torch.arange(64.0)[:, None].repeat(1, 8)
    shift = (torch.arange(64, dtype=torch.int32) + 17) % 64
    launches = []
    built = library.loaded(torch.float32)
    with monkeypatch.context() as patch:
        patch.setattr(Library, "run", lambda _, words, *rest: launches.append(words))
        results = [table]
        for _ in range(100):
            results.append(native("gather_rows")(results[-1], shift, None))

    def run_on_one_core():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # only this thread's, and that of those it starts
        words = b"".join(launches)
        built.loaded.run(words, len(words), 4)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(run_on_one_core).result()
    assert torch.equal(results[-1], table.roll(-17 * 100, 0))


def mapping_of(address):
    """Return the fields that Linux reports for the mapping that holds an address."""
    fields = None
    for line in Path("/proc/self/smaps").read_text().splitlines():
        name, _, value = line.partition(" ")
        if name.endswith(":"):
            if fields is not None:
                fields[name[:-1]] = value.split()
        elif fields is not None:
            break
        else:
            start, stop = (int(bound, 16) for bound in name.split("-"))
            fields = {} if start <= address < stop else None
    return fields


@needs_huge_pages
def test_a_pool_on_huge_pages_takes_no_memory_until_it_is_written():
    pool = huge_pages.empty_on_huge_pages(512 * MIB, dtype=torch.uint8)
    middle = pool.data_ptr() + 256 * MIB
    assert "hg" in mapping_of(middle)["VmFlags"]
    assert int(mapping_of(middle)["Rss"][0]) <= 4096  # in KiB


def test_only_the_pages_that_tensors_mostly_fill_are_moved(monkeypatch):
    moved = []
    advise = huge_pages._advise
    monkeypatch.setattr(huge_pages, "_advise", lambda page, *rest: moved.append(page) or advise(page, *rest))
    weight = torch.arange(2 * MIB, dtype=torch.int32)
    huge_pages.move_to_huge_pages([weight, weight[5:], torch.ones(100), torch.ones(9, device="meta")])
    assert len(moved) in (3, 4)
    assert torch.equal(weight, torch.arange(2 * MIB, dtype=torch.int32))
