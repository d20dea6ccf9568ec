"""`tritium compare`: finds regressions between two result files or two git revisions."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tritium import values
from tritium.cli.bench import EXACT_SUITES, SUITES, Filter, Workloads, suite_of
from tritium.cli.flags import with_engine_options
from tritium.cli.progress import log
from tritium.engine.config.option_fields import check_options
from tritium.engine.config.options import Options
from tritium.errors import InputError, unknown_name
from tritium.files import check_not_an_input, check_replaceable, check_writable, has_content, write_whole
from tritium.perf.filters import EVERYTHING
from tritium.perf.results import read_results

if TYPE_CHECKING:
    from tritium.perf.compare.verdicts import Comparison, Rules

_FORMATS = {"text": ".txt", "markdown": ".md", "json": ".json", "html": ".html"}
# How a report begins in each format, also one that says why nothing could be compared.
_REPORT_OPENINGS = (
    rb"Comparing [^\n]*: [^\n]* -> |error: [^\n]*\n\Z",
    rb"### (Passed: |FAILED: |Could not compare)",
    rb'\{\s*"format": \d+,\s*"passed": \w+,\s*"(suite|error)"',
    rb"<!doctype html>.*<title>(Passed: |FAILED: |Could not compare)",
)
_ROUNDS = 12
_BISECT_SKIP = 125  # the exit status at which `git bisect run` skips a revision


@with_engine_options
def compare(
    base: Annotated[str, typer.Argument(help="A result file, a folder of past results, or a git revision.")],
    head: Annotated[str, typer.Argument(help="A result file, a git revision, or . for the working tree.")],
    suite: Annotated[
        str | None, typer.Option(help="What revisions run: counters (default), predicted, engine or kernels.")
    ] = None,
    threshold: Annotated[
        list[str] | None,
        typer.Option(help="The change that counts; 5 by default. May be repeated.", metavar="[GLOB=]PCT"),
    ] = None,
    accept: Annotated[
        list[str] | None, typer.Option(help="Metrics that may be slower or missing; may be repeated.", metavar="GLOB")
    ] = None,
    format: Annotated[
        str | None, typer.Option(help="Default: by the output's suffix, or text.", metavar="|".join(_FORMATS))
    ] = None,
    output: Annotated[list[Path] | None, typer.Option(help="A file for the report; may be repeated.")] = None,
    repeats: Annotated[int | None, typer.Option(help=f"Timed runs of each revision; {_ROUNDS} by default.")] = None,
    workload: Workloads = None,
    filter: Filter = None,
    *,
    options: dict[str, Any],
) -> None:
    """Say which metrics got slower, and why. Revisions are benchmarked with the options given."""
    if format not in (None, *_FORMATS):
        raise unknown_name("format", format, _FORMATS)
    workloads = workload or []
    globs = filter or []
    format_of_suffix = {suffix: name for name, suffix in _FORMATS.items()}
    reports = {path: format or format_of_suffix.get(path.suffix.lower(), "text") for path in output or ()}
    for path in reports:
        _check_report_path(path, base, head, workloads)
    thresholds = [_parse_threshold(text) for text in threshold or ()]

    from tritium.perf.compare.report import render, render_error
    from tritium.perf.compare.revisions import BrokenHead
    from tritium.perf.compare.verdicts import Rules

    rules = Rules(thresholds, accept or ())
    try:
        if _are_revisions(base, head):
            comparison = _compare_revisions(base, head, rules, suite or "counters", repeats, workloads, globs, options)
        elif options or repeats or workloads or set(globs) - {EVERYTHING}:
            raise InputError("options for running a benchmark are for git revisions; these results exist already")
        else:
            comparison = _compare_files(Path(base), Path(head), rules, suite)
    except (InputError, BrokenHead) as error:
        for path, report_format in reports.items():
            write_whole(path, render_error(report_format, str(error)))
        if isinstance(error, InputError):
            raise
        log(f"error: {error}")
        raise typer.Exit(_BISECT_SKIP) from None

    for path, report_format in reports.items():
        write_whole(path, render(report_format, comparison))
    printed_format = format if format and not reports else "text"
    print(render(printed_format, comparison), end="")
    raise typer.Exit(1 if comparison.failed else 0)


def _check_report_path(path: Path, base: str, head: str, workloads: list[str]) -> None:
    """Refuse a report that would destroy anything but an earlier report, or be taken for a result later."""
    check_writable(path)
    check_not_an_input(path, [base, head, *workloads])
    if has_content(path) and suite_of(path):
        raise InputError(f"--output would overwrite the results in {path}")
    if path.suffix == ".json" and os.path.isdir(base) and path.parent.samefile(base):
        raise InputError(f"a report in {base} would be taken for one of its results")
    check_replaceable(path, "a report of `compare`", b"|".join(_REPORT_OPENINGS))


def _parse_threshold(text: str) -> tuple[str | None, float]:
    """Return the glob of a `--threshold`, or None if it is for all metrics, and its percentage."""
    glob, equals_sign, percent_text = text.rpartition("=")
    try:
        percent = float(percent_text.removesuffix("%"))
    except ValueError:
        raise InputError(f"--threshold must be a percentage or GLOB=percentage, got {text!r}") from None
    return glob if equals_sign else None, values.number("--threshold", percent, 0, 1e6)


def _are_revisions(base: str, head: str) -> bool:
    """Return whether the arguments name git revisions, and not results.

    A branch may share its name with a folder, so the head decides: a folder of results is only compared with a file.
    """
    from tritium.perf.compare.revisions import WORKING_TREE, commit_of

    if os.path.exists(head) and not os.path.isdir(head):
        if not os.path.exists(base):
            raise InputError(f"there is no file or folder {base!r}; a result file is only compared with others")
        return False
    if os.path.isfile(base):
        raise InputError(f"there is no file {head!r}; a result file is only compared with others")
    names = [base] if head == WORKING_TREE else [head, base]
    for name in names:
        if not commit_of(name):
            raise InputError(f"{name!r} is neither a result file nor a git revision here (is the clone shallow?)")
    return True


def _compare_files(base: Path, head: Path, rules: "Rules", suite: str | None) -> "Comparison":
    """Compare a result file with another, or with a folder of past results."""
    from tritium.perf.compare import matching, verdicts

    head_results = read_results(head)
    if suite not in (None, head_results.suite):
        raise InputError(f"{head} is of suite {head_results.suite[:80]!r}, not {suite!r}")
    notes: list[str] = []
    if base.is_dir():
        past_results, notes = matching.read_history(base, head_results)
    else:
        past_results = [read_results(base)]
        matching.check_comparable(past_results[0], head_results)
    comparison = verdicts.compare(past_results, head_results, rules)
    comparison.notes += notes
    return comparison


def _compare_revisions(
    base: str,
    head: str,
    rules: "Rules",
    suite: str,
    repeats: int | None,
    workloads: list[str],
    globs: list[str],
    options: dict[str, Any],
) -> "Comparison":
    """Benchmark two revisions in alternating rounds, and compare the pairs of runs."""
    from tritium.perf.compare import matching, revisions, verdicts

    if suite not in SUITES:
        raise unknown_name("suite", suite, SUITES)
    if suite in EXACT_SUITES:
        num_rounds = 1
    else:
        num_rounds = values.integer("repeats", _ROUNDS if repeats is None else repeats, 2, 10000)
    checked_options = check_options(options, Options)
    base_results, head_results = revisions.run_revisions(
        (base, head), suite, num_rounds, workloads, globs, checked_options, log
    )
    matching.check_comparable(base_results, head_results)
    return verdicts.compare([base_results], head_results, rules, paired=True)
