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
from tritium.kernels.tuning import Entry, read_table, table_path, write_table
from tritium.perf.blueprint import Blueprint
from tritium.perf.results import library_versions
from tritium.perf.tune import search, trials
from tritium.perf.tune.cases import Candidate, Case, Task
from tritium.perf.tune.gain import seconds_without_and_with
from tritium.perf.tune.journal import Journal
from tritium.perf.tune.trials import Rejected
from tritium.perf.tune.worker import OutOfTime, Worker

_BUILD_SECONDS = _PREPARE_SECONDS = 600
_GAIN_SECONDS = 7200


class Tuner:
    def __init__(
        self, blueprint: Blueprint, folder: Path, deadline: float, trial_timeout: float, log: Callable[[str], None]
    ) -> None:
        self.folder, self.deadline, self.trial_timeout, self.log = folder, deadline, trial_timeout, log
        self.device, self.target = blueprint.device, blueprint.kernels.target
        self.device_name, self.versions = blueprint.kernels.device_name or self.target.name, library_versions()
        self.timing_setting = (
            f"{self.device_name}, torch {self.versions['torch']}, triton {self.versions.get('triton')}"
        )
        self.build_setting = f"{self.target.name}, triton {self.versions.get('triton')}"
        self.journal, self.lock = Journal(folder / "trials.jsonl"), FileLock(folder / ".lock")
        self.worker = Worker(blueprint.options.plugins, deadline)
        self.builders = [Worker(blueprint.options.plugins, deadline) for _ in range(min(os.cpu_count() or 1, 32))]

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
            finals = self.journal.find("final", self.timing_setting, str(case))
            final = next(
                (each for each in reversed(finals) if each["default"] == default.id and each["winner"] in by_id), None
            )
            considered = set(final["considered"] if final else ())
            if new := [each for each in by_id.values() if each.id not in considered]:
                times = self._explore(case, self._buildable(task, new, default, warm=True), ruled, by_id)
                rivals = search.finalists(default, times)
                holder = times.get(by_id[final["winner"]]) if final else None
                if final and holder and not any(each in new and (times[each] or holder) < holder for each in rivals):
                    outcome = {name: final[name] for name in ("winner", "time_us", "default_time_us")}
                else:
                    outcome = self._final(case, default, rivals, times)
                facts = {"default": default.id, "considered": sorted(by_id), **outcome}
                final = self.journal.append("final", self.timing_setting, str(case), **facts)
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

    def gain(self, options: dict[str, Any], requests: list[tuple[list[int], int]]) -> str:
        """What the folder's tables do for the whole model, in words."""
        worker = Worker(self.worker.plugins, self.deadline)
        try:
            with self._turn():
                arguments = options, str(self.folder), self.device, requests
                without, tuned = worker.call(_GAIN_SECONDS, seconds_without_and_with, *arguments)
        except OutOfTime:
            return "not measured: the budget ran out"
        except Rejected as rejection:
            return f"not measured: {rejection.args[1]}"
        finally:
            worker.close()
        before, after = (sum(count for _, count in requests) / seconds for seconds in (without, tuned))
        return f"{after / before:.2f}x ({before:.1f} tokens/s without these tables, {after:.1f} with them)"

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
        verdicts = {each["candidate"]: each for each in self.journal.find("build", self.build_setting, str(case))}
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
                    verdicts[each.id] = self._record("build", self.build_setting, case, each, **facts)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        distinct: dict[str, Candidate] = {}
        for each in candidates:
            record = verdicts.get(each.id, {"verdict": "ok"})
            if record["verdict"] == "ok" or each == default:
                distinct.setdefault(record.get("launches", each.id), each)
        return list(distinct.values())

    def _explore(
        self, case: Case, pool: list[Candidate], ruled: list[Candidate], by_id: dict[str, Candidate]
    ) -> dict[Candidate, float | None]:
        earlier = self.journal.find("trial", self.timing_setting, str(case))
        times = {by_id[each["candidate"]]: each["time_us"] for each in earlier if each["candidate"] in by_id}
        for candidate in search.explore(pool, [each for each in ruled if each in pool], times):
            self.worker.call(_PREPARE_SECONDS, trials.prepare, case, self.device)
            try:
                times[candidate] = _microseconds(
                    self.worker.call(self.trial_timeout, trials.trial, case, self.device, candidate)
                )
                self._record("trial", self.timing_setting, case, candidate, verdict="ok", time_us=times[candidate])
            except Rejected as rejection:
                self._reject(case, candidate, rejection, times)
        return times

    def _final(
        self,
        case: Case,
        default: Candidate,
        rivals: list[Candidate],
        times: dict[Candidate, float | None],
        confirming: bool = False,
    ) -> dict[str, Any]:
        """If the default itself has failed, the fastest of the rest stands in for it."""
        entrants = [each for each in (default, *rivals) if times.get(each)]
        if not entrants:
            raise Rejected("failed", "no candidate works")
        self.worker.call(_PREPARE_SECONDS, trials.prepare, case, self.device)
        try:
            samples = self.worker.call(
                4 * self.trial_timeout * len(entrants), trials.final, case, self.device, entrants
            )
        except Rejected:
            # One of them fails only now and then. Alone, each shows whether it is the one.
            for each in entrants:
                self.worker.call(_PREPARE_SECONDS, trials.prepare, case, self.device)
                try:
                    self.worker.call(4 * self.trial_timeout, trials.final, case, self.device, [each])
                except Rejected as rejection:
                    self._reject(case, each, rejection, times)
            if not all(map(times.get, entrants)):
                return self._final(case, default, rivals, times)
            if len(entrants) == 1:
                raise
            return self._final(case, default, [each for each in rivals if each != entrants[-1]], times)
        packs = [ops[case.op].implementations[each.implementation].pack for each in entrants]
        best = search.winner(samples, [pack is not packs[0] for pack in packs])
        if best and entrants[0] == default and not confirming:
            # Where its memory happens to lie can favour a candidate for a whole final, so it must win in a new process.
            self.worker.close()
            return self._final(case, default, [entrants[best]], times, confirming=True)
        default_us = _microseconds(median(samples[0])) if entrants[0] == default else None
        return {
            "winner": entrants[best].id,
            "time_us": _microseconds(median(samples[best])),
            "default_time_us": default_us,
        }

    def _reject(
        self, case: Case, candidate: Candidate, rejection: Rejected, times: dict[Candidate, float | None]
    ) -> None:
        (verdict, reason), times[candidate] = rejection.args, None
        self.log(f"{case}: skipped {candidate}: {verdict}: {reason}")
        self._record("trial", self.timing_setting, case, candidate, verdict=verdict, reason=reason, time_us=None)

    def _record(self, kind: str, setting: str, case: Case, candidate: Candidate, **facts: Any) -> dict[str, Any]:
        named = {
            "candidate": candidate.id,
            "implementation": candidate.implementation,
            "config": dict(candidate.config),
        }
        return self.journal.append(kind, setting, str(case), **named, **facts)


def _microseconds(seconds: float) -> float:
    return float(f"{seconds * 1e6:.4g}")
