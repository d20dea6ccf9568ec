"""One quantised weight on its way from a checkpoint to a layer."""

from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.language import cdiv
from tritium.kernels.quantised import BITS, Form, dequantise, join_halves

_FP8_MAX = 448.0


class Matrix(NamedTuple):
    """As the ops have it, but that every code has a byte, and that scales and zeros are [outputs, groups]."""

    kind: str
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    group: int = 0
    order: Tensor | None = None  # the input that each column takes, if they are not in their own order

    @property
    def form(self) -> Form:
        return Form(self.kind, self.group, self.zeros is not None)

    def packed(self) -> tuple[Tensor, Tensor, Tensor | None]:
        codes = join_halves(self.codes) if BITS[self.kind] == 4 else self.codes
        return codes, self.scales.t(), None if self.zeros is None else self.zeros.t()

    def floats(self) -> Tensor:
        weight = dequantise(*self.packed(), self.kind, self.group)
        return weight if self.order is None else weight[:, self.order.argsort()]

    def part(self, rows: slice, columns: slice) -> "Matrix":
        """Where the columns begin within a group, groups become smaller, and repeat their scales."""
        start, stop, _ = columns.indices(self.codes.shape[1])
        if self.order is not None and stop - start < len(self.order):
            raise InputError("ranks cannot split a weight in activation order (desc_act, actorder); use pp_size")
        old = self.group or self.codes.shape[1]
        group = 0 if start // old == (stop - 1) // old else gcd(old, start)
        taken = torch.arange(start, stop, group or old, device=self.codes.device) // old
        zeros = None if self.zeros is None else self.zeros[rows][:, taken]
        return self._replace(
            codes=self.codes[rows, columns], scales=self.scales[rows][:, taken], zeros=zeros, group=group
        )


def quantise(weight: Tensor, form: Form) -> Matrix:
    """By rounding to the nearest code."""
    weight, (outputs, inputs) = weight.float(), weight.shape
    if form.kind == "fp8":
        scales = weight.abs().amax(1, keepdim=True).div_(_FP8_MAX).clamp_(min=1e-30)
        return Matrix("fp8", (weight / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales)
    from torchao.quantization import MappingType, choose_qparams_affine, quantize_affine

    block, groups = (1, form.group or inputs), cdiv(inputs, form.group or inputs)
    mapping = MappingType.ASYMMETRIC if form.has_zeros else MappingType.SYMMETRIC
    codes: Any = (torch.uint8, 0, 15) if form.kind == "int4" else (torch.int8, -127, 127)
    scales, zeros = choose_qparams_affine(weight, mapping, block, *codes, eps=1e-30)
    scales = scales.to(torch.bfloat16) if form.kind == "int4" else scales
    found = quantize_affine(weight, block, scales.float(), zeros, *codes).view(torch.uint8)
    zeros = zeros.view(outputs, groups).to(torch.int8) if form.has_zeros else None
    return Matrix(form.kind, found, scales.view(outputs, groups), zeros, form.group)
