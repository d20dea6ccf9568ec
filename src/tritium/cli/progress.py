"""Progress messages and bars. They go to stderr, because stdout is for results."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def log(line: str) -> None:
    """Print a line to stderr."""
    print(line, file=sys.stderr)


@contextmanager
def progress_bar(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Show a bar during the block, and give a function that advances it by an amount."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True))
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=2) as progress:
        task = progress.add_task(label, total=total)
        yield lambda amount: progress.advance(task, amount)
