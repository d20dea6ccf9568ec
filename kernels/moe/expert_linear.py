"""The experts' matrix products in one launch, with the gate between them fused into the first.

The grid depends on the step's shape alone, so it can be captured: a program finds its expert from the device's
offsets, and surplus programs exit.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.layers.activation import activate, activation, limited
from tritium.kernels.moe.grouping import group_by_expert, random_routing
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target


def _sample(make: Inputs, tokens: int, top_k: int, shape: Any, bias: bool, gate: str, *clamp: float) -> Sample:
    experts, outputs, inputs = shape
    weight, x = make.normal(*shape), make.normal(tokens, 1 if gate else top_k, inputs)
    if not make.shapes_only:
        weight.copy_(weight.mul_(inputs**-0.5).to(make.stored_dtype))
    grouped = group_by_expert(random_routing(make, tokens, experts, top_k), experts)
    args: tuple[Any, ...] = (
        x,
        weight,
        make.normal(experts, outputs) if bias else None,
        *grouped,
        gate,
        *(clamp or (0.0, 0.0)),
    )
    return Sample(f"{tokens}x{_family(*args).partition(' ')[2]}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, 1, 8, (32, 1536, 2048), False, "silu")
        yield _sample(make, 1024, 2, (8, 2048, 768), False, "")
        yield _sample(make, 512, 4, (8, 1440, 2880), True, "clamped", 7.0, 1.702)
    else:
        yield _sample(make, 1, 2, (4, 48, 32), False, "silu")
        yield _sample(make, 37, 3, (5, 24, 72), True, "")
        yield _sample(make, 9, 2, (3, 140, 40), True, "clamped", 1.0, 1.702)
        yield _sample(make, 2, 1, (2, 32, 32), False, "silu", 0.5, 0.0)


def expert_family(top_k: int, weight: Tensor, bias: Tensor | None, gate: str) -> str:
    (experts, outputs, inputs), biased = weight.shape, " bias" * (bias is not None)
    return f"{dtype_name(weight.dtype)} {top_k} of {experts} {inputs}->{outputs}{biased} {gate}".strip()


def _family(x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor, starts: Tensor, gate: str, *_: float) -> str:
    return expert_family(len(order) // len(x), weight, bias, gate)


def _cost(x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor, starts: Tensor, *_: Any) -> Cost:
    counts = starts.diff()[:-1]
    moved = x.nbytes + int((counts > 0).sum()) * weight[0].nbytes + _fake(x, weight, bias, order, starts, *_).nbytes
    return Cost(moved, 2 * int(counts.sum()) * weight[0].numel())


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor, starts: Tensor, gate: str, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], order.shape[0] // x.shape[0], weight.shape[1] >> bool(gate))


def _realize(
    make: Inputs, x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor, _: Tensor, *gate: Any
) -> Sample:
    return _sample(make, len(x), len(order) // len(x), weight.shape, bias is not None, *gate)


@op(
    samples=_samples,
    cost=_cost,
    fake=_fake,
    key=lambda x, *args: Key.of(_family(x, *args), len(x)),
    realize=_realize,
)
def expert_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor, starts: Tensor, gate: str, limit: float, alpha: float
) -> Tensor:
    """Each pair's input times its expert's weight [experts, outputs, inputs], plus bias [experts, outputs].

    x is [tokens, k, inputs], or [tokens, 1, inputs] if a token's pairs share it; `order` and `starts` are from
    `group_by_expert`. The result is [tokens, k, outputs], and zero for padding. A `gate` halves the outputs: it names
    the activation of the first half, which multiplies the second, both within `limit` as in `activation`. "clamped"
    is GPT-OSS's, with `alpha`.
    """
    out = _fake(x, weight, bias, order, starts, gate)
    return expert_products(x, weight.__getitem__, bias, order, starts, gate, limit, alpha, out)


def expert_products(
    x: Tensor, weight: Callable[[int], Tensor], bias: Tensor | None, order: Tensor, starts: Tensor, gate: str,
    limit: float, alpha: float, out: Tensor,
) -> Tensor:  # fmt: skip
    out.zero_()
    for expert, (start, stop) in enumerate(pairwise(starts[:-1].tolist())):
        if start == stop:
            continue
        pairs = order[start:stop].long()
        own = x.flatten(0, 1).index_select(0, pairs // (out.shape[1] // x.shape[1]))
        y = F.linear(own, weight(expert), None if bias is None else bias[expert])
        if gate == "clamped":
            opened, up = y.chunk(2, -1)
            opened = opened.clamp(max=limit)
            y = (up.clamp(-limit, limit) + 1) * (opened * (opened * alpha).sigmoid())
        elif gate:
            y = activation(y, gate, True, limit)
        out.flatten(0, 1).index_copy_(0, pairs, y)
    return out


@jit()
def find_pairs(
    starts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's expert, and how many of its pairs earlier tiles have. EXPERTS is padding, and a higher one nothing."""
    groups = tl.arange(0, BLOCK_E)
    begins = tl.load(starts + groups, mask=groups <= EXPERTS, other=0)
    ends = tl.load(starts + groups + 1, mask=groups <= EXPERTS, other=0)
    tiles = (ends - begins + BLOCK_M - 1) // BLOCK_M
    before = tl.cumsum(tiles, 0) <= tile
    return tl.sum(before.to(tl.int32), 0), (tile - tl.sum(tl.where(before, tiles, 0), 0)) * BLOCK_M


