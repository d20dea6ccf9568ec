"""The matrix product of a linear layer."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.registry import Cost, Inputs, Sample, op, shape_key


def _samples(make: Inputs) -> Iterator[Sample]:
    for tokens, inputs, outputs in (
        [(1, 4096, 6144), (256, 1024, 4096)] if make.full_size else [(1, 32, 48), (5, 40, 24)]
    ):
        x, weight = make.normal(tokens, inputs), make.normal(outputs, inputs) / inputs**0.5
        weight = weight.bfloat16().to(make.dtype)  # as checkpoints store them
        yield Sample(f"{tokens}x{inputs}x{outputs}", (x, weight, make.normal(outputs) if tokens > 1 else None))


def _cost(x: Tensor, weight: Tensor, bias: Tensor | None) -> Cost:
    return Cost(x.nbytes + weight.nbytes + len(x) * len(weight) * x.element_size(), 2 * len(x) * weight.numel())


@op(samples=_samples, cost=_cost, key=lambda x, weight, bias: f"{shape_key(x)}x{len(weight)}")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [tokens, inputs] times the transpose of weight [outputs, inputs], plus bias [outputs]."""
    return F.linear(x, weight, bias)


def _fbgemm_unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu" or dtype != torch.float32:
        return "FBGEMM needs a CPU and float32"
    return None if torch.backends.quantized.engine in ("x86", "fbgemm") else "this build of torch has no FBGEMM"


def _pack_float16(weight: Tensor) -> Any:
    """Only if float16 loses less of the weight than float32's own rounding does, as for most 16-bit checkpoints."""
    lost = torch.stack([part.half().float().sub_(part).norm() for part in weight.split(256)]).norm()
    return torch.ops.quantized.linear_prepack_fp16(weight, None) if lost <= 2**-23 * weight.norm() else None


@linear.implementation("fbgemm", unsupported=_fbgemm_unsupported, pack=_pack_float16)
def _fbgemm(x: Tensor, packed: Any, bias: Tensor | None) -> Tensor:
    """Float16 weights and float32 arithmetic: half the memory traffic, which is what bounds decoding on a CPU."""
    out = torch.ops.quantized.linear_dynamic_fp16.default(x, packed)
    return out if bias is None else out.add_(bias)
