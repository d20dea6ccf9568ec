"""Builds a launch's kernel, and joins what its machine code costs with how often each program runs it."""

import re
import subprocess
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import log2, prod
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tritium.compiler.ahead_of_time import Build, build
from tritium.compiler.prediction.dataflow import Access, Dataflow, access_of, dot_flops
from tritium.compiler.prediction.facts import Code, LaunchFacts, Part
from tritium.compiler.prediction.ir import Region, element_bytes, parse_kernel
from tritium.compiler.prediction.programs import Section, follow_programs
from tritium.compiler.prediction.sass import Listing, Loop, read_listing
from tritium.errors import InputError
from tritium.kernels.runtime.launch import Launch
from tritium.kernels.runtime.target import TARGETS, Target

_WARP_SIZE = 32
_MAX_MISMATCH = 4  # see `_mismatch`
_MAX_SHORT_SHARE = 0.7  # of a section's code; a pass that skips less counts as a fraction of a full one
_NEGLIGIBLE_PASSES = 1e-6


class CannotRun(InputError):
    """The kernel builds, but a GPU would refuse to start it."""


class Analysis(NamedTuple):
    """The facts about a launch, with what cannot be pickled."""

    facts: LaunchFacts
    build: Build
    written: list[Tensor]  # the arguments that the kernel stores to


class _Kernel(NamedTuple):
    """What is read once from each built kernel."""

    body: Region
    dataflow: Dataflow
    listing: Listing
    num_warps: int  # without those of specialised groups


def analyse(launch: Launch, target: Target = TARGETS["sm_90"]) -> LaunchFacts:
    """Return the facts about a launch of any Triton kernel.

    Integer tensors on the CPU are read, and so are small float32 ones from which the kernel loads single settings.
    """
    return analyse_fully(launch, target).facts


def analyse_fully(launch: Launch, target: Target, unwritten: Collection[int] = ()) -> Analysis:
    """Analyse a launch. `unwritten` has the `storage_id` of each tensor whose values mean nothing."""
    built = build(launch, target)
    if built.shared_bytes > target.shared_bytes:
        raise CannotRun(
            f"{launch.name} needs {built.shared_bytes:,} bytes of shared memory, "
            f"and {target.name} has {target.shared_bytes:,}"
        )
    compiled = built.compiled
    kernel = _read_kernel(compiled)
    arguments = list(_runtime_arguments(launch, compiled.src.signature))
    trace = follow_programs(kernel.body, kernel.dataflow, arguments, launch.grid, kernel.num_warps, unwritten)
    facts = LaunchFacts(
        name=launch.name,
        kind=kind_of(trace.sections, kernel.dataflow, kernel.listing),
        grid=tuple(launch.grid),
        num_warps=compiled.metadata.num_warps,
        num_stages=compiled.metadata.num_stages,
        registers=built.registers,
        spilled_bytes=built.spilled_bytes,
        shared_bytes=built.shared_bytes,
        parts=_join(trace.sections, kernel.listing),
        reuse=trace.memory.reuse(),
        flops=prod(launch.grid) * sum(float(section.flops.mean()) for section in trace.sections),
        assumptions=tuple(trace.assumptions),
    )
    return Analysis(facts, built, trace.memory.written())


def disassemble(compiled: Any) -> str:
    """Return a compiled kernel's SASS with its encoding. That takes half a second, so Triton's cache keeps it."""
    import triton

    cache = triton.runtime.cache.get_cache_manager(compiled.hash)
    if path := cache.get_file("listing.sass"):
        with open(path) as file:
            return file.read()
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", "-hex", cubin.name]
        padded = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    text = re.sub(r" {2,}", "  ", padded)
    cache.put(text, "listing.sass", binary=False)
    return text


