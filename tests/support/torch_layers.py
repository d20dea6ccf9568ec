"""A plugin's Llama whose norms and activation are its own torch code, as torch.compile is there to fuse."""

import torch
import torch.nn.functional as F
from torch import nn

from tritium.compiler.fused_layers import FusedLayers
from tritium.layers import Linear, RMSNorm
from tritium.models import registry
from tritium.models.families.dense.llama import Llama


class TorchNorm(RMSNorm):
    def forward(self, x, residual):
        total = x + residual
        wide = total.float()
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * normed.to(x.dtype), total


class TorchMLP(nn.Module):
    def __init__(self, kernels, hidden, width):
        super().__init__()
        self.gate_up_proj = Linear(kernels, hidden, {"gate_proj": width, "up_proj": width})
        self.down_proj = Linear(kernels, width, hidden)

    def activate(self, gate, up):
        return F.silu(gate) * up

    def forward(self, x, context):
        return self.down_proj(self.activate(*self.gate_up_proj(x).chunk(2, -1)))


class StockLlama(Llama):
    """A plugin with no torch code of its own."""


class TorchNormQwen3Moe(registry.find_family("Qwen3MoeForCausalLM")):
    def make_norm(self, config, kernels, width):
        return TorchNorm(kernels, width, config.rms_norm_eps)


class TorchLlama(Llama):
    make_norm = TorchNormQwen3Moe.make_norm

    def make_mlp(self, config, kernels, index):
        return TorchMLP(kernels, config.hidden_size, config.intermediate_size)


def plug_in(monkeypatch, family, architecture="LlamaForCausalLM"):
    """Make `family` run an architecture for the length of a test."""
    monkeypatch.setitem(registry._registered, False, {architecture: family})


def trace_only(monkeypatch, backend="eager"):
    """Make engines trace their layers as usual, but hand them to a backend that is quicker than Inductor."""
    monkeypatch.setattr(FusedLayers.__init__, "__defaults__", (backend, False))
