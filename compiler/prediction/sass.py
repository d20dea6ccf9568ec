"""Reads a kernel's machine code (SASS, for sm_90): its loops, their instructions by kind, and what a warp waits for."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from tritium.compiler.prediction.banks import FirstWarp
from tritium.compiler.prediction.facts import Code

KINDS = {
    "tensor": "HGMMA QGMMA IGMMA HMMA QMMA IMMA DMMA",
    "float": "FFMA FMUL FADD HFMA2 HMUL2 HADD2",
    "multiply": "IMAD IDP",
    "integer": "IADD3 VIADD LOP3 SHF LEA PRMT SEL MOV ISETP IMNMX VIMNMX VIADDMNMX IABS SGXT BMSK PLOP3 CS2R P2R R2P",
    "compare": "FSEL FSETP FMNMX HMNMX2 HSETP2 HSET2 FSET",
    "convert": "F2FP I2FP F2IP",
    "special": "MUFU F2F I2F F2I FRND POPC FLO BREV DADD DMUL DFMA",
    "shared": "LDS LDSM STS STSM ATOMS SHFL REDUX",
    "global": "LDG STG LDGSTS LD ST ATOMG ATOM RED REDG UTMALDG UTMASTG UTMAREDG",
    "spill": "LDL STL",
    "barrier": "BAR",
}
_KIND_OF = {opcode: kind for kind, opcodes in KINDS.items() for opcode in opcodes.split()}
# Clocks until the result of an instruction whose latency varies, from published microbenchmarks of Hopper.
_LATENCIES = {"LDS": 29, "LDSM": 33, "LDL": 33, "SHFL": 24, "LDC": 30, "S2R": 25, "S2UR": 25, "ATOMS": 60}
_OTHER_LATENCY = 18
_GLOBAL_LOADS = ("LDG", "LD", "ATOMG", "ATOM")
_NO_SCOREBOARD = 7
_WARP_SIZE = 32
_BANK_ROW_BYTES = 128  # even a narrower access to shared memory takes as long as this one
_STEADY_PASSES = 12  # divisible by the usual depths of a pipeline
_MAX_VALUE_LOADS = 12
_LINE_BYTES = 128
_ADDRESS = re.compile(r"\[(?P<register>R\d+)\.64(?:\+(?P<offset>-?0x[0-9a-f]+))?\]")
_INSTRUCTION = re.compile(
    r"^(?P<label>\.L\w+):"
    r"|/\*[0-9a-f]{4,}\*/\s+(?P<predicate>@\S+)?\s*(?P<name>[A-Z][\w.]*)(?P<operands>[^;]*);"
    r".*\n\s*/\* (?P<control>0x[0-9a-f]{16})",
    re.MULTILINE,
)


class Instruction(NamedTuple):
    """One instruction, with the scheduling that the assembler encoded in it."""

    opcode: str  # such as LDG
    name: str  # with its suffixes, such as LDG.E.128
    operands: str
    predicate: str
    stall_clocks: int  # before the warp's next instruction
    sets: int  # the scoreboard that its result releases
    awaits: tuple[int, ...]  # the scoreboards that it waits for
    conflicts: float = 1  # the factor by which conflicts between banks lengthen its access to shared memory


class Loop(NamedTuple):
    """A loop of the machine code, or the whole kernel, without the loops in it."""

    code: Code
    short_code: Code  # without the largest piece that a branch or an exit can skip
    has_inner_loops: bool
    has_exponentials: bool


class Listing(NamedTuple):
    """A kernel's machine code, divided at its loops."""

    outside_loops: Loop
    loops: list[Loop]  # in the order of their addresses


