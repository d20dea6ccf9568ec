"""The C++ implementations of a mixture's router and of its grouping, which are in routing.h."""

import torch
from torch import Tensor

from tritium.kernels.moe.grouping import group_by_expert
from tritium.kernels.moe.router import SCORES, route_experts
from tritium.kernels.native.arguments import dense, in_place
from tritium.kernels.native.library import any_dtype, call, empty
from tritium.kernels.native.ops import implements

# The scores, as routing.h numbers them.
_SCORE_IDS = {score: number for number, score in enumerate(SCORES)}


@implements(route_experts)
def _route_experts(
    logits: Tensor, slots: Tensor, load: Tensor, log: Tensor, normalise: bool,
    score: str = "softmax", scale: float = 1.0, groups: int = 1, kept: int = 1, best: int = 1, identities: int = 0,
    shared: int = 0, correction: Tensor | None = None, table: Tensor | None = None, token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Run `route_experts` by any rule. The logits may be wider than the model's dtype."""
    tokens, columns = logits.shape
    experts = load.shape[0]
    top_k = log.shape[1]
    if columns not in (experts, experts + 1) or not 0 < top_k <= experts:
        raise ValueError(f"cannot choose {top_k} of {experts} experts from logits of shape {list(logits.shape)}")
    if groups > 1 and (experts % groups or not 0 < kept <= groups or not 0 < best <= min(experts // groups, 2)):
        raise ValueError(f"cannot keep {kept} of {groups} groups of {experts} experts by their {best} best")
    if table is None or token_ids is None:
        table = token_ids = None
    vocabulary = 0 if table is None else max(table.shape[0], 1)
    is_bfloat16 = logits.dtype == torch.bfloat16

    ids = empty(tokens, top_k + shared, dtype=torch.int32)
    weights = empty(tokens, top_k + shared, dtype=torch.float32)
    tensors = (
        (logits if is_bfloat16 else logits.float()).contiguous(),
        dense("slots", slots, [tokens], torch.int32),
        in_place("load", load, [experts], torch.int64),
        in_place("log", log[:tokens], [tokens, top_k], torch.int32),
        dense("correction", correction, [experts], torch.float32),
        dense("table", table, [vocabulary, top_k], torch.int32),
        dense("token_ids", None if token_ids is None else token_ids.int(), [tokens], torch.int32),
        ids,
        weights,
    )
    sizes = (tokens, columns, is_bfloat16, experts, top_k)
    rule = (normalise, _SCORE_IDS[score], groups, kept, best, identities, shared, vocabulary)
    call("route_experts", any_dtype(), 64 * logits.numel(), tensors, (*sizes, *rule), (scale,))
    return ids, weights


@implements(group_by_expert)
def _group_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    num_pairs = ids.numel()
    order = empty(num_pairs, dtype=torch.int32)
    starts = empty(experts + 2, dtype=torch.int32)
    # The work is given as none, because only one thread has any.
    call("group_by_expert", any_dtype(), 0, (ids.int().contiguous(), order, starts), (num_pairs, experts))
    return order, starts
