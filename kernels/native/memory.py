"""A pool of buffers for the C++ kernels' outputs. A buffer returns to it when no tensor uses it any more."""

import math
import weakref
from collections import defaultdict, deque
from collections.abc import MutableSequence, Sequence

import numpy as np
import torch
from torch import Tensor

from tritium.kernels.native.huge_pages import empty_on_huge_pages
from tritium.kernels.runtime.language import cdiv, next_power_of_2

# A buffer's length counts words of four bytes, whatever dtype its tensors have.
# The allocator gives blocks of these lengths back to the system, and faulting them in again can take a seventh of a
# prefill's time.
_POOLED_LENGTHS = range(1 << 18, (1 << 23) + 1)
# The free buffers, by length, which is a power of two. They are at most 252 MiB in all.
_free_buffers: defaultdict[int, deque[np.ndarray]] = defaultdict(lambda: deque(maxlen=4))


def buffer_length(shape: Sequence[int], dtype: torch.dtype) -> int:
    """Return the length of the buffers that hold such a tensor."""
    return next_power_of_2(cdiv(math.prod(shape) * dtype.itemsize, 4))


def new_buffer(length: int) -> np.ndarray:
    """Return `length` uninitialised words, aligned as torch aligns them."""
    return empty_on_huge_pages(length, dtype=torch.float32).numpy()


def pooled_tensor(
    buffer: np.ndarray, shape: Sequence[int], dtype: torch.dtype, free_list: MutableSequence[np.ndarray]
) -> Tensor:
    """Return a tensor in the buffer's memory. The buffer joins `free_list` when the tensor and its views are gone."""
    # numpy has no bfloat16, so the array has integers of the dtype's size.
    view = buffer.view(f"i{dtype.itemsize}")[: math.prod(shape)].reshape(shape)
    weakref.finalize(view, free_list.append, buffer).atexit = False
    return torch.from_numpy(view).view(dtype)


def scratch(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an uninitialised tensor, from the pool if it has one of the pooled sizes."""
    if math.prod(shape) * dtype.itemsize // 4 not in _POOLED_LENGTHS:
        return torch.empty(shape, dtype=dtype, device="cpu")
    length = buffer_length(shape, dtype)
    free_list = _free_buffers[length]
    try:
        buffer = free_list.pop()
    except IndexError:
        buffer = new_buffer(length)
    return pooled_tensor(buffer, shape, dtype, free_list)
