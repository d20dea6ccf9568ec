"""The steps around the experts' matrix products: group the tokens by expert, and then sum each token's results.

A *pair* is a token with one of its k choices, numbered token * k + choice. A padding token's pairs go to no expert.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, op

NO_EXPERT = -1


def _sizes(make: Inputs) -> list[tuple[int, int, int]]:
    """(tokens, experts, choices)"""
    return [(1, 128, 8), (2048, 32, 4)] if make.full_size else [(1, 4, 2), (37, 6, 3)]


def random_routing(make: Inputs, tokens: int, experts: int, top_k: int) -> Tensor:
    ids = make.below(1 << 20, tokens, experts).argsort(dim=1, stable=True)[:, :top_k].int().contiguous()
    ids[3::16] = NO_EXPERT
    return ids


def _group_sample(make: Inputs, tokens: int, experts: int, top_k: int) -> Sample:
    return Sample(f"{tokens}x{top_k} of {experts}", (random_routing(make, tokens, experts, top_k), experts))


@op(
    samples=lambda make: (_group_sample(make, *sizes) for sizes in _sizes(make)),
    cost=lambda ids, experts: Cost(2 * ids.nbytes, 0),
    key=lambda ids, experts: Key.of(f"{ids.shape[1]} of {experts}", len(ids)),
    realize=lambda make, ids, experts: _group_sample(make, len(ids), experts, ids.shape[1]),
)
def group_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The pairs of ids [tokens, k] in a stable order by expert [pairs], and where each expert's begin [experts + 2].

    Padding comes last, as if it were one more expert's.
    """
    ordered, order = ids.where(ids >= 0, experts).flatten().sort(stable=True)
    bounds = torch.arange(experts + 2, dtype=ids.dtype, device=ids.device)
    return order.int(), torch.searchsorted(ordered, bounds, out_int32=True)


@jit("num_pairs")
def _group_by_expert(
    ids: tl.tensor, order: tl.tensor, starts: tl.tensor, num_pairs: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:  # fmt: skip
    # One program an expert: it counts the pairs before its own, then lists its own. No atomics, so the order is fixed.
    expert, place = tl.program_id(0), 0
    for base in range(0, num_pairs, BLOCK):
        pairs = base + tl.arange(0, BLOCK)
        owners = tl.load(ids + pairs, mask=pairs < num_pairs, other=-1)
        place += tl.sum(((owners >= 0) & (owners < expert)).to(tl.int32), 0)
    tl.store(starts + expert, place)
    tl.store(starts + expert + 1, num_pairs, mask=expert == EXPERTS)
    for base in range(0, num_pairs, BLOCK):
        pairs = base + tl.arange(0, BLOCK)
        owners = tl.load(ids + pairs, mask=pairs < num_pairs, other=-2)
        own = (owners == tl.where(expert == EXPERTS, -1, expert)).to(tl.int32)
        tl.store(order + place + tl.cumsum(own, 0) - 1, pairs, mask=own != 0)
        place += tl.sum(own, 0)


@group_by_expert.implementation("triton", space=Space(BLOCK=(1024, 256, 4096), num_warps=(4, 8)))
def _launch_group(ids: Tensor, experts: int, config: Config) -> tuple[Tensor, Tensor]:
    order, starts = ids.new_empty(ids.numel()), ids.new_empty(experts + 2)
    launch(_group_by_expert, (experts + 1,), ids, order, starts, len(order), EXPERTS=experts, **config)
    return order, starts


def _combine_samples(make: Inputs) -> Iterator[Sample]:
    for tokens, _, top_k in _sizes(make):
        hidden = 2048 if make.full_size else 40
        weights = make.normal(tokens, top_k, dtype=torch.float32)
        yield Sample(f"{tokens}x{top_k}x{hidden}", (make.normal(tokens, top_k, hidden), weights))


@op(samples=_combine_samples, cost=lambda x, weights: Cost(x.nbytes + x[:, 0].nbytes, 2 * x.numel()))
def combine_experts(outputs: Tensor, weights: Tensor) -> Tensor:
    """Each token's outputs [tokens, k, hidden] summed in float32 by its weights [tokens, k]."""
    return (outputs * weights[:, :, None]).sum(1).to(outputs.dtype)


@jit("num_tokens")
def _combine_experts(
    outputs: tl.tensor, weights: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
    TOP_K: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    flat = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tokens, total = flat // HIDDEN, tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        source = outputs + flat + (tokens * (TOP_K - 1) + choice) * HIDDEN
        weight = tl.load(weights + tokens * TOP_K + choice, mask=tokens < num_tokens, other=0.0)
        total += weight * tl.load(source, mask=tokens < num_tokens, other=0.0)
    tl.store(out + flat, total.to(out.dtype.element_ty), mask=tokens < num_tokens)


@combine_experts.implementation("triton", space=Space(BLOCK=(1024, 512, 2048), num_warps=(4, 8)))
def _launch_combine(outputs: Tensor, weights: Tensor, config: Config) -> Tensor:
    tokens, top_k, hidden = outputs.shape
    out = outputs.new_empty(tokens, hidden)
    grid = (cdiv(out.numel(), config["BLOCK"]),)
    launch(_combine_experts, grid, outputs, weights, out, tokens, TOP_K=top_k, HIDDEN=hidden, **config)
    return out


def _identity_samples(make: Inputs) -> Iterator[Sample]:
    for tokens, hidden, top_k in [(2048, 6144, 12)] if make.full_size else [(1, 40, 2), (3, 1100, 3)]:
        choices = make.below(3, tokens, top_k) - 1, make.normal(tokens, top_k, dtype=torch.float32)
        yield Sample(f"{tokens}x{top_k}x{hidden}", (make.normal(tokens, hidden), make.normal(tokens, hidden), *choices))


@op(samples=_identity_samples, cost=lambda total, *_: Cost(3 * total.nbytes, 2 * total.numel()))
def add_identity_experts(total: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """total [tokens, hidden], plus x times the sum of those weights [tokens, k] whose ids are NO_EXPERT."""
    return (total + x * weights.where(ids == NO_EXPERT, 0).sum(1, keepdim=True)).to(total.dtype)


@jit()
def _add_identity_experts(
    total: tl.tensor, x: tl.tensor, ids: tl.tensor, weights: tl.tensor, out: tl.tensor,
    TOP_K: tl.constexpr, HIDDEN: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, choices = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    passes = tl.load(ids + token * TOP_K + choices, mask=choices < TOP_K, other=0) < 0
    weight = tl.sum(tl.load(weights + token * TOP_K + choices, mask=passes, other=0.0), 0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, mask = token * HIDDEN + columns, columns < HIDDEN
    result = tl.load(total + places, mask=mask, other=0.0) + weight * tl.load(x + places, mask=mask, other=0.0)
    tl.store(out + places, result.to(out.dtype.element_ty), mask=mask)


@add_identity_experts.implementation("triton", space=Space(BLOCK=(1024, 512, 2048), num_warps=(4, 8)))
def _launch_identities(total: Tensor, x: Tensor, ids: Tensor, weights: Tensor, config: Config) -> Tensor:
    (tokens, hidden), top_k, out = total.shape, ids.shape[1], torch.empty_like(total)
    launch(
        _add_identity_experts, (tokens, cdiv(hidden, config["BLOCK"])), total, x, ids, weights, out,
        TOP_K=top_k, HIDDEN=hidden, BLOCK_K=next_power_of_2(top_k), **config,
    )  # fmt: skip
    return out
