"""The rows of Qwen4's n-gram table: for each head, a hash of a token and the tokens before it.

For the token at `index` of its request, and a head of n-grams that has `size` rows:

    row = reduce(xor, (tokens[index - back] * multipliers[back] for back in range(n))) % size

The earlier ids come from a paged cache. The engine's token table would not do: it has no ids for media tokens.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.attention.op import typical_step
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, op
from tritium.kernels.sparse.paging import Paging, SamplePages, locate_token, slots_at

_SAMPLE_VOCAB = 248_320
_SAMPLE_END_ID = 2
_STORED_AT_ONCE = 256


def _sample(
    make: Inputs, query_lens: Sequence[int], seq_lens: Sequence[int], order: int, heads: int, page_size: int,
    padding: int,
) -> Sample:  # fmt: skip
    """Make a step in which one id in six is the end id."""

    def random_ids(*shape: int) -> Tensor:
        return make.below(_SAMPLE_VOCAB, *shape).masked_fill(make.below(6, *shape) == 0, _SAMPLE_END_ID)

    paging, slots, num_pages = SamplePages.of(make, query_lens, seq_lens, page_size, padding)
    history = random_ids(num_pages, page_size, 1).float()
    multipliers = make.below(1 << 30, order).long() * 32749 + 1
    sizes = make.below(1000, heads).long() + 20_000_000
    args = (
        random_ids(len(slots)),
        multipliers,
        sizes,
        sizes.cumsum(0) - sizes,
        _SAMPLE_END_ID,
        slots,
        history,
        *paging,
    )
    return Sample(f"{len(slots)} tokens, {_key(*args).family}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, [1] * 63, range(1, 64), 3, 16, 16, 1)
        yield _sample(make, [1, 2000], [700, 3000], 3, 16, 16, 47)
    elif make.long:  # more requests than a program searches at a time
        yield _sample(make, [1] * 258 + [2], [3] * 259, 2, 1, 4, 1)
    else:
        yield _sample(make, [1, 1], [1, 5], 3, 4, 4, 1)
        yield _sample(make, [4, 9], [4, 14], 4, 6, 3, 1)


def _key(
    ids: Tensor, multipliers: Tensor, sizes: Tensor, offsets: Tensor, end: int, slots: Tensor, history: Tensor,
    *paging: Any,
) -> Key:  # fmt: skip
    kind = "decode" if Paging(*paging).uniform else "ragged"
    return Key.of(f"{len(multipliers)}-grams x{len(sizes)} page={history.shape[1]} {kind}", len(ids))


def _realize(
    make: Inputs, ids: Tensor, multipliers: Tensor, sizes: Tensor, offsets: Tensor, end: int, slots: Tensor,
    history: Tensor, *paging: Any,
) -> Sample:  # fmt: skip
    uniform = Paging(*paging).uniform
    step = typical_step(make, len(ids), uniform)
    sample = _sample(make, step.query_lens, step.seq_lens, len(multipliers), len(sizes), history.shape[1], step.padding)
    return sample._replace(args=(*sample.args[:-1], uniform))


@op(
    samples=_samples,
    cost=lambda ids, multipliers, sizes, *_: Cost(4 * len(ids) * (2 + len(multipliers) + len(sizes)), 0),
    mutates=("history",),
    key=_key,
    realize=_realize,
    fake=lambda ids, multipliers, sizes, *_: ids.new_empty(ids.shape[0], len(sizes)),
)
def hash_ngram_heads(
    ids: Tensor, multipliers: Tensor, sizes: Tensor, offsets: Tensor, end: int, slots: Tensor, history: Tensor,
    page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool,
) -> Tensor:  # fmt: skip
    """Cache ids [tokens], and return [tokens, heads]: each token's row in each head's part of the table.

    multipliers [order], sizes [heads] and offsets [heads] are int64, and no product may overflow. Equal shares of the
    heads take 2-grams, 3-grams and so on up to `order`. Going back, every id from an `end` id or from the request's
    start on counts as `end`. Padding has no earlier tokens.

    The ids go to `slots` of history [pages, page_size, 1], as float32. `page_ids` to `uniform` are as in `attention`.
    """
    earlier_ids = history.flatten()
    is_real = slots >= 0
    earlier_ids[slots[is_real]] = ids[is_real].float()
    paging = Paging(page_ids, rows, query_starts, seq_lens, uniform)
    table_rows, indices = paging.locate(len(ids))

    mixed = ids * multipliers[:1]
    hashes = []
    is_unbroken = indices >= 0
    for back in range(1, len(multipliers)):
        is_unbroken = is_unbroken & (indices >= back)
        earlier_slots = paging.slots(table_rows, (indices - back).clamp(min=0)[:, None], history.shape[1])[:, 0]
        earlier_slots = earlier_slots.where(is_unbroken, 0)  # padding may look up a page that its row has given back
        earlier = earlier_ids[earlier_slots].where(is_unbroken, end).long()
        is_unbroken = is_unbroken & (earlier != end)
        mixed = mixed ^ (earlier * multipliers[back])
        hashes.append(mixed)
    by_head = torch.stack(hashes, 1).repeat_interleave(len(sizes) // len(hashes), 1)
    return (by_head % sizes + offsets).int()


@jit("num_tokens")
def _store_ids(
    ids: tl.tensor, slots: tl.tensor, history: tl.tensor, num_tokens: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One program caches BLOCK ids."""
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token_slots = tl.load(slots + tokens, mask=tokens < num_tokens, other=-1).to(tl.int64)
    token_ids = tl.load(ids + tokens, mask=tokens < num_tokens, other=0)
    tl.store(history + token_slots, token_ids.to(tl.float32), mask=token_slots >= 0)


