"""`quantised_linear` in Triton.

A few tokens make too few tiles to fill a GPU, so the inputs are divided too, in two ways. Both add in a fixed order.

- *Splits* go to different programs (split-K), and a second kernel adds their sums.
- *Slices* stay in one program. Tensor cores need 64 rows, which can be 16 outputs in 4 slices. Each slice of the weight
  is then multiplied with each slice of x, and only the matching products are kept. That wastes arithmetic, of which a
  few tokens need little, and saves the second kernel.
"""

from math import gcd, lcm
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.linear.quantised.layout import PackedMatrix
from tritium.kernels.linear.quantised.op import Call, quantised_linear
from tritium.kernels.linear.quantised.product import (
    clamp_rows,
    finish_sums,
    kernel_tensors,
    multiply_rows,
    tile_config,
    tile_for,
    weight_constants,
)
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Space
from tritium.kernels.runtime.target import Target

_SUM_BLOCK = 512
_MIN_SPLIT_INPUTS = 1024  # a shorter split saves less time than the second kernel takes
_ROOM_FOR_WIDE_SLICES = 128 * 1024  # bytes of shared memory, which sm_86 and sm_89 lack
_UNDIVIDED = {"SPLITS": 1, "SLICES": 1}
_PART_ALIGNMENT = 32  # inputs: a block of interleaved codes


