"""Attention whose output is gated, as in the hybrids of Qwen."""

from typing import Any

from torch import Tensor

from tritium.kernels.layers.gated_norm import gated_rms_norm
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.attention import Attention, Cache
from tritium.models.layers.caches import Context
from tritium.models.layers.linear import Linear
from tritium.models.weights.shard import Share


class GatedAttention(Attention):
    """The checkpoint's `q_proj` has each head's query and then its gate, whose sigmoid scales the head's output."""

    def __init__(self, config: Any, kernels: Kernels, **keywords: Any) -> None:
        super().__init__(config, kernels, **keywords)
        dim, whole, bias = self.group.head_dim, self.heads.whole, self.qkv_proj.bias is not None
        queries, gates = (
            [Share(2 * head + half, 1, 2 * whole).times(dim) for head in range(whole)[self.heads.stored]]
            for half in (0, 1)
        )
        _, keys, values = self.qkv_proj.rows
        self.qkv_proj = Linear(kernels, config.hidden_size, {"q_proj": queries, "k_proj": keys, "v_proj": values}, bias)
        self.gate_proj = Linear(kernels, config.hidden_size, {"q_proj": gates}, bias)
        self.apply_gate = kernels.bind(gated_rms_norm)

    def forward(self, x: Tensor, context: Context, cache: Cache) -> Tensor:
        gate, attended = self.gate_proj(x), self.attended(x, context, cache)
        gated = self.apply_gate(attended, gate, None, None, self.group.head_dim, 0.0, False, True)
        return self.ranks.all_reduce(self.o_proj(gated))
