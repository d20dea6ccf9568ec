"""Finds sums that are kept in 16 bits, by following values through a kernel.

A wide tolerance hides such a sum until it has hundreds of terms. Here three are enough: each tile is marked with the
places where the running sum in it was rounded, and an accumulator shows as the same place again and again.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tritium.kernels.runtime.interpreter.floats import FORMATS, Array
from tritium.kernels.runtime.launch import Launch
from tritium.perf.check.faults import Site, current_site
from tritium.perf.check.findings import Findings
from tritium.perf.check.inspector import Inspector

_REPEATS = 3  # roundings of one sum at the same place that make it an accumulator


class History(NamedTuple):
    """The places where the sum in a tile was rounded to 16 bits or fewer."""

    roundings: tuple[Site, ...]
    has_grown: bool  # something was added since the last rounding


def _history(*tiles: Any) -> History | None:
    """Return the longest history among the tiles."""
    histories = [tile.attr["history"] for tile in tiles if "history" in tile.attr]
    return max(histories, key=lambda history: len(history.roundings), default=None)


class AccumulatorInspector(Inspector):
    """An inspector that also follows each tile's `History`, to find sums that are kept too narrow."""

    def __init__(self, launch: Launch, findings: Findings) -> None:
        super().__init__(launch, findings)
        # A sum may also be kept in memory. Both dicts are keyed by the first address of a tile.
        self.stored: dict[int, dict[str, Any]] = {}
        self.atomic_additions = Counter[int]()

    def cast_impl(self, source: Any, kind: Any) -> Any:
        return self._with_history(super().cast_impl(source, kind), _history(source), adds=False)

    def binary_op(self, left: Any, right: Any, function: Callable[..., Array]) -> Any:
        result = super().binary_op(left, right, function)
        if result.data.dtype.kind != "f" or function not in (np.add, np.subtract, np.multiply, np.divide):
            return result
        return self._with_history(result, _history(left, right), adds=function in (np.add, np.subtract))

    def create_select(self, condition: Any, left: Any, right: Any) -> Any:
        result = super().create_select(condition, left, right)
        if history := _history(left, right):
            result.attr = {"history": history}
        return result

    def create_fma(self, x: Any, y: Any, addend: Any) -> Any:
        return self._with_history(super().create_fma(x, y, addend), _history(x, y, addend), adds=True)

    def create_dot(self, a: Any, b: Any, addend: Any, *options: Any) -> Any:
        return self._with_history(super().create_dot(a, b, addend, *options), _history(addend), adds=True)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *hints: Any) -> None:
        self.stored[int(pointers.data.flat[0])] = value.attr
        super().create_masked_store(pointers, value, mask, *hints)

    def create_masked_load(self, pointers: Any, *rest: Any, **hints: Any) -> Any:
        tile = super().create_masked_load(pointers, *rest, **hints)
        tile.attr = self.stored.get(int(pointers.data.flat[0]), {})
        return tile

    def create_atomic_rmw(self, operation: Any, pointers: Any, value: Any, *rest: Any) -> Any:
        if value.dtype.scalar.name in FORMATS:
            address = int(pointers.data.flat[0])
            self.atomic_additions[address] += 1
            if self.atomic_additions[address] == _REPEATS:
                self.findings.narrow_sums.append(current_site())
        return super().create_atomic_rmw(operation, pointers, value, *rest)

    def on_narrow_sum(self, addends: Array, axis: int | None) -> None:
        """Report a 16-bit sum of many terms. Zeros do not count, since a masked sum is also how a kernel picks one."""
        if np.max(np.count_nonzero(addends, axis)) > _REPEATS:
            self.findings.narrow_sums.append(current_site())

    def _with_history(self, tile: Any, history: History | None, adds: bool) -> Any:
        """Give a result the history of its operands, and one more rounding if it is a sum in a narrow type."""
        if history and adds:
            history = History(history.roundings, has_grown=True)
        if tile.dtype.scalar.name in FORMATS and (history is None or history.has_grown):
            site = current_site()
            roundings = (*history.roundings, site) if history else (site,)
            if roundings.count(site) == _REPEATS:
                self.findings.narrow_sums.append(site)
                roundings = ()
            history = History(roundings, has_grown=False)
        if history:
            tile.attr = {"history": history}
        return tile
