"""The router of a mixture of experts: chooses each token's experts and their weights, by any family's rule."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.moe.grouping import NO_EXPERT, group_by_expert
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, dtype_name, op

SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda x: x.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda x: F.softplus(x).sqrt(),
}
LOWEST_RANK = -3e38  # where a NaN ranks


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

    def num_computing(self, num_experts: int) -> int:
        """Return how many experts have weights: those of the router's that are no identities, and the shared ones."""
        return num_experts - self.identities + self.shared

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


def _sample(
    make: Inputs, tokens: int, experts: int, top_k: int, normalise: bool, rule: Rule, has_shared_gate: bool
) -> Sample:
    """Return a call with tied logits and with padding. Of the rule's tensors it matters only which there are."""
    logits = (make.normal(tokens, experts + has_shared_gate) * 4).round() / 2
    slots = make.below(99, tokens)
    slots[3::16] = -1
    logits[3::16] = torch.nan
    load = make.below(9, experts).long()
    log = make.below(9, tokens + 2, top_k)
    if rule.correction is not None:
        rule = rule._replace(correction=make.normal(experts, dtype=torch.float32) / 8)
    if rule.table is not None:
        rule = rule._replace(table=make.below(experts, 50, top_k), token_ids=make.below(51, tokens) - 1)
    optional = rule if rule != Rule() else ()
    return Sample(f"{tokens}x{top_k} of {experts}{rule}", (logits, slots, load, log, normalise, *optional))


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


def _cost(logits: Tensor, slots: Tensor, load: Tensor, log: Tensor, *_: Any) -> Cost:
    return Cost(logits.nbytes + 12 * len(logits) * log.shape[1], 4 * logits.numel())


_routing_op = op(
    samples=_samples, cost=_cost, mutates=("load", "log"), key=_key, realize=_realize, optional=Rule._fields
)


def _best(ranks: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` highest ranks along the last axis, the lower index first on a tie."""
    return ranks.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _keep_best_groups(ranks: Tensor, groups: int, kept: int, best: int) -> Tensor:
    """Return ranks [tokens, experts], with minus infinity outside each token's `kept` best groups."""
    by_group = ranks.unflatten(1, (groups, -1))
    merits = by_group.topk(best).values.sum(2)
    is_kept = torch.zeros_like(merits, dtype=torch.bool).scatter(1, _best(merits, kept), True)
    return by_group.where(is_kept[..., None], -torch.inf).flatten(1)


@_routing_op
def route_experts(
    logits: Tensor, slots: Tensor, load: Tensor, log: Tensor, normalise: bool,
    score: str = "softmax", scale: float = 1.0, groups: int = 1, kept: int = 1, best: int = 1, identities: int = 0,
    shared: int = 0, correction: Tensor | None = None, table: Tensor | None = None, token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return each token's k best experts [tokens, k + shared], the lower first on a tie, and their float32 weights.

    A weight is SCORES[score] of logits [tokens, experts], times `scale`; with `normalise` a token's k scores sum to 1.
    A padding token, whose entry in slots [tokens] is negative, gets NO_EXPERT and 0. The k choices are added to
    load [experts] and copied to log [at least tokens, k].

    Experts rank by their scores plus correction [experts]. They form `groups` runs, of which only the `kept` best take
    part, each judged by the sum of its `best` (1 or 2) ranks. Or table [vocabulary, k] names those of token_ids.

    The last `identities` experts compute nothing: they keep their weights, and are returned as NO_EXPERT. The `shared`
    experts are numbered after those that compute. They weigh 1, or the sigmoid of one more column of the logits.
    """
    experts = load.shape[0]
    top_k = log.shape[1]
    is_real = slots[:, None] >= 0
    float_logits = logits[:, :experts].float()
    scores = SCORES[score](float_logits)
    if table is not None and token_ids is not None:
        ids = table[token_ids.clamp(0, table.shape[0] - 1)].long()
    else:
        ranks = scores if best > 1 else float_logits  # the logits have the scores' order, with fewer ties
        if correction is not None:
            ranks = scores + correction
        ranks = ranks.nan_to_num(LOWEST_RANK)
        if groups > 1:
            ranks = _keep_best_groups(ranks, groups, kept, best)
        ids = _best(ranks, top_k)

    weights = scores.gather(1, ids)
    if normalise:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    if scale != 1:
        weights = weights * scale
    load.index_add_(0, ids.flatten(), is_real.expand_as(ids).flatten().long())
    ids = ids.where(is_real, NO_EXPERT).int()
    log[: ids.shape[0]] = ids

    num_routed = experts - identities
    if identities:
        ids = ids.where(ids < num_routed, NO_EXPERT)
    if shared:
        shared_ids = torch.arange(num_routed, num_routed + shared, dtype=ids.dtype, device=ids.device)
        gate = logits[:, experts:].float().sigmoid() if logits.shape[1] > experts else torch.ones_like(weights[:, :1])
        ids = torch.cat([ids, shared_ids.where(is_real, NO_EXPERT)], 1)
        weights = torch.cat([weights, gate.expand(-1, shared)], 1)
    return ids, weights.where(is_real, 0)


@_routing_op
def route_and_group(
    logits: Tensor, slots: Tensor, load: Tensor, log: Tensor, normalise: bool,
    score: str = "softmax", scale: float = 1.0, groups: int = 1, kept: int = 1, best: int = 1, identities: int = 0,
    shared: int = 0, correction: Tensor | None = None, table: Tensor | None = None, token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the results of `route_experts`, and then those of `group_by_expert` for all experts that compute."""
    rule = Rule(score, scale, groups, kept, best, identities, shared, correction, table, token_ids)
    ids, weights = route_experts(logits, slots, load, log, normalise, *rule)
    order, starts = group_by_expert(ids, rule.num_computing(load.shape[0]))
    return ids, weights, order, starts
