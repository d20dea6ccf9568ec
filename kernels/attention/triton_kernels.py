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
from tritium.kernels.attention.fp8_cache import as_bytes, widen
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
    tree: tl.tensor = None, tree_root: tl.tensor = 0,
) -> Any:  # fmt: skip
    """Advance the online softmax over key tiles [first_tile, end_tile), and return `acc`, `row_max` and `row_sum`.

    q [BLOCK_M, BLOCK_D] holds the queries. For each row, `positions` is its position, `last_visible` the last key that
    it sees, and `heads` its row of bias [heads, DISTANCES]. `k_head` and `v_head` point to the KV head in slot 0, and
    `page_table` to the request's row. Without MASKED, every key of every tile must be visible to every row.

    With a soft cap, scores go through tanh(scores * cap_scale) before `scale`.
    With the TMA descriptors `k_tiles` and `v_tiles`, a tile lies within a page and is fetched from `head_column` on.
    `tree` points to each row's distances to the keys from `tree_root` on.
    """
    # A tree's mask takes registers for each score, so its tiles are read in pieces.
    WIDTH: tl.constexpr = BLOCK_N if tree is None else min(BLOCK_N, 32)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    for tile in range(first_tile * (BLOCK_N // WIDTH), end_tile * (BLOCK_N // WIDTH)):
        offs_n = tile * WIDTH + tl.arange(0, WIDTH)
        key_mask = offs_n < num_keys
        if WINDOW:
            key_mask = key_mask & (offs_n >= window_start)
        page_ptrs = page_table + offs_n // PAGE_SIZE
        pages = tl.load(page_ptrs, mask=key_mask, other=0) if MASKED else tl.load(page_ptrs)
        slots = pages.to(tl.int64) * PAGE_SIZE + offs_n % PAGE_SIZE
        offsets = slots[:, None] * SLOT_STRIDE + offs_d
        if k_tiles is not None:
            page = tl.load(page_table + tile * BLOCK_N // PAGE_SIZE)
            first_slot = page * PAGE_SIZE + tile * BLOCK_N % PAGE_SIZE
            k = k_tiles.load([first_slot, head_column])
            v = v_tiles.load([first_slot, head_column])
        elif MASKED or DIM != BLOCK_D:
            # Slots past the request or before its window may hold anything, NaN included, so they are never loaded.
            mask = key_mask[:, None] & (offs_d < DIM)
            k = tl.load(k_head + offsets, mask=mask, other=0.0)
            v = tl.load(v_head + offsets, mask=mask, other=0.0)
        else:
            k = tl.load(k_head + offsets)
            v = tl.load(v_head + offsets)

        scores = tl.dot(q, tl.trans(widen(k, q.dtype)), input_precision="ieee")
        if cap_scale is not None:
            scores = tanh(scores * cap_scale)
        if bias is not None:
            bias_columns = tl.minimum(tl.maximum(positions[:, None] - offs_n[None, :], 0), DISTANCES - 1)
            biases = tl.load(bias + heads[:, None] * DISTANCES + bias_columns).to(tl.float32)
            scores += biases * (_LOG2_E / scale)
        if MASKED:
            visible = offs_n[None, :] <= last_visible[:, None]
            distances = positions[:, None] - offs_n[None, :]
            if tree is not None:
                is_node = (key_mask & (offs_n >= tree_root))[None, :]
                node_distances = tl.load(tree[:, None] + (offs_n - tree_root)[None, :], mask=is_node, other=0)
                distances = tl.where(is_node, node_distances, distances)
                visible = visible & key_mask[None, :] & (distances >= 0)
            if WINDOW:
                visible = visible & (distances < WINDOW)
            scores = tl.where(visible, scores, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        probs = tl.exp2(scores * scale - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        acc = tl.dot(probs.to(q.dtype), widen(v, q.dtype), acc * rescale[:, None], input_precision="ieee")
        row_max = new_max
    return acc, row_max, row_sum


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
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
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
    if WINDOW:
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
    if WINDOW:
        acc, row_max, row_sum = attend_tiles(
            acc, row_max, row_sum, queries, k_head, v_head, page_table, first_tile, unmasked_tile, num_keys, positions,
            scale, window_start, cap_scale, last_visible, bias, heads, DISTANCES, WINDOW,
            KV_HEADS * DIM, PAGE_SIZE, DIM, BLOCK_D, BLOCK_N, True, None, None, 0, tree, tree_root,
        )  # fmt: skip
    acc, row_max, row_sum = attend_tiles(
        acc, row_max, row_sum, queries, k_head, v_head, page_table, unmasked_tile, diagonal_tile, num_keys, positions,
        scale, window_start, cap_scale, last_visible, bias, heads, DISTANCES, WINDOW,
        KV_HEADS * DIM, PAGE_SIZE, DIM, BLOCK_D, BLOCK_N, False, k_tiles, v_tiles, kv_head * DIM,
    )  # fmt: skip
    acc, row_max, row_sum = attend_tiles(
        acc, row_max, row_sum, queries, k_head, v_head, page_table, diagonal_tile, end_tile, num_keys, positions,
        scale, window_start, cap_scale, last_visible, bias, heads, DISTANCES, WINDOW,
        KV_HEADS * DIM, PAGE_SIZE, DIM, BLOCK_D, BLOCK_N, True, None, None, 0, tree, tree_root,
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
    row_bytes = max(next_power_of_2(q.shape[2]), 16) * q.element_size()
    has_tensor_cores = q.dtype != torch.float32 or not target.capability
    if uniform or not has_tensor_cores:
        block_m = 16
        num_warps = 4
        programs = 2 * target.multiprocessors
    elif num_tokens * group_size <= 256 or row_bytes > 256:
        block_m = 64
        num_warps = 4 if row_bytes <= 256 else 8
        programs = target.multiprocessors
    else:
        block_m = 128
        num_warps = 8
        programs = target.multiprocessors
    block_m = max(block_m, next_power_of_2(group_size))
    block_n = 64 if row_bytes <= 256 and has_tensor_cores else 32
    key_bytes = row_bytes // q.element_size() * k_cache.element_size()
    if uniform and has_tensor_cores and key_bytes <= 128 and block_m == 16 and target.capability:
        block_n = 128  # small keys need a longer tile to keep as many bytes in flight
        row_bytes = key_bytes
    # Page ids take every other pipeline stage, so five stages keep two tiles of keys and values in flight.
    # Shared memory then holds the queries and up to three such pairs.
    stages = 5 if (2 * block_m + 6 * block_n) * row_bytes <= target.shared_bytes else 3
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
    k_tiles: Any = None, v_tiles: Any = None,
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
            q, k_cache, v_cache, page_ids, rows, seq_lens, scale, config, window, soft_cap, sinks, bias, fp8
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
        KV_HEADS=kv_heads, GROUP=group_size, DIM=head_dim, PAGE_SIZE=page_size, UNIFORM=uniform,
        BLOCK_D=max(next_power_of_2(head_dim), 16), **constants,
    )  # fmt: skip
    return out if lse is None else merge_splits(parts, lse, out)


_TMA_SPACE = Space(programs=(132, 264), BLOCK_M=(64, 128), BLOCK_N=(64, 128), num_warps=(4, 8), num_stages=(3, 5))


@attention.implementation("tma", space=_TMA_SPACE, default=default_config)
def _launch_tma(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, uniform: bool, scale: float, config: Config,
) -> Tensor:  # fmt: skip
    """Run the same kernel with unmasked tiles fetched by TMA. Shapes that TMA cannot fetch load as usual.

    A tile is at most a page, so this pays only with pages of 64 tokens or more.
    """
    from triton.tools.tensor_descriptor import TensorDescriptor

    page_size, _, head_dim = k_cache.shape[1:]
    k_tiles = None
    v_tiles = None
    if page_size % 16 == 0 and head_dim in (16, 32, 64, 128, 256):
        block_n = math.gcd(config["BLOCK_N"], page_size)
        config = {**config, "BLOCK_N": block_n}
        # A descriptor sees a cache as [slots, kv_heads * head_dim].
        k_tiles = TensorDescriptor.from_tensor(k_cache.flatten(2).flatten(0, 1), [block_n, head_dim])
        v_tiles = TensorDescriptor.from_tensor(v_cache.flatten(2).flatten(0, 1), [block_n, head_dim])
    return launch_attention(
        q, k_cache, v_cache, page_ids, rows, query_starts, seq_lens, uniform, scale, config,
        k_tiles=k_tiles, v_tiles=v_tiles,
    )  # fmt: skip
