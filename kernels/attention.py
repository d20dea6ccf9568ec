"""Paged, variable-length, causal attention with grouped heads: one op for prefill, decode and mixed steps."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritium.kernels.language import cdiv
from tritium.kernels.registry import Cost, Inputs, Key, Sample, dtype_name, op


class Layout(NamedTuple):
    """A step's shape on the host, for implementations that plan there. It lists real requests only."""

    query_lens: np.ndarray  # [requests]
    seq_lens: np.ndarray  # [requests], this step's tokens included
    page_ids: np.ndarray  # [requests, pages]; entries past a request's length mean nothing
    key: Key
    padded_requests: int
    uniform: bool
    bucketed: bool  # the shape is one of a few fixed ones, which graphs are captured for
    heads: int
    scale: float
    k_cache: Tensor  # any layer's, for its shape, dtype and device
    max_pages: int  # the most that one request can have


def attention_sample(
    make: Inputs, query_lens: Sequence[int], seq_lens: Sequence[int], shape: tuple[int, int, int, int], padding: int = 0
) -> Sample:
    """Requests on scattered pages, with NaN in every slot that none of them owns.

    `shape` is (heads, kv_heads, dim, page_size); `padding` adds that many tokens and requests.
    """
    (heads, kv_heads, dim, page_size), count = shape, len(query_lens)
    page_counts = [cdiv(length, page_size) for length in seq_lens]
    pages = make.shuffled(sum(page_counts) + 1)
    page_ids, rows = pages[-1].repeat(count + 1, max(page_counts)), make.shuffled(count + 1)[:count]
    caches = [make.normal(len(pages) + 1, page_size, kv_heads, dim) for _ in "kv"]
    for row, own, length in zip(rows.tolist(), pages[:-1].split(page_counts), seq_lens, strict=True):
        page_ids[row, : len(own)] = own
        for cache in () if make.hollow else caches:
            cache[own[-1], (length - 1) % page_size + 1 :] = cache[pages[-1]] = torch.nan
    starts, uniform, scale = [0, *accumulate(query_lens)], max(query_lens) == 1, dim**-0.5
    args: tuple[Any, ...] = (
        make.normal(starts[-1] + padding, heads, dim), *caches, page_ids, torch.cat([rows, make.ints([0] * padding)]),
        make.ints(starts + starts[-1:] * padding), make.ints([*seq_lens, *[0] * padding]), uniform, scale,
    )  # fmt: skip
    lens = np.array(query_lens), np.array(seq_lens)
    layout = Layout(
        *lens,
        page_ids[rows].cpu().numpy(),
        _key(*args),
        count + padding,
        uniform,
        True,
        heads,
        scale,
        caches[0],
        max(page_counts),
    )
    kind = "decode" if uniform else "mixed" if min(query_lens) == 1 else "prefill"
    return Sample(f"{kind} {count}x{max(seq_lens)} {heads}/{kv_heads}x{dim} page {page_size}", args, layout)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        for shape in (32, 8, 128, 16), (9, 3, 64, 16):
            yield attention_sample(make, [1], [4000], shape)
            yield attention_sample(make, [1] * 120, range(1, 600, 5), shape, padding=8)
            yield attention_sample(make, [9], [3000], shape, padding=7)
            yield attention_sample(make, [1, 1500, 500], [700, 1500, 1111], shape, padding=47)
        yield attention_sample(make, [1, 1000], [300, 1000], (28, 4, 128, 16))
        yield attention_sample(make, [1, 1000], [300, 1000], (8, 4, 256, 16))
    else:
        yield attention_sample(make, [1], [300], (4, 1, 16, 16))
        yield attention_sample(make, [1, 1, 1], [1, 64, 65], (6, 2, 24, 1), padding=1)
        yield attention_sample(make, [3], [270], (2, 1, 16, 4), padding=1)
        yield attention_sample(make, [1, 70, 5], [33, 70, 133], (6, 2, 16, 4), padding=3)


def _cost(q: Tensor, k_cache: Tensor, v_cache: Tensor, *args: Any) -> Cost:
    query_lens, seq_lens = args[2].diff().long(), args[3].long()
    pairs = int((query_lens * (2 * seq_lens - query_lens + 1)).sum()) // 2
    return Cost(2 * q.nbytes + 2 * int(seq_lens.sum()) * k_cache[0, 0].nbytes, 4 * pairs * q[0].numel())


def attention_key(tokens: int, heads: int, k_cache: Tensor, uniform: bool) -> Key:
    """It has no context length, because a graph's kernels must serve every length."""
    page_size, kv_heads, dim = k_cache.shape[1:]
    kind = "decode" if uniform else "ragged"
    return Key.of(f"{dtype_name(k_cache.dtype)} {heads}/{kv_heads}x{dim} page={page_size} {kind}", tokens)


def _key(q: Tensor, k_cache: Tensor, *args: Any) -> Key:
    return attention_key(len(q), q.shape[1], k_cache, args[5])


def _realize(make: Inputs, q: Tensor, k_cache: Tensor, *args: Any) -> Sample:
    """Decoding requests of half to one and a half typical lengths, or chunks that end at that length, or both."""
    (tokens, heads, dim), (page_size, kv_heads), typical = q.shape, k_cache.shape[1:3], max(make.context, 2)
    padding = int(make.mixed and tokens > 2)
    tokens -= padding
    decodes = tokens if args[5] else min((tokens - 1) // 2, 32) * make.mixed
    chunks = [min(typical, tokens - start) for start in range(decodes, tokens, typical)]
    seq_lens = [typical // 2 + typical * (2 * i + 1) // (2 * decodes) for i in range(decodes)] + [typical] * len(chunks)
    return attention_sample(make, [1] * decodes + chunks, seq_lens, (heads, kv_heads, dim, page_size), padding)


@op(samples=_samples, cost=_cost, key=_key, realize=_realize, fake=lambda q, *_: torch.empty_like(q))
def attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, uniform: bool, scale: float,
) -> Tensor:  # fmt: skip
    """Each query attends to its request's cached keys up to its own position. Padding tokens come out as zero.

    q [tokens, heads, dim]; the caches [pages, page_size, kv_heads, dim]; page_ids [table rows, pages];
    rows and seq_lens [requests]; query_starts [requests + 1]. A request's queries are the last of its seq_len
    tokens. `uniform` promises one token a request, with as many padding tokens as padding requests.
    """
    out, group, starts = torch.zeros_like(q), q.shape[1] // k_cache.shape[2], query_starts.tolist()
    for row, length, start, stop in zip(rows.tolist(), seq_lens.tolist(), starts, starts[1:], strict=False):
        pages = page_ids[row, : cdiv(length, k_cache.shape[1])]
        k, v = (cache[pages].flatten(0, 1)[:length].repeat_interleave(group, 1) for cache in (k_cache, v_cache))
        scores = torch.einsum("qhd,khd->hqk", q[start:stop].float(), k.float()) * scale
        visible = torch.ones(stop - start, length, dtype=torch.bool, device=q.device).tril(length - (stop - start))
        out[start:stop] = torch.einsum("hqk,khd->qhd", scores.where(visible, -torch.inf).softmax(-1), v.float())
    return out
