"""Everything between the QKV product and attention, as one op: QK-norm, rotary embedding and the KV cache write.

    q, k, v = split_heads(qkv)
    q = rotate(rms_norm(q, q_norm), cos_sin)
    k_cache[slots] = rotate(rms_norm(k, k_norm), cos_sin)
    v_cache[slots] = v

`rotate` turns each pair of dimensions (x, y) into (x * cos - y * sin, y * cos + x * sin).
"""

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


def rotary_family(
    qkv_width: int, cos_sin: Tensor | None, k_cache: Tensor, normed: bool, interleaved: bool, fp8: bool
) -> str:
    """Return a key family without its dtype, such as "32/8x128 normed"."""
    heads, kv_heads, dim, rotary_dim = head_sizes(qkv_width, cos_sin, k_cache)
    family = f"{heads}/{kv_heads}x{dim}"
    if rotary_dim != dim:
        family += f" turned={rotary_dim}"
    if normed:
        family += " normed"
    if interleaved:
        family += " interleaved"
    if fp8:
        family += " fp8"
    return family


def _family(
    qkv: Tensor, cos_sin: Tensor | None, slots: Tensor, k_cache: Tensor, v_cache: Tensor,
    q_norm: Tensor | None, k_norm: Tensor | None, eps: float, interleaved: bool = False, fp8: bool = False,
    v_norm: Tensor | None = None,
) -> str:  # fmt: skip
    family = rotary_family(qkv.shape[1], cos_sin, k_cache, q_norm is not None, interleaved, fp8)
    return family if v_norm is None else f"{family} v_norm"


def head_sizes(qkv_width: int, cos_sin: Tensor | None, k_cache: Tensor) -> tuple[int, int, int, int]:
    """Return the number of query heads and of KV heads, a head's size, and how many of its dimensions rotate."""
    kv_heads, dim = k_cache.shape[2:]
    heads = qkv_width // dim - 2 * kv_heads
    rotary_dim = 0 if cos_sin is None else cos_sin.shape[1]
    return heads, kv_heads, dim, rotary_dim


