"""Hyper-connections: a block reads a weighted sum of several residual streams, and writes back into a mix of them.

Reading is two launches. The first splits the long product that gives the weights between programs. In the second, some
programs sum and normalise the streams while others run Sinkhorn's iterations, whose latency is so hidden.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.launch import launch
from tritium.kernels.norm import normalised
from tritium.kernels.registry import Config, Cost, Inputs, Sample, Space, op, shape_key
from tritium.kernels.target import Target

_DEPTH = 64  # of a tile of the product
_BALANCED_TOKENS = 8  # whose matrices one program balances


def _shapes(make: Inputs) -> list[tuple[int, int, int]]:
    return [(1, 4, 4096), (2048, 4, 7168)] if make.full_size else [(1, 4, 64), (9, 3, 40)]


def _sample(make: Inputs, tokens: int, count: int, hidden: int, mixes: bool) -> Sample:
    outputs, wide = count * (count + 2) if mixes else count, torch.float32
    weight = make.normal(outputs, count * hidden, dtype=wide) * (count * hidden) ** -0.5
    args = make.normal(tokens, count, hidden), weight, make.normal(outputs, dtype=wide)
    args += (make.normal(3 if mixes else 1, dtype=wide) / 2, 1e-6, 1e-6)  # type: ignore[assignment]
    more = (make.normal(hidden), 20 if make.full_size else 3) if mixes else ()
    return Sample(f"{tokens}x{count}x{hidden}", (*args, *more))


def _reading(mixes: bool) -> Any:
    def cost(streams: Tensor, weight: Tensor, *_: Any) -> Cost:
        return Cost(streams.nbytes + streams[:, 0].nbytes + weight.nbytes, 2 * streams.numel() * (len(weight) + 2))

    return op(
        samples=lambda make: (_sample(make, *shape, mixes) for shape in _shapes(make)),
        cost=cost,
        key=lambda streams, *_: shape_key(streams),
        realize=lambda make, streams, *_: _sample(make, *streams.shape, mixes),
    )


def _logits(wide: Tensor, weight: Tensor, eps: float) -> Tensor:
    flat = wide.flatten(1)
    return F.linear(flat, weight) * (flat * flat).mean(1, keepdim=True).add_(eps).rsqrt_()


@_reading(mixes=False)
def collapse_streams(streams: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, eps: float, floor: float) -> Tensor:
    """The sum [tokens, hidden] of streams [tokens, count, hidden], each times a gate: a sigmoid, plus `floor`.

    A token's streams, together at unit root mean square, times weight [count, count * hidden] and scale [1], plus
    bias [count], are the gates' logits. These three are float32.
    """
    wide = streams.float()
    gates = (_logits(wide, weight, eps) * scale + bias).sigmoid_().add_(floor)
    return torch.bmm(gates[:, None], wide)[:, 0].to(streams.dtype)


@_reading(mixes=True)
def read_streams(
    streams: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    eps: float,
    floor: float,
    norm: Tensor,
    iterations: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The `gains` and `mix` for `write_streams`, and a block's input: `collapse_streams`, then RMSNorm by `norm`.

    weight and bias have `count` rows for the gates, as many for the gains, and count * count for the mix; scale [3] has
    a factor for each part. A gain is twice a sigmoid. The mix is a softmax along its rows, plus `floor`, whose columns
    are then scaled to sum to 1, `iterations` times, and its rows between those.
    """
    wide, count = streams.float(), streams.shape[1]
    parts = zip(*(each.split([count, count, count**2], -1) for each in (_logits(wide, weight, eps), bias)), strict=True)
    gates, gains, mix = (torch.addcmul(shift, part, scale[i]) for i, (part, shift) in enumerate(parts))
    mix = mix.unflatten(1, (count, count)).softmax(2) + floor
    for turn in range(2 * iterations - 1):
        mix = mix / mix.sum(1 + turn % 2, keepdim=True).add_(floor)
    summed = torch.bmm(gates.sigmoid_().add_(floor)[:, None], wide)[:, 0].to(streams.dtype)
    return gains.sigmoid() * 2, mix, normalised(summed, norm.float(), eps)


