"""`tritium port`: starts a model file from the source of the nearest native family, and lists what is left to do."""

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
from tritium.models.setup import ModelSetup, Task

# Config fields that do not change what a model computes at inference.
_IRRELEVANT_FIELDS = re.compile(
    r"dropout|pdrop|^initializer|token_ids?$|^use_cache$|^pretraining_tp$|^auto_map$|^torch_dtype$|^summary_|^n_ctx$"
    r"|aux_loss|jitter|^output_router_logits$|^gradient_checkpointing$|^task_specific_params$|^_|^transformers"
    r"|^(quantization|compression)_config$"
)
# A family whose config has one of these fields is no starting point for a model without it, however many tensors fit.
_MECHANISMS = ("kv_lora_rank", "index_topk", "linear_num_key_heads", "mamba_n_heads", "hc_mult", "zero_expert_num")
_FAMILIES = "tritium.models.families."
# The names that a generated file may import, by module.
_IMPORTS = {
    "collections.abc": ["Sequence"],
    "functools": ["partial"],
    "typing": ["Any", "ClassVar"],
    "torch": ["Tensor", "nn"],
    "tritium": tritium.__all__,
    "tritium.layers": tritium.layers.__all__,
}


class Port(NamedTuple):
    """How well one native family fits a checkpoint, and the model file that is made from it."""

    family: type[Decoder]
    fit: Fit | None  # None if no tensor's name is known
    fields: dict[str, Any]  # the config's fields that the family does not read
    is_mixture: bool
    source: str = ""  # the text of the generated file

    def leftovers(self) -> list[str]:
        """Return a line for each tensor or field that has no place. Tensors that differ only by a number share one."""
        if self.fit is None:
            lines = ["no tensors were checked: there are no weights, and transformers does not know this model"]
        else:
            problems = [(name, "has no place in the model") for name in self.fit.unused]
            problems += self.fit.misshapen.items()
            problems += [(name, "is not in the checkpoint") for name in self.fit.missing]
            lines = []
            for name, problem in problems:
                name_in_any_layer = re.sub(r"[.][0-9]+[.]", ".N.", name)
                lines.append(f"tensor {_escaped(name_in_any_layer)} {problem}")
        lines += [f"config field {_escaped(name)} = {value!a:.80} is not read" for name, value in self.fields.items()]
        return list(dict.fromkeys(lines))


def port(checkpoint: Checkpoint) -> Port:
    """Find the native family that fits a checkpoint best, and generate a model file from it."""
    model_type = checkpoint.settings["model_type"]
    require_release(model_type)  # otherwise a distant family would be offered in place of its own
    task, _ = choose_task(checkpoint, False)
    stored = _tensor_shapes(checkpoint, task)

    tried: list[Port] = []
    first_error = None
    has_exact_fit = False
    for family in _candidates(checkpoint, task):
        is_same_type = family.model_type == model_type
        if has_exact_fit and not is_same_type:
            break
        try:
            attempt = _try_family(checkpoint, family, task, stored)
        except Exception as error:  # a family that cannot read this config is not near
            first_error = first_error or error
            continue
        tried.append(attempt)
        if is_same_type and attempt.fit and not attempt.fit.problems:
            has_exact_fit = True
    if not tried:
        raise InputError(f"no native family can be built from the config of {checkpoint.name}: {first_error}")

    is_mixture = any("expert" in tensor.name for tensor in stored or ())

    def distance(attempt: Port) -> tuple[int, ...]:
        """Return how far a family is from the checkpoint, with the weightiest criterion first."""
        return (
            attempt.is_mixture != is_mixture,
            attempt.fit.problems if attempt.fit else 0,
            attempt.family.model_type != model_type,
            model_type not in attempt.family.model_type,
            len(attempt.fields),
        )

    nearest = min(tried, key=distance)
    return nearest._replace(source=_source(checkpoint.architecture, nearest))


def _candidates(checkpoint: Checkpoint, task: Task) -> list[type[Decoder]]:
    """Return the families that a port could start from, with those of the checkpoint's own model type first."""
    model_type = checkpoint.settings["model_type"]
    absent_mechanisms = {name for name in _MECHANISMS if name not in checkpoint.settings}
    same_type = []
    other_types = []
    for family in dict.fromkeys(families().values()):
        if not is_native(family) or missing_release(family.model_type):
            continue
        # Families with encoders use more than `tritium.layers` offers to a plugin.
        if task not in family.tasks or family.towers:
            continue
        if family.model_type == model_type:
            same_type.append(family)
        elif absent_mechanisms.isdisjoint(vars(CONFIG_MAPPING[family.model_type]())):
            other_types.append(family)
    return same_type + other_types


def _escaped(text: str) -> str:
    """Escape text from a checkpoint, so that it is safe in a comment and on a terminal."""
    return ascii(text)[1:-1]


