"""The weights of a model that adapters can change, and the loading of an adapter onto them.

A *slot* is the room on the device for one adapter. A *pair* is the `lora_A` and `lora_B` of one weight.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Literal, NamedTuple

import torch

from tritium.batch.request import LoRAWeights
from tritium.errors import InputError, unknown_name
from tritium.models.decoder import Decoder
from tritium.models.layers.linear import Linear
from tritium.models.layers.moe.experts import Experts
from tritium.models.lora.peft_files import AdapterFolder, Matrices, Pair

_ONE_EXPERT = re.compile(r"(?P<experts>.+\.experts)\.(?P<expert_id>[0-9]{1,9})\.(?P<projection>\w+)")


class Target(NamedTuple):
    """One module of the checkpoint, or one projection of all the routed experts of a layer. Its sizes are unsharded."""

    kind: Literal["linear", "experts", "encoder"]
    short_name: str  # what `lora_target_modules` calls it, such as q_proj or experts.up_proj
    inputs: int
    outputs: int
    num_experts: int = 0
    is_transposed: bool = False  # the checkpoint has a linear layer's weight as [inputs, outputs]
    is_interleaved: bool = False  # the experts' stacked `gate_up_proj` alternates the gate's and the up outputs


def decoder_linears(model: Decoder) -> dict[str, Linear]:
    """Return the linear layers inside the decoder's layers by name, including those of other pipeline stages."""
    modules = model.layers.named_modules(prefix="layers")
    return {name: module for name, module in modules if isinstance(module, Linear)}


def routed_experts(model: Decoder) -> dict[str, Experts]:
    """Return the routed experts of each layer by name, including those of other pipeline stages."""
    modules = model.layers.named_modules(prefix="layers")
    return {name: module for name, module in modules if isinstance(module, Experts)}


def encoder_linears(model: Decoder) -> dict[str, Linear]:
    """Return the linear layers of an encoder-decoder's encoder by name. Other models have none."""
    if "encoder" not in model.towers:
        return {}
    modules = model.get_submodule("encoder").named_modules(prefix="encoder")
    return {name: module for name, module in modules if isinstance(module, Linear)}


def targets_of(model: Decoder) -> dict[str, Target]:
    """Return all that adapters can change in a model, by the model's names."""
    targets = {}
    for name, linear in decoder_linears(model).items():
        inputs = linear.columns.whole
        for part, shares in zip(linear.part_names(name), linear.pieces, strict=True):
            targets[part] = Target("linear", _last_word(part), inputs, shares[0].whole, is_transposed=linear.transposed)

    for name, experts in routed_experts(model).items():
        hidden_size = experts.hidden
        width = experts.units.whole
        sizes = dict.fromkeys(experts.first_projections, (hidden_size, width)) | {"down_proj": (width, hidden_size)}
        for projection, (inputs, outputs) in sizes.items():
            targets[f"{name}.{projection}"] = Target(
                "experts", f"experts.{projection}", inputs, outputs, experts.count, is_interleaved=bool(experts.clamp)
            )

    for name, linear in encoder_linears(model).items():
        targets[name] = Target("encoder", _last_word(name), linear.columns.whole, linear.rows[0].whole)
    return targets


def expand_target_modules(model: Decoder, names: Iterable[str]) -> set[str]:
    """Return the short names of the targets that a value of `lora_target_modules` stands for.

    A fused layer's name stands for its parts. `all` leaves out the routed experts, whose slots take far more memory
    than all the others together.
    """
    meanings: dict[str, set[str]] = {"all": set()}
    for name, linear in decoder_linears(model).items():
        parts = {_last_word(part) for part in linear.part_names(name)}
        meanings[_last_word(name)] = parts
        meanings["all"] |= parts
    for part in meanings["all"]:
        meanings[part] = {part}
    for experts in routed_experts(model).values():
        first_projections = {f"experts.{projection}" for projection in experts.first_projections}
        meanings["experts"] = first_projections | {"experts.down_proj"}
        if experts.gated:
            meanings["experts.gate_up_proj"] = first_projections
        meanings |= {projection: {projection} for projection in meanings["experts"]}

    short_names: set[str] = set()
    for name in names:
        if name not in meanings:
            raise unknown_name("module in lora_target_modules:", name, meanings, suggest=False)
        short_names |= meanings[name]
    return short_names


