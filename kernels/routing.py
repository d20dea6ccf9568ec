"""A mixture of experts around its matrix products: choose experts, group tokens by them, and sum what they give.

A *pair* is a token with one of its k choices, numbered token * k + choice. A padding token's pairs go to no expert.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.launch import launch
from tritium.kernels.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op

NO_EXPERT = -1
_LOWEST = tl.constexpr(-3e38)


def _sizes(make: Inputs) -> list[tuple[int, int, int]]:
    """(tokens, experts, choices)"""
    return [(1, 128, 8), (2048, 32, 4)] if make.full_size else [(1, 4, 2), (37, 6, 3)]


def random_routing(make: Inputs, tokens: int, experts: int, top_k: int) -> Tensor:
    ids = make.below(1 << 20, tokens, experts).argsort(dim=1, stable=True)[:, :top_k].int().contiguous()
    ids[3::16] = NO_EXPERT
    return ids


def _route_sample(make: Inputs, tokens: int, experts: int, top_k: int, normalise: bool) -> Sample:
    logits, slots = (make.normal(tokens, experts) * 4).round() / 2, make.below(99, tokens)  # with ties
    slots[3::16], logits[3::16] = -1, torch.nan
    args = logits, slots, make.below(9, experts).long(), make.below(9, tokens + 2, top_k), normalise
    return Sample(f"{tokens}x{top_k} of {experts}", args)


@op(
    samples=lambda make: (_route_sample(make, *each, each[0] > 1) for each in _sizes(make)),
    cost=lambda logits, slots, load, log, _: Cost(logits.nbytes + 12 * len(logits) * log.shape[1], 4 * logits.numel()),
    mutates=("load", "log"),
    key=lambda x, slots, load, log, _: Key.of(f"{dtype_name(x.dtype)} {log.shape[1]} of {x.shape[1]}", len(x)),
    realize=lambda make, x, slots, load, log, normalise: _route_sample(
        make, len(x), len(load), log.shape[1], normalise
    ),
)
def route_experts(logits: Tensor, slots: Tensor, load: Tensor, log: Tensor, normalise: bool) -> tuple[Tensor, Tensor]:
    """Each token's k likeliest experts [tokens, k], the lower number first on a tie, and their float32 probabilities.

    logits [tokens, experts]. With `normalise` a token's k probabilities sum to 1. A padding token, whose entry in
    slots [tokens] is negative, gets NO_EXPERT and 0. The choices are added to load [experts] and copied to
    log [at least tokens, k].
    """
    wide, real = logits.float(), slots[:, None] >= 0
    ids = wide.nan_to_num(-torch.inf).argsort(dim=1, descending=True, stable=True)[:, : log.shape[1]]
    weights = wide.gather(1, ids).softmax(1) if normalise else wide.softmax(1).gather(1, ids)
    load.index_add_(0, ids.flatten(), real.expand_as(ids).flatten().long())
    log[: ids.shape[0]] = ids = ids.where(real, NO_EXPERT).int()
    return ids, weights.where(real, 0)


@jit("num_tokens")
def _route_experts(
    logits: tl.tensor, slots: tl.tensor, load: tl.tensor, log: tl.tensor, ids: tl.tensor, weights: tl.tensor,
    num_tokens: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALISE: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    experts, choices = tl.arange(0, BLOCK_E)[None, :], tl.arange(0, BLOCK_K)[None, :]
    real = tl.load(slots + tokens, mask=tokens < num_tokens, other=-1) >= 0
    x = tl.load(logits + tokens * EXPERTS + experts, mask=real & (experts < EXPERTS), other=0.0).to(tl.float32)
    # Even a row of NaN must choose experts that exist.
    left = tl.where(experts < EXPERTS, tl.where(x > _LOWEST, x, _LOWEST), float("-inf"))
    mass = tl.where(experts < EXPERTS, tl.exp(x - tl.max(left, 1)[:, None]), 0.0)
    chosen, shares = tl.zeros([BLOCK_T, BLOCK_K], tl.int32), tl.zeros([BLOCK_T, BLOCK_K], tl.float32)
    for choice in tl.static_range(TOP_K):
        best = tl.min(tl.where(left == tl.max(left, 1)[:, None], experts, BLOCK_E), 1)[:, None]
        chosen = tl.where(choices == choice, best, chosen)
        shares = tl.where(choices == choice, tl.sum(tl.where(experts == best, mass, 0.0), 1)[:, None], shares)
        left = tl.where(experts == best, float("-inf"), left)
    total = tl.sum(shares, 1) if NORMALISE else tl.sum(mass, 1)
    pairs, mask = tokens * TOP_K + choices, (tokens < num_tokens) & (choices < TOP_K)
    tl.store(ids + pairs, tl.where(real, chosen, -1), mask=mask)
    tl.store(log + pairs, tl.where(real, chosen, -1), mask=mask)
    tl.store(weights + pairs, tl.where(real, shares / total[:, None], 0.0), mask=mask)
    tl.atomic_add(load + chosen, tl.full([BLOCK_T, BLOCK_K], 1, tl.int64), mask=mask & real, sem="relaxed")


@route_experts.implementation("triton", space=Space(BLOCK_T=(8, 4, 16, 32), num_warps=(4, 2)))
def _launch_route(
    logits: Tensor, slots: Tensor, load: Tensor, log: Tensor, normalise: bool, config: Config
) -> tuple[Tensor, Tensor]:
    (tokens, experts), top_k = logits.shape, log.shape[1]
    ids, weights = log.new_empty(tokens, top_k), logits.new_empty(tokens, top_k, dtype=torch.float32)
    launch(
        _route_experts, (cdiv(tokens, config["BLOCK_T"]),), logits, slots, load, log, ids, weights, tokens,
        EXPERTS=experts, TOP_K=top_k, NORMALISE=normalise, BLOCK_E=next_power_of_2(experts),
        BLOCK_K=next_power_of_2(top_k), **config,
    )  # fmt: skip
    return ids, weights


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
