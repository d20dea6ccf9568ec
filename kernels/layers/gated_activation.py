"""SwiGLU, the middle of Llama's gated MLP. activation.py has the other activations.

gate, up = gate_up.chunk(2, -1)
out = silu(gate) * up
"""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Sample, Space, op


def _samples(make: Inputs) -> Iterator[Sample]:
    shapes = [(1, 14336), (2048, 3072)] if make.full_size else [(1, 64), (5, 1100)]
    for tokens, width in shapes:
        yield Sample(f"{tokens}x{width}", (make.normal(tokens, 2 * width) * 2,))


@op(samples=_samples, cost=lambda x: Cost(x.nbytes * 3 // 2, 3 * x.numel()))
def silu_gate(gate_up: Tensor) -> Tensor:
    """Return the SiLU of the first half of each row of gate_up [tokens, 2 * width], times the second half."""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


@jit("count")
def _silu_gate(gate_up: tl.tensor, out: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """One program writes BLOCK elements of the flat output, so narrow rows share a program and a wide row has many."""
    out_offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tokens = out_offsets // WIDTH
    mask = tokens < count
    gate_pointers = gate_up + out_offsets + tokens * WIDTH  # an input row is twice as wide
    gate = tl.load(gate_pointers, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(gate_pointers + WIDTH, mask=mask, other=0.0)
    activated = (gate / (1.0 + tl.exp(-gate))).to(up.dtype)
    tl.store(out + out_offsets, activated * up, mask=mask)


SILU_SPACE = Space(BLOCK=(1024, 2048, 4096), num_warps=(4, 8))


@silu_gate.implementation("triton", space=SILU_SPACE)
def launch_silu_gate(gate_up: Tensor, config: Config) -> Tensor:
    """Run `silu_gate` in Triton, with a configuration from SILU_SPACE."""
    tokens = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    grid = (cdiv(out.numel(), config["BLOCK"]),)
    launch(_silu_gate, grid, gate_up, out, tokens, WIDTH=width, **config)
    return out
