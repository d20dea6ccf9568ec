"""The ops around a collective: row padding, sharded embeddings, routing by rank, and storing another's samples."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.moe.grouping import random_routing
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op

_COPY_SPACE = Space(BLOCK=(1024, 2048, 4096), num_warps=(4, 8))


def _pad_samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        cases = [(250, 4096, 0, 256), (900, 2048, -300, 2048)]
    else:
        cases = [(5, 24, 0, 8), (5, 24, 4, 3), (3, 1100, -2, 9), (9, 16, 2, 4), (1, 16, 3, 1)]
    for num_rows, width, first, count in cases:
        yield Sample(f"{count} from {first} of {num_rows}x{width}", (make.normal(num_rows, width), first, count))


def _pad_cost(x: Tensor, first: int, count: int) -> Cost:
    rows_read = min(len(x), count)
    return Cost((rows_read + count) * x[0].nbytes, 0)


def _pad_key(x: Tensor, first: int, count: int) -> Key:
    return Key.of(f"{dtype_name(x.dtype)} {x.shape[1]}", count)


@op(samples=_pad_samples, cost=_pad_cost, key=_pad_key)
def pad_rows(x: Tensor, first: int, count: int) -> Tensor:
    """Return `count` rows of x [rows, width] from row `first` on. Rows before its start or past its end are zeros.

    This one op pads a rank's tokens, places them among all ranks' tokens, takes them out again, and drops padding.
    """
    rows = torch.arange(first, first + count, device=x.device)
    is_inside = (rows >= 0) & (rows < x.shape[0])
    return torch.where(is_inside[:, None], x[rows.clamp(0, x.shape[0] - 1)], 0)


@jit("num_rows", "first", "count")
def _pad_rows(
    x: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copy BLOCK elements of the flattened output."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    source_offsets = offsets + first.to(tl.int64) * WIDTH
    in_output = offsets < count.to(tl.int64) * WIDTH
    in_source = in_output & (source_offsets >= 0) & (source_offsets < num_rows.to(tl.int64) * WIDTH)
    values = tl.load(x + source_offsets, mask=in_source, other=0.0)
    tl.store(out + offsets, values, mask=in_output)


@pad_rows.implementation("triton", space=_COPY_SPACE)
def _launch_pad(x: Tensor, first: int, count: int, config: Config) -> Tensor:
    out = x.new_empty(count, x.shape[1])
    grid = (cdiv(out.numel(), config["BLOCK"]),)
    launch(_pad_rows, grid, x.contiguous(), out, len(x), first, count, WIDTH=x.shape[1], **config)
    return out


def _shard_sample(make: Inputs, num_tokens: int, width: int, has_supplied: bool) -> Sample:
    """Return a sample whose ids lie before, within and after a shard of 20 rows, and of which some are negative."""
    table = make.normal(20, width)
    ids = make.below(70, num_tokens) - 10
    supplied = make.normal(num_tokens, width) if has_supplied else None
    suffix = " supplied" if has_supplied else ""
    return Sample(f"{num_tokens}x{width}{suffix}", (table, ids, supplied, 16))


def _shard_samples(make: Inputs) -> Iterator[Sample]:
    sizes = [(256, 4096)] if make.full_size else [(1, 16), (19, 1100)]
    for num_tokens, width in sizes:
        yield _shard_sample(make, num_tokens, width, has_supplied=False)
        yield _shard_sample(make, num_tokens, width, has_supplied=True)


def _shard_cost(table: Tensor, ids: Tensor, supplied: Tensor | None, first: int) -> Cost:
    return Cost(2 * len(ids) * table[0].nbytes, 0)


def _shard_key(table: Tensor, ids: Tensor, supplied: Tensor | None, first: int) -> Key:
    return Key.of(f"{dtype_name(table.dtype)} {table.shape[1]}", len(ids))


def _realize_shard(make: Inputs, table: Tensor, ids: Tensor, supplied: Tensor | None, first: int) -> Sample:
    return _shard_sample(make, len(ids), table.shape[1], supplied is not None)


@op(samples=_shard_samples, cost=_shard_cost, key=_shard_key, realize=_realize_shard)
def gather_shard(table: Tensor, ids: Tensor, supplied: Tensor | None, first: int) -> Tensor:
    """Look up ids [tokens] in one rank's shard of an embedding table, as `gather_rows` does in a whole one.

    table [rows, width] has the rows of the ids from `first` on, and any other id gets zeros. With supplied
    [tokens, width], a negative id takes its row of that.
    """
    rows = ids - first
    is_local = (rows >= 0) & (rows < len(table))
    embeddings = torch.where(is_local[:, None], table[rows.clamp(0, len(table) - 1)], 0)
    if supplied is None:
        return embeddings
    return torch.where(ids[:, None] < 0, supplied, embeddings)


@jit("num_tokens", "first")
def _gather_shard(
    table: tl.tensor,
    ids: tl.tensor,
    supplied: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    first: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """Fill a tile of BLOCK_R tokens by BLOCK_W columns."""
    tokens = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    columns = tl.program_id(1) * BLOCK_W + tl.arange(0, BLOCK_W)[None, :]
    token_ids = tl.load(ids + tokens, mask=tokens < num_tokens, other=0)
    in_output = (tokens < num_tokens) & (columns < WIDTH)
    rows = (token_ids - first).to(tl.int64)
    offsets = tokens.to(tl.int64) * WIDTH + columns
    values = tl.load(table + rows * WIDTH + columns, mask=in_output & (rows >= 0) & (rows < ROWS), other=0.0)
    if supplied is not None:
        is_supplied = token_ids < 0
        supplied_values = tl.load(supplied + offsets, mask=in_output & is_supplied, other=0.0)
        values = tl.where(is_supplied, supplied_values, values)
    tl.store(out + offsets, values, mask=in_output)


@gather_shard.implementation("triton", space=_COPY_SPACE)
def _launch_shard(table: Tensor, ids: Tensor, supplied: Tensor | None, first: int, config: Config) -> Tensor:
    num_rows, width = table.shape
    out = table.new_empty(len(ids), width)
    block_w = min(next_power_of_2(width), config["BLOCK"])
    block_r = config["BLOCK"] // block_w
    grid = (cdiv(len(ids), block_r), cdiv(width, block_w))
    sizes = {"ROWS": num_rows, "WIDTH": width, "BLOCK_R": block_r, "BLOCK_W": block_w}
    launch(_gather_shard, grid, table, ids, supplied, out, len(ids), first, **sizes, num_warps=config["num_warps"])
    return out


def _address_sample(make: Inputs, num_tokens: int, num_experts: int, top_k: int, num_ranks: int) -> Sample:
    """Return a sample that starts at the second token, so that its last row is padding."""
    ids = random_routing(make, num_tokens, num_experts, top_k)
    weights = make.normal(num_tokens, top_k, dtype=torch.float32)
    places = make.shuffled(num_experts)
    name = f"{num_tokens}x{top_k} of {num_experts} on {num_ranks}"
    return Sample(name, (ids, weights, places, num_ranks, 1, num_tokens))


def _address_samples(make: Inputs) -> Iterator[Sample]:
    cases = [(256, 128, 8, 8)] if make.full_size else [(2, 4, 2, 1), (37, 6, 3, 3)]
    for num_tokens, num_experts, top_k, num_ranks in cases:
        yield _address_sample(make, num_tokens, num_experts, top_k, num_ranks)


def _address_cost(ids: Tensor, weights: Tensor, places: Tensor, ranks: int, first: int, count: int) -> Cost:
    # An id and a weight of 4 bytes each are read once, and written for every rank.
    return Cost(8 * (1 + ranks) * count * ids.shape[1], 0)


def _address_key(ids: Tensor, weights: Tensor, places: Tensor, ranks: int, first: int, count: int) -> Key:
    return Key.of(f"{ids.shape[1]} of {len(places)} on {ranks}", count)


def _realize_address(
    make: Inputs, ids: Tensor, weights: Tensor, places: Tensor, ranks: int, first: int, count: int
) -> Sample:
    return _address_sample(make, count, len(places), ids.shape[1], ranks)


@op(samples=_address_samples, cost=_address_cost, key=_address_key, realize=_realize_address)
def address_experts(ids: Tensor, weights: Tensor, places: Tensor, ranks: int, first: int, count: int) -> Tensor:
    """Split the routing of `count` tokens, from token `first` on, by the rank that holds each expert.

    ids and weights are [tokens, k]. places [experts] has each expert's index among all ranks' experts, rank after rank.

    Returns float32 [ranks * count, 2 * k], with a row for each rank and token. A row has the indices of the token's
    experts on that rank, counted from 1, and then their weights. Zeros stand for another rank's expert or for padding.
    """
    chosen_places = torch.where(ids < 0, 0, places[ids.clamp(min=0)] + 1)
    experts_per_rank = len(places) // ranks
    rank_starts = experts_per_rank * torch.arange(ranks, device=ids.device)
    local_ids = pad_rows(chosen_places, first, count) - rank_starts[:, None, None]  # [ranks, count, k]
    is_local = (local_ids > 0) & (local_ids <= experts_per_rank)
    local_weights = pad_rows(weights, first, count).where(is_local, 0)
    return torch.cat([local_ids.where(is_local, 0).float(), local_weights], 2).flatten(0, 1)


@jit("num_tokens", "first", "count")
def _address_experts(
    ids: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    TOP_K: tl.constexpr,
    EXPERTS_PER_RANK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Address BLOCK pairs of a token and one of its experts to one rank."""
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rank = tl.program_id(1)
    source_pairs = pairs + first * TOP_K
    in_output = pairs < count * TOP_K
    expert_ids = tl.load(ids + source_pairs, mask=in_output & (source_pairs < num_tokens * TOP_K), other=-1)
    local_ids = tl.load(places + expert_ids, mask=expert_ids >= 0, other=-1) + 1 - rank * EXPERTS_PER_RANK
    is_local = (local_ids > 0) & (local_ids <= EXPERTS_PER_RANK)
    out_rows = rank.to(tl.int64) * count + pairs // TOP_K
    out_ids = out + out_rows * 2 * TOP_K + pairs % TOP_K
    tl.store(out_ids, tl.where(is_local, local_ids, 0).to(tl.float32), mask=in_output)
    tl.store(out_ids + TOP_K, tl.load(weights + source_pairs, mask=is_local, other=0.0), mask=in_output)


