"""Registers the C++ kernels as the "native" implementations of their ops.

Each function checks its inputs, allocates the output and passes the fields of the kernel's argument struct, in order.
A kernel gives a token the same bits whatever batch it is in.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.attention.op import attention
from tritium.kernels.layers.activation import ACTIVATIONS, activation
from tritium.kernels.layers.gated_activation import silu_gate
from tritium.kernels.layers.norm import add_layer_norm, add_rms_norm, rms_norm
from tritium.kernels.layers.rotary import rotary_cache
from tritium.kernels.moe.combine import combine_experts
from tritium.kernels.native.arguments import optional_rows_of, rows_of
from tritium.kernels.native.library import any_dtype, call, empty, unsupported
from tritium.kernels.runtime.registry import Op
from tritium.kernels.step.page_copy import copy_pages

# `@implements(op)` registers a function that calls C++ kernels as the op's implementation "native".
implements = partial(Op.implementation, name="native", unsupported=unsupported, native=True)
# The activations, as rowwise.h numbers them.
_ACTIVATION_IDS = {kind: number for number, kind in enumerate((*ACTIVATIONS, "clamped"))}


@implements(combine_experts)
def _combine_experts(outputs: Tensor, weights: Tensor) -> Tensor:
    tokens, top_k, width = outputs.shape
    out = empty(tokens, width, dtype=outputs.dtype)
    tensors = (
        rows_of(outputs, width, outputs.dtype),
        rows_of(weights.expand(tokens, top_k).float(), top_k, torch.float32),
        out,
    )
    call("combine", outputs.dtype, 2 * outputs.numel(), tensors, (tokens, top_k, width))
    return out


@implements(activation)
def activate(x: Tensor, kind: str, gated: bool, limit: float = 0.0, alpha: float = 0.0) -> Tensor:
    """Return the activation of x [..., width]. If it is `gated`, x holds the gate and then the up projection."""
    width = x.shape[-1] // 2 if gated else x.shape[-1]
    out = empty(*x.shape[:-1], width, dtype=x.dtype)
    x = rows_of(x, 2 * width if gated else width, x.dtype)
    sizes = (out.numel() // width, width, _ACTIVATION_IDS[kind], gated)
    call("activation", x.dtype, 16 * out.numel(), (x, out), sizes, (limit, alpha))
    return out


@implements(silu_gate)
def _silu_gate(gate_up: Tensor) -> Tensor:
    return activate(gate_up, "silu", gated=True)


@implements(add_layer_norm)
def _norm(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
    """Run any of the three norms. Return the normalised rows and the sum, which is None without a residual."""
    width = weight.shape[0]
    x = rows_of(x, width, x.dtype)
    total = None
    if residual is not None:
        residual = rows_of(residual if residual.shape == x.shape else residual.expand_as(x), width, x.dtype)
        total = empty(*x.shape, dtype=x.dtype)
    normed = empty(*x.shape, dtype=x.dtype)
    weight = rows_of(weight, width, torch.float32 if weight.dtype == torch.float32 else x.dtype)
    tensors = (x, residual, weight, optional_rows_of(bias, width, x.dtype), normed, total)
    call("norm", x.dtype, 8 * x.numel(), tensors, (x.numel() // width, width, weight.itemsize), (eps,))
    return normed, total


@implements(add_rms_norm)
def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _norm(x, residual, weight, None, eps)


@implements(rms_norm)
def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed, _ = _norm(x, None, weight, None, eps)
    return normed


def _check_cache(cache: Tensor, dtype: torch.dtype, fp8: bool) -> None:
    """Raise unless the KV cache has the activations' dtype, or is FP8."""
    if not fp8 and cache.dtype != dtype:
        raise ValueError(f"attention got {dtype} activations for a KV cache of {cache.dtype}")


@implements(rotary_cache)
def _rotary_cache(
    qkv: Tensor, cos_sin: Tensor | None, slots: Tensor, k_cache: Tensor, v_cache: Tensor,
    q_norm: Tensor | None, k_norm: Tensor | None, eps: float, interleaved: bool = False, fp8: bool = False,
    v_norm: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Run `rotary_cache`, after checking that there is a slot for each token."""
    dtype = qkv.dtype
    _check_cache(k_cache, dtype, fp8)
    tokens, width = qkv.shape
    _, _, kv_heads, dim = k_cache.shape
    heads = width // dim - 2 * kv_heads
    rotary_dim = 0 if cos_sin is None else cos_sin.shape[1]
    if slots.shape[0] != tokens:
        raise ValueError(f"attention got {tokens} tokens in a step of {len(slots)}")
    q = empty(tokens, heads, dim, dtype=dtype)
    float32_norms = q_norm is not None and q_norm.dtype == torch.float32  # as Gemma's are in any model
    norm_dtype = torch.float32 if float32_norms else dtype
    norms = [optional_rows_of(weight, dim, norm_dtype) for weight in (q_norm, k_norm, v_norm)]
    tensors = (
        rows_of(qkv, width, dtype),
        optional_rows_of(cos_sin, rotary_dim, torch.float32),
        slots,
        k_cache,
        v_cache,
        *norms,
        q,
    )
    sizes = (tokens, heads, kv_heads, dim, rotary_dim, interleaved, fp8, float32_norms)
    call("rotary_cache", dtype, 8 * tokens * width, tensors, sizes, (eps,))
    return q


@implements(attention)
def _attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, uniform: bool, scale: float,
    window: int = 0, soft_cap: float = 0.0, sinks: Tensor | None = None, two_way: bool = False,
    ahead: Tensor | None = None, bias: Tensor | None = None, tree: Tensor | None = None, fp8: bool = False,
    chunked: bool = False,
) -> Tensor:  # fmt: skip
    """Run `attention`, in any of its variants, on the pages where they lie."""
    dtype = q.dtype
    _check_cache(k_cache, dtype, fp8)
    tokens, heads, _ = q.shape
    _, page_size, kv_heads, dim = k_cache.shape
    bias_width = 0 if bias is None else bias.shape[1]
    tree_nodes = 0 if tree is None else tree.shape[1]
    q = rows_of(q, dim, dtype)
    bias = None if bias is None else rows_of(bias, bias_width, dtype)
    sinks = optional_rows_of(sinks, heads, dtype)
    out = empty(*q.shape, dtype=dtype)
    tensors = (q, k_cache, v_cache, page_ids, rows, query_starts, seq_lens, out, sinks, ahead, bias, tree)
    sizes = (tokens, rows.shape[0], heads, kv_heads, dim, page_size, page_ids.stride(0))
    variant = (window, two_way, bias_width, tree_nodes, fp8, chunked)
    call("attention", dtype, 256 * q.numel(), tensors, (*sizes, *variant), (scale, soft_cap))
    return out


@implements(copy_pages)
def _copy_pages(pool: Tensor, pool_ids: Tensor, host: Tensor, host_ids: Tensor, to_host: bool) -> None:
    tensors = (pool, pool_ids, host, host_ids) if to_host else (host, host_ids, pool, pool_ids)
    source, _, target, _ = tensors
    count = pool_ids.shape[0]
    words = pool.shape[1]
    call("copy_pages", any_dtype(), 8 * count * words, tensors, (count, words, source.stride(0), target.stride(0)))
