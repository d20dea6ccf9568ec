"""The recurrent layers: a product, a short convolution, the recurrence, a gated norm, and a product again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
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
from tritium.models.layers.linear import Linear
from tritium.models.layers.mlp import activation_kind
from tritium.models.weights.shard import Share, fused_shares
from tritium.models.weights.slots import Slot, parameter


@dataclass(frozen=True)
class RecurrentStates(States):
    """The convolution's tail, and a matrix in float32 for each head."""

    heads: Heads
    taps: int

    max_draft_nodes: ClassVar[int] = MAX_NODES

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        count, _, key_dim, value_dim, _ = self.heads
        return Pool((self.taps - 1, sum(self.heads.widths)), dtype), Pool((count, value_dim, key_dim), torch.float32)

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        flops = self.heads.flops + 2 * self.taps * sum(self.heads.widths)
        return Cost(2 * requests * self.page_bytes(1, dtype), tokens * flops)

    def tentative(self, cache: Pools, commits: list[Callable[[Tensor], object]]) -> Any:
        return *cache, commits


class Convolution(nn.Module):
    """The weights of a depthwise convolution, with the channels of a tap side by side."""

    def __init__(self, kernels: Kernels, shares: Sequence[Share], taps: int, bias: bool) -> None:
        super().__init__()
        self.shares, channels = fused_shares(*shares), sum(share.size for share in shares)
        self.weight, self.bias = parameter(kernels, taps, channels), parameter(kernels, channels) if bias else None

    def slots(self, name: str) -> Iterator[Slot]:
        for share, end in zip(self.shares, accumulate(share.size for share in self.shares), strict=True):
            own, region = slice(end - share.size, end), (share.stored,)
            yield Slot(f"{name}.weight", self.weight[:, own].t(), (share.whole, 1, len(self.weight)), region=region)
            if self.bias is not None:
                yield Slot(f"{name}.bias", self.bias[own], (share.whole,), region=region)