def _tensor_shapes(checkpoint: Checkpoint, task: Task) -> list[Stored] | None:
    """Return the names and shapes of a checkpoint's tensors, or None if they cannot be known.

    They come from the files if those are at hand, and otherwise from transformers' model, which needs no download.
    """
    is_known = checkpoint.settings["model_type"] in CONFIG_MAPPING or checkpoint.runs_code
    reads_files = any(checkpoint.folder.glob("*.safetensors")) if checkpoint.local else not is_known
    if reads_files:
        return checkpoint_tensors(checkpoint)
    if not is_known:
        return None
    network = build_network(checkpoint, checkpoint.config(), task, torch.float32, torch.device("meta"))
    return [Stored(name, tuple(weight.shape)) for name, weight in network.state_dict().items()]


class _RecordingConfig:
    """Wraps a config, and records which of its fields are read."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.read = set[str]()

    def __getattr__(self, name: str) -> Any:
        self.read.add(self.config.attribute_map.get(name, name))
        return getattr(self.config, name)


def _try_family(checkpoint: Checkpoint, family: type[Decoder], task: Task, stored: list[Stored] | None) -> Port:
    """Build a family on the meta device from the checkpoint's config, and see what does not fit."""
    with quietly():
        config = _RecordingConfig(checkpoint.config(like=family.model_type))
    kernels = Kernels(torch.device("cpu"), torch.float32, "torch")
    kernels.device = torch.device("meta")
    model = family(config, kernels, ModelSetup(task, min(family.longest(config), 16), 16))
    fit = None
    if stored is not None:
        named = {family.own_name(tensor.name): tensor for tensor in stored}
        _, fit = match_tensors(model, without_kv_scales(checkpoint.scheme, named))
    unread_fields = _unread_fields(checkpoint, family, config.read)
    return Port(family, fit, unread_fields, is_mixture=model.expert_load is not None)


def _unread_fields(checkpoint: Checkpoint, family: type[Decoder], read_names: set[str]) -> dict[str, Any]:
    """Return the config's fields that a family did not read, that may matter, and that differ from its defaults."""
    covered_names = read_names | PreTrainedConfig().to_dict().keys()
    if "rope_parameters" in read_names:
        covered_names |= {"rope_theta", "rope_scaling"}
    defaults = CONFIG_MAPPING[family.model_type]().to_dict()

    fields = {}
    for name, value in checkpoint.settings.items():
        if name in covered_names or _IRRELEVANT_FIELDS.search(name) or value is None:
            continue
        if name not in defaults or defaults[name] != value:
            fields[name] = value
    return fields


def _source(architecture: str, port: Port) -> str:
    """Return the text of a model file: a title, a TODO for each leftover, imports, and the family's code."""
    stem, _ = split_name(architecture)
    class_name = re.sub(r"\W", "", stem, flags=re.ASCII) + "Port"
    if not class_name.isidentifier():
        class_name = f"Model{class_name}"

    # The family's own class comes last. Only it is registered, under its new name.
    copied = _definitions(port.family.__module__, port.family.__name__, set())
    definitions = [re.sub(r"\A@register_model\(.*\)\n", "", definition) for definition in copied]
    renamed_class = definitions[-1].replace(f"class {port.family.__name__}(", f"class {class_name}(", 1)
    definitions[-1] = f"@register_model({architecture!a})\n{renamed_class}"
    body = "\n\n".join(definitions)

    notes = "".join(f"# TODO: {line}\n" for line in port.leftovers())
    title = f'"""A port that began as tritium\'s {port.family.__name__}. Check it with `tritium verify`."""\n'
    header = "\n".join(filter(None, [title, notes, _import_block(body)]))
    return f"{header}\n\n\n{body}"


def _import_block(code: str) -> str:
    """Return the imports that copied code needs, in three sections: the standard library, others, and tritium."""
    used_names = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}

    def import_lines(*modules: str) -> list[str]:
        lines = []
        for module in modules:
            if names := sorted(used_names.intersection(_IMPORTS[module])):
                lines.append(f"from {module} import {', '.join(names)}")
        return lines

    whole_modules = {"np": "import numpy as np", "torch": "import torch"}
    sections = [
        import_lines("collections.abc", "functools", "typing"),
        [line for name, line in whole_modules.items() if name in used_names] + import_lines("torch"),
        import_lines("tritium", "tritium.layers"),
    ]
    return "\n\n".join("\n".join(section) for section in sections)


def _definitions(module: str, name: str, seen: set[tuple[str, str]]) -> Iterator[str]:
    """Yield the source of the statements that define `name` in a family's module, after those that they use."""
    if (module, name) in seen:
        return
    seen.add((module, name))
    source = inspect.getsource(sys.modules[module])
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.ImportFrom):
            origin = statement.module or ""
            if origin.startswith(_FAMILIES) and name in (alias.name for alias in statement.names):
                yield from _definitions(origin, name, seen)
            continue

        name_nodes = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        if isinstance(statement, ast.ClassDef | ast.FunctionDef):
            defined_names = [statement.name]
        else:
            defined_names = [node.id for node in name_nodes if isinstance(node.ctx, ast.Store)]
        if name not in defined_names:
            continue
        for node in name_nodes:
            yield from _definitions(module, node.id, seen)
        decorators = getattr(statement, "decorator_list", ())
        first_line = min(node.lineno for node in (statement, *decorators))
        yield "".join(source.splitlines(keepends=True)[first_line - 1 : statement.end_lineno])
