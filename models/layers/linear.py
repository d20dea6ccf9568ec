"""The linear layer, which covers vLLM's column-parallel, row-parallel and merged linear layers.

A `Share` is one rank's slice of an axis. A `Slot` or `WeightSlot` is the loader's rule for filling a parameter from a
checkpoint's tensor.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tritium.kernels.linear.op import linear_family
from tritium.kernels.linear.triton_kernels import wide_linear
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.stock import is_stock
from tritium.models.weights.blocks import Placement
from tritium.models.weights.formats.unquantised import Unquantised
from tritium.models.weights.shard import Shard, Share
from tritium.models.weights.slots import Slot, parameter
from tritium.models.weights.weight import Weight, WeightLayer, WeightSlot

# The outputs that one module of the checkpoint gives: all of a width, a share of it, or several shares.
Outputs = int | Share | Sequence[Share]


class _RowRun(NamedTuple):
    """Consecutive rows of a layer that come from one module of the checkpoint."""

    module: str
    share: Share
    first_row: int

    @property
    def filled_rows(self) -> slice:
        """The layer's rows that the checkpoint fills. Any that follow are padding."""
        return slice(self.first_row, self.first_row + self.share.stored_size)


class Linear(WeightLayer):
    """A matrix product with an optional bias, which may fuse several modules of the checkpoint.

    `outputs` may map the names of sibling modules in the checkpoint to their widths, to fuse them in that order. A
    `Share` in place of a width keeps that part of it, and a list of shares keeps several parts of one tensor. With a
    share of the inputs, the result is this rank's term of a sum, and only the first rank's term has the bias.

    With `transposed`, the checkpoint has the weight as [inputs, outputs]. `tied_to` is another layer's `weight` to
    share. A layer that is not `quantisable` holds floats even in a quantised model.
    """

    def __init__(
        self,
        kernels: Kernels,
        inputs: int | Share,
        outputs: Outputs | Mapping[str, Outputs],
        bias: bool = False,
        *,
        transposed: bool = False,
        tied_to: Tensor | None = None,
        quantisable: bool = True,
    ) -> None:
        super().__init__()
        outputs_by_name = outputs if isinstance(outputs, Mapping) else {"": outputs}
        shares_by_name = {name: _as_shares(part_outputs) for name, part_outputs in outputs_by_name.items()}
        # For each of `part_names`, the shares of its outputs that this rank holds.
        self.pieces = list(shares_by_name.values())
        # The width of each fused module. It is empty if the layer is one module.
        self.parts = {name: sum(share.size for share in shares) for name, shares in shares_by_name.items() if name}
        self.rows = [share for shares in self.pieces for share in shares]
        self.columns = _as_share(inputs)
        self.transposed = transposed
        self.unbiased: tuple[str, ...] = ()  # the parts for which the checkpoint has no bias

        shard = Shard(tuple(self.rows), self.columns)
        self.matrix = Weight(kernels, shard, quantisable=quantisable, tied_to=tied_to)
        # Padding and the parts without a bias stay zero.
        self.bias = parameter(kernels, shard.shape[0]).zero_() if bias else None

    def part_names(self, name: str) -> list[str]:
        """Return the names of the checkpoint's modules that this layer stands for, given its own name."""
        if not self.parts:
            return [name]
        parent, dot, _ = name.rpartition(".")
        return [f"{parent}{dot}{part}" for part in self.parts]

    def slots(self, name: str) -> Iterator[Slot | WeightSlot]:
        """Yield the slots of the weight, then those of the bias."""
        runs = self._row_runs(name)
        for run in runs:
            shape = run.share.whole, self.columns.whole
            placement = Placement(run.share.stored, self.columns.stored, run.first_row, transposed=self.transposed)
            yield WeightSlot(f"{run.module}.weight", shape[::-1] if self.transposed else shape, self.matrix, placement)

        if self.bias is None:
            return
        for run in runs:
            if run.module.endswith(self.unbiased):
                continue
            slot = Slot(
                f"{run.module}.bias", self.bias[run.filled_rows], (run.share.whole,), region=(run.share.stored,)
            )
            # Where ranks split the inputs, their results are summed, and the bias must count once.
            yield slot._replace(convert=torch.zeros_like) if self.columns.start else slot

    def clear_unstored_bias(self, name: str) -> None:
        """Zero the bias of the `unbiased` parts, which no checkpoint or update will overwrite."""
        for run in self._row_runs(name):
            if self.bias is not None and run.module.endswith(self.unbiased):
                self.bias[run.filled_rows].zero_()

    def pack(self) -> None:
        """Let the weight take a faster layout, once it is loaded."""
        self.matrix.pack(lambda weight: linear_family(weight, self.bias))

    def forward(self, x: Tensor) -> Tensor:
        """Return the product [tokens, outputs] of x [tokens, inputs]."""
        return self.matrix.multiply(x, self.bias)

    def _row_runs(self, name: str) -> list[_RowRun]:
        """Return the layer's runs of rows in order, each with the checkpoint's module that fills it."""
        runs = []
        first_row = 0
        for module, shares in zip(self.part_names(name), self.pieces, strict=True):
            for share in shares:
                runs.append(_RowRun(module, share, first_row))
                first_row += share.size
        return runs


def takes_norm(layer: Linear, x: Tensor) -> bool:
    """Return whether a layer's format may be handed the norm of x. It then bypasses `forward` and any adapter."""
    return is_stock(layer, Linear) and layer.matrix.format.takes_norm(x) and layer.matrix.adapter is None


def takes_gate(layer: Linear, gate_up: Tensor) -> bool:
    """Return whether a layer's format may be handed `silu_gate`. It then bypasses `forward` and any adapter."""
    return is_stock(layer, Linear) and layer.matrix.format.takes_gate(gate_up) and layer.matrix.adapter is None


class WideLinear(Linear):
    """A linear layer whose results are float32 whatever the model's dtype, as some routers need.

    Build it with `quantisable=False`.
    """

    def pack(self) -> None:
        kernels = self.matrix.kernels
        self.matrix.format = Unquantised(kernels, self.weight, kernels.bind(wide_linear))


def _as_share(width: int | Share) -> Share:
    return width if isinstance(width, Share) else Share.all(width)


def _as_shares(outputs: Outputs) -> list[Share]:
    if isinstance(outputs, int | Share):
        return [_as_share(outputs)]
    return [_as_share(width) for width in outputs]
