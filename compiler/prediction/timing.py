"""The time model: arithmetic on a launch's facts and a chip's constants.

1. Each program gets the time that it would take alone on a multiprocessor (SM), and its demand on each of the SM's
   pipes, on L2 and on DRAM.
2. The programs start in order, as slots on the SMs become free.
3. Between any two starts or ends, all running programs slow down until their demands fit the hardware.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tritium.compiler.prediction.bounds import ADVICE, Symptoms, find_bound
from tritium.compiler.prediction.chip import H100, Chip
from tritium.compiler.prediction.facts import Code, LaunchFacts, Part
from tritium.kernels.runtime.language import cdiv

Array = NDArray[Any]
_WARP_SIZE = 32
_SCHEDULERS = 4  # in an SM; each has its own arithmetic pipes and tensor core
_REGISTER_GRANULE = 8
_RESERVED_SHARED_BYTES = 1024  # for each program
_DEFAULT_SHARED_BYTES = 48 * 1024
_MAX_SCHEDULED = 1 << 13  # a larger grid takes proportionally longer


@dataclass(frozen=True)
class Timing:
    """The predicted time of one kernel."""

    us: float  # with the overhead of its launch
    bound: str  # what limits it: a key of `bounds.ADVICE`
    limits_us: dict[str, float]  # for each resource, the time if nothing else mattered and all SMs shared the work
    roofline_us: float
    dram_bytes: float
    occupancy: float = 0.0  # the share of an SM's warps that its resident programs fill
    resident: int = 0  # programs that fit on an SM at once
    waves: float = 0.0

    @property
    def advice(self) -> str:
        """A sentence that says what the bound means, and what to try."""
        return ADVICE[self.bound]


def soft_max(sharpness: float, *values: Any) -> Any:
    """Return a little more than the largest value when others are near it: two busy resources delay each other."""
    return sum(value**sharpness for value in values) ** (1 / sharpness)


def resident_programs(facts: LaunchFacts, chip: Chip) -> int:
    """Return how many programs fit on an SM at once."""
    warp_registers = cdiv(facts.registers, _REGISTER_GRANULE) * _REGISTER_GRANULE * _WARP_SIZE
    warps = min(chip.registers // _SCHEDULERS // warp_registers * _SCHEDULERS, chip.max_warps)
    by_shared_memory = chip.shared_bytes // (facts.shared_bytes + _RESERVED_SHARED_BYTES)
    return int(max(min(warps // facts.num_warps, by_shared_memory, chip.max_programs), 1))


def time_launch(facts: LaunchFacts, chip: Chip = H100) -> Timing:
    """Predict a launch's time inside a CUDA graph, with none of its data in L2 at the start."""
    resident = resident_programs(facts, chip)
    slots = resident * chip.multiprocessors
    dram_bytes = _dram_bytes(facts, chip, slots)
    dram_share = min(dram_bytes / max(facts.requested_bytes, 1), 1)
    programs = _time_programs(facts, chip, resident, dram_share)
    byte_cost = 1 + chip.partial_line_cost * (1 / facts.reuse.line_fill - 1)
    schedule = _run(programs, facts.num_programs, dram_bytes, byte_cost, slots, chip)

    def spread_us(clocks: Array) -> float:
        return float(clocks.mean()) * facts.num_programs / chip.multiprocessors / chip.clocks_per_us

    limits_us = {
        "memory": byte_cost * dram_bytes / chip.dram_bytes_per_us,
        "l2": byte_cost * float(programs.l2_bytes.mean()) * facts.num_programs / chip.l2_bytes_per_us,
        **{pipe: spread_us(clocks) for pipe, clocks in programs.pipe_clocks.items() if pipe != "port"},
    }
    flops_per_us = peak_flops_per_us(chip, eight_bits=facts.kind.endswith("fp8"))
    roofline_us = max(facts.distinct_bytes / chip.dram_bytes_per_us, facts.flops / flops_per_us)
    busy_us = max(schedule.us, roofline_us)

    is_working = programs.alone_clocks > 0.25 * programs.alone_clocks.mean() + chip.program_clocks
    loop = facts.inner_loop or facts.parts[0]
    symptoms = Symptoms(
        busy_us=busy_us,
        launch_us=least_us(0, chip),
        limits_us=limits_us,
        programs_per_sm=float(is_working.mean()) * facts.num_programs / chip.multiprocessors,
        tail_share=schedule.tail_share,
        waiting_share=float(programs.waiting_clocks.sum() / programs.alone_clocks.sum()),
        spill_share=loop.code.instructions.get("spill", 0) / max(sum(loop.code.instructions.values()), 1),
    )
    return Timing(
        us=chip.launch_us + busy_us,
        bound=find_bound(symptoms),
        limits_us=limits_us,
        roofline_us=roofline_us,
        dram_bytes=dram_bytes,
        occupancy=resident * facts.num_warps / chip.max_warps,
        resident=resident,
        waves=facts.num_programs / slots,
    )


