"""The indexer of sparse attention. It caches a small key for each token, by which a query picks its top-k tokens."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Cost
from tritium.kernels.sparse.index_keys import index_cache
from tritium.kernels.sparse.indexer import select_entries
from tritium.models.layers.attention.rope import Rotary
from tritium.models.layers.caches import CachedLayer, CacheGroup, Context, Pool, Pools
from tritium.models.layers.linear import Linear
from tritium.models.model import Model
from tritium.models.weights.slots import parameter

# The buffer of selections is kept up to this size even without `enable_return_indexer_topk`.
_MAX_DEFAULT_LOG_BYTES = 256 << 20
_NORM_EPS = 1e-6


class Selector(nn.Module):
    """Selects the top `count` cache entries for each query, and records them for `return_indexer_topk`."""

    log: Tensor | None = None  # [step tokens, count]: this layer's part of the model's `indexer_topk` output

    def __init__(self, kernels: Kernels, count: int, ratio: int = 1) -> None:
        super().__init__()
        if type(count) is not int or count < 1:
            raise InputError(f"index_topk must be at least 1, got {count!r}")
        self.count = count
        self.ratio = ratio  # tokens for each entry of the cache
        self.select = kernels.bind(select_entries)

    def forward(self, q: Tensor, weights: Tensor, pool: Tensor, context: Context, page_size: int) -> Tensor:
        """Select and record. q is [tokens, heads, dim], weights [tokens, heads], and the result [tokens, count]."""
        return self.record(self.choose(q, weights, pool, context, page_size), context)

    def choose(self, q: Tensor, weights: Tensor, pool: Tensor, context: Context, page_size: int) -> Tensor:
        """Return the selection without recording it."""
        layout = context.page_ids, context.rows, context.query_starts, context.seq_lens, context.uniform
        return self.select(q, weights, pool, *layout, self.count, page_size, self.ratio)

    def record(self, selected: Tensor, context: Context) -> Tensor:
        """Copy a selection into the log, if there is one, and return it."""
        if self.log is not None:
            self.log[context.offset : context.offset + selected.shape[0]] = selected
        return selected


def declare_selections(model: Model, tokens: int, device: torch.device, at_any_size: bool) -> None:
    """Give a model with indexers the output `indexer_topk`, of shape [tokens, layers, index_topk].

    For a real model the buffer takes gigabytes, so a large one is allocated only with `at_any_size`.
    """
    selectors = [module for module in model.modules() if isinstance(module, Selector)]
    if not selectors:
        if at_any_size:
            raise InputError("enable_return_indexer_topk needs a native model with an indexer")
        return
    if len({selector.count for selector in selectors}) > 1:
        raise InputError("all indexers of a model must select as many keys")

    top_k = selectors[0].count
    log_bytes = torch.int32.itemsize * len(selectors) * tokens * top_k
    if at_any_size or log_bytes <= _MAX_DEFAULT_LOG_BYTES:
        log = torch.zeros(len(selectors), tokens, top_k, dtype=torch.int32, device=device)
        for selector, layer_log in zip(selectors, log, strict=True):
            selector.log = layer_log
        model.outputs["indexer_topk"] = log.transpose(0, 1)


@dataclass(frozen=True)
class IndexKeys(CacheGroup):
    """An indexer's cache: one key for each token, which all of its heads read."""

    heads: int
    dim: int
    takes_trees: ClassVar[bool] = False

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        return (Pool((page_size, self.dim), dtype),)

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        return Cost((keys + tokens) * self.dim * dtype.itemsize, 2 * pairs * self.heads * self.dim)


class Indexer(CachedLayer):
    """DeepSeek V3.2's lightning indexer. Every rank has all of it, since a score is a sum over its heads.

    Its rotary angles are those of `rotary`, but it pairs the rotated dimensions as `interleaved` says.
    """

    def __init__(self, config: Any, kernels: Kernels, rotary: Rotary, *, interleaved: bool) -> None:
        super().__init__()
        heads = config.index_n_heads
        dim = config.index_head_dim
        if heads < 1 or dim % 2 or dim < rotary.dim:
            raise InputError(f"an indexer of {heads} heads of {dim}, of which {rotary.dim} turn, is not supported")
        self.group = IndexKeys(heads, dim)
        self.rotary = rotary
        self.interleaved = interleaved

        self.wq_b = Linear(kernels, config.q_lora_rank, heads * dim)
        self.key_and_weights = Linear(kernels, config.hidden_size, {"wk": dim, "weights_proj": heads})
        self.k_norm = nn.ParameterDict({name: parameter(kernels, dim) for name in ("weight", "bias")})
        self.rotate_and_cache = kernels.bind(index_cache)
        self.selector = Selector(kernels, config.index_topk)

    def store(self, x: Tensor, q_latent: Tensor, context: Context, cache: Pools) -> tuple[Tensor, Tensor]:
        """Cache the tokens' keys. Return their queries [tokens, heads, dim] and head weights [tokens, heads]."""
        dim = self.group.dim
        projected = self.key_and_weights(x)
        q = self.wq_b(q_latent).unflatten(1, (-1, dim))
        k_norm = self.k_norm["weight"], self.k_norm["bias"], _NORM_EPS
        keys = projected[:, :dim]
        q = self.rotate_and_cache(q, keys, context.cos_sin, context.slots, *cache, *k_norm, self.interleaved)
        return q, projected[:, dim:]
