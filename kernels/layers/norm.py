"""RMSNorm and LayerNorm, with the residual add in the same pass."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Op, Sample, Space, op, shape_key
from tritium.kernels.runtime.target import Target


def normalised(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Scale the last axis to unit root mean square in float32. As in transformers, it is then rounded to the weight's
    dtype: Llama's is the model's, and Gemma's is float32."""
    wide = x.float()
    unit = wide * (wide * wide).mean(-1, keepdim=True).add_(eps).rsqrt_()
    return unit.mul_(weight) if x is wide else (unit.to(weight.dtype) * weight).to(x.dtype)


def _declare(matrices: int, vectors: int) -> Callable[[Callable[..., Any]], Op]:
    def samples(make: Inputs) -> Iterator[Sample]:
        for tokens, hidden in [(1, 4096), (2048, 1024), (64, 5120)] if make.full_size else [(1, 64), (7, 72)]:
            dtype = torch.float32 if vectors == 1 and tokens in (7, 64) else make.dtype
            rows = (make.normal(tokens, hidden) + 0.5 for _ in range(matrices))
            yield Sample(
                f"{tokens}x{hidden}", (*rows, *(make.normal(hidden, dtype=dtype) for _ in range(vectors)), 1e-5)
            )

    return op(
        samples=samples, cost=lambda x, *_: Cost(2 * matrices * x.nbytes, 5 * x.numel()), key=lambda x, *_: shape_key(x)
    )


@_declare(matrices=1, vectors=1)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Each row of x [tokens, hidden] at unit root mean square, times weight [hidden], which may be float32."""
    return normalised(x, weight, eps)


@_declare(matrices=2, vectors=1)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Add x to residual, both [tokens, hidden]. Return the sum normalised and scaled by weight, and the sum."""
    total = x + residual
    return normalised(total, weight, eps), total


@_declare(matrices=2, vectors=2)
def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`add_rms_norm` with the mean taken out first, and a bias."""
    total = x + residual
    return F.layer_norm(total, total.shape[1:], weight, bias, eps), total


@jit("num_tokens")
def _norm(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor, normed: tl.tensor, total: tl.tensor,
    num_tokens: tl.tensor, eps: tl.tensor,
    HIDDEN: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    columns = tl.arange(0, BLOCK_H)[None, :]
    mask = (tokens < num_tokens) & (columns < HIDDEN)
    offsets = tokens.to(tl.int64) * HIDDEN + columns
    scale = tl.load(weight + columns, mask=columns < HIDDEN)
    summed = tl.load(x + offsets, mask=mask, other=0.0)
    if residual is not None:
        summed += tl.load(residual + offsets, mask=mask, other=0.0)
        tl.store(total + offsets, summed, mask=mask)
    wide = summed.to(tl.float32)
    if bias is not None:
        wide = tl.where(mask, wide - tl.sum(wide, 1)[:, None] / HIDDEN, 0.0)
    unit = wide * tl.rsqrt(tl.sum(wide * wide, 1) / HIDDEN + eps)[:, None]
    if bias is not None:
        scaled = unit * scale + tl.load(bias + columns, mask=columns < HIDDEN)
    else:
        scaled = unit.to(scale.dtype) * scale
    tl.store(normed + offsets, scaled.to(summed.dtype), mask=mask)


def _default(target: Target, x: Tensor, *_: object) -> Config:
    width = next_power_of_2(x.shape[1])
    return {"BLOCK_T": max(1024 // width, 1), "num_warps": min(max(width // 512, 4), 16)}


_SPACE = Space(BLOCK_T=(1, 2, 4), num_warps=(2, 4, 8, 16))


@add_layer_norm.implementation("triton", space=_SPACE, default=_default)
def _launch(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, config: Config) -> Any:
    (tokens, hidden), normed, total = x.shape, torch.empty_like(x), None if residual is None else torch.empty_like(x)
    launch(
        _norm, (cdiv(tokens, config["BLOCK_T"]),), x, residual, weight, bias, normed, total, tokens, eps,
        HIDDEN=hidden, BLOCK_H=next_power_of_2(hidden), **config,
    )  # fmt: skip
    return normed, total


@add_rms_norm.implementation("triton", space=_SPACE, default=_default)
def _launch_add_rms(x: Tensor, residual: Tensor, weight: Tensor, eps: float, config: Config) -> tuple[Tensor, Tensor]:
    return _launch(x, residual, weight, None, eps, config)


@rms_norm.implementation("triton", space=_SPACE, default=_default)
def _launch_rms(x: Tensor, weight: Tensor, eps: float, config: Config) -> Tensor:
    return _launch(x, None, weight, None, eps, config)[0]
