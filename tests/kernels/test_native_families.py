"""The C++ kernels of routers, latent attention and recurrences: at odd sizes, in both dtypes, and bit for bit."""

import random

import pytest
import torch
from native_builds import TESTED_SETS, force_instructions

from tritium.kernels.catalog import ops
from tritium.kernels.mla.op import Mask, latent_sample
from tritium.kernels.mla.prefill import expanded_sample
from tritium.kernels.moe.router import SCORES, Rule
from tritium.kernels.native import library
from tritium.kernels.recurrent.convolution import convolution_sample
from tritium.kernels.recurrent.op import Heads, recurrence_sample
from tritium.kernels.recurrent.states import SampleBatch
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.registry import Inputs, Sample
from tritium.kernels.runtime.target import INTERPRETER
from tritium.perf.check.ops import assert_matches, bound_call, on_poisoned_memory

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(bool(library.unsupported(CPU, torch.float32)), reason="no native kernels here")


@pytest.fixture(params=TESTED_SETS, ids=lambda instructions: instructions.name)
def instructions(request, monkeypatch):
    force_instructions(monkeypatch, request.param)


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request, instructions):
    return request.param


def native(name, *args):
    op = ops[name]
    return Binding(op, op.implementations["native"], INTERPRETER)(*args)


def random_states(rng):
    kind = rng.choice(["decode", "ragged", "ragged", "chain", "tree", "commit"])
    num_requests = rng.randint(1, 4)
    query_lens = [1 if kind == "decode" else rng.randint(2, 9)] * num_requests
    if kind == "ragged":
        query_lens = [rng.choice([1, 2, 3, 20]) for _ in range(num_requests)]
    prefix_lens = [0, 1, 4, 7] if kind in ("decode", "ragged") else [1, 4, 7]
    seq_lens = [query_len + rng.choice(prefix_lens) for query_len in query_lens]
    return SampleBatch(kind, query_lens, seq_lens, rng.choice([1, 4, 16]), rng.randint(0, 2))


def random_recurrence(make, rng):
    key_heads = rng.randint(1, 2)
    delta = rng.random() < 0.7
    sizes = key_heads * rng.randint(1, 3), key_heads, rng.choice([3, 16, 21, 48]), rng.choice([1, 8, 19])
    return recurrence_sample(make, random_states(rng), Heads(*sizes, delta, delta and rng.random() < 0.5))


def random_convolution(make, rng):
    sizes = rng.choice([2, 4, 10]), rng.choice([1, 21, 1100])
    return convolution_sample(make, random_states(rng), *sizes, rng.random() < 0.5, rng.random() < 0.5)


def random_lengths(rng):
    query_lens = [rng.choice([1, 1, 3, 18, 53]) for _ in range(rng.randint(1, 3))]
    return query_lens, [query_len + rng.choice([0, 1, 47, 48, 100]) for query_len in query_lens]


def random_latent_attention(make, rng):
    query_lens, seq_lens = random_lengths(rng)
    has_tree = rng.random() < 0.3
    if has_tree:
        query_lens = [5] * len(seq_lens)
        seq_lens = [seq_len + 6 for seq_len in seq_lens]
    ratio = 1 if has_tree else rng.choice([1, 1, 4])
    sinks, fp8 = rng.random() < 0.3, rng.random() < 0.3
    mask = Mask(rng.choice([0, 0, 3, 60]), ratio, rng.choice([0, 0, 60]), has_tree, sinks, fp8)
    width, value_width = rng.choice([(7, 3), (64, 48), (80, 77)])
    shape = rng.choice([1, 4, 7, 21]), width, value_width, rng.choice([3, 16])
    return latent_sample(make, query_lens, seq_lens, shape, rng.randint(0, 2), mask)


def random_expanded_attention(make, rng):
    query_lens, seq_lens = random_lengths(rng)
    shape = rng.choice([(1, 3, 2, 5, 7, 1), (2, 40, 8, 56, 32, 16), (3, 16, 6, 77, 20, 3)])
    first = rng.randrange(len(query_lens))
    interleaved, fp8 = rng.random() < 0.5, rng.random() < 0.3
    return expanded_sample(make, query_lens, seq_lens, shape, 64, first, rng.randint(0, 2), interleaved, fp8)


def random_head_linear(make, rng):
    tokens, heads, rope = rng.choice([1, 6, 37]), rng.randint(1, 3), rng.choice([0, 2, 10])
    inputs, outputs = rng.choice([1, 13, 64]), rng.choice([1, 50, 101])
    transposed = rng.random() < 0.5
    rows, columns = (inputs, outputs) if transposed else (outputs, inputs)
    weight = (make.normal(heads, rows + 3, columns) * inputs**-0.5)[:, 3:]
    x = make.normal(tokens, heads + 1, inputs + rope)[:, 1:]
    cos_sin = make.normal(tokens, rope, dtype=torch.float32).cos() if rope else None
    return Sample("strided", (x, weight, cos_sin, rng.random() < 0.5, transposed))


