"""The check of an implementation on samples that are grown until they span several blocks.

Growing multiplies one of a sample's sizes by a factor (see `growth`). A loop repeats if it runs at least twice.
"""

import math
import time
from copy import deepcopy
from itertools import combinations, product
from typing import NamedTuple

from torch import Tensor

from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.launch import Launch
from tritium.kernels.runtime.registry import Implementation, Op, Sample
from tritium.kernels.runtime.target import INTERPRETER
from tritium.perf.check.calls import launches
from tritium.perf.check.configurations import ConfigurationTrials, covering, run_round_robin
from tritium.perf.check.diagnosis import FAULT_KIND_BY_DTYPE, right_outcomes
from tritium.perf.check.faults import Fault, Kind, Site
from tritium.perf.check.findings import TooCostly
from tritium.perf.check.growth import GrownCase, Growth, grow, growths, size_arguments, sizes_of
from tritium.perf.check.trials import (
    Case,
    Outcome,
    accumulator_fault,
    attempt,
    cpu_dtypes,
    first_program_trips,
    may_match_by_chance,
    own_samples,
)

_MIN_BLOCK = 4096  # a launcher may cap its block at a size that no small sample shows
_LARGEST_BLOCK = 32768
_MAX_ELEMENTS = 1 << 21  # in all the tensors of a grown sample
_MAX_SECONDS = 0.1  # to make one sample: an op's `realize` may take time and memory quadratic in a size
# In units of `Findings.work`, about 20,000 of which take a second.
_SAMPLE_BUDGET = 6000
_GROWTH_BUDGET = 60_000  # once it is spent, no further small sample is grown
_LOOP_BUDGET = 300_000  # for a sample on which a loop at last repeats
_TWO_SIZES_BUDGET = 30_000  # for all the samples in which two sizes are grown
_CHECK_BUDGET = 130_000  # for the whole check; the part that growing leaves goes to other configurations


class Grown(NamedTuple):
    """A sample that was made `factor` times larger in one size."""

    growth: Growth
    factor: int
    sample: Sample


def check_sizes(op: Op, implementation: Implementation) -> str:
    """Run an implementation on grown samples. Raise a `Fault` if one is wrong, else return a note on what ran."""
    return _SizeCheck(op, implementation).run()


