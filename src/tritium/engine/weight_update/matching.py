"""Finds the slots of the running model that an update's tensors fill. No weight changes, so steps can go on.

A `Slot` says which part of a checkpoint's tensor fills which part of a parameter. A tensor's *own name* is its name in
tritium's model, which may differ from the checkpoint's.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tritium.errors import InputError
from tritium.models.decoder import Decoder
from tritium.models.drafters.nextn import NextN
from tritium.models.loading.loader import without_zero_biases
from tritium.models.loading.matching import EMBEDDING, HEAD, AnySlot, Fit, has_tied_head, match_tensors
from tritium.models.loading.quantised.schemes import Scheme
from tritium.models.loading.stored import Stored
from tritium.models.model import Model
from tritium.models.weights.slots import Slot


class Match(NamedTuple):
    """The slots that an update's tensors fill in one model."""

    slots: dict[str, list[AnySlot]]  # by a tensor's name as given. The names of a tied weight share one list
    missing: list[str]  # the model's tensors that the update lacks


class Matcher:
    """Matches updates to the target model and to its prediction head, the only drafter that is a part of its target."""

    def __init__(self, model: Model, head: NextN | None, num_stored_heads: int) -> None:
        """`num_stored_heads` is how many prediction heads the config says that a checkpoint has."""
        self.model = model
        self.head = head
        self.num_stored_heads = num_stored_heads

    def match(self, tensors: list[Stored], scheme: Scheme | None = None) -> list[Match]:
        """Return the target's match, followed by the head's if any tensor is the head's.

        Raise `InputError` unless every tensor has a slot of its shape, or is one that the loader leaves unread too.
        """
        model = self.model
        if not isinstance(model, Decoder):
            return [_match_whole(model, tensors)]

        # An update may have only some of a prediction head's tensors, so they are known by their prefix alone.
        num_heads = max(self.num_stored_heads, int(self.head is not None))
        prefixes = ["mtp.", *(f"layers.{len(model.layers) + index}." for index in range(num_heads))]
        target_tensors = [tensor for tensor in tensors if not _unprefixed(tensor.name).startswith(tuple(prefixes))]
        matches = [_match_decoder(model, target_tensors, model.own_name, scheme)]

        if self.head is not None:
            # Of several stored heads, only the first runs.
            names = _head_names(self.head, model, tensors, prefixes[:2])
            head_tensors = [tensor for tensor in tensors if tensor.name in names]
            if head_tensors:
                matches.append(_match_decoder(self.head, head_tensors, names.__getitem__, scheme))
        return matches


def _match_decoder(model: Decoder, tensors: list[Stored], rename: Callable[[str], str], scheme: Scheme | None) -> Match:
    """Match tensors to a native model. `rename` gives the model's own name for a tensor's."""
    own_names = {tensor.name: rename(tensor.name) for tensor in tensors}
    if has_tied_head(model):
        own_names = {name: EMBEDDING if own_name == HEAD else own_name for name, own_name in own_names.items()}
    stored = {own_names[tensor.name]: tensor for tensor in tensors}
    assignments, fit = match_tensors(model, stored)

    misshapen = dict(fit.misshapen)
    for tensor in tensors:
        tied_tensor = stored[own_names[tensor.name]]
        if tensor.shape != tied_tensor.shape:
            problem = (
                f"has shape {list(tensor.shape)}, but is one weight with {tied_tensor.name}, {list(tied_tensor.shape)}"
            )
            misshapen[tensor.name] = problem
    _require_fit(without_zero_biases(scheme, fit.unused, tensors), misshapen)

    slots_by_own_name: defaultdict[str, list[AnySlot]] = defaultdict(list)
    for slot, tensor in assignments:
        slots_by_own_name[own_names[tensor.name]].append(slot)
    slots = {name: slots_by_own_name[own_name] for name, own_name in own_names.items() if own_name in slots_by_own_name}
    return Match(slots, fit.missing)


def _match_whole(model: Any, tensors: list[Stored]) -> Match:
    """Match tensors to transformers' own model object, by the names in its `state_dict`."""
    weights = model.network.state_dict(keep_vars=True)
    unused = []
    misshapen = {}
    for tensor in tensors:
        weight = weights.get(tensor.name)
        if weight is None:
            unused.append(tensor.name)
        elif tensor.shape != weight.shape:
            misshapen[tensor.name] = f"has shape {list(tensor.shape)}, but the config gives {list(weight.shape)}"
    _require_fit(unused, misshapen)

    # Tied weights are one tensor under several names.
    slots_by_id: dict[int, list[AnySlot]] = {
        id(weight): [Slot(name, weight, weight.shape)] for name, weight in weights.items()
    }
    updated_ids = {id(weights[tensor.name]) for tensor in tensors}
    missing = [name for name, weight in weights.items() if id(weight) not in updated_ids]
    return Match({tensor.name: slots_by_id[id(weights[tensor.name])] for tensor in tensors}, missing)


def _head_names(head: NextN, target: Decoder, tensors: list[Stored], prefixes: list[str]) -> Mapping[str, str]:
    """Return the head's own name for each of its tensors, as `NextN.tensors` gives them."""
    prefix_pattern = re.compile("|".join(map(re.escape, prefixes)))
    borrows_embedding = "embed_tokens" not in head._modules
    own_names = {}
    for tensor in tensors:
        name = _unprefixed(tensor.name)
        prefix = prefix_pattern.match(name)
        if prefix is None:
            continue
        own_name = head.own_name(name[prefix.end() :])
        if own_name.startswith("layers."):
            own_name = target.own_name(own_name)
        if not (own_name == EMBEDDING and borrows_embedding):
            own_names[tensor.name] = own_name
    return own_names


def _unprefixed(name: str) -> str:
    return name.removeprefix("model.")


def _require_fit(unused: list[str], misshapen: dict[str, str]) -> None:
    fit = Fit([], unused, misshapen)
    if fit.problems:
        raise InputError(f"the tensors do not fit the model that is running; {fit}")
