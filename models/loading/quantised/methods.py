"""Reads `quantization_config` into a `Scheme`, with a function for each `quant_method`.

A `Scheme` describes the whole model. Each `Form` in it is the quantisation type of some weights, such as int4 in groups
of 128. The word "format" here is only the configs' own field of that name.
"""

import re
from collections.abc import Callable, Mapping
from reprlib import repr as brief
from typing import Any

from tritium import values
from tritium.errors import InputError, located
from tritium.kernels.linear.quantised import Form
from tritium.models.loading.quantised.schemes import AT_LOAD, QUANTISATION_FIELDS, Scheme, SkippedModules

AT_LOAD_KINDS = "int8", "int4", "fp8"
MODELOPT_FILE = "hf_quant_config.json"
_AT_LOAD_GROUP_SIZE = 128
_MXFP4 = Form("fp4", 32)
_SKIP_FIELDS = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
_E4M3_NAMES = "e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3fn", "torch.float8_e4m3fn"
_MODELOPT_ALGORITHMS = {"quant_algo": ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), "kv_cache_quant_algo": ("FP8", "INT8")}
_COMPRESSED_TENSORS_FORMATS = (
    "dense",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)

Config = Mapping[str, Any]


def read_scheme(settings: Config, modelopt_config: Any = None) -> Scheme | None:
    """Return the scheme that config.json declares, or else ModelOpt's hf_quant_config.json."""
    config = _find_quantization_config(settings)
    with located(MODELOPT_FILE):
        from_modelopt = _read_modelopt_file(modelopt_config)
    if not config:
        return from_modelopt

    scheme = _read_quantization_config(config)
    if from_modelopt and from_modelopt.dense:
        if scheme.method == "modelopt":
            return from_modelopt
        if not scheme.dense or scheme.dense.kind != from_modelopt.dense.kind:
            raise InputError(f"config.json says {scheme}, but {MODELOPT_FILE} says {from_modelopt}")
    if settings.get("expert_dtype") == "fp4":  # as DeepSeek V4 has it
        return scheme._replace(experts=_MXFP4)
    return scheme


def _find_quantization_config(settings: Config) -> Any:
    """Return the model's quantisation settings, or else those of its text part, or None."""
    for part in settings, settings.get("text_config") or {}:
        for field in QUANTISATION_FIELDS:
            if part.get(field):
                return part[field]
    return None


def _read_modelopt_file(contents: Any) -> Scheme | None:
    """Return None if there is no such file, or if it quantises neither the weights nor the cache."""
    if contents is None:
        return None
    config = contents.get("quantization", contents) if isinstance(contents, dict) else None
    if not isinstance(config, dict) or not config.keys() & _MODELOPT_ALGORITHMS.keys():
        raise InputError(f"it must have a quant_algo, got {brief(contents)}")
    if not config.get("quant_algo") and not config.get("kv_cache_quant_algo"):
        return None
    return _read_quantization_config(config | {"quant_method": "modelopt"})


def _read_quantization_config(config: Any) -> Scheme:
    """Have the method's function read the config, and add the modules that it skips."""
    if isinstance(config, dict) and "quant_algo" in config:  # older releases of ModelOpt name no method
        config = {"quant_method": "modelopt"} | config
    method = config.get("quant_method") if isinstance(config, dict) else None
    if not isinstance(method, str):
        raise InputError(f"quantization_config must have a quant_method, got {brief(config)}")
    method = method.lower()
    if method not in METHODS:
        known = ", ".join(name for name in METHODS if name != AT_LOAD)
        raise InputError(f"the quantisation method {method!r} is not supported; these are: {known}")
    try:
        return METHODS[method](config)._replace(skipped=_skipped_modules(config))
    except (AttributeError, LookupError, TypeError, re.error) as error:
        raise InputError(f"cannot read the quantization_config of {method}: {error!r}") from None


def _skipped_modules(config: Config) -> SkippedModules:
    """Return the modules in the first list that a config has, and those that GPTQ's `dynamic` excludes with `-:`."""
    listed: Any = next((config[field] for field in _SKIP_FIELDS if config.get(field)), ())
    dynamic_rules = config.get("dynamic") or ()
    excluded = [f"re:{rule.removeprefix('-:')}" for rule in dynamic_rules if rule.startswith("-:")]
    return SkippedModules.of([*listed, *excluded])


def _one_of(config: Config, method: str, field: str, *allowed: Any) -> Any:
    """Return a field's value, which must be among `allowed`. The first of those is the default."""
    value = allowed[0] if config.get(field) is None else config[field]
    if isinstance(value, str):
        value = value.lower()
    if value not in allowed:
        raise InputError(f"{method} with {field}={brief(value)} is not supported, only {', '.join(map(repr, allowed))}")
    return value


def _group_size(config: Config, default: int = 128) -> int:
    """Return how many inputs share a scale, with 0 in place of the configs' -1 for all."""
    return max(values.integer("group_size", config.get("group_size") or default, -1), 0)


