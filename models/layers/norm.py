"""RMSNorm and LayerNorm, each fused with the residual addition before it.

Their kernels take no strides, so inputs such as a few columns of a fused product are made contiguous here.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tritium.kernels.layers.norm import add_layer_norm, add_rms_norm, rms_norm
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.moe.outputs import ExpertOutputs
from tritium.models.weights.slots import Slot, parameter


class RMSNorm(nn.Module):
    """Root-mean-square normalisation.

    The scale is the stored weight plus `offset`. With an offset, as in Gemma, or with `float32`, the scale is kept in
    float32, and the result is rounded only once. Without `learned`, the checkpoint has no weight and the scale is one.
    """

    def __init__(
        self,
        kernels: Kernels,
        width: int,
        eps: float,
        *,
        offset: float = 0.0,
        float32: bool = False,
        learned: bool = True,
    ) -> None:
        super().__init__()
        dtype = torch.float32 if offset or float32 else kernels.dtype
        self.weight: Tensor
        if learned:
            self.weight = parameter(kernels, width, dtype=dtype)
        else:
            self.weight = torch.ones(width, dtype=dtype, device=kernels.device)
        self.eps = eps
        self.offset = offset
        self.norm = kernels.bind(rms_norm)
        self.add_norm = kernels.bind(add_rms_norm)

    def slots(self, name: str) -> Iterator[Slot]:
        """Yield the loader's rule (a `Slot`) for the weight, which adds `offset` to the stored values."""
        yield Slot(f"{name}.weight", self.weight, self.weight.shape, lambda stored: stored.float() + self.offset)

    def forward(self, x: Tensor | ExpertOutputs, residual: Tensor | None = None) -> Any:
        """Return x [tokens, width] normalised or, with a residual, their sum normalised and their sum."""
        if isinstance(x, ExpertOutputs):
            assert residual is not None
            return x.add_rms_norm(residual.contiguous(), self.weight, self.eps)
        x = x.contiguous()
        if residual is None and x.ndim > 2:  # several vectors for each token
            return self.norm(x.flatten(0, -2), self.weight, self.eps).view(x.shape)
        if residual is None:
            return self.norm(x, self.weight, self.eps)
        return self.add_norm(x, residual.contiguous(), self.weight, self.eps)


class LayerNorm(nn.Module):
    """Layer normalisation, with or without a bias."""

    def __init__(self, kernels: Kernels, width: int, eps: float, *, bias: bool = True) -> None:
        super().__init__()
        self.weight = parameter(kernels, width)
        self.bias = parameter(kernels, width) if bias else torch.zeros_like(self.weight)
        self.eps = eps
        self.add_norm = kernels.bind(add_layer_norm)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        """Return x [tokens, width] normalised or, with a residual, their sum normalised and their sum."""
        x = x.contiguous()
        if residual is None:
            normalised, _ = self.add_norm(x, torch.zeros_like(x), self.weight, self.bias, self.eps)
            return normalised
        return self.add_norm(x, residual.contiguous(), self.weight, self.bias, self.eps)
