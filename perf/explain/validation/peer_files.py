"""Runs single source files of SGLang and vLLM from their unpacked wheels, without importing those packages.

The peers' own code then chooses the configurations and makes the launches, so none of it is repeated here.
"""

import builtins
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import triton

from tritium.kernels.runtime.launch import route


class _Unprovided:
    """Stands for a name of the peer's package. A file may import it, but fails if its behaviour depends on it."""

    def __init__(self, name: str, provided: dict[str, Any]) -> None:
        self._name = name
        self._provided = provided

    def __getattr__(self, name: str) -> Any:
        if name in self._provided:
            return self._provided[name]
        if name.startswith("__"):
            raise AttributeError(name)
        return _Unprovided(f"{self._name}.{name}", self._provided)

    def __or__(self, other: object) -> "_Unprovided":
        return self  # in annotations, such as `Config | None`

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise LookupError(f"the peer's code calls {self._name}, for which nothing is provided")

    def __bool__(self) -> NoReturn:
        raise LookupError(f"the peer's code tests {self._name}, for which nothing is provided")


def load_file(root: Path, relative_path: str, provided: dict[str, Any]) -> ModuleType:
    """Run one file of the package under `root` as a module, and send its kernels' launches through `launch`.

    Whatever the file imports from its own package is looked up, by its last name, in `provided`.
    """
    path = root / relative_path
    package = Path(relative_path).parts[0]

    def import_module(name: str, *args: Any, **kwargs: Any) -> Any:
        if name.partition(".")[0] == package:
            return _Unprovided(name, provided)
        return builtins.__import__(name, *args, **kwargs)

    module = ModuleType(f"{package}_{path.stem}")
    namespace = vars(module)
    namespace["__file__"] = str(path)
    namespace["__builtins__"] = vars(builtins) | {"__import__": import_module}
    exec(compile(path.read_text(), path, "exec"), namespace)
    for value in namespace.values():
        if isinstance(value, triton.runtime.JITFunction):
            route(value)
    return module
