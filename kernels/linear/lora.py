"""The op `add_lora`, which adds low-rank adapters to a product. Each row has its own adapter, or none.

A row is a token, or for a mixture of experts a (token, expert) pair. Rows come grouped by slot, so a slot's weights
are read once for a whole tile of its rows. The grid depends only on the step's shape, which lets a graph hold it: each
program finds its slot and rank on the device, and surplus programs exit.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.moe.grouping import group_by_expert
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target


def lora_sample(
    make: Inputs,
    num_tokens: int,
    num_inputs: int,
    widths: Sequence[int],
    ranks: list[list[int]],
    rows_per_token: int = 1,
) -> Sample:
    """Return arguments for `add_lora`, given each slot's rank for each part. Weights that must not be read are NaN."""
    num_slots = len(ranks)
    max_rank = max(map(max, ranks))
    down = make.normal(num_slots, len(widths), max_rank, num_inputs)
    up = make.normal(num_slots, max_rank, sum(widths))
    if not make.shapes_only:
        down.mul_(num_inputs**-0.5)
        up.mul_(max_rank**-0.5)
        for slot, part_ranks in enumerate(ranks):
            part_ups = up[slot].split(list(widths), 1)
            for part, rank in enumerate(part_ranks):
                down[slot, part, rank:] = torch.nan
                part_ups[part][rank:] = torch.nan

    num_rows = num_tokens * rows_per_token
    slot_ids = make.shuffled(num_rows)[:, None] % num_slots
    slot_ids[3::8] = -1
    x = make.normal(num_tokens, num_inputs)
    out = make.normal(num_rows, sum(widths))
    order, starts = group_by_expert(slot_ids, num_slots)
    sizes = _family(x, out, down).partition(" ")[2]
    return Sample(f"{num_tokens}x{sizes}", (x, out, down, up, make.ints(ranks), order, starts, list(widths)))


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield lora_sample(make, 32, 4096, (4096, 1024, 1024), [[16, 16, 16], [8, 0, 8]] * 2)
        yield lora_sample(make, 2048, 14336, (4096,), [[64], [16]] * 2)
    else:
        yield lora_sample(make, 1, 32, (48,), [[4], [2]])
        yield lora_sample(make, 9, 300, (70, 6, 20), [[3, 0, 5], [18, 7, 1], [0, 0, 0]])
        yield lora_sample(make, 37, 40, (136,), [[70]])
        yield lora_sample(make, 3, 24, (8, 8), [[2, 2], [0, 0], [4, 3]], rows_per_token=3)


def _family(x: Tensor, out: Tensor, down: Tensor) -> str:
    """Return the tuning family: all sizes but the number of tokens."""
    num_slots, num_parts, max_rank, num_inputs = down.shape
    family = f"{dtype_name(x.dtype)} {num_inputs}->{out.shape[1]} in {num_parts}, {num_slots} of rank {max_rank}"
    rows_per_token = len(out) // len(x)
    return family if rows_per_token == 1 else f"{family}, {rows_per_token} rows a token"


def _cost(
    x: Tensor, out: Tensor, down: Tensor, up: Tensor, ranks: Tensor, order: Tensor, starts: Tensor, widths: Any
) -> Cost:
    rows_by_slot = starts.diff()[:-1].long()
    weights_by_slot = (ranks * (ranks.new_tensor(widths) + x.shape[1])).sum(1)
    activations_moved = rows_by_slot.sum() * (x.shape[1] + 2 * out.shape[1])
    weights_read = weights_by_slot[rows_by_slot > 0].sum()
    flops = 2 * int((rows_by_slot * weights_by_slot).sum())
    return Cost(int(activations_moved + weights_read) * x.element_size(), flops)


