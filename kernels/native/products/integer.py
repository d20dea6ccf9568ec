"""The C++ kernel for integer products, as an implementation of `integer_linear` and `integer_experts`."""

import torch
from torch import Tensor

from tritium.kernels.linear.integer import BLOCK, IntegerMatrix, integer_experts, integer_linear, num_outputs
from tritium.kernels.native.arguments import optional_rows_of, rows_of
from tritium.kernels.native.library import call, empty
from tritium.kernels.native.ops import activate, implements

_SCALE_TYPES = (torch.bfloat16, torch.float16, torch.float32)  # in the order of integer.h's enum
_ROUNDED_BLOCK_WORDS = 11  # the size of integer.h's `RoundedBlock`, in 32-bit words


def _multiply(
    x: Tensor, weight: IntegerMatrix, bias: Tensor | None, bits: int, group: int, out: Tensor,
    order: Tensor | None = None, starts: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Fill `out` with the products, and return it. Only experts have `order` and `starts`."""
    outputs = out.shape[-1]
    inputs = weight.codes.shape[-2] * 32 // bits
    x = rows_of(x, inputs, x.dtype)
    rounded = empty(x.numel() // BLOCK, _ROUNDED_BLOCK_WORDS, dtype=torch.float32)
    tensors = (x, *weight, optional_rows_of(bias, outputs, x.dtype), out, rounded, order, starts)

    experts = 1 if order is None else len(weight.codes)
    sharing = 1 if order is None else out.shape[1] // x.shape[1]
    form = (bits, _SCALE_TYPES.index(weight.scales.dtype), group, weight.scales.shape[-2])
    sizes = (out.numel() // outputs, outputs, inputs, experts, sharing)
    call("integer_product", x.dtype, out.numel() * inputs, tensors, (*form, *sizes))
    return out


@implements(integer_linear)
def _linear(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, bits: int, group: int
) -> Tensor:
    out = empty(*x.shape[:-1], num_outputs(codes), dtype=x.dtype)
    return _multiply(x, IntegerMatrix(codes, scales, zeros), bias, bits, group, out)


@implements(integer_experts)
def _experts(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, bits: int, group: int,
    order: Tensor, starts: Tensor, gate: str, limit: float, alpha: float,
) -> Tensor:  # fmt: skip
    out = empty(len(x), len(order) // len(x), num_outputs(codes), dtype=x.dtype)
    _multiply(x, IntegerMatrix(codes, scales, zeros), bias, bits, group, out, order, starts)
    return activate(out, gate, True, limit, alpha) if gate else out
