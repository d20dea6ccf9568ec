"""Weights of floats in the model's dtype: as one plain tensor, or packed for a CPU's kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.linear.normed import normed_linear
from tritium.kernels.linear.op import linear
from tritium.kernels.moe.expert_linear import expert_linear
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.weights.blocks import Block
from tritium.models.weights.formats.base import Copy, NormInputs, StagedUpdate, WeightFormat
from tritium.models.weights.slots import frozen

# A product that does the norm repeats it in every program, for each token. With more tokens a launch is cheaper.
_MAX_NORMED_TOKENS = 4


class Unquantised(WeightFormat):
    """One tensor of floats, [outputs, inputs] or [experts, outputs, inputs]."""

    def __init__(self, kernels: Kernels, values: Tensor, product: Binding | None = None) -> None:
        """`product` is by default the op `linear`, or `expert_linear` for experts."""
        super().__init__(kernels, tuple(values.shape))
        self.values = frozen(values)
        self.product = product or kernels.bind(expert_linear if values.ndim == 3 else linear)
        self.normed_product = kernels.bind(normed_linear) if kernels.fuses_products else None

    def multiply(self, x: Tensor, bias: Tensor | None, *routing: Any) -> Tensor:
        return self.product(x, self.values, bias, *routing)

    def takes_norm(self, x: Tensor) -> bool:
        # Compiled layers take any number of tokens, so they do not branch on it.
        return self.normed_product is not None and not torch.compiler.is_compiling() and len(x) <= _MAX_NORMED_TOKENS

    def multiply_normed(self, norm: NormInputs, bias: Tensor | None, gated: bool) -> tuple[Tensor, Tensor]:
        assert self.normed_product is not None
        return self.normed_product(*norm, self.values, bias, gated)

    def holds(self, block: Block) -> bool:
        return isinstance(block.values, Tensor)

    def copies(self, block: Block) -> list[Copy]:
        return [float_copy(self.values, block)]

    def describe(self) -> str:
        return "unquantised"

    def as_tensor(self) -> Tensor:
        return self.values

    def pack(self, family: str) -> WeightFormat:
        """Hand the values to dispatch, which may keep them in faster layouts and drop the plain tensor."""
        product, values = self.kernels.adopt(self.product.op, self.values, family)
        if values.data_ptr() in product.packed:
            return Packed(self.kernels, values, product)
        return Unquantised(self.kernels, values, product)


class Packed(Unquantised):
    """Floats in the layouts of the implementations that multiply by them. Only a CPU's implementations have any.

    The binding holds those layouts, under the address of `values`. Unless an implementation reads the plain tensor
    too, `values` is only a placeholder.
    """

    def takes_norm(self, x: Tensor) -> bool:
        return False

    def pack(self, family: str) -> WeightFormat:
        return self

    def stage_update(self, blocks: Sequence[Block]) -> StagedUpdate:
        """Pack the weight anew, with the old values wherever the blocks have none."""
        self.check_holds(blocks)
        updated = self._updated_values(blocks)
        address = self.values.data_ptr()
        if not all(implementation.accepts(updated) for implementation in self.product.reachable.values()):

            def unpack() -> WeightFormat:
                """Start again from plain values, so that dispatch chooses implementations that can hold them."""
                del self.product.packed[address]
                return Unquantised(self.kernels, updated)

            return StagedUpdate([], unpack)

        layouts = self.product.forms(updated)

        def swap_layouts() -> WeightFormat:
            self.product.packed[address] = self.values, layouts
            return self

        copies = super().stage_update(blocks).copies if self.product.reads_plain else []
        return StagedUpdate(copies, swap_layouts)

    def _updated_values(self, blocks: Sequence[Block]) -> Tensor:
        """Return a plain copy of the weight with the blocks in their places."""
        num_new_rows = sum(block.rows.stop - block.rows.start for block in blocks)
        if num_new_rows == self.values.shape[:-1].numel():
            updated = self.values.new_empty(self.shape)
        else:
            updated = self.product.unpack(self.values)
        for block in blocks:
            float_copy(updated, block).run()
        return updated


def float_copy(values: Tensor, block: Block) -> Copy:
    """Return the copy that puts a block of floats in its place in a plain tensor."""
    assert isinstance(block.values, Tensor)
    return Copy(block.of_expert(values)[block.rows], block.values)
