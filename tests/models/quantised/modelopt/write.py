"""Writes the folders beside it with NVIDIA ModelOpt 0.49.0, which is too heavy for the tests to install.

pip install --no-deps --target FOLDER nvidia-modelopt==0.49.0
pip install --no-deps --target FOLDER omegaconf antlr4-python3-runtime==4.9.3 "pulp<4" nvidia-ml-py
PYTHONPATH=tests:FOLDER python tests/models/quantised/modelopt/write.py

Each folder has what ModelOpt's export adds to the plain checkpoint or changes in it. `NAME.probe` is no part of the
export: it is the `probe` of the weight as ModelOpt itself decodes it.
"""

import copy
import json
import tempfile
from pathlib import Path
from unittest import mock

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.nn import TensorQuantizer
from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor
from safetensors.torch import save_file

from support import prompt_of
from support.quantised import MODELOPT, probe, save_modelopt_source, tensors_of

# For each sample, the preset of the modules that match each pattern.
SAMPLES = {
    "fp8": {"*": mtq.FP8_DEFAULT_CFG},
    "nvfp4": {"*": mtq.NVFP4_DEFAULT_CFG},
    "mixed": {
        "*layers.0.self_attn*": mtq.FP8_DEFAULT_CFG,
        "*layers.0.mlp.experts*": mtq.NVFP4_DEFAULT_CFG,
        "*layers.1.self_attn.o_proj*": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
        "*layers.1.mlp.gate_proj*": mtq.W4A16_NVFP4_CFG,
        "*layers.1.mlp.up_proj*": mtq.W4A16_NVFP4_CFG,
        "*layers.1.mlp.down_proj*": mtq.MXFP8_DEFAULT_CFG,
    },
}


def combine(presets):
    """Return a config that applies each preset to the modules of its pattern."""
    if "*" in presets:
        return presets["*"]
    rules = [{"quantizer_name": "*", "enable": False}]
    for pattern, preset in presets.items():
        for rule in copy.deepcopy(preset["quant_cfg"]):
            if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                rules.append(rule | {"quantizer_name": pattern + rule["quantizer_name"][1:]})
    return {"quant_cfg": rules, "algorithm": "max"}


def decode(name, tensors):
    """Return a weight as ModelOpt decodes it."""
    codes, scales = tensors[name], tensors[f"{name}_scale"]
    if codes.dtype == torch.uint8:
        weight = NVFP4QTensor(torch.Size((len(codes), 2 * codes.shape[1])), torch.float32, codes)
        return weight.dequantize(scale=scales, double_scale=tensors[f"{name}_scale_2"], block_sizes={-1: 16})
    if scales.dtype == torch.uint8:
        return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scales)
    return codes.float() * scales.reshape(-1, 1)


def write(sample, presets, scratch):
    source = save_modelopt_source(scratch / "plain")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    # Simulated rounding needs a GPU. It plays no part in calibration or in what is exported.
    with mock.patch.object(TensorQuantizer, "_fake_quantize", lambda self, inputs: inputs):
        mtq.quantize(model, combine(presets), lambda model: model(torch.tensor([prompt_of(40)])))
        export_hf_checkpoint(model, export_dir=scratch / "exported")

    plain = tensors_of(source)
    exported = tensors_of(scratch / "exported")
    assert plain.keys() <= exported.keys()
    changed = {}
    for name, tensor in exported.items():
        if name in plain and tensor.dtype == plain[name].dtype:
            assert torch.equal(tensor, plain[name])
            continue
        changed[name] = tensor
        if name in plain:
            decoded = decode(name, exported)
            assert (decoded - plain[name]).norm() < 0.12 * plain[name].norm()
            changed[f"{name}.probe"] = probe(decoded)

    folder = MODELOPT / sample
    folder.mkdir(exist_ok=True)
    save_file(changed, folder / "model.safetensors")
    config = json.loads((scratch / "exported" / "config.json").read_text())["quantization_config"]
    (folder / "quantization_config.json").write_text(json.dumps(config, indent=1) + "\n")
    (folder / "hf_quant_config.json").write_text((scratch / "exported" / "hf_quant_config.json").read_text() + "\n")


for sample, presets in SAMPLES.items():
    with tempfile.TemporaryDirectory() as scratch:
        write(sample, presets, Path(scratch))
