"""Latent attention in decode for sm_90 with warp specialisation, at DeepSeek's sizes. It is written in Gluon.

A program attends for 64 heads of one request, and has four warp groups:

    the producer copies tiles of entries from their pages into shared memory;
    the scorer multiplies the queries by a tile, runs the softmax, and leaves the probabilities in shared memory;
    two accumulators each multiply those by one half of the tile's values.

So no product is computed twice, the queries are read once for each tile, and the accumulators work on one tile while
the scorer works on the next. A `step` counts the tiles of a program. Its splits are those of splits.py.

Triton's interpreter cannot run Gluon, so tests/support/gluon.py stands in for it.
"""

import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tritium.kernels.mla.op import empty_outputs, latent_attention
from tritium.kernels.mla.splits import Splits, find_split, merge_parts
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Key, Space
from tritium.kernels.runtime.target import Target

_ROWS = gl.constexpr(64)  # the heads of a program
_HALF = gl.constexpr(256)  # the columns of an accumulator
_REST = gl.constexpr(64)  # the columns of an entry after its value
_VALUE = gl.constexpr(512)
_WIDTH = gl.constexpr(576)
_RESIDENT_ENTRIES = gl.constexpr(128)  # that fit in shared memory beside the queries
_LOG2_E = gl.constexpr(math.log2(math.e))
_sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier  # Triton 3.7 renamed it


class _Columns(NamedTuple):
    """Rows of queries or entries in shared memory, in three parts: the halves of the value, and the rest."""

    left: Any
    right: Any
    rest: Any


class _Ring(NamedTuple):
    """The barriers of a ring buffer, two for each stage."""

    full: Any
    empty: Any


class _Buffers(NamedTuple):
    """What the warp groups pass to each other."""

    entries: _Columns  # [stages, BLOCK_N, columns]
    entry_ring: _Ring
    probs: Any  # [stages, 64, BLOCK_N]
    factors: Any  # [stages, 64]: what to multiply an accumulator by before it adds the step's product
    prob_ring: _Ring


class _Span(NamedTuple):
    """The entries of a program's split."""

    first_tile: gl.tensor
    num_tiles: gl.tensor
    seq_len: gl.tensor


class _Destination(NamedTuple):
    """Where a program's 64 heads go: to the result if its request is whole, and else to a part."""

    is_whole: gl.tensor
    out: gl.tensor
    lse: gl.tensor
    part: gl.tensor
    part_lse: gl.tensor


@gluon.constexpr_function
def _copy_layout() -> Any:
    """Return the layout in which a warp copies one cache line from each of four rows."""
    return gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])


@gluon.jit
def _allocate_columns(DTYPE: gl.constexpr, STAGES: gl.constexpr, ROWS: gl.constexpr) -> Any:
    left = gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, _HALF], gl.NVMMASharedLayout(128, 16))
    right = gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, _HALF], gl.NVMMASharedLayout(128, 16))
    rest = gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, _REST], gl.NVMMASharedLayout(128, 16))
    return _Columns(left, right, rest)


