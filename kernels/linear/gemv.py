"""A matrix product for a few tokens (GEMV), without tensor cores. A program holds whole weight rows in registers.

The kernel has no loop over the inputs, so all its loads are in flight at once. With DEPENDENT (CUDA's programmatic
dependent launch) they start while the kernel before it ends. Only the weight may be read that early.
"""

from typing import Any

from torch import Tensor

from tritium.kernels.linear.op import linear
from tritium.kernels.linear.triton_kernels import gated_linear
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Key, Space
from tritium.kernels.runtime.target import Target

_MAX_TOKENS = 8
_MAX_INPUTS = 32768


@jit("num_tokens")
def _linear_rows(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, GATED: tl.constexpr, DEPENDENT: tl.constexpr,
    SINGLE: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program loads ROWS rows of the weight, and computes those columns of out [tokens, WIDTH] for every token.

    If GATED, the weight has WIDTH rows for the gate and then WIDTH rows for `up`. SINGLE says that there is one token.
    """
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
    columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inputs = tl.arange(0, BLOCK_K)[None, :]
    weight_pointers = weight + columns.to(tl.int64)[:, None] * INPUTS + inputs
    weight_mask = (columns < WIDTH)[:, None] & (inputs < INPUTS)
    rows = tl.load(weight_pointers, mask=weight_mask, other=0.0, eviction_policy="evict_first")
    if GATED:
        up_rows = tl.load(weight_pointers + WIDTH * INPUTS, mask=weight_mask, other=0.0, eviction_policy="evict_first")
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()

    # SINGLE compiles the loop away. A real loop keeps the rows in float32, which takes twice the registers.
    for token in range(1 if SINGLE else num_tokens):
        x_row = tl.load(x + token * INPUTS + inputs, mask=inputs < INPUTS, other=0.0).to(tl.float32)
        acc = tl.sum(rows.to(tl.float32) * x_row, 1)
        if bias is not None:
            acc += tl.load(bias + columns, mask=columns < WIDTH, other=0.0)
        result = acc.to(out.dtype.element_ty)
        if GATED:  # rounded at the same points as a product followed by `silu_gate`
            up = tl.sum(up_rows.to(tl.float32) * x_row, 1)
            if bias is not None:
                up += tl.load(bias + WIDTH + columns, mask=columns < WIDTH, other=0.0)
            gate = result.to(tl.float32)
            result = (gate / (1.0 + tl.exp(-gate))).to(result.dtype) * up.to(result.dtype)
        tl.store(out + token * WIDTH + columns, result, mask=columns < WIDTH)


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, config: Config, gated: bool) -> Tensor:
    """Launch the kernel, with as many rows and warps to a program as the configuration's two sizes come to."""
    outputs, inputs = weight.shape
    rows_per_column = 2 if gated else 1
    width = outputs // rows_per_column
    tokens = x.numel() // inputs
    out = x.new_empty(*x.shape[:-1], width)

    block_k = next_power_of_2(inputs)
    weights_per_column = block_k * rows_per_column
    rows = max(config["a_program"] // weights_per_column, 1)
    weights_per_warp = 32 * config["a_thread"]
    num_warps = min(max(rows * weights_per_column // weights_per_warp, 1), 32)
    options = {"launch_pdl": True} if config["DEPENDENT"] else {}
    launch(
        _linear_rows, (cdiv(width, rows),), x.contiguous(), weight, bias, out, tokens,
        INPUTS=inputs, WIDTH=width, GATED=gated, DEPENDENT=config["DEPENDENT"], SINGLE=tokens == 1,
        ROWS=rows, BLOCK_K=block_k, num_warps=num_warps, **options,
    )  # fmt: skip
    return out


def _default(target: Target, *_: Any) -> Config:
    return {"a_program": 16384, "a_thread": 64, "DEPENDENT": int(target.capability >= 90)}


def _serves(target: Target, key: Key) -> bool:
    """Return whether a key has few enough tokens and inputs. Its family reads like "bfloat16 4096->6144"."""
    if key.tokens > _MAX_TOKENS:
        return False
    shape = key.family.split()[1]
    inputs, _, _ = shape.partition("->")
    return int(inputs) <= _MAX_INPUTS


# `a_program` is the number of weights that one program holds, and `a_thread` the number that one thread holds.
_SPACE = Space(a_program=(8192, 16384, 32768), a_thread=(32, 64, 128), DEPENDENT=(0, 1))


@linear.implementation("rows", space=_SPACE, default=_default, serves=_serves)
def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, config: Config) -> Tensor:
    return _multiply(x, weight, bias, config, gated=False)


@gated_linear.implementation("rows", space=_SPACE, default=_default, serves=_serves)
def _fused(x: Tensor, weight: Tensor, bias: Tensor | None, config: Config) -> Tensor:
    return _multiply(x, weight, bias, config, gated=True)
