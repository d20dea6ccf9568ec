"""The core's half of `enable_kv_canary`: after each step, every KV slot that it read must still match its tag.

The core says what the slots should hold, from the scheduler's copy of each request. The workers keep the tags and
compare: see engine/worker/kv_canary.py.

A *tag* records which token and position a slot was written for. An *entry* is one request's place in a step's plan, and
a *row* its lasting place in the scheduler's tables.
"""

import logging
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any

import numpy as np

from tritium.batch.scheduler import Scheduler
from tritium.engine.core.step_hook import ReplicaControl, StepHook
from tritium.engine.worker.interface import Result
from tritium.engine.worker.kv_canary import CanaryCheck, CanaryFault, SlotReads
from tritium.kernels.attention.op import window_start

_log = logging.getLogger("tritium")


class Canary(StepHook):
    """Aborts the requests that have read a wrong slot. The replica must have one step in flight at a time.

    `check` has every device of the replica compare its tags, and returns the faults that they found.
    """

    def __init__(self, scheduler: Scheduler, check: Callable[[CanaryCheck], list[CanaryFault]]) -> None:
        self.scheduler = scheduler
        self.check = check
        self.num_faults = 0

    def before_settle(self, result: Result, replica: ReplicaControl) -> None:
        """Check the step's reads, so that a token computed from a wrong slot reaches no caller."""
        first_faults: dict[int, str] = {}
        for fault in self.check(CanaryCheck(list(self._list_reads(result)), result.shape)):
            first_faults.setdefault(fault.row, fault.description)
        self.num_faults += len(first_faults)

        for row, description in first_faults.items():
            self.scheduler.failed[row] = True  # so that its pages leave the cache
            if self.scheduler.live[row]:
                job = replica.jobs[self.scheduler.requests[row]]
                message = f"the KV canary failed for request {job.names[-1]!r}: {description}"
                _log.error(message)
                replica.abort_job(job, message, HTTPStatus.SERVICE_UNAVAILABLE.value)

    def stats(self) -> dict[str, Any]:
        return {"canary_faults": self.num_faults}

    def _list_reads(self, result: Result) -> Iterator[SlotReads]:
        """Yield the slots that each row of a step has read in each cache group."""
        plan = result.plan
        scheduler = self.scheduler
        # A step with drafts moves its accepted tokens afterwards. Between the parts of a split prefill, other steps
        # overwrite the list of slots.
        lists_slots = not plan.draft and plan.part[1] == 1
        query_starts = plan.query_starts.tolist()
        new_source_tokens = {
            admission.row: len(admission.source_slots)
            for admission in plan.admissions
            if admission.source_slots is not None
        }

        for entry, row in enumerate(plan.rows.tolist()):
            first_written, tokens = self._written_tokens(result, entry)
            query_start = query_starts[entry] if lists_slots else None
            for group, allocator in enumerate(scheduler.growing):
                first_read = window_start(first_written, allocator.window, allocator.chunked)
                yield SlotReads(row, group, tokens, first_read, first_written, query_start)

            source = scheduler.requests[row].source
            if source:  # an encoder's positions have no tokens, so each is marked with the input's digest
                marks = np.full(source.tokens, int.from_bytes(source.digest[:4]))
                num_cached = source.tokens - new_source_tokens.get(row, 0)
                yield SlotReads(row, len(scheduler.growing), marks, 0, num_cached, None)

    def _written_tokens(self, result: Result, entry: int) -> tuple[int, np.ndarray]:
        """Return the first position that a plan's entry wrote, and all of its row's tokens that are in the cache."""
        plan = result.plan
        stop = int(plan.seq_lens[entry]) - (plan.draft.depth if plan.draft else 0)
        tokens = self.scheduler.tokens[plan.rows[entry], :stop]
        if plan.draft:
            new_tokens = result.sampled[entry].numpy()
            tokens = np.append(tokens, new_tokens[new_tokens >= 0][:-1])  # the last has not been an input yet
        return stop - int(plan.query_lens[entry]), tokens
