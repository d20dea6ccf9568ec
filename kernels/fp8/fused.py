"""`quantise_fp8` in one launch with the op before it: the residual add and RMSNorm, or SwiGLU.

Values are still rounded to the model's dtype in between, so fusing changes no result.
"""

from collections.abc import Iterator

from torch import Tensor

from tritium.kernels.fp8.quantise import (
    TILE_SPACE,
    builds_for,
    default_tile,
    describe_scales,
    empty_quantised,
    needs_fp8_products,
    quantise_fp8,
    random_static_scale,
    store_quantised,
    tile_of,
)
from tritium.kernels.layers.gated_activation import silu_gate
from tritium.kernels.layers.norm import add_rms_norm
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Sample, Space, op
from tritium.kernels.runtime.target import Target


def _cases(make: Inputs) -> list[tuple[int, int, bool, int]]:
    """Return the samples' tokens, inputs, whether the scale is static, and group."""
    if make.full_size:
        return [(1, 4096, False, 0), (2048, 7168, False, 128), (64, 5120, True, 0)]
    return [(1, 48, False, 0), (7, 304, False, 128), (5, 80, True, 0)]


def _norm_sample(make: Inputs, tokens: int, hidden: int, is_static: bool, group: int) -> Sample:
    static_scale = random_static_scale(make) if is_static else None
    norm = make.normal(tokens, hidden), make.normal(tokens, hidden), make.normal(hidden), 1e-5
    return Sample(f"{tokens}x{hidden} {describe_scales(static_scale, group)}", (*norm, static_scale, group))


def _norm_samples(make: Inputs) -> Iterator[Sample]:
    for case in _cases(make):
        yield _norm_sample(make, *case)


@op(
    samples=_norm_samples,
    cost=lambda x, *_: Cost(3 * x.nbytes + x.numel(), 7 * x.numel()),
    key=lambda x, *args: quantise_fp8.key(x, *args[-2:]),
    realize=lambda make, x, *args: _norm_sample(make, len(x), x.shape[1], args[-2] is not None, args[-1]),
)
def add_rms_norm_fp8(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, static_scale: Tensor | None, group: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes and scales of `add_rms_norm`'s normalised rows, and its sum [tokens, hidden]."""
    normed, total = add_rms_norm(x, residual, weight, eps)
    codes, scales = quantise_fp8(normed, static_scale, group)
    return codes, scales, total


@jit("num_tokens")
def _add_rms_norm_fp8(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, static_scale: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    total: tl.tensor, num_tokens: tl.tensor, eps: tl.tensor,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes BLOCK_T whole rows."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    columns = tl.arange(0, BLOCK_K)[None, :]
    mask = (tokens < num_tokens)[:, None] & (columns < INPUTS)
    offsets = tokens[:, None] * INPUTS + columns
    gain = tl.load(weight + columns, mask=columns < INPUTS, other=0.0)
    summed = tl.load(x + offsets, mask=mask, other=0.0) + tl.load(residual + offsets, mask=mask, other=0.0)
    tl.store(total + offsets, summed, mask=mask)

    values = summed.to(tl.float32)
    unit = values * tl.rsqrt(tl.sum(values * values, 1) / INPUTS + eps)[:, None]
    normed = (unit.to(gain.dtype) * gain).to(summed.dtype)
    store_quantised(normed.to(tl.float32), static_scale, codes, scales, tokens, 0, num_tokens, INPUTS, GROUP)


def _norm_default(target: Target, x: Tensor, *_: object) -> Config:
    width = next_power_of_2(x.shape[1])
    return {"BLOCK_T": max(1024 // width, 1), "num_warps": min(max(width // 512, 4), 16)}


@add_rms_norm_fp8.implementation(
    "triton",
    space=Space(BLOCK_T=(1, 2, 4), num_warps=(4, 8, 16)),
    default=_norm_default,
    unsupported=needs_fp8_products,
    serves=builds_for,
)
def _launch_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, static_scale: Tensor | None, group: int, config: Config
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, hidden = x.shape
    codes, scales = empty_quantised(x, hidden, group)
    total = x.new_empty(tokens, hidden)
    launch(
        _add_rms_norm_fp8, (cdiv(tokens, config["BLOCK_T"]),),
        x.contiguous(), residual.contiguous(), weight, static_scale, codes, scales, total, tokens, eps,
        INPUTS=hidden, GROUP=group, BLOCK_K=max(next_power_of_2(hidden), group), **config,
    )  # fmt: skip
    return codes, scales, total


def _gate_sample(make: Inputs, tokens: int, width: int, is_static: bool, group: int) -> Sample:
    static_scale = random_static_scale(make) if is_static else None
    name = f"{tokens}x{width} {describe_scales(static_scale, group)}"
    return Sample(name, (make.normal(tokens, 2 * width), static_scale, group))


def _gate_samples(make: Inputs) -> Iterator[Sample]:
    for case in _cases(make):
        yield _gate_sample(make, *case)


@op(
    samples=_gate_samples,
    cost=lambda gate_up, *_: Cost(gate_up.nbytes + gate_up.numel() // 2, 4 * gate_up.numel()),
    key=quantise_fp8.key,
    realize=lambda make, x, scale, group: _gate_sample(make, len(x), x.shape[1] // 2, scale is not None, group),
)
def silu_gate_fp8(gate_up: Tensor, static_scale: Tensor | None, group: int) -> tuple[Tensor, Tensor]:
    """Return the codes and scales of `silu_gate` of gate_up [tokens, 2 * width]."""
    return quantise_fp8(silu_gate(gate_up), static_scale, group)


@jit("num_tokens")
def _silu_gate_fp8(
    gate_up: tl.tensor, static_scale: tl.tensor, codes: tl.tensor, scales: tl.tensor, num_tokens: tl.tensor,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program makes BLOCK_K codes of BLOCK_T tokens."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    first_column = tl.program_id(1) * BLOCK_K
    columns = first_column + tl.arange(0, BLOCK_K)[None, :]
    mask = (tokens < num_tokens)[:, None] & (columns < INPUTS)
    gate_pointers = gate_up + tokens[:, None] * (2 * INPUTS) + columns
    gate = tl.load(gate_pointers, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(gate_pointers + INPUTS, mask=mask, other=0.0)
    inner = (gate / (1.0 + tl.exp(-gate))).to(up.dtype) * up
    store_quantised(inner.to(tl.float32), static_scale, codes, scales, tokens, first_column, num_tokens, INPUTS, GROUP)


def _gate_default(target: Target, gate_up: Tensor, static_scale: Tensor | None, group: int) -> Config:
    return default_tile(len(gate_up), gate_up.shape[1] // 2, static_scale, group)


@silu_gate_fp8.implementation(
    "triton", space=TILE_SPACE, default=_gate_default, unsupported=needs_fp8_products, serves=builds_for
)
def _launch_gate(gate_up: Tensor, static_scale: Tensor | None, group: int, config: Config) -> tuple[Tensor, Tensor]:
    tokens = len(gate_up)
    width = gate_up.shape[1] // 2
    codes, scales = empty_quantised(gate_up, width, group)
    tile = tile_of(width, static_scale, group, config)
    grid = (cdiv(tokens, tile["BLOCK_T"]), cdiv(width, tile["BLOCK_K"]))
    launch(_silu_gate_fp8, grid, gate_up.contiguous(), static_scale, codes, scales, tokens, **tile)
    return codes, scales
