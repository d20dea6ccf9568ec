"""A launch's global memory: its tensors' addresses, the integers in them, and the traffic of its loads and stores."""

from collections import defaultdict
from collections.abc import Collection
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritium.compiler.prediction.facts import Reuse
from tritium.compiler.prediction.ir import element_bytes
from tritium.compiler.prediction.tiles import UNKNOWN, Array, Tile, count_true, elementwise
from tritium.kernels.runtime.registry import MAX_SETTINGS

_ADDRESS_BITS = 50  # storage number n starts at address n << 50; number 0 is memory that no argument names
SECTOR_BYTES = 32  # the least that L2 delivers
_LINE_BYTES = 128
_HASH_FACTOR = 0x9E3779B97F4A7C1
_NUM_DISTANCES = 32


def storage_id(tensor: Tensor) -> int:
    """Return a number that all views of a tensor share, on the meta device too."""
    return int(tensor.untyped_storage()._cdata)


class _Touch(NamedTuple):
    """One load or store, by all the programs that reach it."""

    tile_ids: Array  # equal for programs that touch the same tile
    programs: Array
    num_bytes: Array
    line_fill: float  # the share of the sectors in its cache lines that it asks for


class Memory:
    """Lays a launch's tensors out in one address space, and records which programs touch which tiles.

    `programs` are the numbers of the programs that are followed, of `num_programs` in all. The values in `unwritten`
    storages (see `storage_id`) are not read: a kernel that did not run should have written them.
    """

    def __init__(self, programs: Array, num_programs: int, unwritten: Collection[int]) -> None:
        self.programs = programs
        self.num_programs = num_programs
        self.unwritten = unwritten
        self.tensors: dict[int, Tensor] = {}  # by storage number
        self.touches: defaultdict[tuple[int, bool], list[_Touch]] = defaultdict(list)  # by (number, is a store)
        self.random = np.random.default_rng(0)

    def address_of(self, tensor: Tensor) -> int:
        """Return the address of a tensor's first element."""
        numbers = {storage_id(known): number for number, known in self.tensors.items()}
        number = numbers.get(storage_id(tensor), len(numbers) + 1)
        self.tensors[number] = tensor
        return (number << _ADDRESS_BITS) + int(tensor.storage_offset()) * tensor.element_size()

    def read(self, addresses: Tile, element: str, running: Array) -> Tile:
        """Return the numbers at these addresses, if their tensor has real values."""
        number = self._storage_number(addresses, int(running.argmax()))
        tensor = self.tensors.get(number)
        if tensor is None or tensor.device.type != "cpu" or storage_id(tensor) in self.unwritten:
            return UNKNOWN
        if tensor.is_floating_point() and (element != "f32" or tensor.numel() > MAX_SETTINGS):
            return UNKNOWN
        size = element_bytes(element)
        raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
        values = raw[: len(raw) // size * size].view(f"{element[0]}{size}")
        if not len(values):
            return UNKNOWN
        start = number << _ADDRESS_BITS
        dtype = {"i1": bool, "f32": np.float32}.get(element, np.int64)
        return elementwise(lambda array: values.take((array - start) // size, mode="clip").astype(dtype), addresses)

    def touch(
        self, addresses: Tile, mask: Tile, shape: tuple[int, ...], element: str, repeats: Array, is_store: bool
    ) -> Array:
        """Record an access that each program makes `repeats` times. Return the bytes that each moves to or from L2."""
        num_elements = count_true(mask, shape) * repeats
        fullest = int(num_elements.argmax())
        if not num_elements[fullest]:
            return num_elements
        size = element_bytes(element)
        if addresses.exact:
            useful_bytes, moved_bytes, line_fill = _bytes_per_element(addresses, mask, shape, size, fullest)
            tile_ids = np.broadcast_to(_tile_ids(addresses), num_elements.shape)
        else:
            useful_bytes = size
            moved_bytes = max(size, SECTOR_BYTES / prod(shape))
            line_fill = 1.0
            tile_ids = self.random.integers(1 << 62, size=len(num_elements))

        active = num_elements > 0
        touch = _Touch(tile_ids[active], self.programs[active], num_elements[active] * useful_bytes, line_fill)
        self.touches[self._storage_number(addresses, fullest), is_store].append(touch)
        return num_elements * moved_bytes

    def written(self) -> list[Tensor]:
        """Return the tensors that were stored to."""
        return [self.tensors[number] for number, is_store in self.touches if is_store and number in self.tensors]

    def reuse(self) -> Reuse:
        """Return the bytes that the whole launch touches for the first time, and how soon it touches them again."""
        distinct_bytes = 0.0
        line_bytes = 0.0
        repeated_bytes = np.zeros(_NUM_DISTANCES)
        for (number, is_store), touches in self.touches.items():
            first_bytes, again_bytes = self._first_and_repeated(touches)
            repeated_bytes += again_bytes
            capacity = self.tensors[number].untyped_storage().nbytes() if number in self.tensors else first_bytes
            if first_bytes > capacity:
                # Tiles that look different overlap, as gathered rows do. The launch sweeps the tensor several times.
                programs_per_sweep = self.num_programs * capacity / first_bytes
                repeated_bytes[_distance_class(np.array(programs_per_sweep))] += first_bytes - capacity
            distinct_bytes += min(first_bytes, capacity)
            largest = max(touches, key=lambda touch: touch.num_bytes.sum())
            line_fill = 1.0 if is_store else largest.line_fill  # L2 gathers stores before it writes them
            line_bytes += min(first_bytes, capacity) / line_fill
        return Reuse(distinct_bytes, repeated_bytes, distinct_bytes / line_bytes if line_bytes else 1.0)

    def _first_and_repeated(self, touches: list[_Touch]) -> tuple[float, Array]:
        """Return the bytes of one tensor's distinct tiles, and the bytes touched again in each class of distance."""
        tile_ids = np.concatenate([touch.tile_ids for touch in touches])
        programs = np.concatenate([touch.programs for touch in touches])
        num_bytes = np.concatenate([touch.num_bytes for touch in touches])
        order = np.lexsort((programs, tile_ids))
        tile_ids = tile_ids[order]
        programs = programs[order]
        num_bytes = num_bytes[order]
        is_repeat = np.append(False, tile_ids[1:] == tile_ids[:-1])
        firsts = np.flatnonzero(~is_repeat)

        # A tile that only one run of programs touches has its likes in the runs that are not followed.
        # One that several runs touch is taken to be the same for all.
        scale = self.num_programs / len(self.programs)
        runs = (self.programs - np.arange(len(self.programs)))[np.searchsorted(self.programs, programs)]
        is_shared = np.maximum.reduceat(runs, firsts) > runs[firsts]
        first_bytes = float((np.maximum.reduceat(num_bytes, firsts) * np.where(is_shared, 1, scale)).sum())

        distances = np.diff(programs, prepend=0)[is_repeat]
        repeated = np.bincount(_distance_class(distances), num_bytes[is_repeat], _NUM_DISTANCES).astype(float)
        if repeated.any():
            repeated *= max(scale * num_bytes.sum() - first_bytes, 0) / repeated.sum()
        return first_bytes, repeated

    def _storage_number(self, addresses: Tile, program: int) -> int:
        return (first_address(addresses, program) + (1 << _ADDRESS_BITS - 1)) >> _ADDRESS_BITS


def first_address(addresses: Tile, program: int) -> int:
    """Return the address of the first element of one program's tile."""
    return sum(int(_of_program(part, program).flat[0]) for part in addresses.parts)


def _of_program(part: Array, program: int) -> Array:
    return part[program : program + 1] if len(part) > 1 else part


def _tile_ids(addresses: Tile) -> Array:
    """Return a hash of each program's tile, from its first and last address."""
    flat_parts = [part.reshape(len(part), -1) for part in addresses.parts]
    first = sum(part[:, 0] for part in flat_parts)
    last = sum(part[:, -1] for part in flat_parts)
    return np.asarray(first * _HASH_FACTOR + last)


def _bytes_per_element(
    addresses: Tile, mask: Tile, shape: tuple[int, ...], size: int, program: int
) -> tuple[float, float, float]:
    """Return the distinct bytes, and the bytes of whole sectors, for each unmasked element of one program's tile.

    Repeated addresses lower both. Scattered ones raise the second. The third value is the tile's `line_fill`.
    """
    tile = np.broadcast_to(addresses.map(lambda part: _of_program(part, program)).whole(), (1, *shape))
    if mask.parts:
        tile = tile[np.broadcast_to(mask.map(lambda part: _of_program(part, program)).whole(), tile.shape)]
    ordered = np.sort(tile, axis=None)
    num_distinct = 1 + np.count_nonzero(np.diff(ordered))
    num_sectors = 1 + np.count_nonzero(np.diff(ordered // SECTOR_BYTES))
    num_lines = 1 + np.count_nonzero(np.diff(ordered // _LINE_BYTES))
    moved_bytes = float(num_sectors * SECTOR_BYTES)
    return float(num_distinct * size / tile.size), moved_bytes / tile.size, moved_bytes / int(num_lines * _LINE_BYTES)


def _distance_class(distances: Array) -> Array:
    return np.rint(np.log2(np.maximum(distances, 1))).astype(int)
