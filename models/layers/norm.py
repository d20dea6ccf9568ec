"""RMSNorm and LayerNorm."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tritium.kernels.layers.norm import add_layer_norm, add_rms_norm, rms_norm
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.weights.slots import Slot, parameter


class RMSNorm(nn.Module):
    """`norm(x)` is x normalised. `norm(x, residual)` adds the two, and returns the sum normalised and the sum.

    The scale is the stored weight plus `offset`, and is then kept in float32.
    """

    def __init__(self, kernels: Kernels, width: int, eps: float, *, offset: float = 0.0) -> None:
        super().__init__()
        self.weight = parameter(kernels, width, dtype=torch.float32 if offset else None)
        self.eps, self.offset, self.norm, self.add_norm = (
            eps,
            offset,
            kernels.bind(rms_norm),
            kernels.bind(add_rms_norm),
        )

    def slots(self, name: str) -> Iterator[Slot]:
        yield Slot(f"{name}.weight", self.weight, self.weight.shape, lambda stored: stored.float() + self.offset)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return self.norm(x, self.weight, self.eps)
        return self.add_norm(x, residual, self.weight, self.eps)


class LayerNorm(nn.Module):
    """It is called as `RMSNorm` is."""

    def __init__(self, kernels: Kernels, width: int, eps: float, *, bias: bool = True) -> None:
        super().__init__()
        self.weight, self.eps, self.add_norm = parameter(kernels, width), eps, kernels.bind(add_layer_norm)
        self.bias = parameter(kernels, width) if bias else torch.zeros_like(self.weight)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return self.add_norm(x, torch.zeros_like(x), self.weight, self.bias, self.eps)[0]
        return self.add_norm(x, residual, self.weight, self.bias, self.eps)
