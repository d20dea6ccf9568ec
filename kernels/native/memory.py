"""Float32 buffers that are lent as tensors, and come back when no tensor uses them any more."""

import math
import weakref
from collections import defaultdict, deque
from collections.abc import MutableSequence, Sequence

import numpy as np
import torch
from torch import Tensor

from tritium.kernels.runtime.language import next_power_of_2

# The allocator gives such blocks back to the system, and faulting them in again can take a seventh of a prefill.
_KEPT_LENGTHS = range(1 << 18, (1 << 23) + 1)
_idle: defaultdict[int, deque[np.ndarray]] = defaultdict(lambda: deque(maxlen=4))  # at most 252 MiB in all


def new_buffer(length: int) -> np.ndarray:
    return torch.empty(length, dtype=torch.float32, device="cpu").numpy()


def lend(buffer: np.ndarray, shape: Sequence[int], idle: MutableSequence[np.ndarray]) -> Tensor:
    view = buffer[: math.prod(shape)].reshape(shape)
    weakref.finalize(view, idle.append, buffer).atexit = False
    return torch.from_numpy(view)


def scratch(shape: Sequence[int]) -> Tensor:
    if (count := math.prod(shape)) not in _KEPT_LENGTHS:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    idle = _idle[length := next_power_of_2(count)]
    try:
        buffer = idle.pop()
    except IndexError:
        buffer = new_buffer(length)
    return lend(buffer, shape, idle)
