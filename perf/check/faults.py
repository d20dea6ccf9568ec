"""The kinds of fault that `check` tells apart, and the line of a kernel that one points to."""

import sys
from enum import StrEnum
from os.path import basename
from types import CodeType, FrameType
from typing import NamedTuple


class Kind(StrEnum):
    """The kinds of fault. A failure's message starts with one of these."""

    VALUES = "wrong values"
    ACCUMULATOR = "narrow accumulator"
    LARGE_VALUES = "overflow on large values"
    LATER_BLOCK = "wrong beyond the first block"
    UNCHECKED_LOOP = "unchecked loop"
    CONFIGURATION = "wrong configuration"
    BFLOAT16 = "wrong in bfloat16 alone"
    FLOAT16 = "wrong in float16 alone"
    FP8 = "wrong in FP8 alone"
    RACE = "race between programs"
    BARRIER = "missing barrier"
    OFFSET = "32-bit offset overflow"


class Fault(AssertionError):
    """The error that a check raises. Its message starts with its kind."""

    def __init__(self, kind: Kind, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind = kind
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class Site(NamedTuple):
    """An operation in a kernel's source."""

    code: CodeType
    instruction: int

    def __str__(self) -> str:
        line = next(line for start, stop, line in self.code.co_lines() if start <= self.instruction < stop)
        return f"{basename(self.code.co_filename)}:{line}"


def current_site() -> Site:
    """Return the operation that the interpreter is carrying out, in the innermost function that is not Triton's."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        # Triton puts this name into the module of every function that it interprets.
        if "interpreter_builder" in frame.f_globals and not frame.f_globals["__name__"].startswith("triton."):
            return Site(frame.f_code, frame.f_lasti)
        frame = frame.f_back
    raise RuntimeError("no kernel is being interpreted")
