"""From a checkpoint's architecture name to the class that runs it."""

import re
from collections.abc import Callable
from importlib import import_module
from typing import TypeVar

from tritium.errors import InputError
from tritium.models.decoder import Decoder
from tritium.models.families import NAMES, WITH_ENCODERS
from tritium.models.setup import Task

Family = TypeVar("Family", bound=type[Decoder])

# How transformers' class names end, and what such a model is for.
_ENDINGS: dict[str, Task] = {
    "ForCausalLM": "generate",
    "LMHeadModel": "generate",
    "ForSequenceClassification": "classify",
    "ForMaskedLM": "embed",
    "Model": "embed",
}
_registered: dict[bool, dict[str, type[Decoder]]] = {True: {}, False: {}}  # the native ones, and those of plugins


def register_model(*architectures: str) -> Callable[[Family], Family]:
    """Run checkpoints of these architectures with the decorated class. A plugin's wins over a native one."""
    if not architectures or not all(isinstance(name, str) for name in architectures):
        raise InputError('register_model takes architecture names, as in @register_model("MyForCausalLM")')

    def register(family: Family) -> Family:
        if not (isinstance(family, type) and issubclass(family, Decoder)):
            raise InputError(f"register_model needs a subclass of tritium.layers.Decoder, got {family!r}")
        _registered[is_native(family)] |= dict.fromkeys(architectures, family)
        return family

    return register


def is_native(family: type) -> bool:
    return family.__module__.startswith("tritium.models.")


def families() -> dict[str, type[Decoder]]:
    modules = [import_module(f"tritium.models.families.{name}").__name__ for name in (*NAMES, *WITH_ENCODERS)]
    native = sorted(_registered[True].items(), key=lambda pair: modules.index(pair[1].__module__))
    return dict(native) | _registered[False]


def split_name(architecture: str) -> tuple[str, Task | None]:
    """ "LlamaForCausalLM" is ("Llama", "generate")."""
    found = re.fullmatch(f"(.*?)({'|'.join(_ENDINGS)})", architecture)
    return (found[1], _ENDINGS[found[2]]) if found else (architecture, None)


def find_family(architecture: str) -> type[Decoder] | None:
    """A family also runs the same model under its other heads."""
    (stem, task), known = split_name(architecture), families()
    if architecture in _registered[False] or (task is None and architecture in known):
        return known[architecture]
    related = [family for name, family in known.items() if split_name(name)[0] == stem and task in family.tasks]
    return min(related, key=is_native, default=None)
