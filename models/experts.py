"""A mixture of experts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.collectives import Group
from tritium.kernels.dispatch import Kernels
from tritium.kernels.expert_linear import expert_family, expert_linear
from tritium.kernels.routing import combine_experts, group_by_expert, route_experts
from tritium.models.caches import Context
from tritium.models.expert_exchange import SlicedExperts, SpreadExperts
from tritium.models.layers import Linear, Slot, activation_kind, fused_shares, parameter
from tritium.models.sharding import Share


class Experts(nn.Module):
    """Gated MLPs, which a checkpoint has one by one (`3.gate_proj.weight`) or stacked (`gate_up_proj`).

    `clamp` is the (limit, alpha) of GPT-OSS's gate. Its experts also have biases, and are stored transposed, with the
    gate's and the up projection's columns in turns.
    """

    def __init__(
        self, kernels: Kernels, count: int, hidden: int, width: int, act: str, clamp: tuple[float, float] | None = None
    ) -> None:
        super().__init__()
        self.count, self.clamp = count, clamp
        self.gate: tuple[Any, ...] = ("clamped", *map(float, clamp)) if clamp else (activation_kind(act), 0.0, 0.0)
        ranks, blocks = kernels.ranks, kernels.ranks.expert_blocks
        block, place = divmod(ranks.stage.rank, sharers := ranks.stage.size // blocks)
        self.own = Share.of(Group(block, blocks), count, "experts")
        self.units = Share.of(Group(place, sharers), width, "units of an expert")
        self.exchange = (SpreadExperts if blocks > 1 else SlicedExperts)(kernels, count)
        count, width, self.may_move = self.own.size, self.units.size, ranks.moves_experts
        self.gate_up_proj = parameter(kernels, count, 2 * width, hidden)
        self.down_proj = parameter(kernels, count, hidden, width)
        self.gate_up_proj_bias = parameter(kernels, count, 2 * width) if clamp else None
        self.down_proj_bias = parameter(kernels, count, hidden) if clamp else None
        self.group, self.combine = kernels.bind(group_by_expert), kernels.bind(combine_experts)
        self.gate_up = self.down = kernels.bind(expert_linear)
        self.stacked = True  # the loader says, once it has seen the checkpoint's names

    def slots(self, name: str) -> Iterator[Slot]:
        if self.clamp:
            yield from self._interleaved_slots(name)
            return
        units, hidden, every = self.units, self.down_proj.shape[1], slice(None)
        gate, up = self.gate_up_proj.chunk(2, 1)
        if self.stacked:
            experts, shape = self.own.stored, (self.count, 2 * units.whole, hidden)
            for target, rows in zip((gate, up), fused_shares(units, units), strict=True):
                yield Slot(f"{name}.gate_up_proj", target, shape, region=(experts, rows.stored))
            shape = self.count, hidden, units.whole
            yield Slot(f"{name}.down_proj", self.down_proj, shape, region=(experts, every, units.stored))
            return
        for part, weights in ("gate_proj", gate), ("up_proj", up), ("down_proj", self.down_proj):
            way = -1 if part == "down_proj" else 1
            size, region = (units.whole, hidden)[::way], (units.stored, every)[::way]
            for expert in range(self.count):
                place = expert - self.own.start
                target = weights[place] if 0 <= place < len(weights) else torch.empty(0, device="meta")
                yield Slot(f"{name}.{expert}.{part}.weight", target, size, region=region)

    def _interleaved_slots(self, name: str) -> Iterator[Slot]:
        assert self.gate_up_proj_bias is not None and self.down_proj_bias is not None
        count, hidden, width, experts = self.count, self.down_proj.shape[1], self.units.whole, self.own.stored
        weight, bias = (
            each.unflatten(1, (2, -1)).transpose(1, 2) for each in (self.gate_up_proj, self.gate_up_proj_bias)
        )
        columns = self.units.times(2).stored
        region = experts, slice(None), columns
        yield Slot(f"{name}.gate_up_proj", weight.movedim(-1, 1), (count, hidden, 2 * width), region=region)
        yield Slot(f"{name}.down_proj", self.down_proj.mT, (count, width, hidden), region=(experts, self.units.stored))
        yield Slot(f"{name}.gate_up_proj_bias", bias, (count, 2 * width), region=(experts, columns))
        slot = Slot(f"{name}.down_proj_bias", self.down_proj_bias, (count, hidden), region=(experts,))
        yield slot._replace(convert=torch.zeros_like) if self.units.start else slot  # it joins the sum once

    def pack(self, kernels: Kernels, top_k: int) -> None:
        """As `Linear.pack`. Experts that may move to other ranks keep their plain form."""
        for name, gate in () if self.may_move else (("gate_up", self.gate[0]), ("down", "")):
            weight, bias = getattr(self, f"{name}_proj"), getattr(self, f"{name}_proj_bias")
            binding, kept = kernels.adopt(expert_linear, weight, expert_family(top_k, weight, bias, gate))
            setattr(self, name, binding)
            setattr(self, f"{name}_proj", weight if kept is weight else nn.Parameter(kept, requires_grad=False))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """x [tokens, hidden]; ids and weights [tokens, k]."""
        return self.exchange(self._own_part, x, ids, weights)

    def _own_part(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        grouped = self.group(ids, self.own.size)
        inner = self.gate_up(x[:, None], self.gate_up_proj, self.gate_up_proj_bias, *grouped, *self.gate)
        return self.combine(self.down(inner, self.down_proj, self.down_proj_bias, *grouped, "", 0.0, 0.0), weights)


class MoE(nn.Module):
    """A router, `gate`, picks `top_k` of the `experts` by softmax. With `normalise` their weights sum to 1."""

    load: Tensor  # [experts] and [step tokens, top_k]: this layer's parts of the model's buffers
    log: Tensor

    def __init__(
        self, kernels: Kernels, experts: Experts, top_k: int, *, normalise: bool = True, bias: bool = False
    ) -> None:
        super().__init__()
        if not 0 < top_k <= experts.count:
            raise InputError(f"num_experts_per_tok must be from 1 to {experts.count}, got {top_k}")
        self.gate, self.experts = Linear(kernels, experts.gate_up_proj.shape[2], experts.count, bias), experts
        self.top_k, self.normalise, self.route = top_k, bool(normalise), kernels.bind(route_experts)

    def pack(self, kernels: Kernels) -> None:
        self.experts.pack(kernels, self.top_k)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        log = self.log[context.offset :] if context.offset else self.log
        return self.experts(x, *self.route(self.gate(x), context.slots, self.load, log, self.normalise))
