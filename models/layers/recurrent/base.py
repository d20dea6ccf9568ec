"""The parts that recurrent layers, such as Gated DeltaNet and Mamba-2, have in common.

Each is an input projection, a short causal convolution, a recurrence, a gated norm and an output projection.

A `Share` is one rank's slice of an axis. A `Slot` is the loader's rule for filling a parameter from a checkpoint. A
`Heads` that is called `whole` has the layer's sizes before tensor parallelism splits them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tritium.compatibility import Feature, check_compatible
from tritium.errors import InputError
from tritium.kernels.layers.gated_norm import gated_rms_norm
from tritium.kernels.recurrent.convolution import causal_convolution
from tritium.kernels.recurrent.op import Heads, recurrence
from tritium.kernels.recurrent.states import MAX_NODES, StateLayout
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Cost
from tritium.models.layers.caches import CachedLayer, Context, Pool, Pools, States
from tritium.models.layers.mlp import activation_kind
from tritium.models.weights.shard import Share, fused_shares
from tritium.models.weights.slots import Slot, parameter


@dataclass(frozen=True)
class RecurrentStates(States):
    """A recurrent layer's state: the convolution's last inputs, and a float32 matrix for each head."""

    heads: Heads  # on this rank
    conv_size: int  # the tokens that the convolution covers

    max_draft_nodes: ClassVar[int] = MAX_NODES

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        conv_state = Pool((self.conv_size - 1, sum(self.heads.widths)), dtype)
        recurrent_state = Pool((self.heads.count, self.heads.value_dim, self.heads.key_dim), torch.float32)
        return conv_state, recurrent_state

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        flops = self.heads.flops + 2 * self.conv_size * sum(self.heads.widths)
        return Cost(2 * requests * self.page_bytes(1, dtype), tokens * flops)

    def tentative(self, cache: Pools, commits: list[Callable[[Tensor], object]]) -> Any:
        """Append the list of commits to the cache, which tells the layer to hold its writes back."""
        return *cache, commits


class Convolution(nn.Module):
    """The weights of a depthwise causal convolution, laid out as [conv_size, channels]."""

    def __init__(self, kernels: Kernels, shares: Sequence[Share], conv_size: int, bias: bool) -> None:
        super().__init__()
        self.shares = fused_shares(*shares)
        num_channels = sum(share.size for share in shares)
        self.weight = parameter(kernels, conv_size, num_channels)
        self.bias = parameter(kernels, num_channels) if bias else None

    def slots(self, name: str) -> Iterator[Slot]:
        """Yield where this rank's channels are in a checkpoint, whose weight is [channels, 1, conv_size]."""
        start = 0
        for share in self.shares:
            channels = slice(start, start + share.size)
            region = (share.stored,)
            stored_shape = share.whole, 1, len(self.weight)
            yield Slot(f"{name}.weight", self.weight[:, channels].t(), stored_shape, region=region)
            if self.bias is not None:
                yield Slot(f"{name}.bias", self.bias[channels], (share.whole,), region=region)
            start += share.size