@address_experts.implementation("triton", space=Space(BLOCK=(256, 1024)))
def _launch_address(
    ids: Tensor, weights: Tensor, places: Tensor, ranks: int, first: int, count: int, config: Config
) -> Tensor:
    num_tokens, top_k = ids.shape
    out = weights.new_empty(ranks * count, 2 * top_k)
    grid = (cdiv(count * top_k, config["BLOCK"]), ranks)
    sizes = {"TOP_K": top_k, "EXPERTS_PER_RANK": len(places) // ranks}
    launch(_address_experts, grid, ids, weights, places, out, num_tokens, first, count, **sizes, **config)
    return out


def _append_samples(make: Inputs) -> Iterator[Sample]:
    """Yield samples in which every fourth entry is padding."""
    counts = [1100] if make.long else [1, 9]
    if make.full_size:
        counts = [256]
    for count in counts:
        rows = make.shuffled(count)
        rows[3::4] = -1
        sampled = make.below(9, count) - 1
        lengths = make.below(7, count)
        tokens = make.below(9, count, 8)
        yield Sample(f"{count} rows", (sampled, rows, lengths, tokens))


@op(
    samples=_append_samples,
    cost=lambda sampled, *_: Cost(4 * sampled.nbytes, 0),
    mutates=("tokens",),
    fake=lambda *_: None,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: next(_append_samples(make)),
)
def append_tokens(sampled: Tensor, rows: Tensor, lengths: Tensor, tokens: Tensor) -> None:
    """Store the tokens that another rank has sampled at the ends of their table rows, as the op `sample` does.

    sampled and rows are [count], and a negative row is padding. lengths is [table rows], and tokens
    [table rows, context].
    """
    is_live = rows >= 0
    live_rows = rows[is_live]
    tokens[live_rows, lengths[live_rows]] = sampled[is_live].clamp(min=0)


@jit("count")
def _append_tokens(
    sampled: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    tokens_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Store the tokens of BLOCK entries."""
    entries = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    table_rows = tl.load(rows + entries, mask=entries < count, other=-1)
    is_live = table_rows >= 0
    token_ids = tl.load(sampled + entries, mask=is_live, other=0)
    positions = tl.load(lengths + table_rows, mask=is_live, other=0)
    tl.store(tokens + table_rows * tokens_stride + positions, tl.maximum(token_ids, 0), mask=is_live)


@append_tokens.implementation("triton", space=Space(BLOCK=(256, 1024)))
def _launch_append(sampled: Tensor, rows: Tensor, lengths: Tensor, tokens: Tensor, config: Config) -> None:
    grid = (cdiv(len(rows), config["BLOCK"]),)
    launch(_append_tokens, grid, sampled, rows, lengths, tokens, len(rows), tokens.stride(0), **config)
