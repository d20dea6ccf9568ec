"""A checkpoint's tensors, before they are read."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.models.loading.tensor_file import Extent, TensorFile
from tritium.models.weights.blocks import MatrixPart, MatrixReader
from tritium.models.weights.quantised_matrix import QuantisedMatrix

# Returns the values that lie at an extent of a file.
Fetch = Callable[[Extent], Tensor]


class QuantisedTensors(Protocol):
    """The codes, scales and zeros of one quantised weight."""

    def extents(self, part: MatrixPart) -> list[Extent]:
        """Return what `read` fetches for a part, in its order."""

    def read(self, fetch: Fetch, part: MatrixPart, device: torch.device) -> QuantisedMatrix:
        """Read, decode and check a part of the weight."""

    def transposed(self) -> "QuantisedTensors":
        """Return the weight that these tensors hold if they stack experts as [experts, inputs, outputs]."""


class Stored(NamedTuple):
    """A tensor that can be read in parts: from a file, from memory, or from the tensors of one quantised weight."""

    name: str
    shape: tuple[int, ...]
    extent: Extent | None = None  # where it lies, if it is in a file
    loaded: Tensor | None = None  # the tensor itself, if it is in memory
    dtype: str = ""  # as safetensors names it; for a quantised weight, a label of its format
    quantised: QuantisedTensors | None = None  # for a quantised weight, which has neither of the two
    transposed: bool = False  # a quantised weight's shape ends in [inputs, outputs]
    fetch: Fetch = Extent.read  # the loader puts its `ReadAhead` here

    @property
    def read_matrix(self) -> MatrixReader | None:
        """The function that decodes a part of the tensor, or None unless it is quantised."""
        return None if self.quantised is None else partial(self.quantised.read, self.fetch)

    def extents(self, region: tuple[slice, ...] = ()) -> list[Extent]:
        """Return what `raw` fetches for a region."""
        return [] if self.extent is None else [self.extent.select(region)]

    def raw(self, region: tuple[slice, ...] = ()) -> Tensor:
        """Return a part of the tensor, along its first axes, in its stored dtype. A quantised weight gives float32."""
        if self.loaded is not None:
            return self.loaded[region]
        if self.quantised is not None:
            return self._dequantise(self.quantised, region)
        if self.extent is None:
            raise InputError(f"tensor {self.name} has the dtype {self.dtype}, which is not supported")
        return self.fetch(self.extent.select(region))

    def read(self, region: tuple[slice, ...] = ()) -> Tensor:
        """Return a part of a tensor that must hold floats of 16 bits or more."""
        tensor = self.raw(region)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise InputError(
                f"tensor {self.name} is {tensor.dtype}, and has no scale that quantization_config explains"
            )
        return tensor

    def _dequantise(self, quantised: QuantisedTensors, region: tuple[slice, ...]) -> Tensor:
        """Return a part of a quantised weight as floats. Only that part's rows are read, and decoded on the CPU."""
        *stack, rows, columns = *region, *[slice(None)] * (len(self.shape) - len(region))
        if self.transposed:
            rows, columns = columns, rows

        def read_matrix(expert: int | None) -> Tensor:
            # Columns are cut from the floats, because codes in activation order cannot be cut.
            matrix = quantised.read(Extent.read, MatrixPart(expert, rows, slice(None)), torch.device("cpu"))
            values = matrix.dequantise()[:, columns]
            return values.t() if self.transposed else values

        if not stack:
            return read_matrix(None)
        return torch.stack([read_matrix(expert) for expert in range(self.shape[0])[stack[0]]])


def stored_tensors(paths: Iterable[Path]) -> Iterator[Stored]:
    """Yield every tensor of some safetensors files. Each file stays open while any of its tensors is referred to."""
    for path in paths:
        for name, entry in TensorFile(path).read_header().items():
            yield Stored(name, entry.shape, entry.extent, dtype=entry.dtype)
