"""Kernels in a file of your own. `--plugin examples/my_kernels.py` checks, tunes, times and dispatches them."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import tritium

# Two more ways to run an op that models already call. `tritium tune` decides by measurement where they are used.


@triton.jit
def silu_gate_by_rows(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Compute silu(gate) * up for one block of columns of one token."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, mask=columns < WIDTH).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, mask=columns < WIDTH)
    tl.store(out + row * WIDTH + columns, (gate * tl.sigmoid(gate)).to(up.dtype) * up, mask=columns < WIDTH)


@tritium.ops["silu_gate"].implementation("by_rows", space=tritium.Space(BLOCK=(1024, 512), num_warps=(4, 2)))
def launch_by_rows(gate_up: Tensor, config: Mapping[str, int]) -> Tensor:
    """Return silu(gate) * up as [tokens, width], given gate_up [tokens, 2 * width]."""
    tokens = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    silu_gate_by_rows[tokens, triton.cdiv(width, config["BLOCK"])](gate_up, out, WIDTH=width, **config)
    return out


@tritium.ops["silu_gate"].implementation("sigmoid")
def silu_gate_by_sigmoid(gate_up: Tensor) -> Tensor:
    """Compute the same in plain torch. An implementation need not be a Triton kernel."""
    gate, up = gate_up.chunk(2, dim=-1)
    return (gate.float().sigmoid() * gate).to(up.dtype) * up


# A new op: its meaning in plain torch, inputs to try it on, and the least work that it needs.


def samples(make: Any) -> Iterator[tritium.Sample]:
    """Yield the inputs that `soft_cap` is checked and timed on."""
    shapes = [(64, 32000)] if make.full_size else [(1, 16), (3, 100)]
    for tokens, width in shapes:
        yield tritium.Sample(f"{tokens}x{width}", (make.normal(tokens, width) * 20, 30.0))


@tritium.op(samples=samples, cost=lambda x, cap: tritium.Cost(bytes=2 * x.nbytes, flops=3 * x.numel()))
def soft_cap(x: Tensor, cap: float) -> Tensor:
    """Squash x [tokens, width] smoothly into the range from -cap to cap."""
    return torch.tanh(x / cap) * cap


@soft_cap.implementation("one_buffer")
def soft_cap_with_one_buffer(x: Tensor, cap: float) -> Tensor:
    """Compute `soft_cap` with one temporary tensor."""
    return (x / cap).tanh_().mul_(cap)
