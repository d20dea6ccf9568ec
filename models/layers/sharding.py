"""How the tokens of attention groups meet at the MLPs and experts that they share."""

from torch import Tensor

from tritium.kernels.distributed.collectives import Group
from tritium.kernels.distributed.shards import pad_rows
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.language import cdiv
from tritium.models.layers.running_step import running_step


def uneven_counts() -> tuple[int, ...] | None:
    """Return the tokens of each attention group in the running step, or None if all have as many."""
    step = running_step()
    return None if step is None else step.group_tokens


def slice_rows(tokens: int, group: Group) -> int:
    """Of each rank's slice of its group's tokens. A slice of one row would need a compiled graph of its own."""
    return tokens if group.size == 1 else max(cdiv(tokens, group.size), 2)


class Meeting:
    """Every rank of a stage gets all its groups' tokens, and then the sum over the ranks for its own.

    Groups with as many tokens are padded to a multiple of their ranks, each of which adds its slice to an all-gather.
    Otherwise each group puts its tokens in their place among zeros, for an all-reduce.
    """

    def __init__(self, kernels: Kernels) -> None:
        self.attention, self.stage = kernels.ranks.attention, kernels.ranks.stage
        self.is_shared, self.index = self.stage.size > self.attention.size, self.stage.rank // self.attention.size
        if self.is_shared:
            self.pad = kernels.bind(pad_rows)

    def gather(self, x: Tensor) -> Tensor:
        if not self.is_shared:
            return x
        if (counts := uneven_counts()) is None:
            each = slice_rows(x.shape[0], self.attention)
            return self.stage.all_gather(
                self.pad(x, self.attention.rank * each, each) if self.attention.size > 1 else x
            )
        first = -sum(counts[: self.index]) if self.attention.rank == 0 else len(x)
        return self.stage.all_reduce(self.pad(x, first, sum(counts)))

    def scatter(self, parts: Tensor, tokens: int) -> Tensor:
        if not self.is_shared:
            return self.stage.all_reduce(parts)
        if (counts := uneven_counts()) is None:
            return self.attention.all_gather(self.stage.reduce_scatter(parts))[:tokens]
        return self.pad(self.stage.all_reduce(parts), sum(counts[: self.index]), tokens)
