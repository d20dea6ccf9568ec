"""Mamba-2, the selective state space layer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.layers.gated_norm import gated_rms_norm
from tritium.kernels.recurrent.op import Heads
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.caches import Context, Pools
from tritium.models.layers.linear import Linear
from tritium.models.layers.recurrent.base import Convolution, GatedNorm, Recurrent
from tritium.models.weights.shard import fused_shares


class Mamba2(Recurrent):
    """A Mamba-2 layer. Its C, B and x play the parts of queries, keys and values.

    A keyword that is None comes from the config, by the field's name in Bamba. docs/port-a-model.md lists them.
    `in_scale` multiplies the layer's input, and `scales` multiply z, x, B, C and dt after the input projection.
    """

    def __init__(
        self,
        config: Any,
        kernels: Kernels,
        *,
        heads: int | None = None,
        head_dim: int | None = None,
        groups: int | None = None,
        state_size: int | None = None,
        conv_size: int | None = None,
        act: str | None = None,
        eps: float | None = None,
        dt_limits: Sequence[float] | None = None,
        in_bias: bool | None = None,
        conv_bias: bool | None = None,
        norm: bool = True,
        gate_first: bool = True,
        out_bias: bool = False,
        in_scale: float = 1.0,
        scales: Sequence[float] = (1.0,) * 5,
    ) -> None:
        def setting(keyword: str, value: Any, field: str) -> Any:
            """Return a keyword's value if it was given, and otherwise the config's field."""
            if value is None and not hasattr(config, field):
                raise InputError(f"the config has no {field}, so Mamba2 needs the keyword {keyword}")
            return getattr(config, field) if value is None else value

        whole = Heads(
            count=setting("heads", heads, "mamba_n_heads"),
            key_heads=setting("groups", groups, "mamba_n_groups"),
            key_dim=setting("state_size", state_size, "mamba_d_state"),
            value_dim=setting("head_dim", head_dim, "mamba_d_head"),
            delta=False,
        )
        conv_size = setting("conv_size", conv_size, "mamba_d_conv")
        super().__init__(config, kernels, whole, conv_size, setting("act", act, "hidden_act"))
        xbc_channels = self.value_channels, self.key_channels, self.key_channels
        fields = fused_shares(self.value_channels, *xbc_channels, self.heads)  # z, x, B, C and dt
        self.in_proj = Linear(kernels, config.hidden_size, fields, setting("in_bias", in_bias, "mamba_proj_bias"))
        xbc_width = sum(share.size for share in xbc_channels)
        self.widths = [self.value_channels.size, xbc_width, self.heads.size]

        self.conv1d = Convolution(kernels, xbc_channels, conv_size, setting("conv_bias", conv_bias, "mamba_conv_bias"))
        self.norm = None
        if norm:
            group_size = self.value_channels.whole // whole.key_heads
            eps = setting("eps", eps, "rms_norm_eps")
            self.norm = GatedNorm(kernels, self.value_channels, group_size, eps, gate_first)
        self.apply_gate = kernels.bind(gated_rms_norm)
        self.out_proj = Linear(kernels, self.value_channels, config.hidden_size, out_bias)
        lowest_dt, highest_dt = dt_limits or getattr(config, "time_step_limit", None) or self.dt_limits
        # JSON has no infinity, so some configs write 1e308, which does not fit the kernels' float32.
        is_bounded = highest_dt < torch.finfo(torch.float32).max
        self.dt_limits = float(lowest_dt), float(highest_dt) if is_bounded else math.inf

        self.in_scale = in_scale
        column_scales: list[float] = []
        for scale, field in zip(scales, fields, strict=True):
            column_scales += [scale] * field.size
        self.scales = torch.tensor(column_scales, device=kernels.device) if set(scales) != {1} else None

    def split(self, convolved: Tensor) -> Sequence[Tensor]:
        return convolved.split(self.group.heads.widths[::-1], 1)[::-1]  # the channels are in the order x, B, C

    def forward(self, x: Tensor, context: Context, cache: Pools) -> Tensor:
        """Advance the states by the step's tokens. x and the result are [tokens, hidden]."""
        projected = self.in_proj(x if self.in_scale == 1 else x * self.in_scale)
        if self.scales is not None:
            projected.mul_(self.scales)
        gate, xbc, dt = projected.split(self.widths, 1)
        mixed = self.mix(xbc, dt, None, context, cache)
        if self.norm is None:
            gated = self.apply_gate(mixed, gate, None, None, self.group.heads.value_dim, 0.0, False, False)
        else:
            gated = self.norm(mixed, gate)
        return self.ranks.all_reduce(self.out_proj(gated))
