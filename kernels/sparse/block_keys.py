"""The keys of Qwen4's indexer, each of which stands for a block of `ratio` tokens.

When a token completes a block, with `keys` [ratio, dim] from the block's tokens:

    entry = rope(rms_norm(keys.mean(0)), angles of the block's first token)
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.attention.op import typical_step
from tritium.kernels.layers.norm import normalised
from tritium.kernels.mla.rope import apply_rope, random_cos_sin
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.sparse.paging import Paging, SamplePages, locate_token, slots_at


class _Sizes(NamedTuple):
    """The sizes of a call, apart from its step."""

    heads: int
    dim: int
    rope: int
    page_size: int
    ratio: int

    @staticmethod
    def of(
        projected: Tensor, cos_sin: Tensor, q_norm: Tensor, k_norm: Tensor, eps: float, ratio: int, slots: Tensor,
        entries: Tensor, raw_slots: Tensor, raw: Tensor, *paging: Any,
    ) -> "_Sizes":  # fmt: skip
        """Read the sizes from the op's arguments."""
        dim = len(k_norm)
        return _Sizes(projected.shape[1] // dim - 1, dim, cos_sin.shape[1], raw.shape[1], ratio)


def _sample(make: Inputs, query_lens: Sequence[int], seq_lens: Sequence[int], sizes: _Sizes, padding: int) -> Sample:
    heads, dim, rope, page_size, ratio = sizes
    paging, raw_slots, num_pages = SamplePages.of(make, query_lens, seq_lens, page_size, padding)
    num_tokens = len(raw_slots)
    # Entries have pages of their own, so theirs are numbered in reverse.
    slots = (num_pages - 2 - raw_slots // page_size) * page_size + raw_slots % page_size
    slots = slots.where(raw_slots >= 0, -1)
    raw = make.normal(num_pages, page_size, dim + rope)
    raw[..., dim:] = random_cos_sin(make, num_pages * page_size, rope).view(num_pages, page_size, rope)
    raw[-1] = torch.nan
    entries = make.normal(num_pages, cdiv(page_size, ratio), dim)
    projected = make.normal(num_tokens, (heads + 1) * dim)
    norms = make.normal(dim, dtype=torch.float32), make.normal(dim, dtype=torch.float32), 1e-6
    args = (projected, random_cos_sin(make, num_tokens, rope), *norms, ratio, slots, entries, raw_slots, raw, *paging)
    return Sample(f"{num_tokens} of {len(query_lens)} {_key(*args).family}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, [1] * 63, range(500, 563), _Sizes(4, 256, 64, 16, 4), 1)
        yield _sample(make, [1, 2000], [700, 3000], _Sizes(16, 256, 64, 64, 4), 47)
    elif make.long:  # more requests than a program searches at a time
        yield _sample(make, [1] * 258 + [2], [3] * 250 + [4] * 9, _Sizes(1, 8, 4, 4, 4), 1)
    else:
        yield _sample(make, [1, 1], [12, 5], _Sizes(2, 16, 16, 4, 4), 1)
        yield _sample(make, [1, 9], [6, 13], _Sizes(3, 24, 12, 2, 3), 1)


def _key(projected: Tensor, *args: Any) -> Key:
    heads, dim, rope, page_size, ratio = _Sizes.of(projected, *args)
    kind = "decode" if args[-1] else "ragged"
    family = f"{dtype_name(projected.dtype)} {heads}x{dim} turned={rope} page={page_size} ratio={ratio} {kind}"
    return Key.of(family, len(projected))


def _realize(make: Inputs, projected: Tensor, *args: Any) -> Sample:
    uniform = args[-1]
    step = typical_step(make, len(projected), uniform)
    sample = _sample(make, step.query_lens, step.seq_lens, _Sizes.of(projected, *args), step.padding)
    return sample._replace(args=(*sample.args[:-1], uniform))


def _fake(projected: Tensor, *args: Any) -> Tensor:
    sizes = _Sizes.of(projected, *args)
    return projected.new_empty(projected.shape[0], sizes.heads, sizes.dim)


def _norm_and_rotate(x: Tensor, weight: Tensor, eps: float, cos_sin: Tensor) -> Tensor:
    rope = cos_sin.shape[-1]
    normed = normalised(x.float(), weight, eps)
    return torch.cat([apply_rope(normed[..., :rope], cos_sin.float(), False), normed[..., rope:]], -1)


@op(
    samples=_samples,
    cost=lambda projected, cos_sin, *_: Cost(2 * projected.nbytes + cos_sin.nbytes, 6 * projected.numel()),
    mutates=("entries", "raw"),
    key=_key,
    realize=_realize,
    fake=_fake,
)
def cache_block_keys(
    projected: Tensor, cos_sin: Tensor, q_norm: Tensor, k_norm: Tensor, eps: float, ratio: int, slots: Tensor,
    entries: Tensor, raw_slots: Tensor, raw: Tensor,
    page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool,
) -> Tensor:  # fmt: skip
    """Cache the tokens' keys and the entries of the blocks that they complete. Return queries [tokens, heads, dim].

    projected [tokens, (heads + 1) * dim] has a token's queries and then its key. A query or an entry gets an RMSNorm,
    by q_norm or k_norm [dim] in float32. Then its first `rope` dimensions rotate, paired half with half.

    A token's key and its row of cos_sin [tokens, rope] go to its `raw_slots` of raw [pages, page_size, dim + rope], to
    which `page_ids` to `uniform` lead as in `attention`. The angles are kept because under M-RoPE they do not follow
    from a token's index. entries [pages, cdiv(page_size, ratio), dim] is laid out as `select_entries` takes it, and
    `slots` are the tokens' own there. Padding has negative slots.
    """
    dim = len(k_norm)
    page_size = raw.shape[1]
    raw_rows = raw.flatten(0, 1)
    is_real = raw_slots >= 0
    raw_rows[raw_slots[is_real]] = torch.cat([projected[:, -dim:], cos_sin.to(raw.dtype)], 1)[is_real]

    paging = Paging(page_ids, rows, query_starts, seq_lens, uniform)
    table_rows, indices = paging.locate(len(projected))
    last_tokens = (is_real & (indices % ratio == ratio - 1)).nonzero()[:, 0]
    if len(last_tokens):
        block_indices = indices[last_tokens, None] + torch.arange(1 - ratio, 1, device=raw.device)
        blocks = raw_rows[paging.slots(table_rows[last_tokens], block_indices, page_size)]
        pooled = _norm_and_rotate(blocks[..., :dim].float().mean(1), k_norm, eps, blocks[:, 0, dim:])
        last_slots = slots[last_tokens]
        entries[last_slots // page_size, last_slots % page_size // ratio] = pooled.to(entries.dtype)

    queries = projected[:, :-dim].unflatten(1, (-1, dim))
    return _norm_and_rotate(queries, q_norm, eps, cos_sin[:, None]).to(projected.dtype)


@jit()
def _partners(columns: tl.tensor, ROPE: tl.constexpr) -> tl.tensor:
    """Return the column that each rotates with. Those past ROPE get an arbitrary one."""
    return (columns + ROPE // 2) % ROPE


@jit()
def _norm_and_rotate_tile(
    x: tl.tensor, partners: tl.tensor, weight: tl.tensor, eps: tl.tensor, cos_sin: tl.tensor,
    DIM: tl.constexpr, ROPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return `_norm_and_rotate` of a float32 tile x [rows, columns]. `partners` is x at the columns of `_partners`."""
    columns = tl.arange(0, x.shape[1])[None, :]
    rotates = columns < ROPE
    cos = tl.load(cos_sin + columns % (ROPE // 2), mask=rotates, other=1.0).to(tl.float32)
    sin = tl.load(cos_sin + ROPE // 2 + columns % (ROPE // 2), mask=rotates, other=0.0).to(tl.float32)
    own_term = x * tl.load(weight + columns, mask=columns < DIM, other=0.0) * cos
    partner_term = partners * tl.load(weight + _partners(columns, ROPE), mask=rotates, other=0.0) * sin
    rotated = tl.where(columns < ROPE // 2, own_term - partner_term, own_term + partner_term)
    return rotated * tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]


@jit()
def _store_keys(
    projected: tl.tensor, cos_sin: tl.tensor, q_norm: tl.tensor, raw_slots: tl.tensor, raw: tl.tensor, out: tl.tensor,
    eps: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One program makes the queries of one token, and caches its key and its angles."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, BLOCK_H)[:, None]
    columns = tl.arange(0, BLOCK_D)[None, :]
    source = projected + token * ((HEADS + 1) * DIM)
    angles = cos_sin + token * ROPE
    mask = (heads < HEADS) & (columns < DIM)
    queries = tl.load(source + heads * DIM + columns, mask=mask, other=0.0).to(tl.float32)
    partner_ptrs = source + heads * DIM + _partners(columns, ROPE)
    partners = tl.load(partner_ptrs, mask=mask & (columns < ROPE), other=0.0).to(tl.float32)
    queries = _norm_and_rotate_tile(queries, partners, q_norm, eps, angles, DIM, ROPE)
    tl.store(out + (token * HEADS + heads) * DIM + columns, queries.to(out.dtype.element_ty), mask=mask)

    slot = tl.load(raw_slots + token).to(tl.int64)
    row = raw + slot * (DIM + ROPE)
    key = tl.load(source + HEADS * DIM + columns, mask=columns < DIM)
    tl.store(row + columns, key, mask=(slot >= 0) & (columns < DIM))
    token_angles = tl.load(angles + columns, mask=columns < ROPE).to(raw.dtype.element_ty)
    tl.store(row + DIM + columns, token_angles, mask=(slot >= 0) & (columns < ROPE))


@jit("num_requests")
def _pool_keys(
    raw: tl.tensor, k_norm: tl.tensor, slots: tl.tensor, entries: tl.tensor, page_ids: tl.tensor, rows: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, num_requests: tl.tensor, pages_stride: tl.tensor, eps: tl.tensor,
    DIM: tl.constexpr, ROPE: tl.constexpr, PAGE_SIZE: tl.constexpr, RATIO: tl.constexpr, UNIFORM: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One program looks at one token, and writes its block's entry if it completes the block."""
    token = tl.program_id(0)
    table_row, index = locate_token(rows, query_starts, seq_lens, num_requests, token, UNIFORM)
    if (index < 0) | (index % RATIO != RATIO - 1):
        return
    page_table = page_ids + table_row * pages_stride
    first_index = index + 1 - RATIO
    members = tl.arange(0, BLOCK_R)[:, None]
    columns = tl.arange(0, BLOCK_D)[None, :]
    in_block = members < RATIO
    block_rows = raw + slots_at(page_table, first_index + members, in_block, PAGE_SIZE) * (DIM + ROPE)
    keys = tl.load(block_rows + columns, mask=in_block & (columns < DIM), other=0.0)
    partners = tl.load(block_rows + _partners(columns, ROPE), mask=in_block & (columns < ROPE), other=0.0)
    mean = tl.sum(keys.to(tl.float32), 0)[None, :] / RATIO
    mean_partners = tl.sum(partners.to(tl.float32), 0)[None, :] / RATIO
    angles = raw + slots_at(page_table, first_index, index >= 0, PAGE_SIZE) * (DIM + ROPE) + DIM
    pooled = _norm_and_rotate_tile(mean, mean_partners, k_norm, eps, angles, DIM, ROPE)

    slot = tl.load(slots + token).to(tl.int64)
    entry = slot // PAGE_SIZE * ((PAGE_SIZE + RATIO - 1) // RATIO) + slot % PAGE_SIZE // RATIO
    tl.store(entries + entry * DIM + columns, pooled.to(entries.dtype.element_ty), mask=columns < DIM)


@cache_block_keys.implementation("triton", space=Space(num_warps=(4, 2, 8)))
def _launch(
    projected: Tensor, cos_sin: Tensor, q_norm: Tensor, k_norm: Tensor, eps: float, ratio: int, slots: Tensor,
    entries: Tensor, raw_slots: Tensor, raw: Tensor,
    page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, config: Config,
) -> Tensor:  # fmt: skip
    """Launch twice, since a block's keys may come from any token of the step, even of another request."""
    sizes = _Sizes.of(projected, cos_sin, q_norm, k_norm, eps, ratio, slots, entries, raw_slots, raw)
    out = projected.new_empty(len(projected), sizes.heads, sizes.dim)
    grid = (len(projected),)
    constants = {"DIM": sizes.dim, "ROPE": sizes.rope, "BLOCK_D": next_power_of_2(sizes.dim), **config}
    launch(
        _store_keys, grid, projected, cos_sin, q_norm, raw_slots, raw, out, eps,
        HEADS=sizes.heads, BLOCK_H=next_power_of_2(sizes.heads), **constants,
    )  # fmt: skip
    launch(
        _pool_keys, grid, raw, k_norm, slots, entries, page_ids, rows, query_starts, seq_lens, len(rows),
        page_ids.stride(0), eps,
        PAGE_SIZE=sizes.page_size, RATIO=ratio, UNIFORM=uniform, BLOCK_R=next_power_of_2(ratio), **constants,
    )  # fmt: skip
    return out
