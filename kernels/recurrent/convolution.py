"""The short, depthwise causal convolution before a recurrence, known elsewhere as `causal_conv1d`.

For one request, whose state is its tail, the last `taps - 1` inputs before the step:

    inputs = torch.cat([tail, x])
    out = F.silu(sum(weight[tap] * inputs[tap : tap + len(x)] for tap in range(taps)) + bias)
    tail = inputs[1 - taps :]

In LFM2 the convolution is a layer's whole token mixer, and a product with a gate takes the place of the SiLU.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.recurrent.states import (
    MAX_NODES,
    SampleBatch,
    StateLayout,
    block_owner,
    page_before,
    request_extent,
    sample_batches,
)
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target

_MAX_NODES = tl.constexpr(MAX_NODES)


def convolution_sample(
    make: Inputs, batch: SampleBatch, taps: int, channels: int, has_bias: bool, has_gate: bool = False
) -> Sample:
    """Make inputs for a step. The rows of x and of the gate are strided."""
    tails, layout = batch.build(make, (taps - 1, channels), make.dtype)
    x = make.normal(batch.tokens, channels + 16)[:, :channels]
    weight = make.normal(taps, channels) / 2
    bias = make.normal(channels) if has_bias else None
    name = f"{batch.kind} {batch.tokens}x{channels}"
    if not has_gate:
        return Sample(name, (x, weight, bias, tails, *layout))
    gate = make.normal(batch.tokens, 3 * channels)[:, :channels]
    return Sample(f"{name} gated", (x, weight, bias, tails, *layout, gate))


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.long:  # more channels than a block has
        yield convolution_sample(make, SampleBatch("ragged", [1, 9], [9, 9], 4), 4, 600, True)
    for number, batch in enumerate(sample_batches(make)):
        has_bias = number % 2 == 1
        channels = 24
        if make.full_size:
            channels = 8448 if has_bias else 8192
        yield convolution_sample(make, batch, 4, channels, has_bias)
    for batch in islice(sample_batches(make), 2):
        yield convolution_sample(make, batch, 3, 2048 if make.full_size else 24, False, has_gate=True)


def _layout_and_gate(args: tuple[Any, ...]) -> tuple[StateLayout, Tensor | None]:
    """Split the arguments that follow `tails`. A call may leave out the gate."""
    num_fields = len(StateLayout._fields)
    return StateLayout(*args[:num_fields]), args[num_fields] if len(args) > num_fields else None


def _cost(x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor, *args: Any) -> Cost:
    layout, gate = _layout_and_gate(args)
    num_tokens, num_tails = layout.traffic()
    rows_a_token = 2 if gate is None else 3
    num_bytes = rows_a_token * num_tokens * x[0].nbytes + num_tails * tails[0].nbytes + weight.nbytes
    return Cost(num_bytes, 2 * num_tokens * weight.numel())


def _key(x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor, *args: Any) -> Key:
    layout, gate = _layout_and_gate(args)
    family = f"{dtype_name(x.dtype)} {len(weight)}x{x.shape[1]} {layout.kind}"
    return Key.of(family if gate is None else f"{family} gated", len(x))


def _realize(make: Inputs, x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor, *args: Any) -> Sample:
    layout, gate = _layout_and_gate(args)
    batch = SampleBatch.like(make, len(x), layout)
    return convolution_sample(make, batch, len(weight), x.shape[1], bias is not None, gate is not None)


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor, *args: Any) -> Tensor:
    layout, _ = _layout_and_gate(args)
    return x.new_empty(x.shape[0] if layout.path is None else 0, x.shape[1])


@op(samples=_samples, cost=_cost, mutates=("tails",), fake=_fake, key=_key, realize=_realize, optional=("gate",))
def causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor,
    page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, page_size: int,
    writes: bool, tree: Tensor | None, path: Tensor | None, gate: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Return SiLU of each channel's weighted sum over a token and those just before it. Padding comes out as zero.

    x [tokens, channels], whose rows may be strided; weight [taps, channels], the oldest tap first; bias [channels];
    tails [pages, taps - 1, channels]. kernels/recurrent/states.py explains the other arguments.

    With gate [tokens, channels], whose rows may be strided, the sums are multiplied by it, and there is no SiLU.
    """
    runs = list(StateLayout(page_ids, rows, query_starts, seq_lens, uniform, page_size, writes, tree, path).runs())
    num_tokens, channels = x.shape
    tail_len = len(weight) - 1

    # `inputs` has the step's tokens, and then each request's old tail.
    old_tails = tails[[run.source or 0 for run in runs]]
    new_requests = [request for request, run in enumerate(runs) if run.source is None]
    old_tails[new_requests] = 0
    inputs = torch.cat([x, old_tails.flatten(0, 1)])

    # `previous` leads from each input to the one that precedes it: in a tree, that is its parent.
    previous = np.arange(len(inputs)) - 1
    for request, run in enumerate(runs):
        tokens = np.asarray(run.tokens)
        if tree is None:
            previous[tokens[1:]] = tokens[:-1]
        else:
            parents = (tree[tokens[1:]] == 1).int().argmax(1)
            previous[tokens[1:]] = tokens[0] + parents.cpu().numpy()
        previous[tokens[0]] = num_tokens + (request + 1) * tail_len - 1

    def windows(last_inputs: npt.ArrayLike, length: int) -> np.ndarray:
        """Return [length, len(last_inputs)]: the inputs that lead up to each of these, the oldest first."""
        indices = [np.asarray(last_inputs, np.int64)]
        for _ in range(length - 1):
            indices.insert(0, previous[indices[0]])
        return np.stack(indices)

    written_pages = [write.page for run in runs for write in run.writes]
    if written_pages:
        last_tokens = [run.tokens[write.num_tokens - 1] for run in runs for write in run.writes]
        tails[written_pages] = inputs[windows(last_tokens, tail_len).T]
    if path is not None:
        return x.new_empty(0, channels)

    num_real = sum(len(run.tokens) for run in runs)
    out = x.new_zeros(num_tokens, channels, dtype=torch.float32)
    for tap_weight, tap_inputs in zip(weight.float(), windows(np.arange(num_real), tail_len + 1), strict=True):
        out[:num_real].addcmul_(inputs[tap_inputs], tap_weight)
    if bias is not None:
        out[:num_real] += bias
    if gate is not None:
        out[:num_real] *= gate[:num_real]
        return out.to(x.dtype)
    return F.silu(out, inplace=True).to(x.dtype)


