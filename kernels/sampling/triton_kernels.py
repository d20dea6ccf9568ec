"""The sampler in Triton: two kernels, and no sort.

`_summarise_blocks` spreads a request's vocabulary over many programs, and leaves a summary of each block. For a request
without filters (top-k, top-p, min-p), `_choose_token` then only picks the best block. For one with filters it takes a
lower bound from the summaries, lists the few candidate tokens above it, and finds the exact thresholds among those. It
reads only those groups of tokens whose highest score reaches the bound.
"""

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Space
from tritium.kernels.sampling import op as sampling

# A Triton kernel can only read globals that are constexpr. op.py says what these mean.
TOP_K = tl.constexpr(sampling.TOP_K)
SEED_LOW = tl.constexpr(sampling.SEED_LOW)
SEED_HIGH = tl.constexpr(sampling.SEED_HIGH)
PROMPT_LEN = tl.constexpr(sampling.PROMPT_LEN)
MIN_NEW_TOKENS = tl.constexpr(sampling.MIN_NEW_TOKENS)
ADJUSTED = tl.constexpr(sampling.ADJUSTED)
TEMPERATURE = tl.constexpr(sampling.TEMPERATURE)
TOP_P = tl.constexpr(sampling.TOP_P)
MIN_P = tl.constexpr(sampling.MIN_P)
FREQUENCY = tl.constexpr(sampling.FREQUENCY)
PRESENCE = tl.constexpr(sampling.PRESENCE)
REPETITION = tl.constexpr(sampling.REPETITION)
IN_PROMPT = tl.constexpr(sampling.IN_PROMPT)
STOPS = tl.constexpr(sampling.STOPS)
GENERATED = tl.constexpr(sampling.GENERATED)
NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
LOGIT_LIMIT = tl.constexpr(sampling.LOGIT_LIMIT)
WIDTH = tl.constexpr(sampling.SETTINGS_WIDTH)

NEVER = tl.constexpr(float("-inf"))  # the score of a token that cannot be sampled
TILE = tl.constexpr(512)  # the candidates that are read at a time
FEW = tl.constexpr(128)  # so few scores are each compared with every other, which needs only one pass
GROUP = tl.constexpr(64)  # the neighbouring tokens that are read or skipped together


@jit()
def _mix(word: tl.tensor) -> tl.tensor:
    """Apply MurmurHash3's finaliser to uint32 values."""
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)