class GatedNorm(nn.Module):
    """x times the SiLU of a gate, with an RMS norm over groups of `size`. `units` are this rank's of the weight."""

    def __init__(self, kernels: Kernels, units: Share, size: int, eps: float, gate_first: bool) -> None:
        super().__init__()
        self.weight, self.apply_gate = parameter(kernels, units.size), kernels.bind(gated_rms_norm)
        self.units, self.size, self.eps, self.gate_first = units, size, eps, gate_first
        self.ranks = kernels.ranks.attention

    def slots(self, name: str) -> Iterator[Slot]:
        yield Slot(f"{name}.weight", self.weight, (self.units.whole,), region=(self.units.stored,))

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        size, means = min(self.size, self.units.size), None
        if size < self.size:  # other ranks have the rest of the group
            own = self.apply_gate(x, gate, None, None, size, 0.0, False, False) if self.gate_first else x
            sums = x.new_zeros(self.units.whole // self.size, x.shape[0], dtype=torch.float32)
            sums[self.units.start // self.size] = torch.linalg.vector_norm(own, dim=1, dtype=torch.float32).square()
            means = self.ranks.all_reduce(sums)[self.units.start // self.size] / self.size
        return self.apply_gate(x, gate, self.weight, means, size, self.eps, self.gate_first, False)


class Recurrent(CachedLayer):
    """What both kinds share. Ranks split the heads, and the key heads unless there are too few."""

    conv1d: Convolution
    limits = 0.0, float("inf")  # of a step

    def __init__(self, config: Any, kernels: Kernels, whole: Heads, taps: int) -> None:
        super().__init__()
        if kernels.deterministic:
            check_compatible([Feature.DETERMINISTIC, Feature.RECURRENT])
        if activation_kind(config.hidden_act) != "silu":
            raise InputError(f"recurrent layers need hidden_act='silu', got {config.hidden_act!r}")
        if min(whole[:4]) < 1 or whole.count % whole.key_heads or taps < 2:
            raise InputError(
                f"a recurrent layer with {whole.count} heads, {whole.key_heads} key heads "
                f"and a convolution over {taps} tokens is not supported"
            )
        self.ranks, self.page_size = kernels.ranks.attention, kernels.page_size
        self.heads = Share.of(self.ranks, whole.count, "recurrent heads")
        self.key_heads = Share.of(self.ranks, whole.key_heads, "recurrent key heads", replicates=True)
        self.keys, self.values = self.key_heads.times(whole.key_dim), self.heads.times(whole.value_dim)
        self.group = RecurrentStates(whole._replace(count=self.heads.size, key_heads=self.key_heads.size), taps)
        self.A_log, self.dt_bias = (parameter(kernels, self.heads.size, dtype=torch.float32) for _ in range(2))
        self.D = None if whole.delta else parameter(kernels, self.heads.size, dtype=torch.float32)
        self.convolve, self.recur = kernels.bind(causal_convolution), kernels.bind(recurrence)

    def slots(self, name: str) -> Iterator[Slot]:
        for leaf, weight in self.named_parameters(recurse=False):
            yield Slot(f"{name}.{leaf}", weight, (self.heads.whole,), region=(self.heads.stored,))

    def split(self, convolved: Tensor) -> Sequence[Tensor]:
        """Into queries, keys and values."""
        raise NotImplementedError

    def mix(self, x: Tensor, steps: Tensor, betas: Tensor | None, context: Context, cache: Any) -> Tensor:
        """With a tentative cache it writes no state, and leaves a commit that replays the accepted tokens."""
        tails, states, *tentative = cache
        places = StateLayout(
            context.page_ids, context.rows, context.query_starts, context.seq_lens, context.uniform, self.page_size,
            not tentative, context.tree,
        )  # fmt: skip
        inputs = x, self.conv1d.weight, self.conv1d.bias, tails
        gates = steps, betas, self.A_log, self.dt_bias, self.D, *self.limits
        convolved = *self.split(self.convolve(*inputs, *places)), *gates, states
        for commits in tentative:
            commits.append(partial(self._commit, inputs, convolved, places))
        return self.recur(*convolved, *places)

    def _commit(self, inputs: tuple[Any, ...], convolved: tuple[Any, ...], places: StateLayout, path: Tensor) -> None:
        accepted = places._replace(writes=True, tree=None, path=path)
        self.convolve(*inputs, *accepted)
        self.recur(*convolved, *accepted)


class GatedDeltaNet(Recurrent):
    """The gated delta rule. With `interleaved`, the checkpoint has `in_proj_qkvz` and `in_proj_ba`, each ordered by key
    head; else `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`."""

    def __init__(self, config: Any, kernels: Kernels, *, interleaved: bool = False) -> None:
        counts = config.linear_num_value_heads, config.linear_num_key_heads
        whole = Heads(*counts, config.linear_key_head_dim, config.linear_value_head_dim, True)
        super().__init__(config, kernels, whole, config.linear_conv_kernel_dim)
        channels, dim = (self.keys, self.keys, self.values), whole.value_dim
        parts: dict[str, Any] = {"in_proj_qkv": fused_shares(*channels), "in_proj_z": self.values}
        parts |= {"in_proj_b": self.heads, "in_proj_a": self.heads}
        if interleaved:
            qkvz, ba = self._by_key_head([whole.key_dim] * 2, [dim] * 2), self._by_key_head([], [1, 1])
            parts = {"in_proj_qkvz": qkvz, "in_proj_ba": ba}
        self.in_proj = Linear(kernels, config.hidden_size, parts)
        self.widths = [sum(each.size for each in channels), self.values.size, self.heads.size, self.heads.size]
        self.conv1d = Convolution(kernels, channels, self.group.taps, bias=False)
        self.norm = GatedNorm(kernels, Share.all(dim), dim, config.rms_norm_eps, gate_first=False)
        self.out_proj = Linear(kernels, self.values, config.hidden_size)

    def split(self, convolved: Tensor) -> Sequence[Tensor]:
        return convolved.split(self.group.heads.widths, 1)

    def forward(self, x: Tensor, context: Context, cache: Pools) -> Tensor:
        channels, gate, betas, steps = self.in_proj(x).split(self.widths, 1)
        return self.ranks.all_reduce(self.out_proj(self.norm(self.mix(channels, steps, betas, context, cache), gate)))

    def _by_key_head(self, per_key_head: list[int], per_head: list[int]) -> list[Share]:
        """This rank's rows, field by field, of a tensor that has all fields of one key head before the next one's."""
        served, own = self.heads.whole // self.key_heads.whole, self.heads.size // self.key_heads.size
        fields = [Share.all(width) for width in per_key_head]
        fields += [Share(self.heads.start % served, own, served).times(width) for width in per_head]
        return [
            Share(head * field.whole + field.start, field.size, field.whole * self.key_heads.whole)
            for field in fused_shares(*fields)
            for head in range(self.key_heads.whole)[self.key_heads.stored]
        ]


class Mamba2(Recurrent):
    """Mamba-2, whose C, B and x are the queries, keys and values. `scales` are those of z, x, B, C and dt."""

    def __init__(
        self,
        config: Any,
        kernels: Kernels,
        *,
        norm: bool = True,
        gate_first: bool = True,
        out_bias: bool = False,
        in_scale: float = 1.0,
        scales: Sequence[float] = (1.0,) * 5,
    ) -> None:
        whole = Heads(config.mamba_n_heads, config.mamba_n_groups, config.mamba_d_state, config.mamba_d_head, False)
        super().__init__(config, kernels, whole, config.mamba_d_conv)
        channels = self.values, self.keys, self.keys
        fields = fused_shares(self.values, *channels, self.heads)
        self.in_proj = Linear(kernels, config.hidden_size, fields, config.mamba_proj_bias)
        self.widths = [self.values.size, sum(each.size for each in channels), self.heads.size]
        self.conv1d = Convolution(kernels, channels, self.group.taps, config.mamba_conv_bias)
        size = self.values.whole // whole.key_heads
        self.norm = GatedNorm(kernels, self.values, size, config.rms_norm_eps, gate_first) if norm else None
        self.apply_gate = kernels.bind(gated_rms_norm)
        self.out_proj = Linear(kernels, self.values, config.hidden_size, out_bias)
        self.limits = tuple(map(float, config.time_step_limit or self.limits))  # type: ignore[assignment]
        by_column = [scale for scale, field in zip(scales, fields, strict=True) for _ in range(field.size)]
        self.in_scale = in_scale
        self.scales = torch.tensor(by_column, device=kernels.device) if set(scales) != {1} else None

    def split(self, convolved: Tensor) -> Sequence[Tensor]:
        return convolved.split(self.group.heads.widths[::-1], 1)[::-1]

    def forward(self, x: Tensor, context: Context, cache: Pools) -> Tensor:
        projected = self.in_proj(x if self.in_scale == 1 else x * self.in_scale)
        gate, channels, steps = (projected if self.scales is None else projected.mul_(self.scales)).split(
            self.widths, 1
        )
        mixed = self.mix(channels, steps, None, context, cache)
        if self.norm is None:
            gated = self.apply_gate(mixed, gate, None, None, self.group.heads.value_dim, 0.0, False, False)
        else:
            gated = self.norm(mixed, gate)
        return self.ranks.all_reduce(self.out_proj(gated))
