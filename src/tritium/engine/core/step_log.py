"""The record of the latest steps, for `Engine.step_records` and for benchmarks.

To *settle* a step is to give its sampled tokens to the scheduler, as vLLM's `update_from_output` does.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tritium.batch.request import Plan

MAX_STEP_RECORDS = 1 << 16


class StepRecord(NamedTuple):
    """The size and the time of one step."""

    step: int  # its number among its replica's steps
    tokens: int
    padded_tokens: int
    requests: int
    device_seconds: float
    settled_at: float  # by time.perf_counter


# Gets a step's plan, its record and its sampled tokens, just before the scheduler settles it.
StepObserver = Callable[[Plan, StepRecord, np.ndarray], object]


class StepLog:
    """The latest steps of all replicas, in the order in which they settled."""

    def __init__(self) -> None:
        self.records: deque[StepRecord] = deque(maxlen=MAX_STEP_RECORDS)
        self.observer: StepObserver | None = None

    def notify(self, plan: Plan, record: StepRecord, sampled: np.ndarray, first_row: int) -> None:
        """Show a step to the observer, who sees one table in which the replica's rows begin at `first_row`."""
        assert self.observer
        if first_row:
            admissions = [admission._replace(row=admission.row + first_row) for admission in plan.admissions]
            plan = replace(plan, rows=plan.rows + first_row, admissions=admissions)
        self.observer(plan, record, sampled.copy())  # the buffer is reused by a later step
