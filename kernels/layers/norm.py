"""RMSNorm and LayerNorm, with the residual add in the same pass.

total = x + residual
normed = total * (total.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
"""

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
    """Return the RMSNorm of x along its last axis, computed in float32.

    As in transformers, the values are rounded to the weight's dtype before they are multiplied by it. That is the
    model's dtype for Llama, and float32 for Gemma.
    """
    x_float = x.float()
    unit = x_float * (x_float * x_float).mean(-1, keepdim=True).add_(eps).rsqrt_()
    if x is x_float:
        return unit.mul_(weight)
    return (unit.to(weight.dtype) * weight).to(x.dtype)


def _norm_op(num_inputs: int, num_parameters: int) -> Callable[[Callable[..., Any]], Op]:
    """Return the `@op` for a norm that takes this many [tokens, hidden] inputs, then [hidden] parameters, then eps."""

    def samples(make: Inputs) -> Iterator[Sample]:
        """Yield a few shapes, one of which gives an RMSNorm a float32 weight."""
        shapes = [(1, 4096), (2048, 1024), (64, 5120)] if make.full_size else [(1, 64), (7, 72)]
        for tokens, hidden in shapes:
            dtype = torch.float32 if num_parameters == 1 and tokens in (7, 64) else make.dtype
            inputs = [make.normal(tokens, hidden) + 0.5 for _ in range(num_inputs)]
            parameters = [make.normal(hidden, dtype=dtype) for _ in range(num_parameters)]
            yield Sample(f"{tokens}x{hidden}", (*inputs, *parameters, 1e-5))

    return op(
        samples=samples,
        cost=lambda x, *_: Cost(2 * num_inputs * x.nbytes, 5 * x.numel()),
        key=lambda x, *_: shape_key(x),
    )


@_norm_op(num_inputs=1, num_parameters=1)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return the RMSNorm of each row of x [tokens, hidden]. weight [hidden] may be float32."""
    return normalised(x, weight, eps)


@_norm_op(num_inputs=2, num_parameters=1)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Add x to residual, both [tokens, hidden]. Return the RMSNorm of the sum, and the sum."""
    total = x + residual
    return normalised(total, weight, eps), total


@_norm_op(num_inputs=2, num_parameters=2)
def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Add x to residual, both [tokens, hidden]. Return the LayerNorm of the sum, and the sum."""
    total = x + residual
    return F.layer_norm(total, total.shape[1:], weight, bias, eps), total


@jit("num_tokens")
def _norm(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor, normed: tl.tensor, total: tl.tensor,
    num_tokens: tl.tensor, eps: tl.tensor,
    HIDDEN: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    """One program normalises BLOCK_T whole rows: by LayerNorm if there is a bias, and otherwise by RMSNorm."""
    tokens = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    columns = tl.arange(0, BLOCK_H)[None, :]
    mask = (tokens < num_tokens) & (columns < HIDDEN)
    offsets = tokens.to(tl.int64) * HIDDEN + columns
    scale = tl.load(weight + columns, mask=columns < HIDDEN)
    summed = tl.load(x + offsets, mask=mask, other=0.0)
    if residual is not None:
        summed += tl.load(residual + offsets, mask=mask, other=0.0)
        tl.store(total + offsets, summed, mask=mask)

    values = summed.to(tl.float32)
    if bias is not None:
        mean = tl.sum(values, 1)[:, None] / HIDDEN
        values = tl.where(mask, values - mean, 0.0)
    mean_square = tl.sum(values * values, 1) / HIDDEN
    unit = values * tl.rsqrt(mean_square + eps)[:, None]
    if bias is not None:
        scaled = unit * scale + tl.load(bias + columns, mask=columns < HIDDEN)
    else:
        scaled = unit.to(scale.dtype) * scale
    tl.store(normed + offsets, scaled.to(summed.dtype), mask=mask)


def default_norm_config(target: Target, x: Tensor, *_: object) -> Config:
    """Return the untuned configuration for the rows of x."""
    width = next_power_of_2(x.shape[1])
    return {"BLOCK_T": max(1024 // width, 1), "num_warps": min(max(width // 512, 4), 16)}


NORM_SPACE = Space(BLOCK_T=(1, 2, 4), num_warps=(2, 4, 8, 16))


@add_layer_norm.implementation("triton", space=NORM_SPACE, default=default_norm_config)
def _launch(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, config: Config) -> Any:
    """Launch any of the three norms. Return the normalised rows and the sum, which is None without a residual."""
    tokens, hidden = x.shape
    normed = torch.empty_like(x)
    total = None if residual is None else torch.empty_like(x)
    grid = (cdiv(tokens, config["BLOCK_T"]),)
    launch(
        _norm, grid, x, residual, weight, bias, normed, total, tokens, eps,
        HIDDEN=hidden, BLOCK_H=next_power_of_2(hidden), **config,
    )  # fmt: skip
    return normed, total


@add_rms_norm.implementation("triton", space=NORM_SPACE, default=default_norm_config)
def launch_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, config: Config
) -> tuple[Tensor, Tensor]:
    """Run `add_rms_norm` in Triton, with a configuration from NORM_SPACE."""
    return _launch(x, residual, weight, None, eps, config)


@rms_norm.implementation("triton", space=NORM_SPACE, default=default_norm_config)
def _launch_rms(x: Tensor, weight: Tensor, eps: float, config: Config) -> Tensor:
    normed, _ = _launch(x, None, weight, None, eps, config)
    return normed
