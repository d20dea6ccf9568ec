"""Matches a checkpoint's tensors to a model's slots by name and shape, for loading and for weight updates alike.

A *slot* is the rule for filling a part of a parameter from one tensor, as a `weight_loader` is in vLLM.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from tritium.models.decoder import Decoder
from tritium.models.layers.moe.experts import Experts
from tritium.models.loading.files import list_names
from tritium.models.loading.stored import Stored
from tritium.models.weights.formats.base import WeightFormat
from tritium.models.weights.slots import Slot
from tritium.models.weights.weight import Weight, WeightLayer, WeightSlot

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
_MAX_SHAPES_SHOWN = 2

AnySlot = Slot | WeightSlot


class Assignment(NamedTuple):
    """A slot and the tensor that fills it."""

    slot: AnySlot
    tensor: Stored


class Fit(NamedTuple):
    """The mismatches between a checkpoint's tensors and a model. All fields are empty if they fit."""

    missing: list[str]
    unused: list[str]
    misshapen: dict[str, str]  # from a tensor's name to what is wrong with its shape

    @property
    def problems(self) -> int:
        return len(self.missing) + len(self.unused) + len(self.misshapen)

    def __str__(self) -> str:
        phrases = []
        if self.missing:
            phrases.append(f"missing: {list_names(self.missing)}")
        if self.unused:
            phrases.append(f"unused: {list_names(self.unused)}")
        for name, problem in list(self.misshapen.items())[:_MAX_SHAPES_SHOWN]:
            phrases.append(f"tensor {name} {problem}")
        return "; ".join(phrases)


def match_tensors(model: Decoder, stored: Mapping[str, Stored]) -> tuple[list[Assignment], Fit]:
    """Return the tensor for each slot, and what does not fit. `stored` is keyed by the model's names.

    A tied weight has a slot under the name of the tensor that it follows.
    """
    record_ties(model)
    tensors = _without_ignored(model, stored)
    if HEAD in tensors and has_tied_head(model):
        tensors.setdefault(EMBEDDING, tensors.pop(HEAD))

    # A missing tensor is named as the checkpoint would name it.
    prefix = "model." if any(tensor.name.startswith("model.") for tensor in stored.values()) else ""
    assignments = []
    missing = []
    misshapen = {}
    slots = list(_model_slots(model, tensors))
    for slot in slots:
        tensor = tensors.get(slot.name)
        if tensor is None:
            is_head = slot.name.startswith(("lm_head.", "score."))
            missing.append(slot.name if is_head else prefix + slot.name)
        elif tensor.shape != tuple(slot.shape):
            misshapen[tensor.name] = f"has shape {list(tensor.shape)}, but the config gives {list(slot.shape)}"
        else:
            assignments.append(Assignment(slot, _oriented_as(slot, tensor)))

    used_names = {slot.name for slot in slots}
    unused = [tensor.name for name, tensor in tensors.items() if name not in used_names]
    return assignments, Fit(list(dict.fromkeys(missing)), unused, misshapen)


def record_ties(model: nn.Module) -> None:
    """Give each weight that shares an earlier module's parameter the name of that parameter's tensor.

    This must be done before packing, or moving a layer to the meta device, hides that the two are one.
    """
    first_names: dict[Tensor, str] = {}
    for name, module in layers_of(model):
        if isinstance(module, WeightLayer):
            for parameter in module.matrix.parameters():
                if parameter in first_names:
                    module.matrix.tied_name = first_names[parameter]
                first_names.setdefault(parameter, f"{name}.weight")
        for parameter_name, parameter in module.named_parameters(prefix=name, recurse=False):
            first_names.setdefault(parameter, parameter_name)


def has_tied_head(model: Decoder) -> bool:
    """Return whether the model's `lm_head` has the embedding's values."""
    if model.task != "generate":
        return False
    head: Any = model.lm_head
    if isinstance(head, WeightLayer):
        return head.matrix.tied_name == EMBEDDING
    return head.weight is model.embed_tokens.weight


