"""Follows a kernel's index arithmetic for all of its programs at once, to count each one's trips and bytes.

Only what addresses, masks and control flow depend on is computed, in numpy. A long loop is visited at a few of its
trips, each of which stands for those up to the next. Of a very large grid, runs of neighbouring programs are followed.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from math import prod
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tritium.compiler.prediction import tiles
from tritium.compiler.prediction.dataflow import (
    LOOPS,
    Access,
    Dataflow,
    Step,
    access_of,
    dot_flops,
    is_opaque_copy,
    is_readable_load,
)
from tritium.compiler.prediction.ir import Block, Operation, Region, element_bytes
from tritium.compiler.prediction.tiles import UNKNOWN, Array, Tile
from tritium.compiler.prediction.traffic import SECTOR_BYTES, Memory, first_address

_MAX_PROGRAMS = 1 << 14
_MAX_INDICES = 1 << 21  # programs that are followed, times the longest axis of an index tile
_NUM_RUNS = 16  # of neighbouring programs, when not all are followed
_VISITED_TRIPS = 8
_VISITED_INNER_TRIPS = 3
_VISITED_BRANCHING_TRIPS = 32  # of a loop that may skip most of its trips, as one over a sliding window does
_MAX_EXACT_TRIPS = 64  # of a loop whose trips each depend on the one before
_GUESSED_TRIPS = 4
_FREE_OPERATIONS = ("arith.constant", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans")
_NO_MASK = Tile(())


class Descriptor(NamedTuple):
    """A tensor descriptor, through which TMA copies tiles."""

    base: Tile
    shape: list[Tile]
    strides: list[Tile]


@dataclass(eq=False)
class Section:
    """The body of one loop without its inner loops, or the code outside all loops. Arrays have a value a program."""

    parent: "Section | None"
    operations: list[Operation]
    num_warps: int
    role: int  # which group of specialised warps runs it; 0 without specialisation
    skippable_weight: float  # the `_weight` of the largest piece that a branch or an early return can skip
    entries: Array  # how often it began
    work: Array  # the `_weight` of all the operations that ran
    l2_bytes: Array
    flops: Array
    inner: list["Section"] = field(default_factory=list)
    # For each load of a scalar or a vector: its first address on each visited trip, in one program.
    vector_addresses: dict[Operation, dict[int, int]] = field(default_factory=dict)
    trip: int = 0  # the one being visited

    @property
    def vector_miss_share(self) -> float:
        """The share of trips on which a load of a scalar or a vector leaves the sector that L1 has from the last."""
        shares = []
        for addresses in self.vector_addresses.values():
            first, last = min(addresses), max(addresses)
            step_bytes = abs(addresses[last] - addresses[first]) / (last - first) if last > first else SECTOR_BYTES
            shares.append(min(step_bytes / SECTOR_BYTES, 1))
        return max(shares, default=1)

    @property
    def runs(self) -> Array:
        """How often each program ran it. A run that skips a branch or exits early counts as a fraction."""
        return self.work / self.weight

    @property
    def weight(self) -> float:
        """The work of one run that skips nothing."""
        return max(sum(map(_weight, self.operations)), 1)


class Trace(NamedTuple):
    """What a launch's programs do."""

    sections: list[Section]  # the code outside loops, then each loop in the kernel's order
    memory: Memory
    assumptions: list[str]


