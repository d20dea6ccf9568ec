"""The C++ kernels as implementations of their ops. Each gives a row the same bits whatever batch it is in."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.attention.op import attention
from tritium.kernels.layers.activation import ACTIVATIONS, activation
from tritium.kernels.layers.gated_activation import silu_gate
from tritium.kernels.layers.norm import add_layer_norm, add_rms_norm, rms_norm
from tritium.kernels.layers.rotary import rotary_cache
from tritium.kernels.linear.op import linear
from tritium.kernels.moe.expert_linear import expert_linear
from tritium.kernels.moe.grouping import combine_experts
from tritium.kernels.native.library import call, empty, loaded, unsupported
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.runtime.registry import Op
from tritium.kernels.step.page_copy import copy_pages

_native = partial(Op.implementation, name="native", unsupported=unsupported, native=True)
_KINDS = {kind: number for number, kind in enumerate((*ACTIVATIONS, "clamped"))}
_BFLOAT16, _FLOAT16, _FLOAT32 = range(3)


def _rows(x: Tensor, width: int) -> Tensor:
    """A model file may pass anything, and C++ would read past its end."""
    if x.dtype != torch.float32 or x.shape[-1] != width:
        raise ValueError(f"expected float32 rows of {width}, got {x.dtype} of shape {list(x.shape)}")
    return x.contiguous()


def _optional(x: Tensor | None, width: int) -> Tensor | None:
    return None if x is None else _rows(x, width)


class Panels(NamedTuple):
    words: Tensor
    format: int
    outputs: int
    inputs: int

    def plain(self) -> Tensor:
        """[matrices, outputs, inputs], exactly as they were packed."""
        panel = loaded().panel
        if self.format == _BFLOAT16:  # a word has an output of the panel's first half, and one of its second
            lines = self.words.view(torch.bfloat16).view(-1, self.inputs, panel // 2, 2).permute(0, 3, 2, 1)
        else:
            kind = torch.float16 if self.format == _FLOAT16 else torch.float32
            lines = self.words.view(kind).view(-1, self.inputs, panel).transpose(1, 2)
        rows = torch.empty(lines.shape, dtype=torch.float32).copy_(lines)
        return rows.view(-1, cdiv(self.outputs, panel) * panel, self.inputs)[:, : self.outputs].contiguous()


def _pack(weight: Tensor) -> Panels:
    """Of [outputs, inputs], or of one such matrix for each expert."""
    weight, (outputs, inputs), misfits = weight.contiguous(), weight.shape[-2:], torch.zeros(1, dtype=torch.int32)
    call("survey", weight.numel(), (weight, misfits), (weight.numel(),))
    kind = next(each for each in (_BFLOAT16, _FLOAT16, _FLOAT32) if not int(misfits) >> each & 1)
    matrices, panel = weight.shape[:-2].numel(), loaded().panel
    words = torch.empty(matrices * cdiv(outputs, panel) * panel * inputs >> (kind != _FLOAT32), dtype=torch.int32)
    call("pack", weight.numel(), (weight, words), (kind, matrices, outputs, inputs))
    return Panels(words, kind, outputs, inputs)


@_native(linear, pack=_pack)
def _linear(x: Tensor, weight: Panels, bias: Tensor | None) -> Tensor:
    words, kind, outputs, inputs = weight
    out, rows = empty(*x.shape[:-1], outputs), x.numel() // inputs
    tensors = _rows(x, inputs), words, _optional(bias, outputs), out, None, None
    call("linear", rows * outputs * inputs, tensors, (kind, rows, outputs, inputs, 1, 1))
    return out


@_native(expert_linear, pack=_pack)
def _expert_linear(
    x: Tensor, weight: Panels, bias: Tensor | None, order: Tensor, starts: Tensor, gate: str, limit: float, alpha: float
) -> Tensor:
    (words, kind, outputs, inputs), pairs = weight, len(order)
    out = empty(len(x), pairs // len(x), outputs)
    sizes = kind, pairs, outputs, inputs, len(starts) - 2, out.shape[1] // x.shape[1]
    tensors = _rows(x, inputs), words, _optional(bias, outputs), out, order, starts
    call("linear", pairs * outputs * inputs, tensors, sizes)
    return _activation(out, gate, True, limit, alpha) if gate else out


@_native(combine_experts)
def _combine_experts(outputs: Tensor, weights: Tensor) -> Tensor:
    tokens, top_k, width = outputs.shape
    out = empty(tokens, width)
    tensors = _rows(outputs, width), _rows(weights.expand(tokens, top_k).float(), top_k), out
    call("combine", 2 * outputs.numel(), tensors, (tokens, top_k, width))
    return out


@_native(activation)
def _activation(x: Tensor, kind: str, gated: bool, limit: float = 0.0, alpha: float = 0.0) -> Tensor:
    width = x.shape[-1] >> gated
    out = empty(*x.shape[:-1], width)
    sizes = out.numel() // width, width, _KINDS[kind], gated
    call("activation", 16 * out.numel(), (_rows(x, width << gated), out), sizes, (limit, alpha))
    return out


@_native(silu_gate)
def _silu_gate(gate_up: Tensor) -> Tensor:
    return _activation(gate_up, "silu", True)


@_native(add_layer_norm)
def _norm(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
    x, total = _rows(x, width := weight.shape[0]), None
    if residual is not None:
        residual = _rows(residual if residual.shape == x.shape else residual.expand_as(x), width)
        total = empty(*x.shape)
    normed = empty(*x.shape)
    tensors = x, residual, _rows(weight, width), _optional(bias, width), normed, total
    call("norm", 8 * x.numel(), tensors, (x.numel() // width, width), (eps,))
    return normed, total


@_native(add_rms_norm)
def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _norm(x, residual, weight, None, eps)


@_native(rms_norm)
def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _norm(x, None, weight, None, eps)[0]


@_native(rotary_cache)
def _rotary_cache(
    qkv: Tensor, cos_sin: Tensor | None, slots: Tensor, k_cache: Tensor, v_cache: Tensor,
    q_norm: Tensor | None, k_norm: Tensor | None, eps: float, interleaved: bool = False, fp8: bool = False,
) -> Tensor:  # fmt: skip
    (tokens, width), (_, _, kv_heads, dim) = qkv.shape, k_cache.shape
    heads, turned = width // dim - 2 * kv_heads, 0 if cos_sin is None else cos_sin.shape[1]
    if slots.shape[0] != tokens:
        raise ValueError(f"attention got {tokens} tokens in a step of {len(slots)}")
    q, norms = empty(tokens, heads, dim), (_optional(q_norm, dim), _optional(k_norm, dim))
    tensors = _rows(qkv, width), _optional(cos_sin, turned), slots, k_cache, v_cache, *norms, q
    call("rotary_cache", 8 * tokens * width, tensors, (tokens, heads, kv_heads, dim, turned, interleaved, fp8), (eps,))
    return q


@_native(attention)
def _attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, uniform: bool, scale: float,
    window: int = 0, soft_cap: float = 0.0, sinks: Tensor | None = None, two_way: bool = False,
    ahead: Tensor | None = None, bias: Tensor | None = None, tree: Tensor | None = None, fp8: bool = False,
) -> Tensor:  # fmt: skip
    (tokens, heads, _), (_, page_size, kv_heads, dim) = q.shape, k_cache.shape
    q, bias = _rows(q, dim), None if bias is None else _rows(bias, bias.shape[1])
    out = empty(*q.shape)
    tensors = q, k_cache, v_cache, page_ids, rows, query_starts, seq_lens, out, _optional(sinks, heads), ahead, bias
    sizes = tokens, rows.shape[0], heads, kv_heads, dim, page_size, page_ids.stride(0)
    mask = window, two_way, 0 if bias is None else bias.shape[1], 0 if tree is None else tree.shape[1]
    call("attention", 256 * q.numel(), (*tensors, tree), (*sizes, *mask, fp8), (scale, soft_cap))
    return out


@_native(copy_pages)
def _copy_pages(pool: Tensor, pool_ids: Tensor, host: Tensor, host_ids: Tensor, to_host: bool) -> None:
    tensors = (pool, pool_ids, host, host_ids) if to_host else (host, host_ids, pool, pool_ids)
    sizes = pool_ids.shape[0], pool.shape[1], tensors[0].stride(0), tensors[2].stride(0)
    call("copy_pages", 8 * sizes[0] * sizes[1], tensors, sizes)
