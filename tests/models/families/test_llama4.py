"""Llama 4's text model: chunked attention under all that the scheduler does, and its published quantisations."""

import random
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import tritium
from support import Bench, assert_oracle, fixed, prompt_of
from support.drafts import draft_at_random
from support.llama4 import CHUNK, save_llama4
from support.quantised import MODELOPT, cached_tokens, copy_with, forms_of, pair, tensors_of
from support.ranks import ranked
from tritium import InputError
from tritium.models.loading.checkpoint import Checkpoint

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(scope="module")
def llama4(tmp_path_factory):
    return save_llama4(tmp_path_factory.mktemp("llama4"))


def assert_runs(path, bench, prompts, count, oracle_path=None):
    results = bench.run(prompts, fixed(count), logprob_start_len=0)
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(oracle_path or path, prompt, result)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({}, {"record": True}),
        ({"use_qk_norm": False, "num_experts_per_tok": 2, "attention_bias": True}, {"kernel_backend": "torch"}),
        ({"attn_temperature_tuning": False, "moe_layers": [0, 1]}, {"disable_shared_experts_fusion": True}),
    ],
)
def test_it_matches_transformers(tmp_path, changes, options):
    path = save_llama4(tmp_path, **changes)
    assert_runs(path, Bench(path, chunked_prefill_size=16, **options), [prompt_of(45), prompt_of(3, 1)], 12)


@pytest.mark.sweep(sample=2, group="families on Triton")
@pytest.mark.slow
def test_the_triton_kernels_cross_a_chunk_edge_in_graphs(llama4):
    bench = Bench(llama4, kernel_backend="triton", chunked_prefill_size=16, max_running_requests=2)
    assert_runs(llama4, bench, [prompt_of(2 * CHUNK - 1), prompt_of(3, 1)], 3)
    stats = bench.core.stats()
    assert stats["graph_replays"] and not stats["compiles_after_start"]
    assert stats["kernels"]["scale_queries"] == "triton"


def test_scout_s_ten_million_tokens_start_with_the_default_options(llama4):
    settings = {"max_position_embeddings": 10_485_760}
    with tritium.Engine(llama4, device="cpu", json_model_override_args=settings) as engine:
        result = engine.generate(None, fixed(3), input_ids=prompt_of(25), return_logprob=True)
    assert_oracle(llama4, prompt_of(25), result)


def test_a_chunk_s_pages_are_freed_at_its_end(llama4):
    bench = Bench(llama4, page_size=1, disable_radix_cache=True)
    chunked = next(allocator for allocator in bench.scheduler.allocators if allocator.window)
    bench.submit(prompt_of(25), fixed(40))
    held = []
    for _ in range(30):
        bench.step()
        held.append(chunked.num_pages - chunked.num_free)
    assert min(held[5:]) <= 2 and CHUNK <= max(held[5:]) <= CHUNK + 1


@pytest.mark.parametrize("length", [19, 20, 21])
def test_a_conversation_resumes_on_either_side_of_a_chunk_edge(llama4, length):
    bench = Bench(llama4, page_size=1)
    prompt = prompt_of(7)
    prompt += bench.run([prompt], fixed(length - 6))[0]["output_ids"] + prompt_of(5, 1)
    (result,) = bench.run([prompt], fixed(4))
    assert result["meta_info"]["cached_tokens"] == length
    assert_oracle(llama4, prompt, result)


