"""Runs parts one after another, each under its time limit, and keeps the archive up to date meanwhile."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from tritium.perf.gpu_run.archive import Archive
from tritium.perf.gpu_run.headlines import LOG_NAME, headlines
from tritium.perf.gpu_run.part import Command, Part, Record, Status

_POLL_SECONDS = 0.1
_SAVE_SECONDS = 5.0
# For a killed process to give its GPU memory back. One that is stuck in the driver must not stop the run.
_EXIT_SECONDS = 10.0
_MAX_REASON_LENGTH = 160
_TIMED_OUT = 124  # the status that `timeout` gives


def run_parts(parts: Sequence[Part], archive: Archive, budget_seconds: float, machine: str) -> bool:
    """Run every part, and return whether none failed.

    A part gets its own limit, or more if `budget_seconds` still leaves the later parts theirs. So parts whose limits
    fit the budget end within it, and the time that one does not use goes to the next.
    """
    end = time.monotonic() + budget_seconds
    for part in parts:
        archive.records.setdefault(part.name, Record(limit_seconds=part.seconds))
    for index, part in enumerate(parts):
        reserved = sum(later.seconds for later in parts[index + 1 :])
        limit = max(part.seconds, end - time.monotonic() - reserved)
        PartRun(part, archive, limit, machine).run()
    return all(archive.records[part.name].is_good for part in parts)


class PartRun:
    """One run of one part. It replaces the part's earlier record and files."""

    def __init__(self, part: Part, archive: Archive, limit_seconds: float, machine: str) -> None:
        self.part = part
        self.archive = archive
        self.folder = archive.empty_folder(part.name)
        self.log = self.folder / LOG_NAME
        self.log.touch()
        self.shown_bytes = 0
        self.started_at = time.monotonic()
        self.saved_at = self.started_at
        self.deadline = self.started_at + limit_seconds
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self.record = Record("running", limit_seconds=round(limit_seconds, 1), started=now, machine=machine)
        archive.records[part.name] = self.record

    def run(self) -> None:
        """Run the part's commands, and record its status however they end."""
        print(f"== {self.part.name}, for at most {self.record.limit_seconds:.0f} s", flush=True)
        try:
            self._save()
            self.record.status, self.record.reason = self._run_commands()
        except TimeoutError:
            self.record.status = "timed out"
        except KeyboardInterrupt:
            self.record.status = "interrupted"
            raise
        except Exception as error:  # such as a missing program: the later parts may still run
            self.record.status = "failed"
            self.record.reason = f"{type(error).__name__}: {error}"
        finally:
            self._save()
        print(f"== {self.part.name}: {self.record.status} after {self.record.seconds:.0f} s", flush=True)

    def _run_commands(self) -> tuple[Status, str]:
        """Return the part's status and the reason for it."""
        failures: list[str] = []
        for command in self.part.commands(self.folder):
            if command.probe_prints is not None:
                if reason := self._why_tool_fails(command, command.probe_prints):
                    return ("failed", failures[0]) if failures else ("skipped", reason)
                continue
            status, output = self._run(command)
            if status not in command.ok_statuses:
                failures.append(f"status {status}, {_last_words(output)}")
                if command.required:
                    break
        return ("failed", failures[0]) if failures else ("passed", "")

    def _why_tool_fails(self, probe: Command, expected: str) -> str | None:
        tool = Path(probe.arguments[0]).name
        try:
            status, output = self._run(probe)
        except FileNotFoundError:
            return f"{tool} is not installed"
        if status == 0 and expected in output:
            return None
        errors = [line for line in output.splitlines() if "error" in line.lower()]
        return f"{tool} does not work here: {_last_words(errors[0] if errors else output)}"

    def _run(self, command: Command) -> tuple[int, str]:
        """Return the command's exit status and output, or raise `TimeoutError`. Its whole process group ends."""
        arguments = [str(argument) for argument in command.arguments]
        environment = {**os.environ, "PYTHONUNBUFFERED": "1", **command.environment}
        with self.log.open("ab", buffering=0) as log:
            log.write(f"$ {shlex.join(arguments)}\n".encode())
            output_start = log.tell()
            process = subprocess.Popen(
                arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, process_group=0
            )
        try:
            status = self._wait(process, time.monotonic() + command.seconds)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        self._show_new_output()
        return status, self._read_log(output_start).decode(errors="replace")

    def _wait(self, process: subprocess.Popen[bytes], own_deadline: float) -> int:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(_POLL_SECONDS)
            self._show_new_output()
            if time.monotonic() >= self.deadline:
                raise TimeoutError
            if time.monotonic() >= own_deadline:
                return _TIMED_OUT
            if time.monotonic() - self.saved_at >= _SAVE_SECONDS:
                self._save()

    def _read_log(self, start: int) -> bytes:
        with self.log.open("rb") as log:
            log.seek(start)
            return log.read()

    def _show_new_output(self) -> None:
        output = self._read_log(self.shown_bytes)
        self.shown_bytes += len(output)
        sys.stdout.write(output.decode(errors="replace"))
        sys.stdout.flush()

    def _save(self) -> None:
        self.record.seconds = round(time.monotonic() - self.started_at, 1)
        self.record.headlines = headlines(self.folder)
        self.archive.save()
        self.saved_at = time.monotonic()


def _last_words(output: str) -> str:
    lines = output.strip().splitlines() or ["no output"]
    return lines[-1].replace("==ERROR==", "").strip("= ")[:_MAX_REASON_LENGTH]
