"""The indexer's selection in Triton: one kernel scores, and another finds the best by their digits, with no sort.

Scores go to a scratch of bounded size, so a large step runs in slices of its tokens. Grids depend on shapes alone, and
loops on the device's lengths. A query that sees no more entries than it may select is not scored.
"""

from typing import Any

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Space
from tritium.kernels.runtime.target import Target
from tritium.kernels.sparse.indexer import select_entries

SCRATCH_SCORES = 1 << 26
_MOST_PARTS = 8
_SEARCHED_REQUESTS = tl.constexpr(256)  # offsets that a program compares at a time


@jit()
def _owner(query_starts: tl.tensor, num_requests: tl.tensor, token: tl.tensor, UNIFORM: tl.constexpr) -> Any:
    """The request that a token is of. Padding is of one past the last."""
    request = token
    if not UNIFORM:
        request = token * 0
        for base in range(0, num_requests, _SEARCHED_REQUESTS):
            others = base + tl.arange(0, _SEARCHED_REQUESTS)
            ends = tl.load(query_starts + others + 1, mask=others < num_requests, other=2**31 - 1)
            request += tl.sum((ends <= token).to(tl.int32), 0)
    return request


@jit("first_token", "end_token", "num_requests")
def _score_entries(
    q: tl.tensor, weights: tl.tensor, cache: tl.tensor, page_ids: tl.tensor, rows: tl.tensor, query_starts: tl.tensor,
    seq_lens: tl.tensor, scores: tl.tensor, first_token: tl.tensor, end_token: tl.tensor, num_requests: tl.tensor,
    weights_stride: tl.tensor, pages_stride: tl.tensor, scores_stride: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, COUNT: tl.constexpr, PAGE_SIZE: tl.constexpr, RATIO: tl.constexpr,
    UNIFORM: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Write scores as integers of the same order. Entries run down a tile, so the sum over heads stays in a warp."""
    low = first_token + (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_Q  # late queries have the most to do
    high = tl.minimum(low + BLOCK_Q, end_token)
    lanes, columns, own = tl.arange(0, BLOCK_Q * BLOCK_H), tl.arange(0, BLOCK_D)[None, :], low + tl.arange(0, BLOCK_Q)
    tokens, heads = (low + lanes // BLOCK_H).to(tl.int64), lanes % BLOCK_H
    live = (tokens < high) & (heads < HEADS)
    targets = scores + (own - first_token)[None, :] * scores_stride
    last_request = tl.minimum(_owner(query_starts, num_requests, high - 1, UNIFORM), num_requests - 1)
    for request in range(_owner(query_starts, num_requests, low, UNIFORM), last_request + 1):
        begin, end = tl.load(query_starts + request), tl.load(query_starts + request + 1)
        num_entries = (tl.load(seq_lens + request) - tl.maximum(end - high, 0)) // RATIO
        num_tiles = tl.where((num_entries > COUNT) & (begin < end), (num_entries + BLOCK_N - 1) // BLOCK_N, 0)
        split, num_splits = tl.program_id(1), tl.num_programs(1)
        first, last = split * num_tiles // num_splits, (split + 1) * num_tiles // num_splits
        if first < last:
            places = (tokens * HEADS + heads)[:, None] * DIM + columns
            queries = tl.load(q + places, mask=live[:, None] & (columns < DIM), other=0.0)
            factors = tl.load(weights + tokens * weights_stride + heads, mask=live, other=0.0).to(tl.float32)
            pages, is_own = (
                page_ids + tl.load(rows + request) * pages_stride,
                (own >= begin) & (own < end) & (own < high),
            )
            for tile in range(first, last):
                entries = tile * BLOCK_N + tl.arange(0, BLOCK_N)
                held, ends = entries < num_entries, (entries + 1) * RATIO - 1
                page = tl.load(pages + ends // PAGE_SIZE, mask=held, other=0).to(tl.int64)
                slots = page * ((PAGE_SIZE + RATIO - 1) // RATIO) + ends % PAGE_SIZE // RATIO
                keys = tl.load(cache + slots[:, None] * DIM + columns, mask=held[:, None] & (columns < DIM), other=0.0)
                products = tl.maximum(tl.dot(keys, tl.trans(queries), input_precision="ieee"), 0.0) * factors[None, :]
                total = tl.sum(tl.reshape(products, [BLOCK_N, BLOCK_Q, BLOCK_H]), 2)
                bits = total.to(tl.int32, bitcast=True)
                ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # both zeros become one
                tl.store(targets + entries[:, None], ordered, mask=held[:, None] & is_own[None, :])


@jit()
def _threshold(scores: tl.tensor, length: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """The leading bytes of the last score to take, how many bits follow them, and how many such scores to take."""
    digits = tl.arange(0, 256)
    leading, shift, wanted, level = length * 0, length * 0 + 32, length * 0 + COUNT, length
    while (shift > 0) & (level > wanted):
        shift -= 8
        lowest = tl.where(shift == 24, -128, leading * 256)
        counts = tl.zeros([256], tl.int32)
        for base in range(0, length, BLOCK):
            places = base + tl.arange(0, BLOCK)
            heads = tl.load(scores + places, mask=places < length, other=0) >> shift
            is_level = (places < length) & (heads >= lowest) & (heads <= lowest + 255)
            counts += tl.histogram((heads - (lowest & 255)) & 255, 256, mask=is_level)
        digit = tl.sum((level - tl.cumsum(counts, 0) >= wanted).to(tl.int32), 0)
        wanted -= tl.sum(tl.where(digits > digit, counts, 0), 0)
        leading, level = lowest + digit, tl.sum(tl.where(digits == digit, counts, 0), 0)
    return leading, shift, wanted


@jit("first_token", "num_requests", "num_parts")
def _take_best(
    scores: tl.tensor, numbers: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, out: tl.tensor,
    out_scores: tl.tensor, first_token: tl.tensor, num_requests: tl.tensor, num_parts: tl.tensor,
    scores_stride: tl.tensor, COUNT: tl.constexpr, RATIO: tl.constexpr, UNIFORM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Select from a query's scores: with `out_scores` from a part of them, with `numbers` from the parts' best."""
    index, part = tl.program_id(0), tl.program_id(1)
    request = _owner(query_starts, num_requests, first_token + index, UNIFORM)
    is_real = request < num_requests
    later = tl.load(query_starts + request + 1, mask=is_real, other=0) - 1 - first_token - index
    seen = tl.where(later >= 0, tl.load(seq_lens + request, mask=is_real, other=0) - later, 0) // RATIO
    # All parts but the last are full, so their best lie side by side.
    span = (tl.maximum((seen + num_parts - 1) // num_parts, COUNT) + 15) // 16 * 16
    start, length = 0, seen
    if out_scores is not None:
        start = part * span
        length = tl.minimum(seen - start, span)
        if (seen <= COUNT) | (length <= 0):
            return
        out, out_scores = out + (index * num_parts + part) * COUNT, out_scores + (index * num_parts + part) * COUNT
    else:
        out += (first_token + index).to(tl.int64) * COUNT
        if seen <= COUNT:
            for base in range(0, COUNT, BLOCK):
                places = base + tl.arange(0, BLOCK)
                tl.store(out + places, tl.where(places < seen, places, -1), mask=places < COUNT)
            return
        if numbers is not None:
            length = seen // span * COUNT + tl.minimum(seen % span, COUNT)
    scores += index * scores_stride + start
    leading, shift, wanted = _threshold(scores, length, COUNT, BLOCK)
    num_above, num_level = length * 0, length * 0
    for base in range(0, length, BLOCK):
        places = base + tl.arange(0, BLOCK)
        values = tl.load(scores + places, mask=places < length, other=0)
        heads = tl.where(shift == 32, 0, values >> (shift & 31))
        is_above, is_level = (places < length) & (heads > leading), (places < length) & (heads == leading)
        both = is_above.to(tl.int32) + (is_level.to(tl.int32) << 16)  # one scan counts both kinds
        earlier = tl.cumsum(both, 0) - both
        levels = num_level + (earlier >> 16)
        taken, ranks = is_above | (is_level & (levels < wanted)), num_above + (earlier & 0xFFFF)
        ranks += tl.minimum(levels, wanted)
        if numbers is not None:
            tl.store(out + ranks, tl.load(numbers + index * scores_stride + places, mask=taken), mask=taken)
        else:
            tl.store(out + ranks, start + places, mask=taken)
        if out_scores is not None:
            tl.store(out_scores + ranks, values, mask=taken)
        total = tl.sum(both, 0)
        num_above, num_level = num_above + (total & 0xFFFF), num_level + (total >> 16)


def _default(target: Target, q: Tensor, *args: Any) -> Config:
    is_narrow = q.dtype == torch.float32 and bool(target.capability)  # no tensor cores
    programs, lanes, entries = 4 * target.multiprocessors, 64 if is_narrow else 128, 32 if is_narrow else 64
    return {"programs": programs, "lanes": lanes, "BLOCK_N": entries, "num_warps": 4, "num_stages": 5}


_SPACE = Space(
    programs=(1, 264, 528, 1056),  # entries are split until there are about this many
    lanes=(64, 128, 256),  # the heads of a tile's queries, outside decode
    BLOCK_N=(32, 64, 128),
    num_warps=(4, 8),
    num_stages=(3, 5),
)


@select_entries.implementation("triton", space=_SPACE, default=_default)
def _launch(
    q: Tensor, weights: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
    uniform: bool, count: int, page_size: int, ratio: int, config: Config,
) -> Tensor:  # fmt: skip
    (tokens, heads, dim), constants = q.shape, dict(config)
    programs, lanes, block_h = constants.pop("programs"), constants.pop("lanes"), max(next_power_of_2(heads), 16)
    block_q = 1 if uniform else max(lanes // block_h, 1)
    width = cdiv(max(page_ids.shape[1] * page_size // ratio, 1), 16) * 16
    span = max(min(SCRATCH_SCORES // width // block_q * block_q, tokens), block_q)
    out, scores = q.new_empty(tokens, count, dtype=torch.int32), q.new_empty(span, width, dtype=torch.int32)
    # With few queries, each one's scores are cut into parts, and a second round selects from the best of those.
    parts = max(min(programs // (4 * next_power_of_2(tokens)), _MOST_PARTS, width // (2 * count)), 1)
    sizes = {"COUNT": count, "RATIO": ratio, "UNIFORM": uniform}
    block = min(4096, max(next_power_of_2(2 * count), 256))
    # Without a stated limit, the assembler spills a few registers to fit more programs.
    taking = {**sizes, "BLOCK": block, "num_warps": min(max(block // 128, 4), 16), "maxnreg": 128}
    for first in range(0, tokens, span):
        own = min(span, tokens - first)
        blocks = cdiv(own, block_q)
        launch(
            _score_entries, (blocks, max(min(programs // blocks, width // config["BLOCK_N"]), 1)),
            q, weights, cache, page_ids, rows, query_starts, seq_lens, scores, first, first + own, len(rows),
            weights.stride(0), page_ids.stride(0), width, HEADS=heads, DIM=dim, PAGE_SIZE=page_size, BLOCK_Q=block_q,
            BLOCK_H=block_h, BLOCK_D=max(next_power_of_2(dim), 16), **sizes, **constants,
        )  # fmt: skip
        source, numbers, where = scores, None, (first, len(rows), parts)
        if parts > 1:
            source, numbers = scores.new_empty(own, parts * count), scores.new_empty(own, parts * count)
            launch(
                _take_best, (own, parts), scores, None, query_starts, seq_lens, numbers, source, *where, width, **taking
            )
        launch(
            _take_best, (own, 1), source, numbers, query_starts, seq_lens, out, None, *where, source.stride(0), **taking
        )
    return out
