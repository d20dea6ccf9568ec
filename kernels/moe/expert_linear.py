"""The experts' matrix products in one launch, with the gate between them fused into the first."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.layers.activation import activate, activation, limited
from tritium.kernels.moe.grouping import group_by_expert, random_routing
from tritium.kernels.moe.tiles import Tiling, load_pairs, locate_tile
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target


def _sample(
    make: Inputs, tokens: int, top_k: int, shape: Any, has_bias: bool, gate: str, limit: float = 0.0, alpha: float = 0.0
) -> Sample:
    """Return a call with a weight of `shape`, (experts, outputs, inputs). With a gate, a token's pairs share x."""
    experts, outputs, inputs = shape
    weight = make.normal(*shape)
    if not make.shapes_only:
        weight.copy_(weight.mul_(inputs**-0.5).to(make.stored_dtype))
    x = make.normal(tokens, 1 if gate else top_k, inputs)
    order, starts = group_by_expert(random_routing(make, tokens, experts, top_k), experts)
    bias = make.normal(experts, outputs) if has_bias else None
    _, _, family_without_dtype = expert_family(top_k, weight, bias, gate).partition(" ")
    return Sample(f"{tokens}x{family_without_dtype}", (x, weight, bias, order, starts, gate, limit, alpha))


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, 1, 8, (32, 1536, 2048), False, "silu")
        yield _sample(make, 1024, 2, (8, 2048, 768), False, "")
        yield _sample(make, 512, 4, (8, 1440, 2880), True, "clamped", 7.0, 1.702)
    else:
        yield _sample(make, 1, 2, (4, 48, 32), False, "silu")
        yield _sample(make, 37, 3, (5, 24, 72), True, "")
        yield _sample(make, 9, 2, (3, 140, 40), True, "clamped", 1.0, 1.702)
        yield _sample(make, 2, 1, (2, 32, 32), False, "silu", 0.5)
        yield _sample(make, 4, 2, (9, 16, 32), False, "")  # fewer pairs than experts, and some are padding


def expert_family(top_k: int, weight: Tensor, bias: Tensor | None, gate: str) -> str:
    """Return the family of tuning keys for a weight [experts, outputs, inputs]."""
    experts, outputs, inputs = weight.shape
    biased = "" if bias is None else " bias"
    return f"{dtype_name(weight.dtype)} {top_k} of {experts} {inputs}->{outputs}{biased} {gate}".strip()


