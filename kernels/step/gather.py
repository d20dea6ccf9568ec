"""Row gather: embeddings, rotary angles and the hidden states that need logits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op


def _samples(make: Inputs) -> Iterator[Sample]:
    for count, width in [(256, 4096), (2048, 128)] if make.full_size else [(1, 16), (9, 1100)]:
        yield Sample(f"{count}x{width}", (make.normal(50, width), make.below(50, count), None))
        args = make.normal(50, width), make.below(50, count) - 20, make.normal(count, width)
        yield Sample(f"{count}x{width} supplied", args)


def _cost(table: Tensor, index: Tensor, supplied: Tensor | None) -> Cost:
    return Cost(2 * len(index) * table[0].nbytes, 0)


def _key(table: Tensor, index: Tensor, supplied: Tensor | None) -> Key:
    return Key.of(f"{dtype_name(table.dtype)} {table.shape[1]}{' supplied' * (supplied is not None)}", len(index))


def _realize(make: Inputs, table: Tensor, index: Tensor, supplied: Tensor | None) -> Sample:
    rows, width = min(len(table), 8192), table.shape[1]
    supplied = None if supplied is None else make.normal(len(index), width)
    return Sample("traced", (make.normal(rows, width, dtype=table.dtype), make.below(rows, len(index)), supplied))


@op(samples=_samples, cost=_cost, key=_key, realize=_realize)
def gather_rows(table: Tensor, index: Tensor, supplied: Tensor | None) -> Tensor:
    """Rows `index` [count] of table [rows, width]. With supplied [count, width], a negative index takes its row."""
    if supplied is None:
        return table.index_select(0, index)
    return torch.where(index[:, None] < 0, supplied, table.index_select(0, index.clamp(min=0)))


@jit("count")
def _gather_rows(
    table: tl.tensor, index: tl.tensor, supplied: tl.tensor, out: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    columns = tl.program_id(1) * BLOCK_W + tl.arange(0, BLOCK_W)[None, :]
    rows = tl.load(index + places, mask=places < count, other=0)
    mask = (places < count) & (columns < WIDTH)
    offsets = places.to(tl.int64) * WIDTH + columns
    values = tl.load(table + rows.to(tl.int64) * WIDTH + columns, mask=mask & (rows >= 0), other=0.0)
    if supplied is not None:
        values = tl.where(rows < 0, tl.load(supplied + offsets, mask=mask & (rows < 0), other=0.0), values)
    tl.store(out + offsets, values, mask=mask)


@gather_rows.implementation("triton", space=Space(BLOCK=(1024, 2048, 4096), num_warps=(4, 8)))
def _launch(table: Tensor, index: Tensor, supplied: Tensor | None, config: Config) -> Tensor:
    count, width = len(index), table.shape[1]
    out = table.new_empty(count, width)
    block_w = min(next_power_of_2(width), config["BLOCK"])
    block_r = config["BLOCK"] // block_w
    launch(
        _gather_rows, (cdiv(count, block_r), cdiv(width, block_w)), table, index, supplied, out, count,
        WIDTH=width, BLOCK_R=block_r, BLOCK_W=block_w, num_warps=config["num_warps"],
    )  # fmt: skip
    return out
