"""The C++ implementation of `add_lora`. It gives a row the same bits whatever batch the row is in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tritium.kernels.linear.lora import add_lora
from tritium.kernels.native.library import call
from tritium.kernels.native.ops import implements
from tritium.kernels.runtime.registry import dtype_name


@implements(add_lora)
def _add_lora(
    x: Tensor,
    out: Tensor,
    down: Tensor,
    up: Tensor,
    ranks: Tensor,
    order: Tensor,
    starts: Tensor,
    widths: Sequence[int],
) -> None:
    """Check the layout of the rows, which the kernel takes on trust, and call it."""
    num_slots, num_parts, max_rank, num_inputs = down.shape
    num_outputs = up.shape[2]
    rows_per_token = len(out) // len(x)
    _check_rows(x, len(x), num_inputs, down.dtype)
    _check_rows(out, len(x) * rows_per_token, num_outputs, down.dtype)
    work = len(out) * max_rank * (num_parts * num_inputs + num_outputs)
    sizes = (num_slots, num_parts, max_rank, num_inputs, num_outputs, rows_per_token, *widths)
    call("add_lora", down.dtype, work, (x, out, down, up, ranks, order, starts), sizes)


def _check_rows(rows: Tensor, num_rows: int, width: int, dtype: torch.dtype) -> None:
    if rows.dtype != dtype or rows.shape != (num_rows, width) or not rows.is_contiguous():
        raise ValueError(
            f"expected contiguous {dtype_name(dtype)} rows of {width}, got {rows.dtype} {list(rows.shape)}"
        )
