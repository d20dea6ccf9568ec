"""Quantised checkpoints as their formats' own libraries write them, each beside a twin with the dequantised weights."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

import tritium
from support import fixed, save_tiny
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.loader import checkpoint_tensors
from tritium.models.weights.blocks import MatrixPart
from tritium.models.weights.weight import Weight

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mlp_only_layers": [1]}
PACKED = Path(__file__).parents[1] / "models" / "quantised" / "packed"
MODELOPT = PACKED.with_name("modelopt")
GROUP = 32
INPUT_SCALE = 0.03125  # of every static layer that `save_compressed` writes
# The files in PACKED: each one's quantization_config.
PACKINGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
    "gptq-ordered": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False, "desc_act": True},
    "gptq-8": {"quant_method": "gptq", "bits": 8, "group_size": -1, "sym": False, "desc_act": False},
}
ONE_LAYER = SIZES | {"num_hidden_layers": 1}


def tensors_of(path):
    return load_file(Path(path, "model.safetensors"))


def copy_with(path, folder, tensors, **settings):
    shutil.copytree(path, folder, dirs_exist_ok=True)
    save_file({name: each.clone().contiguous() for name, each in tensors.items()}, Path(folder, "model.safetensors"))
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return str(folder)


def pair(folder, path, quantised, floats, scheme, **settings):
    """Both replace the weights that `floats` names."""
    rest = {name: each for name, each in tensors_of(path).items() if name not in floats}
    return (
        copy_with(path, folder / "quantised", rest | quantised, quantization_config=scheme, **settings),
        copy_with(path, folder / "twin", rest | floats),
    )


def on_a_grid(scheme, shape, seed):
    """A weight that the scheme holds exactly, with its scales and zeros [outputs, groups] and its inputs' groups."""
    random, (outputs, inputs), levels = np.random.RandomState(seed), shape, 1 << scheme["bits"]
    groups = np.arange(inputs) // (inputs if scheme["group_size"] < 0 else scheme["group_size"])
    groups = random.permutation(groups) if scheme.get("desc_act") else groups
    scales = random.randint(4, 16, (outputs, groups.max() + 1)) / (16 * levels)
    zeros = levels // 2 + random.randint(-3, 4, scales.shape) * (not scheme.get("sym"))
    weight = (random.randint(0, levels, shape) - zeros[:, groups]) * scales[:, groups]
    return *(torch.tensor(each).float() for each in (weight, scales, zeros)), torch.tensor(groups).int()


def projections(tensors):
    return {name: each for name, each in sorted(tensors.items()) if name.endswith("_proj.weight")}


def save_packed(folder, name):
    path = save_tiny(folder / "plain", **ONE_LAYER)
    weights = enumerate(projections(tensors_of(path)).items())
    floats = {own: on_a_grid(PACKINGS[name], each.shape, seed)[0] for seed, (own, each) in weights}
    return pair(folder, path, load_file(PACKED / f"{name}.safetensors"), floats, PACKINGS[name])