@lru_cache(maxsize=256)
def _read_kernel(compiled: Any) -> _Kernel:
    gpu_ir = compiled.asm["ttgir"]
    # TTIR has the loops as they were written, before pipelining. A Gluon kernel has none, and is never pipelined.
    body = parse_kernel(compiled.asm.get("ttir", gpu_ir))
    ring_depths = re.findall(r"local_alloc[^\n]*-> !ttg\.memdesc<(\d+)x\d+x\d+x", gpu_ir)
    listing = read_listing(disassemble(compiled), max(map(int, ring_depths), default=1))
    num_warps = int(re.findall(r'"ttg\.num-warps" = (\d+)', gpu_ir)[0])
    return _Kernel(body, Dataflow(body), listing, num_warps)


def _runtime_arguments(launch: Launch, signature: dict[str, Any]) -> Iterator[Any]:
    """Yield a value for each argument of the IR's function, which has none for what Triton made a constant."""

    def flatten(value: Any, kind: Any) -> Iterator[Any]:
        if isinstance(kind, tuple):
            for item, item_kind in zip(value, kind, strict=True):
                yield from flatten(item, item_kind)
        elif kind.startswith("tensordesc"):
            yield from (value, *value.shape, *value.strides)
        elif kind.startswith("*") and not isinstance(value, Tensor):
            yield getattr(value, "base", None)  # from `triton.reinterpret`
        elif kind != "constexpr":
            yield value

    passed = dict(zip(launch.kernel.arg_names, launch.args, strict=False)) | launch.constants
    for parameter in launch.kernel.params:
        yield from flatten(passed.get(parameter.name, parameter.default), signature[parameter.name])


def _accesses(section: Section, is_store: bool) -> list[Access]:
    accesses = filter(None, map(access_of, section.operations))
    return [access for access in accesses if access.is_store == is_store]


def _has_exponentials(section: Section) -> bool:
    return any(operation.name in ("math.exp", "math.exp2") for operation in section.operations)


def _amounts(section: Section, loop: Loop) -> list[tuple[float, float]]:
    """Return a warp's products, loads and stores: each in one trip of the IR's loop, and in one pass of the SASS's."""

    def pointer_bytes(is_store: bool) -> float:
        # Every thread loads at least one element, even of a tile that has fewer. TMA needs no such instructions.
        accesses = [access for access in _accesses(section, is_store) if access.indices is None]
        return sum(
            max(access.num_bytes / section.num_warps, _WARP_SIZE * element_bytes(access.element)) for access in accesses
        )

    flops = sum(map(dot_flops, section.operations)) / section.num_warps
    # A product in full float32 uses no tensor cores: each FFMA is two operations in each thread.
    machine_flops = loop.code.flops
    if flops and not machine_flops:
        machine_flops = 2 * _WARP_SIZE * loop.code.instructions.get("float", 0)
    return [
        (flops, machine_flops),
        (pointer_bytes(is_store=False), loop.code.load_bytes),
        (pointer_bytes(is_store=True), loop.code.store_bytes),
    ]


def _unroll_factor(section: Section, loop: Loop) -> int:
    """Return how many trips of the IR's loop one pass of the SASS's loop makes."""
    ratios = [built / written for written, built in _amounts(section, loop) if written and built]
    # Warps that repeat each other's work raise a ratio too, so the smallest counts, rounded down to a power of two.
    return 1 << int(log2(max(1.03 * min(ratios, default=1), 1)))


def _mismatch(section: Section, loop: Loop) -> int:
    """Return how unlike a loop of the IR and a loop of the SASS are. 0 means that nothing tells them apart."""
    unrolled = _unroll_factor(section, loop)
    mismatch = 0
    for (written, built), penalty in zip(_amounts(section, loop), (5, 3, 2), strict=True):
        if written and built:
            # Threads that repeat each other's loads or products can double an amount, so that much means nothing.
            mismatch += min(int(abs(log2(built / written / unrolled)) / 1.5), 2)
        elif written or built:
            mismatch += penalty
    mismatch += _has_exponentials(section) != loop.has_exponentials
    mismatch += bool(section.inner) != loop.has_inner_loops
    return mismatch


def _with_l1_hits(code: Code, miss_share: float) -> Code:
    """Return a loop's code when only this share of its loads of single values has to wait for L2 or DRAM."""
    round_trips = code.tile_round_trips + miss_share * (code.round_trips - code.tile_round_trips)
    return replace(code, round_trips=round_trips)