def _write_samples(make: Inputs) -> Iterator[Sample]:
    for tokens, count, hidden in _shapes(make):
        weights = (make.normal(tokens, *shape, dtype=torch.float32) for shape in ((count,), (count, count)))
        args = make.normal(tokens, count, hidden), make.normal(tokens, hidden), *weights
        yield Sample(f"{tokens}x{count}x{hidden}", args)


@op(
    samples=_write_samples,
    cost=lambda streams, x, *_: Cost(2 * streams.nbytes + x.nbytes, 2 * streams.numel() * (streams.shape[1] + 1)),
    key=lambda streams, *_: shape_key(streams),
)
def write_streams(streams: Tensor, x: Tensor, gains: Tensor, mix: Tensor) -> Tensor:
    """New streams [tokens, count, hidden]: the j-th is gains[j] times x, plus the old i-th times mix[i, j] for each i.

    x [tokens, hidden]; gains [tokens, count] and mix [tokens, count, count] are float32.
    """
    return torch.baddbmm(gains[:, :, None] * x[:, None], mix.mT, streams.float()).to(streams.dtype)


@jit("num_tokens")
def _project_streams(
    streams: tl.tensor, weight: tl.tensor, parts: tl.tensor, num_tokens: tl.tensor,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, SPAN: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """parts [tokens, splits, BLOCK_O] gets the product over a span of the columns, then their sum of squares."""
    tokens = (tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
    outputs = tl.arange(0, BLOCK_O)[None, :]
    acc, squares = tl.zeros([BLOCK_T, BLOCK_O], tl.float32), tl.zeros([BLOCK_T, BLOCK_K], tl.float32)
    for base in range(0, SPAN, BLOCK_K):
        inputs = tl.program_id(1) * SPAN + base + tl.arange(0, BLOCK_K)
        real, held = (tokens < num_tokens) & (inputs < WIDTH)[None, :], (outputs < OUTPUTS) & (inputs < WIDTH)[:, None]
        x = tl.load(streams + tokens * WIDTH + inputs[None, :], mask=real, other=0.0).to(tl.float32)
        tile = tl.load(weight + outputs * WIDTH + inputs[:, None], mask=held, other=0.0)
        acc = tl.dot(x, tile, acc, input_precision=PRECISION)
        squares += x * x
    acc = tl.where(outputs == OUTPUTS, tl.sum(squares, 1)[:, None], acc)
    places = (tokens * tl.num_programs(1) + tl.program_id(1)) * BLOCK_O + outputs
    tl.store(parts + places, acc, mask=tokens < num_tokens)


@jit()
def _summed(
    parts: tl.tensor, tokens: tl.tensor, outputs: tl.tensor, mask: tl.tensor,
    SPLITS: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_O: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    splits = tl.arange(0, BLOCK_S)[None, None, :]
    places = (tokens[:, :, None] * SPLITS + splits) * BLOCK_O + outputs[:, :, None]
    return tl.sum(tl.load(parts + places, mask=mask[:, :, None] & (splits < SPLITS), other=0.0), 2)


@jit("num_tokens", "balancers")
def _gate_streams(
    streams: tl.tensor, parts: tl.tensor, bias: tl.tensor, scale: tl.tensor, norm: tl.tensor, gains: tl.tensor,
    mix: tl.tensor, out: tl.tensor, num_tokens: tl.tensor, balancers: tl.tensor, eps: tl.tensor, floor: tl.tensor,
    COUNT: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, ITERATIONS: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_T: tl.constexpr,
    BALANCED: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(0) < balancers:
        if mix is not None:
            _balance(
                parts, bias, scale, gains, mix, num_tokens, eps, floor,
                COUNT, HIDDEN, OUTPUTS, ITERATIONS, SPLITS, BLOCK_S, BLOCK_O, BLOCK_C, BALANCED,
            )  # fmt: skip
    else:
        tokens = ((tl.program_id(0) - balancers) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
        own, columns = tl.arange(0, BLOCK_C)[None, :], tl.arange(0, BLOCK_H)[None, :]
        real, mask = tokens < num_tokens, (tokens < num_tokens) & (columns < HIDDEN)
        squares = _summed(parts, tokens, tl.full([1, 1], OUTPUTS, tl.int32), real, SPLITS, BLOCK_S, BLOCK_O)
        logits = _summed(parts, tokens, own, real & (own < COUNT), SPLITS, BLOCK_S, BLOCK_O)
        logits *= tl.rsqrt(squares / (COUNT * HIDDEN) + eps) * tl.load(scale)
        gates = tl.sigmoid(logits + tl.load(bias + own, mask=own < COUNT, other=0.0)) + floor
        total = tl.zeros([BLOCK_T, BLOCK_H], tl.float32)
        for i in tl.static_range(COUNT):
            stream = tl.load(streams + (tokens * COUNT + i) * HIDDEN + columns, mask=mask, other=0.0)
            total += tl.sum(tl.where(own == i, gates, 0.0), 1)[:, None] * stream.to(tl.float32)
        if norm is not None:
            total = total.to(out.dtype.element_ty).to(tl.float32)
            total *= tl.rsqrt(tl.sum(total * total, 1) / HIDDEN + eps)[:, None]
            total *= tl.load(norm + columns, mask=columns < HIDDEN).to(tl.float32)
        tl.store(out + tokens * HIDDEN + columns, total.to(out.dtype.element_ty), mask=mask)


@jit()
def _balance(
    parts: tl.tensor, bias: tl.tensor, scale: tl.tensor, gains: tl.tensor, mix: tl.tensor, num_tokens: tl.tensor,
    eps: tl.tensor, floor: tl.tensor,
    COUNT: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, ITERATIONS: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    tokens = (tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
    own, cells, real = tl.arange(0, BLOCK_C)[None, :], tl.arange(0, BLOCK_C * BLOCK_C)[None, :], tokens < num_tokens
    squares = _summed(parts, tokens, tl.full([1, 1], OUTPUTS, tl.int32), real, SPLITS, BLOCK_S, BLOCK_O)
    unit = tl.rsqrt(squares / (COUNT * HIDDEN) + eps)
    logits = _summed(parts, tokens, COUNT + own, real & (own < COUNT), SPLITS, BLOCK_S, BLOCK_O) * unit
    logits = logits * tl.load(scale + 1) + tl.load(bias + COUNT + own, mask=own < COUNT, other=0.0)
    tl.store(gains + tokens * COUNT + own, 2 * tl.sigmoid(logits), mask=real & (own < COUNT))

    places, inside = cells // BLOCK_C * COUNT + cells % BLOCK_C, (cells // BLOCK_C < COUNT) & (cells % BLOCK_C < COUNT)
    scores = _summed(parts, tokens, 2 * COUNT + places, real & inside, SPLITS, BLOCK_S, BLOCK_O) * unit
    scores = scores * tl.load(scale + 2) + tl.load(bias + 2 * COUNT + places, mask=inside, other=0.0)
    matrix = tl.reshape(tl.where(inside, scores, -1e30), [BLOCK_T, BLOCK_C, BLOCK_C])
    held = (own[:, :, None] < COUNT) & (own[:, None, :] < COUNT)
    matrix = tl.exp(matrix - tl.max(matrix, 2)[:, :, None])
    matrix = tl.where(held, matrix / tl.sum(matrix, 2)[:, :, None] + floor, 0.0)
    matrix = tl.where(held, matrix / (tl.sum(matrix, 1)[:, None, :] + floor), 0.0)
    for _ in range(ITERATIONS - 1):
        matrix = tl.where(held, matrix / (tl.sum(matrix, 2)[:, :, None] + floor), 0.0)
        matrix = tl.where(held, matrix / (tl.sum(matrix, 1)[:, None, :] + floor), 0.0)
    flat = tl.reshape(matrix, [BLOCK_T, BLOCK_C * BLOCK_C])
    tl.store(mix + tokens * COUNT * COUNT + places, flat, mask=real & inside)


def _read_config(streams: Tensor, tokens: int, splits: int) -> Config:
    return {"BLOCK_T": tokens, "splits": splits, "num_warps": 8 if streams.shape[2] > 2048 else 4}


def _default(target: Target, streams: Tensor, *_: Any) -> Config:
    block = 64 if len(streams) > 256 else 16
    splits = next_power_of_2(2 * target.multiprocessors * block // next_power_of_2(max(len(streams), block)))
    return _read_config(streams, block, min(splits, 64))


_READING: dict[str, Any] = {
    "space": Space(BLOCK_T=(16, 64), splits=(1, 2, 4, 8, 16, 32, 64), num_warps=(4, 8, 16)),
    "default": _default,
    "invariant": lambda target, streams, *_: _read_config(streams, 16, 16),
}


@read_streams.implementation("triton", **_READING)
def _launch_read(
    streams: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, eps: float, floor: float, norm: Tensor | None,
    iterations: int, config: Config,
) -> Any:  # fmt: skip
    (tokens, count, hidden), outputs = streams.shape, len(weight)
    span = cdiv(count * hidden, config["splits"] * _DEPTH) * _DEPTH
    splits, block_o, block_h = (
        cdiv(count * hidden, span),
        max(next_power_of_2(outputs + 1), 16),
        next_power_of_2(hidden),
    )
    parts, out = weight.new_empty(tokens, splits, block_o), streams.new_empty(tokens, hidden)
    launch(
        _project_streams, (cdiv(tokens, config["BLOCK_T"]), splits), streams, weight, parts, tokens,
        WIDTH=count * hidden, OUTPUTS=outputs, SPAN=span, BLOCK_T=config["BLOCK_T"], BLOCK_O=block_o, BLOCK_K=_DEPTH,
        PRECISION="tf32" if streams.dtype == torch.bfloat16 else "ieee",  # it is finer than bfloat16 alone
    )  # fmt: skip
    gains, mix = (weight.new_empty(tokens, *shape) if iterations else None for shape in ((count,), (count, count)))
    balancers, block_t = cdiv(tokens, _BALANCED_TOKENS) if iterations else 0, max(1024 // block_h, 1)
    launch(
        _gate_streams, (balancers + cdiv(tokens, block_t),), streams, parts, bias, scale, norm, gains, mix, out, tokens,
        balancers, eps, floor, COUNT=count, HIDDEN=hidden, OUTPUTS=outputs, ITERATIONS=iterations, SPLITS=splits,
        BLOCK_S=next_power_of_2(splits), BLOCK_O=block_o, BLOCK_C=next_power_of_2(count), BLOCK_H=block_h,
        BLOCK_T=block_t, BALANCED=_BALANCED_TOKENS, num_warps=config["num_warps"],
    )  # fmt: skip
    return gains, mix, out


@collapse_streams.implementation("triton", **_READING)
def _launch_collapse(
    streams: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, eps: float, floor: float, config: Config
) -> Tensor:
    return _launch_read(streams, weight, bias, scale, eps, floor, None, 0, config)[2]


@jit("num_tokens")
def _write_streams(
    streams: tl.tensor, x: tl.tensor, gains: tl.tensor, mix: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
    COUNT: tl.constexpr, HIDDEN: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_H: tl.constexpr,
) -> None:  # fmt: skip
    tokens = (tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None, None]
    own, columns = (
        tl.arange(0, BLOCK_C)[None, :, None],
        tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[None, None, :],
    )
    held, mask = (tokens < num_tokens) & (own < COUNT), (tokens < num_tokens) & (columns < HIDDEN)
    block = tl.load(x + tokens * HIDDEN + columns, mask=mask).to(tl.float32)
    total = tl.load(gains + tokens * COUNT + own, mask=held) * block
    for i in tl.static_range(COUNT):
        stream = tl.load(streams + (tokens * COUNT + i) * HIDDEN + columns, mask=mask).to(tl.float32)
        total += tl.load(mix + (tokens * COUNT + i) * COUNT + own, mask=held) * stream
    tl.store(out + (tokens * COUNT + own) * HIDDEN + columns, total.to(out.dtype.element_ty), mask=held & mask)


@write_streams.implementation("triton", space=Space(BLOCK=(1024, 512, 2048), num_warps=(4, 2, 8)))
def _launch_write(streams: Tensor, x: Tensor, gains: Tensor, mix: Tensor, config: Config) -> Tensor:
    (tokens, count, hidden), out = streams.shape, torch.empty_like(streams)
    block_h = min(next_power_of_2(hidden), config["BLOCK"])
    block_t = config["BLOCK"] // block_h
    launch(
        _write_streams, (cdiv(tokens, block_t), cdiv(hidden, block_h)), streams, x, gains, mix, out, tokens,
        COUNT=count, HIDDEN=hidden, BLOCK_T=block_t, BLOCK_C=next_power_of_2(count), BLOCK_H=block_h,
        num_warps=config["num_warps"],
    )  # fmt: skip
    return out
