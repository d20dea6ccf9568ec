"""Reads `quantization_config` into a `Scheme`, with a function for each `quant_method`.

A `Scheme` describes the whole model. Each `Form` in it is the quantisation type of some weights, such as int4 in groups
of 128. The word "format" here is only the configs' own field of that name.
"""

import re
from collections.abc import Callable
from reprlib import repr as brief
from typing import Any

from tritium.errors import InputError, located
from tritium.kernels.linear.quantised import Form
from tritium.models.loading.quantised.compressed import read_compressed_tensors
from tritium.models.loading.quantised.fields import Config, one_of, read_block_shape, read_group_size
from tritium.models.loading.quantised.modelopt import ALGORITHM_FIELDS, is_mixed, read_modelopt
from tritium.models.loading.quantised.schemes import (
    ACTIVATION_BLOCK_SIZE,
    AT_LOAD,
    PER_BLOCK,
    PER_TENSOR,
    PER_TOKEN,
    QUANTISATION_FIELDS,
    ModuleSet,
    Scheme,
)

AT_LOAD_KINDS = "int8", "int4", "fp8"
MODELOPT_FILE = "hf_quant_config.json"
_AT_LOAD_GROUP_SIZE = 32
_MXFP4 = Form("fp4", 32)
_MODELOPT_ALIASES = "modelopt_fp8", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"
_SKIP_FIELDS = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
_E4M3_NAMES = "e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3fn", "torch.float8_e4m3fn"


def read_scheme(settings: Config, modelopt_config: Any = None) -> Scheme | None:
    """Return the scheme that config.json declares, or else ModelOpt's hf_quant_config.json."""
    config = _find_quantization_config(settings)
    with located(MODELOPT_FILE):
        from_modelopt = _read_modelopt_file(modelopt_config)
    if not config:
        return from_modelopt

    scheme = _read_quantization_config(config)
    if from_modelopt and from_modelopt.forms:
        if scheme.method == "modelopt":
            return from_modelopt
        if scheme.method == "fp8" and from_modelopt.rules:  # ModelOpt quantised some layers of an FP8 model again
            scheme = scheme._replace(rules=from_modelopt.rules)
        elif not from_modelopt.kinds <= scheme.kinds:
            raise InputError(f"config.json says {scheme}, but {MODELOPT_FILE} says {from_modelopt}")
    if settings.get("expert_dtype") == "fp4":  # as DeepSeek V4 has it
        return scheme._replace(experts=_MXFP4)
    return scheme


def canonical_method(name: str) -> str:
    """Return the key in `METHODS` for a method's name. SGLang and vLLM have a name for each algorithm of ModelOpt."""
    name = name.lower()
    return "modelopt" if name in _MODELOPT_ALIASES else name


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
    if not isinstance(config, dict) or not config.keys() & ALGORITHM_FIELDS:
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
    method = canonical_method(method)
    if method not in METHODS:
        known = ", ".join(name for name in METHODS if name != AT_LOAD)
        raise InputError(f"the quantisation method {method!r} is not supported; these are: {known}")
    try:
        scheme = METHODS[method](config)
        if method == "fp8" and is_mixed(config):
            # ModelOpt quantised some layers of an FP8 model again. Those that it skipped are still FP8.
            return scheme._replace(rules=read_modelopt(config).rules)
        return scheme._replace(skipped=_skipped_modules(config))
    except (AttributeError, LookupError, TypeError, re.error) as error:
        raise InputError(f"cannot read the quantization_config of {method}: {error!r}") from None


def _skipped_modules(config: Config) -> ModuleSet:
    """Return the modules in the first list that a config has, and those that GPTQ's `dynamic` excludes with `-:`."""
    listed: Any = next((config[field] for field in _SKIP_FIELDS if config.get(field)), ())
    dynamic_rules = config.get("dynamic") or ()
    excluded = [f"re:{rule.removeprefix('-:')}" for rule in dynamic_rules if rule.startswith("-:")]
    return ModuleSet.of([*listed, *excluded])


def _at_load(config: Config) -> Scheme:
    """Read the settings that the option `quantization` writes, for a checkpoint of floats."""
    kind = one_of(config, "quantising at load", "kind", *AT_LOAD_KINDS)
    form = Form(kind, _AT_LOAD_GROUP_SIZE) if kind == "int4" else Form(kind)
    return Scheme(AT_LOAD, form, form, fp8_activations=PER_TOKEN)


def _fp8(config: Config) -> Scheme:
    """Read FP8 settings, with a scale for each block if there is a `weight_block_size`."""
    one_of(config, "fp8", "fmt", *_E4M3_NAMES)
    method = config["quant_method"].lower()
    activation_scheme = config.get("activation_scheme") or "dynamic"
    activations = {"dynamic": PER_TOKEN, "static": PER_TENSOR}.get(activation_scheme)
    if not config.get("weight_block_size"):
        return Scheme(method, Form("fp8"), Form("fp8"), fp8_activations=activations)

    block_rows, block_columns = read_block_shape(config["weight_block_size"], "weight_block_size")
    if activations == PER_TOKEN:  # dynamic scales follow the weight's blocks
        activations = PER_BLOCK if block_columns == ACTIVATION_BLOCK_SIZE else None
    form = Form("fp8", block_columns)
    return Scheme(method, form, form, fp8_activations=activations, blocks=((block_rows, block_columns),))


def _awq(config: Config) -> Scheme:
    """Read AWQ's settings. Only the 4-bit GEMM version with zero points is supported."""
    one_of(config, "awq", "bits", 4)
    one_of(config, "awq", "version", "gemm")
    one_of(config, "awq", "format", "gemm")
    one_of(config, "awq", "zero_point", True)
    form = Form("int4", read_group_size(config), has_zeros=True)
    return Scheme("awq", form, form, blocks=((1, form.group),))


def _gptq(config: Config) -> Scheme:
    """Read GPTQ's settings. Version 1 stores each zero point less one, and `gptq_v2` stores it as it is."""
    bits = one_of(config, "gptq", "bits", 4, 8)
    one_of(config, "gptq", "pack_dtype", "int32")
    one_of(config, "gptq", "is_marlin_format", False)
    one_of(config, "gptq", "rotation", None)
    one_of(config, "gptq", "adapter", None)
    format_field = "checkpoint_format" if config.get("checkpoint_format") else "format"
    stored_format = one_of(config, "gptq", format_field, "gptq", "gptq_v2")
    form = Form(f"int{bits}", read_group_size(config), has_zeros=config.get("sym") is False)
    return Scheme("gptq", form, form, blocks=((1, form.group),), zero_offset=1 if stored_format == "gptq" else 0)


def _mxfp4(config: Config) -> Scheme:
    """Return MXFP4 for the experts alone, as GPT-OSS has it."""
    return Scheme("mxfp4", None, _MXFP4)


# The function that reads each `quant_method`.
METHODS: dict[str, Callable[[Config], Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": read_compressed_tensors,
    "modelopt": read_modelopt,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
    AT_LOAD: _at_load,
}
