"""A checkpoint's tensors, before they are read."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from tritium.errors import InputError
from tritium.models.loading.checkpoint import reading
from tritium.models.loading.quantised.matrix import Matrix


class Stored(NamedTuple):
    name: str
    shape: tuple[int, ...]
    path: Path | None = None
    loaded: Tensor | None = None  # instead of a path
    dtype: str = ""  # as safetensors names it; for a quantised weight, a text that is equal for equal forms
    # Instead of either, for the tensors of one quantised weight: from an expert's number or None, and a device.
    matrix: Callable[[int | None, torch.device], Matrix] | None = None
    transposed: bool = False  # the shape of that weight ends [inputs, outputs]

    def raw(self, region: tuple[slice, ...] = ()) -> Tensor:
        if self.loaded is not None:
            return self.loaded[region]
        if self.matrix:
            cpu, is_stacked = torch.device("cpu"), len(self.shape) == 3
            whole = torch.stack([self.matrix(i, cpu).floats() for i in range(self.shape[0])]) if is_stacked else None
            whole = self.matrix(None, cpu).floats() if whole is None else whole
            return (whole.mT if self.transposed else whole)[region]
        # Opened for each tensor, so that the file's mapped pages never pile up in the process beside the weights.
        with safe_open(str(self.path), "pt") as file:
            is_all = all(len(range(size)[part]) == size for size, part in zip(self.shape, region, strict=False))
            return file.get_tensor(self.name) if is_all else file.get_slice(self.name)[region]

    def read(self, region: tuple[slice, ...] = ()) -> Tensor:
        tensor = self.raw(region)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise InputError(
                f"tensor {self.name} is {tensor.dtype}, and has no scale that quantization_config explains"
            )
        return tensor


def stored_tensors(paths: Iterable[Path]) -> Iterator[Stored]:
    for path in paths:
        with reading(f"{path}, which may be cut short"), safe_open(path, "pt") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            yield from [Stored(name, tuple(e.get_shape()), path, dtype=e.get_dtype()) for name, e in parts.items()]
