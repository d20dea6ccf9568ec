"""The check that no offset overflows 32 bits when there are millions of tokens, and every index is in the millions.

Tensors of that size are only simulated, on the meta device. A few programs of each launch run without memory: a load of
floats gives zeros, a load of integers gives large values, and a store does nothing. An integer that wraps is marked,
and must not reach an address.
"""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import TensorHandle

from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.interpreter.arithmetic import tile_of
from tritium.kernels.runtime.interpreter.floats import Array
from tritium.kernels.runtime.interpreter.memory import Memory
from tritium.kernels.runtime.interpreter.run import grid_of, run_programs
from tritium.kernels.runtime.language import next_power_of_2
from tritium.kernels.runtime.launch import Launch
from tritium.kernels.runtime.registry import Implementation, Inputs, Op, Sample
from tritium.kernels.runtime.target import INTERPRETER
from tritium.perf.check.calls import launches
from tritium.perf.check.faults import Fault, Kind, Site, current_site
from tritium.perf.check.findings import Findings
from tritium.perf.check.trials import CPU, cpu_dtypes

_ROWS = 3 << 20  # tokens of a step, or slots of a KV pool: rows of 683 elements or more then need 64 bits
_MAX_ROWS = 3 << 26
_LONG_ROW = 8192  # integers in rows of this length are data, such as packed weights
_ADDRESS_BITS = 52  # each simulated tensor gets an address range of this many bits
_BUDGET = 5000  # units of `Findings.work` for one program, which may loop for ever on simulated values
_WRAPPING_OPS = (np.add, np.subtract, np.multiply, np.left_shift)  # these can wrap, and pass a wrapped value on


def check_offsets(op: Op, implementation: Implementation) -> str:
    """Run the kernels on simulated tensors with millions of rows, and raise a `Fault` if an offset wraps."""
    dtype = cpu_dtypes(implementation)[-1]
    small = list(op.samples(Inputs(CPU, dtype, full_size=False)))
    full = list(op.samples(Inputs(CPU, dtype, full_size=True, shapes_only=True)))
    per_token = _per_token_arguments(op, small + full)
    rows = _rows_to_simulate(small + full)

    if not any(isinstance(value, Tensor) and _holds_data(value) for sample in small + full for value in sample.args):
        return "its arguments are only tables of indices"

    accesses: set[Site] = set()
    seen = set()
    takes_long_steps = False
    for sample in small + full:
        short_launches = _launches(op, implementation, _on_meta_device(sample, set(), rows))
        long_launches = _launches(op, implementation, _on_meta_device(sample, per_token, rows))
        takes_long_steps |= bool(long_launches)
        for launch in long_launches + (short_launches or _launches(op, implementation, sample)):
            identity = (launch.variant(), launch.grid)
            if identity not in seen:
                seen.add(identity)
                accesses |= _OffsetSimulator(launch, rows).run(sample.name)
    tokens = f"{rows:,} tokens and " if takes_long_steps else "the samples' tokens (it takes no more), and "
    return f"{len(accesses)} loads and stores, with {tokens}indices of {rows:,}"


def _per_token_arguments(op: Op, samples: list[Sample]) -> set[int]:
    """Return the indices of the arguments that have a row for each token in every sample, or that count them."""

    def lengths(arg_index: int) -> list[Any]:
        """Return an argument's number of rows in each sample, or its value where it has no rows."""
        values = [sample.args[arg_index] if arg_index < len(sample.args) else None for sample in samples]
        return [len(value) if isinstance(value, Tensor) and value.ndim else value for value in values]

    def agree(first: list[Any], second: list[Any]) -> bool:
        """Return whether two results of `lengths` are the same integers, wherever the first has a value."""
        pairs = [(a, b) for a, b in zip(first, second, strict=True) if a is not None]
        return bool(pairs) and all(type(a) is int and a == b for a, b in pairs)

    arg_indices = range(max((len(sample.args) for sample in samples), default=0))
    token_classes = [op.key(*sample.args).tokens for sample in samples]
    tokens = lengths(0)
    for arg_index in arg_indices:
        if [type(length) is int and next_power_of_2(length) for length in lengths(arg_index)] == token_classes:
            tokens = lengths(arg_index)
            break
    return {arg_index for arg_index in arg_indices if agree(lengths(arg_index), tokens)}


