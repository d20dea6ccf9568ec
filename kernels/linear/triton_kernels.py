"""Matrix products in Triton: tuning candidates for small batches, and the products of deterministic inference.

One tiled kernel serves `linear` and the two ops that are declared here:

    gated_linear: silu_gate(x @ weight.T + bias)
    wide_linear:  x.float() @ weight.float().T + bias

No sum is split between programs, so a token's result depends on the configuration and never on the rest of the batch.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.layers.gated_activation import SILU_SPACE, launch_silu_gate, silu_gate
from tritium.kernels.linear.op import linear, linear_sample
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Sample, Space, op
from tritium.kernels.runtime.target import Target


def _gated_samples(make: Inputs) -> Iterator[Sample]:
    shapes = [(1, 4096, 28672), (16, 1024, 6144)] if make.full_size else [(1, 32, 48), (5, 40, 72)]
    for tokens, inputs, outputs in shapes:
        yield linear_sample(make, tokens, inputs, outputs, bias=tokens > 1)


@op(
    samples=_gated_samples,
    cost=lambda x, weight, bias: Cost(x.nbytes + weight.nbytes, 2 * len(x) * weight.numel()),
    key=linear.key,
    realize=linear.realize,
)
def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `silu_gate` of `linear`. They are one op so that a tuning table may choose a kernel that fuses them."""
    return silu_gate(F.linear(x, weight, bias))


@gated_linear.implementation("triton", space=SILU_SPACE)
def _unfused(x: Tensor, weight: Tensor, bias: Tensor | None, config: Config) -> Tensor:
    """Run torch's product, and then the Triton kernel for the gate."""
    return launch_silu_gate(F.linear(x, weight, bias), config)


def _wide_samples(make: Inputs) -> Iterator[Sample]:
    shapes = [(1, 7168, 256), (2048, 2048, 513)] if make.full_size else [(1, 32, 8), (5, 40, 9)]
    for tokens, inputs, outputs in shapes:
        yield linear_sample(make, tokens, inputs, outputs, bias=tokens == 5)


@op(samples=_wide_samples, cost=linear.cost, key=linear.key, realize=linear.realize)
def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `linear` in float32, not rounded to the model's dtype, as the routers of experts need it."""
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float())


@jit("num_tokens")
def _linear(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, GATED: tl.constexpr, DEPENDENT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes BLOCK_M tokens by BLOCK_N columns of out [tokens, WIDTH].

    If GATED, the weight has WIDTH rows for the gate and then WIDTH rows for `up`. DEPENDENT is CUDA's programmatic
    dependent launch: the kernel starts while the one before it ends, and must wait for that one before any access.
    """
    # Neighbouring programs take the same columns, so that they share the weights in the cache.
    token_tiles = (num_tokens + BLOCK_M - 1) // BLOCK_M
    tokens = (tl.program_id(0) % token_tiles * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) // token_tiles * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[None, :]
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()

    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    up = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for base in range(0, INPUTS, BLOCK_K):
        inputs = base + tl.arange(0, BLOCK_K)
        x_mask = (tokens < num_tokens) & (inputs < INPUTS)[None, :]
        weight_mask = (columns < WIDTH) & (inputs < INPUTS)[:, None]
        x_tile = tl.load(x + tokens * INPUTS + inputs[None, :], mask=x_mask, other=0.0)
        weight_pointers = weight + columns * INPUTS + inputs[:, None]
        weight_tile = tl.load(weight_pointers, mask=weight_mask, other=0.0)
        acc = tl.dot(x_tile, weight_tile, acc, input_precision="ieee")
        if GATED:
            up_tile = tl.load(weight_pointers + WIDTH * INPUTS, mask=weight_mask, other=0.0)
            up = tl.dot(x_tile, up_tile, up, input_precision="ieee")

    if bias is not None:
        acc += tl.load(bias + columns, mask=columns < WIDTH, other=0.0)
        if GATED:
            up += tl.load(bias + WIDTH + columns, mask=columns < WIDTH, other=0.0)
    result = acc.to(out.dtype.element_ty)
    if GATED:  # rounded at the same points as a product followed by `silu_gate`
        gate = result.to(tl.float32)
        result = (gate / (1.0 + tl.exp(-gate))).to(result.dtype) * up.to(result.dtype)
    tl.store(out + tokens * WIDTH + columns, result, mask=(tokens < num_tokens) & (columns < WIDTH))


def _config(block_m: int, block_n: int, block_k: int, num_stages: int, dependent: bool = False) -> Config:
    tile = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k}
    return tile | {"num_warps": 8 if block_m > 64 else 4, "num_stages": num_stages, "DEPENDENT": int(dependent)}


def _default(target: Target, x: Tensor, weight: Tensor, bias: Tensor | None) -> Config:
    """Return narrow tiles where reading the weights is the limit, since that takes many programs; else large ones."""
    tokens = next_power_of_2(len(x))
    dependent = target.capability >= 90
    if tokens <= 16 or x.dtype == torch.float32:
        block_n = 32 if len(weight) >= 64 * target.multiprocessors else 16
        block_k = 128 if x.element_size() == 2 else 64
        return _config(16, block_n, block_k, num_stages=4, dependent=dependent)
    return _config(64 if tokens <= 64 else 128, 64, 64, num_stages=3, dependent=dependent)


def _invariant(target: Target, x: Tensor, weight: Tensor, bias: Tensor | None) -> Config:
    """Return a configuration that does not depend on the number of tokens, for deterministic inference."""
    if x.dtype == torch.float32:
        return _config(16, 64, 32, num_stages=3)
    block_n = 128 if len(weight) >= 128 * target.multiprocessors else 64
    return _config(64, block_n, 64, num_stages=4)


_SPACE = Space(
    BLOCK_M=(16, 64, 128),
    BLOCK_N=(16, 32, 64),
    BLOCK_K=(64, 128, 256),
    num_warps=(4, 8),
    num_stages=(3, 4),
    DEPENDENT=(0, 1),
)


def _multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, config: Config, gated: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """Launch the kernel. The output has `dtype`, or else the dtype of x."""
    outputs, inputs = weight.shape
    width = outputs // 2 if gated else outputs
    tokens = x.numel() // inputs
    out = x.new_empty(*x.shape[:-1], width, dtype=dtype)
    options: dict[str, Any] = dict(config)
    if config["DEPENDENT"]:
        options["launch_pdl"] = True
    grid = (cdiv(tokens, config["BLOCK_M"]) * cdiv(width, config["BLOCK_N"]),)
    launch(_linear, grid, x.contiguous(), weight, bias, out, tokens, INPUTS=inputs, WIDTH=width, GATED=gated, **options)
    return out


@linear.implementation("tiled", space=_SPACE, default=_default, invariant=_invariant)
def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, config: Config) -> Tensor:
    return _multiply(x, weight, bias, config, gated=False)


@gated_linear.implementation("fused", space=_SPACE, default=_default)
def _fused(x: Tensor, weight: Tensor, bias: Tensor | None, config: Config) -> Tensor:
    return _multiply(x, weight, bias, config, gated=True)


@wide_linear.implementation("triton", space=_SPACE, default=_default, invariant=_invariant)
def _wide(x: Tensor, weight: Tensor, bias: Tensor | None, config: Config) -> Tensor:
    return _multiply(x, weight, bias, config, gated=False, dtype=torch.float32)
