"""Chunked attention, in which a query sees only the keys of its own chunk, in every implementation that has it."""

import random
from dataclasses import replace

import pytest
import torch

from tritium.kernels.attention.op import Variant, attention, attention_sample
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import INTERPRETER
from tritium.perf.check.ops import assert_matches, bound_call

CPU = torch.device("cpu")


def test_each_chunk_attends_as_a_sequence_of_its_own():
    make = Inputs(CPU, torch.float32, full_size=False)
    sample = attention_sample(make, [23], [23], (2, 2, 16, 1), variant=Variant(7, chunked=True))
    q, k_cache, v_cache, page_ids, rows, *_ = sample.args
    pages = page_ids[rows[0]]
    by_head = [tensor.transpose(0, 1) for tensor in (q, k_cache[pages, 0], v_cache[pages, 0])]
    chunks = zip(*(tensor.split(7, 1) for tensor in by_head), strict=True)
    expected = [torch.nn.functional.scaled_dot_product_attention(*chunk, is_causal=True) for chunk in chunks]
    torch.testing.assert_close(attention(*sample.args), torch.cat(expected, 1).transpose(0, 1))
    assert attention.cost(*sample.args).flops == 4 * (3 * 28 + 3) * 2 * 16


@pytest.mark.parametrize("seed", range(18))
def test_implementations_agree_on_below_and_above_a_chunk_edge(seed):
    rng = random.Random(seed)
    is_decode = seed % 3 == 0
    is_tree = seed % 3 == 1
    chunk = rng.choice([1, 5, 32, 33, 100, 270] if seed else [270])
    query_lens = [1, 1, 1] if is_decode else [9, 9] if is_tree else [1, rng.randint(2, 70)]
    seq_lens = [max(rng.randint(1, 2) * chunk + rng.choice([-1, 0, 1, 4, 70]), length) for length in query_lens]
    variant = Variant(chunk, sinks=rng.random() < 0.3, tree=is_tree, fp8=rng.random() < 0.3, chunked=True)
    layout = query_lens, seq_lens, (5, 1, 16, rng.choice([1, 3, 16])), rng.randint(0, 2), variant
    config = {"BLOCK_M": rng.choice([16, 64]), "BLOCK_N": 32, "programs": rng.choice([1, 5, 40])}

    implementations = [replace(attention.implementations["triton"], default=lambda *_: config)]
    implementations.append(attention.implementations["torch"])
    if Kernels(CPU, torch.float32).is_native:
        implementations.append(attention.implementations["native"])
    for implementation in implementations:
        sample = attention_sample(Inputs(CPU, torch.float32, full_size=False, seed=seed), *layout)
        result = bound_call(Binding(attention, implementation, INTERPRETER), sample)()
        assert_matches(attention, torch.float32, result, sample, sample)


def test_other_implementations_decline_chunks():
    takers = {name for name, other in attention.implementations.items() if not other.lacks(("window", "chunked"))}
    assert takers == {"triton", "torch", "native"}
