"""The embedding table."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from tritium.kernels.distributed.collectives import Group
from tritium.kernels.distributed.shards import gather_shard
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.step.gather import gather_rows
from tritium.models.layers.linear import _unpadded
from tritium.models.weights.shard import Share
from tritium.models.weights.slots import Slot, parameter


class Embedding(nn.Module):
    """Rows of a table, times `scale`. A negative id takes its row of `supplied`, as it is."""

    def __init__(self, kernels: Kernels, count: int, width: int, scale: float = 1.0) -> None:
        super().__init__()
        self.weight, self.gather = parameter(kernels, count, width), kernels.bind(gather_rows)
        self.scale = torch.tensor(scale, dtype=kernels.dtype).item()  # transformers rounds it too
        self.rows, self.group = Share.all(count), Group()
        self.dtype = kernels.dtype  # a quantised model's table may be narrower

    def shard(self, kernels: Kernels) -> None:
        """Keep this rank's rows alone. Call it before loading."""
        if kernels.ranks.attention.size > self.group.size:
            self.group, self.gather = kernels.ranks.attention, kernels.bind(gather_shard)
            self.rows = Share.padded(self.group, self.rows.whole)
            self.weight = parameter(kernels, self.rows.size, self.weight.shape[1])

    def slots(self, name: str) -> Iterator[Slot]:
        stored, shape = self.rows.stored, (self.rows.whole, self.weight.shape[1])
        yield Slot(f"{name}.weight", _unpadded(self.weight, self.rows), shape, region=(stored,))

    def forward(self, ids: Tensor, supplied: Tensor | None = None) -> Tensor:
        if self.group.size == 1:
            rows = self.gather(self.weight, ids, supplied).to(self.dtype)
        else:
            own = self.gather(self.weight, ids, None if self.group.rank else supplied, self.rows.start)
            rows = self.group.all_reduce(own.to(self.dtype))
        return rows if self.scale == 1 else torch.where(ids[:, None] < 0, rows, rows * self.scale)
