"""A pool of float32 buffers for the C++ kernels' outputs. A buffer returns to it when no tensor uses it any more."""

import math
import weakref
from collections import defaultdict, deque
from collections.abc import MutableSequence, Sequence

import numpy as np
import torch
from torch import Tensor

from tritium.kernels.runtime.language import next_power_of_2

# The allocator gives blocks of these lengths back to the system, and faulting them in again can take a seventh of a
# prefill's time.
_POOLED_LENGTHS = range(1 << 18, (1 << 23) + 1)
# The free buffers, by length, which is a power of two. They are at most 252 MiB in all.
_free_buffers: defaultdict[int, deque[np.ndarray]] = defaultdict(lambda: deque(maxlen=4))


def new_buffer(length: int) -> np.ndarray:
    """Return `length` uninitialised float32 values, aligned as torch aligns them."""
    return torch.empty(length, dtype=torch.float32, device="cpu").numpy()


def pooled_tensor(buffer: np.ndarray, shape: Sequence[int], free_list: MutableSequence[np.ndarray]) -> Tensor:
    """Return a tensor in the buffer's memory. The buffer joins `free_list` when the tensor and its views are gone."""
    view = buffer[: math.prod(shape)].reshape(shape)
    weakref.finalize(view, free_list.append, buffer).atexit = False
    return torch.from_numpy(view)


def scratch(shape: Sequence[int]) -> Tensor:
    """Return an uninitialised float32 tensor, from the pool if it has one of the pooled sizes."""
    num_elements = math.prod(shape)
    if num_elements not in _POOLED_LENGTHS:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    length = next_power_of_2(num_elements)
    free_list = _free_buffers[length]
    try:
        buffer = free_list.pop()
    except IndexError:
        buffer = new_buffer(length)
    return pooled_tensor(buffer, shape, free_list)
