"""The building blocks of model files. Batching, pages and dispatch end here."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.attention import attention
from tritium.kernels.dispatch import Kernels
from tritium.kernels.gated_activation import silu_gate
from tritium.kernels.gather import gather_rows
from tritium.kernels.linear import linear, linear_family
from tritium.kernels.norm import add_rms_norm
from tritium.kernels.rotary import rotary_cache


class CacheGroup(NamedTuple):
    """What a layer keeps for each token, and how it reads it. Layers with equal groups share a page table."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float


class Context(NamedTuple):
    """A step as one layer's attention sees it."""

    cos_sin: Tensor  # [tokens, head_dim]
    slots: Tensor  # [tokens]
    page_ids: Tensor  # [table rows, pages]
    rows: Tensor  # [requests]
    query_starts: Tensor  # [requests + 1]
    seq_lens: Tensor  # [requests]
    uniform: bool


class Cache(NamedTuple):
    """One layer's keys and values, each [pages + 1, page_size, kv_heads, head_dim]. The last page is spare."""

    keys: Tensor
    values: Tensor


def parameter(kernels: Kernels, *shape: int) -> nn.Parameter:
    """An unfilled weight: the loader fills every one, or fails."""
    return nn.Parameter(torch.empty(shape, dtype=kernels.dtype, device=kernels.device), requires_grad=False)


class Embedding(nn.Module):
    def __init__(self, kernels: Kernels, count: int, width: int) -> None:
        super().__init__()
        self.weight, self.gather = parameter(kernels, count, width), kernels.bind(gather_rows)

    def forward(self, ids: Tensor, supplied: Tensor | None = None) -> Tensor:
        return self.gather(self.weight, ids, supplied)


class Linear(nn.Module):
    """`outputs` may map the names of sibling modules in the checkpoint to their widths, to fuse them in that order."""

    def __init__(
        self,
        kernels: Kernels,
        inputs: int,
        outputs: int | Mapping[str, int],
        bias: bool = False,
        tied_to: nn.Parameter | None = None,
    ) -> None:
        super().__init__()
        self.parts = {} if isinstance(outputs, int) else dict(outputs)
        width = outputs if isinstance(outputs, int) else sum(outputs.values())
        self.weight = parameter(kernels, width, inputs) if tied_to is None else tied_to
        self.bias = parameter(kernels, width) if bias else None
        self.multiply = kernels.bind(linear)

    def pack(self, kernels: Kernels) -> None:
        """Once loaded, hand the weight to dispatch, which may keep it in a faster form and drop this one."""
        self.multiply, weight = kernels.adopt(linear, self.weight, linear_family(self.weight, self.bias))
        if weight is not self.weight:
            self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.weight, self.bias)


class RMSNorm(nn.Module):
    """Adds its input to the residual stream. Returns the sum normalised, and the sum."""

    def __init__(self, kernels: Kernels, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps, self.add_norm = parameter(kernels, width), eps, kernels.bind(add_rms_norm)

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return self.add_norm(x, residual, self.weight, self.eps)


class GatedMLP(nn.Module):
    def __init__(self, kernels: Kernels, hidden: int, width: int, activation: str, bias: bool = False) -> None:
        super().__init__()
        if activation not in ("silu", "swish"):
            raise InputError(f"hidden_act={activation!r} is not supported; only 'silu' is")
        self.gate_up_proj = Linear(kernels, hidden, {"gate_proj": width, "up_proj": width}, bias)
        self.down_proj = Linear(kernels, width, hidden, bias)
        self.gate = kernels.bind(silu_gate)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate(self.gate_up_proj(x)))


class Attention(nn.Module):
    """Causal self-attention with rotary embeddings. `qk_norm_eps` adds an RMSNorm over each query and key head."""

    def __init__(
        self,
        kernels: Kernels,
        hidden: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm_eps: float | None = None,
    ) -> None:
        super().__init__()
        if heads % kv_heads:
            raise InputError(f"num_attention_heads={heads} is not a multiple of num_key_value_heads={kv_heads}")
        self.group = CacheGroup(heads, kv_heads, head_dim, head_dim**-0.5)
        widths = {"q_proj": heads * head_dim, "k_proj": kv_heads * head_dim, "v_proj": kv_heads * head_dim}
        self.qkv_proj = Linear(kernels, hidden, widths, qkv_bias)
        self.o_proj = Linear(kernels, heads * head_dim, hidden, out_bias)
        self.q_norm = RMSNorm(kernels, head_dim, qk_norm_eps) if qk_norm_eps is not None else None
        self.k_norm = RMSNorm(kernels, head_dim, qk_norm_eps) if qk_norm_eps is not None else None
        self.rotate, self.attend = kernels.bind(rotary_cache), kernels.bind(attention, self.group)

    def forward(self, x: Tensor, context: Context, cache: Cache) -> Tensor:
        cos_sin, slots, *layout = context
        norms: tuple[Tensor | None, Tensor | None, float] = None, None, 0.0
        if self.q_norm is not None and self.k_norm is not None:
            norms = self.q_norm.weight, self.k_norm.weight, self.q_norm.eps
        q = self.rotate(self.qkv_proj(x), cos_sin, slots, *cache, *norms)
        return self.o_proj(self.attend(q, *cache, *layout, self.group.scale).flatten(1))
