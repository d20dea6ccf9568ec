"""A matrix product for each head, as latent attention's absorbed weights need."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.mla.cache_write import angles_sample, load_turned, turned
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target


def _sample(
    make: Inputs, tokens: int, heads: int, inputs: int, outputs: int, transposed: bool = False, rope: int = 0,
    interleaved: bool = False,
) -> Sample:  # fmt: skip
    weight = make.normal(heads, inputs, outputs) if transposed else make.normal(heads, outputs, inputs)
    args: tuple[Any, ...] = make.normal(tokens, heads, inputs + rope), weight.mul_(inputs**-0.5)
    args += angles_sample(make, tokens, rope) if rope else None, interleaved, transposed
    return Sample(f"{tokens}x{_family(*args)}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    full: list[Any] = [(1, 128, 128, 512, True, 64, True), (32, 16, 512, 128), (600, 16, 128, 512, True, 64)]
    small: list[Any] = [(1, 2, 16, 40, True, 8, True), (19, 3, 72, 24), (3, 1, 24, 16, True, 12)]
    for sizes in [*full, (8, 8, 4096, 1024)] if make.full_size else small:
        yield _sample(make, *sizes)


def _sizes(x: Tensor, weight: Tensor, _: Any = None, interleaved: bool = False, transposed: bool = False) -> Any:
    heads, outputs, inputs = (weight.mT if transposed else weight).shape
    return len(x), heads, inputs, outputs, transposed, x.shape[2] - inputs, interleaved


def _family(*args: Any) -> str:
    _, heads, inputs, outputs, transposed, rope, interleaved = _sizes(*args)
    traits = " transposed" * transposed + f" turned={rope}" * bool(rope) + " interleaved" * interleaved
    return f"{heads}x{inputs}->{outputs}{traits}"


def _cost(x: Tensor, weight: Tensor, *args: Any) -> Cost:
    tokens, heads, _, outputs, _, rope, _ = _sizes(x, weight, *args)
    return Cost(
        x.nbytes + weight.nbytes + tokens * heads * (outputs + rope) * x.element_size(), 2 * len(x) * weight.numel()
    )


@op(
    samples=_samples,
    cost=_cost,
    key=lambda x, *args: Key.of(f"{dtype_name(x.dtype)} {_family(x, *args)}", len(x)),
    realize=lambda make, *args: _sample(make, *_sizes(*args)),
    optional=("cos_sin", "interleaved", "transposed"),
)
def head_linear(
    x: Tensor, weight: Tensor, cos_sin: Tensor | None = None, interleaved: bool = False, transposed: bool = False
) -> Tensor:
    """Each head of x [tokens, heads, inputs] times the transpose of its weight [heads, outputs, inputs].

    With cos_sin [tokens, turned], a head has that many more columns, which are rotated and follow its outputs.
    A `transposed` weight is [heads, inputs, outputs]. Both x and the weight may be strided in their first two axes.
    """
    weight = weight.mT if transposed else weight
    inputs = weight.shape[2]
    out = torch.bmm(x[..., :inputs].transpose(0, 1), weight.mT).transpose(0, 1)
    if cos_sin is None:
        return out.clone(memory_format=torch.contiguous_format)
    return torch.cat([out, turned(x[..., inputs:], cos_sin[:, None], interleaved)], -1).contiguous()


@jit("num_tokens")
def _head_linear(
    x: tl.tensor, weight: tl.tensor, cos_sin: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
    x_stride: tl.tensor, X_HEAD: tl.constexpr, W_HEAD: tl.constexpr, W_OUTPUT: tl.constexpr, W_INPUT: tl.constexpr,
    HEADS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ROPE: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK_R: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """X_HEAD to W_INPUT are strides too."""
    PARTS: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    part, head = tl.program_id(0) % PARTS, tl.program_id(1).to(tl.int64)
    tokens = (tl.program_id(0) // PARTS).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns, live = part * BLOCK_N + tl.arange(0, BLOCK_N)[None, :], tokens < num_tokens
    x, weight = x + tokens * x_stride + head * X_HEAD, weight + head * W_HEAD + columns * W_OUTPUT
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for base in range(0, INPUTS, BLOCK_K):
        inner = base + tl.arange(0, BLOCK_K)
        left = tl.load(x + inner[None, :], mask=live & (inner < INPUTS)[None, :], other=0.0)
        held = (inner < INPUTS)[:, None] & (columns < OUTPUTS)
        acc = tl.dot(left, tl.load(weight + inner[:, None] * W_INPUT, mask=held, other=0.0), acc, "ieee")
    out += (tokens * HEADS + head) * (OUTPUTS + ROPE)
    tl.store(out + columns, acc.to(out.dtype.element_ty), mask=live & (columns < OUTPUTS))
    if cos_sin is not None:  # noqa: SIM102  (the first is settled when compiling)
        if part == 0:
            rest = tl.arange(0, BLOCK_R)[None, :]
            rotated = load_turned(x + INPUTS, cos_sin + tokens * ROPE, live, ROPE, BLOCK_R, INTERLEAVED)
            tl.store(out + OUTPUTS + rest, rotated, mask=live & (rest < ROPE))


def _default(target: Target, x: Tensor, weight: Tensor) -> Config:
    """Few tokens take narrow tiles, so that all of the GPU reads the weight."""
    tokens = next_power_of_2(len(x))
    block_m = 16 if tokens <= 16 else 64
    columns = weight.numel() // x.shape[2] * cdiv(tokens, block_m)
    block_n = next((each for each in (128, 64) if columns >= each * target.multiprocessors), 32)
    block_k = 256 if x.shape[2] >= 256 and (block_m + block_n) * x.element_size() <= 96 else 64
    return {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k, "num_warps": 4, "num_stages": 3}


_SPACE = Space(
    BLOCK_M=(16, 64, 128), BLOCK_N=(32, 64, 128), BLOCK_K=(64, 128, 256), num_warps=(4, 8), num_stages=(3, 4)
)


@head_linear.implementation(
    "triton", space=_SPACE, default=_default, invariant=lambda target, x, weight: _default(target, x[:1], weight)
)
def _launch(
    x: Tensor, weight: Tensor, config: Config, cos_sin: Tensor | None = None, interleaved: bool = False,
    transposed: bool = False,
) -> Tensor:  # fmt: skip
    weight = weight.mT if transposed else weight
    tokens, heads, inputs, outputs, _, rope, _ = _sizes(x, weight)
    out = x.new_empty(tokens, heads, outputs + rope)
    launch(
        _head_linear, (cdiv(tokens, config["BLOCK_M"]) * cdiv(outputs, config["BLOCK_N"]), heads),
        x, weight, cos_sin, out, tokens, *x.stride()[:2], *weight.stride(), HEADS=heads, INPUTS=inputs,
        OUTPUTS=outputs, ROPE=rope, INTERLEAVED=interleaved, BLOCK_R=next_power_of_2(rope), **config,
    )  # fmt: skip
    return out
