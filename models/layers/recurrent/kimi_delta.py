"""Kimi Delta Attention (KDA): the gated delta rule, in which each channel of a key decays at a rate of its own."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.recurrent.op import Heads
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.caches import Context, Pools
from tritium.models.layers.linear import Linear
from tritium.models.layers.recurrent.base import Convolution, GatedNorm, Recurrent
from tritium.models.weights.shard import Share
from tritium.models.weights.slots import Slot, parameter


class _SeparateConvolutions(Convolution):
    """One convolution over queries, keys and values, for which the checkpoint has three of equal width."""

    def __init__(self, kernels: Kernels, channels: Share, conv_size: int) -> None:
        super().__init__(kernels, [channels] * 3, conv_size, bias=False)
        self.channels = channels

    def slots(self, name: str) -> Iterator[Slot]:
        parent = name.rpartition(".")[0]
        stored_shape = self.channels.whole, 1, len(self.weight)
        for part, weight in zip("qkv", self.weight.chunk(3, 1), strict=True):
            yield Slot(f"{parent}.{part}_conv1d.weight", weight.t(), stored_shape, region=(self.channels.stored,))


class KimiDeltaAttention(Recurrent):
    """Kimi Linear's recurrent layer, with the config's `linear_num_heads`, `linear_head_dim` and convolution.

    The decay's time steps and the output's gate each come from two products, through a bottleneck as wide as a head:
    `f_a_proj` and `f_b_proj`, and `g_a_proj` and `g_b_proj`.
    """

    def __init__(self, config: Any, kernels: Kernels) -> None:
        num_heads = config.linear_num_heads
        head_dim = config.linear_head_dim
        whole = Heads(num_heads, num_heads, head_dim, head_dim, delta=True, channel_decay=True)
        super().__init__(config, kernels, whole, config.linear_conv_kernel_dim)
        channels = self.value_channels
        projections: dict[str, int | Share] = {
            "q_proj": channels,
            "k_proj": channels,
            "v_proj": channels,
            "f_a_proj": head_dim,
            "g_a_proj": head_dim,
            "b_proj": self.heads,
        }
        self.in_proj = Linear(kernels, config.hidden_size, projections)
        self.widths = [3 * channels.size, 2 * head_dim, self.heads.size]
        self.f_b_proj = Linear(kernels, head_dim, [channels])
        self.g_b_proj = Linear(kernels, head_dim, [channels])

        self.conv1d = _SeparateConvolutions(kernels, channels, self.group.conv_size)
        self.dt_bias = parameter(kernels, channels.size, dtype=torch.float32)
        self.o_norm = GatedNorm(
            kernels, Share.all(head_dim), head_dim, config.rms_norm_eps, gate_first=False, sigmoid=True
        )
        self.o_proj = Linear(kernels, channels, config.hidden_size)

    def slots(self, name: str) -> Iterator[Slot]:
        heads = self.heads
        channels = self.value_channels
        yield Slot(f"{name}.A_log", self.A_log, (1, 1, heads.whole, 1), region=(slice(1), slice(1), heads.stored))
        yield Slot(f"{name}.dt_bias", self.dt_bias, (channels.whole,), region=(channels.stored,))

    def split(self, convolved: Tensor) -> Sequence[Tensor]:
        return convolved.split(self.group.heads.widths, 1)

    def forward(self, x: Tensor, context: Context, cache: Pools) -> Tensor:
        """Advance the states by the step's tokens. x and the result are [tokens, hidden]."""
        qkv, bottlenecks, betas = self.in_proj(x).split(self.widths, 1)
        # One copy makes both bottlenecks contiguous, as a linear layer needs them.
        decay_input, gate_input = bottlenecks.unflatten(1, (2, -1)).transpose(0, 1).contiguous()
        mixed = self.mix(qkv, self.f_b_proj(decay_input), betas, context, cache)
        gated = self.o_norm(mixed, self.g_b_proj(gate_input))
        return self.ranks.all_reduce(self.o_proj(gated))
