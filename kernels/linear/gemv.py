"""A product for a few tokens, without tensor cores. A program holds a few whole rows of the weight in registers.

It has no loop over the inputs, so all its loads are in flight at once. With DEPENDENT they start while the kernel
before it ends: only the weight may be read that early.
"""

from typing import Any

from torch import Tensor

from tritium.kernels.linear.op import linear
from tritium.kernels.linear.triton_kernels import gated_linear
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Key, Space
from tritium.kernels.runtime.target import Target

_MAX_TOKENS, _MAX_INPUTS = 8, 32768


@jit("num_tokens")
def _linear_rows(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, GATED: tl.constexpr, DEPENDENT: tl.constexpr,
    SINGLE: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
    columns, inputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK_K)[None, :]
    source = weight + columns.to(tl.int64)[:, None] * INPUTS + inputs
    held = (columns < WIDTH)[:, None] & (inputs < INPUTS)
    rows = tl.load(source, mask=held, other=0.0, eviction_policy="evict_first")
    if GATED:
        up_rows = tl.load(source + WIDTH * INPUTS, mask=held, other=0.0, eviction_policy="evict_first")
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
    for token in range(1 if SINGLE else num_tokens):  # a loop keeps the rows in float32, in twice the registers
        own = tl.load(x + token * INPUTS + inputs, mask=inputs < INPUTS, other=0.0).to(tl.float32)
        acc = tl.sum(rows.to(tl.float32) * own, 1)
        if bias is not None:
            acc += tl.load(bias + columns, mask=columns < WIDTH, other=0.0)
        result = acc.to(out.dtype.element_ty)
        if GATED:  # rounded where the two kernels round
            up = tl.sum(up_rows.to(tl.float32) * own, 1)
            if bias is not None:
                up += tl.load(bias + WIDTH + columns, mask=columns < WIDTH, other=0.0)
            gate = result.to(tl.float32)
            result = (gate / (1.0 + tl.exp(-gate))).to(result.dtype) * up.to(result.dtype)
        tl.store(out + token * WIDTH + columns, result, mask=columns < WIDTH)


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, config: Config, gated: bool) -> Tensor:
    (outputs, inputs), block = weight.shape, next_power_of_2(weight.shape[1])
    out, tokens = x.new_empty(*x.shape[:-1], outputs >> gated), x.numel() // inputs
    rows = max(config["a_program"] // block >> gated, 1)
    warps = min(max((rows * block << gated) // (32 * config["a_thread"]), 1), 32)
    launch(
        _linear_rows, (cdiv(outputs >> gated, rows),), x.contiguous(), weight, bias, out, tokens,
        INPUTS=inputs, WIDTH=outputs >> gated, GATED=gated, DEPENDENT=config["DEPENDENT"], SINGLE=tokens == 1,
        ROWS=rows, BLOCK_K=block, num_warps=warps, **{"launch_pdl": True} if config["DEPENDENT"] else {},
    )  # fmt: skip
    return out


def _default(target: Target, *_: Any) -> Config:
    return {"a_program": 16384, "a_thread": 64, "DEPENDENT": int(target.capability >= 90)}


def _serves(target: Target, key: Key) -> bool:
    return key.tokens <= _MAX_TOKENS and int(key.family.split()[1].partition("->")[0]) <= _MAX_INPUTS


# The weights that a program holds, and that a thread does.
_SPACE = Space(a_program=(8192, 16384, 32768), a_thread=(32, 64, 128), DEPENDENT=(0, 1))


@linear.implementation("rows", space=_SPACE, default=_default, serves=_serves)
def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, config: Config) -> Tensor:
    return _multiply(x, weight, bias, config, False)


@gated_linear.implementation("rows", space=_SPACE, default=_default, serves=_serves)
def _fused(x: Tensor, weight: Tensor, bias: Tensor | None, config: Config) -> Tensor:
    return _multiply(x, weight, bias, config, True)
