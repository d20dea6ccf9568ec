"""Context parallelism (`enable_prefill_cp`): an attention group's ranks split a step's tokens, instead of the heads.

Each rank has all of the layer's weights and caches. It projects its own tokens, gets the other ranks' new cache rows by
an all-gather, and attends for its own tokens. A second all-gather takes the place of the layer's all-reduce.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tritium.kernels.distributed.collectives import Group
from tritium.kernels.distributed.context_parallel import deal_tokens
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.language import cdiv
from tritium.models.layers.caches import Context, Pools


def with_whole_heads(kernels: Kernels) -> Kernels:
    """Return the kernels that build a layer with all its heads on every rank."""
    return kernels.with_settings(ranks=replace(kernels.ranks, attention=Group()))


class LocalTokens(NamedTuple):
    """The tokens of one step that this rank runs."""

    group: Group
    token_indices: Tensor  # [local tokens]: their indices in the step
    gathered_indices: Tensor  # [tokens]: where each of the step's tokens is among all ranks' local tokens
    contexts: list[Context]  # for each of the layer's caches. Their slots point into `scratch_caches`
    dtype: torch.dtype

    def select(self, x: Tensor) -> Tensor:
        """Return this rank's rows [local tokens, ...] of x [tokens, ...]."""
        return x.index_select(0, self.token_indices)

    def gather(self, local: Tensor) -> Tensor:
        """Return all ranks' rows [tokens, ...] in the step's order, given this rank's [local tokens, ...]."""
        return self.group.all_gather(local).index_select(0, self.gathered_indices)

    def scratch_caches(self, caches: Sequence[Pools]) -> list[Pools]:
        """Return a temporary pool in place of each cache's one pool, with a slot for each local token."""
        num_tokens = self.token_indices.shape[0]
        scratch: list[Pools] = []
        for (pool,) in caches:
            num_pages = cdiv(num_tokens, pool.shape[1]) + 1  # like any pool, it has a spare page
            scratch.append((pool.new_empty(num_pages, *pool.shape[1:]),))
        return scratch

    def write_caches(self, scratch: Sequence[Pools], contexts: Sequence[Context], caches: Sequence[Pools]) -> None:
        """Gather every rank's scratch rows, and write them to the real caches at the whole step's slots."""
        num_tokens = self.token_indices.shape[0]
        # One collective carries all caches. An 8-bit pool's rows travel as numbers of the others' dtype, bit for bit.
        local_rows = [pool.flatten(0, 1)[:num_tokens].view(self.dtype) for (pool,) in scratch]
        widths = [rows.shape[1] for rows in local_rows]
        gathered_rows = self.gather(torch.cat(local_rows, 1)).split(widths, 1)
        for rows, context, (pool,) in zip(gathered_rows, contexts, caches, strict=True):
            pool.flatten(0, 1).index_put_((context.slots,), rows.view(pool.dtype))


class ContextParallelSplit:
    """Finds this rank's tokens in each step."""

    def __init__(self, kernels: Kernels) -> None:
        self.group = kernels.ranks.attention
        self.split = kernels.bind(deal_tokens)
        self.dtype = kernels.dtype

    def __call__(self, contexts: Sequence[Context]) -> LocalTokens:
        """Split a step, given the context of each of a layer's caches. All must have the same rotary angles."""
        step = contexts[0]
        token_indices, slots, rows, query_starts, seq_lens, gathered_indices = self.split(
            step.slots, step.rows, step.query_starts, step.seq_lens, step.uniform, self.group.rank, self.group.size
        )
        cos_sin = None if step.cos_sin is None else step.cos_sin.index_select(0, token_indices)
        local_contexts = [
            context._replace(cos_sin=cos_sin, slots=slots, rows=rows, query_starts=query_starts, seq_lens=seq_lens)
            for context in contexts
        ]
        return LocalTokens(self.group, token_indices, gathered_indices, local_contexts, self.dtype)
