"""Works out what a filtered run set out to measure, so that the metrics that it skipped do not count as missing."""

from typing import Any

from tritium.perf.filters import EVERYTHING, is_selected
from tritium.perf.results import Results

_MAX_GLOBS = 100


def filter_of(results: Results) -> list[str] | None:
    """Return the globs of the run's `--filter`, or None if it ran everything."""
    stored = results.options.get("filter", results.workload.get("filter"))
    globs = [stored] if isinstance(stored, str) else stored
    if not isinstance(globs, list) or not 0 < len(globs) <= _MAX_GLOBS:
        return None
    if EVERYTHING in globs or not all(isinstance(glob, str) for glob in globs):
        return None
    return globs


def covers(results: Results, metric_name: str, other: Results) -> bool:
    """Return whether `results` should have a metric that `other` has, given the filter that it ran with."""
    globs = filter_of(results)
    if globs is None:
        return True
    if results.suite == "engine":  # its filter selects workloads
        skipped_workloads = other.workload.keys() - results.workload.keys()
        return not any(metric_name.startswith(f"{workload}.") for workload in skipped_workloads)
    if results.suite == "kernels":  # its filter selects ops and implementations
        if "/" not in metric_name:  # a ratio, which needs all of an op's implementations
            return is_selected(metric_name.partition(".")[0], globs)
        op, implementation, *_ = metric_name.split("/")
        return is_selected(op, globs) or is_selected(f"{op}/{implementation}", globs)
    return is_selected(metric_name, globs)


def common_workload(results: Results, other: Results) -> dict[str, Any]:
    """Return the part of a result's `workload` that must equal the other's: all but what a filter accounts for."""
    workload = dict(results.workload)
    if results.suite == "kernels":
        workload.pop("filter", None)
    if results.suite == "engine" and filter_of(other) and workload.keys() & other.workload.keys():
        return {name: description for name, description in workload.items() if name in other.workload}
    return workload
