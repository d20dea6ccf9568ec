"""Multi-head latent attention with absorbed weights: all heads share one cached row, which is both key and value.

For one request, with `entries` [keys, width] gathered from its pages, the op computes:

    scores = (q @ entries.T * scale).masked_fill(~is_visible, -inf)
    out = scores.softmax(-1) @ entries[:, :value_width]
    lse = scores.logsumexp(-1)

The full definition is `latent_attention`, at the end of this file. Sparse and compressed attention use it too.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritium.kernels.attention.fp8_cache import FP8, to_fp8
from tritium.kernels.attention.op import (
    Layout,
    padded_requests,
    random_tree_mask,
    sample_tree_size,
    step_kind,
    typical_step,
)
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, dtype_name, op

# The reference holds about this many scores, or values of selected entries, at a time.
_MAX_ELEMENTS = 1 << 22


class Mask(NamedTuple):
    """Which entries a layer's queries see. The fields are the op's optional arguments."""

    window: int = 0
    ratio: int = 1
    selected: int = 0  # how many entries a query lists
    tree: bool = False
    sinks: bool = False
    fp8: bool = False

    @staticmethod
    def of(
        window: int = 0, ratio: int = 1, selected: Tensor | None = None, tree: Tensor | None = None,
        sinks: Tensor | None = None, fp8: bool = False,
    ) -> "Mask":  # fmt: skip
        """Return the mask of a call with these optional arguments."""
        num_selected = 0 if selected is None else selected.shape[1]
        return Mask(window, ratio, num_selected, tree is not None, sinks is not None, fp8)

    def __str__(self) -> str:
        text = ""
        for name, value in self._asdict().items():
            if value != self._field_defaults[name]:
                text += f" {name}" if value is True else f" {name}={value}"
        return text


CAUSAL = Mask()


def latent_key(
    dtype: torch.dtype, tokens: int, heads: int, cache: Tensor, uniform: bool, value_width: int, page_size: int,
    mask: Mask,
) -> Key:  # fmt: skip
    """Return a step's tuning key."""
    kind = "decode" if uniform else "ragged"
    return Key.of(f"{dtype_name(dtype)} {heads}x{cache.shape[2]}/{value_width} page={page_size} {kind}{mask}", tokens)


def _key(
    q: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool,
    scale: float, value_width: int, page_size: int, *optional: Any,
) -> Key:  # fmt: skip
    return latent_key(q.dtype, len(q), q.shape[1], cache, uniform, value_width, page_size, Mask.of(*optional))


