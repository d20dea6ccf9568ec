"""`Share` is one rank's slice of one axis, and `Shard` its part of a whole weight, in distributed inference."""

from typing import NamedTuple

from tritium.errors import InputError
from tritium.kernels.distributed.collectives import Group
from tritium.kernels.runtime.language import cdiv

_PADDING_MULTIPLE = 8  # each rank's share of a padded axis is a multiple of this


class Indivisible(InputError):
    """Raised when the ranks of a parallel group cannot split the model evenly."""


class Share(NamedTuple):
    """One rank's part of an axis. Where the part runs past the end of the axis, it is padded with zeros."""

    start: int
    size: int
    whole: int  # the length of the axis in the checkpoint

    @staticmethod
    def all(count: int) -> "Share":
        """Return the share of a rank that holds the whole axis."""
        return Share(0, count, count)

    @staticmethod
    def of(group: Group, count: int, what: str, *, replicates: bool = False) -> "Share":
        """Return this rank's equal part of `count` items. `what` names the items in the error if there is none.

        With `replicates`, neighbouring ranks hold the same item where there are fewer items than ranks.
        """
        start = group.rank * count // group.size
        if replicates and group.size % count == 0:
            return Share(start, 1, count)
        if count % group.size:
            raise Indivisible(f"{group.size} ranks cannot split {count} {what}")
        return Share(start, count // group.size, count)

    @staticmethod
    def padded(group: Group, count: int) -> "Share":
        """Return this rank's part of an axis that is padded until it splits evenly, as a vocabulary is."""
        if group.size == 1:
            return Share.all(count)
        size = _PADDING_MULTIPLE * cdiv(count, _PADDING_MULTIPLE * group.size)
        return Share(group.rank * size, size, count)

    @property
    def stored(self) -> slice:
        """The slice of the checkpoint's axis that this share holds, without its padding."""
        return slice(min(self.start, self.whole), min(self.start + self.size, self.whole))

    @property
    def stored_size(self) -> int:
        """The size of the share without its padding."""
        return self.stored.stop - self.stored.start

    def times(self, factor: int) -> "Share":
        """Return the same share in a unit that is `factor` times smaller, such as channels in place of heads."""
        return Share(self.start * factor, self.size * factor, self.whole * factor)


def fused_shares(*shares: Share) -> list[Share]:
    """Return the same shares for a checkpoint that stores their axes one after another in one tensor.

    An example is a fused `qkv_proj`, in which the key share starts after all ranks' queries.
    """
    whole = sum(share.whole for share in shares)
    fused = []
    offset = 0
    for share in shares:
        fused.append(Share(offset + share.start, share.size, whole))
        offset += share.whole
    return fused


class Shard(NamedTuple):
    """The part of a weight that one rank holds."""

    rows: tuple[Share, ...]  # the outputs, with a share for each of the parts that the weight fuses
    columns: Share  # the inputs
    num_experts: int | None = None  # on this rank; None for a dense weight

    @property
    def shape(self) -> tuple[int, ...]:
        """[outputs, inputs], or [experts, outputs, inputs]."""
        matrix_shape = sum(share.size for share in self.rows), self.columns.size
        return matrix_shape if self.num_experts is None else (self.num_experts, *matrix_shape)

    def padding_rows(self) -> list[slice]:
        """Return the runs of rows that no checkpoint fills."""
        runs = []
        first_row = 0
        for share in self.rows:
            if share.stored_size < share.size:
                runs.append(slice(first_row + share.stored_size, first_row + share.size))
            first_row += share.size
        return runs
