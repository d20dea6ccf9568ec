"""What goes before and after a collective: padded rows, a shard's embeddings, routing by rank, another's samples."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.moe.grouping import random_routing
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op

_SPACE = Space(BLOCK=(1024, 2048, 4096), num_warps=(4, 8))


def _pad_samples(make: Inputs) -> Iterator[Sample]:
    small = [(5, 24, 0, 8), (5, 24, 4, 3), (3, 1100, -2, 9), (9, 16, 2, 4), (1, 16, 3, 1)]
    for rows, width, first, count in [(250, 4096, 0, 256), (900, 2048, -300, 2048)] if make.full_size else small:
        yield Sample(f"{count} from {first} of {rows}x{width}", (make.normal(rows, width), first, count))


@op(
    samples=_pad_samples,
    cost=lambda x, first, count: Cost((min(len(x), count) + count) * x[0].nbytes, 0),
    key=lambda x, first, count: Key.of(f"{dtype_name(x.dtype)} {x.shape[1]}", count),
)
def pad_rows(x: Tensor, first: int, count: int) -> Tensor:
    """`count` rows from `first` on, of x [rows, width] with rows of zeros before and after it.

    So it pads a rank's tokens, puts them in their place among all ranks', takes them out again, and drops padding.
    """
    rows = torch.arange(first, first + count, device=x.device)
    return torch.where(((rows >= 0) & (rows < x.shape[0]))[:, None], x[rows.clamp(0, x.shape[0] - 1)], 0)


@jit("rows", "first", "count")
def _pad_rows(
    x: tl.tensor, out: tl.tensor, rows: tl.tensor, first: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    flat = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    source, mask = flat + first.to(tl.int64) * WIDTH, flat < count.to(tl.int64) * WIDTH
    values = tl.load(x + source, mask=mask & (source >= 0) & (source < rows.to(tl.int64) * WIDTH), other=0.0)
    tl.store(out + flat, values, mask=mask)


@pad_rows.implementation("triton", space=_SPACE)
def _launch_pad(x: Tensor, first: int, count: int, config: Config) -> Tensor:
    out = x.new_empty(count, x.shape[1])
    grid = (cdiv(out.numel(), config["BLOCK"]),)
    launch(_pad_rows, grid, x.contiguous(), out, len(x), first, count, WIDTH=x.shape[1], **config)
    return out


def _shard_sample(make: Inputs, count: int, width: int, supplies: bool) -> Sample:
    args = make.normal(20, width), make.below(70, count) - 10, make.normal(count, width) if supplies else None, 16
    return Sample(f"{count}x{width}{' supplied' * supplies}", args)


def _shard_samples(make: Inputs) -> Iterator[Sample]:
    for count, width in [(256, 4096)] if make.full_size else [(1, 16), (19, 1100)]:
        yield from (_shard_sample(make, count, width, supplies) for supplies in (False, True))


@op(
    samples=_shard_samples,
    cost=lambda table, ids, *_: Cost(2 * len(ids) * table[0].nbytes, 0),
    key=lambda table, ids, *_: Key.of(f"{dtype_name(table.dtype)} {table.shape[1]}", len(ids)),
    realize=lambda make, table, ids, supplied, _: _shard_sample(make, len(ids), table.shape[1], supplied is not None),
)
def gather_shard(table: Tensor, ids: Tensor, supplied: Tensor | None, first: int) -> Tensor:
    """`gather_rows` from table [rows, width], which has the rows of ids from `first` on. Other ids get zeros."""
    rows = ids[:, None] - first
    own = torch.where((rows >= 0) & (rows < len(table)), table[rows[:, 0].clamp(0, len(table) - 1)], 0)
    return own if supplied is None else torch.where(ids[:, None] < 0, supplied, own)


@jit("count", "first")
def _gather_shard(
    table: tl.tensor, ids: tl.tensor, supplied: tl.tensor, out: tl.tensor, count: tl.tensor, first: tl.tensor,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    columns = tl.program_id(1) * BLOCK_W + tl.arange(0, BLOCK_W)[None, :]
    tokens, mask = tl.load(ids + places, mask=places < count, other=0), (places < count) & (columns < WIDTH)
    rows, offsets = (tokens - first).to(tl.int64), places.to(tl.int64) * WIDTH + columns
    values = tl.load(table + rows * WIDTH + columns, mask=mask & (rows >= 0) & (rows < ROWS), other=0.0)
    if supplied is not None:
        values = tl.where(tokens < 0, tl.load(supplied + offsets, mask=mask & (tokens < 0), other=0.0), values)
    tl.store(out + offsets, values, mask=mask)


@gather_shard.implementation("triton", space=_SPACE)
def _launch_shard(table: Tensor, ids: Tensor, supplied: Tensor | None, first: int, config: Config) -> Tensor:
    (rows, width), count = table.shape, len(ids)
    out, block_w = table.new_empty(count, width), min(next_power_of_2(width), config["BLOCK"])
    block_r = config["BLOCK"] // block_w
    launch(
        _gather_shard, (cdiv(count, block_r), cdiv(width, block_w)), table, ids, supplied, out, count, first,
        ROWS=rows, WIDTH=width, BLOCK_R=block_r, BLOCK_W=block_w, num_warps=config["num_warps"],
    )  # fmt: skip
    return out


def _address_sample(make: Inputs, tokens: int, experts: int, top_k: int, ranks: int) -> Sample:
    choices = random_routing(make, tokens, experts, top_k), make.normal(tokens, top_k, dtype=torch.float32)
    return Sample(f"{tokens}x{top_k} of {experts} on {ranks}", (*choices, make.shuffled(experts), ranks, 1, tokens))


def _address_samples(make: Inputs) -> Iterator[Sample]:
    for sizes in [(256, 128, 8, 8)] if make.full_size else [(2, 4, 2, 1), (37, 6, 3, 3)]:
        yield _address_sample(make, *sizes)


@op(
    samples=_address_samples,
    cost=lambda ids, weights, places, ranks, first, count: Cost(8 * (1 + ranks) * count * ids.shape[1], 0),
    key=lambda ids, weights, places, ranks, first, count: Key.of(f"{ids.shape[1]} of {len(places)} on {ranks}", count),
    realize=lambda make, ids, _, places, ranks, *rows: _address_sample(make, rows[1], len(places), ids.shape[1], ranks),
)
def address_experts(ids: Tensor, weights: Tensor, places: Tensor, ranks: int, first: int, count: int) -> Tensor:
    """What each rank must know of `count` tokens from `first` on: float32 [ranks * count, 2 * k].

    ids and weights are [tokens, k], and places [experts] says where each expert is, rank after rank. A row has its
    experts' places on that rank, counted from 1, then their weights. Zeros stand for another rank's, and for padding.
    """
    chosen = pad_rows(torch.where(ids < 0, 0, places[ids.clamp(min=0)] + 1), first, count)
    each = len(places) // ranks
    local = chosen - each * torch.arange(ranks, device=ids.device)[:, None, None]
    own = (local > 0) & (local <= each)
    return torch.cat([local.where(own, 0).float(), pad_rows(weights, first, count).where(own, 0)], 2).flatten(0, 1)


@jit("tokens", "first", "count")
def _address_experts(
    ids: tl.tensor, weights: tl.tensor, places: tl.tensor, out: tl.tensor, tokens: tl.tensor, first: tl.tensor,
    count: tl.tensor, TOP_K: tl.constexpr, EACH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    pairs, rank = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    source, mask = pairs + first * TOP_K, pairs < count * TOP_K
    experts = tl.load(ids + source, mask=mask & (source < tokens * TOP_K), other=-1)
    local = tl.load(places + experts, mask=experts >= 0, other=-1) + 1 - rank * EACH
    own = (local > 0) & (local <= EACH)
    target = out + (rank.to(tl.int64) * count + pairs // TOP_K) * 2 * TOP_K + pairs % TOP_K
    tl.store(target, tl.where(own, local, 0).to(tl.float32), mask=mask)
    tl.store(target + TOP_K, tl.load(weights + source, mask=own, other=0.0), mask=mask)


@address_experts.implementation("triton", space=Space(BLOCK=(256, 1024)))
def _launch_address(
    ids: Tensor, weights: Tensor, places: Tensor, ranks: int, first: int, count: int, config: Config
) -> Tensor:
    tokens, top_k = ids.shape
    out = weights.new_empty(ranks * count, 2 * top_k)
    launch(
        _address_experts, (cdiv(count * top_k, config["BLOCK"]), ranks), ids, weights, places, out, tokens, first,
        count, TOP_K=top_k, EACH=len(places) // ranks, **config,
    )  # fmt: skip
    return out


def _append_samples(make: Inputs) -> Iterator[Sample]:
    small = (1100,) if make.long else (1, 9)
    for count in (256,) if make.full_size else small:
        rows = make.shuffled(count)
        rows[3::4] = -1
        yield Sample(f"{count} rows", (make.below(9, count) - 1, rows, make.below(7, count), make.below(9, count, 8)))


@op(
    samples=_append_samples,
    cost=lambda sampled, *_: Cost(4 * sampled.nbytes, 0),
    mutates=("tokens",),
    fake=lambda *_: None,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: next(_append_samples(make)),
)
def append_tokens(sampled: Tensor, rows: Tensor, lengths: Tensor, tokens: Tensor) -> None:
    """Store what another rank has sampled [count] in tokens [table rows, context], as `sample` does."""
    live = rows >= 0
    tokens[rows[live], lengths[rows[live]]] = sampled[live].clamp(min=0)


@jit("count")
def _append_tokens(
    sampled: tl.tensor, rows: tl.tensor, lengths: tl.tensor, tokens: tl.tensor, count: tl.tensor,
    tokens_stride: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(rows + places, mask=places < count, other=-1)
    drawn, length = tl.load(sampled + places, mask=own >= 0, other=0), tl.load(lengths + own, mask=own >= 0, other=0)
    tl.store(tokens + own * tokens_stride + length, tl.maximum(drawn, 0), mask=own >= 0)


@append_tokens.implementation("triton", space=Space(BLOCK=(256, 1024)))
def _launch_append(sampled: Tensor, rows: Tensor, lengths: Tensor, tokens: Tensor, config: Config) -> None:
    grid = (cdiv(len(rows), config["BLOCK"]),)
    launch(_append_tokens, grid, sampled, rows, lengths, tokens, len(rows), tokens.stride(0), **config)
