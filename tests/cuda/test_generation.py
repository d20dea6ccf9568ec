"""With default options, a GPU's logprobs are as near to float32's as those of transformers' own bfloat16."""

import json

import pytest
import torch
import transformers

import standin_cuda
import tritium
from support import SMOLLM, fixed, oracle, prompt_of, save_tiny
from support.quantised import save_mxfp4, save_packed
from tritium.cli.main import run

pytestmark = pytest.mark.gpu

TOP = 20
FAMILIES = {
    "Llama": {},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
    "Gemma2": {"sliding_window": 8},
}
SMOLLM_CONFIG = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "rope_theta": 100000,
    "rms_norm_eps": 1e-5,
    "initializer_range": 1 / 24,
    "tie_word_embeddings": True,
}


def assert_as_near_as_transformers(path, prompts, results):
    """Compare the errors of the most likely tokens at each output position. The slack is for chance."""
    settings = {"dtype": torch.bfloat16, "attn_implementation": "eager"}
    in_bfloat16 = transformers.AutoModelForCausalLM.from_pretrained(path, **settings).requires_grad_(False)
    own_errors, their_errors = [], []
    for prompt, result in zip(prompts, results, strict=True):
        ids = prompt + result["output_ids"]
        exact = oracle(path, ids)
        theirs = in_bfloat16(torch.tensor([ids])).logits[0].float().log_softmax(-1)
        for position, top in enumerate(result["meta_info"]["output_top_logprobs"], len(prompt) - 1):
            assert top[0][0] == result["meta_info"]["output_token_logprobs"][position + 1 - len(prompt)][0]
            for logprob, token, _ in top:
                own_errors.append(logprob - exact[position, token])
                their_errors.append(theirs[position, token] - exact[position, token])
    own, theirs = torch.stack(own_errors).abs(), torch.stack(their_errors).abs()
    figures = [f"{errors.mean():.4f}, {errors.max():.4f}" for errors in (own, theirs)]
    print("mean and largest error: {}; transformers': {}".format(*figures))
    assert own.mean() < 1.25 * theirs.mean()
    assert own.max() < 2 * theirs.max()


def assert_default_path(stats):
    assert stats["graph_replays"] == stats["steps"] > 0
    assert stats["compiles_after_start"] == 0
    assert {name for name, chosen in stats["kernels"].items() if chosen == "torch"} <= {"linear"}


def assert_engine_is_near(path, prompts, num_tokens, **options):
    with tritium.Engine(path, device="cuda", **options) as engine:
        results = engine.generate(None, fixed(num_tokens), input_ids=prompts, return_logprob=True, top_logprobs_num=TOP)
        assert engine._loop.call(lambda core: core.runner.kernels.dtype).result() == torch.bfloat16
        assert_default_path(engine.stats())
    assert_as_near_as_transformers(path, prompts, results)


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_model(tmp_path, family):
    path = save_tiny(tmp_path, family, **FAMILIES[family])
    transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16).save_pretrained(tmp_path / "bf16")
    prompts = [prompt_of(21), prompt_of(5, 1), prompt_of(12, 2)]
    limits = {"max_running_requests": 4, "chunked_prefill_size": 32, "skip_tokenizer_init": True}
    assert_engine_is_near(str(tmp_path / "bf16"), prompts, 6, **limits)


@pytest.mark.slow
@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("kind", ["int4", "mxfp4"])
def test_a_tiny_model_with_4_bit_weights(tmp_path, kind):
    path, dequantised = save_packed(tmp_path, "awq") if kind == "int4" else save_mxfp4(tmp_path)
    prompts = [prompt_of(11), prompt_of(5, 1)]
    limits = {"max_running_requests": 2, "chunked_prefill_size": 16, "skip_tokenizer_init": True}
    with tritium.Engine(path, device="cuda", dtype="bfloat16", **limits) as engine:
        results = engine.generate(None, fixed(4), input_ids=prompts, return_logprob=True, top_logprobs_num=TOP)
        assert engine.stats()["kernels"]["quantised_linear" if kind == "int4" else "quantised_experts"] == "triton"
        assert_default_path(engine.stats())
    assert_as_near_as_transformers(dequantised, prompts, results)


@pytest.mark.real_gpu
def test_smollm_s_config_with_random_weights(tmp_path):
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM_CONFIG)).bfloat16().save_pretrained(tmp_path)
    prompts = [prompt_of(length, length) for length in (300, 7, 64, 33)]
    assert_engine_is_near(str(tmp_path), prompts, 32, skip_tokenizer_init=True)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.standin
def test_tritium_generate_with_the_real_smollm(capsys, monkeypatch):
    stats = {}
    shutdown = tritium.Engine.shutdown
    monkeypatch.setattr(tritium.Engine, "shutdown", lambda engine: (stats.update(engine.stats()), shutdown(engine)))
    counts = standin_cuda.triton_launches.Counts
    interpreted = counts.interpreted
    prompt = "The capital of France is"
    flags = ["--no-chat", "--max-new-tokens", "4", "--temperature", "0", "--top-logprobs-num", str(TOP)]

    assert run(["generate", "--model", SMOLLM, "--device", "cuda", *flags, prompt]) == 0

    result = json.loads(capsys.readouterr().out)
    assert result["text"].startswith(" Paris") and len(result["output_ids"]) == 4
    assert_default_path(stats)
    assert counts.interpreted - interpreted > 4 * 30 * 4  # tokens, layers, and the fewest kernels of a layer
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(prompt).input_ids
    assert_as_near_as_transformers(SMOLLM, [ids], [result])
