"""What the interpreter notes while it runs a call for `check`."""

import math
from dataclasses import dataclass, field

from tritium.perf.check.faults import Site

_ELEMENTS_PER_UNIT = 4096  # an operation on this many elements takes about twice as long as one on a scalar


class TooCostly(Exception):
    """A run has used up its budget of work."""


@dataclass
class Findings:
    """What the launches of one call did."""

    budget: float = math.inf
    work: int = 0  # operations, weighted by their sizes: a measure of time that is the same on every machine
    programs: dict[tuple[str, int], int] = field(default_factory=dict)  # the most along each axis of each kernel's grid
    trips: dict[Site, int] = field(default_factory=dict)  # the most of each loop
    narrow_sums: list[Site] = field(default_factory=list)
    has_atomics: bool = False
    max_loads: int = 0  # by one program at one place in the source, which shows a loop of any kind

    @property
    def may_have_long_sums(self) -> bool:
        """Whether a sum may have had the three terms that it takes to recognise an accumulator."""
        max_trips = max(self.trips.values(), default=0)
        return max_trips > 2 or self.max_loads > 2 or self.has_atomics

    def spend(self, elements: int) -> None:
        self.work += 1 + elements // _ELEMENTS_PER_UNIT
        if self.work > self.budget:
            raise TooCostly
