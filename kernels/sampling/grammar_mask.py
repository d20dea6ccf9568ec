"""A grammar's mask over the vocabulary, one bit a token, applied to the logits of the requests that have one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op


def _sample(make: Inputs, count: int, vocab: int) -> Sample:
    low, high = (make.below(1 << 16, count, cdiv(vocab, 32)) for _ in range(2))
    return Sample(
        f"{count}x{vocab}", (make.normal(count + 2, vocab), make.shuffled(count + 2)[:count], high << 16 | low)
    )


def _samples(make: Inputs) -> Iterator[Sample]:
    for count, vocab in [(1, 151936), (64, 151936)] if make.full_size else [(1, 32), (3, 2500)]:
        yield _sample(make, count, vocab)


@op(
    samples=_samples,
    cost=lambda logits, index, masks: Cost(2 * len(index) * logits[0].nbytes + masks.nbytes, 0),
    key=lambda logits, index, masks: Key.of(f"{dtype_name(logits.dtype)} {logits.shape[1]}", len(index)),
    realize=lambda make, logits, index, masks: _sample(make, len(index), logits.shape[1]),
)
def mask_logits(logits: Tensor, index: Tensor, masks: Tensor) -> Tensor:
    """Rows `index` [count] of logits [rows, vocab], with minus infinity where masks [count, vocab / 32] has a 0 bit."""
    bits = 1 << torch.arange(32, dtype=torch.int32, device=masks.device)
    banned = ((masks[:, :, None] & bits) == 0).flatten(1)[:, : logits.shape[1]]
    return logits.index_select(0, index).masked_fill_(banned, -torch.inf)


@jit()
def _mask_logits(
    logits: tl.tensor, index: tl.tensor, masks: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    place, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(masks + place * ((VOCAB + 31) // 32) + ids // 32, mask=ids < VOCAB, other=0)
    values = tl.load(logits + tl.load(index + place).to(tl.int64) * VOCAB + ids, mask=ids < VOCAB)
    tl.store(out + place * VOCAB + ids, tl.where((words >> ids % 32) & 1 != 0, values, float("-inf")), mask=ids < VOCAB)


@mask_logits.implementation("triton", space=Space(BLOCK=(2048, 1024, 4096), num_warps=(4, 8)))
def _launch(logits: Tensor, index: Tensor, masks: Tensor, config: Config) -> Tensor:
    out = logits.new_empty(len(index), vocab := logits.shape[1])
    launch(_mask_logits, (len(index), cdiv(vocab, config["BLOCK"])), logits, index, masks, out, VOCAB=vocab, **config)
    return out