def layers_of(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield a model's modules with their names, without the weights and formats inside them."""
    for name, module in model.named_modules():
        if not isinstance(module, Weight | WeightFormat):
            yield name, module


def head_prefixes(names: Iterable[str]) -> list[str]:
    """Return how the names of a checkpoint's multi-token-prediction heads begin. Only NEXTN reads those tensors."""
    matches = (re.match(r"mtp\.|layers\.\d+\.(?=eh_proj\.)", name) for name in names)
    return sorted({match[0] for match in matches if match}, key=lambda prefix: (len(prefix), prefix))


def _without_ignored(model: Decoder, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """Return the tensors that the model must use."""
    # Older checkpoints store the rotary frequencies, which follow from the config.
    patterns = [*model.ignores, r"rotary_emb\.inv_freq$"]
    if model.task == "embed":
        patterns.append(r"^score\.")
    if model.task != "generate":
        patterns.append(r"^lm_head\.")
    patterns += [f"^{re.escape(prefix)}" for prefix in head_prefixes(stored)]
    ignored = re.compile("|".join(patterns))
    return {name: tensor for name, tensor in stored.items() if not ignored.search(name)}


def _model_slots(model: nn.Module, stored: Mapping[str, Stored]) -> Iterator[AnySlot]:
    """Yield every slot of a model except the embedder's, whose tensors lie in files of their own."""
    seen: set[Tensor] = set()  # so that a parameter which several modules share is filled once
    for name, module in layers_of(model):
        if name.startswith("embedder."):
            continue
        parameters = dict(module.named_parameters(prefix=name, recurse=False))
        if isinstance(module, Experts):
            is_stacked = f"{name}.gate_up_proj" in stored or f"{name}.down_proj" in stored
            yield from _in_stored_orientation(list(module.slots(name, is_stacked)), stored)
        elif isinstance(module, WeightLayer):
            yield from _weight_layer_slots(name, module)
            seen.update(module.matrix.parameters())
        elif not seen.issuperset(parameters.values()):
            yield from _parameter_slots(name, module, parameters)
        seen.update(parameters.values())


def _in_stored_orientation(slots: list[AnySlot], stored: Mapping[str, Stored]) -> list[AnySlot]:
    """Return the slots of a layer's experts, transposed if the checkpoint stacks them as [experts, inputs, outputs].

    Qwen3-VL-MoE is published so, and transformers saves it the other way. No config says which a checkpoint has. One
    of the two projections may be square, but never both, so the shapes do.
    """
    transposed = [_transposed_if_stacked(slot) for slot in slots]
    for usual, other in zip(slots, transposed, strict=True):
        tensor = stored.get(usual.name)
        if tensor is not None and tensor.shape == other.shape != usual.shape:
            return transposed
    return slots


def _transposed_if_stacked(slot: AnySlot) -> AnySlot:
    """Return a slot for [experts, inputs, outputs] in place of one for [experts, outputs, inputs]."""
    if isinstance(slot, Slot) or slot.placement is None or slot.placement.experts is None or slot.placement.transposed:
        return slot
    num_experts, num_outputs, num_inputs = slot.shape
    placement = slot.placement._replace(transposed=True)
    return slot._replace(shape=(num_experts, num_inputs, num_outputs), placement=placement)


def _oriented_as(slot: AnySlot, tensor: Stored) -> Stored:
    """Return a tensor for its slot. Quantised experts that the slot takes as transposed must be decoded so."""
    if isinstance(slot, Slot) or slot.placement is None or tensor.quantised is None or tensor.transposed:
        return tensor
    if slot.placement.experts is None or not slot.placement.transposed:
        return tensor
    return tensor._replace(quantised=tensor.quantised.transposed(), transposed=True)


def _weight_layer_slots(name: str, layer: WeightLayer) -> Iterator[AnySlot]:
    """Yield a layer's slots, with a tied weight's under the name of the tensor that it follows."""
    tied_name = layer.matrix.tied_name
    for slot in layer.slots(name):
        if tied_name is not None and isinstance(slot, WeightSlot):
            slot = slot._replace(name=tied_name)
        yield slot


def _parameter_slots(name: str, module: nn.Module, parameters: Mapping[str, Tensor]) -> Iterable[Slot]:
    """Return the slots that a module gives itself, or else one for each of its parameters."""
    make_slots: Any = getattr(module, "slots", None)
    if make_slots is not None:
        return make_slots(name)
    return [Slot(parameter_name, parameter, parameter.shape) for parameter_name, parameter in parameters.items()]
