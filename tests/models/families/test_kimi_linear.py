"""Kimi Linear, from a checkpoint in Moonshot's spelling, against transformers."""

import json
from pathlib import Path

import pytest
from safetensors.torch import save_file

import tritium
from support import CONTEXT, Bench, assert_oracle, assert_same, fixed, prompt_of, save_tiny
from support.drafts import draft_at_random
from support.quantised import forms_of, save_fp8, tensors_of
from support.ranks import ranked

SIZES = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 6, "v_head_dim": 4, "pad_token_id": None}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "moe_intermediate_size": 16, "bos_token_id": None}
MOONSHOT = {"num_experts": 4, "num_experts_per_token": 2, "num_shared_experts": 1, "num_expert_group": 1}
MOONSHOT |= {"moe_renormalize": True, "model_max_length": CONTEXT, "first_k_dense_replace": 1, "mla_use_nope": True}
DELTA = {"kda_layers": [1], "full_attn_layers": [2], "head_dim": 16, "num_heads": 2, "short_conv_kernel_size": 3}
# transformers' names for what Moonshot's configs say otherwise.
RESPELLED = "layer_types mlp_layer_types linear_head_dim linear_num_heads linear_conv_kernel_dim num_local_experts"
RESPELLED += " num_experts_per_tok n_shared_experts n_group norm_topk_prob max_position_embeddings"
FEW = dict.fromkeys(range(40, 43), 9.0)  # so that tokens recur, and guesses are often right


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi_linear")
    save_tiny(folder, "KimiLinear", **SIZES, **MOONSHOT, linear_attn_config=DELTA)
    saved = json.loads((folder / "config.json").read_text())
    settings = {name: value for name, value in saved.items() if name not in RESPELLED.split()}
    (folder / "config.json").write_text(json.dumps(settings | MOONSHOT | {"linear_attn_config": DELTA}))

    tensors = {}
    for name, tensor in tensors_of(folder).items():
        if name.endswith(("A_log", "dt_bias")):  # so that a state remembers for many tokens
            tensor = 4 * tensor - 1.5
        tensors[name.replace("layers.0.block_sparse_moe", "layers.0.mlp")] = tensor
    assert {"model.layers.0.self_attn.k_conv1d.weight", "model.layers.1.block_sparse_moe.experts.3.w3.weight"} < {
        *tensors
    }
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return str(folder)


def assert_all(path, prompts, results, greedy=True):
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(path, prompt, result, greedy)


def test_it_matches_transformers_under_chunks_retraction_and_prefix_hits(path):
    prompts = [prompt_of(length, length) for length in (45, 1, 12, 23)]
    bench = Bench(path, chunked_prefill_size=18, max_total_tokens=112)
    assert_all(path, prompts, bench.run(prompts, fixed(20), logprob_start_len=0))
    assert bench.core.stats()["retractions"]
    bench.run([prompts[0]], fixed(1))
    siblings = [[*prompts[0], 7, 8], [*prompts[0][:44], 9]]
    results = bench.run(siblings, fixed(5))
    assert_all(path, siblings, results)
    assert [result["meta_info"]["cached_tokens"] for result in results] == [44, 44]


@pytest.mark.slow
def test_only_the_accepted_path_of_a_tree_of_drafts_reaches_the_state(path, tiny):
    shape = {"speculative_num_steps": 3, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 20}
    bench = draft_at_random(Bench(path, speculative_algorithm="STANDALONE", speculative_draft_model_path=tiny, **shape))
    prompts = [prompt_of(length, length) for length in (9, 2)]
    assert_all(path, prompts, bench.run(prompts, fixed(16, logit_bias=FEW)), greedy=False)
    assert 0 < bench.core.stats()["accepted_tokens"] < bench.core.stats()["drafted_tokens"]


def test_adapters_reach_every_projection_of_delta_attention(path, tmp_path):
    from support.lora import assert_mixed_batch, save_adapter  # a GPU image may lack peft

    targets = ["q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj", "o_proj"]
    folders = {"one": save_adapter(tmp_path, path, target_modules=targets)}
    assert_mixed_batch(Bench(path, lora_paths=folders), path, folders, [prompt_of(19), prompt_of(5, 1)], tokens=3)


@pytest.mark.slow
def test_an_fp8_checkpoint_equals_its_dequantised_twin(path, tmp_path):
    quantised, twin = save_fp8(tmp_path, path, None, r"(\.[qkvo]_proj|\.w[123])\.weight$")
    benches = Bench(quantised), Bench(twin)
    assert any("o_proj" in name for name in forms_of(benches[0]))
    assert_same(*(bench.run([prompt_of(19)], fixed(4)) for bench in benches))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_triton_kernels_run_and_commit_in_graphs_and_compile_nothing_late(path, device):
    options = {"kernel_backend": "triton", "max_running_requests": 1, "chunked_prefill_size": 6, "page_size": 4}
    options |= {"speculative_algorithm": "NGRAM", "speculative_num_steps": 2, "logprobs_mode": "raw"}
    prompt = [40] * 8
    with tritium.Engine(path, device=device, dtype="float32", max_total_tokens=128, **options) as engine:
        result = engine.generate(None, fixed(4, logit_bias={40: 30.0}), input_ids=prompt, return_logprob=True)
        stats = engine.stats()
    assert_oracle(path, prompt, result, greedy=False)
    assert stats["graph_replays"] == stats["steps"] and stats["compiles_after_start"] == 0
    assert stats["kernels"]["recurrence"] == "triton" and stats["accepted_tokens"]


@pytest.mark.sweep(sample=2, group="families on ranks")
@pytest.mark.slow
def test_ranks_split_the_heads(path):
    prompts = [prompt_of(40), prompt_of(3, 1)]
    with ranked(path, tp_size=2) as engine:
        assert_all(path, prompts, engine.generate(None, fixed(4), input_ids=prompts, return_logprob=True))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"linear_attn_config": DELTA | {"kda_layers": [0], "full_attn_layers": [1]}}, "each layer from 1 to 2 once"),
        ({"linear_attn_config": DELTA | {"gate_lower_bound": -5.0}}, "gate_lower_bound=-5.0 is not supported"),
        ({"mla_use_nope": False}, "mla_use_nope=False is not supported"),
    ],
)
def test_variants_that_transformers_would_misread_are_refused(path, overrides, message):
    with pytest.raises(tritium.InputError, match=message):
        Bench(path, json_model_override_args=overrides)
