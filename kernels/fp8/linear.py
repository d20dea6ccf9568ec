"""The matrix product of a linear layer on FP8 tensor cores. tiles.py describes the operands.

out = (x_codes * x_scales) @ (codes * scales).T + bias
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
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
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target

_BAND_TILES = tl.constexpr(16)
_SUM_BLOCK = 512
_SCALE_BYTES = 8192  # of shared memory, for the stages' scales and barriers
_MIN_SPLIT_INPUTS = 6144  # with fewer, a split gains less than the launch that adds it up costs


def _sample(
    make: Inputs, tokens: int, inputs: int, outputs: int, bias: bool = False, group: int = 0, scale_rows: int = 1
) -> Sample:
    x = random_operand(make, (tokens, inputs), group, 1.0)
    weight = random_operand(make, (outputs, inputs), group, inputs**-0.5, scale_rows)
    args = *x, *weight, make.normal(outputs) if bias else None, group, scale_rows, make.dtype
    return Sample(f"{tokens}x{inputs}x{outputs} {describe_form(group, scale_rows)}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, 1, 4096, 6144)
        yield _sample(make, 64, 4096, 4096, group=128, scale_rows=128)
        yield _sample(make, 4096, 1024, 4096, bias=True)
        yield _sample(make, 4096, 1024, 4096, group=128, scale_rows=128)
    else:
        yield _sample(make, 1, 48, 27, bias=True)
        yield _sample(make, 3, 304, 140, group=128, scale_rows=128)
        yield _sample(make, 67, 80, 24, bias=True, group=32)


def _key(
    x_codes: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, group: int,
    scale_rows: int, dtype: torch.dtype,
) -> Key:  # fmt: skip
    sizes = f"{codes.shape[1]}->{len(codes)}{'' if bias is None else ' bias'}"
    return Key.of(f"{dtype_name(dtype)} {describe_form(group, scale_rows)} {sizes}", len(x_codes))


def _cost(x_codes: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, *args: Any) -> Cost:
    *_, scale_rows, dtype = args
    read_bytes = x_codes.nbytes + x_scales.nbytes + codes.nbytes + scales.nbytes // scale_rows
    return Cost(read_bytes + len(x_codes) * len(codes) * dtype.itemsize, 2 * len(x_codes) * codes.numel())


def _realize(
    make: Inputs, x_codes: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, group: int,
    scale_rows: int, dtype: torch.dtype,
) -> Sample:  # fmt: skip
    return _sample(make, len(x_codes), x_codes.shape[1], len(codes), bias is not None, group, scale_rows)


@op(samples=_samples, cost=_cost, key=_key, realize=_realize, tolerances=TOLERANCES)
def fp8_linear(
    x_codes: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, group: int,
    scale_rows: int, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """Return `linear` [tokens, outputs] in `dtype`, of the results of `quantise_fp8` and an FP8 weight.

    codes is [outputs, inputs] and scales [groups, outputs].
    """
    x = dequantise_fp8(x_codes, x_scales, group)
    weight = dequantise_fp8(codes, scales, group)
    return F.linear(x, weight, None if bias is None else bias.float()).to(dtype)


@jit()
def _group_scales(
    x_scales: tl.tensor, scales: tl.tensor, group: tl.tensor, tokens: tl.tensor, first_column: tl.tensor,
    num_tokens: tl.tensor, OUTPUTS: tl.constexpr, SHARED: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the factors of one group's sum: [tokens, 1] if the tile's outputs have a SHARED scale."""
    x_scale = tl.load(x_scales + group.to(tl.int64) * num_tokens + tl.minimum(tokens, num_tokens - 1))
    if SHARED:
        scale = tl.load(scales + group * OUTPUTS + first_column)
    else:
        columns = tl.minimum(first_column + tl.arange(0, BLOCK_N), OUTPUTS - 1)
        scale = tl.load(scales + group * OUTPUTS + columns)[None, :]
    return x_scale[:, None] * scale


