"""The small ops around DeepSeek V4's attention, in which one cached row for each token is both key and value.

    cache[slots] = rope_tail(rms_norm(kv))  # store_shared_rows
    q = rope_tail(rms_norm(q))              # turn_heads
    out = inverse_rope_tail(out)            # turn_heads_back

Only the tail of a row or of a head rotates: its last `rope` dimensions, each with its neighbour.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.attention.fp8_cache import as_bytes, narrow, to_fp8
from tritium.kernels.layers.norm import normalised
from tritium.kernels.mla.rope import random_cos_sin
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op, shape_key

# BLOCK is the number of values in a program's tile.
_SPACE = Space(BLOCK=(2048, 1024, 4096), num_warps=(4, 2, 8))


def _rotated_tail(x: Tensor, cos_sin: Tensor, direction: int = 1) -> Tensor:
    """Return the tail of x [..., dim], rotated by cos_sin [..., rope]. A `direction` of -1 rotates it back."""
    rope = cos_sin.shape[-1]
    cos, sin = cos_sin.chunk(2, -1)
    x1, x2 = x[..., -rope:].float().unflatten(-1, (-1, 2)).unbind(-1)
    rotated1 = (x1 * cos).addcmul_(x2, sin, value=-direction)
    rotated2 = (x2 * cos).addcmul_(x1, sin, value=direction)
    return torch.stack([rotated1, rotated2], -1).flatten(-2).to(x.dtype)


def rope_tail(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Return x [..., dim] with its tail rotated by cos_sin [..., rope]."""
    rope = cos_sin.shape[-1]
    return torch.cat([x[..., :-rope], _rotated_tail(x, cos_sin)], -1)


