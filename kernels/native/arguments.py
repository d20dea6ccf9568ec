"""Checks of the tensors that a C++ kernel gets. A model file may pass anything, and C++ would read past its end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tritium.kernels.runtime.registry import dtype_name


def rows_of(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Return x [..., width] contiguous, or raise unless it has rows of this width and dtype."""
    if x.dtype != dtype or x.shape[-1] != width:
        raise ValueError(f"expected {dtype_name(dtype)} rows of {width}, got {x.dtype} of shape {list(x.shape)}")
    return x.contiguous()


def optional_rows_of(x: Tensor | None, width: int, dtype: torch.dtype) -> Tensor | None:
    """As `rows_of`, for an input that may be None."""
    return None if x is None else rows_of(x, width, dtype)


def _check(name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    if tensor.dtype != dtype or tensor.shape != tuple(shape):
        expected = f"{dtype_name(dtype)} {list(shape)}"
        raise ValueError(f"{name} must be {expected}, got {dtype_name(tensor.dtype)} {list(tensor.shape)}")


def dense(name: str, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
    """Return an input contiguous, or raise unless it has this shape and dtype. An input that is None stays so."""
    if tensor is None:
        return None
    _check(name, tensor, shape, dtype)
    return tensor.contiguous()


def strided(name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """As `dense`, for a kernel that takes the strides of all axes but the last."""
    _check(name, tensor, shape, dtype)
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def in_place(name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """As `dense`, for a tensor that the kernel writes or that is too large to copy. It must be contiguous already."""
    _check(name, tensor, shape, dtype)
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {list(tensor.stride())}")
    return tensor


def paged_requests(page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor) -> list[Tensor]:
    """Return the tensors that describe a step's requests, as `attention` takes them, once they are checked."""
    num_requests = rows.shape[0]
    return [
        strided("page_ids", page_ids, page_ids.shape[:2], torch.int32),
        strided("rows", rows, [num_requests], torch.int32),
        strided("query_starts", query_starts, [num_requests + 1], torch.int32),
        strided("seq_lens", seq_lens, [num_requests], torch.int32),
    ]
