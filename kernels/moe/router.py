"""The router of a mixture of experts: chooses each token's experts and their weights, by any family's rule."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.moe.grouping import NO_EXPERT
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target

SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda x: x.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda x: F.softplus(x).sqrt(),
}
_LOWEST = tl.constexpr(-3e38)


class Rule(NamedTuple):
    """The optional arguments of `route_experts`."""

    score: str = "softmax"
    scale: float = 1.0
    groups: int = 1
    kept: int = 1
    best: int = 1
    identities: int = 0
    shared: int = 0
    correction: Any = None
    table: Any = None
    token_ids: Any = None

    def __str__(self) -> str:
        words = {
            self.score: self.score != "softmax",
            f"{self.kept} of {self.groups} groups by {self.best}": self.groups > 1,
            f"{self.identities} identities": self.identities,
            f"{self.shared} shared": self.shared,
            "corrected": self.correction is not None,
            "table": self.table is not None,
        }
        return "".join(f" {word}" for word, applies in words.items() if applies)


def _sample(make: Inputs, tokens: int, experts: int, top_k: int, normalise: bool, rule: Rule, gated: bool) -> Sample:
    """Of the rule's tensors it matters only which there are."""
    logits, slots = (make.normal(tokens, experts + gated) * 4).round() / 2, make.below(99, tokens)  # with ties
    slots[3::16], logits[3::16] = -1, torch.nan
    args = logits, slots, make.below(9, experts).long(), make.below(9, tokens + 2, top_k), normalise
    if rule.correction is not None:
        rule = rule._replace(correction=make.normal(experts, dtype=torch.float32) / 8)
    if rule.table is not None:
        rule = rule._replace(table=make.below(experts, 50, top_k), token_ids=make.below(51, tokens) - 1)
    return Sample(f"{tokens}x{top_k} of {experts}{rule}", (*args, *(rule if rule != Rule() else ())))


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, 1, 128, 8, False, Rule(), False)
        yield _sample(make, 2048, 32, 4, True, Rule(), False)
        yield _sample(make, 64, 256, 8, True, Rule("sigmoid", 2.5, 8, 4, 2, shared=1, correction=True), False)
        yield _sample(make, 64, 256, 6, True, Rule("sqrtsoftplus", 1.5, shared=1, table=True), False)
        yield _sample(make, 64, 512, 10, True, Rule(shared=1), True)
        yield _sample(make, 64, 768, 12, False, Rule(scale=6.0, identities=256, correction=True), False)
    else:
        yield _sample(make, 1, 4, 2, False, Rule(), False)
        yield _sample(make, 37, 6, 3, True, Rule(), False)
        yield _sample(make, 7, 15, 3, True, Rule("sigmoid", 2.5, 3, 2, 2, shared=2, correction=True), True)
        yield _sample(make, 7, 12, 2, False, Rule("softmax", 2.0, 4, 2, 1, identities=3, correction=True), False)
        yield _sample(make, 7, 6, 3, True, Rule("sqrtsoftplus", 1.5, shared=1, table=True), False)


def _key(logits: Tensor, slots: Tensor, load: Tensor, log: Tensor, normalise: bool, *rule: Any) -> Key:
    return Key.of(f"{dtype_name(logits.dtype)} {log.shape[1]} of {logits.shape[1]}{Rule(*rule)}", len(logits))


def _realize(make: Inputs, x: Tensor, slots: Tensor, load: Tensor, log: Tensor, normalise: bool, *rule: Any) -> Sample:
    return _sample(make, len(x), len(load), log.shape[1], normalise, Rule(*rule), x.shape[1] > len(load))


def _best(ranks: Tensor, count: int) -> Tensor:
    return ranks.argsort(dim=-1, descending=True, stable=True)[..., :count]


