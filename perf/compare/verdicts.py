"""Gives each metric a verdict. An exact counter is compared directly, and a noisy metric by a statistical test."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from statistics import median
from typing import Literal, NamedTuple

from scipy import stats

from tritium.perf.compare.conventions import Convention, convention_for
from tritium.perf.compare.coverage import covers
from tritium.perf.compare.history import shift_in_history
from tritium.perf.compare.matching import Difference, differences
from tritium.perf.compare.shifts import (
    BETTER,
    FALSE_ALARM_RATE,
    WORSE,
    Shift,
    all_positive,
    shift_between,
    to_shift_scale,
)
from tritium.perf.results import Metric, Results

DEFAULT_THRESHOLD = 5.0  # percent
# A slower machine explains no change in a metric with one of these units.
_SIZE_UNITS = re.compile(r"[KMGT]?i?B|bytes?|tokens|requests", re.IGNORECASE)
# A shift is a logarithm. It is capped here, so that its exponential cannot overflow.
_MAX_SHIFT = 50

# In the order of a report. "changed" is for a metric that is only information.
Verdict = Literal["slower", "missing", "faster", "inconclusive", "changed", "new", "same"]


class Rules(NamedTuple):
    """The user's `--threshold` and `--accept` flags."""

    thresholds: Sequence[tuple[str | None, float]] = ()  # (glob, percent); None stands for all noisy metrics
    accepted: Sequence[str] = ()  # globs of the metrics that may be slower or missing

    def convention(self, suite: str, metric: Metric) -> Convention:
        """Return how a metric is judged. The last glob that matches it sets the change that counts."""
        if metric.exact:
            convention = convention_for(suite, metric.name)
        else:
            for_all = [percent for glob, percent in self.thresholds if glob is None]
            convention = Convention(for_all[-1] if for_all else DEFAULT_THRESHOLD)
        by_name = [percent for glob, percent in self.thresholds if glob is not None and matches(metric.name, glob)]
        return convention._replace(percent=by_name[-1], units=0) if by_name else convention


def matches(name: str, glob: str) -> bool:
    """Return whether a metric's name matches. A name matches itself even if it has brackets."""
    return name == glob or fnmatchcase(name, glob)


@dataclass
class Row:
    """The comparison of one metric. The JSON report has these fields under these names."""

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
    # The next three are in percent of the base.
    change: float | None = None
    interval: tuple[float, float] | None = None  # the change's 90% confidence interval
    detectable: float | None = None  # if inconclusive, the smallest change that would have been found
    p_value: float | None = None  # of being slower, corrected for the number of metrics
    began: str | None = None  # in a history, the first result that has the change
    notes: list[str] = field(default_factory=list)
    runs: list[Sequence[float]] = field(default_factory=list)  # the samples of each result, the head's last

    @property
    def fails(self) -> bool:
        """Whether this metric makes the comparison fail."""
        return self.verdict in ("slower", "missing") and not self.accepted and not self.control


@dataclass
class Comparison:
    """Everything that a report shows. `base` and `head` are the labels of the two sides."""

    suite: str
    base: str
    head: str
    rows: list[Row]
    changes: list[Difference]  # what differs besides the metrics
    notes: list[str]

    @property
    def failed(self) -> bool:
        return any(row.fails for row in self.rows)


def compare(past: Sequence[Results], head: Results, rules: Rules, paired: bool = False) -> Comparison:
    """Compare `head` with `past`, which is oldest first.

    The last past result is the base: it decides which metrics must exist. `paired` says that the two sides' samples
    were taken in alternating rounds.
    """
    base = past[-1]
    past_metrics = [_by_name(results) for results in past]
    base_metrics, num_skipped = _expected_metrics(past, head)
    head_metrics = _by_name(head)

    rows = []
    noisy_rows = []
    for name, metric in (base_metrics | head_metrics).items():
        convention = rules.convention(head.suite, metric)
        row = Row(name, metric.unit, metric.better, metric.exact, metric.control, convention.percent)
        row.accepted = any(matches(name, glob) for glob in rules.accepted)
        rows.append(row)
        if name not in head_metrics:
            row.verdict = "changed" if convention.is_information else "missing"
            row.base = median(metric.samples)
        elif name not in base_metrics:
            row.verdict = "new"
            row.head = median(metric.samples)
        elif not _is_same_kind(base_metrics[name], metric):
            row.verdict = "missing"
            row.control = base_metrics[name].control
            row.notes.append("its unit, direction, `exact` or `control` differs, so this is another metric")
        elif metric.exact:
            earlier = [metrics[name] for metrics in past_metrics if name in metrics]
            earlier = [past_metric for past_metric in earlier if _is_same_kind(past_metric, metric)]
            _judge_exact(row, _reference(earlier, convention), metric, convention)
        else:
            labels = []
            for results, metrics in zip([*past, head], [*past_metrics, head_metrics], strict=True):
                if name in metrics and _is_same_kind(metrics[name], metric):
                    row.runs.append(metrics[name].samples)
                    labels.append(_label(results))
            if shift := _measure_shift(row, labels, paired):
                noisy_rows.append((row, shift))

    _judge_noisy(noisy_rows)
    notes = _discount_slower_machine(noisy_rows) + _advice(rows, rules)
    if num_skipped:
        notes.append(f"{num_skipped} of the base's metrics are outside the head's --filter, and were not compared.")
    if num_unfiltered := sum(row.verdict == "new" and not covers(base, row.name, head) for row in rows):
        notes.append(f"{num_unfiltered} of the head's metrics are outside the base's --filter, and were not compared.")
    base_label = _label(base) if len(past) == 1 else f"{len(past)} results up to {_label(base)}"
    return Comparison(head.suite, base_label, _label(head), rows, differences(base, head), notes)


