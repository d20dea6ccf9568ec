"""The building blocks of model files that know nothing of a step: embeddings, products, norms and MLPs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritium.errors import unknown_name
from tritium.kernels.distributed.collectives import Group
from tritium.kernels.distributed.shards import gather_shard
from tritium.kernels.layers.activation import ACTIVATIONS, activation
from tritium.kernels.layers.gated_activation import silu_gate
from tritium.kernels.layers.norm import add_layer_norm, add_rms_norm, rms_norm
from tritium.kernels.linear.op import linear, linear_family
from tritium.kernels.linear.triton_kernels import gated_linear
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.step.gather import gather_rows
from tritium.models.layers.sharding import Meeting, Share

# transformers' names for the activations that the kernels have.
_ACTIVATIONS = {name: name for name in ACTIVATIONS} | {"swish": "silu", "gelu_python": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh")
# Up to here a launch costs about as much as an activation, so a GPU's tables may fuse it into its product.
_FUSED_TOKENS = 16


class Slot(NamedTuple):
    """Where a checkpoint's tensor goes. A module with a method `slots(name)` yields its own; others get one for each
    parameter."""

    name: str
    target: Tensor  # a parameter or a view of one, with as many elements as are read
    shape: tuple[int, ...]  # as stored
    convert: Callable[[Tensor], Tensor] = lambda stored: stored
    region: tuple[slice, ...] = ()  # the part to read, along the first axes; several slots may read one tensor


def parameter(kernels: Kernels, *shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    """An unfilled weight: the loader fills every one, or fails."""
    return nn.Parameter(torch.empty(shape, dtype=dtype or kernels.dtype, device=kernels.device), requires_grad=False)


def matrix(kernels: Kernels, *shape: int) -> nn.Parameter:
    """A product's weight. In a quantised model it is only its row numbers at first: see quantised/placing.py."""
    if not kernels.defers_weights or shape[-1] % 2:
        return parameter(kernels, *shape)
    numbers = torch.arange(math.prod(shape[:-1]), dtype=torch.int32, device=kernels.device)
    return nn.Parameter(numbers.view(*shape[:-1], 1).expand(shape), requires_grad=False)


def is_deferred(weight: Tensor) -> bool:
    return isinstance(weight, nn.Parameter) and weight.dtype == torch.int32


