"""The record that the interpreter keeps while it runs a call for `tritium check`."""

import math
from dataclasses import dataclass, field

from tritium.perf.check.faults import Site

_ELEMENTS_PER_UNIT = 4096  # an operation on this many elements takes about twice as long as one on a scalar


class TooCostly(Exception):
    """A run has used up its budget of work."""


@dataclass
class Findings:
    """The cost, grids, loops and suspect sums that were seen in the launches of one call."""

    budget: float = math.inf  # the limit on `work`
    work: int = 0  # operations, weighted by their sizes: a measure of time that is the same on every machine
    programs: dict[tuple[str, int], int] = field(default_factory=dict)  # the largest grid size, by (kernel, axis)
    trips: dict[Site, int] = field(default_factory=dict)  # the largest number of iterations of each loop
    narrow_sums: list[Site] = field(default_factory=list)  # where a running sum is kept in 16 bits or fewer
    has_atomics: bool = False
    max_loads: int = 0  # how often one program has run the same load, which reveals a loop of any kind

    @property
    def may_have_long_sums(self) -> bool:
        """Whether a sum may have had the three terms that it takes to recognise an accumulator."""
        max_trips = max(self.trips.values(), default=0)
        return max_trips > 2 or self.max_loads > 2 or self.has_atomics

    def spend(self, elements: int) -> None:
        """Count one operation on this many elements, and raise `TooCostly` if that exceeds the budget."""
        self.work += 1 + elements // _ELEMENTS_PER_UNIT
        if self.work > self.budget:
            raise TooCostly
