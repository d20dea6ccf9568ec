"""Joins each measured time with the facts about its kernels, and predicts it under the conditions of the timing."""

import pickle
from dataclasses import dataclass, replace
from pathlib import Path

from tritium.compiler.prediction.analysis import analyse
from tritium.compiler.prediction.chip import Chip
from tritium.compiler.prediction.facts import LaunchFacts
from tritium.compiler.prediction.library import LibraryFacts, matmul_facts, time_library
from tritium.compiler.prediction.timing import Timing, time_launch
from tritium.perf.explain.validation.regions import Peers
from tritium.perf.explain.validation.split import Case, Matmul

_L2_BYTES = 50 * 2**20
_MATMULS_PER_REPLAY = 6  # each has its own operands


@dataclass(frozen=True)
class Overheads:
    """Fitted costs that are part of NVIDIA's timings but of no Triton kernel. No other prediction uses them."""

    replay_us: float = 0.967  # between two replays of a graph, beyond the gap between two of its kernels
    routing_us: float = 2.48  # of a CUDA kernel that chooses experts or sorts tokens, beyond its launch


@dataclass(frozen=True)
class Row:
    """One measurement, and the work that it timed. See `regions.Region` for the last four fields."""

    case: Case
    measured_us: float
    kernels: tuple[LaunchFacts | LibraryFacts, ...]  # those under test
    copied_bytes: tuple[int, ...] = ()
    num_routing_kernels: int = 0
    calls_per_replay: int = 1
    has_same_inputs: bool = True

    @property
    def kind(self) -> str:
        """The kind of the first kernel, which does most of the work."""
        return self.kernels[0].kind

    @property
    def cached_share(self) -> float:
        """The share of its bytes that are still in L2 from the last replay.

        Each half of L2 keeps copies of the other's lines, so all bytes stay only if they fit in one half.
        """
        call_bytes = sum(
            facts.distinct_bytes if isinstance(facts, LaunchFacts) else facts.bytes for facts in self.kernels
        )
        replay_bytes = call_bytes if self.has_same_inputs else call_bytes * self.calls_per_replay
        return min(max(2 - 2 * replay_bytes / _L2_BYTES, 0), 1)


def load_row(case: Case, measured_us: float, peers: Peers, cache: Path | None) -> Row:
    """Build and analyse a case's kernels, unless the folder `cache` has the result."""
    if isinstance(case.shape, Matmul):
        facts = matmul_facts(case.shape.num_tokens, case.shape.num_outputs, case.shape.num_inputs)
        return Row(case, measured_us, (facts,), calls_per_replay=_MATMULS_PER_REPLAY, has_same_inputs=False)

    path = cache / f"{case.label}.pickle" if cache else None
    if path and path.exists():
        cached: Row = pickle.loads(path.read_bytes())
        return cached
    region = peers.region(case)
    row = Row(
        case,
        measured_us,
        kernels=tuple(analyse(launch) for launch in region.launches),
        copied_bytes=tuple(region.copied_bytes),
        num_routing_kernels=region.num_routing_kernels,
        calls_per_replay=region.calls_per_replay,
        has_same_inputs=region.has_same_inputs,
    )
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(row))
    return row


def time_kernels(row: Row, chip: Chip) -> list[Timing]:
    """Predict each of a row's kernels under test."""
    chip = _with_warm_l2(chip, row.cached_share)
    return [
        time_launch(facts, chip) if isinstance(facts, LaunchFacts) else time_library(facts, chip)
        for facts in row.kernels
    ]


def predict_us(row: Row, chip: Chip, overheads: Overheads) -> float:
    """Predict what NVIDIA measured: the kernels under test, the small ones around them, and a share of the replay."""
    kernels_us = sum(timing.us for timing in time_kernels(row, chip))
    copies_us = sum(time_library(LibraryFacts("copy", num_bytes), chip).us for num_bytes in row.copied_bytes)
    routing_us = row.num_routing_kernels * (chip.launch_us + overheads.routing_us)
    return kernels_us + copies_us + routing_us + overheads.replay_us / row.calls_per_replay


def _with_warm_l2(chip: Chip, cached_share: float) -> Chip:
    """Return a chip on which L2 serves this share of what would come from DRAM. The model itself assumes a cold L2."""
    if not cached_share:
        return chip
    cold_share = 1 - cached_share
    us_in_l2 = cached_share / chip.l2_bytes_per_us
    return replace(
        chip,
        dram_bytes_per_us=chip.dram_bytes_per_us / max(cold_share, 0.01),
        dram_latency_clocks=cold_share * chip.dram_latency_clocks + cached_share * chip.l2_latency_clocks,
        library_bytes_per_us=1 / (cold_share / chip.library_bytes_per_us + us_in_l2),
    )
