"""Attention that normalises its values as well as its queries and keys, and may read an earlier layer's cache."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.layers.rotary import rotary_cache
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.attention.standard import Attention, Cache
from tritium.models.layers.caches import Context
from tritium.models.layers.linear import Linear
from tritium.models.layers.norm import RMSNorm
from tritium.models.loading.kv_scales import KVScales


class NormedValueAttention(Attention):
    """`Attention` with a `qk_norm`, whose values go through an RMS norm without a weight, as in Gemma 4.

    With `keys_as_values` the checkpoint has no `v_proj`, and the values are what `k_proj` gives. With `cache_of`, the
    index of an earlier layer with the same kind of attention, the block has only queries and reads that layer's cache.
    The other keywords are those of `Attention`.
    """

    def __init__(
        self,
        config: Any,
        kernels: Kernels,
        *,
        qk_norm: Callable[[int], RMSNorm],
        qkv_bias: bool = False,
        keys_as_values: bool = False,
        cache_of: int | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(config, kernels, qk_norm=qk_norm, qkv_bias=qkv_bias, **keywords)
        assert self.q_norm is not None
        self.cache_of = cache_of
        q_share, kv_share, _ = self.qkv_proj.rows
        if cache_of is not None:
            self.qkv_proj = Linear(kernels, config.hidden_size, {"q_proj": q_share}, qkv_bias)
            self.k_norm = None
        elif keys_as_values:
            # Holding the few rows of `k_proj` twice costs less than a launch that copies its output.
            outputs: dict[str, Any] = {"q_proj": q_share, "k_proj": [kv_share, kv_share]}
            self.qkv_proj = Linear(kernels, config.hidden_size, outputs, qkv_bias)

        self.kv_width = kv_share.size
        self.unit_weight = torch.ones_like(self.q_norm.weight)
        flags = {"interleaved": bool(self.rotary and self.rotary.interleaved), "fp8": kernels.fp8_cache}
        needs = [name for name, is_set in flags.items() if is_set]
        self.rotate_and_cache = kernels.bind(rotary_cache, needs=(*needs, "v_norm"))
        self.rotary_args = tuple(flags.values())

    def set_kv_scales(self, scales: KVScales) -> None:
        """Leave a checkpoint's scales unused: normalised keys and values lie well within the range of an FP8 cache."""

    def _write_cache(self, qkv: Tensor, context: Context, cache: Cache) -> Tensor:
        """Cache any keys and values in the product, and return its rotated queries [tokens, heads, head_dim]."""
        assert self.q_norm is not None
        slots = context.slots
        if self.k_norm is None:  # the op gets zeros for keys and values, and stores them nowhere, as it does padding
            qkv = F.pad(qkv, (0, 2 * self.kv_width))
            slots = torch.full_like(slots, -1)
        k_weight = self.unit_weight if self.k_norm is None else self.k_norm.weight
        norms = self.q_norm.weight, k_weight, self.q_norm.eps
        return self.rotate_and_cache(qkv, context.cos_sin, slots, *cache, *norms, *self.rotary_args, self.unit_weight)