def _cost(
    q: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool,
    scale: float, value_width: int, page_size: int, *optional: Any,
) -> Cost:  # fmt: skip
    """Count one read of every visible entry, and two products for every visible pair of query and entry."""
    mask = Mask.of(*optional)
    query_lens = query_starts.diff().long()
    seq_lens = seq_lens.long()
    window = mask.window or int(seq_lens.max())

    query_ends = query_lens.cumsum(0)
    token_counts = torch.arange(1, int(query_ends[-1]) + 1, device=query_ends.device)
    context_lens = token_counts + (seq_lens - query_ends).repeat_interleave(query_lens)  # [tokens]
    entries_seen = (context_lens.clamp(max=window) // mask.ratio).clamp(max=mask.selected or window)

    entries_read = torch.minimum(seq_lens, query_lens + window - 1) // mask.ratio  # [requests]
    if mask.selected:
        entries_read = torch.minimum(entries_read, query_lens * mask.selected)
    elements_per_token = q.shape[1] * (q.shape[2] + value_width)  # of its query and its output
    num_bytes = len(q) * elements_per_token * q.element_size() + int(entries_read.sum()) * cache[0, 0].nbytes
    return Cost(num_bytes, 2 * int(entries_seen.sum()) * elements_per_token)


def _random_selection(
    make: Inputs, query_lens: Sequence[int], seq_lens: Sequence[int], padding: int, mask: Mask
) -> Tensor:
    """Return `selected` [tokens, k], sampled from a query's visible entries, from -1 and from one future entry."""
    selected = make.ints([-1]).repeat(sum(query_lens) + padding, mask.selected)
    for start, query_len, seq_len in zip(accumulate(query_lens, initial=0), query_lens, seq_lens, strict=False):
        for offset in range(query_len):
            num_visible = (seq_len - query_len + offset + 1) // mask.ratio
            entries = make.shuffled(num_visible + 2)[: mask.selected] - 1
            selected[start + offset, : len(entries)] = entries
    return selected


def latent_sample(
    make: Inputs, query_lens: Sequence[int], seq_lens: Sequence[int], shape: tuple[int, int, int, int],
    padding: int = 0, mask: Mask = CAUSAL,
) -> Sample:  # fmt: skip
    """Make requests on scattered pages, with NaN in every entry that none of them owns or that has left its window.

    `shape` is (heads, width, value_width, page_size). `padding` adds that many tokens and requests.
    """
    heads, width, value_width, page_size = shape
    ratio = mask.ratio
    num_requests = len(query_lens)
    num_nodes = sample_tree_size(query_lens, seq_lens) if mask.tree else 0

    page_counts = [cdiv(seq_len, page_size) for seq_len in seq_lens]
    pages = make.shuffled(sum(page_counts) + 1)
    page_ids = pages[-1].repeat(num_requests + 1, max(page_counts))
    rows = make.shuffled(num_requests + 1)[:num_requests]
    cache = make.normal(len(pages) + 1, cdiv(page_size, ratio), width)
    is_owned = torch.zeros(cache.shape[:2], dtype=torch.bool, device=make.device)
    requests = zip(rows.tolist(), pages[:-1].split(page_counts), query_lens, seq_lens, strict=True)
    for row, request_pages, query_len, seq_len in requests:
        min_position = min(seq_len - query_len, seq_len - num_nodes + 1)
        window_start = max(min_position - mask.window + 1, 0) if mask.window else 0
        first_page = window_start // page_size
        page_ids[row, first_page : len(request_pages)] = request_pages[first_page:]
        entries = torch.arange(window_start // ratio, seq_len // ratio, device=make.device)
        entry_positions = entries * ratio + ratio - 1
        is_owned[request_pages[entry_positions // page_size], entry_positions % page_size // ratio] = True
    if not make.shapes_only:
        cache[~is_owned] = torch.nan
    if mask.fp8:
        cache = torch.empty_like(cache, dtype=FP8) if make.shapes_only else to_fp8(cache)

    selected = _random_selection(make, query_lens, seq_lens, padding, mask) if mask.selected else None
    uniform = max(query_lens) == 1
    scale = width**-0.5
    q = make.normal(sum(query_lens) + padding, heads, width)
    request_args = padded_requests(make, rows, query_lens, seq_lens, padding)
    args: tuple[Any, ...] = (q, cache, page_ids, *request_args, uniform, scale, value_width, page_size)
    if mask != CAUSAL:
        tree = random_tree_mask(make, query_lens, num_nodes, padding) if mask.tree else None
        sinks = make.normal(heads) if mask.sinks else None
        args += (mask.window, ratio, selected, tree, sinks)
    if mask.fp8:
        args += (True,)
    layout = Layout(
        query_lens=np.array(query_lens),
        seq_lens=np.array(seq_lens),
        page_ids=page_ids[rows].cpu().numpy(),
        padded_requests=num_requests + padding,
        uniform=uniform,
        bucketed=True,
        k_cache=cache,
        max_pages=max(page_counts),
        key=_key(*args),
        heads=heads,
        scale=scale,
        query_dtype=q.dtype,
    )
    sizes = f"{num_requests}x{max(seq_lens)} {heads}x{width}/{value_width}"
    return Sample(f"{step_kind(query_lens)} {sizes} page {page_size}{mask}", args, layout)


def _samples(make: Inputs) -> Iterator[Sample]:
    """Yield the steps that every implementation is checked on."""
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
        yield latent_sample(make, [1], [150], (64, 24, 16, 16))  # and enough heads for the widest tile
    else:
        yield latent_sample(make, [1], [150], (4, 24, 16, 16))
        yield latent_sample(make, [1, 9], [33, 70], (3, 40, 24, 4), padding=1)
        yield latent_sample(make, [1, 1], [140, 2], (2, 16, 16, 3), 1, Mask(90, 4, sinks=True))
        yield latent_sample(make, [3], [70], (2, 24, 16, 4), 1, Mask(selected=40, tree=True))
        yield latent_sample(make, [1, 3], [70, 5], (2, 24, 16, 4), 1, Mask(fp8=True))
        yield latent_sample(make, [1, 1], [3, 140], (2, 24, 16, 4), padding=1)  # one request is whole, and one split


def _realize(
    make: Inputs, q: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
    uniform: bool, scale: float, value_width: int, page_size: int, *optional: Any,
) -> Sample:  # fmt: skip
    """Make a sample with the tuning key of a traced call."""
    num_tokens, heads, width = q.shape
    shape = (heads, width, value_width, page_size)
    mask = Mask.of(*optional)
    if mask.tree:
        query_len = num_tokens // len(rows)
        seq_len = make.context + num_tokens
        return latent_sample(make, [query_len] * len(rows), [seq_len] * len(rows), shape, 0, mask)
    step = typical_step(make, num_tokens, uniform)
    return latent_sample(make, step.query_lens, step.seq_lens, shape, step.padding, mask)


def empty_outputs(q: Tensor, value_width: int) -> tuple[Tensor, Tensor]:
    """Allocate the op's output and its log-sum-exp."""
    return q.new_empty(*q.shape[:2], value_width), q.new_empty(q.shape[:2], dtype=torch.float32)


def _fake(
    q: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool,
    scale: float, value_width: int, *_: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return empty_outputs(q, value_width)


@op(samples=_samples, cost=_cost, key=_key, realize=_realize, fake=_fake, optional=Mask._fields)
def latent_attention(
    q: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool,
    scale: float, value_width: int, page_size: int,
    window: int = 0, ratio: int = 1, selected: Tensor | None = None, tree: Tensor | None = None,
    sinks: Tensor | None = None, fp8: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Attend from each query to its request's entries. An entry is a key, and its first `value_width` columns a value.

    q [tokens, heads, width]; cache [pages, cdiv(page_size, ratio), width]. `page_ids` to `uniform` are as in
    `attention`. Returns the output [tokens, heads, value_width] and the scores' log-sum-exp [tokens, heads], which is
    float32. Padding, and a query that sees nothing, give zeros and -inf.

    The variants:
        ratio: entry j stands for this many tokens, and has the position of the last, t = (j + 1) * ratio - 1. It lies
            in that token's page, at t % page_size // ratio. A query at position p sees it if t <= p.
        window: a query sees only the entries with p - t < window.
        selected [tokens, k]: a query sees only the entries listed, each at most once and -1 for none. No other is read.
        tree [tokens, nodes]: as in `attention`, for a ratio of 1.
        sinks [heads]: one more score, whose value is zero.
        fp8: the cache is float8_e4m3fn.
    """
    heads, width = q.shape[1:]
    starts = query_starts.tolist()
    out, lse = empty_outputs(q, value_width)
    out[starts[-1] :] = 0
    lse[starts[-1] :] = -torch.inf
    for row, seq_len, start, stop in zip(rows.tolist(), seq_lens.tolist(), starts, starts[1:], strict=False):
        if start == stop:
            continue
        tree_root = seq_len if tree is None else seq_len - tree.shape[1]

        # The queries go in blocks, to bound the memory.
        if selected is None:
            context_len = min(window + 256, seq_len) if window else seq_len
            elements_per_query = max(context_len // ratio, 1) * heads
        else:
            elements_per_query = selected.shape[1] * max(heads, width)
        block_len = max(_MAX_ELEMENTS // max(elements_per_query, 1), 16)
        for block_start in range(start, stop, block_len):
            block = slice(block_start, min(block_start + block_len, stop))
            first_position = seq_len - stop + block.start
            end_position = seq_len - stop + block.stop
            window_start = max(min(first_position, tree_root + 1) - window + 1, 0) if window else 0

            # Gather the entries: one list for the whole block, or with `selected` one for each query.
            if selected is None:
                entry_ids = torch.arange(window_start // ratio, end_position // ratio, device=q.device)[None]
            else:
                entry_ids = selected[block].long()
            positions = entry_ids * ratio + ratio - 1
            is_cached = (positions >= window_start) & (positions < end_position)
            positions = positions.where(is_cached, end_position - 1)
            entries = cache[page_ids[row, positions // page_size], positions % page_size // ratio].float()
            if selected is None:
                entries = entries[0]
            else:
                entries.masked_fill_(~is_cached[..., None], 0)

            # [queries, entries]: how far each entry lies behind each query.
            distances = torch.arange(first_position, end_position, device=q.device)[:, None] - positions
            if tree is not None:
                to_nodes = tree[block].gather(1, (positions - tree_root).clamp(min=0).expand_as(distances))
                to_prefix = tree_root + tree[block, :1] - positions
                distances = torch.where(positions < tree_root, to_prefix, to_nodes)
            is_visible = is_cached & (distances >= 0) & (distances < (window or seq_len))

            scores = (q[block].float() * scale) @ entries.mT
            scores.masked_fill_(~is_visible[:, None], -torch.inf)
            block_lse = scores.logsumexp(-1)
            if sinks is not None:
                block_lse = block_lse.logaddexp(sinks.float())
            probs = scores.sub_(block_lse.clamp(min=-1e30)[..., None]).exp_()
            out[block] = probs @ entries[..., :value_width]
            lse[block] = block_lse
    return out, lse