def rotary_sample(
    make: Inputs, tokens: int, heads: int, kv_heads: int, dim: int, rotary_dim: int,
    norm_dtype: torch.dtype | None = None, interleaved: bool = False, fp8: bool = False, v_norm: bool = False,
) -> Sample:  # fmt: skip
    """Return a call with pages of 4, in which every 16th token is padding. With a `norm_dtype` it has QK-norm."""
    num_pages = cdiv(tokens, 4) + 2
    qkv = make.normal(tokens, (heads + 2 * kv_heads) * dim)
    angles = make.normal(tokens, rotary_dim // 2).float()
    cos_sin = torch.cat([angles.cos(), angles.sin()], -1) if rotary_dim else None
    slots = make.shuffled(4 * num_pages - 4)[:tokens]
    k_cache = make.normal(num_pages, 4, kv_heads, dim)
    v_cache = make.normal(num_pages, 4, kv_heads, dim)
    q_norm = make.normal(dim, dtype=norm_dtype) if norm_dtype else None
    k_norm = make.normal(dim, dtype=norm_dtype) if norm_dtype else None

    # An implementation may or may not write padding to the spare page. With zeros in both, the result is the same.
    slots[3::16] = -1
    qkv[3::16] = 0
    k_cache[-1] = 0
    v_cache[-1] = 0

    optional: list[Any] = [True] if interleaved else []
    if fp8:
        k_cache = to_fp8(k_cache)
        v_cache = to_fp8(v_cache)
        optional = [interleaved, True]
    if v_norm:
        optional = [interleaved, fp8, make.normal(dim, dtype=norm_dtype)]
    args: tuple[Any, ...] = (qkv, cos_sin, slots, k_cache, v_cache, q_norm, k_norm, 1e-6, *optional)
    return Sample(f"{tokens}x{_family(*args)}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    """Yield calls with whole, partial and no rotation, with and without QK-norm, interleaved, and with an FP8 cache."""
    if make.full_size:
        yield rotary_sample(make, 1, 32, 8, 128, rotary_dim=128)
        yield rotary_sample(make, 512, 16, 8, 128, rotary_dim=128, norm_dtype=make.dtype)
        yield rotary_sample(make, 64, 9, 3, 64, rotary_dim=64)
        yield rotary_sample(make, 64, 24, 8, 128, rotary_dim=96)
        yield rotary_sample(make, 64, 12, 12, 64, rotary_dim=0)
        yield rotary_sample(make, 64, 32, 2, 128, rotary_dim=64, norm_dtype=torch.float32, interleaved=True)
        yield rotary_sample(make, 64, 32, 8, 128, rotary_dim=128, fp8=True)
        yield rotary_sample(make, 64, 16, 2, 512, rotary_dim=512, norm_dtype=torch.float32, v_norm=True)
    else:
        yield rotary_sample(make, 1, 4, 2, 16, rotary_dim=16)
        yield rotary_sample(make, 7, 9, 3, 24, rotary_dim=24, norm_dtype=make.dtype)
        yield rotary_sample(make, 5, 2, 2, 16, rotary_dim=0)
        yield rotary_sample(make, 5, 2, 1, 24, rotary_dim=8)
        yield rotary_sample(make, 5, 2, 1, 16, rotary_dim=12, norm_dtype=torch.float32, interleaved=True)
        yield rotary_sample(make, 7, 4, 2, 24, rotary_dim=16, norm_dtype=make.dtype, fp8=True)
        yield rotary_sample(make, 5, 4, 2, 24, rotary_dim=24, norm_dtype=torch.float32, v_norm=True)


def _realize(
    make: Inputs, qkv: Tensor, cos_sin: Tensor | None, slots: Tensor, k_cache: Tensor, v_cache: Tensor,
    q_norm: Tensor | None, k_norm: Tensor | None, eps: float, interleaved: bool = False, fp8: bool = False,
    v_norm: Tensor | None = None,
) -> Sample:  # fmt: skip
    norm_dtype = None if q_norm is None else q_norm.dtype
    sizes = head_sizes(qkv.shape[1], cos_sin, k_cache)
    return rotary_sample(make, len(qkv), *sizes, norm_dtype, interleaved, fp8, v_norm is not None)


def _cost(qkv: Tensor, cos_sin: Tensor | None, *_: Any) -> Cost:
    angle_bytes = 0 if cos_sin is None else cos_sin.nbytes
    return Cost(2 * qkv.nbytes + angle_bytes, 3 * qkv.numel())


@op(
    samples=_samples,
    cost=_cost,
    mutates=("k_cache", "v_cache"),
    key=lambda qkv, *args: Key.of(f"{dtype_name(qkv.dtype)} {_family(qkv, *args)}", len(qkv)),
    realize=_realize,
    optional=("interleaved", "fp8", "v_norm"),
)
def rotary_cache(
    qkv: Tensor, cos_sin: Tensor | None, slots: Tensor, k_cache: Tensor, v_cache: Tensor,
    q_norm: Tensor | None, k_norm: Tensor | None, eps: float, interleaved: bool = False, fp8: bool = False,
    v_norm: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Rotate the queries and keys, store keys and values at `slots`, and return the queries [tokens, heads, dim].

    qkv: [tokens, (heads + 2 * kv_heads) * dim]
    cos_sin: [tokens, rotary_dim] in float32, cosines first. Only a head's first `rotary_dim` dimensions rotate.
    slots: [tokens]; -1 for padding. The last page is spare, so an implementation may write padding there or nowhere.
    k_cache, v_cache: [pages, page_size, kv_heads, dim]
    q_norm, k_norm: [dim]; the weights of an RMSNorm that comes before the rotation
    interleaved: a dimension pairs with its neighbour, and not with the one `rotary_dim / 2` further on
    fp8: the caches are float8_e4m3fn
    v_norm: [dim]; the weight of an RMSNorm of the values. It needs `q_norm`, and has its dtype
    """
    kv_heads, dim = k_cache.shape[2:]
    all_heads = qkv.unflatten(1, (-1, dim))
    qk = all_heads[:, :-kv_heads]
    v = all_heads[:, -kv_heads:]
    if q_norm is not None and k_norm is not None:
        q = normalised(qk[:, :-kv_heads], q_norm, eps)
        k = normalised(qk[:, -kv_heads:], k_norm, eps)
        qk = torch.cat([q, k], 1)
    if v_norm is not None:
        v = normalised(v, v_norm, eps)

    if cos_sin is not None:
        rotary_dim = cos_sin.shape[1]
        cos, sin = cos_sin[:, None].chunk(2, -1)
        rotating = (qk if rotary_dim == dim else qk[..., :rotary_dim]).float()
        if interleaved:
            x = rotating[..., ::2]
            y = rotating[..., 1::2]
        else:
            x, y = rotating.chunk(2, -1)
        pair = [(x * cos).addcmul_(y, sin, value=-1), (y * cos).addcmul_(x, sin)]
        rotated = torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)
        rotated = rotated.to(qkv.dtype)
        qk = rotated if rotary_dim == dim else torch.cat([rotated, qk[..., rotary_dim:]], -1)

    k = qk[:, -kv_heads:]
    k_cache.view(-1, kv_heads, dim).index_put_((slots,), to_fp8(k) if fp8 else k)
    v_cache.view(-1, kv_heads, dim).index_put_((slots,), to_fp8(v) if fp8 else v)
    return qk[:, :-kv_heads].clone(memory_format=torch.contiguous_format)


@jit("num_tokens")
def _rotary_cache(
    qkv: tl.tensor, cos_sin: tl.tensor, slots: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor,
    q_norm: tl.tensor, k_norm: tl.tensor, v_norm: tl.tensor, q_out: tl.tensor, num_tokens: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program handles BLOCK consecutive heads of `qkv`, whichever tokens they belong to and whether q, k or v.

    A row of its tiles is one head of one token. A column is a pair of dimensions (x, y) that rotate together.
    """
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    tokens = rows // (HEADS + 2 * KV_HEADS)
    heads = rows % (HEADS + 2 * KV_HEADS)
    pairs = tl.arange(0, BLOCK_D)[None, :]
    is_token = tokens < num_tokens
    is_pair = pairs < DIM // 2
    mask = is_token & is_pair
    is_query = heads < HEADS
    is_value = heads >= HEADS + KV_HEADS

    x_dims, y_dims = pair_dims(pairs, DIM, ROTARY_DIM, INTERLEAVED)
    source = qkv + rows.to(tl.int64) * DIM
    x_in = tl.load(source + x_dims, mask=mask, other=0.0)
    y_in = tl.load(source + y_dims, mask=mask, other=0.0)
    slot = tl.load(slots + tokens, mask=is_token, other=-1).to(tl.int64)

    x = x_in.to(tl.float32)
    y = y_in.to(tl.float32)
    if q_norm is not None:  # the result is rounded to the model's dtype, as in the reference
        inverse_rms = tl.rsqrt(tl.sum(x * x + y * y, 1) / DIM + eps)[:, None]
        if v_norm is not None:  # only the values are stored from `x_in` and `y_in`
            x_weight = tl.load(v_norm + x_dims, mask=is_pair)
            y_weight = tl.load(v_norm + y_dims, mask=is_pair)
            x_in = ((x * inverse_rms).to(x_weight.dtype) * x_weight).to(x_in.dtype)
            y_in = ((y * inverse_rms).to(y_weight.dtype) * y_weight).to(y_in.dtype)
        x = _times_norm_weight(x * inverse_rms, q_norm, k_norm, is_query, x_dims, is_pair).to(x_in.dtype).to(tl.float32)
        y = _times_norm_weight(y * inverse_rms, q_norm, k_norm, is_query, y_dims, is_pair).to(x_in.dtype).to(tl.float32)
    if cos_sin is not None:
        rotates = is_token & (pairs < ROTARY_DIM // 2) & ~is_value
        token_angles = cos_sin + tokens * ROTARY_DIM
        cos = tl.load(token_angles + pairs, mask=rotates, other=1.0)
        sin = tl.load(token_angles + ROTARY_DIM // 2 + pairs, mask=rotates, other=0.0)
        rotated_x = x * cos - y * sin
        y = y * cos + x * sin
        x = rotated_x
    x_out = x.to(x_in.dtype)
    y_out = y.to(x_in.dtype)

    q_target = q_out + (tokens.to(tl.int64) * HEADS + heads) * DIM
    tl.store(q_target + x_dims, x_out, mask=mask & is_query)
    tl.store(q_target + y_dims, y_out, mask=mask & is_query)

    is_cached = mask & (slot >= 0)
    k_target = k_cache + (slot * KV_HEADS + heads - HEADS) * DIM
    k_mask = is_cached & ~is_query & ~is_value
    tl.store(k_target + x_dims, narrow(x_out, k_cache), mask=k_mask)
    tl.store(k_target + y_dims, narrow(y_out, k_cache), mask=k_mask)

    v_target = v_cache + (slot * KV_HEADS + heads - HEADS - KV_HEADS) * DIM
    tl.store(v_target + x_dims, narrow(x_in, v_cache), mask=is_cached & is_value)
    tl.store(v_target + y_dims, narrow(y_in, v_cache), mask=is_cached & is_value)


@jit()
def pair_dims(pairs: tl.tensor, DIM: tl.constexpr, ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr) -> Any:
    """Return the two dimensions of a head that each of these pairs is made of."""
    # The dimensions that do not rotate are paired too, and get an angle of zero.
    if INTERLEAVED:
        x_dims = 2 * pairs
        y_dims = 2 * pairs + 1
    elif ROTARY_DIM % DIM == 0:  # all of them rotate, or none
        x_dims = pairs
        y_dims = pairs + DIM // 2
    else:
        x_dims = tl.where(pairs < ROTARY_DIM // 2, pairs, pairs + ROTARY_DIM // 2)
        y_dims = tl.where(pairs < ROTARY_DIM // 2, pairs + ROTARY_DIM // 2, pairs + DIM // 2)
    return x_dims, y_dims


@jit()
def _times_norm_weight(
    unit: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, is_query: tl.tensor, dims: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Return normalised heads, rounded to the weight's dtype, times the queries' or the keys' RMSNorm weight."""
    weight = tl.where(is_query, tl.load(q_norm + dims, mask=mask), tl.load(k_norm + dims, mask=mask))
    return unit.to(weight.dtype) * weight


def _default(target: Target, qkv: Tensor, cos_sin: Tensor | None, slots: Tensor, k_cache: Tensor, *_: Any) -> Config:
    return {"BLOCK": max(2048 // next_power_of_2(k_cache.shape[3]), 1), "num_warps": 4}


@rotary_cache.implementation("triton", space=Space(BLOCK=(8, 16, 32, 64), num_warps=(2, 4, 8)), default=_default)
def launch_rotary_cache(
    qkv: Tensor, cos_sin: Tensor | None, slots: Tensor, k_cache: Tensor, v_cache: Tensor,
    q_norm: Tensor | None, k_norm: Tensor | None, eps: float, config: Config,
    interleaved: bool = False, fp8: bool = False, v_norm: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Launch a program for every BLOCK heads in `qkv`."""
    tokens = len(qkv)
    heads, kv_heads, dim, rotary_dim = head_sizes(qkv.shape[1], cos_sin, k_cache)
    q = qkv.new_empty(tokens, heads, dim)
    if fp8:
        k_cache = as_bytes(k_cache)
        v_cache = as_bytes(v_cache)
    grid = (cdiv(qkv.numel() // dim, config["BLOCK"]),)
    launch(
        _rotary_cache, grid, qkv, cos_sin, slots, k_cache, v_cache, q_norm, k_norm, v_norm, q, tokens, eps,
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, ROTARY_DIM=rotary_dim, INTERLEAVED=interleaved,
        BLOCK_D=next_power_of_2(dim // 2), **config,
    )  # fmt: skip
    return q
