"""A pytest plugin that prints each verdict and failure at once. pytest's own report is lost if its run is cut short."""

from typing import Any

_VERDICTS = {"passed": "ok", "failed": "FAIL", "skipped": "skip"}


def pytest_runtest_logreport(report: Any) -> None:
    """Print a test's verdict and output as soon as it ends."""
    if report.when != "call" and report.passed:
        return
    print(f"\n{_VERDICTS[report.outcome]:<5}{report.nodeid} {report.duration:.1f} s", flush=True)
    for line in report.capstdout.splitlines():
        print(f"     {line}", flush=True)  # indented, so that no line of it is taken for a verdict
    if report.failed:
        print(report.longreprtext, flush=True)


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        print(f"\nFAIL {report.nodeid} cannot be imported\n{report.longreprtext}", flush=True)
