"""Writes the table of predicted times in the docs: `python -m tritium.perf.predicted.table RESULTS PAGE`."""

import argparse
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean

from tritium.files import write_whole
from tritium.perf.predicted.cases import Case, all_cases
from tritium.perf.results import Results, read_results

START = "<!-- `make accept-predicted` writes the tables from here -->\n"
END = "<!-- to here. -->\n"
_OTHER_RATIOS = {"vs_roofline": "of the roofline", "vs_even": "of an even batch", "vs_fastest": "of the fastest mode"}


def render_tables(results: Results) -> str:
    """Return the Markdown tables of the kernels and of the steps."""
    values = {metric.name: metric.samples[0] for metric in results.metrics}
    kernel_lines = [
        "| Family | Case | Published, µs | Predicted, µs | Published ÷ predicted |",
        "| --- | --- | --- | --- | --- |",
    ]
    step_lines = ["| Step | Predicted, ms | Speed |", "| --- | --- | --- |"]
    for family, cases in groupby(all_cases(), key=lambda case: case.family):
        if family != "step":
            kernel_lines += _family_rows(family, list(cases), values)
            continue
        for case in cases:
            milliseconds = values[f"{case.prefix}.predicted_us"] / 1000
            step_lines.append(_row(_description(case), f"{milliseconds:.2f}", _other_ratio(case, values)))
    return "\n".join(["", *kernel_lines, "", *step_lines, "", ""])


def with_tables(page: str, results: Results) -> str:
    """Return the page with the tables between its two markers."""
    start = page.index(START) + len(START)
    return page[:start] + render_tables(results) + page[page.index(END, start) :]


def _family_rows(family: str, cases: list[Case], values: dict[str, float]) -> list[str]:
    """Return a row for each case, and one for the geometric mean of the ratios to published times."""
    rows: list[str] = []
    ratios = []
    for case in cases:
        published = "none"
        ratio = f"({_other_ratio(case, values)})"
        if case.published_us:
            ratios.append(values[f"{case.prefix}.vs_published"])
            published = _rounded(case.published_us)
            ratio = f"{ratios[-1]:.2f}"
        predicted = _rounded(values[f"{case.prefix}.predicted_us"])
        rows.append(_row("" if rows else f"`{family}`", _description(case), published, predicted, ratio))
    if ratios:
        rows.append(_row("", "Geometric mean", "", "", f"**{geometric_mean(ratios):.2f}**"))
    return rows


def _other_ratio(case: Case, values: dict[str, float]) -> str:
    """Return in words the ratio that a case has in place of one to a published time."""
    for suffix, words in _OTHER_RATIOS.items():
        if ratio := values.get(f"{case.prefix}.{suffix}"):
            return f"{ratio:.2f} {words}"
    return ""


def _description(case: Case) -> str:
    return case.description.replace(" x ", " \N{MULTIPLICATION SIGN} ")


def _row(*cells: str) -> str:
    return "|" + "|".join(f" {cell} " if cell else " " for cell in cells) + "|"


def _rounded(value: float) -> str:
    """Return a number with one decimal, or with none from 100 on."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="A result file of `tritium bench predicted`, without a filter.")
    parser.add_argument("page", type=Path)
    arguments = parser.parse_args()
    old_page = arguments.page.read_text(encoding="utf-8")
    write_whole(arguments.page, with_tables(old_page, read_results(arguments.results)))
