"""Sampling: bias, penalties, temperature, top-k, top-p, min-p, then Gumbel-max.

The noise is a hash of (seed, output index, token id), so a seeded request draws the same tokens in any batch.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.runtime.registry import Cost, Inputs, Sample, op, shape_key

# The columns of a row's integer and float settings. Top-k 0 and temperature 0 mean "off" and "greedy".
TOP_K, SEED_LOW, SEED_HIGH, PROMPT_LEN, MIN_NEW_TOKENS, ADJUSTED = range(6)
TEMPERATURE, TOP_P, MIN_P, FREQUENCY, PRESENCE, REPETITION = range(6)
SETTINGS_WIDTH = 8
# A row's history has one word a token id: two flags, then the times that it was generated.
IN_PROMPT, STOPS, GENERATED = 1, 2, 4
# What a row samples when no logit is a number or every token is banned.
NO_TOKEN = -1
LOGIT_LIMIT = 1e30


def _samples(make: Inputs) -> Iterator[Sample]:
    # (temperature, top_k, top_p, min_p, adjusted)
    kinds = [
        (0, 0, 1, 0, 0), (0, 0, 1, 0, 1), (0.7, 0, 1, 0, 0), (1, 2, 1, 0, 1), (1.5, 40, 0.8, 0, 0),
        (1, 0, 0.6, 0, 1), (2, 0, 1, 0.2, 0), (3, 300, 0.9, 0.4, 0), (1, 0, 1, 0, 0), (1, 5, 0.5, 0, 0),
    ]  # fmt: skip
    if make.long:  # more tokens than the filter scans at a time
        yield _sample(make, kinds[3:6], 17_000, edge_cases=False)
        return
    for vocab in (151936,) if make.full_size else (300, 2500):
        yield _sample(make, kinds, vocab, edge_cases=True)


def _realize(make: Inputs, logits: Tensor, *_: Any) -> Sample:
    """Requests as servers get them: filtered, greedy and plainly sampled in turn."""
    kinds = [(0.6, 20, 0.95, 0, 0), (0, 0, 1, 0, 0), (1, 0, 1, 0, 0)] * len(logits)
    return _sample(make, kinds[: len(logits)], logits.shape[1], edge_cases=False)


def _sample(make: Inputs, kinds: Sequence[tuple[float, ...]], vocab: int, edge_cases: bool) -> Sample:
    count = len(kinds)
    ints, floats = make.below(2**31 - 1, count, SETTINGS_WIDTH), make.normal(count, SETTINGS_WIDTH).float()
    columns = torch.tensor(kinds, device=make.device).T
    floats[:, TEMPERATURE], ints[:, TOP_K], floats[:, TOP_P], floats[:, MIN_P], ints[:, ADJUSTED] = columns
    ints[:, PROMPT_LEN], ints[:, MIN_NEW_TOKENS], floats[:, REPETITION] = 2, 4, 1.3
    rows, logits = make.shuffled(count), make.normal(count + edge_cases, vocab)
    if edge_cases:
        rows = torch.cat([rows, make.ints([-1])])
        logits.mul_(2)[(rows == count - 1) | (rows < 0)] = torch.nan
    history = torch.empty(count, vocab, dtype=torch.int32) if make.hollow else make.below(12, count, vocab)
    bias = make.normal(count, vocab, dtype=torch.float32)
    tables = make.below(6, count) + 2, make.below(9, count, 8), ints, floats, history, bias
    return Sample(f"{count}x{vocab}", (logits, rows, *tables))


def _fake(logits: Tensor, rows: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(rows)


@op(
    samples=_samples,
    cost=lambda logits, *_: Cost(logits.nbytes, 20 * logits.numel()),
    mutates=("tokens", "history"),
    fake=_fake,
    key=lambda logits, *_: shape_key(logits),
    realize=_realize,
)
def sample(
    logits: Tensor, rows: Tensor, lengths: Tensor, tokens: Tensor, ints: Tensor, floats: Tensor,
    history: Tensor, bias: Tensor,
) -> Tensor:  # fmt: skip
    """Draw a token from each row of logits [count, vocab], append it to its table row, and return them [count].

    rows [count] names the table rows; -1 skips one. The tables: lengths [rows], tokens [rows, context],
    ints and floats [rows, SETTINGS_WIDTH], history and bias [rows, vocab], which only ADJUSTED rows read.
    Each filter sees what the one before it kept, and keeps ties.
    """
    sampled = torch.full_like(rows, NO_TOKEN)
    for place, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        index = int(lengths[row] - ints[row, PROMPT_LEN])
        x = scaled(logits[place], index, ints[row].tolist(), floats[row].tolist(), history[row], bias[row])
        if floats[row, TEMPERATURE] > 0:
            ids = torch.arange(len(x), dtype=torch.int32, device=x.device)
            floor = threshold(x.sort(descending=True).values, ints[row].tolist(), floats[row].tolist())
            x = torch.where(x >= floor, x + gumbel(ints[row].tolist(), index, ids), -torch.inf)
        sampled[place] = x.argmax() if x.max() > -torch.inf else NO_TOKEN
    commit(sampled, rows, lengths, tokens, ints, history)
    return sampled


def scaled(logits: Tensor, index: int, ints: list[int], floats: list[float], history: Tensor, bias: Tensor) -> Tensor:
    """One row's logits [vocab] in float32 after bias, penalties and temperature, with NaN as minus infinity."""
    x = logits.float()
    if ints[ADJUSTED]:
        x, times = x + bias, history // GENERATED
        repeated = torch.where(x > 0, x / floats[REPETITION], x * floats[REPETITION])
        x = torch.where((history & ~STOPS) != 0, repeated, x)
        x = x - floats[FREQUENCY] * times - floats[PRESENCE] * (times > 0)
        if index < ints[MIN_NEW_TOKENS]:
            x = x.masked_fill((history & STOPS) != 0, -torch.inf)
    return (x / (floats[TEMPERATURE] or 1)).nan_to_num_(-torch.inf, torch.inf, -torch.inf).clamp_(max=LOGIT_LIMIT)