def _key(x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor, starts: Tensor, gate: str, *_: float) -> Key:
    return Key.of(expert_family(len(order) // len(x), weight, bias, gate), len(x))


def _cost(x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor, starts: Tensor, *gate: Any) -> Cost:
    counts = starts.diff()[:-1]
    weight_bytes = int((counts > 0).sum()) * weight[0].nbytes
    out_bytes = _fake(x, weight, bias, order, starts, *gate).nbytes
    return Cost(x.nbytes + weight_bytes + out_bytes, 2 * int(counts.sum()) * weight[0].numel())


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor, starts: Tensor, gate: str, *_: Any) -> Tensor:
    width = weight.shape[1] // 2 if gate else weight.shape[1]
    return x.new_empty(x.shape[0], order.shape[0] // x.shape[0], width)


def _realize(
    make: Inputs, x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor, _: Tensor, *gate: Any
) -> Sample:
    return _sample(make, len(x), len(order) // len(x), weight.shape, bias is not None, *gate)


@op(samples=_samples, cost=_cost, fake=_fake, key=_key, realize=_realize)
def expert_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor, starts: Tensor, gate: str, limit: float, alpha: float
) -> Tensor:
    """Return each pair's input times its expert's weight [experts, outputs, inputs], plus bias [experts, outputs].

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
    """Compute `expert_linear` into `out` in plain torch. `weight` returns one expert's matrix."""
    out.zero_()
    pairs_per_input = out.shape[1] // x.shape[1]
    for expert, (start, stop) in enumerate(pairwise(starts[:-1].tolist())):
        if start == stop:
            continue
        pairs = order[start:stop].long()
        inputs = x.flatten(0, 1).index_select(0, pairs // pairs_per_input)
        y = F.linear(inputs, weight(expert), None if bias is None else bias[expert])
        if gate == "clamped":
            opened, up = y.chunk(2, -1)
            opened = opened.clamp(max=limit)
            y = (up.clamp(-limit, limit) + 1) * (opened * (opened * alpha).sigmoid())
        elif gate:
            y = activation(y, gate, True, limit)
        out.flatten(0, 1).index_copy_(0, pairs, y)
    return out


@jit()
def gated(
    opened: tl.tensor, up: tl.tensor, limit: tl.tensor, alpha: tl.tensor, GATE: tl.constexpr, LIMITED: tl.constexpr
) -> tl.tensor:
    """Return the gate of `expert_linear`, for float32 tiles of the first half of its outputs and of the second."""
    if LIMITED:
        opened, up = limited(opened, up, limit)
    return (up + 1.0) * opened / (1.0 + tl.exp(-alpha * opened)) if GATE == "clamped" else activate(opened, GATE) * up


@jit()
def _multiply_tile(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, limit: tl.tensor, alpha: tl.tensor,
    expert: tl.tensor, pairs: tl.tensor, live: tl.tensor, column_tile: tl.tensor, num_inputs: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, SHARING: tl.constexpr, GATE: tl.constexpr, LIMITED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply some pairs by BLOCK_N rows of their expert's weight, and store the results."""
    halves: tl.constexpr = 1 if GATE == "" else 2
    width: tl.constexpr = OUTPUTS // halves
    block_width: tl.constexpr = BLOCK_N // halves
    first_column = column_tile * block_width
    # The rows of a gate's two halves alternate, so that one product makes both, and one thread holds both results.
    lanes = tl.arange(0, BLOCK_N)
    rows = tl.minimum(first_column + lanes // halves, width - 1) + lanes % halves * width
    rows += expert.to(tl.int64) * OUTPUTS
    inputs = tl.arange(0, BLOCK_K)
    x_pointers = x + (pairs // SHARING)[:, None] * INPUTS + inputs[None, :]
    weight_pointers = weight + rows[None, :] * INPUTS + inputs[:, None]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    # A constant bound lets the compiler unroll the loop, for which only a small tile leaves enough registers.
    for base in range(0, INPUTS if BLOCK_M <= 16 else num_inputs, BLOCK_K):
        if INPUTS % BLOCK_K == 0:
            x_tile = tl.load(x_pointers + base, mask=live[:, None], other=0.0)
            weight_tile = tl.load(weight_pointers + base)
        else:
            exists = base + inputs < INPUTS
            x_tile = tl.load(x_pointers + base, mask=live[:, None] & exists[None, :], other=0.0)
            weight_tile = tl.load(weight_pointers + base, mask=exists[:, None], other=0.0)
        total = tl.dot(x_tile, weight_tile, total, input_precision="ieee")

    if bias is not None:
        total += tl.load(bias + rows)[None, :]
    if GATE == "":
        result = total
    else:
        opened, up = tl.split(tl.reshape(total, [BLOCK_M, block_width, 2]))
        result = gated(opened, up, limit, alpha, GATE, LIMITED)
    _store_tile(out, result, pairs, live, column_tile, width)


@jit()
def _store_tile(
    out: tl.tensor, tile: tl.tensor, pairs: tl.tensor, live: tl.tensor, column_tile: tl.tensor, WIDTH: tl.constexpr
) -> None:
    columns = column_tile * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    mask = live[:, None] & (columns < WIDTH)
    tl.store(out + pairs[:, None] * WIDTH + columns, tile.to(out.dtype.element_ty), mask=mask)


@jit("num_pairs")
def _expert_linear(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, order: tl.tensor, starts: tl.tensor, out: tl.tensor,
    num_pairs: tl.tensor, num_inputs: tl.tensor, limit: tl.tensor, alpha: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, SHARING: tl.constexpr, GATE: tl.constexpr, LIMITED: tl.constexpr,
    EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, FEW_PAIRS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program multiplies a tile of pairs by BLOCK_N rows of their expert's weight. SHARING pairs share an input."""
    # Neighbouring programs share their pairs, and the next few their expert, so both stay in the cache.
    column_tiles: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0) // column_tiles
    column_tile = tl.program_id(0) % column_tiles
    expert, first_place, num_left = locate_tile(starts, tile, EXPERTS, BLOCK_E, BLOCK_M, FEW_PAIRS)
    pairs, live = load_pairs(order, first_place, num_left, num_pairs, BLOCK_M)
    if expert > EXPERTS:
        return
    if expert == EXPERTS:
        halves: tl.constexpr = 1 if GATE == "" else 2
        zeros = tl.zeros([BLOCK_M, BLOCK_N // halves], tl.float32)
        _store_tile(out, zeros, pairs, live, column_tile, OUTPUTS // halves)
        return

    if BLOCK_M >= 128 and num_left <= BLOCK_M // 2:  # an expert's last tile often needs only half the products
        half_pairs, half_live = load_pairs(order, first_place, num_left, num_pairs, BLOCK_M // 2)
        _multiply_tile(
            x, weight, bias, out, limit, alpha, expert, half_pairs, half_live, column_tile, num_inputs,
            INPUTS, OUTPUTS, SHARING, GATE, LIMITED, BLOCK_M // 2, BLOCK_N, BLOCK_K,
        )  # fmt: skip
    else:
        _multiply_tile(
            x, weight, bias, out, limit, alpha, expert, pairs, live, column_tile, num_inputs,
            INPUTS, OUTPUTS, SHARING, GATE, LIMITED, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip


def _tile(block_m: int, block_n: int, block_k: int, num_warps: int, num_stages: int) -> Config:
    sizes = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k}
    return {**sizes, "num_warps": num_warps, "num_stages": num_stages}


def _default(target: Target, x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor, *_: Any) -> Config:
    experts, outputs = weight.shape[:2]
    max_pairs = next_power_of_2(len(x)) * (len(order) // len(x))
    pairs_each = max_pairs // experts
    if x.dtype == torch.float32 and target.capability:
        return _tile(16, 32, 32, num_warps=4, num_stages=3)
    if pairs_each <= 16:  # bound by reading the weights, which takes many programs
        num_wide_programs = min(max_pairs, experts) * cdiv(outputs, 128)
        if target.capability and num_wide_programs >= 8 * target.multiprocessors:
            return _tile(16, 128, 128, num_warps=4, num_stages=3)
        return _tile(16, 32, 128, num_warps=4, num_stages=4)
    if pairs_each <= 32:
        return _tile(64, 128, 64, num_warps=4, num_stages=4)
    if target.capability != 90:
        return _tile(128, 128, 64, num_warps=8, num_stages=3)
    return _tile(128, 256, 64, num_warps=8, num_stages=4)


def _invariant(target: Target, x: Tensor, *_: Any) -> Config:
    """Return one configuration for all batches, which suits the small ones."""
    if x.dtype == torch.float32 and target.capability:
        return _tile(16, 32, 32, num_warps=4, num_stages=3)
    return _tile(16, 64, 128, num_warps=4, num_stages=4)


_SPACE = Space(
    BLOCK_M=(16, 64, 128), BLOCK_N=(32, 64, 128, 256), BLOCK_K=(32, 64, 128), num_warps=(4, 8), num_stages=(3, 4, 5)
)


@expert_linear.implementation("triton", space=_SPACE, default=_default, invariant=_invariant)
def _launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor, starts: Tensor, gate: str, limit: float,
    alpha: float, config: Config,
) -> Tensor:  # fmt: skip
    out = _fake(x, weight, bias, order, starts, gate)
    _, outputs, inputs = weight.shape
    tiling = Tiling.of(len(x), order, starts, config["BLOCK_M"])
    grid = (tiling.num_tiles * cdiv(outputs, config["BLOCK_N"]),)
    launch(
        _expert_linear, grid, x, weight, bias, order, starts, out, len(order), inputs, float(limit), float(alpha),
        INPUTS=inputs, OUTPUTS=outputs, SHARING=out.shape[1] // x.shape[1], GATE=gate, LIMITED=limit > 0,
        **tiling.constants, **config,
    )  # fmt: skip
    return out
