"""A starting model file: the source of the nearest native family, and a list of what it leaves out."""

import ast
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig

import tritium
import tritium.layers
from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.choice import choose_task
from tritium.models.decoder import Decoder
from tritium.models.fallback.transformers_model import build_network, quietly
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.loader import checkpoint_tensors, without_kv_scales
from tritium.models.loading.matching import Fit, match_tensors
from tritium.models.loading.stored import Stored
from tritium.models.loading.versions import missing_release, require_release
from tritium.models.registry import families, is_native, split_name
from tritium.models.setup import Setup, Task

# Config fields that do not change what a model computes at inference.
_INERT = re.compile(
    r"dropout|pdrop|^initializer|token_ids?$|^use_cache$|^pretraining_tp$|^auto_map$|^torch_dtype$|^summary_|^n_ctx$"
    r"|aux_loss|jitter|^output_router_logits$|^gradient_checkpointing$|^task_specific_params$|^_|^transformers"
    r"|^(quantization|compression)_config$"
)
# A family with one of these fields is no start for a model without it, however many of the other tensors fit.
_MECHANISMS = ("kv_lora_rank", "index_topk", "linear_num_key_heads", "mamba_n_heads", "hc_mult", "zero_expert_num")
_FAMILIES = "tritium.models.families."
_IMPORTS = {
    "collections.abc": ["Sequence"],
    "functools": ["partial"],
    "typing": ["Any", "ClassVar"],
    "torch": ["Tensor", "nn"],
    "tritium": tritium.__all__,
    "tritium.layers": tritium.layers.__all__,
}


class Port(NamedTuple):
    family: type[Decoder]
    fit: Fit | None  # None if no tensor's name is known
    fields: dict[str, Any]  # of the config, which the family does not read
    is_mixture: bool
    source: str = ""

    def leftovers(self) -> list[str]:
        """One line for each thing that could not be placed; tensors that differ only by a number share one."""
        if self.fit is None:
            lines = ["no tensors were checked: there are no weights, and transformers does not know this model"]
        else:
            missing, unused, misshapen = self.fit
            named = [(name, "has no place in the model") for name in unused] + list(misshapen.items())
            named += [(name, "is not in the checkpoint") for name in missing]
            lines = [f"tensor {_quoted(re.sub(r'[.][0-9]+[.]', '.N.', name))} {what}" for name, what in named]
        lines += [f"config field {_quoted(name)} = {value!a:.80} is not read" for name, value in self.fields.items()]
        return list(dict.fromkeys(lines))


def port(checkpoint: Checkpoint) -> Port:
    wanted = checkpoint.settings["model_type"]
    require_release(wanted)  # else a far family would be offered in place of its own
    task = choose_task(checkpoint, False)[0]
    stored, tried, failure = _tensors(checkpoint, task), list[Port](), None
    for family in _candidates(checkpoint, task):
        fits = (each for each in tried if each.family.model_type == wanted and each.fit and not each.fit.problems)
        if family.model_type != wanted and any(fits):
            break
        try:
            tried.append(_fitted(checkpoint, family, task, stored))
        except Exception as error:  # a family that cannot read this config is not near
            failure = failure or error
    if not tried:
        raise InputError(f"no native family can be built from the config of {checkpoint.name}: {failure}")

    def distance(each: Port) -> tuple[Any, ...]:
        own = each.family.model_type
        is_mixture = any("expert" in tensor.name for tensor in stored or ())
        return (
            each.is_mixture != is_mixture,
            each.fit.problems if each.fit else 0,
            own != wanted,
            wanted not in own,
            len(each.fields),
        )

    nearest = min(tried, key=distance)
    return nearest._replace(source=_source(checkpoint.architecture, nearest))


def _candidates(checkpoint: Checkpoint, task: Task) -> list[type[Decoder]]:
    """Those of its own model type come first. Families with encoders use more than a plugin can."""
    settings = checkpoint.settings
    native = (
        each for each in dict.fromkeys(families().values()) if is_native(each) and not missing_release(each.model_type)
    )
    absent = {name for name in _MECHANISMS if name not in settings}
    able = [
        each
        for each in native
        if task in each.tasks and not each.towers
        if each.model_type == settings["model_type"] or not absent & vars(CONFIG_MAPPING[each.model_type]()).keys()
    ]
    return sorted(able, key=lambda each: each.model_type != settings["model_type"])


def _quoted(text: str) -> str:
    """Safe in a comment and on a terminal."""
    return ascii(text)[1:-1]


