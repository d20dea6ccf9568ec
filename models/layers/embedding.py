"""The embedding table."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.distributed.collectives import Group
from tritium.kernels.distributed.shards import gather_shard
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.step.gather import gather_rows
from tritium.models.weights.blocks import Placement
from tritium.models.weights.shard import Shard, Share
from tritium.models.weights.weight import Weight, WeightLayer, WeightSlot


class Embedding(WeightLayer):
    """Looks up ids in a table of `count` rows, and multiplies the rows by `scale`."""

    def __init__(self, kernels: Kernels, count: int, width: int, scale: float = 1.0) -> None:
        super().__init__()
        self.rows = Share.all(count)
        self.columns = Share.all(width)
        self.matrix = self._make_table(kernels)
        self.group = Group()  # the ranks that split the rows
        self.gather = kernels.bind(gather_rows)
        self.scale = torch.tensor(scale, dtype=kernels.dtype).item()  # rounded to the dtype, as in transformers
        self.dtype = kernels.dtype  # a quantised model's table may be narrower

    def shard(self, kernels: Kernels) -> None:
        """Keep only this rank's rows of the table. Call it before loading."""
        if kernels.ranks.attention.size <= self.group.size:
            return
        self.group = kernels.ranks.attention
        self.gather = kernels.bind(gather_shard)
        self.rows = Share.padded(self.group, self.rows.whole)
        self.matrix = self._make_table(kernels)

    def slots(self, name: str) -> Iterator[WeightSlot]:
        """Yield the loader's rule (a `WeightSlot`) for reading this rank's rows of the table."""
        shape = self.rows.whole, self.columns.whole
        yield WeightSlot(f"{name}.weight", shape, self.matrix, Placement(self.rows.stored, self.columns.stored))

    def forward(self, ids: Tensor, supplied: Tensor | None = None) -> Tensor:
        """Return the rows [tokens, width] of ids [tokens].

        A negative id takes its row of supplied [tokens, width] instead, unscaled.
        """
        if self.group.size == 1:
            rows = self.gather(self.weight, ids, supplied).to(self.dtype)
        else:
            # Each rank gives zeros for the ids that it lacks, and only the first gives the supplied rows.
            local_rows = self.gather(self.weight, ids, None if self.group.rank else supplied, self.rows.start)
            rows = self.group.all_reduce(local_rows.to(self.dtype))
        if self.scale == 1:
            return rows
        return torch.where(ids[:, None] < 0, rows, rows * self.scale)

    def _make_table(self, kernels: Kernels) -> Weight:
        return Weight(kernels, Shard((self.rows,), self.columns), quantisable=False)
