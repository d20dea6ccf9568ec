"""The experts' matrix products on FP8 tensor cores, with the gate fused in. tiles.py describes the operands.

A *pair* is a token with one of its k choices of an expert. `expert_linear` defines the routing and the gate.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.fp8.quantise import builds_for, needs_fp8_products
from tritium.kernels.fp8.tiles import (
    TOLERANCES,
    dequantise_fp8,
    describe_form,
    load_tiles,
    random_operand,
    tile_product,
)
from tritium.kernels.moe.expert_linear import expert_products, gated
from tritium.kernels.moe.grouping import group_by_expert, random_routing
from tritium.kernels.moe.tiles import Tiling, find_tile
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target


class _Call(NamedTuple):
    """The arguments of `fp8_experts`, by name."""

    x_codes: Tensor
    x_scales: Tensor
    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    group: int
    scale_rows: int
    dtype: torch.dtype
    order: Tensor
    starts: Tensor
    gate: str
    limit: float
    alpha: float

    @property
    def top_k(self) -> int:
        return self.order.shape[0] // self.x_codes.shape[0]

    @property
    def width(self) -> int:
        """The outputs that are left after any gate."""
        return self.codes.shape[1] // 2 if self.gate else self.codes.shape[1]


def _sample(
    make: Inputs, tokens: int, top_k: int, shape: tuple[int, ...], group: int, scale_rows: int, bias: bool = False,
    gate: str = "", limit: float = 0.0, alpha: float = 0.0,
) -> Sample:  # fmt: skip
    experts, outputs, inputs = shape
    x_codes, x_scales = random_operand(make, (tokens if gate else tokens * top_k, inputs), group, 1.0)
    weight = random_operand(make, shape, group, inputs**-0.5, scale_rows)
    routing = group_by_expert(random_routing(make, tokens, experts, top_k), experts)
    args = (
        x_codes.view(tokens, -1, inputs), x_scales, *weight, make.normal(experts, outputs) if bias else None,
        group, scale_rows, make.dtype, *routing, gate, limit, alpha,
    )  # fmt: skip
    return Sample(f"{tokens}x{_key(*args).family.partition(' ')[2]}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, 1, 8, (32, 1536, 2048), 128, 128, gate="silu")
        yield _sample(make, 1024, 2, (8, 2048, 768), 128, 128)
        yield _sample(make, 512, 4, (8, 1440, 2880), 0, 1, bias=True, gate="clamped", limit=7.0, alpha=1.702)
    else:
        yield _sample(make, 1, 2, (4, 256, 144), 128, 128, gate="silu")
        yield _sample(make, 21, 3, (3, 24, 80), 32, 1, bias=True)
        yield _sample(make, 9, 2, (3, 76, 48), 0, 1, bias=True, gate="clamped", limit=1.0, alpha=1.702)


def _key(*args: Any) -> Key:
    call = _Call(*args)
    experts, outputs, inputs = call.codes.shape
    sizes = f"{call.top_k} of {experts} {inputs}->{outputs}{'' if call.bias is None else ' bias'}"
    family = f"{dtype_name(call.dtype)} {describe_form(call.group, call.scale_rows)} {sizes} {call.gate}"
    return Key.of(family.strip(), len(call.x_codes))


def _empty_outputs(*args: Any) -> Tensor:
    call = _Call(*args)
    return call.x_codes.new_empty(call.x_codes.shape[0], call.top_k, call.width, dtype=call.dtype)


def _cost(*args: Any) -> Cost:
    call = _Call(*args)
    counts = call.starts.diff()[:-1]
    expert_bytes = call.codes[0].nbytes + call.scales[0].nbytes // call.scale_rows
    read_bytes = call.x_codes.nbytes + call.x_scales.nbytes + int((counts > 0).sum()) * expert_bytes
    written_bytes = len(call.order) * call.width * call.dtype.itemsize
    return Cost(read_bytes + written_bytes, 2 * int(counts.sum()) * call.codes[0].numel())


def _realize(make: Inputs, *args: Any) -> Sample:
    call = _Call(*args)
    shape = *call.codes.shape[:2], call.x_codes.shape[2]
    return _sample(
        make, len(call.x_codes), call.top_k, shape, call.group, call.scale_rows, call.bias is not None,
        call.gate, call.limit, call.alpha,
    )  # fmt: skip


@op(samples=_samples, cost=_cost, fake=_empty_outputs, key=_key, realize=_realize, tolerances=TOLERANCES)
def fp8_experts(
    x_codes: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, group: int,
    scale_rows: int, dtype: torch.dtype, order: Tensor, starts: Tensor, gate: str, limit: float, alpha: float,
) -> Tensor:  # fmt: skip
    """Return `expert_linear` [tokens, k, outputs] in `dtype`, of the results of `quantise_fp8` and FP8 weights.

    x_codes is [tokens, k or 1, inputs], and x_scales [groups, its rows]. codes is [experts, outputs, inputs], and
    scales [experts, groups, outputs].
    """

    def weight(expert: int) -> Tensor:
        return dequantise_fp8(codes[expert], scales[expert], group)

    x = dequantise_fp8(x_codes.flatten(0, 1), x_scales, group).view(x_codes.shape)
    out = _empty_outputs(
        x_codes, x_scales, codes, scales, bias, group, scale_rows, torch.float32, order, starts, gate, limit, alpha
    )
    wide_bias = None if bias is None else bias.float()
    return expert_products(x, weight, wide_bias, order, starts, gate, limit, alpha, out).to(dtype)


@jit()
def _weight_scales(
    scales: tl.tensor, rows: tl.tensor, first_column: tl.tensor,
    WIDTH: tl.constexpr, HALVES: tl.constexpr, SHARED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load one group's scales of some rows. If they are SHARED, each half of a gate has a single one."""
    if not SHARED:
        loaded = tl.load(scales + rows)[None, :]
    elif HALVES == 1:
        loaded = tl.load(scales + first_column)
    else:
        is_up = tl.arange(0, rows.shape[0])[None, :] % 2 == 1
        loaded = tl.where(is_up, tl.load(scales + WIDTH + first_column), tl.load(scales + first_column))
    return loaded


