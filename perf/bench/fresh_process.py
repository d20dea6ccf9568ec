"""Runs one repeat of a benchmark in a fresh process. The task and the measurements travel as JSON."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from tritium.errors import EngineError, InputError

Task = dict[str, Any]  # what the process should run: engine options, workloads and so on
Report = dict[str, Any]  # what it measured: its startup time, its memory, and a `Run` for each workload
Run = dict[str, Any]  # one workload's "seconds" and output "tokens"; tritium adds latencies and more


class TimedRequest(NamedTuple):
    """One request, as a contender gets it."""

    prompt: Any  # token ids, or text for a model that only encodes
    output_len: int
    arrival_s: float = 0  # from the start of the run


class TimedWorkload(NamedTuple):
    """A workload, as a contender gets it."""

    requests: list[TimedRequest]
    temperature: float = 0
    num_allowed_tokens: int = 0  # as in `Workload`

    @classmethod
    def from_json(cls, stored: Any) -> "TimedWorkload":
        """Restore the named tuples, which JSON has turned into lists."""
        requests, temperature, num_allowed_tokens = stored
        return cls([TimedRequest(*request) for request in requests], temperature, num_allowed_tokens)


def run_fresh(contender: str, task: Task, environment: dict[str, str] | None = None) -> Report:
    """Run the task with the named contender in a new process, with these extra environment variables."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "task.json")
        path.write_text(json.dumps(task | {"contender": contender, "launched_at": time.time()}))
        command = [sys.executable, "-m", "tritium.perf.bench.child", str(path)]
        process = subprocess.run(command, stdout=subprocess.DEVNULL, env=os.environ | (environment or {}))
        if process.returncode:
            raise EngineError(f"the benchmark's {contender} process exited with status {process.returncode}")
        report = json.loads(path.read_text())
    if "error" in report:
        raise InputError(report["error"])
    return report
