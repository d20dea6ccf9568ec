"""One device's part of an update. All that can fail happens before `write`, and changes nothing that a step reads."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from tritium.engine.weight_update.matching import Home, Place
from tritium.errors import InputError
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.loading.stored import Stored

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool

Pieces = list[tuple[Place, Tensor]]


class Staging:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.taken: dict[int, tuple[str, Pieces]] = {}  # by the id of the first place
        self.plain: Pieces = []
        self.packed: list[tuple[Binding, Tensor, dict[str, Any]]] = []
        self.unfit: list[tuple[Home, Tensor]] = []  # weights that their binding's forms cannot hold

    def take(self, tensor: Stored, places: list[Place], is_lent: bool = False) -> None:
        """Keep this rank's parts, in host memory. One that `is_lent` until `write` is not copied."""
        pieces = []
        for place in places:
            if place.homes:
                slot, part = place.slot, tensor.raw(place.slot.region)
                if part.dtype not in (_FLOATS if slot.target.is_floating_point() else _INTEGERS):
                    wanted = "float16, bfloat16, float32 or float64" if slot.target.is_floating_point() else "integers"
                    raise InputError(f"tensor {tensor.name} is {part.dtype}, and must be {wanted}")
                _check_values(tensor.name, part, slot.target.dtype)
                part = part if is_lent else part.to("cpu", copy=True)
                pieces.append((place, slot.convert(part).reshape(slot.target.shape)))
                if part.is_cuda:  # `write` runs on another stream
                    torch.cuda.current_stream(part.device).synchronize()
        first, earlier = self.taken.setdefault(id(pieces[0][0]), (tensor.name, pieces)) if pieces else ("", [])
        if earlier is not pieces and not all(map(_are_equal, earlier, pieces)):
            raise InputError(f"tensors {first} and {tensor.name} differ, but the model that is running ties them")

    def pack(self) -> None:
        """Once all have been taken. A packed weight gets new forms, with the old values where the update has none."""
        by_homes: defaultdict[tuple[Home, ...], Pieces] = defaultdict(list)
        while self.taken:
            for piece in self.taken.popitem()[1][1]:
                by_homes[piece[0].homes].append(piece)
        bindings = {address: each for each in list(self.kernels.bound.values()) for address in each.packed}
        while by_homes:
            homes, pieces = by_homes.popitem()
            kept: dict[int, Home] = {}
            for home in {id(each.weight): each for each in homes}.values():
                binding = bindings.get(home.weight.data_ptr())
                if binding:
                    self._repack(binding, home, pieces)
                if not binding or binding.reads_plain:
                    kept[id(home.weight)] = home
            self.plain += [(place._replace(homes=(home,)), part) for home in kept.values() for place, part in pieces]

    def write(self) -> bool:
        """Between two steps. Whether any weight has a new address, which only one that is packed on a CPU can have."""
        for place, part in self.plain:
            place.within(place.homes[0].weight).copy_(part)
        for binding, weight, forms in self.packed:
            binding.packed[weight.data_ptr()] = weight, forms
        for home, whole in self.unfit:
            for binding in self.kernels.bound.values():
                binding.packed.pop(home.weight.data_ptr(), None)
            setattr(home.module, home.leaf, nn.Parameter(whole, requires_grad=False))
            home.module.pack(self.kernels)  # type: ignore[operator]
        return bool(self.packed or self.unfit)

    def _repack(self, binding: Binding, home: Home, pieces: Pieces) -> None:
        weight = home.weight
        is_covered = sum(part.numel() for _, part in pieces) == weight.numel()
        whole = weight.new_empty(weight.shape) if is_covered else binding.unpack(weight)
        for place, part in pieces:
            place.within(whole).copy_(part)
        if all(each.accepts(whole) for each in binding.reachable.values()):
            self.packed.append((binding, weight, binding.forms(whole)))
        else:
            self.unfit.append((home, whole))


def _check_values(name: str, part: Tensor, dtype: torch.dtype) -> None:
    """A run that has diverged must not replace good weights. Infinity is taken: some models keep bounds as weights."""
    if part.is_floating_point() and part.numel():
        ends = torch.stack([part.amin(), part.amax()])
        if ends.isnan().any():
            raise InputError(f"tensor {name} has NaN")
        if (ends.isfinite() & ends.to(dtype).isinf()).any():
            raise InputError(f"tensor {name} has values that are too large for {dtype}")


def _are_equal(one: tuple[Place, Tensor], other: tuple[Place, Tensor]) -> bool:
    return torch.equal(one[1], other[1].to(one[1]))
