"""compressed-tensors' NVFP4 and its groups of modules, and the activations that each FP8 method declares."""

import pytest
import torch

from support import Bench, assert_oracle, fixed, prompt_of, save_tiny
from support.quantised import (
    INPUT_SCALE,
    SIZES,
    copy_with,
    forms_of,
    matrices_of,
    projections,
    save_compressed,
    save_modelopt_source,
    tensors_of,
)
from tritium.kernels.linear.quantised import Form
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.quantised.methods import read_scheme
from tritium.models.weights.quantised_matrix import FP8Activations

NVFP4 = Form("fp4", 16, has_output_scales=True)
STATIC = FP8Activations("tensor", INPUT_SCALE)
PER_TOKEN = FP8Activations("token")
PER_BLOCK = FP8Activations("block")
UP_PROJ = "layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = SIZES | {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8, "num_hidden_layers": 1}
    return save_tiny(tmp_path_factory.mktemp("llama"), **sizes)


def activations_of(path):
    return {matrix.activations for matrix in matrices_of(path).values()}


@pytest.mark.parametrize("preset", ["NVFP4", "NVFP4A16"])
def test_nvfp4_is_decoded_as_its_library_decodes_it(tmp_path, llama, preset):
    path, twin = save_compressed(tmp_path, llama, preset)
    found = {name: matrix.dequantise() for name, matrix in matrices_of(path).items()}
    # The library's own result is in bfloat16.
    torch.testing.assert_close(found, projections(tensors_of(twin)), rtol=2**-8, atol=0)
    assert set(forms_of(Bench(path)).values()) == {NVFP4}


def test_nvfp4_experts_equal_their_twin(tmp_path):
    """transformers stacks its experts in memory, so the library is given one matrix at a time."""
    from compressed_tensors.compressors import NVFP4PackedCompressor
    from compressed_tensors.quantization import QuantizationConfig, dequantize, preset_name_to_scheme, quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    plain = save_modelopt_source(tmp_path / "plain")
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    quantised, floats = tensors_of(plain), tensors_of(plain)
    for name, weight in projections(tensors_of(plain)).items():
        global_scale = generate_gparam(weight.min(), weight.max())
        scales, _ = calculate_qparams(*weight.unflatten(1, (-1, 16)).aminmax(dim=2), scheme.weights, global_scale)
        state = {"weight": quantised.pop(name), "weight_scale": scales, "weight_global_scale": global_scale}
        for leaf, tensor in NVFP4PackedCompressor.compress(state, scheme).items():
            quantised[name.removesuffix("weight") + leaf] = tensor
        codes = quantize(weight, scales, None, scheme.weights, global_scale=global_scale)
        floats[name] = dequantize(codes, scales, args=scheme.weights, global_scale=global_scale)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="nvfp4-pack-quantized")
    path = copy_with(plain, tmp_path / "nvfp4", quantised, quantization_config=config.model_dump(mode="json"))

    bench = Bench(path)
    prompt = prompt_of(9)
    (result,) = bench.run([prompt], fixed(3), logprob_start_len=0)
    assert_oracle(copy_with(plain, tmp_path / "twin", floats), prompt, result)
    assert forms_of(bench)["layers.0.mlp.experts.down_proj"] == NVFP4
    assert forms_of(Bench(path, load_format="dummy")) == forms_of(bench)


def test_a_group_that_names_a_module_comes_before_one_for_all_linear_layers():
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    groups = {
        "group_0": preset_name_to_scheme("NVFP4", ["Linear"]),
        "group_1": preset_name_to_scheme("FP8_DYNAMIC", [r"re:model\.layers\.\d+\.self_attn", "down_proj"]),
    }
    config = QuantizationConfig(config_groups=groups, format="mixed-precision", ignore=["re:.*k_proj"])
    scheme = read_scheme({"quantization_config": config.model_dump(mode="json")})
    expected = {
        "layers.0.self_attn.q_proj": (Form("fp8"), PER_TOKEN),
        "layers.0.self_attn.k_proj": (None, None),
        "layers.0.mlp.down_proj": (Form("fp8"), PER_TOKEN),
        UP_PROJ: (NVFP4, None),
    }
    assert {name: (scheme.form(name, 64, False), scheme.activations(name, False)) for name in expected} == expected


@pytest.mark.parametrize(
    ("preset", "expected"),
    [("FP8", STATIC), ("FP8_DYNAMIC", PER_TOKEN), ("FP8_BLOCK", PER_BLOCK), ("W8A8", None), ("MXFP8A16", None)],
)
def test_presets_declare_their_activations(tmp_path, llama, preset, expected):
    ignore = ["lm_head", "re:.*[kv]_proj"]  # which are smaller than a block
    path, _ = save_compressed(tmp_path, llama, preset, ignore)
    assert activations_of(path) == {expected}
    from_config = Checkpoint(path).scheme.activations(UP_PROJ, False)
    assert from_config == (FP8Activations("tensor", 1.0) if expected is STATIC else expected)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, PER_TOKEN),
        ({"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}, PER_BLOCK),
        ({"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}, None),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, PER_TOKEN),
        ({"quant_method": "at_load", "kind": "fp8"}, PER_TOKEN),
        ({"quant_method": "at_load", "kind": "int8"}, None),
    ],
)
def test_other_methods_declare_their_activations(settings, expected):
    assert read_scheme({"quantization_config": settings}).activations(UP_PROJ, False) == expected


@pytest.mark.parametrize("leaf", ["input_scale", "activation_scale"])
def test_a_static_layer_without_a_usable_scale_becomes_dynamic(tmp_path, llama, leaf):
    path, _ = save_compressed(tmp_path, llama, "FP8")
    tensors = {name.replace("input_scale", leaf): tensor for name, tensor in tensors_of(path).items()}
    tensors[f"model.{UP_PROJ}.{leaf}"] = torch.zeros(1)
    settings = {"quant_method": "fp8", "activation_scheme": "static"}
    matrices = matrices_of(copy_with(path, tmp_path / "static", tensors, quantization_config=settings))
    assert matrices.pop(f"model.{UP_PROJ}.weight").activations == PER_TOKEN
    assert {matrix.activations for matrix in matrices.values()} == {STATIC}