def least_us(roofline_us: float, chip: Chip) -> float:
    """Return a time that no kernel is predicted to beat: its launch, and then its roofline or a single load."""
    one_load_us = (chip.program_clocks + chip.dram_latency_clocks) / chip.clocks_per_us
    return chip.launch_us + max(roofline_us, one_load_us)


def peak_flops_per_us(chip: Chip, eight_bits: bool) -> float:
    """Return the rate of all tensor cores together."""
    flops_per_us = chip.tensor_flops_per_clock * chip.multiprocessors * chip.clocks_per_us
    return 2 * flops_per_us if eight_bits else flops_per_us


def _dram_bytes(facts: LaunchFacts, chip: Chip, slots: int) -> float:
    """Return the distinct bytes, plus those that have left L2 by the time that another program wants them."""
    distinct_bytes = facts.reuse.distinct_bytes
    repeated_bytes = facts.reuse.repeated_bytes
    distances = 2.0 ** np.arange(len(repeated_bytes))
    # Programs of one wave run in step and share their reads. A byte must last in L2 only to reach a later wave.
    crosses_waves = np.minimum(distances / slots, 1) if facts.num_programs > slots else np.zeros_like(distances)
    windows = np.maximum(distances, slots)
    new_in_window = distinct_bytes + (repeated_bytes * np.minimum(distances / windows[:, None], 1)).sum(axis=1)
    footprints = np.minimum(new_in_window * np.minimum(windows / facts.num_programs, 1), distinct_bytes)
    evicted = np.clip(footprints / chip.l2_capacity_bytes - 1, 0, 1)
    return float(distinct_bytes + (repeated_bytes * crosses_waves * evicted).sum())


class _Programs(NamedTuple):
    """The costs of each followed program."""

    alone_clocks: Array  # from its start to its end, alone on an SM
    waiting_clocks: Array  # the part of that in which it only waits for memory
    pipe_clocks: dict[str, Array]  # for which it occupies each resource of the SM
    l2_bytes: Array


def _pipe_clocks(code: Code, num_warps: int, chip: Chip) -> dict[str, float]:
    """Return for how many clocks one pass of all the warps occupies each resource of an SM."""
    counts = defaultdict(int, code.instructions)
    # A scheduler issues one instruction a clock. Half-rate pipes take two clocks for a warp, and the special one eight.
    issue_clocks = max(
        sum(counts.values()),
        2 * (counts["integer"] + counts["compare"] + counts["convert"]),
        2 * counts["multiply"],
        8 * counts["special"],
    )
    tensor_flops = code.wgmma_flops / chip.wgmma_efficiency + code.mma_flops / chip.mma_efficiency
    l1_bytes = code.operand_bytes + code.shared_bytes + code.spill_load_bytes + code.spill_store_bytes
    return {
        "tensor cores": num_warps * tensor_flops / chip.tensor_flops_per_clock,
        "issue": num_warps * issue_clocks / _SCHEDULERS / chip.issue_efficiency,
        "shared memory": num_warps * l1_bytes / chip.shared_bytes_per_clock,
    }


