"""Applies `json_model_override_args` to the contents of config.json."""

from collections.abc import Mapping
from typing import Any

from tritium.errors import InputError, unknown_name
from tritium.models.loading.quantised.schemes import QUANTISATION_FIELDS

ROPE_FIELDS = "rope_parameters", "rope_scaling", "rope_theta"
# transformers still takes these, though its configs do not list them.
_OLDER_FIELDS = "rope_scaling", "rope_theta", "torch_dtype"
# These rotary settings belong to the model, whichever way its context is scaled.
_KEPT_ROPE_SETTINGS = "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"


def is_sub_config(name: str, value: Any) -> bool:
    """Return whether a field holds the config of a part of the model, as `text_config` does."""
    return name.endswith("_config") and name not in QUANTISATION_FIELDS and isinstance(value, dict)


def apply_overrides(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with the overrides in place. A sub-config keeps the fields that are not overridden."""
    merged = dict(settings)
    rope_overrides = {name: overrides[name] for name in ROPE_FIELDS if name in overrides}
    if rope_overrides and is_sub_config("text_config", settings.get("text_config")):
        # Model cards give these at the top, but the language model reads its own.
        merged["text_config"] = apply_overrides(settings["text_config"], rope_overrides)
        if not settings.keys() & set(ROPE_FIELDS):
            overrides = {name: value for name, value in overrides.items() if name not in ROPE_FIELDS}

    for name, value in overrides.items():
        if is_sub_config(name, value) and is_sub_config(name, merged.get(name)):
            merged[name] = apply_overrides(merged[name], value)
        elif name in ("rope_parameters", "rope_scaling"):
            merged[name] = _override_rope(settings.get(name), value)
        else:
            merged[name] = value

    if isinstance(merged.get("rope_parameters"), dict) and overrides.keys() & {"rope_scaling", "rope_theta"}:
        _move_older_rope_fields(merged, overrides)
    return merged


def check_overrides(overrides: Mapping[str, Any], stored: Mapping[str, Any], config: Any, prefix: str = "") -> None:
    """Refuse an override of a field that neither config.json (`stored`) nor the config's class has."""
    for name, value in overrides.items():
        if name not in stored and name not in _OLDER_FIELDS:
            known_names = type(config)().to_dict().keys()
            goes_to_text_config = name in ROPE_FIELDS and "text_config" in stored
            if name not in known_names and not goes_to_text_config:
                raise unknown_name("config field in json_model_override_args:", prefix + name, known_names)
        sub_config = getattr(config, name, None) if is_sub_config(name, value) else None
        if hasattr(sub_config, "to_dict"):
            check_overrides(value, stored.get(name) or {}, sub_config, f"{prefix}{name}.")


def _override_rope(old: Any, new: Any) -> Any:
    """Return the new rotary settings. Naming a type starts a new scaling, and anything else adjusts the old one."""
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    if "rope_type" in new or "type" in new:
        return _without_scaling(old) | new
    # Some models have settings for each type of layer, one level down.
    return old | {name: _override_rope(old.get(name), value) for name, value in new.items()}


def _without_scaling(rope: Mapping[str, Any]) -> dict[str, Any]:
    return {name: rope[name] for name in _KEPT_ROPE_SETTINGS if name in rope}


def _move_older_rope_fields(settings: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Move overrides of `rope_scaling` and `rope_theta`, which model cards still use, into `rope_parameters`."""
    rope = settings["rope_parameters"]
    layer_types = [name for name, value in rope.items() if isinstance(value, dict)]
    if layer_types:
        raise InputError(
            f"this config has rope_parameters for each of {', '.join(layer_types)}, so json_model_override_args "
            "must give those, and not rope_scaling or rope_theta"
        )
    if "rope_scaling" in overrides:
        rope = _without_scaling(rope) | (settings.pop("rope_scaling") or {})
    if "rope_theta" in settings:
        rope = rope | {"rope_theta": settings.pop("rope_theta")}
    settings["rope_parameters"] = rope
