"""N-gram look-up: what followed the last time that a request's newest tokens occurred in it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritium.kernels.runtime.language import jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, op

LONGEST_MATCH = 12


def _samples(make: Inputs) -> Iterator[Sample]:
    for lengths in [[4000] * 30] if make.full_size else [[1, 2, 9, 40], [1300, 30]]:
        count, width = len(lengths), max(lengths) + 4
        tokens, rows = make.below(5, count + 1, width) - 1, torch.cat([make.shuffled(count), make.ints([0])])
        tokens[0] = torch.arange(width, device=make.device) % 3
        args = tokens, rows, make.ints([*lengths, 0]), make.below(9, count + 1, 5), make.below(9, count + 1)
        yield Sample(f"{count}x{max(lengths)}", args)


@op(
    samples=_samples,
    cost=lambda tokens, rows, seq_lens, *_: Cost(4 * int(seq_lens.sum()), 0),
    mutates=("guesses", "matched"),
    fake=lambda *_: None,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: next(_samples(make)),
)
def look_up(tokens: Tensor, rows: Tensor, seq_lens: Tensor, guesses: Tensor, matched: Tensor) -> None:
    """Guess what follows tokens[row, : seq_len + 1], for each of rows and seq_lens [requests] but those of length 0.

    The longest earlier match of its ending wins, up to LONGEST_MATCH tokens, and of those the latest. matched
    [requests] gets its length, and the row of guesses [table rows, depth] the tokens after it, repeated as needed.
    """
    for request, (row, last) in enumerate(zip(rows.tolist(), seq_lens.tolist(), strict=True)):
        if not last:
            continue
        own = tokens[row, : last + 1].cpu().numpy()
        ends, length = np.arange(last), 0
        while length < LONGEST_MATCH:
            longer = ends[ends >= length]
            if not len(longer := longer[own[longer - length] == own[last - length]]):
                break
            ends, length = longer, length + 1
        after = own[ends[-1] + 1 + np.arange(guesses.shape[1]) % (last - ends[-1])]
        guesses[row], matched[request] = torch.from_numpy(after.clip(0)), length


@jit()
def _look_up(
    tokens: tl.tensor, rows: tl.tensor, seq_lens: tl.tensor, guesses: tl.tensor, matched: tl.tensor,
    tokens_stride: tl.tensor, DEPTH: tl.constexpr, BLOCK_G: tl.constexpr, LONGEST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    row, last = tl.load(rows + request), tl.load(seq_lens + request)
    if last == 0:
        return
    own, best = tokens + row * tokens_stride, tl.zeros([], tl.int64)
    for base in range(0, last, BLOCK):
        ends = base + tl.arange(0, BLOCK)
        goes_on, lengths = ends < last, tl.zeros([BLOCK], tl.int64)
        for back in tl.static_range(LONGEST):
            goes_on = goes_on & (ends >= back)
            wanted = tl.load(own + last - back, mask=last >= back, other=0)
            goes_on = goes_on & (tl.load(own + ends - back, mask=goes_on, other=0) == wanted)
            lengths += goes_on.to(tl.int64)
        best = tl.maximum(best, tl.max(tl.where(ends < last, (lengths << 32) + ends, 0), 0))
    end, places = best.to(tl.int32), tl.arange(0, BLOCK_G)
    after = tl.load(own + end + 1 + places % (last - end))
    tl.store(guesses + row * DEPTH + places, tl.maximum(after, 0), mask=places < DEPTH)
    tl.store(matched + request, (best >> 32).to(tl.int32))


@look_up.implementation("triton", space=Space(BLOCK=(1024, 4096), num_warps=(8, 16)))
def _launch(tokens: Tensor, rows: Tensor, seq_lens: Tensor, guesses: Tensor, matched: Tensor, config: Config) -> None:
    sizes: Any = {"DEPTH": guesses.shape[1], "BLOCK_G": next_power_of_2(guesses.shape[1]), "LONGEST": LONGEST_MATCH}
    launch(_look_up, (len(rows),), tokens, rows, seq_lens, guesses, matched, tokens.stride(0), **sizes, **config)
