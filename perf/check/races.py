"""Finds the accesses of a launch whose order a GPU does not promise.

The interpreter runs programs one after another, so one clock orders all of a launch's accesses. Each address remembers
when it was written and read. A time before the running program began is another program's, and a time after its latest
barrier may be another thread's.
"""

from typing import NamedTuple

import numpy as np
from triton._C.libtriton import interpreter as native

from tritium.kernels.runtime.interpreter.floats import Array
from tritium.kernels.runtime.interpreter.memory import Access, Span
from tritium.perf.check.faults import Fault, Kind, Site, current_site

# The rows of a region's times. The first read is kept because the running program's own reads replace the last.
WRITE, ATOMIC, FIRST_READ, LAST_READ = range(4)
_VERBS = {WRITE: "wrote", ATOMIC: "changed atomically", FIRST_READ: "read", LAST_READ: "read"}


class Event(NamedTuple):
    """One load, store or atomic: the program that made it, and where in the source."""

    program: tuple[int, ...]
    site: Site
    tile: tuple[int, ...]  # its shape and its first address: equal tiles give an address to the same thread


class Region:
    """When each cell of a stretch of memory was written and read. Zero means never.

    Arguments that overlap share a region.
    """

    def __init__(self, start: int, stop: int) -> None:
        self.start = start
        self.stop = stop
        self.width = 0  # bytes of a cell: those of the narrowest access so far
        self.times: Array = np.zeros((4, 0), np.int32)

    def cells(self, access: Access) -> Array:
        """Return the cells of each active lane, as [lanes, cells of a lane]."""
        if not self.width:
            self.width = access.width
            self.times = np.zeros((4, (self.stop - self.start) // self.width + 1), np.int32)
        elif access.width < self.width:
            self.times = self.times.repeat(self.width // access.width, axis=1)
            self.width = access.width
        first = (access.addresses.view(np.int64) - self.start) // self.width
        return first[:, None] + np.arange(access.width // self.width)


def _regions(spans: list[Span]) -> dict[str, Region]:
    """Return each argument's region, by the argument's name."""
    regions = {}
    latest = None
    for span in sorted(spans, key=lambda span: span.start):
        if latest is None or span.start >= latest.stop:
            latest = Region(span.start, span.stop)
        latest.stop = max(latest.stop, span.stop)
        regions[span.name] = latest
    return regions


class Races:
    """A race detector. It is told of every access of one launch, and raises a `Fault` at the first that races."""

    def __init__(self, spans: list[Span]) -> None:
        self.regions = _regions(spans)
        self.events: dict[int, Event] = {}  # by time
        self.now = 0
        self.changed: set[Region] = set()
        # The programs that have released an atomic, each with the time up to which its accesses are thus ordered.
        self.released: dict[int, dict[tuple[int, ...], int]] = {}  # by the atomic's address
        self.begin((0, 0, 0))

    def begin(self, program: tuple[int, ...]) -> None:
        """Start a new program, which has acquired nothing yet."""
        self.program = program
        self.began_at = self.now
        self.barrier_at = self.now
        self.acquired: dict[tuple[int, ...], int] = {}

    def barrier(self) -> None:
        """Record a barrier, which orders the running program's earlier accesses before its later ones."""
        self.barrier_at = self.now

    def load(self, access: Access) -> None:
        """Record a load. Raise if another program wrote the address, or this one did with no barrier since."""
        region, cells = self._record(access)
        if region in self.changed:
            self._refuse_other_programs(access, "reads", cells, WRITE, ATOMIC)
            written_at = int(region.times[WRITE][cells].max())
            if written_at > self.barrier_at:
                raise self._missing_barrier(access, "loads", written_at)
        first_reads = region.times[FIRST_READ]
        first_reads[cells[first_reads[cells] == 0]] = self.now
        region.times[LAST_READ][cells] = self.now

    def store(self, access: Access, bits: Array) -> None:
        """Record a store, and raise if it races. Storing the value that is already there races with nothing earlier."""
        region, cells = self._record(access)
        changing = cells[_changes(access, bits)]
        self._refuse_other_programs(access, "writes", changing, WRITE, ATOMIC, FIRST_READ, LAST_READ)
        written_at = region.times[WRITE][changing]
        for time in np.unique(written_at[written_at > self.barrier_at]):
            if self.events[time].tile != self.events[self.now].tile:
                raise self._missing_barrier(access, "overwrites", time)
        region.times[WRITE][cells] = self.now
        self.changed.add(region)

    def atomic(self, access: Access, acquires: bool, releases: bool) -> None:
        """Record an atomic, and raise if it races with a plain access.

        An atomic on a single address may be a lock or a counter, which orders the programs that pass it.
        """
        region, cells = self._record(access)
        if len(cells) == 1:
            passed = self.released.setdefault(int(access.addresses[0]), {})
            if acquires:
                self.acquired |= passed
            if releases:
                passed |= self.acquired | {self.program: self.now}
        self._refuse_other_programs(access, "atomically changes", cells, WRITE, FIRST_READ, LAST_READ)
        region.times[ATOMIC][cells] = self.now
        self.changed.add(region)

    def _record(self, access: Access) -> tuple[Region, Array]:
        """Advance the clock and log an access. Return its region, and the cells that it touches."""
        self.now += 1
        tile = (*access.tile.shape, int(access.tile.flat[0]))
        self.events[self.now] = Event(self.program, current_site(), tile)
        region = self.regions[access.span.name]
        return region, region.cells(access)

    def _refuse_other_programs(self, access: Access, verb: str, cells: Array, *rows: int) -> None:
        """Raise a `Fault` if another program touched the cells in a way that `rows` lists, and no atomic orders it."""
        for row in rows:
            times = self.regions[access.span.name].times[row][cells]
            if not times.any():
                continue
            for time in np.unique(times[(times > 0) & (times <= self.began_at)]):
                earlier = self.events[time]
                if self.acquired.get(earlier.program, 0) < time:
                    raise Fault(
                        Kind.RACE,
                        f"program {self.program} {verb} an address of `{access.span.name}` at {current_site()} "
                        f"that program {earlier.program} {_VERBS[row]} at {earlier.site}",
                    )

    def _missing_barrier(self, access: Access, verb: str, written_at: int) -> Fault:
        return Fault(
            Kind.BARRIER,
            f"{current_site()} {verb} an address of `{access.span.name}` that another thread may have stored to at "
            f"{self.events[written_at].site}, with no tl.debug_barrier() between them",
        )


def _changes(access: Access, bits: Array) -> Array:
    """Return whether each active lane of a store differs from what memory holds."""
    dtype = np.dtype(f"u{access.width}")
    lanes = len(access.addresses)
    held = native.load(access.addresses, np.ones(lanes, bool), np.zeros(lanes, dtype), dtype)
    return held != np.broadcast_to(bits, access.active.shape)[access.active].view(dtype)
