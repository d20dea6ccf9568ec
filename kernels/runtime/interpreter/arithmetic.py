"""The interpreter's arithmetic, where Triton's own differs from a GPU's.

A tile is a block of values inside a kernel, which Triton calls a tensor, and `kind` is always a Triton type. The
`create_*` and `get_*` methods override those of Triton's builder.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tritium.kernels.runtime.interpreter.floats import BITS, FORMATS, Array, decode, encode, round_to
from tritium.kernels.runtime.interpreter.language import array_dtype
from tritium.kernels.runtime.interpreter.ptx import run_assembly


def tile_of(values: Array, kind: Any) -> Any:
    """Return `values` as a tile of the scalar type `kind`, rounded to it."""
    if kind.name in BITS:
        return TensorHandle(round_to(values, kind.name), kind)
    return TensorHandle(values.astype(array_dtype(kind), copy=False), kind)


class Arithmetic(InterpreterBuilder):
    """Carries out the operations that Triton's front end asks for, on numpy arrays.

    A subclass may note facts in a tile's `attr` dict. They stay with the tile when only its shape or type changes.
    """

    def __init__(self) -> None:
        super().__init__()
        # Triton would compute an overflow check beside each integer operation, and then drop it.
        self.options: Any = replace(self.options, sanitize_overflow=False)

    def loop(self, arg1: Any, arg2: Any = None, step: Any = None, **hints: Any) -> Iterator[Any]:
        """Yield the counter of a `range` or a `tl.range`, whose arguments these are."""
        bounds = [0, arg1] if arg2 is None else [arg1, arg2]
        bounds.append(1 if step is None else step)
        counts = range(*bounds)
        has_wide_bound = any(isinstance(bound, tl.tensor) and bound.dtype.int_bitwidth == 64 for bound in bounds)
        is_wide = has_wide_bound or counts.stop >= 2**31
        for count in self.trips(counts):
            yield tl.tensor(self.get_int64(count), tl.int64) if is_wide else tl.tensor(self.get_int32(count), tl.int32)

    def trips(self, counts: range) -> Iterable[int]:
        """Return the values of a loop's counter that are to run."""
        return counts

    def on_narrow_sum(self, addends: Array, axis: int | None) -> None:
        """Do nothing. Subclasses use this hook to see each tile of 16-bit floats that is summed in its own type."""

    def create_addptr(self, pointers: Any, offsets: Any) -> Any:
        width = max(pointers.dtype.element_ty.primitive_bitwidth // 8, 1)
        return TensorHandle(pointers.data + offsets.data.astype(np.uint64) * np.uint64(width), pointers.dtype)

    def create_splat(self, kind: Any, scalar: Any) -> Any:
        values = np.empty(kind.shape, array_dtype(scalar.dtype))
        values[...] = scalar.data
        return TensorHandle(values, scalar.dtype.scalar, scalar.attr)

    def create_broadcast(self, tile: Any, shape: Any) -> Any:
        values = np.empty(shape, tile.data.dtype)  # for a small tile, a copy is faster than numpy's broadcast view
        values[...] = tile.data
        return TensorHandle(values, tile.dtype.scalar, tile.attr)

    def create_expand_dims(self, tile: Any, axis: int) -> Any:
        shape = tile.data.shape
        return TensorHandle(tile.data.reshape(*shape[:axis], 1, *shape[axis:]), tile.dtype.scalar, tile.attr)

    def create_reshape(self, tile: Any, shape: Any, may_reorder: bool) -> Any:
        return TensorHandle(tile.data.reshape(shape), tile.dtype.scalar, tile.attr)

    def create_trans(self, tile: Any, order: Any) -> Any:
        return TensorHandle(np.transpose(tile.data, order), tile.dtype.scalar, tile.attr)

    def get_bf16(self, value: float) -> Any:
        return tile_of(np.array([value]), tl.bfloat16)

    def cast_impl(self, source: Any, kind: Any) -> Any:
        """Convert a tile to another type, keeping its `attr`."""
        tile = tile_of(source.data, kind.scalar)
        tile.attr = source.attr
        return tile

    def create_fp_to_fp(self, source: Any, kind: Any, rounding: Any) -> Any:
        """Convert a tile to another float type, rounding to nearest or, if asked, toward zero."""
        for scalar in (source.dtype.scalar, kind.scalar):
            if scalar.is_fp8() and scalar.name not in FORMATS:
                raise NotImplementedError(f"the interpreter has no {scalar.name}")
        values = source.data
        if rounding == ir.ROUNDING_MODE.RTZ:
            values = round_to(values, kind.scalar.name, toward_zero=True)
        return tile_of(values, kind.scalar)

    def create_bitcast(self, source: Any, kind: Any) -> Any:
        """Reinterpret a tile's bits as another type. Narrow floats are encoded to their real bits first."""
        bits = source.data
        if source.dtype.scalar.name in BITS:
            bits = encode(bits, source.dtype.scalar.name)
        name = kind.scalar.name
        if name in BITS:
            return TensorHandle(decode(bits.view(BITS[name]), name), kind.scalar)
        return TensorHandle(bits.view(array_dtype(kind.scalar)), kind.scalar)

    def create_inline_asm(
        self, text: str, constraints: str, tiles: list[Any], kinds: list[Any], is_pure: bool, pack: int
    ) -> Any:
        """Run inline PTX on the bits of some tiles. Triton takes the results from `get_result`."""
        inputs = [encode(tile.data, tile.dtype.name) if tile.dtype.name in BITS else tile.data for tile in tiles]
        results = []
        for registers, kind in zip(run_assembly(text, constraints, inputs, pack), kinds, strict=True):
            result = self.create_bitcast(TensorHandle(registers, tl.uint32), kind)
            results.append(self.create_reshape(result, inputs[0].shape, False))
        return SimpleNamespace(get_result=results.__getitem__)

    def binary_op(self, left: Any, right: Any, function: Callable[..., Array]) -> Any:
        """Apply an elementwise function to two tiles, and round the result to their type."""
        values = function(left.data, right.data)
        kind = left.dtype.scalar
        if values.dtype.kind == "b":
            return TensorHandle(values, tl.int1)
        if kind.name in BITS or values.itemsize > left.data.itemsize:
            return tile_of(values, kind)
        return TensorHandle(values, kind)

    def ternary_op(self, first: Any, second: Any, third: Any, function: Callable[..., Array]) -> Any:
        """Select or clamp, neither of which makes a value that needs rounding."""
        values = function(first.data, second.data, third.data)
        return TensorHandle(values.astype(third.data.dtype, copy=False), third.dtype.scalar)

    def unary_op(self, tile: Any, function: Callable[..., Array]) -> Any:
        return tile_of(function(tile.data), tile.dtype.scalar)

    def create_fabs(self, tile: Any) -> Any:
        return TensorHandle(np.abs(tile.data), tile.dtype.scalar)

    def create_maxnumf(self, left: Any, right: Any) -> Any:
        """Return the larger, where a NaN loses to any number."""
        return self.binary_op(left, right, np.fmax)

    def create_minnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmin)

    def create_fma(self, x: Any, y: Any, addend: Any) -> Any:
        return tile_of(x.data.astype(np.float64) * y.data + addend.data, addend.dtype.scalar)

    def create_dot(self, a: Any, b: Any, addend: Any, *_: Any) -> Any:
        """Multiply in float64, because BLAS sums a row by its place in the tile, which a GPU does not."""
        total = a.data.astype(np.float64) @ b.data.astype(np.float64) + addend.data
        return tile_of(total, addend.dtype.scalar)
