"""Manifold-constrained hyper-connections: the carry is several residual streams, [tokens, streams, hidden]."""

from typing import Any

import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.dispatch import Kernels
from tritium.kernels.hyper_connections import collapse_streams, read_streams, write_streams
from tritium.models.layers import RMSNorm, parameter


class _Gates(nn.Module):
    """The weights that turn a token's streams into logits. They stay in float32."""

    def __init__(self, config: Any, kernels: Kernels, parts: tuple[int, ...]) -> None:
        super().__init__()
        if min(config.hc_mult, config.hc_sinkhorn_iters) < 1:
            raise InputError("hc_mult and hc_sinkhorn_iters must be at least 1")
        if kernels.deterministic and kernels.is_native:
            raise InputError("enable_deterministic_inference does not work with hyper-connections on a CPU")
        shapes = (sum(parts), config.hc_mult * config.hidden_size), (sum(parts),), (len(parts),)
        self.fn, self.base, self.scale = (parameter(kernels, *shape, dtype=torch.float32) for shape in shapes)
        self.epsilons = float(config.rms_norm_eps), float(config.hc_eps)


class HyperConnection(_Gates):
    """Around a block: `*weights, x = self(streams, norm)`, then `self.write(streams, block(x), *weights)`."""

    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__(config, kernels, (config.hc_mult, config.hc_mult, config.hc_mult**2))
        self.iterations = config.hc_sinkhorn_iters
        self.read, self.write = kernels.bind(read_streams), kernels.bind(write_streams)

    def forward(self, streams: Tensor, norm: RMSNorm) -> tuple[Tensor, Tensor, Tensor]:
        return self.read(streams, self.fn, self.base, self.scale, *self.epsilons, norm.weight, self.iterations)


class HyperHead(_Gates):
    """The streams' weighted sum, after the last layer."""

    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__(config, kernels, (config.hc_mult,))
        self.collapse = kernels.bind(collapse_streams)

    def forward(self, streams: Tensor) -> Tensor:
        return self.collapse(streams, self.fn, self.base, self.scale, *self.epsilons)
