"""The engine-wide table of jobs: which request ids are taken, and whether new jobs may start."""

from collections.abc import Sequence

from tritium.engine.core.job import Job
from tritium.errors import EngineError, InputError


class Unavailable(EngineError, ValueError):
    """The engine takes no requests for the moment. As a `ValueError`, this fails the call but not the engine."""


class JobTable:
    """Knows every open job by its request ids, and keeps the jobs that are held back from the replicas."""

    def __init__(self, weight_version: str) -> None:
        self.weight_version = weight_version  # the label that jobs get when they arrive, and again when they start
        self.by_name: dict[str, set[Job]] = {}
        # For either of these two reasons, new jobs wait in `held` instead of starting.
        self.is_holding = False  # the core must become idle
        self.is_paused = False
        self.held: dict[Job, None] = {}  # in order of arrival
        self.refusal: str | None = None  # why new jobs are turned away, if they are

    def add(self, jobs: Sequence[Job]) -> None:
        """Register all the jobs, or raise and register none."""
        for job in jobs:
            for name in job.names:
                if name in self.by_name:
                    raise InputError(f"rid {name!r} belongs to a request that has not finished")
        if jobs and self.refusal:
            raise Unavailable(self.refusal)

        for job in jobs:
            for name in job.names:
                self.by_name.setdefault(name, set()).add(job)
            job.weight_version = self.weight_version
            if self.is_holding or self.is_paused:
                self.held[job] = None

    def remove(self, job: Job) -> None:
        """Forget a job that has ended, which frees its request ids."""
        self.held.pop(job, None)
        for name in job.names:
            self.by_name[name].discard(job)
            if not self.by_name[name]:
                del self.by_name[name]

    def hold_again(self, jobs: Sequence[Job]) -> None:
        """Hold jobs that have been taken back from the replicas, ahead of those that have never started."""
        self.held = dict.fromkeys(jobs) | self.held

    def take_startable(self) -> list[Job]:
        """Return the held jobs in order of arrival and hold them no more, unless they have a reason to wait."""
        if self.is_holding or self.is_paused or self.refusal:
            return []
        held_jobs = list(self.held)
        self.held.clear()
        return held_jobs
