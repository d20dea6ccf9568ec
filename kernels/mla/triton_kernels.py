"""Latent attention with absorbed weights, in Triton.

A tile's rows are the heads of one token, or of a few. A tile of entries is loaded once, to serve as keys and as
values. An entry is read in two parts, the value and the rest, because DeepSeek's width of 576 is no power of two. The
grid and the names are as in attention/triton_kernels.py, and splits.py shares out a request's entries.

A softmax subtracts a *shift* from a row's scores before it takes their exponentials. The online softmax shifts by the
running maximum, so for every tile the warps must agree on a new one and rescale their sums. Tiles of 64 heads are bound
by the multiprocessor, so this costs them time. With FIXED_SHIFT the shift stays at the first tile's maximum, much as in
FlashDecoding++. That loses no precision, since bfloat16 has the exponents of float32. If a later score is about 55 or
more above the shift, the program starts again with the online softmax.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.attention.fp8_cache import as_bytes, widen
from tritium.kernels.attention.triton_kernels import find_block
from tritium.kernels.mla.op import empty_outputs, latent_attention
from tritium.kernels.mla.splits import Splits, find_split, merge_parts
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Space
from tritium.kernels.runtime.target import Target

_LOG2_E = tl.constexpr(math.log2(math.e))
_MAX_ROW_SUM = tl.constexpr(2.0**80)  # times any plausible value, it is still far from float32's limit


class _Queries(NamedTuple):
    """A program's tile of queries."""

    value_part: tl.tensor  # [BLOCK_M, BLOCK_V]: the columns that meet an entry's value
    rest: tl.tensor  # [BLOCK_M, BLOCK_R]
    scale: tl.tensor  # of the scores, to base 2
    positions: tl.tensor  # [BLOCK_M], or [1] if all rows are one token's
    tree_root: tl.tensor  # the position of a draft tree's root
    first_masked_tile: tl.tensor  # every query sees the whole of each tile before this one


class _Entries(NamedTuple):
    """The entries that a program may load: those of one request, from `first` up to `end`."""

    cache: tl.tensor
    page_table: tl.tensor
    first: tl.tensor
    end: tl.tensor


