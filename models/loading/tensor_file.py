"""Reads any part of a safetensors file's tensors, from any thread, with the file opened once.

safetensors' own reader maps the whole file, so all that it has read stays in the process until the file is closed. It
also cannot read into a given buffer, such as a pinned one.
"""

import json
import mmap
import os
import weakref
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritium.models.loading.files import reading

PIECE_BYTES = 4 << 20  # one read spans at most this much of a file
_LENGTH_BYTES = 8  # a file starts with the length of its header
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class Extent(NamedTuple):
    """Where a tensor, or a rectangular part of one, lies in a file."""

    file: "TensorFile"
    offset: int  # of the first element, in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """The number of bytes from the first element to the end of the last, with any gaps."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return last + self.dtype.itemsize

    def select(self, region: tuple[slice, ...]) -> "Extent":
        """Return a part, along the first axes."""
        offset = self.offset
        shape = list(self.shape)
        strides = list(self.strides)
        for axis, part in enumerate(region):
            indices = range(shape[axis])[part]
            offset += indices.start * strides[axis]
            shape[axis] = len(indices)
            strides[axis] *= indices.step
        return Extent(self.file, offset, tuple(shape), tuple(strides), self.dtype)

    def pieces(self) -> Iterator["Extent"]:
        """Yield parts that span at most `PIECE_BYTES` each, in the order of their elements."""
        if self.nbytes == 0:
            return
        if self.span <= PIECE_BYTES:
            yield self
            return
        axis = next(axis for axis, size in enumerate(self.shape) if size > 1)
        step = max(PIECE_BYTES // self.strides[axis], 1)
        for start in range(0, self.shape[axis], step):
            yield from self.select((*[slice(None)] * axis, slice(start, start + step))).pieces()

    def pieces_of(self, values: Tensor) -> Iterator[tuple["Extent", Tensor]]:
        """Yield each piece with the bytes that it fills in `values`, a contiguous tensor of this shape and dtype."""
        start = 0
        for piece in self.pieces():
            yield piece, values.view(-1).view(torch.uint8)[start : start + piece.nbytes]
            start += piece.nbytes

    def read(self) -> Tensor:
        """Return the values in host memory."""
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for piece, target in self.pieces_of(values):
            self.file.read_into(piece, target.numpy())
        return values


class Entry(NamedTuple):
    """One tensor, as a file's header describes it."""

    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    extent: Extent | None  # None if the dtype cannot be read


class TensorFile:
    """An open safetensors file. It closes when nothing refers to it or to any of its extents."""

    def __init__(self, path: Path) -> None:
        self.description = f"{path}, which may be cut short"
        with reading(self.description):
            self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read_header(self) -> dict[str, Entry]:
        """Return the file's tensors in the order of their names. Raise unless they fill the file exactly."""
        with reading(self.description):
            file_bytes = os.fstat(self._descriptor).st_size
            header_bytes = int.from_bytes(os.pread(self._descriptor, _LENGTH_BYTES, 0), "little")
            data_start = _LENGTH_BYTES + header_bytes
            if header_bytes > _MAX_HEADER_BYTES or data_start > file_bytes:
                raise ValueError("it does not start with a whole safetensors header")
            header = dict(json.loads(os.pread(self._descriptor, header_bytes, _LENGTH_BYTES)))
            header.pop("__metadata__", None)
            _check_offsets(header, file_bytes - data_start)
            return {name: self._entry(name, header[name], data_start) for name in sorted(header)}

    def read_into(self, piece: Extent, target: np.ndarray) -> None:
        """Fill `target`, an array of as many bytes, with a piece of this file. Other threads run meanwhile."""
        with reading(self.description):
            if piece.span == piece.nbytes:
                self._read_run(piece.offset, target)
            else:
                self._gather(piece, target)

    def _read_run(self, offset: int, target: np.ndarray) -> None:
        num_read = 0
        while num_read < len(target):
            count = os.preadv(self._descriptor, [target[num_read:].data], offset + num_read)
            if count == 0:
                raise EOFError("it ended while it was being read")
            num_read += count

    def _gather(self, piece: Extent, target: np.ndarray) -> None:
        """Copy a piece that has gaps, such as some columns, from a brief mapping. A read for each row would be slow."""
        lead = piece.offset % mmap.ALLOCATIONGRANULARITY
        element = np.dtype(f"u{piece.dtype.itemsize}")
        with mmap.mmap(self._descriptor, lead + piece.span, prot=mmap.PROT_READ, offset=piece.offset - lead) as pages:
            pages.madvise(mmap.MADV_WILLNEED)
            rows = target.view(element).reshape(piece.shape)
            np.copyto(rows, np.ndarray(piece.shape, element, pages, lead, piece.strides))

    def _entry(self, name: str, fields: dict[str, Any], data_start: int) -> Entry:
        shape = tuple(fields["shape"])
        if not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError(f"tensor {name} has the shape {list(shape)}")
        dtype = _DTYPES.get(fields["dtype"])
        if dtype is None:
            return Entry(shape, str(fields["dtype"]), None)

        start, stop = fields["data_offsets"]
        strides = tuple(prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
        extent = Extent(self, data_start + start, shape, strides, dtype)
        if extent.nbytes != stop - start:
            raise ValueError(f"tensor {name} has {stop - start} bytes, but its shape and dtype need {extent.nbytes}")
        return Entry(shape, fields["dtype"], extent)


def _check_offsets(header: dict[str, Any], data_bytes: int) -> None:
    """Raise unless the tensors follow each other, without a gap or an overlap, up to the end of the file."""
    end = 0
    for start, stop in sorted(fields["data_offsets"] for fields in header.values()):
        if type(start) is not int or type(stop) is not int or start != end or stop < start:
            raise ValueError("its tensors overlap or leave a gap")
        end = stop
    if end != data_bytes:
        raise ValueError(f"its header describes {end} bytes of tensors, and it has {data_bytes}")
