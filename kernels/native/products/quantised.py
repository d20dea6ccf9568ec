"""The C++ kernel for quantised weights, as an implementation of both ops."""

import torch
from torch import Tensor

from tritium.kernels.linear.quantised import BITS, PackedMatrix, quantised_experts, quantised_linear
from tritium.kernels.native.arguments import optional_rows_of, rows_of
from tritium.kernels.native.library import call, empty
from tritium.kernels.native.ops import activate, implements

# In the order of the enums in quantised.h.
_KINDS = ("int8", "fp8", "int4", "fp4", torch.bfloat16, torch.float16)
_SCALE_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn)


def _multiply(
    x: Tensor, weight: PackedMatrix, bias: Tensor | None, kind: str, group: int, out: Tensor,
    order: Tensor | None = None, starts: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Fill `out` with the products, and return it. Only experts have `order` and `starts`."""
    codes = weight.codes
    outputs = codes.shape[-2]
    inputs = 8 * codes.shape[-1] * codes.element_size() // BITS[kind]
    tensors = (
        rows_of(x, inputs, x.dtype),
        *weight,
        optional_rows_of(bias, outputs, x.dtype),
        out,
        order,
        starts,
    )
    form = (_KINDS.index(codes.dtype if kind == "plain" else kind), _SCALE_TYPES.index(weight.scales.dtype), group)
    experts = 1 if order is None else codes.shape[0]
    sharing = 1 if order is None else out.shape[1] // x.shape[1]
    sizes = (out.numel() // outputs, outputs, inputs, experts, sharing)
    call("quantised_product", x.dtype, out.numel() * inputs, tensors, (*form, *sizes))
    return out


@implements(quantised_linear)
def _linear(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, kind: str, group: int,
    output_scales: Tensor | None = None,
) -> Tensor:  # fmt: skip
    out = empty(*x.shape[:-1], codes.shape[0], dtype=x.dtype)
    return _multiply(x, PackedMatrix(codes, scales, zeros, output_scales), bias, kind, group, out)


@implements(quantised_experts)
def _experts(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, kind: str, group: int,
    order: Tensor, starts: Tensor, gate: str, limit: float, alpha: float, output_scales: Tensor | None = None,
) -> Tensor:  # fmt: skip
    out = empty(len(x), len(order) // len(x), codes.shape[1], dtype=x.dtype)
    _multiply(x, PackedMatrix(codes, scales, zeros, output_scales), bias, kind, group, out, order, starts)
    return activate(out, gate, True, limit, alpha) if gate else out
