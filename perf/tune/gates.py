"""The checks that a kernel configuration must pass to be chosen by its predicted time, without a run on a GPU.

A candidate must be *plain Triton*: no Gluon, dependent launch, hand-written barrier or wait for another program. Only a
GPU shows whether other kernels order their accesses rightly. It must also be right in the interpreter, in exactly the
configuration that would run. These functions run in a worker process.

A *key* stands for the calls of an op that share one tuned choice. `case` is such a call. `odd_case` is the smallest
with the same key, which is no multiple of any tile and so tests partial tiles.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from torch import Tensor

from tritium.kernels.catalog import ops
from tritium.kernels.runtime.launch import Launch
from tritium.kernels.runtime.registry import Implementation, Space
from tritium.kernels.runtime.target import Target
from tritium.perf.check import trials as check_trials
from tritium.perf.check.diagnosis import right_outcomes
from tritium.perf.check.faults import Fault, Kind
from tritium.perf.check.findings import TooCostly
from tritium.perf.check.large_values import check_large_values
from tritium.perf.check.sizes import check_sizes
from tritium.perf.tune import trials
from tritium.perf.tune.cases import Candidate, Case
from tritium.perf.tune.trials import Rejected

# A key's own inputs are interpreted only within these limits. A second has about 20,000 units of `Findings.work`.
_MAX_INPUT_BYTES = 16 << 20
_MAX_FLOPS = 1 << 30
_MAX_WORK = 60_000

_BARRIER = re.compile(r'\b(gpu|ttg)\.(local_)?barrier\b|inline_asm "[^"]*(bar\.|barrier|membar|fence)')
_POLL = re.compile(r'tt\.atomic_|isVolatile = true|inline_asm "[^"]*(atom\.|\.acquire|\.volatile|\.relaxed)')


def caveat_of_launch(launch: Launch) -> str:
    """Return why a launch is not plain Triton, as far as that shows without a build, or ""."""
    if launch.kernel.is_gluon():
        return "it is written in Gluon"
    if launch.constants.get("launch_pdl"):
        return "it uses dependent launch"
    if launch.constants.get("launch_cooperative_grid"):
        return "its programs wait for each other"
    return ""


def caveat_of_code(triton_ir: str) -> str:
    """Return why a kernel is not plain Triton, or "". `triton_ir` has only the barriers that its author wrote."""
    if "griddepcontrol" in triton_ir:
        return "it uses dependent launch"
    if _BARRIER.search(triton_ir):
        return "it has a hand-written barrier"
    if "scf.while" in triton_ir and _POLL.search(triton_ir):
        return "it may spin-wait"
    return ""


def check_on_samples(case: Case, candidate: Candidate) -> None:
    """Run the gates of `tritium check` on the candidate's configuration. Of the case, only its op and dtype matter."""
    from tritium.perf.check.offsets import check_offsets  # it needs Triton

    op = ops[case.op]
    implementation = _pinned(case, candidate)
    with _rejecting():
        if not right_outcomes(op, implementation, case.dtype):
            raise Rejected("unchecked", "it runs none of the op's small samples")
        check_large_values(op, implementation)
        check_offsets(op, implementation)
        check_sizes(op, implementation)


def check_on_key(case: Case, odd_case: Case | None, candidate: Candidate, target: Target) -> None:
    """Build the candidate for the smallest size of a key, and interpret it on that key's shapes if they are small."""
    if odd_case:
        trials.build(odd_case, candidate, target)
    with _rejecting():
        _interpret_if_small(case, odd_case, candidate)


def check_default(case: Case, odd_case: Case | None, default: Candidate) -> None:
    """Check only the values of a default: on the op's samples, and on the key's shapes if they are small."""
    with _rejecting():
        right_outcomes(ops[case.op], _pinned(case, default), case.dtype)
        _interpret_if_small(case, odd_case, default)


def _interpret_if_small(case: Case, odd_case: Case | None, candidate: Candidate) -> None:
    op = ops[case.op]
    for sized_case in filter(None, (odd_case, case)):
        args = trials.meta_sample(sized_case).args
        input_bytes = sum(arg.nbytes for arg in args if isinstance(arg, Tensor))
        if input_bytes > _MAX_INPUT_BYTES or op.cost(*args).flops > _MAX_FLOPS:
            continue
        check_case = check_trials.Case(op, sized_case.sample(check_trials.CPU), case.dtype)
        with suppress(TooCostly):
            if mismatch := check_trials.attempt(check_case, _pinned(case, candidate), _MAX_WORK).mismatch:
                raise Rejected("wrong", mismatch)


def _pinned(case: Case, candidate: Candidate) -> Implementation:
    """Return the candidate's implementation with a space of that one configuration."""
    implementation = ops[case.op].implementations[candidate.implementation]
    if case.dtype not in check_trials.cpu_dtypes(implementation):
        raise Rejected("unchecked", "the interpreter cannot run it")
    if implementation.space:
        implementation = replace(implementation, space=Space(**{axis: (value,) for axis, value in candidate.config}))
    return check_trials.configured(implementation, dict(candidate.config))


@contextmanager
def _rejecting() -> Iterator[None]:
    """Turn a gate's fault into a verdict."""
    try:
        yield
    except Fault as fault:
        raise Rejected("unchecked" if fault.kind == Kind.UNCHECKED_LOOP else "wrong", str(fault)) from None
