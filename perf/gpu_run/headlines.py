"""The few figures of a part that its summary shows, read from whatever the part has written so far."""

import re
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path
from statistics import median

from tritium.errors import InputError
from tritium.perf.results import read_results

LOG_NAME = "log.txt"
_VERDICT = re.compile(r"^(ok|FAIL|skip) +(.*)$", re.MULTILINE)
# What `tune`, the ranking of kernels and the tests of generation conclude.
_CONCLUSION = re.compile(r"^ *(?:End-to-end gain|costly kernel|mean and largest error).*$", re.MULTILINE)
_METRICS = (
    "*.throughput",
    "*.speedup",
    "*.itl_median",
    "*.roofline_share",
    "*.busy_share",
    "*.accept_length",
    "*.host_share",
    "startup*",
    "attention.*_vs_*",
    "prediction.*",
)
_MAX_FAILURES = 8
_MAX_LINE_LENGTH = 200


def headlines(folder: Path) -> list[str]:
    """Return the counts of verdicts in the part's log, its first failures, and the main metrics of its results."""
    log = (folder / LOG_NAME).read_text(encoding="utf-8", errors="replace")
    lines = _sanitizer_findings(log) + _verdicts(log) + _CONCLUSION.findall(log)
    for path in sorted(folder.glob("*.json")):
        lines += _metrics(path)
    return [" ".join(line.split())[:_MAX_LINE_LENGTH] for line in lines]


def _verdicts(log: str) -> list[str]:
    verdicts = _VERDICT.findall(log)
    if not verdicts:
        return []
    counts = Counter(verdict for verdict, _ in verdicts)
    failures = [f"FAIL {text}" for verdict, text in verdicts if verdict == "FAIL"]
    return [f"{counts['ok']} passed, {counts['FAIL']} failed, {counts['skip']} skipped", *failures[:_MAX_FAILURES]]


def _sanitizer_findings(log: str) -> list[str]:
    lines = []
    for command_and_output in log.split("\n$ "):
        tool = re.search(r"--tool (\w+)", command_and_output)
        summary = re.search(r"^=+ \w+ SUMMARY: (.*)$", command_and_output, re.MULTILINE)
        if tool and summary:
            lines.append(f"{tool[1]}: {summary[1]}")
    return lines


def _metrics(path: Path) -> list[str]:
    """Return a line for each headline metric of a result file."""
    try:
        results = read_results(path)
    except InputError as error:
        return [str(error)]
    lines = []
    for metric in results.metrics:
        is_of_one_kernel = "/" in metric.name
        if not is_of_one_kernel and any(fnmatch(metric.name, pattern) for pattern in _METRICS):
            lines.append(f"{path.stem} {metric.name}: {median(metric.samples):.4g} {metric.unit}")
    if results.suite == "kernels":
        timed_ops = {metric.name.partition("/")[0] for metric in results.metrics if "/" in metric.name}
        lines.append(f"ops timed: {len(timed_ops)}")
    return lines
