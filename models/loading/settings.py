"""The contents of config.json: the checks and corrections on their way to a config object of transformers."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from tritium import values
from tritium.errors import InputError
from tritium.models.loading.kimi_configs import respell_kimi_k25, respell_kimi_linear
from tritium.models.loading.quantised.schemes import QUANTISATION_FIELDS

_SIZE_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
)
_LONGCAT_ARCHITECTURES = ["LongcatFlashForCausalLM"], ["LongcatFlashNgramForCausalLM"]
# Model types that are one of transformers' under another name.
MODEL_TYPE_ALIASES = {"kimi_k2": "deepseek_v3"}
# By model type: what translates the fields of published configs into those of transformers' class.
_RESPELLINGS = {"kimi_k25": respell_kimi_k25, "kimi_linear": respell_kimi_linear}
_SPECIAL_FLOATS = "Infinity", "-Infinity", "NaN"


def settle_model_type(settings: dict[str, Any], path: Path) -> None:
    """Require `architectures` and `model_type`, and correct the type where published configs have another."""
    architectures = settings.get("architectures")
    if architectures in _LONGCAT_ARCHITECTURES and settings.get("model_type") in (None, "longcat_flash_ngram"):
        settings["model_type"] = "longcat_flash"  # its makers' configs leave the type to their own code

    names = architectures if isinstance(architectures, list) else []
    if not names or not all(isinstance(name, str) for name in (*names, settings.get("model_type"))):
        raise InputError(f"{path} must have `architectures` and `model_type`")

    if settings["model_type"] == "mistral" and "layer_types" in settings:
        settings["model_type"] = "ministral"  # as transformers reads it


def config_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings as a config class takes them. transformers is not told of any quantisation."""
    arguments: dict[str, Any] = _with_special_floats(copy.deepcopy(settings))
    del arguments["model_type"]
    if settings["model_type"] in _RESPELLINGS:
        _RESPELLINGS[settings["model_type"]](arguments)
    for part in arguments, arguments.get("text_config") or {}:
        for name in QUANTISATION_FIELDS:
            part.pop(name, None)
    return arguments


def add_missing_fields(config: Any, model_type: str) -> None:
    """Give a config the fields that it lacks and that the class of another model type has."""
    for name, default in vars(CONFIG_MAPPING[model_type]()).items():
        if not hasattr(config, name):
            setattr(config, name, _implied_value(config, name, default))


def check_sizes(config: Any, path: Path) -> None:
    """Refuse a size that is not a positive integer. A model without a limit on positions may have -1 for it."""
    for name in _SIZE_FIELDS:
        size = vars(config).get(name)
        if isinstance(size, int | float | str):
            values.integer(f"{name} in {path}", size, -1 if name == "max_position_embeddings" else 1)


def _implied_value(config: Any, name: str, default: Any) -> Any:
    """Return the value for a field that a config lacks. Head sizes follow from its other sizes, not from `default`."""
    if name == "head_dim":
        return config.hidden_size // config.num_attention_heads
    if name == "num_key_value_heads":
        return config.num_attention_heads
    return default


def _with_special_floats(value: Any) -> Any:
    """Decode {"__float__": "Infinity"} and the like, which transformers writes because JSON has no such numbers."""
    if isinstance(value, list):
        return [_with_special_floats(item) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and value.get("__float__") in _SPECIAL_FLOATS:
        return float(value["__float__"])
    return {name: _with_special_floats(item) for name, item in value.items()}
