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
    loaders: dict[str, Callable[[], object]] = {}
    for entry_point in entry_points(group="tritium.plugins"):
        loaders[entry_point.value] = entry_point.load
    for name in names:
        importer = _import_file if name.endswith(".py") else import_module
        loaders[name] = partial(importer, name)
    with _lock:
        for name, load in loaders.items():
            try:
                load()
            except Exception as error:
                raise InputError(f"plugin {name} failed to load: {type(error).__name__}: {error}") from error


def _import_file(name: str) -> None:
    """Import a Python file, as a module that is named by its path, unless that has been done."""
    path = Path(name).expanduser().resolve()
    module_name = f"tritium_plugin_{sha256(bytes(path)).hexdigest()[:12]}"
    if module_name in sys.modules:
        return
    spec = spec_from_file_location(module_name, path)
    assert spec and spec.loader
    module = module_from_spec(spec)
    sys.modules[module_name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[module_name]
        raise
