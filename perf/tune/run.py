"""Tunes one key at a time: prunes its candidates, searches them, holds a final, and writes the table entry."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tritium.kernels.runtime.tuning import Entry, table_path, write_entry
from tritium.perf.bench.workloads import Requests
from tritium.perf.model_spec import ModelSpec
from tritium.perf.results import library_versions
from tritium.perf.tune import search, trials
from tritium.perf.tune.cases import Candidate, Candidates, Case, Task
from tritium.perf.tune.final import Final
from tritium.perf.tune.gain import seconds_without_and_with
from tritium.perf.tune.journal import Journal
from tritium.perf.tune.plots import Search, plot_path, plot_search
from tritium.perf.tune.predictions import Predictor, has_time_model
from tritium.perf.tune.prune import Pruner, has_triton_kernels
from tritium.perf.tune.resume import Outcome, Progress, Times, TrialLog, microseconds
from tritium.perf.tune.trials import REFERENCE_TIMEOUT_SECONDS, Rejected
from tritium.perf.tune.worker import OutOfTime, Worker, WorkerPool, folder_lock

_GAIN_TIMEOUT_SECONDS = 7200


class Tuner:
    """One tuning run, which keeps its tables and its journal in `folder`.

    `deadline` is a time of `time.monotonic()`. After it, `prune` and `tune` raise `OutOfTime` if work is left.
    """

    def __init__(
        self, model_spec: ModelSpec, folder: Path, deadline: float, trial_timeout: float, log: Callable[[str], None]
    ) -> None:
        self.folder = folder
        self.deadline = deadline
        self.trial_timeout = trial_timeout
        self.device = model_spec.device
        target = model_spec.kernels.target
        self.device_name = model_spec.kernels.device_name or target.name
        self.versions = library_versions()

        triton_version = self.versions.get("triton")
        self.trial_log = TrialLog(
            Journal(folder / "trials.jsonl"),
            build_setting=f"{target.name}, triton {triton_version}",
            timing_setting=f"{self.device_name}, torch {self.versions['torch']}, triton {triton_version}",
            trial_timeout=trial_timeout,
            log=log,
        )
        plugins = model_spec.options.plugins
        self.worker = Worker(plugins, deadline)
        self.pool = WorkerPool(plugins, deadline)
        self.pruner = Pruner(target, self.pool, self.trial_log)
        self.predictor = Predictor(folder, target, self.pool) if has_time_model(target) else None

    def close(self) -> None:
        """Kill the worker processes, and keep them from starting again."""
        self.worker.stop()
        self.pool.stop()

    def plot_path(self, task: Task) -> Path:
        """Return where the plot of the task's search goes."""
        return plot_path(table_path(self.folder, self.device_name, task.case.op), task.case)

    def prune(self, task: Task) -> tuple[int, int]:
        """Build without timing. Return how many Triton candidates are left to time, and how many there were."""
        candidates = task.candidates()
        triton_candidates = [candidate for candidate in candidates.all if has_triton_kernels(task, candidate)]
        with folder_lock(self.folder, self.deadline):
            survivors = self.pruner.survivors(task, triton_candidates, candidates.default, warm_cache=False)
        return len(survivors), len(triton_candidates)

    def tune(self, task: Task) -> Entry:
        """Find the task's winner, write it to the op's table, plot the search, and return the entry."""
        candidates = task.candidates()
        default = candidates.default
        candidates_by_id = {candidate.id: candidate for candidate in candidates.all}
        with folder_lock(self.folder, self.deadline):
            progress = self.trial_log.resume(task, default, candidates_by_id)
            outcome = progress.outcome
            if progress.new_candidates:
                self._search(task, candidates, progress.new_candidates, progress.times)
                if outcome is None or _is_challenged(candidates_by_id[outcome.winner], default, progress):
                    outcome = Final(task, default, self.device, self.worker, self.trial_log).run(progress.times)
                self.trial_log.record_final(task, default, sorted(candidates_by_id), outcome)
            assert outcome is not None
            winner = candidates_by_id[outcome.winner]
            entry = self._write_entry(task.case, winner, default, outcome)
            if progress.new_candidates or not self.plot_path(task).exists():
                predicted_us = self.predictor.known_times(task, candidates.all) if self.predictor else {}
                plot_search(self.plot_path(task), Search(task.case, default, winner, progress.times, predicted_us))
            return entry

    def gain(self, options: dict[str, Any], requests: Requests) -> tuple[float | None, str]:
        """Return the whole model's speedup with the folder's tables, as a ratio and as text for the report."""
        worker = Worker(self.worker.plugins, self.deadline)
        try:
            with folder_lock(self.folder, self.deadline):
                default_seconds, tuned_seconds = worker.call(
                    _GAIN_TIMEOUT_SECONDS, seconds_without_and_with, options, str(self.folder), self.device, requests
                )
        except OutOfTime:
            return None, "not measured: the budget ran out"
        except Rejected as rejection:
            _, reason = rejection.args
            return None, f"not measured: {reason}"
        finally:
            worker.close()
        num_tokens = sum(output_len for _, output_len in requests)
        default_rate = num_tokens / default_seconds
        tuned_rate = num_tokens / tuned_seconds
        speedup = tuned_rate / default_rate
        return speedup, f"{speedup:.2f}x ({default_rate:.1f} tokens/s without these tables, {tuned_rate:.1f} with them)"

    def _search(self, task: Task, candidates: Candidates, new_candidates: list[Candidate], times: Times) -> None:
        """Prune the new candidates, time the promising ones, and enter the results in `times` and in the journal."""
        pool = self.pruner.survivors(task, new_candidates, candidates.default, warm_cache=True)
        first = [candidate for candidate in candidates.heuristic if candidate in pool]
        for candidate in search.explore(pool, first, times, self._predict(task, pool)):
            self.worker.call(REFERENCE_TIMEOUT_SECONDS, trials.prepare, task.case, self.device)
            try:
                seconds = self.worker.call(self.trial_timeout, trials.trial, task.case, self.device, candidate)
            except Rejected as rejection:
                times[candidate] = None
                self.trial_log.record_rejection(task, candidate, rejection)
            else:
                time_us = microseconds(seconds)
                times[candidate] = time_us
                self.trial_log.record_time(task, candidate, time_us)

    def _predict(self, task: Task, pool: list[Candidate]) -> dict[Candidate, float]:
        """Return the predicted microseconds of the default and the Triton candidates, as far as there is a model.

        Predicting stops when it has taken half of the time that was left, so that the rest goes to measuring.
        """
        if self.predictor is None:
            return {}
        default_name = task.default.name
        predictable = [
            candidate
            for candidate in pool
            if has_triton_kernels(task, candidate) or candidate.implementation == default_name
        ]
        halfway = (time.monotonic() + self.deadline) / 2
        self.predictor.predict(task, predictable, start_by=halfway)
        return self.predictor.known_times(task, predictable)

    def _write_entry(self, case: Case, winner: Candidate, default: Candidate, outcome: Outcome) -> Entry:
        """Put the winner in the op's table, unless it is there already."""
        entry = Entry(
            winner.implementation,
            dict(winner.config),
            winner.source,
            outcome.time_us,
            default.implementation,
            outcome.default_time_us,
        )
        header = {"device": self.device_name, "op": case.op, "versions": self.versions}
        write_entry(table_path(self.folder, self.device_name, case.op), case.key, entry, header)
        return entry


def _is_challenged(previous_winner: Candidate, default: Candidate, progress: Progress) -> bool:
    """Return whether a new final is needed: the previous winner has no valid trial, or a new finalist was faster."""
    winner_us = progress.times.get(previous_winner)
    if not winner_us:
        return True
    for finalist in search.finalists(default, progress.times):
        finalist_us = progress.times[finalist]
        if finalist in progress.new_candidates and finalist_us and finalist_us < winner_us:
            return True
    return False
