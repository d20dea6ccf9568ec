"""The CPU's attention and cache write, in both dtypes and at both vector widths."""

import random

import pytest
import torch
from native_builds import TESTED_SETS, force_instructions

from tritium.kernels.attention.op import Variant, attention, attention_sample
from tritium.kernels.layers.rotary import rotary_cache
from tritium.kernels.native import library
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import INTERPRETER
from tritium.perf.check.ops import assert_matches, bound_call, on_poisoned_memory

CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.bfloat16]
pytestmark = pytest.mark.skipif(bool(library.unsupported(CPU, torch.float32)), reason="no native kernels here")


@pytest.fixture(params=TESTED_SETS, ids=lambda instructions: instructions.name, autouse=True)
def instructions(request, monkeypatch):
    force_instructions(monkeypatch, request.param)


def run(op, sample):
    return on_poisoned_memory(bound_call(Binding(op, op.implementations["native"], INTERPRETER), sample))


@pytest.mark.parametrize("op", [attention, rotary_cache], ids=lambda op: op.name)
def test_the_samples_in_bfloat16(op):
    samples, copies = (op.samples(Inputs(CPU, torch.bfloat16, False)) for _ in range(2))
    for sample, copy in zip(samples, copies, strict=True):
        assert_matches(op, torch.bfloat16, run(op, sample), sample, copy)


@pytest.mark.parametrize("seed", range(25))
def test_attention_for_any_layout(seed):
    rng = random.Random(seed)
    dtype = torch.bfloat16 if seed % 3 == 0 else torch.float32
    query_lens = [rng.choice([1, 1, 1, rng.randint(2, 70)]) for _ in range(rng.randint(1, 30))]
    seq_lens = [length + rng.choice([0, 63, 64, 65, rng.randint(20, 200), 200]) for length in query_lens]
    kv_heads = rng.randint(1, 3)
    heads = kv_heads * rng.choice([1, 3, 4, 7, 50])
    shape = heads, kv_heads, rng.choice([2, 40, 64, 80]), rng.choice([1, 3, 16, 64])
    window = rng.choice([0, 0, 0, 1, 33, 70])
    sinks, two_way, ahead, bias, fp8 = (rng.random() < 0.25 for _ in range(5))
    variant = Variant(window, rng.choice([0.0, 0.0, 50.0]), sinks, two_way and not window, ahead, bias, fp8=fp8)
    padding = rng.randint(0, 2)
    shared = rng.choice([0, 64, 150])
    sample = attention_sample(Inputs(CPU, dtype, False, seed), query_lens, seq_lens, shape, padding, variant, shared)
    assert_matches(attention, dtype, run(attention, sample), sample, sample)


def test_a_group_may_have_more_heads_than_a_work_item_has_rows():
    sample = attention_sample(Inputs(CPU, torch.float32, False), [1, 3], [70, 9], (2 * 101, 2, 16, 16))
    assert_matches(attention, torch.float32, run(attention, sample), sample, sample)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "variant"),
    [
        ((9, 3, 64, 16), Variant()),
        ((3, 3, 96, 16), Variant()),
        ((4, 1, 32, 16), Variant()),
        ((2, 1, 40, 1), Variant(fp8=True)),
        ((4, 2, 32, 3), Variant(window=70, soft_cap=30.0, sinks=True, bias=True)),
    ],
    ids=str,
)
def test_a_token_has_the_same_bits_in_a_batch_as_when_it_decodes_alone(dtype, shape, variant):
    query_lens = [1, 1, 35, 1, 6, 20]
    seq_lens = [140, 200, 210, 129, 150, 20]
    sample = attention_sample(Inputs(CPU, dtype, False), query_lens, seq_lens, shape, 0, variant, shared=130)
    q, k_cache, v_cache, page_ids, rows, query_starts, _, _, *rest = sample.args
    function = attention.implementations["native"].function
    together = function(*sample.args)

    one_query = torch.tensor([0, 1], dtype=torch.int32)
    for request, (query_len, seq_len) in enumerate(zip(query_lens, seq_lens, strict=True)):
        for place in range(query_len):
            token = int(query_starts[request]) + place
            length = torch.tensor([seq_len - query_len + place + 1], dtype=torch.int32)
            step = page_ids, rows[request : request + 1], one_query, length, True
            alone = function(q[token : token + 1], k_cache, v_cache, *step, *rest)
            assert torch.equal(alone[0].view(torch.uint8), together[token].view(torch.uint8)), (request, place)


def test_scores_far_apart_give_the_highest_keys_value():
    sample = attention_sample(Inputs(CPU, torch.float32, False), [1], [200], (1, 1, 16, 16))
    q, *rest = sample.args
    sample = sample._replace(args=(q * 1e4, *rest))
    assert torch.equal(run(attention, sample), attention(*sample.args))


def test_a_cache_of_another_dtype_is_refused():
    q, *rest = attention_sample(Inputs(CPU, torch.bfloat16, False), [1], [5], (1, 1, 16, 16)).args
    with pytest.raises(ValueError, match=r"KV cache of torch\.bfloat16"):
        attention.implementations["native"].function(q.float(), *rest)
