"""Reads and writes benchmark result files. Other tools may write them too, so reading checks everything."""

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
from tritium.engine.config.options import redacted
from tritium.errors import InputError, located
from tritium.files import write_whole

FORMAT = 1
MAX_FILE_BYTES = 64 << 20
MAX_NESTING = 32
MAX_METRICS = 20000
_MAX_MAGNITUDE = 1e100


class Metric(NamedTuple):
    """One measured quantity. A result file stores these fields under these names."""

    name: str
    unit: str
    better: Literal["lower", "higher"]
    samples: Sequence[float]
    exact: bool = False  # a counter that has no noise
    parts: Mapping[str, float] = {}  # what an exact figure consists of, so that a change has a cause
    control: bool = False  # it measures the machine, not the code


@dataclass
class Results:
    """The contents of one result file."""

    suite: str
    environment: dict[str, Any]  # the hardware and the libraries' versions
    options: dict[str, Any]
    workload: dict[str, Any]  # must be equal in two results for them to be compared
    metrics: list[Metric]
    observed: dict[str, Any] = field(default_factory=dict)  # what the run chose and produced
    commit: str | None = None
    time: str | None = None
    label: str = ""  # what reports call these results; not stored


def write_results(path: Path, results: Results) -> None:
    """Write a result file. Results without a commit or a time get the current ones."""
    document = {
        "format": FORMAT,
        "suite": results.suite,
        "commit": results.commit or _current_commit(),
        "time": results.time or datetime.now(UTC).isoformat(timespec="seconds"),
        "environment": results.environment,
        "workload": results.workload,
        "observed": results.observed,
        "options": redacted(results.options),
        "metrics": [_stored_fields(metric) for metric in results.metrics],
    }
    write_whole(path, json.dumps(document, indent=1) + "\n")


def _stored_fields(metric: Metric) -> dict[str, Any]:
    fields = metric._asdict()
    for optional in ("parts", "control"):
        if not fields[optional]:
            del fields[optional]
    return fields


def merged(runs: Sequence[Sequence[Metric]]) -> list[Metric]:
    """Combine the metrics of several processes. Each gives one sample, its median.

    A metric that some process lacks is left out.
    """
    samples_by_run = [{metric.name: metric.samples for metric in run} for run in runs]
    metrics = []
    for metric in runs[0]:
        if all(metric.name in samples for samples in samples_by_run):
            medians = [median(samples[metric.name]) for samples in samples_by_run]
            metrics.append(metric._replace(samples=medians))
    return metrics


def read_results(path: Path) -> Results:
    """Read a result file. Raise `InputError`, with the file's name, for anything that is wrong with it."""
    with located(str(path)):
        document = _require_object("the file", _read_json(path))
        file_format = document.get("format")
        if file_format != FORMAT:
            raise InputError(f"it has format {brief(file_format)}; this tritium reads result files of format {FORMAT}")
        return Results(
            metrics=_parse_metrics(document.get("metrics")),
            environment=_optional_object(document, "environment"),
            options=_optional_object(document, "options"),
            workload=_optional_object(document, "workload"),
            observed=_optional_object(document, "observed"),
            commit=_optional_text(document, "commit"),
            time=_optional_text(document, "time"),
            suite=values.text("suite", document.get("suite")),
            label=str(path),
        )


def _read_json(path: Path) -> Any:
    """Parse a JSON file of limited size and depth. NaN and Infinity come back as strings, which no check accepts."""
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
        document = json.loads(data, parse_constant=str)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"it is cut short or is not JSON ({error})") from None
    if _nests_too_deep(document):
        raise too_deep
    return document


def _nests_too_deep(document: Any) -> bool:
    containers = [document] if isinstance(document, dict | list) else []
    for _ in range(MAX_NESTING):
        inner_containers = []
        for container in containers:
            items = container.values() if isinstance(container, dict) else container
            inner_containers += [item for item in items if isinstance(item, dict | list)]
        containers = inner_containers
    return bool(containers)


def _require_object(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} must hold a JSON object, got {brief(value)}")
    return value


def _optional_object(document: dict[str, Any], name: str) -> dict[str, Any]:
    return _require_object(name, document.get(name) or {})


def _optional_text(document: dict[str, Any], name: str) -> str | None:
    value = document.get(name)
    return None if value is None else str(value)


def _parse_metrics(entries: Any) -> list[Metric]:
    if not isinstance(entries, list) or not 0 < len(entries) <= MAX_METRICS:
        raise InputError(f"`metrics` must be a list of 1 to {MAX_METRICS} metrics, got {brief(entries)}")
    metrics: dict[str, Metric] = {}
    for index, entry in enumerate(entries):
        metric = _parse_metric(f"metrics[{index}]", entry)
        if metric.name in metrics:
            raise InputError(f"it has two metrics named {brief(metric.name)}")
        metrics[metric.name] = metric
    return list(metrics.values())


def _parse_metric(place: str, entry: Any) -> Metric:
    """Check one entry of `metrics`. Errors refer to it by `place` until its name is known."""
    fields = _require_object(place, entry)
    name = values.text(f"{place}.name", fields.get("name"))
    with located(f"metric {name[:200]!r}"):
        better = fields.get("better")
        if better not in ("lower", "higher"):
            raise InputError(f"`better` must be 'lower' or 'higher', got {brief(better)}")
        samples = fields.get("samples")
        if not isinstance(samples, list) or not samples:
            raise InputError(f"`samples` must be a list of at least one number, got {brief(samples)}")
        parts = _require_object("`parts`", fields.get("parts", {}))
        return Metric(
            name=name,
            unit=values.text("`unit`", fields.get("unit", "")),
            better=better,
            samples=[_bounded_number("each sample", sample) for sample in samples],
            exact=values.flag("`exact`", fields.get("exact", False)),
            parts={part: _bounded_number("each part", value) for part, value in parts.items()},
            control=values.flag("`control`", fields.get("control", False)),
        )


def _bounded_number(name: str, value: Any) -> float:
    return values.number(name, value, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)


def hardware(device_name: str) -> dict[str, Any]:
    """Return the part of a result's environment that must be equal for timings to be compared."""
    return {"device": device_name, "cpus": os.cpu_count()}


def library_versions() -> dict[str, str]:
    """Return the versions of Python, tritium and the installed libraries that affect speed."""
    versions = {"python": platform.python_version(), "tritium": tritium.__version__}
    for name in ("torch", "triton", "transformers", "numpy", "flashinfer-python"):
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            continue
    return versions


def _current_commit() -> str | None:
    """Return the commit of tritium's own checkout, or None if it does not run from one."""
    root = Path(tritium.__file__).parents[2]
    if not (root / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    process = subprocess.run(command, cwd=root, capture_output=True, text=True)
    return process.stdout.strip() or None
