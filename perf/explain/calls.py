"""Predicts the time of one call of an op, which may start several kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from tritium.compiler.ahead_of_time import Build
from tritium.compiler.prediction.accuracy import describe_error
from tritium.compiler.prediction.bounds import ADVICE
from tritium.compiler.prediction.chip import Chip, chip_for
from tritium.compiler.prediction.facts import LaunchFacts
from tritium.compiler.prediction.library import LibraryFacts, time_library
from tritium.compiler.prediction.timing import Timing, peak_flops_per_us, time_launch
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.registry import Config, Implementation, Op, Sample
from tritium.kernels.runtime.target import Target
from tritium.perf.explain.recording import record


class Part(NamedTuple):
    """One kernel of a call, and its predicted time."""

    facts: LaunchFacts | LibraryFacts
    timing: Timing
    build: Build | None = None  # of a Triton kernel


@dataclass(frozen=True)
class CallPrediction:
    """The predicted time of a call. What describes one kernel, such as `bound`, is that of its longest."""

    config: Config
    parts: list[Part]
    roofline_us: float  # from the op's declared cost

    @property
    def us(self) -> float:
        return max(sum(part.timing.us for part in self.parts), self.roofline_us)

    @property
    def longest(self) -> Part:
        """The kernel that takes the longest. A call that starts none has an empty one."""
        nothing = LibraryFacts("nothing", 0)
        return max(self.parts, key=lambda part: part.timing.us, default=Part(nothing, time_library(nothing)))

    @property
    def bound(self) -> str:
        return self.longest.timing.bound

    @property
    def advice(self) -> str:
        is_library = isinstance(self.longest.facts, LibraryFacts) and self.bound != "launch"
        return ADVICE["library" if is_library else self.bound]

    @property
    def kind(self) -> str:
        return self.longest.facts.kind

    @property
    def error(self) -> str:
        """The held-out error of this kind of kernel in words, or "unvalidated"."""
        return describe_error(self.kind)

    @property
    def registers(self) -> int:
        return self._of_longest_launch(lambda facts: facts.registers)

    @property
    def shared_bytes(self) -> int:
        return self._of_longest_launch(lambda facts: facts.shared_bytes)

    @property
    def spilled_bytes(self) -> int:
        return self._of_longest_launch(lambda facts: facts.spilled_bytes)

    @property
    def occupancy(self) -> float:
        launches = self._launches()
        return launches[0][1].occupancy if launches else 0.0

    def _launches(self) -> list[tuple[LaunchFacts, Timing]]:
        """Return the Triton kernels, the longest first."""
        launches = [(part.facts, part.timing) for part in self.parts if isinstance(part.facts, LaunchFacts)]
        return sorted(launches, key=lambda launch: -launch[1].us)

    def _of_longest_launch(self, read: Callable[[LaunchFacts], int]) -> int:
        launches = self._launches()
        return read(launches[0][0]) if launches else 0


def predict_work(function: Callable[[], object], target: Target, chip: Chip | None = None) -> list[Part]:
    """Predict each kernel that a function would start. The function runs, but its kernels do not."""
    chip = chip or chip_for(target)
    parts = []
    for facts, build in record(function, target):
        timing = time_launch(facts, chip) if isinstance(facts, LaunchFacts) else time_library(facts, chip)
        parts.append(Part(facts, timing, build))
    return parts


def predict_call(
    op: Op,
    implementation: Implementation,
    sample: Sample,
    target: Target,
    config: Config | None = None,
    chip: Chip | None = None,
) -> CallPrediction:
    """Predict an implementation's time on a sample, with `config` or else as it configures itself untuned."""
    chip = chip or chip_for(target)
    chosen = implementation.configure(target, *sample.args[: op.required]) if config is None else config
    binding = Binding(op, replace(implementation, default=lambda *_: chosen), target)
    if binding.prepare:
        binding.prepare(sample.layout)
    parts = predict_work(lambda: binding.run(*sample.args), target, chip)

    cost = op.cost(*sample.args)
    eight_bits = any(_multiplies_eight_bits(part.facts) for part in parts)
    roofline_us = max(cost.bytes / chip.dram_bytes_per_us, cost.flops / peak_flops_per_us(chip, eight_bits))
    return CallPrediction(dict(chosen), parts, roofline_us)


def _multiplies_eight_bits(facts: LaunchFacts | LibraryFacts) -> bool:
    if isinstance(facts, LaunchFacts):
        return facts.kind.endswith("fp8")
    return facts.dtype.startswith(("float8", "int8"))
