"""Reads the `quantization_config` of compressed-tensors, which llm-compressor writes.

A `Scheme` describes the whole model. A `Form` is a weight's quantisation type, and a `Rule` gives one to some modules.
The word "format" here is only the config's own field of that name.
"""

from tritium.errors import InputError
from tritium.kernels.linear.quantised import Form
from tritium.models.loading.quantised.fields import Config, one_of, read_block_shape, read_group_size
from tritium.models.loading.quantised.schemes import (
    ACTIVATION_BLOCK_SIZE,
    NVFP4,
    PER_BLOCK,
    PER_TENSOR,
    PER_TOKEN,
    ModuleSet,
    Rule,
    Scheme,
)
from tritium.models.weights.quantised_matrix import FP8Activations

_METHOD = "compressed-tensors"
_FORMATS = (
    "dense",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "nvfp4-pack-quantized",
)


def read_compressed_tensors(config: Config) -> Scheme:
    """Return the scheme of the config's groups. One that names a module comes before one that names its class."""
    if config.get("transform_config"):
        raise InputError(f"{_METHOD} with a transform_config is not supported")
    one_of(config.get("sparsity_config") or {}, f"{_METHOD}' sparsity_config", "format", "dense")
    module_groups = list((config.get("config_groups") or {}).values())
    for part in config, *module_groups:
        one_of(part, _METHOD, "format", *_FORMATS)

    scheme = Scheme(_METHOD, None, None)
    rules = []
    blocks = []
    for module_group in module_groups:
        if not module_group.get("weights"):
            continue
        form, block = _read_weights(module_group["weights"])
        blocks.append(block)
        activations = _read_activations(module_group.get("input_activations") or {})
        targets = module_group.get("targets") or ["Linear"]
        if scheme.dense is None and any(target.endswith("Linear") for target in targets):
            scheme = scheme._replace(dense=form, experts=form, fp8_activations=activations)
        else:
            rules.append(Rule(ModuleSet.of(targets), form, activations))
    return scheme._replace(rules=tuple(rules), blocks=tuple(blocks))


def _read_weights(weights: Config) -> tuple[Form, tuple[int, int]]:
    """Return the form of a group's weights, and the numbers of rows and columns that share a scale."""
    number_type = "int" if one_of(weights, _METHOD, "type", "int", "float") == "int" else "fp"
    bits = one_of(weights, _METHOD, "num_bits", 8, 4)
    if one_of(weights, _METHOD, "strategy", "tensor", "channel", "group", "tensor_group", "block") == "block":
        block = read_block_shape(weights["block_structure"], "block_structure")
    else:
        block = 1, read_group_size(weights, default=-1)
    form = Form(f"{number_type}{bits}", block[1], has_zeros=weights.get("symmetric") is False)
    is_nvfp4 = (form.kind, form.group) == (NVFP4.kind, NVFP4.group)
    return NVFP4 if is_nvfp4 else form, block


def _read_activations(settings: Config) -> FP8Activations | None:
    """Return how a group's inputs are rounded to FP8. Any other rounding of them is not done, and gives None."""
    is_fp8 = settings.get("type") == "float" and settings.get("num_bits", 8) == 8
    if not is_fp8 or settings.get("symmetric") is False:
        return None
    if settings.get("group_size"):
        return PER_BLOCK if settings["group_size"] == ACTIVATION_BLOCK_SIZE else None
    # One dynamic scale for a whole tensor would make an answer depend on its batch, so each token gets its own.
    return PER_TOKEN if settings.get("dynamic") else PER_TENSOR
