"""Residual add and RMSNorm in one pass."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.launch import launch
from tritium.kernels.registry import Config, Cost, Inputs, Sample, Space, op, shape_key
from tritium.kernels.target import Target


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Scale the last axis to unit root mean square in float32, and round before the weight as transformers does."""
    wide = x.float()
    return (wide * (wide * wide).mean(-1, keepdim=True).add_(eps).rsqrt_()).to(x.dtype) * weight


def _samples(make: Inputs) -> Iterator[Sample]:
    for tokens, hidden in [(1, 4096), (2048, 1024), (64, 5120)] if make.full_size else [(1, 64), (7, 72)]:
        args = make.normal(tokens, hidden), make.normal(tokens, hidden), make.normal(hidden), 1e-5
        yield Sample(f"{tokens}x{hidden}", args)


@op(samples=_samples, cost=lambda x, *_: Cost(4 * x.nbytes, 5 * x.numel()), key=lambda x, *_: shape_key(x))
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Add x to residual, both [tokens, hidden]. Return the sum normalised and scaled by weight, and the sum."""
    total = x + residual
    return rms_norm(total, weight, eps), total


@jit("num_tokens")
def _add_rms_norm(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, normed: tl.tensor, total: tl.tensor,
    num_tokens: tl.tensor, eps: tl.tensor,
    HIDDEN: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    columns = tl.arange(0, BLOCK_H)[None, :]
    mask = (tokens < num_tokens) & (columns < HIDDEN)
    offsets = tokens.to(tl.int64) * HIDDEN + columns
    scale = tl.load(weight + columns, mask=columns < HIDDEN)
    summed = tl.load(x + offsets, mask=mask, other=0.0) + tl.load(residual + offsets, mask=mask, other=0.0)
    tl.store(total + offsets, summed, mask=mask)
    wide = summed.to(tl.float32)
    unit = wide * tl.rsqrt(tl.sum(wide * wide, 1) / HIDDEN + eps)[:, None]
    tl.store(normed + offsets, unit.to(summed.dtype) * scale, mask=mask)


def _default(target: Target, x: Tensor, *_: object) -> Config:
    width = next_power_of_2(x.shape[1])
    return {"BLOCK_T": max(1024 // width, 1), "num_warps": min(max(width // 512, 4), 16)}


@add_rms_norm.implementation("triton", space=Space(BLOCK_T=(1, 2, 4), num_warps=(2, 4, 8, 16)), default=_default)
def _launch(x: Tensor, residual: Tensor, weight: Tensor, eps: float, config: Config) -> tuple[Tensor, Tensor]:
    (tokens, hidden), normed, total = x.shape, torch.empty_like(x), torch.empty_like(x)
    grid = (cdiv(tokens, config["BLOCK_T"]),)
    launch(
        _add_rms_norm, grid, x, residual, weight, normed, total, tokens, eps,
        HIDDEN=hidden, BLOCK_H=next_power_of_2(hidden), **config,
    )  # fmt: skip
    return normed, total
