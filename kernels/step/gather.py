"""Row gather, for embeddings, rotary angles and the hidden states that need logits.

out = table[index]
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op


def _samples(make: Inputs) -> Iterator[Sample]:
    shapes = [(256, 4096), (2048, 128)] if make.full_size else [(1, 16), (9, 1100)]
    for count, width in shapes:
        yield Sample(f"{count}x{width}", (make.normal(50, width), make.below(50, count), None))

        table = make.normal(50, width)
        partly_negative_index = make.below(50, count) - 20
        yield Sample(f"{count}x{width} supplied", (table, partly_negative_index, make.normal(count, width)))


def _cost(table: Tensor, index: Tensor, supplied: Tensor | None) -> Cost:
    return Cost(2 * len(index) * table[0].nbytes, 0)


def _key(table: Tensor, index: Tensor, supplied: Tensor | None) -> Key:
    suffix = "" if supplied is None else " supplied"
    return Key.of(f"{dtype_name(table.dtype)} {table.shape[1]}{suffix}", len(index))


def _realize(make: Inputs, table: Tensor, index: Tensor, supplied: Tensor | None) -> Sample:
    num_rows = min(len(table), 8192)
    width = table.shape[1]
    supplied = None if supplied is None else make.normal(len(index), width)
    table = make.normal(num_rows, width, dtype=table.dtype)
    return Sample("traced", (table, make.below(num_rows, len(index)), supplied))


@op(samples=_samples, cost=_cost, key=_key, realize=_realize)
def gather_rows(table: Tensor, index: Tensor, supplied: Tensor | None) -> Tensor:
    """Return the rows `index` [count] of table [rows, width].

    With supplied [count, width], such as media features, a position whose index is negative gets its row from there.
    """
    if supplied is None:
        return table.index_select(0, index)
    return torch.where(index[:, None] < 0, supplied, table.index_select(0, index.clamp(min=0)))


@jit("count")
def _gather_rows(
    table: tl.tensor, index: tl.tensor, supplied: tl.tensor, out: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:  # fmt: skip
    """One program writes a tile of BLOCK_R rows and BLOCK_W columns of the output."""
    out_rows = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    columns = tl.program_id(1) * BLOCK_W + tl.arange(0, BLOCK_W)[None, :]
    table_rows = tl.load(index + out_rows, mask=out_rows < count, other=0)
    mask = (out_rows < count) & (columns < WIDTH)
    out_offsets = out_rows.to(tl.int64) * WIDTH + columns
    values = tl.load(table + table_rows.to(tl.int64) * WIDTH + columns, mask=mask & (table_rows >= 0), other=0.0)
    if supplied is not None:
        is_supplied = table_rows < 0
        supplied_values = tl.load(supplied + out_offsets, mask=mask & is_supplied, other=0.0)
        values = tl.where(is_supplied, supplied_values, values)
    tl.store(out + out_offsets, values, mask=mask)


@gather_rows.implementation("triton", space=Space(BLOCK=(1024, 2048, 4096), num_warps=(4, 8)))
def _launch(table: Tensor, index: Tensor, supplied: Tensor | None, config: Config) -> Tensor:
    """Launch the kernel with tiles of BLOCK elements, so that narrow rows share a program."""
    count = len(index)
    width = table.shape[1]
    out = table.new_empty(count, width)
    block_w = min(next_power_of_2(width), config["BLOCK"])
    block_r = config["BLOCK"] // block_w
    grid = (cdiv(count, block_r), cdiv(width, block_w))
    launch(
        _gather_rows, grid, table, index, supplied, out, count,
        WIDTH=width, BLOCK_R=block_r, BLOCK_W=block_w, num_warps=config["num_warps"],
    )  # fmt: skip
    return out