def read_listing(text: str, ring_depth: int) -> Listing:
    """Read the output of `nvdisasm -hex`. Loads that signal an mbarrier are taken to run `ring_depth` passes ahead."""
    blocks, successors = _basic_blocks(text)
    reachable = _reachable(successors, 0)
    bodies = [body for body in _natural_loops(successors, reachable) if not _only_polls(blocks, body)]

    def instructions_in(numbers: set[int]) -> list[Instruction]:
        return [instruction for number in sorted(numbers) for instruction in blocks[number]]

    def describe(body: set[int], ends: set[int], is_loop: bool) -> Loop:
        inner = [other for other in bodies if other < body]
        numbers = body.difference(*inner)
        skippable = max(
            (piece & numbers for piece in _skippable_pieces(successors, body, ends)),
            key=lambda piece: sum(len(blocks[number]) for number in piece),
            default=set(),
        )
        instructions = instructions_in(numbers)
        depth = ring_depth if is_loop else 1
        code = _summarise(instructions, depth, is_loop)
        short_code = _summarise(instructions_in(numbers - skippable), depth, is_loop) if skippable else code
        has_exponentials = any(instruction.name.startswith("MUFU.EX2") for instruction in instructions)
        return Loop(code, short_code, bool(inner), has_exponentials)

    loops = []
    for body in bodies:
        latches = {number for number in body if min(body) in successors[number]}
        loops.append(describe(body, latches, is_loop=True))
    exits = {number for number in reachable if blocks[number] and blocks[number][-1].opcode == "EXIT"}
    return Listing(describe(reachable, exits, is_loop=False), loops)


def _basic_blocks(text: str) -> tuple[list[list[Instruction]], list[list[int]]]:
    """Return the straight runs of instructions, and for each the numbers of those that can follow it."""
    blocks: list[list[Instruction]] = [[]]
    labels = {}
    warp = FirstWarp()
    for match in _INSTRUCTION.finditer(text):
        if match["label"]:
            blocks.append([])
            labels[match["label"]] = len(blocks) - 1
            continue
        control = int(match["control"], 16) >> 41
        instruction = Instruction(
            opcode=match["name"].partition(".")[0],
            name=match["name"],
            operands=match["operands"],
            predicate=match["predicate"] or "",
            stall_clocks=control & 15,
            sets=control >> 5 & 7,
            awaits=tuple(scoreboard for scoreboard in range(6) if control >> 11 + scoreboard & 1),
        )
        thread_bytes = _warp_bytes(instruction) // _WARP_SIZE
        conflicts = warp.execute(instruction.name, instruction.operands, bool(instruction.predicate), thread_bytes)
        blocks[-1].append(instruction._replace(conflicts=conflicts))
        if instruction.opcode in ("BRA", "BRX", "EXIT", "RET"):
            blocks.append([])

    successors: list[list[int]] = []
    for number, block in enumerate(blocks):
        following = [number + 1] if number + 1 < len(blocks) else []
        if block and block[-1].opcode in ("BRA", "BRX", "EXIT", "RET"):
            last = block[-1]
            is_conditional = last.predicate or re.search(r"\bU?P\d|\.DIV|\.CONV", last.name + last.operands)
            targets = [labels[label] for label in re.findall(r"\.L\w+", last.operands) if label in labels]
            following = targets + following if is_conditional else targets
        successors.append(following)
    return blocks, successors


def _reachable(edges: list[list[int]], start: int, without: int = -1) -> set[int]:
    """Return the blocks that can be reached from `start` without passing through the block `without`."""
    reached = {start} - {without}
    pending = list(reached)
    while pending:
        for number in edges[pending.pop()]:
            if number != without and number not in reached:
                reached.add(number)
                pending.append(number)
    return reached


def _natural_loops(successors: list[list[int]], reachable: set[int]) -> list[set[int]]:
    """Return the blocks of each loop. A jump closes a loop if every path to it passes through its target."""
    predecessors: list[list[int]] = [[] for _ in successors]
    for number in reachable:
        for successor in successors[number]:
            predecessors[successor].append(number)

    bodies: defaultdict[int, set[int]] = defaultdict(set)
    for header in sorted(reachable):
        latches = [number for number in predecessors[header] if number >= header]
        bypassing = _reachable(successors, 0, without=header) if latches else set()
        for latch in set(latches) - bypassing:
            bodies[header] |= {header} | _reachable(predecessors, latch, without=header)
    return list(bodies.values())


def _skippable_pieces(successors: list[list[int]], body: set[int], ends: set[int]) -> Iterator[set[int]]:
    """Yield each set of blocks that a pass through `body` can leave out, and still reach one of its `ends`."""
    edges = [[target for target in targets if target in body] for targets in successors]
    for number in body:
        reached = _reachable(edges, min(body), without=number)
        if reached & ends:
            yield body - reached


def _only_polls(blocks: list[list[Instruction]], body: set[int]) -> bool:
    """Return whether a loop only waits for an mbarrier."""
    names = [instruction.name for number in body for instruction in blocks[number]]
    return len(names) < 12 and any("TRYWAIT" in name for name in names)


