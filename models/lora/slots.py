"""Slots for low-rank adapters on a model's linear layers, and each step's way to them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.batch.request import ADAPTER, LoRAWeights
from tritium.batch.tables import Step
from tritium.errors import InputError, unknown_name
from tritium.kernels.linear.lora import add_lora
from tritium.kernels.moe.grouping import group_by_expert
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.decoder import Decoder
from tritium.models.layers.linear import Linear
from tritium.models.layers.moe import MoE


class Target(NamedTuple):
    """A module of the checkpoint, whole."""

    inputs: int
    outputs: int


def leaf_of(name: str) -> str:
    return name.rpartition(".")[2]


def _linears(model: Decoder) -> dict[str, Linear]:
    """Those that multiply each token of a step, in every stage. Routers are left out: their logits may be wider."""
    routers = {each.gate for each in model.modules() if isinstance(each, MoE)}
    named = model.layers.named_modules(prefix="layers")
    return {name: each for name, each in named if isinstance(each, Linear) and each not in routers}


def targets_of(model: Decoder) -> dict[str, Target]:
    """All that adapters can change, by our names."""
    return {
        part: Target(linear.columns.whole, pieces[0].whole)
        for name, linear in _linears(model).items()
        for part, pieces in zip(linear.part_names(name), linear.pieces, strict=True)
    }


def named_leaves(model: Decoder, names: Iterable[str]) -> set[str]:
    """The last words of the targets that `lora_target_modules` means. A fused layer's name stands for its parts."""
    every = {leaf_of(name) for name in targets_of(model)}
    fused = {leaf_of(name): {*map(leaf_of, each.part_names(name))} for name, each in _linears(model).items()}
    known = fused | {leaf: {leaf} for leaf in every} | {"all": every}
    for name in {*names} - known.keys():
        raise unknown_name("module in lora_target_modules:", name, known, suggest=False)
    return {leaf for name in names for leaf in known[name]}


class _Groups:
    """The running step's tokens by slot. The buffers never move, so graphs and compiled layers can hold them."""

    def __init__(self, kernels: Kernels, slots: int, step_tokens: int) -> None:
        self.slots, self.tokens, self.group = slots, 0, kernels.bind(group_by_expert)
        self.places = torch.arange(step_tokens, dtype=torch.int32, device=kernels.device)
        self.order, self.starts = torch.zeros_like(self.places), self.places.new_zeros(slots + 2)

    def fill(self, step: Step) -> None:
        self.tokens = len(step.input_ids)
        # Requests count from 1 here, and padding lies after the last.
        owners = torch.searchsorted(step.query_starts, self.places[: self.tokens], right=True)
        ids = F.pad(step.inputs[ADAPTER], (1, 1)).index_select(0, owners) - 1
        order, starts = self.group(ids[:, None], self.slots)
        self.order[: self.tokens].copy_(order)
        self.starts.copy_(starts)


class _Adapted:
    """One linear layer's `adapt`. A rank keeps the share of each matrix that meets its share of the weight."""

    def __init__(self, kernels: Kernels, name: str, linear: Linear, groups: _Groups, rank: int) -> None:
        self.names, self.pieces, self.columns = linear.part_names(name), linear.pieces, linear.columns
        self.widths = [sum(share.size for share in own) for own in self.pieces]
        self.groups, self.add, slots = groups, kernels.bind(add_lora), groups.slots
        self.ranks = torch.zeros(slots, len(self.names), dtype=torch.int32, device=kernels.device)
        self.down = self.ranks.new_empty(slots, len(self.names), rank, self.columns.size, dtype=kernels.dtype)
        self.up = self.down.new_empty(slots, rank, sum(self.widths))

    def __call__(self, x: Tensor, out: Tensor) -> Tensor:
        groups, out = self.groups, out.contiguous()
        if not torch.compiler.is_compiling() and x.shape[:-1] != (groups.tokens,):
            raise InputError(
                f"{self.names[0]} cannot take adapters: its input is not the step's {groups.tokens} tokens"
            )
        self.add(x.contiguous(), out, self.down, self.up, self.ranks, groups.order, groups.starts, self.widths)
        return out

    def uploads(self, slot: int, weights: dict[str, tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
        ranks = [len(weights[name][0]) if name in weights else 0 for name in self.names]
        yield self.ranks[slot], torch.tensor(ranks, dtype=torch.int32)
        ups = torch.zeros(max(ranks), sum(self.widths), dtype=self.up.dtype)
        for part, (name, own) in enumerate(zip(self.names, ups.split(self.widths, 1), strict=True)):
            if name in weights:
                (down, up), pieces = weights[name], self.pieces[part]
                yield self.down[slot, part, : len(down)], _padded(down[:, self.columns.stored], self.columns.size)
                own[: len(up)] = torch.cat([_padded(up[:, share.stored], share.size) for share in pieces], 1)
        if len(ups):
            yield self.up[slot, : len(ups)], ups


def _padded(matrix: Tensor, width: int) -> Tensor:
    return F.pad(matrix, (0, width - matrix.shape[1])).contiguous()


class AdapterSlots:
    """A model's `lora_slots`: room for some adapters of up to `rank`, on the targets whose names end in `leaves`.

    An lora_weights has, for each target, its down matrix [rank, inputs] and its scaled up matrix [rank, outputs].
    """

    def __init__(
        self, model: Decoder, kernels: Kernels, slots: int, rank: int, leaves: set[str], step_tokens: int
    ) -> None:
        self.rank, self.leaves, self.targets = rank, leaves, targets_of(model)
        self.groups, self.adapted = _Groups(kernels, slots, step_tokens), []
        for name, linear in _linears(model).items():
            if int(name.split(".")[1]) in model.own_layers and leaves & {*map(leaf_of, linear.part_names(name))}:
                adapted = _Adapted(kernels, name, linear, self.groups, rank)
                linear.matrix.attach_adapter(adapted)
                self.adapted.append(adapted)
        model.values.append(ADAPTER)
        model.weight_bytes += sum(each.down.nbytes + each.up.nbytes for each in self.adapted)

    def begin(self, step: Step) -> None:
        self.groups.fill(step)

    def uploads(self, number: int, lora_weights: LoRAWeights) -> Iterator[tuple[Tensor, Tensor]]:
        if lacking := {*map(leaf_of, lora_weights.weights)} - self.leaves:
            raise InputError(f"this rank has no slots on {min(lacking)}: the machines' lora_paths differ")
        for each in self.adapted:
            yield from each.uploads(number - 1, lora_weights.weights)
