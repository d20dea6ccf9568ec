"""A fused weight whose parts have different formats, as when a checkpoint quantises q_proj but not k_proj."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.weights.blocks import Block
from tritium.models.weights.formats.base import Copy, WeightFormat
from tritium.models.weights.formats.quantised import Quantised


class Mixed(WeightFormat):
    """Runs of rows, each in a format of its own. Each run takes a launch."""

    def __init__(self, kernels: Kernels, parts: Sequence[WeightFormat]) -> None:
        widths = [part.shape[0] for part in parts]
        super().__init__(kernels, (sum(widths), parts[0].shape[1]))
        self.widths = widths
        self.parts: Any = nn.ModuleList(parts)

    def multiply(self, x: Tensor, bias: Tensor | None, *routing: Any) -> Tensor:
        biases: list[Tensor | None] = [None] * len(self.widths)
        if bias is not None:
            # A copy is aligned, as the kernels that were compiled at start expect.
            biases = [part_bias.clone() for part_bias in bias.split(self.widths)]
        products = [part.multiply(x, part_bias) for part, part_bias in zip(self.parts, biases, strict=True)]
        return torch.cat(products, -1)

    def holds(self, block: Block) -> bool:
        part, block_in_part = self._locate(block)
        return part.holds(block_in_part)

    def copies(self, block: Block) -> list[Copy]:
        part, block_in_part = self._locate(block)
        return part.copies(block_in_part)

    def describe(self) -> str:
        return "in parts that are " + " and ".join(part.describe() for part in self.parts)

    def pack(self, family: str) -> WeightFormat:
        """Pack the quantised parts. A part of floats stays plain, so that an update can write it in place."""
        parts = [part.pack(family) if isinstance(part, Quantised) else part for part in self.parts]
        return Mixed(self.kernels, parts)

    def _locate(self, block: Block) -> tuple[WeightFormat, Block]:
        """Return the part that has the block's rows, and the block with its rows counted from that part's first."""
        first_row = block.first_row
        for part, width in zip(self.parts, self.widths, strict=True):
            if first_row < width:
                return part, block._replace(first_row=first_row)
            first_row -= width
        raise IndexError(f"row {block.first_row} is outside the weight")
