"""The engine-wide table of jobs: which request ids are taken, and whether new jobs may start."""

from collections.abc import Sequence

from tritium.engine.core.job import Job
from tritium.errors import EngineError, InputError


class Unavailable(EngineError, ValueError):
    """The engine takes no requests for the moment. As a `ValueError`, this fails the call but not the engine."""


class JobTable:
    """Knows every open job by its request ids, and keeps the jobs that are held back from the replicas."""

    def __init__(self) -> None:
        self.by_name: dict[str, set[Job]] = {}
        self.is_holding = False  # new jobs wait in `held` instead of starting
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
            if self.is_holding:
                self.held[job] = None

    def remove(self, job: Job) -> None:
        """Forget a job that has ended, which frees its request ids."""
        self.held.pop(job, None)
        for name in job.names:
            self.by_name[name].discard(job)
            if not self.by_name[name]:
                del self.by_name[name]

    def stop_holding(self) -> list[Job]:
        """Let new jobs start again, and return the held ones in order of arrival."""
        held_jobs = list(self.held)
        self.held.clear()
        self.is_holding = False
        return held_jobs
