"""`tritium compare`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tritium import values
from tritium.cli.bench import SUITES, Filter, Workloads, suite_of
from tritium.cli.flags import with_engine_options
from tritium.cli.progress import log
from tritium.engine.config.option_fields import check_options
from tritium.engine.config.options import Options
from tritium.errors import InputError, unknown_name
from tritium.files import check_not_an_input, check_replaceable, check_writable, has_content, write_whole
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
_BISECT_SKIP = 125


@with_engine_options
def compare(
    base: Annotated[str, typer.Argument(help="A result file, a folder of past results, or a git revision.")],
    head: Annotated[str, typer.Argument(help="A result file, a git revision, or . for the working tree.")],
    suite: Annotated[
        str | None, typer.Option(help="What revisions run: counters (default), engine or kernels.")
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
    filter: Filter = "*",
    *,
    options: dict[str, Any],
) -> None:
    """Say which metrics got slower, and why. Revisions are benchmarked with the options given."""
    if format not in (None, *_FORMATS):
        raise unknown_name("format", format, _FORMATS)
    by_suffix = {suffix: name for name, suffix in _FORMATS.items()}
    reports = {path: format or by_suffix.get(path.suffix.lower(), "text") for path in output or ()}
    for path in reports:
        check_writable(path)
        check_not_an_input(path, [base, head, *(workload or ())])
        if has_content(path) and suite_of(path):
            raise InputError(f"--output would overwrite the results in {path}")
        if path.suffix == ".json" and os.path.isdir(base) and path.parent.samefile(base):
            raise InputError(f"a report in {base} would be taken for one of its results")
        check_replaceable(path, "a report of `compare`", b"|".join(_REPORT_OPENINGS))
    thresholds = [_threshold(each) for each in threshold or ()]

    from tritium.perf.compare.report import render, render_error
    from tritium.perf.compare.revisions import BrokenHead
    from tritium.perf.compare.verdicts import Rules

    rules = Rules(thresholds, accept or ())
    try:
        if _are_revisions(base, head):
            comparison = _revisions((base, head), rules, suite or "counters", repeats, workload or [], filter, options)
        elif options or repeats or workload or filter != "*":
            raise InputError("options for running a benchmark are for git revisions; these results exist already")
        else:
            comparison = _files(Path(base), Path(head), rules, suite)
    except (InputError, BrokenHead) as error:
        for path, kind in reports.items():
            write_whole(path, render_error(kind, str(error)))
        if isinstance(error, InputError):
            raise
        log(f"error: {error}")
        raise typer.Exit(_BISECT_SKIP) from None
    for path, kind in reports.items():
        write_whole(path, render(kind, comparison))
    print(render("text" if reports else format or "text", comparison), end="")
    raise typer.Exit(int(comparison.failed))


def _threshold(text: str) -> tuple[str | None, float]:
    glob, equals, percent = text.rpartition("=")
    try:
        number = float(percent.removesuffix("%"))
    except ValueError:
        raise InputError(f"--threshold must be a percentage or GLOB=percentage, got {text!r}") from None
    return glob if equals else None, values.number("--threshold", number, 0, 1e6)


def _are_revisions(base: str, head: str) -> bool:
    """A branch may share its name with a folder, so the head decides: a history is only compared with a file."""
    from tritium.perf.compare.revisions import WORKING_TREE, commit_of

    if os.path.exists(head) and not os.path.isdir(head):
        if not os.path.exists(base):
            raise InputError(f"there is no file or folder {base!r}; a result file is only compared with others")
        return False
    if os.path.isfile(base):
        raise InputError(f"there is no file {head!r}; a result file is only compared with others")
    for name in (base, head)[: 1 if head == WORKING_TREE else 2][::-1]:
        if not commit_of(name):
            raise InputError(f"{name!r} is neither a result file nor a git revision here (is the clone shallow?)")
    return True


def _files(base: Path, head: Path, rules: "Rules", suite: str | None) -> "Comparison":
    from tritium.perf.compare import matching, verdicts

    results, notes = read_results(head), list[str]()
    if suite not in (None, results.suite):
        raise InputError(f"{head} is of suite {results.suite[:80]!r}, not {suite!r}")
    if base.is_dir():
        past, notes = matching.read_history(base, results)
    else:
        past = [read_results(base)]
        matching.check_comparable(past[0], results)
    comparison = verdicts.compare(past, results, rules)
    comparison.notes += notes
    return comparison


def _revisions(
    names: tuple[str, str], rules: "Rules", suite: str, repeats: int | None, workloads: list[str], pattern: str,
    options: dict[str, Any],
) -> "Comparison":  # fmt: skip
    from tritium.perf.compare import matching, revisions, verdicts

    if suite not in SUITES:
        raise unknown_name("suite", suite, SUITES)
    rounds = 1 if suite == "counters" else values.integer("repeats", _ROUNDS if repeats is None else repeats, 2, 10000)
    base, head = revisions.run_revisions(names, suite, rounds, workloads, pattern, check_options(options, Options), log)
    matching.check_comparable(base, head)
    return verdicts.compare([base], head, rules, paired=True)