def activation_kind(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise unknown_name("activation", name, _ACTIVATIONS, suggest=False)
    return _ACTIVATIONS[name]


def _share(width: Any) -> Share:
    return width if isinstance(width, Share) else Share.all(width)


def _unpadded(weight: Tensor, rows: Share) -> Tensor:
    """The rows that the checkpoint fills. The others become zeros."""
    count = rows.stored.stop - rows.stored.start
    weight[count:].zero_()
    return weight[:count]


def fused_shares(*shares: Share) -> list[Share]:
    """The same parts, where the checkpoint has them one after another in one tensor."""
    whole = sum(share.whole for share in shares)
    return [Share(sum(s.whole for s in shares[:i]) + share.start, share.size, whole) for i, share in enumerate(shares)]


class Embedding(nn.Module):
    """Rows of a table, times `scale`. A negative id takes its row of `supplied`, as it is."""

    def __init__(self, kernels: Kernels, count: int, width: int, scale: float = 1.0) -> None:
        super().__init__()
        self.weight, self.gather = parameter(kernels, count, width), kernels.bind(gather_rows)
        self.scale = torch.tensor(scale, dtype=kernels.dtype).item()  # transformers rounds it too
        self.rows, self.group = Share.all(count), Group()
        self.dtype = kernels.dtype  # a quantised model's table may be narrower

    def shard(self, kernels: Kernels) -> None:
        """Keep this rank's rows alone. Call it before loading."""
        if kernels.ranks.attention.size > self.group.size:
            self.group, self.gather = kernels.ranks.attention, kernels.bind(gather_shard)
            self.rows = Share.padded(self.group, self.rows.whole)
            self.weight = parameter(kernels, self.rows.size, self.weight.shape[1])

    def slots(self, name: str) -> Iterator[Slot]:
        stored, shape = self.rows.stored, (self.rows.whole, self.weight.shape[1])
        yield Slot(f"{name}.weight", _unpadded(self.weight, self.rows), shape, region=(stored,))

    def forward(self, ids: Tensor, supplied: Tensor | None = None) -> Tensor:
        if self.group.size == 1:
            rows = self.gather(self.weight, ids, supplied).to(self.dtype)
        else:
            own = self.gather(self.weight, ids, None if self.group.rank else supplied, self.rows.start)
            rows = self.group.all_reduce(own.to(self.dtype))
        return rows if self.scale == 1 else torch.where(ids[:, None] < 0, rows, rows * self.scale)


class Linear(nn.Module):
    """`outputs` may map the names of sibling modules in the checkpoint to their widths, to fuse them in that order.

    With `transposed`, the checkpoint has the weight as [inputs, outputs]. A `Share` in place of a width keeps that part
    of it, and a list of them several parts of one tensor. With a share of the inputs, the result is this rank's term of
    a sum, and the bias is in the first rank's.
    """

    def __init__(
        self,
        kernels: Kernels,
        inputs: int | Share,
        outputs: int | Mapping[str, int | Share | Sequence[Share]] | Sequence[Share],
        bias: bool = False,
        *,
        transposed: bool = False,
        tied_to: nn.Parameter | None = None,
    ) -> None:
        super().__init__()
        named: Any = outputs if isinstance(outputs, Mapping) else {"": outputs}
        # For each of `part_names`, the rows that it gives.
        self.pieces = [[_share(own)] if isinstance(own, int | Share) else [*map(_share, own)] for own in named.values()]
        self.parts = {
            name: sum(each.size for each in own) for name, own in zip(named, self.pieces, strict=True) if name
        }
        self.columns, self.transposed = _share(inputs), transposed
        self.rows = [share for own in self.pieces for share in own]
        width = sum(share.size for share in self.rows)
        self.weight = matrix(kernels, width, self.columns.size) if tied_to is None else tied_to
        self.bias = parameter(kernels, width) if bias else None
        self.multiply: Callable[..., Tensor] = kernels.bind(linear)
        self.unbiased: tuple[str, ...] = ()  # the parts for which the checkpoint has no bias
        self.adapt: Callable[[Tensor, Tensor], Tensor] | None = None  # from the input and the product, a new product

    @property
    def is_quantised(self) -> bool:
        return isinstance(self.multiply, nn.Module)

    def part_names(self, name: str) -> list[str]:
        """The modules of the checkpoint that this one stands for, given its own name."""
        return ["".join([*name.rpartition(".")[:2], part]) for part in self.parts] or [name]

    def slots(self, name: str) -> Iterator[Slot]:
        names = [part for part, own in zip(self.part_names(name), self.pieces, strict=True) for _ in own]
        columns, way = self.columns, -1 if self.transposed else 1
        for leaf, whole in self.named_parameters():
            for part, rows, own in zip(names, self.rows, whole.split([each.size for each in self.rows]), strict=True):
                target, stored = _unpadded(own, rows), f"{part}.{leaf}"
                if leaf == "weight":
                    shape, region = (rows.whole, columns.whole)[::way], (rows.stored, columns.stored)[::way]
                    yield Slot(stored, target.t() if self.transposed else target, shape, region=region)
                elif part.endswith(self.unbiased):
                    target.zero_()
                else:
                    slot = Slot(stored, target, (rows.whole,), region=(rows.stored,))
                    yield slot._replace(convert=torch.zeros_like) if columns.start else slot

    def pack(self, kernels: Kernels) -> None:
        """Once loaded, hand the weight to dispatch, which may keep it in a faster form and drop this one."""
        if self.is_quantised:
            return
        self.multiply, weight = kernels.adopt(linear, self.weight, linear_family(self.weight, self.bias))
        if weight is not self.weight:
            self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        out = self.multiply(x, self.weight, self.bias)
        return out if self.adapt is None else self.adapt(x, out)


class RMSNorm(nn.Module):
    """`norm(x)` is x normalised. `norm(x, residual)` adds the two, and returns the sum normalised and the sum.

    The scale is the stored weight plus `offset`, and is then kept in float32.
    """

    def __init__(self, kernels: Kernels, width: int, eps: float, *, offset: float = 0.0) -> None:
        super().__init__()
        self.weight = parameter(kernels, width, dtype=torch.float32 if offset else None)
        self.eps, self.offset, self.norm, self.add_norm = (
            eps,
            offset,
            kernels.bind(rms_norm),
            kernels.bind(add_rms_norm),
        )

    def slots(self, name: str) -> Iterator[Slot]:
        yield Slot(f"{name}.weight", self.weight, self.weight.shape, lambda stored: stored.float() + self.offset)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return self.norm(x, self.weight, self.eps)
        return self.add_norm(x, residual, self.weight, self.eps)


class LayerNorm(nn.Module):
    """It is called as `RMSNorm` is."""

    def __init__(self, kernels: Kernels, width: int, eps: float, *, bias: bool = True) -> None:
        super().__init__()
        self.weight, self.eps, self.add_norm = parameter(kernels, width), eps, kernels.bind(add_layer_norm)
        self.bias = parameter(kernels, width) if bias else torch.zeros_like(self.weight)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return self.add_norm(x, torch.zeros_like(x), self.weight, self.bias, self.eps)[0]
        return self.add_norm(x, residual, self.weight, self.bias, self.eps)


class MLP(nn.Module):
    """`up_proj`, an activation, `down_proj`."""

    def __init__(
        self, kernels: Kernels, hidden: int, width: int, act: str, *, bias: bool = False, transposed: bool = False
    ) -> None:
        super().__init__()
        units, self.meeting = Share.of(kernels.ranks.stage, width, "units of an MLP"), Meeting(kernels)
        self.up_proj = Linear(kernels, hidden, [units], bias, transposed=transposed)
        self.down_proj = Linear(kernels, units, hidden, bias, transposed=transposed)
        self.kind, self.activate = activation_kind(act), kernels.bind(activation)

    def forward(self, x: Tensor, context: Any = None) -> Tensor:
        """It takes a context only so that a layer can call it and a mixture of experts alike."""
        inner = self.activate(self.up_proj(self.meeting.gather(x)), self.kind, False)
        return self.meeting.scatter(self.down_proj(inner), x.shape[0])


class GatedMLP(nn.Module):
    """`gate_proj` activated, times `up_proj`, then `down_proj`. With `fused` the checkpoint has `gate_up_proj`.

    `limit` is that of the op `activation`.
    """

    def __init__(
        self, kernels: Kernels, hidden: int, width: int, act: str, *, bias: bool = False, fused: bool = False,
        limit: float = 0.0,
    ) -> None:  # fmt: skip
        super().__init__()
        units, self.meeting = Share.of(kernels.ranks.stage, width, "units of an MLP"), Meeting(kernels)
        self.gate_up_proj = Linear(
            kernels, hidden, fused_shares(units, units) if fused else {"gate_proj": units, "up_proj": units}, bias
        )
        self.down_proj = Linear(kernels, units, hidden, bias)
        kind = activation_kind(act)
        self.how = (kind, True, limit) if limit else () if kind == "silu" else (kind, True)
        self.gate = kernels.bind(activation if self.how else silu_gate)
        may_fuse = not self.how and kernels.runs_on.type == "cuda" and kernels.backend == "auto"
        self.small = kernels.bind(gated_linear) if may_fuse and not kernels.deterministic else None

    def forward(self, x: Tensor, context: Any = None) -> Tensor:
        return self.meeting.scatter(self._own_part(self.meeting.gather(x)), x.shape[0])

    def _own_part(self, x: Tensor) -> Tensor:
        # Compiled layers take any number of tokens, so they do not branch on it.
        is_plain = self.gate_up_proj.adapt is None and not self.gate_up_proj.is_quantised
        if self.small and is_plain and not torch.compiler.is_compiling() and len(x) <= _FUSED_TOKENS:
            return self.down_proj(self.small(x, self.gate_up_proj.weight, self.gate_up_proj.bias))
        return self.down_proj(self.gate(self.gate_up_proj(x), *self.how))
