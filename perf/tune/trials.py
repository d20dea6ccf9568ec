"""The functions that run inside a worker process: they build a candidate, check it against the reference, and time it.

The caches in this module belong to one worker process, and go when that process is replaced.
"""

from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from hashlib import sha256
from typing import Any, NamedTuple

import torch

from tritium.compiler.streams import stream_for
from tritium.kernels.catalog import ops
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.launch import observe
from tritium.kernels.runtime.registry import Inputs, Sample
from tritium.kernels.runtime.target import MAX_SPILLED_BYTES, Target
from tritium.perf.check.ops import assert_equal_runs, bound_call, launches, on_poisoned_memory, takes
from tritium.perf.timing import Rotation, Timer, cloned, interleaved
from tritium.perf.tune.cases import Candidate, Case
from tritium.perf.tune.search import FINALISTS, ROUNDS

# For `prepare` and `check_winner`, which run the op's slow torch reference.
REFERENCE_TIMEOUT_SECONDS = 600


class Rejected(Exception):
    """A candidate cannot be used. The two arguments are the verdict, such as "wrong" or "hung", and the reason."""


class _Expected(NamedTuple):
    """What the op's reference does with a sample."""

    outputs: Any
    sample_after: Sample  # the arguments after the call, since an op may write to them


# The bytes of shared memory and of register spills, for each kernel variant that this process has built.
_resources_by_variant: dict[Any, tuple[int, int]] = {}
_use_stream = cache(stream_for)


def build(case: Case, candidate: Candidate, target: Target) -> str:
    """Compile the candidate's kernels. Return a digest of its launches, equal for candidates that do the same."""
    from tritium.compiler.ahead_of_time import build as build_launch

    launch_descriptions = []
    for launch in launches(bind(case, candidate, target), meta_sample(case)):
        variant = (launch.kernel, launch.variant())
        if variant not in _resources_by_variant:
            built = build_launch(launch, target)
            _resources_by_variant[variant] = (built.shared_bytes, built.spilled_bytes)
        shared_bytes, spilled_bytes = _resources_by_variant[variant]
        if shared_bytes > target.shared_bytes:
            reason = f"{launch.name} needs {shared_bytes} bytes of shared memory, of {target.shared_bytes}"
            raise Rejected("too large", reason)
        if spilled_bytes > MAX_SPILLED_BYTES:
            raise Rejected("spills", f"{launch.name} spills {spilled_bytes} bytes a thread")
        scalar_args = [arg for arg in launch.args if not isinstance(arg, torch.Tensor)]
        launch_descriptions.append((launch.variant(), launch.grid, scalar_args))
    description = repr((candidate.implementation, launch_descriptions))
    return sha256(description.encode()).hexdigest()[:12]


def prepare(case: Case, device: torch.device) -> None:
    """Make the inputs and run the reference before a trial, so that no candidate is blamed for their time or errors."""
    _fixture(case, device).expected  # noqa: B018


def trial(case: Case, device: torch.device, candidate: Candidate) -> float:
    """Return the candidate's seconds a call. It is checked on tensors of its own before it is timed, and after."""
    fixture = _fixture(case, device)
    _check(case, device, candidate, fixture.sample, fixture.expected)
    seconds = fixture.timer(candidate).median()
    _check(case, device, candidate, fixture.sample, fixture.expected)
    return seconds


def time_interleaved(case: Case, device: torch.device, candidates: list[Candidate]) -> list[list[float]]:
    """Return the seconds a call of each candidate in each round of a final: [candidates, ROUNDS]."""
    fixture = _fixture(case, device)
    return interleaved([fixture.timer(candidate) for candidate in candidates], ROUNDS)


def check_winner(case: Case, odd_case: Case | None, device: torch.device, candidate: Candidate) -> None:
    """Check a winner for faults that the timed size hides: at an odd size, and on the op's own samples."""
    _use_stream(device)
    op = ops[case.op]
    samples = [odd_case.sample(device)] if odd_case else []
    if not op.implementations[candidate.implementation].external:
        samples += op.samples(Inputs(device, case.dtype, full_size=False, stored_dtype=case.stored_dtype))
    for sample in samples:
        if takes(bind(case, candidate, Target.of(device)), sample):
            _check(case, device, candidate, sample, _run_reference(case, sample))


def bind(case: Case, candidate: Candidate, target: Target) -> Binding:
    """Return a binding that always runs the candidate's implementation with the candidate's configuration."""
    op = ops[case.op]
    implementation = op.implementations[candidate.implementation]
    configured = replace(implementation, default=lambda *_: dict(candidate.config))
    return Binding(op, configured, target)


@lru_cache(1)
def meta_sample(case: Case) -> Sample:
    """Return the case's inputs with only their shapes and their integers."""
    return case.sample(torch.device("cpu"), meta=True)


def _run_reference(case: Case, sample: Sample) -> _Expected:
    copy = cloned(sample)
    outputs = ops[case.op](*copy.args)
    return _Expected(outputs, copy)


def _check(case: Case, device: torch.device, candidate: Candidate, sample: Sample, expected: _Expected) -> None:
    """Run the candidate on a copy of the sample, and raise `Rejected` unless it does what the reference did."""
    copy = cloned(sample)
    triton_launches = []
    call = bound_call(bind(case, candidate, Target.of(device)), copy)
    with observe(lambda launch, _: triton_launches.append(launch)):
        outputs = on_poisoned_memory(call)
    if triton_launches and device.type == "cpu":
        raise Rejected("interpreted", "it runs Triton's interpreter, whose timings mean nothing")
    tolerance = ops[case.op].tolerances[case.dtype]
    try:
        assert_equal_runs(outputs, copy, expected.outputs, expected.sample_after, tolerance)
    except (AssertionError, ValueError, TypeError) as error:
        raise Rejected("wrong", f"{error} (on {sample.name})") from None


class _Fixture:
    """One case's input tensors, the reference's results, and the timers of the last few candidates."""

    def __init__(self, case: Case, device: torch.device) -> None:
        _use_stream(device)
        self.case = case
        self.device = device
        self.sample = case.sample(device)
        self.timers: dict[Candidate, Timer] = {}

    @cached_property
    def rotation(self) -> Rotation:
        return Rotation(ops[self.case.op], self.sample, self.device)

    @cached_property
    def expected(self) -> _Expected:
        return _run_reference(self.case, self.sample)

    def timer(self, candidate: Candidate) -> Timer:
        """Return the candidate's timer. Only as many are kept as a final needs, since each may hold a CUDA graph."""
        if candidate not in self.timers:
            binding = bind(self.case, candidate, Target.of(self.device))
            capture = self.sample.kind in binding.default.captures
            timer = Timer(self.rotation, partial(bound_call, binding), capture)
            self.timers = dict(list(self.timers.items())[-FINALISTS:])
            self.timers[candidate] = timer
        return self.timers[candidate]


_fixture = lru_cache(1)(_Fixture)