@jit("num_requests")
def _hash_heads(
    ids: tl.tensor, multipliers: tl.tensor, sizes: tl.tensor, offsets: tl.tensor, history: tl.tensor,
    page_ids: tl.tensor, rows: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, out: tl.tensor,
    num_requests: tl.tensor, pages_stride: tl.tensor,
    ORDER: tl.constexpr, HEADS: tl.constexpr, END: tl.constexpr, PAGE_SIZE: tl.constexpr, UNIFORM: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:  # fmt: skip
    """One program hashes one token for every head."""
    token = tl.program_id(0)
    table_row, index = locate_token(rows, query_starts, seq_lens, num_requests, token, UNIFORM)
    page_table = page_ids + table_row * pages_stride
    heads = tl.arange(0, BLOCK_H)
    mixed = tl.zeros([BLOCK_H], tl.int64) + tl.load(ids + token).to(tl.int64) * tl.load(multipliers)
    is_unbroken = index >= 0
    for back in tl.static_range(1, ORDER):
        is_unbroken = is_unbroken & (index >= back)
        slot = slots_at(page_table, index - back, is_unbroken, PAGE_SIZE)
        earlier = tl.load(history + slot, mask=is_unbroken, other=END).to(tl.int64)
        is_unbroken = is_unbroken & (earlier != END)
        reaches_this_far = heads >= (back - 1) * (HEADS // (ORDER - 1))
        mixed = tl.where(reaches_this_far, mixed ^ (earlier * tl.load(multipliers + back)), mixed)

    mask = heads < HEADS
    hashed = mixed % tl.load(sizes + heads, mask=mask, other=1) + tl.load(offsets + heads, mask=mask, other=0)
    tl.store(out + token * HEADS + heads, hashed.to(tl.int32), mask=mask)


@hash_ngram_heads.implementation("triton", space=Space(num_warps=(1, 2)))
def _launch(
    ids: Tensor, multipliers: Tensor, sizes: Tensor, offsets: Tensor, end: int, slots: Tensor, history: Tensor,
    page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, config: Config,
) -> Tensor:  # fmt: skip
    """Launch twice, since a request may read ids that another request of the same step caches."""
    num_tokens = len(ids)
    out = ids.new_empty(num_tokens, len(sizes))
    launch(_store_ids, (cdiv(num_tokens, _STORED_AT_ONCE),), ids, slots, history, num_tokens, BLOCK=_STORED_AT_ONCE)
    launch(
        _hash_heads, (num_tokens,), ids, multipliers, sizes, offsets, history, page_ids, rows, query_starts, seq_lens,
        out, len(rows), page_ids.stride(0),
        ORDER=len(multipliers), HEADS=len(sizes), END=end, PAGE_SIZE=history.shape[1], UNIFORM=uniform,
        BLOCK_H=next_power_of_2(len(sizes)), **config,
    )  # fmt: skip
    return out
