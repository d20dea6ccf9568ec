"""Renders a comparison as text, Markdown, JSON or HTML.

Result files may come from anywhere, so each format escapes whatever it takes from them.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib.resources import files
from statistics import median
from typing import Any, NamedTuple, get_args

from tritium.perf.compare.verdicts import Comparison, Row, Verdict

_VERDICT_ORDER = get_args(Verdict)
_HEADINGS = ("verdict", "metric", "base", "head", "change", "unit")
_NUMERIC_HEADINGS = ("base", "head", "change")
_MAX_NOTES_PER_ROW = 8
_MAX_VALUE_CHARS = 300
_MAX_COLUMN_WIDTH = 72
# A text report with more rows than this leaves out the counters that have not moved: they are many, and say nothing.
_MAX_UNABRIDGED_ROWS = 40
# GitHub cuts a comment at 65,536 characters.
_MAX_MARKDOWN_CHARS = 60000
_MAX_PLOTTED_SAMPLES = 50
# A plot of more runs than this shows only each run's median.
_MAX_RUNS_WITH_SAMPLES = 30

_SAFE_IN_BACKTICKS = re.compile(r"[\w .,:/=+%()'-]+")
# Punctuation, and an underscore at either end of a word, where it would start or end emphasis.
_MARKDOWN_SYNTAX = re.compile(r"[^\w ,/-]|(?<![^\W_])_|_(?![^\W_])")


class _Plot(NamedTuple):
    """The shapes of one row's plot in report.html, in percent of the plot's width and height."""

    band: tuple[float, float]  # (top, height) of the range that is within the threshold
    medians: list[tuple[float, float, float]]  # (left, right, y) of a line for each run
    dots: list[tuple[float, float, bool]]  # (x, y, whether it is the head's) for each sample


def render(format: str, comparison: Comparison) -> str:
    """Return the report in the named format."""
    renderers = {"text": _text, "markdown": _markdown, "json": _json, "html": _html}
    return renderers[format](comparison)


def render_error(format: str, message: str) -> str:
    """Return the report for a comparison that could not be made."""
    if format == "json":
        return json.dumps({"format": 1, "passed": False, "error": message}, indent=1) + "\n"
    if format == "html":
        return _fill_html_template(summary="Could not compare", error=_printable(message, 2000))
    if format == "markdown":
        return f"### Could not compare\n\n{_markdown_code(message)}\n"
    return f"error: {_printable(message)}\n"


def _printable(value: Any, max_chars: int = _MAX_VALUE_CHARS) -> str:
    """Return the value as one line of limited length, with no character that a terminal acts on."""
    text = value if isinstance(value, str) else json.dumps(value)
    escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:max_chars])
    return f"{escaped}..." if len(text) > max_chars else escaped


def _markdown_code(value: Any) -> str:
    """Return Markdown that shows the value and nothing else: no link, mention, tag or new table cell."""
    text = _printable(value)
    if _SAFE_IN_BACKTICKS.fullmatch(text):
        return f"`{text}`"
    escaped = _MARKDOWN_SYNTAX.sub(lambda match: f"&#{ord(match[0])};", text)
    return f"<code>{escaped}</code>"


def _summary(comparison: Comparison) -> str:
    counts = Counter(row.verdict for row in comparison.rows if not row.control)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in _VERDICT_ORDER if counts[verdict])
    return f"{'FAILED' if comparison.failed else 'Passed'}: {tally}"


def _failures_first(comparison: Comparison) -> list[Row]:
    return sorted(comparison.rows, key=lambda row: (not row.fails, _VERDICT_ORDER.index(row.verdict)))


def _cells(row: Row, escape: Callable[[Any], str] = _printable) -> list[str]:
    """Return the row's text under each of `_HEADINGS`."""
    verdict: str = row.verdict
    if row.control:
        verdict += " (control)"
    elif row.verdict in ("slower", "missing") and not row.fails:
        verdict += " (accepted)"
    elif row.verdict == "changed":
        verdict += " (information)"
    digits = 10 if row.exact else 4
    base = "" if row.base is None else f"{row.base:.{digits}g}"
    head = "" if row.head is None else f"{row.head:.{digits}g}"
    is_unchanged_counter = row.exact and not row.change
    change = "" if row.change is None or is_unchanged_counter else f"{row.change:+.1f}%"
    unit = escape(row.unit) if row.unit else ""
    return [verdict, escape(row.name), base, head, change, unit]


def _shown_notes(row: Row) -> list[str]:
    notes = row.notes[:_MAX_NOTES_PER_ROW]
    if len(row.notes) > _MAX_NOTES_PER_ROW:
        notes.append(f"and {len(row.notes) - _MAX_NOTES_PER_ROW} more")
    return notes


def _text(comparison: Comparison) -> str:
    """Return the report for a terminal."""
    rows = _failures_first(comparison)
    if len(rows) > _MAX_UNABRIDGED_ROWS:
        rows = [row for row in rows if not (row.exact and row.verdict == "same" and not row.change)]

    sides = f"{_printable(comparison.base)} -> {_printable(comparison.head)}"
    lines = [f"Comparing {_printable(comparison.suite)}: {sides}", ""]
    if rows:
        lines += _text_table(rows)
    if comparison.changes:
        lines += ["", "What else changed:"]
        for change in comparison.changes:
            lines.append(f"  {_printable(change.name)}: {_printable(change.base)} -> {_printable(change.head)}")
    lines.append("")
    lines += [f"Note: {_printable(note)}" for note in comparison.notes]
    lines.append(_summary(comparison))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)) + "\n"


