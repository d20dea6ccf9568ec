"""The LoRA adapters that are loaded in host memory, by name."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from tritium import values
from tritium.batch.request import LoRAWeights
from tritium.engine.config.options import Options
from tritium.errors import InputError, located, unknown_name
from tritium.models.choice import ModelChoice
from tritium.models.decoder import Decoder
from tritium.models.lora.peft_files import AdapterFolder
from tritium.models.lora.slots import DeviceSlots
from tritium.models.model import LoRASlots

_MAX_NAME_CHARACTERS = 1024


class LoadedAdapter(NamedTuple):
    """An adapter's folder, and the weights that were read from it."""

    path: str
    weights: LoRAWeights


class Adapters(Protocol):
    """The adapters as a frontend uses them: a `LoRARegistry`, in its own process or in the core's."""

    @property
    def is_enabled(self) -> bool: ...

    @property
    def paths(self) -> dict[str, str]: ...

    def find(self, name: Any) -> LoRAWeights | None: ...

    def load(self, name: Any, path: Any) -> None: ...

    def unload(self, name: Any) -> None: ...

    def close(self) -> None: ...


class LoRARegistry:
    """Loads, finds and unloads adapters. Any thread may use it.

    A request keeps the weights that it was made with, even if their name is unloaded or reused afterwards.
    """

    def __init__(self, options: Options, choice: ModelChoice, slots: LoRASlots | None) -> None:
        """Load the adapters of `lora_paths`."""
        self.family = choice.family
        self.max_loaded = options.max_loaded_loras
        # The layout alone, so that the registry keeps nothing on the device alive.
        self.layout = slots.layout if isinstance(slots, DeviceSlots) else None
        self.lock = threading.Lock()
        self.loaded: dict[str, LoadedAdapter] = {}
        for name, path in options.adapter_paths().items():
            self.load(name, path)

    @property
    def is_enabled(self) -> bool:
        """Whether the engine has slots for adapters."""
        return self.layout is not None

    @property
    def paths(self) -> dict[str, str]:
        """The folder of each loaded adapter."""
        return {name: adapter.path for name, adapter in self.loaded.copy().items()}

    def find(self, name: Any) -> LoRAWeights | None:
        """Return the weights for a request's `lora_path`, or None for a request without one."""
        return None if name is None else self._lookup("lora_path", name).weights

    def load(self, name: Any, path: Any) -> None:
        """Read the adapter in a folder, and make it available under a new name."""
        self._check_enabled("load_lora_adapter")
        name = values.text("lora_name", name)
        if not 0 < len(name) <= _MAX_NAME_CHARACTERS:
            raise InputError(f"lora_name must have 1 to {_MAX_NAME_CHARACTERS} characters, got {len(name)}")
        path = values.text("lora_path", os.fspath(path) if isinstance(path, os.PathLike) else path)
        with self.lock, located(f"adapter {name!r}"):
            if name in self.loaded:
                raise InputError("that name is taken; unload it first")
            if self.max_loaded and len(self.loaded) >= self.max_loaded:
                raise InputError(f"max_loaded_loras={self.max_loaded} adapters are loaded; unload one first")
            self.loaded[name] = LoadedAdapter(path, self._read(path))

    def unload(self, name: Any) -> None:
        """Free a name. Its weights are freed once the requests that have them end."""
        with self.lock:
            self._lookup("lora_name", name)
            del self.loaded[name]

    def close(self) -> None:
        """Free the weights of every adapter."""
        self.loaded.clear()

    def _read(self, path: str) -> LoRAWeights:
        assert self.layout is not None and issubclass(self.family, Decoder)
        folder = AdapterFolder(path, self.family.own_name)
        # torch starts CPU threads for this work, which slow the steps' threads until the thread that called it ends.
        with ThreadPoolExecutor(1, "tritium-adapter") as short_lived_thread:
            return short_lived_thread.submit(self.layout.load, folder).result()

    def _check_enabled(self, feature: str) -> None:
        if not self.is_enabled:
            raise InputError(f"{feature} needs an engine with lora_paths or enable_lora")

    def _lookup(self, field: str, name: Any) -> LoadedAdapter:
        """Return the adapter with this name. `field` is the argument that gave the name, for errors."""
        self._check_enabled(field)
        adapter = self.loaded.get(values.text(field, name))
        if adapter is not None:
            return adapter
        known_names = self.paths
        if known_names:
            raise unknown_name(f"adapter in {field}:", name[:200], known_names)
        raise InputError(f"unknown adapter in {field}: {name[:200]!r}; none is loaded")
