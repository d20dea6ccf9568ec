"""The ops of Qwen4's gated residual, in which the residual is several streams that lie side by side in a row.

Around the two linear layers `down` and `up`, a block's input and the write of its output are:

    streams, normed = write_streams(streams, last_output, last_gains)
    inner, gains = stream_gates(down(normed))
    block_input = read_streams(normed, up(inner))
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.layers.norm import normalised
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Sample, Space, op
from tritium.kernels.runtime.target import Target

_ELEMENTWISE_SPACE = Space(BLOCK=(512, 1024, 2048), num_warps=(4, 8))


def _sample_sizes(make: Inputs) -> list[tuple[int, int, int]]:
    """Return the numbers of tokens, of streams, and of a stream's channels."""
    return [(1, 4, 2560), (2048, 4, 4096)] if make.full_size else [(1, 2, 16), (5, 3, 24)]


def _write_samples(make: Inputs) -> Iterator[Sample]:
    for num_tokens, num_streams, hidden in _sample_sizes(make):
        streams = make.normal(num_tokens, num_streams * hidden)
        output = make.normal(num_tokens, hidden)
        gains = make.normal(num_tokens, num_streams)
        weight = make.normal(num_streams * hidden, dtype=torch.float32)
        yield Sample(f"{num_tokens}x{num_streams}x{hidden}", (streams, output, gains, weight, 1e-6))


