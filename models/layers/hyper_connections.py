"""Manifold-constrained hyper-connections: the residual is several streams, [tokens, streams, hidden].

The carry is the streams, the last block's output, and the gains and mix with which it is still to be written into them.
So each write fuses with the next read, as a plain model's add does with the next norm.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tritium.compatibility import Feature, check_compatible
from tritium.errors import InputError
from tritium.kernels.layers.hyper_connections import collapse_streams, mix_streams, written
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.caches import Context
from tritium.models.layers.norm import RMSNorm
from tritium.models.model import Carry
from tritium.models.weights.slots import parameter


class _Gates(nn.Module):
    """The weights that turn a token's streams into logits. They stay in float32."""

    def __init__(self, config: Any, kernels: Kernels, parts: tuple[int, ...]) -> None:
        super().__init__()
        if min(config.hc_mult, config.hc_sinkhorn_iters) < 1:
            raise InputError("hc_mult and hc_sinkhorn_iters must be at least 1")
        if kernels.deterministic and kernels.is_native:
            check_compatible([Feature.DETERMINISTIC, Feature.HYPER_CONNECTIONS_ON_CPU])
        shapes = (sum(parts), config.hc_mult * config.hidden_size), (sum(parts),), (len(parts),)
        self.fn, self.base, self.scale = (parameter(kernels, *shape, dtype=torch.float32) for shape in shapes)
        self.epsilons = float(config.rms_norm_eps), float(config.hc_eps)


class _Connection(_Gates):
    """Between two blocks. It gives the next one's gains and mix, the streams, and its input."""

    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__(config, kernels, (config.hc_mult, config.hc_mult, config.hc_mult**2))
        self.iterations, self.mix = config.hc_sinkhorn_iters, kernels.bind(mix_streams)

    def forward(self, carry: Carry, norm: RMSNorm) -> tuple[Tensor, ...]:
        return self.mix(*carry, self.fn, self.base, self.scale, *self.epsilons, norm.weight, self.iterations)


class HyperLayer(nn.Module):
    """Attention and a mixture, each behind a hyper-connection and a norm. The mixture gets the token ids too."""

    def __init__(self, config: Any, kernels: Kernels, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        norms = (RMSNorm(kernels, config.hidden_size, config.rms_norm_eps) for _ in range(2))
        self.input_layernorm, self.post_attention_layernorm = norms
        self.attn_hc, self.ffn_hc = _Connection(config, kernels), _Connection(config, kernels)
        self.self_attn, self.mlp = attention, mlp

    def forward(self, streams: Tensor, x: Tensor, gains: Tensor, mix: Tensor, context: Context, cache: Any) -> Carry:
        gains, mix, streams, x = self.attn_hc((streams, x, gains, mix), self.input_layernorm)
        x = self.self_attn(x, context, cache)
        gains, mix, streams, x = self.ffn_hc((streams, x, gains, mix), self.post_attention_layernorm)
        return streams, self.mlp(x, context, context.input_ids), gains, mix

    @staticmethod
    def residual_of(carry: Carry) -> Tensor:
        return written(*carry)

    @staticmethod
    def carry_of(streams: Tensor) -> Carry:
        """With nothing left to write."""
        tokens, count, hidden = streams.shape
        mix = torch.eye(count, dtype=torch.float32, device=streams.device).repeat(tokens, 1, 1)
        return streams.contiguous(), streams.new_zeros(tokens, hidden), mix.new_zeros(tokens, count), mix


class HyperHead(_Gates):
    """The streams' weighted sum, after the last layer."""

    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__(config, kernels, (config.hc_mult,))
        self.collapse = kernels.bind(collapse_streams)

    def forward(self, carry: Carry) -> Tensor:
        return self.collapse(*carry, self.fn, self.base, self.scale, *self.epsilons)
