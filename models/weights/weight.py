"""The weight of a matrix product: an object that knows its shard and its format, and can load and multiply.

Its *format* is the way in which it lies in memory: plain, packed or quantised. A `Form` is a quantisation type, such as
int4 in groups of 128. A `Block` is a run of its rows, as read from a checkpoint.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.linear.quantised import Form, random_weight
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Inputs
from tritium.models.weights.blocks import Block, Placement, Source, read_and_quantise, read_floats, read_quantised
from tritium.models.weights.formats.base import StagedUpdate, WeightFormat
from tritium.models.weights.formats.choice import load_dense, load_experts, random_format
from tritium.models.weights.formats.deferred import Deferred
from tritium.models.weights.formats.unquantised import Unquantised
from tritium.models.weights.quantised_matrix import FP8Activations, group_size_within
from tritium.models.weights.rounding import SCALE_DTYPES
from tritium.models.weights.shard import Shard
from tritium.models.weights.slots import Slot, parameter

# Called with a product's input and its result, and for experts also with its own grouping of the tokens.
# It returns the new result, and may add to the old one in place.
Adapter = Callable[..., Tensor]


class Weight(nn.Module):
    """One rank's shard of a matrix [outputs, inputs], in whatever format it was loaded.

    A layer creates it, the loader calls `load` and then `pack`, and each step calls `multiply`. A weight update calls
    `read` and `stage_update` while steps go on, and `commit_update` between two of them.
    """

    def __init__(
        self, kernels: Kernels, shard: Shard, *, quantisable: bool = True, tied_to: Tensor | None = None
    ) -> None:
        """A weight that is not `quantisable` always holds floats. `tied_to` is a parameter to share."""
        super().__init__()
        self.kernels = kernels
        self.shard = shard
        self.shape = shard.shape
        # Codes of 4 bits lie two to a byte, so a row of odd length cannot be quantised.
        self.is_quantisable = quantisable and kernels.defers_weights and shard.columns.size % 2 == 0
        self.quantise_to: Form | None = None  # floats are rounded to this as they are read; the loader sets it
        self.tied_name: str | None = None  # the tensor of another module that fills this weight; the loader sets it
        self.adapter: Adapter | None = None
        self.tuning_family: str | None = None  # set by `pack`

        self.format: WeightFormat
        if tied_to is not None:
            self.share_parameter(tied_to)
        elif self.is_quantisable:
            self.format = Deferred(kernels, self.shape)
        else:
            self._allocate_floats()

    @property
    def is_deferred(self) -> bool:
        """Whether the weight has no format yet."""
        return isinstance(self.format, Deferred)

    @property
    def is_plain(self) -> bool:
        """Whether `multiply` is a product with one plain tensor and nothing else, which a fused kernel can replace."""
        return type(self.format) is Unquantised and self.adapter is None

    @property
    def is_elsewhere(self) -> bool:
        """Whether the weight belongs to another pipeline stage, and so lies on the meta device."""
        return next(self.parameters()).device.type != self.kernels.device.type

    def share_parameter(self, values: Tensor) -> None:
        """Hold `values` itself, unquantised, as a head that is tied to the embedding does."""
        if values.ndim == 2 and values.stride() == (0, 0) and values.numel() > 1:
            raise InputError("a weight cannot be tied to one that may be quantised; tie it to an Embedding's")
        self.is_quantisable = False
        self.format = Unquantised(self.kernels, values)

    def attach_adapter(self, adapter: Adapter) -> None:
        """Pass every later product through `adapter`, whatever the format is. Call it before the warm-up."""
        self.adapter = adapter

    def multiply(self, x: Tensor, bias: Tensor | None, *routing: Any) -> Tensor:
        """Apply the weight: return x [tokens, inputs] times its transpose, plus bias [outputs]."""
        out = self.format.multiply(x, bias)
        return out if self.adapter is None else self.adapter(x, out)

    def read(self, source: Source, placement: Placement) -> Iterator[Block]:
        """Yield this rank's part of a tensor as blocks, quantised if the weight is to hold them so."""
        if self.is_quantisable and source.read_matrix is not None:
            return read_quantised(source, placement, self.kernels.device)
        if self.quantise_to is not None:
            return read_and_quantise(source, placement, self.quantise_to, self.kernels.device)
        return read_floats(source, placement)

    def load(self, sources: Iterable[tuple[Source, Placement]]) -> None:
        """Fill the weight from all of its tensors. A deferred weight takes the format in which they are read."""
        blocks = (block for source, placement in sources for block in self.read(source, placement))
        if not self.is_deferred:
            for block in blocks:
                self.format.write(block)
        elif self.shard.num_experts is None:
            self.format = load_dense(self.kernels, self.shape, blocks)
        else:
            self.format = load_experts(self.kernels, self.shape, blocks)

    def load_random(self, form: Form | None, inputs: Inputs, activations: FP8Activations | None = None) -> None:
        """Give a deferred weight random codes of a form or, without one, floats that are left unfilled."""
        if form is None:
            self._allocate_floats()
            return
        # The tensors are those that real values would get, so that an update can replace them.
        columns = self.shard.columns
        group_size = group_size_within(form.group or columns.whole, columns.start, columns.start + columns.size)
        form = form._replace(group=group_size)
        tensors = random_weight(inputs, form, *self.shape)
        if self.quantise_to is not None:
            tensors = tensors._replace(scales=tensors.scales.to(SCALE_DTYPES[form.kind]))
        self.format = random_format(self.kernels, self.shard, form, tensors, activations)

    def pack(self, family_of: Callable[[Tensor], str]) -> None:
        """Let the format take a faster layout after loading. `family_of` gives the tuning key for a plain weight."""
        self.tuning_family = family_of(torch.empty(self.shape, dtype=self.kernels.dtype, device="meta"))
        self.format = self.format.pack(self.tuning_family)

    def stage_update(self, blocks: Sequence[Block]) -> StagedUpdate:
        """Check and prepare new values for some rows. Nothing changes until `commit_update`."""
        return self.format.stage_update(blocks)

    def commit_update(self, update: StagedUpdate) -> None:
        """Make a staged update, between two steps. Addresses change only if it has a `replace`."""
        for copy in update.copies:
            copy.run()
        if update.replace is not None:
            self.format = update.replace()
            if self.tuning_family is not None:
                self.format = self.format.pack(self.tuning_family)

    def _allocate_floats(self) -> None:
        values = parameter(self.kernels, *self.shape)
        for rows in self.shard.padding_rows():
            values[..., rows, :].zero_()
        self.format = Unquantised(self.kernels, values)


class WeightSlot(NamedTuple):
    """Says which part of a checkpoint's tensor fills which part of a `Weight`, as a `Slot` does for a parameter."""

    name: str  # of the tensor; several slots may read one tensor
    shape: tuple[int, ...]  # of the whole tensor, as stored
    weight: Weight
    placement: Placement | None  # None if the tensor is an expert of another rank

    @property
    def is_local(self) -> bool:
        """Whether this rank reads anything for the slot."""
        if self.placement is None or self.weight.is_elsewhere:
            return False
        return self.placement.rows.stop > self.placement.rows.start


class WeightLayer(nn.Module):
    """A layer whose tensor `weight` in a checkpoint is held by the `Weight` in `matrix`."""

    matrix: Weight

    @property
    def weight(self) -> Tensor:
        """The plain tensor, or a placeholder of its shape if it is packed or quantised. Assigning to it ties it."""
        return self.matrix.format.as_tensor()

    def slots(self, name: str) -> Iterator[Slot | WeightSlot]:
        """Yield the slots through which a checkpoint fills the layer, given its name there."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        # A property's setter would never run, because `nn.Module` takes every parameter that is assigned.
        if name == "weight":
            self.matrix.share_parameter(value)
        else:
            super().__setattr__(name, value)
