"""The check of an implementation on its op's samples: called directly, then replayed from a graph on new values."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from tritium.compiler.graphs import capturer
from tritium.compiler.parallel_builds import only_compiling
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.registry import Implementation, Inputs, Op, Sample
from tritium.kernels.runtime.target import Target
from tritium.perf.check.calls import assert_matches, bound_call, on_poisoned_memory, takes
from tritium.perf.check.diagnosis import right_outcomes


def check_samples(
    op: Op, implementation: Implementation, device: torch.device, dtype: torch.dtype, with_full_size: bool
) -> str:
    """Compare the default configuration with the reference on the op's samples, and return a note."""
    full_size_flags = [] if implementation.external else [False]
    if with_full_size and device.type == "cuda" and dtype == torch.bfloat16:
        full_size_flags.append(True)

    num_samples = 0
    num_replays = 0
    for full_size in full_size_flags:
        if device.type == "cpu":
            right_outcomes(op, implementation, dtype)
        elif implementation.source.kernels:
            _compile_all(op, implementation, Inputs(device, dtype, full_size))
        sample_sets = (op.samples(Inputs(device, dtype, full_size, seed)) for seed in (0, 0, 1, 1))
        for sample, sample_copy, new_sample, new_sample_copy in zip(*sample_sets, strict=True):
            binding = Binding(op, implementation, Target.of(device))
            with _naming(sample):
                if not takes(binding, sample):
                    continue
                num_samples += 1
                call = bound_call(binding, sample)
                if device.type != "cpu":  # on a CPU it has just run, under inspection
                    assert_matches(op, dtype, on_poisoned_memory(call), sample, sample_copy)
                if sample.kind in implementation.captures and not implementation.pack:
                    graph = capturer(device)(call)
                    _refill(binding, sample, new_sample)
                    assert_matches(op, dtype, graph.replay(), sample, new_sample_copy)
                    num_replays += 1
    if not num_samples:
        return "no sample is of a size that it runs"
    return f"{num_samples} samples, {num_replays} replayed on new values"


def _compile_all(op: Op, implementation: Implementation, make: Inputs) -> None:
    """Compile the kernels of all samples in parallel, before any of them runs."""
    with only_compiling(), suppress(Exception):  # a failure is reported when its sample runs
        for sample in op.samples(make):
            binding = Binding(op, implementation, Target.of(make.device))
            if takes(binding, sample):
                bound_call(binding, sample)()


def _refill(binding: Binding, sample: Sample, other: Sample) -> None:
    """Put another sample's values into the tensors that a graph has captured."""
    for buffer, fresh in zip(sample.args, other.args, strict=True):
        if isinstance(buffer, Tensor):
            buffer.copy_(fresh)
    if binding.prepare:
        binding.prepare(other.layout)


@contextmanager
def _naming(sample: Sample) -> Iterator[None]:
    """Put the sample's name before the message of any error from the block."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{sample.name}: {error}") from error
