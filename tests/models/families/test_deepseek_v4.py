"""Hyper-connections and compressed attention, under everything that the scheduler does."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import Bench, assert_oracle, fixed, prompt_of, reference
from support.drafts import draft_at_random
from support.ranks import ranked
from support.v4 import TOP_K, save_v4


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return save_v4(tmp_path_factory.mktemp("v4"))


def assert_answers(bench, path, prompts, count, **arguments):
    results = bench.run(prompts, fixed(count), **arguments)
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result["output_ids"]) == count
        assert_oracle(path, prompt, result)
    return [result["meta_info"] for result in results]


@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_chunks_retraction_and_hits_inside_a_group_match_transformers(v4, page_size):
    bench = Bench(v4, page_size=page_size, chunked_prefill_size=13, max_total_tokens=128)
    prompts = [prompt_of(53), prompt_of(2, 1), prompt_of(30, 2)]
    assert_answers(bench, v4, prompts, 35, logprob_start_len=0)
    assert bench.core.stats()["retractions"]
    # These arrive together, so the second reads rows that the same step writes.
    bench, shared = Bench(v4, page_size=page_size), prompt_of(33, 3)
    for prompts in [[*shared, 1, 2], [*shared, 3]], [shared + prompt_of(9)]:
        assert assert_answers(bench, v4, prompts, 9)[-1]["cached_tokens"] == 33 // page_size * page_size


def test_the_indexer_reports_transformers_choice_among_more_entries_than_it_takes(v4):
    prompt, chosen = prompt_of(41), []
    indexer = reference(v4).model.layers[2].self_attn.compressor.indexer
    with indexer.register_forward_hook(lambda _, __, out: chosen.append(out[0])):
        (meta,) = assert_answers(Bench(v4, chunked_prefill_size=16), v4, [prompt], 6, return_indexer_topk=True)
    got = torch.as_tensor(meta["indexer_topk"])
    assert got.shape == (46, 1, TOP_K) and got.max() > 2 * TOP_K
    assert torch.equal(got[:, 0].sort().values, chosen[0][:46].sort().values)


def test_triton_kernels_under_graphs(v4):
    bench = Bench(v4, kernel_backend="triton", chunked_prefill_size=14, max_running_requests=2, cuda_graph_max_bs=2)
    assert_answers(bench, v4, [prompt_of(18)], 3, logprob_start_len=0)
    stats = bench.core.stats()
    assert stats["graph_replays"] >= 4 and not stats["compiles_after_start"]
    assert {stats["kernels"][name] for name in ("mix_streams", "compress_rows", "select_entries")} == {"triton"}


def test_rejected_drafts_leave_no_entry_behind(v4, tmp_path):
    twin = save_v4(tmp_path, routed_scaling_factor=1.0)
    options = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": twin, "speculative_num_steps": 5}
    metas = assert_answers(draft_at_random(Bench(v4, page_size=3, **options)), v4, [prompt_of(9), prompt_of(22, 1)], 40)
    assert all(0 < meta["spec_accept_token_num"] < meta["spec_draft_token_num"] for meta in metas)


def test_all_its_caches_come_back_from_the_host(v4):
    bench = Bench(v4, enable_hierarchical_cache=True, max_total_tokens=64, hicache_ratio=8)
    hits = [assert_answers(bench, v4, [prompt_of(47, seed)], 5)[0]["cached_tokens"] for seed in (0, 1, 2, 0)]
    assert hits == [0, 0, 0, 44] and bench.core.stats()["cache_tiers"]["host"]["hit_tokens"]


@pytest.mark.slow
def test_the_streams_and_token_ids_reach_every_stage_of_sharded_ranks(v4):
    prompts = [prompt_of(70), prompt_of(3, 1), prompt_of(25, 2)]
    with ranked(v4, tp_size=2, pp_size=2) as engine:
        results = engine.generate(None, fixed(20), input_ids=prompts, return_logprob=True, logprob_start_len=0)
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(v4, prompt, result)


@pytest.mark.parametrize("owner", ["DeepSeek", "transformers"])
def test_it_loads_under_either_names(v4, tmp_path, owner):
    """What `save_pretrained` writes is a mix of the two."""
    tensors = load_file(file := Path(shutil.copytree(v4, tmp_path / "copy"), "model.safetensors"))
    renames = {"^model\\.": "", "^embed_tokens": "embed", r"^hc_head\.hc": "hc_head", r"attn\.norm": "attn.kv_norm"}
    for pattern, name in renames.items():
        tensors = {re.sub(pattern, name, key): each for key, each in tensors.items()}
    tensors["mtp.0.e_proj.weight"] = torch.ones(1)
    save_file(tensors if owner == "DeepSeek" else reference(v4).state_dict(), file, {"format": "pt"})
    (result,) = Bench(str(file.parent)).run([prompt_of(21)], fixed(2), logprob_start_len=0)
    assert_oracle(v4, prompt_of(21), result)
