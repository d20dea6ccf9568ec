"""Latent attention in Triton.

A tile's rows are the heads of one token, or of a few, and a tile of entries is loaded once to serve as keys and as
values. A row is read in two parts, the value and the rest, because 576 is no power of two. The grid and the split
keys are as in attention_triton.py.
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
    # Programs that read the same entries are neighbours, so all but the first find them in the L2 cache.
    GROUP: tl.constexpr = min(HEADS, BLOCK_M)
    TEAM: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    block = tl.program_id(0) // TEAM
    if UNIFORM:
        start, count, seq_len, row = block, 1, tl.load(seq_lens + block), tl.load(rows + block)
        position = seq_len - 1
    else:
        block = tl.num_programs(0) // TEAM - 1 - block
        start, end, seq_len, row = find_block(block, rows, query_starts, seq_lens, num_tokens, num_requests, TOKENS)
        if start >= end:
            return
        count = 1 if TOKENS == 1 else tl.minimum(end - start, TOKENS)  # a constant takes no register
        position = seq_len - (end - start)

    lanes, values, rest = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_V)[None, :], VALUE + tl.arange(0, BLOCK_R)[None, :]
    heads = tl.program_id(0) % TEAM * GROUP + lanes % GROUP
    live = (lanes < count * GROUP) & (heads < HEADS)
    # With one token in the tile, its mask is one row that all heads share.
    steps = tl.zeros([1], tl.int32) if TOKENS == 1 else tl.minimum(lanes // GROUP, count - 1)
    places = (start + steps).to(tl.int64) * HEADS + heads
    q_value = tl.load(q + places[:, None] * WIDTH + values, mask=live[:, None] & (values < VALUE), other=0.0)
    if WIDTH > VALUE:
        q_rest = tl.load(q + places[:, None] * WIDTH + rest, mask=live[:, None] & (rest < WIDTH), other=0.0)

    positions, lowest, oldest = position + steps, position, 0
    if tree is not None:
        tree += (start + steps) * num_nodes
        root = seq_len - num_nodes
        positions, lowest = root + tl.load(tree), tl.minimum(position, root + 1)
    if WINDOW:
        oldest = tl.maximum(lowest - WINDOW + 1, 0) // RATIO
    num_entries = tl.where(seq_len > 0, position + count, 0) // RATIO
    if selected is not None:
        selected += start.to(tl.int64) * SELECTED
        skipped, num_tiles = 0, tl.where(num_entries > 0, (SELECTED + BLOCK_N - 1) // BLOCK_N, 0)
    else:
        skipped = oldest // BLOCK_N
        num_tiles = (num_entries + BLOCK_N - 1) // BLOCK_N - skipped
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    first, last = skipped + split * num_tiles // num_splits, skipped + (split + 1) * num_tiles // num_splits

    acc = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
    # A finite start keeps a row that sees nothing free of NaN.
    peak, mass = tl.full([BLOCK_M], -1e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + heads, mask=live, other=0.0).to(tl.float32) * _LOG2_E
        counts = (split == 0) & (seq_len > 0)
        peak, mass = tl.where(counts, tl.maximum(sink, peak), peak), tl.where(counts, 1.0, mass)
    unmasked = (position + 1) // RATIO // BLOCK_N if selected is None and tree is None and not WINDOW else 0
    pages = page_ids + row.to(tl.int64) * pages_stride
    for tile in range(first, last):
        numbers = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        if selected is not None:
            numbers = tl.load(selected + numbers, mask=numbers < SELECTED, other=-1)
        # An entry past the request or before its window may hold anything, NaN included, so it is never loaded.
        held, ends = (numbers >= oldest) & (numbers < num_entries), numbers * RATIO + RATIO - 1
        page = tl.load(pages + ends // PAGE_SIZE, mask=held, other=0).to(tl.int64)
        entries = cache + (page * ((PAGE_SIZE + RATIO - 1) // RATIO) + ends % PAGE_SIZE // RATIO)[:, None] * WIDTH
        v = widen(tl.load(entries + values, mask=held[:, None] & (values < VALUE), other=0.0), q_value.dtype)
        # Where one product feeds another, the compiler has each group of four warps compute all of the first. Scaling
        # the two parts apart, and the branch below, hide that from it, so each group computes half of the scores.
        scores = tl.dot(q_value, tl.trans(v), input_precision="ieee") * scale
        if WIDTH > VALUE:
            k = widen(tl.load(entries + rest, mask=held[:, None] & (rest < WIDTH), other=0.0), q_value.dtype)
            scores += tl.dot(q_rest, tl.trans(k), input_precision="ieee") * scale
        if tile >= unmasked:
            back = positions[:, None] - ends[None, :]
            if tree is not None:
                is_node = (held & (ends >= root))[None, :]
                back = tl.where(is_node, tl.load(tree[:, None] + (ends - root)[None, :], mask=is_node, other=0), back)
            visible = held[None, :] & (back >= 0)
            if WINDOW:
                visible = visible & (back < WINDOW)
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
        peak = new_peak

    acc, total = acc * (1.0 / tl.where(mass == 0, 1.0, mass))[:, None], peak + tl.log2(mass)
    # Not from `places`, which would hold registers through the loop, and wide tiles have none to spare.
    places = ((start + steps).to(tl.int64) * num_splits * HEADS + split) + heads * num_splits
    tl.store(lse + places, total if SPLIT else total / _LOG2_E, mask=live)
    if SPLIT:
        live = live & (mass > 0)
    tl.store(
        out + places[:, None] * VALUE + values, acc.to(out.dtype.element_ty), mask=live[:, None] & (values < VALUE)
    )


def _default(target: Target, q: Tensor, *args: Any) -> Config:
    """Wide tiles read an entry once for 64 heads. Narrow ones fill the GPU with fewer splits, whose parts are large."""
    rows = q.shape[1] * (1 if args[5] else next_power_of_2(len(q)))
    row_bytes = q.shape[2] * q.element_size()
    is_wide = target.capability >= 90 and row_bytes <= 1152 and rows >= 64 and next_power_of_2(len(q)) * rows >= 1024
    block_m, block_n = 64 if is_wide else 16, 32 if 80 * row_bytes <= target.shared_bytes else 16
    stages = 5 if (block_m + 4 * block_n) * row_bytes <= target.shared_bytes else 2
    shape = {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": 8 if is_wide else 4, "num_stages": stages}
    # Two narrow programs fit on a multiprocessor, but more splits pay only if the heads are few.
    return {"programs": target.multiprocessors * (2 if q.shape[1] <= 16 and not is_wide else 1), **shape}


def _invariant(target: Target, q: Tensor, *args: Any) -> Config:
    """One tile shape for decode and prefill, and no split keys."""
    return {**_default(target, q[:1], *args[:5], True), "programs": 1}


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
    (tokens, heads, width), requests, constants = q.shape, len(rows), dict(config)
    listed = 0 if selected is None else selected.shape[1]
    if uniform or listed:  # a tile is one token's, so rows beyond its heads would be idle
        constants["BLOCK_M"] = min(config["BLOCK_M"], max(next_power_of_2(heads), 16))
    if listed and config.get("num_stages", 0) > 3:  # the selection is loaded before the page ids, and takes stages too
        constants["num_stages"] += 2
    each = 1 if uniform or listed else max(constants["BLOCK_M"] // heads, 1)
    team = cdiv(heads, constants["BLOCK_M"])
    # By the shape class, not the shape, so that the whole class runs one variant.
    splits = min(max(constants.pop("programs") // (team * cdiv(next_power_of_2(tokens), each)), 1), _MAX_SPLITS)
    if most := listed or cdiv(window, ratio):
        splits = min(splits, cdiv(most, config["BLOCK_N"]))
    parts, sums = out, lse = empty_outputs(q, value_width)
    if splits > 1:
        parts, sums = lse.new_empty(tokens, heads, splits, value_width), lse.new_empty(tokens, heads, splits)
    launch(
        _latent_attention, ((requests if uniform else tokens // each + requests + 1) * team, splits),
        q, as_bytes(cache) if fp8 else cache, page_ids, rows, query_starts, seq_lens, parts, sums,
        None if selected is None else selected.contiguous(), tree, sinks, scale * math.log2(math.e),
        tokens, requests, 0 if tree is None else tree.shape[1], page_ids.stride(0),
        HEADS=heads, WIDTH=width, VALUE=value_width, PAGE_SIZE=page_size, WINDOW=window, RATIO=ratio, SELECTED=listed,
        UNIFORM=uniform, SPLIT=splits > 1, TOKENS=each, BLOCK_V=max(next_power_of_2(value_width), 16),
        BLOCK_R=max(next_power_of_2(width - value_width), 16), **constants,
    )  # fmt: skip
    return (merge_splits(parts, sums, out, lse) if splits > 1 else out), lse
