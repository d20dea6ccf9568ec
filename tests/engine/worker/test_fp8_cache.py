"""`kv_cache_dtype="fp8"` with each kind of cache and each feature that reads or moves one."""

import inspect

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tritium
from support import Bench, assert_oracle, fixed, prompt_of, save_tiny
from support.drafts import draft_at_random, save_twin
from support.fp8 import assert_rounded
from support.handover import Pair
from support.hybrids import save_hybrid
from support.latent import save_deepseek
from support.media import network, save_family
from support.ranks import ranked
from support.sparse import save_sparse
from support.v4 import save_v4
from tritium import InputError
from tritium.kernels.runtime.target import TARGETS
from tritium.perf.model_spec import ModelSpec
from tritium.perf.tune.cases import find_tasks

FP8 = {"kv_cache_dtype": "fp8"}
SMALL = {"device": "cpu", "page_size": 4, "max_total_tokens": 128}
PROMPTS = [prompt_of(21), prompt_of(26), prompt_of(3, 1)]


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return save_deepseek(tmp_path_factory.mktemp("deepseek"))


def assert_answers(path, count=10, prompts=PROMPTS, **options):
    bench = Bench(path, **FP8, **options)
    if "speculative_algorithm" in options:
        draft_at_random(bench)
    results = bench.run(prompts, fixed(count))
    for prompt, result in zip(prompts, results, strict=True):
        assert_rounded(path, prompt, result)
    return bench.core.stats(), results


def generated(engine, prompt, **more):
    return engine.generate(None, fixed(4), input_ids=prompt, return_logprob=True, **more)


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("Llama", {}, {"enable_kv_canary": True}),
        ("Qwen3", {}, {"kernel_backend": "torch"}),
        ("Gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.5}, {}),
        ("Olmo2", {}, {}),  # the fallback
    ],
)
def test_it_equals_transformers_under_chunks_hits_and_retraction(tmp_path, family, changes, options):
    path = save_tiny(tmp_path, family, **changes)
    stats, results = assert_answers(path, 12, max_total_tokens=48, chunked_prefill_size=16, **options)
    assert results[1]["meta_info"]["cached_tokens"] and stats["retractions"]


@pytest.mark.parametrize("model", ["tiny", "deepseek"])
def test_triton_kernels_under_replay(request, model):
    options = {"kernel_backend": "triton", "chunked_prefill_size": 16, "cuda_graph_max_bs": 1}
    stats, _ = assert_answers(request.getfixturevalue(model), 3, [prompt_of(9)], **options)
    assert stats["graph_replays"] >= 2 and not stats["compiles_after_start"]


def test_latents_are_expanded_for_prompts_and_absorbed_for_decoding(deepseek):
    stats, _ = assert_answers(deepseek, prompts=[prompt_of(50), prompt_of(3, 1)], chunked_prefill_size=32)
    assert {"expanded_attention", "latent_attention"} <= stats["kernels"].keys()


@pytest.mark.parametrize(("family", "changes"), [("Qwen3_5", {}), ("FalconH1", {"key_multiplier": 0.7})])
def test_a_hybrid_keeps_its_states_as_they_are(tmp_path, family, changes):
    assert_answers(save_hybrid(tmp_path, family, **changes), chunked_prefill_size=16)


@pytest.mark.parametrize(
    ("backend", "prompts"),
    [("auto", PROMPTS), pytest.param("triton", [prompt_of(19)], marks=pytest.mark.slow)],
    ids=["auto", "triton"],
)
def test_compressed_attention_rounds_its_window_and_its_entries(tmp_path, backend, prompts):
    assert_answers(save_v4(tmp_path), 3, prompts, kernel_backend=backend, chunked_prefill_size=16)


def test_an_encoder_decoder_rounds_both_its_caches(tmp_path):
    path, file = save_family(tmp_path, "T5"), tmp_path / "model.safetensors"
    weights = {name: each * (8 if name.endswith("ttention.o.weight") else 1) for name, each in load_file(file).items()}
    weights["decoder.final_layer_norm.weight"] *= 8  # so that rounding shows in the logprobs
    save_file(weights, file, {"format": "pt"})
    bench = Bench(path, **FP8)
    (result,), model = bench.run([prompt := prompt_of(14)], fixed(6)), network(path)
    start = [model.generation_config.decoder_start_token_id]
    assert_rounded(path, start, result, model, input_ids=torch.tensor([prompt]))


