"""The sampler: logit bias, penalties, temperature, top-k, top-p and min-p, in that order, and then Gumbel-max.

For one request:

    scores = apply_penalties(logits + bias) / temperature
    scores[scores < filter_threshold(scores)] = -inf    # top-k, top-p and min-p together come to one threshold
    token = (scores + gumbel_noise).argmax()            # which samples from softmax(scores)

The noise is a hash of (seed, output index, token id), so a seeded request samples the same tokens in any batch. A
request's options are its row of two tables on the device, `ints` and `floats`, so no option changes a kernel's launch.

To add a sampler option:

1. batch/params.py: add a field to `SamplingParams`, and check it in `parse_params`. A filter also belongs in
   `_asks_to_sample`. An option that reads the bias or the history also belongs in `adjusts_logits`.
2. This file: give it a column of `ints` or `floats`, and raise `SETTINGS_WIDTH` if none is free. Give its meaning in
   `scale_logits` if it changes logits, or in `filter_threshold` if it removes tokens. Set its column in `_sample`,
   which otherwise leaves it random, and turn it on in some of `_samples`, so that `tritium check` tests it.
3. batch/lowering.py: write the column in `_int_settings` or `_float_settings`.
4. kernels/native/sampling.h, for the CPU: add the column to its struct, and follow the functions of the same names.
   torch_sampler.py, for a CPU without the C++ kernels, shares `scale_logits`, but `_sample_row` has shortcuts to the
   threshold, and greedy rows that are not ADJUSTED skip both.
5. triton_kernels.py, for the GPU: add the column's constexpr. Change logits in `_summarise_blocks`; remove tokens in
   `_has_filters` and `_sample_filtered`.
6. If it changes logits, two more places repeat that arithmetic: engine/worker/processed_logits.py, for logprobs, and
   kernels/speculative/perturb.py, which only ranks draft tokens and so cannot make an output wrong.
7. server/protocol.py: add the request's field, list it in `_SAMPLING_FIELDS`, and take it out of `_UNSUPPORTED_FIELDS`.
8. If generation_config.json may set it: list it in `_SAMPLING_DEFAULTS` of models/loading/checkpoint.py, and give its
   neutral value in perf/driver.py.
9. Describe it in docs/sampling-parameters.md, and compare it with transformers in tests/kernels/test_sampling.py.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.runtime.registry import Cost, Inputs, Sample, op, shape_key

# The columns of `ints`.
TOP_K = 0  # 0 is off
SEED_LOW = 1
SEED_HIGH = 2
PROMPT_LEN = 3
MIN_NEW_TOKENS = 4
ADJUSTED = 5  # whether the request uses its rows of `bias` and `history`

# The columns of `floats`.
TEMPERATURE = 0  # 0 is greedy
TOP_P = 1
MIN_P = 2
FREQUENCY = 3
PRESENCE = 4
REPETITION = 5

SETTINGS_WIDTH = 8  # of both tables

# A row of `history` has an int32 for each token id: two flags, and above them the times that it was generated.
IN_PROMPT = 1
STOPS = 2  # the token would end the request, so it is banned before MIN_NEW_TOKENS
GENERATED = 4  # added each time

# What a row samples when no logit is a number or every token is banned.
NO_TOKEN = -1
# Scores are capped here, so that subtracting the largest never gives NaN.
LOGIT_LIMIT = 1e30


class _Settings(NamedTuple):
    """The options of one request in a sample."""

    temperature: float
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    adjusted: bool = False


def _samples(make: Inputs) -> Iterator[Sample]:
    """Yield batches that mix greedy, unfiltered and filtered requests, with and without penalties."""
    requests = [
        _Settings(0),
        _Settings(0, adjusted=True),
        _Settings(0.7),
        _Settings(1, top_k=2, adjusted=True),
        _Settings(1.5, top_k=40, top_p=0.8),
        _Settings(1, top_p=0.6, adjusted=True),
        _Settings(2, min_p=0.2),
        _Settings(3, top_k=300, top_p=0.9, min_p=0.4),
        _Settings(1),
        _Settings(1, top_k=5, top_p=0.5),
    ]
    if make.long:  # more tokens than the filter scans at a time
        yield _sample(make, requests[3:6], 17_000, edge_cases=False)
        return
    vocab_sizes = [151936] if make.full_size else [300, 2500]
    for vocab in vocab_sizes:
        yield _sample(make, requests, vocab, edge_cases=True)


def _realize(make: Inputs, logits: Tensor, *_: Any) -> Sample:
    """Return a batch as servers get them: filtered, greedy and unfiltered requests in turn."""
    requests = [_Settings(0.6, top_k=20, top_p=0.95), _Settings(0), _Settings(1)] * len(logits)
    return _sample(make, requests[: len(logits)], logits.shape[1], edge_cases=False)


def _sample(make: Inputs, requests: Sequence[_Settings], vocab: int, edge_cases: bool) -> Sample:
    """Return a batch of these requests. With `edge_cases`, the last one's logits are NaN, and a skipped row follows."""
    count = len(requests)
    # The seeds and the frequency and presence penalties stay random.
    ints = make.below(2**31 - 1, count, SETTINGS_WIDTH)
    floats = make.normal(count, SETTINGS_WIDTH).float()
    temperature, top_k, top_p, min_p, adjusted = torch.tensor(requests, device=make.device).T
    ints[:, TOP_K] = top_k
    ints[:, ADJUSTED] = adjusted
    ints[:, PROMPT_LEN] = 2
    ints[:, MIN_NEW_TOKENS] = 4
    floats[:, TEMPERATURE] = temperature
    floats[:, TOP_P] = top_p
    floats[:, MIN_P] = min_p
    floats[:, REPETITION] = 1.3

    rows = make.shuffled(count)
    logits = make.normal(count + 1 if edge_cases else count, vocab)
    if edge_cases:
        rows = torch.cat([rows, make.ints([-1])])
        logits.mul_(2)
        logits[(rows == count - 1) | (rows < 0)] = torch.nan
    history = torch.empty(count, vocab, dtype=torch.int32) if make.shapes_only else make.below(12, count, vocab)
    bias = make.normal(count, vocab, dtype=torch.float32)
    lengths = make.below(6, count) + 2
    tokens = make.below(9, count, 8)
    return Sample(f"{count}x{vocab}", (logits, rows, lengths, tokens, ints, floats, history, bias))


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
    """Sample a token for each request, append it to the request's row of `tokens`, and return the tokens [requests].

    logits: [requests, vocab]
    rows: [requests]; each request's table row, or -1 to skip it
    lengths: [rows]
    tokens: [rows, context]
    ints, floats: [rows, SETTINGS_WIDTH]
    history, bias: [rows, vocab]; only ADJUSTED rows read them
    """
    sampled = torch.full_like(rows, NO_TOKEN)
    for request, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        row_ints = ints[row].tolist()
        row_floats = floats[row].tolist()
        output_index = int(lengths[row]) - row_ints[PROMPT_LEN]
        scores = scale_logits(logits[request], output_index, row_ints, row_floats, history[row], bias[row])
        if row_floats[TEMPERATURE] > 0:
            ids = torch.arange(len(scores), dtype=torch.int32, device=scores.device)
            threshold = filter_threshold(scores.sort(descending=True).values, row_ints, row_floats)
            scores = torch.where(scores >= threshold, scores + gumbel(row_ints, output_index, ids), -torch.inf)
        sampled[request] = scores.argmax() if scores.max() > -torch.inf else NO_TOKEN
    append_tokens(sampled, rows, lengths, tokens, ints, history)
    return sampled


