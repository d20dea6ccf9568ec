"""The C++ kernel of `add_lora`. It gives a token the same bits whatever batch it is in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tritium.kernels.linear.lora import add_lora
from tritium.kernels.native.library import call, unsupported


@add_lora.implementation("native", unsupported=unsupported, native=True)
def _add_lora(
    x: Tensor, out: Tensor, down: Tensor, up: Tensor, ranks: Tensor, order: Tensor, starts: Tensor,
    widths: Sequence[int],
) -> None:  # fmt: skip
    (slots, parts, rank, inputs), outputs = down.shape, up.shape[2]
    for rows, width in (x, inputs), (out, outputs):
        if rows.dtype != torch.float32 or rows.shape != (len(x), width) or not rows.is_contiguous():
            raise ValueError(f"expected contiguous float32 rows of {width}, got {rows.dtype} {list(rows.shape)}")
    work, sizes = len(x) * rank * (parts * inputs + outputs), (slots, parts, rank, inputs, outputs, *widths)
    call("add_lora", work, (x, out, down, up, ranks, order, starts), sizes)
