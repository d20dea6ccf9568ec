"""Records a run's builds, trials and finals in the journal, and decides which earlier ones still hold."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tritium.kernels.runtime.target import MAX_SPILLED_BYTES
from tritium.perf.tune.cases import Candidate, Case, Task
from tritium.perf.tune.journal import Journal, Record
from tritium.perf.tune.trials import Rejected

# The verdicts of a candidate that ran to its end.
COMPLETED_VERDICTS = ("ok", "wrong")
# Signs in a failure's reason that the machine ran out of memory. Status -9 is the system's OOM killer.
_OUT_OF_MEMORY_SIGNS = ("OutOfMemory", "MemoryError", "status -9")

Times = dict[Candidate, float | None]  # in microseconds; None for a failure


class Outcome(NamedTuple):
    """The result of a final. The field names are those in the journal."""

    winner: str  # a candidate's id
    time_us: float
    default_time_us: float | None  # None if the default gives wrong results


class Progress(NamedTuple):
    """How far earlier runs got with one task."""

    times: Times  # of the trials that still hold
    outcome: Outcome | None  # of the latest final that still holds
    new_candidates: list[Candidate]  # those that this final did not consider, or whose trial must be repeated


class TrialLog:
    """The journal as one machine sees it.

    Builds hold for a GPU architecture and a Triton version (`build_setting`), so another machine may have made them.
    Timings hold only for one device and its torch and Triton versions (`timing_setting`).
    """

    def __init__(
        self,
        journal: Journal,
        build_setting: str,
        timing_setting: str,
        trial_timeout: float,
        log: Callable[[str], None],
    ) -> None:
        self.journal = journal
        self.build_setting = build_setting
        self.timing_setting = timing_setting
        self.trial_timeout = trial_timeout
        self.log = log

    def resume(self, task: Task, default: Candidate, candidates_by_id: dict[str, Candidate]) -> Progress:
        """Return what earlier runs have found out about these candidates."""
        last_final = None
        for final in self.journal.find("final", self.timing_setting, task.timed_as):
            if final["default"] == default.id and final["winner"] in candidates_by_id:
                last_final = final

        trials = self.latest_trials(task)
        retried_ids = {candidate_id for candidate_id, trial in trials.items() if not self._still_holds(trial)}
        # The task cannot be tuned without its default, so a default that failed always gets another trial.
        if default.id in trials and trials[default.id]["verdict"] not in COMPLETED_VERDICTS:
            retried_ids.add(default.id)

        times: Times = {}
        for candidate_id, trial in trials.items():
            if candidate_id in candidates_by_id and candidate_id not in retried_ids:
                times[candidates_by_id[candidate_id]] = trial["time_us"]

        if last_final is None:
            return Progress(times, None, list(candidates_by_id.values()))
        outcome = Outcome(last_final["winner"], last_final["time_us"], last_final["default_time_us"])
        considered_ids = set(last_final["considered"]) - retried_ids
        if last_final.get("max_spilled_bytes", 0) < MAX_SPILLED_BYTES:
            builds = self.journal.find("build", self.build_setting, str(task.case))
            considered_ids -= {build["candidate"] for build in builds if _refuses_small_spill(build)}
        new_candidates = [candidate for candidate in candidates_by_id.values() if candidate.id not in considered_ids]
        return Progress(times, outcome, new_candidates)

    def builds(self, case: Case) -> dict[str, Record]:
        """Return the latest build that still holds for each candidate id."""
        records = self.journal.find("build", self.build_setting, str(case))
        return {record["candidate"]: record for record in records if self._still_holds(record)}

    def latest_trials(self, task: Task) -> dict[str, Record]:
        """Return the latest trial for each candidate id."""
        records = self.journal.find("trial", self.timing_setting, task.timed_as)
        return {record["candidate"]: record for record in records}

    def record_build(self, case: Case, candidate: Candidate, result: dict[str, str]) -> Record:
        """Store the result of building a candidate, and return the record."""
        return self.journal.append("build", self.build_setting, str(case), **describe(candidate), **result)

    def record_time(self, task: Task, candidate: Candidate, time_us: float) -> None:
        """Store a successful trial."""
        self._record_trial(task, candidate, verdict="ok", time_us=time_us)

    def record_rejection(self, task: Task, candidate: Candidate, rejection: Rejected) -> None:
        """Store a failed trial, and tell the user about it."""
        verdict, reason = rejection.args
        self.log(f"{task.case}: skipped {candidate}: {verdict}: {reason}")
        self._record_trial(task, candidate, verdict=verdict, reason=reason, timeout=self.trial_timeout, time_us=None)

    def record_final(self, task: Task, default: Candidate, considered_ids: list[str], outcome: Outcome) -> None:
        """Store which of the considered candidates won."""
        fields = {"default": default.id, "considered": considered_ids, **outcome._asdict()}
        self.journal.append("final", self.timing_setting, task.timed_as, **fields, max_spilled_bytes=MAX_SPILLED_BYTES)

    def _record_trial(self, task: Task, candidate: Candidate, **fields: Any) -> None:
        self.journal.append("trial", self.timing_setting, task.timed_as, **describe(candidate), **fields)

    def _still_holds(self, record: Record) -> bool:
        """Return False for a failure that may come from too little time or memory, or from a lower limit on spills."""
        if record["verdict"] == "hung":
            return record.get("timeout", 0) >= self.trial_timeout
        return not ran_out_of_memory(record) and not _refuses_small_spill(record)


def ran_out_of_memory(record: Record) -> bool:
    """Return whether a record is of a failure that the machine's memory may be to blame for."""
    reason = record.get("reason", "")
    return any(sign in reason for sign in _OUT_OF_MEMORY_SIGNS)


def _refuses_small_spill(record: Record) -> bool:
    """Return whether a build was dropped for a spill within the limit, as in the journal of an older release."""
    if record["verdict"] != "spills":
        return False
    size = re.search(r"spills (\d+) bytes", record.get("reason", ""))
    return size is not None and int(size[1]) <= MAX_SPILLED_BYTES


def microseconds(seconds: float) -> float:
    """Convert a time to the form that the journal and the tables store: microseconds, to four significant digits."""
    return float(f"{seconds * 1e6:.4g}")


def describe(candidate: Candidate) -> dict[str, Any]:
    """Return the fields that name a candidate in a journal's record."""
    return {"candidate": candidate.id, "implementation": candidate.implementation, "config": dict(candidate.config)}
