"""LoRA adapters by name, and the slots that the options give a model for them."""

import os
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, cast

from tritium import values
from tritium.batch.request import LoRAWeights
from tritium.batch.tables import aligned
from tritium.engine.config.options import MOST_LORA_RANK, Options
from tritium.errors import InputError, located, unknown_name
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.choice import Choice
from tritium.models.decoder import Decoder
from tritium.models.lora.peft_files import AdapterFolder
from tritium.models.lora.slots import AdapterSlots, Target, leaf_of, named_leaves
from tritium.models.model import Model

_MOST_NAME_CHARACTERS = 1024


def _about(name: str) -> AbstractContextManager[None]:
    return located(f"adapter {name!r}")


def first_folders(options: Options, choice: Choice) -> list[AdapterFolder]:
    """Those of `lora_paths`. What cannot work is refused here, before the model's weights load."""
    assert issubclass(choice.family, Decoder)
    folders = []
    for name, path in options.adapter_paths().items():
        with _about(name):
            folders.append(AdapterFolder(path, choice.family.own_name))
    return folders


def add_slots(options: Options, folders: list[AdapterFolder], model: Model, kernels: Kernels, step_tokens: int) -> None:
    """What the options leave open follows from the first adapters."""
    assert isinstance(model, Decoder)
    pairs = [pair for folder in folders for pair in folder.pairs.items()]
    rank = options.max_lora_rank or min(max(pair.rank for _, pair in pairs), MOST_LORA_RANK)
    leaves = named_leaves(model, options.lora_target_modules or ["all"])
    if pairs and not options.lora_target_modules:
        leaves &= {leaf_of(name) for name, _ in pairs}
    model.lora_slots = AdapterSlots(model, kernels, options.max_loras_per_batch, rank, leaves, aligned(step_tokens))


class Adapters:
    """Any thread may use it. A request keeps the weights that it was made with, whatever becomes of their name."""

    def __init__(self, options: Options, choice: Choice, model: Model) -> None:
        self.is_enabled, self.most = model.lora_slots is not None, options.max_loaded_loras
        self.lock, self.loaded = threading.Lock(), dict[str, tuple[str, LoRAWeights]]()
        if isinstance(slots := model.lora_slots, AdapterSlots):
            # Only facts, so that this keeps nothing on the device alive.
            self.rank, self.leaves, self.targets, self.dtype = slots.rank, slots.leaves, slots.targets, model.dtype
            self.own_name = cast(type[Decoder], choice.family).own_name
        for name, path in options.adapter_paths().items():
            self.load(name, path)

    @property
    def paths(self) -> dict[str, str]:
        return {name: path for name, (path, _) in self.loaded.copy().items()}

    def find(self, name: Any) -> LoRAWeights | None:
        return None if name is None else self._entry("lora_path", name)[1]

    def load(self, name: Any, path: Any) -> None:
        self._check_enabled("load_lora_adapter")
        if not 0 < len(values.text("lora_name", name)) <= _MOST_NAME_CHARACTERS:
            raise InputError(f"lora_name must have 1 to {_MOST_NAME_CHARACTERS} characters, got {len(name)}")
        path = values.text("lora_path", os.fspath(path) if isinstance(path, os.PathLike) else path)
        with self.lock, _about(name):
            if name in self.loaded:
                raise InputError("that name is taken; unload it first")
            if self.most and len(self.loaded) >= self.most:
                raise InputError(f"max_loaded_loras={self.most} adapters are loaded; unload one first")
            folder = AdapterFolder(path, self.own_name)
            self._check_fit(folder, self.targets)
            # The CPU threads that torch starts for this would slow the steps' own until their caller had ended.
            with ThreadPoolExecutor(1, "tritium-adapter") as thread:
                self.loaded[name] = path, thread.submit(folder.read, self.dtype).result()

    def unload(self, name: Any) -> None:
        with self.lock:
            self._entry("lora_name", name)
            del self.loaded[name]

    def _check_enabled(self, what: str) -> None:
        if not self.is_enabled:
            raise InputError(f"{what} needs an engine with lora_paths or enable_lora")

    def _entry(self, field: str, name: Any) -> tuple[str, LoRAWeights]:
        self._check_enabled(field)
        if entry := self.loaded.get(values.text(field, name)):
            return entry
        if known := self.paths:
            raise unknown_name(f"adapter in {field}:", name[:200], known)
        raise InputError(f"unknown adapter in {field}: {name[:200]!r}; none is loaded")

    def _check_fit(self, folder: AdapterFolder, targets: Mapping[str, Target]) -> None:
        for name, pair in folder.pairs.items():
            if name not in targets:
                hint = " (shared experts need disable_shared_experts_fusion)" * ("shared_expert" in name)
                leaves = ", ".join(sorted({*map(leaf_of, targets)}))
                raise InputError(
                    f"{pair.module} cannot take an adapter{hint}; in this model's layers, these can: {leaves}"
                )
            if (pair.inputs, pair.outputs) != (target := targets[name]):
                raise InputError(
                    f"{pair.module} maps {pair.inputs} values to {pair.outputs}, "
                    f"but the model's maps {target.inputs} to {target.outputs}"
                )
            if leaf_of(name) not in self.leaves:
                raise InputError(f"{pair.module} has no slots: start with {leaf_of(name)} in lora_target_modules")
            if pair.rank > self.rank:
                raise InputError(f"{pair.module} has rank {pair.rank}, above max_lora_rank={self.rank}")
