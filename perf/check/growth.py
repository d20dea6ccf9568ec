"""Makes larger samples out of an op's small ones, so that its author need not foresee where blocks end.

Axes of equal length are taken to mean the same thing, and grow together. The reference decides whether that was right:
if it raises, the sample is dropped.

An op may have a `realize` function, which makes valid arguments for any shapes. An op without one has its sample's
values resampled.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.runtime.registry import Inputs, Op, Sample, random_like
from tritium.perf.check.calls import results
from tritium.perf.check.trials import CPU, Case

_CONTEXT = 43  # tokens of a request in a sample that `realize` makes, before any growth


class Growth(NamedTuple):
    """One way to enlarge a sample."""

    size: int  # the length of the axes that grow; 0 for the length of the requests that `realize` makes
    numbers: frozenset[int] = frozenset()  # the indices of integer arguments that grow too, if they equal `size`
    with_multiples: bool = False  # multiples of `size` grow too, such as the axis of a fused gate and up projection

    @property
    def start(self) -> int:
        """The length before growing."""
        return self.size or _CONTEXT

    def covers(self, length: int) -> bool:
        """Return whether an axis of this length grows."""
        if not self.size or length <= 0:
            return False
        return length % self.size == 0 if self.with_multiples else length == self.size

    def shape(self, tensor: Tensor, factor: int) -> list[int]:
        """Return a tensor's shape after growing by `factor`."""
        return [length * factor if self.covers(length) else length for length in tensor.shape]

    def number(self, arg_index: int, value: Any, factor: int) -> Any:
        """Return the value, after growing by `factor`, of the non-tensor argument at `arg_index`."""
        return value * factor if arg_index in self.numbers and self.covers(value) else value


class GrownCase(Case):
    """A grown sample, compared with a tolerance of its own, because the op's holds only for the op's own sizes.

    The tolerance is wider, since a mistake about blocks causes a large error. It is relative to a tensor's typical
    value, since sums grow with their length and softmax weights shrink.
    """

    def compare(self, outputs: Any, ran: Sample) -> None:
        """Raise unless the results are close to the reference's, relative to a typical value."""
        tolerance = max(4 * self.op.tolerances[self.dtype], 1e-3)
        for name, got, want in results(outputs, ran, self.expected, self.after):
            rtol = atol = 0.0
            if want.is_floating_point():
                rtol = max(tolerance, torch.finfo(want.dtype).eps)
                got = got.float()
                want = want.float()
                atol = rtol * _typical(want)
            message = partial("{}: {}".format, name)
            torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True, msg=message)


def _typical(values: Tensor) -> float:
    """Return a magnitude that nine in ten of the nonzero values do not exceed."""
    magnitudes = values[values.isfinite() & (values != 0)].abs()
    return float(magnitudes.kthvalue(math.ceil(0.9 * len(magnitudes))).values) if len(magnitudes) else 0.0


def sizes_of(sample: Sample) -> list[int]:
    """Return the distinct lengths of a sample's axes, except 1, which may be there only to be broadcast."""
    return sorted({length for tensor in _tensors(sample) for length in tensor.shape if length > 1})


def size_arguments(samples: list[Sample]) -> frozenset[int]:
    """Return the indices of the integer arguments that equal the length of one and the same axis in every sample."""

    def matches(sample: Sample) -> set[tuple[int, int, int]]:
        """Return (integer argument, tensor argument, axis) wherever the integer equals that axis's length."""
        return {
            (arg_index, tensor_index, axis)
            for arg_index, number in enumerate(sample.args)
            for tensor_index, tensor in enumerate(sample.args)
            if type(number) is int and isinstance(tensor, Tensor)
            for axis, length in enumerate(tensor.shape)
            if length == number
        }

    return frozenset(arg_index for arg_index, _, _ in set.intersection(*map(matches, samples)))


def growths(op: Op, sample: Sample, numbers: frozenset[int]) -> Iterator[list[Growth]]:
    """Yield, for each size of a sample from the largest down, the ways to grow it, the likeliest first."""
    for size in reversed(sizes_of(sample)):
        ways = [Growth(size, numbers), Growth(size), Growth(size, numbers, with_multiples=True)]
        yield list(dict.fromkeys(ways))
    if op.realize is not random_like:
        yield [Growth(0)]


