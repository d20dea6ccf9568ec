"""Chooses the size at which each attention group runs its plan, so that the groups' collectives match.

A step is *padded* if all groups run at the size of the longest, and *packed* if each runs only its own tokens. Only a
padded step can replay a graph.
"""

from collections.abc import Sequence
from dataclasses import replace

from tritium.batch.request import Plan
from tritium.batch.tables import Shape
from tritium.engine.config.options import Options
from tritium.engine.distributed.plans import idle_plan
from tritium.engine.distributed.rank.two_batch_overlap import MIN_SPLIT_TOKENS

# Padding costs arithmetic, and packing costs a step its graph and twice the bytes a token. A step is padded if that
# adds no more than a third, or it stays this small.
_SMALL_TOKENS = 64
# Two-batch overlap splits a step from this many tokens, or half a chunk. A shorter one gains more from its graph.
_SPLIT_TOKENS = 512
_MIN_OVERLAP_TOKENS = 32


def align_plans(plans: Sequence[Plan | None], options: Options, chunk: int) -> list[Plan]:
    """Return the plan that each group runs, with its size. A group without a plan gets one of padding.

    `plans` has one for each attention group. `chunk` is the most prompt tokens in a step.
    """
    busy_plans = [plan for plan in plans if plan]
    max_tokens = max(plan.tokens for plan in busy_plans)
    drafts = {plan.draft for plan in busy_plans}
    has_prompts = any(not plan.draft and plan.tokens > len(plan.rows) for plan in busy_plans)

    min_split_tokens = max(min(_SPLIT_TOKENS, chunk // 2), _MIN_OVERLAP_TOKENS)
    # All groups must split alike, and the drafts of a request are verified in one piece.
    can_split = options.enable_two_batch_overlap and has_prompts and drafts == {None}
    is_split = can_split and max_tokens >= min_split_tokens

    padded_tokens = len(plans) * max_tokens
    real_tokens = sum(plan.tokens for plan in busy_plans)
    is_wasteful = 3 * padded_tokens > 4 * real_tokens and padded_tokens > _SMALL_TOKENS
    if len(drafts) > 1 or (has_prompts and (is_wasteful or options.ep_size > 1)):
        return _packed(plans, is_split)

    draft = drafts.pop()
    size = Shape(max_tokens, max(len(plan.rows) for plan in busy_plans), uniform=not has_prompts)
    return [_sized(plan or idle_plan(draft), size, is_split) for plan in plans]


def step_forms(plan: Plan) -> list[str]:
    """Return the keys of the statistic `step_forms` under which an aligned plan counts."""
    forms = ["padded" if plan.group_tokens is None else "packed"]
    if plan.num_micro_batches > 1:
        forms.append("halves")  # the statistic's name for two micro-batches
    return forms


def _packed(plans: Sequence[Plan | None], is_split: bool) -> list[Plan]:
    """Return plans that each run at their own size, and know the sizes of the others."""
    sizes = [_unpadded_size(plan, is_split) for plan in plans]
    group_tokens = tuple(size.tokens for size in sizes)
    return [
        replace(_sized(plan or idle_plan(), size, is_split), is_eager=True, group_tokens=group_tokens)
        for plan, size in zip(plans, sizes, strict=True)
    ]


def _sized(plan: Plan, size: Shape, is_split: bool) -> Plan:
    """Return the plan with its size set, and marked to run as two micro-batches if `is_split`."""
    return replace(plan, size=size, is_eager=plan.is_eager or is_split, num_micro_batches=2 if is_split else 1)


def _unpadded_size(plan: Plan | None, is_split: bool) -> Shape:
    """Return the smallest shape that a plan can run at. A group without a plan runs one token of padding."""
    num_tokens = plan.tokens if plan else 1
    num_requests = len(plan.rows) if plan else 1
    if is_split:
        return Shape(max(num_tokens, MIN_SPLIT_TOKENS), num_requests, uniform=False)
    return Shape(num_tokens, num_requests, uniform=num_tokens == num_requests)
