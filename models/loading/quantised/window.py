"""Finds the parts of a quantised weight's tensors that hold some of its rows and columns, so that a rank reads no more.

Several weights share a byte or a word of codes, and a block of them shares a scale. The *window* is the wanted
rectangle, widened to whole words and blocks. It is then decoded as if it were a smaller weight.
"""

from collections.abc import Mapping
from math import lcm
from typing import NamedTuple

from tritium.kernels.runtime.language import cdiv

ROWS = 0
COLUMNS = 1
# Layouts tell the width of a code from the number of words in a row, which is ambiguous for very few columns.
_LEAST_UNITS = {ROWS: 1, COLUMNS: 32}


class Axis(NamedTuple):
    """What an axis of a stored tensor runs along."""

    direction: int  # the weight's ROWS or COLUMNS
    span: int  # how many of them one entry stands for; 0 is all of them


# The first axes of each of a weight's tensors, by its role, without an axis of experts. Other roles are read whole.
AxesByRole = Mapping[str, tuple[Axis, ...]]


class Window(NamedTuple):
    """A rectangle of a weight that begins and ends where entries of all of its tensors do."""

    rows: range
    columns: range
    axes: AxesByRole  # empty if the window is the whole weight
    cuts_columns: bool = False

    @staticmethod
    def around(rows: range, columns: range, shape: tuple[int, int], axes: AxesByRole) -> "Window":
        """Return the window that holds some rows and columns of a weight of `shape`, [outputs, inputs]."""
        window_rows = _widen(rows, shape[ROWS], _unit(axes, ROWS))
        window_columns = _widen(columns, shape[COLUMNS], _unit(axes, COLUMNS))
        return Window(window_rows, window_columns, axes, len(window_columns) < shape[COLUMNS])

    def region(self, role: str) -> tuple[slice, ...]:
        """Return the window's part of one tensor."""
        region = []
        for direction, span in self.axes.get(role, ()):
            indices = self.rows if direction == ROWS else self.columns
            region.append(slice(indices.start // span, cdiv(indices.stop, span)) if span else slice(None))
        return tuple(region)

    def block_size(self, direction: int) -> int:
        """Return how many ROWS or COLUMNS of the whole weight share a scale, or 0 if all do."""
        return next((axis.span for axis in self.axes["scales"] if axis.direction == direction), 0)


def axes_fit(axes: tuple[Axis, ...], stored_shape: tuple[int, ...], shape: tuple[int, int]) -> bool:
    """Return whether a stored tensor has the lengths that its axes imply, for a weight of `shape`."""
    lengths = tuple(cdiv(shape[direction], span) if span else 1 for direction, span in axes)
    return lengths == stored_shape[: len(axes)]


def _unit(axes: AxesByRole, direction: int) -> int:
    """Return the least number of ROWS or COLUMNS that is a whole number of entries in every tensor."""
    spans = [axis.span for role in axes.values() for axis in role if axis.direction == direction and axis.span]
    return lcm(_LEAST_UNITS[direction], *spans)


def _widen(wanted: range, size: int, unit: int) -> range:
    """Return the whole units around `wanted`. The last may be partial, and is then never taken alone."""
    start = min(wanted.start, max(size - unit, 0)) // unit * unit
    return range(start, min(cdiv(wanted.stop, unit) * unit, size))
