import json

import numpy as np
import pytest
import torch

from support import Bench, assert_oracle, fixed, prompt_of
from support.drafts import draft_at_random, save_twin
from support.latent import SIZES, save_deepseek
from support.ranks import assert_answers, ranked
from tritium import InputError
from tritium.kernels.mla import prefill as latent_expanded
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.launch import observe
from tritium.kernels.runtime.target import TARGETS
from tritium.models.layers.attention import mla as latent
from tritium.models.layers.attention.mla import Expansion, Latents
from tritium.perf.counters.latent import latent_counters

CHUNK = 24  # keys


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return save_deepseek(tmp_path_factory.mktemp("deepseek"))


@pytest.fixture
def merges(monkeypatch):
    """Chunks become short. The list grows whenever torch's path merges a chunk into those before it."""
    found, merge = [], latent_expanded.merge_attention
    monkeypatch.setitem(latent.CHUNK_BYTES, "cpu", CHUNK * 4 * (SIZES["qk_nope_head_dim"] + SIZES["v_head_dim"]) * 4)
    monkeypatch.setattr(latent_expanded, "merge_attention", lambda *args: found.append(len(args[0])) or merge(*args))
    return found


def assert_all(path, bench, prompts, count, **arguments):
    results = bench.run(prompts, fixed(count), **arguments)
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(path, prompt, result)
    return results


@pytest.mark.parametrize(
    ("version", "changes"),
    [
        (3, {}),
        (3, {"rope_interleave": False, "attention_bias": True, "rope_parameters": None}),
        (2, {"q_lora_rank": None, "attention_bias": True, "topk_method": "group_limited_greedy"}),
    ],
)
def test_deepseek_matches_transformers_under_chunks_retraction_and_hits(tmp_path, version, changes):
    path = save_deepseek(tmp_path, version, **changes)
    bench = Bench(path, chunked_prefill_size=32, max_total_tokens=104)
    assert_all(path, bench, [prompt_of(3, 1), prompt_of(70), prompt_of(19, 2)], 30, logprob_start_len=0)
    stats = bench.core.stats()
    assert stats["retractions"]
    assert {stats["kernels"][name] for name in ("expanded_attention", "latent_attention")} == {"native"}
    assert_all(path, bench, [prompt_of(70)], 1)
    (result,) = assert_all(path, bench, [prompt_of(68) + prompt_of(30, 3)], 3)
    assert result["meta_info"]["cached_tokens"] == 68


def test_torch_expands_a_long_prefix_in_chunks(deepseek, merges):
    bench = Bench(deepseek, kernel_backend="torch", chunked_prefill_size=32)
    assert_all(deepseek, bench, [prompt_of(70)], 1)
    merges.clear()
    (result,) = assert_all(deepseek, bench, [prompt_of(68) + prompt_of(30, 3)], 3)
    # In each layer 98 keys are five chunks, and the last two queries alone see the fifth.
    assert result["meta_info"]["cached_tokens"] == 68 and merges == [30, 30, 26, 2] * 2


def test_triton_kernels_absorb_in_graphs_and_expand_a_long_prefix_outside_them(deepseek, merges, monkeypatch):
    bench = Bench(deepseek, kernel_backend="triton", chunked_prefill_size=32, cuda_graph_max_bs=2)
    names = []
    with observe(lambda launch, _: names.append(launch.name)):
        assert_all(deepseek, bench, [prompt_of(30)], 2)
        assert "_latent_attention" in names and "_expanded_attention" not in names
        replays = bench.core.stats()["graph_replays"]
        monkeypatch.setattr(latent, "MIN_SAVING_WITHOUT_GRAPH", 1)
        _, result = assert_all(deepseek, bench, [prompt_of(29), prompt_of(28) + prompt_of(25, 1)], 2)
    stats = bench.core.stats()
    assert result["meta_info"]["cached_tokens"] == 28 and names.count("_expanded_attention") == 2 * 3
    assert replays >= 2 and stats["graph_replays"] > replays and not stats["compiles_after_start"]


@pytest.mark.parametrize("topk", [1, 3])
def test_drafts_are_verified_on_the_latents(deepseek, tmp_path, topk):
    drafts = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": save_twin(tmp_path, deepseek)}
    bench = draft_at_random(Bench(deepseek, chunked_prefill_size=40, speculative_eagle_topk=topk, **drafts))
    results = assert_all(deepseek, bench, [prompt_of(5, 1), prompt_of(90)], 16)
    assert "expanded_attention" in bench.core.stats()["kernels"]
    assert all(result["meta_info"]["spec_verify_ct"] < 15 for result in results)


def test_latents_come_back_from_the_host(deepseek):
    bench = Bench(deepseek, max_total_tokens=48, enable_hierarchical_cache=True, enable_kv_canary=True)
    results = [assert_all(deepseek, bench, [prompt_of(41, seed)], 3)[0] for seed in (0, 1, 0)]
    assert results[2]["meta_info"]["cached_tokens"] == 40


@pytest.mark.slow
def test_ranks_split_the_heads_and_overlap_two_halves(deepseek):
    with ranked(deepseek, tp_size=2, enable_two_batch_overlap=True) as engine:
        assert "expanded_attention" in assert_answers(engine, deepseek)["kernels"]


@pytest.mark.parametrize(
    ("query_lens", "seq_lens", "has_graph", "expected"),
    [
        ([1, 1, 4000], [900, 9, 4000], False, Expansion(2, 2, 4000)),
        ([40, 900], [90000, 50900], True, Expansion(1, 40, 50900)),
        ([1, 40], [9, 90000], False, None),
        ([500], [500], True, None),
    ],
)
def test_an_h100_expands_the_long_queries_of_a_step_if_that_is_worth_its_graph(
    query_lens, seq_lens, has_graph, expected
):
    kernels = Kernels(torch.device("cuda"), torch.bfloat16, target=TARGETS["sm_90"])
    group = Latents(128, 512, 64, 256, 1.0, False, kernels.dtype, False)
    assert group.hint(kernels, np.array(query_lens), np.array(seq_lens), has_graph) == expected


def test_deepseek_v3_keeps_a_latent_and_a_rotated_key_for_a_token_and_decode_reads_them_once():
    assert [metric.samples[0] for metric in latent_counters(TARGETS["sm_90"])] == [61 * (512 + 64) * 2, (512 + 64) * 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"num_key_value_heads": 2}, "num_key_value_heads=2"), ({"qk_rope_head_dim": 7}, "an even qk_rope_head_dim")],
)
def test_sizes_that_latent_attention_cannot_have_are_refused(deepseek, changes, message):
    with pytest.raises(InputError, match=message):
        Bench(deepseek, json_model_override_args=json.dumps(changes))