def _rows_to_simulate(samples: list[Sample]) -> int:
    """Return `_ROWS`, or more if the samples are all so narrow that this many rows could not overflow."""
    tensors = [value for sample in samples for value in sample.args if isinstance(value, Tensor)]
    widest = max((tensor.shape[1:].numel() for tensor in tensors if _holds_data(tensor)), default=1)
    rows = _ROWS
    while rows * widest < 4 * 2**31 and rows < _MAX_ROWS:
        rows *= 2
    return rows


def _holds_data(tensor: Tensor) -> bool:
    """Return whether a tensor may reach 2**31 elements. A table of indices has only a short row for each request."""
    return tensor.dtype not in (torch.int32, torch.int64) or tensor.shape[1:].numel() >= _LONG_ROW


def _on_meta_device(sample: Sample, per_token: set[int], rows: int) -> Sample:
    """Return the sample on the meta device, with a little more than `rows` tokens in the `per_token` arguments."""
    tokens = rows + 2048
    args: list[Any] = []
    for arg_index, value in enumerate(sample.args):
        if isinstance(value, Tensor):
            shape = (tokens, *value.shape[1:]) if arg_index in per_token else value.shape
            args.append(torch.empty(shape, dtype=value.dtype, device="meta"))
        else:
            args.append(tokens if arg_index in per_token and value is not None else value)
    return sample._replace(args=tuple(args))


def _launches(op: Op, implementation: Implementation, sample: Sample) -> list[Launch]:
    """Return the last launch of each variant, since a launcher may cut a long step into thousands."""
    try:
        all_launches = launches(Binding(op, implementation, INTERPRETER), sample)
        return list({launch.variant(): launch for launch in all_launches}.values())
    except Exception:  # it refuses the size, or reads a tensor's values on the host
        return []


