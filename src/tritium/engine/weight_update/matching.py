"""Where an update's tensors go. The loader finds that on a twin of the model without weights, while steps go on."""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.models.decoder import Decoder
from tritium.models.loading.loader import Fit, match_tensors
from tritium.models.loading.stored import Stored
from tritium.models.model import Model
from tritium.models.weights.slots import Slot

Shapes = Mapping[str, tuple[int, ...]]
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


class Home(NamedTuple):
    """A weight of the running model."""

    module: nn.Module
    leaf: str

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.leaf)


class Place(NamedTuple):
    slot: Slot  # its target has only a shape, strides and an offset
    homes: tuple[Home, ...]  # several if they are tied, and none if it is another rank's

    def within(self, weight: Tensor) -> Tensor:
        target = self.slot.target
        return weight.as_strided(target.shape, target.stride(), weight.storage_offset() + target.storage_offset())


class Match(NamedTuple):
    places: dict[str, list[Place]]  # by a tensor's name as given. Names of one weight have the very same places
    missing: list[str]


class Matcher:
    def __init__(self, model: Model, is_tied: bool = False) -> None:
        """Packing and pipelines hide that the head is the embedding, so `is_tied` must say so."""
        self.model, self.is_tied = model, is_tied
        self.homes: defaultdict[int, list[Home]] = defaultdict(list)  # by the storage of the twin's weight
        self.made: dict[int, Any] = {}  # the twin of each module and weight, by its id
        self.twin = self._twin(model)

    def match(self, shapes: Shapes, own_names: Mapping[str, str] | None = None) -> Match:
        """Raises unless every tensor has a place of its shape, or is one that the loader leaves unread too."""
        if not isinstance(self.twin, Decoder):
            return self._match_network(shapes)
        own = {name: own_names[name] if own_names else self.twin.own_name(name) for name in shapes}
        own = {name: _EMBEDDING if self.is_tied and each == _HEAD else each for name, each in own.items()}
        stored = {own[name]: Stored(name, shape) for name, shape in shapes.items()}
        # The loader knows stacked experts by their first tensor, which an update may lack.
        firsts = {re.sub(r"(?<=experts\.)down_proj$", "gate_up_proj", name) for name in stored} - stored.keys()
        pairs, fit = match_tensors(self.twin, stored | {name: Stored(name, ()) for name in firsts})
        misshapen = {name: problem for name, problem in fit.misshapen.items() if name not in firsts}
        for name, shape in shapes.items():
            if shape != (other := stored[own[name]]).shape:
                misshapen[name] = f"has shape {list(shape)}, but is one weight with {other.name}, {list(other.shape)}"
        _check(Fit([], [name for name in fit.unused if name not in firsts], misshapen))
        places = defaultdict(list)
        for slot, tensor in pairs:
            places[own[tensor.name]].append(self._place(slot))
        return Match({name: places[each] for name, each in own.items() if each in places}, [*fit.missing, *firsts])

    def match_dense(self, index: int, shapes: Shapes) -> dict[str, list[Place]]:
        """For the file of one of an embedder's Dense modules."""
        slots = list(self.twin.embedder.dense[index].slots("linear"))
        if {slot.name: tuple(slot.shape) for slot in slots} != shapes:
            raise InputError("its tensors do not fit the model that is running")
        return {slot.name: [self._place(slot)] for slot in slots}

    def _match_network(self, shapes: Shapes) -> Match:
        """The fallback's names are those of its `state_dict`."""
        weights = self.twin.network.state_dict(keep_vars=True)
        places = {id(each): [self._place(Slot(name, each, each.shape))] for name, each in weights.items()}
        misshapen = {
            name: f"has shape {list(shape)}, but the config gives {list(weights[name].shape)}"
            for name, shape in shapes.items()
            if name in weights and shape != weights[name].shape
        }
        _check(Fit([], [name for name in shapes if name not in weights], misshapen))
        given = {id(weights[name]) for name in shapes}
        missing = [name for name, each in weights.items() if id(each) not in given]
        return Match({name: places[id(weights[name])] for name in shapes}, missing)

    def _place(self, slot: Slot) -> Place:
        homes = self.homes.get(_storage(slot.target), ()) if slot.target.numel() else ()
        return Place(slot, tuple(homes))

    def _twin(self, module: Any) -> Any:
        if id(module) in self.made:
            return self.made[id(module)]
        twin = self.made[id(module)] = copy.copy(module)
        for kind in "_parameters", "_buffers":
            vars(twin)[kind] = {leaf: self._meta_model(Home(module, leaf)) for leaf in vars(module)[kind]}
        vars(twin)["_modules"] = {
            name: None if each is None else self._twin(each) for name, each in module._modules.items()
        }
        return twin

    def _meta_model(self, home: Home) -> Tensor | None:
        if (weight := home.weight) is None:
            return None
        is_head = self.is_tied and home == Home(self.model.lm_head, "weight")  # type: ignore[arg-type]
        source: Any = self.model.embed_tokens.weight if is_head else weight  # type: ignore[union-attr]
        if id(source) not in self.made:  # what stands in for a packed weight has no strides of its own
            self.made[id(source)] = nn.Parameter(torch.empty_like(source, device="meta"), requires_grad=False)
        if not weight.is_meta:
            self.homes[_storage(self.made[id(source)])].append(home)
        return self.made[id(source)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _check(fit: Fit) -> None:
    if fit.problems:
        raise InputError(f"the tensors do not fit the model that is running; {fit}")