def save_fp8(folder, path, block, pattern=r"_proj(_with_mqa)?\.weight$", scale_fmt="float"):
    """By transformers' conversions. A `block` of None gives a scale to each tensor."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    owner, quantised, floats = SimpleNamespace(quantization_config=config), {}, {}
    for name, weight in tensors_of(path).items():
        if re.search(pattern, name) and len(made := Fp8Quantize(owner).convert({name: weight})) == 2:
            quantised |= made
            floats[name] = Fp8Dequantize(owner)._dequantize_one(*made.values(), torch.float32)
    assert floats
    return pair(folder, path, quantised, floats, json.loads(config.to_json_string(use_diff=False)))


def save_compressed(folder, path, preset, ignore=("lm_head", "re:.*gate$"), **changes):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = (
        transformers.AutoModelForCausalLM.from_pretrained(path),
        preset_name_to_scheme(preset, ["Linear"]),
    )
    scheme.weights = args = scheme.weights.model_copy(update=changes)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore)))
    layers = {name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")}
    for layer in layers.values():
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        blocks = layer.weight.data.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = generate_gparam(blocks.min(), blocks.max())
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(INPUT_SCALE)
        global_scale = getattr(layer, "weight_global_scale", None)
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale)
        layer.weight_scale.data = scales.view(layer.weight_scale.shape)
        layer.weight_zero_point.data = zeros.view(layer.weight_zero_point.shape)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    quantised = copy_with(path, folder / "quantised", model.state_dict())
    compressor.update_config(quantised)
    compressor.decompress_model(model)
    floats = {f"{name}.weight": layer.weight.data.float() for name, layer in layers.items()}
    return quantised, copy_with(path, folder / "twin", tensors_of(path) | floats)


def save_mxfp4(folder):
    """GPT-OSS with random codes, whose values are those that transformers reads."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes = SIZES | {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2}
    path, generator = save_tiny(folder / "plain", "GptOss", **sizes), torch.Generator().manual_seed(0)
    quantised, floats = {}, {}
    for name, weight in tensors_of(path).items():
        if re.search(r"experts\.\w+_proj$", name):
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks = torch.randint(256, (*shape, 16), generator=generator).byte()
            scales = torch.randint(121, 125, shape, generator=generator).byte()
            quantised |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return pair(folder, path, quantised, floats, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})


def save_modelopt_source(folder):
    """Write the model that ModelOpt quantised. Its first layer has experts, and its second a dense MLP."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    return save_tiny(folder, "Qwen3Moe", **sizes, **MOE | {"moe_intermediate_size": 32})


def probe(weight):
    """Return a weight's product with a fixed vector, which stands for the weight in less room."""
    return weight.float() @ torch.arange(weight.shape[1]).float().cos()


def save_modelopt_sample(folder, name):
    """Complete a sample that ModelOpt wrote. Its twin has our own decoding, which a test compares with ModelOpt's."""
    plain = save_modelopt_source(folder / "plain")
    written = {key: tensor for key, tensor in tensors_of(MODELOPT / name).items() if not key.endswith(".probe")}
    settings = json.loads((MODELOPT / name / "quantization_config.json").read_text())
    path = copy_with(plain, folder / "quantised", tensors_of(plain) | written, quantization_config=settings)
    shutil.copy(MODELOPT / name / "hf_quant_config.json", path)
    floats = {key: matrix.dequantise() for key, matrix in matrices_of(path).items()}
    return path, copy_with(plain, folder / "twin", tensors_of(plain) | floats)


def matrices_of(path):
    """Return each quantised weight of a checkpoint, as the loader decodes it."""
    quantised = [tensor for tensor in checkpoint_tensors(Checkpoint(path)) if tensor.read_matrix]
    whole = MatrixPart(None, slice(None), slice(None))
    return {tensor.name: tensor.read_matrix(whole, torch.device("cpu")) for tensor in quantised}


def forms_of(bench):
    """Return the form of each quantised weight of a running model."""
    weights = {name: module for name, module in bench.core.runner.model.named_modules() if isinstance(module, Weight)}
    forms = {name: getattr(weight.format, "form", None) for name, weight in weights.items()}
    return {name: form for name, form in forms.items() if form is not None and form.kind != "plain"}


def cached_tokens(path, storage, prompt, **options):
    """Return how many of a prompt's tokens a new engine finds in stored pages. It then stores its own."""
    options |= {"device": "cpu", "page_size": 4, "max_total_tokens": 64, "hicache_prefetch_threshold": 1}
    options |= {"enable_hierarchical_cache": True, "hicache_storage_url": storage, "hicache_prefetch_timeout": 60}
    with tritium.Engine(path, **options) as engine:
        return engine.generate(None, fixed(1), input_ids=prompt)["meta_info"]["cached_tokens"]
