"""Nemotron-H and Nemotron 3: layers without a cache, experts without a gate, and NVIDIA's checkpoint formats."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

import tritium
from support import TOLERANCE, Bench, assert_oracle, fixed, prompt_of, reference
from support.drafts import draft_at_random, logit_errors
from support.fp8_activations import SMALL, RoundedInputs, distance, expected_logprobs, logprobs_of
from support.hybrids import save_hybrid
from support.lora import assert_mixed_batch, save_adapter
from support.nextn import PredictionHead
from support.quantised import copy_with, forms_of, projections, tensors_of
from support.ranks import ranked
from tritium import InputError
from tritium.kernels.linear.quantised import Form
from tritium.models.weights.rounding import quantise

PROMPTS = [prompt_of(21), prompt_of(3, 1)]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(scope="module")
def nano(tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp("nano"), "NemotronH")


@pytest.fixture(scope="module")
def latent(tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp("latent"), "NemotronH", moe_latent_size=32)


def assert_runs_as(twin, bench, prompts=PROMPTS, tokens=3):
    for prompt, result in zip(prompts, bench.run(prompts, fixed(tokens), logprob_start_len=0), strict=True):
        assert_oracle(twin, prompt, result)


def run_within(mode, function, *args):
    with mode:
        return function(*args)


def as_fp8(weight):
    """Return ModelOpt's tensors for a weight in FP8, by their last names, and the values that they stand for."""
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, codes.float() * scale


def as_nvfp4(weight):
    """As `as_fp8`, in NVFP4: two codes a byte, an E4M3 scale for each 16 of them, and a scale of those scales."""
    groups = weight.unflatten(1, (-1, 16))
    global_scale = weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2) / (6 * global_scale)).to(torch.float8_e4m3fn)
    steps = scales.float()[..., None] * global_scale
    codes = ((groups / steps)[..., None] - E2M1).abs().argmin(3)
    packed = (codes[..., 0::2] | codes[..., 1::2] << 4).flatten(1).byte()
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": global_scale}, (E2M1[codes] * steps).flatten(1)


