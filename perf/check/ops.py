"""Checks of single ops: values, replay, the faults that kernels are prone to, and builds for an absent GPU."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import why_not
from tritium.kernels.runtime.registry import Implementation, Inputs, Op, dtype_name
from tritium.kernels.runtime.target import MAX_SPILLED_BYTES, Target
from tritium.perf.check.calls import assert_equal_runs, assert_matches, bound_call, launches, on_poisoned_memory, takes
from tritium.perf.check.configurations import check_configurations
from tritium.perf.check.large_values import check_large_values
from tritium.perf.check.samples import check_samples
from tritium.perf.check.sizes import check_sizes
from tritium.perf.check.trials import DTYPES, cpu_dtypes

__all__ = [
    "DTYPES",
    "Check",
    "assert_equal_runs",
    "assert_matches",
    "bound_call",
    "build_checks",
    "launches",
    "on_poisoned_memory",
    "sample_checks",
    "stress_checks",
    "takes",
    "value_checks",
]


class Check(NamedTuple):
    """One named check, or the reason why it cannot run here."""

    name: str
    run: Callable[[], str | None] | None  # raises if it fails, and may return a note; None if it cannot run here
    why_skipped: str = ""


def value_checks(op: Op, device: torch.device, full_size: bool = True) -> Iterator[Check]:
    """Yield every check that runs the op on a device. Without `full_size`, a GPU gets only the small samples."""
    yield from sample_checks(op, device, full_size)
    if device.type == "cpu":
        yield from stress_checks(op)


def sample_checks(op: Op, device: torch.device, full_size: bool = True) -> Iterator[Check]:
    """Yield a check of each implementation in each dtype, as it is configured by default, on the op's samples."""
    for implementation in op.implementations.values():
        for dtype in DTYPES:
            name = f"{op.name} {implementation.name} {dtype_name(dtype)}"
            if reason := why_not(implementation, device, dtype):
                yield Check(name, None, reason)
            elif implementation.function is not op.reference:
                yield Check(name, partial(check_samples, op, implementation, device, dtype, full_size))


def stress_checks(op: Op) -> Iterator[Check]:
    """Yield the checks that go beyond the op's samples and default configurations. They run on a CPU."""
    for implementation in op.implementations.values():
        prefix = f"{op.name} {implementation.name}"
        dtypes = cpu_dtypes(implementation)
        if implementation.space:
            for dtype in dtypes:
                run = partial(check_configurations, op, implementation, dtype)
                yield Check(f"{prefix} configs {dtype_name(dtype)}", run)
        if not implementation.source.kernels:
            continue
        if dtypes:
            yield Check(f"{prefix} sizes", partial(check_sizes, op, implementation))
            yield Check(f"{prefix} large values", partial(check_large_values, op, implementation))
            yield Check(f"{prefix} offsets", partial(_check_offsets, op, implementation))


def _check_offsets(op: Op, implementation: Implementation) -> str:
    from tritium.perf.check.offsets import check_offsets  # this import needs Triton

    return check_offsets(op, implementation)


def build_checks(op: Op, target: Target) -> Iterator[Check]:
    """Yield a check that each Triton implementation builds for a GPU, which need not be present."""
    for implementation in op.implementations.values():
        if implementation.source.kernels:
            name = f"{op.name} {implementation.name} {target.name}"
            yield Check(name, partial(_check_builds, op, implementation, target))


def _check_builds(op: Op, implementation: Implementation, target: Target) -> str:
    """Build each variant that the full-size samples launch. Raise if one needs too much memory, shared or spilled."""
    from tritium.compiler.ahead_of_time import Build, build  # this import needs Triton

    binding = Binding(op, implementation, target)
    builds: dict[Hashable, Build] = {}
    for sample in op.samples(Inputs(torch.device("cpu"), torch.bfloat16, full_size=True, shapes_only=True)):
        for launch in launches(binding, sample):
            variant = launch.variant()
            if variant in builds:
                continue
            built = build(launch, target)
            builds[variant] = built
            where = f"{sample.name}: {built.kernel}"
            if built.shared_bytes > target.shared_bytes:
                raise AssertionError(
                    f"{where} needs {built.shared_bytes} bytes of shared memory, of {target.shared_bytes}"
                )
            if built.spilled_bytes > MAX_SPILLED_BYTES and target.name == "sm_90":
                raise AssertionError(f"{where} spills {built.spilled_bytes} bytes a thread, over {MAX_SPILLED_BYTES}")

    if not builds:
        return "no builds: it is for another GPU"
    registers = max(built.registers for built in builds.values())
    shared = max(built.shared_bytes for built in builds.values())
    spilled = max(built.spilled_bytes for built in builds.values())
    return f"{len(builds)} builds; at most {registers} registers, {shared} bytes shared, {spilled} spilled"
