"""Compiles Triton candidates in parallel, and drops those that are not worth timing. This needs no GPU."""

from collections.abc import Sequence
from functools import partial

from tritium.kernels.runtime.target import Target
from tritium.perf.tune import trials
from tritium.perf.tune.cases import Candidate, Case, Task
from tritium.perf.tune.journal import Record
from tritium.perf.tune.resume import TrialLog
from tritium.perf.tune.trials import Rejected
from tritium.perf.tune.worker import Worker, WorkerPool

BUILD_TIMEOUT_SECONDS = 600


def has_triton_kernels(task: Task, candidate: Candidate) -> bool:
    """Return whether the candidate has anything to compile."""
    return bool(task.binding.candidates[candidate.implementation].source.kernels)


class Pruner:
    """Builds candidates for one target in a pool of worker processes."""

    def __init__(self, target: Target, pool: WorkerPool, trial_log: TrialLog) -> None:
        self.target = target
        self.pool = pool
        self.trial_log = trial_log

    def survivors(
        self, task: Task, candidates: Sequence[Candidate], default: Candidate, warm_cache: bool
    ) -> list[Candidate]:
        """Return the candidates that are worth timing.

        A candidate is dropped if it does not build, spills too much, overflows shared memory or makes exactly the
        launches that an earlier one makes. The default stays even if its build fails.

        With `warm_cache`, candidates that passed on another machine are built here too, so that no trial waits for
        the compiler.
        """
        builds = self.trial_log.builds(task.case)
        to_build = []
        for candidate in candidates:
            build = builds.get(candidate.id)
            needs_build = build is None or (warm_cache and build["verdict"] == "ok")
            if needs_build and has_triton_kernels(task, candidate):
                to_build.append(candidate)
        self._build_all(task.case, to_build, builds)

        by_launches: dict[str, Candidate] = {}
        for candidate in candidates:
            build = builds.get(candidate.id, {"verdict": "ok"})  # one without Triton kernels has no record
            if build["verdict"] == "ok" or candidate == default:
                by_launches.setdefault(build.get("launches", candidate.id), candidate)
        return list(by_launches.values())

    def _build_all(self, case: Case, candidates: list[Candidate], builds: dict[str, Record]) -> None:
        """Build the candidates, and add the results that are new to `builds` and to the journal."""
        for candidate, result in self.pool.map(partial(self._build, case), candidates):
            if candidate.id not in builds:
                builds[candidate.id] = self.trial_log.record_build(case, candidate, result)

    def _build(self, case: Case, worker: Worker, candidate: Candidate) -> dict[str, str]:
        """Build one candidate, and return the fields of its journal record."""
        try:
            launch_digest = worker.call(
                BUILD_TIMEOUT_SECONDS, trials.build, case, candidate, self.target, restart_after_failure=False
            )
        except Rejected as rejection:
            verdict, reason = rejection.args
            return {"verdict": verdict, "reason": reason}
        return {"verdict": "ok", "launches": launch_digest}
