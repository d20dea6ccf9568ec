"""Qwen4's sparse attention (QSA): gated grouped-query attention over the blocks of tokens that an indexer selects.

It has three caches: the usual keys and values, the indexer's keys of the latest tokens, and the mean of those keys for
each whole block. All are paged by token, so prefix hits and rejected draft tokens need no special handling.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tritium import values
from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.runtime.registry import Cost
from tritium.kernels.sparse.block_attention import block_sparse_attention
from tritium.kernels.sparse.block_keys import cache_block_keys
from tritium.models.layers.attention.compressed import RecentRows
from tritium.models.layers.attention.gated import GatedAttention
from tritium.models.layers.attention.indexer import Selector
from tritium.models.layers.attention.rope import switch_length
from tritium.models.layers.attention.standard import KeysAndValues
from tritium.models.layers.caches import CacheGroup, CacheHolder, Context, Pool, Pools
from tritium.models.layers.linear import Linear
from tritium.models.layers.norm import RMSNorm

_KEYWORDS = {"rotary", "qk_norm", "qkv_bias", "out_bias", "scale"}  # those of `Attention` that its op can honour


@dataclass(frozen=True)
class SelectedKeysAndValues(KeysAndValues):
    """An ordinary KV cache, of which a query reads only some blocks."""

    budget: int  # the tokens in a query's selected blocks
    takes_trees: ClassVar[bool] = False

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        most_pairs = tokens * self.budget
        return super().cost(tokens, min(keys, most_pairs), min(pairs, most_pairs), requests, dtype)

    def prepare(self, kernels: Kernels) -> Callable[[Any], None] | None:
        """Return None: no attention backend plans these layers' steps."""
        return None


@dataclass(frozen=True)
class BlockKeys(CacheGroup):
    """An indexer's cache: one key for every `ratio` tokens, in the last token's page."""

    heads: int
    dim: int
    ratio: int
    takes_trees: ClassVar[bool] = False

    @property
    def tokens_per_entry(self) -> int:
        return self.ratio

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        return (Pool((cdiv(page_size, self.ratio), self.dim), dtype),)

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        return Cost(keys // self.ratio * self.dim * dtype.itemsize, 2 * (pairs // self.ratio) * self.heads * self.dim)


class BlockSelector(Selector):
    """A selector of blocks. transformers lists such a selection token by token."""


class BlockIndexer(nn.Module):
    """Selects each query's blocks. Every rank has all of it, since a score is a sum over its heads."""

    def __init__(self, config: Any, kernels: Kernels, rotary_dim: int) -> None:
        super().__init__()
        heads = values.integer("indexer_n_heads", config.indexer_n_heads, 1)
        dim = values.integer("indexer_head_dim", config.indexer_head_dim, rotary_dim)
        self.ratio = values.integer("indexer_compress_ratio", config.indexer_compress_ratio, 1)
        self.budget = values.integer("indexer_budget", config.indexer_budget, self.ratio)

        self.index_qk_proj = Linear(kernels, config.hidden_size, (heads + 1) * dim)
        self.q_layernorm = RMSNorm(kernels, dim, config.rms_norm_eps, offset=1.0)
        self.k_layernorm = RMSNorm(kernels, dim, config.rms_norm_eps, offset=1.0)
        self.raw = CacheHolder(RecentRows(dim + rotary_dim, self.ratio))
        self.entries = CacheHolder(BlockKeys(heads, dim, self.ratio))
        self.selector = BlockSelector(kernels, self.budget // self.ratio, self.ratio)
        self.head_weights = torch.ones(1, heads, dtype=kernels.dtype, device=kernels.device)
        self.cache_keys = kernels.bind(cache_block_keys)

    def select(self, x: Tensor, context: Context, raw_cache: Pools, entry_cache: Pools) -> Tensor:
        """Cache the keys of x [tokens, hidden], and return each token's blocks [tokens, count], padded with -1."""
        raw, entries = context.others
        (raw_pool,) = raw_cache
        (entry_pool,) = entry_cache
        norms = self.q_layernorm.weight, self.k_layernorm.weight, self.k_layernorm.eps
        writes = entries.slots, entry_pool, raw.slots, raw_pool
        paging = raw.page_ids, raw.rows, raw.query_starts, raw.seq_lens, raw.uniform
        q = self.cache_keys(self.index_qk_proj(x), context.cos_sin, *norms, self.ratio, *writes, *paging)
        return self.selector(q, self.head_weights.expand(q.shape[0], -1), entry_pool, entries, raw_pool.shape[1])


class BlockSparseAttention(GatedAttention):
    """A `GatedAttention` in which a query sees its best `indexer_budget` tokens, by blocks, and its own block."""

    def __init__(self, config: Any, kernels: Kernels, **keywords: Any) -> None:
        if unsupported := sorted(keywords.keys() - _KEYWORDS):
            raise InputError(f"BlockSparseAttention does not take {', '.join(unsupported)}")
        super().__init__(config, kernels, **keywords)
        if self.rotary is None or self.rotary.interleaved or switch_length(config):
            raise InputError("block-sparse attention needs a rotary embedding that is neither interleaved nor LongRoPE")
        self.indexer = BlockIndexer(config, kernels, self.rotary.dim)
        self.group = SelectedKeysAndValues(**vars(self.group), budget=self.indexer.budget)
        self.attend = kernels.bind(block_sparse_attention)

    def attend_heads(self, x: Tensor, context: Context, cache: Any) -> Tensor:
        """Return the output of this rank's heads before their gates, as [tokens, heads * head_dim]."""
        keys_and_values, raw_cache, entry_cache = cache
        q = self._write_cache(self.qkv_proj(x), context, keys_and_values)
        selected = self.indexer.select(x, context, raw_cache, entry_cache)
        paging = context.page_ids, context.rows, context.query_starts, context.seq_lens, context.uniform
        attended = self.attend(
            q.contiguous(), *keys_and_values, selected, self.indexer.ratio, self.group.scale, *paging
        )
        if self.kv_scales is not None:
            attended.mul_(self.kv_scales.value)
        return attended.flatten(1)
