"""Applies a grammar's mask, one bit for each token of the vocabulary, to the logits of the requests that have one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op


def _sample(make: Inputs, count: int, vocab: int) -> Sample:
    low_bits = make.below(1 << 16, count, cdiv(vocab, 32))
    high_bits = make.below(1 << 16, count, cdiv(vocab, 32))
    logits = make.normal(count + 2, vocab)
    index = make.shuffled(count + 2)[:count]
    return Sample(f"{count}x{vocab}", (logits, index, high_bits << 16 | low_bits))


def _samples(make: Inputs) -> Iterator[Sample]:
    shapes = [(1, 151936), (64, 151936)] if make.full_size else [(1, 32), (3, 2500)]
    for count, vocab in shapes:
        yield _sample(make, count, vocab)


@op(
    samples=_samples,
    cost=lambda logits, index, masks: Cost(2 * len(index) * logits[0].nbytes + masks.nbytes, 0),
    key=lambda logits, index, masks: Key.of(f"{dtype_name(logits.dtype)} {logits.shape[1]}", len(index)),
    realize=lambda make, logits, index, masks: _sample(make, len(index), logits.shape[1]),
)
def mask_logits(logits: Tensor, index: Tensor, masks: Tensor) -> Tensor:
    """Return the rows `index` [count] of logits [rows, vocab], with minus infinity for the banned tokens.

    masks [count, vocab / 32] is int32. Token t is allowed if bit t % 32 of word t // 32 is set.
    """
    bits = 1 << torch.arange(32, dtype=torch.int32, device=masks.device)
    banned = ((masks[:, :, None] & bits) == 0).flatten(1)[:, : logits.shape[1]]
    return logits.index_select(0, index).masked_fill_(banned, -torch.inf)


@jit()
def _mask_logits(
    logits: tl.tensor, index: tl.tensor, masks: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """One program masks BLOCK logits of one request."""
    request = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_vocab = ids < VOCAB
    words = tl.load(masks + request * ((VOCAB + 31) // 32) + ids // 32, mask=in_vocab, other=0)
    logits_row = tl.load(index + request).to(tl.int64)
    values = tl.load(logits + logits_row * VOCAB + ids, mask=in_vocab)
    is_allowed = (words >> ids % 32) & 1 != 0
    tl.store(out + request * VOCAB + ids, tl.where(is_allowed, values, float("-inf")), mask=in_vocab)


@mask_logits.implementation("triton", space=Space(BLOCK=(2048, 1024, 4096), num_warps=(4, 8)))
def _launch(logits: Tensor, index: Tensor, masks: Tensor, config: Config) -> Tensor:
    vocab = logits.shape[1]
    out = logits.new_empty(len(index), vocab)
    grid = (len(index), cdiv(vocab, config["BLOCK"]))
    launch(_mask_logits, grid, logits, index, masks, out, VOCAB=vocab, **config)
    return out
