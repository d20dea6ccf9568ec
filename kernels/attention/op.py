"""Paged, variable-length attention with grouped heads: one op for prefill, decode and mixed steps."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritium.kernels.attention.fp8_cache import FP8, to_fp8
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, dtype_name, op


class Layout(NamedTuple):
    """A step's shape on the host, for implementations that plan there. It lists real requests only."""

    query_lens: np.ndarray  # [requests]
    seq_lens: np.ndarray  # [requests], this step's tokens included
    page_ids: np.ndarray  # [requests, pages]; entries past a request's length mean nothing
    padded_requests: int
    uniform: bool
    bucketed: bool  # the shape is one of a few fixed ones, which graphs are captured for
    k_cache: Tensor  # any layer's, for its shape, dtype and device
    max_pages: int  # the most that one request can have
    key: Key | None = None
    heads: int = 0
    scale: float = 1.0


class Variant(NamedTuple):
    """How a layer departs from plain causal attention. The fields are the op's optional arguments."""

    window: int = 0
    soft_cap: float = 0.0
    sinks: bool = False
    two_way: bool = False
    ahead: bool = False
    bias: bool = False
    tree: bool = False
    fp8: bool = False

    @staticmethod
    def of(*optional: Any) -> "Variant":
        traits: list[Any] = [isinstance(each, Tensor) or each or False for each in optional]
        return Variant(*traits)

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple(name for name, value in self._asdict().items() if value)

    def __str__(self) -> str:
        return "".join(f" window={self.window}" if name == "window" else f" {name}" for name in self.needs)


PLAIN = Variant()


def random_parents(make: Inputs, nodes: int) -> list[int]:
    """A tree, by each node's parent, which comes before it."""
    return [-1, *(max(node - back, 0) for node, back in enumerate(make.below(4, nodes - 1).tolist()))]


def tree_distances(parents: Sequence[int]) -> Tensor:
    """[nodes, nodes]: the edges from each node up to each of its ancestors, and -1 for the other nodes."""
    distances = np.full((len(parents), len(parents)), -1, np.int32)
    for node, parent in enumerate(parents):
        if parent >= 0:
            distances[node] = distances[parent] + (distances[parent] >= 0)
        distances[node, node] = 0
    return torch.from_numpy(distances)


