"""The linear layer."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritium.kernels.linear.op import linear, linear_family
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.weights.shard import Share
from tritium.models.weights.slots import Slot, parameter


def matrix(kernels: Kernels, *shape: int) -> nn.Parameter:
    """A product's weight. In a quantised model it is only its row numbers at first: see quantised/placing.py."""
    if not kernels.defers_weights or shape[-1] % 2:
        return parameter(kernels, *shape)
    numbers = torch.arange(math.prod(shape[:-1]), dtype=torch.int32, device=kernels.device)
    return nn.Parameter(numbers.view(*shape[:-1], 1).expand(shape), requires_grad=False)


def is_deferred(weight: Tensor) -> bool:
    return isinstance(weight, nn.Parameter) and weight.dtype == torch.int32


def _share(width: Any) -> Share:
    return width if isinstance(width, Share) else Share.all(width)


def _unpadded(weight: Tensor, rows: Share) -> Tensor:
    """The rows that the checkpoint fills. The others become zeros."""
    count = rows.stored.stop - rows.stored.start
    weight[count:].zero_()
    return weight[:count]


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
