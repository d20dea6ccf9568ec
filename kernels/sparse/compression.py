"""DeepSeek V4's KV compressor: when a token completes a group of `ratio`, the group is pooled into one cache entry.

With `values` and `scores` [ratio, dim] from the group's raw rows:

    entry = rope_tail(rms_norm(((scores + bias).softmax(0) * values).sum(0)))
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.attention.fp8_cache import as_bytes, narrow, to_fp8
from tritium.kernels.attention.op import padded_requests
from tritium.kernels.layers.norm import normalised
from tritium.kernels.mla.rope import random_cos_sin
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target
from tritium.kernels.sparse.shared_kv import rms_norm_tile, rope_tail, rope_tail_tile

_SEARCHED_REQUESTS = tl.constexpr(256)  # offsets that a program compares at a time


class Sizes(NamedTuple):
    """The sizes of a compressor."""

    ratio: int  # tokens in a group
    groups: int  # that an entry pools: its own, and perhaps the one before
    dim: int  # of an entry
    rope: int  # of those, the dimensions that rotate
    page_size: int
    width: int  # of a raw row
    column: int  # where this compressor's part of a raw row starts
    fp8: bool = False

    @staticmethod
    def of(
        positions: Tensor, slots: Tensor, entries: Tensor, raw: Tensor, page_ids: Tensor, rows: Tensor,
        query_starts: Tensor, column: int, bias: Tensor, norm: Tensor, eps: float, angles: Tensor, fp8: bool = False,
    ) -> "Sizes":  # fmt: skip
        """Read the sizes from the op's arguments."""
        dim = len(norm)
        page_size, width = raw.shape[1:]
        return Sizes(len(bias), bias.shape[1] // dim, dim, angles.shape[1], page_size, width, column, fp8)


def compression_sample(
    make: Inputs, query_lens: Sequence[int], seq_lens: Sequence[int], sizes: Sizes, padding: int = 0
) -> Sample:
    """Make requests on scattered pages. Pages that have left a request's window are replaced by one that holds NaN."""
    ratio, groups, dim, rope, page_size, width, column, fp8 = sizes
    num_requests = len(query_lens)
    first_pages = []
    page_counts = []
    token_positions: list[int] = []
    for query_len, seq_len in zip(query_lens, seq_lens, strict=True):
        first_page = max(seq_len - query_len + 1 - groups * ratio, 0) // page_size
        first_pages.append(first_page)
        page_counts.append(cdiv(seq_len, page_size) - first_page)
        token_positions += range(seq_len - query_len, seq_len)

    pages = make.shuffled(sum(page_counts) + 1)
    nan_page = pages[-1]
    rows = make.shuffled(num_requests + 1)[1:]
    page_ids = nan_page.repeat(num_requests + 1, cdiv(max(seq_lens), page_size))
    for row, first_page, request_pages in zip(rows.tolist(), first_pages, pages[:-1].split(page_counts), strict=True):
        page_ids[row, first_page : first_page + len(request_pages)] = request_pages
    raw = make.normal(len(pages), page_size, width)
    raw[nan_page] = torch.nan
    entries = make.normal(len(pages), cdiv(page_size, ratio), dim)
    if fp8:
        entries = to_fp8(entries)

    # Entries have pages of their own, so theirs are numbered in reverse.
    positions = make.ints(token_positions)
    token_rows = rows.repeat_interleave(make.ints(query_lens))
    entry_pages = len(pages) - 1 - page_ids[token_rows, positions // page_size]
    slots = entry_pages * page_size + positions % page_size
    # Padding has a position that would end a group.
    positions = torch.cat([positions, make.ints([ratio - 1] * padding)])
    slots = torch.cat([slots, make.ints([-1] * padding)])

    rows, query_starts, _ = padded_requests(make, rows, query_lens, seq_lens, padding)
    bias = make.normal(ratio, groups * dim, dtype=torch.float32)
    norm = make.normal(dim)
    angles = random_cos_sin(make, max(seq_lens), rope)
    args: tuple[Any, ...] = (positions, slots, entries, raw, page_ids, rows, query_starts, column, bias, norm, 1e-6)
    args += (angles, True) if fp8 else (angles,)
    return Sample(f"{num_requests}x{max(seq_lens)} {_key(*args).family}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield compression_sample(make, [1] * 64, range(500, 564), Sizes(4, 2, 512, 64, 16, 2560, 0))
        yield compression_sample(make, [1, 2000], [700, 3000], Sizes(4, 2, 128, 64, 16, 2560, 2048), 47)
        yield compression_sample(make, [1, 2000], [768, 3000], Sizes(128, 1, 512, 64, 16, 1024, 0), 47)
        yield compression_sample(make, [1] * 64, range(500, 564), Sizes(4, 2, 512, 64, 16, 2560, 0, fp8=True))
    elif make.long:  # more requests than a program searches at a time
        yield compression_sample(make, [1] * 260, [5] * 250 + [8] * 10, Sizes(4, 2, 24, 8, 3, 104, 8), 1)
    else:
        yield compression_sample(make, [1, 9], [12, 9], Sizes(4, 2, 24, 8, 3, 104, 8), 1)
        yield compression_sample(make, [1, 1, 3], [5, 140, 71], Sizes(70, 1, 40, 16, 96, 80, 0))
        yield compression_sample(make, [1, 9], [12, 9], Sizes(4, 2, 24, 8, 3, 104, 8, fp8=True), 1)


def _key(positions: Tensor, slots: Tensor, entries: Tensor, raw: Tensor, *args: Any) -> Key:
    sizes = Sizes.of(positions, slots, entries, raw, *args)
    family = f"{dtype_name(raw.dtype)} {sizes.groups}x{sizes.ratio}x{sizes.dim} page={sizes.page_size}"
    return Key.of(f"{family} fp8" if sizes.fp8 else family, len(positions))


def _cost(positions: Tensor, slots: Tensor, entries: Tensor, raw: Tensor, *args: Any) -> Cost:
    """Count, for each new entry, a read of its values and scores and its own write."""
    sizes = Sizes.of(positions, slots, entries, raw, *args)
    ends_group = (positions % sizes.ratio == sizes.ratio - 1) & (slots >= 0)
    num_written = int(ends_group.sum()) * sizes.dim
    num_read = num_written * 2 * sizes.groups * sizes.ratio
    num_bytes = 2 * positions.nbytes + num_read * raw.element_size() + num_written * entries.element_size()
    return Cost(num_bytes, 3 * (num_read + num_written))


def _realize(
    make: Inputs, positions: Tensor, slots: Tensor, entries: Tensor, raw: Tensor, page_ids: Tensor, rows: Tensor,
    *args: Any,
) -> Sample:  # fmt: skip
    """Make decoding requests, of which one in `ratio` completes a group, or else one prefill chunk."""
    sizes = Sizes.of(positions, slots, entries, raw, page_ids, rows, *args)
    num_tokens = len(positions)
    if len(rows) == num_tokens:
        seq_lens = range(2 * sizes.ratio, 2 * sizes.ratio + num_tokens)
        return compression_sample(make, [1] * num_tokens, seq_lens, sizes)
    return compression_sample(make, [num_tokens], [make.context + num_tokens], sizes)


@op(
    samples=_samples,
    cost=_cost,
    mutates=("entries",),
    key=_key,
    realize=_realize,
    fake=lambda *_: None,
    optional=("fp8",),
)
def compress_rows(
    positions: Tensor, slots: Tensor, entries: Tensor, raw: Tensor, page_ids: Tensor, rows: Tensor,
    query_starts: Tensor, column: int, bias: Tensor, norm: Tensor, eps: float, angles: Tensor, fp8: bool = False,
) -> None:  # fmt: skip
    """Write the entry of each token that ends a group, at its slot of entries [pages, cdiv(page_size, ratio), dim].

    positions and slots [tokens]; padding has a negative slot. `page_ids`, `rows` and `query_starts` are as in
    `attention`, and lead to raw [pages, page_size, width], which has this step's rows already.

    From `column` on, a raw row has values and then as many scores. bias [ratio, dim], in float32, is added to the
    scores by the token's index in its group. For each dimension, the entry is the mean of the group's values under the
    softmax of their scores. If bias is [ratio, 2 * dim], groups overlap: a row's first `dim` values and scores count in
    the next group's entry, and the others in its own.

    The entry gets RMSNorm by norm [dim], and is rotated by its group's first token's row of angles [positions, rope].
    `fp8` says that `entries` is float8_e4m3fn.
    """
    ratio, num_values = bias.shape
    dim = len(norm)
    groups = num_values // dim
    page_size = raw.shape[1]
    last_tokens = ((positions % ratio == ratio - 1) & (slots >= 0)).nonzero()[:, 0]
    if not len(last_tokens):
        return

    # Gather the raw rows that each new entry pools: [new entries, groups * ratio, 2 * num_values].
    table_rows = rows[torch.searchsorted(query_starts, last_tokens, right=True) - 1]
    pooled_positions = positions[last_tokens, None] + torch.arange(1 - groups * ratio, 1, device=raw.device)
    read_positions = pooled_positions.clamp(min=0)  # a request's first group has none before it
    pages = page_ids[table_rows[:, None], read_positions // page_size]
    raw_rows = raw[..., column : column + 2 * num_values][pages, read_positions % page_size].float()

    values = raw_rows[..., :num_values]
    scores = raw_rows[..., num_values:] + bias.repeat(groups, 1)
    if groups > 1:
        values = torch.cat([values[:, :ratio, :dim], values[:, ratio:, dim:]], 1)
        scores = torch.cat([scores[:, :ratio, :dim], scores[:, ratio:, dim:]], 1)
        scores.masked_fill_(pooled_positions[..., None] < 0, -torch.inf)
    pooled = (scores.softmax(1) * values).sum(1)
    pooled = normalised(pooled, norm.float(), eps).to(raw.dtype)
    pooled = rope_tail(pooled, angles[pooled_positions[:, -ratio]])
    last_slots = slots[last_tokens]
    entries[last_slots // page_size, last_slots % page_size // ratio] = to_fp8(pooled) if fp8 else pooled


@jit("num_requests")
def _compress_rows(
    positions: tl.tensor, slots: tl.tensor, entries: tl.tensor, raw: tl.tensor, page_ids: tl.tensor, rows: tl.tensor,
    query_starts: tl.tensor, bias: tl.tensor, norm: tl.tensor, angles: tl.tensor, num_requests: tl.tensor,
    pages_stride: tl.tensor, eps: tl.tensor,
    RATIO: tl.constexpr, GROUPS: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr, PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr, COLUMN: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One program looks at one token, and writes its entry if it ends a group."""
    token = tl.program_id(0)
    position = tl.load(positions + token)
    slot = tl.load(slots + token)
    if (slot < 0) | (position % RATIO != RATIO - 1):
        return
    request = -1
    for base in range(0, num_requests, _SEARCHED_REQUESTS):
        candidates = base + tl.arange(0, _SEARCHED_REQUESTS)
        starts = tl.load(query_starts + candidates, mask=candidates < num_requests, other=token + 1)
        request += tl.sum((starts <= token).to(tl.int32), 0)
    page_table = page_ids + tl.load(rows + request) * pages_stride
    offs_d = tl.arange(0, BLOCK_D)[None, :]

    # Each row of the tile has an online softmax of its own, so that threads exchange values only after the loop.
    running_max = tl.full([BLOCK_R, BLOCK_D], -1e30, tl.float32)
    running_sum = tl.zeros([BLOCK_R, BLOCK_D], tl.float32)
    acc = tl.zeros([BLOCK_R, BLOCK_D], tl.float32)
    for base in range(0, GROUPS * RATIO, BLOCK_R):
        offs_r = base + tl.arange(0, BLOCK_R)[:, None]
        pooled_positions = position + 1 - GROUPS * RATIO + offs_r
        columns = offs_r // RATIO * DIM + offs_d  # the earlier group gives its first DIM values, the later its last
        row_mask = (offs_r < GROUPS * RATIO) & (pooled_positions >= 0)
        pages = tl.load(page_table + pooled_positions // PAGE_SIZE, mask=row_mask, other=0).to(tl.int64)
        mask = row_mask & (offs_d < DIM)
        source = raw + (pages * PAGE_SIZE + pooled_positions % PAGE_SIZE) * WIDTH + COLUMN + columns
        values = tl.load(source, mask=mask, other=0.0).to(tl.float32)
        scores = tl.load(source + GROUPS * DIM, mask=mask, other=0.0).to(tl.float32)
        scores += tl.load(bias + offs_r % RATIO * GROUPS * DIM + columns, mask=mask, other=0.0)
        new_max = tl.where(row_mask, tl.maximum(running_max, scores), running_max)
        rescale = tl.exp(running_max - new_max)
        probs = tl.where(row_mask, tl.exp(scores - new_max), 0.0)
        running_max = new_max
        running_sum = running_sum * rescale + probs
        acc = acc * rescale + probs * values
    row_weights = tl.exp(running_max - tl.max(running_max, 0)[None, :])
    pooled = (tl.sum(acc * row_weights, 0) / tl.sum(running_sum * row_weights, 0))[None, :]

    pooled = rms_norm_tile(pooled, norm, eps, DIM).to(raw.dtype.element_ty).to(tl.float32)
    group_start = (position + 1 - RATIO).to(tl.int64)
    pooled = rope_tail_tile(pooled, angles + group_start * ROPE, slot >= 0, DIM, ROPE, 1)
    entry = (slot // PAGE_SIZE).to(tl.int64) * ((PAGE_SIZE + RATIO - 1) // RATIO) + slot % PAGE_SIZE // RATIO
    tl.store(entries + entry * DIM + offs_d, narrow(pooled.to(raw.dtype.element_ty), entries), mask=offs_d < DIM)


def _default(target: Target, *args: Any) -> Config:
    sizes = Sizes.of(*args)
    if sizes.groups * sizes.ratio * sizes.dim > 8192:
        return {"values": 16, "num_warps": 16}
    return {"values": 8, "num_warps": 4}


# `values` is how many of a tile's elements each thread holds.
_SPACE = Space(values=(8, 16), num_warps=(4, 8, 16))


@compress_rows.implementation("triton", space=_SPACE, default=_default)
def _launch(
    positions: Tensor, slots: Tensor, entries: Tensor, raw: Tensor, page_ids: Tensor, rows: Tensor,
    query_starts: Tensor, column: int, bias: Tensor, norm: Tensor, eps: float, angles: Tensor, config: Config,
    fp8: bool = False,
) -> None:  # fmt: skip
    """Run `compress_rows` in Triton."""
    sizes = Sizes.of(positions, slots, entries, raw, page_ids, rows, query_starts, column, bias, norm, eps, angles)
    if fp8:
        entries = as_bytes(entries)
    tile_size = 32 * config["num_warps"] * config["values"]
    block_d = next_power_of_2(sizes.dim)
    block_r = min(max(tile_size // block_d, 1), next_power_of_2(sizes.groups * sizes.ratio))
    launch(
        _compress_rows, (len(positions),), positions, slots, entries, raw, page_ids, rows, query_starts, bias, norm,
        angles, len(rows), page_ids.stride(0), eps,
        RATIO=sizes.ratio, GROUPS=sizes.groups, DIM=sizes.dim, ROPE=sizes.rope, PAGE_SIZE=sizes.page_size,
        WIDTH=sizes.width, COLUMN=column, BLOCK_R=block_r, BLOCK_D=block_d, num_warps=config["num_warps"],
    )  # fmt: skip
