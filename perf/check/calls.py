"""Calls an implementation on a sample, and compares what it did with the reference."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tritium.kernels.attention.fp8_cache import FP8, assert_same_fp8
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.launch import Launch, divert
from tritium.kernels.runtime.registry import Op, Sample


def bound_call(binding: Binding, sample: Sample) -> Callable[[], Any]:
    """Return a function that runs the op on a sample as an engine would: prepared, and with its weight packed."""
    args = sample.args
    if any(implementation.pack for implementation in binding.reachable.values()):
        args = args[0], binding.adopt(args[1]), *args[2:]
    if binding.prepare:
        binding.prepare(sample.layout)
    return partial(binding, *args)


def takes(binding: Binding, sample: Sample) -> bool:
    """Return whether the binding's default implementation can run the sample."""
    op = binding.op
    default = binding.default
    return not default.lacks(op.used(sample.args)) and default.serves(binding.target, op.key(*sample.args))


def on_poisoned_memory(call: Callable[[], Any]) -> Any:
    """Run `call` while `torch.empty` gives NaN, so that an unwritten output cannot hold an earlier, right answer."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public function imports the compiler
    try:
        return call()
    finally:
        torch._C._set_deterministic_algorithms(was_enabled, warn_only=was_warn_only)


def assert_matches(op: Op, dtype: torch.dtype, outputs: Any, sample: Sample, reference_sample: Sample) -> None:
    """Compare a run on `sample` with the op's reference on `reference_sample`, a copy from before that run."""
    assert_equal_runs(outputs, sample, op(*reference_sample.args), reference_sample, op.tolerances[dtype])


def results(outputs: Any, sample: Sample, expected: Any, reference_sample: Sample) -> list[tuple[str, Tensor, Tensor]]:
    """Return the outputs and tensor arguments of two runs, each as (name, the first run's, the second run's)."""
    pairs = [("output", *pair) for pair in zip(tree_leaves(outputs), tree_leaves(expected), strict=True)]
    pairs += [(f"argument {i}", *pair) for i, pair in enumerate(zip(sample.args, reference_sample.args, strict=True))]
    return [(name, got, want) for name, got, want in pairs if isinstance(want, Tensor)]


def assert_equal_runs(outputs: Any, sample: Sample, expected: Any, reference_sample: Sample, tolerance: float) -> None:
    """Compare the outputs of two runs, and their arguments afterwards. Integers must be equal."""
    for name, got, want in results(outputs, sample, expected, reference_sample):
        if want.dtype == FP8:
            assert_same_fp8(got, want, tolerance, name)
        else:
            bound = tolerance if want.is_floating_point() else 0
            message = partial("{}: {}".format, name)
            torch.testing.assert_close(got, want, atol=bound, rtol=bound, equal_nan=name != "output", msg=message)


def launches(binding: Binding, sample: Sample) -> list[Launch]:
    """Return the launches that the binding would make for a sample, without running them."""
    recorded: list[Launch] = []
    if takes(binding, sample):
        with divert(recorded.append):
            binding.run(*sample.args)
    return recorded