@jit()
def rope_tail_tile(
    x: tl.tensor, cos_sin: tl.tensor, row_mask: tl.tensor, DIM: tl.constexpr, ROPE: tl.constexpr,
    DIRECTION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return `rope_tail` of a float32 tile x [rows, columns] with rows of DIM. cos_sin [rows, 1] holds pointers."""
    x1, x2 = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
    pairs = tl.arange(0, x.shape[1] // 2)[None, :] - (DIM - ROPE) // 2
    rotates = row_mask & (pairs >= 0) & (pairs < ROPE // 2)  # other pairs rotate by no angle
    cos = tl.load(cos_sin + pairs, mask=rotates, other=1.0)
    sin = tl.load(cos_sin + ROPE // 2 + pairs, mask=rotates, other=0.0) * DIRECTION
    rotated = tl.join(x1 * cos - x2 * sin, x2 * cos + x1 * sin)
    return tl.reshape(rotated, [x.shape[0], x.shape[1]])


@jit()
def rms_norm_tile(x: tl.tensor, weight: tl.tensor, eps: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Return the RMSNorm of a float32 tile x [rows, columns] that is zero from column DIM on. `weight` may be None."""
    columns = tl.arange(0, x.shape[1])[None, :]
    normed = x * tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
    if weight is not None:
        normed *= tl.load(weight + columns, mask=columns < DIM, other=0.0).to(tl.float32)
    return normed


class _StoreSizes(NamedTuple):
    """The sizes of a call of `store_shared_rows`."""

    num_tokens: int
    q_rank: int
    dim: int
    rope: int
    raw_width: int  # 0 without a raw cache
    width: int  # of the projection
    fp8: bool = False

    @staticmethod
    def of(
        projected: Tensor, q_norm: Tensor, kv_norm: Tensor, eps: float, cos_sin: Tensor, slots: Tensor, cache: Tensor,
        raw_slots: Tensor | None, raw_cache: Tensor | None, fp8: bool = False,
    ) -> "_StoreSizes":  # fmt: skip
        """Read the sizes from the op's arguments."""
        raw_width = 0 if raw_cache is None else raw_cache.shape[2]
        num_tokens, width = projected.shape
        return _StoreSizes(num_tokens, len(q_norm), len(kv_norm), cos_sin.shape[1], raw_width, width, fp8)


def _store_sample(make: Inputs, sizes: _StoreSizes) -> Sample:
    """Make a step in which some tokens are padding."""
    num_pages = cdiv(sizes.num_tokens, 4) + 2
    projected = make.normal(sizes.num_tokens, sizes.width)
    # Padding may or may not be written to the spare page. With zeros on both sides, that makes no difference.
    projected[3::16] = 0
    slots_and_caches: list[Any] = []
    for row_width in sizes.dim, sizes.raw_width:
        slots = make.shuffled(4 * num_pages - 4)[: sizes.num_tokens]
        cache = make.normal(num_pages, 4, row_width)
        slots[3::16] = -1
        cache[-1] = 0
        slots_and_caches += [slots, cache] if row_width else [None, None]
    q_norm = make.normal(sizes.q_rank)
    kv_norm = make.normal(sizes.dim)
    cos_sin = random_cos_sin(make, sizes.num_tokens, sizes.rope)
    slots, cache, raw_slots, raw_cache = slots_and_caches
    leading_args = (projected, q_norm, kv_norm, 1e-6, cos_sin, slots)
    name = f"{sizes.num_tokens}x{sizes.q_rank}+{sizes.dim}+{sizes.raw_width}"
    if sizes.fp8:
        return Sample(f"{name} fp8", (*leading_args, to_fp8(cache), raw_slots, raw_cache, True))
    return Sample(name, (*leading_args, cache, raw_slots, raw_cache))


def _store_samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _store_sample(make, _StoreSizes(1, 1024, 512, 64, raw_width=2560, width=4160))
        yield _store_sample(make, _StoreSizes(2048, 1536, 512, 64, raw_width=0, width=2048))
        yield _store_sample(make, _StoreSizes(64, 1024, 512, 64, raw_width=2560, width=4160, fp8=True))
    else:
        yield _store_sample(make, _StoreSizes(1, 16, 16, 16, raw_width=0, width=32))
        yield _store_sample(make, _StoreSizes(6, 20, 24, 8, raw_width=80, width=127))
        yield _store_sample(make, _StoreSizes(6, 20, 24, 8, raw_width=80, width=127, fp8=True))


def _store_key(projected: Tensor, *args: Any) -> Key:
    sizes = _StoreSizes.of(projected, *args)
    family = f"{dtype_name(projected.dtype)} {sizes.q_rank}+{sizes.dim}/{sizes.rope}+{sizes.raw_width}"
    return Key.of(f"{family} fp8" if sizes.fp8 else family, sizes.num_tokens)


@op(
    samples=_store_samples,
    cost=lambda projected, *_: Cost(2 * projected.nbytes, 4 * projected.numel()),
    mutates=("cache", "raw_cache"),
    key=_store_key,
    realize=lambda make, *args: _store_sample(make, _StoreSizes.of(*args)),
    optional=("fp8",),
)
def store_shared_rows(
    projected: Tensor, q_norm: Tensor, kv_norm: Tensor, eps: float, cos_sin: Tensor, slots: Tensor, cache: Tensor,
    raw_slots: Tensor | None, raw_cache: Tensor | None, fp8: bool = False,
) -> Tensor:  # fmt: skip
    """Split projected [tokens, width] into its three parts, cache the last two, and return the first.

    1. The queries' latent gets RMSNorm by q_norm [q_rank].
    2. The shared row gets RMSNorm by kv_norm [dim], is rotated by cos_sin [tokens, rope], and goes to `slots` of
       cache [pages, page_size, dim].
    3. The compressor's raw row, if there is a raw_cache [pages, page_size, raw_width], goes unchanged to `raw_slots`.

    Further columns are not read. Padding is as in `rotary_cache`. `fp8` says that `cache` is float8_e4m3fn.
    """
    q_rank = len(q_norm)
    dim = len(kv_norm)
    shared_rows = normalised(projected[:, q_rank : q_rank + dim], kv_norm.float(), eps)
    shared_rows = rope_tail(shared_rows, cos_sin)
    cache.view(-1, dim).index_put_((slots,), to_fp8(shared_rows) if fp8 else shared_rows)
    if raw_slots is not None and raw_cache is not None:
        raw_rows = projected.narrow(1, q_rank + dim, raw_cache.shape[2])
        raw_cache.flatten(0, 1).index_put_((raw_slots,), raw_rows)
    return normalised(projected[:, :q_rank], q_norm.float(), eps).contiguous()


@jit("num_tokens")
def _store_shared_rows(
    projected: tl.tensor, q_norm: tl.tensor, kv_norm: tl.tensor, cos_sin: tl.tensor, slots: tl.tensor, cache: tl.tensor,
    raw_slots: tl.tensor, raw_cache: tl.tensor, latent: tl.tensor, num_tokens: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, RANK: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr, RAW: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    """One program handles one part of BLOCK_T tokens.

    Along the grid's second axis, 0 is the queries' latent, 1 the shared row, and the rest are pieces of the raw row.
    """
    tokens = (tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
    token_mask = tokens < num_tokens
    source = projected + tokens * WIDTH
    dtype: tl.constexpr = latent.dtype.element_ty
    if tl.program_id(1) == 0:
        offs_q = tl.arange(0, BLOCK_Q)[None, :]
        q_mask = token_mask & (offs_q < RANK)
        q = tl.load(source + offs_q, mask=q_mask, other=0.0).to(tl.float32)
        tl.store(latent + tokens * RANK + offs_q, rms_norm_tile(q, q_norm, eps, RANK).to(dtype), mask=q_mask)
    elif tl.program_id(1) == 1:
        offs_d = tl.arange(0, BLOCK_D)[None, :]
        slot = tl.load(slots + tokens, mask=token_mask, other=-1).to(tl.int64)
        row = tl.load(source + RANK + offs_d, mask=token_mask & (offs_d < DIM), other=0.0).to(tl.float32)
        row = rms_norm_tile(row, kv_norm, eps, DIM).to(dtype).to(tl.float32)
        row = rope_tail_tile(row, cos_sin + tokens * ROPE, token_mask, DIM, ROPE, 1)
        tl.store(cache + slot * DIM + offs_d, narrow(row.to(dtype), cache), mask=(slot >= 0) & (offs_d < DIM))
    elif raw_cache is not None:
        offs_raw = (tl.program_id(1) - 2) * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
        raw_slot = tl.load(raw_slots + tokens, mask=token_mask, other=-1).to(tl.int64)
        raw = tl.load(source + RANK + DIM + offs_raw, mask=token_mask & (offs_raw < RAW))
        tl.store(raw_cache + raw_slot * RAW + offs_raw, raw, mask=(raw_slot >= 0) & (offs_raw < RAW))


@store_shared_rows.implementation("triton", space=_SPACE)
def _launch_store(
    projected: Tensor, q_norm: Tensor, kv_norm: Tensor, eps: float, cos_sin: Tensor, slots: Tensor, cache: Tensor,
    raw_slots: Tensor | None, raw_cache: Tensor | None, config: Config, fp8: bool = False,
) -> Tensor:  # fmt: skip
    """Run `store_shared_rows` in Triton."""
    sizes = _StoreSizes.of(projected, q_norm, kv_norm, eps, cos_sin, slots, cache, raw_slots, raw_cache)
    if fp8:
        cache = as_bytes(cache)
    latent = projected.new_empty(sizes.num_tokens, sizes.q_rank)
    block_r = next_power_of_2(max(sizes.q_rank, sizes.dim, min(sizes.raw_width, 1024)))
    block_t = max(config["BLOCK"] // block_r, 1)
    grid = (cdiv(sizes.num_tokens, block_t), 2 + cdiv(sizes.raw_width, block_r))
    launch(
        _store_shared_rows, grid, projected, q_norm, kv_norm, cos_sin, slots, cache, raw_slots, raw_cache, latent,
        sizes.num_tokens, eps,
        WIDTH=sizes.width, RANK=sizes.q_rank, DIM=sizes.dim, ROPE=sizes.rope, RAW=sizes.raw_width,
        BLOCK_Q=next_power_of_2(sizes.q_rank), BLOCK_D=next_power_of_2(sizes.dim), BLOCK_R=block_r, BLOCK_T=block_t,
        num_warps=config["num_warps"],
    )  # fmt: skip
    return latent


def _head_samples(make: Inputs, spare_heads: int = 0) -> Iterator[Sample]:
    """Yield x and cos_sin. With `spare_heads`, the tokens of x are strided."""
    shapes = [(1, 64, 512, 64), (512, 64, 128, 64)] if make.full_size else [(1, 2, 16, 16), (5, 3, 24, 12)]
    for num_tokens, heads, dim, rope in shapes:
        x = make.normal(num_tokens, heads + spare_heads, dim)[:, :heads]
        yield Sample(f"{num_tokens}x{heads}x{dim}", (x, random_cos_sin(make, num_tokens, rope)))


def _turn_samples(make: Inputs) -> Iterator[Sample]:
    for sample, eps in zip(_head_samples(make, spare_heads=1), (1e-6, None), strict=True):
        yield Sample(sample.name, (*sample.args, eps))


def _turn_key(x: Tensor, cos_sin: Tensor, eps: float | None) -> Key:
    family = shape_key(x, cos_sin).family
    return Key.of(family if eps is None else f"{family} normed", len(x))


@op(samples=_turn_samples, cost=lambda x, *_: Cost(2 * x.nbytes, 4 * x.numel()), key=_turn_key)
def turn_heads(x: Tensor, cos_sin: Tensor, eps: float | None) -> Tensor:
    """Return x [tokens, heads, dim] with each head's tail rotated by cos_sin [tokens, rope]. Tokens may be strided.

    With `eps`, each head first gets an RMSNorm that has no weight.
    """
    if eps is not None:
        x_float = x.float()
        inverse_rms = (x_float * x_float).mean(2, keepdim=True).add_(eps).rsqrt_()
        x = (x_float * inverse_rms).to(x.dtype)
    return rope_tail(x, cos_sin[:, None])


def _turn_back_cost(x: Tensor, cos_sin: Tensor) -> Cost:
    rotated = x[..., : cos_sin.shape[1]]
    return Cost(2 * rotated.nbytes, 3 * rotated.numel())


@op(samples=_head_samples, cost=_turn_back_cost, mutates=("x",))
def turn_heads_back(x: Tensor, cos_sin: Tensor) -> None:
    """Undo the rotation of `turn_heads`, in place.

    Values that are also keys are rotated by their positions. On attention's output, this makes them relative.
    """
    rope = cos_sin.shape[1]
    x[..., -rope:] = _rotated_tail(x, cos_sin[:, None], direction=-1)


@jit("num_tokens")
def _turn_heads(
    x: tl.tensor, cos_sin: tl.tensor, out: tl.tensor, num_tokens: tl.tensor, token_stride: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr, SKIPPED: tl.constexpr, DIRECTION: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One program rotates BLOCK_H rows. A row is one head of one token. Its first SKIPPED columns are left alone."""
    rows = (tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H)).to(tl.int64)[:, None]
    tokens = rows // HEADS
    offs_d = SKIPPED + tl.arange(0, BLOCK_D)[None, :]
    token_mask = tokens < num_tokens
    mask = token_mask & (offs_d < DIM)
    values = tl.load(x + tokens * token_stride + rows % HEADS * DIM + offs_d, mask=mask, other=0.0).to(tl.float32)
    if eps is not None:
        values = rms_norm_tile(values, None, eps, DIM).to(out.dtype.element_ty).to(tl.float32)
    values = rope_tail_tile(values, cos_sin + tokens * ROPE, token_mask, DIM - SKIPPED, ROPE, DIRECTION)
    tl.store(out + rows * DIM + offs_d, values.to(out.dtype.element_ty), mask=mask)


def _launch_rotation(x: Tensor, cos_sin: Tensor, eps: float | None, out: Tensor, config: Config, back: bool) -> None:
    """Launch `_turn_heads`. Rotating back is in place, so it touches only the tails."""
    num_tokens, heads, dim = x.shape
    rope = cos_sin.shape[1]
    skipped_columns = dim - rope if back else 0
    block_d = next_power_of_2(dim - skipped_columns)
    block_h = max(config["BLOCK"] // block_d, 1)
    grid = (cdiv(num_tokens * heads, block_h),)
    launch(
        _turn_heads, grid, x, cos_sin, out, num_tokens, x.stride(0), eps,
        HEADS=heads, DIM=dim, ROPE=rope, SKIPPED=skipped_columns, DIRECTION=-1 if back else 1,
        BLOCK_H=block_h, BLOCK_D=block_d, num_warps=config["num_warps"],
    )  # fmt: skip


@turn_heads.implementation("triton", space=_SPACE)
def _launch_turn(x: Tensor, cos_sin: Tensor, eps: float | None, config: Config) -> Tensor:
    out = x.new_empty(x.shape)
    _launch_rotation(x, cos_sin, eps, out, config, back=False)
    return out


@turn_heads_back.implementation("triton", space=_SPACE)
def _launch_turn_back(x: Tensor, cos_sin: Tensor, config: Config) -> None:
    _launch_rotation(x, cos_sin, None, x, config, back=True)
