"""What happens to a candidate inside a worker process: built, checked against the reference, and timed."""

from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from hashlib import sha256
from typing import Any

import torch

from tritium.compiler.streams import stream_for
from tritium.kernels.catalog import ops
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.launch import observe
from tritium.kernels.runtime.registry import Inputs, Sample
from tritium.kernels.runtime.target import Target
from tritium.perf.check.ops import assert_equal_runs, bound_call, launches, on_poisoned_memory, takes
from tritium.perf.timing import Rotation, Timer, cloned, interleaved
from tritium.perf.tune.cases import Candidate, Case
from tritium.perf.tune.search import FINALISTS, ROUNDS


class Rejected(Exception):
    """A candidate is unfit. The arguments are the verdict and the reason."""


def _bind(case: Case, candidate: Candidate, target: Target) -> Binding:
    implementation = ops[case.op].implementations[candidate.implementation]
    return Binding(ops[case.op], replace(implementation, default=lambda *_: dict(candidate.config)), target)


_meta_model = lru_cache(1)(partial(Case.sample, device=torch.device("cpu"), hollow=True))
_built: dict[Any, tuple[int, int]] = {}


def build(case: Case, candidate: Candidate, target: Target) -> str:
    """Compile its kernels. Return a digest of its launches, which is equal for candidates that do the same."""
    from tritium.compiler.ahead_of_time import build as build_launch

    found = launches(_bind(case, candidate, target), _meta_model(case))
    for launch in found:
        if (variant := (launch.kernel, launch.variant())) not in _built:
            built = build_launch(launch, target)
            _built[variant] = built.shared_bytes, built.spilled_bytes
        shared, spilled = _built[variant]
        if shared > target.shared_bytes:
            raise Rejected(
                "too large", f"{launch.name} needs {shared} bytes of shared memory, of {target.shared_bytes}"
            )
        if spilled:
            raise Rejected("spills", f"{launch.name} spills {spilled} bytes a thread")
    facts = [(each.variant(), each.grid, [a for a in each.args if not isinstance(a, torch.Tensor)]) for each in found]
    return sha256(repr((candidate.implementation, facts)).encode()).hexdigest()[:12]


def _answer(case: Case, sample: Sample) -> tuple[Any, Sample]:
    """The reference's outputs, and its arguments afterwards."""
    return ops[case.op](*(after := cloned(sample)).args), after


def _check(case: Case, device: torch.device, candidate: Candidate, sample: Sample, answer: tuple[Any, Sample]) -> None:
    own, started = cloned(sample), []
    call = bound_call(_bind(case, candidate, Target.of(device)), own)
    with observe(lambda launch, _: started.append(launch)):
        outputs = on_poisoned_memory(call)
    if started and device.type == "cpu":
        raise Rejected("interpreted", "it runs Triton's interpreter, whose timings mean nothing")
    try:
        assert_equal_runs(outputs, own, *answer, ops[case.op].tolerances[case.dtype])
    except (AssertionError, ValueError, TypeError) as error:
        raise Rejected("wrong", f"{error} (on {sample.name})") from None


_use_stream = cache(stream_for)


class _Bench:
    """One case's tensors, the reference's answer, and the timers of its last few candidates."""

    def __init__(self, case: Case, device: torch.device) -> None:
        _use_stream(device)
        self.case, self.device, self.op = case, device, ops[case.op]
        self.sample = case.sample(device)
        self.timers: dict[Candidate, Timer] = {}

    @cached_property
    def rotation(self) -> Rotation:
        return Rotation(self.op, self.sample, self.device)

    @cached_property
    def answer(self) -> tuple[Any, Sample]:
        return _answer(self.case, self.sample)

    def timer(self, candidate: Candidate) -> Timer:
        if candidate not in self.timers:
            binding = _bind(self.case, candidate, Target.of(self.device))
            timer = Timer(self.rotation, partial(bound_call, binding), self.sample.kind in binding.default.captures)
            self.timers = dict(list(self.timers.items())[-FINALISTS:]) | {candidate: timer}
        return self.timers[candidate]


_bench = lru_cache(1)(_Bench)


def prepare(case: Case, device: torch.device) -> None:
    """Apart from any trial, so that its time and its failures are not a candidate's."""
    _bench(case, device).answer  # noqa: B018


def trial(case: Case, device: torch.device, candidate: Candidate) -> float:
    """Seconds a call. It is checked on tensors of its own before it is timed, and again after."""
    bench = _bench(case, device)
    _check(case, device, candidate, bench.sample, bench.answer)
    seconds = bench.timer(candidate).median()
    _check(case, device, candidate, bench.sample, bench.answer)
    return seconds


def vet(case: Case, odd: Case | None, device: torch.device, candidate: Candidate) -> None:
    """Check a winner where a timed size hides faults: at an odd size of its class, and on the op's own samples."""
    _use_stream(device)
    samples = [odd.sample(device)] if odd else []
    if not ops[case.op].implementations[candidate.implementation].external:
        samples += ops[case.op].samples(Inputs(device, case.dtype, full_size=False, stored_dtype=case.stored_dtype))
    for sample in samples:
        if takes(_bind(case, candidate, Target.of(device)), sample):
            _check(case, device, candidate, sample, _answer(case, sample))


def final(case: Case, device: torch.device, candidates: list[Candidate]) -> list[list[float]]:
    return interleaved([_bench(case, device).timer(each) for each in candidates], ROUNDS)
