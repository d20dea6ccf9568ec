"""Paged attention in Triton: FlashAttention's online softmax, with flash-decoding's split keys.

A tile's rows pack the query heads that share a KV head, so keys and values are read once for all of them. The grid
depends on the step's shape alone, so it can be captured: a program finds its request from the device's offsets, and
surplus programs exit. When a step has too few tiles to fill the GPU, each request's keys are split between
programs, and a second kernel merges the parts by their log-sum-exp.

Decode steps run in decode.py, unless `programs` is 1: that forbids splits, and gives decode the same sums as prefill.

`row_max`, `row_sum` and `acc` are FlashAttention's m, l and unnormalised output. The softmax runs in base 2.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.attention.decode import launch_decode
from tritium.kernels.attention.fp8_cache import as_bytes, narrow_queries, widen
from tritium.kernels.attention.op import attention
from tritium.kernels.layers.activation import tanh
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Space
from tritium.kernels.runtime.target import Target

_MAX_SPLITS = 64
_LOG2_E = tl.constexpr(math.log2(math.e))
_MERGED_SPLITS = tl.constexpr(16)  # parts that the merge reads at a time
_SEARCHED_REQUESTS = tl.constexpr(256)  # offsets that a program compares at a time
_SEARCHED_PAGES = tl.constexpr(512)  # and page ids


@jit()
def _load_tile(
    head: tl.tensor, tiles: tl.tensor, head_column: tl.tensor, page_table: tl.tensor, tile: tl.tensor,
    key_mask: tl.tensor, SLOT_STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load one tile [WIDTH, BLOCK_D] of keys or values. `attend_tiles` describes the arguments."""
    first_key = tl.cast(tile * WIDTH, tl.uint32)  # which divides by a shift
    offs_n = tl.arange(0, WIDTH)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    if tiles is not None:
        first_slot = tl.load(page_table + first_key // PAGE_SIZE) * PAGE_SIZE + (first_key % PAGE_SIZE).to(tl.int32)
        values = tiles.load([first_slot, head_column])
    else:
        if WIDTH % PAGE_SIZE == 0:  # the places within pages are the same in every tile, and leave the loop
            page_ptrs = page_table + tile * (WIDTH // PAGE_SIZE) + offs_n // PAGE_SIZE
            in_page = offs_n % PAGE_SIZE
        else:
            page_ptrs = page_table + (first_key + offs_n) // PAGE_SIZE
            in_page = ((first_key + offs_n) % PAGE_SIZE).to(tl.int32)
        pages = tl.load(page_ptrs) if key_mask is None else tl.load(page_ptrs, mask=key_mask, other=0)
        ptrs = head + (in_page[:, None] * SLOT_STRIDE + offs_d)
        ptrs += pages.to(tl.int64)[:, None] * (PAGE_SIZE * SLOT_STRIDE)
        if key_mask is not None:
            # Slots past the request or before its window may hold anything, NaN included, so they are never loaded.
            values = tl.load(ptrs, mask=key_mask[:, None] & (offs_d < DIM), other=0.0)
        elif DIM != BLOCK_D:
            values = tl.load(ptrs, mask=offs_d < DIM, other=0.0)
        else:
            values = tl.load(ptrs)
    return values


@jit()
def _add_values(acc: tl.tensor, rescale: tl.tensor, probs: tl.tensor, v: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return `acc`, rescaled to a tile's new row maxima, plus that tile's weighted values."""
    return tl.dot(probs.to(dtype), widen(v, dtype), acc * rescale[:, None], input_precision="ieee")


@jit()
def attend_tiles(
    acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, q: tl.tensor, k_head: tl.tensor, v_head: tl.tensor,
    page_table: tl.tensor, first_tile: tl.tensor, end_tile: tl.tensor, num_keys: tl.tensor, positions: tl.tensor,
    scale: tl.tensor,
    window_start: tl.tensor, cap_scale: tl.tensor, last_visible: tl.tensor, bias: tl.tensor, heads: tl.tensor,
    DISTANCES: tl.constexpr, WINDOW: tl.constexpr,
    SLOT_STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr, MASKED: tl.constexpr,
    k_tiles: tl.tensor = None, v_tiles: tl.tensor = None, head_column: tl.tensor = 0,
    tree: tl.tensor = None, tree_root: tl.tensor = 0, OVERLAP: tl.constexpr = False, CHUNKED: tl.constexpr = False,
) -> Any:  # fmt: skip
    """Advance the online softmax over key tiles [first_tile, end_tile), and return `acc`, `row_max` and `row_sum`.

    q [BLOCK_M, BLOCK_D] holds the queries. For each row, `positions` is its position, `last_visible` the last key that
    it sees, and `heads` its row of bias [heads, DISTANCES]. `k_head` and `v_head` point to the KV head in slot 0, and
    `page_table` to the request's row. Without MASKED, every key of every tile must be visible to every row.

    With a soft cap, scores go through tanh(scores * cap_scale) before `scale`.
    With the TMA descriptors `k_tiles` and `v_tiles`, a tile's slots are consecutive, and it is fetched from
    `head_column` on. `tree` points to each row's distances to the keys from `tree_root` on. With CHUNKED, a row's
    window begins at the last multiple of WINDOW.

    With OVERLAP, which excludes MASKED, a tile's product with the values is put off until the next tile's scores are
    there. The tensor cores then work on it during that tile's softmax, as in FlashAttention-3. The sums are the same.
    """
    # Masks, a tree's most of all, and a bias take registers for each score, so their tiles are read in pieces.
    MAX_WIDTH: tl.constexpr = 32 if tree is not None else 64 if MASKED or bias is not None else BLOCK_N
    WIDTH: tl.constexpr = min(BLOCK_N, MAX_WIDTH)
    first_tile *= BLOCK_N // WIDTH
    end_tile *= BLOCK_N // WIDTH
    if MASKED and WIDTH < BLOCK_N:
        end_tile = tl.minimum(end_tile, (num_keys + WIDTH - 1) // WIDTH)

    scales = tl.zeros([q.shape[0]], tl.float32) + scale
    if k_head.dtype.element_ty == tl.uint8:
        q, query_scales = narrow_queries(q)
        if cap_scale is None:
            scales *= query_scales
        else:
            cap_scale *= query_scales[:, None]
    probs = tl.zeros([q.shape[0], WIDTH], tl.float32)
    rescale = tl.full([q.shape[0]], 1.0, tl.float32)
    for tile in range(first_tile, end_tile):
        offs_n = tile * WIDTH + tl.arange(0, WIDTH)
        key_mask: tl.tensor = None
        if MASKED:
            key_mask = offs_n < num_keys
            if WINDOW:
                key_mask = key_mask & (offs_n >= window_start)
        v_tile = tl.maximum(tile - 1, first_tile) if OVERLAP else tile
        k = _load_tile(
            k_head, k_tiles, head_column, page_table, tile, key_mask, SLOT_STRIDE, PAGE_SIZE, DIM, BLOCK_D, WIDTH
        )
        v = _load_tile(
            v_head, v_tiles, head_column, page_table, v_tile, key_mask, SLOT_STRIDE, PAGE_SIZE, DIM, BLOCK_D, WIDTH
        )

        scores = tl.dot(q, tl.trans(widen(k, q.dtype)), input_precision="ieee")
        if OVERLAP:
            acc = _add_values(acc, rescale, probs, v, q.dtype)
        if cap_scale is not None:
            scores = tanh(scores * cap_scale)
        if bias is not None:
            bias_columns = tl.minimum(tl.maximum(positions[:, None] - offs_n[None, :], 0), DISTANCES - 1)
            biases = tl.load(bias + heads[:, None] * DISTANCES + bias_columns).to(tl.float32)
            scores += biases * (_LOG2_E / scales[:, None])
        if MASKED:
            visible = offs_n[None, :] <= last_visible[:, None]
            distances = positions[:, None] - offs_n[None, :]
            if tree is not None:
                is_node = (key_mask & (offs_n >= tree_root))[None, :]
                node_distances = tl.load(tree[:, None] + (offs_n - tree_root)[None, :], mask=is_node, other=0)
                distances = tl.where(is_node, node_distances, distances)
                visible = visible & key_mask[None, :] & (distances >= 0)
            if CHUNKED:
                visible = visible & (distances <= (positions % WINDOW)[:, None])
            elif WINDOW:
                visible = visible & (distances < WINDOW)
            scores = tl.where(visible, scores, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1) * scales)
        probs = tl.exp2(scores * scales[:, None] - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        row_max = new_max
        if not OVERLAP:
            acc = _add_values(acc, rescale, probs, v, q.dtype)
    if OVERLAP:  # noqa: SIM102 (this test is made at compile time)
        if first_tile < end_tile:
            last_v = _load_tile(
                v_head, v_tiles, head_column, page_table, end_tile - 1, None,
                SLOT_STRIDE, PAGE_SIZE, DIM, BLOCK_D, WIDTH,
            )  # fmt: skip
            acc = _add_values(acc, rescale, probs, last_v, q.dtype)
    return acc, row_max, row_sum


@jit()
def _find_scattered_tile(
    page_table: tl.tensor, first_tile: tl.tensor, end_tile: tl.tensor, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Return the first of the tiles [first_tile, end_tile) whose slots are not consecutive, or else `end_tile`."""
    scattered_tile = end_tile
    if PAGE_SIZE % BLOCK_N != 0:
        end_page = (end_tile * BLOCK_N + PAGE_SIZE - 1) // PAGE_SIZE
        for base in range(first_tile * BLOCK_N // PAGE_SIZE + 1, end_page, _SEARCHED_PAGES):
            columns = base + tl.arange(0, _SEARCHED_PAGES)
            starts_mid_tile = (columns < end_page) & (columns * PAGE_SIZE % BLOCK_N != 0)
            pages = tl.load(page_table + columns, mask=starts_mid_tile, other=1)
            previous_pages = tl.load(page_table + columns - 1, mask=starts_mid_tile, other=0)
            tiles = tl.where(pages == previous_pages + 1, end_tile, columns * PAGE_SIZE // BLOCK_N)
            scattered_tile = tl.minimum(scattered_tile, tl.min(tiles, 0))
    return scattered_tile


@jit()
def find_block(
    block: tl.tensor, rows: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, num_tokens: tl.tensor,
    num_requests: tl.tensor, TOKENS: tl.constexpr,
) -> Any:  # fmt: skip
    """Return the first token of a block of TOKENS queries, and its request's end token, length and entry of `rows`.

    Request r owns the blocks from query_starts[r] // TOKENS + r on. The padding tokens count as one more request, of
    length zero. A surplus block starts at or past its request's end.
    """
    request = -1
    for base in range(0, num_requests + 1, _SEARCHED_REQUESTS):
        candidates = base + tl.arange(0, _SEARCHED_REQUESTS)
        starts = tl.load(query_starts + candidates, mask=candidates <= num_requests, other=0)
        has_begun = (candidates <= num_requests) & (starts // TOKENS + candidates <= block)
        request += tl.sum(has_begun.to(tl.int32), 0)
    is_real = request < num_requests
    query_start = tl.load(query_starts + request)
    query_end = tl.where(is_real, tl.load(query_starts + request + 1, mask=is_real, other=0), num_tokens)
    seq_len = tl.load(seq_lens + request, mask=is_real, other=0)
    row = tl.load(rows + request, mask=is_real, other=0)
    block_in_request = block - query_start // TOKENS - request
    return query_start + block_in_request * TOKENS, query_end, seq_len, row


@jit("num_tokens", "num_requests", "num_nodes")
def _attention(
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, page_ids: tl.tensor, rows: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, out: tl.tensor, lse: tl.tensor,
    scale: tl.tensor, num_tokens: tl.tensor, num_requests: tl.tensor, pages_stride: tl.tensor,
    cap_scale: tl.tensor, sinks: tl.tensor, ahead: tl.tensor, bias: tl.tensor, k_tiles: tl.tensor, v_tiles: tl.tensor,
    tree: tl.tensor, num_nodes: tl.tensor, DISTANCES: tl.constexpr, WINDOW: tl.constexpr, TWO_WAY: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE_SIZE: tl.constexpr, UNIFORM: tl.constexpr,
    CHUNKED: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program attends from one block of a request's queries, for one KV head, over one split of the keys.

    The grid is (blocks * KV_HEADS, splits). Row m of the tile is token m // GROUP of the block, and query head
    m % GROUP of the KV head. With `lse` [tokens, heads, splits], `out` has an axis of splits too, for `_merge_splits`.
    """
    # Find the block's tokens, and how many keys they see.
    kv_head = tl.program_id(0) % KV_HEADS
    block = tl.program_id(0) // KV_HEADS
    if UNIFORM:  # a block is one request and its one token
        first_token = block
        num_queries = 1
        num_keys = tl.load(seq_lens + block)
        row = tl.load(rows + block)
        first_position = num_keys - 1
    else:
        # Later blocks of a prompt see more keys, so they go first and the short ones fill the tail.
        block = tl.num_programs(0) // KV_HEADS - 1 - block
        first_token, query_end, seq_len, row = find_block(
            block, rows, query_starts, seq_lens, num_tokens, num_requests, BLOCK_M // GROUP
        )
        if first_token >= query_end:
            return
        num_queries = tl.minimum(query_end - first_token, BLOCK_M // GROUP)
        first_position = seq_len - (query_end - first_token)
        is_real = seq_len > 0
        num_keys = tl.where(is_real, seq_len if TWO_WAY else first_position + num_queries, 0)
        if ahead is not None:
            keys_ahead = tl.load(ahead + first_token + num_queries - 1, mask=is_real, other=0)
            num_keys = tl.minimum(num_keys + keys_ahead, seq_len)

    offs_m = tl.arange(0, BLOCK_M)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    row_mask = offs_m < num_queries * GROUP
    q_rows = ((first_token + offs_m // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + offs_m % GROUP
    mask = row_mask[:, None] & (offs_d < DIM)
    queries = tl.load(q + q_rows[:, None] * DIM + offs_d, mask=mask, other=0.0)

    # Work out which keys each row sees.
    positions = first_position + offs_m // GROUP
    window_start = 0
    last_visible = positions
    heads = kv_head * GROUP + offs_m % GROUP
    if TWO_WAY:
        first_position = num_keys - 1
        last_visible = first_position + tl.zeros([BLOCK_M], tl.int32)
    elif ahead is not None:
        rows_ahead = tl.load(ahead + first_token + offs_m // GROUP, mask=row_mask, other=0)
        last_visible = tl.minimum(positions + rows_ahead, num_keys - 1)
    min_position = first_position  # of any query
    last_common_key = first_position  # that is before or at every query
    tree_root = 0
    if tree is not None:
        tree += (first_token + tl.minimum(offs_m // GROUP, num_queries - 1)) * num_nodes
        tree_root = seq_len - num_nodes
        positions = tree_root + tl.load(tree)  # a node's distance to the root is its depth
        min_position = tl.minimum(first_position, tree_root + 1)
        last_common_key = tree_root
    if CHUNKED:
        window_start = tl.maximum(min_position, 0) // WINDOW * WINDOW
    elif WINDOW:
        window_start = tl.maximum(min_position - WINDOW + 1, 0)

    # This split's tiles fall in three ranges: masked ones at the window's edge, unmasked ones, and the masked diagonal.
    num_tiles = (num_keys + BLOCK_N - 1) // BLOCK_N - window_start // BLOCK_N
    split = tl.program_id(1)
    num_splits = tl.num_programs(1)
    first_tile = split * num_tiles // num_splits
    end_tile = (split + 1) * num_tiles // num_splits
    unmasked_tile = first_tile
    if WINDOW:
        first_tile += window_start // BLOCK_N
        end_tile += window_start // BLOCK_N
        if CHUNKED:
            last_chunk_start = tl.maximum(first_position + num_queries - 1, 0) // WINDOW * WINDOW
            unmasked_tile = (last_chunk_start + BLOCK_N - 1) // BLOCK_N
        else:
            unmasked_tile = (first_position + num_queries - WINDOW + BLOCK_N - 1) // BLOCK_N
        unmasked_tile = tl.minimum(tl.maximum(unmasked_tile, first_tile), end_tile)
    diagonal_tile = tl.minimum(tl.maximum((last_common_key + 1) // BLOCK_N, unmasked_tile), end_tile)

    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    # A finite start keeps a row that sees no key in this split free of NaN.
    row_max = tl.full([BLOCK_M], -1e30, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    k_head = k_cache + kv_head * DIM
    v_head = v_cache + kv_head * DIM
    page_table = page_ids + row * pages_stride
    if sinks is not None:
        # The sink counts in the last split, which is the one that always has keys.
        sink = tl.load(sinks + heads).to(tl.float32) * _LOG2_E
        has_sink = (split == num_splits - 1) & (first_tile < end_tile)
        row_max = tl.where(has_sink, tl.maximum(sink, row_max), row_max)
        row_sum = tl.where(has_sink, 1.0, row_sum)
    # Only Hopper's products run in the background. Smaller tiles leave room for a second program, which overlaps too.
    IS_HOPPER: tl.constexpr = tl.target_info.cuda_capability_geq(9, 0) and not tl.target_info.cuda_capability_geq(10, 0)
    OVERLAP: tl.constexpr = IS_HOPPER and BLOCK_M >= 128 and k_cache.dtype.element_ty != tl.uint8
    if WINDOW:
        acc, row_max, row_sum = attend_tiles(
            acc, row_max, row_sum, queries, k_head, v_head, page_table, first_tile, unmasked_tile, num_keys, positions,
            scale, window_start, cap_scale, last_visible, bias, heads, DISTANCES, WINDOW,
            KV_HEADS * DIM, PAGE_SIZE, DIM, BLOCK_D, BLOCK_N, True, None, None, 0, tree, tree_root, CHUNKED=CHUNKED,
        )  # fmt: skip
    if k_tiles is not None:
        scattered_tile = _find_scattered_tile(page_table, unmasked_tile, diagonal_tile, PAGE_SIZE, BLOCK_N)
        acc, row_max, row_sum = attend_tiles(
            acc, row_max, row_sum, queries, k_head, v_head, page_table, unmasked_tile, scattered_tile, num_keys,
            positions, scale, window_start, cap_scale, last_visible, bias, heads, DISTANCES, WINDOW,
            KV_HEADS * DIM, PAGE_SIZE, DIM, BLOCK_D, BLOCK_N, False, k_tiles, v_tiles, kv_head * DIM, OVERLAP=OVERLAP,
        )  # fmt: skip
        unmasked_tile = scattered_tile
    if k_tiles is None or PAGE_SIZE % BLOCK_N != 0:
        acc, row_max, row_sum = attend_tiles(
            acc, row_max, row_sum, queries, k_head, v_head, page_table, unmasked_tile, diagonal_tile, num_keys,
            positions, scale, window_start, cap_scale, last_visible, bias, heads, DISTANCES, WINDOW,
            KV_HEADS * DIM, PAGE_SIZE, DIM, BLOCK_D, BLOCK_N, False, OVERLAP=OVERLAP,
        )  # fmt: skip
    acc, row_max, row_sum = attend_tiles(
        acc, row_max, row_sum, queries, k_head, v_head, page_table, diagonal_tile, end_tile, num_keys, positions,
        scale, window_start, cap_scale, last_visible, bias, heads, DISTANCES, WINDOW,
        KV_HEADS * DIM, PAGE_SIZE, DIM, BLOCK_D, BLOCK_N, True, None, None, 0, tree, tree_root, CHUNKED=CHUNKED,
    )  # fmt: skip

    acc = acc * (1.0 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
    out_rows = q_rows
    if lse is not None:
        out_rows = q_rows * num_splits + split
        tl.store(lse + out_rows, row_max + tl.log2(row_sum), mask=row_mask)
        mask = mask & (first_tile < end_tile)
    tl.store(out + out_rows[:, None] * DIM + offs_d, acc.to(out.dtype.element_ty), mask=mask)


@jit("num_splits")
def _merge_splits(
    parts: tl.tensor, lse: tl.tensor, out: tl.tensor, total: tl.tensor, num_splits: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One program merges all splits of BLOCK_H heads of one token. `merge_splits` describes the tensors."""
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    head_mask = heads < HEADS
    offs_d = tl.arange(0, BLOCK_D)
    out_rows = tl.program_id(0).to(tl.int64) * HEADS + heads
    acc = tl.zeros([BLOCK_H, BLOCK_D], tl.float32)
    row_max = tl.full([BLOCK_H], -1e30, tl.float32)
    row_sum = tl.zeros([BLOCK_H], tl.float32)
    for base in range(0, num_splits, _MERGED_SPLITS):
        splits = base + tl.arange(0, _MERGED_SPLITS)[None, :]
        part_rows = out_rows[:, None] * num_splits + splits
        part_lse = tl.load(lse + part_rows, mask=head_mask[:, None] & (splits < num_splits), other=float("-inf"))
        # A split without keys leaves its part unwritten.
        is_written = (part_lse != float("-inf"))[:, :, None] & (offs_d < DIM)[None, None, :]
        values = tl.load(parts + part_rows[:, :, None] * DIM + offs_d[None, None, :], mask=is_written, other=0.0)
        new_max = tl.maximum(row_max, tl.max(part_lse, 1))
        weights = tl.exp2(part_lse - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        acc = acc * rescale[:, None] + tl.sum(values * weights[:, :, None], 1)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        row_max = new_max
    if total is not None:
        tl.store(total + out_rows, (row_max + tl.log2(row_sum)) / _LOG2_E, mask=head_mask)
    acc = acc / tl.where(row_sum == 0, 1.0, row_sum)[:, None]
    mask = head_mask[:, None] & (offs_d < DIM)[None, :]
    tl.store(out + out_rows[:, None] * DIM + offs_d[None, :], acc.to(out.dtype.element_ty), mask=mask)


def merge_splits(parts: Tensor, lse: Tensor, out: Tensor, total: Tensor | None = None) -> Tensor:
    """Merge parts [tokens, heads, splits, dim] into out [tokens, heads, dim], and return it.

    lse [tokens, heads, splits] is the parts' log-sum-exp in base 2. total [tokens, heads] gets the whole's, in base e.
    """
    num_tokens, heads, num_splits, head_dim = parts.shape
    block_d = max(next_power_of_2(head_dim), 16)
    block_h = max(128 // block_d, 1)
    grid = (num_tokens, cdiv(heads, block_h))
    launch(
        _merge_splits, grid, parts, lse, out, total, num_splits,
        HEADS=heads, DIM=head_dim, BLOCK_H=block_h, BLOCK_D=block_d,
    )  # fmt: skip
    return out


def _choose_config(target: Target, q: Tensor, k_cache: Tensor, uniform: bool) -> Config:
    """Choose tile sizes by the number of query rows, the size of a head and the GPU's shared memory."""
    num_tokens = next_power_of_2(len(q))
    group_size = q.shape[1] // k_cache.shape[2]
    block_d = max(next_power_of_2(q.shape[2]), 16)
    row_bytes = block_d * q.element_size()
    has_tensor_cores = q.dtype != torch.float32 or not target.capability
    is_hopper = target.capability == 90
    # On Hopper small programs share a multiprocessor and hide each other's waits. That suits short prompts, and small
    # heads, which have more softmax for each product.
    is_small = (num_tokens <= 1024 or row_bytes <= 128) if is_hopper else num_tokens * group_size <= 256

    block_n = 64 if row_bytes <= 256 and has_tensor_cores else 32
    programs = target.multiprocessors
    if uniform or not has_tensor_cores:
        block_m = 16
        num_warps = 4
        programs = 2 * target.multiprocessors
        key_bytes = block_d * k_cache.element_size()
        if target.capability and has_tensor_cores and key_bytes <= 128 and group_size <= block_m:
            block_n = 128  # small keys need a longer tile to keep as many bytes in flight
            row_bytes = key_bytes
    elif block_d > 256 and (k_cache.element_size() == 1 or not is_hopper):
        # With heads this wide, widening FP8 keys spills registers, and other GPUs lack the shared memory.
        block_m = 32
        block_n = 16
        num_warps = 8
    elif is_small or row_bytes > 256:
        block_m = 64
        num_warps = 4 if row_bytes <= 256 else 8
    else:
        block_m = 128
        num_warps = 8
        if is_hopper and group_size <= block_m:
            block_n = 128
    block_m = max(block_m, next_power_of_2(group_size))

    # Page ids take every other pipeline stage, so five stages keep two tiles of keys and values in flight.
    # Shared memory then holds the queries and up to three such pairs.
    num_rows = 2 * block_m + 6 * block_n
    if is_hopper and block_m == block_n == 128:
        num_rows -= block_m  # this tile fits only without the margin
    stages = 5 if num_rows * row_bytes <= target.shared_bytes else 3
    return {"programs": programs, "BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": num_warps, "num_stages": stages}


def default_config(
    target: Target, q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, uniform: bool, *_: Any,
) -> Config:  # fmt: skip
    """Return the configuration for a call that has not been tuned."""
    return _choose_config(target, q, k_cache, uniform)


def _invariant(target: Target, q: Tensor, k_cache: Tensor, *_: Any) -> Config:
    """Return the batch-invariant configuration: one tile shape for decode and prefill, and no split keys."""
    return {**_choose_config(target, q[:1], k_cache, uniform=False), "programs": 1}


_SPACE = Space(
    programs=(1, 132, 264, 528, 1056),  # keys are split until there are about this many
    BLOCK_M=(16, 64, 128),
    BLOCK_N=(32, 64, 128),
    num_warps=(4, 8),
    num_stages=(3, 5, 7),
)


@attention.implementation("triton", space=_SPACE, default=default_config, invariant=_invariant)
def launch_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, uniform: bool, scale: float, config: Config,
    window: int = 0, soft_cap: float = 0.0, sinks: Tensor | None = None, two_way: bool = False,
    ahead: Tensor | None = None, bias: Tensor | None = None, tree: Tensor | None = None, fp8: bool = False,
    chunked: bool = False, k_tiles: Any = None, v_tiles: Any = None,
) -> Tensor:  # fmt: skip
    """Run `attention` in Triton. `k_tiles` and `v_tiles` are TMA descriptors of the caches, if it is to use any."""
    num_tokens, heads, head_dim = q.shape
    page_size, kv_heads = k_cache.shape[1:3]
    num_requests = len(rows)
    group_size = heads // kv_heads
    constants = dict(config)
    has_pairs = not fp8 or head_dim % 2 == 0
    if uniform and config["programs"] > 1 and has_pairs:
        return launch_decode(
            q, k_cache, v_cache, page_ids, rows, seq_lens, scale, config, window, soft_cap, sinks, bias, fp8, chunked
        )

    tokens_per_block = 1 if uniform else config["BLOCK_M"] // group_size
    num_blocks = num_requests if uniform else num_tokens // tokens_per_block + num_requests + 1
    # The splits follow the tuning key's number of tokens, not the step's, so that all steps of a key run one variant.
    unsplit_programs = kv_heads * cdiv(next_power_of_2(num_tokens), tokens_per_block)
    num_splits = min(max(constants.pop("programs") // unsplit_programs, 1), _MAX_SPLITS)
    if window:
        num_splits = min(num_splits, cdiv(window, config["BLOCK_N"]))

    if fp8:
        k_cache = as_bytes(k_cache)
        v_cache = as_bytes(v_cache)
    out = torch.empty_like(q)
    parts = out
    lse = None
    if num_splits > 1:
        lse = q.new_empty(num_tokens, heads, num_splits, dtype=torch.float32)
        parts = lse.new_empty(num_tokens, heads, num_splits, head_dim)

    # With a soft cap, `scale` applies inside the tanh, and the cap takes its place outside.
    cap_scale = scale / soft_cap if soft_cap else None
    log2_scale = (soft_cap or scale) * math.log2(math.e)
    num_nodes = 0 if tree is None else tree.shape[1]
    grid = (num_blocks * kv_heads, num_splits)
    launch(
        _attention, grid, q, k_cache, v_cache, page_ids, rows, query_starts, seq_lens, parts, lse,
        log2_scale, num_tokens, num_requests, page_ids.stride(0),
        cap_scale, sinks, ahead, bias, k_tiles, v_tiles, tree, num_nodes,
        DISTANCES=0 if bias is None else bias.shape[1], WINDOW=window, TWO_WAY=two_way and not uniform,
        KV_HEADS=kv_heads, GROUP=group_size, DIM=head_dim, PAGE_SIZE=page_size, UNIFORM=uniform, CHUNKED=chunked,
        BLOCK_D=max(next_power_of_2(head_dim), 16), **constants,
    )  # fmt: skip
    return out if lse is None else merge_splits(parts, lse, out)


_TMA_SPACE = Space(programs=(132, 264), BLOCK_M=(64, 128), BLOCK_N=(64, 128), num_warps=(4, 8), num_stages=(3, 5))


@attention.implementation("tma", space=_TMA_SPACE, default=default_config)
def _launch_tma(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, uniform: bool, scale: float, config: Config,
) -> Tensor:  # fmt: skip
    """Run the same kernel with unmasked tiles fetched by TMA, up to the first whose pages are not consecutive.

    Decode steps, and heads of a size that TMA cannot fetch, load as usual.
    """
    from triton.tools.tensor_descriptor import TensorDescriptor

    head_dim = k_cache.shape[3]
    k_tiles = None
    v_tiles = None
    if not uniform and head_dim in (16, 32, 64, 128, 256):
        # A descriptor sees a cache as [slots, kv_heads * head_dim].
        tile_shape = [config["BLOCK_N"], head_dim]
        k_tiles = TensorDescriptor.from_tensor(k_cache.flatten(2).flatten(0, 1), tile_shape)
        v_tiles = TensorDescriptor.from_tensor(v_cache.flatten(2).flatten(0, 1), tile_shape)
    return launch_attention(
        q, k_cache, v_cache, page_ids, rows, query_starts, seq_lens, uniform, scale, config,
        k_tiles=k_tiles, v_tiles=v_tiles,
    )  # fmt: skip
