"""`enable_prefill_cp`: the ranks of an attention group split a step's tokens, instead of the heads.

Each has the whole of the layer's weights and caches. It projects its own tokens, gets the others' new cache rows by an
all-gather, and attends for its own. A second all-gather takes the place of the layer's all-reduce.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tritium.kernels.distributed.collectives import Group
from tritium.kernels.distributed.context_parallel import deal_tokens
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.language import cdiv
from tritium.models.layers.caches import Context, Pools


@contextmanager
def whole_heads(kernels: Kernels) -> Iterator[None]:
    """The layers that are built meanwhile are not split."""
    ranks, kernels.ranks = kernels.ranks, replace(kernels.ranks, attention=Group())
    try:
        yield
    finally:
        kernels.ranks = ranks


class Hand(NamedTuple):
    """One rank's tokens of one step."""

    group: Group
    tokens: Tensor  # their places in the step
    back: Tensor  # each token's place among all ranks'
    contexts: list[Context]  # for each of the layer's cached_layers. Their slots are those of `stage`
    dtype: torch.dtype

    def take(self, whole: Tensor) -> Tensor:
        return whole.index_select(0, self.tokens)

    def join(self, own: Tensor) -> Tensor:
        return self.group.all_gather(own).index_select(0, self.back)

    def stage(self, caches: Sequence[Pools]) -> list[Pools]:
        """Stand-ins for caches of one pool each, which take these tokens' rows in order."""
        count = self.tokens.shape[0]
        return [(pool.new_empty(cdiv(count, pool.shape[1]) + 1, *pool.shape[1:]),) for (pool,) in caches]

    def publish(self, staged: Sequence[Pools], contexts: Sequence[Context], caches: Sequence[Pools]) -> None:
        """Write every rank's staged rows at the whole step's slots."""
        # An 8-bit pool's rows travel as numbers of the others' dtype, bit for bit.
        own = [pool.flatten(0, 1)[: self.tokens.shape[0]].view(self.dtype) for (pool,) in staged]
        rows = self.join(torch.cat(own, 1)).split([each.shape[1] for each in own], 1)
        for each, context, (pool,) in zip(rows, contexts, caches, strict=True):
            pool.flatten(0, 1).index_put_((context.slots,), each.view(pool.dtype))


class Dealer:
    def __init__(self, kernels: Kernels) -> None:
        self.group, self.deal = kernels.ranks.attention, kernels.bind(deal_tokens)
        self.dtype = kernels.dtype

    def __call__(self, contexts: Sequence[Context]) -> Hand:
        """The cached_layers must share their angles."""
        step, group = contexts[0], self.group
        tokens, slots, rows, starts, lens, back = self.deal(step.slots, *step[3:7], group.rank, group.size)
        cos_sin = None if step.cos_sin is None else step.cos_sin.index_select(0, tokens)
        own = (
            each._replace(cos_sin=cos_sin, slots=slots, rows=rows, query_starts=starts, seq_lens=lens)
            for each in contexts
        )
        return Hand(group, tokens, back, list(own), self.dtype)
