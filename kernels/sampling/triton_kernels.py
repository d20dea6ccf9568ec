"""Sampling in Triton, with no sort.

The first kernel spreads a row's vocabulary over many programs and leaves a summary of each block. For a row without
filters the second only picks the best block. For a row with filters it takes a lower bound from the summaries,
lists the few tokens above it, and finds the exact thresholds among those by a search on the floats' bits.
"""

from typing import Any

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Space
from tritium.kernels.sampling import op as sampling

TOP_K, SEED_LOW, SEED_HIGH = map(tl.constexpr, (sampling.TOP_K, sampling.SEED_LOW, sampling.SEED_HIGH))
PROMPT_LEN, MIN_NEW_TOKENS = map(tl.constexpr, (sampling.PROMPT_LEN, sampling.MIN_NEW_TOKENS))
TEMPERATURE, TOP_P, MIN_P = map(tl.constexpr, (sampling.TEMPERATURE, sampling.TOP_P, sampling.MIN_P))
FREQUENCY, PRESENCE, REPETITION = map(tl.constexpr, (sampling.FREQUENCY, sampling.PRESENCE, sampling.REPETITION))
ADJUSTED, WIDTH, NO_TOKEN = map(tl.constexpr, (sampling.ADJUSTED, sampling.SETTINGS_WIDTH, sampling.NO_TOKEN))
IN_PROMPT, STOPS, GENERATED = map(tl.constexpr, (sampling.IN_PROMPT, sampling.STOPS, sampling.GENERATED))
LOGIT_LIMIT = tl.constexpr(sampling.LOGIT_LIMIT)
NEVER = tl.constexpr(float("-inf"))
TILE = tl.constexpr(512)  # candidates that the search compares with its 16 pivots at a time


@jit()
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)


@jit()
def gumbel(ints: tl.tensor, index: tl.tensor, ids: tl.tensor) -> tl.tensor:
    first = _mix(_mix(index.to(tl.uint32)) ^ tl.load(ints + SEED_LOW).to(tl.uint32))
    second = _mix(first + tl.load(ints + SEED_HIGH).to(tl.uint32))
    bits = _mix(_mix(ids.to(tl.uint32) ^ first) + second) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))  # -log(1 - u) where 1 - u would round
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))


@jit()
def _filters(ints: tl.tensor, floats: tl.tensor) -> tl.tensor:
    any_on = (tl.load(ints + TOP_K) > 0) | (tl.load(floats + TOP_P) < 1) | (tl.load(floats + MIN_P) > 0)
    return any_on & (tl.load(floats + TEMPERATURE) > 0)


@jit()
def _summarise_blocks(
    logits: tl.tensor, rows: tl.tensor, lengths: tl.tensor, all_ints: tl.tensor, all_floats: tl.tensor,
    history: tl.tensor, bias: tl.tensor, scaled: tl.tensor, peaks: tl.tensor, masses: tl.tensor, winners: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    place, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = tl.load(rows + place).to(tl.int64)
    if row < 0:
        return
    ints, floats = all_ints + row * WIDTH, all_floats + row * WIDTH
    index = tl.load(lengths + row) - tl.load(ints + PROMPT_LEN)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + place * VOCAB + ids, mask=ids < VOCAB, other=NEVER).to(tl.float32)
    if tl.load(ints + ADJUSTED) != 0:
        x += tl.load(bias + row * VOCAB + ids, mask=ids < VOCAB, other=0.0)
        seen = tl.load(history + row * VOCAB + ids, mask=ids < VOCAB, other=0)
        times, repetition = seen // GENERATED, tl.load(floats + REPETITION)
        x = tl.where((times > 0) | ((seen & IN_PROMPT) != 0), tl.where(x > 0, x / repetition, x * repetition), x)
        x = x - tl.load(floats + FREQUENCY) * times - tl.where(times > 0, tl.load(floats + PRESENCE), 0.0)
        x = tl.where(((seen & STOPS) != 0) & (index < tl.load(ints + MIN_NEW_TOKENS)), NEVER, x)
    temperature = tl.load(floats + TEMPERATURE)
    if temperature > 0:
        x = x / temperature
    x = tl.where(x == x, tl.minimum(x, LOGIT_LIMIT), NEVER)

    summary = place * tl.num_programs(1) + block
    if _filters(ints, floats):
        peak = tl.max(x, 0)
        tl.store(scaled + place * VOCAB + ids, x, mask=ids < VOCAB)
        tl.store(masses + summary, tl.sum(tl.where(x > NEVER, tl.exp(x - peak), 0.0), 0))
    else:
        if temperature > 0:
            x += gumbel(ints, index, ids)
        peak = tl.max(x, 0)
        tl.store(winners + summary, tl.min(tl.where(x == peak, ids, VOCAB), 0))
    tl.store(peaks + summary, peak)