def _by_name(results: Results) -> dict[str, Metric]:
    return {metric.name: metric for metric in results.metrics}


def _expected_metrics(past: Sequence[Results], head: Results) -> tuple[dict[str, Metric], int]:
    """Return the past's metrics that the head should have, by name, and the number that its filter leaves out.

    They are the last result's, and those of earlier results that the filters of all later ones left out.
    """
    latest: dict[str, tuple[Metric, Results]] = {}
    for results in past:
        latest = {name: entry for name, entry in latest.items() if not covers(results, name, entry[1])}
        latest |= {metric.name: (metric, results) for metric in results.metrics}
    head_names = {metric.name for metric in head.metrics}
    expected = {}
    for name, (metric, results) in latest.items():
        if name in head_names or covers(head, name, results):
            expected[name] = metric
    return expected, len(latest) - len(expected)


def _is_same_kind(a: Metric, b: Metric) -> bool:
    return (a.unit, a.better, a.exact, a.control) == (b.unit, b.better, b.exact, b.control)


def _label(results: Results) -> str:
    return f"{results.label} ({results.commit[:12]})" if results.commit else results.label


def _advice(rows: list[Row], rules: Rules) -> list[str]:
    """Return notes about a baseline that is out of date, and about globs that match nothing."""
    notes = []
    counters_improved = any(row.exact and row.verdict == "faster" for row in rows)
    if counters_improved and not any(row.fails for row in rows):
        notes.append("Some counters have improved. Record a new baseline to hold them there.")
    threshold_globs = [glob for glob, _ in rules.thresholds if glob is not None]
    for glob in (*rules.accepted, *threshold_globs):
        if not any(matches(row.name, glob) for row in rows):
            notes.append(f"{glob!r} matches no metric.")
    return notes


def _worst_sample(metric: Metric) -> float:
    return max(metric.samples) if metric.better == "lower" else min(metric.samples)


def _has_moved(base: Metric, head: Metric, convention: Convention) -> bool:
    """Return whether an exact metric has changed by more than its leeway."""
    before = _worst_sample(base)
    leeway = max(abs(before) * convention.percent / 100, convention.units)
    return abs(_worst_sample(head) - before) > leeway


def _reference(history: Sequence[Metric], convention: Convention) -> Metric:
    """Return the past value of an exact metric that the head is held to: the last that moved by more than the leeway.

    If it were simply the last one, a series of small steps would never count.
    """
    reference = history[0]
    for metric in history[1:]:
        if _has_moved(reference, metric, convention) or _worst_sample(metric) == _worst_sample(reference):
            reference = metric
    return reference


def _judge_exact(row: Row, base: Metric, head: Metric, convention: Convention) -> None:
    """Fill in the row of an exact counter, from the worst sample of each side."""
    before = _worst_sample(base)
    after = _worst_sample(head)
    row.base = before
    row.head = after
    if before:
        row.change = 100 * (after - before) / abs(before)
    elif not after:
        row.change = 0.0
    if not _has_moved(base, head, convention):
        return
    has_risen = after > before
    is_information = convention.rise_is_information if has_risen else convention.fall_is_information
    if convention.harmless_up_to is not None and has_risen and after <= convention.harmless_up_to:
        is_information = True
    is_worse = has_risen == (row.better == "lower")
    if is_information:
        row.verdict = "changed"
    else:
        row.verdict = "slower" if is_worse else "faster"
    row.notes += _changed_parts(base, head)


