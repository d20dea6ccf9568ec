"""Attention with an output gate, as in Qwen3-Next and Qwen3.5."""

from typing import Any

from torch import Tensor

from tritium.kernels.layers.gated_norm import gated_rms_norm
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.attention.standard import Attention, Cache
from tritium.models.layers.caches import Context
from tritium.models.layers.linear import Linear
from tritium.models.weights.shard import Share


class GatedAttention(Attention):
    """Attention in which the sigmoid of a gate scales each head's output.

    The checkpoint's `q_proj` holds each head's query and then its gate.
    """

    def __init__(self, config: Any, kernels: Kernels, **keywords: Any) -> None:
        super().__init__(config, kernels, **keywords)
        head_dim = self.group.head_dim
        has_bias = self.qkv_proj.bias is not None
        # The stored `q_proj` has two blocks of rows for each head.
        num_blocks = 2 * self.heads.whole
        local_heads = range(self.heads.whole)[self.heads.stored]
        query_rows = [Share(2 * head, 1, num_blocks).times(head_dim) for head in local_heads]
        gate_rows = [Share(2 * head + 1, 1, num_blocks).times(head_dim) for head in local_heads]
        _, key_rows, value_rows = self.qkv_proj.rows

        qkv_outputs: dict[str, Any] = {"q_proj": query_rows, "k_proj": key_rows, "v_proj": value_rows}
        self.qkv_proj = Linear(kernels, config.hidden_size, qkv_outputs, has_bias)
        self.gate_proj = Linear(kernels, config.hidden_size, {"q_proj": gate_rows}, has_bias)
        self.apply_gate = kernels.bind(gated_rms_norm)

    def forward(self, x: Tensor, context: Context, cache: Cache) -> Tensor:
        """Attend, and gate the output. x and the result are [tokens, hidden]."""
        gate = self.gate_proj(x)
        attended = self.attend_heads(x, context, cache)
        # With no weight the op does not normalise. The last argument chooses a sigmoid in place of SiLU.
        gated = self.apply_gate(attended, gate, None, None, self.group.head_dim, 0.0, False, True)
        return self.ranks.all_reduce(self.o_proj(gated))
