"""The experts' second product together with the sum of its results, for steps of a few tokens.

There nearly every pair has an expert to itself, so grouping saves no reads, and a program can take all of a token's
experts at once. That saves the launch of `combine_experts`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.moe.combine import combine_experts
from tritium.kernels.moe.expert_linear import expert_family, expert_linear
from tritium.kernels.moe.grouping import group_by_expert, random_routing
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, op
from tritium.kernels.runtime.target import Target

# This kernel streams weights a little slower than `expert_linear`. Beyond this size it loses more than a launch takes.
_MAX_WEIGHT_BYTES = 32 << 20


def is_worth_combining(x: Tensor, weight: Tensor) -> bool:
    """Return whether `combined_expert_linear` should replace the two ops, given its first arguments."""
    tokens, top_k, _ = x.shape
    max_pairs = next_power_of_2(tokens) * next_power_of_2(top_k)
    expert_bytes = weight.nbytes // len(weight)
    return 2 * max_pairs <= len(weight) and max_pairs * expert_bytes <= _MAX_WEIGHT_BYTES


def _sample(make: Inputs, tokens: int, top_k: int, shape: Any, has_bias: bool) -> Sample:
    """Return a call with a weight of `shape`, (experts, outputs, inputs)."""
    experts, outputs, inputs = shape
    weight = make.normal(*shape)
    if not make.shapes_only:
        weight.mul_(inputs**-0.5)
    bias = make.normal(experts, outputs) if has_bias else None
    ids = random_routing(make, tokens, experts, top_k)
    shares = make.normal(tokens, top_k, dtype=torch.float32).softmax(1)
    x = make.normal(tokens, top_k, inputs)
    return Sample(f"{tokens}x{top_k} of {experts} {inputs}->{outputs}", (x, weight, bias, ids, shares))


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, 1, 8, (32, 2048, 768), False)
        yield _sample(make, 2, 3, (32, 1440, 1440), True)
    else:
        yield _sample(make, 1, 2, (4, 16, 32), False)
        yield _sample(make, 4, 3, (5, 10, 72), True)


def _cost(x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, shares: Tensor) -> Cost:
    chosen = ids[ids >= 0]
    return Cost(x.nbytes + len(chosen.unique()) * weight[0].nbytes, 2 * len(chosen) * weight[0].numel())


@op(
    samples=_samples,
    cost=_cost,
    fake=lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[1]),
    key=lambda x, weight, bias, *_: Key.of(expert_family(x.shape[1], weight, bias, ""), len(x)),
    realize=lambda make, x, weight, bias, *_: _sample(make, len(x), x.shape[1], weight.shape, bias is not None),
)
def combined_expert_linear(x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, shares: Tensor) -> Tensor:
    """Return `combine_experts` [tokens, outputs] of the `expert_linear` of x [tokens, k, inputs], without a gate.

    ids and shares, both [tokens, k], are each token's experts and their weights in the sum.
    """
    order, starts = group_by_expert(ids, len(weight))
    return combine_experts(expert_linear(x, weight, bias, order, starts, "", 0.0, 0.0), shares)


@jit("num_tokens")
def _combined_expert_linear(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, ids: tl.tensor, shares: tl.tensor, out: tl.tensor,
    num_tokens: tl.tensor,
    TOP_K: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program makes BLOCK_N outputs of one token. Its tiles are [outputs, choices, inputs]."""
    # Neighbouring programs have the same outputs, so tokens that share an expert find its rows in the cache.
    token = (tl.program_id(0) % num_tokens).to(tl.int64)
    columns = tl.program_id(0) // num_tokens * BLOCK_N + tl.arange(0, BLOCK_N)
    choices = tl.arange(0, BLOCK_C)
    pairs = token * TOP_K + choices
    experts = tl.load(ids + pairs, mask=choices < TOP_K, other=-1)
    own_shares = tl.load(shares + pairs, mask=choices < TOP_K, other=0.0)
    live = experts >= 0
    rows = experts.to(tl.int64)[None, :] * OUTPUTS + tl.minimum(columns, OUTPUTS - 1)[:, None]

    products = tl.zeros([BLOCK_N, BLOCK_C, BLOCK_K], tl.float32)
    for base in range(0, INPUTS, BLOCK_K):
        inputs = base + tl.arange(0, BLOCK_K)[None, None, :]
        mask = live[None, :, None] & (inputs < INPUTS)
        x_tile = tl.load(x + pairs[None, :, None] * INPUTS + inputs, mask=mask, other=0.0)
        weight_tile = tl.load(weight + rows[:, :, None] * INPUTS + inputs, mask=mask, other=0.0)
        products += weight_tile.to(tl.float32) * x_tile.to(tl.float32)

    results = tl.sum(products, 2)
    if bias is not None:
        results += tl.load(bias + rows, mask=live[None, :], other=0.0)
    rounded = results.to(out.dtype.element_ty)
    total = tl.sum(rounded.to(tl.float32) * own_shares[None, :], 1)
    tl.store(out + token * OUTPUTS + columns, total.to(out.dtype.element_ty), mask=columns < OUTPUTS)


def _default(target: Target, x: Tensor, *_: Any) -> Config:
    """Give each choice a warp, which reads 256 inputs of a few rows at a time."""
    num_warps = min(max(next_power_of_2(x.shape[1]), 2), 16)
    return {"BLOCK_N": 2, "BLOCK_K": 256, "num_warps": num_warps}


_SPACE = Space(BLOCK_N=(2, 4, 8), BLOCK_K=(256, 128, 512), num_warps=(8, 2, 4, 16))


@combined_expert_linear.implementation("triton", space=_SPACE, default=_default)
def _launch(x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, shares: Tensor, config: Config) -> Tensor:
    tokens, top_k, inputs = x.shape
    outputs = weight.shape[1]
    out = x.new_empty(tokens, outputs)
    grid = (tokens * cdiv(outputs, config["BLOCK_N"]),)
    launch(
        _combined_expert_linear, grid, x, weight, bias, ids, shares, out, tokens,
        TOP_K=top_k, INPUTS=inputs, OUTPUTS=outputs, BLOCK_C=next_power_of_2(top_k), **config,
    )  # fmt: skip
    return out
