"""The matrix product of a linear layer."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.registry import Cost, Inputs, Sample, op, shape_key


def _samples(make: Inputs) -> Iterator[Sample]:
    for tokens, inputs, outputs in [(1, 4096, 6144), (256, 1024, 4096)] if make.full_size else [(1, 32, 48), (5, 40, 24)]:
        x, weight = make.normal(tokens, inputs), make.normal(outputs, inputs) / inputs**0.5
        yield Sample(f"{tokens}x{inputs}x{outputs}", (x, weight, make.normal(outputs) if tokens > 1 else None))


def _cost(x: Tensor, weight: Tensor, bias: Tensor | None) -> Cost:
    return Cost(x.nbytes + weight.nbytes + len(x) * len(weight) * x.element_size(), 2 * len(x) * weight.numel())


@op(samples=_samples, cost=_cost, key=lambda x, weight, bias: f"{shape_key(x)}x{len(weight)}")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [tokens, inputs] times the transpose of weight [outputs, inputs], plus bias [outputs]."""
    return F.linear(x, weight, bias)
