"""Parameters, and the slots through which a checkpoint fills them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tritium.kernels.runtime.dispatch import Kernels


class Slot(NamedTuple):
    """Where a checkpoint's tensor goes. A module with a method `slots(name)` yields its own; others get one for each
    parameter."""

    name: str
    target: Tensor  # a parameter or a view of one, with as many elements as are read
    shape: tuple[int, ...]  # as stored
    convert: Callable[[Tensor], Tensor] = lambda stored: stored
    region: tuple[slice, ...] = ()  # the part to read, along the first axes; several slots may read one tensor


def parameter(kernels: Kernels, *shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    """An unfilled weight: the loader fills every one, or fails."""
    return nn.Parameter(torch.empty(shape, dtype=dtype or kernels.dtype, device=kernels.device), requires_grad=False)
