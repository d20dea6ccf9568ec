"""A checkpoint's tensors, before they are read."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from tritium.errors import InputError
from tritium.models.loading.files import reading
from tritium.models.weights.blocks import MatrixReader


class Stored(NamedTuple):
    """A tensor that can be read in parts: from a file, from memory, or from the tensors of one quantised weight."""

    name: str
    shape: tuple[int, ...]
    path: Path | None = None
    loaded: Tensor | None = None  # the tensor itself, if it is in memory and has no path
    dtype: str = ""  # as safetensors names it; for a quantised weight, a label of its format
    read_matrix: MatrixReader | None = None  # decodes a quantised weight, which has neither of the two
    transposed: bool = False  # a quantised weight's shape ends in [inputs, outputs]

    def raw(self, region: tuple[slice, ...] = ()) -> Tensor:
        """Return a part of the tensor, along its first axes, in its stored dtype. A quantised weight gives float32."""
        if self.loaded is not None:
            return self.loaded[region]
        if self.read_matrix is not None:
            return self._dequantise(self.read_matrix, region)
        # The file is opened for each read, so that its mapped pages never pile up in the process beside the weights.
        with safe_open(str(self.path), "pt") as file:
            is_whole = all(len(range(size)[part]) == size for size, part in zip(self.shape, region, strict=False))
            return file.get_tensor(self.name) if is_whole else file.get_slice(self.name)[region]

    def read(self, region: tuple[slice, ...] = ()) -> Tensor:
        """Return a part of a tensor that must hold floats of 16 bits or more."""
        tensor = self.raw(region)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise InputError(
                f"tensor {self.name} is {tensor.dtype}, and has no scale that quantization_config explains"
            )
        return tensor

    def _dequantise(self, read_matrix: MatrixReader, region: tuple[slice, ...]) -> Tensor:
        """Return a part of a quantised weight as floats. Of stacked experts, only those in the region are decoded."""
        cpu = torch.device("cpu")
        if len(self.shape) == 3:
            experts = range(self.shape[0])[region[0] if region else slice(None)]
            values = torch.stack([read_matrix(expert, cpu).dequantise() for expert in experts])
            region = slice(None), *region[1:]
        else:
            values = read_matrix(None, cpu).dequantise()
        return (values.mT if self.transposed else values)[region]


def stored_tensors(paths: Iterable[Path]) -> Iterator[Stored]:
    """Yield every tensor of some safetensors files. Only their headers are read."""
    for path in paths:
        tensors = []
        with reading(f"{path}, which may be cut short"), safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                header = file.get_slice(name)
                tensors.append(Stored(name, tuple(header.get_shape()), path, dtype=header.get_dtype()))
        yield from tensors