@jit("num_pairs", "num_x_rows", "num_trips")
def _fp8_experts(
    x_codes: tl.tensor, x_scales: tl.tensor, codes: tl.tensor, scales: tl.tensor, bias: tl.tensor, order: tl.tensor,
    starts: tl.tensor, out: tl.tensor, num_pairs: tl.tensor, num_x_rows: tl.tensor, num_trips: tl.tensor,
    limit: tl.tensor, alpha: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, SHARED: tl.constexpr, SHARING: tl.constexpr,
    GATE: tl.constexpr, LIMITED: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, FEW_PAIRS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One program multiplies a tile of pairs by BLOCK_N rows of their expert's weight. SHARING pairs share an input."""
    HALVES: tl.constexpr = 1 if GATE == "" else 2
    WIDTH: tl.constexpr = OUTPUTS // HALVES
    COLUMN_TILES: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0) // COLUMN_TILES
    expert, pairs, live = find_tile(order, starts, tile, num_pairs, EXPERTS, BLOCK_E, BLOCK_M, FEW_PAIRS)
    if expert > EXPERTS:
        return
    first_column = tl.program_id(0) % COLUMN_TILES * (BLOCK_N // HALVES)
    columns = first_column + tl.arange(0, BLOCK_N // HALVES)[None, :]
    out_mask = live[:, None] & (columns < WIDTH)
    if expert == EXPERTS:
        zeros = tl.zeros([BLOCK_M, BLOCK_N // HALVES], out.dtype.element_ty)
        tl.store(out + pairs[:, None] * WIDTH + columns, zeros, mask=out_mask)
        return

    # The rows of a gate's two halves alternate, so that one product makes both.
    lanes = tl.arange(0, BLOCK_N)
    rows = tl.minimum(first_column + lanes // HALVES, WIDTH - 1) + lanes % HALVES * WIDTH
    x_rows = tl.where(live, pairs // SHARING, 0)
    first_row = expert.to(tl.int64) * OUTPUTS
    scales += first_row * (num_trips if GROUP else 1)
    inputs = tl.arange(0, BLOCK_K)[None, :]
    x_pointers = x_codes + x_rows[:, None] * INPUTS + inputs
    weight_pointers = codes + (first_row + rows)[:, None] * INPUTS + inputs

    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    # Stages that are given to the loop itself fetch the scales ahead too. A constant bound would unroll it.
    for trip in tl.range(0, num_trips, num_stages=STAGES):
        x_tile, weight_tile = load_tiles(x_pointers, weight_pointers, live[:, None], trip * BLOCK_K, INPUTS, BLOCK_K)
        if GROUP:
            x_scale = tl.load(x_scales + trip.to(tl.int64) * num_x_rows + x_rows, mask=live, other=0.0)
            scale = _weight_scales(scales + trip * OUTPUTS, rows, first_column, WIDTH, HALVES, SHARED)
            acc += tile_product(x_tile, weight_tile) * (x_scale[:, None] * scale)
        else:
            acc += tile_product(x_tile, weight_tile)

    if not GROUP:
        acc *= tl.load(x_scales + x_rows)[:, None] * tl.load(scales + rows)[None, :]
    if bias is not None:
        acc += tl.load(bias + first_row + rows).to(tl.float32)[None, :]
    if GATE == "":
        result = acc
    else:
        opened, up = tl.split(acc.reshape(BLOCK_M, BLOCK_N // 2, 2))
        result = gated(opened, up, limit, alpha, GATE, LIMITED)
    tl.store(out + pairs[:, None] * WIDTH + columns, result.to(out.dtype.element_ty), mask=out_mask)


def _config(block_m: int, block_n: int, num_warps: int, num_stages: int) -> Config:
    return {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": num_warps, "num_stages": num_stages}


def _default(target: Target, *args: Any) -> Config:
    call = _Call(*args)
    pairs_each = next_power_of_2(len(call.x_codes)) * call.top_k // len(call.codes)
    if pairs_each <= 16:  # bound by reading the weights, which takes many programs
        return _config(16, 64, num_warps=4, num_stages=5)
    return _config(64, 128, num_warps=4, num_stages=3)


def _invariant(target: Target, *_: Any) -> Config:
    """Return one configuration for all batches, which suits the small ones."""
    return _config(16, 64, num_warps=4, num_stages=5)


_SPACE = Space(BLOCK_M=(16, 64, 128), BLOCK_N=(64, 128), num_warps=(4, 8), num_stages=(3, 4, 5, 6))


@fp8_experts.implementation(
    "triton", space=_SPACE, default=_default, invariant=_invariant, unsupported=needs_fp8_products, serves=builds_for
)
def _launch(
    x_codes: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, group: int,
    scale_rows: int, dtype: torch.dtype, order: Tensor, starts: Tensor, gate: str, limit: float, alpha: float,
    config: Config,
) -> Tensor:  # fmt: skip
    out = _empty_outputs(
        x_codes, x_scales, codes, scales, bias, group, scale_rows, dtype, order, starts, gate, limit, alpha
    )
    _, outputs, inputs = codes.shape
    tile_width = config["BLOCK_N"] // 2 if gate else config["BLOCK_N"]
    # The up projection's rows begin at the width, so its tiles stay within a scale's rows only if they divide that.
    is_shared = scale_rows % tile_width == 0 and (not gate or out.shape[2] % tile_width == 0)
    block_k = group or 128
    tiling = Tiling.of(len(x_codes), order, starts, config["BLOCK_M"])
    launch(
        _fp8_experts, (tiling.num_tiles * cdiv(outputs, config["BLOCK_N"]),),
        x_codes, x_scales, codes, scales, bias, order, starts, out, len(order), x_scales.shape[1],
        cdiv(inputs, block_k), float(limit), float(alpha),
        INPUTS=inputs, OUTPUTS=outputs, GROUP=group, SHARED=is_shared,
        SHARING=out.shape[1] // x_codes.shape[1], GATE=gate, LIMITED=limit > 0, BLOCK_K=block_k,
        STAGES=config["num_stages"], **tiling.constants, **config,
    )  # fmt: skip
    return out