def attention_sample(
    make: Inputs, query_lens: Sequence[int], seq_lens: Sequence[int], shape: tuple[int, int, int, int],
    padding: int = 0, variant: Variant = PLAIN, shared: int = 0,
) -> Sample:  # fmt: skip
    """Requests on scattered pages, with NaN in every slot that none of them owns or that has left its window.

    `shape` is (heads, kv_heads, dim, page_size); `padding` adds that many tokens and requests. Requests share the
    whole pages of their first `shared` keys, unless there is a window.
    """
    (heads, kv_heads, dim, page_size), count = shape, len(query_lens)
    page_counts = [cdiv(length, page_size) for length in seq_lens]
    pages = make.shuffled(sum(page_counts) + 1)
    page_ids, rows = pages[-1].repeat(count + 1, max(page_counts)), make.shuffled(count + 1)[:count]
    caches = [make.normal(len(pages) + 1, page_size, kv_heads, dim) for _ in "kv"]
    owned = pages[:-1].split(page_counts)
    nodes = min(max(query_lens) + 5 * (count > 1), *seq_lens) if variant.tree else 0
    for row, own, queries, length in zip(rows.tolist(), owned, query_lens, seq_lens, strict=True):
        lowest = min(length - queries, length - nodes + 1)
        dropped = max(lowest - variant.window + 1, 0) // page_size if variant.window else 0
        page_ids[row, dropped : len(own)] = own[dropped:]
        for cache in () if make.hollow else caches:
            cache[own[-1], (length - 1) % page_size + 1 :] = cache[pages[-1]] = torch.nan
    if variant.fp8:
        caches = [torch.empty_like(each, dtype=FP8) if make.hollow else to_fp8(each) for each in caches]
    if shared and not variant.window:
        longest = owned[max(range(count), key=seq_lens.__getitem__)]
        for row, length in zip(rows.tolist(), seq_lens, strict=True):
            page_ids[row, : min(shared, length) // page_size] = longest[: min(shared, length) // page_size]
    starts, uniform, scale = [0, *accumulate(query_lens)], max(query_lens) == 1, dim**-0.5
    args: tuple[Any, ...] = (
        make.normal(starts[-1] + padding, heads, dim), *caches, page_ids, torch.cat([rows, make.ints([0] * padding)]),
        make.ints(starts + starts[-1:] * padding), make.ints([*seq_lens, *[0] * padding]), uniform, scale,
    )  # fmt: skip
    if variant != PLAIN:
        args += variant.window, variant.soft_cap, make.normal(heads) if variant.sinks else None, variant.two_way
        ahead = (-torch.arange(len(args[0]), device=make.device) % 90 - 9).clamp(min=0).int()  # runs of 81 in every 90
        args += ahead if variant.ahead else None, make.normal(heads, 40) if variant.bias else None
        trees = [tree_distances(random_parents(make, nodes))[-queries:] for queries in query_lens if variant.tree]
        args += (torch.cat([*map(make.ints, trees), make.below(3, padding, nodes)]) if trees else None,)
        args += (True,) * variant.fp8
    lens = np.array(query_lens), np.array(seq_lens), page_ids[rows].cpu().numpy()
    layout = Layout(*lens, count + padding, uniform, True, caches[0], max(page_counts), _key(*args), heads, scale)
    kind = "shared " * bool(shared) + ("decode" if uniform else "mixed" if min(query_lens) == 1 else "prefill")
    return Sample(f"{kind} {count}x{max(seq_lens)} {heads}/{kv_heads}x{dim} page {page_size}{variant}", args, layout)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        for shape in (32, 8, 128, 16), (9, 3, 64, 16):
            yield attention_sample(make, [1], [4000], shape)
            yield attention_sample(make, [1] * 120, range(1, 600, 5), shape, padding=8)
            yield attention_sample(make, [9], [3000], shape, padding=7)
            yield attention_sample(make, [1, 1500, 500], [700, 1500, 1111], shape, padding=47)
        yield attention_sample(make, [1, 1000], [300, 1000], (28, 4, 128, 16))
        yield attention_sample(make, [1, 1000], [300, 1000], (8, 4, 256, 16))
        yield attention_sample(make, [1, 1000], [3000, 1500], (8, 4, 256, 16), variant=Variant(1024, 50.0))
        yield attention_sample(make, [1, 1], [3000, 70], (64, 8, 64, 16), variant=Variant(128, sinks=True))
        yield attention_sample(make, [9, 500], [9, 500], (12, 12, 32, 16), variant=Variant(two_way=True))
        yield attention_sample(make, [1, 600], [3000, 1500], (8, 4, 256, 16), variant=Variant(1024, ahead=True))
        yield attention_sample(make, [1, 90], [300, 200], (12, 12, 64, 16), variant=Variant(bias=True))
        yield attention_sample(make, [32] * 2, [3000, 70], (32, 8, 128, 16), variant=Variant(tree=True))
        yield attention_sample(make, [1], [4000], (32, 8, 128, 16), variant=Variant(fp8=True))
        yield attention_sample(make, [1, 1000], [700, 1500], (32, 8, 128, 16), variant=Variant(fp8=True))
    elif make.long:  # more requests than a program searches at a time
        yield attention_sample(make, [2] + [1] * 259, [3] * 260, (1, 1, 16, 4))
        yield attention_sample(make, [1], [150], (4, 1, 64, 16))  # and more heads than it merges at a time
    else:
        yield attention_sample(make, [1], [300], (4, 1, 16, 16))
        yield attention_sample(make, [1, 1, 1], [1, 64, 65], (6, 2, 24, 1), padding=1)
        yield attention_sample(make, [1] * 5, [140, 200, 129, 150, 70], (4, 1, 16, 16), padding=1, shared=130)
        yield attention_sample(make, [3], [270], (2, 1, 16, 4), padding=1)
        yield attention_sample(make, [1, 70, 5], [33, 70, 133], (6, 2, 16, 4), padding=3)
        yield attention_sample(make, [1, 1], [200, 3], (2, 1, 16, 4), 1, Variant(70, sinks=True))
        yield attention_sample(make, [1, 40], [20, 190], (2, 1, 16, 4), 2, Variant(130, 1.5, sinks=True))
        yield attention_sample(make, [1, 70, 5], [1, 70, 5], (2, 2, 16, 4), 2, Variant(two_way=True))
        yield attention_sample(make, [1, 6], [70, 3], (2, 2, 16, 4), 1, Variant(two_way=True))
        yield attention_sample(make, [1, 100], [9, 130], (2, 1, 16, 4), 1, Variant(50, ahead=True))
        yield attention_sample(make, [1, 5], [140, 70], (4, 2, 16, 4), 1, Variant(bias=True))
        yield attention_sample(make, [9], [133], (4, 1, 16, 4), 1, Variant(tree=True))
        yield attention_sample(make, [12, 12], [70, 17], (4, 2, 16, 1), 2, Variant(3, tree=True))
        yield attention_sample(make, [1, 1], [140, 3], (4, 1, 16, 16), 1, Variant(fp8=True))
        yield attention_sample(make, [9], [80], (4, 2, 24, 4), 1, Variant(40, fp8=True))


def _cost(q: Tensor, k_cache: Tensor, v_cache: Tensor, *args: Any) -> Cost:
    query_lens, seq_lens = args[2].diff().long(), args[3].long()
    variant, cached = Variant.of(*args[6:]), seq_lens - query_lens
    reach = variant.window or int(seq_lens.max())

    def pairs_up_to(lens: Tensor) -> Tensor:
        near = lens.clamp(max=reach)
        return near * (near + 1) // 2 + (lens - near) * reach

    pairs = int((query_lens * seq_lens if variant.two_way else pairs_up_to(seq_lens) - pairs_up_to(cached)).sum())
    seq_lens = query_lens + cached.clamp(max=reach - 1)
    return Cost(2 * q.nbytes + 2 * int(seq_lens.sum()) * k_cache[0, 0].nbytes, 4 * pairs * q[0].numel())


def attention_key(dtype: torch.dtype, tokens: int, heads: int, k_cache: Tensor, uniform: bool, variant: Variant) -> Key:
    """It has no context length, because a graph's kernels must serve every length."""
    page_size, kv_heads, dim = k_cache.shape[1:]
    kind = "decode" if uniform else "ragged"
    return Key.of(f"{dtype_name(dtype)} {heads}/{kv_heads}x{dim} page={page_size} {kind}{variant}", tokens)


def _key(q: Tensor, k_cache: Tensor, *args: Any) -> Key:
    return attention_key(q.dtype, len(q), q.shape[1], k_cache, args[5], Variant.of(*args[7:]))


def _realize(make: Inputs, q: Tensor, k_cache: Tensor, *args: Any) -> Sample:
    """Decoding requests of half to one and a half typical lengths, or chunks that end at that length, or both."""
    (tokens, heads, dim), (page_size, kv_heads), typical = q.shape, k_cache.shape[1:3], max(make.context, 2)
    shape, variant = (heads, kv_heads, dim, page_size), Variant.of(*args[7:])
    if variant.tree:
        requests = len(args[2])
        return attention_sample(make, [tokens // requests] * requests, [typical + tokens] * requests, shape, 0, variant)
    padding = int(make.mixed and tokens > 2)
    tokens -= padding
    decodes = tokens if args[5] else min((tokens - 1) // 2, 32) * make.mixed
    chunks = [min(typical, tokens - start) for start in range(decodes, tokens, typical)]
    seq_lens = [typical // 2 + typical * (2 * i + 1) // (2 * decodes) for i in range(decodes)] + [typical] * len(chunks)
    return attention_sample(make, [1] * decodes + chunks, seq_lens, shape, padding, variant, make.shared)


@op(
    samples=_samples,
    cost=_cost,
    key=_key,
    realize=_realize,
    fake=lambda q, *_: torch.empty_like(q),
    optional=Variant._fields,
)
def attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, uniform: bool, scale: float,
    window: int = 0, soft_cap: float = 0.0, sinks: Tensor | None = None, two_way: bool = False,
    ahead: Tensor | None = None, bias: Tensor | None = None, tree: Tensor | None = None, fp8: bool = False,
) -> Tensor:  # fmt: skip
    """Each query attends to its request's cached keys up to its own position. Padding tokens come out as zero.

    q [tokens, heads, dim]; the caches [pages, page_size, kv_heads, dim]; page_ids [table rows, pages];
    rows and seq_lens [requests]; query_starts [requests + 1]. A request's queries are the last of its seq_len
    tokens. `uniform` promises one token a request, with as many padding tokens as padding requests.

    With a `window`, a query sees only that many keys, its own included; pages before the first query's window may be
    gone. `soft_cap` squashes the scores by tanh. sinks [heads] is the score of one more key, whose value is zero.
    `two_way`, which takes no window, lets a query see all its request's keys, which may be another sequence's.
    ahead [tokens] is how many later keys each query sees too, never fewer than the one before it does less one.
    bias [heads, distances] is added to the scores, by how far back the key lies; its last column serves all beyond.

    With tree [tokens, nodes], a request's last keys are the nodes of a tree, root first and parents before children.
    Of those a query sees only its ancestors: tree says how far above it each node is, or -1. A window counts along
    that path. Such a step is not uniform, and takes no `two_way`, `ahead` or `bias`.

    `fp8` says that the caches are float8_e4m3fn. Otherwise they have the queries' dtype.
    """
    out, group, starts = torch.zeros_like(q), q.shape[1] // k_cache.shape[2], query_starts.tolist()
    for row, length, start, stop in zip(rows.tolist(), seq_lens.tolist(), starts, starts[1:], strict=False):
        queries = torch.arange(length - (stop - start), length, device=q.device)[:, None]
        root = length if tree is None else length - tree.shape[1]
        oldest = max(min(length - (stop - start), root + 1) - window + 1, 0) if window else 0
        keys = torch.arange(min(oldest, length), length, device=q.device)
        distances = queries - keys
        if tree is not None:
            own = tree[start:stop]
            distances = torch.where(keys < root, root + own[:, :1] - keys, own[:, (keys - root).clamp(min=0)])
        place = page_ids[row, keys // k_cache.shape[1]], keys % k_cache.shape[1]
        k, v = (cache[place].float().repeat_interleave(group, 1) for cache in (k_cache, v_cache))
        scores = torch.einsum("qhd,khd->hqk", q[start:stop].float(), k) * scale
        if soft_cap:
            scores = (scores / soft_cap).tanh() * soft_cap
        if bias is not None:
            scores = scores + bias[:, distances.clamp(0, bias.shape[1] - 1)]
        if not two_way:
            nearest = 0 if ahead is None else -ahead[start:stop, None]
            scores = scores.where((distances >= nearest) & (distances < (window or length)), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, stop - start, 1)], -1)
        out[start:stop] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(keys)], v)
    return out
