"""8-bit and 4-bit integer weights whose inputs are rounded to int8, so that a CPU multiplies integers.

kernels/linear/integer.py describes the layout in *panels*. A `Form` is the quantisation type, such as int4 in groups
of 32, and a `Block` is a run of a weight's rows.
"""

from typing import Any

import torch
from torch import Tensor

from tritium.kernels.linear.integer import (
    PANEL,
    integer_experts,
    integer_linear,
    integer_panels,
    integer_rows,
)
from tritium.kernels.linear.quantised import BITS, Form, PackedMatrix
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.weights.blocks import Block, describe_quantised
from tritium.models.weights.formats.base import Copy, WeightFormat
from tritium.models.weights.quantised_matrix import QuantisedMatrix
from tritium.models.weights.rounding import quantise
from tritium.models.weights.slots import frozen

HEAD_FORM = Form("int8")
_ROWS_AT_ONCE = 1024  # so that rounding a head needs little memory


class IntegerPanels(WeightFormat):
    """The tensors of the op `integer_linear`, or of `integer_experts` with the experts as a first axis."""

    def __init__(
        self,
        kernels: Kernels,
        shape: tuple[int, ...],
        form: Form,
        tensors: PackedMatrix,
        input_order: Tensor | None = None,
    ) -> None:
        """`tensors` and `input_order` are those of a `Quantised` weight."""
        super().__init__(kernels, shape)
        codes, scales, zeros = integer_panels(tensors, form.kind)
        self.form = form
        self.codes = frozen(codes)
        self.scales = frozen(scales)
        self.zeros = None if zeros is None else frozen(zeros)
        self.input_order = input_order
        self.product = kernels.bind(integer_experts if len(shape) == 3 else integer_linear)

    def multiply(self, x: Tensor, bias: Tensor | None, *routing: Any) -> Tensor:
        if self.input_order is not None:
            x = x.index_select(-1, self.input_order)
        weight = (self.codes, self.scales, self.zeros)
        return self.product(x, *weight, bias, BITS[self.form.kind], self.form.group, *routing)

    def holds(self, block: Block) -> bool:
        return block.is_encoded_as(self.form, self.scales.dtype, self.input_order)

    def copies(self, block: Block) -> list[Copy]:
        assert isinstance(block.values, QuantisedMatrix)
        new_rows = integer_rows(block.values.pack(), self.form.kind)
        copies = []
        for panels, rows in zip((self.codes, self.scales, self.zeros), new_rows, strict=True):
            if panels is not None and rows is not None:
                copies += _copies_into_panels(block.of_expert(panels), block.first_row, rows)
        return copies

    def describe(self) -> str:
        return describe_quantised(self.form, self.scales, self.input_order)


class RoundedHead(IntegerPanels):
    """A head in int8 that takes floats and rounds them itself, since a tied head is updated with its embedding's."""

    def __init__(self, kernels: Kernels, values: Tensor) -> None:
        """values [outputs, inputs] are floats."""
        codes = values.new_zeros(values.shape, dtype=torch.uint8)
        scales = values.new_zeros(1, len(values), dtype=torch.float32)
        super().__init__(kernels, tuple(values.shape), HEAD_FORM, PackedMatrix(codes, scales, None))
        if not values.is_meta:
            self.write(Block("lm_head.weight", None, 0, values))

    def holds(self, block: Block) -> bool:
        return isinstance(block.values, Tensor)

    def copies(self, block: Block) -> list[Copy]:
        assert isinstance(block.values, Tensor)
        copies = []
        for offset in range(0, len(block.values), _ROWS_AT_ONCE):
            rows = block.values[offset : offset + _ROWS_AT_ONCE].to(self.kernels.dtype)  # as they are at load
            rounded = quantise(rows, HEAD_FORM)
            copies += super().copies(block._replace(first_row=block.first_row + offset, values=rounded))
        return copies

    def describe(self) -> str:
        return "unquantised"


def _copies_into_panels(panels: Tensor, first_row: int, rows: Tensor) -> list[Copy]:
    """Return the copies that put rows [count, columns] into panels [panels, columns, PANEL], from `first_row` on.

    Each copy fills one of the panels' lanes, which holds every 16th row.
    """
    copies = []
    for offset in range(min(PANEL, len(rows))):
        first_panel, lane = divmod(first_row + offset, PANEL)
        lane_rows = rows[offset::PANEL]
        copies.append(Copy(panels[first_panel : first_panel + len(lane_rows), :, lane], lane_rows))
    return copies
