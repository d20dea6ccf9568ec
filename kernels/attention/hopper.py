"""Causal prefill attention for sm_90 with warp specialisation, as in FlashAttention-3. It is written in Gluon.

A program has three warp groups. The producer copies tiles of keys and values from their pages into two ring buffers in
shared memory. Two consumers each take 64 rows of queries, and run the softmax of one tile of keys while the tensor
cores work on the next. Tiles are visited from the last to the first, and a request's keys are never split.

A ring buffer is a tuple (tiles, full, empty), which has a tile and two barriers for each stage. A `step` counts the
tiles that have gone through a ring. Other names are as in triton_kernels.py.

Triton's interpreter cannot run Gluon, so tests/support/gluon.py stands in for it.
"""

import math
import re
from typing import Any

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

from tritium.kernels.attention.op import attention
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Key, Space
from tritium.kernels.runtime.target import Target

_ROWS = gl.constexpr(64)  # of queries, for each consumer
_sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier  # Triton 3.7 renamed it


@gluon.constexpr_function
def _copy_layout(dim: int) -> Any:
    """Return the layout of a [rows, dim] tile in which each thread moves 16 consecutive bytes."""
    return gl.BlockedLayout([1, 8], [256 // dim, dim // 8], [4, 1], [1, 0])


@gluon.jit
def _allocate_ring(DTYPE: gl.constexpr, STAGES: gl.constexpr, BLOCK_N: gl.constexpr, DIM: gl.constexpr) -> Any:
    """Return a new ring buffer of STAGES tiles [BLOCK_N, DIM]."""
    tiles = gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK_N, DIM], gl.NVMMASharedLayout(128, 16))
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 128)  # every thread of the producer arrives
        mbarrier.init(empty.index(stage), 2)  # each consumer arrives once
    return tiles, full, empty