def _text_table(rows: list[Row]) -> list[str]:
    """Return the lines of an aligned table, with each row's notes below it."""
    table = [_cells(row) for row in rows]
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(_HEADINGS, *table, strict=True)]

    def aligned(cells: Sequence[str]) -> str:
        padded = [
            cell.rjust(width) if heading in _NUMERIC_HEADINGS else cell.ljust(width)
            for heading, cell, width in zip(_HEADINGS, cells, widths, strict=True)
        ]
        return "  ".join(padded).rstrip()

    lines = [aligned(_HEADINGS)]
    for row, cells in zip(rows, table, strict=True):
        lines.append(aligned(cells))
        lines += [f"    - {_printable(note)}" for note in _shown_notes(row)]
    return lines


def _markdown(comparison: Comparison) -> str:
    """Return a report that fits in a GitHub comment. The metrics that moved get half of the room."""
    quarter = _MAX_MARKDOWN_CHARS // 4
    rows = _failures_first(comparison)
    moved_rows = [row for row in rows if row.verdict != "same"]
    same_rows = [row for row in rows if row.verdict == "same"]

    sides = f"{_markdown_code(comparison.base)} → {_markdown_code(comparison.head)}"
    sections = [f"### {_summary(comparison)}", f"{_markdown_code(comparison.suite)}: {sides}"]
    sections += [f"> {_markdown_code(note)}" for note in comparison.notes]
    if moved_rows:
        sections.append(_markdown_metrics(moved_rows, 2 * quarter))
    if comparison.changes:
        changes = [[_markdown_code(value) for value in change] for change in comparison.changes]
        sections.append(_markdown_table(("what else changed", "base", "head"), changes, quarter))
    if same_rows:
        table = _markdown_metrics(same_rows, quarter)
        sections.append(f"<details><summary>{len(same_rows)} the same</summary>\n\n{table}\n\n</details>")
    return "\n\n".join(sections) + "\n"


def _markdown_metrics(rows: list[Row], max_chars: int) -> str:
    table = []
    for row in rows:
        why = "<br>".join(_markdown_code(note) for note in _shown_notes(row))
        table.append([*_cells(row, _markdown_code), why])
    return _markdown_table((*_HEADINGS, "why"), table, max_chars)


def _markdown_table(headings: tuple[str, ...], rows: list[list[str]], max_chars: int) -> str:
    """Return a table with as many of the rows as fit in `max_chars`."""
    separator = ["---"] * len(headings)
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, separator, *rows)]
    num_chars = 0
    for index, line in enumerate(lines):
        num_chars += len(line) + 1
        if num_chars > max_chars:
            return "\n".join(lines[:index]) + f"\n\nAnd {len(lines) - index} more; the HTML report has them all."
    return "\n".join(lines)


def _json(comparison: Comparison) -> str:
    document = {
        "format": 1,
        "passed": not comparison.failed,
        "suite": comparison.suite,
        "base": comparison.base,
        "head": comparison.head,
        "notes": comparison.notes,
        "metrics": [asdict(row) | {"fails": row.fails} for row in _failures_first(comparison)],
        "changes": [change._asdict() for change in comparison.changes],
    }
    return json.dumps(document, indent=1) + "\n"


def _html(comparison: Comparison) -> str:
    rows = []
    for row in _failures_first(comparison):
        notes = [_printable(note) for note in _shown_notes(row)]
        rows.append({"row": row, "cells": _cells(row), "notes": notes, "plot": _plot(row)})
    changes = [[_printable(value) for value in change] for change in comparison.changes]
    return _fill_html_template(
        summary=_summary(comparison), comparison=comparison, headings=_HEADINGS, rows=rows, changes=changes
    )


def _fill_html_template(**variables: Any) -> str:
    import jinja2

    template = (files("tritium") / "perf" / "compare" / "report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(printable=_printable, **variables)


def _plot(row: Row) -> _Plot | None:
    """Lay out each run's samples and median, oldest on the left. Return None if there is nothing to show."""
    if row.base is None or row.head is None or (row.exact and row.verdict == "same"):
        return None
    runs = [run[:_MAX_PLOTTED_SAMPLES] for run in row.runs] or [[row.base], [row.head]]
    band_low, band_high = sorted([row.base * (1 - row.threshold / 100), row.base * (1 + row.threshold / 100)])
    lowest = min(band_low, *map(min, runs))
    highest = max(band_high, *map(max, runs))

    def y_of(value: float) -> float:
        return round(88 - 76 * (value - lowest) / ((highest - lowest) or 1), 1)

    def x_of(position: float) -> float:
        """Run i has the positions from i to i + 1."""
        return round(100 * position / len(runs), 2)

    band = (y_of(band_high), max(y_of(band_low) - y_of(band_high), 1))
    dot_spread = 0.5 if len(runs) == 2 else 0  # only two runs leave room to put their samples side by side
    medians = []
    dots = []
    for run_index, run in enumerate(runs):
        medians.append((x_of(run_index + 0.1), x_of(run_index + 0.9), y_of(median(run))))
        is_head = run_index == len(runs) - 1
        plotted = run if len(runs) <= _MAX_RUNS_WITH_SAMPLES else [median(run)]
        for sample_index, value in enumerate(plotted):
            offset = dot_spread * ((sample_index + 0.5) / len(run) - 0.5)
            dots.append((x_of(run_index + 0.5 + offset), y_of(value), is_head))
    return _Plot(band, medians, dots)
