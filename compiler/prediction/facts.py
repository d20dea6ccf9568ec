"""What is known about a launch before any constant of the chip is applied. These records can be pickled."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Code:
    """One pass of one warp through a piece of machine code."""

    instructions: Mapping[str, int]  # by kind: see `sass.KINDS`
    flops: float  # on tensor cores
    wgmma_flops: float  # weighted, so that each costs as much as one in 16 bits
    mma_flops: float  # the same for `mma.sync`
    operand_bytes: float  # that `wgmma` reads from shared memory
    shared_bytes: float  # that other instructions move to and from shared memory
    load_bytes: float  # from global memory, if no thread is masked
    store_bytes: float
    spill_load_bytes: float
    spill_store_bytes: float
    spill_round_trips: float  # waits for spilled registers, one after another
    chain_clocks: float  # that a lone warp takes, without its waits for global memory, barriers and `wgmma`
    overlapped: float  # the share of those clocks during which a `wgmma` is in flight
    wgmma_drains: int  # waits until no `wgmma` is in flight
    round_trips: float  # waits for global memory, one after another; 1/n with n passes' loads in flight
    tile_round_trips: float = 0.0  # the same if its few loads of single values, such as scales, took no time


@dataclass(frozen=True)
class Part:
    """A loop's body without its inner loops, or the code outside all loops. Arrays have a value a followed program."""

    code: Code
    num_warps: int
    role: int  # the group of specialised warps that runs it; 0 without specialisation
    passes: NDArray[Any]  # through `code`, which holds several trips if the loop was unrolled
    l2_bytes: NDArray[Any]  # moved between the multiprocessor and L2
    unrolled: int = 1
    is_loop: bool = True


class Reuse(NamedTuple):
    """A launch's global memory traffic, by how recently each byte was touched."""

    distinct_bytes: float
    repeated_bytes: NDArray[Any]  # entry i: bytes that a program about 2**i programs earlier has touched too
    line_fill: float = 1.0  # the share of each cache line that one load asks for, over the distinct bytes


@dataclass(frozen=True)
class LaunchFacts:
    """A built kernel, and what its programs do in one launch."""

    name: str
    kind: str  # see `analysis.kind_of`
    grid: tuple[int, ...]
    num_warps: int
    num_stages: int
    registers: int
    spilled_bytes: int  # a thread's stack frame
    shared_bytes: int
    parts: tuple[Part, ...]  # the code outside loops comes first
    reuse: Reuse
    flops: float  # of its matrix products, masked rows included
    assumptions: tuple[str, ...]  # what had to be guessed, because it depends on values that only a real run has

    @property
    def num_programs(self) -> int:
        return prod(self.grid)

    @property
    def distinct_bytes(self) -> float:
        """The bytes that it reads plus those that it writes, each counted once."""
        return self.reuse.distinct_bytes

    @property
    def requested_bytes(self) -> float:
        """The bytes that all programs move to and from L2."""
        return self.num_programs * sum(float(np.mean(part.l2_bytes)) for part in self.parts)

    @property
    def inner_loop(self) -> Part | None:
        """The loop that issues the most instructions."""
        loops = [part for part in self.parts if part.is_loop and part.passes.any()]
        return max(loops, key=lambda part: part.passes.sum() * sum(part.code.instructions.values()), default=None)
