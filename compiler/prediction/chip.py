"""The constants that describe a GPU to the time model. None belongs to an op or a shape."""

from dataclasses import dataclass

from tritium.errors import InputError
from tritium.kernels.runtime.target import Target


@dataclass(frozen=True)
class Chip:
    """A GPU. The defaults are an H100 SXM's. Clocks are a multiprocessor's (SM's), and rates are for one SM."""

    name: str = "H100 SXM"

    # From NVIDIA's documents.
    multiprocessors: int = 132
    clocks_per_us: float = 1755.0
    registers: int = 65536
    max_warps: int = 64
    max_programs: int = 32
    shared_bytes: int = 228 * 1024
    l1_bytes: int = 256 * 1024  # shared memory is carved out of it
    shared_bytes_per_clock: float = 128.0
    tensor_flops_per_clock: float = 4096.0  # in 16 bits

    # What kernels attain. These are the ones in `FITTED`.
    dram_bytes_per_us: float = 3.03e6
    partial_line_cost: float = 0.389  # what L2 and DRAM lose on each byte of a cache line that a load leaves out
    l2_bytes_per_us: float = 9.84e6  # for all SMs together
    l2_capacity_bytes: float = 28.3e6  # less than its size, since each half of L2 keeps copies of the other's lines
    port_bytes_per_clock: float = 75.0  # between one SM and L2
    dram_latency_clocks: float = 813.0
    l2_latency_clocks: float = 340.0
    wgmma_efficiency: float = 0.887  # the share of the peak; it includes the lower clock under a heavy load
    mma_efficiency: float = 0.618  # the same for `mma.sync`
    issue_efficiency: float = 0.703
    chain_factor: float = 0.816  # a lone warp's real clocks, over those that its SASS encodes
    wgmma_latency_clocks: float = 93.6  # from the end of the last product until the warps go on
    barrier_clocks: float = 60.0
    program_clocks: float = 429.0  # to start a program and to retire it
    launch_us: float = 0.937  # between two kernels of a CUDA graph
    sharpness: float = 3.55  # of `timing.soft_max`: the higher, the better two limits overlap

    # A roofline for the kernels of cuBLAS and torch.
    library_launch_us: float = 3.89
    library_bytes_per_us: float = 2.89e6
    library_flops_per_us: float = 770e6  # in 16 bits
    library_sharpness: float = 3.04


FITTED = (
    "dram_bytes_per_us",
    "partial_line_cost",
    "l2_bytes_per_us",
    "l2_capacity_bytes",
    "port_bytes_per_clock",
    "dram_latency_clocks",
    "l2_latency_clocks",
    "wgmma_efficiency",
    "mma_efficiency",
    "issue_efficiency",
    "chain_factor",
    "wgmma_latency_clocks",
    "barrier_clocks",
    "program_clocks",
    "launch_us",
    "sharpness",
)
H100 = Chip()


def chip_for(target: Target) -> Chip:
    """Return the chip that stands for a target, or refuse a target that has no time model."""
    if target.capability != 90:
        raise InputError(f"there is no time model for {target.name}; only sm_90 (an {H100.name}) has one")
    return H100
