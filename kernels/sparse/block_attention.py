"""Grouped-query attention over selected blocks of tokens, as in Qwen4.

A query sees the tokens of the whole blocks that it selected, and those of its own block if that is not yet whole.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from tritium.kernels.attention.fp8_cache import FP8, as_bytes, to_fp8, widen
from tritium.kernels.attention.op import typical_step
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target
from tritium.kernels.sparse.paging import Paging, SamplePages, locate_token, slots_at

_QUERIES_AT_ONCE = 128  # in the reference
_MAX_SPLITS = 32
_MAX_TILE_BYTES = 32 << 10  # of keys


class _Sizes(NamedTuple):
    """The sizes of a call, apart from its step."""

    heads: int
    kv_heads: int
    dim: int
    page_size: int
    top_k: int  # the blocks that a query selects
    ratio: int  # tokens in a block
    fp8: bool = False

    @staticmethod
    def of(q: Tensor, k_cache: Tensor, v_cache: Tensor, selected: Tensor, ratio: int, *args: Any) -> "_Sizes":
        """Read the sizes from the op's arguments."""
        _, page_size, kv_heads, dim = k_cache.shape
        return _Sizes(q.shape[1], kv_heads, dim, page_size, selected.shape[1], ratio, k_cache.dtype == FP8)