@gluon.jit
def _fill(ring: gl.tuple, step: gl.tensor, sources: gl.tensor, mask: gl.tensor) -> None:
    """Wait until this step's stage is empty, and start to copy a tile into it."""
    tiles, full, empty = ring
    stage = step % tiles.shape[0]
    mbarrier.wait(empty.index(stage), (step // tiles.shape[0] & 1) ^ 1)
    async_copy.async_copy_global_to_shared(tiles.index(stage), sources, mask, cache_modifier=".cg")
    async_copy.mbarrier_arrive(full.index(stage), increment_count=False)


@gluon.jit
def _acquire(ring: gl.tuple, step: gl.tensor) -> Any:
    """Wait until this step's tile has arrived, and return it."""
    tiles, full, _ = ring
    stage = step % tiles.shape[0]
    mbarrier.wait(full.index(stage), step // tiles.shape[0] & 1)
    return tiles.index(stage)


@gluon.jit
def _release(ring: gl.tuple, step: gl.tensor) -> None:
    """Tell the producer that all of this consumer's threads are done with this step's tile."""
    tiles, _, empty = ring
    _sync_threads()
    mbarrier.arrive(empty.index(step % tiles.shape[0]))


@gluon.jit
def _producer(
    k_ring: gl.tuple, v_ring: gl.tuple, k_head: gl.tensor, v_head: gl.tensor, page_table: gl.tensor,
    num_keys: gl.tensor, num_tiles: gl.tensor, SLOT_STRIDE: gl.constexpr, PAGE_SIZE: gl.constexpr,
) -> None:  # fmt: skip
    """Copy a request's keys and values into the rings. Slots past the request may hold NaN, and arrive as zeros."""
    BLOCK_N: gl.constexpr = k_ring[0].shape[1]
    DIM: gl.constexpr = k_ring[0].shape[2]
    offs_n = gl.arange(0, BLOCK_N, gl.SliceLayout(1, _copy_layout(DIM)))
    offs_d = gl.arange(0, DIM, gl.SliceLayout(0, _copy_layout(DIM)))[None, :]
    for step in range(num_tiles):
        first_key = (num_tiles - 1 - step) * BLOCK_N
        key_mask = offs_n < num_keys - first_key
        if BLOCK_N % PAGE_SIZE == 0:  # the same as below, with offsets that are constants
            page_ptrs = page_table + first_key // PAGE_SIZE + offs_n // PAGE_SIZE
            page_offsets = offs_n % PAGE_SIZE
        else:
            page_ptrs = page_table + (first_key + offs_n) // PAGE_SIZE
            page_offsets = (first_key + offs_n) % PAGE_SIZE
        slots = gl.load(page_ptrs, mask=key_mask, other=0) * PAGE_SIZE + page_offsets
        offsets = slots.to(gl.int64)[:, None] * SLOT_STRIDE + offs_d
        _fill(k_ring, step, k_head + offsets, key_mask[:, None])
        _fill(v_ring, step, v_head + offsets, key_mask[:, None])
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _softmax_step(
    scores: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, scale: gl.tensor, last_visible: gl.tensor
) -> Any:
    """Return a tile's `probs`, the factor that rescales earlier sums, and the new `row_max` and `row_sum`.

    `last_visible` counts from the tile's first key. It is None if every row sees the whole tile.
    """
    if last_visible is not None:
        offs_n = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        # Only bits 1 and 2 of a key's index differ between threads, so the rest are constants that need no registers.
        visible = (offs_n & ~6) <= gl.maximum(last_visible, -1)[:, None] - (offs_n & 6)
        scores = gl.where(visible, scores, float("-inf"))
    new_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
    probs = gl.exp2(scores * scale - new_max[:, None])
    rescale = gl.exp2(row_max - new_max)
    new_sum = row_sum * rescale + gl.sum(probs, 1)
    return probs, rescale, new_max, new_sum


@gluon.jit
def _advance(
    state: gl.tuple, queries: gl.shared_memory_descriptor, k_ring: gl.tuple, v_ring: gl.tuple, step: gl.tensor,
    scale: gl.tensor, last_visible: gl.tensor,
) -> Any:  # fmt: skip
    """Score this step's keys while the values of the step before are added up, and return the new state."""
    acc, probs, row_max, row_sum = state
    SCORES_LAYOUT: gl.constexpr = row_max.type.layout.parent
    zeros = gl.zeros(probs.shape, gl.float32, SCORES_LAYOUT)
    scores = warpgroup_mma(queries, _acquire(k_ring, step).permute((1, 0)), zeros, use_acc=False, is_async=True)
    acc = warpgroup_mma(probs, _acquire(v_ring, step - 1), acc, is_async=True)
    scores = warpgroup_mma_wait(1, deps=[scores])
    _release(k_ring, step)
    new_probs, rescale, row_max, row_sum = _softmax_step(scores, row_max, row_sum, scale, last_visible)
    _acquire(v_ring, step - 1)  # only for its branch, above which the assembler cannot hoist the next wait
    acc, probs, new_probs = warpgroup_mma_wait(0, deps=[acc, probs, new_probs])
    _release(v_ring, step - 1)
    acc *= gl.convert_layout(rescale, gl.SliceLayout(1, acc.type.layout))[:, None]
    new_probs = gl.convert_layout(new_probs.to(probs.dtype), probs.type.layout)
    return acc, new_probs, row_max, row_sum


@gluon.jit
def _row_indices(FIRST_ROW: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return the indices of a consumer's rows, through an instruction that hides them from the compiler.

    The compiler would otherwise work out all that follows from them at the start, and spill it.
    """
    offs_m = gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))
    return FIRST_ROW + gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [offs_m], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _query_offsets(
    num_queries: gl.tensor, FIRST_ROW: gl.constexpr, GROUP: gl.constexpr, HEADS: gl.constexpr, DIM: gl.constexpr
) -> Any:
    """Return the offsets of a consumer's rows in the queries and in the output, and a mask of the rows that exist."""
    offs_m = _row_indices(FIRST_ROW, _copy_layout(DIM))[:, None]
    offs_d = gl.arange(0, DIM, gl.SliceLayout(0, _copy_layout(DIM)))
    offsets = (offs_m // GROUP * HEADS + offs_m % GROUP) * DIM + offs_d[None, :]
    return offsets, offs_m < num_queries * GROUP


@gluon.jit
def _consumer(
    k_ring: gl.tuple, v_ring: gl.tuple, queries: gl.shared_memory_descriptor, q: gl.tensor, out: gl.tensor,
    first_position: gl.tensor, num_queries: gl.tensor, num_tiles: gl.tensor, scale: gl.tensor,
    FIRST_ROW: gl.constexpr, GROUP: gl.constexpr, HEADS: gl.constexpr,
) -> None:  # fmt: skip
    """Attend from the block's 64 rows from FIRST_ROW on. `queries` is shared memory for them, and for their output."""
    BLOCK_N: gl.constexpr = k_ring[0].shape[1]
    DIM: gl.constexpr = k_ring[0].shape[2]
    SCORES_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    ACC_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    offsets, row_mask = _query_offsets(num_queries, FIRST_ROW, GROUP, HEADS, DIM)
    queries.store(gl.load(q + offsets, mask=row_mask, other=0.0))
    fence_async_shared()
    _sync_threads()

    # The first step has only scores to compute.
    last_visible = first_position + _row_indices(FIRST_ROW, SCORES_LAYOUT) // GROUP - (num_tiles - 1) * BLOCK_N
    # A finite start keeps a row that sees no key of a tile free of NaN.
    row_max = gl.full([_ROWS], -1e30, gl.float32, gl.SliceLayout(1, SCORES_LAYOUT))
    zeros = gl.zeros([_ROWS, BLOCK_N], gl.float32, SCORES_LAYOUT)
    scores = warpgroup_mma(queries, _acquire(k_ring, 0).permute((1, 0)), zeros, use_acc=False)
    _release(k_ring, 0)
    probs, _, row_max, row_sum = _softmax_step(scores, row_max, gl.zeros_like(row_max), scale, last_visible)
    probs = gl.convert_layout(probs.to(queries.dtype), gl.DotOperandLayout(0, ACC_LAYOUT, 2))
    state = (gl.zeros([_ROWS, DIM], gl.float32, ACC_LAYOUT), probs, row_max, row_sum)

    num_masked_tiles = gl.maximum(num_tiles - gl.maximum(first_position + 1, 0) // BLOCK_N, 1)
    for step in range(1, num_masked_tiles):
        last_visible += BLOCK_N
        state = _advance(state, queries, k_ring, v_ring, step, scale, last_visible)
    for step in range(num_masked_tiles, num_tiles):
        state = _advance(state, queries, k_ring, v_ring, step, scale, None)

    # The last step's values are still to be added.
    acc, probs, row_max, row_sum = state
    acc = warpgroup_mma(probs, _acquire(v_ring, num_tiles - 1), acc)

    inverse_sum = 1.0 / gl.where(row_sum == 0, 1.0, row_sum)
    acc *= gl.convert_layout(inverse_sum, gl.SliceLayout(1, ACC_LAYOUT))[:, None]
    _sync_threads()
    queries.store(acc.to(queries.dtype))
    _sync_threads()
    offsets, row_mask = _query_offsets(num_queries, FIRST_ROW, GROUP, HEADS, DIM)
    gl.store(out + offsets, queries.load(_copy_layout(DIM)), mask=row_mask)


@gluon.jit(do_not_specialize=("num_tokens", "num_requests"))
def _attend_in_roles(
    q: gl.tensor, k_cache: gl.tensor, v_cache: gl.tensor, page_ids: gl.tensor, rows: gl.tensor,
    query_starts: gl.tensor, seq_lens: gl.tensor, out: gl.tensor,
    scale: gl.tensor, num_tokens: gl.tensor, num_requests: gl.tensor, pages_stride: gl.tensor,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr, PAGE_SIZE: gl.constexpr,
    BLOCK_N: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """One program attends from a block of 128 rows of one request's queries, for one KV head."""
    # Find the block's request, as `find_block` in triton_kernels.py does.
    TOKENS: gl.constexpr = 2 * _ROWS // GROUP
    kv_head = gl.program_id(0) % KV_HEADS
    block = (gl.num_programs(0) - 1 - gl.program_id(0)) // KV_HEADS
    request = -1
    for base in range(0, num_requests + 1, 512):
        candidates = base + gl.arange(0, 512, gl.BlockedLayout([1], [32], [4], [0]))
        starts = gl.load(query_starts + candidates, mask=candidates <= num_requests, other=0)
        has_begun = (candidates <= num_requests) & (starts // TOKENS + candidates <= block)
        request += gl.sum(has_begun.to(gl.int32), 0)
    is_real = request < num_requests
    query_start = gl.load(query_starts + request)
    query_end = gl.where(is_real, gl.load(query_starts + request + 1, mask=is_real, other=0), num_tokens)
    seq_len = gl.load(seq_lens + request, mask=is_real, other=0)
    page_table = page_ids + gl.load(rows + request, mask=is_real, other=0) * pages_stride
    first_token = query_start + (block - query_start // TOKENS - request) * TOKENS
    if first_token >= query_end:
        return
    num_queries = gl.minimum(query_end - first_token, TOKENS)
    position = seq_len - (query_end - first_token)  # of the first token
    num_keys = gl.maximum(position + num_queries, 0)
    num_tiles = gl.maximum(gl.cdiv(num_keys, BLOCK_N), 1)

    DTYPE: gl.constexpr = q.dtype.element_ty
    k_ring = _allocate_ring(DTYPE, STAGES, BLOCK_N, DIM)
    v_ring = _allocate_ring(DTYPE, STAGES, BLOCK_N, DIM)
    upper = gl.allocate_shared_memory(DTYPE, [_ROWS, DIM], gl.NVMMASharedLayout(128, 16))
    lower = gl.allocate_shared_memory(DTYPE, [_ROWS, DIM], gl.NVMMASharedLayout(128, 16))
    block_offset = (first_token.to(gl.int64) * KV_HEADS + kv_head) * GROUP * DIM
    HEADS: gl.constexpr = KV_HEADS * GROUP
    SLOT_STRIDE: gl.constexpr = KV_HEADS * DIM
    TOP: gl.constexpr = 0
    q = q + block_offset
    out = out + block_offset
    k_head = k_cache + kv_head * DIM
    v_head = v_cache + kv_head * DIM
    gl.warp_specialize(
        [
            (_consumer, (k_ring, v_ring, upper, q, out, position, num_queries, num_tiles, scale, TOP, GROUP, HEADS)),
            (_consumer, (k_ring, v_ring, lower, q, out, position, num_queries, num_tiles, scale, _ROWS, GROUP, HEADS)),
            (_producer, (k_ring, v_ring, k_head, v_head, page_table, num_keys, num_tiles, SLOT_STRIDE, PAGE_SIZE)),
        ],
        [4, 4],  # the warps of the second consumer and of the producer
        [208, 88],  # the registers of a thread in each of those
    )


def _unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return "Gluon needs a GPU"
    return "it needs float16 or bfloat16" if dtype == torch.float32 else None


def _serves(target: Target, key: Key) -> bool:
    """Return whether a key is plain ragged attention on sm_90, with a head size and a group size that fit."""
    match = re.fullmatch(r"b?float16 (?P<heads>\d+)/(?P<kv_heads>\d+)x(?:64|128) page=\d+ ragged", key.family)
    if target.capability != 90 or match is None:
        return False
    group_size = int(match["heads"]) // int(match["kv_heads"])
    return group_size <= int(_ROWS.value)


_SPACE = Space(BLOCK_N=(128, 64), STAGES=(2, 3))


@attention.implementation("hopper", space=_SPACE, unsupported=_unsupported, serves=_serves)
def launch_warp_specialized(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, uniform: bool, scale: float, config: Config, tree: None = None,
) -> Tensor:  # fmt: skip
    """Run `attention` with the warp-specialised kernel.

    It serves no step with a tree. It takes that keyword only so that an engine with draft tokens keeps it for prompts.
    """
    num_tokens, heads, head_dim = q.shape
    page_size, kv_heads = k_cache.shape[1:3]
    group_size = heads // kv_heads
    out = torch.empty_like(q)
    tokens_per_block = 2 * _ROWS.value // group_size
    num_blocks = num_tokens // tokens_per_block + len(rows) + 1
    grid = (num_blocks * kv_heads,)
    launch(
        _attend_in_roles, grid, q, k_cache, v_cache, page_ids, rows, query_starts, seq_lens, out,
        scale * math.log2(math.e), num_tokens, len(rows), page_ids.stride(0),
        KV_HEADS=kv_heads, GROUP=group_size, DIM=head_dim, PAGE_SIZE=page_size, num_warps=4, maxnreg=168, **config,
    )  # fmt: skip
    return out