def grow(op: Op, sample: Sample, dtype: torch.dtype, growth: Growth, factor: int) -> Sample:
    """Return the larger sample, or raise if it cannot be made."""
    if op.realize is not random_like:  # `realize` knows the rules of the op's integers, such as that slots differ
        grown = _realized(op, sample, dtype, growth, factor)
    else:
        grown = _resampled(op, sample, growth, factor)
    what = f"its size {growth.size}" if growth.size else "its requests"
    return grown._replace(name=f"{sample.name} with {what} grown to {growth.start * factor}")


def _tensors(sample: Sample) -> list[Tensor]:
    return [value for value in sample.args if isinstance(value, Tensor)]


def _realized(op: Op, sample: Sample, dtype: torch.dtype, growth: Growth, factor: int) -> Sample:
    """Grow a sample by giving the op's `realize` meta tensors of the larger shapes."""
    traced = [
        torch.empty(growth.shape(value, factor), dtype=value.dtype, device="meta")
        if isinstance(value, Tensor)
        else growth.number(arg_index, value, factor)
        for arg_index, value in enumerate(sample.args)
    ]
    context = _CONTEXT if growth.size else _CONTEXT * factor
    return op.realize(Inputs(CPU, dtype, full_size=False, context=context), *traced)


def _resampled(op: Op, sample: Sample, growth: Growth, factor: int) -> Sample:
    """Grow a sample by filling larger tensors with values sampled from its own."""
    args = []
    for arg_index, value in enumerate(sample.args):
        if not isinstance(value, Tensor):
            args.append(growth.number(arg_index, value, factor))
        elif value.is_floating_point():
            args.append(_grown_floats(value, growth, factor))
        else:
            args.append(_grown_integers(op, sample, value, growth, factor))
    return Sample(sample.name, tuple(args), sample.layout)


def _with_sampled_slices(tensor: Tensor, growth: Growth, factor: int) -> Tensor:
    """Fill each axis that grows with the tensor's own slices in a random order, which is the same for every tensor."""
    for axis, length in enumerate(tensor.shape):
        if growth.covers(length):
            picks = torch.randint(length, (length * factor,), generator=torch.Generator().manual_seed(length))
            tensor = tensor.index_select(axis, picks)
    return tensor


def _grown_floats(tensor: Tensor, growth: Growth, factor: int) -> Tensor:
    """Return a grown float tensor whose values keep their signs and their range.

    They rise along each grown axis, so that a later block holds a new maximum.
    """
    if growth.shape(tensor, factor) == list(tensor.shape):
        return tensor
    values = _with_sampled_slices(tensor.float(), growth, factor)
    values *= torch.empty_like(values).uniform_(0.75, 1.0, generator=torch.Generator().manual_seed(0))
    for axis, length in enumerate(tensor.shape):
        if growth.covers(length):
            values.movedim(axis, -1).mul_(torch.linspace(0.5, 1.0, length * factor))
    return values.to(tensor.dtype)


def _grown_integers(op: Op, sample: Sample, tensor: Tensor, growth: Growth, factor: int) -> Tensor:
    """Return a grown integer tensor, or raise if its values may follow rules that resampling would break."""
    if tensor.numel() and tensor.element_size() >= 4 and _points_into(sample, tensor, growth.size):
        # Indices, lengths and offsets all stay valid when they are multiplied.
        tensor = torch.where(tensor > 0, tensor * factor, tensor)
    if growth.shape(tensor, factor) == list(tensor.shape):
        return tensor
    flat = tensor.flatten().long()
    is_packed = tensor.element_size() == 1 or bool(flat.abs().max() >= 2**24)
    has_repeats = len(flat.unique()) < len(flat)
    is_sorted = bool((flat.diff() >= 0).all())
    if not is_packed and (is_sorted or not has_repeats or op.mutates):
        raise ValueError("only `realize` can make more of these integers")
    return _with_sampled_slices(tensor, growth, factor)


def _points_into(sample: Sample, integers: Tensor, size: int) -> bool:
    """Return whether the integers can only be indices along an axis of this size."""
    largest = int(integers.max())
    return largest == size or [length for length in sizes_of(sample) if length >= largest] == [size]
