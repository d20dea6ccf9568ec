"""Chooses each key's candidate by predicted time, without a GPU, and writes the tables of predicted bests."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tritium.compiler.prediction.accuracy import held_out_error
from tritium.kernels.runtime.registry import Space, dtype_name
from tritium.kernels.runtime.tuning import H100_SXM, Entry, predicted_table_path, write_entry
from tritium.perf.model_spec import ModelSpec
from tritium.perf.results import library_versions
from tritium.perf.tune import gates
from tritium.perf.tune.cases import Candidate, Candidates, Task
from tritium.perf.tune.journal import Record
from tritium.perf.tune.plots import Search, plot_path, plot_search
from tritium.perf.tune.predictions import NOT_PLAIN, Predictor
from tritium.perf.tune.prune import has_triton_kernels
from tritium.perf.tune.resume import Times, describe, ran_out_of_memory
from tritium.perf.tune.search import MARGIN, next_batch
from tritium.perf.tune.trials import REFERENCE_TIMEOUT_SECONDS, Rejected
from tritium.perf.tune.worker import Worker, WorkerPool, folder_lock

# The error that is assumed for a kind of kernel that was never compared with measurements.
UNVALIDATED_ERROR = 0.35
_SMALL_SPACE = 32  # an implementation with up to this many candidates has them all predicted


class PredictedTuner:
    """One run of `tune --predict`. It neither reads nor writes measured tables and their journal.

    `deadline` is a time of `time.monotonic()`. After it, `tune` raises `OutOfTime` if work is left.
    """

    def __init__(self, model_spec: ModelSpec, folder: Path, deadline: float, log: Callable[[str], None]) -> None:
        self.folder = folder
        self.deadline = deadline
        self.log = log
        self.target = model_spec.kernels.target
        self.versions = library_versions()
        plugins = model_spec.options.plugins
        self.worker = Worker(plugins, deadline)
        self.pool = WorkerPool(plugins, deadline)
        self.predictor = Predictor(folder, self.target, self.pool)

    def close(self) -> None:
        """Kill the worker processes, and keep them from starting again."""
        self.worker.stop()
        self.pool.stop()

    def plot_path(self, task: Task) -> Path:
        """Return where the plot of the task's search goes."""
        return plot_path(predicted_table_path(self.folder, H100_SXM, task.case.op), task.case)

    def tune(self, task: Task) -> Entry:
        """Find the task's predicted best, write it to the op's table, plot the search, and return the entry."""
        case = task.case
        candidates = task.candidates()
        default = candidates.default
        with folder_lock(self.folder, self.deadline):
            self.predictor.journal.read()
            journal_bytes = self.predictor.journal.bytes_read
            baseline = self.predictor.predict(task, [default])[default]
            if baseline["verdict"] != "ok":
                raise Rejected(baseline["verdict"], f"its default, {default}, has no prediction: {baseline['reason']}")
            is_default_right = self._is_default_right(task, default)
            records = self._search(task, candidates, baseline if is_default_right else None)
            winner = self._choose(task, records, default if is_default_right else None, baseline)

            times_us = {candidate: record["time_us"] for candidate, record in (records | {default: baseline}).items()}
            default_us = times_us[default] if is_default_right else None
            config = dict(winner.config)
            entry = Entry(
                winner.implementation, config, winner.source, times_us[winner], default.implementation, default_us
            )
            header = {"device": H100_SXM, "op": case.op, "times": "predicted", "versions": self.versions}
            is_new = write_entry(predicted_table_path(self.folder, H100_SXM, case.op), case.key, entry, header)
            self.predictor.journal.read()
            if is_new or self.predictor.journal.bytes_read > journal_bytes or not self.plot_path(task).exists():
                plot_search(self.plot_path(task), Search(case, default, winner, {}, times_us))
            return entry

    def _search(self, task: Task, candidates: Candidates, baseline: Record | None) -> dict[Candidate, Record]:
        """Predict the promising configurations of each Triton implementation. Return those that may be chosen.

        `baseline` is the prediction to beat, or None if any right candidate will do.
        """
        eligible: dict[Candidate, Record] = {}
        if baseline and not any(can_be_beaten(baseline, kind) for kind in _likely_rival_kinds(baseline)):
            return eligible
        for start in candidates.heuristic:
            if not has_triton_kernels(task, start):
                continue
            # An engine follows a prediction only to a configuration of the space.
            space = task.binding.candidates[start.implementation].space or Space()
            pool = [
                candidate
                for candidate in candidates.all
                if candidate.implementation == start.implementation and dict(candidate.config) in space
            ]
            first = [candidate for candidate in pool if len(pool) <= _SMALL_SPACE or candidate == start]
            if baseline and len(pool) > _SMALL_SPACE and not self._could_win(task, start, baseline):
                continue
            eligible |= self._search_pool(task, pool, first)
        return eligible

    def _could_win(self, task: Task, start: Candidate, baseline: Record) -> bool:
        """Return whether a perfect kernel of this candidate's kind would beat the baseline. That costs one build."""
        record = self.predictor.predict(task, [start])[start]
        return record["verdict"] != "ok" or can_be_beaten(baseline, record["kernel_kind"])

    def _search_pool(self, task: Task, pool: list[Candidate], first: list[Candidate]) -> dict[Candidate, Record]:
        """Search as `tune` does, with predicted times for trials. A large pool is too slow to build whole."""
        eligible = {}
        times_us: Times = {}
        batch = first or next_batch(pool, times_us)
        while batch:
            for candidate, record in self.predictor.predict(task, batch, only_plain=True).items():
                if record["verdict"] == NOT_PLAIN:  # it cost no build, so it does not count as tried
                    pool.remove(candidate)
                elif record["verdict"] == "ok" and not record["caveat"]:
                    times_us[candidate] = record["time_us"]
                    eligible[candidate] = record
                else:
                    times_us[candidate] = None
            batch = next_batch(pool, times_us)
        return eligible

    def _choose(
        self, task: Task, records: dict[Candidate, Record], default: Candidate | None, baseline: Record
    ) -> Candidate:
        """Return the fastest candidate that clearly beats the default and passes every gate, or else the default.

        `default` is None if it gives wrong results. It then gives way to whatever passes the gates.
        """
        for candidate in sorted(records, key=lambda candidate: records[candidate]["time_us"]):
            if default and not gains_beyond_error(records[candidate], baseline):
                continue
            if default and not self._keeps_up_at_long_context(task, candidate, default):
                continue
            if self._passes_gates(task, candidate):
                return candidate
        if default is None:
            raise Rejected("wrong", "its default gives wrong results, and no other candidate passes the gates")
        return default

    def _keeps_up_at_long_context(self, task: Task, candidate: Candidate, default: Candidate) -> bool:
        if task.long is None:
            return True
        records = self.predictor.predict(task, [default, candidate], at_long_context=True)
        if any(record["verdict"] != "ok" for record in records.values()) or records[candidate]["caveat"]:
            return False
        return bool(records[candidate]["time_us"] <= (1 + MARGIN) * records[default]["time_us"])

    def _passes_gates(self, task: Task, candidate: Candidate) -> bool:
        case = task.case
        # This verdict is filed under the op, so that all keys share it.
        name = f"{case.op} {dtype_name(case.dtype)}"
        if self._verdict(name, candidate, gates.check_on_samples, case, candidate) != "ok":
            return False
        return self._verdict(str(case), candidate, gates.check_on_key, case, task.odd, candidate, self.target) == "ok"

    def _is_default_right(self, task: Task, default: Candidate) -> bool:
        """Return False for a plugin's default that the interpreter shows to be wrong. Our own are checked in CI."""
        is_built_in = task.default.function.__module__.startswith("tritium.")
        if is_built_in or not has_triton_kernels(task, default):
            return True
        case = task.case
        return self._verdict(f"{case} default", default, gates.check_default, case, task.odd, default) != "wrong"

    def _verdict(self, name: str, candidate: Candidate, gate: Callable[..., None], *args: Any) -> str:
        """Return the verdict of `gate(*args)`, from the journal if it is there under this name."""
        journal = self.predictor.journal
        setting = f"{self.target.name}, torch {self.versions['torch']}, triton {self.versions.get('triton')}"
        for record in reversed(journal.find("gate", setting, name)):
            if record["candidate"] == candidate.id and not ran_out_of_memory(record):
                return str(record["verdict"])
        fields = {"verdict": "ok"}
        try:
            self.worker.call(REFERENCE_TIMEOUT_SECONDS, gate, *args)
        except Rejected as rejection:
            verdict, reason = rejection.args
            self.log(f"{name}: skipped {candidate}: {verdict}: {reason}")
            fields = {"verdict": verdict, "reason": reason}
        journal.append("gate", setting, name, **describe(candidate), **fields)
        return fields["verdict"]


def _likely_rival_kinds(baseline: Record) -> tuple[str, ...]:
    """Return the kinds that a default's rivals have: its own, or for cuBLAS those with and without tensor cores."""
    kind = baseline["kernel_kind"]
    return ("matmul", "streaming") if kind.startswith("library") else (kind,)


def can_be_beaten(baseline: Record, rival_kind: str) -> bool:
    """Return whether a perfect kernel of a kind would gain more than the error. If not, a search would waste builds."""
    return gains_beyond_error({"time_us": baseline["least_us"], "kernel_kind": rival_kind}, baseline)


def gains_beyond_error(record: Record, baseline: Record) -> bool:
    """Return whether a candidate still beats the baseline when both predictions are off against it.

    Each is moved by the median held-out error of its kind of kernel.
    """
    slowest_us = record["time_us"] * (1 + _median_error(record["kernel_kind"]))
    fastest_baseline_us = baseline["time_us"] * (1 - _median_error(baseline["kernel_kind"]))
    return bool(slowest_us < fastest_baseline_us)


def _median_error(kernel_kind: str) -> float:
    error = held_out_error(kernel_kind)
    return error.median if error else UNVALIDATED_ERROR
