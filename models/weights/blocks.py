"""Cuts a checkpoint's tensors into blocks: runs of a weight's rows, for one expert, in the weight's own layout.

Whatever a checkpoint's layout is (fused, stacked, transposed or interleaved), a format only ever sees blocks.

A *format* is the way in which a weight lies in memory. A `Form` is a quantisation type, such as int4 in groups of 128,
and *codes* are the quantised values.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import torch
from einops import rearrange
from torch import Tensor

from tritium.errors import InputError, located
from tritium.kernels.linear.quantised import Form
from tritium.models.weights.quantised_matrix import QuantisedMatrix
from tritium.models.weights.rounding import quantise

# Rounding takes several float32 copies, and an update does it on the device while steps run, so it goes in chunks.
_CHUNK_ELEMENTS = 1 << 22


class MatrixPart(NamedTuple):
    """Some rows and columns of a stored quantised matrix."""

    expert: int | None  # None unless the tensor stacks experts
    rows: slice
    columns: slice


# Returns a part of a stored quantised matrix on a device.
MatrixReader = Callable[[MatrixPart, torch.device], QuantisedMatrix]


class Source(Protocol):
    """A tensor of a checkpoint or of an update, before it is read."""

    @property
    def name(self) -> str: ...

    @property
    def read_matrix(self) -> MatrixReader | None:
        """The function that decodes the tensor, or None unless it is stored quantised."""

    @property
    def transposed(self) -> bool:
        """Whether a quantised tensor stands for one whose shape ends in [inputs, outputs]."""

    def read(self, region: tuple[slice, ...] = ()) -> Tensor:
        """Return a part of the tensor as floats."""


class Placement(NamedTuple):
    """Says which part of a checkpoint's tensor fills which part of a weight."""

    rows: slice  # the outputs to read
    columns: slice  # the inputs to read
    first_row: int = 0  # where the rows go in the weight
    first_expert: int | None = None  # where the expert, or the first of several, goes in the weight
    experts: slice | None = None  # the experts to read, if the tensor stacks them along its first axis
    transposed: bool = False  # the tensor's shape ends in [inputs, outputs]
    interleaved: bool = False  # the outputs alternate between the gate and the up projection


class Block(NamedTuple):
    """Values for consecutive rows of a weight."""

    name: str  # of the tensor that they come from
    expert: int | None
    first_row: int
    values: Tensor | QuantisedMatrix  # [rows, inputs]

    @property
    def rows(self) -> slice:
        codes_or_floats = self.values if isinstance(self.values, Tensor) else self.values.codes
        return slice(self.first_row, self.first_row + len(codes_or_floats))

    def of_expert(self, tensor: Tensor) -> Tensor:
        """Return the part of one of a format's tensors that belongs to this block's expert, if it has one."""
        return tensor if self.expert is None else tensor[self.expert]

    def is_encoded_as(self, form: Form, scale_dtype: torch.dtype, input_order: Tensor | None) -> bool:
        """Return whether the values are quantised in this form, with such scales and this activation order."""
        matrix = self.values
        if isinstance(matrix, Tensor) or matrix.form != form or matrix.scales.dtype != scale_dtype:
            return False
        if matrix.input_order is None or input_order is None:
            return matrix.input_order is None and input_order is None
        return torch.equal(matrix.input_order.cpu(), input_order.cpu())

    def describe_format(self) -> str:
        """Return how the values are encoded, for messages."""
        if isinstance(self.values, Tensor):
            return "unquantised"
        return describe_quantised(self.values.form, self.values.scales, self.values.input_order)


def describe_quantised(form: Form, scales: Tensor, input_order: Tensor | None) -> str:
    """Return a description of quantised values, for messages."""
    description = f"quantised as {form} with {scales.dtype} scales"
    return description if input_order is None else f"{description}, in its own activation order"


def read_floats(source: Source, placement: Placement) -> Iterator[Block]:
    """Yield a block of floats for each expert. A quantised tensor is dequantised."""
    for stored_expert, expert in _experts(placement):
        values = _read_matrix_of_floats(source, placement, stored_expert, placement.columns)
        yield Block(source.name, expert, placement.first_row, values)


def read_and_quantise(source: Source, placement: Placement, form: Form, device: torch.device) -> Iterator[Block]:
    """Yield blocks of a tensor of floats, rounded to `form` on `device`."""
    for stored_expert, expert in _experts(placement):
        # Rows are rounded whole, so that every parallel layout has the same weights.
        values = _read_matrix_of_floats(source, placement, stored_expert, slice(None))
        chunk_rows = max(_CHUNK_ELEMENTS // values.shape[1], 1)
        for offset in range(0, len(values), chunk_rows):
            chunk = values[offset : offset + chunk_rows].to(device)
            with located(source.name):
                matrix = quantise(chunk, form).select_columns(placement.columns)
            yield Block(source.name, expert, placement.first_row + offset, matrix)


def read_quantised(source: Source, placement: Placement, device: torch.device) -> Iterator[Block]:
    """Yield a block for each expert of a tensor that is stored quantised, with its codes as they are."""
    assert source.read_matrix is not None
    with located(source.name):
        if source.transposed != placement.transposed:
            raise InputError(
                "this model stores its weights transposed, which is not supported in this quantised format"
            )
        for stored_expert, expert in _experts(placement):
            matrix = source.read_matrix(MatrixPart(stored_expert, placement.rows, placement.columns), device)
            if placement.interleaved:
                matrix = matrix.select_rows(_gate_rows_first(len(matrix.codes), device))
            yield Block(source.name, expert, placement.first_row, matrix)


def float_regions(placement: Placement, has_whole_rows: bool) -> list[tuple[slice, ...]]:
    """Return the regions that `read_floats` asks for or, if `has_whole_rows`, that `read_and_quantise` does."""
    columns = slice(None) if has_whole_rows else placement.columns
    return [_region(placement, stored_expert, columns) for stored_expert, _ in _experts(placement)]


def matrix_parts(placement: Placement) -> list[MatrixPart]:
    """Return the parts that `read_quantised` asks for."""
    return [MatrixPart(stored_expert, placement.rows, placement.columns) for stored_expert, _ in _experts(placement)]


def _region(placement: Placement, stored_expert: int | None, columns: slice) -> tuple[slice, ...]:
    """Return where the placement's rows of one matrix lie in a tensor of floats."""
    region = (columns, placement.rows) if placement.transposed else (placement.rows, columns)
    return region if stored_expert is None else (slice(stored_expert, stored_expert + 1), *region)


def _experts(placement: Placement) -> list[tuple[int | None, int | None]]:
    """Return each matrix's index in a stacked tensor and its expert in the weight. Either may be None."""
    if placement.experts is None:
        return [(None, placement.first_expert)]
    stored_experts = range(placement.experts.start, placement.experts.stop)
    return [(stored, expert) for expert, stored in enumerate(stored_experts, placement.first_expert or 0)]


def _read_matrix_of_floats(source: Source, placement: Placement, stored_expert: int | None, columns: slice) -> Tensor:
    """Return the placement's rows of one stored matrix as [rows, columns], in the weight's order."""
    values = source.read(_region(placement, stored_expert, columns))
    if stored_expert is not None:
        values = values[0]
    if placement.transposed:
        values = values.t()
    if placement.interleaved:
        values = values[_gate_rows_first(len(values), values.device)]
    return values


def _gate_rows_first(num_rows: int, device: torch.device) -> Tensor:
    """Return the order that puts all the gate's rows before the up projection's, where they alternate."""
    return rearrange(torch.arange(num_rows, device=device), "(unit part) -> (part unit)", part=2)
