"""Compares each layer's settings, such as its window, with transformers' at the model's real size.

The scenarios run with lowered windows, and with `--tiny` on a few narrow layers. They cannot show a setting that is
right there and wrong in the real config. So both models are also built from the real config, on the meta device.

transformers has no uniform names for these settings. A reading of one is trusted only if it agrees with tritium's value
in the model that ran, which the scenarios have shown to be right.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import meta_kernels
from tritium.models.choice import ModelChoice
from tritium.models.decoder import Decoder
from tritium.models.fallback.transformers_model import Kind, build_network, correct_latent_norms
from tritium.models.layers.attention.compressed import CompressedAttention
from tritium.models.layers.attention.indexer import Selector
from tritium.models.layers.attention.mla import LatentAttention
from tritium.models.layers.attention.standard import Attention
from tritium.models.layers.moe.experts import Experts
from tritium.models.layers.moe.mixture import MoE
from tritium.models.layers.norm import LayerNorm, RMSNorm
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.setup import ModelSetup
from tritium.perf.verify.probe import Finding

# The attributes that transformers' modules have, by module path.
Attributes = dict[str, dict[str, Any]]
_RELATIVE_TOLERANCE = 1e-6
_LAYER_INDEX = re.compile(r"^layers\.(\d+)")


class _Setting(NamedTuple):
    """One setting of a kind of block, and the names that transformers' modules and configs may have for it."""

    label: str
    blocks: Any  # as `isinstance` takes them
    read: Callable[[Any], Any]  # from one of tritium's blocks
    names: tuple[str, ...]
    layer_type: str | None = None  # the config's value holds only for layers of this type


def _is_chunked(block: nn.Module) -> bool:
    return isinstance(block, Attention) and block.group.variant.chunked


_SETTINGS = (
    _Setting(
        "window",
        (Attention, CompressedAttention),
        lambda block: 0 if _is_chunked(block) else block.group.window,
        ("sliding_window",),
        "sliding_attention",
    ),
    _Setting(
        "chunk size",
        Attention,
        lambda block: block.group.window if _is_chunked(block) else 0,
        ("attention_chunk_size",),
        "chunked_attention",
    ),
    _Setting("scale", (Attention, LatentAttention), lambda block: block.group.scale, ("scaling",)),
    _Setting("soft cap", Attention, lambda block: block.group.variant.soft_cap, ("attn_logit_softcapping",)),
    _Setting("use of rotary embeddings", Attention, lambda block: block.rotary is not None, ("use_rope",)),
    _Setting(
        "kind of rotary embedding", Attention, lambda block: block.rotary and block.rotary.layer_type, ("layer_types",)
    ),
    _Setting("number of selected keys", Selector, lambda block: block.count, ("index_topk",)),
    _Setting("epsilon", (RMSNorm, LayerNorm), lambda block: block.eps, ("variance_epsilon", "eps")),
    _Setting("number of experts for a token", MoE, lambda block: block.top_k, ("top_k", "num_experts_per_tok")),
    _Setting("activation's limit", Experts, lambda block: block.limit, ("limit", "swiglu_limit")),
    _Setting("cap on the logits", Decoder, lambda model: model.logit_cap, ("final_logit_softcapping",)),
)
_ATTRIBUTE_NAMES = {name for setting in _SETTINGS for name in setting.names}


class _Reading(NamedTuple):
    """The values that the two models have for one setting of one module."""

    module: str  # transformers' name for it, where it has one
    label: str
    ours: Any
    theirs: Any

    @property
    def kind(self) -> tuple[str, str]:
        """What the readings of all layers have in common."""
        return re.sub(r"\.\d+\b", ".N", self.module), self.label

    @property
    def agrees(self) -> bool:
        ours = self.ours or 0  # None, False and 0 all mean "off"
        theirs = self.theirs or 0
        if isinstance(ours, str) or isinstance(theirs, str):
            return bool(ours == theirs)
        return bool(abs(ours - theirs) <= _RELATIVE_TOLERANCE * abs(theirs))


def record_attributes(
    checkpoint: Checkpoint, real_config: Any, kind: Kind, network: nn.Module
) -> dict[str, Attributes]:
    """Return the settings of the `network` that runs, and those of transformers' model for the real config."""
    real_network = build_network(checkpoint, real_config, kind, torch.float32, torch.device("meta"))
    correct_latent_norms(real_network)
    return {"ran": _attributes_of(network), "real": _attributes_of(real_network)}


def compare_settings(
    real: ModelChoice, ran: Decoder, ran_config: Any, recorded: dict[str, Attributes]
) -> list[Finding]:
    """Return a finding for each setting that is right in the model that `ran`, and wrong at the real size."""
    try:
        setup = ModelSetup(real.task, max_len=16, step_tokens=16)
        real_model = real.family(real.config, meta_kernels(), setup)
    except (InputError, LookupError) as error:
        return [Finding("the model", f"it cannot be built from the real config: {error!r}")]
    assert isinstance(real_model, Decoder)

    small_readings = _readings(ran, ran_config.get_text_config(), recorded["ran"])
    misread_kinds = {reading.kind for reading in small_readings if not reading.agrees}
    trusted_kinds = {reading.kind for reading in small_readings} - misread_kinds
    findings = []
    for reading in _readings(real_model, real.config.get_text_config(), recorded["real"]):
        if reading.kind in trusted_kinds and not reading.agrees:
            what = f"its {reading.label} is {reading.ours or None}, and transformers' is {reading.theirs or None}"
            hint = "for a number that does not come from the config, or that comes from the wrong field"
            findings.append(Finding(reading.module, what, where="with the real config", hint=hint))
    return findings


def _attributes_of(network: nn.Module) -> Attributes:
    """Return the attributes of each of transformers' modules that may be one of the settings."""
    attributes = {}
    for path, module in network.named_modules():
        found = {name: vars(module)[name] for name in _ATTRIBUTE_NAMES & vars(module).keys()}
        found = {name: value for name, value in found.items() if isinstance(value, int | float | None)}
        if found:
            attributes[path] = found
    return attributes


def _readings(model: Decoder, config: Any, attributes: Attributes) -> list[_Reading]:
    """Return each setting of each of the model's blocks for which transformers has a value too."""
    paths = {model.own_name(path): path for path in attributes}
    readings = []
    for name, block in model.named_modules():
        path = paths.get(name)
        for setting in _SETTINGS:
            if not isinstance(block, setting.blocks):
                continue
            values = [value for field, value in attributes.get(path or "?", {}).items() if field in setting.names]
            values += _config_values(config, setting, name)
            if values:
                readings.append(_Reading(path or name or "lm_head", setting.label, setting.read(block), values[0]))
    return readings


def _config_values(config: Any, setting: _Setting, module_name: str) -> list[Any]:
    """Return the values that the config has for a setting, in the layer that a module belongs to."""
    layer = _LAYER_INDEX.match(module_name)
    index = int(layer[1]) if layer else 0
    fields = vars(config)
    layer_types = fields.get("layer_types") or ()
    is_other_type = setting.layer_type and index < len(layer_types) and layer_types[index] != setting.layer_type

    values = []
    for name in setting.names:
        if name not in fields:
            continue
        value = fields[name]
        if isinstance(value, list):
            value = value[index] if index < len(value) else None
        if isinstance(value, int | float | str | None):
            values.append(None if is_other_type else value)
    return values
