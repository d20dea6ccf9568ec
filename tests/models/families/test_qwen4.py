"""Qwen4's gated streams, block-sparse attention and n-gram embeddings, under everything that the scheduler does."""

import pytest
import torch
import transformers

import tritium
from support import EOS, Bench, assert_oracle, assert_same, fixed, prompt_of, save_tiny
from support.drafts import draft_at_random
from support.lora import assert_mixed_batch, save_adapter
from support.media import (
    SPECIAL_BANNED,
    assert_matches,
    marks,
    picture,
    plain,
    processed,
    save_family,
    submit,
    video_inputs,
)
from support.quantised import copy_with, forms_of, save_fp8, tensors_of
from support.ranks import ranked

pytestmark = pytest.mark.skipif(not hasattr(transformers, "Qwen4MoeForCausalLM"), reason="transformers lacks Qwen4")

# With so many indexer heads, two blocks never tie at a score of zero.
DENSE = {
    "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "hc_count": 3, "hc_lowrank": 10,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    "indexer_n_heads": 32, "indexer_head_dim": 16, "indexer_budget": 8, "indexer_compress_ratio": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
}  # fmt: skip
MOE = DENSE | {
    "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16,
    "ple_layer_ids": [1], "ple_embed_dim": 32, "heads_per_ngram": 2, "ngram_vocab_size_base": 50,
    "split_ngram_parts": 3, "output_gate_type": "sigmoid", "eos_token_id": EOS,
}  # fmt: skip
TABLE = "model.layers.0.ple.ple_embedding"


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("moe"), "Qwen4Moe", **MOE)


def assert_answers(bench, path, prompts, count, **arguments):
    results = bench.run(prompts, fixed(count), **arguments)
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result["output_ids"]) == count
        assert_oracle(path, prompt, result)
    return [result["meta_info"] for result in results]


@pytest.mark.slow
def test_the_dense_model_matches_transformers(tmp_path):
    path = save_tiny(tmp_path, "Qwen4", **DENSE)
    assert_answers(Bench(path, chunked_prefill_size=13), path, [prompt_of(30)], 6, logprob_start_len=0)


def test_chunks_retraction_and_hits_inside_a_block_match_transformers(moe):
    bench = Bench(moe, page_size=3, chunked_prefill_size=13, max_total_tokens=96, record=True)
    with_ends = [*prompt_of(12, 2), EOS, 7, EOS, EOS, *prompt_of(9, 3)]
    assert_answers(bench, moe, [prompt_of(41), [5], with_ends], 24, logprob_start_len=0)
    assert bench.core.stats()["retractions"]

    bench = Bench(moe, page_size=3)
    shared = prompt_of(34, 3)
    assert_answers(bench, moe, [shared], 1)
    (meta,) = assert_answers(bench, moe, [shared + prompt_of(5)], 5)
    assert meta["cached_tokens"] == 33


@pytest.mark.slow
def test_rejected_drafts_leave_nothing_behind(moe, tiny):
    options = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": tiny, "speculative_num_steps": 5}
    metas = assert_answers(draft_at_random(Bench(moe, page_size=3, **options)), moe, [prompt_of(14)], 12)
    assert metas[0]["spec_accept_token_num"] < metas[0]["spec_draft_token_num"]

    # A bias makes the model repeat itself, so that drafts from the prompt are accepted.
    bench = draft_at_random(Bench(moe, speculative_algorithm="NGRAM"), none=0)
    prompt = [*prompt_of(9), *[7] * 6]
    (result,) = bench.run([prompt], fixed(20, logit_bias={7: 100}))
    assert_oracle(moe, prompt, result, greedy=False)
    assert result["meta_info"]["spec_accept_token_num"] > 8


