"""Paged, variable-length attention in which all heads share one row of the pool, as key and as value."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritium.kernels.attention.fp8_cache import FP8, to_fp8
from tritium.kernels.attention.op import Layout, random_parents, tree_distances
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, dtype_name, op

# The reference holds about this many scores, or selected numbers, at a time.
_MOST_NUMBERS = 1 << 22


class Mask(NamedTuple):
    """The op's optional arguments, with a tensor's width or presence in its place."""

    window: int = 0
    ratio: int = 1
    selected: int = 0
    tree: bool = False
    sinks: bool = False
    fp8: bool = False

    @staticmethod
    def of(
        window: int = 0, ratio: int = 1, selected: Any = None, tree: Any = None, sinks: Any = None, fp8: bool = False
    ) -> "Mask":
        listed = 0 if selected is None else selected.shape[1]
        return Mask(window, ratio, listed, tree is not None, sinks is not None, fp8)

    def __str__(self) -> str:
        used = ((name, value) for name, value in self._asdict().items() if value != self._field_defaults[name])
        return "".join(f" {name}" if value is True else f" {name}={value}" for name, value in used)


CAUSAL = Mask()


def latent_sample(
    make: Inputs, query_lens: Sequence[int], seq_lens: Sequence[int], shape: tuple[int, int, int, int],
    padding: int = 0, mask: Mask = CAUSAL,
) -> Sample:  # fmt: skip
    """Requests on scattered pages, with NaN in every entry that none of them owns or that has left its window.

    `shape` is (heads, width, value_width, page_size); `padding` adds that many tokens and requests.
    """
    (heads, width, value_width, page_size), count, ratio = shape, len(query_lens), mask.ratio
    page_counts = [cdiv(length, page_size) for length in seq_lens]
    pages = make.shuffled(sum(page_counts) + 1)
    page_ids, rows = pages[-1].repeat(count + 1, max(page_counts)), make.shuffled(count + 1)[:count]
    cache = make.normal(len(pages) + 1, cdiv(page_size, ratio), width)
    is_owned = torch.zeros(cache.shape[:2], dtype=torch.bool, device=make.device)
    nodes = min(max(query_lens) + 5 * (count > 1), *seq_lens) if mask.tree else 0
    starts, uniform, scale = [0, *accumulate(query_lens)], max(query_lens) == 1, width**-0.5
    selected = make.ints([-1]).repeat(starts[-1] + padding, mask.selected)
    requests = zip(rows.tolist(), pages[:-1].split(page_counts), starts, query_lens, seq_lens, strict=False)
    for row, own, start, queries, length in requests:
        oldest = max(min(length - queries, length - nodes + 1) - mask.window + 1, 0) if mask.window else 0
        page_ids[row, oldest // page_size : len(own)] = own[oldest // page_size :]
        ends = torch.arange(oldest // ratio, length // ratio, device=make.device) * ratio + ratio - 1
        is_owned[own[ends // page_size], ends % page_size // ratio] = True
        for token in range(queries if mask.selected else 0):  # two numbers more: -1, and an entry of the future
            drawn = make.shuffled((length - queries + token + 1) // ratio + 2)[: mask.selected] - 1
            selected[start + token, : len(drawn)] = drawn
    if not make.hollow:
        cache[~is_owned] = torch.nan
    if mask.fp8:
        cache = torch.empty_like(cache, dtype=FP8) if make.hollow else to_fp8(cache)
    args: tuple[Any, ...] = (
        make.normal(starts[-1] + padding, heads, width), cache, page_ids, torch.cat([rows, make.ints([0] * padding)]),
        make.ints(starts + starts[-1:] * padding), make.ints([*seq_lens, *[0] * padding]), uniform, scale,
        value_width, page_size,
    )  # fmt: skip
    if mask != CAUSAL:
        trees = [tree_distances(random_parents(make, nodes))[-queries:] for queries in query_lens if mask.tree]
        tree = torch.cat([*map(make.ints, trees), make.below(3, padding, nodes)]) if trees else None
        args += mask.window, ratio, selected if mask.selected else None, tree
        args += (make.normal(heads) if mask.sinks else None,) + (True,) * mask.fp8
    lens = np.array(query_lens), np.array(seq_lens), page_ids[rows].cpu().numpy()
    layout = Layout(*lens, count + padding, uniform, True, cache, max(page_counts), _key(*args), heads, scale)
    kind = "decode" if uniform else "mixed" if min(query_lens) == 1 else "prefill"
    return Sample(f"{kind} {count}x{max(seq_lens)} {heads}x{width}/{value_width} page {page_size}{mask}", args, layout)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield latent_sample(make, [1], [4000], (128, 576, 512, 16))
        yield latent_sample(make, [1] * 30, range(1, 600, 20), (128, 576, 512, 16), padding=2)
        yield latent_sample(make, [1, 200], [700, 1111], (16, 576, 512, 16), padding=7)
        yield latent_sample(make, [8] * 2, [3000, 70], (64, 576, 512, 16), mask=Mask(selected=2048, tree=True))
        yield latent_sample(make, [1, 60], [3000, 170], (64, 512, 512, 16), mask=Mask(128, sinks=True))
        yield latent_sample(make, [1] * 16, [2500] * 16, (64, 512, 512, 16), mask=Mask(ratio=4, selected=512))
        yield latent_sample(make, [1] * 128, [70] * 128, (128, 576, 512, 16), mask=Mask(selected=2048))
        yield latent_sample(make, [1] * 16, [700] * 16, (128, 576, 512, 16), mask=Mask(fp8=True))
    elif make.long:  # more requests than a program searches at a time
        yield latent_sample(make, [2] + [1] * 259, [3] * 260, (1, 24, 16, 4))
        yield latent_sample(make, [1], [150], (4, 72, 64, 16))  # and more heads than it merges at a time
    else:
        yield latent_sample(make, [1], [150], (4, 24, 16, 16))
        yield latent_sample(make, [1, 9], [33, 70], (3, 40, 24, 4), padding=1)
        yield latent_sample(make, [1, 1], [140, 2], (2, 16, 16, 3), 1, Mask(90, 4, sinks=True))
        yield latent_sample(make, [3], [70], (2, 24, 16, 4), 1, Mask(selected=40, tree=True))
        yield latent_sample(make, [1, 3], [70, 5], (2, 24, 16, 4), 1, Mask(fp8=True))


def _cost(q: Tensor, cache: Tensor, *args: Any) -> Cost:
    query_lens, seq_lens, value_width, mask = args[2].diff().long(), args[3].long(), args[6], Mask.of(*args[8:])
    reach, ends = mask.window or int(seq_lens.max()), query_lens.cumsum(0)
    lens = torch.arange(1, int(ends[-1]) + 1, device=ends.device) + (seq_lens - ends).repeat_interleave(query_lens)
    pairs = int((lens.clamp(max=reach) // mask.ratio).clamp(max=mask.selected or reach).sum())
    entries = torch.minimum(seq_lens, query_lens + reach - 1) // mask.ratio
    read = int((torch.minimum(entries, query_lens * mask.selected) if mask.selected else entries).sum())
    row = q.shape[1] * (q.shape[2] + value_width)
    return Cost(len(q) * row * q.element_size() + read * cache[0, 0].nbytes, 2 * pairs * row)


def latent_key(
    dtype: torch.dtype, tokens: int, heads: int, cache: Tensor, uniform: bool, value_width: int, page_size: int,
    mask: Mask,
) -> Key:  # fmt: skip
    kind, sizes = "decode" if uniform else "ragged", f"{heads}x{cache.shape[2]}/{value_width}"
    return Key.of(f"{dtype_name(dtype)} {sizes} page={page_size} {kind}{mask}", tokens)


def _key(q: Tensor, cache: Tensor, *args: Any) -> Key:
    return latent_key(q.dtype, len(q), q.shape[1], cache, args[4], args[6], args[7], Mask.of(*args[8:]))


def typical_step(make: Inputs, tokens: int, uniform: bool) -> tuple[list[int], list[int], int]:
    """Query lengths, sequence lengths and padding: requests that decode at about the typical length, then chunks."""
    typical, padding = max(make.context, 2), int(make.mixed and tokens > 2)
    tokens -= padding
    decodes = tokens if uniform else min((tokens - 1) // 2, 32) * make.mixed
    chunks = [min(typical, tokens - start) for start in range(decodes, tokens, typical)]
    seq_lens = [typical // 2 + typical * (2 * i + 1) // (2 * decodes) for i in range(decodes)]
    return [1] * decodes + chunks, seq_lens + [typical] * len(chunks), padding


def _realize(make: Inputs, q: Tensor, cache: Tensor, *args: Any) -> Sample:
    (tokens, heads, width), mask, requests = q.shape, Mask.of(*args[8:]), len(args[1])
    query_lens, seq_lens, padding = typical_step(make, tokens, args[4])
    if mask.tree:
        query_lens, seq_lens, padding = [tokens // requests] * requests, [make.context + tokens] * requests, 0
    return latent_sample(make, query_lens, seq_lens, (heads, width, args[6], args[7]), padding, mask)


def empty_outputs(q: Tensor, value_width: int) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:2], value_width), q.new_empty(q.shape[:2], dtype=torch.float32)


@op(
    samples=_samples,
    cost=_cost,
    key=_key,
    realize=_realize,
    fake=lambda q, *args: empty_outputs(q, args[7]),
    optional=Mask._fields,
)
def latent_attention(
    q: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool,
    scale: float, value_width: int, page_size: int,
    window: int = 0, ratio: int = 1, selected: Tensor | None = None, tree: Tensor | None = None,
    sinks: Tensor | None = None, fp8: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Each query attends to its request's entries. An entry is a key, and its first `value_width` columns its value.

    q [tokens, heads, width]; cache [pages, cdiv(page_size, ratio), width]; the step's layout is as `attention` has it.
    Returns the output [tokens, heads, value_width] and the scores' log-sum-exp [tokens, heads], in float32. Padding,
    and a query that sees nothing, give zeros and -inf.

    Entry j stands for `ratio` tokens and belongs to the last, t = (j + 1) * ratio - 1. It lies in that token's page,
    at t % page_size // ratio. A query at position p sees it if t <= p, and with a `window` if p - t < window too.
    selected [tokens, k] narrows that to the entries listed, each at most once and -1 for none; no other is read.
    tree [tokens, nodes] is `attention`'s, for a ratio of 1. sinks [heads] is one more score, whose value is zero.
    `fp8` says that the cache is float8_e4m3fn.
    """
    out, lse = empty_outputs(q, value_width)
    starts, heads = query_starts.tolist(), q.shape[1]
    out[starts[-1] :], lse[starts[-1] :] = 0, -torch.inf
    for row, length, start, stop in zip(rows.tolist(), seq_lens.tolist(), starts, starts[1:], strict=False):
        if start == stop:
            continue
        root = length if tree is None else length - tree.shape[1]
        reach = min(window + 256, length) if window else length
        each = max(reach // ratio, 1) * heads if selected is None else selected.shape[1] * max(heads, q.shape[2])
        step = max(_MOST_NUMBERS // max(each, 1), 16)
        for first in range(start, stop, step):
            own = slice(first, min(first + step, stop))
            low, high = length - stop + own.start, length - stop + own.stop
            oldest = max(min(low, root + 1) - window + 1, 0) if window else 0
            numbers = torch.arange(oldest // ratio, high // ratio, device=q.device)[None]
            ends = (numbers if selected is None else selected[own].long()) * ratio + ratio - 1
            is_held = (ends >= oldest) & (ends < high)
            ends = ends.where(is_held, high - 1)
            entries = cache[page_ids[row, ends // page_size], ends % page_size // ratio].float()
            if selected is not None:
                entries.masked_fill_(~is_held[..., None], 0)
            back = torch.arange(low, high, device=q.device)[:, None] - ends
            if tree is not None:
                above = tree[own].gather(1, (ends - root).clamp(min=0).expand_as(back))
                back = torch.where(ends < root, root + tree[own, :1] - ends, above)
            is_seen = is_held & (back >= 0) & (back < (window or length))
            entries = entries[0] if selected is None else entries
            scores = ((q[own].float() * scale) @ entries.mT).masked_fill_(~is_seen[:, None], -torch.inf)
            total = scores.logsumexp(-1) if sinks is None else scores.logsumexp(-1).logaddexp(sinks.float())
            weights = scores.sub_(total.clamp(min=-1e30)[..., None]).exp_()
            out[own], lse[own] = weights @ entries[..., :value_width], total
    return out, lse
