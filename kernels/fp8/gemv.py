"""`quantise_fp8` and `fp8_linear` in one launch, for a step of one token.

Such a step only streams the weights, so it needs no tensor cores. Without their 64 rows a tile, it has enough programs
to fill the GPU with no sum split between them. Each program rounds the token's inputs for itself.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tritium.kernels.fp8.linear import fp8_linear
from tritium.kernels.fp8.quantise import (
    builds_for,
    describe_scales,
    needs_fp8_products,
    quantise_fp8,
    random_static_scale,
    scale_for,
    to_codes,
)
from tritium.kernels.fp8.tiles import describe_form, random_operand
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target

_RUN = tl.constexpr(8)  # the consecutive inputs that one thread takes


def _sample(
    make: Inputs, tokens: int, inputs: int, outputs: int, bias: bool = False, is_static: bool = False, group: int = 0,
    scale_rows: int = 1,
) -> Sample:  # fmt: skip
    static_scale = random_static_scale(make) if is_static else None
    weight = random_operand(make, (outputs, inputs), group, inputs**-0.5, scale_rows)
    args = make.normal(tokens, inputs), static_scale, *weight, make.normal(outputs) if bias else None, group, scale_rows
    return Sample(f"{tokens}x{inputs}x{outputs} {describe_scales(static_scale, group)}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, 1, 4096, 6144, bias=True)
        yield _sample(make, 1, 14336, 4096, group=128, scale_rows=128)
    else:
        yield _sample(make, 1, 48, 27, bias=True)
        yield _sample(make, 1, 304, 140, group=128, scale_rows=128)
        yield _sample(make, 2, 80, 10, is_static=True)
        yield _sample(make, 1, 80, 10, group=32)


def _key(
    x: Tensor, static_scale: Tensor | None, codes: Tensor, scales: Tensor, bias: Tensor | None, group: int,
    scale_rows: int,
) -> Key:  # fmt: skip
    form = f"{describe_form(group, scale_rows)} {describe_scales(static_scale, group)}"
    sizes = f"{codes.shape[1]}->{len(codes)}{'' if bias is None else ' bias'}"
    return Key.of(f"{dtype_name(x.dtype)} {form} {sizes}", len(x))


def _cost(x: Tensor, static_scale: Tensor | None, codes: Tensor, scales: Tensor, *args: Any) -> Cost:
    *_, scale_rows = args
    out_bytes = len(x) * len(codes) * x.element_size()
    return Cost(x.nbytes + codes.nbytes + scales.nbytes // scale_rows + out_bytes, 2 * len(x) * codes.numel())


def _realize(
    make: Inputs, x: Tensor, static_scale: Tensor | None, codes: Tensor, scales: Tensor, bias: Tensor | None,
    group: int, scale_rows: int,
) -> Sample:  # fmt: skip
    return _sample(make, len(x), x.shape[1], len(codes), bias is not None, static_scale is not None, group, scale_rows)


@op(samples=_samples, cost=_cost, key=_key, realize=_realize)
def fp8_gemv(
    x: Tensor, static_scale: Tensor | None, codes: Tensor, scales: Tensor, bias: Tensor | None, group: int,
    scale_rows: int,
) -> Tensor:  # fmt: skip
    """Return `fp8_linear` [tokens, outputs] of `quantise_fp8` of x [tokens, inputs]."""
    x_codes, x_scales = quantise_fp8(x, static_scale, group)
    return fp8_linear(x_codes, x_scales, codes, scales, bias, group, scale_rows, x.dtype)


@jit()
def _fp8_gemv(
    x: tl.tensor, static_scale: tl.tensor, codes: tl.tensor, scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, SCALE_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes BLOCK_N outputs of one token."""
    COLUMN_TILES: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    token = (tl.program_id(0) // COLUMN_TILES).to(tl.int64)
    first_column = tl.program_id(0) % COLUMN_TILES * BLOCK_N
    columns = first_column + tl.arange(0, BLOCK_N)
    rows = tl.minimum(columns, OUTPUTS - 1)
    x += token * INPUTS
    # With runs of one length for the codes and the inputs, no value has to move between threads.
    lanes = tl.max_contiguous(tl.arange(0, BLOCK_K), _RUN)[None, :]

    if static_scale is not None:
        x_scale = tl.load(static_scale)
    elif not GROUP:
        largest = tl.zeros([1, BLOCK_K], tl.float32)
        for start in tl.static_range(0, INPUTS, BLOCK_K):
            part = tl.load(x + start + lanes, mask=start + lanes < INPUTS, other=0.0)
            largest = tl.maximum(largest, tl.abs(part.to(tl.float32)))
        x_scale = scale_for(tl.max(largest))

    acc = tl.zeros([BLOCK_N, BLOCK_K // _RUN], tl.float32)
    for base in range(0, INPUTS, BLOCK_K):
        inputs = base + lanes
        weights = tl.load(codes + rows.to(tl.int64)[:, None] * INPUTS + inputs, mask=inputs < INPUTS, other=0.0)
        values = tl.load(x + inputs, mask=inputs < INPUTS, other=0.0).to(tl.float32)
        if GROUP:
            groups = tl.minimum(base // GROUP + tl.arange(0, BLOCK_K // GROUP), (INPUTS - 1) // GROUP)[None, :, None]
            if SCALE_ROWS % BLOCK_N == 0:
                scale = tl.load(scales + groups * OUTPUTS + first_column)
            else:
                scale = tl.load(scales + groups * OUTPUTS + rows[:, None, None])
            grouped = values.reshape(1, BLOCK_K // GROUP, GROUP)
            group_scales = scale_for(tl.max(tl.abs(grouped), 2))[:, :, None]
            rounded = to_codes(grouped * tl.div_rn(1.0, group_scales)).to(tl.float32)
            factors = (rounded * (group_scales * scale)).reshape(scale.shape[0], BLOCK_K)
        else:
            factors = to_codes(values * tl.div_rn(1.0, x_scale)).to(tl.float32)
        acc += tl.sum((weights.to(tl.float32) * factors).reshape(BLOCK_N, BLOCK_K // _RUN, _RUN), 2)

    total = tl.sum(acc, 1)
    if not GROUP:
        total *= x_scale * tl.load(scales + rows)
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)
    tl.store(out + token * OUTPUTS + columns, total.to(out.dtype.element_ty), mask=columns < OUTPUTS)


def _default(target: Target, x: Tensor, static_scale: Tensor | None, codes: Tensor, *_: Any) -> Config:
    """Return a tile in which a thread takes the same inputs of every row, so that it rounds each input only once."""
    block_k = min(max(next_power_of_2(x.shape[1]), 512), 2048)
    block_n = 16 if len(codes) >= 24 * target.multiprocessors else 8
    return {"BLOCK_N": block_n, "BLOCK_K": block_k, "num_warps": block_k // 256}


_SPACE = Space(BLOCK_N=(4, 8, 16), BLOCK_K=(512, 1024, 2048, 4096), num_warps=(2, 4, 8))


@fp8_gemv.implementation("triton", space=_SPACE, default=_default, unsupported=needs_fp8_products, serves=builds_for)
def _launch(
    x: Tensor, static_scale: Tensor | None, codes: Tensor, scales: Tensor, bias: Tensor | None, group: int,
    scale_rows: int, config: Config,
) -> Tensor:  # fmt: skip
    outputs, inputs = codes.shape
    out = x.new_empty(len(x), outputs)
    launch(
        _fp8_gemv, (len(x) * cdiv(outputs, config["BLOCK_N"]),), x.contiguous(), static_scale, codes, scales, bias, out,
        INPUTS=inputs, OUTPUTS=outputs, GROUP=group, SCALE_ROWS=scale_rows, **config,
    )  # fmt: skip
    return out
