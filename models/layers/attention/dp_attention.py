"""Data-parallel attention: each attention group has tokens of its own, but all groups share the MLPs and experts.

A step is *padded* if every group has as many tokens, and *packed* if each has its own number.
"""

from torch import Tensor

from tritium.kernels.distributed.collectives import Group
from tritium.kernels.distributed.shards import pad_rows
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.language import cdiv
from tritium.models.layers.running_step import running_step


def packed_group_tokens() -> tuple[int, ...] | None:
    """Return the number of tokens of each attention group if the running step is packed, or None if it is padded."""
    step = running_step()
    return None if step is None else step.group_tokens


def rank_slice_len(num_tokens: int, group: Group) -> int:
    """Return the length of each rank's slice of its attention group's tokens, with padding."""
    if group.size == 1:
        return num_tokens
    return max(cdiv(num_tokens, group.size), 2)  # a slice of one row would need a compiled graph of its own


class GroupExchange:
    """The collectives around a sharded MLP: gather all groups' tokens, then sum the outputs for this group's.

    A padded step uses an all-gather and a reduce-scatter. In a packed step each group puts its tokens in their place
    among zeros, and both are all-reduces. With one attention group only tensor parallelism's all-reduce is left.
    """

    def __init__(self, kernels: Kernels) -> None:
        self.attention = kernels.ranks.attention
        self.stage = kernels.ranks.stage
        self.is_shared = self.stage.size > self.attention.size  # whether there are several attention groups
        self.group_index = self.stage.rank // self.attention.size
        if self.is_shared:
            self.pad_rows = kernels.bind(pad_rows)

    def gather(self, x: Tensor) -> Tensor:
        """Return all groups' tokens [all tokens, width], given this group's x [tokens, width]."""
        if not self.is_shared:
            return x
        group_tokens = packed_group_tokens()
        if group_tokens is None:
            if self.attention.size > 1:  # the group's ranks all have x, so each contributes a slice
                slice_len = rank_slice_len(x.shape[0], self.attention)
                x = self.pad_rows(x, self.attention.rank * slice_len, slice_len)
            return self.stage.all_gather(x)

        # The group's first rank contributes x. The others start past its end, and so contribute zeros.
        first_row = -sum(group_tokens[: self.group_index]) if self.attention.rank == 0 else len(x)
        return self.stage.all_reduce(self.pad_rows(x, first_row, sum(group_tokens)))

    def scatter(self, partial_sums: Tensor, num_tokens: int) -> Tensor:
        """Return this group's rows [num_tokens, width] of the ranks' sum of partial_sums [all tokens, width]."""
        if not self.is_shared:
            return self.stage.all_reduce(partial_sums)
        group_tokens = packed_group_tokens()
        if group_tokens is None:
            rank_slice = self.stage.reduce_scatter(partial_sums)
            return self.attention.all_gather(rank_slice)[:num_tokens]

        first_row = sum(group_tokens[: self.group_index])
        return self.pad_rows(self.stage.all_reduce(partial_sums), first_row, num_tokens)
