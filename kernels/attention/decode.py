"""Decode attention in Triton, with the keys shared out evenly between programs whatever the requests' lengths.

The key tiles of all requests form one line, which is cut into equal shares, as stream-K cuts a matrix product. A
*worker* takes one share, with a program for each KV head. So it may finish several short requests, or do a part of a
long one. Each program finds its share from the lengths on the device, and the grid does not depend on them.

    tiles      0 0 0 | 1 1 1 1 1 1 1 1 1 1 | 2 | 3 3
    workers    a a a   a b b b b c c c c d   d   d d

A request that lies within one share goes straight to the output. Any other leaves a part with each of its workers, and
a second kernel merges the parts by their log-sum-exp. A short window bounds every request's work, so there each
request is a share and nothing is merged. The softmax runs in base 2.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.attention.fp8_cache import as_bytes, as_pairs, narrow_queries, widen, widen_pairs
from tritium.kernels.layers.activation import tanh
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config

_LOG2_E = tl.constexpr(math.log2(math.e))
_WARP_SIZE = 32
_SHORT_WINDOW = 256  # keys that one program reads in less time than a merge would add
_MERGED_VALUES = 4096  # that a program of the merge reads at a time


@jit()
def _chunk_start(seq_len: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """Return the first position of the chunk that a request's last token is in."""
    return tl.maximum(seq_len - 1, 0) // WINDOW * WINDOW


