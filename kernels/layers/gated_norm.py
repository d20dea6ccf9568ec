"""The gate on the output of a recurrent or attention layer, with the grouped RMSNorm that goes before or after it.

out = rms_norm(x) * silu(gate)
out = rms_norm(x * silu(gate))    # with gate_first
"""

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
    """Yield the gate after and before the norm, each kind of gate alone, and a norm with given mean squares."""
    tokens = 64 if make.full_size else 3
    size_unit = 128 if make.full_size else 3
    cases = [("after", 32, 1), ("before", 1, 64), ("silu", 8, 4), ("sigmoid", 16, 2), ("given", 1, 16)]
    for kind, num_groups, units in cases:
        size = units * size_unit
        width = num_groups * size
        x = make.normal(tokens, width)
        gate = make.normal(tokens, width + 16)[:, :width]
        weight = None
        if kind not in ("silu", "sigmoid"):
            weight = make.normal(size if kind == "after" else width)
        mean_squares = make.normal(tokens, dtype=torch.float32).abs() + 1 if kind == "given" else None
        yield Sample(kind, (x, gate, weight, mean_squares, size, 1e-5, kind == "before", kind == "sigmoid"))


def _positive_like(make: Inputs, arg: Any) -> Any:
    """Return positive random values in a tensor's shape, as mean squares must be. Return any other argument as is."""
    return make.normal(*arg.shape, dtype=arg.dtype).abs() if isinstance(arg, Tensor) else arg


@op(
    samples=_samples,
    cost=lambda x, *_: Cost(3 * x.nbytes, 10 * x.numel()),
    key=lambda x, gate, weight, means, size, *_: Key.of(f"{dtype_name(x.dtype)} {x.shape[1] // size}x{size}", len(x)),
    realize=lambda make, *args: Sample("traced", tuple(_positive_like(make, arg) for arg in args)),
)
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, mean_squares: Tensor | None, size: int, eps: float,
    gate_first: bool, sigmoid: bool,
) -> Tensor:  # fmt: skip
    """Return x [tokens, width] times the SiLU or the sigmoid of gate [tokens, width], whose rows may be strided.

    With weight [size or width], each group of `size` columns also gets an RMSNorm: after the gate if `gate_first`, and
    otherwise before it. mean_squares [tokens] replaces a group's own, for a group that is split between ranks.
    """
    values = x.float()
    gate_values = gate.float().sigmoid() if sigmoid else F.silu(gate.float())
    if weight is None:
        return (values * gate_values).to(x.dtype)

    if gate_first:
        values = values * gate_values
    groups = values.unflatten(1, (-1, size))
    means = groups.square().mean(2, keepdim=True) if mean_squares is None else mean_squares[:, None, None]
    values = (groups * (means + eps).rsqrt() * weight.view(-1, size)).flatten(1)
    if not gate_first:
        values = values * gate_values
    return values.to(x.dtype)


@jit("num_groups")
def _gated_rms_norm(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, mean_squares: tl.tensor, out: tl.tensor, num_groups: tl.tensor,
    eps: tl.tensor, GROUPS: tl.constexpr, SIZE: tl.constexpr, WEIGHTED_GROUPS: tl.constexpr, STRIDE: tl.constexpr,
    GATE_FIRST: tl.constexpr, SIGMOID: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_G: tl.constexpr,
) -> None:  # fmt: skip
    """One program gates and normalises BLOCK_G groups, which are numbered through all tokens, GROUPS to a token.

    The weight covers WEIGHTED_GROUPS groups and then repeats. STRIDE is the gate's, from one token to the next.
    """
    groups = (tl.program_id(0) * BLOCK_G + tl.arange(0, BLOCK_G)[:, None]).to(tl.int64)
    columns = tl.arange(0, BLOCK_S)[None, :]
    mask = (groups < num_groups) & (columns < SIZE)
    values = tl.load(x + groups * SIZE + columns, mask=mask, other=0.0).to(tl.float32)
    tokens = groups // GROUPS
    gate_pointers = gate + tokens * STRIDE + groups % GROUPS * SIZE + columns
    gate_logits = tl.load(gate_pointers, mask=mask, other=0.0).to(tl.float32)
    gate_values = tl.sigmoid(gate_logits) if SIGMOID else gate_logits * tl.sigmoid(gate_logits)

    if GATE_FIRST:
        values *= gate_values
    if weight is not None:
        if mean_squares is None:
            means = tl.sum(values * values, 1)[:, None] / SIZE
        else:
            means = tl.load(mean_squares + tokens, mask=groups < num_groups, other=1.0)
        inverse_rms = tl.rsqrt(means + eps)
        scale = tl.load(weight + groups % WEIGHTED_GROUPS * SIZE + columns, mask=mask, other=0.0)
        values *= inverse_rms * scale
    if not GATE_FIRST:
        values *= gate_values
    tl.store(out + groups * SIZE + columns, values.to(out.dtype.element_ty), mask=mask)


def _default(
    target: Target, x: Tensor, gate: Tensor, weight: Tensor | None, mean_squares: Tensor | None, size: int, *_: Any
) -> Config:
    return {"cells": 1024, "num_warps": min(max(next_power_of_2(size) // 512, 4), 16)}


# `cells` is the number of elements that one program takes.
_SPACE = Space(cells=(512, 1024, 2048), num_warps=(2, 4, 8, 16))


@gated_rms_norm.implementation("triton", space=_SPACE, default=_default)
def _launch(
    x: Tensor, gate: Tensor, weight: Tensor | None, mean_squares: Tensor | None, size: int, eps: float,
    gate_first: bool, sigmoid: bool, config: Config,
) -> Tensor:  # fmt: skip
    """Launch the kernel with as many whole groups to a program as fit in `cells`."""
    out = torch.empty_like(x)
    num_groups = x.numel() // size
    weighted_groups = 1 if weight is None else len(weight) // size
    block_s = next_power_of_2(size)
    block_g = max(config["cells"] // block_s, 1)
    launch(
        _gated_rms_norm, (cdiv(num_groups, block_g),), x, gate, weight, mean_squares, out, num_groups, eps,
        GROUPS=x.shape[1] // size, SIZE=size, WEIGHTED_GROUPS=weighted_groups, STRIDE=gate.stride(0),
        GATE_FIRST=gate_first, SIGMOID=sigmoid, BLOCK_S=block_s, BLOCK_G=block_g, num_warps=config["num_warps"],
    )  # fmt: skip
    return out
