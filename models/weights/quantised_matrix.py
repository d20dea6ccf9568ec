"""A quantised matrix on its way from a checkpoint to a weight. Every checkpoint layout is decoded into this."""

from math import gcd
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.linear.quantised import BITS, Form, PackedMatrix, dequantise, pack_nibbles

SPLIT_ORDER_REFUSAL = "ranks cannot split a weight in activation order (desc_act, actorder); use pp_size"


class FP8Activations(NamedTuple):
    """A checkpoint's declaration that a matrix's inputs are rounded to FP8, as `input / scale`."""

    # The inputs that share a scale: all of them (static), a token's, or each 128 of a token's (both dynamic).
    per: Literal["tensor", "token", "block"]
    scale: float | None = None  # the static scale, which only "tensor" has


class QuantisedMatrix(NamedTuple):
    """The matrix `(code - zero) * scale * output_scale`, with a byte for every code, so that it is easy to slice."""

    kind: str  # of the codes: int8, int4, fp8 or fp4
    codes: Tensor  # [outputs, inputs], uint8
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # [outputs, groups], int8
    group_size: int = 0  # the inputs that share a scale; 0 is all of them
    input_order: Tensor | None = None  # [inputs]: the input that each column takes, if they are in activation order
    output_scales: Tensor | None = None  # [outputs], float32: a second scale, such as NVFP4's global one
    activations: FP8Activations | None = None  # None leaves the inputs in the model's dtype

    @property
    def form(self) -> Form:
        """The quantisation type: the kind of the codes, the group size, and which optional tensors there are."""
        return Form(self.kind, self.group_size, self.zeros is not None, self.output_scales is not None)

    def pack(self) -> PackedMatrix:
        """Return the tensors as the kernels read them."""
        codes = pack_nibbles(self.codes) if BITS[self.kind] == 4 else self.codes
        zeros = None if self.zeros is None else self.zeros.t()
        return PackedMatrix(codes, self.scales.t(), zeros, self.output_scales)

    def dequantise(self) -> Tensor:
        """Return the matrix [outputs, inputs] in float32, with the inputs in their usual order."""
        packed = self.pack()
        values = dequantise(packed.codes, packed.scales.float(), packed.zeros, self.kind, self.group_size)
        if self.output_scales is not None:
            values = values * self.output_scales[:, None]
        if self.input_order is None:
            return values
        return values[:, self.input_order.argsort()]

    def select_rows(self, rows: slice | Tensor) -> "QuantisedMatrix":
        zeros = None if self.zeros is None else self.zeros[rows]
        output_scales = None if self.output_scales is None else self.output_scales[rows]
        return self._replace(codes=self.codes[rows], scales=self.scales[rows], zeros=zeros, output_scales=output_scales)

    def select_columns(self, columns: slice) -> "QuantisedMatrix":
        """Return some of the columns. If they begin within a group, groups become smaller and repeat their scales."""
        num_inputs = self.codes.shape[1]
        start, stop, _ = columns.indices(num_inputs)
        if self.input_order is not None and stop - start < num_inputs:
            raise InputError(SPLIT_ORDER_REFUSAL)

        old_size = self.group_size or num_inputs
        new_size = group_size_within(old_size, start, stop)
        old_groups = torch.arange(start, stop, new_size or old_size, device=self.codes.device) // old_size
        zeros = None if self.zeros is None else self.zeros[:, old_groups]
        scales = self.scales[:, old_groups]
        return self._replace(codes=self.codes[:, columns], scales=scales, zeros=zeros, group_size=new_size)

    def copy_to_host(self) -> "QuantisedMatrix":
        """Return a copy in host memory."""
        codes = self.codes.to("cpu", copy=True)
        scales = self.scales.to("cpu", copy=True)
        zeros = None if self.zeros is None else self.zeros.to("cpu", copy=True)
        input_order = None if self.input_order is None else self.input_order.cpu()
        output_scales = None if self.output_scales is None else self.output_scales.to("cpu", copy=True)
        return self._replace(
            codes=codes, scales=scales, zeros=zeros, input_order=input_order, output_scales=output_scales
        )


def group_size_within(group_size: int, start: int, stop: int) -> int:
    """Return the group size that the columns from `start` to `stop` have on their own, or 0 if they are one group."""
    if start // group_size == (stop - 1) // group_size:
        return 0
    return gcd(group_size, start)
