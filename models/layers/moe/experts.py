"""The experts of a mixture: their weights, the layouts in which checkpoints store them, and their grouped products.

An expert's *units* are the channels of its intermediate size. A `Share` is one rank's slice of an axis. A `Slot` or
`WeightSlot` is the loader's rule for filling a parameter from a checkpoint's tensor. `token_slots` are unrelated: they
number each token's LoRA adapter.
"""

from collections.abc import Iterator
from functools import partial
from typing import Protocol

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.distributed.collectives import Group
from tritium.kernels.layers.activation import activation
from tritium.kernels.moe.combine import combine_add_rms_norm, combine_experts
from tritium.kernels.moe.combined_linear import combined_expert_linear, is_worth_combining
from tritium.kernels.moe.expert_linear import expert_family
from tritium.kernels.moe.grouping import group_by_expert
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.mlp import activation_kind
from tritium.models.layers.moe.exchange import ExpertParallelExchange, TensorParallelExchange
from tritium.models.layers.moe.outputs import ExpertOutputs
from tritium.models.weights.blocks import Placement
from tritium.models.weights.expert_weight import ExpertWeight, Gate
from tritium.models.weights.shard import Shard, Share, fused_shares
from tritium.models.weights.slots import Slot, parameter
from tritium.models.weights.weight import WeightSlot


class ExpertsAdapter(Protocol):
    """The interface that routes tokens to the LoRA adapters attached to the experts' weights."""

    def token_slots(self, num_tokens: int) -> Tensor:
        """Return each token's adapter slot, as float32 [tokens, 1]."""

    def group(self, expert_ids: Tensor, token_slots: Tensor) -> tuple[Tensor, Tensor]:
        """Return the arguments for the weights' adapters, given the tokens that have reached this rank."""

    def expert_tensors(self) -> Iterator[Tensor]:
        """Yield its tensors that have this rank's experts along their first axis."""


