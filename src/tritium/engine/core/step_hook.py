"""The interface through which a feature does work around each step.

A step has *landed* once its results are on the host. To *settle* a step is to give its sampled tokens to the scheduler,
as vLLM's `update_from_output` does.
"""

from collections.abc import Mapping
from typing import Any, Protocol

from tritium.batch.request import Request
from tritium.engine.core.job import Job
from tritium.engine.worker.interface import Result


class ReplicaControl(Protocol):
    """The methods of a replica that its step hooks may call."""

    @property
    def jobs(self) -> Mapping[Request, Job]:
        """The replica's open jobs, by their current requests."""

    def drain(self) -> None:
        """Wait for the steps in flight, and settle them."""

    def abort_job(self, job: Job, message: str, status_code: int | None = None) -> None:
        """End a job early, and tell its caller why."""


class StepHook:
    """A feature's work around each step. Every method does nothing by default, so a hook overrides what it needs.

    A hook belongs to one replica, and runs on the core's thread.
    """

    def would_block(self) -> bool:
        """Return whether `before_sampling` would have to wait for the steps in flight.

        A replica that must not block the core launches its next step only once this is false or they have settled.
        """
        return False

    def before_sampling(self, result: Result, replica: ReplicaControl) -> None:
        """Run between the runner's `launch` and `finish`, when the step's forward pass is queued."""

    def before_settle(self, result: Result, replica: ReplicaControl) -> None:
        """Run when a step has landed, before the scheduler takes in its tokens."""

    def after_settle(self, result: Result) -> None:
        """Run when the scheduler has taken in a step's tokens, before callers get them."""

    def release(self, job: Job) -> None:
        """Free what the hook holds for `job.request`, which has ended."""

    def stats(self) -> dict[str, Any]:
        """Return the hook's counters, which become part of `Engine.stats`."""
        return {}
