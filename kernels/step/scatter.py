"""Row scatter: media features into a step's input buffers, and an encoder's keys and values into their pages."""

from collections.abc import Iterator

from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Sample, Space, op


def _sample(make: Inputs, count: int, width: int) -> Sample:
    args = make.normal(count, width), make.shuffled(count + 7)[:count], make.normal(count + 7, width)
    return Sample(f"{count}x{width}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    for count, width in [(1024, 3584), (1500, 384)] if make.full_size else [(1, 16), (9, 1100)]:
        yield _sample(make, count, width)


@op(
    samples=_samples,
    cost=lambda source, *_: Cost(2 * source.nbytes, 0),
    mutates=("target",),
    realize=lambda make, source, *_: _sample(make, *source.shape),
)
def scatter_rows(source: Tensor, index: Tensor, target: Tensor) -> None:
    """Write source [count, width] to the rows `index` [count] of target [rows, width]. No row comes twice."""
    target.index_put_((index,), source)


@jit("count")
def _scatter_rows(
    source: tl.tensor, index: tl.tensor, target: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    columns = tl.program_id(1) * BLOCK_W + tl.arange(0, BLOCK_W)[None, :]
    rows, mask = tl.load(index + places, mask=places < count, other=0), (places < count) & (columns < WIDTH)
    values = tl.load(source + places.to(tl.int64) * WIDTH + columns, mask=mask)
    tl.store(target + rows.to(tl.int64) * WIDTH + columns, values, mask=mask)


@scatter_rows.implementation("triton", space=Space(BLOCK=(1024, 2048, 4096), num_warps=(4, 8)))
def _launch(source: Tensor, index: Tensor, target: Tensor, config: Config) -> None:
    count, width = source.shape
    block_w = min(next_power_of_2(width), config["BLOCK"])
    block_r = config["BLOCK"] // block_w
    launch(
        _scatter_rows, (cdiv(count, block_r), cdiv(width, block_w)), source, index, target, count,
        WIDTH=width, BLOCK_R=block_r, BLOCK_W=block_w, num_warps=config["num_warps"],
    )  # fmt: skip