@pytest.mark.parametrize("model", ["tiny", "deepseek"])
def test_a_tree_s_accepted_nodes_move_whole(request, tmp_path, model):
    path = request.getfixturevalue(model)
    options = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": save_twin(tmp_path, path)}
    options |= {"speculative_num_steps": 3, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 9}
    stats, _ = assert_answers(path, 20, PROMPTS[1:], **options)
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"] and "compact_cache" in stats["kernels"]


def test_storage_serves_only_engines_with_the_same_cache(tiny, tmp_path):
    options = SMALL | {"enable_hierarchical_cache": True, "hicache_storage_url": tmp_path}
    for own, hit in (FP8, 0), ({}, 0), ({"kv_cache_dtype": "fp8_e4m3"}, 24), ({}, 24):
        with tritium.Engine(tiny, hicache_prefetch_threshold=1, **options, **own) as engine:
            result, tiers = generated(engine, PROMPTS[1]), engine.stats()["cache_tiers"]
        assert result["meta_info"]["cached_tokens"] == hit and not tiers["storage"]["errors"]
        (assert_rounded if own else assert_oracle)(tiny, PROMPTS[1], result)


@pytest.mark.parametrize(("first", "second"), [(FP8, FP8), (FP8, {}), ({}, FP8)])
def test_both_sides_of_a_hand_over_need_it(tiny, first, second):
    with (
        tritium.Engine(tiny, disaggregation_mode="prefill", disaggregation_bootstrap_port=0, **SMALL, **first) as one,
        tritium.Engine(tiny, disaggregation_mode="decode", **SMALL, **second) as other,
    ):
        result, _ = Pair(one, other).generate(None, fixed(4), input_ids=PROMPTS[1], return_logprob=True)
        if first == second:
            assert_rounded(tiny, PROMPTS[1], result)
            assert other.step_records()[0]["tokens"] == 3
        else:
            assert "differ in kv_cache_dtype" in result["meta_info"]["finish_reason"]["message"]


@pytest.mark.slow
def test_ranks_that_split_a_prompt_exchange_latents_beside_wider_index_keys(tmp_path):
    if "cache the expanded K/V" in inspect.getsource(inspect.getmodule(transformers.GlmMoeDsaModel)):
        pytest.skip("this release of transformers caches no latents, so the oracle cannot round them")
    with ranked(path := save_sparse(tmp_path), tp_size=2, enable_prefill_cp=True, **FP8) as engine:
        assert_rounded(path, PROMPTS[0], generated(engine, PROMPTS[0]))


@pytest.mark.parametrize("model", ["tiny", "deepseek"])
def test_on_a_gpu_it_halves_a_page_and_has_tuning_keys_of_its_own(request, model):
    options = {"model_path": request.getfixturevalue(model), "dtype": "bfloat16", "max_running_requests": 1}
    plain, narrow = (ModelSpec(options | {"chunked_prefill_size": 16} | own, TARGETS["sm_90"]) for own in ({}, FP8))
    assert plain.runner().kv_cache.page_bytes == [2 * size for size in narrow.runner().kv_cache.page_bytes]
    tasks = [each for each in find_tasks(narrow, [([1, 2, 3], 2)]) if each.case.op.endswith(("attention", "_cache"))]
    assert len({each.case.op for each in tasks}) >= 2
    for task in tasks:
        assert task.case.key.family.startswith("bfloat16") and task.case.key.family.endswith(" fp8")
        assert task.binding.op.key(*task.case.sample(torch.device("cpu")).args) == task.case.key


def test_rows_that_are_no_multiple_of_4_are_refused(tmp_path):
    odd = save_tiny(tmp_path, head_dim=6, num_key_value_heads=1)
    with pytest.raises(InputError, match="kv_cache_dtype='fp8' needs a multiple of 4"):
        tritium.Engine(odd, **SMALL, **FP8)
