"""Plugins: Python files and modules that declare ops, implementations and models when they are imported."""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from tritium.errors import InputError

_lock = threading.RLock()


def load_plugins(names: Sequence[str]) -> None:
    """Import the installed `tritium.plugins` entry points, then the named files and modules, each once."""
    loaders: dict[str, Callable[[], object]] = {each.value: each.load for each in entry_points(group="tritium.plugins")}
    loaders |= {name: partial(_load_file if name.endswith(".py") else import_module, name) for name in names}
    with _lock:
        for name, load in loaders.items():
            try:
                load()
            except Exception as error:
                raise InputError(f"plugin {name} failed to load: {type(error).__name__}: {error}") from error


def _load_file(name: str) -> None:
    path = Path(name).expanduser().resolve()
    module_name = f"tritium_plugin_{sha256(bytes(path)).hexdigest()[:12]}"
    if module_name in sys.modules:
        return
    spec = spec_from_file_location(module_name, path)
    assert spec and spec.loader
    module = sys.modules[module_name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[module_name]
        raise
