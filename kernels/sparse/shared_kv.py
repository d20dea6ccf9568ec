"""Attention whose one row a token is both key and value: the row's way into the cache, and the rotation of heads.

Only the last dimensions of a row or a head rotate, each with its neighbour.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.layers.norm import normalised
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op, shape_key


def random_angles(make: Inputs, count: int, turned: int) -> Tensor:
    angles = make.normal(count, turned // 2, dtype=torch.float32)
    return torch.cat([angles.cos(), angles.sin()], 1)


def tail_turned(x: Tensor, cos_sin: Tensor, way: int = 1) -> Tensor:
    """The last dimensions of x [..., dim], turned by cos_sin [..., turned] or back, in x's dtype."""
    pairs, (cos, sin) = x[..., -cos_sin.shape[-1] :].float().unflatten(-1, (-1, 2)), cos_sin.chunk(2, -1)
    low, high = pairs.unbind(-1)
    halves = [(low * cos).addcmul_(high, sin, value=-way), (high * cos).addcmul_(low, sin, value=way)]
    return torch.stack(halves, -1).flatten(-2).to(x.dtype)


def with_tail_turned(x: Tensor, cos_sin: Tensor) -> Tensor:
    return torch.cat([x[..., : -cos_sin.shape[-1]], tail_turned(x, cos_sin)], -1)


