"""The indexer's selection in Triton: one kernel scores, and another finds the top entries by radix select.

Scores go to a scratch buffer of bounded size, so a large step runs in slices of its tokens. Grids depend on shapes
alone, and loops on the device's lengths. A query that sees no more entries than it may select is not scored.
"""

from typing import Any

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Space
from tritium.kernels.runtime.target import Target
from tritium.kernels.sparse.indexer import select_entries
from tritium.kernels.sparse.paging import request_of

SCRATCH_SCORES = 1 << 26  # the size of the scratch buffer
_MAX_PARTS = 8  # that one query's scores are cut into


@jit("first_token", "end_token", "num_requests")
def _score_entries(
    q: tl.tensor, weights: tl.tensor, cache: tl.tensor, page_ids: tl.tensor, rows: tl.tensor, query_starts: tl.tensor,
    seq_lens: tl.tensor, scores: tl.tensor, first_token: tl.tensor, end_token: tl.tensor, num_requests: tl.tensor,
    weights_stride: tl.tensor, pages_stride: tl.tensor, scores_stride: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, COUNT: tl.constexpr, PAGE_SIZE: tl.constexpr, RATIO: tl.constexpr,
    UNIFORM: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program scores one split of the entries for BLOCK_Q tokens, which may be of several requests.

    scores [end_token - first_token, entries] gets int32 values that sort as the scores do. A tile has entries for rows,
    and a column for each head of each token, so the sum over heads stays in a warp.
    """
    # Late queries have the most to do, so they go first.
    block_start = first_token + (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_Q
    block_end = tl.minimum(block_start + BLOCK_Q, end_token)
    lanes = tl.arange(0, BLOCK_Q * BLOCK_H)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    tokens = block_start + tl.arange(0, BLOCK_Q)
    lane_tokens = (block_start + lanes // BLOCK_H).to(tl.int64)
    lane_heads = lanes % BLOCK_H
    lane_mask = (lane_tokens < block_end) & (lane_heads < HEADS)
    score_ptrs = scores + (tokens - first_token)[None, :] * scores_stride

    last_request = tl.minimum(request_of(query_starts, num_requests, block_end - 1, UNIFORM), num_requests - 1)
    first_request = request_of(query_starts, num_requests, block_start, UNIFORM)
    for request in range(first_request, last_request + 1):
        query_start = tl.load(query_starts + request)
        query_end = tl.load(query_starts + request + 1)
        # The entries that the request's last query in this block sees.
        num_entries = (tl.load(seq_lens + request) - tl.maximum(query_end - block_end, 0)) // RATIO
        needs_scores = (num_entries > COUNT) & (query_start < query_end)
        num_tiles = tl.where(needs_scores, (num_entries + BLOCK_N - 1) // BLOCK_N, 0)
        split = tl.program_id(1)
        num_splits = tl.num_programs(1)
        first_tile = split * num_tiles // num_splits
        end_tile = (split + 1) * num_tiles // num_splits
        if first_tile < end_tile:
            q_offsets = (lane_tokens * HEADS + lane_heads)[:, None] * DIM + offs_d
            queries = tl.load(q + q_offsets, mask=lane_mask[:, None] & (offs_d < DIM), other=0.0)
            weight_ptrs = weights + lane_tokens * weights_stride + lane_heads
            head_weights = tl.load(weight_ptrs, mask=lane_mask, other=0.0).to(tl.float32)
            page_table = page_ids + tl.load(rows + request) * pages_stride
            in_request = (tokens >= query_start) & (tokens < query_end) & (tokens < block_end)
            for tile in range(first_tile, end_tile):
                entries = tile * BLOCK_N + tl.arange(0, BLOCK_N)
                entry_mask = entries < num_entries
                entry_positions = (entries + 1) * RATIO - 1
                pages = tl.load(page_table + entry_positions // PAGE_SIZE, mask=entry_mask, other=0).to(tl.int64)
                slots = pages * ((PAGE_SIZE + RATIO - 1) // RATIO) + entry_positions % PAGE_SIZE // RATIO
                key_mask = entry_mask[:, None] & (offs_d < DIM)
                keys = tl.load(cache + slots[:, None] * DIM + offs_d, mask=key_mask, other=0.0)
                products = tl.dot(keys, tl.trans(queries), input_precision="ieee")
                head_scores = tl.maximum(products, 0.0) * head_weights[None, :]
                tile_scores = tl.sum(tl.reshape(head_scores, [BLOCK_N, BLOCK_Q, BLOCK_H]), 2)
                bits = tile_scores.to(tl.int32, bitcast=True)
                sortable = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # -0.0 and 0.0 become equal
                tl.store(score_ptrs + entries[:, None], sortable, mask=entry_mask[:, None] & in_request[None, :])


@jit()
def _radix_threshold(scores: tl.tensor, length: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """Find the COUNT-th largest of `length` scores, a byte at a time, until no tie is left to break.

    Returns `prefix`, `shift` and `ties_to_take`. The top scores are those whose `score >> shift` is above `prefix`, and
    the first `ties_to_take` of those where it is equal.
    """
    digits = tl.arange(0, 256)
    # Multiples of `length` are tensors, as values that a loop changes must be.
    prefix = length * 0
    shift = length * 0 + 32
    ties_to_take = length * 0 + COUNT
    num_tied = length
    while (shift > 0) & (num_tied > ties_to_take):
        # Count the tied scores by their next byte. The first byte is signed.
        shift -= 8
        lowest = tl.where(shift == 24, -128, prefix * 256)
        counts = tl.zeros([256], tl.int32)
        for base in range(0, length, BLOCK):
            offsets = base + tl.arange(0, BLOCK)
            prefixes = tl.load(scores + offsets, mask=offsets < length, other=0) >> shift
            is_tied = (offsets < length) & (prefixes >= lowest) & (prefixes <= lowest + 255)
            counts += tl.histogram((prefixes - (lowest & 255)) & 255, 256, mask=is_tied)
        num_higher = num_tied - tl.cumsum(counts, 0)  # than each digit
        digit = tl.sum((num_higher >= ties_to_take).to(tl.int32), 0)
        ties_to_take -= tl.sum(tl.where(digits > digit, counts, 0), 0)
        prefix = lowest + digit
        num_tied = tl.sum(tl.where(digits == digit, counts, 0), 0)
    return prefix, shift, ties_to_take


@jit("first_token", "num_requests", "num_parts")
def _take_best(
    scores: tl.tensor, numbers: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, out: tl.tensor,
    out_scores: tl.tensor, first_token: tl.tensor, num_requests: tl.tensor, num_parts: tl.tensor,
    scores_stride: tl.tensor, COUNT: tl.constexpr, RATIO: tl.constexpr, UNIFORM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program writes the indices of one query's top COUNT entries to `out`, in ascending order.

    A selection may take two rounds. In the first, which has `out_scores`, a program selects from one part of the
    query's scores. The second selects from the parts' winners, and `numbers` has their entries' indices.
    """
    query = tl.program_id(0)
    part = tl.program_id(1)
    request = request_of(query_starts, num_requests, first_token + query, UNIFORM)
    is_real = request < num_requests
    later_queries = tl.load(query_starts + request + 1, mask=is_real, other=0) - 1 - first_token - query
    context_len = tl.where(later_queries >= 0, tl.load(seq_lens + request, mask=is_real, other=0) - later_queries, 0)
    num_visible = context_len // RATIO

    # Find the range of scores to select from. All parts but the last are full, so their winners lie side by side.
    part_len = (tl.maximum((num_visible + num_parts - 1) // num_parts, COUNT) + 15) // 16 * 16
    start = 0
    length = num_visible
    if out_scores is not None:
        start = part * part_len
        length = tl.minimum(num_visible - start, part_len)
        if (num_visible <= COUNT) | (length <= 0):
            return
        out += (query * num_parts + part) * COUNT
        out_scores += (query * num_parts + part) * COUNT
    else:
        out += (first_token + query).to(tl.int64) * COUNT
        if num_visible <= COUNT:
            for base in range(0, COUNT, BLOCK):
                offsets = base + tl.arange(0, BLOCK)
                tl.store(out + offsets, tl.where(offsets < num_visible, offsets, -1), mask=offsets < COUNT)
            return
        if numbers is not None:
            length = num_visible // part_len * COUNT + tl.minimum(num_visible % part_len, COUNT)
    scores += query * scores_stride + start

    # Write each winner after all earlier ones.
    prefix, shift, ties_to_take = _radix_threshold(scores, length, COUNT, BLOCK)
    num_above = length * 0
    num_tied = length * 0
    for base in range(0, length, BLOCK):
        offsets = base + tl.arange(0, BLOCK)
        values = tl.load(scores + offsets, mask=offsets < length, other=0)
        prefixes = tl.where(shift == 32, 0, values >> (shift & 31))
        is_above = (offsets < length) & (prefixes > prefix)
        is_tied = (offsets < length) & (prefixes == prefix)
        # One scan counts both kinds: scores above the threshold in the low 16 bits, and ties in the high ones.
        packed = is_above.to(tl.int32) + (is_tied.to(tl.int32) << 16)
        packed_before = tl.cumsum(packed, 0) - packed
        ties_before = num_tied + (packed_before >> 16)
        is_taken = is_above | (is_tied & (ties_before < ties_to_take))
        ranks = num_above + (packed_before & 0xFFFF)
        ranks += tl.minimum(ties_before, ties_to_take)
        if numbers is not None:
            tl.store(out + ranks, tl.load(numbers + query * scores_stride + offsets, mask=is_taken), mask=is_taken)
        else:
            tl.store(out + ranks, start + offsets, mask=is_taken)
        if out_scores is not None:
            tl.store(out_scores + ranks, values, mask=is_taken)
        packed_total = tl.sum(packed, 0)
        num_above += packed_total & 0xFFFF
        num_tied += packed_total >> 16


def _default(target: Target, q: Tensor, *args: Any) -> Config:
    has_tensor_cores = q.dtype != torch.float32 or not target.capability
    return {
        "programs": 4 * target.multiprocessors,
        "lanes": 128 if has_tensor_cores else 64,
        "BLOCK_N": 64 if has_tensor_cores else 32,
        "num_warps": 4,
        "num_stages": 5,
    }


_SPACE = Space(
    programs=(1, 264, 528, 1056),  # entries are split until there are about this many
    lanes=(64, 128, 256),  # the heads of all of a tile's queries, outside decode
    BLOCK_N=(32, 64, 128),
    num_warps=(4, 8),
    num_stages=(3, 5),
)


@select_entries.implementation("triton", space=_SPACE, default=_default)
def _launch(
    q: Tensor, weights: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
    uniform: bool, count: int, page_size: int, ratio: int, config: Config,
) -> Tensor:  # fmt: skip
    """Run `select_entries` in Triton."""
    num_tokens, heads, dim = q.shape
    num_requests = len(rows)
    constants = dict(config)
    programs = constants.pop("programs")
    lanes = constants.pop("lanes")
    block_h = max(next_power_of_2(heads), 16)
    block_q = 1 if uniform else max(lanes // block_h, 1)

    # The scratch has a row for each token of a slice, which is as long as the page table allows a request to be.
    max_entries = cdiv(max(page_ids.shape[1] * page_size // ratio, 1), 16) * 16
    slice_len = max(min(SCRATCH_SCORES // max_entries // block_q * block_q, num_tokens), block_q)
    out = q.new_empty(num_tokens, count, dtype=torch.int32)
    scores = q.new_empty(slice_len, max_entries, dtype=torch.int32)

    # With few queries, each one's scores are cut into parts, and a second round selects from the parts' winners.
    num_parts = max(min(programs // (4 * next_power_of_2(num_tokens)), _MAX_PARTS, max_entries // (2 * count)), 1)
    select_block = min(4096, max(next_power_of_2(2 * count), 256))
    select_constants = {
        "COUNT": count,
        "RATIO": ratio,
        "UNIFORM": uniform,
        "BLOCK": select_block,
        "num_warps": min(max(select_block // 128, 4), 16),
        "maxnreg": 128,  # without a stated limit, the assembler spills a few registers to fit more programs
    }

    for first_token in range(0, num_tokens, slice_len):
        num_queries = min(slice_len, num_tokens - first_token)
        num_blocks = cdiv(num_queries, block_q)
        num_splits = max(min(programs // num_blocks, max_entries // config["BLOCK_N"]), 1)
        launch(
            _score_entries, (num_blocks, num_splits), q, weights, cache, page_ids, rows, query_starts, seq_lens, scores,
            first_token, first_token + num_queries, num_requests, weights.stride(0), page_ids.stride(0), max_entries,
            HEADS=heads, DIM=dim, COUNT=count, PAGE_SIZE=page_size, RATIO=ratio, UNIFORM=uniform,
            BLOCK_Q=block_q, BLOCK_H=block_h, BLOCK_D=max(next_power_of_2(dim), 16), **constants,
        )  # fmt: skip
        candidate_scores = scores
        candidate_ids = None
        if num_parts > 1:
            candidate_scores = scores.new_empty(num_queries, num_parts * count)
            candidate_ids = scores.new_empty(num_queries, num_parts * count)
            launch(
                _take_best, (num_queries, num_parts), scores, None, query_starts, seq_lens, candidate_ids,
                candidate_scores, first_token, num_requests, num_parts, max_entries, **select_constants,
            )  # fmt: skip
        launch(
            _take_best, (num_queries, 1), candidate_scores, candidate_ids, query_starts, seq_lens, out, None,
            first_token, num_requests, num_parts, candidate_scores.stride(0), **select_constants,
        )  # fmt: skip
    return out
