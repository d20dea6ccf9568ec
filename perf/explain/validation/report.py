"""Summarises the errors of predictions, and writes the results into the repository."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from tritium.perf.explain.validation import split
from tritium.perf.explain.validation.rows import Row

_FITTED_SOURCES = {case.source for case in split.fit_cases()}


@dataclass(frozen=True)
class Outcome:
    """A row and its prediction."""

    row: Row
    predicted_us: float

    @property
    def error(self) -> float:
        """The error as a share of the measured time. It is positive if the prediction is too slow."""
        return self.predicted_us / self.row.measured_us - 1


@dataclass(frozen=True)
class Summary:
    """The errors of a group of predictions."""

    cases: int
    median: float  # of the errors' sizes
    p90: float
    bias: float  # the median of the signed errors
    rank_correlation: float


def summarise(outcomes: list[Outcome]) -> Summary:
    """Return the statistics of these outcomes."""
    errors = np.array([outcome.error for outcome in outcomes])
    median, p90 = np.quantile(np.abs(errors), [0.5, 0.9])
    predicted_us = [outcome.predicted_us for outcome in outcomes]
    measured_us = [outcome.row.measured_us for outcome in outcomes]
    correlation = spearmanr(predicted_us, measured_us).statistic
    return Summary(len(outcomes), float(median), float(p90), float(np.median(errors)), float(correlation))


def _grouped(outcomes: list[Outcome], key: Callable[[Row], str]) -> dict[str, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[key(outcome.row)].append(outcome)
    return dict(groups)


def error_table(outcomes: list[Outcome]) -> str:
    """Return a Markdown table of the errors: over all Triton kernels, by the peer's kernel, and by kind."""
    triton = [outcome for outcome in outcomes if outcome.row.case.source != split.CUBLAS]
    groups = {
        "**All Triton kernels**": triton,
        "Kernels that are not in the fit": [item for item in triton if item.row.case.source not in _FITTED_SOURCES],
        **_grouped(outcomes, lambda row: row.case.source),
        **_grouped(triton, lambda row: f"Kind `{row.kind}`"),
    }
    lines = ["| Rows | Cases | Median error | Nine in ten under | Bias | Rank correlation |", "| --- " * 6 + "|"]
    for name, group in groups.items():
        if group:
            summary = summarise(group)
            errors = f"{summary.median:.1%} | {summary.p90:.1%} | {summary.bias:+.1%}"
            lines.append(f"| {name} | {summary.cases} | {errors} | {summary.rank_correlation:.3f} |")
    return "\n".join(lines)


def accuracy_record(held_out: list[Outcome]) -> str:
    """Return the JSON of errors by kind that each prediction quotes."""
    record = {}
    for kind, group in sorted(_grouped(held_out, lambda row: row.kind).items()):
        summary = summarise(group)
        record[kind] = {"median": round(summary.median, 3), "p90": round(summary.p90, 3), "cases": summary.cases}
    return json.dumps(record, indent=2) + "\n"


def with_defaults(source: str, values: dict[str, float]) -> str:
    """Return Python source in which the dataclass fields with these names have these defaults."""
    for name, value in values.items():
        literal = f"{value / 1e6:g}e6" if value >= 1e6 else repr(value)
        source, count = re.subn(rf"^(    {name}: float = )\S+", rf"\g<1>{literal}", source, flags=re.MULTILINE)
        if count != 1:
            raise ValueError(f"expected one field named {name}, and found {count}")
    return source


def plot(held_out: list[Outcome], path: Path) -> None:
    """Draw predicted against measured time, on logarithmic axes."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 6), layout="constrained")
    axes = figure.subplots()
    measured_us = [outcome.row.measured_us for outcome in held_out]
    ends = np.array([min(measured_us) / 1.5, max(measured_us) * 1.5])
    axes.fill_between(ends, 0.65 * ends, 1.35 * ends, color="0.9", label="within 35%")
    axes.plot(ends, ends, color="0.4", linewidth=0.8)
    for source, group in _grouped(held_out, lambda row: row.case.source).items():
        points = np.array([(outcome.row.measured_us, outcome.predicted_us) for outcome in group])
        if source == split.CUBLAS:
            axes.scatter(points[:, 0], points[:, 1], s=5, color="0.55", label=f"{source}: other shapes")
        elif source in _FITTED_SOURCES:
            axes.scatter(points[:, 0], points[:, 1], s=16, zorder=3, label=f"{source}: other shapes")
        else:
            axes.scatter(points[:, 0], points[:, 1], s=22, zorder=3, marker="x", label=f"{source}: not in the fit")
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, title="Held-out kernels and shapes, H100 SXM")
    axes.set(xlabel="Measured by NVIDIA (µs)", ylabel="Predicted (µs)")
    axes.legend(fontsize=8, loc="upper left")
    figure.savefig(path, dpi=100)
