"""Latent attention with absorbed weights, in Triton.

A tile's rows are the heads of one token, or of a few. A tile of entries is loaded once, to serve as keys and as
values. An entry is read in two parts, the value and the rest, because DeepSeek's width of 576 is no power of two. The
grid, the split keys and the names are as in attention/triton_kernels.py.
"""

import math
from typing import Any

from torch import Tensor

from tritium.kernels.attention.fp8_cache import as_bytes, widen
from tritium.kernels.attention.triton_kernels import find_block, merge_splits
from tritium.kernels.mla.op import empty_outputs, latent_attention
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Space
from tritium.kernels.runtime.target import Target

_MAX_SPLITS = 64
_LOG2_E = tl.constexpr(math.log2(math.e))


@jit("num_tokens", "num_requests", "num_nodes")
def _latent_attention(
    q: tl.tensor, cache: tl.tensor, page_ids: tl.tensor, rows: tl.tensor, query_starts: tl.tensor,
    seq_lens: tl.tensor, out: tl.tensor, lse: tl.tensor, selected: tl.tensor, tree: tl.tensor, sinks: tl.tensor,
    scale: tl.tensor, num_tokens: tl.tensor, num_requests: tl.tensor, num_nodes: tl.tensor, pages_stride: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUE: tl.constexpr, PAGE_SIZE: tl.constexpr, WINDOW: tl.constexpr,
    RATIO: tl.constexpr, SELECTED: tl.constexpr, UNIFORM: tl.constexpr, SPLIT: tl.constexpr, TOKENS: tl.constexpr,
    BLOCK_V: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program attends from a block of TOKENS queries, for up to BLOCK_M heads, over one split of the entries.

    The grid is (blocks * groups of heads, splits). Programs that read the same entries are neighbours, so all but the
    first find them in the L2 cache. With SPLIT, `out` and `lse` have an axis of splits, and `lse` is in base 2.
    """
    # Find the block's tokens.
    GROUP: tl.constexpr = min(HEADS, BLOCK_M)  # heads in a tile
    NUM_GROUPS: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    block = tl.program_id(0) // NUM_GROUPS
    if UNIFORM:  # a block is one request and its one token
        first_token = block
        num_queries = 1
        seq_len = tl.load(seq_lens + block)
        row = tl.load(rows + block)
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
    if WIDTH > VALUE:
        q_rest = tl.load(q_ptrs + offs_rest, mask=row_mask[:, None] & (offs_rest < WIDTH), other=0.0)

    # Work out this split's tiles: of the request's entries, or with `selected` of the query's list.
    positions = first_position + token_offsets
    min_position = first_position
    first_entry = 0
    if tree is not None:
        tree += (first_token + token_offsets) * num_nodes
        tree_root = seq_len - num_nodes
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
    split = tl.program_id(1)
    num_splits = tl.num_programs(1)
    first_tile = skipped_tiles + split * num_tiles // num_splits
    end_tile = skipped_tiles + (split + 1) * num_tiles // num_splits

    acc = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
    # A finite start keeps a row that sees nothing free of NaN.
    row_max = tl.full([BLOCK_M], -1e30, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + heads, mask=row_mask, other=0.0).to(tl.float32) * _LOG2_E
        has_sink = (split == 0) & (seq_len > 0)
        row_max = tl.where(has_sink, tl.maximum(sink, row_max), row_max)
        row_sum = tl.where(has_sink, 1.0, row_sum)
    first_masked_tile = 0
    if selected is None and tree is None and not WINDOW:
        first_masked_tile = (first_position + 1) // RATIO // BLOCK_N
    page_table = page_ids + row.to(tl.int64) * pages_stride
    for tile in range(first_tile, end_tile):
        entry_ids = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        if selected is not None:
            entry_ids = tl.load(selected + entry_ids, mask=entry_ids < SELECTED, other=-1)
        # An entry past the request or before its window may hold anything, NaN included, so it is never loaded.
        entry_mask = (entry_ids >= first_entry) & (entry_ids < num_entries)
        entry_positions = entry_ids * RATIO + RATIO - 1
        pages = tl.load(page_table + entry_positions // PAGE_SIZE, mask=entry_mask, other=0).to(tl.int64)
        slots = pages * ((PAGE_SIZE + RATIO - 1) // RATIO) + entry_positions % PAGE_SIZE // RATIO
        entry_ptrs = cache + slots[:, None] * WIDTH
        v = tl.load(entry_ptrs + offs_v, mask=entry_mask[:, None] & (offs_v < VALUE), other=0.0)
        v = widen(v, q_value.dtype)

        # Where one product feeds another, the compiler has each group of four warps compute all of the first. Scaling
        # the two parts apart, and the branch below, hide that from it, so each group computes half of the scores.
        scores = tl.dot(q_value, tl.trans(v), input_precision="ieee") * scale
        if WIDTH > VALUE:
            k_rest = tl.load(entry_ptrs + offs_rest, mask=entry_mask[:, None] & (offs_rest < WIDTH), other=0.0)
            k_rest = widen(k_rest, q_value.dtype)
            scores += tl.dot(q_rest, tl.trans(k_rest), input_precision="ieee") * scale
        if tile >= first_masked_tile:
            distances = positions[:, None] - entry_positions[None, :]
            if tree is not None:
                is_node = (entry_mask & (entry_positions >= tree_root))[None, :]
                node_distances = tl.load(tree[:, None] + (entry_positions - tree_root)[None, :], mask=is_node, other=0)
                distances = tl.where(is_node, node_distances, distances)
            visible = entry_mask[None, :] & (distances >= 0)
            if WINDOW:
                visible = visible & (distances < WINDOW)
            scores = tl.where(visible, scores, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        acc = tl.dot(probs.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        row_max = new_max

    acc = acc * (1.0 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
    log2_sum = row_max + tl.log2(row_sum)
    # Not from `q_rows`, which would hold registers through the loop, and wide tiles have none to spare.
    out_rows = ((first_token + token_offsets).to(tl.int64) * num_splits * HEADS + split) + heads * num_splits
    tl.store(lse + out_rows, log2_sum if SPLIT else log2_sum / _LOG2_E, mask=row_mask)
    if SPLIT:
        row_mask = row_mask & (row_sum > 0)
    out_mask = row_mask[:, None] & (offs_v < VALUE)
    tl.store(out + out_rows[:, None] * VALUE + offs_v, acc.to(out.dtype.element_ty), mask=out_mask)


def _choose_config(target: Target, q: Tensor, uniform: bool) -> Config:
    """Choose between wide tiles and narrow ones.

    Wide tiles read an entry once for 64 heads. Narrow ones fill the GPU with fewer splits, whose parts are large.
    """
    num_tokens = next_power_of_2(len(q))
    heads = q.shape[1]
    num_rows = heads if uniform else heads * num_tokens  # that may read the same entries
    row_bytes = q.shape[2] * q.element_size()
    is_wide = target.capability >= 90 and row_bytes <= 1152 and num_rows >= 64 and num_tokens * num_rows >= 1024
    block_m = 64 if is_wide else 16
    block_n = 32 if 80 * row_bytes <= target.shared_bytes else 16
    # Two narrow programs fit on a multiprocessor, but more splits pay only if the heads are few.
    programs_per_multiprocessor = 2 if heads <= 16 and not is_wide else 1
    return {
        "programs": target.multiprocessors * programs_per_multiprocessor,
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "num_warps": 8 if is_wide else 4,
        "num_stages": 5 if (block_m + 4 * block_n) * row_bytes <= target.shared_bytes else 2,
    }


def _default(
    target: Target, q: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
    uniform: bool, *_: Any,
) -> Config:  # fmt: skip
    return _choose_config(target, q, uniform)


def _invariant(target: Target, q: Tensor, *_: Any) -> Config:
    """Return the batch-invariant configuration: one tile shape for decode and prefill, and no split keys."""
    return {**_choose_config(target, q[:1], uniform=True), "programs": 1}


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
    if num_selected and config.get("num_stages", 0) > 3:
        constants["num_stages"] += 2  # the selection is loaded before the page ids, and takes stages too
    num_blocks = num_requests if uniform else num_tokens // tokens_per_block + num_requests + 1
    num_head_groups = cdiv(heads, constants["BLOCK_M"])

    # The splits follow the tuning key's number of tokens, not the step's, so that all steps of a key run one variant.
    unsplit_programs = num_head_groups * cdiv(next_power_of_2(num_tokens), tokens_per_block)
    num_splits = min(max(constants.pop("programs") // unsplit_programs, 1), _MAX_SPLITS)
    max_entries = num_selected or cdiv(window, ratio)
    if max_entries:
        num_splits = min(num_splits, cdiv(max_entries, config["BLOCK_N"]))

    out, lse = empty_outputs(q, value_width)
    parts = out
    part_lse = lse
    if num_splits > 1:
        parts = lse.new_empty(num_tokens, heads, num_splits, value_width)
        part_lse = lse.new_empty(num_tokens, heads, num_splits)
    if fp8:
        cache = as_bytes(cache)
    if selected is not None:
        selected = selected.contiguous()
    num_nodes = 0 if tree is None else tree.shape[1]
    grid = (num_blocks * num_head_groups, num_splits)
    launch(
        _latent_attention, grid, q, cache, page_ids, rows, query_starts, seq_lens, parts, part_lse,
        selected, tree, sinks, scale * math.log2(math.e), num_tokens, num_requests, num_nodes, page_ids.stride(0),
        HEADS=heads, WIDTH=width, VALUE=value_width, PAGE_SIZE=page_size, WINDOW=window, RATIO=ratio,
        SELECTED=num_selected, UNIFORM=uniform, SPLIT=num_splits > 1, TOKENS=tokens_per_block,
        BLOCK_V=max(next_power_of_2(value_width), 16), BLOCK_R=max(next_power_of_2(width - value_width), 16),
        **constants,
    )  # fmt: skip
    if num_splits > 1:
        merge_splits(parts, part_lse, out, lse)
    return out, lse
