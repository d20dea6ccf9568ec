"""The size at which each attention group of a replica runs its plan, so that their collectives match."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tritium.batch.request import Plan
from tritium.batch.tables import Shape
from tritium.engine.config.options import Options
from tritium.engine.distributed.plans import idle_plan
from tritium.engine.distributed.two_batch_overlap import LEAST_TOKENS

# Padding costs arithmetic, and packing costs a step its graph and twice the bytes a token. A step is padded if that
# adds no more than a third, or it stays this small.
_SMALL_TOKENS = 64
_SPLIT_TOKENS = 512  # or half a chunk. A shorter step gains more from its graph than from overlap


class Agreement(NamedTuple):
    plans: list[Plan]
    counts: list[int] | None  # each group's tokens, unless all are padded to the longest
    halves: bool

    @property
    def form(self) -> str:
        return "padded" if self.counts is None else "packed"


def agree(plans: Sequence[Plan | None], options: Options, chunk: int) -> Agreement:
    """A group without a plan runs padding."""
    busy = [plan for plan in plans if plan]
    longest, total, drafts = max(p.tokens for p in busy), sum(p.tokens for p in busy), {p.draft for p in busy}
    has_prompts = any(not plan.draft and plan.tokens > len(plan.rows) for plan in busy)
    halves = options.enable_two_batch_overlap and has_prompts and longest >= max(min(_SPLIT_TOKENS, chunk // 2), 32)
    is_wasteful = 3 * len(plans) * longest > 4 * total and len(plans) * longest > _SMALL_TOKENS
    if len(drafts) > 1 or (has_prompts and (is_wasteful or options.ep_size > 1)):
        sizes = [_own_size(plan, halves) for plan in plans]
        sized = [
            replace(plan or idle_plan(), size=size, is_eager=True) for plan, size in zip(plans, sizes, strict=True)
        ]
        return Agreement(sized, [size.tokens for size in sizes], halves)
    draft, size = drafts.pop(), Shape(longest, max(len(plan.rows) for plan in busy), not has_prompts)
    return Agreement([replace(plan or idle_plan(draft), size=size, is_eager=halves) for plan in plans], None, halves)


def _own_size(plan: Plan | None, halves: bool) -> Shape:
    tokens, requests = (plan.tokens, len(plan.rows)) if plan else (1, 1)
    return Shape(max(tokens, LEAST_TOKENS * halves), requests, tokens == requests and not halves)
