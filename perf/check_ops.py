"""Checks of single ops: values, replay, and builds for a GPU that need not be present."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tritium.compiler.graphs import capturer
from tritium.compiler.parallel_builds import only_compiling
from tritium.kernels.binding import Binding
from tritium.kernels.dispatch import why_not
from tritium.kernels.fp8 import FP8, assert_same_fp8
from tritium.kernels.launch import Launch, divert
from tritium.kernels.registry import Implementation, Inputs, Op, Sample, dtype_name
from tritium.kernels.target import Target

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Check(NamedTuple):
    name: str
    run: Callable[[], str | None] | None  # raises if it fails, and may return a note; None if it cannot run here
    why_skipped: str = ""


def bound_call(binding: Binding, sample: Sample) -> Callable[[], Any]:
    """The op on a sample's own tensors, prepared and with its weight packed, as an engine would call it."""
    args = sample.args
    if any(each.pack for each in binding.reachable.values()):
        args = args[0], binding.adopt(args[1]), *args[2:]
    if binding.prepare:
        binding.prepare(sample.layout)
    return partial(binding, *args)


def takes(binding: Binding, sample: Sample) -> bool:
    """Whether the binding's default can run the sample."""
    op, default = binding.op, binding.default
    return not default.lacks(op.used(sample.args)) and default.serves(binding.target, op.key(*sample.args))


def on_poisoned_memory(call: Callable[[], Any]) -> Any:
    """Make `torch.empty` give NaN. Else an output that is never written may still hold an earlier, right answer."""
    enabled, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public function imports the compiler
    try:
        return call()
    finally:
        torch._C._set_deterministic_algorithms(enabled, warn_only=warns)


def assert_matches(op: Op, dtype: torch.dtype, outputs: Any, ran: Sample, same: Sample) -> None:
    """Compare outputs, and every argument afterwards, with the reference's on an equal sample."""
    assert_equal_runs(outputs, ran, op(*same.args), same, op.tolerances[dtype])


def assert_equal_runs(outputs: Any, ran: Sample, expected: Any, same: Sample, tolerance: float) -> None:
    pairs = [("output", *pair) for pair in zip(tree_leaves(outputs), tree_leaves(expected), strict=True)]
    pairs += [(f"argument {i}", *pair) for i, pair in enumerate(zip(ran.args, same.args, strict=True))]
    for name, got, want in pairs:
        if isinstance(want, Tensor) and want.dtype == FP8:
            assert_same_fp8(got, want, tolerance, name)
        elif isinstance(want, Tensor):
            bound = tolerance if want.is_floating_point() else 0
            message = partial("{}: {}".format, name)
            torch.testing.assert_close(got, want, atol=bound, rtol=bound, equal_nan=name != "output", msg=message)


def value_checks(op: Op, device: torch.device) -> Iterator[Check]:
    for implementation in op.implementations.values():
        for dtype in DTYPES:
            name = f"{op.name} {implementation.name} {dtype_name(dtype)}"
            if reason := why_not(implementation, device, dtype):
                yield Check(name, None, reason)
            elif implementation.function is not op.reference:
                yield Check(name, partial(_check_values, op, implementation, device, dtype))


def _check_values(op: Op, implementation: Implementation, device: torch.device, dtype: torch.dtype) -> str:
    count, replays = 0, 0
    for full_size in (False, True) if device.type == "cuda" and dtype == torch.bfloat16 else (False,):
        if implementation.external and not full_size:
            continue
        if device.type == "cuda" and implementation.source.kernels:
            with only_compiling(), suppress(Exception):  # a failure is reported below, with its sample
                for sample in op.samples(Inputs(device, dtype, full_size=full_size)):
                    if takes(binding := Binding(op, implementation, Target.of(device)), sample):
                        bound_call(binding, sample)()
        streams = (op.samples(Inputs(device, dtype, full_size=full_size, seed=seed)) for seed in (0, 0, 1, 1))
        for sample, same, other, same_other in zip(*streams, strict=True):
            try:
                if not takes(binding := Binding(op, implementation, Target.of(device)), sample):
                    continue
                call = bound_call(binding, sample)
                assert_matches(op, dtype, on_poisoned_memory(call), sample, same)
                count += 1
                if sample.kind in implementation.captures and not implementation.pack:
                    graph = capturer(device)(call)
                    for buffer, fresh in zip(sample.args, other.args, strict=True):
                        if isinstance(buffer, Tensor):
                            buffer.copy_(fresh)
                    if binding.prepare:
                        binding.prepare(other.layout)
                    assert_matches(op, dtype, graph.replay(), sample, same_other)
                    replays += 1
            except Exception as error:
                raise AssertionError(f"{sample.name}: {error}") from error
    if not count:
        return "no sample is of a size that it runs"
    return f"{count} samples, {replays} replayed on new values"


def launches(binding: Binding, sample: Sample) -> list[Launch]:
    """What the binding would launch for a sample. Nothing runs."""
    found: list[Launch] = []
    if takes(binding, sample):
        with divert(found.append):
            binding.run(*sample.args)
    return found


def build_checks(op: Op, target: Target) -> Iterator[Check]:
    for implementation in op.implementations.values():
        if implementation.source.kernels:
            yield Check(
                f"{op.name} {implementation.name} {target.name}", partial(_check_builds, op, implementation, target)
            )


def _check_builds(op: Op, implementation: Implementation, target: Target) -> str:
    from tritium.compiler.ahead_of_time import build

    binding, builds = Binding(op, implementation, target), {}
    for sample in op.samples(Inputs(torch.device("cpu"), torch.bfloat16, full_size=True, hollow=True)):
        for launch in launches(binding, sample):
            if launch.variant() in builds:
                continue
            built = builds[launch.variant()] = build(launch, target)
            where = f"{sample.name}: {built.kernel}"
            if built.shared_bytes > target.shared_bytes:
                raise AssertionError(
                    f"{where} needs {built.shared_bytes} bytes of shared memory, of {target.shared_bytes}"
                )
            if built.spilled_bytes and target.name == "sm_90":
                raise AssertionError(f"{where} spills {built.spilled_bytes} bytes a thread")
    if not builds:
        return "no builds: it is for another GPU"
    registers, shared, spilled = (
        max(getattr(built, name) for built in builds.values())
        for name in ("registers", "shared_bytes", "spilled_bytes")
    )
    return f"{len(builds)} builds; at most {registers} registers, {shared} bytes shared, {spilled} spilled"
