"""The results of a layer's experts before they are summed, so that the next layer's norm can do that on the way."""

from typing import NamedTuple

from torch import Tensor

from tritium.kernels.runtime.binding import Binding


class ExpertOutputs(NamedTuple):
    """Stands for a tensor [tokens, hidden]. It passes only between two layers that `defers_combine` allows."""

    outputs: Tensor  # [tokens, k, hidden]
    weights: Tensor  # [tokens, k]
    combine: Binding  # of `combine_experts`
    combine_and_norm: Binding  # of `combine_add_rms_norm`

    def as_tensor(self) -> Tensor:
        """Return the weighted sum [tokens, hidden]."""
        return self.combine(self.outputs, self.weights)

    def add_rms_norm(self, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Return what the op of that name does for `as_tensor()`, in one launch."""
        return self.combine_and_norm(self.outputs, self.weights, residual, weight, eps)