@jit()
def gated(
    opened: tl.tensor, up: tl.tensor, limit: tl.tensor, alpha: tl.tensor, GATE: tl.constexpr, LIMITED: tl.constexpr
) -> tl.tensor:
    if LIMITED:
        opened, up = limited(opened, up, limit)
    return (up + 1.0) * opened / (1.0 + tl.exp(-alpha * opened)) if GATE == "clamped" else activate(opened, GATE) * up


@jit()
def _expert_linear(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, order: tl.tensor, starts: tl.tensor, out: tl.tensor,
    limit: tl.tensor, alpha: tl.tensor,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, WIDTH: tl.constexpr, SHARING: tl.constexpr, GATE: tl.constexpr,
    LIMITED: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # Neighbouring programs share their pairs, and the next few their expert, so both stay in the cache.
    column_tiles: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    expert, skipped = find_pairs(starts, tl.program_id(0) // column_tiles, EXPERTS, BLOCK_E, BLOCK_M)
    if expert > EXPERTS:
        return
    places = tl.load(starts + expert) + skipped + tl.arange(0, BLOCK_M)
    live = places < tl.load(starts + expert + 1)
    pairs = tl.load(order + places, mask=live, other=0).to(tl.int64)
    columns = tl.program_id(0) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    target, mask = out + pairs[:, None] * WIDTH + columns[None, :], live[:, None] & (columns < WIDTH)[None, :]
    if expert == EXPERTS:
        tl.store(target, tl.zeros([BLOCK_M, BLOCK_N], out.dtype.element_ty), mask=mask)
        return

    rows = expert.to(tl.int64) * (WIDTH if GATE == "" else 2 * WIDTH) + columns
    acc, up = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for base in range(0, INPUTS, BLOCK_K):
        inputs = base + tl.arange(0, BLOCK_K)
        own = tl.load(
            x + (pairs // SHARING)[:, None] * INPUTS + inputs[None, :],
            mask=live[:, None] & (inputs < INPUTS)[None, :], other=0.0,
        )  # fmt: skip
        source = weight + rows[None, :] * INPUTS + inputs[:, None]
        held = (columns < WIDTH)[None, :] & (inputs < INPUTS)[:, None]
        acc = tl.dot(own, tl.load(source, mask=held, other=0.0), acc, input_precision="ieee")
        if GATE != "":
            up = tl.dot(own, tl.load(source + WIDTH * INPUTS, mask=held, other=0.0), up, input_precision="ieee")
    if bias is not None:
        acc += tl.load(bias + rows, mask=columns < WIDTH, other=0.0)[None, :]
        if GATE != "":
            up += tl.load(bias + rows + WIDTH, mask=columns < WIDTH, other=0.0)[None, :]
    if GATE != "":
        acc = gated(acc, up, limit, alpha, GATE, LIMITED)
    tl.store(target, acc.to(out.dtype.element_ty), mask=mask)


def _default(target: Target, x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor, *_: Any) -> Config:
    pairs_each = next_power_of_2(len(x)) * (len(order) // len(x)) // len(weight)
    if x.dtype == torch.float32 and target.capability:
        return {"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 32, "num_warps": 4, "num_stages": 3}
    if pairs_each <= 16:  # bound by reading the weights, which takes many programs
        return {"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 128, "num_warps": 4, "num_stages": 4}
    block_m = 64 if pairs_each <= 128 else 128
    return {"BLOCK_M": block_m, "BLOCK_N": 64, "BLOCK_K": 64, "num_warps": block_m // 16, "num_stages": 3}


def _invariant(target: Target, x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor, *_: Any) -> Config:
    """That of a single token."""
    return _default(target, x[:1], weight, bias, order[: len(order) // len(x)])


_SPACE = Space(
    BLOCK_M=(16, 64, 128), BLOCK_N=(32, 64, 128), BLOCK_K=(32, 64, 128), num_warps=(4, 8), num_stages=(3, 4, 5)
)


@expert_linear.implementation("triton", space=_SPACE, default=_default, invariant=_invariant)
def _launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor, starts: Tensor, gate: str, limit: float,
    alpha: float, config: Config,
) -> Tensor:  # fmt: skip
    out, (experts, _, inputs) = _fake(x, weight, bias, order, starts, gate), weight.shape
    tiles = min(len(order) // config["BLOCK_M"] + experts + 1, len(order))
    launch(
        _expert_linear, (tiles * cdiv(out.shape[2], config["BLOCK_N"]),), x, weight, bias, order, starts, out,
        float(limit), float(alpha), EXPERTS=experts, INPUTS=inputs, WIDTH=out.shape[2],
        SHARING=out.shape[1] // x.shape[1], GATE=gate, LIMITED=limit > 0,
        BLOCK_E=next_power_of_2(experts + 1), **config,
    )  # fmt: skip
    return out