@jit("num_tokens")
def _fp8_linear(
    x_codes: tl.tensor, x_scales: tl.tensor, codes: tl.tensor, scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    num_tokens: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, SHARED: tl.constexpr, STAGES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr, PROMOTE: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums one of SPLITS runs of the inputs, for BLOCK_M tokens by BLOCK_N outputs.

    out is [SPLITS, tokens, OUTPUTS]. If there are groups, BLOCK_K is one or two of them.
    """
    # Programs go down a band of tiles of tokens first, so that those which run together share both operands in L2.
    BAND_PROGRAMS: tl.constexpr = _BAND_TILES * ((OUTPUTS + BLOCK_N - 1) // BLOCK_N)
    band_start = tl.program_id(0) // BAND_PROGRAMS * _BAND_TILES
    band_tiles = tl.minimum((num_tokens + BLOCK_M - 1) // BLOCK_M - band_start, _BAND_TILES)
    place = tl.program_id(0) % BAND_PROGRAMS
    first_token = (band_start + place % band_tiles) * BLOCK_M
    first_column = place // band_tiles * BLOCK_N
    tokens = first_token + tl.arange(0, BLOCK_M)
    is_token = (tokens < num_tokens)[:, None]
    rows = tl.minimum(first_column + tl.arange(0, BLOCK_N), OUTPUTS - 1)
    inputs = tl.arange(0, GROUP if GROUP else BLOCK_K)[None, :]
    # A large tile repeats the last token where it has none, which is cheaper than a mask.
    x_mask = is_token if BLOCK_M < 64 else tl.full([BLOCK_M, 1], True, tl.int1)
    x_pointers = x_codes + tl.minimum(tokens, num_tokens - 1).to(tl.int64)[:, None] * INPUTS + inputs
    weight_pointers = codes + rows.to(tl.int64)[:, None] * INPUTS + inputs

    TRIPS: tl.constexpr = (INPUTS + BLOCK_K - 1) // BLOCK_K
    split = tl.program_id(1)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    # Stages that are given to the loop itself fetch the scales ahead too.
    for trip in tl.range(split * TRIPS // SPLITS, (split + 1) * TRIPS // SPLITS, num_stages=STAGES):
        base = trip * BLOCK_K
        x_tile, weight_tile = load_tiles(x_pointers, weight_pointers, x_mask, base, INPUTS, BLOCK_K)
        if GROUP == BLOCK_K:
            factors = _group_scales(x_scales, scales, trip, tokens, first_column, num_tokens, OUTPUTS, SHARED, BLOCK_N)
            acc += tile_product(x_tile, weight_tile) * factors
        elif GROUP:
            next_x, next_weight = load_tiles(x_pointers, weight_pointers, x_mask, base + GROUP, INPUTS, BLOCK_K)
            group = 2 * trip
            factors = _group_scales(x_scales, scales, group, tokens, first_column, num_tokens, OUTPUTS, SHARED, BLOCK_N)
            if TRIPS * BLOCK_K - INPUTS >= GROUP:  # the last trip's second tiles are all zeros, and have no scales
                group = tl.minimum(group + 1, (INPUTS - 1) // GROUP)
            else:
                group += 1
            next_factors = _group_scales(
                x_scales, scales, group, tokens, first_column, num_tokens, OUTPUTS, SHARED, BLOCK_N
            )
            acc += tile_product(x_tile, weight_tile) * factors
            acc += tile_product(next_x, next_weight) * next_factors
        elif PROMOTE:
            acc += tile_product(x_tile, weight_tile)
        else:
            acc = tl.dot(x_tile, weight_tile.T, acc)

    columns = first_column + tl.arange(0, BLOCK_N)[None, :]
    if not GROUP:
        acc *= tl.load(x_scales + tokens[:, None], mask=is_token, other=0.0)
        acc *= tl.load(scales + columns, mask=columns < OUTPUTS, other=0.0)
    if bias is not None:
        acc += tl.load(bias + columns, mask=columns < OUTPUTS, other=0.0).to(tl.float32)
    out_rows = split.to(tl.int64) * num_tokens + tokens[:, None]
    tl.store(out + out_rows * OUTPUTS + columns, acc.to(out.dtype.element_ty), mask=is_token & (columns < OUTPUTS))


@jit("num_tokens")
def _sum_splits(
    partials: tl.tensor, bias: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
    OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add up partials [SPLITS, tokens, OUTPUTS] in their order, and any bias, for BLOCK outputs of one token."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < OUTPUTS
    total = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(partials + (split * num_tokens + token) * OUTPUTS + columns, mask=mask, other=0.0)
    if bias is not None:
        total += tl.load(bias + columns, mask=mask, other=0.0).to(tl.float32)
    tl.store(out + token * OUTPUTS + columns, total.to(out.dtype.element_ty), mask=mask)


def _config(
    target: Target, block_m: int, block_n: int, block_k: int, max_stages: int, splits: int = 1, promote: bool = True
) -> Config:
    """Return a configuration with as many of the stages as the target's shared memory holds."""
    stages = min((target.shared_bytes - _SCALE_BYTES) // ((block_m + block_n) * block_k), max_stages)
    tile = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k, "SPLITS": splits, "PROMOTE": int(promote)}
    return tile | {"num_warps": 8 if block_m > 64 else 4, "num_stages": stages}


def _default(
    target: Target,
    x_codes: Tensor,
    x_scales: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    group: int,
    *_: Any,
) -> Config:
    """Return the largest tile that fills the GPU. If even small ones leave half of it idle, split the inputs."""
    tokens = next_power_of_2(len(x_codes))
    outputs, inputs = codes.shape
    depth = 256 if target.capability == 90 else 128

    def share_of_gpu(block_m: int, block_n: int) -> float:
        return cdiv(tokens, block_m) * cdiv(outputs, block_n) / target.multiprocessors

    if tokens >= 128:  # bound by the tensor cores, or by L2
        if not group and target.capability == 90 and share_of_gpu(128, 256) > 0.9:
            return _config(target, 128, 256, 128, max_stages=4, promote=False)
        if share_of_gpu(128, 128) > 0.7:
            return _config(target, 128, 128, depth, max_stages=4)
        if share_of_gpu(128, 128) > 0.35 and inputs >= _MIN_SPLIT_INPUTS:
            return _config(target, 128, 128, depth, max_stages=4, splits=2)
        if share_of_gpu(64, 128) > 0.7:
            return _config(target, 64, 128, depth, max_stages=4)

    # Bound by reading the weights, which takes many loads in flight.
    block_m = min(max(tokens, 16), 64)
    share = share_of_gpu(block_m, 64)
    if share > 1:
        return _config(target, block_m, 64, 128, max_stages=5)
    if share > 0.5 or inputs < _MIN_SPLIT_INPUTS:
        return _config(target, block_m, 64, depth, max_stages=8)
    return _config(target, block_m, 64, depth, max_stages=5, splits=2 if share > 0.25 else 4)


def _invariant(target: Target, *_: Any) -> Config:
    """Return one configuration for all batches, so that a token's sum is always in the same order."""
    return _config(target, 64, 64, 128, max_stages=6)


_SPACE = Space(
    BLOCK_M=(16, 32, 64, 128),
    BLOCK_N=(64, 128, 256),
    BLOCK_K=(128, 256),
    SPLITS=(1, 2, 4),
    PROMOTE=(0, 1),
    num_warps=(4, 8),
    num_stages=(3, 4, 5, 6),
)


@fp8_linear.implementation(
    "triton", space=_SPACE, default=_default, invariant=_invariant, unsupported=needs_fp8_products, serves=builds_for
)
def _launch(
    x_codes: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, group: int,
    scale_rows: int, dtype: torch.dtype, config: Config,
) -> Tensor:  # fmt: skip
    tokens = len(x_codes)
    outputs, inputs = codes.shape
    out = x_codes.new_empty(tokens, outputs, dtype=dtype)
    block_m = config["BLOCK_M"]
    block_n = config["BLOCK_N"]
    block_k = min(config["BLOCK_K"], 2 * group) if group else config["BLOCK_K"]
    splits = config["SPLITS"]
    partials = out if splits == 1 else out.new_empty(splits, tokens, outputs, dtype=torch.float32)
    launch(
        _fp8_linear, (cdiv(tokens, block_m) * cdiv(outputs, block_n), splits),
        x_codes, x_scales, codes, scales, bias if splits == 1 else None, partials, tokens,
        INPUTS=inputs, OUTPUTS=outputs, GROUP=group, SHARED=scale_rows % block_n == 0, STAGES=config["num_stages"],
        **{**config, "BLOCK_K": block_k},
    )  # fmt: skip
    if splits > 1:
        grid = (tokens, cdiv(outputs, _SUM_BLOCK))
        launch(_sum_splits, grid, partials, bias, out, tokens, OUTPUTS=outputs, SPLITS=splits, BLOCK=_SUM_BLOCK)
    return out
