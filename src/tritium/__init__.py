"""A Triton-first LLM inference runtime."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tritium.errors import EngineError, InputError

if TYPE_CHECKING:
    from tritium.engine.api import Engine
    from tritium.kernels.catalog import Cost, Key, Sample, Space, op, ops
    from tritium.models.registry import register_model

__all__ = ["Cost", "Engine", "EngineError", "InputError", "Key", "Sample", "Space", "op", "ops", "register_model"]
__version__ = "0.1.0"

# The module of each export that loads torch. It is imported only once that export is used.
_LAZY_MODULES = {
    "Engine": "tritium.engine.api",
    "register_model": "tritium.models.registry",
    **dict.fromkeys(("Cost", "Key", "Sample", "Space", "op", "ops"), "tritium.kernels.catalog"),
}


def __getattr__(name: str) -> Any:
    """Import an export when it is first used."""
    if name == "layers":
        return import_module("tritium.layers")
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'tritium' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
