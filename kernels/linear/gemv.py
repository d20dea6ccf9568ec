"""Matrix products for a few tokens (GEMV), without tensor cores. A program holds whole weight rows in registers.

The kernels have no loop over the inputs, so all their loads are in flight at once. With DEPENDENT (CUDA's programmatic
dependent launch) they start while the kernel before them ends. Only the weight may be read that early.

Every program reads a whole row of x, so it can also add the residual and normalise while its weights arrive. That is
how the ops of normed.py become one launch. Values are rounded wherever the separate kernels round them.
"""

from typing import Any

import torch
from torch import Tensor

from tritium.kernels.attention.fp8_cache import as_bytes, narrow
from tritium.kernels.layers.rotary import head_sizes, pair_dims
from tritium.kernels.linear.normed import normed_linear, normed_qkv
from tritium.kernels.linear.op import WeightSize, linear
from tritium.kernels.linear.size_rules import normed_gains, plain_gains, qkv_gains
from tritium.kernels.linear.triton_kernels import gated_linear
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Key, Space
from tritium.kernels.runtime.target import Target

_MAX_TOKENS = 8
_MAX_TOKENS_PER_PASS = 4
_MAX_INPUTS = 32768


@jit()
def _load_rows(
    weight: tl.tensor, rows: tl.tensor, is_row: tl.tensor, INPUTS: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Return the weight's rows [1, columns] as [1, columns, BLOCK_K]."""
    inputs = tl.arange(0, BLOCK_K)[None, None, :]
    pointers = weight + rows.to(tl.int64)[:, :, None] * INPUTS + inputs
    return tl.load(pointers, mask=is_row[:, :, None] & (inputs < INPUTS), other=0.0, eviction_policy="evict_first")


@jit()
def _load_input(
    x: tl.tensor, residual: tl.tensor, norm_weight: tl.tensor, total: tl.tensor, eps: tl.tensor,
    tokens: tl.tensor, is_token: tl.tensor, INPUTS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the rows of x for tokens [TOKENS, 1], as [TOKENS, 1, BLOCK_K] in float32.

    With a residual, return the RMSNorm of their sum instead. The first program stores that sum in `total`.
    """
    inputs = tl.arange(0, BLOCK_K)[None, None, :]
    offsets = tokens[:, :, None] * INPUTS + inputs
    mask = is_token[:, :, None] & (inputs < INPUTS)
    rows = tl.load(x + offsets, mask=mask, other=0.0)
    if residual is not None:
        scale = tl.load(norm_weight + inputs, mask=inputs < INPUTS, other=0.0)
        rows += tl.load(residual + offsets, mask=mask, other=0.0)
        tl.store(total + offsets, rows, mask=mask & (tl.program_id(0) == 0))
        values = rows.to(tl.float32)
        unit = values * tl.rsqrt(tl.sum(values * values, 2) / INPUTS + eps)[:, :, None]
        rows = (unit.to(scale.dtype) * scale).to(rows.dtype)
    return rows.to(tl.float32)


@jit()
def _products(
    weight_rows: tl.tensor, x_rows: tl.tensor, bias: tl.tensor, rows: tl.tensor, is_row: tl.tensor
) -> tl.tensor:
    """Return each row of x times each row of the weight, plus its bias, as [TOKENS, columns] in the weight's dtype."""
    sums = tl.sum(weight_rows.to(tl.float32) * x_rows, 2)
    if bias is not None:
        sums += tl.load(bias + rows, mask=is_row, other=0.0)
    return sums.to(weight_rows.dtype)


@jit("num_tokens")
def _linear_rows(
    x: tl.tensor, residual: tl.tensor, norm_weight: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    out: tl.tensor, total: tl.tensor, num_tokens: tl.tensor, eps: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, GATED: tl.constexpr, DEPENDENT: tl.constexpr,
    TOKENS: tl.constexpr, ONE_PASS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes COLUMNS columns of out [tokens, WIDTH] for every token, TOKENS of them at a time.

    If GATED, the weight has WIDTH rows for the gate and then WIDTH rows for `up`.
    """
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_column = columns < WIDTH
    rows = _load_rows(weight, columns, is_column, INPUTS, BLOCK_K)
    if GATED:
        up_rows = _load_rows(weight, WIDTH + columns, is_column, INPUTS, BLOCK_K)
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()

    # ONE_PASS compiles the loop away. A real loop keeps the rows in float32, which takes twice the registers.
    for first_token in range(0, TOKENS if ONE_PASS else num_tokens, TOKENS):
        tokens = first_token + tl.arange(0, TOKENS)[:, None]
        is_token = tokens < num_tokens
        x_rows = _load_input(x, residual, norm_weight, total, eps, tokens, is_token, INPUTS, BLOCK_K)
        result = _products(rows, x_rows, bias, columns, is_column)
        if GATED:
            up = _products(up_rows, x_rows, bias, WIDTH + columns, is_column)
            gate = result.to(tl.float32)
            result = (gate / (1.0 + tl.exp(-gate))).to(up.dtype) * up
        tl.store(out + tokens * WIDTH + columns, result, mask=is_token & is_column)


@jit("num_tokens")
def _qkv_rows(
    x: tl.tensor, residual: tl.tensor, norm_weight: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    cos_sin: tl.tensor, slots: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor,
    q_out: tl.tensor, total: tl.tensor, num_tokens: tl.tensor, eps: tl.tensor,
    INPUTS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr, DEPENDENT: tl.constexpr,
    TOKENS: tl.constexpr, ONE_PASS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes COLUMNS pairs of dimensions that rotate together, of queries, keys or values."""
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
    indices = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    heads = indices // (DIM // 2)
    pairs = indices % (DIM // 2)
    is_pair = heads < HEADS + 2 * KV_HEADS
    is_query = heads < HEADS
    is_value = is_pair & (heads >= HEADS + KV_HEADS)
    is_key = is_pair & ~is_query & ~is_value
    first_dims, second_dims = pair_dims(pairs, DIM, ROTARY_DIM, INTERLEAVED)
    first_columns = heads * DIM + first_dims
    second_columns = heads * DIM + second_dims
    first_rows = _load_rows(weight, first_columns, is_pair, INPUTS, BLOCK_K)
    second_rows = _load_rows(weight, second_columns, is_pair, INPUTS, BLOCK_K)
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()

    for first_token in range(0, TOKENS if ONE_PASS else num_tokens, TOKENS):
        tokens = first_token + tl.arange(0, TOKENS)[:, None]
        is_token = tokens < num_tokens
        slot = tl.load(slots + tokens, mask=is_token, other=-1).to(tl.int64)
        if cos_sin is not None:
            rotates = is_token & (is_query | is_key) & (pairs < ROTARY_DIM // 2)
            cos = tl.load(cos_sin + tokens * ROTARY_DIM + pairs, mask=rotates, other=1.0)
            sin = tl.load(cos_sin + tokens * ROTARY_DIM + ROTARY_DIM // 2 + pairs, mask=rotates, other=0.0)
        x_rows = _load_input(x, residual, norm_weight, total, eps, tokens, is_token, INPUTS, BLOCK_K)
        first = _products(first_rows, x_rows, bias, first_columns, is_pair)
        second = _products(second_rows, x_rows, bias, second_columns, is_pair)
        if cos_sin is not None:
            rotated_first = (first * cos - second * sin).to(first.dtype)
            rotated_second = (second * cos + first * sin).to(first.dtype)
            first = tl.where(rotates, rotated_first, first)
            second = tl.where(rotates, rotated_second, second)

        q_rows = q_out + tokens * HEADS * DIM
        tl.store(q_rows + first_columns, first, mask=is_query & is_token)
        tl.store(q_rows + second_columns, second, mask=is_query & is_token)
        k_rows = k_cache + (slot * KV_HEADS - HEADS) * DIM
        tl.store(k_rows + first_columns, narrow(first, k_cache), mask=is_key & (slot >= 0))
        tl.store(k_rows + second_columns, narrow(second, k_cache), mask=is_key & (slot >= 0))
        v_rows = v_cache + (slot * KV_HEADS - HEADS - KV_HEADS) * DIM
        tl.store(v_rows + first_columns, narrow(first, v_cache), mask=is_value & (slot >= 0))
        tl.store(v_rows + second_columns, narrow(second, v_cache), mask=is_value & (slot >= 0))


def _plan(weight: Tensor, tokens: int, rows_per_column: int, config: Config) -> tuple[tuple[int], dict[str, Any]]:
    """Return the grid and the constants, with as many rows and warps to a program as the configuration comes to."""
    outputs, inputs = weight.shape
    block_k = next_power_of_2(inputs)
    weights_per_column = block_k * rows_per_column
    columns = max(config["a_program"] // weights_per_column, 1)
    weights_per_warp = 32 * config["a_thread"]
    tokens_per_pass = min(next_power_of_2(tokens), _MAX_TOKENS_PER_PASS)
    constants = {
        "INPUTS": inputs,
        "DEPENDENT": config["DEPENDENT"],
        "TOKENS": tokens_per_pass,
        "ONE_PASS": tokens <= tokens_per_pass,
        "COLUMNS": columns,
        "BLOCK_K": block_k,
        "num_warps": min(max(columns * weights_per_column // weights_per_warp, 1), 32),
    }
    if config["DEPENDENT"]:
        constants["launch_pdl"] = True
    num_programs = cdiv(outputs // rows_per_column, columns) if tokens else 0
    return (num_programs,), constants


def _multiply(
    x: Tensor, residual: Tensor | None, norm_weight: Tensor | None, eps: float,
    weight: Tensor, bias: Tensor | None, gated: bool, config: Config,
) -> tuple[Tensor, Any]:  # fmt: skip
    """Launch the product. Return it, and the sum of x and the residual, which is None without a residual."""
    rows_per_column = 2 if gated else 1
    width = len(weight) // rows_per_column
    tokens = x.numel() // weight.shape[1]
    out = x.new_empty(*x.shape[:-1], width)
    total = None if residual is None else torch.empty_like(x)
    grid, constants = _plan(weight, tokens, rows_per_column, config)
    launch(
        _linear_rows, grid, x.contiguous(), residual, norm_weight, weight, bias, out, total, tokens, eps,
        WIDTH=width, GATED=gated, **constants,
    )  # fmt: skip
    return out, total


def _serves(target: Target, key: Key) -> bool:
    return key.tokens <= _MAX_TOKENS and WeightSize.of(key).inputs <= _MAX_INPUTS


def _default(target: Target, x: Tensor, *_: Any) -> Config:
    """Return many small programs. With few loads to a thread, the compiler issues them all at once."""
    if len(x) > 1:  # more rows then share each program's work on x
        return {"a_program": 8192, "a_thread": 64, "DEPENDENT": 0}
    return {"a_program": 4096, "a_thread": 32, "DEPENDENT": 0}


def _normed_default(
    target: Target, x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, *_: Any
) -> Config:
    """Return programs of about eight rows, since each repeats the norm, unless the GPU would then have too few."""
    a_program = 32768 if weight.shape[1] > 2048 else 16384
    if weight.numel() < 2 * a_program * target.multiprocessors:
        return {"a_program": a_program // 2, "a_thread": 64, "DEPENDENT": 0}
    return {"a_program": a_program, "a_thread": 128, "DEPENDENT": 0}


# `a_program` is the number of weights that one program holds, and `a_thread` the number that one thread holds.
_SPACE = Space(a_program=(4096, 8192, 16384, 32768), a_thread=(32, 64, 128), DEPENDENT=(0, 1))


@linear.implementation("rows", space=_SPACE, default=_default, serves=_serves, displaces=plain_gains)
def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, config: Config) -> Tensor:
    out, _ = _multiply(x, None, None, 0.0, weight, bias, False, config)
    return out


@gated_linear.implementation("rows", space=_SPACE, default=_default, serves=_serves, displaces=plain_gains)
def _gated(x: Tensor, weight: Tensor, bias: Tensor | None, config: Config) -> Tensor:
    out, _ = _multiply(x, None, None, 0.0, weight, bias, True, config)
    return out


@normed_linear.implementation("rows", space=_SPACE, default=_normed_default, serves=_serves, displaces=normed_gains)
def _normed(
    x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None, gated: bool,
    config: Config,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return _multiply(x, residual, norm_weight, eps, weight, bias, gated, config)


@normed_qkv.implementation("rows", space=_SPACE, default=_normed_default, serves=_serves, displaces=qkv_gains)
def _qkv(
    x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None,
    cos_sin: Tensor | None, slots: Tensor, k_cache: Tensor, v_cache: Tensor, config: Config,
    interleaved: bool = False, fp8: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    tokens = len(x)
    heads, kv_heads, dim, rotary_dim = head_sizes(len(weight), cos_sin, k_cache)
    q = x.new_empty(tokens, heads, dim)
    total = torch.empty_like(x)
    if fp8:
        k_cache = as_bytes(k_cache)
        v_cache = as_bytes(v_cache)
    grid, constants = _plan(weight, tokens, 2, config)
    launch(
        _qkv_rows, grid, x, residual, norm_weight, weight, bias, cos_sin, slots, k_cache, v_cache,
        q, total, tokens, eps,
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, ROTARY_DIM=rotary_dim, INTERLEAVED=interleaved, **constants,
    )  # fmt: skip
    return q, total
