"""The dense MLPs."""

from typing import Any

import torch
from torch import Tensor, nn

from tritium.errors import unknown_name
from tritium.kernels.layers.activation import ACTIVATIONS, activation
from tritium.kernels.layers.gated_activation import silu_gate
from tritium.kernels.linear.triton_kernels import gated_linear
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.linear import Linear
from tritium.models.layers.sharding import Meeting
from tritium.models.weights.shard import Share, fused_shares

# transformers' names for the activations that the kernels have.
_ACTIVATIONS = {name: name for name in ACTIVATIONS} | {"swish": "silu", "gelu_python": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh")
# Up to here a launch costs about as much as an activation, so a GPU's tables may fuse it into its product.
_FUSED_TOKENS = 16


def activation_kind(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise unknown_name("activation", name, _ACTIVATIONS, suggest=False)
    return _ACTIVATIONS[name]


class MLP(nn.Module):
    """`up_proj`, an activation, `down_proj`."""

    def __init__(
        self, kernels: Kernels, hidden: int, width: int, act: str, *, bias: bool = False, transposed: bool = False
    ) -> None:
        super().__init__()
        units, self.meeting = Share.of(kernels.ranks.stage, width, "units of an MLP"), Meeting(kernels)
        self.up_proj = Linear(kernels, hidden, [units], bias, transposed=transposed)
        self.down_proj = Linear(kernels, units, hidden, bias, transposed=transposed)
        self.kind, self.activate = activation_kind(act), kernels.bind(activation)

    def forward(self, x: Tensor, context: Any = None) -> Tensor:
        """It takes a context only so that a layer can call it and a mixture of experts alike."""
        inner = self.activate(self.up_proj(self.meeting.gather(x)), self.kind, False)
        return self.meeting.scatter(self.down_proj(inner), x.shape[0])


class GatedMLP(nn.Module):
    """`gate_proj` activated, times `up_proj`, then `down_proj`. With `fused` the checkpoint has `gate_up_proj`.

    `limit` is that of the op `activation`.
    """

    def __init__(
        self, kernels: Kernels, hidden: int, width: int, act: str, *, bias: bool = False, fused: bool = False,
        limit: float = 0.0,
    ) -> None:  # fmt: skip
        super().__init__()
        units, self.meeting = Share.of(kernels.ranks.stage, width, "units of an MLP"), Meeting(kernels)
        self.gate_up_proj = Linear(
            kernels, hidden, fused_shares(units, units) if fused else {"gate_proj": units, "up_proj": units}, bias
        )
        self.down_proj = Linear(kernels, units, hidden, bias)
        kind = activation_kind(act)
        self.how = (kind, True, limit) if limit else () if kind == "silu" else (kind, True)
        self.gate = kernels.bind(activation if self.how else silu_gate)
        may_fuse = not self.how and kernels.runs_on.type == "cuda" and kernels.backend == "auto"
        self.small = kernels.bind(gated_linear) if may_fuse and not kernels.deterministic else None

    def forward(self, x: Tensor, context: Any = None) -> Tensor:
        return self.meeting.scatter(self._own_part(self.meeting.gather(x)), x.shape[0])

    def _own_part(self, x: Tensor) -> Tensor:
        # Compiled layers take any number of tokens, so they do not branch on it.
        is_plain = self.gate_up_proj.adapt is None and not self.gate_up_proj.is_quantised
        if self.small and is_plain and not torch.compiler.is_compiling() and len(x) <= _FUSED_TOKENS:
            return self.down_proj(self.small(x, self.gate_up_proj.weight, self.gate_up_proj.bias))
        return self.down_proj(self.gate(self.gate_up_proj(x), *self.how))
