"""The weight of one projection in all of a layer's experts."""

from typing import Any, NamedTuple

from torch import Tensor

from tritium.kernels.layers.activation import activation
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.weights.shard import Shard
from tritium.models.weights.weight import Adapter, Weight


class Gate(NamedTuple):
    """What follows the product of a gate and up projection. The op `expert_linear` defines these arguments."""

    kind: str = ""  # an activation's name, "clamped" for GPT-OSS's gate, or "" for none
    limit: float = 0.0
    alpha: float = 0.0


class ExpertWeight(Weight):
    """A `Weight` of shape [experts, outputs, inputs], whose product is grouped by expert and may end in a gate."""

    def __init__(self, kernels: Kernels, shard: Shard, gate: Gate | None = None) -> None:
        super().__init__(kernels, shard)
        self.gate = gate or Gate()

    def attach_adapter(self, adapter: Adapter) -> None:
        super().attach_adapter(adapter)
        if self.gate.kind not in ("", "clamped"):
            self.activate = self.kernels.bind(activation, needs=("limit",) if self.gate.limit else ())

    def multiply(self, x: Tensor, bias: Tensor | None, *routing: Any) -> Tensor:
        """Return each token's product with each of its k experts, [tokens, k, outputs]. A gate halves the outputs.

        x is [tokens, k, inputs], or [tokens, 1, inputs] if a token's experts share it. bias is [experts, outputs].
        `routing` is the `order` and `starts` of `group_by_expert`, and then any arguments for the adapter.
        """
        order, starts, *adapter_routing = routing
        if self.adapter is None:
            return self.format.multiply(x, bias, order, starts, *self.gate)
        # The adapter's term belongs before the gate, so the gate cannot be fused into the product.
        out = self.format.multiply(x, bias, order, starts, "", 0.0, 0.0)
        return self.apply_gate(self.adapter(x, out, *adapter_routing))

    def apply_gate(self, gate_up: Tensor) -> Tensor:
        """Return the gated values [tokens, k, units] of a product [tokens, k, 2 * units] that ran without its gate."""
        kind, limit, alpha = self.gate
        if not kind:
            return gate_up
        if kind == "clamped":
            gate, up = gate_up.chunk(2, -1)
            gate = gate.clamp(max=limit)
            return (up.clamp(-limit, limit) + 1) * (gate * (gate * alpha).sigmoid())
        gated = self.activate(gate_up.flatten(0, 1), kind, True, limit)
        return gated.unflatten(0, gate_up.shape[:2])
