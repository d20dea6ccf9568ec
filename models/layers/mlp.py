"""The dense MLPs. Under tensor parallelism each rank has a slice (a `Share`) of the intermediate size."""

from typing import Any

import torch
from torch import Tensor, nn

from tritium.errors import unknown_name
from tritium.kernels.layers.activation import ACTIVATIONS, activation
from tritium.kernels.layers.gated_activation import silu_gate
from tritium.kernels.linear.triton_kernels import gated_linear
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.attention.dp_attention import GroupExchange
from tritium.models.layers.linear import Linear, takes_gate, takes_norm
from tritium.models.weights.formats.base import NormInputs
from tritium.models.weights.shard import Share, fused_shares

# From transformers' names for activations to the kernels' names.
_ACTIVATION_KINDS = {
    **{kind: kind for kind in ACTIVATIONS},
    "swish": "silu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}
# Up to here a launch costs about as much as an activation, so a GPU's tables may fuse it into its product.
_MAX_FUSED_TOKENS = 16


def activation_kind(name: str) -> str:
    """Return the kernels' name for an activation that a config names."""
    if name not in _ACTIVATION_KINDS:
        raise unknown_name("activation", name, _ACTIVATION_KINDS, suggest=False)
    return _ACTIVATION_KINDS[name]


class MLP(nn.Module):
    """Computes `down_proj(act(up_proj(x)))`."""

    def __init__(
        self, kernels: Kernels, hidden: int, width: int, act: str, *, bias: bool = False, transposed: bool = False
    ) -> None:
        super().__init__()
        units = Share.of(kernels.ranks.stage, width, "units of an MLP")
        self.group_exchange = GroupExchange(kernels)
        self.up_proj = Linear(kernels, hidden, [units], bias, transposed=transposed)
        self.down_proj = Linear(kernels, units, hidden, bias, transposed=transposed)
        self.kind = activation_kind(act)
        self.activate = kernels.bind(activation)

    def forward(self, x: Tensor, context: Any = None) -> Tensor:
        """Map x [tokens, hidden] to [tokens, hidden]. The context lets a layer call an MLP and a `MoE` alike."""
        inner = self.activate(self.up_proj(self.group_exchange.gather(x)), self.kind, False)
        return self.group_exchange.scatter(self.down_proj(inner), x.shape[0])


class GatedMLP(nn.Module):
    """Computes `down_proj(act(gate_proj(x)) * up_proj(x))`.

    With `fused`, the checkpoint has one `gate_up_proj`. `limit` bounds both halves, as in the op `activation`.
    """

    def __init__(
        self,
        kernels: Kernels,
        hidden: int,
        width: int,
        act: str,
        *,
        bias: bool = False,
        fused: bool = False,
        limit: float = 0.0,
    ) -> None:
        super().__init__()
        units = Share.of(kernels.ranks.stage, width, "units of an MLP")
        self.group_exchange = GroupExchange(kernels)
        gate_up_outputs = fused_shares(units, units) if fused else {"gate_proj": units, "up_proj": units}
        self.gate_up_proj = Linear(kernels, hidden, gate_up_outputs, bias)
        self.down_proj = Linear(kernels, units, hidden, bias)

        # Plain SiLU has an op of its own, which takes no further arguments.
        kind = activation_kind(act)
        is_plain_silu = kind == "silu" and not limit
        self.gate = kernels.bind(silu_gate if is_plain_silu else activation)
        self.gate_arguments: tuple[Any, ...] = ()
        if not is_plain_silu:
            self.gate_arguments = (kind, True, limit) if limit else (kind, True)

        # The first product and the gate in one launch, for steps of few tokens.
        self.fused_gate_up = kernels.bind(gated_linear) if is_plain_silu and kernels.fuses_products else None

    def forward(self, x: Tensor, context: Any = None) -> Tensor:
        """Map x [tokens, hidden] to [tokens, hidden]. The context lets a layer call an MLP and a `MoE` alike."""
        return self.group_exchange.scatter(self._own_part(self.group_exchange.gather(x)), x.shape[0])

    def takes_norm(self, x: Tensor) -> bool:
        """Return whether `forward_with_norm` should replace the norm of x [tokens, hidden] and `forward`."""
        return takes_norm(self.gate_up_proj, x) and not self.group_exchange.is_shared

    def forward_with_norm(self, norm: NormInputs, context: Any = None) -> tuple[Tensor, Tensor]:
        """Return `forward` of the normalised sum, and the sum. The first product does the add and the norm."""
        first = self.gate_up_proj
        gated = not self.gate_arguments and not takes_gate(self.down_proj, norm.x)
        inner, total = first.matrix.format.multiply_normed(norm, first.bias, gated)
        out = self.down_proj(inner) if gated else self._gate_and_project(inner)
        return self.group_exchange.scatter(out, total.shape[0]), total

    def _own_part(self, x: Tensor) -> Tensor:
        """Return this rank's partial sum of the result, from its slice of the intermediate size."""
        # Compiled layers take any number of tokens, so they do not branch on it.
        if self.fused_gate_up and not torch.compiler.is_compiling():
            gate_up_proj = self.gate_up_proj
            if len(x) <= _MAX_FUSED_TOKENS and gate_up_proj.matrix.is_plain:
                return self.down_proj(self.fused_gate_up(x, gate_up_proj.weight, gate_up_proj.bias))
        return self._gate_and_project(self.gate_up_proj(x))

    def _gate_and_project(self, gate_up: Tensor) -> Tensor:
        if not self.gate_arguments and takes_gate(self.down_proj, gate_up):
            return self.down_proj.matrix.format.multiply_gated(gate_up, self.down_proj.bias)
        return self.down_proj(self.gate(gate_up, *self.gate_arguments))