@jit()
def gumbel(ints: tl.tensor, output_index: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Return the noise of op.py's `gumbel`. `ints` points to the request's row."""
    first_key = _mix(_mix(output_index.to(tl.uint32)) ^ tl.load(ints + SEED_LOW).to(tl.uint32))
    second_key = _mix(first_key + tl.load(ints + SEED_HIGH).to(tl.uint32))
    bits = _mix(_mix(ids.to(tl.uint32) ^ first_key) + second_key) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # The Taylor series of -log(1 - u), for small u, where 1 - u would round.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    exponential = tl.where(u < 1 / 32, series, -tl.log(1 - u))
    return -tl.log(exponential)


@jit()
def _has_filters(ints: tl.tensor, floats: tl.tensor) -> tl.tensor:
    """Return whether the request samples under top-k, top-p or min-p. A greedy request ignores them."""
    any_on = (tl.load(ints + TOP_K) > 0) | (tl.load(floats + TOP_P) < 1) | (tl.load(floats + MIN_P) > 0)
    return any_on & (tl.load(floats + TEMPERATURE) > 0)


@jit()
def _summarise_blocks(
    logits: tl.tensor, rows: tl.tensor, lengths: tl.tensor, all_ints: tl.tensor, all_floats: tl.tensor,
    history: tl.tensor, bias: tl.tensor, all_scores: tl.tensor, peaks: tl.tensor, masses: tl.tensor, winners: tl.tensor,
    group_peaks: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program turns BLOCK logits of one request into scores, and stores the highest in peaks [requests, blocks].

    With filters, it stores the scores in all_scores [requests, vocab], the highest of each GROUP in `group_peaks`, and
    the sum of exp(score - peak) in `masses`.
    Without, the scores include the noise, and it stores the token that has the peak in `winners`.
    """
    request = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    row = tl.load(rows + request).to(tl.int64)
    if row < 0:
        return
    ints = all_ints + row * WIDTH
    floats = all_floats + row * WIDTH
    output_index = tl.load(lengths + row) - tl.load(ints + PROMPT_LEN)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    in_vocab = ids < VOCAB
    scores = tl.load(logits + request * VOCAB + ids, mask=in_vocab, other=NEVER).to(tl.float32)

    if tl.load(ints + ADJUSTED) != 0:
        scores += tl.load(bias + row * VOCAB + ids, mask=in_vocab, other=0.0)
        token_history = tl.load(history + row * VOCAB + ids, mask=in_vocab, other=0)
        times_generated = token_history // GENERATED
        repetition = tl.load(floats + REPETITION)
        has_appeared = (times_generated > 0) | ((token_history & IN_PROMPT) != 0)
        penalised = tl.where(scores > 0, scores / repetition, scores * repetition)
        scores = tl.where(has_appeared, penalised, scores)
        scores -= tl.load(floats + FREQUENCY) * times_generated
        scores -= tl.where(times_generated > 0, tl.load(floats + PRESENCE), 0.0)
        stops_too_early = ((token_history & STOPS) != 0) & (output_index < tl.load(ints + MIN_NEW_TOKENS))
        scores = tl.where(stops_too_early, NEVER, scores)
    temperature = tl.load(floats + TEMPERATURE)
    if temperature > 0:
        scores = scores / temperature
    is_number = scores == scores
    scores = tl.where(is_number, tl.minimum(scores, LOGIT_LIMIT), NEVER)

    summary = request * tl.num_programs(1) + block
    if _has_filters(ints, floats):
        num_groups: tl.constexpr = BLOCK // GROUP
        own_group_peaks = tl.max(scores.reshape(num_groups, GROUP), 1)
        tl.store(group_peaks + summary * num_groups + tl.arange(0, num_groups), own_group_peaks)
        peak = tl.max(own_group_peaks, 0)
        tl.store(all_scores + request * VOCAB + ids, scores, mask=in_vocab)
        mass = tl.sum(tl.where(scores > NEVER, tl.exp(scores - peak), 0.0), 0)
        tl.store(masses + summary, mass)
    else:
        if temperature > 0:
            scores += gumbel(ints, output_index, ids)
        peak = tl.max(scores, 0)
        winner = tl.min(tl.where(scores == peak, ids, VOCAB), 0)
        tl.store(winners + summary, winner)
    tl.store(peaks + summary, peak)


@jit()
def _float_of_rank(rank: tl.tensor) -> tl.tensor:
    """Return the float32 that comes `rank`-th (a uint32) in ascending order. NaNs lie beyond both infinities."""
    return tl.where(rank >= 0x80000000, rank ^ 0x80000000, rank ^ 0xFFFFFFFF).to(tl.float32, bitcast=True)


@jit()
def _threshold_of_few(scores: tl.tensor, weights: tl.tensor, goal: tl.tensor) -> tl.tensor:
    """Return the highest of a few scores that, as a threshold, keeps at least `goal` of their weights."""
    kept = tl.sum(tl.where(scores[None, :] >= scores[:, None], weights[None, :], 0.0), 1)
    return tl.max(tl.where(kept >= goal, scores, NEVER), 0)


@jit()
def _search_threshold(
    scores: tl.tensor, ids: tl.tensor, count: tl.tensor, peak: tl.tensor, goal: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    """Return the highest threshold that keeps at least `goal` scores, or with BY_MASS that much of exp(score - peak).

    The scores are `scores[ids[:count]]`. Each of 8 passes over them tries 16 pivots, and so settles the next 4 bits of
    the threshold's rank among all floats.
    """
    rank = tl.zeros([], tl.uint32)
    digits = tl.arange(0, 16).to(tl.uint32)
    for step in range(8):
        pivot_ranks = rank | (digits << (28 - 4 * step))
        pivots = _float_of_rank(pivot_ranks)
        kept = tl.zeros([16], tl.float32)
        for base in range(0, count, TILE):
            lanes = base + tl.arange(0, TILE)
            offsets = tl.load(ids + lanes, mask=lanes < count, other=0)
            tile = tl.load(scores + offsets, mask=lanes < count, other=NEVER)
            weights = tl.exp(tile - peak) if BY_MASS else (lanes < count).to(tl.float32)
            kept += tl.sum(tl.where(tile[None, :] >= pivots[:, None], weights[None, :], 0.0), 1)
        rank = tl.max(tl.where(kept >= goal, pivot_ranks, rank), 0)
    threshold = _float_of_rank(rank)
    return tl.where(threshold == threshold, threshold, NEVER)  # it is NaN if no threshold keeps enough


@jit()
def _load_candidates(
    scores: tl.tensor, candidates: tl.tensor, base: tl.tensor, count: tl.tensor, threshold: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the ids and scores of TILE candidates from `base` on. A score below the threshold becomes NEVER."""
    lanes = base + tl.arange(0, TILE)
    ids = tl.load(candidates + lanes, mask=lanes < count, other=0)
    tile = tl.load(scores + ids, mask=lanes < count, other=NEVER)
    return ids, tl.where(tile >= threshold, tile, NEVER)


@jit()
def _list_candidates(
    scores: tl.tensor, group_peaks: tl.tensor, group_list: tl.tensor, candidates: tl.tensor, bound: tl.tensor,
    VOCAB: tl.constexpr, BLOCK_G: tl.constexpr, SCAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Write the ids of the tokens that reach `bound` to `candidates`, in ascending order, and return their number.

    `group_list` is scratch memory for the groups that have such a token. SCAN tokens are read at a time.
    """
    groups = tl.arange(0, BLOCK_G)
    highest = tl.load(group_peaks + groups, mask=groups * GROUP < VOCAB, other=NEVER)
    has_candidate = ((highest >= bound) & (highest > NEVER)).to(tl.int32)
    tl.store(group_list + tl.cumsum(has_candidate, 0) - 1, groups, mask=has_candidate != 0)
    num_listed = tl.sum(has_candidate, 0)
    tl.debug_barrier()  # other warps read the list

    count = 0
    for base in range(0, num_listed, SCAN // GROUP):
        places = base + tl.arange(0, SCAN // GROUP)
        listed_groups = tl.load(group_list + places, mask=places < num_listed, other=BLOCK_G)
        ids = (listed_groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]).reshape(SCAN)
        scanned_scores = tl.load(scores + ids, mask=ids < VOCAB, other=NEVER)
        is_candidate = ((scanned_scores >= bound) & (scanned_scores > NEVER)).to(tl.int32)
        tl.store(candidates + count + tl.cumsum(is_candidate, 0) - 1, ids, mask=is_candidate != 0)
        count += tl.sum(is_candidate, 0)
    tl.debug_barrier()
    return count


@jit()
def _exact_threshold(
    scores: tl.tensor, candidates: tl.tensor, count: tl.tensor, bound: tl.tensor, peak: tl.tensor,
    total_mass: tl.tensor, top_k: tl.tensor, top_p: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Return the lowest score that top-k and top-p keep. Top-p is a share of the mass that top-k has kept."""
    threshold = bound
    if count <= FEW:
        lanes = tl.arange(0, FEW)
        ids = tl.load(candidates + lanes, mask=lanes < count, other=0)
        few_scores = tl.load(scores + ids, mask=lanes < count, other=NEVER)
        masses = tl.exp(few_scores - peak)
        if top_k > 0:
            threshold = _threshold_of_few(few_scores, (lanes < count).to(tl.float32), top_k)
            total_mass = tl.sum(tl.where(few_scores >= threshold, masses, 0.0), 0)
        if top_p < 1:
            threshold = tl.maximum(threshold, _threshold_of_few(few_scores, masses, top_p * total_mass))
    else:
        if top_k > 0:
            threshold = _search_threshold(scores, candidates, count, peak, top_k, False)
            total_mass = 0.0
            for base in range(0, count, TILE):
                _, kept_scores = _load_candidates(scores, candidates, base, count, threshold)
                total_mass += tl.sum(tl.exp(kept_scores - peak), 0)
        if top_p < 1:
            top_p_threshold = _search_threshold(scores, candidates, count, peak, top_p * total_mass, True)
            threshold = tl.maximum(threshold, top_p_threshold)
    return threshold


@jit()
def _sample_filtered(
    scores: tl.tensor, group_peaks: tl.tensor, group_list: tl.tensor, candidates: tl.tensor, block_peaks: tl.tensor,
    peak: tl.tensor, total_mass: tl.tensor, ints: tl.tensor, floats: tl.tensor, output_index: tl.tensor,
    VOCAB: tl.constexpr, BLOCK_B: tl.constexpr, BLOCK_G: tl.constexpr, SCAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a request's token under top-k, top-p and min-p. candidates [vocab] is scratch memory for token ids."""
    top_k = tl.load(ints + TOP_K)
    top_p = tl.load(floats + TOP_P)
    min_p_threshold = peak + tl.log(tl.load(floats + MIN_P))

    # 1. A cheap lower bound of the threshold.
    if top_k > 0:  # k parts of the vocabulary each have a score that is at least their k-th highest peak
        num_parts: tl.constexpr = FEW if BLOCK_B > FEW else BLOCK_B
        part_peaks = tl.max(block_peaks.reshape(BLOCK_B // num_parts, num_parts), 0)
        bound = _threshold_of_few(part_peaks, tl.full([num_parts], 1.0, tl.float32), top_k)
    else:  # all the tokens below the second bound together have a probability of less than 1 - top_p
        bound = tl.maximum(min_p_threshold, peak + tl.log((1 - top_p) / VOCAB))

    # 2. The tokens that reach it, and the exact threshold among them.
    count = _list_candidates(scores, group_peaks, group_list, candidates, bound, VOCAB, BLOCK_G, SCAN)
    threshold = _exact_threshold(scores, candidates, count, bound, peak, total_mass, top_k, top_p)
    threshold = tl.maximum(threshold, min_p_threshold)

    # 3. Gumbel-max over the candidates that are left. A tie goes to the lowest id.
    best_score = tl.full([], NEVER, tl.float32)
    token = tl.full([], NO_TOKEN, tl.int32)
    for base in range(0, count, TILE):
        ids, noisy_scores = _load_candidates(scores, candidates, base, count, threshold)
        noisy_scores += gumbel(ints, output_index, ids)
        tile_best = tl.max(noisy_scores, 0)
        tile_winner = tl.min(tl.where(noisy_scores == tile_best, ids, VOCAB), 0)
        token = tl.where(tile_best > best_score, tile_winner, token)
        best_score = tl.maximum(best_score, tile_best)
    return token


@jit()
def _choose_token(
    rows: tl.tensor, lengths: tl.tensor, tokens: tl.tensor, all_ints: tl.tensor, all_floats: tl.tensor,
    history: tl.tensor, all_scores: tl.tensor, candidates: tl.tensor, peaks: tl.tensor, masses: tl.tensor,
    winners: tl.tensor, group_peaks: tl.tensor, group_lists: tl.tensor, sampled: tl.tensor, tokens_stride: tl.tensor,
    VOCAB: tl.constexpr, NUM_BLOCKS: tl.constexpr, NUM_GROUPS: tl.constexpr,
    BLOCK_B: tl.constexpr, BLOCK_G: tl.constexpr, SCAN: tl.constexpr,
) -> None:  # fmt: skip
    """One program chooses one request's token from its blocks' summaries, and appends it to the request's row."""
    request = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + request).to(tl.int64)
    token = tl.full([], NO_TOKEN, tl.int32)
    if row >= 0:
        ints = all_ints + row * WIDTH
        floats = all_floats + row * WIDTH
        length = tl.load(lengths + row)
        blocks = tl.arange(0, BLOCK_B)
        first_summary = request * NUM_BLOCKS
        block_peaks = tl.load(peaks + first_summary + blocks, mask=blocks < NUM_BLOCKS, other=NEVER)
        peak = tl.max(block_peaks, 0)
        if peak > NEVER:
            if _has_filters(ints, floats):
                block_masses = tl.load(masses + first_summary + blocks, mask=blocks < NUM_BLOCKS, other=0.0)
                total_mass = tl.sum(block_masses * tl.exp(block_peaks - peak), 0)
                output_index = length - tl.load(ints + PROMPT_LEN)
                first_group = request * NUM_GROUPS
                token = _sample_filtered(
                    all_scores + request * VOCAB, group_peaks + first_group, group_lists + first_group,
                    candidates + request * VOCAB, block_peaks, peak, total_mass, ints, floats, output_index,
                    VOCAB, BLOCK_B, BLOCK_G, SCAN,
                )  # fmt: skip
            else:
                best_block = tl.min(tl.where(block_peaks == peak, blocks, BLOCK_B), 0)
                token = tl.load(winners + first_summary + best_block)
        stored_token = tl.maximum(token, 0)  # see `append_tokens`
        tl.store(tokens + row * tokens_stride + length, stored_token)
        if tl.load(ints + ADJUSTED) != 0:
            tl.atomic_add(history + row * VOCAB + stored_token, GENERATED, sem="relaxed")
    tl.store(sampled + request, token)


@sampling.sample.implementation("triton", space=Space(BLOCK=(1024, 2048, 4096), num_warps=(16, 8)))
def _launch(
    logits: Tensor, rows: Tensor, lengths: Tensor, tokens: Tensor, ints: Tensor, floats: Tensor,
    history: Tensor, bias: Tensor, config: Config,
) -> Tensor:  # fmt: skip
    """Launch both kernels. The configuration's BLOCK is the first one's, and its num_warps the second one's."""
    num_requests, vocab = logits.shape
    num_blocks = cdiv(vocab, config["BLOCK"])
    sampled = torch.empty_like(rows)
    scores = floats.new_empty(num_requests, vocab)
    candidates = ints.new_empty(num_requests, vocab)
    peaks = floats.new_empty(num_requests, num_blocks)
    masses = floats.new_empty(num_requests, num_blocks)
    winners = ints.new_empty(num_requests, num_blocks)
    num_groups = num_blocks * config["BLOCK"] // GROUP.value
    group_peaks = floats.new_empty(num_requests, num_groups)
    group_lists = ints.new_empty(num_requests, num_groups)
    launch(
        _summarise_blocks, (num_requests, num_blocks), logits, rows, lengths, ints, floats, history, bias,
        scores, peaks, masses, winners, group_peaks, VOCAB=vocab, BLOCK=config["BLOCK"], num_warps=4,
    )  # fmt: skip
    scan = min(256 * config["num_warps"], next_power_of_2(max(vocab, GROUP.value)))
    launch(
        _choose_token, (num_requests,), rows, lengths, tokens, ints, floats, history,
        scores, candidates, peaks, masses, winners, group_peaks, group_lists, sampled, tokens.stride(0),
        VOCAB=vocab, NUM_BLOCKS=num_blocks, NUM_GROUPS=num_groups, BLOCK_B=next_power_of_2(num_blocks),
        BLOCK_G=next_power_of_2(num_groups), SCAN=scan, num_warps=config["num_warps"],
    )  # fmt: skip
    return sampled
