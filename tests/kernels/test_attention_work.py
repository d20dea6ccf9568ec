"""How attention's Triton kernels share out their work, and that the results do not depend on it."""

import random
from dataclasses import replace

import pytest
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tritium.compiler.prediction.analysis import analyse
from tritium.kernels.attention.op import PLAIN, Variant, attention, attention_sample
from tritium.kernels.attention.triton_kernels import launch_attention
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import INTERPRETER, TARGETS
from tritium.perf.check.ops import assert_matches, bound_call, launches

CPU = torch.device("cpu")
LLAMA_SHAPE = (32, 8, 128, 16)


def configured(name="triton", **config):
    implementation = replace(attention.implementations[name], default=lambda *_: config)
    return Binding(attention, implementation, INTERPRETER)


def launches_on_an_h100(query_lens, seq_lens, variant=PLAIN):
    make = Inputs(CPU, torch.bfloat16, full_size=True, shapes_only=True)
    sample = attention_sample(make, query_lens, seq_lens, LLAMA_SHAPE, variant=variant)
    return launches(Binding(attention, attention.implementations["triton"], TARGETS["sm_90"]), sample)


@pytest.mark.parametrize(
    "seq_lens",
    [[1024] * 63 + [65536], [30000, *range(1, 2000, 10)], [2032] * 64],
    ids=["one long", "every length", "even"],
)
def test_the_busiest_program_of_a_decode_step_has_little_more_than_the_mean(seq_lens):
    """The trips are counted by following the built kernel's own index arithmetic."""
    launch = launches_on_an_h100([1] * len(seq_lens), seq_lens)[0]
    trips = analyse(launch).inner_loop.passes
    tiles = sum(-(-seq_len // launch.constants["BLOCK_N"]) for seq_len in seq_lens)
    assert trips.sum() == pytest.approx(8 * tiles)
    assert trips.max() <= 1.15 * trips.mean()


def test_the_grids_of_a_decode_step_do_not_depend_on_its_lengths():
    even = launches_on_an_h100([1] * 20, [4096] * 20)
    uneven = launches_on_an_h100([1] * 20, [1] * 19 + [4096])
    assert [(launch.grid, launch.variant()) for launch in even] == [
        (launch.grid, launch.variant()) for launch in uneven
    ]


def test_decoding_in_a_short_window_takes_one_launch():
    assert len(launches_on_an_h100([1], [4096], Variant(window=128))) == 1


@pytest.mark.parametrize("seed", range(10))
def test_decoding_is_right_wherever_the_shares_cut_the_requests(seed):
    rng = random.Random(seed)
    seq_lens = [rng.choice([1, 31, 32, 33, 64, rng.randint(1, 400)]) for _ in range(rng.randint(1, 7))]
    sinks, bias, fp8 = (rng.random() < 0.4 for _ in range(3))
    variant = Variant(rng.choice([0, 0, 290]), rng.choice([0.0, 2.0]), sinks, bias=bias, fp8=fp8)
    shape = (rng.choice([1, 3]), 1, rng.choice([16, 24]), rng.choice([1, 3, 16]))
    make = Inputs(CPU, torch.float32, full_size=False, seed=seed)
    sample = attention_sample(make, [1] * len(seq_lens), seq_lens, shape, rng.randint(0, 2), variant)
    binding = configured(BLOCK_M=16, BLOCK_N=32, programs=rng.choice([2, 3, 5, 16]))
    assert_matches(attention, torch.float32, bound_call(binding, sample)(), sample, sample)


def test_a_request_with_more_parts_than_the_merge_reads_at_a_time():
    sample = attention_sample(Inputs(CPU, torch.float32, full_size=False), [1], [34 * 16], (1, 1, 16, 16))
    binding = configured(BLOCK_M=16, BLOCK_N=16, programs=40)
    assert_matches(attention, torch.float32, bound_call(binding, sample)(), sample, sample)


@pytest.mark.parametrize("factor", [0.0, 2.0**-40, 2.0**40])
def test_queries_beyond_the_range_of_float16_multiply_an_fp8_cache(factor):
    make = Inputs(CPU, torch.bfloat16, full_size=False)
    sample = attention_sample(make, [1], [50], (2, 1, 16, 16), variant=Variant(fp8=True))
    q, *step, scale = sample.args[:9]
    sample = sample._replace(args=(q * factor, *step, scale / (factor or 1), *sample.args[9:]))
    binding = configured(BLOCK_M=16, BLOCK_N=32, programs=2)
    assert_matches(attention, torch.bfloat16, bound_call(binding, sample)(), sample, sample)


@pytest.mark.parametrize("variant", [Variant(), Variant(200, 2.0, sinks=True, bias=True)], ids=["plain", "window"])
def test_overlapping_the_softmax_with_a_product_changes_no_bit(variant):
    """Tiles of 128 rows overlap them, and tiles of 64 rows do not."""
    sample = attention_sample(Inputs(CPU, torch.float32, full_size=False), [20, 5], [270, 5], (2, 1, 16, 4), 1, variant)
    plain, overlapped = (bound_call(configured(BLOCK_M=rows, BLOCK_N=32, programs=1), sample)() for rows in (64, 128))
    assert_matches(attention, torch.float32, overlapped, sample, sample)
    assert overlapped.equal(plain)


@pytest.mark.parametrize("page_size", [1, 3, 16, 48, 64])
def test_tma_fetches_the_tiles_of_consecutive_pages_of_any_size(page_size):
    """The first six tiles get consecutive pages, and only the descriptors have their values."""
    sample = attention_sample(Inputs(CPU, torch.float32, full_size=False), [3], [330], (2, 1, 16, page_size))
    _, k_cache, v_cache, page_ids, rows = sample.args[:5]
    leading_pages = page_ids[rows[0], : 200 // page_size].tolist()
    old_ids = torch.tensor(leading_pages + [page for page in range(len(k_cache)) if page not in leading_pages][::-1])
    k_cache.copy_(k_cache[old_ids])
    v_cache.copy_(v_cache[old_ids])
    page_ids.copy_(old_ids.argsort()[page_ids])

    caches = []
    descriptors = []
    for cache in k_cache, v_cache:  # pointers reach the first copy, and descriptors the second
        copies = torch.stack([cache, cache])
        copies[0].view(-1, 16)[:192] = torch.nan
        caches.append(copies.flatten(0, 1))
        descriptors.append(TensorDescriptor.from_tensor(copies[1].view(-1, 16), [32, 16]))
    config = {"BLOCK_M": 128, "BLOCK_N": 32, "programs": 1}
    k_tiles, v_tiles = descriptors
    out = launch_attention(sample.args[0], *caches, *sample.args[3:], config, k_tiles=k_tiles, v_tiles=v_tiles)
    torch.testing.assert_close(out, attention(*sample.args))
