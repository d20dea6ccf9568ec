"""The router's product together with the residual add and the RMSNorm before it, for steps of a few tokens.

It differs from `normed_linear` in that it also returns the normalised rows, which the experts read.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.layers.norm import add_rms_norm
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target

# Every program repeats the norm of its token. With more tokens, a launch for the norm is cheaper.
MAX_TOKENS = 4


def _sample(make: Inputs, tokens: int, hidden: int, experts: int, has_bias: bool, norm_dtype: torch.dtype) -> Sample:
    x = make.normal(tokens, hidden)
    residual = make.normal(tokens, hidden) + 0.5
    norm_weight = make.normal(hidden, dtype=norm_dtype)
    weight = make.normal(experts, hidden) * hidden**-0.5
    bias = make.normal(experts) if has_bias else None
    return Sample(f"{tokens}x{hidden}x{experts}", (x, residual, norm_weight, 1e-5, weight, bias))


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, 1, 2048, 128, False, make.dtype)
        yield _sample(make, 4, 2880, 128, True, torch.float32)
    else:
        yield _sample(make, 1, 32, 4, False, make.dtype)
        yield _sample(make, 3, 40, 5, True, torch.float32)


def _key(x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None) -> Key:
    biased = "" if bias is None else " bias"
    return Key.of(f"{dtype_name(x.dtype)} {x.shape[1]}->{len(weight)}{biased}", len(x))


def _cost(x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None) -> Cost:
    return Cost(4 * x.nbytes + weight.nbytes, 2 * len(x) * weight.numel())


def _realize(
    make: Inputs, x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None
) -> Sample:
    return _sample(make, len(x), x.shape[1], len(weight), bias is not None, norm_weight.dtype)


@op(samples=_samples, cost=_cost, key=_key, realize=_realize)
def normed_router_logits(
    x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the two results of `add_rms_norm`, and `linear` of the first with weight [experts, hidden]."""
    normed, total = add_rms_norm(x, residual, norm_weight, eps)
    return normed, total, F.linear(normed, weight, bias)


@jit()
def _normed_router_logits(
    x: tl.tensor, residual: tl.tensor, norm_weight: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    normed: tl.tensor, total: tl.tensor, logits: tl.tensor, eps: tl.tensor,
    HIDDEN: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    """One program makes BLOCK_E logits of one token. The token's first program also stores its two rows."""
    token = tl.program_id(0).to(tl.int64)
    experts = tl.program_id(1) * BLOCK_E + tl.arange(0, BLOCK_E)
    columns = tl.arange(0, BLOCK_H)[None, :]
    is_expert = experts < EXPERTS
    is_column = columns < HIDDEN
    offsets = token * HIDDEN + columns
    rows = tl.load(weight + experts[:, None] * HIDDEN + columns, mask=is_expert[:, None] & is_column, other=0.0)
    scale = tl.load(norm_weight + columns, mask=is_column, other=0.0)
    summed = tl.load(x + offsets, mask=is_column, other=0.0) + tl.load(residual + offsets, mask=is_column, other=0.0)

    values = summed.to(tl.float32)
    unit = values * tl.rsqrt(tl.sum(values * values, 1) / HIDDEN + eps)[:, None]
    scaled = (unit.to(scale.dtype) * scale).to(summed.dtype)
    is_first = tl.program_id(1) == 0
    tl.store(total + offsets, summed, mask=is_column & is_first)
    tl.store(normed + offsets, scaled, mask=is_column & is_first)

    sums = tl.sum(rows.to(tl.float32) * scaled.to(tl.float32), 1)
    if bias is not None:
        sums += tl.load(bias + experts, mask=is_expert, other=0.0)
    tl.store(logits + token * EXPERTS + experts, sums.to(summed.dtype), mask=is_expert)


def _default(target: Target, x: Tensor, *_: Any) -> Config:
    """Keep to about as many programs as there are experts, however many tokens there are."""
    num_warps = min(max(next_power_of_2(x.shape[1]) // 256, 4), 16)
    return {"BLOCK_E": min(next_power_of_2(len(x)), MAX_TOKENS), "num_warps": num_warps}


@normed_router_logits.implementation("triton", space=Space(BLOCK_E=(1, 2, 4), num_warps=(8, 4, 16)), default=_default)
def _launch(
    x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None, config: Config
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, hidden = x.shape
    experts = len(weight)
    normed = torch.empty_like(x)
    total = torch.empty_like(x)
    logits = x.new_empty(tokens, experts)
    launch(
        _normed_router_logits, (tokens, cdiv(experts, config["BLOCK_E"])), x, residual, norm_weight, weight, bias,
        normed, total, logits, eps, HIDDEN=hidden, EXPERTS=experts, BLOCK_H=next_power_of_2(hidden), **config,
    )  # fmt: skip
    return normed, total, logits
