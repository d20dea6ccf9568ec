"""Counts the Python that a piece of work runs, by function. What libraries do inside their own calls is left out."""

import gc
import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from tritium.perf.counters.callers import function_name

# Python 3.12 runs these without a call.
_INLINED = ("<listcomp>", "<dictcomp>", "<setcomp>")


class PythonWork(NamedTuple):
    """The calls that each function made, and the lines that it ran. Lines show a loop that calls nothing."""

    calls: Counter[str]
    lines: Counter[str]


def count_python_work(work: Callable[[], object]) -> PythonWork:
    """Run `work` under a profiler and a tracer, and return what they counted."""
    calls = Counter[str]()
    lines = Counter[str]()

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        """Charge a call, of Python or of C, to the function that makes it."""
        caller: FrameType | None = None
        if event == "c_call":
            caller = frame
        elif event == "call" and frame.f_code.co_name not in _INLINED:
            caller = frame.f_back
        name = function_name(caller) if caller else None
        if name:
            calls[name] += 1

    def on_line(frame: FrameType, event: str, argument: object) -> Any:
        name = function_name(frame)
        if not name:
            return None
        if event == "line":
            lines[name] += 1
        return on_line

    outer_profiler = sys.getprofile()
    outer_tracer = sys.gettrace()
    gc_was_enabled = gc.isenabled()
    gc.disable()  # a finaliser could run anywhere
    sys.settrace(on_line)
    sys.setprofile(on_call)
    try:
        work()
    finally:
        sys.setprofile(outer_profiler)
        sys.settrace(outer_tracer)
        if gc_was_enabled:
            gc.enable()
    return PythonWork(calls, lines)
