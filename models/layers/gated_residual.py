"""Qwen4's gated residual: a kind of hyper-connection, in which gates read and write several residual streams.

The *carry* is the tuple of tensors that passes between layers. Here it has the streams [tokens, streams * hidden], the
last block's output [tokens, hidden], and the gains [tokens, streams] with which that output is still to be added to
each stream. Each write thus fuses with the next norm, as an ordinary model's residual add does.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tritium.kernels.layers.gated_streams import read_streams, stream_gates, write_streams
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.caches import Context
from tritium.models.layers.linear import Linear
from tritium.models.layers.moe.mixture import MoE
from tritium.models.layers.norm import RMSNorm
from tritium.models.model import Carry


class StreamNorm(RMSNorm):
    """An RMSNorm over each stream of x [tokens, streams * hidden]. It scales by one plus its stored weight."""

    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__(kernels, config.hc_count * config.hidden_size, config.rms_norm_eps, offset=1.0)
        self.hidden_size = config.hidden_size

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        streams = x.float().unflatten(1, (-1, self.hidden_size))
        return (F.rms_norm(streams, (self.hidden_size,), eps=self.eps).flatten(1) * self.weight).to(x.dtype)


class GatedResidual(nn.Module):
    """Writes the last block's output into the streams, and reads the next block's input from them.

    The one that `is_last` follows the last layer. No block comes after it, so it has no gains.
    """

    def __init__(self, config: Any, kernels: Kernels, *, is_last: bool = False) -> None:
        super().__init__()
        self.num_streams = config.hc_count
        self.is_last = is_last
        width = config.hc_count * config.hidden_size
        from_streams = {"input_mix_weight_down": config.hc_lowrank}
        if not is_last:
            from_streams["block_inject_weight"] = config.hc_count
        self.hc_norm = StreamNorm(config, kernels)
        self.down_proj = Linear(kernels, width, from_streams, quantisable=False)
        self.input_mix_weight_up = Linear(kernels, config.hc_lowrank, width, quantisable=False)
        self.write = kernels.bind(write_streams)
        self.activate = kernels.bind(stream_gates)
        self.read = kernels.bind(read_streams)

    def forward(self, carry: Carry) -> tuple[Tensor, ...]:
        """Return the next block's input [tokens, hidden], the updated streams and, unless it `is_last`, the gains."""
        streams, output, gains = carry[:3]
        streams, normed = self.write(streams, output, gains, self.hc_norm.weight, self.hc_norm.eps)
        logits = self.down_proj(normed)
        if self.is_last:
            return self._read(normed, F.silu(logits / self.num_streams)), streams
        inner, gains = self.activate(logits, self.num_streams)
        return self._read(normed, inner), streams, gains

    def _read(self, normed: Tensor, inner: Tensor) -> Tensor:
        return self.read(normed, self.input_mix_weight_up(inner), self.num_streams)


class GatedResidualLayer(nn.Module):
    """A decoder layer whose token mixer, called `mixer_name` in the checkpoint, and MLP each follow a `GatedResidual`.

    `ple` is a `PerLayerNgrams` that adds to the streams first. In a model with any, the carry ends in the token ids.
    """

    def __init__(
        self, config: Any, kernels: Kernels, mixer_name: str, mixer: nn.Module, mlp: nn.Module, ple: Any = None
    ) -> None:
        super().__init__()
        self.num_streams = config.hc_count
        self.mixer_name = mixer_name
        self.ple = ple  # before the mixer, so that its caches come first
        self.attn_hyper_connection = GatedResidual(config, kernels)
        self.add_module(mixer_name, mixer)
        self.mlp_hyper_connection = GatedResidual(config, kernels)
        self.mlp = mlp
        self.mlp_takes_context = isinstance(mlp, MoE)

    def forward(self, streams: Tensor, output: Tensor, gains: Tensor, *rest: Any) -> Carry:
        *token_ids, context, cache = rest
        carry: Carry = streams, output, gains
        if self.ple is not None:
            streams = self.residual_of(carry)
            carry = self.carry_of(streams + self.ple(streams, *token_ids, context, cache[:2]))
            context, cache = _after_two_caches(context, cache)

        x, streams, gains = self.attn_hyper_connection(carry)
        output = getattr(self, self.mixer_name)(x, context, cache)
        x, streams, gains = self.mlp_hyper_connection((streams, output, gains))
        output = self.mlp(x, context) if self.mlp_takes_context else self.mlp(x)
        return streams, output, gains, *token_ids

    def residual_of(self, carry: Carry) -> Tensor:
        """Return the streams with the last block's output written into them."""
        streams, output, gains = carry[:3]
        return streams + (gains[:, :, None] * output[:, None]).flatten(1)

    def carry_of(self, streams: Tensor) -> Carry:
        """Return a carry that stands for these streams, with nothing left to write."""
        return streams_carry(streams, self.num_streams)


def streams_carry(streams: Tensor, num_streams: int) -> Carry:
    """Return the carry for streams [tokens, num_streams * hidden] into which nothing is left to write."""
    num_tokens, width = streams.shape
    no_output = streams.new_zeros(num_tokens, width // num_streams)
    return streams.contiguous(), no_output, streams.new_zeros(num_tokens, num_streams)


def _after_two_caches(context: Context, caches: tuple[Any, ...]) -> tuple[Context, Any]:
    """Return the context and the cache of the block that follows a layer's first two caches."""
    own_context, *later_contexts = context.others[1:]
    return own_context._replace(others=tuple(later_contexts)), caches[2:] if later_contexts else caches[2]
