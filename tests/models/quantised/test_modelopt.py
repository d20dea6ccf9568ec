"""Checkpoints that ModelOpt wrote, other spellings of FP8, and long lists of unquantised modules."""

import json
import re
from pathlib import Path

import pytest
import torch

import tritium
from support import Bench, assert_oracle, fixed, prompt_of, save_tiny
from support.quantised import (
    MODELOPT,
    SIZES,
    copy_with,
    forms_of,
    matrices_of,
    probe,
    save_fp8,
    save_modelopt_sample,
    tensors_of,
)
from support.v4 import save_v4
from tritium import InputError
from tritium.cli.main import run
from tritium.kernels.linear.quantised import Form
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.quantised.methods import read_scheme
from tritium.models.weights.quantised_matrix import FP8Activations

NVFP4 = Form("fp4", 16, has_output_scales=True)
SAMPLE_FORMS = {"fp8": {Form("fp8")}, "nvfp4": {NVFP4}, "mixed": {Form("fp8"), Form("fp8", 32), NVFP4}}
PROMPT = prompt_of(9)
UP_PROJ = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Each sample's checkpoint, and its twin with the dequantised weights."""
    return {name: save_modelopt_sample(tmp_path_factory.mktemp(name), name) for name in SAMPLE_FORMS}


@pytest.mark.parametrize("name", SAMPLE_FORMS)
def test_weights_are_decoded_as_modelopt_decodes_them(samples, name):
    written = tensors_of(MODELOPT / name)
    expected = {key.removesuffix(".probe"): value for key, value in written.items() if key.endswith(".probe")}
    found = {key: probe(matrix.dequantise()) for key, matrix in matrices_of(samples[name][0]).items()}
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", SAMPLE_FORMS)
def test_a_sample_equals_its_twin_and_random_weights_take_its_forms(samples, name):
    path, twin = samples[name]
    bench = Bench(path)
    assert_oracle(twin, PROMPT, bench.run([PROMPT], fixed(3), logprob_start_len=0)[0])
    forms = forms_of(bench)
    assert set(forms.values()) == SAMPLE_FORMS[name]
    assert forms_of(Bench(path, load_format="dummy")) == forms


@pytest.mark.parametrize("name", SAMPLE_FORMS)
def test_either_file_alone_declares_the_same(samples, name):
    checkpoint = Checkpoint(samples[name][0])
    assert read_scheme(checkpoint.settings) == read_scheme({}, checkpoint.modelopt_config) == checkpoint.scheme


def test_each_layer_of_a_mixture_has_its_own_activations(samples):
    path = samples["mixed"][0]
    tensors = tensors_of(path)
    expected = {"model.layers.1.self_attn.o_proj.weight": FP8Activations("token")}
    for part in "qkvo":
        module = f"model.layers.0.self_attn.{part}_proj"
        expected[f"{module}.weight"] = FP8Activations("tensor", float(tensors[f"{module}.input_scale"]))
    assert {name: matrix.activations for name, matrix in matrices_of(path).items() if matrix.activations} == expected


def test_tune_and_models_understand_a_mixture(samples, capsys):
    path = samples["mixed"][0]
    bench = Bench(path, quantization="modelopt_mixed")
    bench.run([PROMPT], fixed(2))
    used = {key.partition(" tokens=")[0] for key in bench.core.stats()["tuning"] if key.startswith("quantised")}
    assert run(["models", path]) == 0
    run(["tune", "--model", path, "--dry-run", "--device", "cpu"])
    listed = capsys.readouterr().out
    assert len(used) >= 5
    assert [key for key in used if key.partition(" ")[2] not in listed] == []


@pytest.mark.slow
def test_ranks_split_a_mixture(samples):
    path, twin = samples["mixed"]
    with tritium.Engine(path, device="cpu", max_total_tokens=256, max_running_requests=4, tp_size=2) as engine:
        assert_oracle(twin, PROMPT, engine.generate(None, fixed(4), input_ids=PROMPT, return_logprob=True))


@pytest.mark.parametrize(
    ("leaf", "change", "message"),
    [
        ("weight_scale_2", None, f"lacks its {UP_PROJ}.weight_scale_2"),
        ("weight_scale_2", lambda scale: scale * torch.inf, "NaN or infinity"),
        ("weight_scale_2", lambda scale: scale.repeat(2), "global scale must be one number"),
        ("weight_scale", lambda scales: (-scales.float()).to(scales.dtype), "NaN or negative"),
        ("weight_scale", lambda scales: scales[:, :1], "do not fit"),
    ],
)
def test_broken_nvfp4_scales_are_named(samples, tmp_path, leaf, change, message):
    path = samples["nvfp4"][0]
    tensors = tensors_of(path)
    old = tensors.pop(f"{UP_PROJ}.{leaf}")
    if change is not None:
        tensors[f"{UP_PROJ}.{leaf}"] = change(old)
    with pytest.raises(InputError, match=message):
        matrices_of(copy_with(path, tmp_path, tensors))


