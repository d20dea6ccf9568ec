"""The time of a kernel of cuBLAS or torch, whose code cannot be read: a roofline with fitted ceilings."""

from dataclasses import dataclass

from tritium.compiler.prediction.chip import H100, Chip
from tritium.compiler.prediction.timing import Timing, soft_max

# The bytes of an element, and the rate of products relative to 16 bits. float32 uses no tensor cores.
_DTYPES = {"bfloat16": (2, 1.0), "float16": (2, 1.0), "float32": (4, 1 / 16), "float64": (8, 1 / 16)}
_EIGHT_BITS = (1, 2.0)


@dataclass(frozen=True)
class LibraryFacts:
    """One call of a library."""

    name: str
    bytes: float
    flops: float = 0.0  # of matrix products
    dtype: str = "bfloat16"
    shape: tuple[int, int, int] | None = None  # (m, n, k) of a plain matrix product

    @property
    def kind(self) -> str:
        return "library matmul" if self.flops else "library other"


def matmul_facts(m: int, n: int, k: int, dtype: str = "bfloat16") -> LibraryFacts:
    """Return the facts about a product of [m, k] and [k, n]. One of 8-bit inputs has a 16-bit result."""
    size, _ = _DTYPES.get(dtype, _EIGHT_BITS)
    return LibraryFacts("mm", (m + n) * k * size + m * n * max(size, 2), 2 * m * n * k, dtype, (m, n, k))


def time_library(facts: LibraryFacts, chip: Chip = H100) -> Timing:
    """Predict a library call's time inside a CUDA graph."""
    _, relative_rate = _DTYPES.get(facts.dtype, _EIGHT_BITS)
    limits_us = {
        "memory": facts.bytes / chip.library_bytes_per_us,
        "tensor cores": facts.flops / (relative_rate * chip.library_flops_per_us),
    }
    roofline_us = max(facts.bytes / chip.dram_bytes_per_us, limits_us["tensor cores"])
    busy_us = max(soft_max(chip.library_sharpness, *limits_us.values()), roofline_us)
    launch_us = chip.library_launch_us if facts.flops else chip.launch_us
    bound = "launch" if busy_us < launch_us else max(limits_us, key=limits_us.__getitem__)
    return Timing(launch_us + busy_us, bound, limits_us, roofline_us, facts.bytes)
