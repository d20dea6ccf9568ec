"""Sparse attention's indexer: a small cache of its own, by which each query chooses the keys that it attends to."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Cost
from tritium.kernels.sparse.index_keys import index_cache
from tritium.kernels.sparse.indexer import select_entries
from tritium.models.layers.caches import CachedLayer, CacheGroup, Context, Pool, Pools
from tritium.models.layers.linear import Linear
from tritium.models.layers.rope import Rotary
from tritium.models.model import Model
from tritium.models.weights.slots import parameter

_UNASKED_LOG_BYTES = 256 << 20
_NORM_EPS = 1e-6


class Selector(nn.Module):
    """Selects `count` entries for each query, as `select_entries` does, and keeps them for `return_indexer_topk`."""

    log: Tensor | None = None  # [step tokens, count]: its part of the model's buffer

    def __init__(self, kernels: Kernels, count: int, ratio: int = 1) -> None:
        super().__init__()
        if type(count) is not int or count < 1:
            raise InputError(f"index_topk must be at least 1, got {count!r}")
        self.count, self.ratio, self.select = count, ratio, kernels.bind(select_entries)

    def forward(self, q: Tensor, weights: Tensor, pool: Tensor, context: Context, page_size: int) -> Tensor:
        return self.note(self.choose(q, weights, pool, context, page_size), context)

    def choose(self, q: Tensor, weights: Tensor, pool: Tensor, context: Context, page_size: int) -> Tensor:
        return self.select(q, weights, pool, *context[2:7], self.count, page_size, self.ratio)

    def note(self, selected: Tensor, context: Context) -> Tensor:
        if self.log is not None:
            self.log[context.offset : context.offset + selected.shape[0]] = selected
        return selected


def declare_selections(model: Model, tokens: int, device: torch.device, at_any_size: bool) -> None:
    """Give a model with indexers the output `indexer_topk`. At a real model's size that takes gigabytes."""
    if not (selectors := [each for each in model.modules() if isinstance(each, Selector)]):
        if at_any_size:
            raise InputError("enable_return_indexer_topk needs a native model with an indexer")
        return
    if len({each.count for each in selectors}) > 1:
        raise InputError("all indexers of a model must select as many keys")
    if at_any_size or 4 * len(selectors) * tokens * selectors[0].count <= _UNASKED_LOG_BYTES:
        log = torch.zeros(len(selectors), tokens, selectors[0].count, dtype=torch.int32, device=device)
        for selector, own in zip(selectors, log, strict=True):
            selector.log = own
        model.outputs["indexer_topk"] = log.transpose(0, 1)


@dataclass(frozen=True)
class IndexKeys(CacheGroup):
    """One key for each token, which all of an indexer's heads read."""

    heads: int
    dim: int
    takes_trees: ClassVar[bool] = False

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        return (Pool((page_size, self.dim), dtype),)

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        return Cost((keys + tokens) * self.dim * dtype.itemsize, 2 * pairs * self.heads * self.dim)


class Indexer(CachedLayer):
    """DeepSeek V3.2's. Every rank has all of it, since a score sums over its heads.

    It takes its angles from `rotary`, and pairs the dimensions that turn as `interleaved` says.
    """

    def __init__(self, config: Any, kernels: Kernels, rotary: Rotary, *, interleaved: bool) -> None:
        super().__init__()
        heads, dim = config.index_n_heads, config.index_head_dim
        if heads < 1 or dim % 2 or dim < rotary.dim:
            raise InputError(f"an indexer of {heads} heads of {dim}, of which {rotary.dim} turn, is not supported")
        self.group, self.rotary, self.interleaved = IndexKeys(heads, dim), rotary, interleaved
        self.wq_b = Linear(kernels, config.q_lora_rank, heads * dim)
        self.key_and_weights = Linear(kernels, config.hidden_size, {"wk": dim, "weights_proj": heads})
        self.k_norm = nn.ParameterDict({name: parameter(kernels, dim) for name in ("weight", "bias")})
        self.rotate, self.selector = kernels.bind(index_cache), Selector(kernels, config.index_topk)

    def store(self, x: Tensor, compressed_q: Tensor, context: Context, cache: Pools) -> tuple[Tensor, Tensor]:
        """Write the tokens' keys, and give their queries and the weights of their heads."""
        both, dim = self.key_and_weights(x), self.group.dim
        q, norm = (
            self.wq_b(compressed_q).unflatten(1, (-1, dim)),
            (self.k_norm["weight"], self.k_norm["bias"], _NORM_EPS),
        )
        q = self.rotate(q, both[:, :dim], context.cos_sin, context.slots, *cache, *norm, self.interleaved)
        return q, both[:, dim:]
