"""The check that large activations give finite results wherever the reference's are."""

from typing import Any

import torch
from torch import Tensor

from tritium.kernels.runtime.registry import Implementation, Op, Sample, dtype_name
from tritium.perf.check.calls import results
from tritium.perf.check.diagnosis import right_outcomes
from tritium.perf.check.faults import Fault, Kind
from tritium.perf.check.trials import Case, attempt, cpu_dtypes, own_samples

_PEAK = 1000.0  # real models have such outliers; its square overflows float16, and its exponential float32


class LargeValuesCase(Case):
    """A case with large inputs. Only finiteness is compared, since they magnify rounding by an unknown factor."""

    def compare(self, outputs: Any, ran: Sample) -> None:
        """Raise if a result has overflowed where the reference's has not. Accuracy is not compared."""
        for name, got, want in results(outputs, ran, self.expected, self.after):
            if not want.is_floating_point():
                continue
            fits = want.double().abs() < torch.finfo(want.dtype).max / 4
            if count := int((fits & ~got.double().isfinite()).sum()):
                raise AssertionError(f"{name}: {count} values are infinite or NaN, and the reference's are not")
            # A sum of squares that overflows leaves a norm's whole output at zero.
            if bool((want.double().abs() > 0.1).any()) and not bool(got.double().any()):
                raise AssertionError(f"{name}: every value is zero, and the reference's are not")


def check_large_values(op: Op, implementation: Implementation) -> str:
    """Run the samples with their first argument scaled up, and raise a `Fault` if a result overflows."""
    dtypes = cpu_dtypes(implementation)
    dtype = torch.float16 if torch.float16 in dtypes else dtypes[0]
    count = 0
    for sample in own_samples(op, implementation, dtype):
        first = sample.args[0]
        if first.dtype not in (dtype, torch.float32) or not (peak := _peak(first)):
            continue
        first.mul_(max(_PEAK / peak, 1.0))
        if mismatch := attempt(LargeValuesCase(op, sample, dtype), implementation).mismatch:
            right_outcomes(op, implementation, dtype)  # it raises if the size of the values is not to blame
            raise Fault(Kind.LARGE_VALUES, f"with {dtype_name(dtype)} inputs of up to {_PEAK:.0f}, on {mismatch}")
        count += 1
    if not count:
        return "its first argument has no floating-point values to enlarge"
    return f"{count} samples with values of up to {_PEAK:.0f} in {dtype_name(dtype)}"


def _peak(values: Tensor) -> float:
    """Return the largest finite magnitude, or 0 if there is none."""
    finite = values[values.isfinite()]
    return float(finite.abs().max()) if finite.numel() else 0.0
