"""Maps the names in a checkpoint, and in transformers' model, to a traced model's own.

transformers renames some tensors as it loads them, and converts others: it stacks, splits or permutes them. tritium's
loader follows the renames, and reads experts one by one. Only transformers can make any other conversion.
"""

import re
from collections.abc import Iterable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

from tritium.models.fallback.tracing import Parts

# The conversions that stack experts: their operations with their axes, and the projections that they read.
_STACKINGS = {
    "gate_up_proj": ([("MergeModulelist", 0), ("Concatenate", 1)], ("gate_proj", "up_proj")),
    "down_proj": ([("MergeModulelist", 0)], ("down_proj",)),
}
_STATELESS_RENAMINGS = {"WeightRenaming", "PrefixChange"}


class Names:
    """The naming of one model. It holds for any number of layers, and so for the model's tiny version too."""

    def __init__(self, network: Any, parts: Parts) -> None:
        self.prefix = f"{network.base_model_prefix}."
        self.roots = {
            self._unprefixed(parts.layers): "layers",
            self._unprefixed(parts.embedding): "embed_tokens",
            self._unprefixed(parts.head): "lm_head",
        }
        tensors = network.state_dict(keep_vars=True)
        self.known = {self._pattern(name) for name in [*tensors, *dict(network.named_modules())]}
        self.aliases = self._find_aliases(tensors, parts)

        self.renamings = []
        self.stackings = []
        self.foreign = []  # the transforms that only transformers' loader can make
        self.projections: dict[str, str] = {}  # from a checkpoint's word for an expert's projection to ours
        for transform in get_model_conversion_mapping(network):
            if isinstance(transform, WeightRenaming) and type(transform).__name__ in _STATELESS_RENAMINGS:
                self.renamings.append(transform)
            elif isinstance(transform, WeightConverter) and (projections := _stacked_projections(transform)):
                self.stackings.append(transform)
                self.projections |= projections
            else:
                self.foreign.append(transform)

    def own_name(self, name: str) -> str:
        """Return our name for a tensor or a module, given its name in a checkpoint or in transformers' model."""
        name = self._unprefixed(self._renamed(name))
        name = self.aliases.get(name, name)
        for root, own_root in self.roots.items():
            if name == root or name.startswith(f"{root}."):
                name = own_root + name.removeprefix(root)
                break
        return re.sub(r"(experts\.\d+\.)(\w+)", lambda match: match[1] + self.projections.get(match[2], match[2]), name)

    def is_expected(self, name: str) -> bool:
        """Return whether a checkpoint's tensor lies in the layers, or is one that transformers' model has."""
        return self.own_name(name).startswith("layers.") or self._pattern(self._renamed(name)) in self.known

    def first_converted(self, stored_names: Iterable[str]) -> str | None:
        """Return the name of a checkpoint's tensor that only transformers can load, if it has one."""
        for name in stored_names:
            renamed = self._renamed(name)
            if any(transform.rename_source_key(renamed)[1] for transform in self.foreign):
                return name
            for stacking in self.stackings:
                stacked, pattern = stacking.rename_source_key(renamed)
                if pattern and not renamed.startswith(stacked.rpartition(".")[0]):  # it also moves the experts
                    return name
        return None

    def _renamed(self, name: str) -> str:
        """Apply transformers' renames, unless the model has this name already."""
        if self._pattern(name.removesuffix(".")) in self.known:
            return name
        for renaming in self.renamings:
            name, _ = renaming.rename_source_key(name)
        return name

    def _unprefixed(self, name: str) -> str:
        return name.removeprefix(self.prefix)

    def _pattern(self, name: str) -> str:
        return re.sub(r"\.\d+(?=\.|$)", ".*", self._unprefixed(name))

    def _find_aliases(self, tensors: dict[str, Any], parts: Parts) -> dict[str, str]:
        """Return one name for each tensor that has several. The head's weight is left out: the loader ties that."""
        head_bias = f"{parts.head}.bias"
        first_names = {id(tensors[head_bias]): head_bias} if head_bias in tensors else {}
        aliases = {}
        for name, tensor in tensors.items():
            if name == f"{parts.head}.weight":
                continue
            first_name = first_names.setdefault(id(tensor), name)
            if first_name != name:
                aliases[self._unprefixed(name)] = self._unprefixed(first_name)
        return aliases


def _stacked_projections(converter: Any) -> dict[str, str] | None:
    """Return our word for each projection that a converter reads, or None unless it only stacks experts."""
    operations = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in converter.operations]
    expected_operations, projections = _STACKINGS.get(converter.target_patterns[0].rpartition(".")[2], (None, ()))
    if operations != expected_operations or len(converter.source_patterns) != len(projections):
        return None
    words = [re.findall(r"\w+", pattern)[-2] for pattern in converter.source_patterns]
    return dict(zip(words, projections, strict=True))
