"""From a checkpoint's architecture name to the class that runs it."""

from collections.abc import Callable
from typing import TypeVar

from tritium.errors import unknown_name
from tritium.models.decoder import Decoder

Family = TypeVar("Family", bound=type[Decoder])

_families: dict[str, type[Decoder]] = {}


def register_model(architecture: str) -> Callable[[Family], Family]:
    def register(family: Family) -> Family:
        _families[architecture] = family
        return family

    return register


def find_family(architecture: str) -> type[Decoder]:
    from tritium.models import llama, qwen  # noqa: F401  (they register themselves)

    if architecture not in _families:
        raise unknown_name("architecture", architecture, _families, suggest=False)
    return _families[architecture]