@jit("num_tokens")
def _quantised_linear(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, output_scales: tl.tensor, bias: tl.tensor,
    out: tl.tensor, num_tokens: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROW_ELEMENTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    STEP: tl.constexpr, SCALE_WORDS: tl.constexpr, ZERO_WORDS: tl.constexpr, SPLITS: tl.constexpr, SLICES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums one split of the inputs for BLOCK_M tokens and BLOCK_N outputs.

    out is [SPLITS, tokens, OUTPUTS]. If there are several splits it is float32, and `_add_splits` finishes it.
    """
    parts: tl.constexpr = SPLITS * SLICES
    span: tl.constexpr = INPUTS // parts
    # Neighbouring programs take the same outputs, so that they share the weights in the cache.
    token_tiles = (num_tokens + BLOCK_M - 1) // BLOCK_M
    first_token = (tl.program_id(0) % token_tiles * BLOCK_M).to(tl.int64)
    first_output = tl.program_id(0) // token_tiles * BLOCK_N
    split = tl.program_id(1)

    token_lanes = tl.arange(0, SLICES * BLOCK_M)
    token_slices = token_lanes // BLOCK_M
    lane_tokens = first_token + token_lanes % BLOCK_M
    x_rows = x + lane_tokens * INPUTS + (split * SLICES + token_slices) * span
    row_lanes = tl.arange(0, SLICES * BLOCK_N)
    row_slices = row_lanes // BLOCK_N
    row_parts = split * SLICES + row_slices
    rows = clamp_rows(first_output, row_lanes % BLOCK_N, OUTPUTS)
    code_rows = codes + rows.to(tl.int64) * ROW_ELEMENTS + row_parts * (ROW_ELEMENTS // parts)
    places = rows + row_parts * (span // GROUP * OUTPUTS) if GROUP else rows
    sums = multiply_rows(
        x_rows, lane_tokens < num_tokens, code_rows, scales, zeros, places,
        span, OUTPUTS, KIND, GROUP, STEP, SCALE_WORDS, ZERO_WORDS, BLOCK_K,
    )  # fmt: skip
    if SLICES > 1:
        sums = tl.where(row_slices[:, None] == token_slices[None, :], sums, 0.0)
        sums = tl.sum(sums.reshape(SLICES * BLOCK_N, SLICES, BLOCK_M), 1)
        sums = tl.sum(sums.reshape(SLICES, BLOCK_N, BLOCK_M), 0)

    tokens = first_token + tl.arange(0, BLOCK_M)[None, :]
    outputs = first_output + tl.arange(0, BLOCK_N)[:, None]
    if SPLITS == 1:
        sums = finish_sums(sums, scales, output_scales, bias, tl.minimum(outputs, OUTPUTS - 1), GROUP)
    pointers = out + (split * num_tokens + tokens) * OUTPUTS + outputs
    tl.store(pointers, sums.to(out.dtype.element_ty), mask=(tokens < num_tokens) & (outputs < OUTPUTS))


@jit()
def _add_splits(
    partial_sums: tl.tensor, scales: tl.tensor, output_scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    OUTPUTS: tl.constexpr, GROUP: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program finishes BLOCK outputs of one token, from partial_sums [SPLITS, tokens, OUTPUTS]."""
    token = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exists = outputs < OUTPUTS
    sums = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(partial_sums + (split * tl.num_programs(0) + token) * OUTPUTS + outputs, mask=exists, other=0.0)
    sums = finish_sums(sums, scales, output_scales, bias, tl.minimum(outputs, OUTPUTS - 1), GROUP)
    tl.store(out + token * OUTPUTS + outputs, sums.to(out.dtype.element_ty), mask=exists)


def _parts_to_fill(num_slots: int, num_tiles: int, max_parts: int) -> int:
    """Return the power of two, up to 4 and up to `max_parts`, by which the tiles can multiply within one wave."""
    parts = max(min(num_slots // num_tiles, max_parts, 4), 1)
    return 1 << parts.bit_length() - 1


def _default(target: Target, *args: Any) -> Config:
    call = Call.of(*args)
    outputs, inputs = call.shape
    tokens = next_power_of_2(len(call.x))
    config = tile_for(target, call.x.dtype, call.form.kind, tokens) | _UNDIVIDED
    if config["BLOCK_N"] == 256 and 2 * cdiv(tokens, 128) * cdiv(outputs, 256) <= target.multiprocessors:
        config["BLOCK_N"] = 128
    num_tiles = cdiv(tokens, config["BLOCK_M"]) * cdiv(outputs, config["BLOCK_N"])
    num_slots = target.multiprocessors * (3 if config["num_warps"] == 4 else 1)

    if tokens <= 8 and call.x.dtype != torch.float32:
        slices = _parts_to_fill(num_slots, num_tiles, inputs // config["BLOCK_K"])
        if slices * tokens > 16 and target.shared_bytes < _ROOM_FOR_WIDE_SLICES:
            config["num_stages"] -= 1
        return config | {"SLICES": slices, "BLOCK_M": max(tokens, 16 // slices), "BLOCK_N": 64 // slices}
    return config | {"SPLITS": _parts_to_fill(num_slots, num_tiles, inputs // _MIN_SPLIT_INPUTS)}


def _invariant(target: Target, x: Tensor, *_: Any) -> Config:
    """Return one configuration for all batches."""
    if x.dtype == torch.float32:
        return tile_for(target, x.dtype, "plain", 1) | _UNDIVIDED
    return tile_config(64, 64, 64, num_warps=4, num_stages=4) | _UNDIVIDED


def _fits(config: Config) -> bool:
    """Return whether the tile, with its slices, has a size that tensor cores take and registers hold."""
    rows = config["SLICES"] * config["BLOCK_N"]
    columns = config["SLICES"] * config["BLOCK_M"]
    return 32 <= rows <= 256 and 16 <= columns <= 256 and rows * columns <= 4096 * config["num_warps"]


_SPACE = Space(
    BLOCK_M=(4, 8, 16, 32, 64, 128, 256),
    BLOCK_N=(16, 32, 64, 128, 256),
    BLOCK_K=(64, 128, 256),
    num_warps=(4, 8),
    num_stages=(3, 4, 5),
    SPLITS=(1, 2, 4),
    SLICES=(1, 2, 4),
).where(_fits)


def _divided_evenly(config: Config, inputs: int, group: int) -> Config:
    """Return the configuration with as many of its splits and slices as divide the inputs into whole groups."""
    num_runs, remainder = divmod(inputs, lcm(group or 1, _PART_ALIGNMENT))
    max_parts = 1 if remainder else num_runs
    slices = gcd(config["SLICES"], max_parts)
    splits = gcd(config["SPLITS"], max_parts // slices)
    growth = config["SLICES"] // slices  # so that the tile keeps its size
    blocks = {"BLOCK_M": growth * config["BLOCK_M"], "BLOCK_N": growth * config["BLOCK_N"]}
    return {**config, **blocks, "SLICES": slices, "SPLITS": splits}


@quantised_linear.implementation("triton", space=_SPACE, default=_default, invariant=_invariant)
def _launch(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, kind: str, group: int,
    config: Config, output_scales: Tensor | None = None,
) -> Tensor:  # fmt: skip
    outputs = len(codes)
    inputs = x.shape[-1]
    tokens = x.numel() // inputs
    weight = kernel_tensors(PackedMatrix(codes, scales, zeros, output_scales), kind, inputs)
    config = _divided_evenly(config, inputs, group)
    splits = config["SPLITS"]

    out = x.new_empty(*x.shape[:-1], outputs)
    sums = out if splits == 1 else x.new_empty(splits, tokens, outputs, dtype=torch.float32)
    grid = (cdiv(tokens, config["BLOCK_M"]) * cdiv(outputs, config["BLOCK_N"]), splits)
    constants = weight_constants(x, weight, kind, group, config["SLICES"] * config["BLOCK_N"], config)
    launch(_quantised_linear, grid, x.contiguous(), *weight, bias, sums, tokens, **constants, **config)
    if splits > 1:
        launch(
            _add_splits, (tokens, cdiv(outputs, _SUM_BLOCK)), sums, weight.scales, output_scales, bias, out,
            OUTPUTS=outputs, GROUP=group, SPLITS=splits, BLOCK=_SUM_BLOCK,
        )  # fmt: skip
    return out