def test_nvfp4_experts_may_replace_those_of_an_fp8_model(tmp_path):
    """NVIDIA's DeepSeek V4 has these settings. What ModelOpt skips stays FP8, and names are DeepSeek's own."""
    settings = {
        "quant_method": "fp8",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {"layers.1.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}},
        "ignore": ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"],
    }
    plain = save_v4(tmp_path / "plain", hidden_size=64)
    path = copy_with(plain, tmp_path / "mixed", {}, quantization_config=settings, expert_dtype="fp4")
    forms = forms_of(Bench(path, load_format="dummy"))
    assert forms["layers.0.mlp.experts.gate_up_proj"] == Form("fp4", 32)
    assert forms["layers.1.mlp.experts.gate_up_proj"] == NVFP4
    assert {form for name, form in forms.items() if ".experts." not in name} == {Form("fp8")}


@pytest.fixture(scope="module")
def fp8_and_twin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    return save_fp8(folder, save_tiny(folder / "plain", **SIZES), None)


def save_modelopt(source, folder, quant_algo, quantization_config=None):
    tensors = {name.removesuffix("_inv"): tensor.squeeze() for name, tensor in tensors_of(source).items()}
    path = copy_with(source, folder, tensors, quantization_config=quantization_config)
    quantization = {"quant_algo": quant_algo, "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    contents = {"producer": {"name": "modelopt"}, "quantization": quantization}
    Path(path, "hf_quant_config.json").write_text(json.dumps(contents))
    return path


@pytest.mark.parametrize("in_config", [None, {"quant_method": "modelopt", "quant_algo": "FP8"}])
def test_modelopt_fp8_equals_its_dequantised_twin(fp8_and_twin, tmp_path, in_config):
    source, twin = fp8_and_twin
    prompt = prompt_of(9)
    (result,) = Bench(save_modelopt(source, tmp_path, "FP8", in_config)).run([prompt], fixed(3))
    assert_oracle(twin, prompt, result)


@pytest.mark.parametrize("in_config", [None, {"quant_method": "fp8"}])
@pytest.mark.parametrize("quant_algo", ["NVFP4_AWQ", "W4A8_AWQ", "MIXED_PRECISION"])
def test_models_refuses_settings_that_cannot_run(fp8_and_twin, tmp_path, capsys, quant_algo, in_config):
    path = save_modelopt(fp8_and_twin[0], tmp_path, quant_algo, in_config)
    assert run(["models", path]) == 1
    assert re.search(f"refused: .*hf_quant_config.json.*{quant_algo}", capsys.readouterr().out)


def test_two_files_that_name_different_methods_are_refused(fp8_and_twin, tmp_path):
    path = save_modelopt(fp8_and_twin[0], tmp_path, "FP8", {"quant_method": "awq"})
    with pytest.raises(InputError, match=r"config\.json says awq .* hf_quant_config\.json says modelopt"):
        _ = Checkpoint(path).scheme


def test_e4m3_has_other_names_and_e5m2_is_none_of_them():
    def scheme(fmt):
        return read_scheme({"quantization_config": {"quant_method": "fp8", "fmt": fmt}})

    assert scheme("float8_e4m3fn") == scheme("e4m3")
    with pytest.raises(InputError, match="e5m2"):
        scheme("e5m2")


def test_hundreds_of_skipped_modules_are_matched_without_compiling_again(monkeypatch):
    skipped = [f"model.layers.{i}.self_attn.indexer" for i in range(712)]
    skipped += [f"model.layers.{i}.*.gate" for i in range(600)]
    skipped += ["k_proj", r"re:.*\.7\.mlp"]
    scheme = read_scheme({"quantization_config": {"quant_method": "fp8", "modules_to_not_convert": skipped}})

    expected = {
        "layers.711.self_attn.indexer.wk": None,
        "layers.712.self_attn.indexer.wk": Form("fp8"),
        "layers.3.self_attn.indexer_proj": Form("fp8"),
        "layers.3.self_attn.k_proj": None,
        "layers.3.mlp.gate": None,
        "layers.3.mlp.gate_proj": Form("fp8"),
        "layers.7.mlp.gate_proj": None,
    }
    with monkeypatch.context() as patch:
        patch.setattr(re, "_compile", None)  # every function of `re` that takes a pattern's text calls this
        forms = {name: scheme.form(name, 128, False) for name in expected}
    assert forms == expected
