"""A mixture of experts."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.dispatch import Kernels
from tritium.kernels.expert_linear import expert_family, expert_linear
from tritium.kernels.routing import combine_experts, group_by_expert, route_experts
from tritium.models.attention import Context
from tritium.models.layers import Linear, Slot, activation_kind, parameter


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
        self.gate_up_proj = parameter(kernels, count, 2 * width, hidden)
        self.down_proj = parameter(kernels, count, hidden, width)
        self.gate_up_proj_bias = parameter(kernels, count, 2 * width) if clamp else None
        self.down_proj_bias = parameter(kernels, count, hidden) if clamp else None
        self.group, self.combine = kernels.bind(group_by_expert), kernels.bind(combine_experts)
        self.gate_up = self.down = kernels.bind(expert_linear)
        self.stacked = True  # the loader says, once it has seen the checkpoint's names

    def slots(self, name: str) -> Iterator[Slot]:
        for leaf, whole in self.named_parameters():
            if self.clamp:
                view = whole.unflatten(1, (2, -1)).transpose(1, 2) if leaf.startswith("gate_up") else whole
                stored = whole.shape
                if not leaf.endswith("bias"):
                    view, stored = view.movedim(-1, 1), whole.mT.shape
                yield Slot(f"{name}.{leaf}", view, stored)
            elif self.stacked:
                yield Slot(f"{name}.{leaf}", whole, whole.shape)
            else:
                parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
                for expert, own in enumerate(whole):
                    for part, rows in zip(parts, own.chunk(len(parts)), strict=True):
                        yield Slot(f"{name}.{expert}.{part}.weight", rows, rows.shape)

    def pack(self, kernels: Kernels, top_k: int) -> None:
        """As `Linear.pack`."""
        for name, gate in ("gate_up", self.gate[0]), ("down", ""):
            weight, bias = getattr(self, f"{name}_proj"), getattr(self, f"{name}_proj_bias")
            binding, kept = kernels.adopt(expert_linear, weight, expert_family(top_k, weight, bias, gate))
            setattr(self, name, binding)
            setattr(self, f"{name}_proj", weight if kept is weight else nn.Parameter(kept, requires_grad=False))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """x [tokens, hidden]; ids and weights [tokens, k]."""
        grouped = self.group(ids, self.count)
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
        return self.experts(x, *self.route(self.gate(x), context.slots, self.load, self.log, self.normalise))
