"""Runs an implementation once on a CPU, with its kernels under the `Inspector`, and reports the outcome."""

import math
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import why_not
from tritium.kernels.runtime.launch import Launch, divert
from tritium.kernels.runtime.registry import Config, Implementation, Inputs, Op, Sample, dtype_name
from tritium.kernels.runtime.target import INTERPRETER
from tritium.perf.check.calls import assert_equal_runs, bound_call, on_poisoned_memory, results, takes
from tritium.perf.check.faults import Fault, Kind, Site
from tritium.perf.check.findings import Findings

CPU = torch.device("cpu")
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FEW_RESULTS = 100


class Case:
    """A sample with the reference's results on it. Each run gets a copy of the sample."""

    def __init__(self, op: Op, sample: Sample, dtype: torch.dtype) -> None:
        self.op = op
        self.sample = sample
        self.dtype = dtype
        self.after = deepcopy(sample)  # the arguments as the reference leaves them, since an op may write to them
        self.expected = op(*self.after.args)

    @property
    def has_fp8(self) -> bool:
        """Whether any argument or output is in FP8."""
        return any(map(is_fp8, tree_leaves((self.sample.args, self.expected))))

    def compare(self, outputs: Any, ran: Sample) -> None:
        """Raise an AssertionError unless a run's outputs, and its arguments afterwards in `ran`, are right."""
        assert_equal_runs(outputs, ran, self.expected, self.after, self.op.tolerances[self.dtype])


class Outcome(NamedTuple):
    """The result of running an implementation on one case."""

    case: Case
    findings: Findings
    mismatch: str  # how the values are wrong; empty if they are right


def is_fp8(value: object) -> bool:
    """Return whether a value is a tensor of 8-bit floats."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.element_size() == 1


def cpu_dtypes(implementation: Implementation) -> list[torch.dtype]:
    """Return the dtypes in which the implementation can run on a CPU."""
    return [dtype for dtype in DTYPES if not why_not(implementation, CPU, dtype)]


def own_samples(op: Op, implementation: Implementation, dtype: torch.dtype, long: bool = False) -> list[Sample]:
    """Return the op's small samples that the implementation takes."""
    binding = Binding(op, implementation, INTERPRETER)
    samples = op.samples(Inputs(CPU, dtype, full_size=False, long=long))
    return [sample for sample in samples if takes(binding, sample)]


def configured(implementation: Implementation, config: Config) -> Implementation:
    """Return a copy of the implementation that always uses this configuration."""
    fixed = replace(implementation, default=lambda *_: dict(config))
    vars(fixed)["source"] = implementation.source  # this fills the cached property, which is slow to compute
    return fixed


def attempt(case: Case, implementation: Implementation, budget: float = math.inf) -> Outcome:
    """Run an implementation on a case. Wrong values are returned, since only more runs can say why they are wrong.

    A race, a missing barrier or a narrow accumulator is raised as a `Fault`.
    """
    findings = Findings(budget)
    ran = deepcopy(case.sample)
    call = bound_call(Binding(case.op, implementation, INTERPRETER), ran)
    try:
        with divert(partial(_inspect, findings=findings, dtype=case.dtype)):
            outputs = on_poisoned_memory(call)
    except Fault as fault:
        if fault.kind != Kind.VALUES:
            raise Fault(fault.kind, f"{fault.detail} (on {ran.name})") from None
        return Outcome(case, findings, f"{ran.name}: {fault.detail}")

    if findings.narrow_sums and not _rounds_like_the_reference(case, outputs, ran):
        raise accumulator_fault(case, findings.narrow_sums[0])
    try:
        case.compare(outputs, ran)
    except AssertionError as error:
        return Outcome(case, findings, f"{ran.name}: {error}")
    return Outcome(case, findings, "")


def accumulator_fault(case: Case, site: Site) -> Fault:
    """Return the fault for a running sum that is rounded to a narrow dtype at `site`."""
    return Fault(
        Kind.ACCUMULATOR,
        f"{site} rounds a running sum to fewer than 32 bits at each step, and the reference "
        f"does not (on {case.sample.name} in {dtype_name(case.dtype)}); accumulate in float32",
    )


def may_match_by_chance(case: Case) -> bool:
    """Return whether the reference has only a few results, and gives the same ones when it computes in float32.

    A bit-exact match is then no evidence that the op is meant to accumulate in 16 bits.
    """
    expected = [value for value in tree_leaves(case.expected) if isinstance(value, Tensor)]
    if not 0 < sum(value.numel() for value in expected) < _FEW_RESULTS:
        return False
    args = deepcopy(case.sample.args)
    widened = [value.float() if isinstance(value, Tensor) and value.dtype == case.dtype else value for value in args]
    wide = [value for value in tree_leaves(case.op(*widened)) if isinstance(value, Tensor)]
    return all(torch.equal(got.to(want.dtype), want) for got, want in zip(wide, expected, strict=True))


def first_program_trips(op: Op, implementation: Implementation, sample: Sample, budget: float) -> dict[Site, int]:
    """Return how often each loop runs in the first program of each launch. No other program runs."""
    from tritium.perf.check.inspector import Inspector

    findings = Findings(budget)
    # A later launch may go astray on what an earlier one has left unwritten.
    with suppress(Exception), divert(lambda launch: Inspector(launch, findings).run(90, max_programs=1)):
        bound_call(Binding(op, implementation, INTERPRETER), deepcopy(sample))()
    return findings.trips


def _inspect(launch: Launch, findings: Findings, dtype: torch.dtype) -> object:
    """Interpret a launch under inspection, and return its variant as `Launch.run` does."""
    # This import needs Triton, and an op without kernels is checked without it.
    from tritium.perf.check.accumulators import AccumulatorInspector

    # Kernels may branch on the GPU's generation, so float16 stands for one without FP8 instructions.
    AccumulatorInspector(launch, findings).run(capability=80 if dtype == torch.float16 else 90)
    return launch.variant()


def _rounds_like_the_reference(case: Case, outputs: Any, ran: Sample) -> bool:
    """Return whether nearly every value equals the reference's to the bit, which excuses a 16-bit accumulator."""
    for _, got, want in results(outputs, ran, case.expected, case.after):
        if got.shape != want.shape:
            return False
        same = torch.isclose(got.double(), want.double(), rtol=0, atol=0, equal_nan=True)
        if int((~same).sum()) > same.numel() // 100:
            return False
    return True