class Experts(nn.Module):
    """`count` MLPs, which a checkpoint has one by one (`3.gate_proj.weight`) or stacked (`gate_up_proj`).

    Without `gated`, an expert is `down_proj(act(up_proj(x)))`, and `gate_up_proj` holds the up projection alone.
    With `latent`, the routed experts take and return vectors of that size, which their `MoE` projects from and to
    `hidden`.

    With `scales_input`, as in Llama 4, the router's weight multiplies an expert's input instead of its output.

    `clamp` is the (limit, alpha) of GPT-OSS's gate. Its experts also have biases, and are stored transposed, with the
    gate's and the up projection's columns interleaved. `limit` is that of the op `activation`.

    `shared` is the width of an MLP that every token takes, `shared_experts` in the checkpoint. If that is a multiple of
    `width`, it is cut into `fused` more experts, which cost no launch and no collective of their own.
    """

    def __init__(
        self,
        kernels: Kernels,
        count: int,
        hidden: int,
        width: int,
        act: str,
        clamp: tuple[float, float] | None = None,
        *,
        limit: float = 0.0,
        shared: int = 0,
        gated: bool = True,
        latent: int | None = None,
        scales_input: bool = False,
    ) -> None:
        super().__init__()
        if not gated and (clamp or limit):
            raise InputError("experts without a gate take no clamp and no limit")
        if scales_input and clamp:
            raise InputError("experts whose input is scaled take no clamp")
        self.scales_input = scales_input
        self.count = count
        self.model_hidden = hidden  # the size of the router's and the shared MLP's input
        self.hidden = latent or hidden  # the size of a routed expert's input and output
        self.is_latent = bool(latent)
        self.gated = gated
        self.first_projections = ("gate_proj", "up_proj") if gated else ("up_proj",)  # the parts of `gate_up_proj`
        self.act = act
        self.clamp = clamp
        self.limit = float(limit or 0)
        self.shared = shared
        gate = Gate("clamped", *map(float, clamp)) if clamp else Gate(activation_kind(act), self.limit)
        self.kind = gate.kind
        self.activate = None if gated else kernels.bind(activation)

        # Expert parallelism splits the experts into blocks, and the ranks of a block split each expert's units.
        ranks = kernels.ranks
        num_blocks = ranks.expert_blocks
        ranks_per_block = ranks.stage.size // num_blocks
        block, rank_in_block = divmod(ranks.stage.rank, ranks_per_block)
        self.own = Share.of(Group(block, num_blocks), count, "experts")  # this rank's routed experts
        self.units = Share.of(Group(rank_in_block, ranks_per_block), width, "units of an expert")
        self.may_move = ranks.moves_experts

        # Under expert parallelism, the batch decides which rank adds a fused shared expert, and so how sums round.
        may_fuse = kernels.fuses_shared_experts and not clamp and not (kernels.deterministic and num_blocks > 1)
        self.fused = shared // width if may_fuse and not latent and shared % width == 0 else 0
        exchange_class = ExpertParallelExchange if num_blocks > 1 else TensorParallelExchange
        self.exchange = exchange_class(kernels, count, self.fused)

        self.num_local = self.own.size + self.fused
        channels = Share.all(self.hidden)
        first_shard = Shard((self.units,) * len(self.first_projections), channels, self.num_local)
        self.gate_up_proj = ExpertWeight(kernels, first_shard, gate if gated else None)
        self.down_proj = ExpertWeight(kernels, Shard((channels,), self.units, self.num_local))
        self.gate_up_proj_bias = parameter(kernels, self.num_local, 2 * self.units.size) if clamp else None
        self.down_proj_bias = parameter(kernels, self.num_local, self.hidden) if clamp else None
        self.group = kernels.bind(group_by_expert)
        self.combine = kernels.bind(combine_experts)
        fuses_sum = kernels.fuses_products and self.keeps_routing
        self.combined_product = kernels.bind(combined_expert_linear) if fuses_sum else None
        # With several ranks, their sums are added up before any norm.
        self.combine_and_norm = kernels.bind(combine_add_rms_norm) if fuses_sum and ranks.stage.size == 1 else None
        self.adapter: ExpertsAdapter | None = None

    @property
    def keeps_routing(self) -> bool:
        """Whether this rank runs exactly the tokens and experts that its router chose, so the router can group them."""
        return isinstance(self.exchange, TensorParallelExchange) and not self.exchange.group_exchange.is_shared

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, *grouping: Tensor) -> Tensor:
        """Return the weighted sum [tokens, hidden] of each token's experts.

        x is [tokens, hidden]; ids and weights are [tokens, k + fused]. With `keeps_routing`, the caller may add their
        `grouping`: the `order` and `starts` of `group_by_expert`.
        """
        return self.exchange(partial(self._run_local_experts, grouping), x, ids, weights, self._token_slots(x))

    def forward_uncombined(self, x: Tensor, ids: Tensor, weights: Tensor, *grouping: Tensor) -> Tensor | ExpertOutputs:
        """As `forward`, but leave the sum to the caller if it would take a launch. This needs `combine_and_norm`."""
        assert self.combine_and_norm is not None
        inputs, weights = self._weigh(x, weights)
        outputs = self._multiply(grouping, inputs, ids, weights, self._token_slots(x))
        return outputs if outputs.ndim == 2 else ExpertOutputs(outputs, weights, self.combine, self.combine_and_norm)

    def _token_slots(self, x: Tensor) -> Tensor | None:
        return None if self.adapter is None else self.adapter.token_slots(x.shape[0])

    def _run_local_experts(
        self, grouping: tuple[Tensor, ...], x: Tensor, ids: Tensor, weights: Tensor, token_slots: Tensor | None
    ) -> Tensor:
        """Return this rank's term of the sum, for the tokens that reach it. The ids count this rank's experts."""
        inputs, weights = self._weigh(x, weights)
        outputs = self._multiply(grouping, inputs, ids, weights, token_slots)
        return outputs if outputs.ndim == 2 else self.combine(outputs, weights)

    def _weigh(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the experts' inputs [tokens, 1 or k, hidden], and the weights [tokens, k] of their outputs."""
        if not self.scales_input:
            return x[:, None], weights
        inputs = (x[:, None] * weights[:, :, None]).to(x.dtype)
        return inputs, weights.ne(0).to(weights.dtype)

    def _multiply(
        self, grouping: tuple[Tensor, ...], inputs: Tensor, ids: Tensor, weights: Tensor, token_slots: Tensor | None
    ) -> Tensor:
        """Return the experts' outputs [tokens, k, hidden] or, if the second product sums them, [tokens, hidden]."""
        routing = grouping or tuple(self.group(ids, self.num_local))
        if self.adapter is not None and token_slots is not None:
            routing += self.adapter.group(ids, token_slots)
        inner = self.gate_up_proj.multiply(inputs, self.gate_up_proj_bias, *routing)
        if self.activate is not None:
            inner = self.activate(inner.flatten(0, 1), self.kind, False).view(inner.shape)

        # Compiled layers take any number of tokens, so they do not branch on it.
        if self.combined_product is not None and not torch.compiler.is_compiling() and self.down_proj.is_plain:
            down_weight = self.down_proj.format.as_tensor()
            if is_worth_combining(inner, down_weight):
                return self.combined_product(inner, down_weight, self.down_proj_bias, ids, weights)
        return self.down_proj.multiply(inner, self.down_proj_bias, *routing)

    def pack(self, top_k: int) -> None:
        """Let the weights take a faster layout, once they are loaded. Experts that may change ranks stay plain."""
        if self.may_move:
            return
        for weight, bias in (self.gate_up_proj, self.gate_up_proj_bias), (self.down_proj, self.down_proj_bias):
            weight.pack(partial(expert_family, top_k + self.fused, bias=bias, gate=weight.gate.kind))

    def expert_tensors(self) -> list[Tensor]:
        """Return every tensor that has this rank's experts along its first axis, and must move when they do."""
        adapter_tensors = () if self.adapter is None else self.adapter.expert_tensors()
        return [*self.parameters(), *adapter_tensors]

    def local_expert_ids(self) -> Tensor:
        """Return the routed experts that this rank holds at present, in its order, as a tensor on the host."""
        if isinstance(self.exchange, ExpertParallelExchange):
            return torch.from_numpy(np.argsort(self.exchange.order)[self.own.stored])
        return torch.arange(self.count)

    def slots(self, name: str, is_stacked: bool) -> Iterator[Slot | WeightSlot]:
        """Yield the slots for a checkpoint that has the routed experts stacked, or one by one."""
        if self.clamp:
            yield from self._interleaved_slots(name)
        elif is_stacked:
            yield from self._stacked_slots(name)
        else:
            yield from self._separate_slots(name)
        yield from self._shared_slots(f"{name.removesuffix('experts')}shared_experts")

    def _stacked_slots(self, name: str) -> Iterator[WeightSlot]:
        """Yield the slots of gate_up_proj [experts, 2 * width, hidden] and down_proj [experts, hidden, width].

        Experts without a gate have up_proj [experts, width, hidden] in place of the first.
        """
        units = self.units
        channels = slice(0, self.hidden)
        first_name = f"{name}.gate_up_proj" if self.gated else f"{name}.up_proj"
        for part, rows in enumerate(fused_shares(*self.gate_up_proj.shard.rows)):
            placement = Placement(rows.stored, channels, part * units.size, experts=self.own.stored)
            yield WeightSlot(first_name, (self.count, rows.whole, self.hidden), self.gate_up_proj, placement)
        placement = Placement(channels, units.stored, experts=self.own.stored)
        yield WeightSlot(f"{name}.down_proj", (self.count, self.hidden, units.whole), self.down_proj, placement)

    def _separate_slots(self, name: str) -> Iterator[WeightSlot]:
        """Yield the slots of experts stored one by one. Other ranks' experts get slots too, to be checked."""
        for expert in range(self.count):
            local_expert = expert - self.own.start
            is_local = 0 <= local_expert < self.own.size
            for slot in self._mlp_slots(f"{name}.{expert}", self.units, local_expert):
                yield slot if is_local else slot._replace(placement=None)

    def _shared_slots(self, name: str) -> Iterator[WeightSlot]:
        """Yield the slots that cut the shared MLP into fused experts, which follow this rank's routed ones."""
        shares = fused_shares(*[self.units] * self.fused)
        for local_expert, units in enumerate(shares, self.own.size):
            yield from self._mlp_slots(name, units, local_expert)

    def _mlp_slots(self, name: str, units: Share, local_expert: int) -> Iterator[WeightSlot]:
        """Yield the slots that fill one expert from some units of an MLP."""
        channels = slice(0, self.hidden)
        for part, projection in enumerate(self.first_projections):
            placement = Placement(units.stored, channels, part * units.size, local_expert)
            yield WeightSlot(f"{name}.{projection}.weight", (units.whole, self.hidden), self.gate_up_proj, placement)
        placement = Placement(channels, units.stored, first_expert=local_expert)
        yield WeightSlot(f"{name}.down_proj.weight", (self.hidden, units.whole), self.down_proj, placement)

    def _interleaved_slots(self, name: str) -> Iterator[Slot | WeightSlot]:
        """Yield GPT-OSS's slots: gate_up_proj [experts, hidden, 2 * width] and down_proj [experts, width, hidden]."""
        assert self.gate_up_proj_bias is not None and self.down_proj_bias is not None
        width = self.units.whole
        experts = self.own.stored
        channels = slice(0, self.hidden)
        unit_pairs = self.units.times(2).stored

        placement = Placement(unit_pairs, channels, experts=experts, transposed=True, interleaved=True)
        yield WeightSlot(f"{name}.gate_up_proj", (self.count, self.hidden, 2 * width), self.gate_up_proj, placement)
        placement = Placement(channels, self.units.stored, experts=experts, transposed=True)
        yield WeightSlot(f"{name}.down_proj", (self.count, width, self.hidden), self.down_proj, placement)

        gate_first = partial(rearrange, pattern="expert (unit part) -> expert (part unit)", part=2)
        bias_shape = self.count, 2 * width
        yield Slot(f"{name}.gate_up_proj_bias", self.gate_up_proj_bias, bias_shape, gate_first, (experts, unit_pairs))
        slot = Slot(f"{name}.down_proj_bias", self.down_proj_bias, (self.count, self.hidden), region=(experts,))
        # Where ranks split the units, their results are summed, and the bias must count once.
        yield slot._replace(convert=torch.zeros_like) if self.units.start else slot