class _SizeCheck:
    """Grows an implementation's samples, and keeps count of how far its loops and grids have been driven."""

    def __init__(self, op: Op, implementation: Implementation) -> None:
        self.op = op
        self.implementation = implementation
        self.dtypes = cpu_dtypes(implementation)
        self.configs = covering(implementation.space) if implementation.space else []
        self.trips: dict[Site, int] = {}
        self.programs: dict[tuple[str, int], int] = {}
        self.fingerprints: set[str] = set()  # of the samples that have run
        self.trials: list[ConfigurationTrials] = []  # one for each grown sample
        self.work = 0
        self.two_sizes_work = 0
        self.num_two_sizes = 0  # samples that have run with two sizes grown

    def run(self) -> str:
        """Grow the samples, raise a `Fault` if one goes wrong, and return a note on what was covered."""
        outcomes = right_outcomes(self.op, self.implementation, self.dtypes[0])
        if not outcomes:
            return "no sample is of a size that it runs"
        self._record_coverage(outcomes)
        long_outcomes = self._try_long_samples()
        numbers = size_arguments([outcome.case.sample for outcome in outcomes])
        representatives = _representatives(outcomes)
        for index in representatives:
            if self.trials and self.work > _GROWTH_BUDGET:
                break
            base = outcomes[index]
            grown = [self._grow(index, base, ways) for ways in growths(self.op, base.case.sample, numbers)]
            self._grow_in_pairs(base, [single for single in grown if single and single.growth.size])

        pairs = run_round_robin(self.trials, self.configs, _CHECK_BUDGET - self.work)
        for trial in self.trials:
            self._record_coverage(trial.outcomes)
        for index in representatives:
            for ways in growths(self.op, outcomes[index].case.sample, numbers):
                if self._has_short_loop(outcomes[index]):
                    self._grow_until_a_loop_repeats(index, outcomes[index], ways)
        self._assert_loops_repeat(outcomes + long_outcomes)

        notes = [f"{len(self.trials)} grown samples" if self.trials else "no sample could be grown"]
        if self.num_two_sizes:
            notes.append(f"{self.num_two_sizes} with two sizes grown")
        if self.trips:
            notes.append("every loop repeats")
        if self.trials and self.configs:
            notes.append(pairs)
        for (kernel, axis), programs in self.programs.items():
            if programs == 1:
                notes.append(f"no sample has a second program along axis {axis} of {kernel}")
        return "; ".join(notes)

    def _grow(self, index: int, base: Outcome, ways: list[Growth]) -> Grown | None:
        """Check and return the largest affordable sample that one of these ways gives.

        An odd factor leaves a last block that is partly full. A power of two is for a kernel that needs one.
        """
        budget = _SAMPLE_BUDGET + min(2 * base.findings.work, _SAMPLE_BUDGET)
        max_programs = self._count_programs(base.case.sample) * budget // max(base.findings.work, 1)
        for growth, remainder in product(ways, (1, 0)):
            candidates = self._grown_samples(base.case, growth, remainder, max_programs)
            while candidates:
                grown = candidates.pop()
                if _fingerprint(grown.sample) in self.fingerprints:
                    return None
                # The last candidate gets a larger budget, in case the small sample is costly already.
                if not candidates and self.work < _GROWTH_BUDGET:
                    budget = max(budget, 4 * base.findings.work)
                try:
                    outcome = attempt(GrownCase(self.op, grown.sample, base.case.dtype), self.implementation, budget)
                except Fault:
                    raise
                except TooCostly:
                    self.work += budget
                    if not candidates:
                        return None
                    candidates = candidates[:-1] or candidates
                    continue
                except Exception:  # the reference or the implementation refuses it
                    continue
                self._accept(outcome, budget)
                if outcome.findings.may_have_long_sums:
                    self._try_narrow_dtypes(index, grown)
                return grown
        return None

    def _grow_in_pairs(self, base: Outcome, singles: list[Grown]) -> None:
        """Check samples with several tiles along two sizes at once, where a wrong split of a program's id shows."""
        programs = self._count_programs(base.case.sample)
        tiled = [single for single in singles if self._count_programs(single.sample) > programs]
        for first, second in combinations(tiled, 2):
            budget = _TWO_SIZES_BUDGET - self.two_sizes_work
            if budget < 4 * base.findings.work:  # two tiles along each size
                return
            try:
                sample = self._with_both_grown(base.case, first, second)
                if _fingerprint(sample) in self.fingerprints:
                    continue
                outcome = attempt(GrownCase(self.op, sample, base.case.dtype), self.implementation, budget)
            except Fault:
                raise
            except TooCostly:
                self.two_sizes_work += budget
                return
            except Exception:  # the reference or the implementation refuses it
                continue
            self.two_sizes_work += outcome.findings.work
            self.num_two_sizes += 1
            self._accept(outcome, outcome.findings.work)

    def _with_both_grown(self, case: Case, first: Grown, second: Grown) -> Sample:
        """Return a sample with a few tiles along the first size, and more along the second.

        Equal counts would hide a kernel that takes one for the other. The first size must be the larger, so that it
        cannot grow to the length of the second.
        """
        first = self._least_with_more_programs(case, first, self._count_programs(case.sample))
        second = self._least_with_more_programs(case, second, self._count_programs(first.sample))
        return grow(self.op, first.sample, case.dtype, second.growth, second.factor)

    def _least_with_more_programs(self, case: Case, largest: Grown, programs: int) -> Grown:
        """Return the smallest sample on the way to `largest` that launches more than this many programs."""
        remainder = largest.factor % 2
        power = 2
        while (factor := power + remainder) < largest.factor:
            sample = grow(self.op, case.sample, case.dtype, largest.growth, factor)
            if self._count_programs(sample) > programs:
                return Grown(largest.growth, factor, sample)
            power *= 2
        return largest

    def _grow_until_a_loop_repeats(self, index: int, base: Outcome, ways: list[Growth]) -> None:
        """Spend more on a loop that needs it, as a persistent kernel's does. The first program shows if it repeats."""
        for growth, remainder in product(ways, (1, 0)):
            for grown in self._grown_samples(base.case, growth, remainder, _LOOP_BUDGET):
                try:
                    trips = first_program_trips(self.op, self.implementation, grown.sample, 2 * _SAMPLE_BUDGET)
                    if not any(count > 1 and self.trips.get(loop, 0) < 2 for loop, count in trips.items()):
                        continue
                    case = GrownCase(self.op, grown.sample, base.case.dtype)
                    outcome = attempt(case, self.implementation, _LOOP_BUDGET)
                except Fault:
                    raise
                except Exception:  # it costs too much even so, or is refused
                    break
                self._accept(outcome, _LOOP_BUDGET)
                self._try_narrow_dtypes(index, grown)
                return

    def _accept(self, outcome: Outcome, budget: int) -> None:
        """Keep a grown sample for the other configurations, or raise a `Fault` if the default one gets it wrong."""
        if outcome.mismatch:
            raise Fault(Kind.LATER_BLOCK, f"it is right on the op's samples, but not on {outcome.mismatch}")
        self.trials.append(ConfigurationTrials(outcome.case, self.implementation, 2 * budget))
        self._record_coverage([outcome])

    def _grown_samples(self, case: Case, growth: Growth, remainder: int, max_programs: int) -> list[Grown]:
        """Return ever larger samples, until one spans two of the largest blocks or the interpreter can afford no more.

        Each factor is a power of two plus `remainder`.
        """
        candidates: list[Grown] = []
        goal = 2 * self._largest_block(case.sample)
        power = 2
        while not candidates or growth.start * candidates[-1].factor <= goal:
            began = time.thread_time()
            try:
                sample = grow(self.op, case.sample, case.dtype, growth, power + remainder)
                programs = self._count_programs(sample)
            except Exception:  # `realize` or the implementation refuses the size
                break
            elements = sum(value.numel() for value in sample.args if isinstance(value, Tensor))
            if not programs or elements > _MAX_ELEMENTS or (candidates and programs > max_programs):
                break
            if candidates and _fingerprint(sample) == _fingerprint(candidates[-1].sample):
                return candidates[:1]  # `realize` ignores this size
            candidates.append(Grown(growth, power + remainder, sample))
            if len(candidates) > 2 and time.thread_time() - began > _MAX_SECONDS:
                break
            power *= 4
        return candidates

    def _try_long_samples(self) -> list[Outcome]:
        """Run the samples that the op yields only when `Inputs.long` is set."""
        dtype = self.dtypes[0]
        long_outcomes = []
        for sample in own_samples(self.op, self.implementation, dtype, long=True):
            if _fingerprint(sample) in self.fingerprints:
                continue
            outcome = attempt(Case(self.op, sample, dtype), self.implementation)
            if outcome.mismatch:
                raise Fault(Kind.LATER_BLOCK, f"it is right on the small samples, but not on {outcome.mismatch}")
            long_outcomes.append(outcome)
        self._record_coverage(long_outcomes)
        return long_outcomes

    def _assert_loops_repeat(self, outcomes: list[Outcome]) -> None:
        """Raise a `Fault` if a loop has never repeated, and no other configuration makes it."""
        for outcome in sorted(outcomes, key=lambda outcome: outcome.findings.work):
            if self._has_short_loop(outcome):
                trial = ConfigurationTrials(outcome.case, self.implementation, _GROWTH_BUDGET)
                run_round_robin([trial], self.configs, math.inf)
                self._record_coverage(trial.outcomes)
        if loops := [loop for loop, trips in self.trips.items() if trips < 2]:
            raise Fault(
                Kind.UNCHECKED_LOOP,
                f"no sample reaches beyond the first block of the loop at {', '.join(map(str, loops))}, and none "
                "could be grown to; yield one that does when `make.long` is set",
            )

    def _has_short_loop(self, outcome: Outcome) -> bool:
        """Return whether the run entered a loop that no sample has made repeat yet."""
        return any(self.trips[loop] < 2 for loop in outcome.findings.trips)

    def _launches(self, sample: Sample) -> list[Launch]:
        return launches(Binding(self.op, self.implementation, INTERPRETER), deepcopy(sample))

    def _count_programs(self, sample: Sample) -> int:
        """Return the number of programs in all of a sample's launches."""
        return sum(math.prod(launch.grid) for launch in self._launches(sample))

    def _largest_block(self, sample: Sample) -> int:
        """Return the largest number in the space or among the kernels' constants that may be a block's size."""
        numbers = [value for values in self.implementation.axes.values() for value in values]
        for launch in self._launches(sample):
            numbers += [value for value in (*launch.args, *launch.constants.values()) if type(value) is int]
        blocks = [number for number in numbers if number <= _LARGEST_BLOCK and number.bit_count() == 1]
        return max([_MIN_BLOCK, *blocks])

    def _try_narrow_dtypes(self, index: int, grown: Grown) -> None:
        """Run the same long sums in each 16-bit dtype, where an accumulator of the input's dtype shows."""
        for dtype in self.dtypes[1:]:
            small = own_samples(self.op, self.implementation, dtype)[index]
            case = GrownCase(self.op, grow(self.op, small, dtype, grown.growth, grown.factor), dtype)
            outcome = attempt(case, self.implementation)
            if outcome.mismatch:
                raise Fault(FAULT_KIND_BY_DTYPE[dtype], outcome.mismatch)
            if outcome.findings.narrow_sums and may_match_by_chance(case):
                raise accumulator_fault(case, outcome.findings.narrow_sums[0])

    def _record_coverage(self, outcomes: list[Outcome]) -> None:
        """Add the samples, work, loop iterations and grid sizes of these runs to the totals."""
        for outcome in outcomes:
            self.fingerprints.add(_fingerprint(outcome.case.sample))
            self.work += outcome.findings.work
            for loop, trips in outcome.findings.trips.items():
                self.trips[loop] = max(self.trips.get(loop, 0), trips)
            for axis, programs in outcome.findings.programs.items():
                self.programs[axis] = max(self.programs.get(axis, 0), programs)


def _fingerprint(sample: Sample) -> str:
    """Return a key that tells grown samples apart, by their shapes and their integers, some of which are lengths."""
    facts: list[object] = []
    for value in sample.args:
        if not isinstance(value, Tensor):
            facts.append(value)
        else:
            facts.append((value.shape, value.dtype, None if value.is_floating_point() else int(value.sum())))
    return repr(facts)


def _representatives(outcomes: list[Outcome]) -> list[int]:
    """Return the indices of a few samples that together cover every kernel, loop and dtype.

    Samples with more distinct sizes come first, since their axes can be told apart.
    """
    chosen = []
    covered: set[object] = set()
    for index in sorted(range(len(outcomes)), key=lambda index: -len(sizes_of(outcomes[index].case.sample))):
        case, findings, _ = outcomes[index]
        dtypes = {value.dtype for value in case.sample.args if isinstance(value, Tensor)}
        traits = {*findings.programs, *findings.trips, *dtypes}
        if not traits <= covered:
            chosen.append(index)
            covered |= traits
    return chosen