@jit()
def _load_inputs(
    x: tl.tensor, tail_end: tl.tensor, has_tail: tl.tensor, query_start: tl.tensor, path: tl.tensor, offsets: tl.tensor,
    row_mask: tl.tensor, offs_c: tl.tensor, CHANNELS: tl.constexpr, STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load a request's inputs at these offsets from its first token, along its `path` if it has one.

    A negative offset counts back from `tail_end`, which points just past the request's old tail.
    """
    tokens = query_start + offsets if path is None else tl.load(path + offsets, mask=row_mask & (offsets >= 0), other=0)
    is_new = (offsets >= 0)[:, None]
    mask = row_mask[:, None] & (offs_c < CHANNELS)
    from_step = tl.load(x + tokens.to(tl.int64)[:, None] * STRIDE + offs_c, mask=mask & is_new, other=0.0)
    tail_offsets = offsets.to(tl.int64)[:, None] * CHANNELS + offs_c
    from_tail = tl.load(tail_end + tail_offsets, mask=mask & ~is_new & has_tail, other=0.0)
    return tl.where(is_new, from_step, from_tail)


@jit("num_tokens", "num_requests", "width")
def _causal_convolution(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, tails: tl.tensor, page_ids: tl.tensor, rows: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, tree: tl.tensor, path: tl.tensor, gate: tl.tensor, out: tl.tensor,
    num_tokens: tl.tensor, num_requests: tl.tensor, width: tl.tensor, pages_stride: tl.tensor,
    CHANNELS: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr, PAGE_SIZE: tl.constexpr, WRITES: tl.constexpr,
    GATE_STRIDE: tl.constexpr, BLOCK_TAIL: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """One program convolves BLOCK_C channels of BLOCK_T tokens of one request.

    With a BLOCK_T of 1, each request has one block. `width` is that of `tree` or of `path`. With a `path` there is no
    `out`, and the program only writes tails.
    """
    request = tl.program_id(0)
    block = 0  # among the request's
    if BLOCK_T > 1:
        request, block = block_owner(query_starts, num_requests, request, BLOCK_T, 1)
    offs_c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    offs_t = block * BLOCK_T + tl.arange(0, BLOCK_T)
    query_start, prefix_len, query_len, snapshot_len = request_extent(
        query_starts, seq_lens, path, width, tl.minimum(request, num_requests - 1), PAGE_SIZE
    )
    if (request == num_requests) | (query_len == 0):  # padding
        if out is not None:
            padding = (tl.load(query_starts + request) if BLOCK_T > 1 else request) + offs_t[:, None]
            is_padding = (padding < num_tokens) & ((request == num_requests) | (BLOCK_T == 1))
            tl.store(out + padding.to(tl.int64) * CHANNELS + offs_c, 0.0, mask=is_padding & (offs_c < CHANNELS))
        return

    page_table = page_ids + tl.load(rows + request) * pages_stride
    tail_size = (TAPS - 1) * CHANNELS
    has_tail = prefix_len > 0
    tail_end = tails + (page_before(page_table, prefix_len, has_tail, PAGE_SIZE) + 1) * tail_size
    if out is None:
        path += request * width
    else:
        token_mask = offs_t < query_len
        acc = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
        if tree is not None:
            nodes = tl.arange(0, _MAX_NODES)[None, :]
            tree += (query_start + offs_t) * width
            distances = tl.load(tree[:, None] + nodes, mask=token_mask[:, None] & (nodes < width), other=-1)
            depths = tl.load(tree, mask=token_mask, other=0)
        for back in tl.static_range(TAPS):
            sources = offs_t - back
            if tree is not None:  # the ancestor that far up, or past the root a token of the tail
                sources = tl.where(depths < back, depths - back, tl.sum(tl.where(distances == back, nodes, 0), 1))
            values = _load_inputs(
                x, tail_end, has_tail, query_start, None, sources, token_mask, offs_c, CHANNELS, STRIDE
            )
            tap = tl.load(weight + (TAPS - 1 - back) * CHANNELS + offs_c, mask=offs_c < CHANNELS)
            acc += values.to(tl.float32) * tap.to(tl.float32)
        if bias is not None:
            acc += tl.load(bias + offs_c, mask=offs_c < CHANNELS).to(tl.float32)
        out_ptrs = out + (query_start + offs_t).to(tl.int64)[:, None] * CHANNELS + offs_c
        if gate is None:
            activated = (acc * tl.sigmoid(acc)).to(out.dtype.element_ty)
        else:
            gate_ptrs = gate + (query_start + offs_t).to(tl.int64)[:, None] * GATE_STRIDE + offs_c
            gates = tl.load(gate_ptrs, mask=token_mask[:, None] & (offs_c < CHANNELS), other=0.0)
            activated = (acc * gates.to(tl.float32)).to(out.dtype.element_ty)
        out_mask = token_mask[:, None] & (offs_c < CHANNELS)
        tl.store(out_ptrs, activated, mask=out_mask)

    # Only a request's first block reads the old tail, so that one writes the new ones.
    if WRITES & (block == 0):
        offs_tail = tl.arange(0, BLOCK_TAIL)
        in_tail = offs_tail < TAPS - 1
        from_end = offs_tail - (TAPS - 1)
        final_tail = _load_inputs(
            x, tail_end, has_tail, query_start, path, query_len + from_end, in_tail, offs_c, CHANNELS, STRIDE
        )
        snapshot_sources = snapshot_len + from_end
        has_snapshot = snapshot_len > 0
        snapshot = _load_inputs(
            x, tail_end, has_tail, query_start, path, snapshot_sources, in_tail & has_snapshot, offs_c, CHANNELS, STRIDE
        )
        tl.debug_barrier()  # the old tail has been read, and may be overwritten
        tail_ptrs = tails + offs_tail[:, None] * CHANNELS + offs_c
        tail_mask = in_tail[:, None] & (offs_c < CHANNELS)
        final_page = page_before(page_table, prefix_len + query_len, query_len > 0, PAGE_SIZE)
        tl.store(tail_ptrs + final_page * tail_size, final_tail, mask=tail_mask)
        snapshot_mask = tail_mask & has_snapshot
        snapshot_page = page_before(page_table, prefix_len + snapshot_len, has_snapshot, PAGE_SIZE)
        tl.store(tail_ptrs + snapshot_page * tail_size, snapshot, mask=snapshot_mask)


def _default(target: Target, x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor, *args: Any) -> Config:
    layout, _ = _layout_and_gate(args)
    kind = layout.kind
    if kind == "ragged":
        return {"BLOCK_T": 32, "BLOCK_C": 128, "num_warps": 8}
    return {"BLOCK_T": 8, "BLOCK_C": 512 if kind in ("decode", "commit") else 128, "num_warps": 4}


_SPACE = Space(BLOCK_T=(8, 16, 32), BLOCK_C=(128, 256, 512), num_warps=(4, 8))


@causal_convolution.implementation("triton", space=_SPACE, default=_default)
def _launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor,
    page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, page_size: int,
    writes: bool, tree: Tensor | None, path: Tensor | None, config: Config, gate: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Run `causal_convolution` in Triton."""
    num_tokens, channels = x.shape
    num_requests = len(rows)
    taps = len(weight)
    out = x.new_empty(num_tokens if path is None else 0, channels)
    if uniform or path is not None:
        block_t = 1
        num_blocks = num_requests
    else:
        block_t = max(config["BLOCK_T"], next_power_of_2(taps))  # so that only a first block reaches into the tail
        num_blocks = num_tokens // block_t + num_requests + 1
    tree_or_path = tree if path is None else path
    width = 0 if tree_or_path is None else tree_or_path.shape[1]
    constants = {**config, "BLOCK_T": block_t}
    grid = (num_blocks, cdiv(channels, config["BLOCK_C"]))
    launch(
        _causal_convolution, grid, x, weight, bias, tails, page_ids, rows, query_starts, seq_lens, tree, path, gate,
        out if path is None else None, num_tokens, num_requests, width, page_ids.stride(0),
        CHANNELS=channels, STRIDE=x.stride(0), TAPS=taps, PAGE_SIZE=page_size, WRITES=writes,
        GATE_STRIDE=0 if gate is None else gate.stride(0), BLOCK_TAIL=next_power_of_2(taps - 1), **constants,
    )  # fmt: skip
    return out
