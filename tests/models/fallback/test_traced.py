"""A traced model gets what native models get, and one that cannot be traced says what it loses."""

from functools import partial

import pytest
import torch
import transformers

import tritium
from support import Bench, assert_oracle, fixed, prompt_of, save_tiny
from support.drafts import draft_at_random
from support.fallback import JET_MOE
from support.glm import save_glm, save_glm_flash
from support.lora import EXPERTS_ONLY, assert_mixed_batch, save_adapter
from support.quantised import (
    SIZES,
    copy_with,
    forms_of,
    save_compressed,
    save_fp8,
    save_modelopt_sample,
    save_packed,
    tensors_of,
)
from support.ranks import ranked
from tritium.models.layers.linear import Linear

FORCED = {"model_impl": "transformers"}
PROMPTS = [prompt_of(21), prompt_of(4, 1)]
QWEN2_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [1]}
QWEN2_MOE |= {"shared_expert_intermediate_size": 32}
MINIMAX = {"num_local_experts": 4, "num_experts_per_tok": 2, "bos_token_id": 1}
MIMO = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "sliding_window": 7}
MIMO |= {"head_dim": 24, "v_head_dim": 16, "num_key_value_heads": 1}
GEMMA4 = {"global_head_dim": 32, "sliding_window": 7, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"], "num_global_key_value_heads": 1}
STORING = {"device": "cpu", "page_size": 4, "max_total_tokens": 64, "enable_hierarchical_cache": True}
STORING |= {"hicache_prefetch_threshold": 1, "hicache_prefetch_timeout": 60}


def assert_runs(path, oracle_path=None, **options):
    bench = Bench(path, chunked_prefill_size=16, **options)
    for prompt, result in zip(PROMPTS, bench.run(PROMPTS, fixed(5)), strict=True):
        assert_oracle(oracle_path or path, prompt, result)
    return bench


def test_layers_of_a_kind_share_their_code_and_fuse_their_products(tmp_path):
    model = assert_runs(save_tiny(tmp_path, "Qwen2Moe", num_hidden_layers=3, **QWEN2_MOE)).core.runner.model
    sparse, dense, last = model.layers
    assert type(sparse) is type(last) is not type(dense)
    products = [name for name, module in dense.named_modules() if isinstance(module, Linear)]
    assert products == ["self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"]


def test_a_model_that_cannot_be_traced_still_runs_and_names_what_it_loses(tmp_path):
    path = save_tiny(tmp_path, "JetMoe", **JET_MOE)
    bench = assert_runs(path)
    with pytest.raises(ValueError, match="input_embeds"):
        bench.submit(None, fixed(1), input_embeds=torch.zeros(2, 48))
    for options in {"pp_size": 2}, {"quantization": "int8"}:
        with pytest.raises(tritium.InputError, match=r"JetMoeForCausalLM.*depends on a tensor's values"):
            tritium.Engine(path, device="cpu", **options)


def test_a_model_that_reads_values_only_at_its_real_size_runs_untraced(tmp_path, monkeypatch):
    path = save_tiny(tmp_path, "Olmo2", intermediate_size=128)
    mlp_class = transformers.models.olmo2.modeling_olmo2.Olmo2MLP
    forward = mlp_class.forward

    def guarded_forward(mlp, x):
        if mlp.intermediate_size == 128 and x.isinf().any():  # the tiny version is narrower
            x = x.nan_to_num()
        return forward(mlp, x)

    monkeypatch.setattr(mlp_class, "forward", guarded_forward)
    assert "depends on a tensor's values" in assert_runs(path).core.runner.model.losses.graphs


def test_a_model_without_linear_layers_refuses_quantisation(tmp_path):
    config = transformers.GPT2Config(n_embd=32, n_head=2, n_layer=2, vocab_size=64, architectures=["GPT2LMHeadModel"])
    config.save_pretrained(tmp_path)
    with pytest.raises(tritium.InputError, match=r"cannot be quantised.*nn\.Linear"):
        tritium.Engine(str(tmp_path), device="cpu", quantization="int8", **FORCED)


def test_a_model_without_a_tp_plan_refuses_tp_size(tmp_path):
    with pytest.raises(tritium.InputError, match=r"tp_size=2 excludes OPTForCausalLM.*no tp_plan"):
        tritium.Engine(save_tiny(tmp_path, "OPT", ffn_dim=64), device="cpu", tp_size=2)


def test_supplied_embeddings_stand_for_the_embedding_module_s_output(tmp_path):
    path = save_tiny(tmp_path, "Gemma")  # its embedding module scales the rows
    embeddings = transformers.AutoModelForCausalLM.from_pretrained(path).get_input_embeddings()
    bench = Bench(path)
    job = bench.submit(None, fixed(5), input_embeds=embeddings(torch.tensor(PROMPTS[0])).detach())
    bench.finish()
    assert bench.results[job]["output_ids"] == bench.run(PROMPTS[:1], fixed(5))[0]["output_ids"]


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Mixtral", {"num_local_experts": 4}),  # stored as block_sparse_moe.experts.0.w1
        ("GPTNeoX", {"head_dim": 8}),  # a fused product, and a head that transformers renames
        ("OPT", {"ffn_dim": 64, "word_embed_proj_dim": 32}),  # learnt positions, and projections around the layers
        ("Phi", {"tie_word_embeddings": False}),  # a head with a bias
        ("Cohere", {"use_qk_norm": True}),  # a tied head, and scaled logits
        ("GptOss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 7}),
        ("Llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_checkpoints_load_into_the_trace(tmp_path, family, changes):
    bench = assert_runs(save_tiny(tmp_path, family, **changes), **FORCED)
    assert not bench.core.runner.model.losses.graphs


def test_a_tensor_too_many_in_a_layer_is_named(tmp_path):
    path = save_tiny(tmp_path / "model", "Olmo2")
    tensors = tensors_of(path) | {"model.layers.1.mlp.up_proj.bias": torch.ones(80)}
    with pytest.raises(tritium.InputError, match=r"unused: model.layers.1.mlp.up_proj.bias"):
        Bench(copy_with(path, tmp_path / "more", tensors))


def _save_moe(folder):
    return save_tiny(folder / "plain", "Qwen2Moe", **SIZES, **QWEN2_MOE)


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda folder: save_packed(folder, "awq"), id="awq"),
        pytest.param(lambda folder: save_packed(folder, "gptq-ordered"), id="gptq"),
        pytest.param(lambda folder: save_fp8(folder, _save_moe(folder), (32, 32)), id="fp8 experts"),
        pytest.param(lambda folder: save_modelopt_sample(folder, "nvfp4"), id="modelopt"),
        pytest.param(
            lambda folder: save_compressed(
                folder, save_tiny(folder / "plain", "Olmo2", **SIZES), "W4A16", group_size=32
            ),
            id="compressed-tensors",
        ),
    ],
)
def test_a_quantised_checkpoint_equals_its_dequantised_twin(tmp_path, save):
    quantised, twin = save(tmp_path)
    assert forms_of(assert_runs(quantised, twin, activation_dtype="model", **FORCED))


