"""Sparse attention's indexer: each query scores a paged cache of small keys, and selects the top entries.

For one query q [heads, dim], with `keys` [entries, dim] that it sees:

    scores = weights @ (q @ keys.T).relu()
    selected = scores.topk(count).indices.sort().values
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.attention.op import padded_requests, typical_step
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, dtype_name, op

_MAX_PRODUCTS = 1 << 22  # of a head and an entry, that the reference holds at a time


def entry_places(pages: Tensor, entries: Tensor, page_size: int, ratio: int) -> tuple[Tensor, Tensor]:
    """Return the page of each of a request's entries, and its index in that page. `pages` is its page table row."""
    last_tokens = (entries + 1) * ratio - 1
    return pages[last_tokens // page_size], last_tokens % page_size // ratio


def _family(heads: int, dim: int, uniform: bool, count: int, page_size: int, ratio: int) -> str:
    kind = "decode" if uniform else "ragged"
    return f"{heads}x{dim} top={count} page={page_size} ratio={ratio} {kind}"


def selection_sample(
    make: Inputs, query_lens: Sequence[int], seq_lens: Sequence[int], shape: tuple[int, int, int, int, int],
    padding: int = 0, reach: int = 8,
) -> Sample:  # fmt: skip
    """Make requests on scattered pages, with NaN wherever the cache holds no entry.

    `shape` is (heads, dim, count, page_size, ratio). Values are integers from -reach to reach, so that scores are exact
    in any order of summing and a selection has one right answer. A small `reach` makes many ties.
    """
    heads, dim, count, page_size, ratio = shape
    num_requests = len(query_lens)
    num_tokens = sum(query_lens) + padding

    def integers(*sizes: int) -> Tensor:
        if make.shapes_only:
            return make.normal(*sizes)
        return (make.below(2 * reach + 1, *sizes) - reach).to(make.dtype)

    page_counts = [cdiv(seq_len, page_size) for seq_len in seq_lens]
    pages = make.shuffled(sum(page_counts) + 1)
    rows = make.shuffled(num_requests + 1)[:num_requests]
    page_ids = pages[-1].repeat(num_requests + 1, max(page_counts))
    cache = integers(len(pages), cdiv(page_size, ratio), dim)
    is_empty = torch.ones(cache.shape[:2], dtype=torch.bool, device=make.device)
    for row, request_pages, seq_len in zip(rows.tolist(), pages[:-1].split(page_counts), seq_lens, strict=True):
        page_ids[row, : len(request_pages)] = request_pages
        entries = torch.arange(seq_len // ratio, device=make.device)
        is_empty[entry_places(request_pages, entries, page_size, ratio)] = False
    if not make.shapes_only:
        cache[is_empty] = torch.nan

    q = integers(num_tokens, heads, dim)
    weights = integers(num_tokens, heads + 16)[:, 16:]
    uniform = max(query_lens) == 1
    request_args = padded_requests(make, rows, query_lens, seq_lens, padding)
    args = (q, weights, cache, page_ids, *request_args, uniform, count, page_size, ratio)
    family = _family(heads, dim, uniform, count, page_size, ratio)
    return Sample(f"{sum(query_lens)} of {num_requests}x{max(seq_lens)} {family}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield selection_sample(make, [1], [100_000], (64, 128, 2048, 16, 1))
        yield selection_sample(make, [1] * 120, range(1, 12_000, 100), (64, 128, 512, 16, 4), padding=8)
        yield selection_sample(make, [1, 1500, 500], [9000, 1500, 20_000], (32, 128, 2048, 64, 1), padding=47)
    elif make.long:  # more requests than a program searches at a time
        yield selection_sample(make, [1] * 258 + [2], [2] * 257 + [9, 12], (1, 16, 6, 4, 1))
        yield selection_sample(make, [1], [9], (1, 16, 4200, 4, 1))  # and a longer selection than a block
    else:
        yield selection_sample(make, [1, 1], [300, 4], (3, 16, 6, 4, 1), padding=1, reach=1)
        yield selection_sample(make, [1, 5], [90, 26], (4, 24, 5, 6, 4), padding=1)


def _key(
    q: Tensor, weights: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
    uniform: bool, count: int, page_size: int, ratio: int,
) -> Key:  # fmt: skip
    family = _family(q.shape[1], q.shape[2], uniform, count, page_size, ratio)
    return Key.of(f"{dtype_name(q.dtype)} {family}", len(q))


def _cost(
    q: Tensor, weights: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
    uniform: bool, count: int, page_size: int, ratio: int,
) -> Cost:  # fmt: skip
    """Count the scores that are needed. A request with no more entries than it may select needs none."""
    query_lens = query_starts.diff().long()
    num_entries = seq_lens.long() // ratio
    scored_entries = num_entries.where(num_entries > count, 0)
    mean_visible = (scored_entries - (query_lens - 1) // (2 * ratio)).clamp(min=0)
    num_pairs = int((query_lens * mean_visible).sum())
    num_bytes = q.nbytes + 4 * len(q) * count + int(scored_entries.sum()) * cache[0, 0].nbytes
    return Cost(num_bytes, 2 * num_pairs * q[0].numel())


def _realize(make: Inputs, q: Tensor, *args: Any) -> Sample:
    """Make a sample with the tuning key of a traced call, whose requests are long enough for a choice to be made."""
    num_tokens, heads, dim = q.shape
    *_, uniform, count, page_size, ratio = args
    step = typical_step(make, num_tokens, uniform, min_context=2 * count * ratio)
    sample = selection_sample(make, step.query_lens, step.seq_lens, (heads, dim, count, page_size, ratio), step.padding)
    # A ragged step of single tokens must keep its key.
    tensors = sample.args[:-4]
    return sample._replace(args=(*tensors, uniform, count, page_size, ratio))


def _fake(q: Tensor, *args: Any) -> Tensor:
    *_, count, _page_size, _ratio = args
    return q.new_empty(q.shape[0], count, dtype=torch.int32)


@op(samples=_samples, cost=_cost, key=_key, realize=_realize, fake=_fake)
def select_entries(
    q: Tensor, weights: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
    uniform: bool, count: int, page_size: int, ratio: int,
) -> Tensor:  # fmt: skip
    """Return [tokens, count]: the indices of the top entries that each query sees, ascending and padded with -1.

    An entry's score is the sum over heads of weight * relu(q . entry). Of equal scores the earlier entry wins.
    q [tokens, heads, dim]; weights [tokens, heads], whose rows may be strided; cache [pages, entries a page, dim].
    `page_ids` to `uniform` are as in `attention`. Padding tokens select nothing.

    Entry j stands for `ratio` tokens. It lies in the page of the last of them, t = (j + 1) * ratio - 1, at the index
    t % page_size // ratio, and a query sees it from position t on.
    """
    out = q.new_full((len(q), count), -1, dtype=torch.int32)
    starts = query_starts.tolist()
    for row, seq_len, start, stop in zip(rows.tolist(), seq_lens.tolist(), starts, starts[1:], strict=False):
        if start == stop:
            continue
        entries = torch.arange(seq_len // ratio, dtype=torch.int32, device=q.device)
        context_lens = torch.arange(seq_len - (stop - start) + 1, seq_len + 1, device=q.device)
        num_visible = context_lens[:, None] // ratio

        # The first queries see so few entries that they take them all.
        queries_with_choice = seq_len + 1 - (count + 1) * ratio
        first_scored = min(max(stop - queries_with_choice, start), stop)
        leading = entries[:count]
        out[start:first_scored, : len(leading)] = leading.where(leading < num_visible[: first_scored - start], -1)
        if first_scored == stop:
            continue

        # The other queries go in blocks, to bound the memory.
        keys = cache[entry_places(page_ids[row], entries, page_size, ratio)].float()
        block_len = max(_MAX_PRODUCTS // (len(keys) * q.shape[1]), 1)
        for block_start in range(first_scored, stop, block_len):
            block = slice(block_start, min(block_start + block_len, stop))
            num_entries = (seq_len - stop + block.stop) // ratio
            products = (q[block].float() @ keys[:num_entries].T).relu_()
            scores = (weights[block, None].float() @ products)[:, 0].nan_to_num_()
            entry_ids = entries[:num_entries].expand_as(scores)
            scores.masked_fill_(entry_ids >= num_visible[block.start - start : block.stop - start], -torch.inf)

            # Take every score above the threshold, and the earliest of those that equal it.
            threshold = scores.topk(count, sorted=False).values.amin(1, keepdim=True)
            is_above = scores > threshold
            is_tied = scores == threshold
            ties_to_take = count - is_above.sum(1, keepdim=True)
            is_taken = is_above | (is_tied & (is_tied.cumsum(1) <= ties_to_take))
            out[block] = entry_ids[is_taken].view(-1, count)
    return out
