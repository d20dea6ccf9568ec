"""A mixture of experts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tritium.errors import InputError, unknown_name
from tritium.kernels.distributed.collectives import Group
from tritium.kernels.linear.triton_kernels import wide_linear
from tritium.kernels.moe.expert_linear import expert_family, expert_linear
from tritium.kernels.moe.grouping import add_identity_experts, combine_experts, group_by_expert
from tritium.kernels.moe.router import SCORES, Rule, route_experts
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.caches import Context
from tritium.models.layers.expert_exchange import SlicedExperts, SpreadExperts
from tritium.models.layers.linear import Linear, matrix
from tritium.models.layers.mlp import GatedMLP, activation_kind
from tritium.models.weights.shard import Share, fused_shares
from tritium.models.weights.slots import Slot, parameter


class Experts(nn.Module):
    """Gated MLPs, which a checkpoint has one by one (`3.gate_proj.weight`) or stacked (`gate_up_proj`).

    `clamp` is the (limit, alpha) of GPT-OSS's gate. Its experts also have biases, and are stored transposed, with the
    gate's and the up projection's columns in turns. `limit` is that of the op `activation`.

    `shared` is the width of an MLP that every token takes, `shared_experts` in the checkpoint. If that is a multiple of
    `width`, it is cut into `fused` more experts, which cost no launch and no collective of their own.
    """

    def __init__(
        self, kernels: Kernels, count: int, hidden: int, width: int, act: str, clamp: tuple[float, float] | None = None,
        *, limit: float = 0.0, shared: int = 0,
    ) -> None:  # fmt: skip
        super().__init__()
        self.count, self.clamp, self.act, self.limit, self.shared = count, clamp, act, float(limit or 0), shared
        self.gate: Any = ("clamped", *map(float, clamp)) if clamp else (activation_kind(act), self.limit, 0.0)
        ranks, blocks = kernels.ranks, kernels.ranks.expert_blocks
        block, place = divmod(ranks.stage.rank, sharers := ranks.stage.size // blocks)
        self.own = Share.of(Group(block, blocks), count, "experts")
        self.units = Share.of(Group(place, sharers), width, "units of an expert")
        # Among blocks, the one whose sum has a token's shared term would depend on the batch.
        may_fuse = kernels.fuses_shared_experts and not clamp and not (kernels.deterministic and blocks > 1)
        self.fused = shared // width if may_fuse and shared % width == 0 else 0
        self.exchange = (SpreadExperts if blocks > 1 else SlicedExperts)(kernels, count, self.fused)
        count, width, self.may_move = self.own.size + self.fused, self.units.size, ranks.moves_experts
        self.gate_up_proj = matrix(kernels, count, 2 * width, hidden)
        self.down_proj = matrix(kernels, count, hidden, width)
        self.gate_up_proj_bias = parameter(kernels, count, 2 * width) if clamp else None
        self.down_proj_bias = parameter(kernels, count, hidden) if clamp else None
        self.group, self.combine = kernels.bind(group_by_expert), kernels.bind(combine_experts)
        self.gate_up = self.down = kernels.bind(expert_linear)
        self.stacked = True  # the loader says, once it has seen the checkpoint's names

    def slots(self, name: str) -> Iterator[Slot]:
        yield from self._interleaved_slots(name) if self.clamp else self._routed_slots(name)
        prefix, units, hidden = f"{name.removesuffix('experts')}shared_experts", self.units, self.down_proj.shape[1]
        for place, part in enumerate(fused_shares(*[units] * self.fused), self.own.size):
            for leaf, target in zip(("gate_proj", "up_proj"), self.gate_up_proj[place].chunk(2), strict=True):
                yield Slot(f"{prefix}.{leaf}.weight", target, (self.shared, hidden), region=(part.stored,))
            region = slice(None), part.stored
            yield Slot(f"{prefix}.down_proj.weight", self.down_proj[place], (hidden, self.shared), region=region)

    def _routed_slots(self, name: str) -> Iterator[Slot]:
        units, hidden, every = self.units, self.down_proj.shape[1], slice(None)
        (gate, up), down = self.gate_up_proj[: self.own.size].chunk(2, 1), self.down_proj[: self.own.size]
        if self.stacked:
            experts, shape = self.own.stored, (self.count, 2 * units.whole, hidden)
            for target, rows in zip((gate, up), fused_shares(units, units), strict=True):
                yield Slot(f"{name}.gate_up_proj", target, shape, region=(experts, rows.stored))
            shape = self.count, hidden, units.whole
            yield Slot(f"{name}.down_proj", down, shape, region=(experts, every, units.stored))
            return
        for part, weights in ("gate_proj", gate), ("up_proj", up), ("down_proj", down):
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
            if isinstance(getattr(self, name), nn.Module):  # quantised
                continue
            weight, bias = getattr(self, f"{name}_proj"), getattr(self, f"{name}_proj_bias")
            binding, kept = kernels.adopt(expert_linear, weight, expert_family(top_k + self.fused, weight, bias, gate))
            setattr(self, name, binding)
            setattr(self, f"{name}_proj", weight if kept is weight else nn.Parameter(kept, requires_grad=False))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """x [tokens, hidden]; ids and weights [tokens, k + fused]."""
        return self.exchange(self._own_part, x, ids, weights)

    def _own_part(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        grouped = self.group(ids, self.own.size + self.fused)
        inner = self.gate_up(x[:, None], self.gate_up_proj, self.gate_up_proj_bias, *grouped, *self.gate)
        return self.combine(self.down(inner, self.down_proj, self.down_proj_bias, *grouped, "", 0.0, 0.0), weights)


class WideLinear(Linear):
    """Its results are float32."""

    def pack(self, kernels: Kernels) -> None:
        self.multiply = kernels.bind(wide_linear)


class MoE(nn.Module):
    """A router, `gate`, picks `top_k` of the `experts`. `route_experts` defines the rule that the keywords give.

    With `float32` the router's logits are not rounded. `corrected` reads `gate.e_score_correction_bias`. `groups` is
    (groups, kept, best). `table` is the length of `gate.tid2eid`, which names each token id's experts. With
    `shared_gate`, the sigmoid of `shared_expert_gate` weighs the shared experts.
    """

    load: Tensor  # [count] and [step tokens, top_k]: this layer's parts of the model's buffers
    log: Tensor

    def __init__(
        self, kernels: Kernels, experts: Experts, top_k: int, *, normalise: bool = True, bias: bool = False,
        score: str = "softmax", scale: float = 1.0, float32: bool = False, corrected: bool = False,
        groups: tuple[int, int, int] | None = None, table: int = 0, identities: int = 0, shared_gate: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        self.count, self.top_k, self.normalise = experts.count + (identities or 0), top_k, bool(normalise)
        if not isinstance(top_k, int) or not 0 < top_k <= self.count:
            raise InputError(f"num_experts_per_tok must be from 1 to {self.count}, got {top_k}")
        if score not in SCORES:
            raise unknown_name("scoring_func", score, SCORES)
        self.rule = Rule(score, float(scale), *self._checked(groups), identities or 0, experts.fused)
        # The shared gate is one more row of the router. cuBLAS is slow at so odd a width.
        hidden, is_wide = experts.gate_up_proj.shape[2], (float32 or shared_gate) and kernels.dtype != torch.float32
        outputs: Any = {"gate": self.count, "shared_expert_gate": 1} if shared_gate else self.count
        self.gate, self.experts = (WideLinear if is_wide else Linear)(kernels, hidden, outputs, bias), experts
        self.gate.weight = parameter(kernels, *self.gate.weight.shape)  # never kept quantised
        self.correction = parameter(kernels, self.count, dtype=torch.float32) if corrected else None
        self.table = parameter(kernels, table, top_k, dtype=torch.int32) if table else None
        self.shared_experts = None
        if experts.shared and not experts.fused:
            self.shared_experts = GatedMLP(kernels, hidden, experts.shared, experts.act, limit=experts.limit)
        self.route = kernels.bind(route_experts)
        self.add_identities = kernels.bind(add_identity_experts) if identities else None

    def _checked(self, groups: tuple[int, int, int] | None) -> tuple[int, int, int]:
        count, kept, best = groups or (1, 1, 1)
        if not count or count == kept:
            return 1, 1, 1
        if not kept or not 0 < kept < count or self.count % count or self.count // count < max(best, self.top_k / kept):
            raise InputError(
                f"n_group={count} and topk_group={kept} do not fit a choice of {self.top_k} among {self.count} experts"
            )
        return count, kept, best

    def slots(self, name: str) -> Iterator[Slot]:
        def checked(table: Tensor) -> Tensor:
            if table.min() < 0 or table.max() >= self.count:
                raise InputError(f"tensor {name}.gate.tid2eid names experts outside 0 to {self.count - 1}")
            return table

        if self.correction is not None:
            yield Slot(f"{name}.gate.e_score_correction_bias", self.correction, self.correction.shape)
        if self.table is not None:
            yield Slot(f"{name}.gate.tid2eid", self.table, self.table.shape, checked)

    def pack(self, kernels: Kernels) -> None:
        self.experts.pack(kernels, self.top_k)

    def forward(self, x: Tensor, context: Context, token_ids: Tensor | None = None) -> Tensor:
        """token_ids [tokens] are for the `table`."""
        log, logits = self.log[context.offset :] if context.offset else self.log, self.gate(x)
        assert self.table is None or token_ids is not None
        tensors = self.correction, self.table, None if self.table is None else token_ids
        ids, weights = self.route(logits, context.slots, self.load, log, self.normalise, *self.rule[:-3], *tensors)
        total = self.experts(x, ids, weights)
        if self.add_identities:
            total = self.add_identities(total, x, ids, weights)
        if self.shared_experts is None:
            return total
        if logits.shape[1] == self.count:
            return total + self.shared_experts(x)
        return total.addcmul(self.shared_experts(x), logits[:, self.count :].sigmoid().to(x.dtype))
