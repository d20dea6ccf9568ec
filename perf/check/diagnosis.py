"""Runs an implementation on its op's small samples, and diagnoses a fault from what the failing samples share."""

import torch

from tritium.kernels.runtime.registry import Implementation, Op
from tritium.perf.check.faults import Fault, Kind
from tritium.perf.check.trials import Case, Outcome, attempt, cpu_dtypes, is_fp8, own_samples

# The kind of fault for an implementation that is right in float32, and wrong in this dtype.
FAULT_KIND_BY_DTYPE = {torch.bfloat16: Kind.BFLOAT16, torch.float16: Kind.FLOAT16}


def right_outcomes(op: Op, implementation: Implementation, dtype: torch.dtype) -> list[Outcome]:
    """Return the outcome of each small sample, or raise a `Fault` if one of them is wrong."""
    outcomes = _outcomes(op, implementation, dtype)
    wrong = [outcome for outcome in outcomes if outcome.mismatch]
    if not wrong:
        return outcomes
    right = [outcome for outcome in outcomes if not outcome.mismatch]
    mismatch = wrong[0].mismatch

    if dtype in FAULT_KIND_BY_DTYPE and _is_right_in_float32(op, implementation):
        raise Fault(FAULT_KIND_BY_DTYPE[dtype], mismatch)
    for loop in wrong[0].findings.trips:
        fails_later = all(outcome.findings.trips.get(loop, 0) > 1 for outcome in wrong)
        right_trips = {outcome.findings.trips.get(loop, 0) for outcome in right}
        if fails_later and max(right_trips, default=0) == 1:
            raise Fault(Kind.LATER_BLOCK, f"it is right while the loop at {loop} runs once, but not on {mismatch}")
    if not all(outcome.case.has_fp8 for outcome in wrong):
        raise Fault(Kind.VALUES, mismatch)
    if any(not outcome.case.has_fp8 for outcome in right) or _is_right_widened(wrong[0].case, implementation):
        raise Fault(Kind.FP8, mismatch)
    raise Fault(Kind.VALUES, f"with FP8, on {mismatch}")


def _outcomes(op: Op, implementation: Implementation, dtype: torch.dtype) -> list[Outcome]:
    """Run the implementation on each small sample that it takes."""
    outcomes = []
    for sample in own_samples(op, implementation, dtype):
        try:
            outcomes.append(attempt(Case(op, sample, dtype), implementation))
        except Fault:
            raise
        except Exception as error:
            raise AssertionError(f"{sample.name}: {error}") from error
    return outcomes


def _is_right_in_float32(op: Op, implementation: Implementation) -> bool:
    if torch.float32 not in cpu_dtypes(implementation):
        return False
    return not any(outcome.mismatch for outcome in _outcomes(op, implementation, torch.float32))


def _is_right_widened(case: Case, implementation: Implementation) -> bool:
    """Return whether the implementation gets the case right once its FP8 arguments are cast to the model's dtype."""
    args = tuple(value.to(case.dtype) if is_fp8(value) else value for value in case.sample.args)
    try:
        return not attempt(Case(case.op, case.sample._replace(args=args), case.dtype), implementation).mismatch
    except Exception:  # it takes only FP8
        return False