def _sample(make: Inputs, query_lens: Sequence[int], seq_lens: Sequence[int], sizes: _Sizes, padding: int) -> Sample:
    """Make a step in which each query has evenly spread blocks, from a random one on."""
    paging, slots, num_pages = SamplePages.of(make, query_lens, seq_lens, sizes.page_size, padding)
    num_tokens = len(slots)
    caches = [make.normal(num_pages, sizes.page_size, sizes.kv_heads, sizes.dim) for _ in range(2)]
    for cache in caches:
        cache[-1] = torch.nan
    if sizes.fp8:
        caches = [to_fp8(cache) for cache in caches]

    _, indices = paging.locate(num_tokens)
    num_blocks = (indices[:, None] + 1) // sizes.ratio
    spacing = (num_blocks // sizes.top_k).clamp(min=1)
    ranks = torch.arange(sizes.top_k, device=make.device)
    selected = ranks * spacing + make.below(1 << 20, num_tokens, sizes.top_k) % spacing
    selected = selected.where(ranks < num_blocks, -1).int()
    q = make.normal(num_tokens, sizes.heads, sizes.dim)
    args: tuple[Any, ...] = (q, *caches, selected, sizes.ratio, sizes.dim**-0.5, *paging)
    return Sample(f"{sum(query_lens)} of {len(seq_lens)}x{max(seq_lens)} {_key(*args).family}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, [1], [20_000], _Sizes(24, 2, 256, 16, 512, 4), 0)
        yield _sample(make, [1] * 30, range(1, 6000, 200), _Sizes(16, 2, 256, 64, 512, 4, fp8=True), 2)
        yield _sample(make, [1, 500], [9000, 2300], _Sizes(16, 4, 256, 16, 512, 4), 11)
    elif make.long:  # more requests than a program searches at a time
        yield _sample(make, [1] * 258 + [2], [2] * 258 + [9], _Sizes(1, 1, 16, 4, 2, 2), 1)
    else:
        yield _sample(make, [1, 1], [203, 2], _Sizes(6, 2, 16, 8, 36, 4), 1)
        yield _sample(make, [1, 4], [20, 10], _Sizes(2, 1, 24, 2, 2, 3), 1)
        yield _sample(make, [1], [12], _Sizes(2, 1, 16, 4, 2, 4, fp8=True), 1)


def _key(q: Tensor, *args: Any) -> Key:
    heads, kv_heads, dim, page_size, count, ratio, fp8 = _Sizes.of(q, *args)
    kind = "decode" if args[-1] else "ragged"
    family = f"{dtype_name(q.dtype)} {heads}/{kv_heads}x{dim} top={count}x{ratio} page={page_size} {kind}"
    return Key.of(f"{family} fp8" if fp8 else family, len(q))


def _cost(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, selected: Tensor, ratio: int, scale: float, *paging: Any
) -> Cost:
    """Count each key that a query sees, but no more reads than the requests have keys."""
    layout = Paging(*paging)
    context_lens = layout.locate(len(q))[1] + 1
    num_pairs = int(((context_lens // ratio).clamp(max=selected.shape[1]) * ratio + context_lens % ratio).sum())
    num_keys = min(num_pairs, int(layout.seq_lens.sum()))
    return Cost(2 * q.nbytes + selected.nbytes + 2 * num_keys * k_cache[0, 0].nbytes, 4 * num_pairs * q[0].numel())


def _realize(make: Inputs, q: Tensor, *args: Any) -> Sample:
    uniform = args[-1]
    step = typical_step(make, len(q), uniform)
    sample = _sample(make, step.query_lens, step.seq_lens, _Sizes.of(q, *args), step.padding)
    return sample._replace(args=(*sample.args[:-1], uniform))


def _visible_keys(selected: Tensor, context_lens: Tensor, ratio: int) -> Tensor:
    """Return the mask [queries, keys] for consecutive queries of one request, with context_lens [queries]."""
    keys = torch.arange(int(context_lens[-1]), device=selected.device)
    # Two more columns than whole blocks: one for a last, partial block, and one that takes the -1 of padding.
    blocks = selected.new_zeros(len(selected), len(keys) // ratio + 2, dtype=torch.bool)
    queries = torch.arange(len(selected), device=selected.device)
    blocks[queries[:, None], selected] = True
    blocks[queries, context_lens // ratio] = True
    return blocks[:, keys // ratio] & (keys < context_lens[:, None])


@op(samples=_samples, cost=_cost, key=_key, realize=_realize, fake=lambda q, *_: torch.empty_like(q))
def block_sparse_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, selected: Tensor, ratio: int, scale: float,
    page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool,
) -> Tensor:  # fmt: skip
    """Attend from q [tokens, heads, dim] to each query's selected blocks of `ratio` tokens, and to its partial block.

    selected [tokens, count] is what `select_entries` returns: as many of the query's whole blocks as fit, then -1. The
    caches [pages, page_size, kv_heads, dim], which may be FP8, and `page_ids` to `uniform` are as in `attention`.
    Padding comes out as zero.
    """
    out = torch.zeros_like(q)
    page_size, kv_heads = k_cache.shape[1:3]
    starts = query_starts.tolist()
    for row, seq_len, start, stop in zip(rows.tolist(), seq_lens.tolist(), starts, starts[1:], strict=False):
        for first in range(start, stop, _QUERIES_AT_ONCE):
            last = min(first + _QUERIES_AT_ONCE, stop)
            context_lens = torch.arange(first, last, device=q.device) + seq_len - stop + 1
            mask = _visible_keys(selected[first:last], context_lens, ratio)
            seen = mask.any(0).nonzero()[:, 0]  # only these keys are read
            places = page_ids[row, seen // page_size], seen % page_size
            keys = k_cache[places].float().transpose(0, 1)
            values = v_cache[places].float().transpose(0, 1)

            # The heads of a group are further queries of its KV head.
            queries = rearrange(q[first:last].float(), "token (kv group) dim -> 1 kv (group token) dim", kv=kv_heads)
            group_mask = mask[:, seen].repeat(q.shape[1] // kv_heads, 1)
            attended = F.scaled_dot_product_attention(queries, keys[None], values[None], group_mask, scale=scale)
            out[first:last] = rearrange(attended, "1 kv (group token) dim -> token (kv group) dim", token=last - first)
    return out


@jit("num_requests")
def _attend_blocks(
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, selected: tl.tensor, page_ids: tl.tensor, rows: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, out: tl.tensor, log_sums: tl.tensor, num_requests: tl.tensor,
    pages_stride: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE_SIZE: tl.constexpr, COUNT: tl.constexpr,
    RATIO: tl.constexpr, UNIFORM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program attends from the GROUP heads of one token that share a KV head, to one split of the token's keys.

    out is [tokens, heads, splits, dim]. With several splits, log_sums [tokens, heads, splits] gets their weights.
    """
    token = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    table_row, index = locate_token(rows, query_starts, seq_lens, num_requests, token, UNIFORM)
    page_table = page_ids + table_row * pages_stride
    own_blocks = selected + token.to(tl.int64) * COUNT
    # The keys are numbered through the selected blocks, and then through the partial one.
    num_whole = (index + 1) // RATIO
    num_selected = tl.minimum(num_whole, COUNT) * RATIO
    num_keys = num_selected + (index + 1) % RATIO
    num_tiles = (num_keys + BLOCK_N - 1) // BLOCK_N

    lanes = tl.arange(0, BLOCK_H)
    heads = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + lanes
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    head_mask = (lanes < GROUP)[:, None] & (offs_d < DIM)
    queries = tl.load(q + heads[:, None] * DIM + offs_d, mask=head_mask, other=0.0)

    running_max = tl.full([BLOCK_H], -1e30, tl.float32)
    running_sum = tl.zeros([BLOCK_H], tl.float32)
    acc = tl.zeros([BLOCK_H, BLOCK_D], tl.float32)
    for tile in range(split * num_tiles // num_splits, (split + 1) * num_tiles // num_splits):
        numbers = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        exists = numbers < num_keys
        blocks = tl.load(own_blocks + numbers // RATIO, mask=numbers < num_selected, other=0)
        blocks = tl.where(numbers < num_selected, blocks, num_whole)
        slots = slots_at(page_table, blocks * RATIO + numbers % RATIO, exists, PAGE_SIZE)
        offsets = (slots[:, None] * KV_HEADS + kv_head) * DIM + offs_d
        key_mask = exists[:, None] & (offs_d < DIM)
        keys = widen(tl.load(k_cache + offsets, mask=key_mask, other=0), queries.dtype)
        values = widen(tl.load(v_cache + offsets, mask=key_mask, other=0), queries.dtype)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(exists[None, :], scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        rescale = tl.exp(running_max - new_max)
        probs = tl.exp(scores - new_max[:, None])
        running_max = new_max
        running_sum = running_sum * rescale + tl.sum(probs, 1)
        acc = tl.dot(probs.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")

    total = tl.maximum(running_sum, 1.0)  # it is less only if there were no keys
    parts = heads * num_splits + split
    tl.store(out + parts[:, None] * DIM + offs_d, (acc / total[:, None]).to(out.dtype.element_ty), mask=head_mask)
    if log_sums is not None:
        tl.store(log_sums + parts, running_max + tl.log(total), mask=lanes < GROUP)


@jit()
def _merge_splits(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, SPLITS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One program merges the splits of one head of one token."""
    head = tl.program_id(0).to(tl.int64)
    splits = head * SPLITS + tl.arange(0, SPLITS)
    offs_d = tl.arange(0, BLOCK_D)
    log_sum = tl.load(log_sums + splits)
    weights = tl.exp(log_sum - tl.max(log_sum, 0))
    values = tl.load(parts + splits[:, None] * DIM + offs_d[None, :], mask=(offs_d < DIM)[None, :], other=0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * DIM + offs_d, merged.to(out.dtype.element_ty), mask=offs_d < DIM)


def _default(target: Target, q: Tensor, *args: Any) -> Config:
    is_wide = 64 * q.shape[2] * q.element_size() >= _MAX_TILE_BYTES
    block_n = 16 if q.dtype == torch.float32 and target.capability else 32 if is_wide else 64
    return {"programs": 2 * target.multiprocessors, "BLOCK_N": block_n, "num_warps": 4, "num_stages": 2}


def _invariant(target: Target, *args: Any) -> Config:
    return {**_default(target, *args), "programs": 1}


_SPACE = Space(
    programs=(1, 132, 264, 528),  # keys are split until there are about this many
    BLOCK_N=(16, 32, 64),
    num_warps=(4, 8),
    num_stages=(2, 3, 4),
)


@block_sparse_attention.implementation("triton", space=_SPACE, default=_default, invariant=_invariant)
def _launch(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, selected: Tensor, ratio: int, scale: float,
    page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, config: Config,
) -> Tensor:  # fmt: skip
    """Run `block_sparse_attention` in Triton. With few tokens, each one's keys are split among several programs."""
    heads, kv_heads, dim, page_size, count, ratio, fp8 = _Sizes.of(q, k_cache, v_cache, selected, ratio)
    if fp8:
        k_cache = as_bytes(k_cache)
        v_cache = as_bytes(v_cache)
    constants = dict(config)
    num_tokens = len(q)
    wanted_splits = cdiv(constants.pop("programs"), next_power_of_2(num_tokens) * kv_heads)
    num_splits = next_power_of_2(min(wanted_splits, cdiv(count * ratio, config["BLOCK_N"]), _MAX_SPLITS))

    out = torch.empty_like(q)
    parts = out
    log_sums = None
    if num_splits > 1:
        parts = q.new_empty(num_tokens, heads, num_splits, dim, dtype=torch.float32)
        log_sums = parts.new_empty(num_tokens, heads, num_splits)
    group = heads // kv_heads
    block_d = max(next_power_of_2(dim), 16)
    launch(
        _attend_blocks, (num_tokens, kv_heads, num_splits), q, k_cache, v_cache, selected, page_ids, rows, query_starts,
        seq_lens, parts, log_sums, len(rows), page_ids.stride(0), scale,
        GROUP=group, KV_HEADS=kv_heads, DIM=dim, PAGE_SIZE=page_size, COUNT=count, RATIO=ratio, UNIFORM=uniform,
        BLOCK_H=max(next_power_of_2(group), 16), BLOCK_D=block_d, **constants,
    )  # fmt: skip
    if num_splits > 1:
        launch(_merge_splits, (num_tokens * heads,), parts, log_sums, out, SPLITS=num_splits, DIM=dim, BLOCK_D=block_d)
    return out
