"""Names the function of tritium, or of a plugin, that caused a counted event."""

import sys
from pathlib import Path
from types import FrameType

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "triton"}
# These modules only pass work on, so their callers are charged for it.
_RELAYS = ("tritium.perf.counters.", "tritium.compiler.streams", "tritium.kernels.distributed.collectives")


def function_name(frame: FrameType) -> str | None:
    """Return "function (file.py)" for a frame of tritium or a plugin, and None for any other frame."""
    module = frame.f_globals.get("__name__", "torch")
    code = frame.f_code
    is_library = module.partition(".")[0] in _LIBRARIES
    is_generated = code.co_filename.startswith("<")
    if is_library or is_generated or module.startswith(_RELAYS):
        return None

    if module.startswith("tritium."):
        file = module.removeprefix("tritium.").replace(".", "/")
    else:
        file = Path(code.co_filename).stem
    outermost_function = code.co_qualname.partition(".<locals>")[0]
    return f"{outermost_function} ({file}.py)"


def current_caller() -> str:
    """Return the name of the innermost function on the stack that belongs to tritium or a plugin."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if name := function_name(frame):
            return name
        frame = frame.f_back
    return "an unknown place"
