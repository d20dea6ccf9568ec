"""Gated DeltaNet. A `Share` is one rank's slice of an axis."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritium.kernels.recurrent.op import Heads
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.caches import Context, Pools
from tritium.models.layers.linear import Linear
from tritium.models.layers.recurrent.base import Convolution, GatedNorm, Recurrent
from tritium.models.weights.shard import Share, fused_shares


class GatedDeltaNet(Recurrent):
    """Linear attention by the gated delta rule, as in Qwen3-Next.

    With `interleaved`, the checkpoint has `in_proj_qkvz` and `in_proj_ba`, each ordered by key head. Otherwise it has
    `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`. With `sigmoid_gate`, the output's gate has a sigmoid in
    place of a SiLU.
    """

    def __init__(self, config: Any, kernels: Kernels, *, interleaved: bool = False, sigmoid_gate: bool = False) -> None:
        whole = Heads(
            count=config.linear_num_value_heads,
            key_heads=config.linear_num_key_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            delta=True,
        )
        super().__init__(config, kernels, whole, config.linear_conv_kernel_dim)
        qkv_channels = self.key_channels, self.key_channels, self.value_channels
        projections: dict[str, Any]
        if interleaved:
            projections = {
                "in_proj_qkvz": self._interleaved_rows([whole.key_dim] * 2, [whole.value_dim] * 2),
                "in_proj_ba": self._interleaved_rows([], [1, 1]),
            }
        else:
            projections = {
                "in_proj_qkv": fused_shares(*qkv_channels),
                "in_proj_z": self.value_channels,
                "in_proj_b": self.heads,
                "in_proj_a": self.heads,
            }
        self.in_proj = Linear(kernels, config.hidden_size, projections)
        qkv_width = sum(share.size for share in qkv_channels)
        self.widths = [qkv_width, self.value_channels.size, self.heads.size, self.heads.size]

        self.conv1d = Convolution(kernels, qkv_channels, self.group.conv_size, bias=False)
        self.norm = GatedNorm(
            kernels,
            Share.all(whole.value_dim),
            whole.value_dim,
            config.rms_norm_eps,
            gate_first=False,
            sigmoid=sigmoid_gate,
        )
        self.out_proj = Linear(kernels, self.value_channels, config.hidden_size)

    def split(self, convolved: Tensor) -> Sequence[Tensor]:
        return convolved.split(self.group.heads.widths, 1)

    def forward(self, x: Tensor, context: Context, cache: Pools) -> Tensor:
        """Advance the states by the step's tokens. x and the result are [tokens, hidden]."""
        qkv, gate, betas, dt = self.in_proj(x).split(self.widths, 1)
        mixed = self.mix(qkv, dt, betas, context, cache)
        return self.ranks.all_reduce(self.out_proj(self.norm(mixed, gate)))

    def _interleaved_rows(self, key_head_widths: list[int], value_head_widths: list[int]) -> list[Share]:
        """Return this rank's rows, field by field, of a weight that stores all fields of a key head together.

        The first fields have so many rows for each key head, and the later ones for each value head.
        """
        heads_per_key_head = self.heads.whole // self.key_heads.whole
        local_heads_per_key_head = self.heads.size // self.key_heads.size
        value_heads = Share(self.heads.start % heads_per_key_head, local_heads_per_key_head, heads_per_key_head)
        fields = [Share.all(width) for width in key_head_widths]
        fields += [value_heads.times(width) for width in value_head_widths]

        rows = []
        for field in fused_shares(*fields):  # `field.whole` is the rows of one key head
            for key_head in range(self.key_heads.whole)[self.key_heads.stored]:
                start = key_head * field.whole + field.start
                rows.append(Share(start, field.size, field.whole * self.key_heads.whole))
        return rows
