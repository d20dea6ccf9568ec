"""What a layer keeps between steps, and the step as it sees it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.attention.op import Layout
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Cost
from tritium.models.layers.rope import Rotary

Pools = tuple[Tensor, ...]  # one cache's tensors, each [pages + 1, ...]. The last page is spare


class Pool(NamedTuple):
    shape: tuple[int, ...]  # of one page
    dtype: torch.dtype


def check_fp8(kernels: Kernels, width: int) -> None:
    """For a cache of `width` numbers a token. What only moves 8-bit rows takes them as wider numbers, bit for bit."""
    if kernels.fp8_cache and width % 4:
        raise InputError(f"kv_cache_dtype='fp8' needs a multiple of 4 numbers in a token's keys, and there are {width}")


@dataclass(frozen=True)
class CacheGroup:
    """What a cache keeps, and how it is read. Caches with equal groups share a page table."""

    takes_trees: ClassVar[bool] = True  # of drafts
    most_nodes: ClassVar[int] = 0  # of such a tree, if there is a limit

    @property
    def window(self) -> int:
        """The latest tokens whose pages a row keeps; 0 is all."""
        return 0

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        raise NotImplementedError

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        """The least for one cache in a step whose `tokens` queries see `keys` tokens, in `pairs` of the two."""
        raise NotImplementedError

    def prepare(self, kernels: Kernels) -> Callable[[Any], None] | None:
        """What its reader must be told on the host before each step, if anything."""
        return None

    def layout(self, whole: Layout, tokens: int, hint: Any) -> Layout:
        """What `prepare` gets for a step of so many padded tokens: `whole`, with the reader's key, heads and scale."""
        raise NotImplementedError

    def hint(self, kernels: Kernels, query_lens: np.ndarray, seq_lens: np.ndarray, has_graph: bool) -> Any:
        """What its layers should know of a ragged step's lengths, as `Context.hint`. Those of requests that decode may
        be too high. A step with a hint runs outside graphs and compiled layers, so None is the usual answer."""
        return None

    def dry_run_hint(self, kernels: Kernels) -> Any:
        """One with which a step of padding compiles all that any hint can need."""
        return None

    def movable(self, cache: Pools) -> Iterator[Pools]:
        """For `compact_cache`: the pools that have a slot for each token, two at a time."""
        return ((pool.flatten(2)[:, :, None],) * 2 for pool in cache)

    def tentative(self, cache: Pools, commits: list[Callable[[Tensor], object]]) -> Any:
        """The cache for a step that verifies drafts. A layer whose writes cannot be overwritten later holds them back,
        and adds to `commits` a function that makes them, given the accepted paths."""
        return cache

    def page_bytes(self, page_size: int, dtype: torch.dtype) -> int:
        return sum(prod(pool.shape) * pool.dtype.itemsize for pool in self.pools(page_size, dtype))

    def allocate(self, pages: int, page_size: int, dtype: torch.dtype, device: torch.device) -> Pools:
        pools = self.pools(page_size, dtype)
        return tuple(torch.empty(pages + 1, *pool.shape, dtype=pool.dtype, device=device) for pool in pools)


@dataclass(frozen=True)
class States(CacheGroup):
    """A page holds one recurrent state: that after the last token which was written in the page's span.

    A step over positions [s, e) starts from column (s - 1) // page_size, or from zeros. It writes its last state to
    column c = (e - 1) // page_size and, if it began before that column, the state at the edge to column c - 1. Other
    columns have no pages, so of the group's slots only the sign has a meaning.
    """

    @property
    def window(self) -> int:
        return 2

    def movable(self, cache: Pools) -> Iterator[Pools]:
        return iter(())


class CachedLayer(nn.Module):
    """A module that has a cache. A layer with several gets a tuple of their caches, and `Context.others`."""

    group: Any  # a CacheGroup
    rotary: Rotary | None = None
    angles: Tensor | None = None  # the model's table for `rotary`, for other positions than the step's


class Context(NamedTuple):
    """A step as one cached_layer sees it."""

    cos_sin: Tensor | None  # [tokens, rotated dimensions]
    slots: Tensor  # [tokens], negative for padding
    page_ids: Tensor  # [table rows, pages]
    rows: Tensor  # [requests]
    query_starts: Tensor  # [requests + 1]
    seq_lens: Tensor  # [requests]
    uniform: bool
    positions: Tensor  # [tokens]: the rotary positions, on their first axis
    ahead: Tensor | None = None  # [tokens]: the later tokens of the same media span
    encoder_page_ids: Tensor | None = None
    encoder_lens: Tensor | None = None  # [requests]
    tree: Tensor | None = None  # [tokens, nodes]: the mask of a tree of drafts
    offset: int = 0  # where these tokens begin in the declared outputs, if they are a part of a step
    hint: Any = None  # see `CacheGroup.hint`
    input_ids: Tensor | None = None  # [tokens]
    others: tuple[Any, ...] = ()  # the contexts of the layer's later cached_layers