def _warp_bytes(instruction: Instruction) -> int:
    """Return the bytes that a warp's load or store moves."""
    suffixes = instruction.name.split(".")
    if instruction.opcode in ("LDSM", "STSM"):
        return 128 * {"4": 4, "2": 2}.get(suffixes[-1], 1)
    widths = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}
    return _WARP_SIZE * next((widths[suffix] for suffix in suffixes if suffix in widths), 4)


def _count_product(instruction: Instruction, totals: defaultdict[str, float]) -> None:
    """Add one warp's share of a tensor-core instruction to the totals."""
    bits = 16 if instruction.opcode.startswith("H") else 8
    if "TF32" in instruction.name or instruction.opcode == "DMMA":
        bits = 32
    if shape := re.search(r"\.(\d+)x(\d+)x(\d+)", instruction.name):
        rows, columns, depth = map(int, shape.groups())
        flops = 2 * rows * columns * depth / 4  # four warps share a wgmma
        left_in_registers = not instruction.operands.split(",")[1].strip().startswith("gdesc")
        operand_rows = columns if left_in_registers else columns + rows
        totals["operand_bytes"] += operand_rows * depth * bits / 8 / 4
        totals["wgmma_flops"] += flops * bits / 16
    else:
        shape = re.search(r"\.(16|8)(8)(\d+)", instruction.name)
        rows, columns, depth = map(int, shape.groups()) if shape else (16, 8, 16)
        flops = 2 * rows * columns * depth
        totals["mma_flops"] += flops * bits / 16
    totals["flops"] += flops


def _summarise(instructions: list[Instruction], ring_depth: int, is_loop: bool) -> Code:
    counts = Counter[str]()
    totals = defaultdict[str, float](float)
    for instruction in instructions:
        opcode = instruction.opcode
        kind = "other" if instruction.predicate == "@!PT" else _KIND_OF.get(opcode, "other")
        counts[kind] += 1
        if kind == "tensor":
            _count_product(instruction, totals)
        elif kind == "shared":
            totals["shared_bytes"] += instruction.conflicts * max(_warp_bytes(instruction), _BANK_ROW_BYTES)
        elif kind == "spill":
            totals["spill_load_bytes" if opcode == "LDL" else "spill_store_bytes"] += _warp_bytes(instruction)
        elif kind == "global" and not opcode.startswith("UTMA"):
            totals["load_bytes" if opcode.startswith("LD") else "store_bytes"] += _warp_bytes(instruction)

    missing_l1 = list(_without_repeated_lines(instructions))

    # A loop is timed in its steady state, when earlier passes have left loads and products in flight.
    warp = _LoneWarp()
    if is_loop:
        warp.run(instructions)
        warp.start_counting()
    warp.run(instructions)

    return Code(
        instructions=dict(counts),
        flops=totals["flops"],
        wgmma_flops=totals["wgmma_flops"],
        mma_flops=totals["mma_flops"],
        operand_bytes=totals["operand_bytes"],
        shared_bytes=totals["shared_bytes"],
        load_bytes=totals["load_bytes"],
        store_bytes=totals["store_bytes"],
        spill_load_bytes=totals["spill_load_bytes"],
        spill_store_bytes=totals["spill_store_bytes"],
        spill_round_trips=_count_spill_round_trips(instructions),
        chain_clocks=warp.counted_clocks,
        overlapped=warp.overlapped_clocks / max(warp.counted_clocks, 1),
        wgmma_drains=warp.drains,
        round_trips=_round_trips_per_pass(missing_l1, ring_depth, is_loop),
        tile_round_trips=_round_trips_per_pass(_without_value_loads(missing_l1), ring_depth, is_loop),
    )


def _round_trips_per_pass(instructions: list[Instruction], ring_depth: int, is_loop: bool) -> float:
    if is_loop:
        first_passes = _count_round_trips(instructions, _STEADY_PASSES)
        round_trips = (_count_round_trips(instructions, 2 * _STEADY_PASSES) - first_passes) / _STEADY_PASSES
    else:
        round_trips = _count_round_trips(instructions, 1)
    if any("TRYWAIT" in instruction.name for instruction in instructions):
        return max(round_trips, 1 / ring_depth)
    return round_trips