def scale_logits(
    logits: Tensor, output_index: int, ints: list[int], floats: list[float], history: Tensor, bias: Tensor
) -> Tensor:
    """Return one request's scores [vocab] in float32: its logits after bias, penalties and temperature.

    `output_index` is the number of tokens that it has generated. A NaN becomes minus infinity.
    """
    scores = logits.float()
    if ints[ADJUSTED]:
        scores = scores + bias
        times_generated = history // GENERATED
        has_appeared = (history & ~STOPS) != 0
        penalised = torch.where(scores > 0, scores / floats[REPETITION], scores * floats[REPETITION])
        scores = torch.where(has_appeared, penalised, scores)
        scores = scores - floats[FREQUENCY] * times_generated - floats[PRESENCE] * (times_generated > 0)
        if output_index < ints[MIN_NEW_TOKENS]:
            scores = scores.masked_fill((history & STOPS) != 0, -torch.inf)
    scores = scores / (floats[TEMPERATURE] or 1)
    return scores.nan_to_num_(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf).clamp_(max=LOGIT_LIMIT)


def filter_threshold(
    descending: Tensor, ints: list[int], floats: list[float], total_mass: Tensor | None = None
) -> Tensor:
    """Return the lowest score that top-k, top-p and min-p keep. Each sees what the one before kept, and keeps ties.

    `descending` is the sorted scores. If it has only the highest ones, `total_mass` is the softmax's denominator.
    """
    peak = descending[0]
    if peak == -torch.inf:
        return peak
    if 0 < ints[TOP_K] < len(descending):
        descending = descending[descending >= descending[ints[TOP_K] - 1]]
    if floats[TOP_P] < 1:
        cumulative_mass = (descending - peak).exp().double().cumsum(0)
        if total_mass is None:
            total_mass = cumulative_mass[-1]
        num_kept = int((cumulative_mass < floats[TOP_P] * total_mass).sum()) + 1
        descending = descending[:num_kept]
    min_p_threshold = peak + peak.new_tensor(floats[MIN_P]).log()
    return descending[-1].maximum(min_p_threshold)


def gumbel(ints: list[int], output_index: int, ids: Tensor) -> Tensor:
    """Return standard Gumbel noise for int32 token ids, as a hash of the seed, the output index and the id."""
    first_key = _mix(_mix(ids.new_tensor(output_index)) ^ ints[SEED_LOW])
    second_key = _mix(first_key + ints[SEED_HIGH])
    bits = _mix(_mix(ids ^ first_key) + second_key) & 0x7FFFFFFF
    uniform = ((bits.float() + 0.5) * 2.0**-31).clamp_(max=1 - 2.0**-24)
    # -log(-log(1 - uniform)): the large values, which win, then come from near 0, where float32 is dense.
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix(word: Tensor) -> Tensor:
    """Apply MurmurHash3's finaliser to int32 values. Products wrap, and the masks make the shifts logical."""
    word = (word ^ ((word >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    word = (word ^ ((word >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return word ^ ((word >> 16) & 0xFFFF)


def append_tokens(
    sampled: Tensor, rows: Tensor, lengths: Tensor, tokens: Tensor, ints: Tensor, history: Tensor
) -> None:
    """Write the sampled tokens to `tokens`, and count them in `history`.

    NO_TOKEN is stored as 0, because the next step may read it before the host has seen it.
    """
    is_real = rows >= 0
    rows = rows[is_real]
    sampled = sampled[is_real].clamp(min=0)
    tokens[rows, lengths[rows]] = sampled
    is_adjusted = ints[rows, ADJUSTED] != 0
    history[rows[is_adjusted], sampled[is_adjusted]] += GENERATED