def _tensors(checkpoint: Checkpoint, task: Task) -> list[Stored] | None:
    """Names and shapes: from the files if they are at hand, else from transformers' model, which needs no download."""
    is_known = checkpoint.settings["model_type"] in CONFIG_MAPPING or checkpoint.runs_code
    if any(checkpoint.folder.glob("*.safetensors")) if checkpoint.local else not is_known:
        return checkpoint_tensors(checkpoint)
    if not is_known:
        return None
    network = build_network(checkpoint, checkpoint.config(), task, torch.float32, torch.device("meta"))
    return [Stored(name, tuple(weight.shape)) for name, weight in network.state_dict().items()]


class _Watched:
    """A config that notes which of its fields are read."""

    def __init__(self, config: Any) -> None:
        self.config, self.read = config, set[str]()

    def __getattr__(self, name: str) -> Any:
        self.read.add(self.config.attribute_map.get(name, name))
        return getattr(self.config, name)


def _fitted(checkpoint: Checkpoint, family: type[Decoder], task: Task, stored: list[Stored] | None) -> Port:
    with quietly():
        config = _Watched(checkpoint.config(like=family.model_type))
    kernels = Kernels(torch.device("cpu"), torch.float32, "torch")
    kernels.device = torch.device("meta")
    model = family(config, kernels, Setup(task, min(family.longest(config), 16), 16))
    fit = None
    if stored is not None:
        named = {family.own_name(tensor.name): tensor for tensor in stored}
        _, fit = match_tensors(model, without_kv_scales(checkpoint.scheme, named))
    read = config.read | {"rope_theta", "rope_scaling"} if "rope_parameters" in config.read else config.read
    read |= PreTrainedConfig().to_dict().keys()
    usual = CONFIG_MAPPING[family.model_type]().to_dict()
    given = checkpoint.settings.items()
    fields = {
        name: value for name, value in given if name not in read and not _INERT.search(name) and value is not None
    }
    fields = {name: value for name, value in fields.items() if name not in usual or usual[name] != value}
    return Port(family, fit, fields, model.expert_load is not None)


def _source(architecture: str, port: Port) -> str:
    name = re.sub(r"\W", "", split_name(architecture)[0], flags=re.ASCII) + "Port"
    name = name if name.isidentifier() else f"Model{name}"
    classes = list(_definitions(port.family.__module__, port.family.__name__, set()))
    classes = [re.sub(r"\A@register_model\(.*\)\n", "", each) for each in classes]
    classes[-1] = f"@register_model({architecture!a})\n" + classes[-1].replace(
        f"class {port.family.__name__}(", f"class {name}(", 1
    )
    used = {node.id for node in ast.walk(ast.parse("\n".join(classes))) if isinstance(node, ast.Name)}
    imports = {module: sorted(used.intersection(names)) for module, names in _IMPORTS.items()}
    lines = {module: f"from {module} import {', '.join(names)}" for module, names in imports.items() if names}
    lines |= {
        alias: line
        for alias, line in (("np", "import numpy as np"), ("import torch", "import torch"))
        if alias.split()[-1] in used
    }
    standard = "collections.abc", "functools", "typing"
    sections = standard, ("np", "import torch", "torch"), ("tritium", "tritium.layers")
    header = "\n\n".join("\n".join(lines[each] for each in section if each in lines) for section in sections)
    notes = "".join(f"# TODO: {line}\n" for line in port.leftovers())
    title = f'"""A port that began as tritium\'s {port.family.__name__}. Check it with `tritium verify`."""\n'
    return "\n".join(filter(None, [title, notes, header])) + "\n\n\n" + "\n\n".join(classes)


def _definitions(module: str, name: str, seen: set[tuple[str, str]]) -> Iterator[str]:
    """The statements that give a name of a family's file its value, after those that they build on."""
    if (module, name) in seen:
        return
    seen.add((module, name))
    source = inspect.getsource(sys.modules[module])
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.ImportFrom) and (origin := statement.module or "").startswith(_FAMILIES):
            if name in (alias.name for alias in statement.names):
                yield from _definitions(origin, name, seen)
            continue
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        assigned = (node.id for node in names if isinstance(node.ctx, ast.Store))
        if name in ([statement.name] if isinstance(statement, ast.ClassDef | ast.FunctionDef) else assigned):
            for node in names:
                yield from _definitions(module, node.id, seen)
            first = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
            yield "".join(source.splitlines(keepends=True)[first - 1 : statement.end_lineno])
