"""Attention temperature tuning, as in Llama 4 and Ministral 3: queries grow with the logarithm of their position.

    q *= 1 + strength * log(1 + (position + offset) // period)

A softmax over more keys is flatter, and larger queries sharpen it again.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op


def _sample(make: Inputs, tokens: int, heads: int, head_dim: int, period: int, offset: int) -> Sample:
    positions = make.below(5 * period, tokens)
    args = make.normal(tokens, heads, head_dim), positions, period, 0.1, offset
    return Sample(f"{tokens}x{heads}x{head_dim} period={period}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, 1, 40, 128, period=8192, offset=1)
        yield _sample(make, 2048, 32, 128, period=16384, offset=0)
    else:
        yield _sample(make, 1, 2, 16, period=8, offset=0)
        yield _sample(make, 19, 3, 24, period=2, offset=1)


def _realize(make: Inputs, q: Tensor, positions: Tensor, period: int, strength: float, offset: int) -> Sample:
    tokens, heads, head_dim = q.shape
    return _sample(make, tokens, heads, head_dim, period, offset)


def _key(q: Tensor, *_: Any) -> Key:
    return Key.of(f"{dtype_name(q.dtype)} {q.shape[1]}x{q.shape[2]}", len(q))


@op(samples=_samples, cost=lambda q, *_: Cost(2 * q.nbytes, q.numel()), key=_key, realize=_realize)
def scale_queries(q: Tensor, positions: Tensor, period: int, strength: float, offset: int) -> Tensor:
    """Return q [tokens, heads, head_dim], with each token's heads scaled by its entry of positions [tokens]."""
    periods = (positions + offset).div(period, rounding_mode="floor").float()
    factors = torch.log1p(periods) * strength + 1
    return (q * factors[:, None, None]).to(q.dtype)


@jit("period", "offset")
def _scale_queries(
    q: tl.tensor, positions: tl.tensor, out: tl.tensor, period: tl.tensor, strength: tl.tensor,
    offset: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program scales BLOCK values of one token. The grid is (tokens, blocks)."""
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = token.to(tl.int64) * WIDTH + columns
    values = tl.load(q + offsets, mask=columns < WIDTH, other=0.0)
    periods = (tl.load(positions + token) + offset) // period
    factor = tl.log(periods.to(tl.float32) + 1.0) * strength + 1.0
    tl.store(out + offsets, (values.to(tl.float32) * factor).to(values.dtype), mask=columns < WIDTH)


@scale_queries.implementation("triton", space=Space(BLOCK=(1024, 2048, 4096), num_warps=(4, 8)))
def _launch(q: Tensor, positions: Tensor, period: int, strength: float, offset: int, config: Config) -> Tensor:
    tokens, heads, head_dim = q.shape
    out = torch.empty_like(q)
    grid = (tokens, cdiv(heads * head_dim, config["BLOCK"]))
    launch(_scale_queries, grid, q, positions, out, period, strength, offset, WIDTH=heads * head_dim, **config)
    return out
