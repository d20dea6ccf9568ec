"""Low-rank adapters, added to a linear layer's product. Each token has its own adapter, or none.

Tokens come grouped by their adapter's slot, so a slot's weights are read once for a tile of its tokens. The grid
depends on the step's shape alone: a program finds its slot and rank on the device, and surplus programs exit.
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


def lora_sample(make: Inputs, tokens: int, inputs: int, widths: Sequence[int], ranks: list[list[int]]) -> Sample:
    slots, most = len(ranks), max(map(max, ranks))
    down, up = make.normal(slots, len(widths), most, inputs), make.normal(slots, most, sum(widths))
    if not make.hollow:
        down.mul_(inputs**-0.5), up.mul_(most**-0.5)
        for slot, own in enumerate(ranks):
            for part, columns in enumerate(up[slot].split(list(widths), 1)):
                down[slot, part, own[part] :] = columns[own[part] :] = torch.nan
    ids = make.shuffled(tokens)[:, None] % slots
    ids[3::8] = -1
    args = make.normal(tokens, inputs), make.normal(tokens, sum(widths)), down, up, make.ints(ranks)
    return Sample(f"{tokens}x{_family(*args).partition(' ')[2]}", (*args, *group_by_expert(ids, slots), list(widths)))


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield lora_sample(make, 32, 4096, (4096, 1024, 1024), [[16, 16, 16], [8, 0, 8]] * 2)
        yield lora_sample(make, 2048, 14336, (4096,), [[64], [16]] * 2)
    else:
        yield lora_sample(make, 1, 32, (48,), [[4], [2]])
        yield lora_sample(make, 9, 300, (70, 6, 20), [[3, 0, 5], [18, 7, 1], [0, 0, 0]])
        yield lora_sample(make, 37, 40, (136,), [[70]])


def _family(x: Tensor, out: Tensor, down: Tensor, *_: Any) -> str:
    slots, parts, rank, inputs = down.shape
    return f"{dtype_name(x.dtype)} {inputs}->{out.shape[1]} in {parts}, {slots} of rank {rank}"


def _cost(
    x: Tensor, out: Tensor, down: Tensor, up: Tensor, ranks: Tensor, order: Tensor, starts: Tensor, widths: Any
) -> Cost:
    counts, weights = starts.diff()[:-1].long(), (ranks * (ranks.new_tensor(widths) + x.shape[1])).sum(1)
    moved = counts.sum() * (x.shape[1] + 2 * out.shape[1]) + weights[counts > 0].sum()
    return Cost(int(moved) * x.element_size(), 2 * int((counts * weights).sum()))


def _realize(make: Inputs, x: Tensor, out: Tensor, down: Tensor, *more: Any) -> Sample:
    slots, parts, rank, inputs = down.shape
    return lora_sample(make, len(x), inputs, more[-1], [[rank] * parts] * slots)


@op(
    samples=_samples,
    cost=_cost,
    mutates=("out",),
    fake=lambda *_: None,
    key=lambda x, *args: Key.of(_family(x, *args), len(x)),
    realize=_realize,
)
def add_lora(
    x: Tensor, out: Tensor, down: Tensor, up: Tensor, ranks: Tensor, order: Tensor, starts: Tensor,
    widths: Sequence[int],
) -> None:  # fmt: skip
    """To out [tokens, outputs], add each token's x [tokens, inputs] times its slot's `down`, and then its `up`.

    The outputs are parts of these `widths`, each with matrices of its own: the first ranks[slot, part] rows of
    down [slots, parts, rank, inputs], and as many of its columns of up [slots, rank, outputs]. No other row is read.
    `order` and `starts` are from `group_by_expert`, with slots for experts. A token without a slot stays as it is.
    """
    for slot, (start, stop) in enumerate(pairwise(starts[:-1].tolist())):
        if start == stop:
            continue
        tokens = order[start:stop].long()
        own, sums = x.index_select(0, tokens).float(), out.index_select(0, tokens).float()
        for part, columns in enumerate(map(slice, accumulate(widths, initial=0), accumulate(widths))):
            if rank := int(ranks[slot, part]):
                narrow = (own @ down[slot, part, :rank].float().T).to(x.dtype)
                sums[:, columns] += narrow.float() @ up[slot, :rank, columns].float()
        out.index_copy_(0, tokens, sums.to(out.dtype))


@jit()
def _own_tokens(starts: tl.tensor, SLOTS: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_M: tl.constexpr) -> Any:
    """This program's slot, its tokens' places in `order`, and which of them exist. A surplus program has none."""
    tile, slots = tl.program_id(0), tl.arange(0, BLOCK_S)
    begins = tl.load(starts + slots, mask=slots < SLOTS, other=0)
    tiles = (tl.load(starts + slots + 1, mask=slots < SLOTS, other=0) - begins + BLOCK_M - 1) // BLOCK_M
    before = (tl.cumsum(tiles, 0) <= tile) & (slots < SLOTS)
    slot = tl.sum(before.to(tl.int32), 0)
    places = tl.load(starts + slot) + (tile - tl.sum(tl.where(before, tiles, 0), 0)) * BLOCK_M + tl.arange(0, BLOCK_M)
    return slot, places.to(tl.int64), places < tl.load(starts + slot + 1)


@jit()
def _lora_down(
    x: tl.tensor, down: tl.tensor, ranks: tl.tensor, order: tl.tensor, starts: tl.tensor, narrow: tl.tensor,
    INPUTS: tl.constexpr, BLOCK_K: tl.constexpr, SLOTS: tl.constexpr, PARTS: tl.constexpr, RANK: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    slot, places, live = _own_tokens(starts, SLOTS, BLOCK_S, BLOCK_M)
    part, first, split = tl.program_id(1) % PARTS, tl.program_id(1) // PARTS * BLOCK_R, tl.program_id(2)
    rank = tl.load(ranks + slot * PARTS + part, mask=slot < SLOTS, other=0)
    if first >= rank:
        return
    tokens, rows = tl.load(order + places, mask=live, other=0).to(tl.int64), first + tl.arange(0, BLOCK_R)
    source = down + ((slot.to(tl.int64) * PARTS + part) * RANK + rows[None, :]) * INPUTS
    acc = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
    for base in range(split * BLOCK_K, INPUTS, SPLITS * BLOCK_K):
        inputs = base + tl.arange(0, BLOCK_K)
        own = tl.load(
            x + tokens[:, None] * INPUTS + inputs[None, :], mask=live[:, None] & (inputs < INPUTS)[None, :], other=0.0
        )
        weights = tl.load(source + inputs[:, None], mask=(inputs < INPUTS)[:, None] & (rows < rank)[None, :], other=0.0)
        acc = tl.dot(own, weights, acc, input_precision="ieee")
    target = narrow + ((places[:, None] * PARTS + part) * SPLITS + split) * RANK + rows[None, :]
    tl.store(target, acc, mask=live[:, None] & (rows < RANK)[None, :])


@jit()
def _lora_up(
    narrow: tl.tensor, up: tl.tensor, ranks: tl.tensor, order: tl.tensor, starts: tl.tensor, out: tl.tensor,
    EDGES: tl.constexpr, BLOCK_N: tl.constexpr, SLOTS: tl.constexpr, PARTS: tl.constexpr, RANK: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    slot, places, live = _own_tokens(starts, SLOTS, BLOCK_S, BLOCK_M)
    # No tile of columns lies in two parts.
    tile, part, first, stop = tl.program_id(1), 0, 0, 0
    for i in tl.static_range(PARTS):
        part = tl.where(tile >= 0, i, part)
        first = tl.where(tile >= 0, EDGES[i] + tile * BLOCK_N, first)
        stop = tl.where(tile >= 0, EDGES[i + 1], stop)
        tile -= (EDGES[i + 1] - EDGES[i] + BLOCK_N - 1) // BLOCK_N
    rank = tl.load(ranks + slot * PARTS + part, mask=slot < SLOTS, other=0)
    if rank == 0:
        return
    tokens, columns = tl.load(order + places, mask=live, other=0).to(tl.int64), first + tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for base in range(0, rank, BLOCK_R):
        rows, own = base + tl.arange(0, BLOCK_R), tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
        for split in tl.static_range(SPLITS):
            source = narrow + ((places[:, None] * PARTS + part) * SPLITS + split) * RANK + rows[None, :]
            own += tl.load(source, mask=live[:, None] & (rows < RANK)[None, :], other=0.0)
        weights = tl.load(
            up + (slot.to(tl.int64) * RANK + rows[:, None]) * EDGES[PARTS] + columns[None, :],
            mask=(rows < rank)[:, None] & (columns < stop)[None, :], other=0.0,
        )  # fmt: skip
        acc = tl.dot(own.to(weights.dtype), weights, acc, input_precision="ieee")
    target, mask = out + tokens[:, None] * EDGES[PARTS] + columns[None, :], live[:, None] & (columns < stop)[None, :]
    tl.store(target, (tl.load(target, mask=mask, other=0.0) + acc).to(out.dtype.element_ty), mask=mask)


def _default(target: Target, x: Tensor, *_: Any) -> Config:
    """Few tokens make few tiles, so their inputs are split among more programs."""
    tokens, block = next_power_of_2(len(x)), 64 if x.dtype == torch.float32 and target.capability else 128
    splits = 1 if x.shape[1] <= 2 * block or tokens > 2048 else 4 if x.shape[1] < 2048 or tokens > 256 else 8
    block_m = 16 if tokens <= 256 or block == 64 else 64
    return {"BLOCK_M": block_m, "BLOCK_N": block, "BLOCK_K": block, "SPLITS": splits, "num_warps": 4}


_SPACE = Space(BLOCK_M=(16, 64), BLOCK_N=(64, 128, 256), BLOCK_K=(64, 128, 256), SPLITS=(1, 4, 8, 16), num_warps=(4, 8))


@add_lora.implementation(
    "triton", space=_SPACE, default=_default, invariant=lambda target, x, *_: _default(target, x[:1])
)
def _launch(
    x: Tensor, out: Tensor, down: Tensor, up: Tensor, ranks: Tensor, order: Tensor, starts: Tensor,
    widths: Sequence[int], config: Config,
) -> None:  # fmt: skip
    (slots, parts, rank, inputs), shared = down.shape, dict(config)
    block_k, block_n, block_r = shared.pop("BLOCK_K"), shared.pop("BLOCK_N"), 16 if rank <= 16 else 32
    shared |= {"SLOTS": slots, "PARTS": parts, "RANK": rank, "BLOCK_S": next_power_of_2(slots), "BLOCK_R": block_r}
    tiles, tables = min(len(x) // config["BLOCK_M"] + slots, len(x)), (ranks, order, starts)
    narrow = x.new_empty(len(x), parts, config["SPLITS"], rank, dtype=torch.float32)
    grid = tiles, parts * cdiv(rank, block_r), config["SPLITS"]
    launch(_lora_down, grid, x, down, *tables, narrow, INPUTS=inputs, BLOCK_K=block_k, **shared)
    columns, edges = sum(cdiv(width, block_n) for width in widths), tuple(accumulate(widths, initial=0))
    launch(_lora_up, (tiles, columns), narrow, up, *tables, out, EDGES=edges, BLOCK_N=block_n, num_stages=1, **shared)