def _block_shape(value: Any, field: str) -> tuple[int, int]:
    """Return the rows and columns of a block that is given as [128, 128] or as "128x128"."""
    sizes = value.split("x") if isinstance(value, str) else value
    if len(sizes) != 2:
        raise InputError(f"{field} must be two sizes, got {brief(value)}")
    numbers = [int(size) if str(size).isdigit() else size for size in sizes]
    return values.integer(field, numbers[0], 1), values.integer(field, numbers[1], 1)


def _at_load(config: Config) -> Scheme:
    """Read the settings that the option `quantization` writes, for a checkpoint of floats."""
    kind = _one_of(config, "quantising at load", "kind", *AT_LOAD_KINDS)
    form = Form(kind, _AT_LOAD_GROUP_SIZE, has_zeros=True) if kind == "int4" else Form(kind)
    return Scheme(AT_LOAD, form, form)


def _fp8(config: Config) -> Scheme:
    """Read FP8 settings, with a scale for each block if there is a `weight_block_size`."""
    _one_of(config, "fp8", "fmt", *_E4M3_NAMES)
    method = config["quant_method"].lower()
    if not config.get("weight_block_size"):
        return Scheme(method, Form("fp8"), Form("fp8"))
    block_rows, block_columns = _block_shape(config["weight_block_size"], "weight_block_size")
    form = Form("fp8", block_columns)
    return Scheme(method, form, form, blocks=((block_rows, block_columns),))


def _modelopt(config: Config) -> Scheme:
    """Read NVIDIA ModelOpt's settings. Without a `quant_algo`, only the cache has scales."""
    config = config.get("quantization", config)
    for field, supported in _MODELOPT_ALGORITHMS.items():
        if config.get(field) and config[field].upper() not in supported:
            raise InputError(f"modelopt with {field}={config[field]!r} is not supported, only {', '.join(supported)}")
    form = Form("fp8") if config.get("quant_algo") else None
    return Scheme("modelopt", form, form)


def _awq(config: Config) -> Scheme:
    """Read AWQ's settings. Only the 4-bit GEMM version with zero points is supported."""
    _one_of(config, "awq", "bits", 4)
    _one_of(config, "awq", "version", "gemm")
    _one_of(config, "awq", "format", "gemm")
    _one_of(config, "awq", "zero_point", True)
    form = Form("int4", _group_size(config), has_zeros=True)
    return Scheme("awq", form, form, blocks=((1, form.group),))


def _gptq(config: Config) -> Scheme:
    """Read GPTQ's settings. Version 1 stores each zero point less one, and `gptq_v2` stores it as it is."""
    bits = _one_of(config, "gptq", "bits", 4, 8)
    _one_of(config, "gptq", "pack_dtype", "int32")
    _one_of(config, "gptq", "is_marlin_format", False)
    _one_of(config, "gptq", "rotation", None)
    _one_of(config, "gptq", "adapter", None)
    format_field = "checkpoint_format" if config.get("checkpoint_format") else "format"
    stored_format = _one_of(config, "gptq", format_field, "gptq", "gptq_v2")
    form = Form(f"int{bits}", _group_size(config), has_zeros=config.get("sym") is False)
    return Scheme("gptq", form, form, blocks=((1, form.group),), zero_offset=1 if stored_format == "gptq" else 0)


def _compressed_tensors(config: Config) -> Scheme:
    """Read the settings of compressed-tensors. Of several groups of modules, the first gives the declared form."""
    method = "compressed-tensors"
    if config.get("transform_config"):
        raise InputError(f"{method} with a transform_config is not supported")
    _one_of(config.get("sparsity_config") or {}, f"{method}' sparsity_config", "format", "dense")
    module_groups = list((config.get("config_groups") or {}).values())
    for part in config, *module_groups:
        _one_of(part, method, "format", *_COMPRESSED_TENSORS_FORMATS)

    forms = []
    blocks = []
    for module_group in module_groups:
        weights = module_group.get("weights")
        if not weights:
            continue
        number_type = "int" if _one_of(weights, method, "type", "int", "float") == "int" else "fp"
        bits = _one_of(weights, method, "num_bits", 8, 4)
        if _one_of(weights, method, "strategy", "tensor", "channel", "group", "block") == "block":
            block_rows, block_columns = _block_shape(weights["block_structure"], "block_structure")
        else:
            block_rows = 1
            block_columns = _group_size(weights, default=-1)
        forms.append(Form(f"{number_type}{bits}", block_columns, has_zeros=weights.get("symmetric") is False))
        blocks.append((block_rows, block_columns))
    form = forms[0] if forms else None
    return Scheme(method, form, form, blocks=tuple(blocks))


def _mxfp4(config: Config) -> Scheme:
    """Return MXFP4 for the experts alone, as GPT-OSS has it."""
    return Scheme("mxfp4", None, _MXFP4)


# The function that reads each `quant_method`.
METHODS: dict[str, Callable[[Config], Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
    AT_LOAD: _at_load,
}
