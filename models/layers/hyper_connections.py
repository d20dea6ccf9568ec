"""Manifold-constrained hyper-connections (mHC), in which the residual is several streams.

The *carry* is the tuple of tensors that passes between layers. Here it has the streams [tokens, streams, hidden], the
last block's output [tokens, hidden], and the gains [tokens, streams] and mix [tokens, streams, streams] with which
that output is still to be written into the streams.
Each write thus fuses with the next read, as an ordinary model's residual add fuses with the next norm.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.layers.hyper_connections import collapse_streams, mix_streams, written
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.caches import Context
from tritium.models.layers.norm import RMSNorm
from tritium.models.model import Carry
from tritium.models.weights.slots import parameter


class _Gates(nn.Module):
    """The float32 weights that map a token's streams to gate logits. Each kind of logit has its own scale."""

    def __init__(self, config: Any, kernels: Kernels, logit_counts: tuple[int, ...]) -> None:
        super().__init__()
        if min(config.hc_mult, config.hc_sinkhorn_iters) < 1:
            raise InputError("hc_mult and hc_sinkhorn_iters must be at least 1")

        num_logits = sum(logit_counts)
        self.fn = parameter(kernels, num_logits, config.hc_mult * config.hidden_size, dtype=torch.float32)
        self.base = parameter(kernels, num_logits, dtype=torch.float32)
        self.scale = parameter(kernels, len(logit_counts), dtype=torch.float32)
        self.epsilons = float(config.rms_norm_eps), float(config.hc_eps)


class _Connection(_Gates):
    """The hyper-connection before a block. It writes the last block's output, and reads the next one's input."""

    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__(config, kernels, (config.hc_mult, config.hc_mult, config.hc_mult**2))
        self.iterations = config.hc_sinkhorn_iters
        self.mix = kernels.bind(mix_streams)

    def forward(self, carry: Carry, norm: RMSNorm) -> tuple[Tensor, ...]:
        """Return the next block's gains and mix, the updated streams, and the block's normalised input."""
        return self.mix(*carry, self.fn, self.base, self.scale, *self.epsilons, norm.weight, self.iterations)


class HyperLayer(nn.Module):
    """A decoder layer whose attention and MoE each follow a hyper-connection. The MoE also gets the token ids."""

    def __init__(self, config: Any, kernels: Kernels, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(kernels, config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(kernels, config.hidden_size, config.rms_norm_eps)
        self.attn_hc = _Connection(config, kernels)
        self.ffn_hc = _Connection(config, kernels)
        self.self_attn = attention
        self.mlp = mlp

    def forward(self, streams: Tensor, x: Tensor, gains: Tensor, mix: Tensor, context: Context, cache: Any) -> Carry:
        gains, mix, streams, x = self.attn_hc((streams, x, gains, mix), self.input_layernorm)
        x = self.self_attn(x, context, cache)
        gains, mix, streams, x = self.ffn_hc((streams, x, gains, mix), self.post_attention_layernorm)
        return streams, self.mlp(x, context, context.input_ids), gains, mix

    @staticmethod
    def residual_of(carry: Carry) -> Tensor:
        """Return the streams with the last block's output written into them."""
        return written(*carry)

    @staticmethod
    def carry_of(streams: Tensor) -> Carry:
        """Return a carry that stands for these streams, with nothing left to write."""
        num_tokens, num_streams, hidden_size = streams.shape
        identity = torch.eye(num_streams, dtype=torch.float32, device=streams.device).repeat(num_tokens, 1, 1)
        no_output = streams.new_zeros(num_tokens, hidden_size)
        no_gains = identity.new_zeros(num_tokens, num_streams)
        return streams.contiguous(), no_output, no_gains, identity


class HyperHead(_Gates):
    """Collapses the streams after the last layer into their weighted sum, [tokens, hidden]."""

    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__(config, kernels, (config.hc_mult,))
        self.collapse = kernels.bind(collapse_streams)

    def forward(self, carry: Carry) -> Tensor:
        return self.collapse(*carry, self.fn, self.base, self.scale, *self.epsilons)