def _without_repeated_lines(instructions: list[Instruction]) -> Iterator[Instruction]:
    """Yield the instructions, with a plain move for each load from a cache line that an earlier one brought to L1."""
    loaded_lines: defaultdict[str, set[int]] = defaultdict(set)  # by address register, until that changes
    for instruction in instructions:
        address = _ADDRESS.search(instruction.operands) if instruction.opcode == "LDG" else None
        if address:
            line = int(address["offset"] or "0", 16) // _LINE_BYTES
            if line in loaded_lines[address["register"]]:
                instruction = instruction._replace(opcode="MOV")
            loaded_lines[address["register"]].add(line)
        destination, _, _ = instruction.operands.partition(",")
        loaded_lines.pop(destination.strip(), None)
        yield instruction


def _without_value_loads(instructions: list[Instruction]) -> list[Instruction]:
    """Leave out the loads of up to 8 bytes a thread, unless there are so many that they must be a tile's."""
    others = [
        instruction
        for instruction in instructions
        if instruction.opcode != "LDG" or _warp_bytes(instruction) > 8 * _WARP_SIZE
    ]
    return others if len(instructions) - len(others) <= _MAX_VALUE_LOADS else instructions


def _allowed_in_flight(wait: Instruction) -> int:
    """Return how many groups of copies or products a DEPBAR leaves in flight."""
    match = re.search(r"0x([0-9a-f]+)", wait.operands)
    return int(match[1], 16) if match else 0


class _LoneWarp:
    """Counts the clocks of a warp that has its scheduler to itself, and whose global loads and `wgmma` take no time."""

    def __init__(self) -> None:
        self.clock = 0
        self.released = [0] * (_NO_SCOREBOARD + 1)  # the clock at which each scoreboard is
        self.wgmma_in_flight = False
        self.start_counting()

    def start_counting(self) -> None:
        self.counted_clocks = 0
        self.overlapped_clocks = 0
        self.drains = 0

    def run(self, instructions: list[Instruction]) -> None:
        for instruction in instructions:
            issued = max([self.clock, *(self.released[scoreboard] for scoreboard in instruction.awaits)])
            self.released[instruction.sets] = issued + _LATENCIES.get(instruction.opcode, _OTHER_LATENCY)
            elapsed = issued + max(instruction.stall_clocks, 1) - self.clock
            self.clock += elapsed
            self.counted_clocks += elapsed
            if self.wgmma_in_flight:
                self.overlapped_clocks += elapsed

            if instruction.opcode.endswith("GMMA"):
                self.wgmma_in_flight = True
            elif instruction.name.startswith("WARPGROUP.DEPBAR") and not _allowed_in_flight(instruction):
                self.drains += self.wgmma_in_flight
                self.wgmma_in_flight = False


def _count_spill_round_trips(instructions: list[Instruction]) -> int:
    """Return the longest chain of loads of spilled registers in which each waits for the one before."""
    now = 0
    arrivals = [0] * (_NO_SCOREBOARD + 1)
    for instruction in instructions:
        now = max([now, *(arrivals[scoreboard] for scoreboard in instruction.awaits)])
        if instruction.opcode == "LDL":
            arrivals[instruction.sets] = now + 1
    return now


def _count_round_trips(instructions: list[Instruction], num_passes: int) -> float:
    """Return the longest chain of global loads in which each starts only after the one before has arrived."""
    relevant = [
        instruction
        for instruction in instructions
        if instruction.awaits or instruction.opcode in (*_GLOBAL_LOADS, "LDGDEPBAR", "DEPBAR")
    ]
    now = 0  # in round trips
    arrivals = [0] * (_NO_SCOREBOARD + 1)  # by scoreboard
    copy_groups: deque[int] = deque()  # the arrival of each group of asynchronous copies in flight
    for instruction in relevant * num_passes:
        now = max([now, *(arrivals[scoreboard] for scoreboard in instruction.awaits)])
        if instruction.opcode in _GLOBAL_LOADS:
            arrivals[instruction.sets] = now + 1
        elif instruction.opcode == "LDGDEPBAR":
            copy_groups.append(now + 1)
        elif instruction.opcode == "DEPBAR" and "SB0" in instruction.operands:
            while len(copy_groups) > _allowed_in_flight(instruction):
                now = max(now, copy_groups.popleft())
    return now
