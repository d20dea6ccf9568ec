"""Sums of 16-bit tiles. A GPU rounds after every addition, where numpy would add them in float32."""

from typing import Any

import numpy as np
from triton.runtime.interpreter import ReduceOps, ScanOps, interpreter_semantic

from tritium.kernels.runtime.interpreter.floats import FORMATS, round_to


class Reduction(ReduceOps):
    """Triton's interpreted reductions, with sums that round as a GPU's do."""

    def sum(self, tile: Any) -> Any:
        """Add the halves of the axis to each other until one value is left. A tile's sizes are powers of two."""
        name = tile.dtype.name
        if name not in FORMATS:
            return super().sum(tile)
        values = tile.handle.data.astype(np.float32)
        interpreter_semantic.builder.on_narrow_sum(values, self.axis)
        axes = range(values.ndim) if self.axis is None else [self.axis]
        for axis in axes:
            while values.shape[axis] > 1:
                values = round_to(np.add(*np.split(values, 2, axis)), name)
        return self.to_tensor(values.sum(self.axis, keepdims=self.keep_dims), tile.dtype)


class Scan(ScanOps):
    """Triton's interpreted scans, with cumulative sums that round as a GPU's do."""

    def cumsum(self, tile: Any) -> list[Any]:
        """Add to each value the one at a distance that doubles, as the threads of a warp do."""
        name = tile.dtype.name
        if name not in FORMATS:
            return super().cumsum(tile)
        values = np.moveaxis(tile.handle.data, self.axis, 0).astype(np.float32)
        interpreter_semantic.builder.on_narrow_sum(values, 0)
        distance = 1
        while distance < len(values):
            values[distance:] = round_to(values[distance:] + values[:-distance], name)
            distance *= 2
        return [self.to_tensor(np.moveaxis(values, 0, self.axis), tile.dtype)]