def threshold(descending: Tensor, ints: list[int], floats: list[float], total: Tensor | None = None) -> Tensor:
    """The least logit that the filters keep. `total` is the softmax's denominator, if `descending` is only a part."""
    peak = descending[0]
    if peak == -torch.inf:
        return peak
    if 0 < ints[TOP_K] < len(descending):
        descending = descending[descending >= descending[ints[TOP_K] - 1]]
    if floats[TOP_P] < 1:
        mass = (descending - peak).exp().double().cumsum(0)
        descending = descending[: int((mass < floats[TOP_P] * (mass[-1] if total is None else total)).sum()) + 1]
    return descending[-1].maximum(peak + peak.new_tensor(floats[MIN_P]).log())


def gumbel(ints: list[int], index: int, ids: Tensor) -> Tensor:
    """Standard Gumbel noise for int32 token ids."""
    first = _mix(_mix(ids.new_tensor(index)) ^ ints[SEED_LOW])
    second = _mix(first + ints[SEED_HIGH])
    bits = _mix(_mix(ids ^ first) + second) & 0x7FFFFFFF
    # Winning draws come from near 0, where float32 is dense.
    uniform = ((bits.float() + 0.5) * 2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix(word: Tensor) -> Tensor:
    """MurmurHash3's finaliser on int32: products wrap, and the masks make the shifts logical."""
    word = (word ^ ((word >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    word = (word ^ ((word >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return word ^ ((word >> 16) & 0xFFFF)


def commit(sampled: Tensor, rows: Tensor, lengths: Tensor, tokens: Tensor, ints: Tensor, history: Tensor) -> None:
    """Append the sampled tokens. NO_TOKEN is stored as 0, since the next step may read it before the host does."""
    live = rows >= 0
    rows, sampled = rows[live], sampled[live].clamp(min=0)
    tokens[rows, lengths[rows]] = sampled
    adjusted = ints[rows, ADJUSTED] != 0
    history[rows[adjusted], sampled[adjusted]] += GENERATED
