"""What a tuning run gained: for each op, for each key, and for the whole model."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from tritium.files import check_replaceable, has_content, write_whole
from tritium.kernels.runtime.tuning import Entry
from tritium.perf.tune.cases import Task

_PLOT_TITLE = "tritium tune"
_COLOURS = {"default": "#9aa0a6", "tuned": "#1a73e8"}


class Tuned(NamedTuple):
    task: Task
    entry: Entry
    roofline_us: float

    @property
    def default_us(self) -> float:
        return self.entry.default_time_us or self.entry.time_us


def op_table(results: Sequence[Tuned]) -> str:
    """Geometric means over each op's keys."""
    rows = []
    for op, own in _by_op(results).items():
        default, tuned, roofline = (
            geometric_mean(each)
            for each in zip(*((r.default_us, r.entry.time_us, r.roofline_us) for r in own), strict=True)
        )
        improved = sum(each.entry.time_us != each.entry.default_time_us for each in own)
        rows.append([op, len(own), improved, *_figures(default, tuned, roofline)])
    return _markdown(["op", "keys", "improved", *_HEADINGS], rows)


def check_report_files(folder: Path) -> None:
    """Refuse a folder in which the report would replace files that are not an earlier report."""
    check_replaceable(folder / "report.md", "a tuning report", b"# Tuning report")
    if not has_content(folder / "report.md"):  # otherwise the picture belongs to that report
        check_replaceable(folder / "report.png", "the plot of a tuning report", b".*" + _PLOT_TITLE.encode())


def write_report(folder: Path, title: str, results: Sequence[Tuned], gain: str) -> Path:
    rows = [
        [
            f"`{each.task.case}`",
            each.task.calls,
            f"`{' '.join([each.entry.implementation, *(f'{k}={v}' for k, v in each.entry.config.items())])}`",
            *_figures(each.default_us, each.entry.time_us, each.roofline_us),
        ]
        for each in sorted(results, key=lambda each: (each.task.case.op, each.task.case.key))
    ]
    _plot(folder / "report.png", results)
    parts = (
        f"# Tuning report\n\n`{title.replace('`', '')}`",
        op_table(results),
        "![Each key's share of the roofline](report.png)",
        f"End to end: {gain}",
        _markdown(["key", "calls in the workload", "choice", *_HEADINGS], rows),
    )
    write_whole(folder / "report.md", "\n\n".join(parts) + "\n")
    return folder / "report.md"


_HEADINGS = ["default us", "tuned us", "speedup", "of roofline"]


def _figures(default_us: float, tuned_us: float, roofline_us: float) -> list[str]:
    return [f"{default_us:.1f}", f"{tuned_us:.1f}", f"{default_us / tuned_us:.2f}x", f"{roofline_us / tuned_us:.0%}"]


def _by_op(results: Sequence[Tuned]) -> dict[str, list[Tuned]]:
    return {
        op: [each for each in results if each.task.case.op == op] for op in sorted({r.task.case.op for r in results})
    }


def _markdown(headings: list[str], rows: list[list[Any]]) -> str:
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _plot(path: Path, results: Sequence[Tuned]) -> None:
    from matplotlib.figure import Figure

    families = sorted({(each.task.case.op, each.task.case.key.family) for each in results})
    columns = min(len(families), 4)
    rows = -(-len(families) // columns)
    figure = Figure(figsize=(3.6 * columns, 2.7 * rows), layout="constrained")
    for place, (op, family) in enumerate(families):
        own = [each for each in results if (each.task.case.op, each.task.case.key.family) == (op, family)]
        own.sort(key=lambda each: each.task.case.key.tokens)
        axes, tokens = figure.add_subplot(rows, columns, place + 1), [each.task.case.key.tokens for each in own]
        for label, times in (("default", [r.default_us for r in own]), ("tuned", [r.entry.time_us for r in own])):
            shares = [100 * each.roofline_us / us for each, us in zip(own, times, strict=True)]
            axes.plot(
                tokens, shares, "o-", color=_COLOURS[label], label=label, markersize=7 if label == "default" else 3
            )
        axes.set_title(f"{op}\n{family}", fontsize=9, parse_math=False)
        axes.set(xscale="log", xlabel="tokens", ylabel="% of roofline", ylim=(0, None))
        if not place:
            axes.legend()
    figure.savefig(path, dpi=100, metadata={"Title": _PLOT_TITLE})
