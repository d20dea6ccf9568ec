"""Sparse attention's indexer: each query scores a paged cache of small keys, and selects the best entries."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, dtype_name, op

_MOST_PRODUCTS = 1 << 22  # of a head and an entry, that the reference holds at a time


def selection_sample(
    make: Inputs, query_lens: Sequence[int], seq_lens: Sequence[int], shape: tuple[int, int, int, int, int],
    padding: int = 0, reach: int = 8,
) -> Sample:  # fmt: skip
    """Requests on scattered pages, with NaN in every place that holds no entry.

    `shape` is (heads, dim, count, page_size, ratio). Values are whole numbers within `reach`, so that scores are exact
    in any order of summing and a selection has one right answer. A small reach makes many ties.
    """
    (heads, dim, count, page_size, ratio), requests = shape, len(query_lens)

    def whole(*sizes: int) -> Tensor:
        return make.normal(*sizes) if make.hollow else (make.below(2 * reach + 1, *sizes) - reach).to(make.dtype)

    page_counts = [cdiv(length, page_size) for length in seq_lens]
    pages, rows = make.shuffled(sum(page_counts) + 1), make.shuffled(requests + 1)[:requests]
    page_ids, cache = pages[-1].repeat(requests + 1, max(page_counts)), whole(len(pages), cdiv(page_size, ratio), dim)
    is_empty = torch.ones(cache.shape[:2], dtype=torch.bool, device=make.device)
    for row, own, length in zip(rows.tolist(), pages[:-1].split(page_counts), seq_lens, strict=True):
        page_ids[row, : len(own)] = own
        is_empty[entry_places(own, torch.arange(length // ratio, device=make.device), page_size, ratio)] = False
    if not make.hollow:
        cache[is_empty] = torch.nan
    starts = [0, *accumulate(query_lens)]
    args = (
        whole(starts[-1] + padding, heads, dim), whole(starts[-1] + padding, heads + 16)[:, 16:], cache, page_ids,
        torch.cat([rows, make.ints([0] * padding)]), make.ints(starts + starts[-1:] * padding),
        make.ints([*seq_lens, *[0] * padding]), max(query_lens) == 1, count, page_size, ratio,
    )  # fmt: skip
    return Sample(f"{starts[-1]} of {requests}x{max(seq_lens)} {_family(*args)}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield selection_sample(make, [1], [100_000], (64, 128, 2048, 16, 1))
        yield selection_sample(make, [1] * 120, range(1, 12_000, 100), (64, 128, 512, 16, 4), padding=8)
        yield selection_sample(make, [1, 1500, 500], [9000, 1500, 20_000], (32, 128, 2048, 64, 1), padding=47)
    elif make.long:  # more requests than a program searches at a time
        yield selection_sample(make, [1] * 258 + [2], [2] * 257 + [9, 12], (1, 16, 6, 4, 1))
        yield selection_sample(make, [1], [9], (1, 16, 4200, 4, 1))  # and more places to fill than a block has
    else:
        yield selection_sample(make, [1, 1], [300, 4], (3, 16, 6, 4, 1), padding=1, reach=1)
        yield selection_sample(make, [1, 5], [90, 26], (4, 24, 5, 6, 4), padding=1)


def entry_places(pages: Tensor, entries: Tensor, page_size: int, ratio: int) -> tuple[Tensor, Tensor]:
    """Where a request's entries lie: their pages, and their places in them."""
    last_tokens = (entries + 1) * ratio - 1
    return pages[last_tokens // page_size], last_tokens % page_size // ratio


def _family(q: Tensor, *args: Any) -> str:
    uniform, count, page_size, ratio = args[6:]
    kind = "decode" if uniform else "ragged"
    return f"{q.shape[1]}x{q.shape[2]} top={count} page={page_size} ratio={ratio} {kind}"


def _cost(q: Tensor, weights: Tensor, cache: Tensor, *args: Any) -> Cost:
    """A request with no more entries than it may select needs no scores."""
    query_lens, seq_lens, count, ratio = args[2].diff().long(), args[3].long(), args[5], args[7]
    entries = (seq_lens // ratio).where(seq_lens // ratio > count, 0)
    pairs = int((query_lens * (entries - (query_lens - 1) // (2 * ratio)).clamp(min=0)).sum())
    return Cost(q.nbytes + 4 * len(q) * count + int(entries.sum()) * cache[0, 0].nbytes, 2 * pairs * q[0].numel())


def _realize(make: Inputs, q: Tensor, *args: Any) -> Sample:
    """Requests that are long enough for a choice to be made."""
    (tokens, heads, dim), (uniform, count, page_size, ratio) = q.shape, args[6:]
    typical, padding = max(make.context, 2 * count * ratio), int(make.mixed and tokens > 2)
    tokens -= padding
    decodes = tokens if uniform else min((tokens - 1) // 2, 32) * make.mixed
    chunks = [min(typical, tokens - start) for start in range(decodes, tokens, typical)]
    seq_lens = [typical // 2 + typical * (2 * i + 1) // (2 * decodes) for i in range(decodes)] + [typical] * len(chunks)
    sample = selection_sample(make, [1] * decodes + chunks, seq_lens, (heads, dim, count, page_size, ratio), padding)
    return sample._replace(args=(*sample.args[:7], uniform, *sample.args[8:]))


@op(
    samples=_samples,
    cost=_cost,
    key=lambda q, *args: Key.of(f"{dtype_name(q.dtype)} {_family(q, *args)}", len(q)),
    realize=_realize,
    fake=lambda q, *args: q.new_empty(q.shape[0], args[7], dtype=torch.int32),
)
def select_entries(
    q: Tensor, weights: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
    uniform: bool, count: int, page_size: int, ratio: int,
) -> Tensor:  # fmt: skip
    """The `count` best entries that each query sees, as [tokens, count] of their numbers, ascending and then -1.

    An entry's score is the sum over heads of weight * relu(q . entry). Of equal scores the earlier entry wins.
    q [tokens, heads, dim]; weights [tokens, heads], whose rows may lie apart; cache [pages, entries a page, dim]; the
    step's layout is that of `attention`. Padding tokens select nothing.

    Entry j stands for `ratio` tokens. It lies in the page of the last of them, t = (j + 1) * ratio - 1, at the place
    t % page_size // ratio, and a query sees it from position t on.
    """
    out, starts = q.new_full((len(q), count), -1, dtype=torch.int32), query_starts.tolist()
    for row, length, start, stop in zip(rows.tolist(), seq_lens.tolist(), starts, starts[1:], strict=False):
        if start == stop:
            continue
        entries = torch.arange(length // ratio, dtype=torch.int32, device=q.device)
        seen = torch.arange(length - (stop - start) + 1, length + 1, device=q.device)[:, None] // ratio
        # The first queries see so few entries that they take them all.
        choosing = min(max(stop - (length + 1 - (count + 1) * ratio), start), stop)
        first = entries[:count]
        out[start:choosing, : len(first)] = first.where(first < seen[: choosing - start], -1)
        if choosing == stop:
            continue
        keys = cache[entry_places(page_ids[row], entries, page_size, ratio)].float()
        span = max(_MOST_PRODUCTS // (len(keys) * q.shape[1]), 1)
        for low in range(choosing, stop, span):
            part = slice(low, min(low + span, stop))
            products = (q[part].float() @ keys[: (length - stop + part.stop) // ratio].T).relu_()
            scores = (weights[part, None].float() @ products)[:, 0].nan_to_num_()
            numbers = entries[: scores.shape[1]].expand_as(scores)
            scores.masked_fill_(numbers >= seen[low - start : part.stop - start], -torch.inf)
            least = scores.topk(count, sorted=False).values.amin(1, keepdim=True)
            above, level = scores > least, scores == least
            taken = above | (level & (level.cumsum(1) <= count - above.sum(1, keepdim=True)))
            out[part] = numbers[taken].view(-1, count)
    return out
