"""Adapters on routed experts, shared experts and routers equal PEFT, in batches that mix them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import tritium
from support import Bench, prompt_of, save_tiny
from support.hybrids import save_hybrid
from support.latent import save_deepseek
from support.lora import (
    EXPERTS_ONLY,
    PROMPTS,
    assert_mixed_batch,
    save_adapter,
    save_adapter_for_each_expert,
)
from support.quantised import save_mxfp4
from support.ranks import MOE
from tritium import InputError

DOWN_ONLY = {"target_modules": [], "target_parameters": ["experts.down_proj"], "r": 2}
LATER = {"enable_lora": True, "max_lora_rank": 4, "max_loras_per_batch": 2}


@pytest.mark.parametrize("options", [{}, {"kernel_backend": "torch"}, {"record": True}], ids=str)
def test_stacked_experts_under_chunks_and_fewer_slots_than_adapters(moe, moe_folders, tmp_path, options):
    folders = moe_folders | {"down": save_adapter(tmp_path, moe, **DOWN_ONLY)}
    bench = Bench(moe, lora_paths=folders, max_loras_per_batch=2, chunked_prefill_size=16, **options)
    assert_mixed_batch(bench, moe, folders, logprob_start_len=0)
    assert bench.core.stats()["graph_replays"] or "kernel_backend" in options


@pytest.mark.slow
def test_the_triton_kernels_under_graphs(moe, tmp_path):
    folders = {str(seed): save_adapter(tmp_path / str(seed), moe, seed, **EXPERTS_ONLY) for seed in range(2)}
    sizes = {"max_loras_per_batch": 2, "max_running_requests": 4, "chunked_prefill_size": 12}
    bench = Bench(moe, lora_paths=folders, kernel_backend="triton", **sizes)
    assert_mixed_batch(bench, moe, folders, [prompt_of(length) for length in (4, 3, 2)], tokens=2)
    stats = bench.core.stats()
    assert stats["kernels"]["add_lora"] == "triton" and not stats["compiles_after_start"]
    assert stats["graph_replays"] == stats["steps"]


@pytest.mark.parametrize(
    ("family", "sizes", "projections"),
    [
        ("Mixtral", {"num_local_experts": 4}, ("w1", "w2", "w3")),
        ("Qwen3Moe", MOE | {"mlp_only_layers": []}, ("gate_proj", "up_proj", "down_proj")),
    ],
    ids=["Mixtral", "Qwen3Moe"],
)
def test_a_pair_for_each_expert_beside_stacked_pairs(tmp_path, family, sizes, projections):
    base = save_tiny(tmp_path / "base", family, **sizes)
    folders = {
        "separate": save_adapter_for_each_expert(tmp_path / "separate", base, projections=projections),
        "stacked": save_adapter(tmp_path / "stacked", base),
    }
    assert_mixed_batch(Bench(base, lora_paths=folders), base, folders, PROMPTS[2:5], tokens=4)


@pytest.mark.filterwarnings("ignore:.*missing adapter keys")  # those of the dense MLP, which then stays as it is too
def test_experts_without_tensors_stay_as_they_are(moe, tmp_path):
    """PEFT cannot load such an adapter onto stacked experts, so its twin has zeros for them."""
    twin = save_adapter_for_each_expert(tmp_path / "twin", moe)
    partial = shutil.copytree(twin, tmp_path / "partial")
    tensors = load_file(partial / "adapter_model.safetensors")
    kept = {name: tensor.clone() for name, tensor in tensors.items() if ".experts.2." not in name}
    zeros = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    save_file(kept, partial / "adapter_model.safetensors")
    save_file(zeros | kept, tmp_path / "twin" / "adapter_model.safetensors")
    assert_mixed_batch(Bench(moe, lora_paths={"own": partial}), moe, {"own": twin}, PROMPTS[:2], tokens=4)


SHARED = {
    "DeepSeek": (save_deepseek, {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]}),
    "a gated shared expert": (lambda folder: save_hybrid(folder, "Qwen3Next"), {}),
}


@pytest.mark.parametrize("family", SHARED)
def test_shared_experts_are_unfused_only_if_they_are_adapted(tmp_path, family):
    save, settings = SHARED[family]
    base = save(tmp_path / "base")
    routed = {"routed": save_adapter(tmp_path / "routed", base, **EXPERTS_ONLY)}
    both = routed | {"shared": save_adapter(tmp_path / "shared", base, 1, **settings)}
    for folders, is_fused in (routed, True), (both, False):
        bench = Bench(base, lora_paths=folders)
        assert_mixed_batch(bench, base, folders, PROMPTS[2:5], tokens=4)
        assert any("shared_experts" in name for name, _ in bench.core.runner.model.named_modules()) != is_fused


def test_quantised_experts_with_interleaved_gates_and_biases(tmp_path):
    path, twin = save_mxfp4(tmp_path)
    with_router = EXPERTS_ONLY | {"target_parameters": ["experts.gate_up_proj", "router.weight"]}
    folders = {
        "experts": save_adapter(tmp_path / "experts", twin, **EXPERTS_ONLY),
        "router": save_adapter(tmp_path / "router", twin, 1, **with_router),
    }
    bench = Bench(path, lora_paths=folders)
    assert_mixed_batch(bench, twin, folders, PROMPTS[2:5], tokens=4)
    assert "quantised_experts" in bench.core.stats()["kernels"]


def test_routed_experts_get_slots_only_when_they_are_asked_for(moe, moe_folders):
    with tritium.Engine(moe, device="cpu", lora_target_modules=["all"], **LATER) as engine:
        without_experts = engine.stats()["weight_bytes"]
        with pytest.raises(InputError, match="has no slots: start with experts in lora_target_modules"):
            engine.load_lora_adapter("experts", moe_folders["experts"])
    with tritium.Engine(moe, device="cpu", lora_target_modules=["all", "experts"], **LATER) as engine:
        engine.load_lora_adapter("experts", moe_folders["experts"])
        values_in_a_slot = MOE["num_experts"] * 3 * 4 * (48 + MOE["moe_intermediate_size"])
        assert engine.stats()["weight_bytes"] - without_experts == 2 * values_in_a_slot * 4


def test_tensors_that_do_not_fit_the_experts_are_refused(moe, tmp_path):
    stacked = save_adapter(tmp_path / "stacked", moe, **DOWN_ONLY)
    separate = save_adapter_for_each_expert(tmp_path / "separate", moe)
    prefix = "base_model.model.model.layers.0.mlp.experts"

    def pair(module, inputs, outputs, rank):
        return {
            f"{prefix}{module}.lora_A.weight": torch.ones(rank, inputs),
            f"{prefix}{module}.lora_B.weight": torch.ones(outputs, rank),
        }

    cases = [
        (stacked, pair("", 24, 48, 6), "has 3 experts of rank 2, but the model has 8"),
        (stacked, pair("", 48, 24, 16), "maps 48 values to 24, but the model's maps 24 to 48"),
        (stacked, pair(".base_layer", 48, 48, 16), "does not target it"),
        (separate, pair(".8.up_proj", 48, 24, 3), "is not among the model's 8 experts"),
        (separate, pair(".00.up_proj", 48, 24, 3), "adapts a weight that other tensors adapt too"),
    ]
    with tritium.Engine(moe, device="cpu", lora_target_modules=["experts"], **LATER) as engine:
        for number, (source, changes, reason) in enumerate(cases):
            file = shutil.copytree(source, tmp_path / str(number)) / "adapter_model.safetensors"
            save_file({name: tensor.clone() for name, tensor in load_file(file).items()} | changes, file)
            with pytest.raises(InputError, match=reason):
                engine.load_lora_adapter("bad", file.parent)