@pytest.mark.slow
def test_media_tokens_have_their_placeholders_ids_in_ngrams_and_their_angles_in_blocks(tmp_path):
    rope = MOE["rope_parameters"] | {"mrope_section": [2, 1, 1]}
    path = save_family(tmp_path, "Qwen4Moe", text_config=MOE | {"hidden_size": 48, "rope_parameters": rope})
    bench = Bench(path, chunked_prefill_size=7)
    image_text = f"Look: {marks('Qwen4Moe')['image']} What is it?"
    frames = [picture(seed, 48, 32) for seed in range(5)]
    image = submit(bench, image_text, plain(4), image_data=picture(0))
    video = submit(bench, f"See {marks('Qwen4Moe')['video']} Why?", plain(4), video_data={"video": frames, "fps": 0.9})
    bench.finish()
    assert_matches(path, processed(path, image_text, [picture(0)]), bench.results[image], SPECIAL_BANNED)
    inputs = video_inputs(path, "Qwen4Moe", frames, [0, 1, 2, 3, 4, 4], 0.9, 5, (32, 24))
    assert_matches(path, inputs, bench.results[video], SPECIAL_BANNED)


def test_fp8_blocks_and_an_fp8_table_equal_their_dequantised_twin(moe, tmp_path):
    fp8, twin = save_fp8(tmp_path, moe, (16, 16), r"(_proj|in_proj_qkv|in_proj_z)\.weight$")
    scale = torch.tensor([0.004])
    shards = {name: shard for name, shard in tensors_of(moe).items() if ".shard_" in name}
    codes = {name: (shard / scale).to(torch.float8_e4m3fn) for name, shard in shards.items()}
    floats = {name: shard.float() * scale for name, shard in codes.items()}
    fp8 = copy_with(fp8, tmp_path / "a", tensors_of(fp8) | codes | {f"{TABLE}.ngram_embedding.weight_scale": scale})
    twin = copy_with(twin, tmp_path / "b", tensors_of(twin) | floats)
    bench = Bench(fp8)
    assert len(shards) == 3 and {form.kind for form in forms_of(bench).values()} == {"fp8"}
    assert_same(bench.run([prompt_of(19)], fixed(4)), Bench(twin).run([prompt_of(19)], fixed(4)))


@pytest.mark.slow
def test_adapters_on_all_linear_modules_of_the_layers_equal_peft(tmp_path):
    path = save_tiny(tmp_path / "model", "Qwen4", **DENSE)
    folders = {"all": save_adapter(tmp_path / "adapter", path, exclude_modules=r".*hyper_connection_mixer.*")}
    assert_mixed_batch(Bench(path, lora_paths=folders), path, folders, [prompt_of(19), prompt_of(5)], tokens=3)


@pytest.mark.parametrize("leaf", ["layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets"])
def test_hash_constants_that_would_leave_the_table_are_refused(moe, tmp_path, leaf):
    tensors = tensors_of(moe)
    tensors[f"{TABLE}.{leaf}"] += 1 << 60
    with pytest.raises(tritium.InputError, match=leaf):
        Bench(copy_with(moe, tmp_path, tensors))


@pytest.mark.sweep(sample=2, group="families on Triton")
@pytest.mark.slow
def test_triton_kernels_under_graphs(moe):
    bench = Bench(moe, kernel_backend="triton", chunked_prefill_size=14, max_running_requests=2, cuda_graph_max_bs=2)
    assert_answers(bench, moe, [prompt_of(18)], 3, logprob_start_len=0)
    stats = bench.core.stats()
    assert stats["graph_replays"] >= 3 and not stats["compiles_after_start"]
    ops = "write_streams", "cache_block_keys", "block_sparse_attention", "hash_ngram_heads"
    assert {stats["kernels"][name] for name in ops} == {"triton"}


@pytest.mark.sweep(sample=2, group="families on ranks")
@pytest.mark.slow
@pytest.mark.parametrize("options", [{"tp_size": 2}, {"pp_size": 2}])
def test_ranks_split_the_table_and_stages_pass_the_streams_and_ids(moe, options):
    prompt = prompt_of(30)
    with ranked(moe, **options) as engine:
        result = engine.generate(None, fixed(6), input_ids=prompt, return_logprob=True, logprob_start_len=0)
    assert_oracle(moe, prompt, result)
