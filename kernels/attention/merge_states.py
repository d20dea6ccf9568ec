"""Attention over two sets of keys, from attention over each."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Sample, Space, op, shape_key
from tritium.kernels.runtime.target import Target


def _samples(make: Inputs) -> Iterator[Sample]:
    for shape in [(1, 64, 512), (300, 128, 128)] if make.full_size else [(1, 2, 16), (7, 3, 24)]:
        sums = [make.normal(*shape[:2], dtype=torch.float32) * 9 for _ in "ab"]
        sums[0][1::2] = sums[1][1::3] = -torch.inf
        outs = [make.normal(*shape).masked_fill_(each.isinf()[..., None], 0) for each in sums]
        yield Sample("x".join(map(str, shape)), (outs[0], sums[0], outs[1], sums[1]))


@op(
    samples=_samples,
    cost=lambda out, lse, *_: Cost(3 * (out.nbytes + lse.nbytes), 3 * out.numel()),
    key=lambda out, *_: shape_key(out),
)
def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Join two outputs [tokens, heads, dim], weighed by their log-sum-exp [tokens, heads], which is float32.

    A side that saw no key has zeros and -inf, and so has the result if neither saw one.
    """
    lse = torch.logaddexp(lse_a, lse_b)
    share_a, share_b = ((each - lse.clamp(min=-1e30)).exp()[..., None] for each in (lse_a, lse_b))
    return (out_a * share_a).addcmul_(out_b, share_b).to(out_a.dtype), lse


@jit("num_rows")
def _merge(
    out_a: tl.tensor, lse_a: tl.tensor, out_b: tl.tensor, lse_b: tl.tensor, out: tl.tensor, lse: tl.tensor,
    num_rows: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK_D)[None, :]
    live = rows < num_rows
    a, b = tl.load(lse_a + rows, mask=live, other=0.0), tl.load(lse_b + rows, mask=live, other=0.0)
    peak = tl.maximum(tl.maximum(a, b), -1e30)
    a, b = tl.exp(a - peak), tl.exp(b - peak)
    tl.store(lse + rows, peak + tl.log(a + b), mask=live)
    offsets, mask, unit = rows * DIM + columns, live & (columns < DIM), 1.0 / tl.maximum(a + b, 1.0)
    joined = tl.load(out_a + offsets, mask=mask) * (a * unit) + tl.load(out_b + offsets, mask=mask) * (b * unit)
    tl.store(out + offsets, joined.to(out.dtype.element_ty), mask=mask)


def _default(target: Target, out: Tensor, *_: Tensor) -> Config:
    return {"BLOCK": min(max(2048 // next_power_of_2(out.shape[2]), 2), 16), "num_warps": 4}


@merge_attention.implementation("triton", space=Space(BLOCK=(2, 4, 8, 16), num_warps=(2, 4, 8)), default=_default)
def launch_merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    parts = [each.contiguous() for each in (out_a, lse_a, out_b, lse_b)]
    out, lse, dim = torch.empty_like(parts[0]), torch.empty_like(parts[1]), out_a.shape[2]
    launch(
        _merge, (cdiv(lse.numel(), config["BLOCK"]),), *parts, out, lse, lse.numel(),
        DIM=dim, BLOCK_D=next_power_of_2(dim), **config,
    )  # fmt: skip
    return out, lse
