"""Which part of a weight each rank holds."""

from typing import NamedTuple

from tritium.errors import InputError
from tritium.kernels.distributed.collectives import Group
from tritium.kernels.runtime.language import cdiv


class Indivisible(InputError):
    """A layout that does not fit the model."""


class Share(NamedTuple):
    """One rank's part of an axis. Where it runs past the whole, it is padded with zeros."""

    start: int
    size: int
    whole: int

    @staticmethod
    def all(count: int) -> "Share":
        return Share(0, count, count)

    @staticmethod
    def of(group: Group, count: int, what: str, *, replicates: bool = False) -> "Share":
        """With `replicates`, neighbours have the same one where there are fewer than ranks."""
        if replicates and group.size % count == 0:
            return Share(group.rank * count // group.size, 1, count)
        if count % group.size:
            raise Indivisible(f"{group.size} ranks cannot split {count} {what}")
        return Share(group.rank * count // group.size, count // group.size, count)

    @staticmethod
    def padded(group: Group, count: int) -> "Share":
        size = count if group.size == 1 else 8 * cdiv(count, 8 * group.size)
        return Share(group.rank * size, size, count)

    @property
    def stored(self) -> slice:
        return slice(min(self.start, self.whole), min(self.start + self.size, self.whole))

    def times(self, factor: int) -> "Share":
        return Share(*(each * factor for each in self))


def fused_shares(*shares: Share) -> list[Share]:
    """The same parts, where the checkpoint has them one after another in one tensor."""
    whole = sum(share.whole for share in shares)
    return [Share(sum(s.whole for s in shares[:i]) + share.start, share.size, whole) for i, share in enumerate(shares)]
