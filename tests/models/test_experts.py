from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import Bench, assert_oracle, fixed, prompt_of, reference, save_tiny
from tritium.kernels.runtime.dispatch import Kernels


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    sizes = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "num_hidden_layers": 3}
    return save_tiny(tmp_path_factory.mktemp("moe"), "Qwen3Moe", mlp_only_layers=[1], **sizes)


def routed(path, ids):
    logits = reference(path)(torch.tensor([ids]), output_router_logits=True).router_logits
    return torch.stack(logits, 1).topk(2).indices.tolist()


def test_routed_experts_are_those_of_transformers_through_chunks_hits_and_retraction(moe):
    bench, prompts = (
        Bench(moe, max_total_tokens=64, chunked_prefill_size=8),
        [prompt_of(21), prompt_of(17), prompt_of(9, 1)],
    )
    for prompt, result in zip(prompts, bench.run(prompts, fixed(20), return_routed_experts=True), strict=True):
        assert result["meta_info"]["routed_experts"] == routed(moe, prompt + result["output_ids"][:-1])
        assert_oracle(moe, prompt, result)
    assert bench.core.stats()["retractions"]


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_expert_load_counts_real_tokens_and_no_padding(moe, backend):
    bench, prompts = (
        Bench(moe, record=True, kernel_backend=backend, max_running_requests=4),
        [prompt_of(5, i) for i in range(3)],
    )
    results, expected = bench.run(prompts, fixed(3)), Counter()
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(moe, prompt, result)
        chosen = routed(moe, prompt + result["output_ids"][:-1])
        expected.update((layer, expert) for token in chosen for layer, own in enumerate(token) for expert in own)
    stats = bench.core.stats()
    assert stats["expert_load"] == [[expected[layer, expert] for expert in range(6)] for layer in range(2)]
    assert stats["graph_replays"] == stats["steps"] and stats["kernels"]["expert_linear"] == backend


def test_the_norm_before_the_experts_and_the_sum_after_them_are_fused(tmp_path, monkeypatch):
    monkeypatch.setattr(Kernels, "fuses_products", True)  # as on a GPU
    sizes = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "num_hidden_layers": 2}
    path = save_tiny(tmp_path, "Qwen3Moe", **sizes)
    bench = Bench(path, kernel_backend="triton", chunked_prefill_size=8)
    prompt = prompt_of(11)  # steps of 8, 3 and 1 tokens each take another path
    assert_oracle(path, prompt, bench.run([prompt], fixed(2))[0])
    fused_ops = {"normed_router_logits", "combine_add_rms_norm", "combined_expert_linear"}
    assert fused_ops <= bench.core.stats()["kernels"].keys()


def test_experts_load_stacked_too(moe, tmp_path):
    reference(moe).save_pretrained(tmp_path)
    save_file(
        {name: each.clone() for name, each in reference(moe).state_dict().items()}, tmp_path / "model.safetensors"
    )
    assert "model.layers.0.mlp.experts.0.up_proj.weight" in load_file(f"{moe}/model.safetensors")
    assert_oracle(moe, prompt_of(9), Bench(str(tmp_path)).run([prompt_of(9)], fixed(3))[0])


def test_a_dense_model_has_no_routed_experts(engine):
    with pytest.raises(ValueError, match="mixture of experts"):
        engine.generate("a", return_routed_experts=True)
