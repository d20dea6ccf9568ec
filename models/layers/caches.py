"""A layer's kind of KV cache (its `CacheGroup`), and the step as the layer sees it (its `Context`)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.attention.op import Layout
from tritium.kernels.native.huge_pages import empty_on_huge_pages
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Cost
from tritium.models.layers.attention.rope import Rotary

# The tensors of one layer's cache, each [pages + 1, ...]. The last page is spare: padding may be written there.
Pools = tuple[Tensor, ...]


class Pool(NamedTuple):
    """Describes one tensor of a cache, such as the keys."""

    shape: tuple[int, ...]  # of one page
    dtype: torch.dtype


def check_fp8(kernels: Kernels, width: int) -> None:
    """Refuse an FP8 cache of `width` numbers a token unless its rows are whole 32-bit words.

    Kernels that only move 8-bit rows view them as wider numbers, bit for bit.
    """
    if kernels.fp8_cache and width % 4:
        raise InputError(f"kv_cache_dtype='fp8' needs a multiple of 4 numbers in a token's keys, and there are {width}")


@dataclass(frozen=True)
class CacheGroup:
    """A kind of cache: what a page holds, and how it is read. Layers with equal groups share a page table."""

    takes_trees: ClassVar[bool] = True  # whether it can verify a tree of draft tokens, and not only a chain
    max_draft_nodes: ClassVar[int] = 0  # of one request's draft, if there is a limit

    @property
    def window(self) -> int:
        """The number of latest tokens whose pages a request keeps, or 0 if it keeps all."""
        return 0

    @property
    def is_chunked(self) -> bool:
        """Whether a request keeps only the tokens from the last multiple of `window` on."""
        return False

    @property
    def tokens_per_entry(self) -> int:
        """The number of tokens that one row of a page stands for. It is written with the last of them."""
        return 1

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        """Describe the tensors of one layer's cache, in a model of this dtype."""
        raise NotImplementedError

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        """Return the bytes and FLOPs that one layer needs at least, for the roofline.

        The step has `tokens` queries, reads `keys` cached tokens, and scores `pairs` pairs of a query and a key.
        """
        raise NotImplementedError

    def prepare(self, kernels: Kernels) -> Callable[[Any], None] | None:
        """Return the function that gets each step's `Layout` on the host, if the attention backend needs one."""
        return None

    def layout(self, whole: Layout, tokens: int, hint: Any) -> Layout:
        """Return the step's layout, `whole`, with this group's dispatch key, heads and scale. `tokens` is padded."""
        raise NotImplementedError

    def hint(self, kernels: Kernels, query_lens: np.ndarray, seq_lens: np.ndarray, has_graph: bool) -> Any:
        """Return a `Context.hint`: host-side facts about the lengths of a step with prefill, for choosing kernels.

        The lengths of decoding requests may be too high. A step with a hint runs outside graphs and compiled layers, so
        None is the usual answer.
        """
        return None

    def dry_run_hint(self, kernels: Kernels) -> Any:
        """Return a hint with which a step of padding compiles all that any hint can need."""
        return None

    def movable(self, cache: Pools) -> Iterator[Pools]:
        """Yield the pools in which a draft tree's accepted tokens must be moved together.

        These pools have a row for each token, and come as the (keys, values) pairs that `compact_cache` takes.
        """
        for pool in cache:
            as_one_head = pool.flatten(2)[:, :, None]
            yield as_one_head, as_one_head

    def tentative(self, cache: Pools, commits: list[Callable[[Tensor], object]]) -> Any:
        """Return the cache that a layer gets in a pass that verifies draft tokens.

        A layer whose writes cannot be overwritten later holds them back. It adds to `commits` a function that makes
        them, given the accepted paths.
        """
        return cache

    def page_bytes(self, page_size: int, dtype: torch.dtype) -> int:
        """Return the size of one page in one layer."""
        return sum(prod(pool.shape) * pool.dtype.itemsize for pool in self.pools(page_size, dtype))

    def allocate(self, pages: int, page_size: int, dtype: torch.dtype, device: torch.device) -> Pools:
        """Return one layer's cache, uninitialised, with one spare page."""
        pools = self.pools(page_size, dtype)
        return tuple(empty_on_huge_pages(pages + 1, *pool.shape, dtype=pool.dtype, device=device) for pool in pools)


@dataclass(frozen=True)
class States(CacheGroup):
    """The cache of a recurrent layer. Each page covers `page_size` positions, and holds the latest state among them.

    A step over positions [s, e) starts from column (s - 1) // page_size, or from zeros. It writes its last state to
    column c = (e - 1) // page_size and, if it began before that column, the state at the edge to column c - 1. Other
    columns have no pages, so of the group's slots only the sign has a meaning.
    """

    @property
    def window(self) -> int:
        """The smallest window that keeps the previous page, which may hold the state before a step's first token."""
        return 2

    def movable(self, cache: Pools) -> Iterator[Pools]:
        """Yield nothing: a state has no slot for each token."""
        return iter(())


class CachedLayer(nn.Module):
    """A module that has a cache. A layer with several gets a tuple of their caches, and `Context.others`."""

    group: Any  # a CacheGroup
    rotary: Rotary | None = None
    cache_of: int | None = None  # the index of an earlier layer whose cache it reads, in place of one of its own
    angles: Tensor | None = None  # the model's table for `rotary`, for other positions than the step's


class CacheHolder(CachedLayer):
    """A module without weights that gives its parent one more cache."""

    def __init__(self, group: CacheGroup) -> None:
        super().__init__()
        self.group = group


class Context(NamedTuple):
    """A step as one `CachedLayer` sees it."""

    cos_sin: Tensor | None  # [tokens, rotated dimensions]
    slots: Tensor  # [tokens]: each token's place in the KV cache (vLLM's `slot_mapping`), negative for padding
    page_ids: Tensor  # [table rows, pages]
    rows: Tensor  # [requests]: their rows of `page_ids`
    query_starts: Tensor  # [requests + 1]
    seq_lens: Tensor  # [requests]: with this step's tokens, and 0 for padding
    uniform: bool  # every request has one token
    positions: Tensor  # [tokens]: the rotary positions, on their first axis
    ahead: Tensor | None = None  # [tokens]: how many later tokens of the same image each may attend to
    encoder_page_ids: Tensor | None = None  # [table rows, pages] of an encoder-decoder's cross-attention cache
    encoder_lens: Tensor | None = None  # [requests]
    tree: Tensor | None = None  # [tokens, nodes]: the mask of a tree of drafts
    offset: int = 0  # where these tokens begin in the whole step, if they are a micro-batch
    hint: Any = None  # see `CacheGroup.hint`
    input_ids: Tensor | None = None  # [tokens]
    others: tuple[Any, ...] = ()  # the contexts of the layer's later `CachedLayer`s
    defers_combine: bool = False  # the layer's `MoE` may leave the sum of its experts to the next layer's norm
