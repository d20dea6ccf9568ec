"""Sampling under tensor parallelism: the first rank samples, and the others take its tokens.

Ranks could round their logits differently, and would then go on with different sequences.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tritium.kernels.distributed.shards import append_tokens
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.sampling.op import sample


def bind_sampler(kernels: Kernels) -> Callable[..., Tensor]:
    """Return this rank's sampler, which is called as the op `sample` is. Only the first rank keeps penalty counts."""
    group = kernels.ranks.attention
    if group.size == 1:
        return kernels.bind(sample)

    if group.rank == 0:
        sample_here = kernels.bind(sample)

        def sample_and_broadcast(*args: Tensor) -> Tensor:
            return group.broadcast(sample_here(*args))

        return sample_and_broadcast

    append = kernels.bind(append_tokens)

    def receive_sample(logits: Tensor, rows: Tensor, lengths: Tensor, tokens: Tensor, *settings: Tensor) -> Tensor:
        sampled = group.broadcast(torch.empty_like(rows))
        append(sampled, rows, lengths, tokens)
        return sampled

    return receive_sample
