"""The C++ implementations of the ops of recurrent layers, which are in recurrent.h."""

from typing import NamedTuple

import torch
from torch import Tensor

from tritium.kernels.layers.gated_norm import gated_rms_norm
from tritium.kernels.native.arguments import dense, in_place, paged_requests, strided
from tritium.kernels.native.library import call, empty
from tritium.kernels.native.ops import implements
from tritium.kernels.recurrent.convolution import causal_convolution
from tritium.kernels.recurrent.op import recurrence
from tritium.kernels.recurrent.states import StateLayout


class _LayoutFields(NamedTuple):
    """The fields of recurrent.h's `StateLayout`."""

    tensors: list[Tensor | None]
    integers: list[int]


def _layout_fields(layout: StateLayout, num_tokens: int) -> _LayoutFields:
    if layout.tree is not None and (layout.writes or layout.path is not None):
        raise ValueError("a step with a tree of draft tokens writes no state, and has no path")
    requests = paged_requests(*layout[:4])
    num_requests = layout.rows.shape[0]
    tree_or_path = layout.tree if layout.path is None else layout.path
    nodes = 0 if tree_or_path is None else tree_or_path.shape[1]
    tree = dense("tree", layout.tree, [num_tokens, nodes], torch.int32)
    path = dense("path", layout.path, [num_requests, nodes], torch.int32)
    integers = [num_tokens, num_requests, requests[0].stride(0), layout.page_size, layout.writes, nodes]
    return _LayoutFields([*requests, tree, path], integers)


@implements(causal_convolution)
def _causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor,
    page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, page_size: int,
    writes: bool, tree: Tensor | None, path: Tensor | None, gate: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Run `causal_convolution` for any kind of step."""
    tokens = x.shape[0]
    taps, channels = weight.shape
    dtype = weight.dtype
    x = strided("x", x, [tokens, channels], dtype)
    gate = None if gate is None else strided("gate", gate, [tokens, channels], dtype)
    bias = dense("bias", bias, [channels], dtype)
    tails = in_place("tails", tails, [tails.shape[0], taps - 1, channels], dtype)
    step = StateLayout(page_ids, rows, query_starts, seq_lens, uniform, page_size, writes, tree, path)
    layout = _layout_fields(step, tokens)

    out = empty(tokens, channels, dtype=dtype) if path is None else None
    tensors = (x, weight.contiguous(), bias, gate, tails, out, *layout.tensors)
    sizes = (channels, taps, x.stride(0), 0 if gate is None else gate.stride(0))
    call("causal_convolution", dtype, 8 * taps * x.numel(), tensors, (*layout.integers, *sizes))
    return x.new_empty(0, channels) if out is None else out


@implements(recurrence)
def _recurrence(
    q: Tensor, k: Tensor, v: Tensor, steps: Tensor, betas: Tensor | None, log_rates: Tensor, step_bias: Tensor,
    skip: Tensor | None, least_step: float, most_step: float, states: Tensor,
    page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, page_size: int,
    writes: bool, tree: Tensor | None, path: Tensor | None,
) -> Tensor:  # fmt: skip
    """Run `recurrence` for any rule and any kind of step."""
    tokens = v.shape[0]
    dtype = v.dtype
    _, heads, value_dim, key_dim = states.shape
    key_heads = k.shape[1] // key_dim
    if not key_heads or heads % key_heads:
        raise ValueError(f"keys of width {k.shape[1]} cannot serve {heads} heads whose keys have {key_dim} columns")
    channel_decay = betas is not None and steps.shape[1] != heads
    num_steps = heads * key_dim if channel_decay else heads
    inputs = (
        strided("q", q, [tokens, key_heads * key_dim], dtype),
        strided("k", k, [tokens, key_heads * key_dim], dtype),
        strided("v", v, [tokens, heads * value_dim], dtype),
        strided("steps", steps, [tokens, num_steps], dtype),
        None if betas is None else strided("betas", betas, [tokens, heads], dtype),
    )
    weights = (
        dense("log_rates", log_rates, [heads], torch.float32),
        dense("step_bias", step_bias, [num_steps], torch.float32),
        dense("skip", skip, [heads], torch.float32),
    )
    states = in_place("states", states, states.shape, torch.float32)
    step = StateLayout(page_ids, rows, query_starts, seq_lens, uniform, page_size, writes, tree, path)
    layout = _layout_fields(step, tokens)

    out = empty(*v.shape, dtype=dtype) if path is None else None
    tensors = (*inputs, *weights, states, out, *layout.tensors)
    sizes = (heads, key_heads, key_dim, value_dim, channel_decay)
    strides = [0 if tensor is None else tensor.stride(0) for tensor in inputs]
    work = 4 * v.numel() * key_dim
    call("recurrence", dtype, work, tensors, (*layout.integers, *sizes, *strides), (least_step, most_step))
    return v.new_empty(0, v.shape[1]) if out is None else out


@implements(gated_rms_norm)
def _gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, mean_squares: Tensor | None, size: int, eps: float,
    gate_first: bool, sigmoid: bool,
) -> Tensor:  # fmt: skip
    """Run `gated_rms_norm`, with or without its norm."""
    tokens, width = x.shape
    if size < 1 or width % size:
        raise ValueError(f"rows of {width} are no whole number of groups of {size}")
    weight_len = size if weight is None or weight.numel() == size else width
    gate = strided("gate", gate, x.shape, x.dtype)
    weight = dense("weight", weight, [weight_len], x.dtype)
    mean_squares = dense("mean_squares", mean_squares, [tokens], torch.float32)

    out = empty(tokens, width, dtype=x.dtype)
    tensors = (x.contiguous(), gate, weight, mean_squares, out)
    sizes = (tokens, width // size, size, weight_len // size, gate.stride(0), gate_first, sigmoid)
    call("gated_rms_norm", x.dtype, 24 * x.numel(), tensors, sizes, (eps,))
    return out
