"""Decides which results can be compared, and lists what differs between them besides their metrics."""

import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from tritium.errors import InputError
from tritium.perf.compare.coverage import common_workload, covers, filter_of
from tritium.perf.results import Results, read_results

MAX_HISTORY = 200  # only the latest results of a folder count
MAX_FOLDER_FILES = 10000
# An environment may have any keys. A key names hardware if it has a word of the first set and none of the second.
_HARDWARE_WORDS = {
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
_INCIDENTAL_WORDS = {"version", "driver", "load", "usage", "used", "free", "temperature", "mhz", "id", "uuid", "serial"}
# The words of a key in snake_case, camelCase or CAPITALS.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


class Difference(NamedTuple):
    """A value that differs between two results. A side that lacks it has None."""

    name: str  # a dotted path, such as "environment.torch"
    base: Any
    head: Any


def why_not_comparable(base: Results, head: Results) -> str | None:
    """Return the reason why two results cannot be compared, or None if they can."""
    if base.suite != head.suite:
        return f"they are of different suites, {base.suite[:80]!r} and {head.suite[:80]!r}"
    for difference in _differences("workload", common_workload(base, head), common_workload(head, base)):
        return f"they ran different workloads: {_describe(difference)}"
    if not any(covers(head, metric.name, base) for metric in base.metrics):
        return "the base has no metric within the head's --filter"

    # Exact counters are the same on any hardware.
    timed_names = {metric.name for metric in base.metrics if not metric.exact}
    if not any(metric.name in timed_names for metric in head.metrics):
        return None
    for difference in _differences("environment", base.environment, head.environment):
        if _names_hardware(difference.name) and difference.base is not None and difference.head is not None:
            return f"their timings are from different hardware: {_describe(difference)}"
    return None


def check_comparable(base: Results, head: Results) -> None:
    """Raise `InputError` unless the two results can be compared."""
    if reason := why_not_comparable(base, head):
        raise InputError(f"cannot compare {base.label} with {head.label}: {reason}")


def differences(base: Results, head: Results) -> list[Difference]:
    """Return what differs in the two runs' environments, options and observations."""
    observed = list(_differences("observed", base.observed, head.observed))
    if filter_of(base) != filter_of(head):  # a run observes nothing of what it skips
        observed = [difference for difference in observed if None not in (difference.base, difference.head)]
    return [
        *_differences("environment", base.environment, head.environment),
        *_differences("options", base.options, head.options),
        *observed,
    ]


def read_history(folder: Path, head: Results) -> tuple[list[Results], list[str]]:
    """Return the folder's results that can be compared with `head`, oldest first, and notes about the others."""
    history = _read_in_order(folder, head)
    comparable = []
    exclusions = []
    for results in history:
        if reason := why_not_comparable(results, head):
            exclusions.append(f"{results.label}: {reason}")
        else:
            comparable.append(results)
    if not comparable:
        check_comparable(history[-1], head)  # raises, with the latest one's reason
    notes = []
    if exclusions:
        notes.append(f"{len(exclusions)} of {len(history)} results were left out, such as {exclusions[-1]}")
    return comparable[-MAX_HISTORY:], notes


def _read_in_order(folder: Path, head: Results) -> list[Results]:
    """Read every result file but the head's own. They are ordered by time if all have one, and else by name."""
    paths = [path for path in folder.glob("*.json") if not path.name.startswith(".")]
    if len(paths) > MAX_FOLDER_FILES:
        raise InputError(f"{folder} has {len(paths)} result files; the limit is {MAX_FOLDER_FILES}")
    paths.sort(key=_natural_sort_key)
    history = [read_results(path) for path in paths if not path.samefile(head.label)]
    if not history:
        raise InputError(f"{folder} has no result files (*.json) to compare with")
    if all(_timestamp(results) for results in history):
        history.sort(key=_timestamp)
    return history


def _differences(name: str, base: Any, head: Any) -> Iterator[Difference]:
    if isinstance(base, dict) and isinstance(head, dict):
        for key in base | head:
            yield from _differences(f"{name}.{key}", base.get(key), head.get(key))
    elif base != head:
        yield Difference(name, base, head)


def _describe(difference: Difference) -> str:
    return f"{difference.name[:200]!r} is {difference.base!r:.100} and {difference.head!r:.100}"


def _names_hardware(key: str) -> bool:
    words = {word.lower().removesuffix("s") for word in _WORD.findall(key)}
    return bool(words & _HARDWARE_WORDS) and not words & _INCIDENTAL_WORDS


def _natural_sort_key(path: Path) -> list[int | str]:
    """Return a key that sorts run-9 before run-10."""
    parts = re.split(r"(\d+)", path.name)  # the odd ones are digits
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _timestamp(results: Results) -> float:
    """Return when the results were recorded, or 0 if the file does not say."""
    try:
        return datetime.fromisoformat(results.time or "").timestamp()
    except ValueError:
        return 0
