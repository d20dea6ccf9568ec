"""A weight that is kept in its checkpoint's 16 bits, unpacked, because that changes none of its values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tritium.kernels.linear.quantised import Form, PackedMatrix
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.weights.blocks import Block
from tritium.models.weights.formats.base import Copy, StagedUpdate
from tritium.models.weights.formats.quantised import Quantised
from tritium.models.weights.formats.unquantised import Unquantised, float_copy

_ROWS_AT_ONCE = 1024  # so that a comparison needs little memory


class Narrow(Quantised):
    """16-bit floats, which the quantised op reads with a scale of one. Only a CPU's embedding and head use it."""

    def __init__(self, kernels: Kernels, values: Tensor) -> None:
        """values [outputs, inputs] is float16 or bfloat16."""
        scales = values.new_ones(1, len(values), dtype=kernels.dtype)
        super().__init__(kernels, Form("plain"), PackedMatrix(values, scales, None))

    def holds(self, block: Block) -> bool:
        return isinstance(block.values, Tensor)

    def copies(self, block: Block) -> list[Copy]:
        assert isinstance(block.values, Tensor)
        as_loaded = block._replace(values=block.values.to(self.kernels.dtype))
        return [float_copy(self.codes, as_loaded)]

    def describe(self) -> str:
        return "unquantised"

    def as_tensor(self) -> Tensor:
        return self.codes

    def stage_update(self, blocks: Sequence[Block]) -> StagedUpdate:
        """Update in place if 16 bits hold the new values too, and else go back to the model's dtype."""
        in_place = super().stage_update(blocks)
        if all(is_exact_in(self.codes.dtype, copy.source) for copy in in_place.copies):
            return in_place
        widened = self.codes.to(self.kernels.dtype)
        for block in blocks:
            float_copy(widened, block).run()
        return StagedUpdate([], lambda: Unquantised(self.kernels, widened))


def is_exact_in(dtype: torch.dtype, values: Tensor) -> bool:
    """Return whether `dtype` holds values [rows, columns] as exactly as float32 does."""
    return all(torch.equal(rows.to(dtype).float(), rows.float()) for rows in values.split(_ROWS_AT_ONCE))
