"""The step hook that collects the acceptance statistics of speculative decoding."""

from typing import Any, NamedTuple

import numpy as np

from tritium.batch.speculative.draft_length import DraftLengthPolicy, totals
from tritium.engine.core.job import Job
from tritium.engine.core.step_hook import StepHook
from tritium.engine.worker.interface import Result


class DraftCounts(NamedTuple):
    """The counts of a job's ended requests, which it keeps in `Job.attachments`."""

    tally: np.ndarray  # the number of draft tokens, then how many drafts had 0, 1, ... tokens accepted


class DraftFeedback(StepHook):
    """Passes the drafter's confidence on to the draft length policy, and counts drafted and accepted tokens."""

    def __init__(self, policy: DraftLengthPolicy) -> None:
        self.policy = policy

    def after_settle(self, result: Result) -> None:
        if result.confidence is not None:
            self.policy.expect(result.plan.rows, result.confidence.numpy())

    def release(self, job: Job) -> None:
        """Add the request's draft counts to its job's, since a job may run several requests."""
        tally = job.request.tally
        if tally is None:
            return
        if DraftCounts in job.attachments:
            tally = tally + job.attachments[DraftCounts].tally
        job.attachments[DraftCounts] = DraftCounts(tally)

    def stats(self) -> dict[str, Any]:
        """Return counts that add up over replicas. `accept_length` is derived from their sums."""
        num_verified, num_drafted, num_accepted = totals(self.policy.total)
        return {"verified_runs": num_verified, "drafted_tokens": num_drafted, "accepted_tokens": num_accepted}