class Destination(NamedTuple):
    """Where one stored pair of an adapter goes."""

    target_names: tuple[str, ...]  # one target, or the gate and up projections for a stacked `gate_up_proj`
    expert_id: int | None = None  # if the pair is for one expert alone


def destination_of(name: str, pair: Pair, targets: Mapping[str, Target]) -> Destination | None:
    """Return the targets of a stored pair, or None if the model has none for it."""
    expert_id = None
    target_names: tuple[str, ...] = (name,)
    one_expert = _ONE_EXPERT.fullmatch(name)
    if pair.num_stacked and name.endswith(".gate_up_proj"):
        experts = name.removesuffix(".gate_up_proj")
        target_names = (f"{experts}.gate_proj", f"{experts}.up_proj")
    elif one_expert and name not in targets:
        expert_id = int(one_expert["expert_id"])
        target_names = (f"{one_expert['experts']}.{one_expert['projection']}",)

    target = targets.get(target_names[0])
    is_for_experts = pair.num_stacked > 0 or expert_id is not None
    if target is None or (target.kind == "experts") != is_for_experts:
        return None
    return Destination(target_names, expert_id)


@dataclass(frozen=True)
class SlotLayout:
    """The targets and the rank that an engine's slots have room for. It has no tensors, so the frontend keeps it."""

    targets: Mapping[str, Target]
    slotted: frozenset[str]  # the short names of the targets that have slots
    max_rank: int
    dtype: torch.dtype

    def has_room_for(self, target_name: str) -> bool:
        """Return whether adapters may change this target. An encoder needs no slots."""
        target = self.targets[target_name]
        return target.kind == "encoder" or target.short_name in self.slotted

    def load(self, folder: AdapterFolder) -> LoRAWeights:
        """Check that an adapter fits, and read it into the `Matrices` of each target."""
        destinations = self._checked_destinations(folder)
        weights: dict[str, Matrices] = {}
        by_expert: dict[str, dict[int, Matrices]] = {}
        for name, matrices in folder.read(self.dtype):
            target_names, expert_id = destinations[name]
            first_name = target_names[0]
            if expert_id is not None:
                by_expert.setdefault(first_name, {})[expert_id] = matrices
            elif len(target_names) == 1:
                weights[first_name] = matrices
            else:
                halves = _split_gate_up(matrices, self.targets[first_name].is_interleaved)
                weights.update(zip(target_names, halves, strict=True))
        for name, matrices_by_expert in by_expert.items():
            weights[name] = _stack_experts(matrices_by_expert, self.targets[name].num_experts)
        return LoRAWeights(_digest(weights), {name: (down, up) for name, (down, up) in weights.items()})

    def _checked_destinations(self, folder: AdapterFolder) -> dict[str, Destination]:
        """Return where each pair goes. No pair may adapt what another does."""
        destinations = {}
        claimed_experts: dict[str, set[int | None]] = {}  # by target; None stands for the whole of it
        for name, pair in folder.pairs.items():
            destination = destination_of(name, pair, self.targets)
            if destination is None:
                raise self._no_target(name, pair)
            self._check_shape(pair, destination)
            self._check_room(pair, destination)
            for target_name in destination.target_names:
                claimed = claimed_experts.setdefault(target_name, set())
                if destination.expert_id is None:
                    overlaps = bool(claimed)
                else:
                    overlaps = None in claimed or destination.expert_id in claimed
                if overlaps:
                    raise InputError(f"{pair.peft_name} adapts a weight that other tensors adapt too")
                claimed.add(destination.expert_id)
            destinations[name] = destination
        return destinations

    def _no_target(self, name: str, pair: Pair) -> InputError:
        """Return the error for a pair that has no target. A shared expert has none while it is fused."""
        is_shared_expert = ".shared_experts." in name
        hint = " (start with it in lora_paths, or with its name in lora_target_modules)" if is_shared_expert else ""
        adaptable = ", ".join(sorted({target.short_name for target in self.targets.values()}))
        return InputError(
            f"{pair.peft_name} cannot take an adapter{hint}; in this model's layers, these can: {adaptable}"
        )

    def _check_shape(self, pair: Pair, destination: Destination) -> None:
        """Refuse a pair that was not made for a weight like its target."""
        target = self.targets[destination.target_names[0]]
        outputs = target.outputs * len(destination.target_names)
        if (pair.inputs, pair.outputs) != (target.inputs, outputs):
            raise InputError(
                f"{pair.peft_name} maps {pair.inputs} values to {pair.outputs}, "
                f"but the model's maps {target.inputs} to {outputs}"
            )
        if pair.num_stacked and pair.num_stacked != target.num_experts:
            raise InputError(
                f"{pair.peft_name} has {pair.num_stacked} experts of rank {pair.rank}, "
                f"but the model has {target.num_experts}"
            )
        if destination.expert_id is not None and destination.expert_id >= target.num_experts:
            raise InputError(f"{pair.peft_name} is not among the model's {target.num_experts} experts")
        if pair.is_parameter and target.is_transposed:  # PEFT would add the product without transposing it
            raise InputError(f"{pair.peft_name} is stored transposed, so it must be in target_modules")

    def _check_room(self, pair: Pair, destination: Destination) -> None:
        """Refuse a pair that fits the model, but not the slots."""
        for target_name in destination.target_names:
            target = self.targets[target_name]
            if not self.has_room_for(target_name):
                option_value = "experts" if target.kind == "experts" else target.short_name
                raise InputError(f"{pair.peft_name} has no slots: start with {option_value} in lora_target_modules")
        if pair.rank > self.max_rank:
            raise InputError(f"{pair.peft_name} has rank {pair.rank}, above max_lora_rank={self.max_rank}")


