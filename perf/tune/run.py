"""Tunes one key at a time: prune, search, a final against the default, and the table's entry."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from typing import Any

from filelock import FileLock, Timeout

from tritium.kernels.catalog import ops
from tritium.kernels.runtime.tuning import Entry, read_table, table_path, write_table
from tritium.perf.model_spec import ModelSpec
from tritium.perf.results import library_versions
from tritium.perf.tune import search, trials
from tritium.perf.tune.cases import Candidate, Case, Task
from tritium.perf.tune.gain import seconds_without_and_with
from tritium.perf.tune.journal import Journal
from tritium.perf.tune.trials import Rejected
from tritium.perf.tune.worker import OutOfTime, Worker

_BUILD_SECONDS = _PREPARE_SECONDS = 600
_GAIN_SECONDS = 7200

Times = dict[Candidate, float | None]  # microseconds; None for a failure


class Tuner:
    def __init__(
        self, model_spec: ModelSpec, folder: Path, deadline: float, trial_timeout: float, log: Callable[[str], None]
    ) -> None:
        self.folder, self.deadline, self.trial_timeout, self.log = folder, deadline, trial_timeout, log
        self.device, self.target = model_spec.device, model_spec.kernels.target
        self.device_name, self.versions = model_spec.kernels.device_name or self.target.name, library_versions()
        self.timing_setting = (
            f"{self.device_name}, torch {self.versions['torch']}, triton {self.versions.get('triton')}"
        )
        self.build_setting = f"{self.target.name}, triton {self.versions.get('triton')}"
        self.journal, self.lock = Journal(folder / "trials.jsonl"), FileLock(folder / ".lock")
        self.worker = Worker(model_spec.options.plugins, deadline)
        self.builders = [Worker(model_spec.options.plugins, deadline) for _ in range(min(os.cpu_count() or 1, 32))]

    def close(self) -> None:
        for worker in (self.worker, *self.builders):
            worker.deadline = 0
            if process := worker.process:
                process.kill()  # a builder's thread may be waiting on it, and will then clean up

    def prune(self, task: Task) -> tuple[int, int]:
        """Only build. Return how many Triton candidates are left to time, and of how many."""
        ruled, others = task.candidates()
        compiled = [each for each in (*ruled, *others) if self._compiles(task, each)]
        with self._turn():
            return len(self._buildable(task, compiled, ruled[0], warm=False)), len(compiled)

    def tune(self, task: Task) -> Entry:
        """Write the key's entry, and return it."""
        case, (ruled, others) = task.case, task.candidates()
        default, by_id = ruled[0], {each.id: each for each in (*ruled, *others)}
        with self._turn():
            finals = self.journal.find("final", self.timing_setting, task.timed_as)
            final = next(
                (each for each in reversed(finals) if each["default"] == default.id and each["winner"] in by_id), None
            )
            earlier = self._trials(task)
            retried = {id for id, record in earlier.items() if not self._stands(record)}
            if default.id in earlier and earlier[default.id]["verdict"] not in ("ok", "wrong"):
                retried.add(default.id)
            times = {
                by_id[id]: record["time_us"] for id, record in earlier.items() if id in by_id and id not in retried
            }
            considered = set(final["considered"] if final else ()) - retried
            if new := [each for each in by_id.values() if each.id not in considered]:
                self._explore(task, self._buildable(task, new, default, warm=True), ruled, times)
                rivals = search.finalists(default, times)
                holder = times.get(by_id[final["winner"]]) if final else None
                if final and holder and not any(each in new and (times[each] or holder) < holder for each in rivals):
                    outcome = {name: final[name] for name in ("winner", "time_us", "default_time_us")}
                else:
                    outcome = self._final(task, default, times)
                facts = {"default": default.id, "considered": sorted(by_id), **outcome}
                final = self.journal.append("final", self.timing_setting, task.timed_as, **facts)
            assert final
            name, config, source = by_id[final["winner"]]
            entry = Entry(
                name, dict(config), source, final["time_us"], default.implementation, final["default_time_us"]
            )
            path = table_path(self.folder, self.device_name, case.op)
            if (table := read_table(path)).get(case.key) != entry:
                write_table(
                    path,
                    table | {case.key: entry},
                    {"device": self.device_name, "op": case.op, "versions": self.versions},
                )
        return entry

    def gain(self, options: dict[str, Any], requests: list[tuple[list[int], int]]) -> tuple[float | None, str]:
        """What the folder's tables do for the whole model, as a ratio and in words."""
        worker = Worker(self.worker.plugins, self.deadline)
        try:
            with self._turn():
                arguments = options, str(self.folder), self.device, requests
                without, tuned = worker.call(_GAIN_SECONDS, seconds_without_and_with, *arguments)
        except OutOfTime:
            return None, "not measured: the budget ran out"
        except Rejected as rejection:
            return None, f"not measured: {rejection.args[1]}"
        finally:
            worker.close()
        before, after = (sum(count for _, count in requests) / seconds for seconds in (without, tuned))
        return (
            after / before,
            f"{after / before:.2f}x ({before:.1f} tokens/s without these tables, {after:.1f} with them)",
        )

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Runs on one folder take turns by key, so they neither repeat nor disturb each other's timings."""
        try:
            self.lock.acquire(timeout=max(min(self.deadline - time.monotonic(), 1e9), 0))
        except Timeout:
            raise OutOfTime from None
        try:
            yield
        finally:
            self.lock.release()

    def _compiles(self, task: Task, candidate: Candidate) -> bool:
        return bool(task.binding.candidates[candidate.implementation].source.kernels)

    def _buildable(
        self, task: Task, candidates: Sequence[Candidate], default: Candidate, warm: bool
    ) -> list[Candidate]:
        """Without those that do not build, spill, overflow shared memory or launch just what another does.

        With `warm`, those that passed on another machine are built here too, so that no trial waits for a compiler.
        """
        case, idle = task.case, SimpleQueue[Worker]()
        records = self.journal.find("build", self.build_setting, str(case))
        verdicts = {each["candidate"]: each for each in records if self._stands(each)}
        for worker in self.builders:
            idle.put(worker)

        def build(candidate: Candidate) -> dict[str, str]:
            worker = idle.get()
            try:
                launches = worker.call(
                    _BUILD_SECONDS, trials.build, case, candidate, self.target, fresh_after_failure=False
                )
                return {"verdict": "ok", "launches": launches}
            except Rejected as rejection:
                return dict(zip(("verdict", "reason"), rejection.args, strict=True))
            finally:
                idle.put(worker)

        passed = {id for id, record in verdicts.items() if record["verdict"] == "ok" and warm}
        todo = [
            each for each in candidates if self._compiles(task, each) and (each.id not in verdicts or each.id in passed)
        ]
        pool = ThreadPoolExecutor(len(self.builders))
        try:
            for each, facts in zip(todo, pool.map(build, todo), strict=True):
                if each.id not in verdicts:
                    verdicts[each.id] = self._record("build", self.build_setting, str(case), each, **facts)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        distinct: dict[str, Candidate] = {}
        for each in candidates:
            record = verdicts.get(each.id, {"verdict": "ok"})
            if record["verdict"] == "ok" or each == default:
                distinct.setdefault(record.get("launches", each.id), each)
        return list(distinct.values())

    def _explore(self, task: Task, pool: list[Candidate], ruled: list[Candidate], times: Times) -> None:
        for candidate in search.explore(pool, [each for each in ruled if each in pool], times):
            self.worker.call(_PREPARE_SECONDS, trials.prepare, task.case, self.device)
            try:
                seconds = self.worker.call(self.trial_timeout, trials.trial, task.case, self.device, candidate)
            except Rejected as rejection:
                self._reject(task, candidate, rejection, times)
            else:
                times[candidate] = _microseconds(seconds)
                self._record(
                    "trial", self.timing_setting, task.timed_as, candidate, verdict="ok", time_us=times[candidate]
                )

    def _final(self, task: Task, default: Candidate, times: Times) -> dict[str, Any]:
        """The default stays unless a finalist beats it twice, is right at odd sizes and holds up at a long context."""
        latest = self._trials(task)[default.id]
        if latest["verdict"] not in ("ok", "wrong"):  # only a wrong default gives way to whatever works
            raise Rejected(latest["verdict"], f"its default, {default}, {latest['verdict']}: {latest['reason']}")
        entrants = [each for each in (default, *search.finalists(default, times)) if times.get(each)]
        if not entrants:
            raise Rejected("failed", "no candidate works")
        known = ops[task.case.op].implementations
        usual, rivals = known[default.implementation], [known[each.implementation] for each in entrants]
        # A final does not see the memory of another form of the weights, or another library's planning on the host.
        costly = [each.pack is not usual.pack or each.external != usual.external for each in rivals]
        suspects = entrants
        try:
            samples = self._race(task.case, entrants)
            best = search.winner(samples, costly)
            suspects, base, own = [entrants[best]], samples[0], samples[best]
            if entrants[best] != default:
                self.worker.call(_PREPARE_SECONDS, trials.vet, task.case, task.odd, self.device, entrants[best])
            if best and entrants[0] == default:
                # Where its memory happens to lie can favour a candidate for a whole final: a new process tells.
                self.worker.close()
                base, own = self._race(task.case, pair := [default, entrants[best]])
                holds = search.winner([base, own], [False, costly[best]])
                if not holds or (task.long and not search.keeps_up(*self._race(task.long, pair))):
                    best, own = 0, base
        except Rejected as rejection:
            if not (failing := {suspects[0]: rejection} if len(suspects) == 1 else self._failing_alone(task, suspects)):
                raise
            for each, reason in failing.items():
                self._reject(task, each, reason, times)
            return self._final(task, default, times)
        default_us = _microseconds(median(base)) if entrants[0] == default else None
        return {"winner": entrants[best].id, "time_us": _microseconds(median(own)), "default_time_us": default_us}

    def _race(self, case: Case, entrants: list[Candidate]) -> list[list[float]]:
        return self.worker.call(4 * self.trial_timeout * len(entrants), trials.final, case, self.device, entrants)

    def _failing_alone(self, task: Task, entrants: list[Candidate]) -> dict[Candidate, Rejected]:
        failing = {}
        for each in entrants:
            try:
                self._race(task.case, [each])
            except Rejected as rejection:
                failing[each] = rejection
        return failing

    def _trials(self, task: Task) -> dict[str, dict[str, Any]]:
        """Each candidate's latest record."""
        return {each["candidate"]: each for each in self.journal.find("trial", self.timing_setting, task.timed_as)}

    def _stands(self, record: dict[str, Any]) -> bool:
        """False for a failure that may have been the machine's: too little time or memory."""
        if record["verdict"] == "hung":
            return record.get("timeout", 0) >= self.trial_timeout
        return not any(sign in record.get("reason", "") for sign in ("OutOfMemory", "MemoryError", "status -9"))

    def _reject(self, task: Task, candidate: Candidate, rejection: Rejected, times: Times) -> None:
        (verdict, reason), times[candidate] = rejection.args, None
        self.log(f"{task.case}: skipped {candidate}: {verdict}: {reason}")
        facts = {"verdict": verdict, "reason": reason, "timeout": self.trial_timeout, "time_us": None}
        self._record("trial", self.timing_setting, task.timed_as, candidate, **facts)

    def _record(self, kind: str, setting: str, case: str, candidate: Candidate, **facts: Any) -> dict[str, Any]:
        named = {
            "candidate": candidate.id,
            "implementation": candidate.implementation,
            "config": dict(candidate.config),
        }
        return self.journal.append(kind, setting, case, **named, **facts)


def _microseconds(seconds: float) -> float:
    return float(f"{seconds * 1e6:.4g}")