@jit()
def _count_tiles(seq_len: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Return a request's number of tiles. A padding request has one, so that some worker writes its zeros."""
    if CHUNKED:
        num_keys = seq_len - _chunk_start(seq_len, WINDOW)
    else:
        num_keys = tl.minimum(seq_len, WINDOW) if WINDOW else seq_len
    return (tl.maximum(num_keys, 1) + BLOCK_N - 1) // BLOCK_N


@jit()
def _line_up_tiles(
    seq_lens: tl.tensor, num_requests: tl.tensor, num_workers: tl.tensor,
    WINDOW: tl.constexpr, CHUNKED: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr,
) -> Any:  # fmt: skip
    """Return each request's number of tiles [BLOCK_R], their sum, and the number of tiles in a share."""
    requests = tl.arange(0, BLOCK_R)
    lens = tl.load(seq_lens + requests, mask=requests < num_requests, other=0)
    tile_counts = tl.where(requests < num_requests, _count_tiles(lens, WINDOW, CHUNKED, BLOCK_N), 0)
    total_tiles = tl.sum(tile_counts, 0)
    return tile_counts, total_tiles, (total_tiles + num_workers - 1) // num_workers


@jit()
def _attend_keys(
    queries: tl.tensor, k_head: tl.tensor, v_head: tl.tensor, page_table: tl.tensor, first_key: tl.tensor,
    end_key: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, scale: tl.tensor, cap_scale: tl.tensor,
    bias_rows: tl.tensor, position: tl.tensor, DISTANCES: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr,
) -> Any:  # fmt: skip
    """Run the online softmax of queries [BLOCK_M, BLOCK_D] over keys [first_key, end_key) of one request and KV head.

    Return the unnormalised output, `row_max` and `row_sum`. `bias_rows` points to each row's bias by the distance from
    `position`. The values of an FP8 cache come as pairs, and a product is made for each half of the pairs.
    """
    FP8: tl.constexpr = k_head.dtype.element_ty == tl.uint8
    PACKED: tl.constexpr = 2 if FP8 else 1
    offs_k = tl.arange(0, BLOCK_D)[None, :]
    offs_v = tl.arange(0, BLOCK_D // PACKED)[None, :]
    acc = tl.zeros([BLOCK_M, BLOCK_D // PACKED], tl.float32)
    odd_acc = acc
    if FP8:
        queries, query_scales = narrow_queries(queries)
    for base in range(first_key, end_key, BLOCK_N):
        # Slots past the request or before its window may hold anything, NaN included, so they are never loaded.
        offs_n = base + tl.arange(0, BLOCK_N)
        key_mask = offs_n < end_key
        unsigned_n = offs_n.to(tl.uint32)  # which divides by a shift
        pages = tl.load(page_table + unsigned_n // PAGE_SIZE, mask=key_mask, other=0)
        slots = (pages * PAGE_SIZE + (unsigned_n % PAGE_SIZE).to(tl.int32)).to(tl.int64)[:, None]
        k_ptrs = k_head + slots * (KV_HEADS * DIM) + offs_k
        v_ptrs = v_head + slots * (KV_HEADS * DIM // PACKED) + offs_v
        k = tl.load(k_ptrs, mask=key_mask[:, None] & (offs_k < DIM), other=0)
        v = tl.load(v_ptrs, mask=key_mask[:, None] & (offs_v < DIM // PACKED), other=0)

        scores = tl.dot(queries, tl.trans(widen(k, queries.dtype)), input_precision="ieee")
        if FP8:
            scores *= query_scales[:, None]
        if cap_scale is not None:
            scores = tanh(scores * cap_scale)
        scores *= scale
        if bias_rows is not None:
            distances = tl.minimum(tl.maximum(position - offs_n, 0), DISTANCES - 1)
            scores += tl.load(bias_rows[:, None] + distances[None, :]).to(tl.float32) * _LOG2_E
        scores = tl.where(key_mask[None, :], scores, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        row_max = new_max
        weights = probs.to(queries.dtype)
        if FP8:
            v, odd_v = widen_pairs(v, queries.dtype)
            odd_acc = tl.dot(weights, odd_v, odd_acc * rescale[:, None], input_precision="ieee")
        acc = tl.dot(weights, v, acc * rescale[:, None], input_precision="ieee")
    if FP8:
        acc = tl.reshape(tl.join(acc, odd_acc), [BLOCK_M, BLOCK_D])
    return acc, row_max, row_sum


@jit("num_requests", "num_workers")
def _decode(
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, page_ids: tl.tensor, rows: tl.tensor, seq_lens: tl.tensor,
    out: tl.tensor, parts: tl.tensor, lse: tl.tensor, scale: tl.tensor, num_requests: tl.tensor, num_workers: tl.tensor,
    pages_stride: tl.tensor, cap_scale: tl.tensor, sinks: tl.tensor, bias: tl.tensor, CHUNKED: tl.constexpr,
    DISTANCES: tl.constexpr, WINDOW: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program attends over one worker's share of the tiles, for one KV head. The grid is (KV_HEADS, workers).

    parts [workers, 2, heads, DIM] and lse [workers, 2, heads] get the requests that cross an end of the share: at index
    0 the one that began before it, and at index 1 the one that begins in it. Without them, a share is one request.
    """
    kv_head = tl.program_id(0)
    worker = tl.program_id(1)
    if parts is None:
        first_request = worker
        last_request = worker
        request_start = 0
        share_start = 0
        share_end = (WINDOW + BLOCK_N - 1) // BLOCK_N
    else:
        tile_counts, total_tiles, share = _line_up_tiles(
            seq_lens, num_requests, num_workers, WINDOW, CHUNKED, BLOCK_N, BLOCK_R
        )
        share_start = worker * share
        if share_start >= total_tiles:
            return
        share_end = tl.minimum(share_start + share, total_tiles)
        request_ends = tl.cumsum(tile_counts, 0)
        first_request = tl.sum((request_ends <= share_start).to(tl.int32), 0)
        last_request = tl.sum((request_ends < share_end).to(tl.int32), 0)
        request_start = tl.sum(tl.where(request_ends <= share_start, tile_counts, 0), 0)

    offs_m = tl.arange(0, BLOCK_M)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    heads = kv_head * GROUP + offs_m % GROUP
    mask = (offs_m < GROUP)[:, None] & (offs_d < DIM)
    head_offsets = heads[:, None] * DIM + offs_d
    k_head = k_cache + kv_head * DIM
    v_head = v_cache + kv_head * (DIM // 2 if k_cache.dtype.element_ty == tl.uint8 else DIM)
    bias_rows = None if bias is None else bias + heads * DISTANCES
    for request in range(first_request, last_request + 1):
        token_offset = tl.cast(request, tl.int64) * (KV_HEADS * GROUP * DIM)
        seq_len = tl.load(seq_lens + request)
        page_table = page_ids + tl.load(rows + request) * pages_stride
        queries = tl.load(q + token_offset + head_offsets, mask=mask, other=0.0)

        request_end = request_start + _count_tiles(seq_len, WINDOW, CHUNKED, BLOCK_N)
        begins_here = request_start >= share_start
        window_start = tl.maximum(seq_len - WINDOW, 0) if WINDOW else 0
        if CHUNKED:
            window_start = _chunk_start(seq_len, WINDOW)
        first_key = window_start + tl.maximum(share_start - request_start, 0) * BLOCK_N
        end_key = tl.minimum(window_start + (tl.minimum(share_end, request_end) - request_start) * BLOCK_N, seq_len)

        row_max = tl.full([BLOCK_M], -1e30, tl.float32)
        row_sum = tl.zeros([BLOCK_M], tl.float32)
        if sinks is not None:  # the sink counts in a request's first part
            sink = tl.load(sinks + heads).to(tl.float32) * _LOG2_E
            row_max = tl.where(begins_here, tl.maximum(sink, row_max), row_max)
            row_sum = tl.where(begins_here, 1.0, row_sum)
        acc, row_max, row_sum = _attend_keys(
            queries, k_head, v_head, page_table, first_key, end_key, row_max, row_sum, scale, cap_scale,
            bias_rows, seq_len - 1, DISTANCES, KV_HEADS, DIM, PAGE_SIZE, BLOCK_M, BLOCK_D, BLOCK_N,
        )  # fmt: skip

        acc *= (1.0 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
        if begins_here & (request_end <= share_end):
            tl.store(out + token_offset + head_offsets, acc.to(out.dtype.element_ty), mask=mask)
        elif parts is not None:
            part_row = (2 * worker + tl.where(begins_here, 1, 0)) * (KV_HEADS * GROUP)
            tl.store(parts + part_row * DIM + head_offsets, acc, mask=mask)
            tl.store(lse + part_row + heads, row_max + tl.log2(row_sum), mask=offs_m < GROUP)
        request_start = request_end


@jit("num_requests", "num_workers")
def _merge_shares(
    parts: tl.tensor, lse: tl.tensor, seq_lens: tl.tensor, out: tl.tensor, num_requests: tl.tensor,
    num_workers: tl.tensor, BY_WORKER: tl.constexpr, WINDOW: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr, CHUNKED: tl.constexpr,
) -> None:  # fmt: skip
    """One program merges the parts of one head of one request, BLOCK_P at a time, if the request has any.

    The grid's first axis counts requests. With BY_WORKER it counts workers: at most one cut request begins in a share.
    """
    tile_counts, _, share = _line_up_tiles(seq_lens, num_requests, num_workers, WINDOW, CHUNKED, BLOCK_N, BLOCK_R)
    requests = tl.arange(0, BLOCK_R)
    request = tl.program_id(0)
    if BY_WORKER:
        share_end = (tl.program_id(0) + 1) * share
        request = tl.sum((tl.cumsum(tile_counts, 0) <= share_end).to(tl.int32), 0)
    first_worker = tl.sum(tl.where(requests < request, tile_counts, 0), 0) // share
    last_worker = (tl.sum(tl.where(requests <= request, tile_counts, 0), 0) - 1) // share
    is_cut = last_worker > first_worker
    if BY_WORKER:
        is_cut = is_cut & (first_worker == tl.program_id(0))
    if not is_cut:
        return

    head = tl.program_id(1)
    offs_d = tl.arange(0, BLOCK_D)
    acc = tl.zeros([BLOCK_D], tl.float32)
    row_max = -1e30
    row_sum = 0.0
    for base in range(first_worker, last_worker + 1, BLOCK_P):
        workers = base + tl.arange(0, BLOCK_P)
        has_part = workers <= last_worker
        part_rows = (2 * workers + (workers == first_worker).to(tl.int32)) * HEADS + head
        mask = has_part[:, None] & (offs_d < DIM)[None, :]
        values = tl.load(parts + part_rows[:, None] * DIM + offs_d[None, :], mask=mask, other=0.0)
        part_lse = tl.load(lse + part_rows, mask=has_part, other=float("-inf"))
        new_max = tl.maximum(row_max, tl.max(part_lse, 0))
        weights = tl.exp2(part_lse - new_max)
        rescale = tl.exp2(row_max - new_max)
        acc = acc * rescale + tl.sum(values * weights[:, None], 0)
        row_sum = row_sum * rescale + tl.sum(weights, 0)
        row_max = new_max
    out_row = request.to(tl.int64) * HEADS + head
    tl.store(out + out_row * DIM + offs_d, (acc / row_sum).to(out.dtype.element_ty), mask=offs_d < DIM)


def launch_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, seq_lens: Tensor, scale: float,
    config: Config, window: int, soft_cap: float, sinks: Tensor | None, bias: Tensor | None, fp8: bool, chunked: bool,
) -> Tensor:  # fmt: skip
    """Run `attention` for a step with one token a request, on about `config["programs"]` programs."""
    num_requests, heads, head_dim = q.shape
    page_size, kv_heads = k_cache.shape[1:3]
    constants = dict(config)
    programs = constants.pop("programs")
    block_d = max(next_power_of_2(head_dim), 32 if fp8 else 16)
    if fp8:
        k_cache = as_bytes(k_cache)
        v_cache = as_pairs(v_cache)

    # Sizes follow the tuning key's number of requests, not the step's, so that all steps of a key run one variant.
    max_requests = next_power_of_2(num_requests)
    out = torch.empty_like(q)
    if 0 < window <= _SHORT_WINDOW:
        num_workers = num_requests
        block_r = 0
        lse = parts = None
    else:
        max_tiles = max_requests * cdiv(window or page_ids.shape[1] * page_size, config["BLOCK_N"])
        num_workers = max(min(programs // kv_heads, max_tiles), 1)
        # Each size is a build, so there are few. Lengths that fit in one warp are summed without barriers.
        block_r = _WARP_SIZE if max_requests <= _WARP_SIZE else max(max_requests, 256)
        lse = q.new_empty(num_workers, 2, heads, dtype=torch.float32)
        parts = lse.new_empty(num_workers, 2, heads, head_dim)

    # With a soft cap, `scale` applies inside the tanh, and the cap takes its place outside.
    cap_scale = scale / soft_cap if soft_cap else None
    log2_scale = (soft_cap or scale) * math.log2(math.e)
    launch(
        _decode, (kv_heads, num_workers), q, k_cache, v_cache, page_ids, rows, seq_lens, out, parts, lse,
        log2_scale, num_requests, num_workers, page_ids.stride(0), cap_scale, sinks, bias,
        DISTANCES=0 if bias is None else bias.shape[1], WINDOW=window, KV_HEADS=kv_heads, GROUP=heads // kv_heads,
        DIM=head_dim, PAGE_SIZE=page_size, BLOCK_R=block_r, BLOCK_D=block_d, CHUNKED=chunked, **constants,
    )  # fmt: skip
    if parts is None:
        return out

    by_worker = max_requests > num_workers
    block_p = min(max(_MERGED_VALUES // block_d, 1), _WARP_SIZE)
    grid = (num_workers if by_worker else num_requests, heads)
    launch(
        _merge_shares, grid, parts, lse, seq_lens, out, num_requests, num_workers,
        BY_WORKER=by_worker, WINDOW=window, CHUNKED=chunked, HEADS=heads, DIM=head_dim,
        BLOCK_R=block_r, BLOCK_N=config["BLOCK_N"], BLOCK_P=block_p, BLOCK_D=block_d, num_warps=1,
    )  # fmt: skip
    return out
