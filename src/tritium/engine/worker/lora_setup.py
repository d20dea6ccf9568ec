"""Decides from the options and the adapters of `lora_paths` which slots a model gets.

A *slot* is the device memory for one adapter's weights.
"""

from tritium.batch.limits import Limits
from tritium.batch.tables import aligned
from tritium.engine.config.options import MAX_LORA_RANK, Options
from tritium.errors import located
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.choice import ModelChoice
from tritium.models.decoder import Decoder
from tritium.models.lora.peft_files import AdapterFolder
from tritium.models.lora.slots import DeviceSlots
from tritium.models.lora.targets import SlotLayout, Target, destination_of, expand_target_modules, targets_of
from tritium.models.model import Model

# The values of `lora_target_modules` that cover an MLP, and so a shared expert.
_MLP_MODULES = frozenset({"all", "gate_proj", "up_proj", "gate_up_proj", "down_proj"})


class LoRASetup:
    """Gives a model its slots. It is created before the model, so a bad adapter is refused before weights load."""

    def __init__(self, options: Options, choice: ModelChoice) -> None:
        assert issubclass(choice.family, Decoder)
        self.options = options
        self.folders: list[AdapterFolder] = []
        for name, path in options.adapter_paths().items():
            with located(f"adapter {name!r}"):
                self.folders.append(AdapterFolder(path, choice.family.own_name))
        # The modules that get slots, by the names of `lora_target_modules`. If it is empty, the adapters decide.
        self.target_modules = options.lora_target_modules or (() if self.folders else ("all",))

    @property
    def adapts_shared_experts(self) -> bool:
        """Whether shared experts get slots. They must then stay MLPs of their own, unfused from the routed experts."""
        if self.target_modules:
            return not _MLP_MODULES.isdisjoint(self.target_modules)
        return any(".shared_experts." in name for folder in self.folders for name in folder.pairs)

    def add_slots(self, model: Model, kernels: Kernels, limits: Limits) -> None:
        """Allocate the slots of a loaded model."""
        assert isinstance(model, Decoder)
        targets = targets_of(model)
        layout = SlotLayout(targets, self._slotted_targets(model, targets), self._max_rank(), model.dtype)
        max_tokens = aligned(max(limits.step_tokens, limits.source_len))
        model.lora_slots = DeviceSlots(model, kernels, layout, self.options.max_loras_per_batch, max_tokens)

    def _max_rank(self) -> int:
        if self.options.max_lora_rank:
            return self.options.max_lora_rank
        largest = max(pair.rank for folder in self.folders for pair in folder.pairs.values())
        return min(largest, MAX_LORA_RANK)

    def _slotted_targets(self, model: Decoder, targets: dict[str, Target]) -> frozenset[str]:
        """Return the short names of the targets that get slots. `all` covers whatever the first adapters need too."""
        slotted = expand_target_modules(model, self.target_modules)
        if self.target_modules and "all" not in self.target_modules:
            return frozenset(slotted)
        for folder in self.folders:
            for name, pair in folder.pairs.items():
                destination = destination_of(name, pair, targets)
                if destination is not None:  # a pair without one is refused when its adapter is loaded
                    needed = [targets[target_name] for target_name in destination.target_names]
                    slotted.update(target.short_name for target in needed if target.kind != "encoder")
        return frozenset(slotted)
