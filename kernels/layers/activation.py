"""Activations other than Llama's, with or without a gate."""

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


def _samples(make: Inputs) -> Iterator[Sample]:
    small = [(3, 700 if i == 2 else 24, kind, i % 2 == 0) for i, kind in enumerate(ACTIVATIONS)]
    for tokens, width, kind, gated in (
        [(1, 14336, "gelu_tanh", True), (2048, 1536, "gelu", False)] if make.full_size else small
    ):
        yield Sample(
            f"{tokens}x{width} {kind}{' gated' * gated}", (make.normal(tokens, width << gated) * 2, kind, gated)
        )
    if not make.full_size:
        yield Sample("3x24 silu gated limited", (make.normal(3, 48) * 2, "silu", True, 1.5))


@op(
    samples=_samples,
    cost=lambda x, kind, gated, *_: Cost(x.nbytes + (x.nbytes >> gated), 8 * x.numel()),
    key=lambda x, kind, gated, *_: Key.of(f"{dtype_name(x.dtype)} {x.shape[1]} {kind}{' gated' * gated}", len(x)),
    optional=("limit",),
)
def activation(x: Tensor, kind: str, gated: bool, limit: float = 0.0) -> Tensor:
    """ACTIVATIONS[kind] of x [tokens, width]; or, if `gated`, of each row's first half, times its second half.

    With a `limit`, the first half is capped at it beforehand, and the second is held within it on both sides.
    """
    if not gated:
        return ACTIVATIONS[kind](x)
    gate, up = x.chunk(2, dim=-1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return ACTIVATIONS[kind](gate).mul_(up)


@jit()
def tanh(x: tl.tensor) -> tl.tensor:
    return 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0)


@jit()
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """In float32."""
    if KIND == "silu":
        y = x / (1.0 + tl.exp(-x))
    elif KIND == "gelu":
        y = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        y = x / (1.0 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    else:
        y = tl.where(x < 0, 0.0, x)
        if KIND == "relu2":
            y = y * y
    return y


@jit()
def limited(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """NaN stays NaN."""
    return tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))


@jit("count")
def _activation(
    x: tl.tensor, out: tl.tensor, count: tl.tensor,
    KIND: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    flat = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask, source = flat // WIDTH < count, x + flat
    if GATED:
        source += flat // WIDTH * WIDTH
    y = tl.load(source, mask=mask, other=0.0).to(tl.float32)
    if GATED:
        up = tl.load(source + WIDTH, mask=mask, other=0.0)
        if LIMIT > 0:
            y, up = limited(y, up.to(tl.float32), LIMIT)
    y = activate(y, KIND).to(out.dtype.element_ty)
    if GATED:
        y *= up.to(y.dtype)
    tl.store(out + flat, y, mask=mask)


@activation.implementation("triton", space=Space(BLOCK=(1024, 2048, 4096), num_warps=(4, 8)))
def _launch(x: Tensor, kind: str, gated: bool, config: Config, limit: float = 0.0) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] >> gated)
    grid = (cdiv(out.numel(), config["BLOCK"]),)
    launch(_activation, grid, x, out, len(x), KIND=kind, GATED=gated, LIMIT=limit, WIDTH=out.shape[1], **config)
    return out
