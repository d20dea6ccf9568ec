"""How latent attention splits a query's entries between programs, and merges their results.

Each split leaves a *part*: its output [heads, value_width] in float32, and its log-sum-exp [heads] in base 2.

With *even* splits every token has the same number, and its parts are neighbours. In decode, one long request would then
set the step's time. So there a request gets splits *by length*: its share of the workers, which are the programs that
the GPU runs at once for a group of heads. A request with one split is *whole*, and goes straight to the output. Each
program works this out from the lengths on the device, so the grid does not depend on them.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.runtime.language import jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch

_LOG2_E = tl.constexpr(math.log2(math.e))
_MAX_EVEN_SPLITS = 64
_MAX_SPLITS = tl.constexpr(256)  # the merge reads all of a token's parts at once


class Parts(NamedTuple):
    """The buffers between the attention kernel and the merge. A step without splits has none."""

    values: Tensor | None = None  # [parts, heads, value_width]
    lse: Tensor | None = None  # [parts, heads]


class Splits(NamedTuple):
    """The splits of a step. They follow its tuning key's number of tokens, so all steps of a key run one variant."""

    per_token: int = 1  # for even splits
    num_workers: int = 0  # for splits by length
    block_requests: int = 0  # the size of the tile that holds all lengths, for splits by length

    @staticmethod
    def even(num_workers: int, num_blocks: int, max_tiles: int) -> "Splits":
        """Return the splits with which `num_blocks` blocks of queries fill the workers. `max_tiles` is 0 if unknown."""
        per_token = min(num_workers // num_blocks, max_tiles or _MAX_EVEN_SPLITS, _MAX_EVEN_SPLITS)
        return Splits(max(per_token, 1))

    @staticmethod
    def by_length(num_workers: int, num_requests: int) -> "Splits":
        """Return the splits of a decode step."""
        if num_workers < 2:
            return Splits()
        return Splits(1, num_workers, max(next_power_of_2(num_requests), 256))  # each size is a build, so there are few

    def allocate_parts(self, out: Tensor) -> Parts:
        """Return room for the parts of out [tokens, heads, value_width]."""
        if not self.num_workers and self.per_token == 1:
            return Parts()
        num_parts = self.num_workers or len(out) * self.per_token
        values = out.new_empty(num_parts, *out.shape[1:], dtype=torch.float32)
        return Parts(values, values.new_empty(values.shape[:2]))


@jit()
def _count_parts(
    requests: tl.tensor, seq_lens: tl.tensor, num_requests: tl.tensor, num_workers: tl.tensor,
    TILE_TOKENS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return each request's number of parts, which is 0 if it is whole."""
    lens = tl.load(seq_lens + requests, mask=requests < num_requests, other=0).to(tl.uint32)
    tile_counts = (lens + TILE_TOKENS - 1) // TILE_TOKENS
    shares = tile_counts * num_workers // tl.maximum(tl.sum(tile_counts, 0), 1)  # rounded down, so all parts fit
    shares = tl.minimum(shares, tile_counts // 2).to(tl.int32)  # a single tile is less work than its part
    return tl.where(shares > 1, tl.minimum(shares, _MAX_SPLITS), 0)


@jit()
def _find_part(part: tl.tensor, requests: tl.tensor, part_counts: tl.tensor) -> Any:
    """Return the request that a part belongs to, which of its splits leaves it, and its number of splits."""
    is_earlier = tl.cumsum(part_counts, 0) <= part
    request = tl.sum(is_earlier.to(tl.int32), 0)
    first_part = tl.sum(tl.where(is_earlier, part_counts, 0), 0)
    num_splits = tl.sum(tl.where(requests == request, part_counts, 0), 0)
    return request, part - first_part, num_splits


@jit()
def find_split(
    block: tl.tensor, requests: tl.tensor, seq_lens: tl.tensor, num_requests: tl.tensor, num_workers: tl.tensor,
    TILE_TOKENS: tl.constexpr,
) -> Any:  # fmt: skip
    """Return a block's request, its split and the request's number of splits, for splits by length.

    The splits of long requests come first, so `block` is also the index of their part. The whole requests follow, and
    the blocks that are left over get a request of `num_requests` or more. `requests` is a range from 0 that covers all.
    """
    part_counts = _count_parts(requests, seq_lens, num_requests, num_workers, TILE_TOKENS)
    num_parts = tl.sum(part_counts, 0)
    if block < num_parts:
        request, split, num_splits = _find_part(block, requests, part_counts)
    else:
        whole_so_far = tl.cumsum((part_counts == 0).to(tl.int32), 0)
        request = tl.sum((whole_so_far <= block - num_parts).to(tl.int32), 0)
        split = 0
        num_splits = 1
    return request, split, num_splits


@jit()
def _merge_columns(
    parts: tl.tensor, part_lse: tl.tensor, out: tl.tensor, lse: tl.tensor, split: tl.tensor, num_splits: tl.tensor,
    HEADS: tl.constexpr, VALUE: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_P: tl.constexpr,
) -> None:  # fmt: skip
    """Merge a split's share of one head's columns, for BLOCK_P / 2 to BLOCK_P splits. The pointers are at that head."""
    COLUMNS: tl.constexpr = max(2 * BLOCK_V // BLOCK_P, 1)
    if split * COLUMNS < VALUE:
        offs_p = tl.arange(0, BLOCK_P)
        offs_v = split * COLUMNS + tl.arange(0, COLUMNS)
        has_part = offs_p < num_splits
        mask = has_part[:, None] & (offs_v < VALUE)[None, :]
        values = tl.load(parts + offs_p[:, None] * (HEADS * VALUE) + offs_v[None, :], mask=mask, other=0.0)
        log2_sums = tl.load(part_lse + offs_p * HEADS, mask=has_part, other=float("-inf"))
        largest = tl.maximum(tl.max(log2_sums, 0), -1e30)
        weights = tl.exp2(log2_sums - largest)
        total = tl.sum(weights, 0)
        merged = tl.sum(values * weights[:, None], 0) * (1.0 / tl.where(total == 0, 1.0, total))
        tl.store(lse, (largest + tl.log2(total)) / _LOG2_E, mask=split == 0)
        tl.store(out + offs_v, merged.to(out.dtype.element_ty), mask=offs_v < VALUE)


@jit("num_requests", "num_workers", "num_splits")
def _merge_parts(
    parts: tl.tensor, part_lse: tl.tensor, out: tl.tensor, lse: tl.tensor, seq_lens: tl.tensor,
    num_requests: tl.tensor, num_workers: tl.tensor, num_splits: tl.tensor,
    HEADS: tl.constexpr, VALUE: tl.constexpr, TILE_TOKENS: tl.constexpr, BLOCK_REQUESTS: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (parts, heads). A token has a program for each of its parts, and these divide up a head's columns.

    So a token with many parts is merged as fast as one with few.
    """
    part = tl.program_id(0)
    head = tl.program_id(1)
    if BLOCK_REQUESTS:
        requests = tl.arange(0, BLOCK_REQUESTS)
        part_counts = _count_parts(requests, seq_lens, num_requests, num_workers, TILE_TOKENS)
        if part >= tl.sum(part_counts, 0):
            return
        token, split, num_splits = _find_part(part, requests, part_counts)
    else:
        token = part // num_splits
        split = part % num_splits

    first_row = (part - split).to(tl.int64) * HEADS + head
    out_row = token.to(tl.int64) * HEADS + head
    parts += first_row * VALUE
    part_lse += first_row
    out += out_row * VALUE
    lse += out_row
    for power in tl.static_range(2, 9):  # a tile of 4 to _MAX_SPLITS parts, the smallest that holds them
        if (num_splits <= 2**power) & (tl.maximum(2 * num_splits, 5) > 2**power):
            _merge_columns(parts, part_lse, out, lse, split, num_splits, HEADS, VALUE, BLOCK_V, 2**power)


def merge_parts(splits: Splits, parts: Parts, out: Tensor, lse: Tensor, seq_lens: Tensor, tile_tokens: int) -> None:
    """Merge the parts, if there are any, into out [tokens, heads, value_width] and lse [tokens, heads], in base e."""
    if parts.values is None:
        return
    num_parts, heads, value_width = parts.values.shape
    num_requests = len(seq_lens)
    block_requests = max(next_power_of_2(num_requests), 32) if splits.num_workers else 0
    launch(
        _merge_parts, (num_parts, heads), *parts, out, lse, seq_lens, num_requests, splits.num_workers,
        splits.per_token, HEADS=heads, VALUE=value_width, TILE_TOKENS=tile_tokens, BLOCK_REQUESTS=block_requests,
        BLOCK_V=next_power_of_2(value_width), num_warps=1,
    )  # fmt: skip
