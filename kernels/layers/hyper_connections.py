"""Hyper-connections: a block reads a weighted sum of several residual streams, and writes back into a mix of them.

One block's write and the next one's read are two launches. The first writes, and from what it has written adds to the
long product that gives the next weights. In the second, some programs sum and normalise the streams while others run
Sinkhorn's iterations, whose latency is so hidden.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.layers.norm import normalised
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Sample, Space, op, shape_key
from tritium.kernels.runtime.target import Target

_DEPTH = 128  # of a tile of the product, over all streams
_BALANCED_TOKENS = 8  # whose matrices one program balances


def _sample(make: Inputs, tokens: int, count: int, hidden: int, mixes: bool) -> Sample:
    def wide(*shape: int) -> Tensor:
        return make.normal(*shape, dtype=torch.float32)

    outputs, width = count * (count + 2) if mixes else count, count * hidden
    carry = make.normal(tokens, count, hidden), make.normal(tokens, hidden), wide(tokens, count).sigmoid()
    weights = wide(outputs, width) * width**-0.5, wide(outputs), wide(3 if mixes else 1) / 2
    more = (make.normal(hidden), 20 if make.full_size else 3) if mixes else ()
    args = *carry, wide(tokens, count, count).softmax(1), *weights, 1e-6, 1e-6, *more
    return Sample(f"{tokens}x{count}x{hidden}", args)


def _declare(mixes: bool, *full: tuple[int, int, int]) -> Any:
    def cost(streams: Tensor, x: Tensor, gains: Tensor, mix: Tensor, weight: Tensor, *_: Any) -> Cost:
        flops = 2 * streams.numel() * (len(weight) + streams.shape[1] + 3)
        return Cost((1 + mixes) * streams.nbytes + 2 * x.nbytes + weight.nbytes, flops)

    def samples(make: Inputs) -> Iterator[Sample]:
        small = [(35, 3, 40)] if make.long else [(1, 4, 96), (9, 3, 40)]
        for shape in full if make.full_size else small:
            yield _sample(make, *shape, mixes)

    return op(
        samples=samples,
        cost=cost,
        key=lambda streams, *_: shape_key(streams),
        realize=lambda make, streams, *_: _sample(make, len(streams), streams.shape[1], streams.shape[2], mixes),
    )


def written(streams: Tensor, x: Tensor, gains: Tensor, mix: Tensor) -> Tensor:
    """New streams [tokens, count, hidden]: the j-th is gains[j] times x, plus the old i-th times mix[i, j] for each i.

    x [tokens, hidden] is a block's output. gains [tokens, count] and mix [tokens, count, count] are float32.
    """
    return torch.baddbmm(gains[:, :, None] * x[:, None], mix.mT, streams.float()).to(streams.dtype)


def _logits(wide: Tensor, weight: Tensor, eps: float) -> Tensor:
    flat = wide.flatten(1)
    return F.linear(flat, weight) * (flat * flat).mean(1, keepdim=True).add_(eps).rsqrt_()


@_declare(False, (64, 4, 4096))
def collapse_streams(
    streams: Tensor, x: Tensor, gains: Tensor, mix: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, eps: float,
    floor: float,
) -> Tensor:  # fmt: skip
    """The sum [tokens, hidden] of the `written` streams, each times a gate: a sigmoid, plus `floor`.

    A token's streams, together at unit root mean square, times weight [count, count * hidden] and scale [1], plus
    bias [count], are the gates' logits. These three are float32.
    """
    wide = written(streams, x, gains, mix).float()
    gates = (_logits(wide, weight, eps) * scale + bias).sigmoid_().add_(floor)
    return torch.bmm(gates[:, None], wide)[:, 0].to(x.dtype)


@_declare(True, (1, 4, 4096), (1024, 4, 7168))
def mix_streams(
    streams: Tensor, x: Tensor, gains: Tensor, mix: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, eps: float,
    floor: float, norm: Tensor, iterations: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The next block's gains and mix, the `written` streams, and its input: `collapse_streams`, then RMSNorm by `norm`.

    weight and bias have `count` rows for the gates, as many for the gains, and count * count for the mix; scale [3] has
    a factor for each part. A gain is twice a sigmoid. The mix is a softmax along its rows, plus `floor`, whose columns
    are then scaled to sum to 1, `iterations` times, and its rows between those.
    """
    streams, count = written(streams, x, gains, mix), streams.shape[1]
    logits, sizes = _logits(wide := streams.float(), weight, eps), [count, count, count**2]
    parts = zip(logits.split(sizes, 1), bias.split(sizes), strict=True)
    gates, gains, mix = (torch.addcmul(shift, part, scale[i]) for i, (part, shift) in enumerate(parts))
    mix = mix.unflatten(1, (count, count)).softmax(2) + floor
    for turn in range(2 * iterations - 1):
        mix = mix / mix.sum(1 + turn % 2, keepdim=True).add_(floor)
    summed = torch.bmm(gates.sigmoid_().add_(floor)[:, None], wide)[:, 0].to(x.dtype)
    return gains.sigmoid() * 2, mix, streams, normalised(summed, norm.float(), eps)


