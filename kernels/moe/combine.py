"""The last step of a mixture of experts: the weighted sum of each token's results, always in the order of choice."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.layers.norm import add_rms_norm
from tritium.kernels.moe.grouping import NO_EXPERT
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Sample, Space, op
from tritium.kernels.runtime.target import Target

_SPACE = Space(BLOCK=(1024, 256, 512, 2048), num_warps=(4, 8))


def _combine_samples(make: Inputs) -> Iterator[Sample]:
    shapes = [(1, 8, 2048), (2048, 4, 2048)] if make.full_size else [(1, 2, 40), (37, 3, 40)]
    for tokens, top_k, hidden in shapes:
        weights = make.normal(tokens, top_k, dtype=torch.float32)
        yield Sample(f"{tokens}x{top_k}x{hidden}", (make.normal(tokens, top_k, hidden), weights))


@op(samples=_combine_samples, cost=lambda x, weights: Cost(x.nbytes + x[:, 0].nbytes, 2 * x.numel()))
def combine_experts(outputs: Tensor, weights: Tensor) -> Tensor:
    """Return each token's outputs [tokens, k, hidden] summed in float32 by its weights [tokens, k]."""
    return (outputs * weights[:, :, None]).sum(1).to(outputs.dtype)


@jit()
def _weighted_sum(
    outputs: tl.tensor, weights: tl.tensor, token: tl.tensor, columns: tl.tensor,
    TOP_K: tl.constexpr, HIDDEN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return some columns of one token's `combine_experts`."""
    outputs += token * TOP_K * HIDDEN + columns
    weights += token * TOP_K
    total = tl.zeros(columns.shape, tl.float32)
    for choice in tl.static_range(TOP_K):
        output = tl.load(outputs + choice * HIDDEN, mask=columns < HIDDEN, other=0.0)
        total = tl.fma(output.to(tl.float32), tl.load(weights + choice), total)
    return total.to(outputs.dtype.element_ty)


@jit()
def _combine_experts(
    outputs: tl.tensor, weights: tl.tensor, out: tl.tensor,
    TOP_K: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = _weighted_sum(outputs, weights, token, columns, TOP_K, HIDDEN)
    tl.store(out + token * HIDDEN + columns, total, mask=columns < HIDDEN)


def _default(target: Target, outputs: Tensor, *_: object) -> Config:
    """A few tokens get narrow blocks, so that a thread has registers for all its loads at once."""
    return {"BLOCK": 256 if len(outputs) <= 64 else 1024, "num_warps": 4}


@combine_experts.implementation("triton", space=_SPACE, default=_default)
def _launch_combine(outputs: Tensor, weights: Tensor, config: Config) -> Tensor:
    tokens, top_k, hidden = outputs.shape
    out = outputs.new_empty(tokens, hidden)
    grid = (tokens, cdiv(hidden, config["BLOCK"]))
    launch(_combine_experts, grid, outputs, weights, out, TOP_K=top_k, HIDDEN=hidden, **config)
    return out


def _norm_samples(make: Inputs) -> Iterator[Sample]:
    """Yield the samples of `combine_experts` with a norm. The second has a float32 weight."""
    for sample, dtype in zip(_combine_samples(make), (make.dtype, torch.float32), strict=True):
        tokens, _, hidden = sample.args[0].shape
        norm_args = make.normal(tokens, hidden), make.normal(hidden, dtype=dtype), 1e-5
        yield Sample(sample.name, (*sample.args, *norm_args))


@op(samples=_norm_samples, cost=lambda x, _, residual, *rest: Cost(x.nbytes + 3 * residual.nbytes, 3 * x.numel()))
def combine_add_rms_norm(
    outputs: Tensor, weights: Tensor, residual: Tensor, norm_weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return `add_rms_norm` of the result of `combine_experts` and residual [tokens, hidden]."""
    return add_rms_norm(combine_experts(outputs, weights), residual, norm_weight, eps)


@jit()
def _combine_add_rms_norm(
    outputs: tl.tensor, weights: tl.tensor, residual: tl.tensor, norm_weight: tl.tensor, normed: tl.tensor,
    total: tl.tensor, eps: tl.tensor,
    TOP_K: tl.constexpr, HIDDEN: tl.constexpr, BLOCK_H: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes one token, and rounds wherever the separate ops do."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_H)
    mask = columns < HIDDEN
    offsets = token * HIDDEN + columns
    scale = tl.load(norm_weight + columns, mask=mask)
    summed = tl.load(residual + offsets, mask=mask, other=0.0)
    summed += _weighted_sum(outputs, weights, token, columns, TOP_K, HIDDEN)
    tl.store(total + offsets, summed, mask=mask)

    values = summed.to(tl.float32)
    unit = values * tl.rsqrt(tl.sum(values * values, 0) / HIDDEN + eps)
    tl.store(normed + offsets, (unit.to(scale.dtype) * scale).to(summed.dtype), mask=mask)


def _norm_default(target: Target, outputs: Tensor, *_: object) -> Config:
    return {"num_warps": min(max(next_power_of_2(outputs.shape[2]) // 128, 4), 16)}


@combine_add_rms_norm.implementation("triton", space=Space(num_warps=(8, 4, 16, 32)), default=_norm_default)
def _launch_norm(
    outputs: Tensor, weights: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, config: Config
) -> tuple[Tensor, Tensor]:
    tokens, top_k, hidden = outputs.shape
    normed = torch.empty_like(residual)
    total = torch.empty_like(residual)
    launch(
        _combine_add_rms_norm, (tokens,), outputs, weights, residual, norm_weight, normed, total, eps,
        TOP_K=top_k, HIDDEN=hidden, BLOCK_H=next_power_of_2(hidden), **config,
    )  # fmt: skip
    return normed, total


def _identity_samples(make: Inputs) -> Iterator[Sample]:
    shapes = [(2048, 6144, 12)] if make.full_size else [(1, 40, 2), (3, 1100, 3)]
    for tokens, hidden, top_k in shapes:
        ids = make.below(3, tokens, top_k) - 1
        weights = make.normal(tokens, top_k, dtype=torch.float32)
        total = make.normal(tokens, hidden)
        yield Sample(f"{tokens}x{top_k}x{hidden}", (total, make.normal(tokens, hidden), ids, weights))


@op(samples=_identity_samples, cost=lambda total, *_: Cost(3 * total.nbytes, 2 * total.numel()))
def add_identity_experts(total: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Return total [tokens, hidden], plus x times the sum of those weights [tokens, k] whose ids are NO_EXPERT."""
    return (total + x * weights.where(ids == NO_EXPERT, 0).sum(1, keepdim=True)).to(total.dtype)


@jit()
def _add_identity_experts(
    total: tl.tensor, x: tl.tensor, ids: tl.tensor, weights: tl.tensor, out: tl.tensor,
    TOP_K: tl.constexpr, HIDDEN: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    choices = tl.arange(0, BLOCK_K)
    is_identity = tl.load(ids + token * TOP_K + choices, mask=choices < TOP_K, other=0) < 0
    shares = tl.load(weights + token * TOP_K + choices, mask=choices < TOP_K, other=0.0)
    weight = tl.sum(tl.where(is_identity, shares, 0.0), 0)

    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = token * HIDDEN + columns
    mask = columns < HIDDEN
    result = tl.load(total + offsets, mask=mask, other=0.0) + weight * tl.load(x + offsets, mask=mask, other=0.0)
    tl.store(out + offsets, result.to(out.dtype.element_ty), mask=mask)


@add_identity_experts.implementation("triton", space=_SPACE)
def _launch_identities(total: Tensor, x: Tensor, ids: Tensor, weights: Tensor, config: Config) -> Tensor:
    tokens, hidden = total.shape
    top_k = ids.shape[1]
    out = torch.empty_like(total)
    launch(
        _add_identity_experts, (tokens, cdiv(hidden, config["BLOCK"])), total, x, ids, weights, out,
        TOP_K=top_k, HIDDEN=hidden, BLOCK_K=next_power_of_2(top_k), **config,
    )  # fmt: skip
    return out
