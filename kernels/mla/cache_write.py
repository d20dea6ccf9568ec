"""Everything after latent attention's first product: both latents' norms, the key's rotation and the cache write."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.attention.fp8_cache import as_bytes, narrow, to_fp8
from tritium.kernels.layers.norm import normalised
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op


def turned(x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """The last axis rotated. Its columns pair up half with half, or `interleaved`, each with the next."""
    wide, (cos, sin) = x.float(), cos_sin.chunk(2, -1)
    low, high = (wide[..., ::2], wide[..., 1::2]) if interleaved else wide.chunk(2, -1)
    halves = [(low * cos).addcmul_(high, sin, value=-1), (high * cos).addcmul_(low, sin)]
    return (torch.stack(halves, -1).flatten(-2) if interleaved else torch.cat(halves, -1)).to(x.dtype)


@jit()
def load_turned(
    x: tl.tensor, cos_sin: tl.tensor, live: tl.tensor, ROPE: tl.constexpr, BLOCK_R: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`turned`, as [rows, BLOCK_R], of the rows that x and cos_sin point to. All three arguments are [rows, 1]."""
    columns = tl.arange(0, BLOCK_R)[None, :]
    if INTERLEAVED:
        pairs, twins, is_low = columns // 2, columns ^ 1, columns % 2 == 0
    else:
        pairs, twins, is_low = columns % (ROPE // 2), (columns + ROPE // 2) % ROPE, columns < ROPE // 2
    mask = live & (columns < ROPE)
    own, twin = tl.load(x + columns, mask=mask, other=0.0), tl.load(x + twins, mask=mask, other=0.0)
    cos, sin = (
        tl.load(cos_sin + pairs, mask=mask, other=0.0),
        tl.load(cos_sin + ROPE // 2 + pairs, mask=mask, other=0.0),
    )
    return (own * cos + twin * tl.where(is_low, -sin, sin)).to(own.dtype)


def angles_sample(make: Inputs, tokens: int, rope: int) -> Tensor:
    angles = make.normal(tokens, rope // 2, dtype=torch.float32)
    return torch.cat([angles.cos(), angles.sin()], -1)


def _sample(
    make: Inputs, tokens: int, lead: int, normed: bool, rank: int, rope: int, interleaved: bool, fp8: bool = False
) -> Sample:
    pages = cdiv(tokens, 4) + 2
    down, cache = make.normal(tokens, lead + rank + rope), make.normal(pages, 4, rank + rope)
    slots, norms = make.shuffled(4 * pages - 4)[:tokens], (make.normal(lead) if normed else None, make.normal(rank))
    # Padding may or may not reach the spare slot: zeros on both sides make that no difference.
    slots[3::16], down[3::16], cache[-1] = -1, 0, 0
    settings = 1e-6, 1.0 if normed else 1.5, interleaved, *[True] * fp8
    args = down, angles_sample(make, tokens, rope), slots, to_fp8(cache) if fp8 else cache, *norms, *settings
    return Sample(f"{tokens}x{_family(*args)}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    full: list[Any] = [
        (1, 1536, True, 512, 64, True),
        (512, 3072, False, 512, 64, False),
        (64, 1536, True, 512, 64, True, True),
    ]
    small: list[Any] = [(1, 16, True, 32, 8, True), (5, 40, False, 24, 12, False), (5, 16, False, 24, 12, True, True)]
    for sizes in full if make.full_size else small:
        yield _sample(make, *sizes)


def _sizes(down: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor, *args: Any) -> tuple[Any, ...]:
    lead = down.shape[1] - cache.shape[2]
    return len(down), lead, args[0] is not None, len(args[1]), cos_sin.shape[1], args[4], any(args[5:])


def _family(*args: Any) -> str:
    _, lead, normed, rank, rope, interleaved, fp8 = _sizes(*args)
    return f"{lead}+{rank}+{rope}" + " normed" * normed + " interleaved" * interleaved + " fp8" * fp8


def _cost(*args: Any) -> Cost:
    tokens, lead, normed, rank, rope, *_ = _sizes(*args)
    numbers = tokens * (lead * normed + rank + rope)
    return Cost(2 * numbers * args[0].element_size() + args[1].nbytes, 4 * numbers)


@op(
    samples=_samples,
    cost=_cost,
    mutates=("cache",),
    key=lambda down, *args: Key.of(f"{dtype_name(down.dtype)} {_family(down, *args)}", len(down)),
    realize=lambda make, *args: _sample(make, *_sizes(*args)),
    optional=("fp8",),
)
def latent_cache(
    down: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor, q_norm: Tensor | None, kv_norm: Tensor, eps: float,
    gain: float, interleaved: bool, fp8: bool = False,
) -> Tensor:  # fmt: skip
    """Store each token's normed latent, times `gain`, and its rotated key at `slots`. Return its normed query latent.

    down [tokens, lead + rank + rope] has the query's columns, the latent and the key; cos_sin [tokens, rope]; the cache
    [pages, page_size, rank + rope]; q_norm [lead] and kv_norm [rank] are RMSNorm weights. Without q_norm the result
    has no columns. Padding has slot -1. The last page is spare, so an implementation may write padding there.
    `fp8` says that the cache is float8_e4m3fn.
    """
    query, latent, key = down.split([down.shape[1] - cache.shape[2], len(kv_norm), cos_sin.shape[1]], 1)
    rows = torch.cat([normalised(latent, kv_norm, eps) * gain, turned(key, cos_sin, interleaved)], 1)
    cache.view(-1, cache.shape[2]).index_put_((slots,), to_fp8(rows) if fp8 else rows)
    return down.new_empty(down.shape[0], 0) if q_norm is None else normalised(query, q_norm, eps)


@jit()
def _load_normed(x: tl.tensor, weight: tl.tensor, columns: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    own = tl.load(x + columns, mask=columns < WIDTH, other=0.0)
    wide, scale = own.to(tl.float32), tl.load(weight + columns, mask=columns < WIDTH, other=0.0)
    return ((wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)).to(scale.dtype) * scale).to(own.dtype)


@jit()
def _latent_cache(
    down: tl.tensor, cos_sin: tl.tensor, slots: tl.tensor, cache: tl.tensor, q_norm: tl.tensor, kv_norm: tl.tensor,
    out: tl.tensor, eps: tl.tensor, gain: tl.tensor, LEAD: tl.constexpr, RANK: tl.constexpr, ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) + tl.zeros([1, 1], tl.int64)
    source, slot = down + token * (LEAD + RANK + ROPE), tl.load(slots + token).to(tl.int64)
    columns, rest, target = tl.arange(0, BLOCK_L)[None, :], tl.arange(0, BLOCK_R)[None, :], cache + slot * (RANK + ROPE)
    latent = _load_normed(source + LEAD, kv_norm, columns, eps, RANK)
    key = load_turned(source + LEAD + RANK, cos_sin + token * ROPE, slot >= 0, ROPE, BLOCK_R, INTERLEAVED)
    latent = (latent.to(tl.float32) * gain).to(latent.dtype)
    tl.store(target + columns, narrow(latent, cache), mask=(slot >= 0) & (columns < RANK))
    tl.store(target + RANK + rest, narrow(key, cache), mask=(slot >= 0) & (rest < ROPE))
    if q_norm is not None:
        lead = tl.arange(0, BLOCK_Q)[None, :]
        tl.store(out + token * LEAD + lead, _load_normed(source, q_norm, lead, eps, LEAD), mask=lead < LEAD)


@latent_cache.implementation("triton", space=Space(num_warps=(4, 2, 8)))
def _launch(
    down: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor, q_norm: Tensor | None, kv_norm: Tensor, eps: float,
    gain: float, interleaved: bool, config: Config, fp8: bool = False,
) -> Tensor:  # fmt: skip
    lead, rank, rope = down.shape[1] - cache.shape[2], len(kv_norm), cos_sin.shape[1]
    out = down.new_empty(len(down), 0 if q_norm is None else lead)
    cache = as_bytes(cache) if fp8 else cache
    launch(
        _latent_cache, (len(down),), down, cos_sin, slots, cache, q_norm, kv_norm, None if q_norm is None else out,
        eps, gain, LEAD=lead, RANK=rank, ROPE=rope, INTERLEAVED=interleaved, BLOCK_Q=next_power_of_2(lead),
        BLOCK_L=next_power_of_2(rank), BLOCK_R=next_power_of_2(rope), **config,
    )  # fmt: skip
    return out
