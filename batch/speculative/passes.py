"""A step in which only some rows have draft tokens runs as two forward passes.

The rows that draft need a pass of their own. Its attention has a tree mask, its recurrent layers hold their states
back until it is known what is accepted, and it is one CUDA graph with the drafter and the sampler, keyed by the
draft's shape. Each of these holds for a whole pass. So prompt chunks and the rows without drafts run first, in an
ordinary pass, and the runner only ever gets plans in which every entry drafts or none does.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tritium.batch.request import Plan


class PassPlanner:
    """Wraps a planner of steps, and returns their forward passes one by one."""

    def __init__(self, plan_step: Callable[[], Plan | None]) -> None:
        self.plan_step = plan_step
        self.passes: deque[Plan] = deque()

    def __call__(self) -> Plan | None:
        if not self.passes:
            step = self.plan_step()
            if step is None:
                return None
            self.passes.extend(split_into_passes(step))
        return self.passes.popleft()


def split_into_passes(step: Plan) -> list[Plan]:
    """Return a step's forward passes, in order. The first carries all of the step's changes to the device's tables."""
    if step.draft is None or step.draft_lens.all():
        return [step]
    has_drafts = step.draft_lens > 0
    plain_pass = replace(_select_entries(step, ~has_drafts), draft=None)
    verify_pass = replace(
        _select_entries(step, has_drafts),
        admissions=[],
        page_writes=[[] for _ in step.page_writes],
        token_writes=None,
        loads=(),
    )
    return [plain_pass, verify_pass]


def _select_entries(step: Plan, is_selected: np.ndarray) -> Plan:
    """Return the plan with only the entries where `is_selected` [entries] is true, numbered anew."""
    new_entries = is_selected.cumsum() - 1
    spans = [span._replace(entry=int(new_entries[span.entry])) for span in step.spans if is_selected[span.entry]]
    grammar_entries = step.grammar_entries[is_selected[step.grammar_entries]]
    return replace(
        step,
        rows=step.rows[is_selected],
        query_lens=step.query_lens[is_selected],
        draft_lens=step.draft_lens[is_selected],
        logit_lens=step.logit_lens[is_selected],
        seq_lens=step.seq_lens[is_selected],
        spans=spans,
        grammar_entries=new_entries[grammar_entries],
    )
