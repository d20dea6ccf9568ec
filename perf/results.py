"""Benchmark result files. Other tools may write them too, so reading checks everything."""

import json
import os
import platform
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from reprlib import repr as brief
from statistics import median
from typing import Any, Literal, NamedTuple

import tritium
from tritium import values
from tritium.engine.config.options import shown
from tritium.errors import InputError, located
from tritium.files import write_whole

FORMAT = 1
MAX_FILE_BYTES = 64 << 20
MAX_NESTING = 32
MAX_METRICS = 20000
_LARGEST = 1e100


class Metric(NamedTuple):
    name: str
    unit: str
    better: Literal["lower", "higher"]
    samples: Sequence[float]
    exact: bool = False
    parts: Mapping[str, float] = {}  # what an exact figure consists of, so that a change has a cause
    control: bool = False  # it measures the machine, not the code


@dataclass
class Results:
    suite: str
    environment: dict[str, Any]
    options: dict[str, Any]
    workload: dict[str, Any]
    metrics: list[Metric]
    observed: dict[str, Any] = field(default_factory=dict)  # what the run chose and produced
    commit: str | None = None
    time: str | None = None
    label: str = ""  # what reports call it; not stored


def write_results(path: Path, results: Results) -> None:
    document = {
        "format": FORMAT,
        "suite": results.suite,
        "commit": results.commit or _commit(),
        "time": results.time or datetime.now(UTC).isoformat(timespec="seconds"),
        **{name: getattr(results, name) for name in ("environment", "workload", "observed")},
        "options": shown(results.options),
        "metrics": [
            {name: value for name, value in metric._asdict().items() if value or name not in ("parts", "control")}
            for metric in results.metrics
        ],
    }
    write_whole(path, json.dumps(document, indent=1) + "\n")


def merged(runs: Sequence[Sequence[Metric]]) -> list[Metric]:
    """One sample from each process: its median. A metric that some process lacks is left out."""
    samples = [{metric.name: metric.samples for metric in run} for run in runs]
    common = (metric for metric in runs[0] if all(metric.name in each for each in samples))
    return [metric._replace(samples=[median(each[metric.name]) for each in samples]) for metric in common]


def read_results(path: Path) -> Results:
    with located(str(path)):
        document = _object("the file", _read_json(path))
        if (found := document.get("format")) != FORMAT:
            raise InputError(f"it has format {brief(found)}; this tritium reads result files of format {FORMAT}")
        if not isinstance(listed := document.get("metrics"), list) or not 0 < len(listed) <= MAX_METRICS:
            raise InputError(f"`metrics` must be a list of 1 to {MAX_METRICS} metrics, got {brief(listed)}")
        metrics: dict[str, Metric] = {}
        for i, each in enumerate(listed):
            metric = _metric(f"metrics[{i}]", each)
            if metrics.setdefault(metric.name, metric) is not metric:
                raise InputError(f"it has two metrics named {brief(metric.name)}")
        environment, options, workload, observed = (
            _object(name, document.get(name) or {}) for name in ("environment", "options", "workload", "observed")
        )
        commit, time = (None if document.get(name) is None else str(document[name]) for name in ("commit", "time"))
        suite = values.text("suite", document.get("suite"))
        return Results(suite, environment, options, workload, [*metrics.values()], observed, commit, time, str(path))


def _read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    if not data.strip():
        raise InputError("it is empty")
    too_deep = InputError(f"it nests deeper than the limit of {MAX_NESTING} levels")
    try:
        level = [document := json.loads(data, parse_constant=str)]
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"it is cut short or is not JSON ({error})") from None
    for _ in range(MAX_NESTING):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [each for items in inner for each in items if isinstance(each, dict | list)]
    if level:
        raise too_deep
    return document


def _object(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} must hold a JSON object, got {brief(value)}")
    return value


def _metric(place: str, given: Any) -> Metric:
    name = values.text(f"{place}.name", _object(place, given).get("name"))
    with located(f"metric {name[:200]!r}"):
        if (better := given.get("better")) not in ("lower", "higher"):
            raise InputError(f"`better` must be 'lower' or 'higher', got {brief(better)}")
        if not isinstance(samples := given.get("samples"), list) or not samples:
            raise InputError(f"`samples` must be a list of at least one number, got {brief(samples)}")
        parts = _object("`parts`", given.get("parts", {}))
        return Metric(
            name,
            values.text("`unit`", given.get("unit", "")),
            better,
            [values.number("each sample", each, -_LARGEST, _LARGEST) for each in samples],
            values.flag("`exact`", given.get("exact", False)),
            {part: values.number("each part", each, -_LARGEST, _LARGEST) for part, each in parts.items()},
            values.flag("`control`", given.get("control", False)),
        )


def hardware(device_name: str) -> dict[str, Any]:
    """What timings belong to."""
    return {"device": device_name, "cpus": os.cpu_count()}


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "tritium": tritium.__version__}
    for name in ("torch", "triton", "transformers", "numpy", "flashinfer-python"):
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            continue
    return versions


def _commit() -> str | None:
    """The commit of tritium's own checkout, if it runs from one."""
    root = Path(tritium.__file__).parents[2]
    if not (root / ".git").exists():
        return None
    described = subprocess.run(
        ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"],
        cwd=root,
        capture_output=True,
        text=True,
    )
    return described.stdout.strip() or None
