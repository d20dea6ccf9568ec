"""Everything between the QKV product and attention: QK-norm, rotary embedding and the cache write."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.attention.fp8_cache import as_bytes, narrow, to_fp8
from tritium.kernels.layers.norm import normalised
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target


def _sample(
    make: Inputs, tokens: int, heads: int, kv_heads: int, dim: int, turned: int, norm: torch.dtype | None = None,
    interleaved: bool = False, fp8: bool = False,
) -> Sample:  # fmt: skip
    pages = cdiv(tokens, 4) + 2
    qkv, angles = make.normal(tokens, (heads + 2 * kv_heads) * dim), make.normal(tokens, turned // 2).float()
    slots, caches = make.shuffled(4 * pages - 4)[:tokens], [make.normal(pages, 4, kv_heads, dim) for _ in "kv"]
    # Padding may or may not reach the spare slot: zeros on both sides make that no difference.
    slots[3::16], qkv[3::16], caches[0][-1], caches[1][-1] = -1, 0, 0, 0
    norms = [make.normal(dim, dtype=norm) if norm else None for _ in "qk"]
    cos_sin = torch.cat([angles.cos(), angles.sin()], -1) if turned else None
    optional = (interleaved, True) if fp8 else (True,) * interleaved
    args = qkv, cos_sin, slots, *(map(to_fp8, caches) if fp8 else caches), *norms, 1e-6, *optional
    return Sample(f"{tokens}x{_family(*args)}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    full: list[Any] = [(1, 32, 8, 128, 128), (512, 16, 8, 128, 128, make.dtype), (64, 9, 3, 64, 64)]
    full += [
        (64, 24, 8, 128, 96),
        (64, 12, 12, 64, 0),
        (64, 32, 2, 128, 64, torch.float32, True),
        (64, 32, 8, 128, 128, None, False, True),
    ]
    small: list[Any] = [(1, 4, 2, 16, 16), (7, 9, 3, 24, 24, make.dtype), (5, 2, 2, 16, 0), (5, 2, 1, 24, 8)]
    small += [(5, 2, 1, 16, 12, torch.float32, True), (7, 4, 2, 24, 16, make.dtype, False, True)]
    for sizes in full if make.full_size else small:
        yield _sample(make, *sizes)


def _sizes(qkv: Tensor, cos_sin: Tensor | None, slots: Tensor, k_cache: Tensor, *args: Any) -> tuple[Any, ...]:
    (kv_heads, dim), norm = k_cache.shape[2:], None if args[1] is None else args[1].dtype
    turned = 0 if cos_sin is None else cos_sin.shape[1]
    return len(qkv), qkv.shape[1] // dim - 2 * kv_heads, kv_heads, dim, turned, norm, any(args[4:5]), any(args[5:])


def _family(*args: Any) -> str:
    _, heads, kv_heads, dim, turned, norm, interleaved, fp8 = _sizes(*args)
    traits = f" turned={turned}" * (turned != dim) + " normed" * bool(norm) + " interleaved" * interleaved
    return f"{heads}/{kv_heads}x{dim}{traits}" + " fp8" * fp8


@op(
    samples=_samples,
    cost=lambda qkv, cos_sin, *_: Cost(2 * qkv.nbytes + (0 if cos_sin is None else cos_sin.nbytes), 3 * qkv.numel()),
    mutates=("k_cache", "v_cache"),
    key=lambda qkv, *args: Key.of(f"{dtype_name(qkv.dtype)} {_family(qkv, *args)}", len(qkv)),
    realize=lambda make, *args: _sample(make, *_sizes(*args)),
    optional=("interleaved", "fp8"),
)
def rotary_cache(
    qkv: Tensor, cos_sin: Tensor | None, slots: Tensor, k_cache: Tensor, v_cache: Tensor,
    q_norm: Tensor | None, k_norm: Tensor | None, eps: float, interleaved: bool = False, fp8: bool = False,
) -> Tensor:  # fmt: skip
    """Rotate the queries and keys, store keys and values at `slots`, and return the queries [tokens, heads, dim].

    qkv [tokens, (heads + 2 * kv_heads) * dim]; cos_sin [tokens, turned] in float32, cosines first; slots [tokens];
    the caches [pages, page_size, kv_heads, dim]; q_norm and k_norm [dim], RMSNorm weights applied before rotating.
    Padding has slot -1. The last page is spare, so an implementation may write padding there or nowhere.

    Only a head's first `turned` dimensions rotate. They pair up half with half, or `interleaved`, each with the next.
    `fp8` says that the caches are float8_e4m3fn.
    """
    kv_heads, dim = k_cache.shape[2:]
    heads = qkv.unflatten(1, (-1, dim))
    qk, v = heads[:, :-kv_heads], heads[:, -kv_heads:]
    if q_norm is not None and k_norm is not None:
        qk = torch.cat([normalised(qk[:, :-kv_heads], q_norm, eps), normalised(qk[:, -kv_heads:], k_norm, eps)], 1)
    if cos_sin is not None:
        turned, (cos, sin) = cos_sin.shape[1], cos_sin[:, None].chunk(2, -1)
        wide = (qk if turned == dim else qk[..., :turned]).float()
        low, high = (wide[..., ::2], wide[..., 1::2]) if interleaved else wide.chunk(2, -1)
        halves = [(low * cos).addcmul_(high, sin, value=-1), (high * cos).addcmul_(low, sin)]
        wide = (torch.stack(halves, -1).flatten(-2) if interleaved else torch.cat(halves, -1)).to(qkv.dtype)
        qk = wide if turned == dim else torch.cat([wide, qk[..., turned:]], -1)
    for cache, rows in (k_cache, qk[:, -kv_heads:]), (v_cache, v):
        cache.view(-1, kv_heads, dim).index_put_((slots,), to_fp8(rows) if fp8 else rows)
    return qk[:, :-kv_heads].clone(memory_format=torch.contiguous_format)


@jit("num_tokens")
def _rotary_cache(
    qkv: tl.tensor, cos_sin: tl.tensor, slots: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor,
    q_norm: tl.tensor, k_norm: tl.tensor, q_out: tl.tensor, num_tokens: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # A tile's rows are (token, head) pairs in memory order, over query, key and value heads alike.
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    tokens, heads = pairs // (HEADS + 2 * KV_HEADS), pairs % (HEADS + 2 * KV_HEADS)
    columns = tl.arange(0, BLOCK_D)[None, :]
    mask = (tokens < num_tokens) & (columns < DIM // 2)
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS

    # Each column is two dimensions that rotate together. Those that stay pair up too, and turn by no angle.
    if INTERLEAVED:
        lows, highs = 2 * columns, 2 * columns + 1
    elif TURNED % DIM == 0:
        lows, highs = columns, columns + DIM // 2
    else:
        lows = tl.where(columns < TURNED // 2, columns, columns + TURNED // 2)
        highs = tl.where(columns < TURNED // 2, columns + TURNED // 2, columns + DIM // 2)
    source = qkv + pairs.to(tl.int64) * DIM
    low, high = tl.load(source + lows, mask=mask, other=0.0), tl.load(source + highs, mask=mask, other=0.0)
    slot = tl.load(slots + tokens, mask=tokens < num_tokens, other=-1).to(tl.int64)

    x, y = low.to(tl.float32), high.to(tl.float32)
    if q_norm is not None:
        unit = tl.rsqrt(tl.sum(x * x + y * y, 1) / DIM + eps)[:, None]
        x = _weigh(x * unit, q_norm, k_norm, is_query, lows, columns < DIM // 2).to(low.dtype).to(tl.float32)
        y = _weigh(y * unit, q_norm, k_norm, is_query, highs, columns < DIM // 2).to(low.dtype).to(tl.float32)
    if cos_sin is not None:
        turns = (tokens < num_tokens) & (columns < TURNED // 2) & ~is_value
        cos = tl.load(cos_sin + tokens * TURNED + columns, mask=turns, other=1.0)
        sin = tl.load(cos_sin + tokens * TURNED + TURNED // 2 + columns, mask=turns, other=0.0)
        x, y = x * cos - y * sin, y * cos + x * sin
    turned_low, turned_high = x.to(low.dtype), y.to(low.dtype)

    target = q_out + (tokens.to(tl.int64) * HEADS + heads) * DIM
    tl.store(target + lows, turned_low, mask=mask & is_query)
    tl.store(target + highs, turned_high, mask=mask & is_query)
    target = k_cache + (slot * KV_HEADS + heads - HEADS) * DIM
    tl.store(target + lows, narrow(turned_low, k_cache), mask=mask & (slot >= 0) & ~is_query & ~is_value)
    tl.store(target + highs, narrow(turned_high, k_cache), mask=mask & (slot >= 0) & ~is_query & ~is_value)
    target = v_cache + (slot * KV_HEADS + heads - HEADS - KV_HEADS) * DIM
    tl.store(target + lows, narrow(low, v_cache), mask=mask & (slot >= 0) & is_value)
    tl.store(target + highs, narrow(high, v_cache), mask=mask & (slot >= 0) & is_value)


@jit()
def _weigh(
    unit: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, is_query: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    weight = tl.where(is_query, tl.load(q_norm + columns, mask=mask), tl.load(k_norm + columns, mask=mask))
    return unit.to(weight.dtype) * weight


def _default(target: Target, qkv: Tensor, cos_sin: Tensor | None, slots: Tensor, k_cache: Tensor, *_: Any) -> Config:
    return {"BLOCK": max(2048 // next_power_of_2(k_cache.shape[3]), 1), "num_warps": 4}


@rotary_cache.implementation("triton", space=Space(BLOCK=(8, 16, 32, 64), num_warps=(2, 4, 8)), default=_default)
def _launch(
    qkv: Tensor, cos_sin: Tensor | None, slots: Tensor, k_cache: Tensor, v_cache: Tensor,
    q_norm: Tensor | None, k_norm: Tensor | None, eps: float, config: Config,
    interleaved: bool = False, fp8: bool = False,
) -> Tensor:  # fmt: skip
    tokens, heads, kv_heads, dim, turned, *_ = _sizes(qkv, cos_sin, slots, k_cache, v_cache, q_norm)
    q = qkv.new_empty(tokens, heads, dim)
    if fp8:
        k_cache, v_cache = as_bytes(k_cache), as_bytes(v_cache)
    launch(
        _rotary_cache, (cdiv(qkv.numel() // dim, config["BLOCK"]),),
        qkv, cos_sin, slots, k_cache, v_cache, q_norm, k_norm, q, tokens, eps, HEADS=heads, KV_HEADS=kv_heads, DIM=dim,
        TURNED=turned, INTERLEAVED=interleaved, BLOCK_D=next_power_of_2(dim // 2), **config,
    )  # fmt: skip
    return q
