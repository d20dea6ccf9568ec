"""A comparison as text, Markdown, JSON or a page. Whatever came from a result file stays text in each."""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from importlib.resources import files
from statistics import median
from typing import Any, get_args

from tritium.perf.compare.verdicts import Comparison, Row, Verdict

_ORDER = get_args(Verdict)
_HEADINGS = ("verdict", "metric", "base", "head", "change", "unit")
_SHOWN_NOTES = 8
_LONGEST_TEXT = 300
# GitHub cuts a comment at 65,536 characters.
_MARKDOWN_CHARACTERS = 60000
_PLOTTED_SAMPLES = 50


def render(format: str, comparison: Comparison) -> str:
    return {"text": _text, "markdown": _markdown, "json": _json, "html": _html}[format](comparison)


def render_error(format: str, message: str) -> str:
    """A report for a comparison that could not be made."""
    if format == "json":
        return json.dumps({"format": 1, "passed": False, "error": message}, indent=1) + "\n"
    if format == "html":
        return _page(summary="Could not compare", error=_plain(message, 2000))
    return f"### Could not compare\n\n{_code(message)}\n" if format == "markdown" else f"error: {_plain(message)}\n"


def _plain(value: Any, most: int = _LONGEST_TEXT) -> str:
    """On one line, with nothing that a terminal acts on."""
    text = value if isinstance(value, str) else json.dumps(value)
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:most])
    return shown + "..." * (len(text) > most)


def _code(value: Any) -> str:
    """Markdown that shows the value and nothing else: no link, mention, tag or new table cell."""
    if re.fullmatch(r"[\w .,:/=+%()'-]+", text := _plain(value)):
        return f"`{text}`"
    return "<code>" + re.sub(r"[^\w ,/-]|(?<![^\W_])_|_(?![^\W_])", lambda char: f"&#{ord(char[0])};", text) + "</code>"


def _summary(comparison: Comparison) -> str:
    counts = Counter(row.verdict for row in comparison.rows if not row.control)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in _ORDER if counts[verdict])
    return f"{'FAILED' if comparison.failed else 'Passed'}: {tally}"


def _ordered(comparison: Comparison) -> list[Row]:
    return sorted(comparison.rows, key=lambda row: (not row.fails, _ORDER.index(row.verdict)))


def _cells(row: Row, quote: Callable[[Any], str] = _plain) -> list[str]:
    excused = row.verdict in ("slower", "missing") and not row.fails
    verdict = row.verdict + (" (control)" if row.control else " (accepted)" if excused else "")
    base, head = ("" if each is None else f"{each:.{10 if row.exact else 4}g}" for each in (row.base, row.head))
    change = "" if row.change is None or (row.exact and not row.change) else f"{row.change:+.1f}%"
    return [verdict, quote(row.name), base, head, change, quote(row.unit) if row.unit else ""]


def _notes(row: Row) -> list[str]:
    rest = len(row.notes) - _SHOWN_NOTES
    return [*row.notes[:_SHOWN_NOTES], *([f"and {rest} more"] if rest > 0 else [])]


def _text(comparison: Comparison) -> str:
    rows = _ordered(comparison)
    # Counters that have not moved are many, and say nothing.
    rows = [row for row in rows if row.verdict != "same" or not row.exact or len(rows) <= 40]
    table = [list(_HEADINGS), *map(_cells, rows)]
    widths = [min(max(map(len, column)), 72) for column in zip(*table, strict=True)]
    lines = [f"Comparing {_plain(comparison.suite)}: {_plain(comparison.base)} -> {_plain(comparison.head)}", ""]
    for row, cells in zip([None, *rows], table, strict=True) if rows else ():
        padded = ((str.rjust if 2 <= i <= 4 else str.ljust)(cell, widths[i]) for i, cell in enumerate(cells))
        lines += ["  ".join(padded).rstrip(), *(f"    - {_plain(note)}" for note in (_notes(row) if row else ()))]
    if comparison.changes:
        lines += ["", "What else changed:"]
        lines += [f"  {_plain(name)}: {_plain(old)} -> {_plain(new)}" for name, old, new in comparison.changes]
    lines += ["", *(f"Note: {_plain(note)}" for note in comparison.notes), _summary(comparison)]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)) + "\n"


