"""A QK-norm across heads, as in MiniMax-M2 and OLMo 2: one RMSNorm of all of a token's queries, and one of its keys.

    q, k, v = split(qkv)
    q[:] = q * (q.square().mean(-1, keepdim=True) + eps).rsqrt() * q_weight, and likewise k

Where ranks split the heads, each finds its term of the two means with `qk_mean_squares`, and the ranks add them up.
The usual QK-norm, of each head on its own, is a part of `rotary_cache`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.runtime.language import jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target

_SPACE = Space(num_warps=(2, 4, 8, 16))


def _sample_shapes(make: Inputs) -> list[tuple[int, int, int]]:
    """Return the tokens, and the widths of the queries and of the keys, of each sample."""
    return [(1, 6144, 1024), (512, 1536, 256)] if make.full_size else [(1, 64, 32), (7, 72, 24)]


def _mean_samples(make: Inputs) -> Iterator[Sample]:
    for tokens, q_width, k_width in _sample_shapes(make):
        qkv = make.normal(tokens, q_width + 2 * k_width)
        yield Sample(f"{tokens}x{q_width}+{k_width}", (qkv, q_width, k_width, 4))


def _norm_samples(make: Inputs) -> Iterator[Sample]:
    """Yield a call that finds its own means, and one that is given them and has float32 weights."""
    for tokens, q_width, k_width in _sample_shapes(make):
        qkv = make.normal(tokens, q_width + 2 * k_width)
        weight_dtype = make.dtype if tokens == 1 else torch.float32
        weights = [make.normal(width, dtype=weight_dtype) for width in (q_width, k_width)]
        mean_squares = None if tokens == 1 else make.normal(tokens, 2).float().abs() + 0.5
        yield Sample(f"{tokens}x{q_width}+{k_width}", (qkv, *weights, mean_squares, 1e-6))


def _realize_norm(
    make: Inputs, qkv: Tensor, q_weight: Tensor, k_weight: Tensor, mean_squares: Tensor | None, eps: float
) -> Sample:
    weights = [make.normal(len(weight), dtype=weight.dtype) for weight in (q_weight, k_weight)]
    means = None if mean_squares is None else make.normal(len(qkv), 2).float().abs() + 0.5
    return Sample(f"{len(qkv)}x{len(q_weight)}+{len(k_weight)}", (make.normal(*qkv.shape), *weights, means, eps))


def _key(qkv: Tensor, q_width: int, k_width: int, suffix: str = "") -> Key:
    return Key.of(f"{dtype_name(qkv.dtype)} {q_width}+{k_width}{suffix}", len(qkv))


def _cost(qkv: Tensor, width: int, passes: int) -> Cost:
    return Cost(passes * len(qkv) * width * qkv.element_size(), 2 * passes * len(qkv) * width)


@op(
    samples=_mean_samples,
    cost=lambda qkv, q_width, k_width, _: _cost(qkv, q_width + k_width, 1),
    key=lambda qkv, q_width, k_width, _: _key(qkv, q_width, k_width),
)
def qk_mean_squares(qkv: Tensor, q_width: int, k_width: int, num_ranks: int) -> Tensor:
    """Return [tokens, 2] in float32: the mean squares of each token's queries and of its keys, over `num_ranks`.

    qkv [tokens, columns] begins with the queries, and the keys follow. The sum of all ranks' results is the mean over
    all heads, also where several ranks hold the same KV head.
    """
    parts = qkv[:, : q_width + k_width].float().split([q_width, k_width], 1)
    return torch.stack([part.square().mean(1) for part in parts], 1) / num_ranks


@op(
    samples=_norm_samples,
    cost=lambda qkv, q_weight, k_weight, *_: _cost(qkv, len(q_weight) + len(k_weight), 2),
    mutates=("qkv",),
    key=lambda qkv, q, k, means, _: _key(qkv, len(q), len(k), "" if means is None else " split"),
    realize=_realize_norm,
)
def qk_rms_norm(qkv: Tensor, q_weight: Tensor, k_weight: Tensor, mean_squares: Tensor | None, eps: float) -> None:
    """Normalise the queries and the keys in qkv [tokens, columns], in place. They are as wide as their weights.

    mean_squares [tokens, 2] in float32 replaces the means of these columns, if other ranks hold further heads.
    """
    q_width = q_weight.shape[0]
    if mean_squares is None:
        mean_squares = qk_mean_squares.reference(qkv, q_width, k_weight.shape[0], 1)
    inverse_rms = (mean_squares + eps).rsqrt()
    for index, (start, weight) in enumerate([(0, q_weight), (q_width, k_weight)]):
        part = qkv[:, start : start + weight.shape[0]]
        unit = part.float() * inverse_rms[:, index, None]
        part.copy_(unit.to(weight.dtype) * weight)


@jit()
def _load_part(row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Return one token's queries or keys in float32, with zeros after them."""
    columns = tl.arange(0, BLOCK)
    return tl.load(row + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)