def _pass_clocks(part: Part, pipes: dict[str, float], spill_miss_share: float, chip: Chip) -> tuple[float, float]:
    """Return the clocks of one pass if memory took no time, and those of them that delay its next loads."""
    code = part.code
    operand_clocks = part.num_warps * code.operand_bytes / chip.shared_bytes_per_clock
    wgmma_clocks = max(pipes["tensor cores"], operand_clocks) if code.wgmma_flops else 0.0
    mma_clocks = 0.0 if code.wgmma_flops else pipes["tensor cores"]
    chain_clocks = chip.chain_factor * code.chain_clocks
    shared_clocks = pipes["shared memory"] - operand_clocks
    warp_clocks = soft_max(chip.sharpness, chain_clocks, pipes["issue"], shared_clocks, mma_clocks)
    warp_clocks += spill_miss_share * code.spill_round_trips * chip.l2_latency_clocks
    warp_clocks += chip.barrier_clocks * code.instructions.get("barrier", 0)

    # The warps of a program run in step, so only what they do while a wgmma is in flight overlaps with it.
    overlapped_clocks = code.overlapped * warp_clocks
    clocks = warp_clocks - overlapped_clocks + soft_max(chip.sharpness, overlapped_clocks, wgmma_clocks)
    clocks += code.wgmma_drains * chip.wgmma_latency_clocks
    return clocks, clocks if code.wgmma_drains else warp_clocks


def _spill_miss_share(facts: LaunchFacts, chip: Chip, resident: int) -> float:
    """Return the share of spilled registers that L1 has no room for, so that they come back from L2."""
    if not facts.spilled_bytes:
        return 0
    # Triton asks for all the shared memory that an SM can have if a kernel needs more than CUDA's default limit.
    carved_out = chip.shared_bytes if facts.shared_bytes > _DEFAULT_SHARED_BYTES else resident * facts.shared_bytes
    frames_bytes = resident * facts.num_warps * _WARP_SIZE * facts.spilled_bytes
    return max(1 - (chip.l1_bytes - carved_out) / frames_bytes, 0)


def _time_programs(facts: LaunchFacts, chip: Chip, resident: int, dram_share: float) -> _Programs:
    # A tile arrives with its slowest line, so a few misses in L2 already cost much of DRAM's latency.
    latency = chip.l2_latency_clocks + (chip.dram_latency_clocks - chip.l2_latency_clocks) * dram_share**0.5
    spill_miss_share = _spill_miss_share(facts, chip, resident)

    zeros = np.zeros(len(facts.parts[0].passes))
    role_clocks: defaultdict[int, Array] = defaultdict(lambda: zeros)
    pipe_clocks: defaultdict[str, Array] = defaultdict(lambda: zeros)
    waiting_clocks = zeros
    l2_bytes = zeros
    for part in facts.parts:
        code = part.code
        pipes = _pipe_clocks(code, part.num_warps, chip)
        clocks, blocking_clocks = _pass_clocks(part, pipes, spill_miss_share, chip)
        spill_bytes = code.spill_store_bytes + spill_miss_share * code.spill_load_bytes  # L1 writes through
        moved_bytes = part.l2_bytes + part.passes * part.num_warps * spill_bytes
        transfer_clocks = moved_bytes / chip.port_bytes_per_clock

        # With n passes' loads in flight, n passes take at least one round trip and the pass that uses its data.
        load_to_load = part.passes * code.round_trips * latency
        load_to_load = load_to_load + min(code.round_trips, 1) * (part.passes * blocking_clocks + transfer_clocks)
        part_clocks = np.maximum(np.maximum(part.passes * clocks, transfer_clocks), load_to_load)

        role_clocks[part.role] = role_clocks[part.role] + part_clocks
        waiting_clocks = waiting_clocks + part_clocks - part.passes * clocks
        l2_bytes = l2_bytes + moved_bytes
        for pipe, pass_clocks in pipes.items():
            pipe_clocks[pipe] = pipe_clocks[pipe] + part.passes * pass_clocks
    pipe_clocks["port"] = l2_bytes / chip.port_bytes_per_clock
    pipe_clocks["shared memory"] = pipe_clocks["shared memory"] + l2_bytes / chip.shared_bytes_per_clock

    alone_clocks = chip.program_clocks + role_clocks.pop(0)
    busiest_pipe = np.max(list(pipe_clocks.values()), axis=0)
    if role_clocks:  # groups of specialised warps run side by side, and compete for the pipes
        alone_clocks = alone_clocks + soft_max(chip.sharpness, np.max(list(role_clocks.values()), axis=0), busiest_pipe)
    return _Programs(np.maximum(alone_clocks, busiest_pipe), waiting_clocks, dict(pipe_clocks), l2_bytes)


