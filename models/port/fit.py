"""Builds a class on the meta device from a checkpoint's config, and lists the tensors and fields that do not fit."""

import re
from typing import Any, NamedTuple

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion

from tritium.kernels.runtime.dispatch import meta_kernels
from tritium.models.decoder import Decoder
from tritium.models.fallback.transformers_model import build_network, quietly
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.loader import checkpoint_tensors, without_kv_scales
from tritium.models.loading.matching import Fit, match_tensors
from tritium.models.loading.stored import Stored
from tritium.models.setup import ModelSetup, Task

# Config fields that do not change what a model computes at inference.
_IRRELEVANT_FIELDS = re.compile(
    r"dropout|pdrop|^initializer|token_ids?$|^use_cache$|^pretraining_tp$|^auto_map$|^torch_dtype$|^summary_|^n_ctx$"
    r"|aux_loss|jitter|^output_router_logits$|^gradient_checkpointing$|^task_specific_params$|^_|^transformers"
    r"|^(quantization|compression)_config$"
)
# Fields that follow from others where a config lacks them.
_IMPLIED_FIELDS = {"head_dim", "num_key_value_heads"}


class Subject(NamedTuple):
    """The checkpoint to port."""

    checkpoint: Checkpoint
    task: Task
    tensors: list[Stored] | None  # None if their names cannot be known
    fields: dict[str, Any]  # of its config, with the defaults of its own config class

    @staticmethod
    def of(checkpoint: Checkpoint, task: Task) -> "Subject":
        """Read the tensors' shapes from the files if those are at hand, and otherwise from transformers' model."""
        is_known = checkpoint.settings["model_type"] in CONFIG_MAPPING or checkpoint.runs_code
        reads_files = any(checkpoint.folder.glob("*.safetensors")) if checkpoint.local else not is_known
        tensors = None
        if reads_files:
            tensors = checkpoint_tensors(checkpoint)
        elif is_known:
            tensors = _tensors_as_saved(checkpoint, task)

        fields = dict(checkpoint.settings)
        if is_known:
            config = checkpoint.config()
            fields |= config.to_dict()
            fields |= {alias: fields[name] for alias, name in config.attribute_map.items() if name in fields}
        return Subject(checkpoint, task, tensors, fields)


class Trial(NamedTuple):
    """How well one class fits a checkpoint."""

    model: Decoder  # on the meta device
    fit: Fit | None  # None if no tensor's name is known
    unread_fields: dict[str, Any]  # of the config
    guessed_fields: dict[str, Any]  # which the class reads and the config lacks, with the values that stand in

    @property
    def num_misfits(self) -> int:
        """The number of tensors that are missing, unused or of another shape."""
        return self.fit.problems if self.fit else 0

    def tensor_problems(self) -> list[str]:
        """Return a line for each tensor that has no place. Tensors that differ only by a number share one."""
        if self.fit is None:
            return []
        problems = [(name, "has no place in the model") for name in self.fit.unused]
        problems += self.fit.misshapen.items()
        problems += [(name, "is not in the checkpoint") for name in self.fit.missing]
        lines = (f"tensor {_escaped(in_any_layer(name))} {problem}" for name, problem in problems)
        return list(dict.fromkeys(lines))

    def field_problems(self) -> list[str]:
        """Return a line for each field that is not read, and for each whose value is a guess."""
        lines = []
        for name, value in self.unread_fields.items():
            lines.append(f"config field {_escaped(name)} = {value!a:.80} is not read")
        for name, value in self.guessed_fields.items():
            lines.append(f"the config has no field {name}, so it is taken to be {value!a:.80}")
        return lines


def in_any_layer(name: str) -> str:
    """Return a tensor's name with N for the numbers of its layer and its expert."""
    return re.sub(r"(?<=[.])[0-9]+(?=[.])", "N", name)


def try_family(subject: Subject, family: type[Decoder]) -> Trial:
    """Build a class from the checkpoint's config, and see what does not fit."""
    with quietly():
        config = _RecordingConfig(subject.checkpoint.config(like=family.model_type))
    # A family with an encoder hands its config to transformers, which takes no wrapper.
    given_config = config.config if family.towers else config
    model = family(given_config, meta_kernels(), ModelSetup(subject.task, min(family.longest(given_config), 16), 16))

    fit = None
    if subject.tensors is not None:
        named = {family.own_name(tensor.name): tensor for tensor in subject.tensors}
        _, fit = match_tensors(model, without_kv_scales(subject.checkpoint.scheme, named))
    if family.towers:
        return Trial(model, fit, {}, {})
    return Trial(
        model, fit, _unread_fields(subject, family, config.read), _guessed_fields(subject, family, config.read)
    )


class _RecordingConfig:
    """Wraps a config, and records the fields that are read, with their values."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.read: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.config, name)
        self.read[self.config.attribute_map.get(name, name)] = value
        return value


def _tensors_as_saved(checkpoint: Checkpoint, task: Task) -> list[Stored]:
    """Return the names and shapes that transformers would save, which need not be those of its modules."""
    network = build_network(checkpoint, checkpoint.config(), task, torch.float32, torch.device("meta"))
    weights = revert_weight_conversion(network, network.state_dict())
    return [Stored(name, tuple(weight.shape)) for name, weight in weights.items()]


def _unread_fields(subject: Subject, family: type[Decoder], read: dict[str, Any]) -> dict[str, Any]:
    """Return the config's fields that a family did not read, that may matter, and that differ from its defaults."""
    covered_names = read.keys() | PreTrainedConfig().to_dict().keys()
    if "rope_parameters" in read:
        covered_names |= {"rope_theta", "rope_scaling", "partial_rotary_factor"}
    defaults = CONFIG_MAPPING[family.model_type]().to_dict()

    fields = {}
    for name, value in subject.checkpoint.settings.items():
        if name in covered_names or _IRRELEVANT_FIELDS.search(name) or value is None:
            continue
        if name not in defaults or defaults[name] != value:
            fields[name] = value
    return fields


def _guessed_fields(subject: Subject, family: type[Decoder], read: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that a family read, for which its own defaults stood in. A switch that is off is no guess."""
    known_names = subject.fields.keys() | _IMPLIED_FIELDS | PreTrainedConfig().to_dict().keys()
    if "rope_theta" in subject.fields:
        known_names.add("rope_parameters")
    defaults = vars(CONFIG_MAPPING[family.model_type]())
    return {name: value for name, value in read.items() if name in defaults and name not in known_names and value}


def _escaped(text: str) -> str:
    """Escape text from a checkpoint, so that it is safe in a comment and on a terminal."""
    return ascii(text)[1:-1]