class _OffsetSimulator(Memory):
    """Interprets one launch on huge tensors that do not exist, and follows integers that wrap at 32 bits."""

    def __init__(self, launch: Launch, rows: int) -> None:
        super().__init__(launch)
        self.rows = rows
        self.names = [span.name for span in self.spans]
        self.accesses: set[Site] = set()

    def run(self, sample_name: str) -> set[Site]:
        """Run the programs at the corners of the grid, and return the loads and stores that they reached."""
        for program in product(*({0, size - 1} for size in grid_of(self.launch))):
            self.findings = Findings(_BUDGET)
            try:
                run_programs(self, [program], capability=90)
            except InterpreterError as error:
                # Any other error comes from values that no real step has.
                if isinstance(error.__cause__, Fault):
                    raise Fault(Kind.OFFSET, f"{error.__cause__.detail} (on the shapes of {sample_name})") from None
        return self.accesses

    def address_of(self, name: str) -> int:
        """Return a made-up address, in the middle of a range that belongs to this argument alone."""
        return (2 * self.names.index(name) + 1) << (_ADDRESS_BITS - 1)

    def trips(self, counts: range) -> Iterable[int]:
        """Run only the first and the last iteration of a loop."""
        return counts if len(counts) <= 2 else (counts[0], counts[-1])

    def binary_op(self, left: Any, right: Any, function: Callable[..., Array]) -> Any:
        """Compute the operation, and mark a result that has wrapped or that comes from a wrapped value."""
        self.findings.spend(left.data.size)
        result = super().binary_op(left, right, function)
        if result.data.dtype.kind not in "iu" or function not in _WRAPPING_OPS:
            return result  # a remainder or a mask ends the mark, as in a hash that is meant to wrap
        result.attr = left.attr | right.attr
        if result.data.itemsize == 4 and "wrapped" not in result.attr:
            exact = function(left.data.astype(np.int64), right.data.astype(np.int64))
            if (exact != result.data).any():
                result.attr["wrapped"] = current_site()
        return result

    def create_select(self, condition: Any, left: Any, right: Any) -> Any:
        result = super().create_select(condition, left, right)
        result.attr = left.attr | right.attr
        return result

    def create_addptr(self, pointers: Any, offsets: Any) -> Any:
        result = super().create_addptr(pointers, offsets)
        result.attr = pointers.attr | offsets.attr
        return result

    # Triton computes the addresses of a block pointer or a descriptor without the marks, so its parts are examined.

    def create_make_block_ptr(self, base: Any, shape: Any, strides: Any, offsets: Any, *rest: Any) -> Any:
        self._assert_not_wrapped(base, *shape, *strides, *offsets)
        return super().create_make_block_ptr(base, shape, strides, offsets, *rest)

    def create_advance(self, block: Any, offsets: Any) -> Any:
        self._assert_not_wrapped(block.base, *offsets)
        return super().create_advance(block, offsets)

    def create_make_tensor_descriptor(self, base: Any, shape: Any, strides: Any, *rest: Any) -> Any:
        self._assert_not_wrapped(base, *shape, *strides)
        return super().create_make_tensor_descriptor(base, shape, strides, *rest)

    def create_descriptor_load(self, descriptor: Any, indices: Any, *hints: Any) -> Any:
        self._assert_not_wrapped(descriptor.base, *indices)
        return super().create_descriptor_load(descriptor, indices, *hints)

    def create_descriptor_store(self, descriptor: Any, value: Any, indices: Any) -> Any:
        self._assert_not_wrapped(descriptor.base, *indices)
        return super().create_descriptor_store(descriptor, value, indices)

    def create_masked_load(self, pointers: Any, *rest: Any, **hints: Any) -> Any:
        """Check the addresses, and return zeros, or large values for 32-bit and 64-bit integers.

        The integers rise by one from element to element, so that as offsets they leave no request empty.
        """
        self._examine(pointers)
        kind = pointers.get_element_ty()
        if not kind.is_int() or kind.int_bitwidth < 32:
            return tile_of(np.zeros(pointers.data.shape, np.float32), kind)
        element_indices = pointers.data // (kind.int_bitwidth // 8)
        return tile_of(self.rows + element_indices % 1024, kind)

    def create_masked_store(self, pointers: Any, *rest: Any) -> None:
        self._examine(pointers)

    def create_atomic_rmw(self, operation: Any, pointers: Any, value: Any, *rest: Any) -> Any:
        self._examine(pointers)
        return TensorHandle(np.zeros_like(value.data), value.dtype.scalar)

    def create_atomic_cas(self, pointers: Any, expected: Any, *rest: Any) -> Any:
        self._examine(pointers)
        return expected

    def _examine(self, pointers: Any) -> None:
        """Note that an access was reached, and raise a `Fault` if its addresses have wrapped."""
        self.accesses.add(current_site())
        self._assert_not_wrapped(pointers)

    def _assert_not_wrapped(self, pointers: Any, *integers: Any) -> None:
        """Raise a `Fault` if the pointers, or integers that lead from them to an address, have wrapped."""
        sites = [part.attr["wrapped"] for part in (pointers, *integers) if "wrapped" in part.attr]
        if not sites:
            return
        name = self.names[int(pointers.data.flat[0]) >> _ADDRESS_BITS]
        if _holds_data(self.arguments[name]):
            raise Fault(
                Kind.OFFSET,
                f"{sites[0]} computes an offset into `{name}` in 32 bits, which wraps at row "
                f"{self.rows:,} or before; cast the row with .to(tl.int64) before it is multiplied",
            )