def random_routing(make, rng):
    """The logits have many ties, and may be float32 in a narrower model."""
    tokens, experts, top_k = rng.choice([1, 40]), rng.choice([8, 20, 132]), rng.randint(1, 4)
    groups = rng.choice([(1, 1, 1), (2, 1, 2), (4, 2, 1)])
    correction = make.normal(experts, dtype=torch.float32) / 8 if rng.random() < 0.5 else None
    rule = Rule(rng.choice(list(SCORES)), 1.5, *groups, rng.choice([0, 3]), rng.randint(0, 2), correction)
    logits = make.normal(tokens, experts + rng.randint(0, 1), dtype=rng.choice([make.dtype, torch.float32]))
    counts = make.below(9, experts).long(), make.below(9, tokens + 1, top_k)
    return Sample(str(rule), ((logits * 4).round() / 2, make.below(9, tokens) - 1, *counts, rng.random() < 0.5, *rule))


RANDOM_SAMPLES = {
    "recurrence": random_recurrence,
    "causal_convolution": random_convolution,
    "latent_attention": random_latent_attention,
    "expanded_attention": random_expanded_attention,
    "head_linear": random_head_linear,
    "route_experts": random_routing,
}


def assert_native_matches(op, dtype, sample, same):
    got = on_poisoned_memory(bound_call(Binding(op, op.implementations["native"], INTERPRETER), sample))
    assert_matches(op, dtype, got, sample, same)


@pytest.mark.parametrize("name", RANDOM_SAMPLES)
def test_any_sizes_and_variants_match_the_reference(dtype, name):
    for seed in range(16):
        sample, same = (RANDOM_SAMPLES[name](Inputs(CPU, dtype, False, seed), random.Random(seed)) for _ in range(2))
        assert_native_matches(ops[name], dtype, sample, same)


@pytest.mark.parametrize("name", ["latent_cache", "gated_rms_norm", "group_by_expert"])
def test_the_other_ops_match_on_their_samples(dtype, name):
    op = ops[name]
    for sample, same in zip(*(op.samples(Inputs(CPU, dtype, False)) for _ in range(2)), strict=True):
        assert_native_matches(op, dtype, sample, same)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("heads", [Heads(2, 1, 16, 9, True), Heads(2, 2, 16, 9, True, True), Heads(2, 1, 5, 8, False)])
def test_a_recurrent_layer_gives_the_same_bits_whatever_its_chunks(dtype, heads):
    make = Inputs(CPU, dtype, False)
    sample = recurrence_sample(make, SampleBatch("ragged", [30], [30], 4, 0), heads)
    steps, betas, *constants = sample.args[3:10]
    channels = sum(heads.widths)
    x, weight = make.normal(30, channels), make.normal(4, channels)

    def run(*ends):
        tails = torch.zeros(8, 3, channels, dtype=dtype)
        states = torch.zeros(8, heads.count, heads.value_dim, heads.key_dim)
        outputs = []
        for start, end in zip((0, *ends), ends, strict=False):
            layout = ints(range(8)), ints(0), ints(0, end - start), ints(end), False, 4, True, None, None
            qkv = native("causal_convolution", x[start:end], weight, None, tails, *layout).split(heads.widths, 1)
            gates = steps[start:end], None if betas is None else betas[start:end]
            outputs.append(native("recurrence", *qkv, *gates, *constants, states, *layout))
        return torch.cat(outputs), tails[-2:], states[-2:]

    torch.testing.assert_close(run(1, 2, 8, 9, 27, 28, 29, 30), run(30), atol=0, rtol=0)


def test_absorbed_attention_gives_a_token_the_same_bits_alone_as_in_a_prefill(dtype):
    make = Inputs(CPU, dtype, False)
    _, cache, page_ids, rows, *_ = latent_sample(make, [70], [120], (7, 48, 32, 16)).args
    x, up, down = make.normal(70, 7, 16), make.normal(7, 16, 48) / 4, make.normal(7, 10, 32)

    def attend(start, end):
        q = native("head_linear", x[start:end], up, None, False, True)
        layout = page_ids, rows, ints(0, end - start), ints(50 + end), False
        out, _ = native("latent_attention", q, cache, *layout, 0.2, 32, 16)
        return native("head_linear", out, down)

    assert torch.equal(torch.cat([attend(token, token + 1) for token in range(70)]), attend(0, 70))


def test_a_router_ranks_infinite_and_missing_logits_as_the_reference_does():
    logits = torch.tensor([[torch.nan, -torch.inf, 1, torch.inf, -1e30, torch.nan]])
    for score in SCORES:
        args = logits, ints(0), torch.zeros(6, dtype=torch.int64), torch.zeros(1, 6, dtype=torch.int32), False, score
        torch.testing.assert_close(native("route_experts", *args), ops["route_experts"](*args), equal_nan=True)


@pytest.mark.parametrize("name", [*RANDOM_SAMPLES, "latent_cache", "gated_rms_norm"])
def test_an_input_that_is_too_narrow_is_refused(name):
    first, *others = next(ops[name].samples(Inputs(CPU, torch.float32, False))).args
    with pytest.raises(ValueError, match=r"must be|cannot|no whole number"):
        native(name, first[..., :1], *others)