def _join(sections: list[Section], listing: Listing) -> tuple[Part, ...]:
    """Pair each loop of the IR with the loop of the SASS that is most like it. Loops that are alike pair up in order.

    A loop of the IR that is left over was unrolled completely, so its instructions are among its parent's. One of the
    SASS that is left over holds the last few trips of an unrolled loop.
    """
    outermost, *written_loops = sections
    pairs = sorted(
        (_mismatch(section, loop), section_number, loop_number)
        for (section_number, section), (loop_number, loop) in product(
            enumerate(written_loops), enumerate(listing.loops)
        )
    )
    partners: dict[Section, int] = {}
    for mismatch, section_number, loop_number in pairs:
        section = written_loops[section_number]
        if mismatch <= _MAX_MISMATCH and section not in partners and loop_number not in partners.values():
            partners[section] = loop_number

    parts = _parts(outermost, listing.outside_loops, 1, partners)
    for section in written_loops:
        if section in partners:
            loop = listing.loops[partners[section]]
            loop = loop._replace(code=_with_l1_hits(loop.code, section.vector_miss_share))
            parts += _parts(section, loop, _unroll_factor(section, loop), partners)
    return tuple(parts)


def _parts(section: Section, loop: Loop, unrolled: int, paired: Collection[Section]) -> list[Part]:
    """Return a section's part, and a second one for the passes that skip much of it, if there are any.

    They take in the inner loops that are not `paired` with loops of the SASS.
    """
    work = section.work
    weight = section.weight
    l2_bytes = section.l2_bytes
    absorbed = [inner for inner in section.inner if inner not in paired]
    while absorbed:
        inner = absorbed.pop()
        copies = np.max(inner.runs / np.maximum(section.entries, 1))
        work = work + inner.work
        weight += copies * inner.weight
        l2_bytes = l2_bytes + inner.l2_bytes
        absorbed += [innermost for innermost in inner.inner if innermost not in paired]

    part = Part(loop.code, section.num_warps, section.role, work / weight / unrolled, l2_bytes, unrolled)
    part = replace(part, is_loop=section.parent is not None)
    short_weight = section.weight - section.skippable_weight
    short_share = sum(loop.short_code.instructions.values()) / max(sum(loop.code.instructions.values()), 1)
    if unrolled > 1 or max(short_weight / weight, short_share) > _MAX_SHORT_SHARE:
        return [part]
    # A pass that takes some branches and not others counts partly as a full one, and partly as a short one.
    full_passes = np.clip((work - section.entries * short_weight) / (weight - short_weight), 0, section.entries)
    short_passes = section.entries - full_passes
    if short_passes.max() < _NEGLIGIBLE_PASSES:
        return [part]
    full_bytes = l2_bytes * (full_passes > 0)
    return [
        replace(part, passes=full_passes, l2_bytes=full_bytes),
        replace(part, code=loop.short_code, passes=short_passes, l2_bytes=l2_bytes - full_bytes),
    ]


def kind_of(sections: list[Section], dataflow: Dataflow, listing: Listing) -> str:
    """Return the kind of a kernel, under which its held-out error is filed. It depends on the code, not on its name."""
    busiest = max(sections, key=lambda section: section.flops.sum())
    if not busiest.flops.any() or not any(loop.code.flops for loop in (listing.outside_loops, *listing.loops)):
        return "streaming"

    loads = _accesses(busiest, is_store=False)
    num_dots = sum(1 for operation in busiest.operations if dot_flops(operation))
    if num_dots > 1 and busiest.parent and _has_exponentials(busiest):
        kind = "attention"
    elif any(dataflow.is_gathered(load) for load in loads):
        kind = "gathered matmul"
    else:
        kind = "matmul"

    dot_inputs = [operation.types[0].element for operation in busiest.operations if dot_flops(operation)]
    if any(element_bytes(element) == 1 for element in dot_inputs):
        return f"{kind} fp8"
    tile_loads = [load for load in loads if sum(size > 1 for size in load.shape) > 1]
    if any(load.element.startswith(("i", "f8")) for load in tile_loads):
        return f"{kind} dequantising"
    return kind
