"""LFM2's gated short convolution, a token mixer whose only state is its last few inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.recurrent.convolution import causal_convolution
from tritium.kernels.recurrent.states import MAX_NODES, StateLayout
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Cost
from tritium.models.layers.caches import CachedLayer, Context, Pool, Pools, States
from tritium.models.layers.linear import Linear
from tritium.models.layers.recurrent.base import Convolution
from tritium.models.weights.shard import Share, fused_shares


@dataclass(frozen=True)
class ConvolutionStates(States):
    """The state of a convolution that has no recurrence after it: its last `conv_size - 1` inputs."""

    channels: int  # on this rank
    conv_size: int  # the tokens that the convolution covers

    max_draft_nodes: ClassVar[int] = MAX_NODES

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        return (Pool((self.conv_size - 1, self.channels), dtype),)

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        return Cost(2 * requests * self.page_bytes(1, dtype), 2 * tokens * self.conv_size * self.channels)

    def tentative(self, cache: Pools, commits: list[Callable[[Tensor], object]]) -> Any:
        """Append the list of commits to the cache, which tells the layer to hold its writes back."""
        return *cache, commits


class ShortConvolution(CachedLayer):
    """Computes `out_proj(C * conv(B * x))`, where `B, C, x = in_proj(input).chunk(3)`.

    `conv` is depthwise and causal, and covers `conv_size` tokens. With `bias`, it and both projections have one. Tensor
    parallelism splits the channels.
    """

    def __init__(self, kernels: Kernels, hidden: int, conv_size: int, *, bias: bool = False) -> None:
        super().__init__()
        if conv_size < 2:
            raise InputError(f"a short convolution must cover at least 2 tokens, got {conv_size}")
        self.ranks = kernels.ranks.attention
        self.page_size = kernels.page_size
        channels = Share.of(self.ranks, hidden, "channels of a convolution")
        self.group = ConvolutionStates(channels.size, conv_size)
        self.in_proj = Linear(kernels, hidden, fused_shares(channels, channels, channels), bias)
        self.conv = Convolution(kernels, [channels], conv_size, bias)
        self.out_proj = Linear(kernels, channels, hidden, bias)
        self.convolve = kernels.bind(causal_convolution, needs=("gate",))

    def forward(self, x: Tensor, context: Context, cache: Any) -> Tensor:
        """Advance the states by the step's tokens. x and the result are [tokens, hidden].

        While draft tokens are verified, no state is written. The layer leaves a commit that replays the accepted ones.
        """
        states, *commit_lists = cache  # see `ConvolutionStates.tentative`
        paging = context.page_ids, context.rows, context.query_starts, context.seq_lens, context.uniform
        layout = StateLayout(*paging, self.page_size, writes=not commit_lists, tree=context.tree)

        in_gate, out_gate, values = self.in_proj(x).chunk(3, 1)
        conv_args = in_gate * values, self.conv.weight, self.conv.bias, states
        for commits in commit_lists:
            commits.append(partial(self._commit, conv_args, layout))
        mixed = self.convolve(*conv_args, *layout, out_gate)
        return self.ranks.all_reduce(self.out_proj(mixed))

    def _commit(self, conv_args: tuple[Any, ...], layout: StateLayout, path: Tensor) -> None:
        """Write the states that follow the accepted draft tokens of `path`."""
        self.convolve(*conv_args, *layout._replace(writes=True, tree=None, path=path))
