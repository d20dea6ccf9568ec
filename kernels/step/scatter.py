"""Row scatter: media features into a step's input buffers, and an encoder's keys and values into their pages.

target[index] = source
"""

from collections.abc import Iterator

from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Sample, Space, op


def _sample(make: Inputs, count: int, width: int) -> Sample:
    source = make.normal(count, width)
    index = make.shuffled(count + 7)[:count]
    target = make.normal(count + 7, width)
    return Sample(f"{count}x{width}", (source, index, target))


def _samples(make: Inputs) -> Iterator[Sample]:
    shapes = [(1024, 3584), (1500, 384)] if make.full_size else [(1, 16), (9, 1100)]
    for count, width in shapes:
        yield _sample(make, count, width)


@op(
    samples=_samples,
    cost=lambda source, *_: Cost(2 * source.nbytes, 0),
    mutates=("target",),
    realize=lambda make, source, *_: _sample(make, *source.shape),
)
def scatter_rows(source: Tensor, index: Tensor, target: Tensor) -> None:
    """Write source [count, width] to the rows `index` [count] of target [rows, width]. No row may come twice."""
    target.index_put_((index,), source)


@jit("count")
def _scatter_rows(
    source: tl.tensor, index: tl.tensor, target: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:  # fmt: skip
    """One program copies a tile of BLOCK_R rows and BLOCK_W columns of the source."""
    source_rows = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    columns = tl.program_id(1) * BLOCK_W + tl.arange(0, BLOCK_W)[None, :]
    target_rows = tl.load(index + source_rows, mask=source_rows < count, other=0)
    mask = (source_rows < count) & (columns < WIDTH)
    values = tl.load(source + source_rows.to(tl.int64) * WIDTH + columns, mask=mask)
    tl.store(target + target_rows.to(tl.int64) * WIDTH + columns, values, mask=mask)


@scatter_rows.implementation("triton", space=Space(BLOCK=(1024, 2048, 4096), num_warps=(4, 8)))
def _launch(source: Tensor, index: Tensor, target: Tensor, config: Config) -> None:
    """Launch the kernel with tiles of BLOCK elements, so that narrow rows share a program."""
    count, width = source.shape
    block_w = min(next_power_of_2(width), config["BLOCK"])
    block_r = config["BLOCK"] // block_w
    grid = (cdiv(count, block_r), cdiv(width, block_w))
    launch(
        _scatter_rows, grid, source, index, target, count,
        WIDTH=width, BLOCK_R=block_r, BLOCK_W=block_w, num_warps=config["num_warps"],
    )  # fmt: skip
