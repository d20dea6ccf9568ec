"""The router in Triton. A warp routes one token, and for a few tokens the same program also groups them by expert."""

from typing import Any

import torch
from torch import Tensor

from tritium.kernels.moe.grouping import default_grouping, group_in_one_program, launch_grouping
from tritium.kernels.moe.router import LOWEST_RANK, Rule, route_and_group, route_experts
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Space
from tritium.kernels.runtime.target import Target

_LOWEST_RANK = tl.constexpr(LOWEST_RANK)
_INT32_MIN = tl.constexpr(-(2**31))
# With more tokens, or more comparisons of a pair with a pair or an expert, one program is slower than a second launch.
_MAX_FUSED_TOKENS = 8
_MAX_FUSED_COMPARISONS = 1 << 15
# Triton spreads a wider row of logits over a program's warps, which then meet at a barrier for every choice.
_MAX_WIDTH_OF_SHARED_PROGRAM = 128


@jit()
def _as_ranks(values: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Return values that put a NaN below all numbers, but above the experts that do not exist."""
    return tl.where(exists, tl.where(values > _LOWEST_RANK, values, _LOWEST_RANK), float("-inf"))


@jit()
def _as_ordered_integers(ranks: tl.tensor) -> tl.tensor:
    """Return int32 values that compare as the float32 ranks do. A warp finds their maximum in one instruction."""
    bits = ranks.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@jit()
def _scores(logits: tl.tensor, exists: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """Return SCORES[SCORE] of float32 logits [tokens, experts]."""
    if SCORE == "softmax":
        highest = tl.max(_as_ranks(logits, exists), 1)[:, None]
        powers = tl.where(exists, tl.exp(logits - highest), 0.0)
        scores = powers / tl.sum(powers, 1)[:, None]
    elif SCORE == "sigmoid":
        scores = 1.0 / (1.0 + tl.exp(-logits))
    else:
        # This is log(1 + small), without the error that rounding the sum would make.
        small = tl.exp(-tl.abs(logits))
        rounded = (1.0 + small) - 1.0
        tail = tl.where(rounded > 0, tl.log(1.0 + small) / tl.maximum(rounded, 1e-9), 1.0) * small
        scores = tl.sqrt(tl.maximum(logits, 0.0) + tail)
    return scores


@jit()
def _keep_best_groups(
    ranks: tl.tensor, KEPT: tl.constexpr, BEST: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the ranks, with minus infinity outside each token's KEPT best groups."""
    by_group = tl.reshape(ranks, [BLOCK_T, BLOCK_G, BLOCK_S])
    merits = tl.max(by_group, 2)
    if BEST == 2:
        places = tl.arange(0, BLOCK_S)[None, None, :]
        best_place = tl.min(tl.where(by_group == merits[:, :, None], places, BLOCK_S), 2)
        merits += tl.max(tl.where(places == best_place[:, :, None], float("-inf"), by_group), 2)

    groups = tl.arange(0, BLOCK_G)
    other_is_earlier = groups[None, None, :] < groups[None, :, None]
    own_merit = merits[:, :, None]
    other_merit = merits[:, None, :]
    other_wins = (other_merit > own_merit) | ((other_merit == own_merit) & other_is_earlier)
    is_kept = tl.sum(other_wins.to(tl.int32), 2) < KEPT
    return tl.reshape(tl.where(is_kept[:, :, None], by_group, float("-inf")), [BLOCK_T, BLOCK_G * BLOCK_S])


@jit()
def _choose(
    ranks: tl.tensor, scores: tl.tensor, experts: tl.tensor, table_rows: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the experts with the best ranks, or those in `table_rows`, and their scores, both [BLOCK_T, BLOCK_K]."""
    choices = tl.arange(0, BLOCK_K)[None, :]
    keys = _as_ordered_integers(ranks)
    score_bits = scores.to(tl.int32, bitcast=True)
    chosen = tl.zeros([BLOCK_T, BLOCK_K], tl.int32)
    chosen_bits = tl.zeros([BLOCK_T, BLOCK_K], tl.int32)
    for choice in tl.static_range(TOP_K):
        if table_rows is not None:
            best = tl.load(table_rows + choice)
        else:
            is_highest = keys == tl.max(keys, 1)[:, None]
            best = tl.min(tl.where(is_highest, experts, EXPERTS), 1)[:, None]
            keys = tl.where(experts == best, _INT32_MIN, keys)
        best_bits = tl.sum(tl.where(experts == best, score_bits, 0), 1)[:, None]
        chosen = tl.where(choices == choice, best, chosen)
        chosen_bits = tl.where(choices == choice, best_bits, chosen_bits)
    return chosen, chosen_bits.to(tl.float32, bitcast=True)


@jit("num_tokens")
def _route_experts(
    logits: tl.tensor, slots: tl.tensor, load: tl.tensor, log: tl.tensor, ids: tl.tensor, weights: tl.tensor,
    order: tl.tensor, starts: tl.tensor, correction: tl.tensor, table: tl.tensor, token_ids: tl.tensor,
    num_tokens: tl.tensor,
    WIDTH: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALISE: tl.constexpr, SCORE: tl.constexpr,
    SCALE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, BEST: tl.constexpr, IDENTITIES: tl.constexpr,
    SHARED: tl.constexpr, VOCAB: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    """One program routes BLOCK_T tokens. If there is an `order`, it is the only program, and groups them too."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    in_step = tokens < num_tokens
    experts = tl.arange(0, BLOCK_G * BLOCK_S)[None, :]
    group_size: tl.constexpr = EXPERTS // GROUPS
    if GROUPS > 1 and group_size < BLOCK_S:  # each group is padded
        in_group = experts % BLOCK_S
        experts = tl.where(in_group < group_size, experts // BLOCK_S * group_size + in_group, EXPERTS)
    exists = experts < EXPERTS

    # No load waits for `slots`: padding is routed like any token, and its results are replaced.
    is_real = tl.load(slots + tokens, mask=in_step, other=-1) >= 0
    values = tl.load(logits + tokens * WIDTH + experts, mask=in_step & exists, other=0.0).to(tl.float32)
    if WIDTH > EXPERTS:
        shared_logit = tl.load(logits + tokens * WIDTH + EXPERTS, mask=in_step, other=0.0).to(tl.float32)
    if correction is not None:
        corrections = tl.load(correction + experts, mask=exists, other=0.0)
    if table is not None:
        vocabulary_ids = tl.load(token_ids + tokens, mask=in_step, other=0)
        table += tl.minimum(tl.maximum(vocabulary_ids, 0), VOCAB - 1) * TOP_K

    scores = _scores(values, exists, SCORE)
    if correction is not None:
        values = scores + corrections
    elif BEST > 1:
        values = scores
    ranks = _as_ranks(values, exists)
    if GROUPS > 1:
        ranks = _keep_best_groups(ranks, KEPT, BEST, BLOCK_T, BLOCK_G, BLOCK_S)
    chosen, shares = _choose(ranks, scores, experts, table, EXPERTS, TOP_K, BLOCK_T, BLOCK_K)
    if NORMALISE:
        shares /= tl.sum(shares, 1)[:, None] + 1e-20
    shares *= SCALE

    choices = tl.arange(0, BLOCK_K)[None, :]
    is_routed = choices < TOP_K
    tl.store(log + tokens * TOP_K + choices, tl.where(is_real, chosen, -1), mask=in_step & is_routed)
    tl.atomic_add(load + chosen, tl.full([BLOCK_T, BLOCK_K], 1, tl.int64), mask=is_real & is_routed, sem="relaxed")

    num_routed: tl.constexpr = EXPERTS - IDENTITIES
    if IDENTITIES > 0:
        chosen = tl.where(chosen < num_routed, chosen, -1)
    if SHARED > 0:
        chosen = tl.where(is_routed, chosen, num_routed + choices - TOP_K)
        if WIDTH > EXPERTS:
            shares = tl.where(is_routed, shares, 1.0 / (1.0 + tl.exp(-shared_logit)))
        else:
            shares = tl.where(is_routed, shares, 1.0)
    chosen = tl.where(is_real, chosen, -1)
    pairs = tokens * (TOP_K + SHARED) + choices
    is_pair = in_step & (choices < TOP_K + SHARED)
    tl.store(ids + pairs, chosen, mask=is_pair)
    tl.store(weights + pairs, tl.where(is_real, shares, 0.0), mask=is_pair)

    if order is not None:
        num_lanes: tl.constexpr = BLOCK_T * BLOCK_K
        group_in_one_program(
            tl.reshape(chosen, [num_lanes]), tl.reshape(pairs.to(tl.int32), [num_lanes]),
            tl.reshape(is_pair, [num_lanes]), order, starts, num_tokens * (TOP_K + SHARED),
            num_routed + SHARED, BLOCK_E,
        )  # fmt: skip


def _launch(
    logits: Tensor, slots: Tensor, load: Tensor, log: Tensor, normalise: bool, rule: Rule, block_t: int,
    order: Tensor | None = None, starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Route the tokens, `block_t` in each program. Fill `order` and `starts` too, if they are given."""
    tokens, width = logits.shape
    experts = len(load)
    top_k = log.shape[1]
    ids = log.new_empty(tokens, top_k + rule.shared)
    weights = torch.empty_like(ids, dtype=torch.float32)
    launch(
        _route_experts, (cdiv(tokens, block_t),), logits, slots, load, log, ids, weights, order, starts,
        rule.correction, rule.table, rule.token_ids, tokens,
        WIDTH=width, EXPERTS=experts, TOP_K=top_k, NORMALISE=normalise, SCORE=rule.score, SCALE=rule.scale,
        GROUPS=rule.groups, KEPT=rule.kept, BEST=rule.best, IDENTITIES=rule.identities, SHARED=rule.shared,
        VOCAB=0 if rule.table is None else len(rule.table),
        BLOCK_E=next_power_of_2(rule.num_computing(experts)), BLOCK_G=next_power_of_2(rule.groups),
        BLOCK_S=next_power_of_2(experts // rule.groups), BLOCK_K=next_power_of_2(ids.shape[1]), BLOCK_T=block_t,
        num_warps=block_t,
    )  # fmt: skip
    return ids, weights


def _default(target: Target, logits: Tensor, *_: Any) -> Config:
    return {"BLOCK_T": 4 if logits.shape[1] <= _MAX_WIDTH_OF_SHARED_PROGRAM else 1}


_BLOCK_T = (4, 1, 8)


@route_experts.implementation("triton", space=Space(BLOCK_T=_BLOCK_T), default=_default)
def _launch_route(
    logits: Tensor, slots: Tensor, load: Tensor, log: Tensor, normalise: bool, config: Config, **optional: Any
) -> tuple[Tensor, Tensor]:
    return _launch(logits, slots, load, log, normalise, Rule(**optional), config["BLOCK_T"])


def _fused_default(target: Target, logits: Tensor, *_: Any) -> Config:
    suits_one_program = len(logits) == 1 or logits.shape[1] <= _MAX_WIDTH_OF_SHARED_PROGRAM
    return {**_default(target, logits), "fuses": int(suits_one_program)}


def _invariant(target: Target, logits: Tensor, *_: Any) -> Config:
    """Never fuse, so that the same build sums a token's scores in every batch."""
    return {**_default(target, logits), "fuses": 0}


@route_and_group.implementation(
    "triton", space=Space(BLOCK_T=_BLOCK_T, fuses=(1, 0)), default=_fused_default, invariant=_invariant
)
def _launch_route_and_group(
    logits: Tensor, slots: Tensor, load: Tensor, log: Tensor, normalise: bool, config: Config, **optional: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Use one launch if the configuration `fuses` and the tokens are few enough, and otherwise group them apart."""
    rule = Rule(**optional)
    num_experts = rule.num_computing(len(load))
    num_choices = log.shape[1] + rule.shared
    max_tokens = next_power_of_2(len(logits))
    num_lanes = max_tokens * next_power_of_2(num_choices)
    num_comparisons = num_lanes * (num_lanes + next_power_of_2(num_experts))
    if config["fuses"] and max_tokens <= _MAX_FUSED_TOKENS and num_comparisons <= _MAX_FUSED_COMPARISONS:
        order = log.new_empty(len(logits) * num_choices)
        starts = log.new_empty(num_experts + 2)
        ids, weights = _launch(logits, slots, load, log, normalise, rule, max_tokens, order, starts)
    else:
        ids, weights = _launch(logits, slots, load, log, normalise, rule, config["BLOCK_T"])
        order, starts = launch_grouping(ids, num_experts, default_grouping(ids))
    return ids, weights, order, starts
