"""A mixture of experts whose router reads the residual stream, and not the experts' input."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.layers.norm import rms_norm
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.step.gather import gather_rows
from tritium.models.layers.caches import Context
from tritium.models.layers.moe.experts import Experts
from tritium.models.layers.moe.mixture import MoE
from tritium.models.weights.slots import Slot, parameter


class StreamRoutedMoE(MoE):
    """Gemma 4's mixture. Its router has an RMS norm of its own, and a learned scale for each expert's weight.

    The norm's weight is `gate.scale` divided by the square root of its width. The scales are `gate.per_expert_scale`.
    """

    def __init__(self, kernels: Kernels, experts: Experts, top_k: int, eps: float) -> None:
        super().__init__(kernels, experts, top_k)
        self.eps = eps
        self.norm_weight = parameter(kernels, experts.hidden, dtype=torch.float32)
        self.expert_scales = parameter(kernels, self.count, 1, dtype=torch.float32)
        self.norm = kernels.bind(rms_norm)
        self.gather = kernels.bind(gather_rows)

    def forward(self, x: Tensor, context: Context, stream: Tensor) -> Tensor:  # type: ignore[override]
        """Map x [tokens, hidden] to [tokens, hidden], by the experts that stream [tokens, hidden] is routed to."""
        logits = self.gate(self.norm(stream, self.norm_weight, self.eps))
        ids, weights, *grouping = self._choose_experts(logits, context, None)
        # Padding has no expert. Any value serves as its scale.
        scales = self.gather(self.expert_scales, ids.flatten(), weights.view(-1, 1)).view_as(weights)
        return self.experts(x, ids, weights * scales, *grouping)

    def slots(self, name: str) -> Iterator[Slot]:
        """Yield the loader's rules (each a `Slot`) for the norm's weight and the experts' scales."""
        width = len(self.norm_weight)
        yield Slot(f"{name}.gate.scale", self.norm_weight, (width,), lambda stored: stored.float() * width**-0.5)
        yield Slot(f"{name}.gate.per_expert_scale", self.expert_scales, (self.count,))