def follow_programs(
    body: Region,
    dataflow: Dataflow,
    arguments: Sequence[Any],
    grid: tuple[int, ...],
    num_warps: int,
    unwritten: Collection[int],
) -> Trace:
    """Follow a launch. `arguments` has a tensor, a number or a TMA descriptor for each argument in the IR."""
    computed = [dataflow.definitions[value] for value in dataflow.needed if value in dataflow.definitions]
    longest_axis = max((size for operation in computed for size in operation.shape), default=1)
    max_programs = min(_MAX_PROGRAMS, max(_MAX_INDICES // longest_axis, 1))
    while True:
        memory = Memory(_choose_programs(prod(grid), max_programs), prod(grid), unwritten)
        try:
            return _Follower(dataflow, grid, memory).run(body, arguments, num_warps)
        except tiles.TooLarge:
            max_programs = max(len(memory.programs) // 4, 1)


def _choose_programs(num_programs: int, max_programs: int) -> Array:
    """Return all programs, or evenly spread runs of neighbours, which show what neighbours share."""
    if num_programs <= max_programs:
        return np.arange(num_programs)
    num_runs = min(_NUM_RUNS, max_programs)
    run_length = max_programs // num_runs
    starts = np.linspace(0, num_programs - run_length, num_runs).astype(np.int64)
    return (starts[:, None] + np.arange(run_length)).ravel()


def _weight(operation: Operation) -> float:
    """Return a rough measure of an operation's instructions. It only divides a section's code between its branches."""
    if operation.name in _FREE_OPERATIONS or operation.name.startswith(("scf.", "cf.", "tt.return")):
        return 0
    return max(operation.size, dot_flops(operation) / 64, 128)


def _outside_loops(region: Region) -> Iterator[Operation]:
    """Yield a region's operations and those of its branches, but not those of its loops."""
    for block in region.blocks:
        for operation in block.operations:
            yield operation
            if operation.name in ("scf.if", "ttg.warp_specialize"):
                for branch in operation.regions:
                    yield from _outside_loops(branch)


class _Follower:
    """Evaluates the IR. Its methods take `repeats`: for each program, how many real executions this one stands for."""

    def __init__(self, dataflow: Dataflow, grid: tuple[int, ...], memory: Memory) -> None:
        self.dataflow = dataflow
        self.grid = (*grid, 1, 1)[:3]
        self.memory = memory
        self.values: defaultdict[str, Any] = defaultdict(lambda: UNKNOWN)  # tiles and descriptors, by name
        self.sections: dict[Operation | None, Section] = {}  # by loop
        self.assumptions: dict[str, None] = {}

    def run(self, body: Region, arguments: Sequence[Any], num_warps: int) -> Trace:
        self._add_sections(None, [body], None, num_warps, role=0)
        self._assign(body.arguments, [self._argument(argument) for argument in arguments])
        self.sections[None].entries += 1
        self._function(body, self.sections[None])
        return Trace(list(self.sections.values()), self.memory, list(self.assumptions))

    def _add_sections(
        self, loop: Operation | None, regions: list[Region], parent: Section | None, num_warps: int, role: int
    ) -> None:
        """Make the section of a loop, or of the whole function, and those of the loops in it."""
        operations = [operation for region in regions for operation in _outside_loops(region)]
        branches = [branch for operation in operations if operation.name == "scf.if" for branch in operation.regions]
        branches.append(Region(regions[-1].blocks[1:]))  # what follows the first early return
        skippable_weight = max(sum(map(_weight, _outside_loops(branch))) for branch in branches)
        entries, work, l2_bytes, flops = np.zeros((4, len(self.memory.programs)))
        section = Section(parent, operations, num_warps, role, skippable_weight, entries, work, l2_bytes, flops)
        self.sections[loop] = section
        if parent:
            parent.inner.append(section)

        roles: dict[Operation, tuple[int, int]] = {}
        for operation in operations:
            if operation.name == "ttg.warp_specialize":
                for number, region in enumerate(operation.regions, start=1):
                    roles.update(dict.fromkeys(region.walk(), (region.num_warps or num_warps, number)))
            elif operation.name in LOOPS:
                self._add_sections(operation, operation.regions, section, *roles.get(operation, (num_warps, role)))

    def _argument(self, value: Any) -> Tile | Descriptor:
        if isinstance(value, Tensor):
            return tiles.uniform(self.memory.address_of(value))
        if isinstance(value, int | float):
            return tiles.uniform(value)
        if hasattr(value, "block_shape"):
            shape = [tiles.uniform(size) for size in value.shape]
            strides = [tiles.uniform(stride) for stride in value.strides]
            return Descriptor(tiles.uniform(self.memory.address_of(value.base)), shape, strides)
        return UNKNOWN

    def _assign(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self.values.update(zip(names, values, strict=False))

    def _lookup(self, names: Sequence[str]) -> list[Any]:
        return [self.values[name] for name in names]

    def _merge(self, names: Sequence[str], condition: Array, if_true: list[Any], if_false: list[Any]) -> list[Any]:
        """Return, for each program, the values from one of two paths."""
        merged = []
        for name, first, second in zip(names, if_true, if_false, strict=True):
            can_merge = name in self.dataflow.needed and isinstance(first, Tile) and isinstance(second, Tile)
            merged.append(tiles.choose(condition, first, second) if can_merge else first)
        return merged

    def _function(self, body: Region, section: Section) -> None:
        """Run the function's blocks. It has several if it returns early."""
        blocks = {block.label: block for block in body.blocks}
        order: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(blocks, ()))
        for block in body.blocks:
            for label, _ in block.operations[-1].branch_targets():
                order.add(label, block.label)

        arrivals = {body.blocks[0].label: np.ones(len(self.memory.programs))}
        for label in order.static_order():
            if label not in arrivals:
                continue
            self._block(blocks[label], section, arrivals[label])
            jump = blocks[label].operations[-1]
            targets = jump.branch_targets()
            shares = [arrivals[label]] * len(targets)
            if jump.name == "cf.cond_br":
                sizes = [len(blocks[target].operations) for target, _ in targets]
                taken = self._condition(jump.operands[0], guess=sizes[0] >= sizes[1])
                shares = [arrivals[label] * taken, arrivals[label] * ~taken]
            for (target, passed), repeats in zip(targets, shares, strict=True):
                names = blocks[target].arguments
                values = self._lookup(passed)
                if target in arrivals:
                    values = self._merge(names, repeats > 0, values, self._lookup(names))
                self._assign(names, values)
                arrivals[target] = arrivals.get(target, 0) + repeats

    def _block(self, block: Block, section: Section, repeats: Array) -> None:
        if not repeats.any():
            return
        section.work += repeats * sum(map(_weight, block.operations))
        section.flops += repeats * sum(map(dot_flops, block.operations))
        for operation in block.operations:
            if operation.name == "scf.for":
                self._for(operation, repeats)
            elif operation.name == "scf.while":
                self._while(operation, repeats)
            elif operation.name == "scf.if":
                self._if(operation, section, repeats)
            elif operation.name == "ttg.warp_specialize":
                for region in operation.regions:
                    self._region(region, self._lookup(operation.operands), section, repeats)
            elif access := access_of(operation):
                self._access(operation, access, section, repeats)
            elif operation.name == "tt.call":
                self.assumptions["the loops and loads of a function that is not inlined are left out"] = None
            elif operation.results and operation.results[0] in self.dataflow.needed:
                self.values[operation.results[0]] = self._compute(operation)

    def _region(self, region: Region, arguments: Sequence[Any], section: Section, repeats: Array) -> list[Any]:
        """Run a region of one block, and return what it yields."""
        self._assign(region.arguments, arguments)
        self._block(region.blocks[0], section, repeats)
        return self._lookup(region.yielded)

    def _compute(self, operation: Operation) -> Tile | Descriptor:
        operands = self._lookup(operation.operands)
        if operation.name in ("tt.get_program_id", "tt.get_num_programs"):
            axis = "xyz".index(operation.text.split()[0])
            if operation.name == "tt.get_num_programs":
                return tiles.uniform(self.grid[axis])
            return Tile((self.memory.programs // prod(self.grid[:axis]) % self.grid[axis],))
        if operation.name == "tt.make_tensor_descriptor":
            rank = len(operands) // 2
            return Descriptor(operands[0], operands[1 : 1 + rank], operands[1 + rank :])
        if is_opaque_copy(operation):
            return operands[0]
        if operation.name in tiles.ARITHMETIC and all(isinstance(operand, Tile) for operand in operands):
            return tiles.ARITHMETIC[operation.name](operation, *operands)
        return UNKNOWN

    def _access(self, operation: Operation, access: Access, section: Section, repeats: Array) -> None:
        addresses = self.values[access.address]
        mask = self.values[access.mask] if access.mask else _NO_MASK
        if isinstance(addresses, Descriptor):
            addresses, mask = _tile_of(addresses, self._lookup(access.indices or ()), access)
        if not addresses.exact:
            self.assumptions["addresses that depend on computed values are all different"] = None
        if not mask.exact:
            self.assumptions["masks that depend on computed values are true"] = None
        section.l2_bytes += self.memory.touch(addresses, mask, access.shape, access.element, repeats, access.is_store)
        if not access.is_store and sum(size > 1 for size in access.shape) <= 1:
            visit = section.trip if addresses.exact else 0
            section.vector_addresses.setdefault(operation, {})[visit] = first_address(addresses, int(repeats.argmax()))

        if is_readable_load(operation) and operation.results[0] in self.dataflow.needed:
            loaded = self.memory.read(addresses, access.element, repeats)
            if access.mask:
                has_other = len(operation.operands) > 2
                other = self.values[operation.operands[2]] if has_other else tiles.uniform(0, len(access.shape))
                loaded = tiles.elementwise(np.where, mask, loaded, other)
            self.values[operation.results[0]] = loaded

    def _condition(self, name: str, guess: bool) -> Array:
        """Return a branch's condition for each program."""
        condition = self.values[name]
        if not condition.exact:
            self.assumptions["a branch on computed values takes its longer side"] = None
            condition = tiles.combine(condition, tiles.uniform(guess))
        return np.broadcast_to(condition.whole().astype(bool), self.memory.programs.shape)

    def _if(self, operation: Operation, section: Section, repeats: Array) -> None:
        weights = [sum(map(_weight, region.walk())) for region in operation.regions]
        taken = self._condition(operation.operands[0], guess=weights[0] == max(weights))
        results = self._region(operation.regions[0], [], section, repeats * taken)
        if len(operation.regions) > 1:
            otherwise = self._region(operation.regions[1], [], section, repeats * ~taken)
            running = repeats > 0
            if not taken[running].any():
                results = otherwise
            elif not taken[running].all():
                results = self._merge(operation.results, taken, results, otherwise)
        self._assign(operation.results, results)

    def _for(self, loop: Operation, repeats: Array) -> None:
        start, stop, step, *carried = self._lookup(loop.operands)
        trips = self._count_trips(start, stop, step) * (repeats > 0)
        max_trips = int(trips.max())
        section = self.sections[loop]
        section.entries += repeats * trips
        body = loop.regions[0]
        names = body.arguments[1:]
        needed = [position for position, name in enumerate(names) if name in self.dataflow.needed]
        steps = {position: self.dataflow.steps(loop, position) for position in needed}

        if None in steps.values() and max_trips <= _MAX_EXACT_TRIPS:
            for trip in range(max_trips):
                section.trip = trip
                counter = tiles.combine(start, tiles.scale(step, trip))
                yielded = self._region(body, [counter, *carried], section, repeats * (trip < trips))
                carried = self._merge(names, (trip < trips) | (repeats == 0), yielded, carried)
            self._assign(loop.results, carried)
            return

        num_visits = _VISITED_TRIPS
        if section.parent is not self.sections[None]:
            num_visits = _VISITED_INNER_TRIPS
        elif any(operation.name == "scf.if" for operation in section.operations):
            num_visits = _VISITED_BRANCHING_TRIPS
        # The last trip stands only for itself, since its tile is often partly masked.
        visits = np.unique(np.linspace(0, max_trips - 1, num_visits).astype(int)).tolist() if max_trips else []
        for trip, next_visit in zip(visits, [*visits[1:], max_trips], strict=False):
            section.trip = trip
            counter = tiles.combine(start, tiles.scale(step, trip))
            values = self._advance(carried, steps, trip) if trip else carried
            self._region(body, [counter, *values], section, repeats * np.clip(trips - trip, 0, next_visit - trip))
        self._assign(loop.results, self._advance(carried, steps, trips) if max_trips else carried)

    def _count_trips(self, start: Tile, stop: Tile, step: Tile) -> Array:
        if not (start.exact and stop.exact and step.exact):
            self.assumptions[f"a loop whose length depends on computed values makes {_GUESSED_TRIPS} trips"] = None
            return np.array([_GUESSED_TRIPS])
        return np.maximum(-((start.whole() - stop.whole()) // np.maximum(step.whole(), 1)), 0)

    def _advance(self, initial: list[Any], steps: dict[int, list[Step] | None], trips: Array | int) -> list[Any]:
        """Return the values that a loop carries after some trips. Its body has run once, so its steps are known."""
        values = list(initial)
        for position, addends in steps.items():
            if not isinstance(initial[position], Tile):
                continue
            if addends is None:
                values[position] = Tile(initial[position].parts, exact=False)
            else:
                moves = [tiles.scale(self.values[addend.value], trips * addend.factor) for addend in addends]
                values[position] = tiles.combine(initial[position], *moves)
        return values

    def _while(self, loop: Operation, repeats: Array) -> None:
        test, body = loop.regions
        section = self.sections[loop]
        carried = self._lookup(loop.operands)
        for trip in range(_MAX_EXACT_TRIPS):
            condition, *passed = self._region(test, carried, section, repeats)
            if not condition.exact:
                self.assumptions[f"a loop whose length depends on computed values makes {_GUESSED_TRIPS} trips"] = None
                condition = tiles.combine(condition, tiles.uniform(trip < _GUESSED_TRIPS))
            repeats = repeats * condition.whole()
            if not repeats.any():
                break
            section.entries += repeats
            carried = self._merge(test.arguments, repeats > 0, self._region(body, passed, section, repeats), carried)
        else:
            self.assumptions[f"a `while` loop ends after {_MAX_EXACT_TRIPS} trips"] = None
        self._assign(loop.results, passed)


def _tile_of(descriptor: Descriptor, indices: list[Tile], access: Access) -> tuple[Tile, Tile]:
    """Return the addresses and the mask of the tile that TMA copies at these indices."""
    rank = len(access.shape)

    def as_tile(scalar: Tile) -> Tile:
        return scalar.map(lambda part: part.reshape(-1, *[1] * rank))

    addresses = as_tile(descriptor.base)
    mask = _NO_MASK
    for axis, (index, size, stride) in enumerate(zip(indices, descriptor.shape, descriptor.strides, strict=False)):
        offsets = np.arange(access.shape[axis]).reshape([-1 if other == axis else 1 for other in range(-1, rank)])
        positions = tiles.combine(as_tile(index), Tile((offsets,)))
        moves = tiles.elementwise(np.multiply, positions, as_tile(stride))
        addresses = tiles.combine(addresses, tiles.scale(moves, element_bytes(access.element)))
        mask = tiles.combine(mask, tiles.elementwise(np.less, positions, as_tile(size)))
    return addresses, mask