@jit("num_tokens")
def _write_streams(
    streams: tl.tensor, x: tl.tensor, gains: tl.tensor, mix: tl.tensor, weight: tl.tensor, out: tl.tensor,
    parts: tl.tensor, num_tokens: tl.tensor,
    COUNT: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, SPAN: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_O: tl.constexpr,
) -> None:  # fmt: skip
    """parts [tokens, splits, BLOCK_O] gets the product over a span of the columns, then their sum of squares."""
    rows = (tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
    tokens, own, outputs = rows[:, :, None], tl.arange(0, BLOCK_C)[None, :, None], tl.arange(0, BLOCK_O)[None, :]
    held, cells = (tokens < num_tokens) & (own < COUNT), tl.arange(0, BLOCK_C * BLOCK_H)[:, None]
    acc, squares = tl.zeros([BLOCK_T, BLOCK_O], tl.float32), tl.zeros([BLOCK_T], tl.float32)
    for base in range(0, SPAN, BLOCK_H):
        first = tl.program_id(1) * SPAN + base
        columns = first + tl.arange(0, BLOCK_H)[None, None, :]
        mask = (tokens < num_tokens) & (columns < HIDDEN)
        block = tl.load(x + tokens * HIDDEN + columns, mask=mask, other=0.0).to(tl.float32)
        total = tl.load(gains + tokens * COUNT + own, mask=held, other=0.0) * block
        for i in tl.static_range(COUNT):
            stream = tl.load(streams + (tokens * COUNT + i) * HIDDEN + columns, mask=mask, other=0.0).to(tl.float32)
            total += tl.load(mix + (tokens * COUNT + i) * COUNT + own, mask=held, other=0.0) * stream
        rounded = total.to(out.dtype.element_ty)
        tl.store(out + (tokens * COUNT + own) * HIDDEN + columns, rounded, mask=held & mask)

        flat = tl.reshape(rounded, [BLOCK_T, BLOCK_C * BLOCK_H]).to(tl.float32)
        inside = (outputs < OUTPUTS) & (cells // BLOCK_H < COUNT) & (first + cells % BLOCK_H < HIDDEN)
        places = (outputs * COUNT + cells // BLOCK_H) * HIDDEN + first + cells % BLOCK_H
        acc = tl.dot(flat, tl.load(weight + places, mask=inside, other=0.0), acc, input_precision=PRECISION)
        squares += tl.sum(flat * flat, 1)
    acc = tl.where(outputs == OUTPUTS, squares[:, None], acc)
    tl.store(parts + (rows * tl.num_programs(1) + tl.program_id(1)) * BLOCK_O + outputs, acc, mask=rows < num_tokens)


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


def _config(streams: Tensor, tokens: int, splits: int) -> Config:
    return {"BLOCK_T": tokens, "splits": splits, "num_warps": 8 if streams.shape[2] > 2048 else 4}


def _default(target: Target, streams: Tensor, *_: Any) -> Config:
    block = 32 if len(streams) > 256 else 16
    splits = next_power_of_2(3 * target.multiprocessors * block // next_power_of_2(max(len(streams), block)))
    return _config(streams, block, min(splits, 64))


_TRAITS: dict[str, Any] = {
    "space": Space(BLOCK_T=(16, 32), splits=(1, 2, 4, 8, 16, 32, 64), num_warps=(4, 8, 16)),
    "default": _default,
    "invariant": lambda target, streams, *_: _config(streams, 16, 16),
}


@mix_streams.implementation("triton", **_TRAITS)
def _launch(
    streams: Tensor, x: Tensor, gains: Tensor, mix: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, eps: float,
    floor: float, norm: Tensor | None, iterations: int, config: Config,
) -> Any:  # fmt: skip
    (tokens, count, hidden), outputs = streams.shape, len(weight)
    block_c, block_o = next_power_of_2(count), max(next_power_of_2(outputs + 1), 16)
    depth = max(_DEPTH // block_c // cdiv(block_o, 32), 16)
    span = cdiv(hidden, config["splits"] * depth) * depth
    sizes = {"COUNT": count, "HIDDEN": hidden, "OUTPUTS": outputs, "BLOCK_C": block_c, "BLOCK_O": block_o}
    new, parts = torch.empty_like(streams), weight.new_empty(tokens, splits := cdiv(hidden, span), block_o)
    launch(
        _write_streams, (cdiv(tokens, config["BLOCK_T"]), splits), streams, x, gains, mix, weight, new, parts, tokens,
        PRECISION="tf32" if x.dtype == torch.bfloat16 else "ieee",  # it is finer than bfloat16 alone
        SPAN=span, BLOCK_T=config["BLOCK_T"], BLOCK_H=depth, num_warps=config["num_warps"], num_stages=1, **sizes,
    )  # fmt: skip
    weights = [torch.empty_like(each) if iterations else None for each in (gains, mix)]
    balancers, block_h = cdiv(tokens, _BALANCED_TOKENS) if iterations else 0, next_power_of_2(hidden)
    out, block_t = torch.empty_like(x), max(1024 // block_h, 1)
    launch(
        _gate_streams, (balancers + cdiv(tokens, block_t),), new, parts, bias, scale, norm, *weights, out, tokens,
        balancers, eps, floor, ITERATIONS=iterations, SPLITS=splits, BLOCK_S=next_power_of_2(splits), BLOCK_H=block_h,
        BLOCK_T=block_t, BALANCED=_BALANCED_TOKENS, num_warps=config["num_warps"], **sizes,
    )  # fmt: skip
    return *weights, new, out


@collapse_streams.implementation("triton", **_TRAITS)
def _launch_collapse(*args: Any) -> Tensor:
    return _launch(*args[:-1], None, 0, args[-1])[3]
