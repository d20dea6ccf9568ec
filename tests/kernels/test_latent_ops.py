import random
from dataclasses import replace

import pytest
import torch

from tritium.kernels.attention.merge_states import merge_attention
from tritium.kernels.attention.op import attention
from tritium.kernels.catalog import ops
from tritium.kernels.mla.head_linear import head_linear
from tritium.kernels.mla.op import Mask, latent_attention, latent_sample
from tritium.kernels.mla.prefill import expanded_attention, expanded_sample
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.interpreter import interpret
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import INTERPRETER
from tritium.perf.check.ops import launches, on_poisoned_memory


def small(seed=0):
    return Inputs(torch.device("cpu"), torch.float32, full_size=False, seed=seed)


def triton(name="latent_attention", **config):
    return Binding(ops[name], replace(ops[name].implementations["triton"], default=lambda *_: config), INTERPRETER)


def assert_close(got, want):
    torch.testing.assert_close(got, want, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("seed", range(10))
def test_latent_attention_is_right_for_any_layout_mask_and_configuration(seed):
    rng, is_tree = random.Random(seed), seed % 3 == 2
    query_lens = [rng.randint(1 + is_tree, 6) if seed % 3 else 1 for _ in range(rng.randint(1, 2))]
    seq_lens = [length + rng.choice([6 * is_tree, 15, 16, 17, rng.randint(6, 60)]) for length in query_lens]
    shape = rng.choice([1, 3, 16, 20]), *rng.choice([(16, 16), (32, 24)]), rng.choice([1, 3, 16])
    ratio = 1 if is_tree else rng.choice([1, 4, 7])
    mask = Mask(rng.choice([0, 0, 2, 17, 33]), ratio, rng.choice([0, 0, 5, 20]), is_tree, rng.random() < 0.5)
    args = latent_sample(small(seed), query_lens, seq_lens, shape, rng.randint(0, 1), mask).args
    binding = triton(BLOCK_M=64 if seed % 2 else 16, BLOCK_N=16, programs=rng.choice([1, 8]))
    assert_close(on_poisoned_memory(lambda: binding(*args)), latent_attention(*args))


@pytest.mark.parametrize("mask", [Mask(9, sinks=True), Mask(3, tree=True)], ids=str)
def test_latent_attention_is_attention_with_one_key_head_that_is_its_own_value(mask):
    args = latent_sample(small(), [7, 7], [40, 13], (3, 24, 16, 4), 1, mask).args
    q, cache, *layout, _, _, window, _, _, tree, sinks = args
    expected = attention(q, cache[:, :, None], cache[:, :, None], *layout, window, 0.0, sinks, False, None, None, tree)
    assert_close(latent_attention(*args)[0], expected[..., :16])


def test_a_query_sees_the_entries_whose_last_token_it_has_reached():
    q, cache, page_ids, rows, *_ = args = latent_sample(small(), [14], [14], (2, 16, 16, 6), mask=Mask(ratio=4)).args
    out, lse = latent_attention(*args)
    entries = torch.stack([cache[page_ids[rows[0], end // 6], end % 6 // 4] for end in (3, 7, 11)])
    for position in range(14):
        seen = entries[: (position + 1) // 4]
        scores = q[position] @ seen.T / 4
        assert_close((out[position], lse[position]), (scores.softmax(-1) @ seen, scores.logsumexp(-1)))


def test_two_selections_merge_into_attention_over_both():
    args = latent_sample(small(), [5, 1], [5, 9], (2, 24, 16, 4), padding=1).args
    parts = [latent_attention(*args, 0, 1, torch.arange(first, 10, 2).int().repeat(7, 1)) for first in (0, 1)]
    assert_close(merge_attention(*parts[0], *parts[1]), latent_attention(*args))


@pytest.mark.parametrize("selected", [0, 20])
def test_decode_loads_each_entry_that_it_sees_once_and_no_other(selected):
    sample = latent_sample(small(), [1, 1], [70, 33], (4, 24, 16, 16), 1, Mask(selected=selected))
    launch = launches(triton(BLOCK_M=16, BLOCK_N=16, programs=8), sample)[0]
    seen = int(((sample.args[12] >= 0) & (sample.args[12] < sample.args[5][:, None])).sum()) if selected else 103
    assert interpret(launch).loaded["cache"] == seen * 24 * 4


@pytest.mark.parametrize(
    ("seq_lens", "programs"),
    [([20, 300, 1, 90], 12), ([1100], 40), ([2100], 70), ([40, 40, 40], 2)],
    ids=["uneven", "34 splits", "66 splits", "more requests than workers"],
)
def test_decode_is_right_however_the_lengths_share_out_the_workers(seq_lens, programs):
    args = latent_sample(small(), [1] * len(seq_lens), seq_lens, (1, 88, 80, 16), 1, Mask(sinks=True)).args
    binding = triton(BLOCK_M=16, BLOCK_N=16, programs=programs)
    assert_close(on_poisoned_memory(lambda: binding(*args)), latent_attention(*args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("gap", [-200, 50, 70, 200])
def test_wide_tiles_are_right_when_a_late_score_is_far_from_the_first_tile_s(dtype, gap):
    """A gap of 50 fits under the fixed shift, 70 does not, and 200 overflows float32."""
    make = Inputs(torch.device("cpu"), dtype, full_size=False)
    args = latent_sample(make, [1], [40], (64, 24, 16, 16), mask=Mask(sinks=True)).args
    q, cache, page_ids, rows = args[:4]
    q[..., -1] = 0
    q[0, 5, -1] = 24**0.5
    cache[page_ids[rows[0], 2], :2, -1] = gap
    got = triton(BLOCK_M=64, BLOCK_N=16, programs=1)(*args)
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(got, latent_attention(*args), atol=tolerance, rtol=tolerance)


def test_offsets_into_the_pool_of_latents_pass_2_to_the_31():
    pages = 2**31 // (16 * 32) + 4
    pool = torch.empty(pages, 16, 32, dtype=torch.float16)
    pool[-1] = torch.randn(16, 32)
    layout = [torch.tensor(each, dtype=torch.int32) for each in ([[pages - 1]], [0], [0, 1], [9])]
    args = torch.randn(1, 2, 32).half(), pool, *layout, True, 0.25, 16, 16
    got = triton(BLOCK_M=16, BLOCK_N=16, programs=1)(*args)
    torch.testing.assert_close(got, latent_attention(*args), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("seed", range(5))
def test_the_expanded_form_equals_the_absorbed_one_for_any_chunks(seed):
    rng = random.Random(seed)
    query_lens = [rng.choice([1, 16, rng.randint(2, 40)]) for _ in range(rng.randint(1, 3))]
    seq_lens = [length + rng.choice([0, 16, rng.randint(0, 50)]) for length in query_lens]
    first, chunk = rng.randrange(len(query_lens)), rng.choice([16, 23, 50])
    args = expanded_sample(small(seed), query_lens, seq_lens, (1, 8, 4, 12, 20, 3), chunk, first, seed % 2).args
    q, cos_sin, cache, weight, *layout, scale, interleaved, _, keys, _ = args
    absorbed = head_linear(q, weight[:, :8], cos_sin, interleaved, True)
    expected = head_linear(latent_attention(absorbed, cache, *layout, False, scale, 20, 3)[0], weight[:, 8:])
    expected[: sum(query_lens[:first])] = 0
    assert_close(expanded_attention(*args), expected)
    binding, bound = triton("expanded_attention", BLOCK_M=16, BLOCK_N=16), keys + 20 * (seed % 3 == 0)
    assert_close(on_poisoned_memory(lambda: binding(*args[:-2], bound, chunk)), expected)
