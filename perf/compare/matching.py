"""Which results can be compared, and what differs between them besides their metrics."""

import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from tritium.errors import InputError
from tritium.perf.results import Results, read_results

MAX_HISTORY = 200  # the latest results of a folder that count
MAX_FOLDER_FILES = 10000
# An environment may have any keys. One with a word of the first set, and none of the second, names hardware.
_HARDWARE = {
    "device",
    "cpu",
    "gpu",
    "processor",
    "accelerator",
    "hardware",
    "machine",
    "arch",
    "core",
    "thread",
    "instance",
}
_INCIDENTAL = {"version", "driver", "load", "usage", "used", "free", "temperature", "mhz", "id", "uuid", "serial"}


def why_not_comparable(base: Results, head: Results) -> str | None:
    if base.suite != head.suite:
        return f"they are of different suites, {base.suite[:80]!r} and {head.suite[:80]!r}"
    for name, old, new in _differing("workload", base.workload, head.workload):
        return f"they ran different workloads: {name[:200]!r} is {old!r:.100} and {new!r:.100}"
    timed = {metric.name for metric in base.metrics if not metric.exact}
    if any(metric.name in timed for metric in head.metrics):
        for key, old, new in _differing("environment", base.environment, head.environment):
            words = {word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key)}
            if words & _HARDWARE and not words & _INCIDENTAL and old is not None and new is not None:
                return f"their timings are from different hardware: {key[:200]!r} is {old!r:.100} and {new!r:.100}"
    return None


def check_comparable(base: Results, head: Results) -> None:
    if reason := why_not_comparable(base, head):
        raise InputError(f"cannot compare {base.label} with {head.label}: {reason}")


def differences(base: Results, head: Results) -> list[tuple[str, Any, Any]]:
    sections = ("environment", "options", "observed")
    return [each for name in sections for each in _differing(name, getattr(base, name), getattr(head, name))]


def _differing(name: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differing(f"{name}.{key}", old.get(key), new.get(key))
    elif old != new:
        yield name, old, new


def read_history(folder: Path, head: Results) -> tuple[list[Results], list[str]]:
    """The folder's results that can be compared with `head`, oldest first; and notes on the others."""
    paths = [path for path in folder.glob("*.json") if not path.name.startswith(".")]
    if len(paths) > MAX_FOLDER_FILES:
        raise InputError(f"{folder} has {len(paths)} result files; the limit is {MAX_FOLDER_FILES}")
    found = [read_results(path) for path in sorted(paths, key=_natural) if not path.samefile(head.label)]
    if not found:
        raise InputError(f"{folder} has no result files (*.json) to compare with")
    if all(times := [_timestamp(each) for each in found]):
        found = [found[i] for i in sorted(range(len(found)), key=times.__getitem__)]
    reasons = [why_not_comparable(each, head) for each in found]
    if all(reasons):
        check_comparable(found[-1], head)
    others = [f"{each.label}: {reason}" for each, reason in zip(found, reasons, strict=True) if reason]
    notes = [f"{len(others)} of {len(found)} results were left out, such as {others[-1]}"] if others else []
    return [each for each, reason in zip(found, reasons, strict=True) if not reason][-MAX_HISTORY:], notes


def _natural(path: Path) -> list[Any]:
    """run-9 comes before run-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.name))]


def _timestamp(results: Results) -> float:
    try:
        return datetime.fromisoformat(results.time or "").timestamp()
    except ValueError:
        return 0
