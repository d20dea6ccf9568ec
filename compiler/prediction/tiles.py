"""The integer tiles of all of a launch's programs at once, and Triton's arithmetic on them.

An array's first axis is the program, and the others are the tile's. An axis along which nothing changes has length 1.
A tile of addresses is usually a row part plus a column part, and a mask is a row mask and a column mask. Such parts are
kept apart, so that a tile costs its rows plus its columns, and not their product.
"""

import re
from collections.abc import Callable, Iterable
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tritium.compiler.prediction.ir import Operation, element_bytes

Array = NDArray[Any]
_MAX_ELEMENTS = 1 << 23


class TooLarge(Exception):
    """A tile cannot be kept in parts, and is too large to hold for this many programs."""


class Tile(NamedTuple):
    """The sum of integer parts, or the conjunction of boolean ones."""

    parts: tuple[Array, ...]
    exact: bool = True  # if False, further parts are missing: they depend on values that only a real run has

    def whole(self) -> Array:
        """Return the parts combined into one array."""
        _check_size(self.parts)
        return reduce(np.logical_and if self.is_mask else np.add, self.parts)

    @property
    def is_mask(self) -> bool:
        return bool(self.parts) and self.parts[0].dtype == bool

    def map(self, function: Callable[[Array], Array]) -> "Tile":
        """Return the tile with a function applied to each part."""
        return Tile(tuple(function(part) for part in self.parts), self.exact)


UNKNOWN = Tile((), exact=False)


def uniform(value: float, rank: int = 0) -> Tile:
    """Return a tile that has one value in every place and program."""
    return Tile((np.full((1,) * (rank + 1), value),))


def combine(*tiles: Tile) -> Tile:
    """Return the sum of integer tiles, or the conjunction of masks."""
    by_axes: dict[tuple[bool, ...], Array] = {}
    for tile in tiles:
        for part in tile.parts:
            axes = tuple(size > 1 for size in part.shape[1:])
            by_axes[axes] = Tile((by_axes[axes], part)).whole() if axes in by_axes else part
    return Tile(tuple(by_axes.values()), all(tile.exact for tile in tiles))


def scale(tile: Tile, factor: Array | int) -> Tile:
    """Multiply a tile by a number, or by one number for each program."""
    return tile.map(lambda part: part * _per_program(np.asarray(factor), part.ndim))


def choose(condition: Array, if_true: Tile, if_false: Tile) -> Tile:
    """Return, for each program, one of two tiles. `condition` has one value for each program."""
    if condition.all() or if_true is if_false:
        return if_true
    if not condition.any():
        return if_false
    if if_true.is_mask or if_false.is_mask:
        return combine(
            if_true.map(lambda part: part | ~_per_program(condition, part.ndim)),
            if_false.map(lambda part: part | _per_program(condition, part.ndim)),
        )
    return combine(scale(if_true, condition), scale(if_false, ~condition))


def count_true(mask: Tile, shape: tuple[int, ...]) -> Array:
    """Return how many places of a mask are true in each program. Its unknown parts count as true."""
    parts = mask.parts
    uses_of_axes = np.sum([np.array(part.shape[1:]) > 1 for part in parts], axis=0)
    if np.any(uses_of_axes > 1):
        parts = (mask.whole(),)
    counts = np.array([float(prod(shape))])
    for part in parts:
        counts = counts * part.reshape(len(part), -1).mean(axis=1)
    return counts


def _per_program(values: Array, ndim: int) -> Array:
    return values.reshape((-1,) + (1,) * (ndim - 1))


def _check_size(arrays: Iterable[Array]) -> None:
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    if prod(shape) > _MAX_ELEMENTS and shape[0] > 1:
        raise TooLarge


def elementwise(function: Callable[..., Array], *tiles: Tile) -> Tile:
    """Apply a numpy function to whole tiles. The result is unknown if any of them is."""
    if not all(tile.exact for tile in tiles):
        return UNKNOWN
    arrays = [tile.whole() for tile in tiles]
    _check_size(arrays)
    return Tile((function(*arrays),))


def _expanded(array: Array, shape: tuple[int, ...]) -> Array:
    """Return an array at its tile's full shape."""
    expanded = np.broadcast_to(array, (len(array), *shape))
    _check_size([expanded])
    return expanded


def _divide(left: Array, right: Array) -> Array:
    """Divide as C does, toward zero. Programs that have exited may divide by zero, which gives anything."""
    divisor = np.where(right == 0, 1, right)
    return (left - np.fmod(left, divisor)) // divisor if left.min() < 0 else left // divisor


def _remainder(left: Array, right: Array) -> Array:
    return np.fmod(left, np.where(right == 0, 1, right))


