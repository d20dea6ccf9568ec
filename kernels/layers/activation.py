"""Activation functions, with or without a gate. Llama's gated SiLU has its own op, in gated_activation.py.

out = activate(x)
out = activate(gate) * up    # if gated, where gate, up = x.chunk(2, -1)
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


def _sample(make: Inputs, tokens: int, width: int, kind: str, gated: bool) -> Sample:
    x = make.normal(tokens, 2 * width if gated else width) * 2
    return Sample(f"{tokens}x{width} {kind}{' gated' if gated else ''}", (x, kind, gated))


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, 1, 14336, "gelu_tanh", gated=True)
        yield _sample(make, 2048, 1536, "gelu", gated=False)
        return
    for number, kind in enumerate(ACTIVATIONS):
        width = 700 if kind == "gelu_tanh" else 24
        yield _sample(make, 3, width, kind, gated=number % 2 == 0)
    yield Sample("3x24 silu gated limited", (make.normal(3, 48) * 2, "silu", True, 1.5))


def _cost(x: Tensor, kind: str, gated: bool, limit: float = 0.0) -> Cost:
    out_bytes = x.nbytes // 2 if gated else x.nbytes
    return Cost(x.nbytes + out_bytes, 8 * x.numel())


def _key(x: Tensor, kind: str, gated: bool, limit: float = 0.0) -> Key:
    return Key.of(f"{dtype_name(x.dtype)} {x.shape[1]} {kind}{' gated' if gated else ''}", len(x))


@op(samples=_samples, cost=_cost, key=_key, optional=("limit",))
def activation(x: Tensor, kind: str, gated: bool, limit: float = 0.0) -> Tensor:
    """Return ACTIVATIONS[kind] of x [tokens, width], or if `gated`, of each row's first half times its second half.

    A `limit` first clamps the gate half from above, and the other half on both sides.
    """
    if not gated:
        return ACTIVATIONS[kind](x)
    gate, up = x.chunk(2, dim=-1)
    if limit:
        gate = gate.clamp(max=limit)
        up = up.clamp(-limit, limit)
    return ACTIVATIONS[kind](gate).mul_(up)


@jit()
def tanh(x: tl.tensor) -> tl.tensor:
    """Return the hyperbolic tangent of a float32 tile."""
    return 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0)


@jit()
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Return ACTIVATIONS[KIND] of a float32 tile."""
    if KIND == "silu":
        y = x / (1.0 + tl.exp(-x))
    elif KIND == "gelu":
        y = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 * z)
        y = x / (1.0 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    else:
        y = tl.where(x < 0, 0.0, x)
        if KIND == "relu2":
            y = y * y
    return y


@jit()
def limited(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return `gate` clamped from above and `up` on both sides. It compares and selects, so that a NaN stays NaN."""
    clamped_gate = tl.where(gate > limit, limit, gate)
    clamped_up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return clamped_gate, clamped_up


@jit("count")
def _activation(
    x: tl.tensor, out: tl.tensor, count: tl.tensor,
    KIND: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program writes BLOCK elements of the flattened output [count, WIDTH]."""
    out_offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tokens = out_offsets // WIDTH
    mask = tokens < count
    pointers = x + out_offsets
    if GATED:  # an input row is twice as wide
        pointers += tokens * WIDTH
    values = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    if GATED:
        up = tl.load(pointers + WIDTH, mask=mask, other=0.0)
        if LIMIT > 0:
            values, up = limited(values, up.to(tl.float32), LIMIT)
    result = activate(values, KIND).to(out.dtype.element_ty)
    if GATED:
        result *= up.to(result.dtype)
    tl.store(out + out_offsets, result, mask=mask)


@activation.implementation("triton", space=Space(BLOCK=(1024, 2048, 4096), num_warps=(4, 8)))
def _launch(x: Tensor, kind: str, gated: bool, config: Config, limit: float = 0.0) -> Tensor:
    width = x.shape[1] // 2 if gated else x.shape[1]
    out = x.new_empty(len(x), width)
    grid = (cdiv(out.numel(), config["BLOCK"]),)
    launch(_activation, grid, x, out, len(x), KIND=kind, GATED=gated, LIMIT=limit, WIDTH=width, **config)
    return out