@jit()
def _locate(
    entries: _Entries, tile: tl.tensor, entry_ids: tl.tensor, entry_mask: tl.tensor,
    WIDTH: tl.constexpr, PAGE_SIZE: tl.constexpr, RATIO: tl.constexpr, CONSECUTIVE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return pointers [BLOCK_N, 1] to a tile's entries. The divisions are unsigned, which takes fewer instructions."""
    if CONSECUTIVE and RATIO == 1 and (BLOCK_N % PAGE_SIZE == 0 or PAGE_SIZE % BLOCK_N == 0):
        # The same as below, in a form from which the compiler sees which entries share a page.
        tile_start = tile.to(tl.uint32) * BLOCK_N
        page_indices = (tile_start // PAGE_SIZE).to(tl.int32) + tl.arange(0, BLOCK_N) // PAGE_SIZE
        page_mask = page_indices * PAGE_SIZE < entries.end
        in_page = tile_start % PAGE_SIZE + tl.arange(0, BLOCK_N) % PAGE_SIZE
    else:
        entry_positions = (entry_ids * RATIO + RATIO - 1).to(tl.uint32)
        page_indices = entry_positions // PAGE_SIZE
        page_mask = entry_mask
        in_page = entry_positions % PAGE_SIZE // RATIO
    pages = tl.load(entries.page_table + page_indices, mask=page_mask, other=0)
    page_ptrs = entries.cache + pages.to(tl.int64) * ((PAGE_SIZE + RATIO - 1) // RATIO * WIDTH)
    return (page_ptrs + in_page.to(tl.int32) * WIDTH)[:, None]


@jit()
def _score_tile(
    tile: tl.tensor, queries: _Queries, entries: _Entries, selected: tl.tensor, tree: tl.tensor,
    WIDTH: tl.constexpr, VALUE: tl.constexpr, PAGE_SIZE: tl.constexpr, WINDOW: tl.constexpr, RATIO: tl.constexpr,
    SELECTED: tl.constexpr, BLOCK_N: tl.constexpr,
) -> Any:  # fmt: skip
    """Load a tile of entries. Return its masked scores [BLOCK_M, BLOCK_N] and its values [BLOCK_N, BLOCK_V]."""
    entry_ids = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    if selected is not None:
        entry_ids = tl.load(selected + entry_ids, mask=entry_ids < SELECTED, other=-1)
    # An entry past the request or before its window may hold anything, NaN included, so it is never loaded.
    entry_mask = entry_ids < entries.end
    if WINDOW or selected is not None:
        entry_mask = entry_mask & (entry_ids >= entries.first)
    entry_ptrs = _locate(entries, tile, entry_ids, entry_mask, WIDTH, PAGE_SIZE, RATIO, selected is None, BLOCK_N)
    offs_v = tl.arange(0, queries.value_part.shape[1])[None, :]
    v = tl.load(entry_ptrs + offs_v, mask=entry_mask[:, None] & (offs_v < VALUE), other=0.0)
    v = widen(v, queries.value_part.dtype)

    # Where one product feeds another, the compiler has each group of four warps compute all of the first. Scaling the
    # two parts apart, and the branch below, hide that from it, so each group computes half of the scores.
    scores = tl.dot(queries.value_part, tl.trans(v), input_precision="ieee") * queries.scale
    if WIDTH > VALUE:
        offs_rest = VALUE + tl.arange(0, queries.rest.shape[1])[None, :]
        k_rest = tl.load(entry_ptrs + offs_rest, mask=entry_mask[:, None] & (offs_rest < WIDTH), other=0.0)
        k_rest = widen(k_rest, v.dtype)
        scores += tl.dot(queries.rest, tl.trans(k_rest), input_precision="ieee") * queries.scale
    if tile >= queries.first_masked_tile:
        entry_positions = entry_ids * RATIO + RATIO - 1
        distances = queries.positions[:, None] - entry_positions[None, :]
        if tree is not None:
            nodes = (entry_positions - queries.tree_root)[None, :]
            is_node = entry_mask[None, :] & (nodes >= 0)
            distances = tl.where(is_node, tl.load(tree[:, None] + nodes, mask=is_node, other=0), distances)
        visible = entry_mask[None, :] & (distances >= 0)
        if WINDOW:
            visible = visible & (distances < WINDOW)
        scores = tl.where(visible, scores, float("-inf"))
    return scores, v


@jit()
def _store(
    out: tl.tensor, lse: tl.tensor, out_rows: tl.tensor, values: tl.tensor, log_sums: tl.tensor, row_mask: tl.tensor,
    VALUE: tl.constexpr,
) -> None:  # fmt: skip
    """Store a tile's values [BLOCK_M, BLOCK_V] and their log-sum-exp [BLOCK_M], as a result or as a part."""
    offs_v = tl.arange(0, values.shape[1])[None, :]
    mask = row_mask[:, None] & (offs_v < VALUE)
    tl.store(lse + out_rows, log_sums, mask=row_mask)
    tl.store(out + out_rows[:, None] * VALUE + offs_v, values.to(out.dtype.element_ty), mask=mask)


@jit("num_tokens", "num_requests", "num_nodes", "num_workers")
def _latent_attention(
    q: tl.tensor, cache: tl.tensor, page_ids: tl.tensor, rows: tl.tensor, query_starts: tl.tensor,
    seq_lens: tl.tensor, out: tl.tensor, lse: tl.tensor, parts: tl.tensor, part_lse: tl.tensor,
    selected: tl.tensor, tree: tl.tensor, sinks: tl.tensor, scale: tl.tensor, num_tokens: tl.tensor,
    num_requests: tl.tensor, num_nodes: tl.tensor, num_workers: tl.tensor, pages_stride: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUE: tl.constexpr, PAGE_SIZE: tl.constexpr, WINDOW: tl.constexpr,
    RATIO: tl.constexpr, SELECTED: tl.constexpr, UNIFORM: tl.constexpr, TOKENS: tl.constexpr,
    FIXED_SHIFT: tl.constexpr, BLOCK_REQUESTS: tl.constexpr,
    BLOCK_V: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program attends from a block of TOKENS queries, for up to BLOCK_M heads, over one split of the entries.

    The grid is (blocks * groups of heads, even splits). Programs that read the same entries are neighbours, so all but
    the first find them in the L2 cache. With BLOCK_REQUESTS, the splits are by length and each is a block.
    """
    # Find the block's tokens.
    GROUP: tl.constexpr = min(HEADS, BLOCK_M)  # heads in a tile
    NUM_GROUPS: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    block = tl.program_id(0) // NUM_GROUPS
    split = tl.program_id(1)
    num_splits = tl.num_programs(1)
    if UNIFORM:  # a block is one request and its one token
        first_token = block
        if BLOCK_REQUESTS:
            first_token, split, num_splits = find_split(
                block, tl.arange(0, BLOCK_REQUESTS), seq_lens, num_requests, num_workers, BLOCK_N * RATIO
            )
            if first_token >= num_requests:
                return
        num_queries = 1
        seq_len = tl.load(seq_lens + first_token)
        row = tl.load(rows + first_token)
        first_position = seq_len - 1
    else:
        block = tl.num_programs(0) // NUM_GROUPS - 1 - block
        first_token, query_end, seq_len, row = find_block(
            block, rows, query_starts, seq_lens, num_tokens, num_requests, TOKENS
        )
        if first_token >= query_end:
            return
        num_queries = 1 if TOKENS == 1 else tl.minimum(query_end - first_token, TOKENS)  # a constant takes no register
        first_position = seq_len - (query_end - first_token)

    offs_m = tl.arange(0, BLOCK_M)
    offs_v = tl.arange(0, BLOCK_V)[None, :]
    offs_rest = VALUE + tl.arange(0, BLOCK_R)[None, :]
    heads = tl.program_id(0) % NUM_GROUPS * GROUP + offs_m % GROUP
    row_mask = (offs_m < num_queries * GROUP) & (heads < HEADS)
    # With one token in the tile, its mask is one row that all heads share.
    token_offsets = tl.zeros([1], tl.int32) if TOKENS == 1 else tl.minimum(offs_m // GROUP, num_queries - 1)
    q_rows = (first_token + token_offsets).to(tl.int64) * HEADS + heads
    value_mask = row_mask[:, None] & (offs_v < VALUE)
    q_ptrs = q + q_rows[:, None] * WIDTH
    q_value = tl.load(q_ptrs + offs_v, mask=value_mask, other=0.0)
    q_rest = q_value  # unused unless an entry has a rest
    if WIDTH > VALUE:
        q_rest = tl.load(q_ptrs + offs_rest, mask=row_mask[:, None] & (offs_rest < WIDTH), other=0.0)

    # Work out this split's tiles: of the request's entries, or with `selected` of the query's list.
    positions = first_position + token_offsets
    min_position = first_position
    first_entry = 0
    tree_root = seq_len - num_nodes
    if tree is not None:
        tree += (first_token + token_offsets) * num_nodes
        positions = tree_root + tl.load(tree)  # a node's distance to the root is its depth
        min_position = tl.minimum(first_position, tree_root + 1)
    if WINDOW:
        first_entry = tl.maximum(min_position - WINDOW + 1, 0) // RATIO
    num_entries = tl.where(seq_len > 0, first_position + num_queries, 0) // RATIO
    if selected is not None:
        selected += first_token.to(tl.int64) * SELECTED
        skipped_tiles = 0
        num_tiles = tl.where(num_entries > 0, (SELECTED + BLOCK_N - 1) // BLOCK_N, 0)
    else:
        skipped_tiles = first_entry // BLOCK_N
        num_tiles = (num_entries + BLOCK_N - 1) // BLOCK_N - skipped_tiles
    first_tile = skipped_tiles + split * num_tiles // num_splits
    end_tile = skipped_tiles + (split + 1) * num_tiles // num_splits

    # A split without entries masks one whole tile. If the loop could be skipped, the assembler would have each product
    # on the tensor cores wait for the one before.
    num_entries = tl.where(first_tile < end_tile, num_entries, 0)
    end_tile = tl.maximum(end_tile, first_tile + 1)
    tl.assume(first_tile < end_tile)
    first_masked_tile = 0
    if selected is None and tree is None and not WINDOW:
        first_masked_tile = tl.minimum((first_position + 1) // RATIO, num_entries) // BLOCK_N
    queries = _Queries(q_value, q_rest, scale, positions, tree_root, first_masked_tile)
    entries = _Entries(cache, page_ids + row.to(tl.int64) * pages_stride, first_entry, num_entries)

    # A finite start keeps a row that sees nothing free of NaN.
    shift = tl.full([BLOCK_M], -1e30, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + heads, mask=row_mask, other=0.0).to(tl.float32) * _LOG2_E
        sink = tl.where((split == 0) & (seq_len > 0), sink, float("-inf"))
        shift = tl.maximum(sink, shift)
    acc = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)  # by column, so that warps add theirs up only at the end

    if FIXED_SHIFT:
        first_scores, _ = _score_tile(
            first_tile, queries, entries, selected, tree, WIDTH, VALUE, PAGE_SIZE, WINDOW, RATIO, SELECTED, BLOCK_N
        )
        shift = tl.maximum(shift, tl.max(first_scores, 1))
        for tile in range(first_tile, end_tile):
            scores, v = _score_tile(
                tile, queries, entries, selected, tree, WIDTH, VALUE, PAGE_SIZE, WINDOW, RATIO, SELECTED, BLOCK_N
            )
            probs = tl.exp2(scores - shift[:, None])
            sums += probs
            acc = tl.dot(probs.to(v.dtype), v, acc, input_precision="ieee")
        is_in_range = tl.max(tl.sum(sums, 1), 0) < _MAX_ROW_SUM
        acc = tl.where(is_in_range, acc, 0.0)
        sums = tl.where(is_in_range, sums, 0.0)
        end_tile = tl.where(is_in_range, first_tile, end_tile)  # which leaves nothing for the online softmax

    for tile in range(first_tile, end_tile):
        scores, v = _score_tile(
            tile, queries, entries, selected, tree, WIDTH, VALUE, PAGE_SIZE, WINDOW, RATIO, SELECTED, BLOCK_N
        )
        new_shift = tl.maximum(shift, tl.max(scores, 1))
        probs = tl.exp2(scores - new_shift[:, None])
        rescale = tl.exp2(shift - new_shift)[:, None]
        sums = sums * rescale + probs
        acc = tl.dot(probs.to(v.dtype), v, acc * rescale, input_precision="ieee")
        shift = new_shift

    row_sum = tl.sum(sums, 1)
    if sinks is not None:
        row_sum += tl.exp2(sink - shift)
    acc = acc * (1.0 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
    log2_sum = shift + tl.log2(row_sum)
    # Not from `q_rows`, which would hold registers through the loop, and wide tiles have none to spare.
    tokens = (first_token + token_offsets).to(tl.int64)
    if BLOCK_REQUESTS:
        if num_splits == 1:
            _store(out, lse, tokens * HEADS + heads, acc, log2_sum / _LOG2_E, row_mask, VALUE)
        else:
            _store(parts, part_lse, block.to(tl.int64) * HEADS + heads, acc, log2_sum, row_mask, VALUE)
    elif parts is None:
        _store(out, lse, tokens * HEADS + heads, acc, log2_sum / _LOG2_E, row_mask, VALUE)
    else:
        _store(parts, part_lse, (tokens * num_splits + split) * HEADS + heads, acc, log2_sum, row_mask, VALUE)


def _choose_config(target: Target, q: Tensor, cache: Tensor, uniform: bool) -> Config:
    """Choose between wide tiles and narrow ones.

    Wide tiles read an entry once for 64 heads. Narrow ones fill the GPU with fewer splits, whose parts are large.
    """
    num_tokens = next_power_of_2(len(q))
    heads = q.shape[1]
    num_rows = heads if uniform else heads * num_tokens  # that may read the same entries
    row_bytes = q.shape[2] * q.element_size()
    # Some GPUs after sm_90, such as sm_120, have less than half of its shared memory.
    has_room = target.capability >= 90 and row_bytes <= 1152 and 192 * row_bytes <= target.shared_bytes
    is_wide = has_room and num_rows >= 64 and num_tokens * num_rows >= 1024
    block_m = 64 if is_wide else 16
    block_n = 32 if 80 * row_bytes <= target.shared_bytes else 16
    num_stages = 5 if (block_m + 4 * block_n) * row_bytes <= target.shared_bytes else 2
    if cache.element_size() == 1 and 192 * row_bytes <= target.shared_bytes:
        block_n = 64  # FP8 entries leave room for longer tiles, for which the queries are read half as often
    # Two narrow programs fit on a multiprocessor, but more splits pay only if the heads are few.
    programs_per_multiprocessor = 2 if heads <= 16 and not is_wide else 1
    return {
        "programs": target.multiprocessors * programs_per_multiprocessor,
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "num_warps": 8 if is_wide else 4,
        "num_stages": num_stages,
    }


def _default(
    target: Target, q: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
    uniform: bool, *_: Any,
) -> Config:  # fmt: skip
    return _choose_config(target, q, cache, uniform)


def _invariant(target: Target, q: Tensor, cache: Tensor, *_: Any) -> Config:
    """Return the batch-invariant configuration: one tile shape for decode and prefill, and no split keys."""
    return {**_choose_config(target, q[:1], cache, uniform=True), "programs": 1}


_SPACE = Space(
    programs=(1, 132, 264, 528), BLOCK_M=(16, 32, 64), BLOCK_N=(16, 32, 64), num_warps=(4, 8), num_stages=(2, 3, 5)
)


@latent_attention.implementation("triton", space=_SPACE, default=_default, invariant=_invariant)
def launch_latent_attention(
    q: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool,
    scale: float, value_width: int, page_size: int, config: Config,
    window: int = 0, ratio: int = 1, selected: Tensor | None = None, tree: Tensor | None = None,
    sinks: Tensor | None = None, fp8: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Run `latent_attention` in Triton."""
    num_tokens, heads, width = q.shape
    num_requests = len(rows)
    num_selected = 0 if selected is None else selected.shape[1]
    constants = dict(config)

    if uniform or num_selected:  # a tile is one token's, so rows beyond its heads would be idle
        constants["BLOCK_M"] = min(config["BLOCK_M"], max(next_power_of_2(heads), 16))
        tokens_per_block = 1
    else:
        tokens_per_block = max(config["BLOCK_M"] // heads, 1)
    # float16 has too few exponents for a fixed shift, and a window too few tiles to pay for finding one.
    suits_fixed_shift = constants["BLOCK_M"] >= 64 and q.dtype != torch.float16 and not window
    constants["FIXED_SHIFT"] = suits_fixed_shift and not (fp8 and num_selected)  # where its extra loop would spill
    if num_selected and config.get("num_stages", 0) > 3:
        constants["num_stages"] += 2  # the selection is loaded before the page ids, and takes stages too
    num_blocks = num_requests if uniform else num_tokens // tokens_per_block + num_requests + 1
    num_head_groups = cdiv(heads, constants["BLOCK_M"])

    num_workers = constants.pop("programs") // num_head_groups
    max_entries = num_selected or cdiv(window, ratio)
    if uniform and not max_entries:
        splits = Splits.by_length(num_workers, num_requests)
    else:
        full_blocks = cdiv(next_power_of_2(num_tokens), tokens_per_block)
        splits = Splits.even(num_workers, full_blocks, cdiv(max_entries, config["BLOCK_N"]))

    out, lse = empty_outputs(q, value_width)
    parts = splits.allocate_parts(out)
    if fp8:
        cache = as_bytes(cache)
    if selected is not None:
        selected = selected.contiguous()
    num_nodes = 0 if tree is None else tree.shape[1]
    grid = ((num_blocks + splits.num_workers) * num_head_groups, splits.per_token)
    launch(
        _latent_attention, grid, q, cache, page_ids, rows, query_starts, seq_lens, out, lse, *parts,
        selected, tree, sinks, scale * math.log2(math.e), num_tokens, num_requests, num_nodes, splits.num_workers,
        page_ids.stride(0), HEADS=heads, WIDTH=width, VALUE=value_width, PAGE_SIZE=page_size, WINDOW=window,
        RATIO=ratio, SELECTED=num_selected, UNIFORM=uniform, TOKENS=tokens_per_block,
        BLOCK_REQUESTS=splits.block_requests, BLOCK_V=max(next_power_of_2(value_width), 16),
        BLOCK_R=max(next_power_of_2(width - value_width), 16), **constants,
    )  # fmt: skip
    merge_parts(splits, parts, out, lse, seq_lens, config["BLOCK_N"] * ratio)
    return out, lse
