"""Context parallelism's shares: which of a step's tokens a rank runs, as a step of their own."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, op


def _sample(make: Inputs, query_lens: Sequence[int], padding: int, rank: int, ranks: int) -> Sample:
    starts, count = [0, *accumulate(query_lens)], len(query_lens)
    seq_lens = torch.cat([make.ints(query_lens) + make.below(900, count), make.ints([0] * padding)])
    layout = make.shuffled(count + padding), make.ints(starts + starts[-1:] * padding), seq_lens
    args = make.shuffled(starts[-1] + padding), *layout, max(query_lens) == 1, rank, ranks
    return Sample(f"{starts[-1]} of {count} for rank {rank} of {ranks}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    scale = 100 if make.full_size else 1
    yield _sample(make, [1] * 7 * scale, 2, 1, 2)
    yield _sample(make, [1, 20 * scale, 9 * scale], 3, 2, 3)


def _realize(make: Inputs, slots: Tensor, *args: Any) -> Sample:
    return _sample(make, [1] * len(slots) if args[3] else [len(slots)], 0, *args[4:])


def _empty(slots: Tensor, rows: Tensor, *args: Any) -> tuple[Tensor, ...]:
    own = 2 * cdiv(slots.shape[0], 2 * args[4])
    requests = own if args[2] else 2 * rows.shape[0]
    return tuple(slots.new_empty(size) for size in (own, own, requests, requests + 1, requests, slots.shape[0]))


@op(
    samples=_samples,
    cost=lambda *args: Cost(sum(each.nbytes for each in (*args[1:4], *_empty(*args))), 0),
    key=lambda slots, *args: Key.of("decode" if args[3] else "ragged", len(slots)),
    realize=_realize,
    fake=_empty,
)
def deal_tokens(
    slots: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, rank: int, ranks: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Cut a step's tokens into 2 * ranks equal runs. A rank gets one from each end, so all see about as many keys.

    Of slots [tokens] only the length counts. Returns, for the rank's own tokens: their places in the step, where
    those past its end repeat the last; their places among themselves; and their rows, query_starts and seq_lens, in
    which each run's part of a request is a request. Last comes each token's place among all ranks' own, end to end.
    """
    tokens, each = len(slots), cdiv(len(slots), 2 * ranks)
    firsts = rank * each, (2 * ranks - 1 - rank) * each
    places, every = (torch.arange(size, dtype=torch.int32, device=slots.device) for size in (2 * each, tokens))
    own = places % each + torch.where(places < each, *firsts).int()
    run = every // each
    back = torch.where(run < ranks, 2 * run, 4 * ranks - 1 - 2 * run) * each + every % each
    index, (early, late) = own.clamp(max=tokens - 1), ((query_starts - first).clamp(0, each) for first in firsts)
    if uniform:
        starts = torch.arange(2 * each + 1, dtype=torch.int32, device=slots.device).minimum(early[-1] + late[-1])
        rows, lens = rows[index], seq_lens[index]
    else:
        starts, rows = torch.cat([early[:-1], early[-1] + late]), rows.repeat(2)
        lens = torch.cat([seq_lens - (query_starts[1:] - first - each).clamp(min=0) for first in firsts])
    return index, places, rows, starts, lens.where(starts.diff() > 0, 0), back


@jit()
def _within(offset: tl.tensor, each: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(offset, 0), each)


@jit("num_tokens", "num_requests", "each", "rank", "ranks")
def _deal_tokens(
    rows: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, index: tl.tensor, places: tl.tensor,
    own_rows: tl.tensor, own_starts: tl.tensor, own_lens: tl.tensor, back: tl.tensor, num_tokens: tl.tensor,
    num_requests: tl.tensor, each: tl.tensor, rank: tl.tensor, ranks: tl.tensor,
    UNIFORM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    early, late, run = rank * each, (2 * ranks - 1 - rank) * each, at // each
    tl.store(
        back + at, tl.where(run < ranks, 2 * run, 4 * ranks - 1 - 2 * run) * each + at % each, mask=at < num_tokens
    )
    token = tl.minimum(at % each + tl.where(at < each, early, late), num_tokens - 1)
    tl.store(index + at, token, mask=at < 2 * each)
    tl.store(places + at, at, mask=at < 2 * each)

    real = tl.load(query_starts + num_requests)
    total = _within(real - early, each) + _within(real - late, each)
    if UNIFORM:
        count, request = 2 * each, token
        start, is_real, later = tl.minimum(at, total), at < total, 0
    else:
        count, request, first = 2 * num_requests, at % num_requests, tl.where(at < num_requests, early, late)
        begin, end = tl.load(query_starts + request) - first, tl.load(query_starts + request + 1) - first
        start = _within(begin, each) + tl.where(at < num_requests, 0, _within(real - early, each))
        is_real, later = _within(begin, each) < _within(end, each), tl.maximum(end - each, 0)
    tl.store(own_rows + at, tl.load(rows + request), mask=at < count)
    tl.store(own_starts + at, tl.where(at < count, start, total), mask=at <= count)
    tl.store(own_lens + at, tl.where(is_real, tl.load(seq_lens + request) - later, 0), mask=at < count)


@deal_tokens.implementation("triton", space=Space(BLOCK=(256, 1024), num_warps=(4, 8)))
def _launch(
    slots: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, rank: int, ranks: int,
    config: Config,
) -> tuple[Tensor, ...]:  # fmt: skip
    outputs = _empty(slots, rows, query_starts, seq_lens, uniform, rank, ranks)
    launch(
        _deal_tokens, (cdiv(max(map(len, outputs)), config["BLOCK"]),), rows, query_starts, seq_lens, *outputs,
        len(slots), len(rows), len(outputs[0]) // 2, rank, ranks, UNIFORM=uniform, **config,
    )  # fmt: skip
    return outputs
