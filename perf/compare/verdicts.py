"""A verdict for each metric."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from statistics import median
from typing import Any, Literal, NamedTuple

from scipy import stats

from tritium.perf.compare.history import along
from tritium.perf.compare.matching import differences
from tritium.perf.compare.shifts import FALSE_ALARMS, Shift, badness, between, has_logarithms
from tritium.perf.results import Metric, Results

DEFAULT_THRESHOLD = 5.0
# A slower machine explains no change in these.
_SIZES = re.compile(r"[KMGT]?i?B|bytes?|tokens|requests", re.IGNORECASE)
Verdict = Literal["slower", "missing", "faster", "inconclusive", "new", "same"]


class Rules(NamedTuple):
    thresholds: Sequence[tuple[str | None, float]] = ()  # (glob, percent); the last that matches wins
    accepted: Sequence[str] = ()

    def threshold(self, metric: Metric) -> float:
        """In percent. A bare number is for noisy metrics; an exact one only gets leeway by name."""
        named = [percent for glob, percent in self.thresholds if glob is not None and matches(metric.name, glob)]
        bare = [percent for glob, percent in self.thresholds if glob is None]
        return [0.0, *named][-1] if metric.exact else [DEFAULT_THRESHOLD, *bare, *named][-1]


def matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


@dataclass
class Row:
    name: str
    unit: str
    better: str
    exact: bool
    control: bool
    threshold: float
    verdict: Verdict = "same"
    accepted: bool = False
    base: float | None = None
    head: float | None = None
    # These three are in percent of the base.
    change: float | None = None
    interval: tuple[float, float] | None = None
    detectable: float | None = None
    p_value: float | None = None  # of being slower, after the correction
    began: str | None = None
    notes: list[str] = field(default_factory=list)
    runs: list[Sequence[float]] = field(default_factory=list)  # the samples of each result, the head's last

    @property
    def fails(self) -> bool:
        return self.verdict in ("slower", "missing") and not self.accepted and not self.control


@dataclass
class Comparison:
    suite: str
    base: str
    head: str
    rows: list[Row]
    changes: list[tuple[str, Any, Any]]  # what else differs: (name, base, head)
    notes: list[str]

    @property
    def failed(self) -> bool:
        return any(row.fails for row in self.rows)


def compare(past: Sequence[Results], head: Results, rules: Rules, paired: bool = False) -> Comparison:
    """`past` is oldest first. Exact counters, and which metrics must exist, go by the last of them."""
    base, now = past[-1], {metric.name: metric for metric in head.metrics}
    earlier = [{metric.name: metric for metric in each.metrics} for each in past]
    rows, noisy = [], []
    for name, metric in (earlier[-1] | now).items():
        row = Row(name, metric.unit, metric.better, metric.exact, metric.control, rules.threshold(metric))
        row.accepted = any(matches(name, glob) for glob in rules.accepted)
        rows.append(row)
        if name not in now:
            row.verdict, row.base = "missing", median(metric.samples)
        elif name not in earlier[-1]:
            row.verdict, row.head = "new", median(metric.samples)
        elif _kind(before := earlier[-1][name]) != _kind(metric):
            row.verdict, row.control = "missing", before.control
            row.notes.append("its unit, direction, `exact` or `control` differs, so this is another metric")
        elif metric.exact:
            _judge_exact(row, before, metric)
        else:
            having = [i for i, each in enumerate(earlier) if name in each and _kind(each[name]) == _kind(metric)]
            row.runs = [*(earlier[i][name].samples for i in having), metric.samples]
            if shift := _measure(row, [*(past[i] for i in having), head], paired):
                noisy.append((row, shift))
    notes = _judge_noisy(noisy)
    if any(row.exact and row.verdict == "faster" for row in rows) and not any(row.fails for row in rows):
        notes.append("Some counters have improved. Record a new baseline to hold them there.")
    globs = [*rules.accepted, *(glob for glob, _ in rules.thresholds if glob is not None)]
    notes += [f"{glob!r} matches no metric." for glob in globs if not any(matches(row.name, glob) for row in rows)]
    label = _label(base) if len(past) == 1 else f"{len(past)} results up to {_label(base)}"
    return Comparison(head.suite, label, _label(head), rows, differences(base, head), notes)


def _kind(metric: Metric) -> tuple[Any, ...]:
    return metric.unit, metric.better, metric.exact, metric.control


def _label(results: Results) -> str:
    return f"{results.label} ({results.commit[:12]})" if results.commit else results.label


def _judge_exact(row: Row, base: Metric, head: Metric) -> None:
    worst, sign = (max, 1) if row.better == "lower" else (min, -1)
    row.base, row.head = before, after = worst(base.samples), worst(head.samples)
    row.change = 100 * (after - before) / abs(before) if before else None if after else 0.0
    if abs(after - before) > abs(before) * row.threshold / 100:
        row.verdict = "slower" if sign * (after - before) > 0 else "faster"
        moves = {part: (base.parts.get(part, 0), head.parts.get(part, 0)) for part in {**base.parts, **head.parts}}
        ordered = sorted(moves.items(), key=lambda each: -abs(each[1][1] - each[1][0]))
        row.notes += [f"{part}: {old:.10g} -> {new:.10g}" for part, (old, new) in ordered if old != new]


def _measure(row: Row, results: Sequence[Results], paired: bool) -> Shift | None:
    scaled = badness(row.runs, row.better)
    shift = between(scaled[0], scaled[1], paired) if len(scaled) == 2 else along(scaled)
    if shift is None:
        row.base, row.head = map(median, row.runs)
        row.verdict, row.change = "inconclusive", _percent(row, scaled[1].mean() - scaled[0].mean())
        row.notes.append("with one sample, no change is large enough to be told from noise; repeat the run")
        return None
    row.base = median(each for run in row.runs[shift.since : shift.began] for each in run)
    low, high = sorted(_percent(row, shift.size + side * shift.margin()) for side in (-1, 1))
    row.head, row.change, row.interval = median(row.runs[-1]), _percent(row, shift.size), (low, high)
    row.began = _label(results[shift.began]) if len(scaled) > 2 else None
    return shift


def _percent(row: Row, size: float) -> float:
    size = size if row.better == "lower" else -size
    return 100 * (math.expm1(min(size, 50)) if has_logarithms(row.runs) else float(size))


def _judge_noisy(measured: list[tuple[Row, Shift]]) -> list[str]:
    """A change counts if it is significant after Benjamini and Hochberg's correction, and past the threshold."""
    if not measured:
        return []
    worse, better = (stats.false_discovery_control([s.chance(sign) for _, s in measured]) for sign in (1, -1))
    for (row, shift), p_worse, p_better in zip(measured, worse, better, strict=True):
        assert row.change is not None and row.interval
        row.p_value = float(p_worse)
        if min(p_worse, p_better) < FALSE_ALARMS and abs(row.change) > row.threshold:
            row.verdict = "slower" if shift.size > 0 else "faster"
            row.notes += [f"it began at {row.began}"] if row.began else []
            continue
        row.began = None
        if max(map(abs, row.interval)) > row.threshold + 1e-4:
            _inconclusive(row, max(abs(_percent(row, shift.detectable(len(measured)))), row.threshold))

    # If what does not depend on the code got slower too, that much is the machine's doing.
    machine = max((shift.size for row, shift in measured if row.control and row.verdict == "slower"), default=0)
    if not machine:
        return []
    for row, shift in measured:
        least = machine + shift.margin() + math.log1p(row.threshold / 100)
        if row.fails and shift.size <= least and not _SIZES.fullmatch(row.unit):
            _inconclusive(row, abs(_percent(row, least)))
    return [
        f"The machine itself was up to {math.exp(min(machine, 50)):.3g} times as slow; only losses beyond that count."
    ]


def _inconclusive(row: Row, detectable: float) -> None:
    row.verdict, row.detectable = "inconclusive", detectable
    tenfold = 900 if row.better == "lower" else 90
    least = f"{detectable:.3g}%" if detectable < tenfold else "more than tenfold; it needs more repeats"
    row.notes.append(f"the smallest change it could have seen is {least}")
