"""`quantised_experts` in Triton: one launch for all experts, with the gate fused in."""

from typing import Any

import torch
from torch import Tensor

from tritium.kernels.linear.quantised.layout import PackedMatrix
from tritium.kernels.linear.quantised.op import Call, expert_outputs, quantised_experts
from tritium.kernels.linear.quantised.product import (
    MANY_TOKENS,
    clamp_rows,
    finish_sums,
    kernel_tensors,
    multiply_rows,
    tile_config,
    tile_for,
    weight_constants,
)
from tritium.kernels.moe.expert_linear import gated
from tritium.kernels.moe.tiles import Tiling, find_tile
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Space
from tritium.kernels.runtime.target import Target


@jit("num_pairs")
def _quantised_experts(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, output_scales: tl.tensor, bias: tl.tensor,
    order: tl.tensor, starts: tl.tensor, out: tl.tensor, num_pairs: tl.tensor, limit: tl.tensor, alpha: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, STEP: tl.constexpr,
    SCALE_WORDS: tl.constexpr, ZERO_WORDS: tl.constexpr,
    ROW_ELEMENTS: tl.constexpr, GROUPS: tl.constexpr, SHARING: tl.constexpr, GATE: tl.constexpr, LIMITED: tl.constexpr,
    EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, FEW_PAIRS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program multiplies a tile of pairs by BLOCK_N rows of their expert's weight. SHARING pairs share an input."""
    halves: tl.constexpr = 1 if GATE == "" else 2
    width: tl.constexpr = OUTPUTS // halves
    block_width: tl.constexpr = BLOCK_N // halves
    # Neighbouring programs share their pairs, and the next few their expert, so both stay in the cache.
    column_tiles: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0) // column_tiles
    first_column = tl.program_id(0) % column_tiles * block_width
    expert, pairs, live = find_tile(order, starts, tile, num_pairs, EXPERTS, BLOCK_E, BLOCK_M, FEW_PAIRS)
    if expert > EXPERTS:
        return
    columns = first_column + tl.arange(0, block_width)[:, None]
    if expert == EXPERTS:  # padding
        nothing = tl.zeros([block_width, BLOCK_M], out.dtype.element_ty)
        tl.store(out + pairs[None, :] * width + columns, nothing, mask=live[None, :] & (columns < width))
        return

    first_row = expert.to(tl.int64) * OUTPUTS
    scales += first_row * GROUPS
    if zeros is not None:
        zeros += first_row * GROUPS
    if output_scales is not None:
        output_scales += first_row
    if bias is not None:
        bias += first_row

    # A gate's two halves alternate in runs of 8 rows, because a thread holds the sums of rows that are 8 apart.
    lanes = tl.arange(0, BLOCK_N)
    rows = clamp_rows(first_column, lanes // (8 * halves) * 8 + lanes % 8, width) + lanes // 8 % halves * width
    sums = multiply_rows(
        x + pairs // SHARING * INPUTS, live, codes + (first_row + rows) * ROW_ELEMENTS, scales, zeros, rows,
        INPUTS, OUTPUTS, KIND, GROUP, STEP, SCALE_WORDS, ZERO_WORDS, BLOCK_K,
    )  # fmt: skip
    sums = finish_sums(sums, scales, output_scales, bias, rows[:, None], GROUP)
    if GATE == "":
        result = sums
    else:
        by_half = sums.reshape(BLOCK_N // 16, 2, 8, BLOCK_M).permute(0, 2, 3, 1)
        opened, up = tl.split(by_half.reshape(block_width, BLOCK_M, 2))
        result = gated(opened, up, limit, alpha, GATE, LIMITED)
    mask = live[None, :] & (columns < width)
    tl.store(out + pairs[None, :] * width + columns, result.to(out.dtype.element_ty), mask=mask)


def _default(target: Target, *args: Any) -> Config:
    call = Call.of(*args)
    experts, outputs, _ = call.shape
    max_pairs = next_power_of_2(len(call.x)) * call.top_k
    pairs_each = next_power_of_2(max_pairs // experts)
    if pairs_each >= 128:  # there are programs enough for the largest tile
        return tile_for(target, call.x.dtype, call.form.kind, MANY_TOKENS)
    config = tile_for(target, call.x.dtype, call.form.kind, pairs_each)
    num_wide_programs = min(max_pairs, experts) * cdiv(outputs, 128)
    if config["BLOCK_N"] == 64 and target.capability == 90 and num_wide_programs >= 8 * target.multiprocessors:
        return config | {"BLOCK_N": 128, "num_stages": 3}  # half as many programs look for their pairs
    return config


def _invariant(target: Target, x: Tensor, *_: Any) -> Config:
    """Return one configuration for all batches."""
    if x.dtype == torch.float32:
        return tile_for(target, x.dtype, "plain", 1)
    return tile_config(32, 64, 128, num_warps=4, num_stages=4)


_SPACE = Space(
    BLOCK_M=(16, 32, 64, 128, 256),
    BLOCK_N=(32, 64, 128, 256),
    BLOCK_K=(64, 128, 256),
    num_warps=(4, 8),
    num_stages=(3, 4, 5),
).where(lambda config: config["BLOCK_M"] * config["BLOCK_N"] <= 4096 * config["num_warps"])  # the sums fit in registers


@quantised_experts.implementation("triton", space=_SPACE, default=_default, invariant=_invariant)
def _launch(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, kind: str, group: int,
    order: Tensor, starts: Tensor, gate: str, limit: float, alpha: float, config: Config,
    output_scales: Tensor | None = None,
) -> Tensor:  # fmt: skip
    out = expert_outputs(x, codes, order, gate)
    weight = kernel_tensors(PackedMatrix(codes, scales, zeros, output_scales), kind, x.shape[-1])
    tiling = Tiling.of(len(x), order, starts, config["BLOCK_M"])
    grid = (tiling.num_tiles * cdiv(codes.shape[1], config["BLOCK_N"]),)
    launch(
        _quantised_experts, grid, x, *weight, bias, order, starts, out, len(order), float(limit), float(alpha),
        GROUPS=scales.shape[1], SHARING=out.shape[1] // x.shape[1],
        GATE=gate, LIMITED=limit > 0, **weight_constants(x, weight, kind, group, config["BLOCK_N"], config),
        **tiling.constants, **config,
    )  # fmt: skip
    return out
