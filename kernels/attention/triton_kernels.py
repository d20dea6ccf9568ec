"""Attention in Triton.

A tile's rows pack the heads that share a key head, so keys and values are read once for all of them. The grid
depends on the step's shape alone, so it can be captured: a program finds its request from the device's offsets, and
surplus programs exit. When a step has too few tiles to fill the GPU, each request's keys are split between
programs, and a second kernel merges the parts by their log-sum-exp.
"""

import math
from typing import Any

import torch
from torch import Tensor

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
    acc: tl.tensor, peak: tl.tensor, mass: tl.tensor, q: tl.tensor, k_head: tl.tensor, v_head: tl.tensor,
    pages: tl.tensor, first: tl.tensor, last: tl.tensor, num_keys: tl.tensor, positions: tl.tensor, scale: tl.tensor,
    oldest: tl.tensor, squash: tl.tensor, last_seen: tl.tensor, bias: tl.tensor, heads: tl.tensor,
    DISTANCES: tl.constexpr, WINDOW: tl.constexpr,
    SLOT_STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr, MASKED: tl.constexpr,
    k_tiles: tl.tensor = None, v_tiles: tl.tensor = None, column: tl.tensor = 0,
    tree: tl.tensor = None, root: tl.tensor = 0,
) -> Any:  # fmt: skip
    """Online softmax in base 2 over key tiles `first` to `last`. Unmasked tiles must be visible to every row.

    With descriptors of the caches, a tile lies within a page, and the copy engine fetches it from `column` on.
    `tree` points to each row's distances to the keys from `root` on.
    """
    # A tree's mask takes registers for each score, so its tiles are read in pieces.
    WIDTH: tl.constexpr = BLOCK_N if tree is None else min(BLOCK_N, 32)
    columns = tl.arange(0, BLOCK_D)[None, :]
    for tile in range(first * (BLOCK_N // WIDTH), last * (BLOCK_N // WIDTH)):
        keys = tile * WIDTH + tl.arange(0, WIDTH)
        held = keys < num_keys
        if WINDOW:
            held = held & (keys >= oldest)
        entries = pages + keys // PAGE_SIZE
        page = tl.load(entries, mask=held, other=0) if MASKED else tl.load(entries)
        offsets = (page.to(tl.int64) * PAGE_SIZE + keys % PAGE_SIZE)[:, None] * SLOT_STRIDE + columns
        if k_tiles is not None:
            slot = tl.load(pages + tile * BLOCK_N // PAGE_SIZE) * PAGE_SIZE + tile * BLOCK_N % PAGE_SIZE
            k, v = k_tiles.load([slot, column]), v_tiles.load([slot, column])
        elif MASKED or DIM != BLOCK_D:
            # Slots past the request or before its window may hold anything, NaN included, so they are never loaded.
            mask = held[:, None] & (columns < DIM)
            k, v = tl.load(k_head + offsets, mask=mask, other=0.0), tl.load(v_head + offsets, mask=mask, other=0.0)
        else:
            k, v = tl.load(k_head + offsets), tl.load(v_head + offsets)
        scores = tl.dot(q, tl.trans(widen(k, q.dtype)), input_precision="ieee")
        if squash is not None:
            scores = tanh(scores * squash)
        if bias is not None:
            distances = tl.minimum(tl.maximum(positions[:, None] - keys[None, :], 0), DISTANCES - 1)
            scores += tl.load(bias + heads[:, None] * DISTANCES + distances).to(tl.float32) * (_LOG2_E / scale)
        if MASKED:
            visible = keys[None, :] <= last_seen[:, None]
            back = positions[:, None] - keys[None, :]
            if tree is not None:
                is_node = (held & (keys >= root))[None, :]
                back = tl.where(is_node, tl.load(tree[:, None] + (keys - root)[None, :], mask=is_node, other=0), back)
                visible = visible & held[None, :] & (back >= 0)
            if WINDOW:
                visible = visible & (back < WINDOW)
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(q.dtype), widen(v, q.dtype), acc * decay[:, None], input_precision="ieee")
        peak = new_peak
    return acc, peak, mass


@jit()
def find_block(
    block: tl.tensor, rows: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, num_tokens: tl.tensor,
    num_requests: tl.tensor, TOKENS: tl.constexpr,
) -> Any:  # fmt: skip
    """A block's first token, and its request's end, length and row. A surplus block starts at or past that end.

    Request r owns the blocks from query_starts[r] // TOKENS + r. Padding counts as one more request, of length zero.
    """
    request = -1
    for base in range(0, num_requests + 1, _SEARCHED_REQUESTS):
        others = base + tl.arange(0, _SEARCHED_REQUESTS)
        starts = tl.load(query_starts + others, mask=others <= num_requests, other=0)
        began = (others <= num_requests) & (starts // TOKENS + others <= block)
        request += tl.sum(began.to(tl.int32), 0)
    is_real = request < num_requests
    begin = tl.load(query_starts + request)
    end = tl.where(is_real, tl.load(query_starts + request + 1, mask=is_real, other=0), num_tokens)
    seq_len = tl.load(seq_lens + request, mask=is_real, other=0)
    row = tl.load(rows + request, mask=is_real, other=0)
    return begin + (block - begin // TOKENS - request) * TOKENS, end, seq_len, row


@jit("num_tokens", "num_requests", "num_nodes")
def _attention(
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, page_ids: tl.tensor, rows: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, out: tl.tensor, lse: tl.tensor,
    scale: tl.tensor, num_tokens: tl.tensor, num_requests: tl.tensor, pages_stride: tl.tensor,
    squash: tl.tensor, sinks: tl.tensor, ahead: tl.tensor, bias: tl.tensor, k_tiles: tl.tensor, v_tiles: tl.tensor,
    tree: tl.tensor, num_nodes: tl.tensor, DISTANCES: tl.constexpr, WINDOW: tl.constexpr, TWO_WAY: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE_SIZE: tl.constexpr, UNIFORM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    kv_head = tl.program_id(0) % KV_HEADS
    block = tl.program_id(0) // KV_HEADS
    if UNIFORM:
        request, start, count = block, block, 1
        num_keys = tl.load(seq_lens + request)
        row = tl.load(rows + request)
        position = num_keys - 1
    else:
        # Later blocks of a prompt see more keys, so they go first and the short ones fill the tail.
        block = tl.num_programs(0) // KV_HEADS - 1 - block
        start, end, seq_len, row = find_block(
            block, rows, query_starts, seq_lens, num_tokens, num_requests, BLOCK_M // GROUP
        )
        if start >= end:
            return
        count = tl.minimum(end - start, BLOCK_M // GROUP)
        position, is_real = seq_len - (end - start), seq_len > 0
        num_keys = tl.where(is_real, seq_len if TWO_WAY else position + count, 0)
        if ahead is not None:
            num_keys = tl.minimum(num_keys + tl.load(ahead + start + count - 1, mask=is_real, other=0), seq_len)

    lanes, columns = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    live = lanes < count * GROUP
    heads = ((start + lanes // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + lanes % GROUP
    mask = live[:, None] & (columns < DIM)
    queries = tl.load(q + heads[:, None] * DIM + columns, mask=mask, other=0.0)

    positions, oldest = position + lanes // GROUP, 0
    last_seen, own_heads = positions, kv_head * GROUP + lanes % GROUP
    if TWO_WAY:
        position = num_keys - 1
        last_seen = position + tl.zeros([BLOCK_M], tl.int32)
    elif ahead is not None:
        last_seen = tl.minimum(positions + tl.load(ahead + start + lanes // GROUP, mask=live, other=0), num_keys - 1)
    lowest, shared, root = position, position, 0  # no query stands below `lowest`, and all see the key `shared`
    if tree is not None:
        tree += (start + tl.minimum(lanes // GROUP, count - 1)) * num_nodes
        root = seq_len - num_nodes
        positions, lowest, shared = root + tl.load(tree), tl.minimum(position, root + 1), root
    if WINDOW:
        oldest = tl.maximum(lowest - WINDOW + 1, 0)
    num_tiles = (num_keys + BLOCK_N - 1) // BLOCK_N - oldest // BLOCK_N
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    first, last = split * num_tiles // num_splits, (split + 1) * num_tiles // num_splits
    inner = first
    if WINDOW:
        first, last = first + oldest // BLOCK_N, last + oldest // BLOCK_N
        inner = tl.minimum(tl.maximum((position + count - WINDOW + BLOCK_N - 1) // BLOCK_N, first), last)
    diagonal = tl.minimum(tl.maximum((shared + 1) // BLOCK_N, inner), last)

    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    # A finite start keeps a row that sees no key in this part free of NaN.
    peak, mass = tl.full([BLOCK_M], -1e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    k_head, v_head, pages = k_cache + kv_head * DIM, v_cache + kv_head * DIM, page_ids + row * pages_stride
    if sinks is not None:
        # The last part is the one that always has keys.
        sink = tl.load(sinks + own_heads).to(tl.float32) * _LOG2_E
        counts = (split == num_splits - 1) & (first < last)
        peak, mass = tl.where(counts, tl.maximum(sink, peak), peak), tl.where(counts, 1.0, mass)
    if WINDOW:
        acc, peak, mass = attend_tiles(
            acc, peak, mass, queries, k_head, v_head, pages, first, inner, num_keys, positions, scale,
            oldest, squash, last_seen, bias, own_heads, DISTANCES, WINDOW,
            KV_HEADS * DIM, PAGE_SIZE, DIM, BLOCK_D, BLOCK_N, True, None, None, 0, tree, root,
        )  # fmt: skip
    acc, peak, mass = attend_tiles(
        acc, peak, mass, queries, k_head, v_head, pages, inner, diagonal, num_keys, positions, scale,
        oldest, squash, last_seen, bias, own_heads, DISTANCES, WINDOW,
        KV_HEADS * DIM, PAGE_SIZE, DIM, BLOCK_D, BLOCK_N, False, k_tiles, v_tiles, kv_head * DIM,
    )  # fmt: skip
    acc, peak, mass = attend_tiles(
        acc, peak, mass, queries, k_head, v_head, pages, diagonal, last, num_keys, positions, scale,
        oldest, squash, last_seen, bias, own_heads, DISTANCES, WINDOW,
        KV_HEADS * DIM, PAGE_SIZE, DIM, BLOCK_D, BLOCK_N, True, None, None, 0, tree, root,
    )  # fmt: skip
    acc = acc * (1.0 / tl.where(mass == 0, 1.0, mass))[:, None]
    if lse is not None:
        heads = heads * num_splits + split
        tl.store(lse + heads, peak + tl.log2(mass), mask=live)
        mask = mask & (first < last)
    tl.store(out + heads[:, None] * DIM + columns, acc.to(out.dtype.element_ty), mask=mask)


@jit("num_splits")
def _merge_splits(
    parts: tl.tensor, lse: tl.tensor, out: tl.tensor, total: tl.tensor, num_splits: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    live, columns = heads < HEADS, tl.arange(0, BLOCK_D)
    heads = tl.program_id(0).to(tl.int64) * HEADS + heads
    acc = tl.zeros([BLOCK_H, BLOCK_D], tl.float32)
    peak, mass = tl.full([BLOCK_H], -1e30, tl.float32), tl.zeros([BLOCK_H], tl.float32)
    for base in range(0, num_splits, _MERGED_SPLITS):
        splits = base + tl.arange(0, _MERGED_SPLITS)[None, :]
        places = heads[:, None] * num_splits + splits
        sums = tl.load(lse + places, mask=live[:, None] & (splits < num_splits), other=float("-inf"))
        written = (sums != float("-inf"))[:, :, None] & (columns < DIM)[None, None, :]
        values = tl.load(parts + places[:, :, None] * DIM + columns[None, None, :], mask=written, other=0.0)
        new_peak = tl.maximum(peak, tl.max(sums, 1))
        weights, decay = tl.exp2(sums - new_peak[:, None]), tl.exp2(peak - new_peak)
        acc = acc * decay[:, None] + tl.sum(values * weights[:, :, None], 1)
        mass = mass * decay + tl.sum(weights, 1)
        peak = new_peak
    if total is not None:
        tl.store(total + heads, (peak + tl.log2(mass)) / _LOG2_E, mask=live)
    acc = acc / tl.where(mass == 0, 1.0, mass)[:, None]
    mask = live[:, None] & (columns < DIM)[None, :]
    tl.store(out + heads[:, None] * DIM + columns[None, :], acc.to(out.dtype.element_ty), mask=mask)


def default_config(target: Target, q: Tensor, k_cache: Tensor, *args: Any) -> Config:
    uniform, tokens, kv_heads = args[5], next_power_of_2(len(q)), k_cache.shape[2]
    group, row_bytes = q.shape[1] // kv_heads, max(next_power_of_2(q.shape[2]), 16) * q.element_size()
    has_tensor_cores = q.dtype != torch.float32 or not target.capability
    if uniform or not has_tensor_cores:
        block_m, warps, programs_each = 16, 4, 2
    elif tokens * group <= 256 or row_bytes > 256:
        block_m, warps, programs_each = 64, 4 if row_bytes <= 256 else 8, 1
    else:
        block_m, warps, programs_each = 128, 8, 1
    block_m = max(block_m, next_power_of_2(group))
    block_n = 64 if row_bytes <= 256 and has_tensor_cores else 32
    # Page ids take every other pipeline stage, so five stages keep two tiles of keys and values in flight.
    # Shared memory then holds the queries and up to three such pairs.
    stages = 5 if (2 * block_m + 6 * block_n) * row_bytes <= target.shared_bytes else 3
    programs = programs_each * target.multiprocessors
    return {"programs": programs, "BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": warps, "num_stages": stages}


def _invariant(target: Target, q: Tensor, k_cache: Tensor, *args: Any) -> Config:
    """One tile shape for decode and prefill, and no split keys."""
    return {**default_config(target, q[:1], k_cache, *args[:5], False), "programs": 1}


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
    descriptors: tuple[Any, Any] = (None, None),
) -> Tensor:  # fmt: skip
    (tokens, heads, dim), (page_size, kv_heads), requests = q.shape, k_cache.shape[1:3], len(rows)
    constants, group, block_d = dict(config), heads // kv_heads, max(next_power_of_2(dim), 16)
    # By the shape class, not the shape, so that the whole class runs one variant.
    tiles = kv_heads * cdiv(next_power_of_2(tokens), 1 if uniform else config["BLOCK_M"] // group)
    splits = min(max(constants.pop("programs") // tiles, 1), _MAX_SPLITS)
    if window:
        splits = min(splits, cdiv(window, config["BLOCK_N"]))
    blocks = requests if uniform else tokens // (config["BLOCK_M"] // group) + requests + 1
    if fp8:
        k_cache, v_cache = as_bytes(k_cache), as_bytes(v_cache)
    out = parts = torch.empty_like(q)
    lse = None
    if splits > 1:
        lse = q.new_empty(tokens, heads, splits, dtype=torch.float32)
        parts = lse.new_empty(tokens, heads, splits, dim)
    launch(
        _attention, (blocks * kv_heads, splits), q, k_cache, v_cache, page_ids, rows, query_starts, seq_lens,
        parts, lse, (soft_cap or scale) * math.log2(math.e), tokens, requests, page_ids.stride(0),
        scale / soft_cap if soft_cap else None, sinks, ahead, bias, *descriptors, tree,
        0 if tree is None else tree.shape[1],
        DISTANCES=0 if bias is None else bias.shape[1], WINDOW=window, TWO_WAY=two_way and not uniform,
        KV_HEADS=kv_heads, GROUP=group, DIM=dim, PAGE_SIZE=page_size, UNIFORM=uniform, BLOCK_D=block_d, **constants,
    )  # fmt: skip
    return out if lse is None else merged(parts, lse, out)


def merged(parts: Tensor, lse: Tensor, out: Tensor, total: Tensor | None = None) -> Tensor:
    """parts [tokens, heads, splits, dim], weighed by their log-sum-exp in base 2, into `out`.

    total [tokens, heads] gets the log-sum-exp of the whole, in base e.
    """
    tokens, heads, splits, dim = parts.shape
    block_d = max(next_power_of_2(dim), 16)
    block_h = max(128 // block_d, 1)
    launch(
        _merge_splits, (tokens, cdiv(heads, block_h)), parts, lse, out, total, splits,
        HEADS=heads, DIM=dim, BLOCK_H=block_h, BLOCK_D=block_d,
    )  # fmt: skip
    return out


_TMA_SPACE = Space(programs=(132, 264), BLOCK_M=(64, 128), BLOCK_N=(64, 128), num_warps=(4, 8), num_stages=(3, 5))


@attention.implementation("tma", space=_TMA_SPACE, default=default_config)
def _launch_tma(q: Tensor, k_cache: Tensor, v_cache: Tensor, *args: Any) -> Tensor:
    """A tile is at most a page, so this needs pages of 64 tokens or more to pay. Other shapes load as usual."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    *layout, config = args
    page_size, _, dim = k_cache.shape[1:]
    descriptors: Any = None, None
    if page_size % 16 == 0 and dim in (16, 32, 64, 128, 256):
        config = {**config, "BLOCK_N": math.gcd(config["BLOCK_N"], page_size)}
        pools = (cache.flatten(2).flatten(0, 1) for cache in (k_cache, v_cache))
        descriptors = tuple(TensorDescriptor.from_tensor(pool, [config["BLOCK_N"], dim]) for pool in pools)
    return launch_attention(q, k_cache, v_cache, *layout, config, descriptors=descriptors)  # type: ignore[call-arg, misc]
