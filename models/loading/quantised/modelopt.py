"""Reads NVIDIA ModelOpt's settings, from hf_quant_config.json or from `quantization_config`.

A `Scheme` describes the whole model. A `Form` is a weight's quantisation type, and a `Rule` gives one to some modules.
"""

from collections import defaultdict
from reprlib import repr as brief
from typing import NamedTuple

from tritium.errors import InputError, located
from tritium.kernels.linear.quantised import Form
from tritium.models.loading.quantised.fields import Config, one_of
from tritium.models.loading.quantised.schemes import NVFP4, PER_TENSOR, PER_TOKEN, ModuleSet, Rule, Scheme
from tritium.models.weights.quantised_matrix import FP8Activations

ALGORITHM_FIELDS = "quant_algo", "kv_cache_quant_algo"
_MIXED = "MIXED_PRECISION"
_CACHE_ALGORITHMS = "FP8", "INT8"


class _Algorithm(NamedTuple):
    form: Form
    activations: FP8Activations | None = None


# NVFP4 and MXFP8 also declare activations in their own formats, which only Blackwell's tensor cores multiply.
_ALGORITHMS = {
    "FP8": _Algorithm(Form("fp8"), PER_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": _Algorithm(Form("fp8"), PER_TOKEN),
    "MXFP8": _Algorithm(Form("fp8", 32)),
    "NVFP4": _Algorithm(NVFP4),
    "W4A16_NVFP4": _Algorithm(NVFP4),
}


def read_modelopt(config: Config) -> Scheme:
    """Return the scheme of ModelOpt's settings. Without a `quant_algo`, only the cache has scales."""
    config = config.get("quantization", config)
    if config.get("kv_cache_quant_algo"):
        _read_name(config, "kv_cache_quant_algo", *_CACHE_ALGORITHMS)
    if not config.get("quant_algo"):
        return Scheme("modelopt", None, None)
    if is_mixed(config):
        return Scheme("modelopt", None, None, rules=_read_layers(config))
    form, activations = _read_algorithm(config)
    return Scheme("modelopt", form, form, fp8_activations=activations)


def is_mixed(config: Config) -> bool:
    """Return whether each module has an algorithm of its own, in `quantized_layers`."""
    return str(config.get("quant_algo")).upper() == _MIXED


def _read_layers(config: Config) -> tuple[Rule, ...]:
    """Return a rule for each algorithm in `quantized_layers`."""
    layers = config.get("quantized_layers")
    if not layers or not isinstance(layers, dict):
        raise InputError(f"modelopt with quant_algo={_MIXED!r} must have quantized_layers, got {brief(layers)}")
    modules: defaultdict[_Algorithm, list[str]] = defaultdict(list)
    for name, settings in layers.items():
        with located(name):
            modules[_read_algorithm(settings)].append(name)
    return tuple(Rule(ModuleSet.of(names), *algorithm) for algorithm, names in modules.items())


def _read_algorithm(settings: Config) -> _Algorithm:
    algorithm = _ALGORITHMS[_read_name(settings, "quant_algo", *_ALGORITHMS)]
    if algorithm.form.group:
        one_of(settings, "modelopt", "group_size", algorithm.form.group)
    return algorithm


def _read_name(settings: Config, field: str, *supported: str) -> str:
    """Return an algorithm's name in capitals. It must be among `supported`."""
    name = str(settings.get(field)).upper()
    if name not in supported:
        raise InputError(f"modelopt with {field}={settings.get(field)!r} is not supported, only {', '.join(supported)}")
    return name