class _Schedule(NamedTuple):
    us: float
    tail_share: float  # of that time, in which over half of the SMs have no program


def _start_times(durations: Array, slots: int) -> Array:
    """Return when each program starts, if each in turn takes the first slot that becomes free."""
    if len(durations) <= slots or durations.min() == durations.max():
        return np.arange(len(durations)) // slots * durations
    ends = durations[:slots].tolist()
    heapq.heapify(ends)
    later_starts = [heapq.heapreplace(ends, ends[0] + duration) for duration in durations[slots:].tolist()]
    return np.concatenate([np.zeros(slots), later_starts])


def _run(
    programs: _Programs, num_programs: int, dram_bytes: float, byte_cost: float, slots: int, chip: Chip
) -> _Schedule:
    """Schedule the programs as if each ran alone, then stretch each interval by the contention in it.

    `byte_cost` is what a byte costs L2 and DRAM, relative to one of a whole cache line.
    """
    num_followed = len(programs.alone_clocks)
    num_scheduled = min(num_programs, max(_MAX_SCHEDULED, num_followed, 8 * slots))
    chosen = np.arange(num_scheduled) * num_followed // num_scheduled
    durations = programs.alone_clocks[chosen]
    starts = _start_times(durations, slots)
    events = np.concatenate([starts, starts + durations])
    order = np.argsort(events, kind="stable")
    intervals = np.diff(events[order])
    lasting = intervals > 1e-6
    intervals = intervals[lasting]

    def sum_of_running(values: Array) -> Array:
        return np.maximum(np.cumsum(np.concatenate([values, -values])[order])[:-1][lasting], 0)

    sharpness = chip.sharpness
    num_running = np.maximum(sum_of_running(np.ones(num_scheduled)), 1)
    sm_clocks = soft_max(2 * sharpness, *programs.pipe_clocks.values())[chosen]
    sm_use = np.minimum(sum_of_running(sm_clocks / durations) / num_running, 1)  # by one program
    neighbours = np.ceil(num_running / chip.multiprocessors)
    # A program's own use of the SM is part of its time alone, so only the others' can slow it.
    sm_slowdown = (1 - sm_use**sharpness + (neighbours * sm_use) ** sharpness) ** (1 / sharpness)

    l2_bytes_per_us = byte_cost * sum_of_running(programs.l2_bytes[chosen] / durations) * chip.clocks_per_us
    dram_share = dram_bytes / max(float(programs.l2_bytes.mean()) * num_programs, 1)
    l2_use = l2_bytes_per_us / chip.l2_bytes_per_us
    dram_use = l2_bytes_per_us * dram_share / chip.dram_bytes_per_us

    clocks = intervals * soft_max(sharpness, sm_slowdown, l2_use, dram_use)
    tail_share = clocks[num_running < chip.multiprocessors / 2].sum() / clocks.sum()
    return _Schedule(float(clocks.sum()) / chip.clocks_per_us * num_programs / num_scheduled, float(tail_share))
