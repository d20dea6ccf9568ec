"""Writes what a tuning run gained: for each op, for each key, and for the whole model."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from tritium.files import check_replaceable, has_content, write_whole
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.runtime.tuning import Entry
from tritium.perf.tune.cases import Task

_PLOT_TITLE = "tritium tune"
_TIMING_HEADINGS = ["default us", "tuned us", "speedup", "of roofline"]


class Tuned(NamedTuple):
    """A finished task, with its table entry and the least time that the hardware allows for it."""

    task: Task
    entry: Entry
    roofline_us: float

    @property
    def default_us(self) -> float:
        """The default's time, or the winner's if the default gave wrong results and was not timed."""
        return self.entry.default_time_us or self.entry.time_us


def op_table(results: Sequence[Tuned]) -> str:
    """Return a Markdown table with a row for each op. Its times are geometric means over the op's keys."""
    rows = []
    for op in sorted({result.task.case.op for result in results}):
        op_results = [result for result in results if result.task.case.op == op]
        default_us = geometric_mean(result.default_us for result in op_results)
        tuned_us = geometric_mean(result.entry.time_us for result in op_results)
        roofline_us = geometric_mean(result.roofline_us for result in op_results)
        num_improved = sum(result.entry.time_us != result.entry.default_time_us for result in op_results)
        rows.append([op, len(op_results), num_improved, *_timing_cells(default_us, tuned_us, roofline_us)])
    return _markdown_table(["op", "keys", "improved", *_TIMING_HEADINGS], rows)


def check_report_files(folder: Path) -> None:
    """Refuse a folder in which the report would replace files that are not an earlier report."""
    check_replaceable(folder / "report.md", "a tuning report", b"# Tuning report")
    if not has_content(folder / "report.md"):  # otherwise the plot belongs to that report
        check_replaceable(folder / "report.png", "the plot of a tuning report", b".*" + _PLOT_TITLE.encode())


def write_report(folder: Path, title: str, results: Sequence[Tuned], gain: str) -> Path:
    """Write report.md and report.png, and return the path of the first."""
    _plot(folder / "report.png", results)
    sections = [
        f"# Tuning report\n\n`{title.replace('`', '')}`",
        op_table(results),
        "![Each key's share of the roofline](report.png)",
        f"End to end: {gain}",
        "The plot of each key's search is in the folder `searches`, beside the tables.",
        _key_table(results),
    ]
    path = folder / "report.md"
    write_whole(path, "\n\n".join(sections) + "\n")
    return path


def _key_table(results: Sequence[Tuned]) -> str:
    rows = []
    for result in sorted(results, key=lambda result: (result.task.case.op, result.task.case.key)):
        settings = [f"{axis}={value}" for axis, value in result.entry.config.items()]
        choice = " ".join([result.entry.implementation, *settings])
        timings = _timing_cells(result.default_us, result.entry.time_us, result.roofline_us)
        rows.append([f"`{result.task.case}`", result.task.calls, f"`{choice}`", *timings])
    return _markdown_table(["key", "calls in the workload", "choice", *_TIMING_HEADINGS], rows)


def _timing_cells(default_us: float, tuned_us: float, roofline_us: float) -> list[str]:
    return [f"{default_us:.1f}", f"{tuned_us:.1f}", f"{default_us / tuned_us:.2f}x", f"{roofline_us / tuned_us:.0%}"]


def _markdown_table(headings: list[str], rows: list[list[Any]]) -> str:
    """Return a table with padded columns, so that it also reads well in a terminal."""
    table = [[str(cell).replace("|", "\\|") for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    lines = []
    for row in table:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append(f"| {' | '.join(padded)} |")
    return "\n".join(lines)


def _plot(path: Path, results: Sequence[Tuned]) -> None:
    """Plot the share of the roofline against the number of tokens, with one panel for each family of keys."""
    from matplotlib.figure import Figure

    panels: dict[tuple[str, str], list[Tuned]] = {}
    for result in sorted(results, key=lambda result: result.task.case.key.tokens):
        case = result.task.case
        panels.setdefault((case.op, case.key.family), []).append(result)

    num_columns = min(len(panels), 4)
    num_rows = cdiv(len(panels), num_columns)
    figure = Figure(figsize=(3.6 * num_columns, 2.7 * num_rows), layout="constrained")
    for index, (op, family) in enumerate(sorted(panels)):
        panel = panels[op, family]
        tokens = [result.task.case.key.tokens for result in panel]
        default_percents = [100 * result.roofline_us / result.default_us for result in panel]
        tuned_percents = [100 * result.roofline_us / result.entry.time_us for result in panel]
        axes = figure.add_subplot(num_rows, num_columns, index + 1)
        axes.plot(tokens, default_percents, "o-", color="#9aa0a6", label="default", markersize=7)
        axes.plot(tokens, tuned_percents, "o-", color="#1a73e8", label="tuned", markersize=3)
        axes.set_title(f"{op}\n{family}", fontsize=9, parse_math=False)
        axes.set(xscale="log", xlabel="tokens", ylabel="% of roofline", ylim=(0, None))
        if index == 0:
            axes.legend()
    figure.savefig(path, dpi=100, metadata={"Title": _PLOT_TITLE})
