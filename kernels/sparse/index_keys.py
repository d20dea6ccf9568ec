"""Everything between an indexer's products and its selection: the key's norm, rotary embedding and the cache write."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op


def _sample(make: Inputs, tokens: int, heads: int, dim: int, turned: int, interleaved: bool) -> Sample:
    pages, angles = cdiv(tokens, 4) + 2, make.normal(tokens, turned // 2).float()
    k, slots = make.normal(tokens, dim + heads)[:, :dim], make.shuffled(4 * pages - 4)[:tokens]
    cache, cos_sin = make.normal(pages, 4, dim), torch.cat([angles.cos(), angles.sin()], -1)
    slots[3::16] = -1
    args = make.normal(tokens, heads, dim), k, cos_sin, slots, cache, make.normal(dim), make.normal(dim), 1e-6
    return Sample(f"{tokens}x{_family(*args, interleaved)}", (*args, interleaved))


def _samples(make: Inputs) -> Iterator[Sample]:
    full = [(1, 64, 128, 64, False), (512, 32, 128, 64, True)]
    for sizes in full if make.full_size else [(1, 2, 16, 16, False), (4, 3, 24, 8, True)]:
        yield _sample(make, *sizes)


def _family(q: Tensor, k: Tensor, cos_sin: Tensor, *args: Any) -> str:
    return f"{q.shape[1]}x{q.shape[2]} turned={cos_sin.shape[1]}" + " interleaved" * args[-1]


def _turn(x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    turned, (cos, sin) = cos_sin.shape[1], cos_sin[:, None].chunk(2, -1)
    wide = x[..., :turned].float()
    low, high = (wide[..., ::2], wide[..., 1::2]) if interleaved else wide.chunk(2, -1)
    return torch.cat([(low * cos - high * sin).to(x.dtype), (high * cos + low * sin).to(x.dtype), x[..., turned:]], -1)


@op(
    samples=_samples,
    cost=lambda q, k, cos_sin, *_: Cost(2 * q.nbytes + 2 * k.nbytes + cos_sin.nbytes, 3 * q.numel()),
    mutates=("cache",),
    key=lambda q, *args: Key.of(f"{dtype_name(q.dtype)} {_family(q, *args)}", len(q)),
    realize=lambda make, q, k, cos_sin, *args: _sample(
        make, len(q), q.shape[1], q.shape[2], cos_sin.shape[1], args[-1]
    ),
)
def index_cache(
    q: Tensor, k: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor, weight: Tensor, bias: Tensor, eps: float,
    interleaved: bool,
) -> Tensor:  # fmt: skip
    """Store each key at its slot, after a LayerNorm and rotated, and return the queries rotated.

    q [tokens, heads, dim]; k [tokens, dim], whose rows may lie apart; cos_sin [tokens, turned] in float32, cosines
    first; slots [tokens], -1 for padding; cache [pages, page_size, dim], whose last slot is spare and keeps its value.

    The first `turned` dimensions rotate, paired half with half or, `interleaved`, each with the next. They come out
    half and half either way, which changes no product of a query and a key.
    """
    k = _turn(F.layer_norm(k, weight.shape, weight, bias, eps)[:, None], cos_sin, interleaved)[:, 0]
    rows = cache.view(-1, cache.shape[2])
    rows.index_put_((slots,), k.where(slots[:, None] >= 0, rows[-1]))
    return _turn(q, cos_sin, interleaved)


@jit()
def _index_cache(
    q: tl.tensor, k: tl.tensor, cos_sin: tl.tensor, slots: tl.tensor, cache: tl.tensor, weight: tl.tensor,
    bias: tl.tensor, out: tl.tensor, k_stride: tl.tensor, eps: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
    TURNED: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)
    # Each column is two dimensions that rotate together. Those that stay pair up too, and turn by no angle.
    turns, live = columns < TURNED // 2, columns < DIM // 2
    lows = tl.where(turns, columns, columns + TURNED // 2)
    highs = tl.where(turns, columns + TURNED // 2, columns + DIM // 2)
    from_lows, from_highs = lows, highs
    if INTERLEAVED:
        from_lows, from_highs = tl.where(turns, 2 * columns, lows), tl.where(turns, 2 * columns + 1, highs)
    cos = tl.load(cos_sin + token * TURNED + columns, mask=turns, other=1.0)
    sin = tl.load(cos_sin + token * TURNED + TURNED // 2 + columns, mask=turns, other=0.0)

    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    starts, mask = (token * HEADS + heads) * DIM, (heads < HEADS) & live[None, :]
    low = tl.load(q + starts + from_lows[None, :], mask=mask).to(tl.float32)
    high = tl.load(q + starts + from_highs[None, :], mask=mask).to(tl.float32)
    tl.store(out + starts + lows[None, :], low * cos[None, :] - high * sin[None, :], mask=mask)
    tl.store(out + starts + highs[None, :], high * cos[None, :] + low * sin[None, :], mask=mask)

    slot = tl.load(slots + token).to(tl.int64)
    if (tl.program_id(1) == 0) & (slot >= 0):
        x = tl.load(k + token * k_stride + from_lows, mask=live, other=0.0).to(tl.float32)
        y = tl.load(k + token * k_stride + from_highs, mask=live, other=0.0).to(tl.float32)
        mean = tl.sum(x + y, 0) / DIM
        x, y = tl.where(live, x - mean, 0.0), tl.where(live, y - mean, 0.0)
        unit = tl.rsqrt(tl.sum(x * x + y * y, 0) / DIM + eps)
        x = x * unit * tl.load(weight + from_lows, mask=live) + tl.load(bias + from_lows, mask=live)
        y = y * unit * tl.load(weight + from_highs, mask=live) + tl.load(bias + from_highs, mask=live)
        x, y = x.to(k.dtype.element_ty).to(tl.float32), y.to(k.dtype.element_ty).to(tl.float32)
        tl.store(cache + slot * DIM + lows, x * cos - y * sin, mask=live)
        tl.store(cache + slot * DIM + highs, y * cos + x * sin, mask=live)


@index_cache.implementation("triton", space=Space(BLOCK_H=(32, 16, 64), num_warps=(4, 2, 8)))
def _launch(
    q: Tensor, k: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor, weight: Tensor, bias: Tensor, eps: float,
    interleaved: bool, config: Config,
) -> Tensor:  # fmt: skip
    (tokens, heads, dim), out = q.shape, torch.empty_like(q)
    launch(
        _index_cache, (tokens, cdiv(heads, config["BLOCK_H"])), q, k, cos_sin, slots, cache, weight, bias, out,
        k.stride(0), eps, HEADS=heads, DIM=dim, TURNED=cos_sin.shape[1], INTERLEAVED=interleaved,
        BLOCK_D=next_power_of_2(dim // 2), **config,
    )  # fmt: skip
    return out
