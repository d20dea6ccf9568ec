"""Records when each token reaches the host, so that a benchmark has latencies without the cost of streaming.

To *settle* a step is to give its sampled tokens to the scheduler, as vLLM's `update_from_output` does.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tritium.batch.request import Plan
from tritium.engine.core.step_log import StepRecord


class TokenTimes(NamedTuple):
    """The token times and the device time that a trace has measured."""

    by_seed: dict[int, list[float]]  # `time.perf_counter` for each output token, by its request's sampling seed
    device_seconds: float


class TokenTrace:
    """Collects the steps that a core settles. They are only read afterwards, so that tracing slows no step."""

    def __init__(self) -> None:
        self.steps: list[tuple[Plan, StepRecord, np.ndarray]] = []

    def add_step(self, plan: Plan, record: StepRecord, sampled: np.ndarray) -> None:
        """Keep a settled step: its plan, its `StepRecord` and its sampled tokens."""
        self.steps.append((plan, record, sampled))

    def token_times(self) -> TokenTimes:
        """Return the times of the tokens of every request that was admitted during the trace."""
        seed_of_row: dict[int, int] = {}
        by_seed = defaultdict(list)
        device_seconds = 0.0
        for plan, record, sampled in self.steps:
            device_seconds += record.device_seconds
            for admission in plan.admissions:
                seed_of_row[admission.row] = admission.request.seed
            tokens_per_row = (sampled >= 0).sum(1) if sampled.ndim == 2 else plan.logit_lens
            for row in plan.rows.repeat(tokens_per_row).tolist():
                if row in seed_of_row:
                    by_seed[seed_of_row[row]].append(record.settled_at)
        return TokenTimes(dict(by_seed), device_seconds)
