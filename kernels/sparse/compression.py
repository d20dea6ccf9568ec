"""A compressor: whenever a token completes a group of `ratio`, the group's raw rows are pooled into one entry."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.layers.norm import normalised
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.sparse.shared_kv import random_angles, scale_rows, turn_tail, with_tail_turned

_SEARCHED_REQUESTS = tl.constexpr(256)  # offsets that a program compares at a time


class Sizes(NamedTuple):
    ratio: int
    groups: int  # that an entry pools: its own, and perhaps the one before
    dim: int
    turned: int
    page_size: int
    width: int  # of a raw row
    column: int


def compression_sample(
    make: Inputs, query_lens: Sequence[int], seq_lens: Sequence[int], sizes: Sizes, padding: int = 0
) -> Sample:
    """Requests on scattered pages. Pages that have left a request's window are one that holds NaN."""
    ratio, groups, dim, turned, page_size, width, column = sizes
    firsts = [max(n - q + 1 - groups * ratio, 0) // page_size for q, n in zip(query_lens, seq_lens, strict=True)]
    counts = [cdiv(length, page_size) - first for length, first in zip(seq_lens, firsts, strict=True)]
    pages, rows = make.shuffled(sum(counts) + 1), make.shuffled(len(counts) + 1)[1:]
    page_ids = pages[-1].repeat(len(counts) + 1, cdiv(max(seq_lens), page_size))
    for row, first, own in zip(rows.tolist(), firsts, pages[:-1].split(counts), strict=True):
        page_ids[row, first : first + len(own)] = own
    raw, entries = make.normal(len(pages), page_size, width), make.normal(len(pages), cdiv(page_size, ratio), dim)
    raw[pages[-1]] = torch.nan
    positions = make.ints([t for q, n in zip(query_lens, seq_lens, strict=True) for t in range(n - q, n)])
    owners = rows.repeat_interleave(make.ints(query_lens))
    slots = (len(pages) - 1 - page_ids[owners, positions // page_size]) * page_size + positions % page_size
    pad, starts = make.ints([0] * padding), [0, *accumulate(query_lens)]
    args = (
        torch.cat([positions, pad + ratio - 1]), torch.cat([slots, pad - 1]), entries, raw, page_ids,
        torch.cat([rows, pad]), make.ints(starts + starts[-1:] * padding), column,
        make.normal(ratio, groups * dim, dtype=torch.float32), make.normal(dim), 1e-6,
        random_angles(make, max(seq_lens), turned),
    )  # fmt: skip
    return Sample(f"{len(counts)}x{max(seq_lens)} {_key(*args).family}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield compression_sample(make, [1] * 64, range(500, 564), Sizes(4, 2, 512, 64, 16, 2560, 0))
        yield compression_sample(make, [1, 2000], [700, 3000], Sizes(4, 2, 128, 64, 16, 2560, 2048), 47)
        yield compression_sample(make, [1, 2000], [768, 3000], Sizes(128, 1, 512, 64, 16, 1024, 0), 47)
    elif make.long:  # more requests than a program searches at a time
        yield compression_sample(make, [1] * 260, [5] * 250 + [8] * 10, Sizes(4, 2, 24, 8, 3, 104, 8), 1)
    else:
        yield compression_sample(make, [1, 9], [12, 9], Sizes(4, 2, 24, 8, 3, 104, 8), 1)
        yield compression_sample(make, [1, 1, 3], [5, 140, 71], Sizes(70, 1, 40, 16, 96, 80, 0))


def _sizes(positions: Tensor, slots: Tensor, entries: Tensor, raw: Tensor, *args: Any) -> Sizes:
    *_, column, bias, norm, _, angles = args
    return Sizes(len(bias), bias.shape[1] // len(norm), len(norm), angles.shape[1], raw.shape[1], raw.shape[2], column)


def _key(positions: Tensor, slots: Tensor, entries: Tensor, *args: Any) -> Key:
    ratio, groups, dim, _, page_size, *_ = _sizes(positions, slots, entries, *args)
    return Key.of(f"{dtype_name(entries.dtype)} {groups}x{ratio}x{dim} page={page_size}", len(positions))


def _cost(positions: Tensor, slots: Tensor, entries: Tensor, *args: Any) -> Cost:
    ratio, groups, dim, *_ = _sizes(positions, slots, entries, *args)
    values = int(((positions % ratio == ratio - 1) & (slots >= 0)).sum()) * dim * (2 * groups * ratio + 1)
    return Cost(2 * positions.nbytes + values * entries.element_size(), 3 * values)


def _realize(make: Inputs, positions: Tensor, *args: Any) -> Sample:
    """Decoding requests, of which one in `ratio` completes a group, or else one chunk."""
    sizes, tokens = _sizes(positions, *args), len(positions)
    if len(args[4]) == tokens:
        return compression_sample(make, [1] * tokens, range(2 * sizes.ratio, 2 * sizes.ratio + tokens), sizes)
    return compression_sample(make, [tokens], [make.context + tokens], sizes)


@op(samples=_samples, cost=_cost, mutates=("entries",), key=_key, realize=_realize, fake=lambda *_: None)
def compress_rows(
    positions: Tensor, slots: Tensor, entries: Tensor, raw: Tensor, page_ids: Tensor, rows: Tensor,
    query_starts: Tensor, column: int, bias: Tensor, norm: Tensor, eps: float, angles: Tensor,
) -> None:  # fmt: skip
    """Write the entry of each token that ends a group, at its slot of entries [pages, cdiv(page_size, ratio), dim].

    positions and slots [tokens]; padding has a negative slot. page_ids, rows and query_starts are as in `attention`,
    and lead to raw [pages, page_size, width], which has this step's rows already. From `column` on, a row has values
    and then as many scores, to which bias [ratio, dim], in float32, is added by the token's place in its group. For
    each dimension, the entry is the mean of the group's values under the softmax of their scores.

    If bias is [ratio, 2 * dim], groups overlap: a row's first `dim` values and scores count in the next group's entry,
    and the others in its own.

    The entry gets RMSNorm by norm [dim], and is turned by its group's first token's row of angles [positions, turned].
    """
    (ratio, width), dim, page_size = bias.shape, len(norm), raw.shape[1]
    ends = ((positions % ratio == ratio - 1) & (slots >= 0)).nonzero()[:, 0]
    if not len(ends):
        return
    owners, back = rows[torch.searchsorted(query_starts, ends, right=True) - 1], width // dim * ratio
    tokens = positions[ends, None] + torch.arange(1 - back, 1, device=raw.device)
    held = tokens.clamp(min=0)
    own = raw[..., column : column + 2 * width][page_ids[owners[:, None], held // page_size], held % page_size].float()
    values, scores = own[..., :width], own[..., width:] + bias.repeat(width // dim, 1)
    if width > dim:
        values, scores = (torch.cat([each[:, :ratio, :dim], each[:, ratio:, dim:]], 1) for each in (values, scores))
        scores.masked_fill_(tokens[..., None] < 0, -torch.inf)
    pooled = normalised((scores.softmax(1) * values).sum(1), norm.float(), eps).to(entries.dtype)
    place = slots[ends] // page_size, slots[ends] % page_size // ratio
    entries[place] = with_tail_turned(pooled, angles[tokens[:, -ratio]])


@jit("num_requests")
def _compress_rows(
    positions: tl.tensor, slots: tl.tensor, entries: tl.tensor, raw: tl.tensor, page_ids: tl.tensor, rows: tl.tensor,
    query_starts: tl.tensor, bias: tl.tensor, norm: tl.tensor, angles: tl.tensor, num_requests: tl.tensor,
    pages_stride: tl.tensor, eps: tl.tensor,
    RATIO: tl.constexpr, GROUPS: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr, PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr, COLUMN: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    position, slot = tl.load(positions + token), tl.load(slots + token)
    if (slot < 0) | (position % RATIO != RATIO - 1):
        return
    request = -1
    for base in range(0, num_requests, _SEARCHED_REQUESTS):
        others = base + tl.arange(0, _SEARCHED_REQUESTS)
        starts = tl.load(query_starts + others, mask=others < num_requests, other=token + 1)
        request += tl.sum((starts <= token).to(tl.int32), 0)
    pages, columns = page_ids + tl.load(rows + request) * pages_stride, tl.arange(0, BLOCK_D)[None, :]

    # Each row of the tile has an online softmax of its own, so that threads meet only after the loop.
    peak = tl.full([BLOCK_R, BLOCK_D], -1e30, tl.float32)
    mass, acc = tl.zeros([BLOCK_R, BLOCK_D], tl.float32), tl.zeros([BLOCK_R, BLOCK_D], tl.float32)
    for base in range(0, GROUPS * RATIO, BLOCK_R):
        places = base + tl.arange(0, BLOCK_R)[:, None]
        tokens, own = position + 1 - GROUPS * RATIO + places, places // RATIO * DIM + columns
        held = (places < GROUPS * RATIO) & (tokens >= 0)
        page, mask = tl.load(pages + tokens // PAGE_SIZE, mask=held, other=0).to(tl.int64), held & (columns < DIM)
        source = raw + (page * PAGE_SIZE + tokens % PAGE_SIZE) * WIDTH + COLUMN + own
        values = tl.load(source, mask=mask, other=0.0).to(tl.float32)
        scores = tl.load(source + GROUPS * DIM, mask=mask, other=0.0).to(tl.float32)
        scores += tl.load(bias + places % RATIO * GROUPS * DIM + own, mask=mask, other=0.0)
        higher = tl.where(held, tl.maximum(peak, scores), peak)
        fade, weight = tl.exp(peak - higher), tl.where(held, tl.exp(scores - higher), 0.0)
        peak, mass, acc = higher, mass * fade + weight, acc * fade + weight * values
    share = tl.exp(peak - tl.max(peak, 0)[None, :])
    pooled = (tl.sum(acc * share, 0) / tl.sum(mass * share, 0))[None, :]

    pooled = scale_rows(pooled, norm, eps, DIM).to(entries.dtype.element_ty).to(tl.float32)
    pooled = turn_tail(pooled, angles + (position + 1 - RATIO).to(tl.int64) * TURNED, slot >= 0, DIM, TURNED, 1)
    entry = (slot // PAGE_SIZE).to(tl.int64) * ((PAGE_SIZE + RATIO - 1) // RATIO) + slot % PAGE_SIZE // RATIO
    tl.store(entries + entry * DIM + columns, pooled.to(entries.dtype.element_ty), mask=columns < DIM)


def _default(target: Any, *args: Any) -> Config:
    ratio, groups, dim, *_ = _sizes(*args)
    warps = 16 if groups * ratio * dim > 8192 else 4
    return {"values": 16 if warps > 4 else 8, "num_warps": warps}


@compress_rows.implementation("triton", space=Space(values=(8, 16), num_warps=(4, 8, 16)), default=_default)
def _launch(*args: Any) -> None:
    """`values` is how many of a tile each thread holds."""
    *args, config = args  # type: ignore[assignment]
    positions, _, _, _, page_ids, rows, _, _, bias, norm, eps, angles = args
    sizes = _sizes(*args)
    block_d, tile = next_power_of_2(sizes.dim), 32 * config["values"] * config["num_warps"]
    launch(
        _compress_rows, (len(positions),), *args[:7], bias, norm, angles, len(rows), page_ids.stride(0), eps,
        **{name.upper(): size for name, size in sizes._asdict().items()}, BLOCK_D=block_d,
        BLOCK_R=min(max(tile // block_d, 1), next_power_of_2(sizes.groups * sizes.ratio)),
        num_warps=config["num_warps"],
    )  # fmt: skip