def _markdown(comparison: Comparison) -> str:
    def table(headings: tuple[str, ...], rows: list[list[str]], room: int) -> str:
        lines = [f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows)]
        for count, line in enumerate(lines):
            if (room := room - len(line) - 1) < 0:
                return "\n".join(lines[:count]) + f"\n\nAnd {len(lines) - count} more; the HTML report has them all."
        return "\n".join(lines)

    def metrics(rows: list[Row], room: int) -> str:
        cells = [[*_cells(row, _code), "<br>".join(map(_code, _notes(row)))] for row in rows]
        return table((*_HEADINGS, "why"), cells, room)

    rows, room = _ordered(comparison), _MARKDOWN_CHARACTERS // 4
    parts = [
        f"### {_summary(comparison)}",
        f"{_code(comparison.suite)}: {_code(comparison.base)} → {_code(comparison.head)}",
    ]
    parts += [f"> {_code(note)}" for note in comparison.notes]
    if moved := [row for row in rows if row.verdict != "same"]:
        parts.append(metrics(moved, 2 * room))
    if comparison.changes:
        parts.append(
            table(("what else changed", "base", "head"), [[*map(_code, each)] for each in comparison.changes], room)
        )
    if same := [row for row in rows if row.verdict == "same"]:
        parts.append(f"<details><summary>{len(same)} the same</summary>\n\n{metrics(same, room)}\n\n</details>")
    return "\n\n".join(parts) + "\n"


def _json(comparison: Comparison) -> str:
    document = {
        "format": 1,
        "passed": not comparison.failed,
        **{name: getattr(comparison, name) for name in ("suite", "base", "head", "notes")},
        "metrics": [asdict(row) | {"fails": row.fails} for row in _ordered(comparison)],
        "changes": [dict(zip(("name", "base", "head"), each, strict=True)) for each in comparison.changes],
    }
    return json.dumps(document, indent=1) + "\n"


def _html(comparison: Comparison) -> str:
    rows = [
        {"row": row, "cells": _cells(row), "notes": [*map(_plain, _notes(row))], "plot": _plot(row)}
        for row in _ordered(comparison)
    ]
    changes = [[*map(_plain, each)] for each in comparison.changes]
    return _page(summary=_summary(comparison), comparison=comparison, headings=_HEADINGS, rows=rows, changes=changes)


def _page(**facts: Any) -> str:
    import jinja2

    template = (files("tritium") / "perf" / "compare" / "report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(plain=_plain, **facts)


def _plot(row: Row) -> dict[str, Any] | None:
    """Each result's samples and median, from left to right, in percent of the plot's width and height."""
    if row.base is None or row.head is None or (row.exact and row.verdict == "same"):
        return None
    runs = [run[:_PLOTTED_SAMPLES] for run in row.runs] or [[row.base], [row.head]]
    band = sorted(row.base * (1 + side * row.threshold / 100) for side in (-1, 1))
    low, high = min(*band, *map(min, runs)), max(*band, *map(max, runs))

    def height(value: float) -> float:
        return round(88 - 76 * (value - low) / ((high - low) or 1), 1)

    def across(place: float) -> float:
        return round(100 * place / len(runs), 2)

    spread = 0.5 if len(runs) == 2 else 0
    return {
        "band": (height(band[1]), max(height(band[0]) - height(band[1]), 1)),
        "medians": [(across(i + 0.1), across(i + 0.9), height(median(run))) for i, run in enumerate(runs)],
        "dots": [
            (across(i + 0.5 + spread * ((j + 0.5) / len(run) - 0.5)), height(value), i == len(runs) - 1)
            for i, run in enumerate(runs)
            for j, value in enumerate(run if len(runs) <= 30 else [median(run)])
        ],
    }