def _realize(make: Inputs, x: Tensor, out: Tensor, down: Tensor, *others: Any) -> Sample:
    num_slots, num_parts, max_rank, num_inputs = down.shape
    widths = others[-1]
    return lora_sample(make, len(x), num_inputs, widths, [[max_rank] * num_parts] * num_slots, len(out) // len(x))


@op(
    samples=_samples,
    cost=_cost,
    mutates=("out",),
    fake=lambda *_: None,
    key=lambda x, out, down, *_: Key.of(_family(x, out, down), len(x)),
    realize=_realize,
)
def add_lora(
    x: Tensor,
    out: Tensor,
    down: Tensor,
    up: Tensor,
    ranks: Tensor,
    order: Tensor,
    starts: Tensor,
    widths: Sequence[int],
) -> None:
    """Add to each row of `out` its input times its slot's `down` matrix, and then times its `up` matrix.

    x is [tokens, inputs] and out is [tokens * k, outputs]: the k consecutive rows of a token share its input.
    `order` and `starts` come from `group_by_expert` over the rows, with slots in the place of experts. A row without a
    slot stays as it is.

    The outputs are parts of these `widths`, as in a fused QKV product, and each part has its own matrices. They are
    the first ranks[slot, part] rows of down [slots, parts, max rank, inputs], and as many rows of the part's columns
    of up [slots, max rank, outputs]. No other row of either is read.
    """
    rows_per_token = len(out) // len(x)
    part_columns = [slice(*edges) for edges in pairwise(accumulate(widths, initial=0))]
    for slot, (start, stop) in enumerate(pairwise(starts[:-1].tolist())):
        if start == stop:
            continue
        rows = order[start:stop].long()
        inputs = x.index_select(0, rows // rows_per_token).float()
        sums = out.index_select(0, rows).float()
        for part, columns in enumerate(part_columns):
            rank = int(ranks[slot, part])
            if rank:
                low_rank = (inputs @ down[slot, part, :rank].float().T).to(x.dtype)
                sums[:, columns] += low_rank.float() @ up[slot, :rank, columns].float()
        out.index_copy_(0, rows, sums.to(out.dtype))


@jit()
def _find_tile(starts: tl.tensor, SLOTS: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_M: tl.constexpr) -> Any:
    """Return this program's slot, the places of its rows in `order`, and which of those places it has.

    Each slot's rows are cut into tiles of BLOCK_M. A surplus program gets the slot SLOTS.
    """
    tile = tl.program_id(0)
    slots = tl.arange(0, BLOCK_S)
    begins = tl.load(starts + slots, mask=slots < SLOTS, other=0)
    ends = tl.load(starts + slots + 1, mask=slots < SLOTS, other=0)
    num_tiles = (ends - begins + BLOCK_M - 1) // BLOCK_M
    is_earlier = (tl.cumsum(num_tiles, 0) <= tile) & (slots < SLOTS)
    slot = tl.sum(is_earlier.to(tl.int32), 0)
    tile_in_slot = tile - tl.sum(tl.where(is_earlier, num_tiles, 0), 0)
    places = tl.load(starts + slot) + tile_in_slot * BLOCK_M + tl.arange(0, BLOCK_M)
    return slot, places.to(tl.int64), places < tl.load(starts + slot + 1)


@jit()
def _lora_down(
    x: tl.tensor,
    down: tl.tensor,
    ranks: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    low_rank: tl.tensor,
    INPUTS: tl.constexpr,
    ROWS_PER_TOKEN: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLOTS: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    """Multiply a tile of rows by BLOCK_R rows of one part's `down`, over one of SPLITS shares of the inputs.

    low_rank is [rows, PARTS, SPLITS, RANK], with the rows in the grouped order.
    """
    slot, places, is_live = _find_tile(starts, SLOTS, BLOCK_S, BLOCK_M)
    part = tl.program_id(1) % PARTS
    first_rank = tl.program_id(1) // PARTS * BLOCK_R
    split = tl.program_id(2)
    rank = tl.load(ranks + slot * PARTS + part, mask=slot < SLOTS, other=0)
    if first_rank >= rank:
        return

    tokens = (tl.load(order + places, mask=is_live, other=0) // ROWS_PER_TOKEN).to(tl.int64)
    rank_ids = first_rank + tl.arange(0, BLOCK_R)
    down_rows = down + ((slot.to(tl.int64) * PARTS + part) * RANK + rank_ids[None, :]) * INPUTS
    acc = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
    for first_input in range(split * BLOCK_K, INPUTS, SPLITS * BLOCK_K):
        input_ids = first_input + tl.arange(0, BLOCK_K)
        x_mask = is_live[:, None] & (input_ids < INPUTS)[None, :]
        x_tile = tl.load(x + tokens[:, None] * INPUTS + input_ids[None, :], mask=x_mask, other=0.0)
        down_mask = (input_ids < INPUTS)[:, None] & (rank_ids < rank)[None, :]
        down_tile = tl.load(down_rows + input_ids[:, None], mask=down_mask, other=0.0)
        acc = tl.dot(x_tile, down_tile, acc, input_precision="ieee")
    target = low_rank + ((places[:, None] * PARTS + part) * SPLITS + split) * RANK + rank_ids[None, :]
    tl.store(target, acc, mask=is_live[:, None] & (rank_ids < RANK)[None, :])


@jit()
def _lora_up(
    low_rank: tl.tensor,
    up: tl.tensor,
    ranks: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    EDGES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SLOTS: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    """Sum the splits of a tile of `low_rank`, multiply them by BLOCK_N columns of `up`, and add the result to `out`.

    EDGES has the first column of each part, and then the number of outputs.
    """
    slot, places, is_live = _find_tile(starts, SLOTS, BLOCK_S, BLOCK_M)

    # Each part's columns are tiled apart, so that no tile lies in two parts.
    column_tile = tl.program_id(1)
    part = 0
    first_column = 0
    part_end = 0
    for i in tl.static_range(PARTS):
        part = tl.where(column_tile >= 0, i, part)
        first_column = tl.where(column_tile >= 0, EDGES[i] + column_tile * BLOCK_N, first_column)
        part_end = tl.where(column_tile >= 0, EDGES[i + 1], part_end)
        column_tile -= (EDGES[i + 1] - EDGES[i] + BLOCK_N - 1) // BLOCK_N
    rank = tl.load(ranks + slot * PARTS + part, mask=slot < SLOTS, other=0)
    if rank == 0:
        return

    rows = tl.load(order + places, mask=is_live, other=0).to(tl.int64)
    columns = first_column + tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first_rank in range(0, rank, BLOCK_R):
        rank_ids = first_rank + tl.arange(0, BLOCK_R)
        summed = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
        for split in tl.static_range(SPLITS):
            source = low_rank + ((places[:, None] * PARTS + part) * SPLITS + split) * RANK + rank_ids[None, :]
            summed += tl.load(source, mask=is_live[:, None] & (rank_ids < RANK)[None, :], other=0.0)
        up_rows = up + (slot.to(tl.int64) * RANK + rank_ids[:, None]) * EDGES[PARTS]
        up_mask = (rank_ids < rank)[:, None] & (columns < part_end)[None, :]
        up_tile = tl.load(up_rows + columns[None, :], mask=up_mask, other=0.0)
        acc = tl.dot(summed.to(up_tile.dtype), up_tile, acc, input_precision="ieee")

    target = out + rows[:, None] * EDGES[PARTS] + columns[None, :]
    mask = is_live[:, None] & (columns < part_end)[None, :]
    total = tl.load(target, mask=mask, other=0.0) + acc
    tl.store(target, total.to(out.dtype.element_ty), mask=mask)


def _config_for(target: Target, x: Tensor, num_tokens: int) -> Config:
    """Return the configuration for so many tokens. Few tokens make few tiles, so more programs split their inputs."""
    size_class = next_power_of_2(num_tokens)
    num_inputs = x.shape[1]
    block = 64 if x.dtype == torch.float32 and target.capability else 128
    if num_inputs <= 2 * block or size_class > 2048:
        splits = 1
    elif num_inputs < 2048 or size_class > 256:
        splits = 4
    else:
        splits = 8
    block_m = 16 if size_class <= 256 or block == 64 else 64
    return {"BLOCK_M": block_m, "BLOCK_N": block, "BLOCK_K": block, "SPLITS": splits, "num_warps": 4}


_SPACE = Space(BLOCK_M=(16, 64), BLOCK_N=(64, 128, 256), BLOCK_K=(64, 128, 256), SPLITS=(1, 4, 8, 16), num_warps=(4, 8))


@add_lora.implementation(
    "triton",
    space=_SPACE,
    default=lambda target, x, *_: _config_for(target, x, len(x)),
    invariant=lambda target, x, *_: _config_for(target, x, 1),
)
def _launch(
    x: Tensor,
    out: Tensor,
    down: Tensor,
    up: Tensor,
    ranks: Tensor,
    order: Tensor,
    starts: Tensor,
    widths: Sequence[int],
    config: Config,
) -> None:
    """Launch the down projection into a float32 scratch tensor, and then the up projection."""
    num_slots, num_parts, max_rank, num_inputs = down.shape
    num_rows = len(out)
    shared = dict(config)
    block_k = shared.pop("BLOCK_K")
    block_n = shared.pop("BLOCK_N")
    block_r = 16 if max_rank <= 16 else 32
    shared |= {
        "SLOTS": num_slots,
        "PARTS": num_parts,
        "RANK": max_rank,
        "BLOCK_S": next_power_of_2(num_slots),
        "BLOCK_R": block_r,
    }
    # Each slot may end in a partial tile, and no tile is empty.
    max_tiles = min(num_rows // config["BLOCK_M"] + num_slots, num_rows)
    low_rank = x.new_empty(num_rows, num_parts, config["SPLITS"], max_rank, dtype=torch.float32)

    down_grid = (max_tiles, num_parts * cdiv(max_rank, block_r), config["SPLITS"])
    down_constants = {"INPUTS": num_inputs, "ROWS_PER_TOKEN": num_rows // len(x), "BLOCK_K": block_k}
    launch(_lora_down, down_grid, x, down, ranks, order, starts, low_rank, **down_constants, **shared)

    up_grid = (max_tiles, sum(cdiv(width, block_n) for width in widths))
    up_constants = {"EDGES": tuple(accumulate(widths, initial=0)), "BLOCK_N": block_n, "num_stages": 1}
    launch(_lora_up, up_grid, low_rank, up, ranks, order, starts, out, **up_constants, **shared)
