"""Matrix products in Triton: candidates for small batches, and the products of deterministic inference.

No sum is split between programs, so a row's result depends on the configuration alone.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.layers.gated_activation import SILU_SPACE, launch_silu_gate, silu_gate
from tritium.kernels.linear.op import linear, linear_family, linear_sample
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, op
from tritium.kernels.runtime.target import Target


def _samples(make: Inputs) -> Iterator[Sample]:
    for tokens, inputs, outputs in (
        [(1, 4096, 28672), (16, 1024, 6144)] if make.full_size else [(1, 32, 48), (5, 40, 72)]
    ):
        yield linear_sample(make, tokens, inputs, outputs, bias=tokens > 1)


@op(
    samples=_samples,
    cost=lambda x, weight, bias: Cost(x.nbytes + weight.nbytes, 2 * len(x) * weight.numel()),
    key=lambda x, weight, bias: Key.of(linear_family(weight, bias), len(x)),
    realize=lambda make, x, weight, bias: linear_sample(make, len(x), x.shape[1], len(weight), bias is not None),
)
def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`silu_gate` of `linear`, as one op, so that a table may choose a kernel that does both."""
    return silu_gate(F.linear(x, weight, bias))


@gated_linear.implementation("triton", space=SILU_SPACE)
def _apart(x: Tensor, weight: Tensor, bias: Tensor | None, config: Config) -> Tensor:
    return launch_silu_gate(F.linear(x, weight, bias), config)


@jit("num_tokens")
def _linear(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, GATED: tl.constexpr, DEPENDENT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # Neighbouring programs share their weights.
    row_tiles = (num_tokens + BLOCK_M - 1) // BLOCK_M
    tokens = (tl.program_id(0) % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) // row_tiles * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[None, :]
    if DEPENDENT:  # it starts while the kernel before it ends, and must wait for that one before any access
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    acc, up = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for base in range(0, INPUTS, BLOCK_K):
        inputs = base + tl.arange(0, BLOCK_K)
        real, held = (tokens < num_tokens) & (inputs < INPUTS)[None, :], (columns < WIDTH) & (inputs < INPUTS)[:, None]
        own = tl.load(x + tokens * INPUTS + inputs[None, :], mask=real, other=0.0)
        source = weight + columns * INPUTS + inputs[:, None]
        acc = tl.dot(own, tl.load(source, mask=held, other=0.0), acc, input_precision="ieee")
        if GATED:
            up = tl.dot(own, tl.load(source + WIDTH * INPUTS, mask=held, other=0.0), up, input_precision="ieee")
    if bias is not None:
        acc += tl.load(bias + columns, mask=columns < WIDTH, other=0.0)
        if GATED:
            up += tl.load(bias + WIDTH + columns, mask=columns < WIDTH, other=0.0)
    result = acc.to(out.dtype.element_ty)
    if GATED:  # rounded where the two kernels round
        gate = result.to(tl.float32)
        result = (gate / (1.0 + tl.exp(-gate))).to(result.dtype) * up.to(result.dtype)
    tl.store(out + tokens * WIDTH + columns, result, mask=(tokens < num_tokens) & (columns < WIDTH))


def _config(rows: int, columns: int, depth: int, stages: int, dependent: bool = False) -> Config:
    sizes = {"BLOCK_M": rows, "BLOCK_N": columns, "BLOCK_K": depth}
    return sizes | {"num_warps": 8 if rows > 64 else 4, "num_stages": stages, "DEPENDENT": int(dependent)}


def _default(target: Target, x: Tensor, weight: Tensor, bias: Tensor | None) -> Config:
    tokens, depth = next_power_of_2(len(x)), 2 // x.element_size() + 1
    if tokens <= 16 or x.dtype == torch.float32:  # bound by reading the weights, which takes many programs
        columns = 32 if len(weight) >= 64 * target.multiprocessors else 16
        return _config(16, columns, 64 * depth, 4, target.capability >= 90)
    return _config(64 if tokens <= 64 else 128, 64, 64, 3, target.capability >= 90)


def _invariant(target: Target, x: Tensor, weight: Tensor, bias: Tensor | None) -> Config:
    if x.dtype == torch.float32:
        return _config(16, 64, 32, 3)
    return _config(64, 128 if len(weight) >= 128 * target.multiprocessors else 64, 64, 4)


_SPACE = Space(
    BLOCK_M=(16, 64, 128), BLOCK_N=(16, 32, 64), BLOCK_K=(64, 128, 256), num_warps=(4, 8), num_stages=(3, 4),
    DEPENDENT=(0, 1),
)  # fmt: skip


def _multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, config: Config, gated: bool, dtype: torch.dtype | None = None
) -> Tensor:
    (outputs, inputs), settings = weight.shape, dict[str, Any](config)
    out, tokens = x.new_empty(*x.shape[:-1], outputs >> gated, dtype=dtype), x.numel() // inputs
    launch(
        _linear, (cdiv(tokens, config["BLOCK_M"]) * cdiv(outputs >> gated, config["BLOCK_N"]),),
        x.contiguous(), weight, bias, out, tokens, INPUTS=inputs, WIDTH=outputs >> gated, GATED=gated,
        **settings | ({"launch_pdl": True} if config["DEPENDENT"] else {}),
    )  # fmt: skip
    return out


@linear.implementation("tiled", space=_SPACE, default=_default, invariant=_invariant)
def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, config: Config) -> Tensor:
    return _multiply(x, weight, bias, config, False)


@gated_linear.implementation("fused", space=_SPACE, default=_default)
def _fused(x: Tensor, weight: Tensor, bias: Tensor | None, config: Config) -> Tensor:
    return _multiply(x, weight, bias, config, True)


def _wide_samples(make: Inputs) -> Iterator[Sample]:
    for tokens, inputs, outputs in [(1, 7168, 256), (2048, 2048, 513)] if make.full_size else [(1, 32, 8), (5, 40, 9)]:
        yield linear_sample(make, tokens, inputs, outputs, bias=tokens == 5)


@op(samples=_wide_samples, cost=linear.cost, key=linear.key, realize=linear.realize)
def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear`, with its float32 sums left unrounded, as routers want them."""
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float())


@wide_linear.implementation("triton", space=_SPACE, default=_default, invariant=_invariant)
def _wide(x: Tensor, weight: Tensor, bias: Tensor | None, config: Config) -> Tensor:
    return _multiply(x, weight, bias, config, False, torch.float32)
