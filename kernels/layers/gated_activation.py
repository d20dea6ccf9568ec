"""Activation times gate, the middle of a gated MLP."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Sample, Space, op


def _samples(make: Inputs) -> Iterator[Sample]:
    for tokens, width in [(1, 14336), (2048, 3072)] if make.full_size else [(1, 64), (5, 1100)]:
        yield Sample(f"{tokens}x{width}", (make.normal(tokens, 2 * width) * 2,))


@op(samples=_samples, cost=lambda x: Cost(x.nbytes * 3 // 2, 3 * x.numel()))
def silu_gate(gate_up: Tensor) -> Tensor:
    """SiLU of the first half of each row of gate_up [tokens, 2 * width], times the second half."""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


@jit("count")
def _silu_gate(gate_up: tl.tensor, out: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    # Programs tile the flat output, so narrow rows share one and a single wide row spreads over many.
    flat = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tokens = flat // WIDTH
    mask = tokens < count
    source = gate_up + flat + tokens * WIDTH
    gate = tl.load(source, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(source + WIDTH, mask=mask, other=0.0)
    tl.store(out + flat, (gate / (1.0 + tl.exp(-gate))).to(up.dtype) * up, mask=mask)


SILU_SPACE = Space(BLOCK=(1024, 2048, 4096), num_warps=(4, 8))


@silu_gate.implementation("triton", space=SILU_SPACE)
def launch_silu_gate(gate_up: Tensor, config: Config) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    launch(_silu_gate, (cdiv(out.numel(), config["BLOCK"]),), gate_up, out, tokens, WIDTH=width, **config)
    return out
