"""Everything between the QKV product and attention: QK-norm, rotary embedding and the cache write."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.launch import launch
from tritium.kernels.norm import rms_norm
from tritium.kernels.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.target import Target


def _sample(make: Inputs, tokens: int, heads: int, kv_heads: int, dim: int, normed: bool) -> Sample:
    pages = cdiv(tokens, 4) + 2
    qkv, angles = make.normal(tokens, (heads + 2 * kv_heads) * dim), make.normal(tokens, dim // 2).float()
    slots, caches = make.shuffled(4 * pages - 4)[:tokens], [make.normal(pages, 4, kv_heads, dim) for _ in "kv"]
    # Padding may or may not reach the spare slot: zeros on both sides make that no difference.
    slots[3::16], qkv[3::16], caches[0][-1], caches[1][-1] = -1, 0, 0, 0
    norms = [make.normal(dim) if normed else None for _ in "qk"]
    args = qkv, torch.cat([angles.cos(), angles.sin()], -1), slots, *caches, *norms, 1e-6
    return Sample(f"{tokens}x{heads}/{kv_heads}x{dim}{' normed' * normed}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    full = [(1, 32, 8, 128, False), (512, 16, 8, 128, True), (64, 9, 3, 64, False)]
    for sizes in full if make.full_size else [(1, 4, 2, 16, False), (7, 9, 3, 24, True)]:
        yield _sample(make, *sizes)


def _sizes(qkv: Tensor, cos_sin: Tensor, slots: Tensor, k_cache: Tensor, *args: Any) -> tuple[int, int, int, int, bool]:
    kv_heads, dim = k_cache.shape[2:]
    return len(qkv), qkv.shape[1] // dim - 2 * kv_heads, kv_heads, dim, args[1] is not None


def _key(*args: Any) -> Key:
    tokens, heads, kv_heads, dim, normed = _sizes(*args)
    return Key.of(f"{dtype_name(args[0].dtype)} {heads}/{kv_heads}x{dim}{' normed' * normed}", tokens)


@op(
    samples=_samples,
    cost=lambda qkv, cos_sin, *_: Cost(2 * qkv.nbytes + cos_sin.nbytes, 3 * qkv.numel()),
    mutates=("k_cache", "v_cache"),
    key=_key,
    realize=lambda make, *args: _sample(make, *_sizes(*args)),
)
def rotary_cache(
    qkv: Tensor, cos_sin: Tensor, slots: Tensor, k_cache: Tensor, v_cache: Tensor,
    q_norm: Tensor | None, k_norm: Tensor | None, eps: float,
) -> Tensor:  # fmt: skip
    """Rotate the queries and keys, store keys and values at `slots`, and return the queries [tokens, heads, dim].

    qkv [tokens, (heads + 2 * kv_heads) * dim]; cos_sin [tokens, dim] in float32, cosines first; slots [tokens];
    the caches [pages, page_size, kv_heads, dim]; q_norm and k_norm [dim], RMSNorm weights applied before rotating.
    Padding has slot -1. The last page is spare, so an implementation may write padding there or nowhere.
    """
    kv_heads, dim = k_cache.shape[2:]
    heads = qkv.unflatten(1, (-1, dim))
    qk, v = heads[:, :-kv_heads], heads[:, -kv_heads:]
    if q_norm is not None and k_norm is not None:
        qk = torch.cat([rms_norm(qk[:, :-kv_heads], q_norm, eps), rms_norm(qk[:, -kv_heads:], k_norm, eps)], 1)
    (low, high), (cos, sin) = qk.float().chunk(2, -1), cos_sin[:, None].chunk(2, -1)
    qk = torch.cat([(low * cos).addcmul_(high, sin, value=-1), (high * cos).addcmul_(low, sin)], -1).to(qkv.dtype)
    k_cache.view(-1, kv_heads, dim).index_put_((slots,), qk[:, -kv_heads:])
    v_cache.view(-1, kv_heads, dim).index_put_((slots,), v)
    return qk[:, :-kv_heads].contiguous()


@jit("num_tokens")
def _rotary_cache(
    qkv: tl.tensor, cos_sin: tl.tensor, slots: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor,
    q_norm: tl.tensor, k_norm: tl.tensor, q_out: tl.tensor, num_tokens: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # A tile's rows are (token, head) pairs in memory order, over query, key and value heads alike.
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    tokens, heads = pairs // (HEADS + 2 * KV_HEADS), pairs % (HEADS + 2 * KV_HEADS)
    columns = tl.arange(0, BLOCK_D)[None, :]
    mask = (tokens < num_tokens) & (columns < DIM // 2)
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS

    source = qkv + pairs.to(tl.int64) * DIM + columns
    low, high = tl.load(source, mask=mask, other=0.0), tl.load(source + DIM // 2, mask=mask, other=0.0)
    cos = tl.load(cos_sin + tokens * DIM + columns, mask=mask & ~is_value, other=0.0)
    sin = tl.load(cos_sin + tokens * DIM + DIM // 2 + columns, mask=mask & ~is_value, other=0.0)
    slot = tl.load(slots + tokens, mask=tokens < num_tokens, other=-1).to(tl.int64)

    x, y = low.to(tl.float32), high.to(tl.float32)
    if q_norm is not None:
        unit = tl.rsqrt(tl.sum(x * x + y * y, 1) / DIM + eps)[:, None]
        x = _weigh((x * unit).to(low.dtype), q_norm, k_norm, is_query, columns, columns < DIM // 2)
        y = _weigh((y * unit).to(low.dtype), q_norm, k_norm, is_query, columns + DIM // 2, columns < DIM // 2)
    turned_low, turned_high = (x * cos - y * sin).to(low.dtype), (y * cos + x * sin).to(low.dtype)

    target = q_out + (tokens.to(tl.int64) * HEADS + heads) * DIM + columns
    tl.store(target, turned_low, mask=mask & is_query)
    tl.store(target + DIM // 2, turned_high, mask=mask & is_query)
    target = k_cache + (slot * KV_HEADS + heads - HEADS) * DIM + columns
    tl.store(target, turned_low, mask=mask & (slot >= 0) & ~is_query & ~is_value)
    tl.store(target + DIM // 2, turned_high, mask=mask & (slot >= 0) & ~is_query & ~is_value)
    target = v_cache + (slot * KV_HEADS + heads - HEADS - KV_HEADS) * DIM + columns
    tl.store(target, low, mask=mask & (slot >= 0) & is_value)
    tl.store(target + DIM // 2, high, mask=mask & (slot >= 0) & is_value)


@jit()
def _weigh(
    unit: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, is_query: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    weight = tl.where(is_query, tl.load(q_norm + columns, mask=mask), tl.load(k_norm + columns, mask=mask))
    return (unit * weight).to(tl.float32)


def _default(target: Target, qkv: Tensor, cos_sin: Tensor, *_: Any) -> Config:
    return {"BLOCK": max(2048 // next_power_of_2(cos_sin.shape[1]), 1), "num_warps": 4}


@rotary_cache.implementation("triton", space=Space(BLOCK=(8, 16, 32, 64), num_warps=(2, 4, 8)), default=_default)
def _launch(
    qkv: Tensor, cos_sin: Tensor, slots: Tensor, k_cache: Tensor, v_cache: Tensor,
    q_norm: Tensor | None, k_norm: Tensor | None, eps: float, config: Config,
) -> Tensor:  # fmt: skip
    tokens, (kv_heads, dim) = len(qkv), k_cache.shape[2:]
    heads = qkv.shape[1] // dim - 2 * kv_heads
    q = qkv.new_empty(tokens, heads, dim)
    launch(
        _rotary_cache, (cdiv(qkv.numel() // dim, config["BLOCK"]),),
        qkv, cos_sin, slots, k_cache, v_cache, q_norm, k_norm, q, tokens, eps,
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, BLOCK_D=next_power_of_2(dim // 2), **config,
    )  # fmt: skip
    return q
