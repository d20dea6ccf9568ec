"""The interpreter as `check` runs it: watching for races, and noting what the kernel's loops do."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice, product
from typing import Any

from triton._C.libtriton import ir
from triton.runtime.errors import InterpreterError

from tritium.kernels.runtime.interpreter.floats import Array
from tritium.kernels.runtime.interpreter.memory import Access, Memory, OutOfBounds
from tritium.kernels.runtime.interpreter.run import grid_of, run_programs
from tritium.kernels.runtime.launch import Launch
from tritium.perf.check.faults import Fault, Kind, Site, current_site
from tritium.perf.check.findings import Findings, TooCostly
from tritium.perf.check.races import Races


class Inspector(Memory):
    """Interprets one launch, watches its loads and stores for races, and notes what it sees in `findings`."""

    def __init__(self, launch: Launch, findings: Findings) -> None:
        super().__init__(launch)
        self.findings = findings
        self.races = Races(self.spans)
        self.loads = Counter[Site]()  # how often the current program has run each load

    def run(self, capability: int, max_programs: int | None = None) -> None:
        """Run the launch's programs, or only the first `max_programs` of them."""
        for axis, size in enumerate(self.launch.grid):
            key = (self.launch.name, axis)
            self.findings.programs[key] = max(self.findings.programs.get(key, 0), size)
        programs = islice(product(*map(range, grid_of(self.launch))), max_programs)
        try:
            run_programs(self, programs, capability)
        except InterpreterError as error:
            if isinstance(error.__cause__, Fault | TooCostly):
                raise error.__cause__ from None
            raise

    def set_grid_idx(self, *program: int) -> None:
        """Begin the program with these ids."""
        super().set_grid_idx(*program)
        self.races.begin(program)
        self.loads.clear()

    def trips(self, counts: range) -> Iterable[int]:
        """Note the number of a loop's iterations, and let all of them run."""
        site = current_site()
        self.findings.trips[site] = max(self.findings.trips.get(site, 0), len(counts))
        return counts

    def binary_op(self, left: Any, right: Any, function: Callable[..., Array]) -> Any:
        self.findings.spend(max(left.data.size, right.data.size))
        return super().binary_op(left, right, function)

    def locate(self, pointers: Any, mask: Any) -> Access | None:
        """Count the work of an access, and turn one that is out of bounds into a `Fault`."""
        self.findings.spend(16 * pointers.data.size)
        try:
            return super().locate(pointers, mask)
        except OutOfBounds as error:
            raise Fault(Kind.VALUES, f"{error} at {current_site()}") from None

    def create_barrier(self) -> None:
        self.races.barrier()

    def on_load(self, access: Access, is_volatile: bool) -> None:
        """Count a load, and check it for races."""
        site = current_site()
        self.loads[site] += 1
        self.findings.max_loads = max(self.findings.max_loads, self.loads[site])
        if is_volatile:  # it polls a flag
            self.races.atomic(access, acquires=True, releases=False)
        else:
            self.races.load(access)

    def on_store(self, access: Access, bits: Array) -> None:
        self.races.store(access, bits)

    def on_atomic(self, access: Access, ordering: Any) -> None:
        """Check an atomic for races, by its memory ordering."""
        self.findings.has_atomics = True
        both = ordering == ir.MEM_SEMANTIC.ACQUIRE_RELEASE
        acquires = both or ordering == ir.MEM_SEMANTIC.ACQUIRE
        releases = both or ordering == ir.MEM_SEMANTIC.RELEASE
        self.races.atomic(access, acquires, releases)
