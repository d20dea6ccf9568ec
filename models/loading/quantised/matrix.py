"""One quantised weight on its way from a checkpoint to a layer."""

from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.linear.quantised import BITS, Form, dequantise, join_halves

_LARGEST, _LEAST_SCALE = {"fp8": 448, "int8": 127}, 1e-30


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
        return Matrix(self.kind, self.codes[rows, columns], self.scales[rows][:, taken], zeros, group, self.order)


def quantise(weight: Tensor, form: Form) -> Matrix:
    """To the nearest code. "int4" spans each group's range and zero; the others are symmetric, with a scale a row."""
    weight = weight.float()
    if not weight.isfinite().all():
        raise InputError("it holds NaN or infinity")
    if form.kind == "int4":
        groups = weight.unflatten(1, (-1, form.group or weight.shape[1]))
        low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)
        scales = ((high - low) / 15).clamp_(min=_LEAST_SCALE).bfloat16()
        zeros = (-low / scales).round_().clamp_(0, 15)
        codes = (groups / scales).round_().add_(zeros).clamp_(0, 15).flatten(1).byte()
        return Matrix("int4", codes, scales[..., 0], zeros[..., 0].char(), form.group)
    scales = weight.abs().amax(1, keepdim=True).div_(_LARGEST[form.kind]).clamp_(min=_LEAST_SCALE)
    codes = (weight / scales).to(torch.float8_e4m3fn) if form.kind == "fp8" else (weight / scales).round_().char()
    return Matrix(form.kind, codes.view(torch.uint8), scales)
