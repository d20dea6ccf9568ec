"""Causal prefill attention for sm_90, in Gluon, where a program's warps can have roles.

One group of four warps copies keys and values from their pages. Two more each take 64 rows of queries, and run the
softmax of one tile of keys while the tensor cores work on the next. It never splits a request's keys.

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

_ROWS = gl.constexpr(64)
_meet = getattr(gl, "barrier", None) or gl.thread_barrier  # Triton 3.7 renamed it


@gluon.constexpr_function
def _by_rows(dim: int) -> Any:
    """16 bytes a thread."""
    return gl.BlockedLayout([1, 8], [256 // dim, dim // 8], [4, 1], [1, 0])


@gluon.jit
def _fill(ring: gl.tuple, turn: gl.tensor, sources: gl.tensor, mask: gl.tensor) -> None:
    """A ring is (tiles, full, empty): for each stage, its buffer and two barriers."""
    tiles, full, empty = ring
    stage = turn % tiles.shape[0]
    mbarrier.wait(empty.index(stage), (turn // tiles.shape[0] & 1) ^ 1)
    async_copy.async_copy_global_to_shared(tiles.index(stage), sources, mask, cache_modifier=".cg")
    async_copy.mbarrier_arrive(full.index(stage), increment_count=False)


@gluon.jit
def _take(ring: gl.tuple, turn: gl.tensor) -> Any:
    tiles, full, _ = ring
    mbarrier.wait(full.index(turn % tiles.shape[0]), turn // tiles.shape[0] & 1)
    return tiles.index(turn % tiles.shape[0])


@gluon.jit
def _give_back(ring: gl.tuple, turn: gl.tensor) -> None:
    _meet()
    mbarrier.arrive(ring[2].index(turn % ring[0].shape[0]))


@gluon.jit
def _copy_tiles(
    k_ring: gl.tuple, v_ring: gl.tuple, k_head: gl.tensor, v_head: gl.tensor, pages: gl.tensor, num_keys: gl.tensor,
    num_tiles: gl.tensor, SLOT_STRIDE: gl.constexpr, PAGE_SIZE: gl.constexpr,
) -> None:  # fmt: skip
    """From the last tile to the first. Slots past the request may hold NaN, and arrive as zeros."""
    BLOCK_N: gl.constexpr = k_ring[0].shape[1]
    DIM: gl.constexpr = k_ring[0].shape[2]
    lanes = gl.arange(0, BLOCK_N, gl.SliceLayout(1, _by_rows(DIM)))
    columns = gl.arange(0, DIM, gl.SliceLayout(0, _by_rows(DIM)))[None, :]
    for turn in range(num_tiles):
        first = (num_tiles - 1 - turn) * BLOCK_N
        held = lanes < num_keys - first
        if BLOCK_N % PAGE_SIZE == 0:  # the same with constant offsets
            entries, places = pages + first // PAGE_SIZE + lanes // PAGE_SIZE, lanes % PAGE_SIZE
        else:
            entries, places = pages + (first + lanes) // PAGE_SIZE, (first + lanes) % PAGE_SIZE
        slots = gl.load(entries, mask=held, other=0) * PAGE_SIZE + places
        offsets = slots.to(gl.int64)[:, None] * SLOT_STRIDE + columns
        _fill(k_ring, turn, k_head + offsets, held[:, None])
        _fill(v_ring, turn, v_head + offsets, held[:, None])
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _weigh(scores: gl.tensor, peak: gl.tensor, mass: gl.tensor, scale: gl.tensor, last_seen: gl.tensor) -> Any:
    """A step of the online softmax, in base 2. `last_seen` counts from the tile's first key, or is None."""
    if last_seen is not None:
        keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        # Only bits 1 and 2 of a key differ between threads, so the rest are constants that need no registers.
        scores = gl.where((keys & ~6) <= gl.maximum(last_seen, -1)[:, None] - (keys & 6), scores, float("-inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights, decay = gl.exp2(scores * scale - new_peak[:, None]), gl.exp2(peak - new_peak)
    return weights, decay, new_peak, mass * decay + gl.sum(weights, 1)


@gluon.jit
def _advance(
    state: gl.tuple, queries: gl.shared_memory_descriptor, k_ring: gl.tuple, v_ring: gl.tuple, turn: gl.tensor,
    scale: gl.tensor, last_seen: gl.tensor,
) -> Any:  # fmt: skip
    """Score this turn's keys, and add up the values of the turn before."""
    acc, weights, peak, mass = state
    SCORES: gl.constexpr = peak.type.layout.parent
    blank = gl.zeros(weights.shape, gl.float32, SCORES)
    scores = warpgroup_mma(queries, _take(k_ring, turn).permute((1, 0)), blank, use_acc=False, is_async=True)
    acc = warpgroup_mma(weights, _take(v_ring, turn - 1), acc, is_async=True)
    scores = warpgroup_mma_wait(1, deps=[scores])
    _give_back(k_ring, turn)
    fresh, decay, peak, mass = _weigh(scores, peak, mass, scale, last_seen)
    _take(v_ring, turn - 1)  # only for its branch, above which the assembler cannot hoist the next wait
    acc, weights, fresh = warpgroup_mma_wait(0, deps=[acc, weights, fresh])
    _give_back(v_ring, turn - 1)
    acc *= gl.convert_layout(decay, gl.SliceLayout(1, acc.type.layout))[:, None]
    return acc, gl.convert_layout(fresh.to(weights.dtype), weights.type.layout), peak, mass


@gluon.jit
def _own_rows(FIRST: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Hidden from the compiler, which would work out all that follows from them at the start, and spill it."""
    lanes = gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))
    return FIRST + gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [lanes], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _places(count: gl.tensor, FIRST: gl.constexpr, GROUP: gl.constexpr, HEADS: gl.constexpr, DIM: gl.constexpr) -> Any:
    """The rows' offsets in the queries and in the output, and which of them exist."""
    lanes, columns = _own_rows(FIRST, _by_rows(DIM))[:, None], gl.arange(0, DIM, gl.SliceLayout(0, _by_rows(DIM)))
    return (lanes // GROUP * HEADS + lanes % GROUP) * DIM + columns[None, :], lanes < count * GROUP


@gluon.jit
def _attend_rows(
    k_ring: gl.tuple, v_ring: gl.tuple, queries: gl.shared_memory_descriptor, q: gl.tensor, out: gl.tensor,
    position: gl.tensor, count: gl.tensor, num_tiles: gl.tensor, scale: gl.tensor,
    FIRST: gl.constexpr, GROUP: gl.constexpr, HEADS: gl.constexpr,
) -> None:  # fmt: skip
    BLOCK_N: gl.constexpr = k_ring[0].shape[1]
    DIM: gl.constexpr = k_ring[0].shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    offsets, live = _places(count, FIRST, GROUP, HEADS, DIM)
    queries.store(gl.load(q + offsets, mask=live, other=0.0))
    fence_async_shared()
    _meet()

    last_seen = position + _own_rows(FIRST, SCORES) // GROUP - (num_tiles - 1) * BLOCK_N
    # A finite start keeps a row that sees no key of a tile free of NaN.
    peak = gl.full([_ROWS], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
    blank = gl.zeros([_ROWS, BLOCK_N], gl.float32, SCORES)
    scores = warpgroup_mma(queries, _take(k_ring, 0).permute((1, 0)), blank, use_acc=False)
    _give_back(k_ring, 0)
    weights, _, peak, mass = _weigh(scores, peak, gl.zeros_like(peak), scale, last_seen)
    weights = gl.convert_layout(weights.to(queries.dtype), gl.DotOperandLayout(0, SUMS, 2))
    state = gl.zeros([_ROWS, DIM], gl.float32, SUMS), weights, peak, mass
    masked = gl.maximum(num_tiles - gl.maximum(position + 1, 0) // BLOCK_N, 1)
    for turn in range(1, masked):
        last_seen += BLOCK_N
        state = _advance(state, queries, k_ring, v_ring, turn, scale, last_seen)
    for turn in range(masked, num_tiles):
        state = _advance(state, queries, k_ring, v_ring, turn, scale, None)
    acc, weights, peak, mass = state
    acc = warpgroup_mma(weights, _take(v_ring, num_tiles - 1), acc)

    acc *= gl.convert_layout(1.0 / gl.where(mass == 0, 1.0, mass), gl.SliceLayout(1, SUMS))[:, None]
    _meet()
    queries.store(acc.to(queries.dtype))
    _meet()
    offsets, live = _places(count, FIRST, GROUP, HEADS, DIM)
    gl.store(out + offsets, queries.load(_by_rows(DIM)), mask=live)


@gluon.jit
def _ring(DTYPE: gl.constexpr, STAGES: gl.constexpr, BLOCK_N: gl.constexpr, DIM: gl.constexpr) -> Any:
    tiles = gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK_N, DIM], gl.NVMMASharedLayout(128, 16))
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 128)  # every copying thread
        mbarrier.init(empty.index(stage), 2)
    return tiles, full, empty


@gluon.jit(do_not_specialize=("num_tokens", "num_requests"))
def _attend_in_roles(
    q: gl.tensor, k_cache: gl.tensor, v_cache: gl.tensor, page_ids: gl.tensor, rows: gl.tensor,
    query_starts: gl.tensor, seq_lens: gl.tensor, out: gl.tensor,
    scale: gl.tensor, num_tokens: gl.tensor, num_requests: gl.tensor, pages_stride: gl.tensor,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr, PAGE_SIZE: gl.constexpr,
    BLOCK_N: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    # Blocks of queries are found as in attention_triton.py.
    TOKENS: gl.constexpr = 2 * _ROWS // GROUP
    kv_head, block = gl.program_id(0) % KV_HEADS, (gl.num_programs(0) - 1 - gl.program_id(0)) // KV_HEADS
    request = -1
    for base in range(0, num_requests + 1, 512):
        others = base + gl.arange(0, 512, gl.BlockedLayout([1], [32], [4], [0]))
        starts = gl.load(query_starts + others, mask=others <= num_requests, other=0)
        request += gl.sum(((others <= num_requests) & (starts // TOKENS + others <= block)).to(gl.int32), 0)
    is_real = request < num_requests
    begin = gl.load(query_starts + request)
    end = gl.where(is_real, gl.load(query_starts + request + 1, mask=is_real, other=0), num_tokens)
    seq_len = gl.load(seq_lens + request, mask=is_real, other=0)
    pages = page_ids + gl.load(rows + request, mask=is_real, other=0) * pages_stride
    start = begin + (block - begin // TOKENS - request) * TOKENS
    if start >= end:
        return
    count, position = gl.minimum(end - start, TOKENS), seq_len - (end - start)
    num_keys = gl.maximum(position + count, 0)
    num_tiles = gl.maximum(gl.cdiv(num_keys, BLOCK_N), 1)

    DTYPE: gl.constexpr = q.dtype.element_ty
    k_ring, v_ring = _ring(DTYPE, STAGES, BLOCK_N, DIM), _ring(DTYPE, STAGES, BLOCK_N, DIM)
    upper = gl.allocate_shared_memory(DTYPE, [_ROWS, DIM], gl.NVMMASharedLayout(128, 16))
    lower = gl.allocate_shared_memory(DTYPE, [_ROWS, DIM], gl.NVMMASharedLayout(128, 16))
    first = (start.to(gl.int64) * KV_HEADS + kv_head) * GROUP * DIM
    HEADS: gl.constexpr = KV_HEADS * GROUP
    SLOT_STRIDE: gl.constexpr = KV_HEADS * DIM
    TOP: gl.constexpr = 0
    q, out, k_head, v_head = q + first, out + first, k_cache + kv_head * DIM, v_cache + kv_head * DIM
    gl.warp_specialize(
        [
            (_attend_rows, (k_ring, v_ring, upper, q, out, position, count, num_tiles, scale, TOP, GROUP, HEADS)),
            (_attend_rows, (k_ring, v_ring, lower, q, out, position, count, num_tiles, scale, _ROWS, GROUP, HEADS)),
            (_copy_tiles, (k_ring, v_ring, k_head, v_head, pages, num_keys, num_tiles, SLOT_STRIDE, PAGE_SIZE)),
        ],
        [4, 4],  # the warps of the second and third,
        [208, 88],  # and a thread's registers there
    )


def _unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return "Gluon needs a GPU"
    return "it needs float16 or bfloat16" if dtype == torch.float32 else None


def _serves(target: Target, key: Key) -> bool:
    plain = re.fullmatch(r"b?float16 (\d+)/(\d+)x(?:64|128) page=\d+ ragged", key.family)
    return target.capability == 90 and plain is not None and int(plain[1]) // int(plain[2]) <= _ROWS.value


_SPACE = Space(BLOCK_N=(128, 64), STAGES=(2, 3))


@attention.implementation("hopper", space=_SPACE, unsupported=_unsupported, serves=_serves)
def launch_in_roles(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, uniform: bool, scale: float, config: Config, tree: None = None,
) -> Tensor:  # fmt: skip
    """It serves no key with a tree, and takes the keyword only so that engines with drafts keep it for prompts."""
    (tokens, heads, dim), (page_size, kv_heads), out = q.shape, k_cache.shape[1:3], torch.empty_like(q)
    blocks = tokens // (2 * _ROWS.value // (heads // kv_heads)) + len(rows) + 1
    launch(
        _attend_in_roles, (blocks * kv_heads,), q, k_cache, v_cache, page_ids, rows, query_starts, seq_lens, out,
        scale * math.log2(math.e), tokens, len(rows), page_ids.stride(0),
        KV_HEADS=kv_heads, GROUP=heads // kv_heads, DIM=dim, PAGE_SIZE=page_size, num_warps=4, maxnreg=168, **config,
    )  # fmt: skip
    return out