def _changed_parts(base: Metric, head: Metric) -> list[str]:
    """Return a note for each part of a counter that has changed, the largest change first."""
    notes_and_sizes = []
    for part in {**base.parts, **head.parts}:
        before = base.parts.get(part, 0)
        after = head.parts.get(part, 0)
        if before != after:
            notes_and_sizes.append((f"{part}: {before:.10g} -> {after:.10g}", abs(after - before)))
    notes_and_sizes.sort(key=lambda note_and_size: -note_and_size[1])
    return [note for note, _ in notes_and_sizes]


def _measure_shift(row: Row, labels: Sequence[str], paired: bool) -> Shift | None:
    """Fill in the figures of a noisy metric from `row.runs`, whose results have these labels.

    Return its shift, or None if there are too few samples. The row is then inconclusive.
    """
    runs = to_shift_scale(row.runs, row.better)
    has_history = len(runs) > 2
    shift = shift_in_history(runs) if has_history else shift_between(runs[0], runs[1], paired)
    row.head = median(row.runs[-1])
    if shift is None:
        row.base = median(row.runs[0])
        row.change = _to_percent(row, runs[1].mean() - runs[0].mean())
        row.verdict = "inconclusive"
        row.notes.append("with one sample, no change is large enough to be told from noise; repeat the run")
        return None

    base_runs = row.runs[shift.base_start : shift.change_start]
    row.base = median(sample for run in base_runs for sample in run)
    row.change = _to_percent(row, shift.size)
    margin = shift.margin()
    low, high = sorted([_to_percent(row, shift.size - margin), _to_percent(row, shift.size + margin)])
    row.interval = (low, high)
    if has_history:
        row.began = labels[shift.change_start]
    return shift


def _to_percent(row: Row, shift_size: float) -> float:
    """Convert a shift, where positive is worse, to the change of the metric's own value in percent."""
    increase = shift_size if row.better == "lower" else -shift_size
    if all_positive(row.runs):
        return 100 * math.expm1(min(increase, _MAX_SHIFT))
    return 100 * float(increase)


def _judge_noisy(noisy_rows: list[tuple[Row, Shift]]) -> None:
    """Set the verdicts. A change counts if it is past the threshold and significant after Benjamini-Hochberg."""
    if not noisy_rows:
        return
    worse_p_values = stats.false_discovery_control([shift.p_value(WORSE) for _, shift in noisy_rows])
    better_p_values = stats.false_discovery_control([shift.p_value(BETTER) for _, shift in noisy_rows])
    for (row, shift), p_worse, p_better in zip(noisy_rows, worse_p_values, better_p_values, strict=True):
        assert row.change is not None and row.interval
        row.p_value = float(p_worse)
        is_significant = min(p_worse, p_better) < FALSE_ALARM_RATE
        if is_significant and abs(row.change) > row.threshold:
            row.verdict = "slower" if shift.size > 0 else "faster"
            if row.began:
                row.notes.append(f"it began at {row.began}")
            continue
        row.began = None
        could_exceed_threshold = max(map(abs, row.interval)) > row.threshold + 1e-4
        if could_exceed_threshold:
            detectable = abs(_to_percent(row, shift.detectable(len(noisy_rows))))
            _mark_inconclusive(row, max(detectable, row.threshold))


def _discount_slower_machine(noisy_rows: list[tuple[Row, Shift]]) -> list[str]:
    """Make the failures that a slower machine explains inconclusive, and return a note if it was slower.

    A control metric does not depend on the code. If one got slower, that much is the machine's doing.
    """
    control_shifts = [shift.size for row, shift in noisy_rows if row.control and row.verdict == "slower"]
    machine_shift = max(control_shifts, default=0)
    if not machine_shift:
        return []
    for row, shift in noisy_rows:
        explained_shift = machine_shift + shift.margin() + math.log1p(row.threshold / 100)
        if row.fails and shift.size <= explained_shift and not _SIZE_UNITS.fullmatch(row.unit):
            _mark_inconclusive(row, abs(_to_percent(row, explained_shift)))
    slowdown = math.exp(min(machine_shift, _MAX_SHIFT))
    return [f"The machine itself was up to {slowdown:.3g} times as slow; only losses beyond that count."]


def _mark_inconclusive(row: Row, detectable_percent: float) -> None:
    row.verdict = "inconclusive"
    row.detectable = detectable_percent
    tenfold_percent = 900 if row.better == "lower" else 90
    if detectable_percent < tenfold_percent:
        smallest = f"{detectable_percent:.3g}%"
    else:
        smallest = "more than tenfold; it needs more repeats"
    row.notes.append(f"the smallest change it could have seen is {smallest}")
