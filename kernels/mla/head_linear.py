"""A matrix product with a weight for each head, as latent attention's absorbed weights need.

out = torch.einsum("thi,hoi->tho", x, weight)
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.mla.rope import apply_rope, load_rotated, random_cos_sin
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target


class _Sizes(NamedTuple):
    """The sizes and settings of a call."""

    num_tokens: int
    heads: int
    inputs: int
    outputs: int
    transposed: bool = False
    rope: int = 0
    interleaved: bool = False

    @staticmethod
    def of(
        x: Tensor, weight: Tensor, cos_sin: Tensor | None = None, interleaved: bool = False, transposed: bool = False
    ) -> "_Sizes":
        """Read the sizes from the op's arguments."""
        heads, outputs, inputs = (weight.mT if transposed else weight).shape
        return _Sizes(len(x), heads, inputs, outputs, transposed, x.shape[2] - inputs, interleaved)

    @property
    def family(self) -> str:
        """All but the number of tokens, as a tuning key and a sample's name have it."""
        family = f"{self.heads}x{self.inputs}->{self.outputs}"
        if self.transposed:
            family += " transposed"
        if self.rope:
            family += f" turned={self.rope}"
        if self.interleaved:
            family += " interleaved"
        return family


def _sample(make: Inputs, sizes: _Sizes) -> Sample:
    num_tokens, heads, inputs, outputs, transposed, rope, interleaved = sizes
    weight = make.normal(heads, inputs, outputs) if transposed else make.normal(heads, outputs, inputs)
    weight.mul_(inputs**-0.5)
    x = make.normal(num_tokens, heads, inputs + rope)
    cos_sin = random_cos_sin(make, num_tokens, rope) if rope else None
    return Sample(f"{num_tokens}x{sizes.family}", (x, weight, cos_sin, interleaved, transposed))


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, _Sizes(1, 128, 128, 512, transposed=True, rope=64, interleaved=True))
        yield _sample(make, _Sizes(32, 16, 512, 128))
        yield _sample(make, _Sizes(600, 16, 128, 512, transposed=True, rope=64))
        yield _sample(make, _Sizes(8, 8, 4096, 1024))
    else:
        yield _sample(make, _Sizes(1, 2, 16, 40, transposed=True, rope=8, interleaved=True))
        yield _sample(make, _Sizes(19, 3, 72, 24))
        yield _sample(make, _Sizes(3, 1, 24, 16, transposed=True, rope=12))


def _cost(x: Tensor, weight: Tensor, *optional: Any) -> Cost:
    sizes = _Sizes.of(x, weight, *optional)
    out_bytes = sizes.num_tokens * sizes.heads * (sizes.outputs + sizes.rope) * x.element_size()
    return Cost(x.nbytes + weight.nbytes + out_bytes, 2 * len(x) * weight.numel())


@op(
    samples=_samples,
    cost=_cost,
    key=lambda x, *args: Key.of(f"{dtype_name(x.dtype)} {_Sizes.of(x, *args).family}", len(x)),
    realize=lambda make, *args: _sample(make, _Sizes.of(*args)),
    optional=("cos_sin", "interleaved", "transposed"),
)
def head_linear(
    x: Tensor, weight: Tensor, cos_sin: Tensor | None = None, interleaved: bool = False, transposed: bool = False
) -> Tensor:
    """Multiply each head of x [tokens, heads, inputs] by the transpose of its weight [heads, outputs, inputs].

    With cos_sin [tokens, rope], a head of x has `rope` more columns, which are rotated and follow the head's outputs.
    A `transposed` weight is [heads, inputs, outputs]. Both x and the weight may be strided in their first two axes.
    """
    if transposed:
        weight = weight.mT
    inputs = weight.shape[2]
    x_by_head = x[..., :inputs].transpose(0, 1)
    out = torch.bmm(x_by_head, weight.mT).transpose(0, 1)
    if cos_sin is None:
        return out.clone(memory_format=torch.contiguous_format)
    rotated = apply_rope(x[..., inputs:], cos_sin[:, None], interleaved)
    return torch.cat([out, rotated], -1).contiguous()


