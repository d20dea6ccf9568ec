"""Quantised products in Triton.

The weight is the left operand, which tensor cores take from registers, so a decoded tile never passes through shared
memory. No sum is split between programs.
"""

from math import gcd
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.linear.quantised import BITS, quantised_experts, quantised_linear
from tritium.kernels.linear.quantised.op import expert_outputs
from tritium.kernels.moe.expert_linear import find_pairs, gated
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Space
from tritium.kernels.runtime.target import Target


@jit()
def _tile(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, rows: tl.tensor, base: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, STEP: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Weights [BLOCK_N, BLOCK_K] from input `base`. A scale that a whole row shares is left for after the sum."""
    EACH: tl.constexpr = 2 if KIND == "int4" or KIND == "fp4" else 1
    places = base // EACH + tl.arange(0, BLOCK_K // EACH)[None, :]
    raw = tl.load(codes + rows[:, None] * (INPUTS // EACH) + places, mask=places < INPUTS // EACH, other=0)
    if EACH == 2:
        raw = tl.interleave(raw & 15, raw >> 4)
    # Floats are made by moving bits, since a GPU converts integers at a fraction of that rate.
    if KIND == "int4":
        values = (raw.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 8 * (zeros is None))
    elif KIND == "int8":
        values = (raw.to(tl.int32) ^ 0x4B000080).to(tl.float32, bitcast=True) - (2.0**23 + 128)
    elif KIND == "fp8":
        bits = raw.to(tl.int32)
        values = ((bits & 127) << 20 | (bits & 128) << 24).to(tl.float32, bitcast=True) * 2.0**120
    elif KIND == "fp4":
        bits = raw.to(tl.int32)
        values = ((bits & 7) << 22 | (bits & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126
    else:
        values = raw.to(tl.float32)
    if GROUP:
        groups = tl.minimum(base + tl.arange(0, BLOCK_K // STEP) * STEP, INPUTS - 1) // GROUP
        own, values = groups[None, :] * OUTPUTS + rows[:, None], values.reshape(BLOCK_N, BLOCK_K // STEP, STEP)
        if zeros is not None:
            values -= tl.load(zeros + own).to(tl.float32)[:, :, None]
        values = (values * tl.load(scales + own).to(tl.float32)[:, :, None]).reshape(BLOCK_N, BLOCK_K)
    elif zeros is not None:
        values -= tl.load(zeros + rows).to(tl.float32)[:, None]
    return values


@jit()
def _finish(
    acc: tl.tensor, scales: tl.tensor, output_scales: tl.tensor, bias: tl.tensor, rows: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    if output_scales is not None:
        acc *= tl.load(output_scales + rows)[:, None]
    if not GROUP:
        acc *= tl.load(scales + rows).to(tl.float32)[:, None]
    if bias is not None:
        acc += tl.load(bias + rows).to(tl.float32)[:, None]
    return acc


@jit("num_tokens")
def _quantised_linear(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, bias: tl.tensor, out: tl.tensor,
    output_scales: tl.tensor,
    num_tokens: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    STEP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # Neighbouring programs share their weights.
    token_tiles = (num_tokens + BLOCK_M - 1) // BLOCK_M
    tokens = (tl.program_id(0) % token_tiles * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[None, :]
    columns = tl.program_id(0) // token_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    rows, acc = tl.minimum(columns, OUTPUTS - 1).to(tl.int64), tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for base in range(0, INPUTS, BLOCK_K):
        inputs = base + tl.arange(0, BLOCK_K)[:, None]
        own = tl.load(x + tokens * INPUTS + inputs, mask=(tokens < num_tokens) & (inputs < INPUTS), other=0.0)
        weights = _tile(codes, scales, zeros, rows, base, OUTPUTS, INPUTS, KIND, GROUP, STEP, BLOCK_N, BLOCK_K)
        acc = tl.dot(weights.to(own.dtype), own, acc, input_precision="ieee")
    result, mask = (
        _finish(acc, scales, output_scales, bias, rows, GROUP),
        (tokens < num_tokens) & (columns < OUTPUTS)[:, None],
    )
    tl.store(out + tokens * OUTPUTS + columns[:, None], result.to(out.dtype.element_ty), mask=mask)


@jit()
def _quantised_experts(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, bias: tl.tensor, order: tl.tensor,
    starts: tl.tensor, out: tl.tensor, limit: tl.tensor, alpha: tl.tensor, output_scales: tl.tensor,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, ROW: tl.constexpr, GROUPS: tl.constexpr, SHARING: tl.constexpr,
    GATE: tl.constexpr, LIMITED: tl.constexpr, BLOCK_E: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, STEP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    column_tiles: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    expert, skipped = find_pairs(starts, tl.program_id(0) // column_tiles, EXPERTS, BLOCK_E, BLOCK_M)
    if expert > EXPERTS:
        return
    places = tl.load(starts + expert) + skipped + tl.arange(0, BLOCK_M)[None, :]
    live = places < tl.load(starts + expert + 1)
    pairs = tl.load(order + places, mask=live, other=0).to(tl.int64)
    columns = tl.program_id(0) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    target, mask = out + pairs * WIDTH + columns[:, None], live & (columns < WIDTH)[:, None]
    if expert == EXPERTS:
        tl.store(target, tl.zeros([BLOCK_N, BLOCK_M], out.dtype.element_ty), mask=mask)
        return

    first, rows = expert.to(tl.int64) * OUTPUTS, tl.minimum(columns, WIDTH - 1)
    codes, scales = codes + first * ROW, scales + first * GROUPS
    if zeros is not None:
        zeros += first * GROUPS
    if bias is not None:
        bias += first
    if output_scales is not None:
        output_scales += first
    acc, up = tl.zeros([BLOCK_N, BLOCK_M], tl.float32), tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for base in range(0, INPUTS, BLOCK_K):
        inputs = base + tl.arange(0, BLOCK_K)[:, None]
        own = tl.load(x + pairs // SHARING * INPUTS + inputs, mask=live & (inputs < INPUTS), other=0.0)
        weights = _tile(codes, scales, zeros, rows, base, OUTPUTS, INPUTS, KIND, GROUP, STEP, BLOCK_N, BLOCK_K)
        acc = tl.dot(weights.to(own.dtype), own, acc, input_precision="ieee")
        if GATE != "":
            ups = _tile(codes, scales, zeros, rows + WIDTH, base, OUTPUTS, INPUTS, KIND, GROUP, STEP, BLOCK_N, BLOCK_K)
            up = tl.dot(ups.to(own.dtype), own, up, input_precision="ieee")
    acc = _finish(acc, scales, output_scales, bias, rows, GROUP)
    if GATE != "":
        acc = gated(acc, _finish(up, scales, output_scales, bias, rows + WIDTH, GROUP), limit, alpha, GATE, LIMITED)
    tl.store(target, acc.to(out.dtype.element_ty), mask=mask)


def _config(tokens: int, columns: int, depth: int, warps: int, stages: int) -> Config:
    return {"BLOCK_M": tokens, "BLOCK_N": columns, "BLOCK_K": depth, "num_warps": warps, "num_stages": stages}


def _by_tokens(target: Target, x: Tensor, tokens: int, outputs: int, products: int = 1) -> Config:
    if x.dtype == torch.float32:
        return _config(16, 32, 32 if target.capability else 128, 4, 3)
    if tokens <= 16:  # bound by reading the weights, which takes many programs
        is_wide = outputs >= 64 * target.multiprocessors
        return _config(16, 64, 128 // products, 4, 4) if is_wide else _config(16, 32, 256 // products, 4, 4)
    return _config(64, 64, 64, 4, 4) if tokens <= 64 or products > 1 else _config(128, 128, 64, 8, 3)


def _default(target: Target, x: Tensor, codes: Tensor, *_: Any) -> Config:
    return _by_tokens(target, x, next_power_of_2(len(x)), len(codes))


def _for_experts(target: Target, x: Tensor, codes: Tensor, *args: Any) -> Config:
    pairs, products = next_power_of_2(len(x)) * (len(args[5]) // len(x)), 1 + bool(args[7])
    return _by_tokens(target, x, pairs // len(codes), min(pairs, len(codes)) * codes.shape[1] // products, products)


def _invariant(target: Target, x: Tensor, *_: Any) -> Config:
    return _by_tokens(target, x, 64, 0)


def _constants(x: Tensor, codes: Tensor, kind: str, group: int, config: Config) -> dict[str, Any]:
    assert x.shape[-1] * BITS[kind] == 8 * codes.shape[-1] * codes.element_size()
    step = gcd(group, config["BLOCK_K"])
    return {"OUTPUTS": codes.shape[-2], "INPUTS": x.shape[-1], "KIND": kind, "GROUP": group, "STEP": step, **config}


_SPACE = Space(
    BLOCK_M=(16, 64, 128), BLOCK_N=(16, 32, 64, 128), BLOCK_K=(64, 128, 256), num_warps=(4, 8), num_stages=(3, 4, 5)
)


@quantised_linear.implementation("triton", space=_SPACE, default=_default, invariant=_invariant)
def _linear(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, kind: str, group: int,
    config: Config, output_scales: Tensor | None = None,
) -> Tensor:  # fmt: skip
    out, tokens = x.new_empty(*x.shape[:-1], len(codes)), x.numel() // x.shape[-1]
    launch(
        _quantised_linear, (cdiv(tokens, config["BLOCK_M"]) * cdiv(len(codes), config["BLOCK_N"]),),
        x.contiguous(), codes, scales, zeros, bias, out, output_scales, tokens,
        **_constants(x, codes, kind, group, config),
    )  # fmt: skip
    return out


@quantised_experts.implementation("triton", space=_SPACE, default=_for_experts, invariant=_invariant)
def _experts(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, kind: str, group: int,
    order: Tensor, starts: Tensor, gate: str, limit: float, alpha: float, config: Config, output_scales: Tensor | None = None,
) -> Tensor:  # fmt: skip
    out, experts = expert_outputs(x, codes, order, gate), len(codes)
    tiles = min(len(order) // config["BLOCK_M"] + experts + 1, len(order))
    launch(
        _quantised_experts, (tiles * cdiv(out.shape[2], config["BLOCK_N"]),), x, codes, scales, zeros, bias, order,
        starts, out, float(limit), float(alpha), output_scales, EXPERTS=experts, WIDTH=out.shape[2], ROW=codes.shape[2],
        GROUPS=scales.shape[1], SHARING=out.shape[1] // x.shape[1], GATE=gate, LIMITED=limit > 0,
        BLOCK_E=next_power_of_2(experts + 1), **_constants(x, codes, kind, group, config),
    )  # fmt: skip
    return out
