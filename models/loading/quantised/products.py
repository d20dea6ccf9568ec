"""What a layer multiplies by once its weight is quantised. Each is called as the op that it replaces."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritium.kernels.linear.op import linear
from tritium.kernels.linear.quantised import Form, quantised_experts, quantised_linear
from tritium.kernels.runtime.dispatch import Kernels


def _held(tensor: Tensor | None) -> nn.Parameter | None:
    return None if tensor is None else nn.Parameter(tensor, requires_grad=False)


class Quantised(nn.Module):
    def __init__(
        self, kernels: Kernels, form: Form, codes: Tensor, scales: Tensor, zeros: Tensor | None,
        order: Tensor | None = None,
    ) -> None:  # fmt: skip
        """`order` is the input that each column takes."""
        super().__init__()
        self.codes, self.scales, self.zeros, self.order = map(_held, (codes, scales, zeros, order))
        self.form, self.outputs = form, codes.shape[-2]
        self.multiply = kernels.bind(quantised_experts if codes.ndim == 3 else quantised_linear)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, *routing: Any) -> Tensor:
        x = x if self.order is None else x.index_select(-1, self.order)
        return self.multiply(x, self.codes, self.scales, self.zeros, bias, self.form.kind, self.form.group, *routing)


class Unquantised(nn.Module):
    def __init__(self, kernels: Kernels, weight: Tensor) -> None:
        super().__init__()
        self.weight, self.outputs, self.multiply = _held(weight), len(weight), kernels.bind(linear)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.multiply(x, self.weight, bias)


class SideBySide(nn.Module):
    """The parts of a fused layer that the checkpoint has in different forms."""

    def __init__(self, parts: Sequence[Quantised | Unquantised]) -> None:
        super().__init__()
        self.parts, self.widths = nn.ModuleList(parts), [part.outputs for part in parts]

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A copy is aligned, as the kernels that were compiled at start expect.
        biases = [None] * len(self.widths) if bias is None else [each.clone() for each in bias.split(self.widths)]
        return torch.cat([part(x, weight, own) for part, own in zip(self.parts, biases, strict=True)], -1)
