"""How the tokens of attention groups meet at the MLPs and experts that they share."""

from contextvars import ContextVar

import torch
from torch import Tensor

from tritium.kernels.distributed.collectives import Group
from tritium.kernels.distributed.shards import pad_rows
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.language import cdiv

# The tokens of each attention group in the step that this thread runs. None means that all have as many, which is
# the only form that graphs and compiled layers hold.
token_counts: ContextVar[tuple[int, ...] | None] = ContextVar("token_counts", default=None)


def uneven_counts() -> tuple[int, ...] | None:
    return None if torch.compiler.is_compiling() else token_counts.get()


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
