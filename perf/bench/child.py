"""The program that `run_fresh` starts. It reads its task from the named file, and overwrites that with its report.

Imports are put off until they are needed, because they count towards a contender's startup time.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch

from tritium.errors import InputError
from tritium.perf.bench import contenders, images
from tritium.perf.bench.fresh_process import Report, Run, Task


class Contender(Protocol):
    """An engine or a library that `bench engine` times."""

    def warm_up(self) -> None:
        """Answer a first tiny request. Startup ends when this returns."""

    def time_workload(self, stored: Any) -> Run:
        """Run one of the task's workloads, which is as JSON gave it, and return the measurements."""


CONTENDERS: dict[str, Callable[[Task], Contender]] = {
    "tritium": contenders.TritiumGenerate,
    "encode": contenders.TritiumEncode,
    "sentence-transformers": contenders.SentenceTransformers,
    "generate": contenders.TransformersGenerate,
    "continuous": contenders.TransformersContinuous,
    "tritium-images": images.TritiumImages,
    "generate-images": images.TransformersImages,
}


def measure(task: Task) -> Report:
    """Carry out a task in this process."""
    if task["contender"] == "profile":
        from tritium.perf.bench.profile import write_traces

        return {"traces": write_traces(task["options"], task["workloads"], Path(task["folder"]))}
    if task["contender"] == "kernels":
        from tritium.perf.bench.kernels import time_once

        return {"metrics": time_once(task["options"], task["globs"], lambda line: None).metrics}
    if task["contender"] == "restore":
        from tritium.perf.bench.restore import run_once

        return run_once(task)

    contender = CONTENDERS[task["contender"]](task)
    contender.warm_up()
    startup_seconds = time.time() - task["launched_at"]
    runs = {name: contender.time_workload(stored) for name, stored in task["workloads"].items()}
    return {
        "startup": startup_seconds,
        "runs": runs,
        "peak_bytes": _peak_memory_bytes(task["device"]),
        "stats": contender.engine.stats() if hasattr(contender, "engine") else {},
    }


def _peak_memory_bytes(device: str) -> int:
    if device != "cpu":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, `ru_maxrss` starts at the peak of the parent process.
    status = Path("/proc/self/status").read_text()
    kibibytes = status.partition("VmHWM:")[2].split()[0]
    return 1024 * int(kibibytes)


def main(path: Path) -> None:
    """Replace the task in the file with its report, or with the reason why it is bad input."""
    try:
        report = measure(json.loads(path.read_text()))
    except InputError as error:
        report = {"error": str(error)}
    path.write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
