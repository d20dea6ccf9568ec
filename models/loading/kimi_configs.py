"""Translates the configs of Kimi K2.5 and Kimi Linear from Moonshot's spelling to that of transformers' classes.

transformers leaves most of Moonshot's fields unread, and would build a model of its default sizes instead.
"""

from typing import Any

from tritium.errors import InputError

_VISION_FIELDS = {
    "vt_hidden_size": "hidden_size",
    "vt_intermediate_size": "intermediate_size",
    "vt_num_attention_heads": "num_attention_heads",
    "vt_num_hidden_layers": "num_hidden_layers",
    "init_pos_emb_height": "pos_emb_height",
    "init_pos_emb_width": "pos_emb_width",
    "init_pos_emb_time": "pos_emb_time",
}
# Moonshot has these in the vision config, and transformers at the top.
_PROJECTOR_FIELDS = {"mm_hidden_size": "projection_hidden_size", "projector_ln_eps": "projection_layer_norm_eps"}
_DELTA_ATTENTION_FIELDS = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}
# Fields that choose among variants, each with the one variant that transformers and tritium compute.
_VISION_VARIANTS = {
    "merge_type": "sd2_tpool",
    "mm_projector_type": "patchmerger",
    "pos_emb_type": "divided_fixed",
    "projector_hidden_act": "gelu",
}
_LINEAR_VARIANTS = {"mla_use_nope": True, "moe_router_activation_func": "sigmoid", "moe_layer_freq": 1}
_DELTA_ATTENTION_VARIANTS = {"gate_lower_bound": None, "use_full_rank_gate": False}


def respell_kimi_k25(arguments: dict[str, Any]) -> None:
    """Give the fields of a Kimi K2.5 config transformers' names, in place."""
    vision = arguments.get("vision_config") or {}
    _require_variants(vision, _VISION_VARIANTS)
    _move_fields(vision, vision, _VISION_FIELDS)
    _move_fields(vision, arguments, _PROJECTOR_FIELDS)
    _move_fields(arguments, arguments, {"media_placeholder_token_id": "image_token_id"})
    vision.pop("_attn_implementation", None)  # it asks for the flash-attn package
    vision.pop("model_type", None)  # it is empty
    text = arguments.get("text_config") or {}
    if text.get("model_type") == "kimi_k2":
        text["model_type"] = "deepseek_v3"


def respell_kimi_linear(arguments: dict[str, Any]) -> None:
    """Give the fields of a Kimi Linear config transformers' names, in place."""
    _require_variants(arguments, _LINEAR_VARIANTS)
    arguments.pop("rope_scaling", None)  # no layer rotates, and transformers warns of the field
    delta_attention = arguments.pop("linear_attn_config", None) or {}
    _require_variants(delta_attention, _DELTA_ATTENTION_VARIANTS)
    for name, new_name in _DELTA_ATTENTION_FIELDS.items():
        if name in delta_attention:
            arguments[new_name] = delta_attention[name]
    if arguments.get("layer_types") is None and "kda_layers" in delta_attention:
        arguments["layer_types"] = _layer_types(delta_attention, arguments.get("num_hidden_layers"))


def _layer_types(delta_attention: dict[str, Any], num_layers: Any) -> list[str]:
    """Return each layer's type, from Moonshot's two lists of layers. Those count from 1."""
    delta_layers = delta_attention["kda_layers"] or []
    listed = sorted([*delta_layers, *(delta_attention.get("full_attn_layers") or [])])
    if not isinstance(num_layers, int):
        num_layers = len(listed)
    numbers = range(1, num_layers + 1)
    if listed[:num_layers] != list(numbers):
        raise InputError(f"kda_layers and full_attn_layers must name each layer from 1 to {num_layers} once")
    return ["linear_attention" if number in delta_layers else "full_attention" for number in numbers]


def _move_fields(source: dict[str, Any], target: dict[str, Any], new_names: dict[str, str]) -> None:
    """Move fields under their new names. A config that has both spellings keeps transformers'."""
    for name, new_name in new_names.items():
        if name in source:
            target.setdefault(new_name, source.pop(name))


def _require_variants(settings: dict[str, Any], variants: dict[str, Any]) -> None:
    for name, supported in variants.items():
        if settings.get(name, supported) != supported:
            raise InputError(f"{name}={settings[name]!r} is not supported; it must be {supported!r}")
