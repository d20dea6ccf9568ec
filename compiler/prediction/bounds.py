"""Names what limits a kernel, and says what to try."""

from typing import NamedTuple

ADVICE = {
    "memory": "DRAM is busy most of the time. Only fewer bytes help: narrower types, fusion, or an order of programs "
    "in which neighbours share their reads.",
    "l2": "Programs read the same bytes from L2 again and again. Try larger tiles.",
    "tensor cores": "The tensor cores are busy most of the time. Tiles of 64 rows or more use wgmma, which is faster "
    "than mma.sync; beyond that, try 8-bit inputs or fewer masked rows.",
    "issue": "The warps have too many instructions to issue. Move masks, address arithmetic and conversions out of the "
    "inner loop, or spread them over larger tiles.",
    "shared memory": "Shared memory's bandwidth is used up. Try wider tiles, and fewer transposes and layout changes.",
    "spills": "The inner loop keeps registers in memory. Try more warps or a smaller tile.",
    "latency": "Programs wait for loads, with too few bytes in flight. Try more stages, deeper tiles, or less shared "
    "memory and fewer registers, so that more programs fit on a multiprocessor.",
    "dependencies": "A program's instructions wait for each other, and too few other warps fill the gaps. Try larger "
    "tiles, or a size at which one more program fits on a multiprocessor.",
    "imbalance": "Most multiprocessors are idle while the last programs finish. Split the longest programs, start them "
    "first, or choose tiles whose grid fills the last wave.",
    "too few programs": "The grid leaves multiprocessors without work. Try smaller tiles, or split the inner loop "
    "between programs.",
    "launch": "The kernel is so short that starting it and its first loads take most of the time. Fuse it with a "
    "neighbour.",
    "library": "This is a library's kernel, which is predicted from its bytes and operations alone.",
}
_SATURATED = 0.7  # a resource that is busy for this share of the time is the bound
_TIED = 0.95
_SHORT = 2  # a kernel that takes less than this many of the shortest launches only waits for a few loads


class Symptoms(NamedTuple):
    """The figures of a prediction that tell its bounds apart."""

    busy_us: float  # without the launch
    launch_us: float  # of a kernel that makes one load
    limits_us: dict[str, float]
    programs_per_sm: float  # that do not exit at once
    tail_share: float  # of the time, in which most multiprocessors are idle
    waiting_share: float  # of a lone program's time, in which it waits for memory
    spill_share: float  # of the inner loop's instructions


def find_bound(symptoms: Symptoms) -> str:
    """Return the key of `ADVICE` that fits best."""
    resource = max(symptoms.limits_us, key=symptoms.limits_us.__getitem__)
    if symptoms.limits_us["tensor cores"] >= _TIED * symptoms.limits_us[resource]:
        resource = "tensor cores"  # relieving the other resource would gain nothing
    if symptoms.busy_us < _SHORT * symptoms.launch_us:
        return "launch"
    is_saturated = symptoms.limits_us[resource] >= _SATURATED * symptoms.busy_us
    if symptoms.spill_share > 0.1 and not (is_saturated and resource in ("memory", "tensor cores")):
        return "spills"
    if is_saturated:
        return resource
    if symptoms.tail_share > 0.3 and symptoms.programs_per_sm >= 0.75:
        return "imbalance"
    if symptoms.programs_per_sm < 0.75:
        return "too few programs"
    return "latency" if symptoms.waiting_share > 0.3 else "dependencies"
