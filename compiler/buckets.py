"""The shape buckets that steps are padded to, so that each step can replay a captured graph."""

from bisect import bisect_left

from tritium.batch.limits import Limits
from tritium.batch.tables import Shape


def sizes(smallest: int, largest: int) -> list[int]:
    """Return the bucket sizes from `smallest` to `largest`.

    They double up to 8, and then grow by 8 or by a quarter of the last power of two, whichever is more.
    """
    smaller_sizes = []
    size = smallest
    while size < largest:
        smaller_sizes.append(size)
        size += min(size, max(8, (1 << size.bit_length()) // 8))
    return [*smaller_sizes, largest] if largest else []


class Buckets:
    """The shapes that have graphs. A uniform step has one token for each request, and a ragged one any number."""

    def __init__(self, limits: Limits, max_uniform: int, max_ragged: int) -> None:
        self.rows = limits.rows
        # The buckets' numbers of tokens, by whether the step is uniform.
        self.sizes = {
            True: sizes(1, min(max_uniform, limits.rows)),
            False: sizes(16, min(max_ragged, limits.step_tokens)),
        }

    def shape(self, tokens: int, uniform: bool) -> Shape:
        """Return the shape of the bucket that has this number of tokens."""
        return Shape(tokens, min(tokens, self.rows), uniform)

    def clear(self) -> None:
        """Drop every bucket, so that no step is padded."""
        self.sizes = {True: [], False: []}

    def __contains__(self, shape: Shape) -> bool:
        return shape.tokens in self.sizes[shape.uniform]

    def shapes(self) -> list[Shape]:
        """Return all shapes, largest first, so that later graphs fit in the memory that earlier ones freed."""
        shapes = []
        for uniform, token_counts in self.sizes.items():
            shapes += [self.shape(num_tokens, uniform) for num_tokens in token_counts]
        return sorted(shapes, reverse=True)

    def fit(self, tokens: int, requests: int, may_be_uniform: bool = True) -> Shape:
        """Return the smallest bucket that holds a step, or the step's exact shape if none does."""
        uniform = may_be_uniform and tokens == requests
        candidates = self.sizes[uniform]
        index = bisect_left(candidates, tokens)
        return self.shape(candidates[index], uniform) if index < len(candidates) else Shape(tokens, requests, uniform)
