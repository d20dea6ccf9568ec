"""The model registry, which maps a checkpoint's architecture name to the family (model class) that runs it."""

import re
from collections.abc import Callable
from importlib import import_module
from typing import TypeVar

from tritium.errors import InputError
from tritium.models.decoder import Decoder
from tritium.models.families import NAMES, WITH_ENCODERS
from tritium.models.setup import Task

Family = TypeVar("Family", bound=type[Decoder])

# The suffixes of transformers' class names, and the task that each implies.
_TASK_BY_SUFFIX: dict[str, Task] = {
    "ForCausalLM": "generate",
    "LMHeadModel": "generate",
    "ForSequenceClassification": "classify",
    "ForMaskedLM": "embed",
    "Model": "embed",
}
# Families by architecture name. The key True has the native ones, and False those of plugins.
_registered: dict[bool, dict[str, type[Decoder]]] = {True: {}, False: {}}


def register_model(*architectures: str) -> Callable[[Family], Family]:
    """Return a decorator that registers a class for these architectures. A plugin's wins over a native one."""
    if not architectures or not all(isinstance(name, str) for name in architectures):
        raise InputError('register_model takes architecture names, as in @register_model("MyForCausalLM")')

    def register(family: Family) -> Family:
        if not (isinstance(family, type) and issubclass(family, Decoder)):
            raise InputError(f"register_model needs a subclass of tritium.layers.Decoder, got {family!r}")
        _registered[is_native(family)] |= dict.fromkeys(architectures, family)
        return family

    return register


def is_native(family: type) -> bool:
    """Return whether a family is part of tritium, and not of a plugin."""
    return family.__module__.startswith("tritium.models.")


def families() -> dict[str, type[Decoder]]:
    """Return every registered family by architecture name. A plugin's replaces a native one."""
    module_names = [f"tritium.models.families.{name}" for name in (*NAMES, *WITH_ENCODERS)]
    for module_name in module_names:
        import_module(module_name)  # which registers its families
    # Sorted, so that the order does not depend on which module was imported first.
    native = sorted(_registered[True].items(), key=lambda entry: module_names.index(entry[1].__module__))
    return dict(native) | _registered[False]


def split_name(architecture: str) -> tuple[str, Task | None]:
    """Split an architecture name into its stem and its task: "LlamaForCausalLM" gives ("Llama", "generate")."""
    match = re.fullmatch(f"(.*?)({'|'.join(_TASK_BY_SUFFIX)})", architecture)
    return (match[1], _TASK_BY_SUFFIX[match[2]]) if match else (architecture, None)


def find_family(architecture: str) -> type[Decoder] | None:
    """Return the family for an architecture, or None. Llama's family also runs LlamaModel, for example."""
    stem, task = split_name(architecture)
    known = families()
    if architecture in _registered[False] or (task is None and architecture in known):
        return known[architecture]
    related = [family for name, family in known.items() if split_name(name)[0] == stem and task in family.tasks]
    return min(related, key=is_native, default=None)  # a plugin's wins