def test_quantising_at_load_rounds_what_the_native_file_rounds(tmp_path):
    sizes = {name: value for name, value in QWEN2_MOE.items() if "shared" not in name}
    path = save_tiny(tmp_path, "Qwen3Moe", **SIZES, **sizes)
    native, traced = (Bench(path, quantization="int4", **options) for options in ({}, FORCED))
    assert forms_of(traced) == forms_of(native)
    for got, expected in zip(traced.run(PROMPTS, fixed(8)), native.run(PROMPTS, fixed(8)), strict=True):
        assert got["output_ids"] == expected["output_ids"]


@pytest.mark.slow
def test_adapters_on_linear_layers_and_experts_match_peft(tmp_path):
    path = save_tiny(tmp_path / "model", "Qwen2Moe", **QWEN2_MOE)
    folders = {
        "linear": save_adapter(tmp_path / "linear", path, target_modules=r".*(attn|shared_expert)\.\w+_proj"),
        "experts": save_adapter(tmp_path / "experts", path, **EXPERTS_ONLY),
    }
    assert_mixed_batch(Bench(path, lora_paths=folders), path, folders)


@pytest.mark.slow
def test_an_eagle3_head_drafts_the_same_on_the_trace_as_on_the_native_file(tiny, drafters):
    accepted = []
    for options in {}, FORCED:
        bench = draft_at_random(Bench(tiny, **drafters["eagle3 tree"], **options))
        assert_oracle(tiny, prompt_of(12), bench.run([prompt_of(12)], fixed(20))[0])
        accepted.append(bench.core.stats()["accepted_tokens"])
    assert accepted[0] == accepted[1] > 0


