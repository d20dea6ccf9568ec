"""The gate on a mixer's output, with the RMS norm that goes before or after it."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target


def _samples(make: Inputs) -> Iterator[Sample]:
    tokens, scale = (64, 128) if make.full_size else (3, 3)
    for kind, groups, size in ("after", 32, 1), ("before", 1, 64), ("silu", 8, 4), ("sigmoid", 16, 2), ("given", 1, 16):
        size, width = size * scale, groups * size * scale
        x, gate = make.normal(tokens, width), make.normal(tokens, width + 16)[:, :width]
        weight = None if kind in ("silu", "sigmoid") else make.normal(size if kind == "after" else width)
        mean_squares = make.normal(tokens, dtype=torch.float32).abs() + 1 if kind == "given" else None
        yield Sample(kind, (x, gate, weight, mean_squares, size, 1e-5, kind == "before", kind == "sigmoid"))


@op(
    samples=_samples,
    cost=lambda x, *_: Cost(3 * x.nbytes, 10 * x.numel()),
    key=lambda x, gate, weight, means, size, *_: Key.of(f"{dtype_name(x.dtype)} {x.shape[1] // size}x{size}", len(x)),
    realize=lambda make, *args: Sample("traced", tuple(_positive(make, each) for each in args)),
)
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, mean_squares: Tensor | None, size: int, eps: float,
    gate_first: bool, sigmoid: bool,
) -> Tensor:  # fmt: skip
    """x [tokens, width] times the SiLU or sigmoid of a gate, whose rows may lie apart.

    With weight [size or width], each group of `size` columns is also scaled to unit root mean square, before the gate
    or after it. mean_squares [tokens] replaces a group's own, where the group reaches into other ranks.
    """
    wide, opened = x.float(), gate.float().sigmoid() if sigmoid else F.silu(gate.float())
    if weight is None:
        return (wide * opened).to(x.dtype)
    groups = (wide * opened if gate_first else wide).unflatten(1, (-1, size))
    means = groups.square().mean(2, keepdim=True) if mean_squares is None else mean_squares[:, None, None]
    normed = (groups * (means + eps).rsqrt() * weight.view(-1, size)).flatten(1)
    return (normed if gate_first else normed * opened).to(x.dtype)


def _positive(make: Inputs, like: Any) -> Any:
    return make.normal(*like.shape, dtype=like.dtype).abs() if isinstance(like, Tensor) else like


@jit("num_groups")
def _gated_rms_norm(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, mean_squares: tl.tensor, out: tl.tensor, num_groups: tl.tensor,
    eps: tl.tensor, GROUPS: tl.constexpr, SIZE: tl.constexpr, WEIGHTED_GROUPS: tl.constexpr, STRIDE: tl.constexpr,
    GATE_FIRST: tl.constexpr, SIGMOID: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_G: tl.constexpr,
) -> None:  # fmt: skip
    groups = (tl.program_id(0) * BLOCK_G + tl.arange(0, BLOCK_G)[:, None]).to(tl.int64)
    columns = tl.arange(0, BLOCK_S)[None, :]
    mask = (groups < num_groups) & (columns < SIZE)
    wide = tl.load(x + groups * SIZE + columns, mask=mask, other=0.0).to(tl.float32)
    raw = tl.load(gate + groups // GROUPS * STRIDE + groups % GROUPS * SIZE + columns, mask, 0.0).to(tl.float32)
    opened = tl.sigmoid(raw) if SIGMOID else raw * tl.sigmoid(raw)
    if GATE_FIRST:
        wide *= opened
    if weight is not None:
        if mean_squares is None:
            means = tl.sum(wide * wide, 1)[:, None] / SIZE
        else:
            means = tl.load(mean_squares + groups // GROUPS, mask=groups < num_groups, other=1.0)
        wide *= tl.rsqrt(means + eps) * tl.load(weight + groups % WEIGHTED_GROUPS * SIZE + columns, mask, 0.0)
    if not GATE_FIRST:
        wide *= opened
    tl.store(out + groups * SIZE + columns, wide.to(out.dtype.element_ty), mask=mask)


def _default(target: Target, *args: Any) -> Config:
    width = next_power_of_2(args[4])
    return {"cells": 1024, "num_warps": min(max(width // 512, 4), 16)}


@gated_rms_norm.implementation(
    "triton", space=Space(cells=(512, 1024, 2048), num_warps=(2, 4, 8, 16)), default=_default
)
def _launch(
    x: Tensor, gate: Tensor, weight: Tensor | None, mean_squares: Tensor | None, size: int, eps: float,
    gate_first: bool, sigmoid: bool, config: Config,
) -> Tensor:  # fmt: skip
    out, groups, block_g = torch.empty_like(x), x.numel() // size, max(config["cells"] // next_power_of_2(size), 1)
    launch(
        _gated_rms_norm, (cdiv(groups, block_g),), x, gate, weight, mean_squares, out, groups, eps,
        GROUPS=x.shape[1] // size, SIZE=size, WEIGHTED_GROUPS=1 if weight is None else len(weight) // size,
        STRIDE=gate.stride(0), GATE_FIRST=gate_first, SIGMOID=sigmoid, BLOCK_S=next_power_of_2(size), BLOCK_G=block_g,
        num_warps=config["num_warps"],
    )  # fmt: skip
    return out
