"""ModelOpt's hf_quant_config.json, other spellings of FP8, and long lists of unquantised modules."""

import json
import re
from pathlib import Path

import pytest

from support import Bench, assert_oracle, fixed, prompt_of, save_tiny
from support.quantised import SIZES, copy_with, save_fp8, tensors_of
from tritium import InputError
from tritium.cli.main import run
from tritium.kernels.linear.quantised import Form
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.quantised.methods import read_scheme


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
@pytest.mark.parametrize("quant_algo", ["NVFP4", "MIXED_PRECISION"])
def test_models_refuses_an_algorithm_that_we_lack(fp8_and_twin, tmp_path, capsys, quant_algo, in_config):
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
