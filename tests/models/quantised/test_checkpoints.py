"""Each format equals transformers on its dequantised weights."""

import json
from pathlib import Path

import pytest
import torch

import tritium
from support import Bench, assert_oracle, fixed, prompt_of, save_tiny
from support.hybrids import save_hybrid
from support.latent import save_deepseek
from support.lora import assert_peft, save_adapter
from support.quantised import (
    MOE,
    PACKINGS,
    SIZES,
    copy_with,
    pair,
    projections,
    save_compressed,
    save_fp8,
    save_mxfp4,
    save_packed,
    tensors_of,
)
from support.v4 import save_v4
from tritium.cli.main import run
from tritium.kernels.linear.quantised import Form
from tritium.models.weights.formats.quantised import Quantised
from tritium.models.weights.rounding import quantise

PROMPTS = [prompt_of(19), prompt_of(3, 1)]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), attention_bias=True, **SIZES)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("moe"), "Qwen3Moe", **SIZES, **MOE)


def forms_if_equal(path, twin, count=4, **options):
    bench = Bench(path, activation_dtype="model", **options)
    for prompt, result in zip(PROMPTS, bench.run(PROMPTS, fixed(count), logprob_start_len=0), strict=True):
        assert_oracle(twin, prompt, result)
    return {str(each.form) for each in bench.core.runner.model.modules() if isinstance(each, Quantised)}


@pytest.mark.parametrize(
    ("name", "form"),
    [("awq", "int4/32 zeros"), ("gptq", "int4/32"), ("gptq-ordered", "int4/32 zeros"), ("gptq-8", "int8 zeros")],
)
def test_awq_and_gptq(tmp_path, name, form):
    assert forms_if_equal(*save_packed(tmp_path, name)) == {form}


def test_gptq_s_second_format_has_its_zeros_as_they_are(tmp_path):
    path, twin = save_packed(tmp_path, "gptq-ordered")
    tensors = {name: each + 0x11111111 if "qzeros" in name else each for name, each in tensors_of(path).items()}
    scheme = PACKINGS["gptq-ordered"] | {"checkpoint_format": "gptq_v2"}
    assert forms_if_equal(copy_with(path, tmp_path / "v2", tensors, quantization_config=scheme), twin)


@pytest.mark.parametrize(
    ("preset", "changes", "forms"),
    [
        ("FP8", {}, {"fp8"}),
        ("FP8_DYNAMIC", {}, {"fp8"}),
        ("FP8_BLOCK", {"block_structure": [16, 32]}, {"fp8/32"}),
        ("W8A8", {}, {"int8"}),
        ("W8A16", {"strategy": "group", "group_size": 32, "symmetric": False}, {"int8/32 zeros"}),
        ("W4A16", {"group_size": 32}, {"int4/32"}),
        ("W4A16_ASYM", {"group_size": 64}, {"int4 zeros", "int4/64 zeros"}),
        ("MXFP4A16", {}, {"fp4/32"}),
        ("MXFP8A16", {}, {"fp8/32"}),
    ],
)
def test_compressed_tensors(tmp_path, llama, preset, changes, forms):
    assert forms_if_equal(*save_compressed(tmp_path, llama, preset, **changes)) == forms


def test_a_fused_layer_may_be_quantised_in_part_and_a_head_too(tmp_path, llama):
    paths = save_compressed(tmp_path, llama, "W4A16", ignore=["re:.*k_proj", "re:.*0.mlp.*"], group_size=32)
    assert "lm_head.weight_packed" in tensors_of(paths[0]) and forms_if_equal(*paths) == {"int4/32"}


@pytest.mark.parametrize(
    ("block", "scale_fmt", "form"),
    [(None, "float", "fp8"), ((16, 16), "float", "fp8/16"), ((32, 32), "ue8m0", "fp8/32")],
)
def test_fp8_experts(tmp_path, moe, block, scale_fmt, form):
    assert forms_if_equal(*save_fp8(tmp_path, moe, block, scale_fmt=scale_fmt)) == {form}


