"""A matrix product of your own, to try `tritium explain --plugin examples/my_matmul.py --op large_product` on."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import tritium


def samples(make: Any) -> Iterator[tritium.Sample]:
    for tokens, inputs, outputs in [(8192, 12288, 4096)] if make.full_size else [(1, 32, 48), (5, 40, 24)]:
        weight = make.normal(outputs, inputs)
        yield tritium.Sample(f"{tokens}x{inputs}x{outputs}", (make.normal(tokens, inputs), weight))


def cost(x: Tensor, weight: Tensor) -> tritium.Cost:
    output_bytes = len(x) * len(weight) * x.element_size()
    return tritium.Cost(bytes=x.nbytes + weight.nbytes + output_bytes, flops=2 * len(x) * weight.numel())


@tritium.op(samples=samples, cost=cost)
def large_product(x: Tensor, weight: Tensor) -> Tensor:
    """x [tokens, inputs] times the transpose of weight [outputs, inputs]."""
    return torch.nn.functional.linear(x, weight)


@triton.jit(do_not_specialize=["num_tokens"])
def product_by_tiles(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, num_tokens: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    tokens = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for base in range(0, INPUTS, BLOCK_K):
        inputs = base + tl.arange(0, BLOCK_K)
        x_mask = (tokens < num_tokens) & (inputs < INPUTS)[None, :]
        weight_mask = (columns < OUTPUTS) & (inputs < INPUTS)[:, None]
        x_tile = tl.load(x + tokens * INPUTS + inputs[None, :], mask=x_mask, other=0.0)
        weight_tile = tl.load(weight + columns * INPUTS + inputs[:, None], mask=weight_mask, other=0.0)
        total = tl.dot(x_tile, weight_tile, total, input_precision="ieee")
    out_mask = (tokens < num_tokens) & (columns < OUTPUTS)
    tl.store(out + tokens * OUTPUTS + columns, total.to(out.dtype.element_ty), mask=out_mask)


# Without a `default` rule, the first value of each axis is the untuned one.
SPACE = tritium.Space(BLOCK_M=(128, 64), BLOCK_N=(256, 128), BLOCK_K=(64,), num_warps=(8,), num_stages=(3, 4))


@large_product.implementation("triton", space=SPACE)
def launch_by_tiles(x: Tensor, weight: Tensor, config: Mapping[str, int]) -> Tensor:
    outputs, inputs = weight.shape
    out = x.new_empty(len(x), outputs)
    grid = (triton.cdiv(outputs, config["BLOCK_N"]), triton.cdiv(len(x), config["BLOCK_M"]))
    product_by_tiles[grid](x, weight, out, len(x), INPUTS=inputs, OUTPUTS=outputs, **config)
    return out