def save_modelopt(source, folder, algorithms):
    """Quantise the modules that match each pattern of `algorithms`. Return that checkpoint and its dequantised twin."""
    quantised = tensors_of(source)
    floats = dict(quantised)
    layers = {}
    excluded = []
    for module in [name.removesuffix(".weight") for name, weight in floats.items() if weight.ndim > 1]:
        algorithm = next((name for pattern, name in algorithms.items() if re.search(pattern, module)), None)
        if algorithm is None:
            excluded.append(module)
            continue
        encode = as_fp8 if algorithm == "FP8" else as_nvfp4
        parts, floats[f"{module}.weight"] = encode(floats[f"{module}.weight"])
        quantised |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
        layers[module] = {"quant_algo": algorithm}
        if module.endswith("k_proj"):
            quantised[f"{module}.k_scale"] = torch.tensor(0.5)

    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    if len(algorithms) == 1:
        settings = {"quant_algo": next(iter(algorithms.values()))}
    path = copy_with(source, folder / "quantised", quantised)
    settings |= {"kv_cache_quant_algo": "FP8", "exclude_modules": [*excluded, "mtp*"]}
    Path(path, "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return path, copy_with(source, folder / "twin", floats)


def test_the_published_names_and_the_stacked_ones_of_transformers_both_load(latent, tmp_path):
    published = {"backbone.embeddings.weight", "backbone.layers.1.mixer.experts.3.up_proj.weight"}
    assert published <= tensors_of(latent).keys()
    assert_runs_as(latent, Bench(latent))
    stacked = reference(latent).state_dict()
    assert "model.layers.1.mixer.experts.up_proj" in stacked
    assert_runs_as(latent, Bench(copy_with(latent, tmp_path, stacked)))


def test_the_time_step_is_bounded_by_its_limit_and_not_by_its_initial_range(nano):
    settings = {"time_step_min": 0.5, "time_step_max": 0.6, "time_step_limit": [0.0, 1e308]}  # the limit is Ultra's
    assert_runs_as(nano, Bench(nano, json_model_override_args=settings))
    limited = Bench(nano, json_model_override_args={"time_step_limit": [0.5, 0.6]})
    with pytest.raises(AssertionError, match="position"):
        assert_runs_as(nano, limited)


@pytest.mark.parametrize(
    ("source", "algorithms"),
    [
        ("latent", {"_proj$": "FP8"}),
        ("nano", {r"layers\.[0134]\..*_proj$": "NVFP4"}),
        ("nano", {r"\.(in|out)_proj$": "FP8", "experts|lm_head": "W4A16_NVFP4"}),
    ],
    ids=["FP8", "NVFP4", "mixed"],
)
def test_a_modelopt_checkpoint_equals_its_twin_and_random_weights_take_its_forms(request, tmp_path, source, algorithms):
    path, twin = save_modelopt(request.getfixturevalue(source), tmp_path, algorithms)
    bench = Bench(path)
    assert_runs_as(twin, bench)
    assert "layers.1.mixer.experts.gate_up_proj" in forms_of(bench)
    assert forms_of(Bench(path, load_format="dummy")) == forms_of(bench)


@pytest.mark.parametrize(("kind", "group_size"), [("int8", 0), ("fp8", 0), ("int4", 16)])
def test_experts_without_a_gate_are_quantised_at_load(tmp_path, kind, group_size):
    """Every input size is 48 or 80 here, so that all of int4's groups are of 16."""
    changes = {"head_dim": 8, "mamba_head_dim": 12, "moe_shared_expert_intermediate_size": 80}
    path = save_hybrid(tmp_path / "plain", "NemotronH", **changes)
    tensors = tensors_of(path)
    for name, weight in projections(tensors).items():
        tensors[name] = quantise(weight, Form(kind, group_size)).dequantise()
    bench = Bench(path, quantization=kind)
    assert_runs_as(copy_with(path, tmp_path / "twin", tensors), bench)
    assert forms_of(bench)["layers.1.mixer.experts.gate_up_proj"].kind == kind


def test_experts_without_a_gate_round_their_inputs_to_fp8_as_compressed_tensors_does(nano, tmp_path):
    path, twin = save_modelopt(nano, tmp_path, {r"experts\.\d+\.": "FP8"})
    model = transformers.AutoModelForCausalLM.from_pretrained(twin, experts_implementation="eager")
    with tritium.Engine(path, device="cpu", activation_dtype="fp8", **SMALL) as engine:
        got = logprobs_of(engine)
    assert distance(got, expected_logprobs(model)) > 3e-3

    rounding = RoundedInputs()
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.forward = partial(run_within, rounding, module.forward)
    assert distance(got, expected_logprobs(model)) < 1e-4


@pytest.mark.sweep(sample=2, group="families on ranks")
@pytest.mark.slow
def test_ranks_cut_experts_within_a_group_of_nvfp4_and_a_stage_begins_without_a_cache(tmp_path):
    """Two ranks split 48 units as eight split Nano's 1856: each gets an odd number of half groups."""
    source = save_hybrid(tmp_path / "source", "NemotronH", hybrid_override_pattern="ME*E-M", num_hidden_layers=6)
    path, twin = save_modelopt(source, tmp_path, {"_proj$": "NVFP4"})
    with ranked(path, tp_size=2, pp_size=2) as engine:
        results = engine.generate(None, fixed(3), input_ids=PROMPTS, return_logprob=True)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert_oracle(twin, prompt, result)


@pytest.mark.sweep(sample=2, group="families on ranks")
@pytest.mark.slow
def test_latent_experts_run_under_expert_parallelism(latent):
    with ranked(latent, tp_size=2, ep_size=2) as engine:
        results = engine.generate(None, fixed(3), input_ids=PROMPTS, return_logprob=True)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert_oracle(latent, prompt, result)


@pytest.mark.sweep(sample=2, group="families on Triton")
@pytest.mark.slow
def test_the_triton_kernels_run_experts_without_a_gate(latent):
    bench = Bench(latent, kernel_backend="triton", disable_cuda_graph=True)
    assert_runs_as(latent, bench, [prompt_of(5)], tokens=2)
    assert bench.core.stats()["kernels"]["expert_linear"] == "triton"


def test_adapters_on_every_kind_of_layer_equal_peft(latent, tmp_path):
    modules = ["in_proj", "q_proj", "up_proj", "fc1_latent_proj", "fc2_latent_proj"]
    folders = {
        "dense": save_adapter(tmp_path / "dense", latent, target_modules=modules),
        "experts": save_adapter(
            tmp_path / "experts", latent, target_modules=[], target_parameters=["experts.up_proj", "experts.down_proj"]
        ),
    }
    assert_mixed_batch(Bench(latent, lora_paths=folders), latent, folders, [*PROMPTS, prompt_of(6)], tokens=3)


def test_the_prediction_head_drafts_and_is_otherwise_left_unread(latent, tmp_path):
    head = PredictionHead(latent, layers_block_type=reference(latent).config.mtp_layers_block_type)
    path = head.save(tmp_path)
    assert {"mtp.layers.0.eh_proj.weight", "mtp.layers.1.final_layernorm.weight"} <= tensors_of(path).keys()
    assert_runs_as(latent, Bench(path))

    options = {"speculative_algorithm": "NEXTN", "speculative_num_steps": 3, "disable_cuda_graph": True}
    bench = draft_at_random(Bench(path, chunked_prefill_size=7, **options))
    errors = logit_errors(bench, head)
    (result,) = bench.run(PROMPTS[:1], fixed(8))
    assert_oracle(latent, PROMPTS[0], result)
    assert len(errors) > 5 and max(errors) < 10 * TOLERANCE


def test_a_prefix_comes_back_from_host_memory_past_layers_without_a_cache(nano):
    bench = Bench(nano, enable_hierarchical_cache=True, max_total_tokens=64, disable_cuda_graph=True)
    for seed in range(3):  # the later prompts push the first off the device
        bench.run([prompt_of(41, seed)], fixed(1))
    prompt = [*prompt_of(41), 7, 8]
    (result,) = bench.run([prompt], fixed(2))
    assert result["meta_info"]["cached_tokens"] == 40
    assert_oracle(nano, prompt, result)


def test_a_model_without_any_cache_is_refused(nano):
    with pytest.raises(InputError, match="some layer of NemotronH needs a cache"):
        Bench(nano, json_model_override_args={"layers_block_type": ["mlp", "moe"]}, load_format="dummy")