@op(samples=_write_samples, cost=lambda streams, out, *_: Cost(3 * streams.nbytes + out.nbytes, 6 * streams.numel()))
def write_streams(streams: Tensor, output: Tensor, gains: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Add output [tokens, hidden], times gains [tokens, count], to each of streams [tokens, count * hidden].

    Return the new streams, and the same after each has had an RMSNorm by its part of weight [count * hidden].
    """
    shape = gains.shape[1], output.shape[1]
    written = torch.addcmul(streams.float().unflatten(1, shape), gains.float()[:, :, None], output.float()[:, None])
    written = written.to(streams.dtype)
    return written.flatten(1), normalised(written, weight.view(shape), eps).flatten(1)


@jit()
def _write_streams(
    streams: tl.tensor, output: tl.tensor, gains: tl.tensor, weight: tl.tensor, written: tl.tensor, normed: tl.tensor,
    eps: tl.tensor, COUNT: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program writes one stream of one token."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < HIDDEN
    stream = tl.load(streams + row * HIDDEN + columns, mask=mask, other=0.0).to(tl.float32)
    term = tl.load(output + row // COUNT * HIDDEN + columns, mask=mask, other=0.0).to(tl.float32)
    scale = tl.load(weight + row % COUNT * HIDDEN + columns, mask=mask, other=0.0)
    rounded = (stream + tl.load(gains + row).to(tl.float32) * term).to(written.dtype.element_ty)
    tl.store(written + row * HIDDEN + columns, rounded, mask=mask)
    values = rounded.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 0) / HIDDEN + eps)
    tl.store(normed + row * HIDDEN + columns, (values * scale).to(normed.dtype.element_ty), mask=mask)


def _write_default(target: Target, streams: Tensor, output: Tensor, *args: Any) -> Config:
    return {"num_warps": min(max(next_power_of_2(output.shape[1]) // 512, 4), 16)}


@write_streams.implementation("triton", space=Space(num_warps=(4, 8, 16)), default=_write_default)
def _launch_write(
    streams: Tensor, output: Tensor, gains: Tensor, weight: Tensor, eps: float, config: Config
) -> tuple[Tensor, Tensor]:
    written = torch.empty_like(streams)
    normed = torch.empty_like(streams)
    hidden = output.shape[1]
    launch(
        _write_streams, (gains.numel(),), streams, output, gains, weight, written, normed, eps,
        COUNT=gains.shape[1], HIDDEN=hidden, BLOCK=next_power_of_2(hidden), **config,
    )  # fmt: skip
    return written, normed


def _gate_samples(make: Inputs) -> Iterator[Sample]:
    rank = 320 if make.full_size else 10
    for num_tokens, num_streams, _ in _sample_sizes(make):
        yield Sample(
            f"{num_tokens}x{rank}+{num_streams}", (4 * make.normal(num_tokens, rank + num_streams), num_streams)
        )


@op(samples=_gate_samples, cost=lambda logits, _: Cost(2 * logits.nbytes, 5 * logits.numel()))
def stream_gates(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Divide logits [tokens, rank + count] by the `count` of streams, and activate their two parts.

    Return the SiLU of the first [tokens, rank], and the streams' gains [tokens, count]: twice the sigmoid of the rest.
    """
    scaled = logits.float() / count
    return F.silu(scaled[:, :-count]).to(logits.dtype), (2 * scaled[:, -count:].sigmoid()).to(logits.dtype)


@jit("size")
def _stream_gates(
    logits: tl.tensor, inner: tl.tensor, gains: tl.tensor, size: tl.tensor,
    RANK: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program activates BLOCK of the `size` logits."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    tokens = offsets // (RANK + COUNT)
    columns = offsets % (RANK + COUNT)
    scaled = tl.load(logits + offsets, mask=mask, other=0.0).to(tl.float32) / COUNT
    sigmoid = tl.sigmoid(scaled)
    dtype: tl.constexpr = logits.dtype.element_ty
    tl.store(inner + tokens * RANK + columns, (scaled * sigmoid).to(dtype), mask=mask & (columns < RANK))
    tl.store(gains + tokens * COUNT + columns - RANK, (2 * sigmoid).to(dtype), mask=mask & (columns >= RANK))


@stream_gates.implementation("triton", space=_ELEMENTWISE_SPACE)
def _launch_gates(logits: Tensor, count: int, config: Config) -> tuple[Tensor, Tensor]:
    rank = logits.shape[1] - count
    inner = logits.new_empty(len(logits), rank)
    gains = logits.new_empty(len(logits), count)
    grid = (cdiv(logits.numel(), config["BLOCK"]),)
    launch(_stream_gates, grid, logits, inner, gains, logits.numel(), RANK=rank, COUNT=count, **config)
    return inner, gains


def _read_samples(make: Inputs) -> Iterator[Sample]:
    for num_tokens, num_streams, hidden in _sample_sizes(make):
        normed = make.normal(num_tokens, num_streams * hidden)
        logits = make.normal(num_tokens, num_streams * hidden)
        yield Sample(f"{num_tokens}x{num_streams}x{hidden}", (normed, logits, num_streams))


def _read_cost(normed: Tensor, logits: Tensor, count: int) -> Cost:
    return Cost(2 * normed.nbytes + normed.nbytes // count, 6 * normed.numel())


@op(samples=_read_samples, cost=_read_cost)
def read_streams(normed: Tensor, logits: Tensor, count: int) -> Tensor:
    """Return the mean [tokens, hidden] of the streams normed [tokens, count * hidden], times the sigmoid of logits."""
    gated = normed.float() * logits.float().sigmoid()
    return gated.unflatten(1, (count, -1)).mean(1).to(normed.dtype)


@jit("size")
def _read_streams(
    normed: tl.tensor, logits: tl.tensor, out: tl.tensor, size: tl.tensor,
    COUNT: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes BLOCK of the `size` results."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets // HIDDEN < size // HIDDEN  # by whole tokens, which lets the loads be vectors
    first_stream = offsets // HIDDEN * (COUNT * HIDDEN) + offsets % HIDDEN
    total = tl.zeros([BLOCK], tl.float32)
    for stream in tl.static_range(COUNT):
        values = tl.load(normed + first_stream + stream * HIDDEN, mask=mask, other=0.0).to(tl.float32)
        gates = tl.load(logits + first_stream + stream * HIDDEN, mask=mask, other=0.0).to(tl.float32)
        total += values * tl.sigmoid(gates)
    tl.store(out + offsets, (total / COUNT).to(out.dtype.element_ty), mask=mask)


@read_streams.implementation("triton", space=_ELEMENTWISE_SPACE)
def _launch_read(normed: Tensor, logits: Tensor, count: int, config: Config) -> Tensor:
    hidden = normed.shape[1] // count
    out = normed.new_empty(len(normed), hidden)
    grid = (cdiv(out.numel(), config["BLOCK"]),)
    launch(_read_streams, grid, normed, logits, out, out.numel(), COUNT=count, HIDDEN=hidden, **config)
    return out