@jit("num_tokens")
def _head_linear(
    x: tl.tensor, weight: tl.tensor, cos_sin: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
    x_token_stride: tl.tensor, X_HEAD_STRIDE: tl.constexpr,
    W_HEAD_STRIDE: tl.constexpr, W_OUTPUT_STRIDE: tl.constexpr, W_INPUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ROPE: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK_R: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes BLOCK_N outputs of one head for BLOCK_M tokens. A head's first also rotates its columns."""
    COLUMN_TILES: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    column_tile = tl.program_id(0) % COLUMN_TILES
    head = tl.program_id(1).to(tl.int64)
    tokens = (tl.program_id(0) // COLUMN_TILES).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    token_mask = tokens < num_tokens
    x_rows = x + tokens * x_token_stride + head * X_HEAD_STRIDE
    weight_columns = weight + head * W_HEAD_STRIDE + offs_n * W_OUTPUT_STRIDE

    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for base in range(0, INPUTS, BLOCK_K):
        offs_k = base + tl.arange(0, BLOCK_K)
        x_tile = tl.load(x_rows + offs_k[None, :], mask=token_mask & (offs_k < INPUTS)[None, :], other=0.0)
        weight_mask = (offs_k < INPUTS)[:, None] & (offs_n < OUTPUTS)
        weight_tile = tl.load(weight_columns + offs_k[:, None] * W_INPUT_STRIDE, mask=weight_mask, other=0.0)
        acc = tl.dot(x_tile, weight_tile, acc, input_precision="ieee")

    out_rows = out + (tokens * HEADS + head) * (OUTPUTS + ROPE)
    tl.store(out_rows + offs_n, acc.to(out.dtype.element_ty), mask=token_mask & (offs_n < OUTPUTS))
    if cos_sin is not None:  # noqa: SIM102  (the first condition is settled when compiling)
        if column_tile == 0:
            offs_rope = tl.arange(0, BLOCK_R)[None, :]
            rotated = load_rotated(x_rows + INPUTS, cos_sin + tokens * ROPE, token_mask, ROPE, BLOCK_R, INTERLEAVED)
            tl.store(out_rows + OUTPUTS + offs_rope, rotated, mask=token_mask & (offs_rope < ROPE))


def _default(target: Target, x: Tensor, weight: Tensor) -> Config:
    """Return the untuned configuration. Few tokens take narrow tiles, so that all of the GPU reads the weight."""
    num_tokens = next_power_of_2(len(x))
    block_m = 16 if num_tokens <= 16 else 64
    num_columns = weight.numel() // x.shape[2] * cdiv(num_tokens, block_m)  # of all programs together
    if num_columns >= 128 * target.multiprocessors:
        block_n = 128
    elif num_columns >= 64 * target.multiprocessors:
        block_n = 64
    else:
        block_n = 32
    tiles_are_small = (block_m + block_n) * x.element_size() <= 96
    block_k = 256 if x.shape[2] >= 256 and tiles_are_small else 64
    return {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k, "num_warps": 4, "num_stages": 3}


def _invariant(target: Target, x: Tensor, weight: Tensor) -> Config:
    """Return the batch-invariant configuration, which is that of one token."""
    return _default(target, x[:1], weight)


_SPACE = Space(
    BLOCK_M=(16, 64, 128), BLOCK_N=(32, 64, 128), BLOCK_K=(64, 128, 256), num_warps=(4, 8), num_stages=(3, 4)
)


@head_linear.implementation("triton", space=_SPACE, default=_default, invariant=_invariant)
def _launch(
    x: Tensor, weight: Tensor, config: Config, cos_sin: Tensor | None = None, interleaved: bool = False,
    transposed: bool = False,
) -> Tensor:  # fmt: skip
    """Run `head_linear` in Triton."""
    if transposed:
        weight = weight.mT
    num_tokens = len(x)
    heads, outputs, inputs = weight.shape
    rope = x.shape[2] - inputs
    out = x.new_empty(num_tokens, heads, outputs + rope)
    grid = (cdiv(num_tokens, config["BLOCK_M"]) * cdiv(outputs, config["BLOCK_N"]), heads)
    launch(
        _head_linear, grid, x, weight, cos_sin, out, num_tokens, x.stride(0), x.stride(1), *weight.stride(),
        HEADS=heads, INPUTS=inputs, OUTPUTS=outputs, ROPE=rope, INTERLEAVED=interleaved,
        BLOCK_R=next_power_of_2(rope), **config,
    )  # fmt: skip
    return out
