"""How much memory a process has had at most."""

import re
from contextlib import contextmanager
from pathlib import Path


def peak_mebibytes(pid="self"):
    """Return 0 for a process that has ended."""
    try:
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    except OSError:
        return 0
    return int(peak[1]) >> 10 if peak else 0


@contextmanager
def growing_by_less_than(mebibytes):
    Path("/proc/self/clear_refs").write_text("5")  # forget the peaks of earlier tests
    before = peak_mebibytes()
    yield
    assert peak_mebibytes() - before < mebibytes