_BINARY: dict[str, Callable[..., Array]] = {
    "arith.divsi": _divide,
    "arith.divui": _divide,
    "arith.remsi": _remainder,
    "arith.remui": _remainder,
    "arith.minsi": np.minimum,
    "arith.minui": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.maxui": np.maximum,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": np.right_shift,
    "math.absi": np.abs,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_REDUCERS: dict[str, np.ufunc] = {
    "arith.addi": np.add,
    "arith.maxsi": np.maximum,
    "arith.maxui": np.maximum,
    "arith.minsi": np.minimum,
    "arith.minui": np.minimum,
    "arith.ori": np.bitwise_or,
    "arith.andi": np.bitwise_and,
}


def _constant(operation: Operation) -> Tile:
    if decimal := re.match(r" (-?\d+\.\S+) : f32$", operation.text):
        return uniform(float(decimal[1]))
    match = re.match(r" (?:dense<)?(true|false|-?\d+)>?(?: : (?:tensor<[\dx]*)?i\d+.*)?$", operation.text)
    if not match:
        return UNKNOWN
    value = match[1] == "true" if match[1].isalpha() else int(match[1])
    return uniform(value, len(operation.shape))


def _multiply(operation: Operation, left: Tile, right: Tile) -> Tile:
    for tile, factor in ((left, right), (right, left)):
        if factor.exact and all(part.size == len(part) for part in factor.parts):
            return scale(tile, factor.whole())
    return elementwise(np.multiply, left, right)


def _and(operation: Operation, left: Tile, right: Tile) -> Tile:
    if left.is_mask or right.is_mask:
        return combine(left, right)
    return elementwise(np.bitwise_and, left, right)


def _select(operation: Operation, condition: Tile, if_true: Tile, if_false: Tile) -> Tile:
    if condition.exact and all(part.size == len(part) for part in condition.parts):
        return choose(condition.whole().ravel(), if_true, if_false)
    selected = elementwise(np.where, condition, if_true, if_false)
    if not selected.exact and "!tt.ptr" in operation.text:
        return Tile(if_true.parts, exact=False)  # an address at least stays in its tensor
    return selected


def _extend(operation: Operation, tile: Tile) -> Tile:
    if tile.is_mask:
        return elementwise(lambda mask: mask.astype(np.int64), tile)
    return tile


def _reduce(operation: Operation, tile: Tile, *others: Tile) -> Tile:
    """Evaluate a reduction or a scan of one tile with a plain combiner, such as a sum or a maximum."""
    combiner = operation.regions[0].blocks[0].operations
    if others or len(combiner) != 2 or combiner[0].name not in _REDUCERS or "reverse = true" in operation.text:
        return UNKNOWN
    reducer = _REDUCERS[combiner[0].name]
    function = reducer.reduce if operation.name == "tt.reduce" else reducer.accumulate
    axis = operation.attribute("axis") + 1
    return elementwise(lambda array: function(_expanded(array, operation.types[0].shape), axis=axis), tile)


def _reshape(operation: Operation, tile: Tile) -> Tile:
    source_shape = operation.types[0].shape
    return elementwise(lambda array: _expanded(array, source_shape).reshape(-1, *operation.shape), tile)


def _transpose(operation: Operation, tile: Tile) -> Tile:
    order = re.findall(r"\d+", operation.text.partition("array<i32:")[2].partition(">")[0])
    return tile.map(lambda part: part.transpose(0, *(int(axis) + 1 for axis in order)))


def _compare(operation: Operation, left: Tile, right: Tile) -> Tile:
    predicate = operation.text.split(",")[0][-2:]
    return elementwise(_COMPARISONS[predicate], left, right) if predicate in _COMPARISONS else UNKNOWN


def _binary(operation: Operation, *tiles: Tile) -> Tile:
    return elementwise(_BINARY[operation.name], *tiles)


def _bitcast(operation: Operation, tile: Tile) -> Tile:
    return tile if "!tt.ptr" in operation.text else UNKNOWN


def _unchanged(operation: Operation, tile: Tile) -> Tile:
    return tile


# The operations that only compute, by name. Each function takes the operation and its operands' values.
ARITHMETIC: dict[str, Callable[..., Tile]] = {
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(("tt.broadcast", "tt.int_to_ptr", "tt.ptr_to_int"), _unchanged),
    **dict.fromkeys(("ttg.convert_layout", "arith.trunci", "arith.index_cast"), _unchanged),
    "arith.constant": _constant,
    "arith.addi": lambda operation, left, right: combine(left, right),
    "arith.subi": lambda operation, left, right: combine(left, scale(right, -1)),
    "arith.muli": _multiply,
    "arith.andi": _and,
    "arith.cmpi": _compare,
    "arith.cmpf": _compare,  # of settings such as a temperature; no float is ever computed
    "arith.select": _select,
    "arith.extsi": _extend,
    "arith.extui": _extend,
    "tt.addptr": lambda operation, base, offset: combine(base, scale(offset, element_bytes(operation.pointee))),
    "tt.make_range": lambda operation: Tile((operation.attribute("start") + np.arange(operation.size)[None],)),
    "tt.splat": lambda operation, tile: tile.map(lambda part: _per_program(part, len(operation.shape) + 1)),
    "tt.unsplat": lambda operation, tile: tile.map(np.ravel),
    "tt.expand_dims": lambda operation, tile: tile.map(lambda p: np.expand_dims(p, operation.attribute("axis") + 1)),
    "tt.bitcast": _bitcast,
    "tt.reshape": _reshape,
    "tt.trans": _transpose,
    "tt.reduce": _reduce,
    "tt.scan": _reduce,
}