@pytest.mark.slow
@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("Granite", {"num_key_value_heads": 1, "attention_bias": True}, {"tp_size": 2}),
        ("Olmo2", {}, {"tp_size": 2}),  # its plan gathers the queries, for a norm over all heads
        ("Qwen2Moe", QWEN2_MOE, {"tp_size": 2, "ep_size": 2, "dp_size": 2, "enable_dp_attention": True}),
        ("Cohere", {"num_hidden_layers": 3}, {"pp_size": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ranks_get_transformers_logprobs(tmp_path, family, changes, options):
    path = save_tiny(tmp_path, family, **changes)
    with ranked(path, **options) as engine:
        results = engine.generate(None, fixed(6), input_ids=PROMPTS, return_logprob=True, logprob_start_len=0)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert_oracle(path, prompt, result)


@pytest.mark.slow
def test_pages_that_transformers_own_object_stored_serve_the_trace(tmp_path, monkeypatch):
    path = save_tiny(tmp_path / "model", "Olmo2")
    options = STORING | {"hicache_storage_url": str(tmp_path)}
    with monkeypatch.context() as patch:
        patch.setattr("tritium.models.fallback.check.find_parts", None)  # so that tracing fails
        with tritium.Engine(path, **options) as engine:
            engine.generate(None, fixed(1), input_ids=PROMPTS[0])
    with tritium.Engine(path, **options) as engine:
        result = engine.generate(None, fixed(5), input_ids=PROMPTS[0], return_logprob=True)
    assert result["meta_info"]["cached_tokens"] == 20
    assert_oracle(path, PROMPTS[0], result)


@pytest.mark.slow
@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize(
    "save",
    [
        pytest.param(save_glm, id="GLM-4.5"),
        pytest.param(save_glm_flash, id="GLM-4.7-Flash"),
        pytest.param(partial(save_tiny, family="MiniMaxM2", **MINIMAX), id="MiniMax-M2"),
        pytest.param(partial(save_tiny, family="MiMoV2Flash", **MIMO), id="MiMo-V2-Flash"),
        pytest.param(partial(save_tiny, family="Ministral3"), id="Ministral 3"),
        pytest.param(partial(save_tiny, family="Gemma4", **GEMMA4), id="Gemma 4"),
    ],
)
def test_pages_that_the_fallback_stored_miss_in_the_native_file(tmp_path, save):
    path = save(tmp_path / "model")
    with tritium.Engine(path, hicache_storage_url=str(tmp_path), **STORING, **FORCED) as engine:
        engine.generate(None, fixed(1), input_ids=PROMPTS[0])
    assert any(tmp_path.glob("??/*"))
    with tritium.Engine(path, hicache_storage_url=str(tmp_path), **STORING) as engine:
        result = engine.generate(None, fixed(5), input_ids=PROMPTS[0], return_logprob=True)
    assert_oracle(path, PROMPTS[0], result)
    assert result["meta_info"]["cached_tokens"] == 0