def _last_word(name: str) -> str:
    return name.rpartition(".")[2]


def _split_gate_up(fused: Matrices, is_interleaved: bool) -> list[Matrices]:
    """Return the gate's and the up projection's matrices, which share the fused pair's `down`."""
    ups = (fused.up[..., 0::2], fused.up[..., 1::2]) if is_interleaved else fused.up.chunk(2, -1)
    return [Matrices(fused.down, up.contiguous()) for up in ups]


def _stack_experts(by_expert: Mapping[int, Matrices], num_experts: int) -> Matrices:
    """Stack the experts' matrices. Zeros fill the place of an expert that has none, or has a lower rank than others."""
    rank = max(len(matrices.down) for matrices in by_expert.values())
    example = next(iter(by_expert.values()))
    down = example.down.new_zeros(num_experts, rank, example.down.shape[1])
    up = example.up.new_zeros(num_experts, rank, example.up.shape[1])
    for expert_id, matrices in by_expert.items():
        expert_rank = len(matrices.down)
        down[expert_id, :expert_rank] = matrices.down
        up[expert_id, :expert_rank] = matrices.up
    return Matrices(down, up)


def _digest(weights: Mapping[str, Matrices]) -> bytes:
    """Hash the numbers that steps use, so that equal adapters share their slot and their cached pages.

    The keys of stored KV pages depend on the result.
    """
    digest = sha256()
    for name in sorted(weights):
        rank = weights[name].down.shape[-2]
        digest.update(repr((name, rank)).encode())
        for matrix in weights[name]:
            digest.update(matrix.view(-1).view(torch.uint8).numpy().data)
    return digest.digest()
