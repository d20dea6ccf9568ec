"""The Python that a piece of work runs, by function. What libraries do inside their own calls is left out."""

import gc
import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from tritium.perf.counters.device import place_of

# Python 3.12 runs these without a call.
_INLINED = ("<listcomp>", "<dictcomp>", "<setcomp>")


def python_work(work: Callable[[], object]) -> tuple[Counter[str], Counter[str]]:
    """The calls that each function makes, and the lines that it runs: a loop need not call anything."""
    calls, lines = Counter[str](), Counter[str]()

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        is_python = event == "call" and frame.f_code.co_name not in _INLINED
        caller = frame if event == "c_call" else frame.f_back if is_python else None
        if caller and (place := place_of(caller)):
            calls[place] += 1

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        if place := place_of(frame):
            lines[place] += event == "line"
            return on_line
        return None

    profiler, tracer, collects = sys.getprofile(), sys.gettrace(), gc.isenabled()
    gc.disable()  # a finaliser could run anywhere
    sys.settrace(on_line)
    sys.setprofile(on_call)
    try:
        work()
    finally:
        sys.setprofile(profiler)
        sys.settrace(tracer)
        if collects:
            gc.enable()
    return calls, lines
