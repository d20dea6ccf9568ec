"""Merges attention over two sets of keys into attention over both, as FlashInfer's `merge_state` does.

lse = torch.logaddexp(lse_a, lse_b)
out = out_a * (lse_a - lse).exp() + out_b * (lse_b - lse).exp()
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Sample, Space, op, shape_key
from tritium.kernels.runtime.target import Target


def _samples(make: Inputs) -> Iterator[Sample]:
    """Yield samples in which some tokens saw no key on one side, and some on neither."""
    shapes = [(1, 64, 512), (300, 128, 128)] if make.full_size else [(1, 2, 16), (7, 3, 24)]
    for num_tokens, heads, head_dim in shapes:
        lse_a = make.normal(num_tokens, heads, dtype=torch.float32) * 9
        lse_b = make.normal(num_tokens, heads, dtype=torch.float32) * 9
        lse_a[1::2] = -torch.inf
        lse_b[1::3] = -torch.inf
        out_a = make.normal(num_tokens, heads, head_dim).masked_fill_(lse_a.isinf()[..., None], 0)
        out_b = make.normal(num_tokens, heads, head_dim).masked_fill_(lse_b.isinf()[..., None], 0)
        yield Sample(f"{num_tokens}x{heads}x{head_dim}", (out_a, lse_a, out_b, lse_b))


@op(
    samples=_samples,
    cost=lambda out, lse, *_: Cost(3 * (out.nbytes + lse.nbytes), 3 * out.numel()),
    key=lambda out, *_: shape_key(out),
)
def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Merge two outputs [tokens, heads, head_dim], weighted by their log-sum-exp [tokens, heads], which is float32.

    A side that saw no key has zeros and -inf, and so has the result if neither saw one.
    """
    lse = torch.logaddexp(lse_a, lse_b)
    finite_lse = lse.clamp(min=-1e30)
    weight_a = (lse_a - finite_lse).exp()[..., None]
    weight_b = (lse_b - finite_lse).exp()[..., None]
    out = (out_a * weight_a).addcmul_(out_b, weight_b)
    return out.to(out_a.dtype), lse


@jit("num_rows")
def _merge(
    out_a: tl.tensor, lse_a: tl.tensor, out_b: tl.tensor, lse_b: tl.tensor, out: tl.tensor, lse: tl.tensor,
    num_rows: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program merges BLOCK rows. A row is one head of one token."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    row_mask = rows < num_rows
    log_sum_a = tl.load(lse_a + rows, mask=row_mask, other=0.0)
    log_sum_b = tl.load(lse_b + rows, mask=row_mask, other=0.0)
    row_max = tl.maximum(tl.maximum(log_sum_a, log_sum_b), -1e30)
    sum_a = tl.exp(log_sum_a - row_max)
    sum_b = tl.exp(log_sum_b - row_max)
    tl.store(lse + rows, row_max + tl.log(sum_a + sum_b), mask=row_mask)

    offsets = rows * DIM + dims
    mask = row_mask & (dims < DIM)
    inverse_sum = 1.0 / tl.maximum(sum_a + sum_b, 1.0)  # the sum is below 1 only if neither side saw a key
    weighted_a = tl.load(out_a + offsets, mask=mask) * (sum_a * inverse_sum)
    weighted_b = tl.load(out_b + offsets, mask=mask) * (sum_b * inverse_sum)
    merged = weighted_a + weighted_b
    tl.store(out + offsets, merged.to(out.dtype.element_ty), mask=mask)


def _default(target: Target, out: Tensor, *_: Tensor) -> Config:
    rows_per_program = 2048 // next_power_of_2(out.shape[2])
    return {"BLOCK": min(max(rows_per_program, 2), 16), "num_warps": 4}


@merge_attention.implementation("triton", space=Space(BLOCK=(2, 4, 8, 16), num_warps=(2, 4, 8)), default=_default)
def launch_merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """Run `merge_attention` in Triton."""
    out_a = out_a.contiguous()
    lse_a = lse_a.contiguous()
    out = torch.empty_like(out_a)
    lse = torch.empty_like(lse_a)
    num_rows = lse.numel()
    head_dim = out.shape[2]
    grid = (cdiv(num_rows, config["BLOCK"]),)
    launch(
        _merge, grid, out_a, lse_a, out_b.contiguous(), lse_b.contiguous(), out, lse, num_rows,
        DIM=head_dim, BLOCK_D=next_power_of_2(head_dim), **config,
    )  # fmt: skip
    return out, lse
