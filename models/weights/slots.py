"""Plain parameters, such as biases and the scales of norms, and the slots through which a checkpoint fills them.

A *slot* here is a loading rule, as a `weight_loader` is in vLLM. It is unrelated to KV slots and to LoRA slots.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tritium.kernels.runtime.dispatch import Kernels


class Slot(NamedTuple):
    """Says which part of a checkpoint's tensor fills which part of a parameter.

    A module with a method `slots(name)` yields its own slots, and any other gets one for each of its parameters. That
    method must not change the module, because a weight update calls it while steps run.
    """

    name: str  # of the tensor; several slots may read one tensor
    target: Tensor  # a parameter or a view of one, with as many elements as are read
    shape: tuple[int, ...]  # of the whole tensor, as stored
    convert: Callable[[Tensor], Tensor] = lambda stored: stored
    region: tuple[slice, ...] = ()  # the part to read, along the first axes

    @property
    def is_local(self) -> bool:
        """Whether this rank reads anything for the slot. A target on the meta device is another rank's."""
        return not self.target.is_meta and self.target.numel() > 0


def parameter(kernels: Kernels, *shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    """Return an unfilled parameter on the model's device. The loader fills every one, or fails."""
    return frozen(torch.empty(shape, dtype=dtype or kernels.dtype, device=kernels.device))


def frozen(tensor: Tensor) -> nn.Parameter:
    """Return a tensor as a parameter that takes no gradient. A parameter is returned as it is, so that ties hold."""
    if isinstance(tensor, nn.Parameter):
        return tensor
    return nn.Parameter(tensor, requires_grad=False)
