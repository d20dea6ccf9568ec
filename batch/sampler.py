"""The sampler of a group of ranks. The first rank's sample is the sample, so rounding cannot set them apart."""

from collections.abc import Callable

import torch
from torch import Tensor

from tritium.kernels.distributed.shards import append_tokens
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.sampling.op import sample


def bind_sampler(kernels: Kernels) -> Callable[..., Tensor]:
    """It is called as `sample` is. Only the first rank keeps the penalties' counts."""
    if (group := kernels.ranks.attention).size == 1:
        return kernels.bind(sample)
    if group.rank == 0:
        draw = kernels.bind(sample)
        return lambda *args: group.broadcast(draw(*args))
    append = kernels.bind(append_tokens)

    def follow(logits: Tensor, rows: Tensor, lengths: Tensor, tokens: Tensor, *_: Tensor) -> Tensor:
        append(sampled := group.broadcast(torch.empty_like(rows)), rows, lengths, tokens)
        return sampled

    return follow