@op(
    samples=_samples,
    cost=lambda x, slots, load, log, *_: Cost(x.nbytes + 12 * len(x) * log.shape[1], 4 * x.numel()),
    mutates=("load", "log"),
    key=_key,
    realize=_realize,
    optional=Rule._fields,
)
def route_experts(
    logits: Tensor, slots: Tensor, load: Tensor, log: Tensor, normalise: bool,
    score: str = "softmax", scale: float = 1.0, groups: int = 1, kept: int = 1, best: int = 1, identities: int = 0,
    shared: int = 0, correction: Tensor | None = None, table: Tensor | None = None, token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Each token's k best experts [tokens, k + shared], the lower number first on a tie, and their float32 weights.

    A weight is SCORES[score] of logits [tokens, experts], times `scale`; with `normalise` a token's k scores sum to 1.
    A padding token, whose entry in slots [tokens] is negative, gets NO_EXPERT and 0. The k choices are added to
    load [experts] and copied to log [at least tokens, k].

    Experts rank by their scores plus correction [experts]. They form `groups` runs, of which only the `kept` best take
    part, each judged by the sum of its `best` (1 or 2) ranks. Or table [vocabulary, k] names those of token_ids.

    The last `identities` experts compute nothing: they keep their weights, and are returned as NO_EXPERT. The `shared`
    experts are numbered after those that compute. They weigh 1, or the sigmoid of one more column of the logits.
    """
    experts, top_k, real = load.shape[0], log.shape[1], slots[:, None] >= 0
    wide = logits[:, :experts].float()
    scores = SCORES[score](wide)
    if table is not None and token_ids is not None:
        ids = table[token_ids.clamp(0, table.shape[0] - 1)].long()
    else:
        ranks = scores + correction if correction is not None else scores if best > 1 else wide
        ranks = ranks.nan_to_num(_LOWEST.value)
        if groups > 1:
            ranks = ranks.unflatten(1, (groups, -1))
            winners = _best(ranks.topk(best).values.sum(2), kept)
            is_kept = torch.zeros_like(ranks[..., 0], dtype=torch.bool).scatter(1, winners, True)
            ranks = ranks.where(is_kept[..., None], -torch.inf).flatten(1)
        ids = _best(ranks, top_k)
    weights = scores.gather(1, ids)
    if normalise:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    weights = weights if scale == 1 else weights * scale
    load.index_add_(0, ids.flatten(), real.expand_as(ids).flatten().long())
    log[: ids.shape[0]] = ids = ids.where(real, NO_EXPERT).int()
    if identities:
        ids = ids.where(ids < experts - identities, NO_EXPERT)
    if shared:
        numbers = torch.arange(experts - identities, experts - identities + shared, dtype=ids.dtype, device=ids.device)
        gate = logits[:, experts:].float().sigmoid() if logits.shape[1] > experts else torch.ones_like(weights[:, :1])
        ids = torch.cat([ids, numbers.where(real, NO_EXPERT)], 1)
        weights = torch.cat([weights, gate.expand(-1, shared)], 1)
    return ids, weights.where(real, 0)


@jit()
def _in_best_groups(
    ranks: tl.tensor, KEPT: tl.constexpr, BEST: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    grouped = tl.reshape(ranks, [BLOCK_T, BLOCK_G, BLOCK_S])
    merit = tl.max(grouped, 2)
    if BEST == 2:
        places = tl.arange(0, BLOCK_S)[None, None, :]
        first = tl.min(tl.where(grouped == merit[:, :, None], places, BLOCK_S), 2)
        merit += tl.max(tl.where(places == first[:, :, None], float("-inf"), grouped), 2)
    own, other, numbers = merit[:, :, None], merit[:, None, :], tl.arange(0, BLOCK_G)
    beaten = (other > own) | ((other == own) & (numbers[None, None, :] < numbers[None, :, None]))
    is_kept = tl.sum(beaten.to(tl.int32), 2) < KEPT
    return tl.reshape(tl.where(is_kept[:, :, None], grouped, float("-inf")), [BLOCK_T, BLOCK_G * BLOCK_S])


@jit("num_tokens")
def _route_experts(
    logits: tl.tensor, slots: tl.tensor, load: tl.tensor, log: tl.tensor, ids: tl.tensor, weights: tl.tensor,
    correction: tl.tensor, table: tl.tensor, token_ids: tl.tensor, num_tokens: tl.tensor,
    WIDTH: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALISE: tl.constexpr, SCORE: tl.constexpr,
    SCALE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, BEST: tl.constexpr, IDENTITIES: tl.constexpr,
    SHARED: tl.constexpr, VOCAB: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    experts, choices = tl.arange(0, BLOCK_G * BLOCK_S)[None, :], tl.arange(0, BLOCK_K)[None, :]
    size: tl.constexpr = EXPERTS // GROUPS
    if GROUPS > 1 and size < BLOCK_S:  # each group is padded
        experts = tl.where(experts % BLOCK_S < size, experts // BLOCK_S * size + experts % BLOCK_S, EXPERTS)
    exists, real = experts < EXPERTS, tl.load(slots + tokens, mask=tokens < num_tokens, other=-1) >= 0
    x = tl.load(logits + tokens * WIDTH + experts, mask=real & exists, other=0.0).to(tl.float32)
    # Even a row of NaN must choose experts that exist.
    left = tl.where(exists, tl.where(x > _LOWEST, x, _LOWEST), float("-inf"))
    if SCORE == "softmax":
        scores = tl.where(exists, tl.exp(x - tl.max(left, 1)[:, None]), 0.0)
        scores /= tl.sum(scores, 1)[:, None]
    elif SCORE == "sigmoid":
        scores = 1.0 / (1.0 + tl.exp(-x))
    else:
        # log(1 + small), without the error that rounding the sum would make.
        small = tl.exp(-tl.abs(x))
        rounded = (1.0 + small) - 1.0
        tail = tl.where(rounded > 0, tl.log(1.0 + small) / tl.maximum(rounded, 1e-9), 1.0) * small
        scores = tl.sqrt(tl.maximum(x, 0.0) + tail)
    if correction is not None or BEST > 1:
        left = scores
        if correction is not None:
            left += tl.load(correction + experts, mask=exists, other=0.0)
        left = tl.where(exists, tl.where(left > _LOWEST, left, _LOWEST), float("-inf"))
    if GROUPS > 1:
        left = _in_best_groups(left, KEPT, BEST, BLOCK_T, BLOCK_G, BLOCK_S)
    if table is not None:
        table += tl.minimum(tl.maximum(tl.load(token_ids + tokens, mask=real, other=0), 0), VOCAB - 1) * TOP_K

    chosen, shares = tl.zeros([BLOCK_T, BLOCK_K], tl.int32), tl.zeros([BLOCK_T, BLOCK_K], tl.float32)
    for choice in tl.static_range(TOP_K):
        if table is not None:
            best = tl.load(table + choice)
        else:
            best = tl.min(tl.where(left == tl.max(left, 1)[:, None], experts, EXPERTS), 1)[:, None]
            left = tl.where(experts == best, float("-inf"), left)
        chosen = tl.where(choices == choice, best, chosen)
        shares = tl.where(choices == choice, tl.sum(tl.where(experts == best, scores, 0.0), 1)[:, None], shares)
    if NORMALISE:
        shares /= tl.sum(shares, 1)[:, None] + 1e-20
    shares *= SCALE
    mask = (tokens < num_tokens) & (choices < TOP_K)
    tl.store(log + tokens * TOP_K + choices, tl.where(real, chosen, -1), mask=mask)
    tl.atomic_add(load + chosen, tl.full([BLOCK_T, BLOCK_K], 1, tl.int64), mask=mask & real, sem="relaxed")

    if IDENTITIES > 0:
        chosen = tl.where(chosen < EXPERTS - IDENTITIES, chosen, -1)
    if SHARED > 0:
        chosen = tl.where(choices < TOP_K, chosen, EXPERTS - IDENTITIES - TOP_K + choices)
        if WIDTH > EXPERTS:
            gate = tl.load(logits + tokens * WIDTH + EXPERTS, mask=real, other=0.0).to(tl.float32)
            shares = tl.where(choices < TOP_K, shares, 1.0 / (1.0 + tl.exp(-gate)))
        else:
            shares = tl.where(choices < TOP_K, shares, 1.0)
    pairs, mask = tokens * (TOP_K + SHARED) + choices, (tokens < num_tokens) & (choices < TOP_K + SHARED)
    tl.store(ids + pairs, tl.where(real, chosen, -1), mask=mask)
    tl.store(weights + pairs, tl.where(real, shares, 0.0), mask=mask)


def _default(target: Target, logits: Tensor, *_: Any) -> Config:
    """Beyond 128 experts, a warp for each token."""
    return {"BLOCK_T": 8 if logits.shape[1] <= 128 else 4, "num_warps": 4}


@route_experts.implementation("triton", space=Space(BLOCK_T=(8, 4, 16, 32), num_warps=(4, 2)), default=_default)
def _launch(
    logits: Tensor, slots: Tensor, load: Tensor, log: Tensor, normalise: bool, config: Config, **optional: Any
) -> tuple[Tensor, Tensor]:
    rule, (tokens, width), experts, top_k = Rule(**optional), logits.shape, len(load), log.shape[1]
    ids = log.new_empty(tokens, top_k + rule.shared)
    weights = torch.empty_like(ids, dtype=torch.float32)
    launch(
        _route_experts, (cdiv(tokens, config["BLOCK_T"]),), logits, slots, load, log, ids, weights, rule.correction,
        rule.table, rule.token_ids, tokens, WIDTH=width, EXPERTS=experts, TOP_K=top_k, NORMALISE=normalise,
        SCORE=rule.score, SCALE=rule.scale, GROUPS=rule.groups, KEPT=rule.kept, BEST=rule.best,
        IDENTITIES=rule.identities, SHARED=rule.shared, VOCAB=0 if rule.table is None else len(rule.table),
        BLOCK_G=next_power_of_2(rule.groups), BLOCK_S=next_power_of_2(experts // rule.groups),
        BLOCK_K=next_power_of_2(ids.shape[1]), **config,
    )  # fmt: skip
    return ids, weights
