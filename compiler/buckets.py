"""The padded shapes that have graphs."""

from bisect import bisect_left

from tritium.batch.limits import Limits
from tritium.batch.tables import Shape


def sizes(smallest: int, largest: int) -> list[int]:
    """Doubling up to 8, then steps of 8 or a quarter of the last power of two, so padding stays under 25%."""
    found, size = [], smallest
    while size < largest:
        found.append(size)
        size += min(size, max(8, (1 << size.bit_length()) // 8))
    return [*found, largest] if largest else []


class Buckets:
    def __init__(self, limits: Limits, max_uniform: int, max_ragged: int) -> None:
        self.rows = limits.rows
        self.sizes = {
            True: sizes(1, min(max_uniform, limits.rows)),
            False: sizes(16, min(max_ragged, limits.step_tokens)),
        }

    def shape(self, tokens: int, uniform: bool) -> Shape:
        return Shape(tokens, min(tokens, self.rows), uniform)

    def __contains__(self, shape: Shape) -> bool:
        return shape.tokens in self.sizes[shape.uniform]

    def shapes(self) -> list[Shape]:
        """Largest first, so that later graphs fit in the memory that earlier ones freed."""
        return sorted((self.shape(size, kind) for kind, each in self.sizes.items() for size in each), reverse=True)

    def fit(self, tokens: int, requests: int, may_be_uniform: bool = True) -> Shape:
        """The smallest bucket that holds the step, or its exact shape if none does."""
        uniform = may_be_uniform and tokens == requests
        candidates = self.sizes[uniform]
        place = bisect_left(candidates, tokens)
        return self.shape(candidates[place], uniform) if place < len(candidates) else Shape(tokens, requests, uniform)