@jit()
def turn_tail(
    x: tl.tensor, angles: tl.tensor, real: tl.tensor, DIM: tl.constexpr, TURNED: tl.constexpr, WAY: tl.constexpr
) -> tl.tensor:
    """x [rows, columns] in float32 holds rows of DIM; `angles` [rows, 1] points to their cosines and sines."""
    low, high = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
    pairs = tl.arange(0, x.shape[1] // 2)[None, :] - (DIM - TURNED) // 2
    turns = real & (pairs >= 0) & (pairs < TURNED // 2)
    cos = tl.load(angles + pairs, mask=turns, other=1.0)
    sin = tl.load(angles + TURNED // 2 + pairs, mask=turns, other=0.0) * WAY
    return tl.reshape(tl.join(low * cos - high * sin, high * cos + low * sin), [x.shape[0], x.shape[1]])


@jit()
def scale_rows(x: tl.tensor, weight: tl.tensor, eps: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """RMSNorm of x [rows, columns] in float32, which is zero from column DIM on."""
    columns = tl.arange(0, x.shape[1])[None, :]
    unit = x * tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
    if weight is not None:
        unit *= tl.load(weight + columns, mask=columns < DIM, other=0.0).to(tl.float32)
    return unit


def _store_sample(make: Inputs, tokens: int, rank: int, dim: int, turned: int, raw: int, width: int) -> Sample:
    projected, pages, stores = make.normal(tokens, width), cdiv(tokens, 4) + 2, list[Tensor | None]()
    for size in dim, raw:
        slots, cache = make.shuffled(4 * pages - 4)[:tokens], make.normal(pages, 4, size)
        # Padding may or may not reach the spare slot: zeros on both sides make that no difference.
        slots[3::16], projected[3::16], cache[-1] = -1, 0, 0
        stores += [slots, cache] if size else [None, None]
    args = projected, make.normal(rank), make.normal(dim), 1e-6, random_angles(make, tokens, turned), *stores
    return Sample(f"{tokens}x{rank}+{dim}+{raw}", args)


def _store_samples(make: Inputs) -> Iterator[Sample]:
    full = [(1, 1024, 512, 64, 2560, 4160), (2048, 1536, 512, 64, 0, 2048)]
    for sizes in full if make.full_size else [(1, 16, 16, 16, 0, 32), (6, 20, 24, 8, 80, 127)]:
        yield _store_sample(make, *sizes)


def _store_sizes(projected: Tensor, q_norm: Tensor, kv_norm: Tensor, eps: float, cos_sin: Tensor, *args: Any) -> Any:
    raw = 0 if args[3] is None else args[3].shape[2]
    return len(projected), len(q_norm), len(kv_norm), cos_sin.shape[1], raw, projected.shape[1]


@op(
    samples=_store_samples,
    cost=lambda projected, *_: Cost(2 * projected.nbytes, 4 * projected.numel()),
    mutates=("cache", "raw_cache"),
    key=lambda x, *args: Key.of("{} {}+{}/{}+{}".format(dtype_name(x.dtype), *_store_sizes(x, *args)[1:5]), len(x)),
    realize=lambda make, *args: _store_sample(make, *_store_sizes(*args)),
)
def store_shared_rows(
    projected: Tensor, q_norm: Tensor, kv_norm: Tensor, eps: float, cos_sin: Tensor, slots: Tensor, cache: Tensor,
    raw_slots: Tensor | None, raw_cache: Tensor | None,
) -> Tensor:  # fmt: skip
    """Take projected [tokens, width] apart: the queries' latent, the shared row, and a raw row if there is a raw_cache.

    The latent is returned, after RMSNorm by q_norm [rank]. The shared row gets RMSNorm by kv_norm [dim], is turned by
    cos_sin [tokens, turned], and goes to `slots` of cache [pages, page_size, dim]. The raw row goes as it is to
    `raw_slots` of raw_cache [pages, page_size, raw]. Further columns are not read. Padding is as in `rotary_cache`.
    """
    rank, dim = len(q_norm), len(kv_norm)
    shared = with_tail_turned(normalised(projected[:, rank : rank + dim], kv_norm.float(), eps), cos_sin)
    cache.view(-1, dim).index_put_((slots,), shared)
    if raw_slots is not None and raw_cache is not None:
        raw_cache.flatten(0, 1).index_put_((raw_slots,), projected.narrow(1, rank + dim, raw_cache.shape[2]))
    return normalised(projected[:, :rank], q_norm.float(), eps).contiguous()


@jit("num_tokens")
def _store_shared_rows(
    projected: tl.tensor, q_norm: tl.tensor, kv_norm: tl.tensor, cos_sin: tl.tensor, slots: tl.tensor, cache: tl.tensor,
    raw_slots: tl.tensor, raw_cache: tl.tensor, latent: tl.tensor, num_tokens: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, RANK: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr, RAW: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    # Each part of a row has programs of its own.
    tokens = (tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
    real, source = tokens < num_tokens, projected + tokens * WIDTH
    dtype: tl.constexpr = latent.dtype.element_ty
    if tl.program_id(1) == 0:
        ranks = tl.arange(0, BLOCK_Q)[None, :]
        q = tl.load(source + ranks, mask=real & (ranks < RANK), other=0.0).to(tl.float32)
        tl.store(latent + tokens * RANK + ranks, scale_rows(q, q_norm, eps, RANK).to(dtype), mask=real & (ranks < RANK))
    elif tl.program_id(1) == 1:
        columns, slot = tl.arange(0, BLOCK_D)[None, :], tl.load(slots + tokens, mask=real, other=-1).to(tl.int64)
        row = tl.load(source + RANK + columns, mask=real & (columns < DIM), other=0.0).to(tl.float32)
        row = scale_rows(row, kv_norm, eps, DIM).to(dtype).to(tl.float32)
        row = turn_tail(row, cos_sin + tokens * TURNED, real, DIM, TURNED, 1)
        tl.store(cache + slot * DIM + columns, row.to(dtype), mask=(slot >= 0) & (columns < DIM))
    elif raw_cache is not None:
        raws = (tl.program_id(1) - 2) * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
        place = tl.load(raw_slots + tokens, mask=real, other=-1).to(tl.int64)
        raw = tl.load(source + RANK + DIM + raws, mask=real & (raws < RAW))
        tl.store(raw_cache + place * RAW + raws, raw, mask=(place >= 0) & (raws < RAW))


_SPACE = Space(BLOCK=(2048, 1024, 4096), num_warps=(4, 2, 8))


@store_shared_rows.implementation("triton", space=_SPACE)
def _launch_store(projected: Tensor, q_norm: Tensor, kv_norm: Tensor, eps: float, *args: Any) -> Tensor:
    *tensors, config = args
    tokens, rank, dim, turned, raw, width = _store_sizes(projected, q_norm, kv_norm, eps, *tensors)
    latent, block_r = projected.new_empty(tokens, rank), next_power_of_2(max(rank, dim, min(raw, 1024)))
    block_t = max(config["BLOCK"] // block_r, 1)
    launch(
        _store_shared_rows, (cdiv(tokens, block_t), 2 + cdiv(raw, block_r)), projected, q_norm, kv_norm, *tensors,
        latent, tokens, eps, WIDTH=width, RANK=rank, DIM=dim, TURNED=turned, RAW=raw, BLOCK_Q=next_power_of_2(rank),
        BLOCK_D=next_power_of_2(dim), BLOCK_R=block_r, BLOCK_T=block_t, num_warps=config["num_warps"],
    )  # fmt: skip
    return latent


def _head_samples(make: Inputs, *more: Any) -> Iterator[Sample]:
    full = [(1, 64, 512, 64), (512, 64, 128, 64)]
    for i, (tokens, heads, dim, turned) in enumerate(full if make.full_size else [(1, 2, 16, 16), (5, 3, 24, 12)]):
        x = make.normal(tokens, heads + len(more), dim)[:, :heads]
        yield Sample(f"{tokens}x{heads}x{dim}", (x, random_angles(make, tokens, turned), *(each[i] for each in more)))


@op(
    samples=lambda make: _head_samples(make, (1e-6, None)),
    cost=lambda x, *_: Cost(2 * x.nbytes, 4 * x.numel()),
    key=lambda x, cos_sin, eps: Key.of(shape_key(x, cos_sin).family + " normed" * (eps is not None), len(x)),
)
def turn_heads(x: Tensor, cos_sin: Tensor, eps: float | None) -> Tensor:
    """x [tokens, heads, dim], whose tokens may lie apart, turned by cos_sin [tokens, turned].

    With `eps`, each head is first brought to unit root mean square.
    """
    if eps is not None:
        wide = x.float()
        x = (wide * (wide * wide).mean(2, keepdim=True).add_(eps).rsqrt_()).to(x.dtype)
    return with_tail_turned(x, cos_sin[:, None])


@op(
    samples=_head_samples,
    cost=lambda x, cos_sin: Cost(2 * x[..., : cos_sin.shape[1]].nbytes, 3 * x[..., : cos_sin.shape[1]].numel()),
    mutates=("x",),
)
def turn_heads_back(x: Tensor, cos_sin: Tensor) -> None:
    """Undo that rotation, in place. Values that are also keys carry their positions, and this makes those relative."""
    x[..., -cos_sin.shape[1] :] = tail_turned(x, cos_sin[:, None], -1)


@jit("num_tokens")
def _turn_heads(
    x: tl.tensor, cos_sin: tl.tensor, out: tl.tensor, num_tokens: tl.tensor, token_stride: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr, SKIPPED: tl.constexpr, WAY: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    pairs = (tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H)).to(tl.int64)[:, None]
    tokens, columns = pairs // HEADS, SKIPPED + tl.arange(0, BLOCK_D)[None, :]
    mask = (tokens < num_tokens) & (columns < DIM)
    heads = tl.load(x + tokens * token_stride + pairs % HEADS * DIM + columns, mask=mask, other=0.0).to(tl.float32)
    if eps is not None:
        heads = scale_rows(heads, None, eps, DIM).to(out.dtype.element_ty).to(tl.float32)
    heads = turn_tail(heads, cos_sin + tokens * TURNED, tokens < num_tokens, DIM - SKIPPED, TURNED, WAY)
    tl.store(out + pairs * DIM + columns, heads.to(out.dtype.element_ty), mask=mask)


def _turn(x: Tensor, cos_sin: Tensor, eps: float | None, out: Tensor, config: Config) -> Tensor:
    (tokens, heads, dim), turned, is_back = x.shape, cos_sin.shape[1], out is x
    block_d = next_power_of_2(turned if is_back else dim)
    block_h = max(config["BLOCK"] // block_d, 1)
    launch(
        _turn_heads, (cdiv(tokens * heads, block_h),), x, cos_sin, out, tokens, x.stride(0), eps, HEADS=heads, DIM=dim,
        TURNED=turned, SKIPPED=(dim - turned) * is_back, WAY=-1 if is_back else 1, BLOCK_H=block_h, BLOCK_D=block_d,
        num_warps=config["num_warps"],
    )  # fmt: skip
    return out


@turn_heads.implementation("triton", space=_SPACE)
def _launch_turn(x: Tensor, cos_sin: Tensor, eps: float | None, config: Config) -> Tensor:
    return _turn(x, cos_sin, eps, x.new_empty(x.shape), config)


@turn_heads_back.implementation("triton", space=_SPACE)
def _launch_back(x: Tensor, cos_sin: Tensor, config: Config) -> None:
    _turn(x, cos_sin, None, x, config)