@jit()
def _ordered(bits: tl.tensor) -> tl.tensor:
    """The float32 that is number `bits` (unsigned) in ascending order. NaNs lie beyond both infinities."""
    return tl.where(bits >= 0x80000000, bits ^ 0x80000000, bits ^ 0xFFFFFFFF).to(tl.float32, bitcast=True)


@jit()
def _search(
    values: tl.tensor, ids: tl.tensor, count: tl.tensor, peak: tl.tensor, goal: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    """The greatest threshold that at least `goal` of the listed values reach, by number or by probability mass."""
    found = tl.zeros([], tl.uint32)
    digits = tl.arange(0, 16).to(tl.uint32)
    for step in range(8):
        pivots = found | (digits << (28 - 4 * step))
        levels = _ordered(pivots)
        reached = tl.zeros([16], tl.float32)
        for base in range(0, count, TILE):
            lanes = base + tl.arange(0, TILE)
            places = lanes
            if ids is not None:
                places = tl.load(ids + lanes, mask=lanes < count, other=0)
            x = tl.load(values + places, mask=lanes < count, other=NEVER)
            weights = tl.exp(x - peak) if BY_MASS else (lanes < count).to(tl.float32)
            reached += tl.sum(tl.where(x[None, :] >= levels[:, None], weights[None, :], 0.0), 1)
        found = tl.max(tl.where(reached >= goal, pivots, found), 0)
    level = _ordered(found)
    return tl.where(level == level, level, NEVER)


@jit()
def _draw_filtered(
    scaled: tl.tensor, ids: tl.tensor, peaks: tl.tensor, peak: tl.tensor, total: tl.tensor,
    ints: tl.tensor, floats: tl.tensor, index: tl.tensor,
    VOCAB: tl.constexpr, NUM_BLOCKS: tl.constexpr, SCAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    top_k, top_p = tl.load(ints + TOP_K), tl.load(floats + TOP_P)
    min_p_floor = peak + tl.log(tl.load(floats + MIN_P))
    if top_k > 0:
        floor = _search(peaks, None, NUM_BLOCKS, peak, top_k, False)  # k blocks each have a token this large
    else:
        floor = tl.maximum(min_p_floor, peak + tl.log((1 - top_p) / VOCAB))  # all below weigh less than 1 - top_p

    count = 0
    for base in range(0, VOCAB, SCAN):
        scanned = base + tl.arange(0, SCAN)
        level = tl.load(scaled + scanned, mask=scanned < VOCAB, other=NEVER)
        listed = ((level >= floor) & (level > NEVER)).to(tl.int32)
        tl.store(ids + count + tl.cumsum(listed, 0) - 1, scanned, mask=listed != 0)
        count += tl.sum(listed, 0)
    tl.debug_barrier()  # other warps read the list

    if top_k > 0:
        floor = _search(scaled, ids, count, peak, top_k, False)
        total = 0.0
        for base in range(0, count, TILE):
            _, kept = _candidates(scaled, ids, base, count, floor)
            total += tl.sum(tl.exp(kept - peak), 0)
    if top_p < 1:
        floor = tl.maximum(floor, _search(scaled, ids, count, peak, top_p * total, True))
    floor = tl.maximum(floor, min_p_floor)

    best, token = tl.full([], NEVER, tl.float32), tl.full([], NO_TOKEN, tl.int32)
    for base in range(0, count, TILE):
        names, scores = _candidates(scaled, ids, base, count, floor)
        scores += gumbel(ints, index, names)
        top = tl.max(scores, 0)
        token = tl.where(top > best, tl.min(tl.where(scores == top, names, VOCAB), 0), token)
        best = tl.maximum(best, top)
    return token


@jit()
def _candidates(scaled: tl.tensor, ids: tl.tensor, base: tl.tensor, count: tl.tensor, floor: tl.tensor) -> Any:
    lanes = base + tl.arange(0, TILE)
    names = tl.load(ids + lanes, mask=lanes < count, other=0)
    x = tl.load(scaled + names, mask=lanes < count, other=NEVER)
    return names, tl.where(x >= floor, x, NEVER)


@jit()
def _choose_token(
    rows: tl.tensor, lengths: tl.tensor, tokens: tl.tensor, all_ints: tl.tensor, all_floats: tl.tensor,
    history: tl.tensor, scaled: tl.tensor, ids: tl.tensor, peaks: tl.tensor, masses: tl.tensor, winners: tl.tensor,
    sampled: tl.tensor, tokens_stride: tl.tensor,
    VOCAB: tl.constexpr, NUM_BLOCKS: tl.constexpr, BLOCK_B: tl.constexpr, SCAN: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + place).to(tl.int64)
    token = tl.full([], NO_TOKEN, tl.int32)
    if row >= 0:
        ints, floats, length = all_ints + row * WIDTH, all_floats + row * WIDTH, tl.load(lengths + row)
        blocks, first = tl.arange(0, BLOCK_B), place * NUM_BLOCKS
        block_peaks = tl.load(peaks + first + blocks, mask=blocks < NUM_BLOCKS, other=NEVER)
        peak = tl.max(block_peaks, 0)
        if peak > NEVER:
            if _filters(ints, floats):
                block_masses = tl.load(masses + first + blocks, mask=blocks < NUM_BLOCKS, other=0.0)
                total = tl.sum(block_masses * tl.exp(block_peaks - peak), 0)
                token = _draw_filtered(
                    scaled + place * VOCAB, ids + place * VOCAB, peaks + first, peak, total, ints, floats,
                    length - tl.load(ints + PROMPT_LEN), VOCAB, NUM_BLOCKS, SCAN,
                )  # fmt: skip
            else:
                token = tl.load(winners + first + tl.min(tl.where(block_peaks == peak, blocks, BLOCK_B), 0))
        stored = tl.maximum(token, 0)
        tl.store(tokens + row * tokens_stride + length, stored)
        if tl.load(ints + ADJUSTED) != 0:
            tl.atomic_add(history + row * VOCAB + stored, GENERATED, sem="relaxed")
    tl.store(sampled + place, token)


@sampling.sample.implementation("triton", space=Space(BLOCK=(1024, 2048, 4096), num_warps=(16, 8)))
def _launch(
    logits: Tensor, rows: Tensor, lengths: Tensor, tokens: Tensor, ints: Tensor, floats: Tensor,
    history: Tensor, bias: Tensor, config: Config,
) -> Tensor:  # fmt: skip
    count, vocab = logits.shape
    blocks, sampled = cdiv(vocab, config["BLOCK"]), torch.empty_like(rows)
    scaled, ids = floats.new_empty(count, vocab), ints.new_empty(count, vocab)
    summaries = floats.new_empty(count, blocks), floats.new_empty(count, blocks), ints.new_empty(count, blocks)
    launch(
        _summarise_blocks, (count, blocks), logits, rows, lengths, ints, floats, history, bias, scaled, *summaries,
        VOCAB=vocab, BLOCK=config["BLOCK"], num_warps=4,
    )  # fmt: skip
    launch(
        _choose_token, (count,), rows, lengths, tokens, ints, floats, history, scaled, ids, *summaries, sampled,
        tokens.stride(0), VOCAB=vocab, NUM_BLOCKS=blocks, BLOCK_B=next_power_of_2(blocks),
        SCAN=min(512 * config["num_warps"], next_power_of_2(vocab)), num_warps=config["num_warps"],
    )  # fmt: skip
    return sampled