@jit()
def _qk_mean_squares(
    qkv: tl.tensor, out: tl.tensor, ROW_WIDTH: tl.constexpr, Q_WIDTH: tl.constexpr, K_WIDTH: tl.constexpr,
    RANKS: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program handles one token."""
    token = tl.program_id(0).to(tl.int64)
    q = _load_part(qkv + token * ROW_WIDTH, Q_WIDTH, BLOCK_Q)
    k = _load_part(qkv + token * ROW_WIDTH + Q_WIDTH, K_WIDTH, BLOCK_K)
    tl.store(out + 2 * token, tl.sum(q * q, 0) / (Q_WIDTH * RANKS))
    tl.store(out + 2 * token + 1, tl.sum(k * k, 0) / (K_WIDTH * RANKS))


@jit()
def _normalise_part(
    row: tl.tensor, weight: tl.tensor, mean_squares: tl.tensor, index: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Normalise one token's queries or keys in place, by entry `index` of `mean_squares` if that is given."""
    columns = tl.arange(0, BLOCK)
    scale = tl.load(weight + columns, mask=columns < WIDTH)
    values = _load_part(row, WIDTH, BLOCK)
    mean_square = tl.sum(values * values, 0) / WIDTH if mean_squares is None else tl.load(mean_squares + index)
    unit = values * tl.rsqrt(mean_square + eps)
    tl.store(row + columns, (unit.to(scale.dtype) * scale).to(row.dtype.element_ty), mask=columns < WIDTH)


@jit()
def _qk_rms_norm(
    qkv: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, mean_squares: tl.tensor, eps: tl.tensor,
    ROW_WIDTH: tl.constexpr, Q_WIDTH: tl.constexpr, K_WIDTH: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program handles the queries of one token, and another its keys."""
    token = tl.program_id(0).to(tl.int64)
    row = qkv + token * ROW_WIDTH
    if tl.program_id(1) == 0:
        _normalise_part(row, q_weight, mean_squares, 2 * token, eps, Q_WIDTH, BLOCK_Q)
    else:
        _normalise_part(row + Q_WIDTH, k_weight, mean_squares, 2 * token + 1, eps, K_WIDTH, BLOCK_K)


def _default(target: Target, qkv: Tensor, *_: Any) -> Config:
    return {"num_warps": 8 if qkv.shape[1] > 4096 else 4}


def _widths(qkv: Tensor, q_width: int, k_width: int) -> dict[str, int]:
    """Return the constants that both kernels take."""
    blocks = {"BLOCK_Q": next_power_of_2(q_width), "BLOCK_K": next_power_of_2(k_width)}
    return {"ROW_WIDTH": qkv.shape[1], "Q_WIDTH": q_width, "K_WIDTH": k_width} | blocks


@qk_mean_squares.implementation("triton", space=_SPACE, default=_default)
def _launch_means(qkv: Tensor, q_width: int, k_width: int, num_ranks: int, config: Config) -> Tensor:
    out = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
    launch(_qk_mean_squares, (len(qkv),), qkv, out, RANKS=num_ranks, **_widths(qkv, q_width, k_width), **config)
    return out


@qk_rms_norm.implementation("triton", space=_SPACE, default=_default)
def _launch_norm(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, mean_squares: Tensor | None, eps: float, config: Config
) -> None:
    widths = _widths(qkv, len(q_weight), len(k_weight))
    launch(_qk_rms_norm, (len(qkv), 2), qkv, q_weight, k_weight, mean_squares, eps, **widths, **config)
