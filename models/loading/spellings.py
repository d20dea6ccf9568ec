"""Rewrites published configs whose fields transformers' class ignores, or reads only in some of its releases.

The class would take its defaults in their place, without a word. A field that asks for what neither transformers' model
nor the native one computes is refused.
"""

from collections.abc import Callable, Mapping
from typing import Any

from tritium import values
from tritium.errors import InputError

Settings = dict[str, Any]


def respell(settings: Settings) -> None:
    """Give the contents of a config.json the spellings of transformers' class, in place."""
    rewrite = _REWRITES.get(settings["model_type"])
    if rewrite is not None:
        rewrite(settings)


def _require(settings: Settings, supported: Mapping[str, Any]) -> None:
    """Refuse a config that has one of these fields with another value."""
    for name, value in supported.items():
        if settings.get(name, value) != value:
            raise InputError(f"{settings['model_type']} supports only {name}={value!r}, got {settings[name]!r}")


def _size(settings: Settings, name: str, default: int | None = None) -> int:
    return values.integer(name, settings.get(name, default), 1)


def _glm4_moe_lite(settings: Settings) -> None:
    """GLM-4.7-Flash counts its dense layers, where the class lists them and assumes one."""
    num_dense = values.integer("first_k_dense_replace", settings.get("first_k_dense_replace", 1), 0)
    if num_dense != 1 and "mlp_layer_types" not in settings:
        layers = range(_size(settings, "num_hidden_layers"))
        settings["mlp_layer_types"] = ["dense" if index < num_dense else "sparse" for index in layers]


def _llama4(settings: Settings) -> None:
    """Llama 4's first class had 4 for `attn_temperature_tuning`, and saved it. Today's takes only a boolean."""
    text_settings = settings.get("text_config") or settings
    if isinstance(text_settings, dict) and isinstance(text_settings.get("attn_temperature_tuning"), int):
        text_settings["attn_temperature_tuning"] = bool(text_settings["attn_temperature_tuning"])


def _minimax_m2(settings: Settings) -> None:
    """MiniMax-M2 gives `rotary_dim`. transformers 5.17 ignores it, and would rotate whole heads."""
    attention = {"use_qk_norm": True, "qk_norm_type": "per_layer", "attention_bias": False, "sliding_window": None}
    experts = {"scoring_func": "sigmoid", "use_routing_bias": True, "shared_intermediate_size": 0}
    _require(settings, attention | experts)
    if 0 in (settings.get("attn_type_list") or ()):
        raise InputError("minimax_m2 does not support linear attention, which a 0 in attn_type_list asks for")
    if settings.get("rotary_dim") is not None:
        settings.setdefault("partial_rotary_factor", _size(settings, "rotary_dim") / _size(settings, "head_dim", 128))


def _mimo_v2_flash(settings: Settings) -> None:
    """MiMo-V2-Flash has names of its own for its kinds of layer, its rotary settings, its window and its epsilon."""
    window_layers = {
        "swa_num_attention_heads": settings.get("num_attention_heads", 64),
        "swa_num_key_value_heads": 2 * _size(settings, "num_key_value_heads", 4),
        "swa_head_dim": settings.get("head_dim", 192),
        "swa_v_head_dim": settings.get("v_head_dim", 128),
    }
    sinks = {"add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": False}
    experts = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "n_shared_experts": None}
    _require(settings, window_layers | sinks | experts)
    for name in window_layers:  # they would go stale in a config that is made smaller
        settings.pop(name, None)

    _name_layers(settings, "hybrid_layer_pattern", "layer_types", ("full_attention", "sliding_attention"))
    _name_layers(settings, "moe_layer_freq", "mlp_layer_types", ("dense", "sparse"))
    if "layernorm_epsilon" in settings:
        settings["rms_norm_eps"] = settings.pop("layernorm_epsilon")
    if settings.get("rope_parameters") is None:
        settings["rope_parameters"] = _take_mimo_rope(settings)

    # SGLang, which the model's makers serve it with, counts the earlier keys. So do releases after transformers 5.17.
    if settings.get("sliding_window_size") is not None:
        earlier_keys = _size(settings, "sliding_window_size")
        if settings.get("sliding_window", earlier_keys) not in (earlier_keys, earlier_keys + 1):
            window = settings["sliding_window"]
            raise InputError(f"sliding_window={window} contradicts sliding_window_size={earlier_keys}")
        settings["sliding_window"] = earlier_keys + 1
        del settings["sliding_window_size"]


def _name_layers(settings: Settings, flags_field: str, names_field: str, names: tuple[str, str]) -> None:
    """Replace a list with a 0 or a 1 for each layer by one with the name that each stands for."""
    flags = settings.pop(flags_field, None)
    if flags is None:
        return
    if not isinstance(flags, list) or not all(flag in (0, 1) for flag in flags):
        raise InputError(f"{flags_field} must be a list with a 0 or a 1 for each layer, got {flags!r}")
    num_layers = _size(settings, "num_hidden_layers", len(flags))
    settings.setdefault(names_field, [names[int(flag)] for flag in flags[:num_layers]])


def _take_mimo_rope(settings: Settings) -> dict[str, Any]:
    """Remove MiMo-V2-Flash's rotary fields, and return them as `rope_parameters` for each type of layer."""
    scaling = dict(settings.pop("rope_scaling", None) or {})
    older_type = scaling.pop("type", "default")
    shared = {"rope_type": older_type, "partial_rotary_factor": settings.pop("partial_rotary_factor", 0.334)} | scaling
    return {
        "full_attention": shared | {"rope_theta": settings.pop("rope_theta", 5_000_000.0)},
        "sliding_attention": shared | {"rope_theta": settings.pop("swa_rope_theta", 10_000.0)},
    }


_REWRITES: dict[str, Callable[[Settings], None]] = {
    "glm4_moe_lite": _glm4_moe_lite,
    "llama4": _llama4,
    "llama4_text": _llama4,
    "minimax_m2": _minimax_m2,
    "mimo_v2_flash": _mimo_v2_flash,
}
