"""Reads an adapter's `adapter_config.json`. Any setting with which PEFT would compute something else is refused."""

import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from reprlib import repr as brief
from typing import Any

from tritium import values
from tritium.errors import InputError

CONFIG = "adapter_config.json"
_MAX_CONFIG_BYTES = 4 << 20
_DEFAULT_RANK_AND_ALPHA = 8  # as in PEFT

_SUPPORTED_FIELDS = {
    "peft_type",
    "r",
    "lora_alpha",
    "rank_pattern",
    "alpha_pattern",
    "use_rslora",
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "bias",
    "init_lora_weights",
}
# The fields that cannot change what inference computes.
_IGNORED_FIELDS = {
    # Labels.
    "task_type",
    "base_model_name_or_path",
    "revision",
    "peft_version",
    "auto_mapping",
    # Settings for training.
    "inference_mode",
    "runtime_config",
    "lora_dropout",
    "merge_weights",
    # It tells how the model's weight is stored. The adapter's matrices are the same either way.
    "fan_in_fan_out",
    # Details of something that another field, or a tensor, switches on.
    "layers_pattern",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "corda_config",
    "astra_config",
    "loftq_config",
    "lora_ga_config",
    "ensure_weight_tying",
}
# The values of `init_lora_weights` that leave the model's weights alone. Others, such as PiSSA's, change them.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "nora")


class AdapterConfig:
    """Says which modules and parameters an adapter targets, and the rank and scale of each, by PEFT's rules.

    All names here are PEFT's: paths in transformers' model.
    """

    def __init__(self, path: Path) -> None:
        self.fields = _read_json(path)
        _check_supported(self.fields)
        self.modules = _as_selection(self.fields.get("target_modules"))
        self.excluded_modules = _as_selection(self.fields.get("exclude_modules"))
        self.parameters = frozenset(self.fields.get("target_parameters") or ())

    def targets_module(self, module: str) -> bool:
        """Return whether PEFT would wrap the linear layer with this name."""
        if not self.modules and not self.parameters:
            # PEFT would take a default for the model's type, and it never saves a config without its targets.
            raise InputError(f"its {CONFIG} has no target_modules")
        if not self._is_in_targeted_layer(module):
            return False
        return _selects(self.modules, module) and not _selects(self.excluded_modules, module)

    def targets_parameter(self, parameter: str) -> bool:
        """Return whether PEFT would wrap the parameter with this name."""
        return _selects(self.parameters, parameter)

    def rank(self, name: str) -> int:
        """Return the rank for a targeted module or parameter."""
        return values.integer(f"the rank of {name}", self._setting("rank_pattern", "r", name), 1)

    def scale(self, name: str) -> float:
        """Return the factor of the low-rank product for a targeted module or parameter."""
        alpha = values.number(f"the alpha of {name}", self._setting("alpha_pattern", "lora_alpha", name), -1e9, 1e9)
        rank = self.rank(name)
        is_rank_stabilised = values.flag("use_rslora", self.fields.get("use_rslora") or False)
        return alpha / (math.sqrt(rank) if is_rank_stabilised else rank)

    def _setting(self, patterns_field: str, default_field: str, name: str) -> Any:
        """Return the value of the first pattern that matches the end of the name, or else the default."""
        for pattern, value in (self.fields.get(patterns_field) or {}).items():
            if re.match(rf"(.*\.)?({pattern})$", name):
                return value
        return self.fields.get(default_field, _DEFAULT_RANK_AND_ALPHA)

    def _is_in_targeted_layer(self, module: str) -> bool:
        """Apply `layers_to_transform`, which does not restrict a regular expression or a module listed in full."""
        layers = self.fields.get("layers_to_transform")
        if layers in (None, []) or isinstance(self.modules, str) or module in self.modules:
            return True
        layer_ids = layers if isinstance(layers, list) else [layers]
        first_number = re.search(r"\.(\d+)\.", module)
        return first_number is not None and int(first_number[1]) in layer_ids


def _read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise InputError(f"{CONFIG} is larger than the limit of {_MAX_CONFIG_BYTES >> 20} MiB")
    fields = json.loads(path.read_bytes())
    if not isinstance(fields, dict):
        raise InputError(f"{CONFIG} must be a JSON object")
    return fields


def _check_supported(fields: dict[str, Any]) -> None:
    """Refuse anything but plain LoRA. A field that is unknown here is refused if it is set."""
    if fields.get("peft_type") != "LORA":
        raise InputError(f"peft_type={brief(fields.get('peft_type'))} is not supported; only LORA is")
    for name in sorted(fields.keys() - _SUPPORTED_FIELDS - _IGNORED_FIELDS):
        if fields[name] not in (None, False, [], {}):
            raise InputError(f"{name[:80]}={brief(fields[name])} in {CONFIG} is not supported")
    if fields.get("bias", "none") != "none":
        raise InputError(f"bias={brief(fields['bias'])} in {CONFIG} is not supported")
    initialisation = fields.get("init_lora_weights", True)
    if initialisation not in _PLAIN_INITIALISATIONS:
        raise InputError(
            f"init_lora_weights={brief(initialisation)} is not supported, since it may change the model's own weights; "
            "PEFT can save such an adapter as a plain one, with path_initial_model_for_weight_conversion"
        )


def _as_selection(field: Any) -> str | frozenset[str]:
    """Return a field that selects modules as a regular expression, or as a set of the names' endings."""
    return field if isinstance(field, str) else frozenset(field or ())


def _selects(selection: str | Collection[str], name: str) -> bool:
    """Return whether a regular expression matches a whole dotted name, or a set has the name's last words."""
    if isinstance(selection, str):
        return selection == "all-linear" or re.fullmatch(selection, name) is not None
    words = name.split(".")
    return any(".".join(words[first:]) in selection for first in range(len(words)))
