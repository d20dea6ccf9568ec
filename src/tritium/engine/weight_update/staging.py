"""One device's part of an update. All that can fail happens before `write`, and changes nothing that a step reads.

A `Slot` says which part of a checkpoint's tensor fills which part of a parameter. A `Block` is a part of a `Weight`'s
matrix, with its new values.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.models.loading.matching import AnySlot
from tritium.models.loading.stored import Stored
from tritium.models.weights.blocks import Block, MatrixReader
from tritium.models.weights.formats.base import Copy, StagedUpdate
from tritium.models.weights.slots import Slot
from tritium.models.weights.weight import Weight, WeightSlot

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool


class _CheckedTensor(NamedTuple):
    """A tensor of an update, which refuses to give values that must not replace good weights."""

    stored: Stored
    target_dtype: torch.dtype

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def read_matrix(self) -> MatrixReader | None:
        return self.stored.read_matrix

    @property
    def transposed(self) -> bool:
        return self.stored.transposed

    def read(self, region: tuple[slice, ...] = ()) -> Tensor:
        """Return a part of the tensor, once its dtype and values have been checked."""
        values = self.stored.raw(region)
        if self.target_dtype.is_floating_point and values.dtype not in _FLOATS:
            raise InputError(f"tensor {self.name} is {values.dtype}, and must be float16, bfloat16, float32 or float64")
        if not self.target_dtype.is_floating_point and values.dtype not in _INTEGERS:
            raise InputError(f"tensor {self.name} is {values.dtype}, and must be integers")
        if values.is_floating_point() and values.numel():
            self._check_range(values)
        return values

    def _check_range(self, values: Tensor) -> None:
        """Refuse the values of diverged training. Infinity is allowed: some models keep bounds as weights."""
        extremes = torch.stack([values.amin(), values.amax()])
        if extremes.isnan().any():
            raise InputError(f"tensor {self.name} has NaN")
        if (extremes.isfinite() & extremes.to(self.target_dtype).isinf()).any():
            raise InputError(f"tensor {self.name} has values that are too large for {self.target_dtype}")


class _TensorParts(NamedTuple):
    """This rank's shards of one tensor."""

    name: str
    slots: list[AnySlot]  # held, so that its id is not given to another list
    copies: list[Copy]  # into plain parameters
    blocks: list[tuple[Weight, Block]]

    def floats(self) -> list[Tensor]:
        block_values = [block.values for _, block in self.blocks if isinstance(block.values, Tensor)]
        return [*(copy.source for copy in self.copies), *block_values]


class Staging:
    """Holds an update in host memory: `take` each tensor, then `prepare`, then `write` between two steps."""

    def __init__(self) -> None:
        self.parts: dict[int, _TensorParts] = {}  # by the id of their list of slots, which tied names share
        self.copies: list[Copy] = []
        self.updates: dict[Weight, StagedUpdate] = {}

    def take(self, tensor: Stored, slots: list[AnySlot], is_borrowed: bool = False) -> None:
        """Check this rank's parts of a tensor and keep them, quantised where the weight is.

        A tensor that `is_borrowed` stays as it is until `write`, so its floats are not copied.
        """
        local_slots = [slot for slot in slots if slot.is_local]
        if not local_slots:
            return
        copies = [_stage_parameter(slot, tensor, is_borrowed) for slot in local_slots if isinstance(slot, Slot)]
        weight_slots = [slot for slot in local_slots if isinstance(slot, WeightSlot)]
        parts = _TensorParts(tensor.name, slots, copies, _stage_blocks(weight_slots, tensor, is_borrowed))
        if tensor.loaded is not None and tensor.loaded.is_cuda:  # `write` runs on another stream
            torch.cuda.current_stream(tensor.loaded.device).synchronize()

        earlier = self.parts.setdefault(id(slots), parts)
        if earlier is not parts:
            _require_equal(earlier, parts)

    def prepare(self) -> None:
        """Once all tensors have been taken, have each weight check its blocks and bring them into its format."""
        blocks_by_weight: defaultdict[Weight, list[Block]] = defaultdict(list)
        # The parts are dropped as they are used, so that the update is never in memory twice.
        while self.parts:
            _, parts = self.parts.popitem()
            self.copies += parts.copies
            for weight, block in parts.blocks:
                blocks_by_weight[weight].append(block)
        while blocks_by_weight:
            weight, blocks = blocks_by_weight.popitem()
            self.updates[weight] = weight.stage_update(blocks)

    @property
    def changes_addresses(self) -> bool:
        """Whether `write` gives any weight new tensors, which it does only on a CPU."""
        return any(update.replace is not None for update in self.updates.values())

    def write(self) -> None:
        """Change the weights. No step may be running."""
        for copy in self.copies:
            copy.run()
        for weight, update in self.updates.items():
            weight.commit_update(update)


def _stage_parameter(slot: Slot, tensor: Stored, is_borrowed: bool) -> Copy:
    values = _CheckedTensor(tensor, slot.target.dtype).read(slot.region)
    if not is_borrowed:
        values = values.to("cpu", copy=True)
    return Copy(slot.target, slot.convert(values).reshape(slot.target.shape))


def _stage_blocks(slots: list[WeightSlot], tensor: Stored, is_borrowed: bool) -> list[tuple[Weight, Block]]:
    """Return the blocks that a tensor gives each weight."""
    staged = []
    blocks: list[Block] = []
    previous_placement = None
    for slot in slots:
        assert slot.placement is not None
        # A tied head takes the blocks that were just read for the embedding.
        if slot.weight.tied_name is None or slot.placement != previous_placement:
            source = _CheckedTensor(tensor, slot.weight.kernels.dtype)
            blocks = [_kept_until_write(block, is_borrowed) for block in slot.weight.read(source, slot.placement)]
        staged += [(slot.weight, block) for block in blocks]
        previous_placement = slot.placement
    return staged


def _kept_until_write(block: Block, is_borrowed: bool) -> Block:
    """Return a block whose values lie in host memory of their own, unless they are borrowed floats."""
    if not isinstance(block.values, Tensor):
        return block._replace(values=block.values.copy_to_host())
    return block if is_borrowed else block._replace(values=block.values.to("cpu", copy=True))


def _require_equal(first: _TensorParts, second: _TensorParts) -> None:
    for first_values, second_values in zip(first.floats(), second.floats(), strict=False):
        if not torch.equal(first_values, second_values.to(first_values)):
            raise InputError(f"tensors {first.name} and {second.name} differ, but the model that is running ties them")