class GatedNorm(nn.Module):
    """Multiplies x by the SiLU of a gate, with an RMS norm over groups of `group_size` channels.

    `channels` is this rank's share of the weight. With `gate_first`, the gate comes before the norm. With
    `sigmoid`, the gate's sigmoid takes the place of its SiLU.
    """

    def __init__(
        self, kernels: Kernels, channels: Share, group_size: int, eps: float, gate_first: bool, sigmoid: bool = False
    ) -> None:
        super().__init__()
        self.weight = parameter(kernels, channels.size)
        self.apply_gate = kernels.bind(gated_rms_norm)
        self.channels = channels
        self.group_size = group_size
        self.eps = eps
        self.gate_first = gate_first
        self.sigmoid = sigmoid
        self.ranks = kernels.ranks.attention

    def slots(self, name: str) -> Iterator[Slot]:
        yield Slot(f"{name}.weight", self.weight, (self.channels.whole,), region=(self.channels.stored,))

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        """Gate and normalise. x, gate and the result are [tokens, this rank's channels]."""
        local_size = min(self.group_size, self.channels.size)
        mean_squares = None
        if local_size < self.group_size:  # other ranks have the rest of the group
            norm_input = x
            if self.gate_first:
                norm_input = self.apply_gate(x, gate, None, None, local_size, 0.0, False, self.sigmoid)
            group = self.channels.start // self.group_size
            square_sums = x.new_zeros(self.channels.whole // self.group_size, x.shape[0], dtype=torch.float32)
            square_sums[group] = torch.linalg.vector_norm(norm_input, dim=1, dtype=torch.float32).square()
            mean_squares = self.ranks.all_reduce(square_sums)[group] / self.group_size
        return self.apply_gate(x, gate, self.weight, mean_squares, local_size, self.eps, self.gate_first, self.sigmoid)


class Recurrent(CachedLayer):
    """The base of the recurrent layers. Ranks split the heads, and the key heads too if there are enough."""

    conv1d: Convolution
    dt_limits: tuple[float, ...] = (0.0, float("inf"))  # the time step is clamped to this range

    def __init__(self, config: Any, kernels: Kernels, whole: Heads, conv_size: int, act: str | None = None) -> None:
        """`act` is the convolution's activation, if the config does not call it `hidden_act`."""
        super().__init__()
        if kernels.deterministic:
            check_compatible([Feature.DETERMINISTIC, Feature.RECURRENT])
        act = act or config.hidden_act
        if activation_kind(act) != "silu":
            raise InputError(f"recurrent layers need hidden_act='silu', got {act!r}")
        smallest_size = min(whole.count, whole.key_heads, whole.key_dim, whole.value_dim)
        if smallest_size < 1 or whole.count % whole.key_heads or conv_size < 2:
            raise InputError(
                f"a recurrent layer with {whole.count} heads, {whole.key_heads} key heads "
                f"and a convolution over {conv_size} tokens is not supported"
            )

        self.ranks = kernels.ranks.attention
        self.page_size = kernels.page_size
        self.heads = Share.of(self.ranks, whole.count, "recurrent heads")
        self.key_heads = Share.of(self.ranks, whole.key_heads, "recurrent key heads", replicates=True)
        self.key_channels = self.key_heads.times(whole.key_dim)
        self.value_channels = self.heads.times(whole.value_dim)
        local_heads = whole._replace(count=self.heads.size, key_heads=self.key_heads.size)
        self.group = RecurrentStates(local_heads, conv_size)

        self.A_log = parameter(kernels, self.heads.size, dtype=torch.float32)
        self.dt_bias = parameter(kernels, self.heads.size, dtype=torch.float32)
        self.D = None if whole.delta else parameter(kernels, self.heads.size, dtype=torch.float32)
        self.convolve = kernels.bind(causal_convolution)
        self.recur = kernels.bind(recurrence)

    def slots(self, name: str) -> Iterator[Slot]:
        for leaf, weight in self.named_parameters(recurse=False):
            yield Slot(f"{name}.{leaf}", weight, (self.heads.whole,), region=(self.heads.stored,))

    def split(self, convolved: Tensor) -> Sequence[Tensor]:
        """Split the convolution's output [tokens, channels] into queries, keys and values."""
        raise NotImplementedError

    def mix(self, x: Tensor, dt: Tensor, betas: Tensor | None, context: Context, cache: Any) -> Tensor:
        """Run the convolution and the recurrence over x [tokens, channels]. dt and betas are as in the op.

        While draft tokens are verified, no state is written. The layer leaves a commit that replays the accepted ones.
        """
        conv_states, recurrent_states, *commit_lists = cache  # see `RecurrentStates.tentative`
        paging = context.page_ids, context.rows, context.query_starts, context.seq_lens, context.uniform
        layout = StateLayout(*paging, self.page_size, writes=not commit_lists, tree=context.tree)
        conv_args = x, self.conv1d.weight, self.conv1d.bias, conv_states
        gates = dt, betas, self.A_log, self.dt_bias, self.D, *self.dt_limits
        recurrence_args = *self.split(self.convolve(*conv_args, *layout)), *gates, recurrent_states
        for commits in commit_lists:
            commits.append(partial(self._commit, conv_args, recurrence_args, layout))
        return self.recur(*recurrence_args, *layout)

    def _commit(
        self, conv_args: tuple[Any, ...], recurrence_args: tuple[Any, ...], layout: StateLayout, path: Tensor
    ) -> None:
        """Run the accepted draft tokens of `path` again, and this time write the states."""
        accepted = layout._replace(writes=True, tree=None, path=path)
        self.convolve(*conv_args, *accepted)
        self.recur(*recurrence_args, *accepted)