def test_a_last_block_may_be_partial(tmp_path, llama):
    """As in DeepSeek V3, whose 576 latent rows are four and a half blocks."""
    generator, quantised, floats = torch.Generator().manual_seed(0), {}, {}
    for name, weight in projections(tensors_of(llama)).items():
        scales = torch.rand([-(-size // 48) for size in weight.shape], generator=generator) + 0.5
        quantised |= {name: (codes := weight.to(torch.float8_e4m3fn)), f"{name}_scale_inv": scales}
        floats[name] = codes.float() * scales.kron(torch.ones(48, 48))[: len(weight), : weight.shape[1]]
    scheme = {"quant_method": "fp8", "weight_block_size": [48, 48]}
    assert forms_if_equal(*pair(tmp_path, llama, quantised, floats, scheme)) == {"fp8/48"}


@pytest.mark.parametrize("pattern", [r"_proj(_with_mqa)?\.weight$", r"\.experts\.\d"])
def test_latent_attention_and_shared_experts(tmp_path, pattern):
    assert forms_if_equal(*save_fp8(tmp_path, save_deepseek(tmp_path / "plain"), (2, 4), pattern))


def test_shared_experts_in_another_form_run_apart(tmp_path):
    path = save_deepseek(tmp_path / "plain")
    halves = [save_fp8(tmp_path / str(n), path, (2, n), name) for n, name in ((4, r"\.experts\."), (2, "shared_exp"))]
    quantised, floats = (
        tensors_of(routed) | {name: each for name, each in tensors_of(shared).items() if "shared_exp" in name}
        for routed, shared in zip(*halves, strict=True)
    )
    paths = copy_with(halves[0][0], tmp_path / "both", quantised), copy_with(path, tmp_path / "twin", floats)
    assert forms_if_equal(*paths) == {"fp8/4", "fp8/2"}


def test_older_configs_of_compressed_tensors(tmp_path, llama):
    path, twin = save_compressed(tmp_path, llama, "FP8")
    scheme = json.loads(Path(path, "config.json").read_text())["quantization_config"]
    older = copy_with(
        llama, tmp_path / "old", tensors_of(path), compression_config=scheme | {"quantization_status": "frozen"}
    )
    assert forms_if_equal(older, twin) == {"fp8"}


def test_fbgemm_s_fp8(tmp_path, llama):
    path, twin = save_compressed(tmp_path, llama, "FP8_DYNAMIC")
    scheme = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    assert forms_if_equal(copy_with(llama, tmp_path / "own", tensors_of(path), quantization_config=scheme), twin)


def test_random_weights_follow_the_config_s_list_of_modules(tmp_path):
    ignore = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 8}
    scheme = {"quant_method": "compressed-tensors", "ignore": ignore, "config_groups": {"0": {"weights": weights}}}
    path = save_deepseek(tmp_path / "plain")
    model = Bench(
        copy_with(path, tmp_path / "own", {}, quantization_config=scheme), load_format="dummy"
    ).core.runner.model
    found = [name for name, each in model.named_modules() if isinstance(each, Quantised)]
    assert found and all(".mlp.experts." in name for name in found) and not model.layers[-1].mlp.experts.fused


def test_a_recurrent_hybrid_whose_gates_are_left_out(tmp_path):
    path = save_hybrid(tmp_path / "plain", "Qwen3Next")
    assert forms_if_equal(*save_fp8(tmp_path, path, (8, 8), r"_proj(_qkvz)?\.weight$")) == {"fp8/8"}


def test_deepseek_v4_has_fp4_experts_beside_fp8_layers(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    path = save_v4(tmp_path / "plain", hidden_size=64, moe_intermediate_size=32)
    generator, quantised, floats = torch.Generator().manual_seed(0), {}, {}
    for name, weight in tensors_of(path).items():
        if ".experts." in name:
            codes = torch.randint(-128, 128, (len(weight), weight.shape[1] // 2), generator=generator).to(torch.int8)
            scales = torch.randint(121, 124, (len(weight), max(weight.shape[1] // 32, 1)), generator=generator)
        elif "shared_experts" in name or ".wo_" in name or ".wq_a" in name:
            codes, scales = weight.mul(4).to(torch.float8_e4m3fn), torch.full((1, 1), 125)
        else:
            continue
        quantised |= {name: codes, name.replace(".weight", ".scale"): scales.byte().view(torch.float8_e8m0fnu)}
        floats[name] = Fp8Dequantize(None)._dequantize_one(codes, scales.byte(), torch.float32)
    assert {form[:3] for form in forms_if_equal(*pair(tmp_path, path, quantised, floats, {"quant_method": "fp8"}))} == {
        "fp4",
        "fp8",
    }


@pytest.mark.parametrize("backend", ["auto", "torch", "triton"])
def test_mxfp4_experts(tmp_path, backend):
    assert forms_if_equal(*save_mxfp4(tmp_path), 2, kernel_backend=backend, disable_cuda_graph=True) == {"fp4/32"}


@pytest.mark.parametrize(
    ("kind", "form", "error"),
    [("int8", Form("int8"), 0.01), ("fp8", Form("fp8"), 0.04), ("int4", Form("int4", 32), 0.09)],
)
def test_weights_are_quantised_at_load(tmp_path, moe, kind, form, error):
    floats = {}
    for name, weight in projections(tensors_of(moe)).items():
        floats[name] = quantise(weight, form).dequantise()
        assert 0 < (floats[name] - weight).norm() / weight.norm() < error
    twin = copy_with(moe, tmp_path, tensors_of(moe) | floats)
    assert forms_if_equal(moe, twin, quantization=kind, record=True) == {str(form)}


def test_transposed_weights_are_quantised_by_their_outputs(tmp_path):
    path = save_mxfp4(tmp_path)[1]
    floats = {name: quantise(each, Form("int8")).dequantise() for name, each in projections(tensors_of(path)).items()}
    for name, stacked in tensors_of(path).items():
        if name.endswith("_proj"):
            floats[name] = torch.stack([quantise(each.t(), Form("int8")).dequantise().t() for each in stacked])
    twin = copy_with(path, tmp_path / "rounded", tensors_of(path) | floats)
    assert forms_if_equal(path, twin, quantization="int8") == {"int8"}


@pytest.mark.parametrize("tied", [False, True])
def test_weights_take_their_packed_size(tmp_path, tied):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 8}
    plain = save_tiny(tmp_path / "plain", tie_word_embeddings=tied, **sizes)
    tensors = {name: each.bfloat16() for name, each in tensors_of(plain).items()}
    path, twin = save_fp8(tmp_path, copy_with(plain, tmp_path / "half", tensors, dtype="bfloat16"), (128, 128))
    assert "plain" in forms_if_equal(path, twin)
    with tritium.Engine(path, device="cpu") as engine:
        packed = sum(each.nbytes for each in tensors_of(path).values())
        assert packed <= engine.stats()["weight_bytes"] < 1.1 * packed


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"tp_size": 2}, {"tp_size": 2, "ep_size": 2, "enable_eplb": True}, {"pp_size": 2}])
def test_ranks_split_groups_anywhere(tmp_path, layout):
    plain = save_tiny(tmp_path / "plain", "Qwen3Moe", **SIZES | MOE | {"moe_intermediate_size": 96})
    path, twin = save_fp8(tmp_path, plain, (32, 32))
    layout = layout | ({"eplb_rebalance_num_iterations": 2} if "enable_eplb" in layout else {})
    with tritium.Engine(path, device="cpu", max_total_tokens=256, max_running_requests=4, **layout) as engine:
        for prompt in PROMPTS:
            assert_oracle(twin, prompt, engine.generate(None, fixed(8), input_ids=prompt, return_logprob=True))


def test_a_quantised_model_takes_adapters_and_lends_its_memory_but_takes_no_floats(tmp_path):
    path, twin = save_packed(tmp_path, "gptq-ordered")
    folder, prompt = save_adapter(tmp_path / "adapter", twin), PROMPTS[0]
    options = {"device": "cpu", "max_total_tokens": 256, "activation_dtype": "model"}
    with tritium.Engine(path, lora_paths={"own": folder}, **options) as engine:
        for _ in range(2):
            result = engine.generate(None, fixed(6), input_ids=prompt, return_logprob=True, lora_path="own")
            assert_peft(twin, folder, prompt, result)
            engine.release_memory_occupation()
            engine.resume_memory_occupation()
            with pytest.raises(tritium.InputError, match="quantised"):
                engine.update_weights_from_disk(twin)


def test_a_row_has_the_same_bits_in_any_batch(moe):
    bench = Bench(moe, quantization="int4", enable_deterministic_inference=True, disable_radix_cache=True)
    alone, together = bench.run(PROMPTS[1:], fixed(6))[0], bench.run([*PROMPTS, prompt_of(9, 2)], fixed(6))[1]
    assert alone["meta_info"]["output_token_logprobs"] == together["meta_info"]["output_token_logprobs"]


def test_verify_takes_a_quantised_checkpoint_only_at_tiny_size(tmp_path, capsys):
    command = ["verify", save_packed(tmp_path, "awq")[0], "--device", "cpu"]
    assert run(command) == 2 and "use --tiny" in capsys.readouterr().err
    assert run([*command, "--tiny"]) == 0


def test_tune_knows_the_keys_that_run(tmp_path, moe, capsys):
    path = save_fp8(tmp_path, moe, (32, 32))[0]
    (bench := Bench(path)).run(PROMPTS, fixed(2))
    used = {key.partition(" tokens=")[0] for key in bench.core.stats()["tuning"] if key.startswith("quantised")}
    run(["tune", "--model", path, "--dry-run", "--device", "cpu"])
    listed = capsys.readouterr().out
    assert len(used) >= 5 and [key for key in used if key.partition(" ")[2] not in listed] == []


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported"),
        ("fp8", "must have a quant_method"),
        ({"quant_method": "awq", "version": "gemv"}, "version='gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "bits=3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 1]}, "weight_block_size"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "marlin-24"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name(tmp_path, llama, scheme, message):
    with pytest.raises(tritium.InputError, match=message):
        tritium.Engine(copy_with(llama, tmp_path, tensors_of(llama), quantization_config=scheme), device="cpu")


@pytest.mark.parametrize(
    ("leaf", "change", "options", "message"),
    [
        ("scales", None, {}, "lacks its model.layers.0.mlp.up_proj.scales"),
        ("scales", lambda scales: scales * torch.inf, {}, "up_proj.qweight: it holds NaN or infinity"),
        ("scales", lambda scales: scales[:1], {}, "up_proj.qweight"),
        ("g_idx", torch.zeros_like, {}, "g_idx does not give each group"),
        ("bias", torch.ones_like, {}, "unused: model.layers.0.mlp.up_proj.bias"),
        ("bias", torch.clone, {"quantization": "fp8"}, r"already quantised \(gptq int4/32\)"),
    ],
)
def test_what_cannot_run_rightly_is_named(tmp_path, leaf, change, options, message):
    tensors = tensors_of(path := save_packed(tmp_path, "gptq")[0])
    old = tensors.pop(name := f"model.layers.0.mlp.up_proj.{leaf}")
    with pytest.raises(tritium.InputError, match=message):
        Bench(copy_with(path, tmp_path / "bad", tensors | ({name: change(old)} if change else {})), **options)
