"""Wrappers around the scheduler that plan steps for a subset of the running requests.

`PipelinePlanner` is called as `Scheduler.plan` is, so `SplitPrefillPlanner` can wrap either of them.
"""

from collections import deque
from dataclasses import replace
from typing import Protocol

import numpy as np

from tritium.batch.request import PageWrites, Plan
from tritium.batch.scheduler import Scheduler
from tritium.kernels.runtime.language import cdiv

_MAX_PARTS = 8  # a full prefill chunk is split into this many parts, and a shorter one into fewer


class PlanStep(Protocol):
    """A function that plans the next step."""

    def __call__(self, chosen: np.ndarray | bool = True, prompts: bool = True) -> Plan | None:
        """Return the next step, in which only `chosen` rows decode. Without `prompts`, it has no prefill.

        `chosen` is a mask of shape [table rows], or one boolean for all rows.
        """


class PipelinePlanner:
    """Plans the micro-batches of pipeline parallelism.

    Only the last stage samples, so a decoding row is in one step at a time, and its tokens reach the other stages in
    its next packet. A step takes 1 / num_stages of the rows, those that have waited longest, so that every stage
    has work. But the stages cannot overlap a pass that verifies drafts, so after one of those a step takes all rows.
    """

    def __init__(self, scheduler: Scheduler, num_stages: int) -> None:
        self.scheduler = scheduler
        self.num_stages = num_stages
        self.tickets = np.arange(scheduler.limits.rows)  # the rows with the lowest values decode next
        self.drafting_rows = np.zeros(0, np.int64)  # of the last step that decoded, if it had drafts

    def __call__(self, chosen: np.ndarray | bool = True, prompts: bool = True) -> Plan | None:
        scheduler = self.scheduler
        is_decoding = _decoding_rows(scheduler) & chosen
        ready_rows = np.flatnonzero(is_decoding & (scheduler.in_flight == 0))
        next_rows = ready_rows[self.tickets[ready_rows].argsort()[: self._max_rows(is_decoding)]]

        is_next = np.zeros_like(is_decoding)
        is_next[next_rows] = True
        plan = scheduler.plan(is_next, prompts)
        if plan is None:
            return None
        self.tickets[next_rows] = self.tickets.max() + 1 + np.arange(len(next_rows))
        if len(next_rows):
            self.drafting_rows = plan.rows[plan.draft_lens > 0]
        return replace(plan, token_writes=self._newest_tokens(plan))

    def _max_rows(self, is_decoding: np.ndarray) -> int:
        """Return how many of the decoding rows the next step may take."""
        if not len(self.drafting_rows):
            return cdiv(int(is_decoding.sum()), self.num_stages)
        is_verifying = is_decoding & (self.scheduler.in_flight > 0)
        return 0 if is_verifying[self.drafting_rows].any() else len(is_decoding)

    def _newest_tokens(self, plan: Plan) -> PageWrites:
        """Return (rows, positions, tokens) for what each decoding row of a plan may have sampled in its last step."""
        scheduler = self.scheduler
        rows = plan.rows[plan.seq_lens > scheduler.prefill_len[plan.rows]]
        draft = scheduler.limits.draft
        max_new_tokens = 1 + draft.depth if draft else 1
        positions = scheduler.known[rows, None] - 1 - np.arange(max_new_tokens)
        entries, columns = np.nonzero(positions >= scheduler.prefill_len[rows, None])
        rows = rows[entries]
        positions = positions[entries, columns]
        return PageWrites(rows, positions, scheduler.tokens[rows, positions])


class SplitPrefillPlanner:
    """Plans prefill-decode multiplexing (`enable_pdmux`).

    Decode steps alternate with the parts of a prefill, each of which runs a few layers.
    """

    def __init__(self, scheduler: Scheduler, plan_step: PlanStep, num_layers: int) -> None:
        self.scheduler = scheduler
        self.plan_step = plan_step
        self.num_layers = num_layers
        self.parts: deque[Plan] = deque()  # of the prefill that has begun
        self.is_prefills_turn = False

    def __call__(self) -> Plan | None:
        is_decoding = _decoding_rows(self.scheduler)
        if self.parts:  # the scheduler counts these prompts as prefilled, but they cannot decode before the last part
            is_decoding[self.parts[0].rows] = False
        else:
            self._mark_partly_written(set())

        if self.is_prefills_turn or not is_decoding.any():
            self.is_prefills_turn = False
            if not self.parts:
                self._begin_prefill(nothing_decodes=not is_decoding.any())
            if self.parts:
                return self.parts.popleft()

        plan = self.plan_step(is_decoding, prompts=False)
        if plan is not None:
            self.is_prefills_turn = True
            return plan
        if self.parts:
            return self.parts.popleft()
        # No prefill begins here: if decoding lacks pages, the steps in flight must end for a request to be retracted.
        return None

    def _begin_prefill(self, nothing_decodes: bool) -> None:
        """Plan a step of prompts alone, and queue its parts. It is not split if no row is decoding."""
        plan = self.plan_step(False)  # no row is chosen to decode
        if plan is None:
            return
        num_parts = 1 if nothing_decodes else self._count_parts(plan)
        if num_parts == 1:
            self.parts.append(plan)
            return
        self.parts += (replace(plan, part=(number, num_parts), is_eager=True) for number in range(1, num_parts + 1))
        self._mark_partly_written(self._page_keys(plan))

    def _count_parts(self, plan: Plan) -> int:
        """Return the number of parts into which a prefill is split."""
        # Decode steps would overwrite outputs such as `routed_experts`, and a grammar's mask must come with sampling.
        readouts = [span.request.readout for span in plan.spans]
        if len(plan.grammar_entries) or any(readout and readout.outputs for readout in readouts):
            return 1
        return min(cdiv(_MAX_PARTS * plan.tokens, self.scheduler.limits.chunk_size), self.num_layers)

    def _page_keys(self, plan: Plan) -> set[bytes]:
        """Return the prefix cache's keys for the pages that a prefill fills."""
        page_size = self.scheduler.limits.page_size
        keys: set[bytes] = set()
        for row, seq_len, query_len in zip(plan.rows.tolist(), plan.seq_lens, plan.query_lens, strict=True):
            first_page = (seq_len - query_len) // page_size
            keys.update(self.scheduler.requests[row].page_keys[first_page : seq_len // page_size])
        return keys

    def _mark_partly_written(self, keys: set[bytes]) -> None:
        """Keep these pages from being saved to the host: they are in the prefix cache, but some layers lack them."""
        for allocator in self.scheduler.growing:
            allocator.partly_written = keys


def _decoding_rows(scheduler: Scheduler) -> np.ndarray:
    """Return [table rows]: whether a row's prompt is planned in full, and it wants more tokens."""
    return scheduler.live & (scheduler.planned >= scheduler.prefill_len) & (scheduler.planned < scheduler.decode_len)
