"""Reads the config.json of a draft head in the format of the `speculators` library, as RedHatAI publishes them.

Such a config has the head's own settings at its top level, and those of its layers in `transformer_layer_config`.
"""

from typing import Any

from tritium import values
from tritium.errors import InputError

TAPS_FIELD = "eagle_aux_hidden_state_layer_ids"
TYPE_FIELD = "speculators_model_type"
_LAYER_TYPES = "llama", "qwen3"
_HEAD_FIELDS = (
    TYPE_FIELD,
    "draft_vocab_size",
    "norm_before_residual",
    "norm_before_fc",
    "fc_norm",
    "norm_output",
    "quantization_config",
)


def flatten_speculators_config(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a `speculators` config in the form of other EAGLE3 heads' configs. Any other is returned as it is."""
    if TYPE_FIELD not in settings:
        return settings
    if settings[TYPE_FIELD] != "eagle3":
        raise InputError(f"its {TYPE_FIELD} is {settings[TYPE_FIELD]!r}, and only 'eagle3' is supported")
    layer_settings = settings.get("transformer_layer_config")
    if not isinstance(layer_settings, dict):
        raise InputError("a speculators config must have a transformer_layer_config")
    layer_type = layer_settings.get("model_type", "qwen3")
    if layer_type not in _LAYER_TYPES:
        raise InputError(f"its transformer_layer_config is of the type {layer_type!r}, and must be 'llama' or 'qwen3'")

    flat = layer_settings | {name: settings[name] for name in _HEAD_FIELDS if name in settings}
    flat |= {"model_type": layer_type, "architectures": ["Eagle3Speculator"]}
    if layer_ids := settings.get(TAPS_FIELD):
        if not isinstance(layer_ids, list):
            raise InputError(f"{TAPS_FIELD} must be a list, got {layer_ids!r}")
        # These name the layers that the hidden states enter, and those of `eagle_config` the layers that they leave.
        flat["eagle_config"] = {TAPS_FIELD: [values.integer(TAPS_FIELD, layer_id, 1) - 1 for layer_id in layer_ids]}
    return flat
