"""The modules that a traced model needs besides tritium's usual blocks."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from tritium.kernels.distributed.collectives import Group
from tritium.kernels.moe.grouping import NO_EXPERT
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.caches import Context
from tritium.models.weights.shard import Share
from tritium.models.weights.slots import Slot, parameter


class PlainTensors(nn.Module):
    """The tensors that traced code reads directly: parameters, such as the scales of norms, and constants.

    They are numbered in the order of their first use, so that layers of a kind have the same code.
    """

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.attributes: dict[str, str] = {}  # by a parameter's name in the checkpoint
        self.shares: dict[str, Share] = {}  # of the first axis, for those that ranks split

    def add_parameter(self, name: str, like: Tensor, share: Share | None) -> str:
        """Make room for the checkpoint's tensor of this name, if there is none yet. Return its attribute."""
        if name not in self.attributes:
            self.attributes[name] = f"parameter_{len(self.attributes)}"
            self.register_parameter(self.attributes[name], parameter(self.kernels, *like.shape, dtype=like.dtype))
            if share is not None:
                self.shares[name] = share
        return self.attributes[name]

    def add_constant(self, values: Tensor) -> str:
        """Keep a tensor that follows from the config, and return its attribute."""
        attribute = f"constant_{len(self._buffers)}"
        self.register_buffer(attribute, values.to(self.kernels.device), persistent=False)
        return attribute

    def slots(self, own_name: str) -> Iterator[Slot]:
        """Yield the loader's rule for each parameter."""
        for name, attribute in self.attributes.items():
            target = getattr(self, attribute)
            share = self.shares.get(name)
            if share is None:
                yield Slot(name, target, target.shape)
            else:
                yield Slot(name, target, (share.whole,), region=(share.stored,))

    def fill_neutral(self) -> None:
        """Among random weights, give scales the value 1, and biases 0."""
        for name, attribute in self.attributes.items():
            target = getattr(self, attribute)
            if target.ndim < 2 and target.is_floating_point():
                target.fill_(0 if name.endswith("bias") else 1)


class SumOverRanks(nn.Module):
    """Adds up the ranks' terms of a product whose inputs they split."""

    def __init__(self, ranks: Group) -> None:
        super().__init__()
        self.ranks = ranks

    def forward(self, x: Tensor) -> Tensor:
        return self.ranks.all_reduce(x)


class GatherOutputs(nn.Module):
    """Joins the ranks' parts [tokens, outputs / ranks] of a product into [tokens, outputs]."""

    def __init__(self, ranks: Group) -> None:
        super().__init__()
        self.ranks = ranks

    def forward(self, x: Tensor) -> Tensor:
        by_rank = self.ranks.all_gather(x.contiguous()).view(self.ranks.size, *x.shape)
        return by_rank.transpose(0, 1).flatten(1)


def routing_of_real_tokens(ids: Tensor, weights: Tensor, context: Context) -> tuple[Tensor, Tensor]:
    """Return a router's choices [tokens, k] as `Experts` takes them: padding has no expert."""
    is_real = context.slots[:, None] >= 0
    real_ids = torch.where(is_real, ids.int(), NO_EXPERT)
    real_weights = torch.where(is_real, weights.float(), 0)
    return real_ids.contiguous(), real_weights.contiguous()
