"""N-gram (prompt) look-up: draft the tokens that followed an earlier occurrence of a request's newest tokens."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tritium.kernels.runtime.language import jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, op

LONGEST_MATCH = 12  # tokens


def _samples(make: Inputs) -> Iterator[Sample]:
    """Yield requests over a tiny vocabulary, one of them periodic, and one more entry of padding."""
    cases = [[4000] * 30] if make.full_size else [[1, 2, 9, 40], [1300, 30]]
    for lengths in cases:
        num_real = len(lengths)
        width = max(lengths) + 4
        tokens = make.below(5, num_real + 1, width) - 1
        tokens[0] = torch.arange(width, device=make.device) % 3
        rows = torch.cat([make.shuffled(num_real), make.ints([0])])
        seq_lens = make.ints([*lengths, 0])
        draft_ids = make.below(9, num_real + 1, 5)
        match_lens = make.below(9, num_real + 1)
        yield Sample(f"{num_real}x{max(lengths)}", (tokens, rows, seq_lens, draft_ids, match_lens))


@op(
    samples=_samples,
    cost=lambda tokens, rows, seq_lens, *_: Cost(4 * int(seq_lens.sum()), 0),
    mutates=("draft_ids", "match_lens"),
    fake=lambda *_: None,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: next(_samples(make)),
)
def look_up(tokens: Tensor, rows: Tensor, seq_lens: Tensor, draft_ids: Tensor, match_lens: Tensor) -> None:
    """Draft what follows `tokens[row, : seq_len + 1]`, for each request whose `seq_len` is not 0.

    The longest earlier match of the sequence's ending wins, up to LONGEST_MATCH tokens, and of those the latest.

    tokens [table rows, context]: the table. A request's newest token is at its `seq_len`.
    rows, seq_lens [requests].
    draft_ids [table rows, depth]: gets the tokens after the match, repeated if there are too few.
    match_lens [requests]: gets the match's length.
    """
    depth = draft_ids.shape[1]
    for request, (row, last) in enumerate(zip(rows.tolist(), seq_lens.tolist(), strict=True)):
        if not last:
            continue
        sequence = tokens[row, : last + 1].cpu().numpy()

        # Keep the positions at which a match of `match_len` tokens ends, while some match one token more.
        match_ends = np.arange(last)
        match_len = 0
        while match_len < LONGEST_MATCH:
            longer_ends = match_ends[match_ends >= match_len]
            longer_ends = longer_ends[sequence[longer_ends - match_len] == sequence[last - match_len]]
            if not len(longer_ends):
                break
            match_ends = longer_ends
            match_len += 1

        match_end = match_ends[-1]
        following = sequence[match_end + 1 + np.arange(depth) % (last - match_end)]
        draft_ids[row] = torch.from_numpy(following.clip(0))  # a position of an image or audio holds -1
        match_lens[request] = match_len


@jit()
def _look_up(
    tokens: tl.tensor,
    rows: tl.tensor,
    seq_lens: tl.tensor,
    draft_ids: tl.tensor,
    match_lens: tl.tensor,
    tokens_stride: tl.tensor,
    DEPTH: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    LONGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Run one program for each request, with a lane for each position at which a match may end."""
    request = tl.program_id(0)
    row = tl.load(rows + request)
    last = tl.load(seq_lens + request)
    if last == 0:
        return
    sequence = tokens + row * tokens_stride

    # The length in the high word and the end in the low word, so that the maximum is the longest and latest match.
    best = tl.zeros([], tl.int64)
    for block_start in range(0, last, BLOCK):
        ends = block_start + tl.arange(0, BLOCK)
        still_matches = ends < last
        lengths = tl.zeros([BLOCK], tl.int64)
        for back in tl.static_range(LONGEST):
            still_matches = still_matches & (ends >= back)
            ending_token = tl.load(sequence + last - back, mask=last >= back, other=0)
            earlier_tokens = tl.load(sequence + ends - back, mask=still_matches, other=0)
            still_matches = still_matches & (earlier_tokens == ending_token)
            lengths += still_matches.to(tl.int64)
        best = tl.maximum(best, tl.max(tl.where(ends < last, (lengths << 32) + ends, 0), 0))

    match_end = best.to(tl.int32)
    levels = tl.arange(0, BLOCK_DEPTH)
    following = tl.load(sequence + match_end + 1 + levels % (last - match_end))
    tl.store(draft_ids + row * DEPTH + levels, tl.maximum(following, 0), mask=levels < DEPTH)
    tl.store(match_lens + request, (best >> 32).to(tl.int32))


@look_up.implementation("triton", space=Space(BLOCK=(1024, 4096), num_warps=(8, 16)))
def _launch(
    tokens: Tensor, rows: Tensor, seq_lens: Tensor, draft_ids: Tensor, match_lens: Tensor, config: Config
) -> None:
    """Launch `_look_up` with one program for each request."""
    depth = draft_ids.shape[1]
    args = tokens, rows, seq_lens, draft_ids, match_lens, tokens.stride(0)
    launch(
        _look_up, (len(rows),), *args, DEPTH=depth, BLOCK_DEPTH=next_power_of_2(depth), LONGEST=LONGEST_MATCH, **config
    )
