"""The C++ kernel for quantised weights, as an implementation of both ops."""

import torch
from torch import Tensor

from tritium.kernels.linear.quantised import BITS, quantised_experts, quantised_linear
from tritium.kernels.native.library import call, empty
from tritium.kernels.native.ops import _activation, _checked, _checked_or_none, _native

_KINDS = "int8", "fp8", "int4", "fp4", torch.bfloat16, torch.float16
_SCALE_TYPES = torch.bfloat16, torch.float16, torch.float32


def _multiply(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, kind: str, group: int,
    out: Tensor, order: Tensor | None = None, starts: Tensor | None = None,
) -> Tensor:  # fmt: skip
    outputs, inputs = codes.shape[-2], 8 * codes.shape[-1] * codes.element_size() // BITS[kind]
    tensors = _checked(x, inputs), codes, scales, zeros, _checked_or_none(bias, outputs), out, order, starts
    form = _KINDS.index(codes.dtype if kind == "plain" else kind), _SCALE_TYPES.index(scales.dtype), group
    experts = (1, 1) if order is None else (codes.shape[0], out.shape[1] // x.shape[1])
    call("quantised_product", out.numel() * inputs, tensors, (*form, out.numel() // outputs, outputs, inputs, *experts))
    return out


@_native(quantised_linear)
def _linear(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, kind: str, group: int
) -> Tensor:
    return _multiply(x, codes, scales, zeros, bias, kind, group, empty(*x.shape[:-1], codes.shape[0]))


@_native(quantised_experts)
def _experts(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, kind: str, group: int,
    order: Tensor, starts: Tensor, gate: str, limit: float, alpha: float,
) -> Tensor:  # fmt: skip
    out = empty(len(x), len(order) // len(x), codes.shape[1])
    _multiply(x, codes, scales, zeros, bias, kind, group, out, order, starts)
    return _activation(out, gate, True, limit, alpha) if gate else out
