"""The C++ implementations of the ops of multi-head latent attention, which are in latent.h."""

from typing import NamedTuple

import torch
from torch import Tensor

from tritium.kernels.attention.fp8_cache import FP8
from tritium.kernels.mla.cache_write import latent_cache
from tritium.kernels.mla.head_linear import head_linear
from tritium.kernels.mla.op import latent_attention
from tritium.kernels.mla.prefill import expanded_attention
from tritium.kernels.native.arguments import dense, in_place, paged_requests, strided
from tritium.kernels.native.library import call, empty
from tritium.kernels.native.ops import implements
from tritium.kernels.runtime.language import cdiv


class _PagesFields(NamedTuple):
    """The fields of latent.h's `LatentPages`."""

    tensors: list[Tensor]
    integers: list[int]


def _pages_fields(
    cache: Tensor, requests: list[Tensor], page_size: int, ratio: int, width: int, dtype: torch.dtype, fp8: bool
) -> _PagesFields:
    """Check the cache against the width of its entries. `requests` is the result of `paged_requests`."""
    page_ids, rows, _, _ = requests
    page_entries = cdiv(page_size, ratio)
    cache = in_place("cache", cache, [cache.shape[0], page_entries, width], FP8 if fp8 else dtype)
    return _PagesFields([cache, *requests], [rows.shape[0], page_ids.stride(0), page_size, page_entries, width, fp8])


def _angles(cos_sin: Tensor | None, tokens: int, rope: int) -> Tensor | None:
    """Return cos_sin [tokens, rope] in float32. Without one, no column may be left to rotate."""
    if rope < 0 or rope % 2 or (rope and cos_sin is None):
        raise ValueError(f"cannot rotate {rope} columns: that takes an even number of them, and cos_sin")
    return None if cos_sin is None else dense("cos_sin", cos_sin.float(), [tokens, rope], torch.float32)


@implements(latent_cache)
def _latent_cache(
    down: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor, q_norm: Tensor | None, kv_norm: Tensor, eps: float,
    gain: float, interleaved: bool, fp8: bool = False,
) -> Tensor:  # fmt: skip
    """Run `latent_cache`. Padding is not written."""
    tokens, width = down.shape
    dtype = down.dtype
    kv_rank = kv_norm.shape[0]
    rope = cos_sin.shape[1]
    q_rank = width - kv_rank - rope
    if q_rank < 0:
        raise ValueError(f"rows of {width} cannot hold a latent of {kv_rank} and a key of {rope}")
    out = None if q_norm is None else empty(tokens, q_rank, dtype=dtype)
    tensors = (
        down.contiguous(),
        _angles(cos_sin, tokens, rope),
        dense("slots", slots, [tokens], torch.int32),
        in_place("cache", cache, [*cache.shape[:2], kv_rank + rope], FP8 if fp8 else dtype),
        dense("q_norm", q_norm, [q_rank], dtype),
        dense("kv_norm", kv_norm, [kv_rank], dtype),
        out,
    )
    sizes = (tokens, q_rank, kv_rank, rope, interleaved, fp8)
    call("latent_cache", dtype, 8 * down.numel(), tensors, sizes, (eps, gain))
    return down.new_empty(tokens, 0) if out is None else out


@implements(head_linear)
def _head_linear(
    x: Tensor, weight: Tensor, cos_sin: Tensor | None = None, interleaved: bool = False, transposed: bool = False
) -> Tensor:
    """Run `head_linear` on the weight as it lies, which the expanded form reads too."""
    tokens, _, width = x.shape
    heads, outputs, inputs = (weight.mT if transposed else weight).shape
    rope = width - inputs
    cos_sin = _angles(cos_sin, tokens, rope)
    x = strided("x", x, [tokens, heads, width], weight.dtype)
    weight = strided("weight", weight, weight.shape, weight.dtype)

    out = empty(tokens, heads, outputs + rope, dtype=x.dtype)
    sizes = (tokens, heads, inputs, outputs, rope, interleaved, transposed)
    strides = (*x.stride()[:2], *weight.stride()[:2])
    call("head_linear", x.dtype, tokens * weight.numel(), (x, weight, cos_sin, out), (*sizes, *strides))
    return out


@implements(latent_attention)
def _latent_attention(
    q: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool,
    scale: float, value_width: int, page_size: int,
    window: int = 0, ratio: int = 1, selected: Tensor | None = None, tree: Tensor | None = None,
    sinks: Tensor | None = None, fp8: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Run `latent_attention`, in any of its variants, on the pages where they lie."""
    tokens, heads, width = q.shape
    if not 0 < value_width <= width:
        raise ValueError(f"entries of {width} columns cannot hold values of {value_width}")
    requests = paged_requests(page_ids, rows, query_starts, seq_lens)
    pages = _pages_fields(cache, requests, page_size, ratio, width, q.dtype, fp8)
    num_selected = 0 if selected is None else selected.shape[1]
    nodes = 0 if tree is None else tree.shape[1]
    selected = dense("selected", selected, [tokens, num_selected], torch.int32)
    tree = dense("tree", tree, [tokens, nodes], torch.int32)
    sinks = None if sinks is None else dense("sinks", sinks.float(), [heads], torch.float32)

    out = empty(tokens, heads, value_width, dtype=q.dtype)
    lse = empty(tokens, heads, dtype=torch.float32)
    tensors = (q.contiguous(), selected, tree, sinks, out, lse, *pages.tensors)
    sizes = (tokens, heads, value_width, window, ratio, num_selected, nodes)
    call("latent_attention", q.dtype, 256 * q.numel(), tensors, (*pages.integers, *sizes), (scale,))
    return out, lse


@implements(expanded_attention)
def _expanded_attention(
    q: Tensor, cos_sin: Tensor, cache: Tensor, weight: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, scale: float, interleaved: bool, first: int, keys: int, chunk: int, fp8: bool = False,
) -> Tensor:  # fmt: skip
    """Run `expanded_attention`. A thread expands a few keys of one head at a time, so `chunk` plays no part."""
    tokens, _, key_width = q.shape
    heads, expanded_width, rank = weight.shape
    rope = cos_sin.shape[1]
    nope = key_width - rope
    value = expanded_width - nope
    if nope < 0 or value < 1:
        raise ValueError(f"a weight of shape {list(weight.shape)} cannot make keys of {nope} columns and their values")
    q_rows = strided("q", q.flatten(1), [tokens, heads * key_width], weight.dtype)
    requests = paged_requests(page_ids, rows, query_starts, seq_lens)
    pages = _pages_fields(cache, requests, cache.shape[1], 1, rank + rope, q.dtype, fp8)
    first_request = min(max(first, 0), rows.shape[0])

    out = empty(tokens, heads, value, dtype=q.dtype)
    tensors = (q_rows, _angles(cos_sin, tokens, rope), weight.contiguous(), out, *pages.tensors)
    sizes = (tokens, heads, nope, rope, value, first_request, interleaved, q_rows.stride(0))
    work = keys * (weight.numel() + q.numel())
    call("expanded_attention", q.dtype, work, tensors, (*pages.integers, *sizes), (scale,))
    return out
