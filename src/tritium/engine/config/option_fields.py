"""Declares an option as a dataclass field, and checks a value against that declaration."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import Field, field, fields
from decimal import Decimal
from math import inf
from typing import Any, get_args

from tritium import values
from tritium.errors import InputError, unknown_name

COUNTS_WITH_UNITS = "context_length", "max_total_tokens"
_UNITS = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


def option(default: Any, help: str, **rules: Any) -> Any:
    """Declare an option. The rules are `choices`, the bounds `low` and `high`, and `aliases` for its name."""
    return field(default=default, metadata={"help": help, **rules})


def spellings(option: Field[Any]) -> tuple[str, ...]:
    """Return an option's name, followed by its aliases."""
    return option.name, *option.metadata.get("aliases", ())


def kind_of(option: Field[Any]) -> type:
    """Return the type of an option's value: `int` for `int | None`, and `str` for `tuple[str, ...]`."""
    type_arguments = get_args(option.type) or (option.type,)
    return type_arguments[0]


def options_by_spelling(*option_classes: Any) -> dict[str, Field[Any]]:
    """Return the options of these dataclasses, each under its name and its aliases."""
    options: dict[str, Field[Any]] = {}
    for option_class in option_classes:
        for declared in fields(option_class):
            options |= dict.fromkeys(spellings(declared), declared)
    return options


def expand_units(value: Any) -> Any:
    """Return the number that a text such as "32k" (32,000) or "32Ki" (32,768) stands for, or else the value."""
    pattern = rf"(\d{{1,15}}(?:\.\d{{1,15}})?)({'|'.join(_UNITS)})"
    match = re.fullmatch(pattern, value) if isinstance(value, str) else None
    return int(Decimal(match[1]) * _UNITS[match[2]]) if match else value


def check_options(arguments: Mapping[str, Any], *option_classes: Any) -> dict[str, Any]:
    """Check each argument alone, and return the values under their options' main names. None means "not given"."""
    options_by_name = options_by_spelling(*option_classes)
    checked = {}
    for name, value in arguments.items():
        if name not in options_by_name:
            raise unknown_name("option", name, options_by_name)
        if value is not None:
            declared = options_by_name[name]
            checked[declared.name] = _check_value(declared, value)
    return checked


def _check_value(option: Field[Any], value: Any) -> Any:
    """Return the value in the option's type, or raise `InputError`."""
    name = option.name
    rules = option.metadata
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name in _NORMALISERS:
        value = _NORMALISERS[name](value)

    if option.default == ():
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_text_or_path(name, item) for item in items)
    kind = kind_of(option)
    if kind is bool:
        return values.flag(name, value)
    if kind is int:
        return values.integer(name, value, rules["low"], rules.get("high", inf))
    if kind is float:
        return values.number(name, value, 0, rules.get("high", 1), above=True)
    text = values.text(name, value)
    if "choices" in rules and text not in rules["choices"]:
        raise unknown_name(name, text, rules["choices"])
    return text


def _text_or_path(name: str, value: Any) -> str:
    return values.text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def _normalise_lora_paths(value: Any) -> Any:
    """Turn a dict of adapters into the "name=folder" entries that the command line has."""
    if not isinstance(value, Mapping):
        return value
    entries = []
    for name, path in value.items():
        if "=" in values.text("a name in lora_paths", name):
            raise InputError(f"a name in lora_paths cannot have '=', got {name!r}")
        folder = _text_or_path(f"lora_paths[{name!r}]", path)
        entries.append(f"{name}={folder}")
    return entries


def _normalise_dtype(value: Any) -> str:
    name = str(value).removeprefix("torch.")
    return {"half": "float16", "float": "float32"}.get(name, name)


# Other forms in which users give an option, such as a torch.dtype or SGLang's spelling.
_NORMALISERS: dict[str, Callable[[Any], Any]] = {
    "lora_paths": _normalise_lora_paths,
    "dtype": _normalise_dtype,
    "device": str,
    **dict.fromkeys(COUNTS_WITH_UNITS, expand_units),
    "lora_target_modules": lambda value: sorted(value, key=str) if isinstance(value, set) else value,
    "log_level": lambda value: values.text("log_level", value).lower(),
    "json_model_override_args": lambda value: json.dumps(dict(value)) if isinstance(value, Mapping) else value,
    "speculative_algorithm": lambda value: values.text("speculative_algorithm", value).upper(),
    "kv_cache_dtype": lambda value: "fp8" if value == "fp8_e4m3" else value,
}