def test_stored_pages_are_found_by_the_next_engine(llama4, tmp_path):
    assert [cached_tokens(llama4, str(tmp_path), prompt_of(35)) for _ in range(2)] == [0, 32]


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize("seed", range(18))
def test_any_mix_of_requests_and_drafts_matches_the_oracle(llama4, seed):
    rng = random.Random(seed)
    options = {"page_size": rng.choice([1, 1, 4, 16]), "chunked_prefill_size": rng.choice([5, 16, 64])}
    options["max_total_tokens"] = rng.choice([96, 256])
    if seed % 3:
        options |= {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": llama4}
    else:
        options["enable_kv_canary"] = seed % 2 == 1
    if seed % 3 == 2:
        options |= {"speculative_eagle_topk": 2, "speculative_num_draft_tokens": 8}
    bench = Bench(llama4, seed, **options)
    if seed % 3:
        draft_at_random(bench, seed)

    prompts = {}
    for _ in range(5):
        prompt = prompt_of(40)[: rng.randint(0, 40)] + prompt_of(rng.randint(1, 12), rng.random())
        prompts[bench.submit(prompt, fixed(rng.randint(12, 25)))] = prompt
        for _ in range(rng.randint(0, 4)):
            bench.step()
    bench.finish()
    for job, prompt in prompts.items():
        assert_oracle(llama4, prompt, bench.results[job])
    stats = bench.core.stats()
    assert stats["pages_free"] + stats["pages_cached"] == stats["pages_total"]
    if seed % 3 == 1:  # the model drafts for itself
        assert stats["accepted_tokens"] > 0.8 * stats["drafted_tokens"]


@pytest.mark.slow
def test_adapters_equal_peft(llama4, tmp_path):
    from support.lora import EXPERTS_ONLY, assert_mixed_batch, save_adapter  # a GPU image may lack peft

    modules = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    folders = {"adapter": save_adapter(tmp_path / "adapter", llama4, target_modules=modules)}
    assert_mixed_batch(Bench(llama4, lora_paths=folders), llama4, folders, tokens=3)
    stacked = save_adapter(tmp_path / "stacked", llama4, **EXPERTS_ONLY)
    with pytest.raises(InputError, match="gate_up_proj maps 96 values to 32"):
        Bench(llama4, lora_paths={"stacked": stacked})


@pytest.mark.slow
def test_an_adapter_for_each_expert_gets_the_scaled_input(llama4, tmp_path):
    from support.lora import save_adapter_for_each_expert

    separate, twin = save_compressed_fp8(tmp_path, llama4)
    folder = save_adapter_for_each_expert(tmp_path / "adapter", separate)
    adapter = load_file(f"{folder}/adapter_model.safetensors")
    merged = tensors_of(twin)
    experts = "model.layers.0.feed_forward.experts"
    for expert in range(4):
        gate, up = merged[f"{experts}.gate_up_proj"][expert].chunk(2, 1)
        for projection, weight in ("gate", gate), ("up", up), ("down", merged[f"{experts}.down_proj"][expert]):
            stem = f"base_model.model.{experts}.{expert}.{projection}_proj"
            weight += 5 / 3 * (adapter[f"{stem}.lora_B.weight"] @ adapter[f"{stem}.lora_A.weight"]).T
    (result,) = Bench(separate, lora_paths={"adapter": folder}).run([prompt_of(13)], fixed(3), lora_path="adapter")
    assert_oracle(copy_with(twin, tmp_path / "merged", merged), prompt_of(13), result)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"floor_scale": 0}, "positive period"),
        ({"layer_types": ["sliding_attention"] * 2}, "only full and chunked"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}}, "use_qk_norm"),
    ],
)
def test_settings_that_it_would_misread_are_refused(llama4, tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        tritium.Engine(copy_with(llama4, tmp_path, tensors_of(llama4), **changes), device="cpu")


def test_the_first_spelling_of_temperature_tuning_is_read(llama4, tmp_path):
    path = copy_with(llama4, tmp_path, tensors_of(llama4), attn_temperature_tuning=4)
    assert Checkpoint(path).config().attn_temperature_tuning is True


def save_modelopt(folder, plain, sample):
    """Complete a sample that ModelOpt wrote. Its twin is decoded here, and must be near the weights that went in."""
    original = tensors_of(plain)
    written = tensors_of(MODELOPT / sample)
    floats = {}
    for name in written.keys() & original.keys():
        is_stacked = ".experts." in name
        scale_name = f"{name}_weight_scale" if is_stacked else f"{name}_scale"
        codes = written[name]
        scales = written[scale_name].float()
        if codes.dtype == torch.uint8:  # the inputs are axis 1 of both a stack and a matrix
            nibbles = torch.stack([codes & 15, codes >> 4], 2).flatten(1, 2)
            codes = E2M1[nibbles.long()]
            scales = scales.repeat_interleave(16, 1) * written[f"{scale_name}_2"]
        floats[name] = codes.float() * scales
        assert (floats[name] - original[name]).norm() < 0.12 * original[name].norm()
    path = copy_with(plain, folder / "quantised", original | written)
    shutil.copy(MODELOPT / sample / "hf_quant_config.json", path)
    return path, copy_with(plain, folder / "twin", original | floats)


def save_compressed_fp8(folder, plain):
    """Meta's FP8 layout: the routed experts one by one with a scale for each output, and all else unquantised."""
    quantised = {}
    floats = {}
    for name, stack in tensors_of(plain).items():
        if not (match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
            continue
        scales = stack.abs().amax(1, keepdim=True) / 448
        codes = (stack / scales).to(torch.float8_e4m3fn)
        floats[name] = codes.float() * scales
        projections = match[2].split("_")
        for expert in range(len(stack)):
            for suffix, tensor in ("weight", codes), ("weight_scale", scales):
                for projection, part in zip(projections, tensor[expert].T.chunk(len(projections)), strict=True):
                    quantised[f"{match[1]}.{expert}.{projection}_proj.{suffix}"] = part
    group = {
        "targets": ["Linear"],
        "weights": {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False},
        "input_activations": {"num_bits": 8, "type": "float", "strategy": "token", "symmetric": True, "dynamic": True},
    }
    scheme = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}
    scheme["ignore"] = [
        "lm_head",
        "re:.*self_attn",
        "re:.*router",
        "re:.*shared_expert",
        r"re:.*feed_forward\.\w+_proj",
    ]
    return pair(folder, plain, quantised, floats, scheme)


@pytest.mark.parametrize(("sample", "kind"), [("compressed", "fp8"), ("llama4-fp8", "fp8"), ("llama4-nvfp4", "fp4")])
def test_a_quantised_checkpoint_equals_its_dequantised_twin(llama4, tmp_path, sample, kind):
    is_compressed = sample == "compressed"
    path, twin = save_compressed_fp8(tmp_path, llama4) if is_compressed else save_modelopt(tmp_path, llama4, sample)
    bench = Bench(path)
    assert forms_of(bench)["layers.0.mlp.experts.gate_up_proj"].kind == kind
    assert_runs(path, bench, [prompt_of(23)], 4, twin)


@pytest.mark.sweep(sample=2, group="families on ranks")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("sample", "layout"), [("llama4-fp8", {"tp_size": 2}), ("llama4-nvfp4", {"tp_size": 2, "ep_size": 2})], ids=str
)
def test_ranks_split_quantised_experts(llama4, tmp_path, sample, layout):
    path, twin = save_modelopt(tmp_path, llama4, sample)
    with ranked(path, **layout) as engine:
        result = engine.generate(None, fixed(6), input_ids=prompt_of(17), return_logprob=True)
    assert_oracle(twin, prompt_of(17), result)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_gpu_s_fused_products_scale_the_experts_inputs(tmp_path):
    path = save_llama4(tmp_path, use_qk_norm=False)
    limits = {"max_running_requests": 1, "chunked_prefill_size": 16, "max_total_tokens": 64}
    with tritium.Engine(path, device="cuda", dtype="float32", **limits) as engine:
        result = engine.generate(None, fixed(4), input_ids=prompt_of(CHUNK - 1), return_logprob=True)
        assert engine.stats()["compiles_after_start"] == 0
    assert_oracle(path, prompt_of(CHUNK - 1), result, tolerance=1e-3)
