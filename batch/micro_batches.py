"""Planners that stand before the scheduler, for steps that do not hold every running request."""

from collections import deque
from dataclasses import replace

import numpy as np

from tritium.batch.request import PageWrites, Plan
from tritium.batch.scheduler import Scheduler
from tritium.kernels.runtime.language import cdiv

_PARTS = 8  # of a full chunk


def _decoding(scheduler: Scheduler) -> np.ndarray:
    return scheduler.live & (scheduler.planned >= scheduler.prefill_len) & (scheduler.planned < scheduler.decode_len)


class Pipelined:
    """Only the last stage samples, so a decoding row is in one step at a time, and its token comes back in the packet.

    A step takes one stage's share of the rows, those that have waited longest, so that every stage has work.
    """

    def __init__(self, scheduler: Scheduler, stages: int) -> None:
        self.scheduler, self.stages = scheduler, stages
        self.tickets = np.arange(scheduler.limits.rows)  # a row's place in the queue, to whose end it goes when it runs

    def __call__(self) -> Plan | None:
        scheduler, decoding = self.scheduler, _decoding(self.scheduler)
        ready, chosen = np.flatnonzero(decoding & (scheduler.in_flight == 0)), np.zeros_like(decoding)
        chosen[first := ready[self.tickets[ready].argsort()[: cdiv(decoding.sum(), self.stages)]]] = True
        if (plan := scheduler.plan(chosen)) is None:
            return None
        self.tickets[first] = self.tickets.max() + 1 + np.arange(len(first))
        rows = plan.rows[plan.seq_lens > scheduler.prefill_len[plan.rows]]
        newest = scheduler.known[rows] - 1
        return replace(plan, token_writes=PageWrites(rows, newest, scheduler.tokens[rows, newest]))


class Multiplexed:
    """Decode steps take turns with the parts of a prefill, each of which runs a few of its layers."""

    def __init__(self, scheduler: Scheduler, layers: int) -> None:
        self.scheduler, self.layers, self.has_decoded = scheduler, layers, False
        self.parts: deque[Plan] = deque()

    def __call__(self) -> Plan | None:
        decoding = _decoding(self.scheduler)
        if self.parts:
            decoding[self.parts[0].rows] = False
        if self.has_decoded or not decoding.any():
            self.has_decoded = False
            if plan := self._prefill(is_alone=not decoding.any()):
                return plan
        plan = self.scheduler.plan(decoding, prompts=False)
        self.has_decoded = plan is not None
        # If decoding lacks pages, no prefill begins, so the steps in flight end and a request can be retracted.
        return plan or (self.parts.popleft() if self.parts else None)

    def _prefill(self, is_alone: bool) -> Plan | None:
        if not self.parts and (plan := self.scheduler.plan(False)):
            # Decode steps would overwrite the declared outputs, and a mask must come with the step that samples.
            readouts = (span.request.readout for span in plan.spans)
            is_whole = is_alone or len(plan.guided) or any(each and each.outputs for each in readouts)
            count = 1 if is_whole else min(cdiv(_PARTS * plan.tokens, self.scheduler.limits.chunk), self.layers)
            self.parts += (replace(plan, part=(i + 1, count), is_eager=count > 1) for i in range(count))
        return self.parts.popleft() if self.parts else None