@gluon.jit
def _allocate_ring(STAGES: gl.constexpr, FILLERS: gl.constexpr) -> Any:
    """Return a ring whose stage is full after FILLERS arrivals, and empty once both accumulators have released it."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), FILLERS)
        mbarrier.init(empty.index(stage), 2)
    return _Ring(full, empty)


@gluon.jit
def _wait_until_empty(ring: _Ring, step: gl.tensor) -> gl.tensor:
    """Wait until this step's stage may be filled, and return its index."""
    stage = step % ring.empty.shape[0]
    mbarrier.wait(ring.empty.index(stage), (step // ring.empty.shape[0] & 1) ^ 1)
    return stage


@gluon.jit
def _wait_until_full(ring: _Ring, step: gl.tensor) -> gl.tensor:
    """Wait until this step's stage has been filled, and return its index."""
    stage = step % ring.full.shape[0]
    mbarrier.wait(ring.full.index(stage), step // ring.full.shape[0] & 1)
    return stage


@gluon.jit
def _publish(ring: _Ring, stage: gl.tensor) -> None:
    """Mark a stage as full, once the tensor cores can see what all of this group's threads have stored."""
    fence_async_shared()
    _sync_threads()
    mbarrier.arrive(ring.full.index(stage))


@gluon.jit
def _copy_rows(columns: _Columns, stage: gl.tensor, row_ptrs: gl.tensor, mask: gl.tensor) -> None:
    """Start to copy the rows at row_ptrs [rows, 1] into a stage. Masked rows arrive as zeros."""
    half_ptrs = row_ptrs + gl.arange(0, _HALF, gl.SliceLayout(0, _copy_layout()))[None, :]
    rest_ptrs = row_ptrs + gl.arange(0, _REST, gl.SliceLayout(0, _copy_layout()))[None, :]
    async_copy.async_copy_global_to_shared(columns.left.index(stage), half_ptrs, mask, cache_modifier=".cg")
    async_copy.async_copy_global_to_shared(columns.right.index(stage), half_ptrs + _HALF, mask, cache_modifier=".cg")
    async_copy.async_copy_global_to_shared(columns.rest.index(stage), rest_ptrs + _VALUE, mask, cache_modifier=".cg")


@gluon.jit
def _producer(buffers: _Buffers, span: _Span, cache: gl.tensor, page_table: gl.tensor, PAGE_SIZE: gl.constexpr) -> None:
    """Copy the split's entries into the ring. Slots past the request may hold NaN, so they are never loaded."""
    BLOCK_N: gl.constexpr = buffers.entries.left.shape[1]
    offs_n = gl.arange(0, BLOCK_N, gl.SliceLayout(1, _copy_layout()))
    for step in range(span.num_tiles):
        entry_ids = (span.first_tile + step) * BLOCK_N + offs_n
        entry_mask = entry_ids < span.seq_len
        positions = entry_ids.to(gl.uint32)  # which divide by a shift
        pages = gl.load(page_table + positions // PAGE_SIZE, mask=entry_mask, other=0)
        slots = pages.to(gl.int64) * PAGE_SIZE + (positions % PAGE_SIZE).to(gl.int64)
        stage = _wait_until_empty(buffers.entry_ring, step)
        _copy_rows(buffers.entries, stage, cache + slots[:, None] * _WIDTH, entry_mask[:, None])
        async_copy.mbarrier_arrive(buffers.entry_ring.full.index(stage), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _score(queries: _Columns, entries: _Columns, stage: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return the products [64, BLOCK_N] of the queries and a stage's entries."""
    BLOCK_N: gl.constexpr = entries.left.shape[1]
    scores = gl.zeros([_ROWS, BLOCK_N], gl.float32, LAYOUT)
    left = entries.left.index(stage).permute((1, 0))
    right = entries.right.index(stage).permute((1, 0))
    rest = entries.rest.index(stage).permute((1, 0))
    scores = warpgroup_mma(queries.left.index(0), left, scores, use_acc=False, is_async=True)
    scores = warpgroup_mma(queries.right.index(0), right, scores, is_async=True)
    scores = warpgroup_mma(queries.rest.index(0), rest, scores, is_async=True)
    return warpgroup_mma_wait(0, deps=[scores])


@gluon.jit
def _scorer(
    buffers: _Buffers, span: _Span, destination: _Destination, queries: _Columns, q: gl.tensor, scale: gl.tensor
) -> None:
    """Run the online softmax in base 2. After the last tile, one more step passes on the factors that normalise."""
    BLOCK_N: gl.constexpr = buffers.entries.left.shape[1]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    q_rows = gl.arange(0, _ROWS, gl.SliceLayout(1, _copy_layout()))[:, None]
    _copy_rows(queries, 0, q + q_rows * _WIDTH, q_rows < _ROWS)
    async_copy.commit_group()
    async_copy.wait_group(0)
    _sync_threads()

    offs_n = gl.arange(0, BLOCK_N, gl.SliceLayout(0, LAYOUT))[None, :]
    row_max = gl.full([_ROWS], -1e30, gl.float32, gl.SliceLayout(1, LAYOUT))
    row_sum = gl.zeros_like(row_max)
    for step in range(span.num_tiles):
        entry_stage = _wait_until_full(buffers.entry_ring, step)
        fence_async_shared()
        scores = _score(queries, buffers.entries, entry_stage, LAYOUT) * scale
        num_visible = span.seq_len - (span.first_tile + step) * BLOCK_N
        if num_visible < BLOCK_N:
            scores = gl.where(offs_n < num_visible, scores, float("-inf"))
        new_max = gl.maximum(row_max, gl.max(scores, 1))
        probs = gl.exp2(scores - new_max[:, None])
        rescale = gl.exp2(row_max - new_max)

        stage = _wait_until_empty(buffers.prob_ring, step)
        buffers.probs.index(stage).store(probs.to(buffers.probs.dtype))
        buffers.factors.index(stage).store(rescale)
        _publish(buffers.prob_ring, stage)
        row_sum = row_sum * rescale + gl.sum(probs, 1)
        row_max = new_max

    last_stage = _wait_until_empty(buffers.prob_ring, span.num_tiles)
    buffers.factors.index(last_stage).store(1.0 / gl.where(row_sum == 0, 1.0, row_sum))
    _publish(buffers.prob_ring, last_stage)
    log2_sum = row_max + gl.log2(row_sum)
    offs_m = gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))
    if destination.is_whole:
        gl.store(destination.lse + offs_m, log2_sum / _LOG2_E)
    else:
        gl.store(destination.part_lse + offs_m, log2_sum)


@gluon.jit
def _accumulator(
    buffers: _Buffers, span: _Span, destination: _Destination, values: gl.shared_memory_descriptor,
    FIRST_COLUMN: gl.constexpr,
) -> None:  # fmt: skip
    """Add up one half of the output's columns. `values` is that half of the entries' ring."""
    # The assembler wants each instruction to fit in the 128 registers that a thread starts with.
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _HALF // 2, 16])
    acc = gl.zeros([_ROWS, _HALF], gl.float32, LAYOUT)
    for step in range(span.num_tiles):
        stage = _wait_until_full(buffers.prob_ring, step)
        entry_stage = _wait_until_full(buffers.entry_ring, step)
        acc *= buffers.factors.index(stage).load(gl.SliceLayout(1, LAYOUT))[:, None]
        acc = warpgroup_mma(buffers.probs.index(stage), values.index(entry_stage), acc)
        _sync_threads()
        mbarrier.arrive(buffers.entry_ring.empty.index(entry_stage))  # the scorer was done with it before this step
        mbarrier.arrive(buffers.prob_ring.empty.index(stage))

    last_stage = _wait_until_full(buffers.prob_ring, span.num_tiles)
    acc *= buffers.factors.index(last_stage).load(gl.SliceLayout(1, LAYOUT))[:, None]
    offs_m = gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    offs_v = gl.arange(0, _HALF, gl.SliceLayout(0, LAYOUT))[None, :]
    if destination.is_whole:
        gl.store(destination.out + FIRST_COLUMN + offs_m * _VALUE + offs_v, acc.to(values.dtype))
    else:
        gl.store(destination.part + FIRST_COLUMN + offs_m * _VALUE + offs_v, acc)


@gluon.jit(do_not_specialize=("num_requests", "num_workers"))
def _attend_to_latents(
    q: gl.tensor, cache: gl.tensor, page_ids: gl.tensor, rows: gl.tensor, seq_lens: gl.tensor,
    out: gl.tensor, lse: gl.tensor, parts: gl.tensor, part_lse: gl.tensor,
    scale: gl.tensor, num_requests: gl.tensor, num_workers: gl.tensor, pages_stride: gl.tensor,
    HEADS: gl.constexpr, PAGE_SIZE: gl.constexpr, BLOCK_REQUESTS: gl.constexpr, BLOCK_N: gl.constexpr,
) -> None:  # fmt: skip
    """One program attends for 64 heads over one split of one request. The grid is (blocks * groups of heads)."""
    block = gl.program_id(0) // (HEADS // _ROWS)
    first_head = gl.program_id(0) % (HEADS // _ROWS) * _ROWS
    requests = gl.arange(0, BLOCK_REQUESTS, gl.BlockedLayout([1], [32], [4], [0]))
    request, split, num_splits = find_split(block, requests, seq_lens, num_requests, num_workers, BLOCK_N)
    if request >= num_requests:
        return
    seq_len = gl.load(seq_lens + request)
    page_table = page_ids + gl.load(rows + request).to(gl.int64) * pages_stride
    request_tiles = gl.cdiv(seq_len, BLOCK_N)
    first_tile = split * request_tiles // num_splits
    span = _Span(first_tile, (split + 1) * request_tiles // num_splits - first_tile, seq_len)
    out_row = request.to(gl.int64) * HEADS + first_head
    part_row = block.to(gl.int64) * HEADS + first_head
    destination = _Destination(
        num_splits == 1, out + out_row * _VALUE, lse + out_row, parts + part_row * _VALUE, part_lse + part_row
    )

    DTYPE: gl.constexpr = q.dtype.element_ty
    STAGES: gl.constexpr = _RESIDENT_ENTRIES // BLOCK_N
    PROB_STAGES: gl.constexpr = STAGES // 2
    queries = _allocate_columns(DTYPE, 1, _ROWS)
    entries = _allocate_columns(DTYPE, STAGES, BLOCK_N)
    probs = gl.allocate_shared_memory(DTYPE, [PROB_STAGES, _ROWS, BLOCK_N], gl.NVMMASharedLayout(2 * BLOCK_N, 16))
    factors = gl.allocate_shared_memory(gl.float32, [PROB_STAGES, _ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    # Every thread of the producer arrives, and the scorer arrives once.
    buffers = _Buffers(entries, _allocate_ring(STAGES, 128), probs, factors, _allocate_ring(PROB_STAGES, 1))
    LEFT: gl.constexpr = 0
    gl.warp_specialize(
        [
            (_scorer, (buffers, span, destination, queries, q + out_row * _WIDTH, scale)),
            (_accumulator, (buffers, span, destination, entries.left, LEFT)),
            (_accumulator, (buffers, span, destination, entries.right, _HALF)),
            (_producer, (buffers, span, cache, page_table, PAGE_SIZE)),
        ],
        [4, 4, 4],  # the warps of the accumulators and of the producer
        [168, 168, 56],  # the registers of a thread in each of those
    )


def _unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return "Gluon needs a GPU"
    return "it needs float16 or bfloat16" if dtype == torch.float32 else None


def _serves(target: Target, key: Key) -> bool:
    """Return whether a key is plain decode on sm_90, with DeepSeek's sizes and whole groups of 64 heads."""
    match = re.fullmatch(r"b?float16 (?P<heads>\d+)x576/512 page=\d+ decode", key.family)
    return target.capability == 90 and match is not None and int(match["heads"]) % int(_ROWS.value) == 0


_SPACE = Space(programs=(132, 264), BLOCK_N=(64, 32))


@latent_attention.implementation("hopper", space=_SPACE, unsupported=_unsupported, serves=_serves)
def launch_warp_specialized(
    q: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool,
    scale: float, value_width: int, page_size: int, config: Config, tree: None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Run `latent_attention` with the warp-specialised kernel.

    It serves no step with a tree. It takes that keyword only so that an engine with draft tokens keeps it for decode.
    """
    num_requests, heads, _ = q.shape
    num_head_groups = heads // _ROWS.value
    splits = Splits.by_length(max(config["programs"] // num_head_groups, 2), num_requests)
    out, lse = empty_outputs(q, value_width)
    parts = splits.allocate_parts(out)
    grid = ((num_requests + splits.num_workers) * num_head_groups,)
    launch(
        _attend_to_latents, grid, q, cache, page_ids, rows, seq_lens, out, lse, *parts,
        scale * math.log2(math.e), num_requests, splits.num_workers, page_ids.stride(0),
        HEADS=heads, PAGE_SIZE=page_size, BLOCK_REQUESTS=splits.block_requests, BLOCK_N=config["BLOCK_N"],
        num_warps=4, maxnreg=128,
    )  # fmt: skip
    merge_parts(splits, parts, out, lse, seq_lens, config["BLOCK_N"])
    return out, lse
