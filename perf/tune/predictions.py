"""Predicts candidates' times in worker processes, and keeps them in `predictions.jsonl`, apart from all timings."""

import math
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from tritium.compiler.prediction.chip import chip_for
from tritium.compiler.prediction.digest import time_model_digest
from tritium.compiler.prediction.timing import least_us
from tritium.errors import InputError
from tritium.kernels.runtime.target import MAX_SPILLED_BYTES, Target
from tritium.perf.check.calls import launches
from tritium.perf.results import library_versions
from tritium.perf.tune import gates, trials
from tritium.perf.tune.cases import Candidate, Case, Task
from tritium.perf.tune.journal import Journal, Record
from tritium.perf.tune.prune import BUILD_TIMEOUT_SECONDS
from tritium.perf.tune.resume import describe, microseconds, ran_out_of_memory
from tritium.perf.tune.trials import Rejected
from tritium.perf.tune.worker import Worker, WorkerPool

# The verdict of a candidate that was not even built, since no prediction could make it the choice.
NOT_PLAIN = "not plain"


def has_time_model(target: Target) -> bool:
    """Return whether times can be predicted for a target."""
    try:
        chip_for(target)
    except InputError:
        return False
    return True


class Predictor:
    """Predicts times for one target. The caller holds the folder's lock.

    A prediction's record has a `verdict`. If that is "ok", it also has `time_us`, the `least_us` that any kernel
    would take for the work, the `kernel_kind` under which the model's error is filed, and a `caveat`: why only a
    measurement may choose the candidate, or "".
    """

    def __init__(self, folder: Path, target: Target, pool: WorkerPool) -> None:
        self.target = target
        self.pool = pool
        self.journal = Journal(folder / "predictions.jsonl")
        self.setting = f"{target.name}, triton {library_versions().get('triton')}, model {time_model_digest()}"

    def predict(
        self,
        task: Task,
        candidates: Sequence[Candidate],
        only_plain: bool = False,
        at_long_context: bool = False,
        start_by: float = math.inf,
    ) -> dict[Candidate, Record]:
        """Return a record for each candidate, and predict those that have none yet.

        `only_plain` saves the builds of candidates whose launches already show a caveat. No prediction starts after
        `start_by`, a time of `time.monotonic()`, and the candidates that are left then get no record.
        """
        case = task.case
        name = task.timed_as
        if at_long_context and task.long:
            case = task.long
            name = f"{case} context={case.context_len} mixed"
        records = self._records(name)
        if not only_plain:
            records = {
                candidate_id: record for candidate_id, record in records.items() if record["verdict"] != NOT_PLAIN
            }
        missing = [candidate for candidate in candidates if candidate.id not in records]
        for candidate, fields in self.pool.map(partial(self._predict_one, case, only_plain, start_by), missing):
            if fields:
                record = self.journal.append("prediction", self.setting, name, **describe(candidate), **fields)
                records[candidate.id] = record
        return {candidate: records[candidate.id] for candidate in candidates if candidate.id in records}

    def known_times(self, task: Task, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        """Return the microseconds of those candidates that have been predicted."""
        records = self._records(task.timed_as)
        times_us = {
            candidate_id: record["time_us"] for candidate_id, record in records.items() if record["verdict"] == "ok"
        }
        return {candidate: times_us[candidate.id] for candidate in candidates if candidate.id in times_us}

    def _records(self, name: str) -> dict[str, Record]:
        """Return the latest record that still holds for each candidate id."""
        records = self.journal.find("prediction", self.setting, name)
        return {record["candidate"]: record for record in records if not ran_out_of_memory(record)}

    def _predict_one(
        self, case: Case, only_plain: bool, start_by: float, worker: Worker, candidate: Candidate
    ) -> Record | None:
        if time.monotonic() > start_by:
            return None
        try:
            fields: Record = worker.call(
                BUILD_TIMEOUT_SECONDS, _predict, case, candidate, self.target, only_plain, restart_after_failure=False
            )
        except Rejected as rejection:
            verdict, reason = rejection.args
            return {"verdict": verdict, "reason": reason}
        return fields


def _predict(case: Case, candidate: Candidate, target: Target, only_plain: bool) -> Record:
    """Build a candidate and predict its time, in a worker process. Return the fields of its record."""
    # These need Triton, which tuning on a CPU does not.
    from tritium.compiler.prediction.analysis import CannotRun
    from tritium.perf.explain.calls import predict_call

    binding = trials.bind(case, candidate, target)
    op = binding.op
    # A prediction really does the work on integers, so an op that writes to its arguments gets fresh ones.
    sample = case.sample(torch.device("cpu"), meta=True) if op.mutates else trials.meta_sample(case)
    caveats = []
    if binding.default.source.kernels:
        caveats = [gates.caveat_of_launch(launch) for launch in launches(binding, trials.meta_sample(case))]
    if only_plain and any(caveats):
        raise Rejected(NOT_PLAIN, next(filter(None, caveats)))
    try:
        call = predict_call(op, binding.default, sample, target, dict(candidate.config))
    except CannotRun as error:
        raise Rejected("too large", str(error)) from None

    for built in (part.build for part in call.parts if part.build):
        caveats.append(gates.caveat_of_code(built.compiled.asm.get("ttir", "")))
        if built.spilled_bytes > MAX_SPILLED_BYTES:
            caveats.append(f"it spills {built.spilled_bytes} bytes a thread")
    caveat = next(filter(None, caveats), "")
    return {
        "verdict": "ok",
        "time_us": microseconds(call.us / 1e6),
        "least_us": microseconds(least_us(call.roofline_us, chip_for(target)) / 1e6),
        "kernel_kind": call.kind,
        "caveat": caveat,
    }
