"""Weight-only quantisation: codes of 4 or 8 bits with scales and zeros, which the kernels decode as they multiply.

The *codes* are the quantised values, and the *zeros* their zero points. A `Form` is the quantisation type: the kind of
code, the group size, and whether there are zeros.
"""

from typing import Any

from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.linear.integer import can_multiply
from tritium.kernels.linear.quantised import BITS, Form, PackedMatrix, quantised_experts, quantised_linear
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.weights.blocks import Block, describe_quantised
from tritium.models.weights.formats.base import Copy, WeightFormat
from tritium.models.weights.formats.integer import IntegerPanels
from tritium.models.weights.quantised_matrix import QuantisedMatrix
from tritium.models.weights.slots import frozen


class Quantised(WeightFormat):
    """The tensors of the op `quantised_linear`, or of `quantised_experts` with the experts as a first axis."""

    def __init__(self, kernels: Kernels, form: Form, tensors: PackedMatrix, input_order: Tensor | None = None) -> None:
        """input_order [inputs] gives the input that each column takes, for a weight in activation order."""
        codes = tensors.codes
        num_inputs = codes.shape[-1] * codes.element_size() * 8 // BITS[form.kind]
        super().__init__(kernels, (*codes.shape[:-1], num_inputs))
        self.form = form
        self.codes = frozen(codes)
        self.scales = frozen(tensors.scales)
        self.zeros = None if tensors.zeros is None else frozen(tensors.zeros)
        self.output_scales = None if tensors.output_scales is None else frozen(tensors.output_scales)
        self.input_order = None if input_order is None else frozen(input_order)
        self.product = kernels.bind(quantised_experts if codes.ndim == 3 else quantised_linear)

    @staticmethod
    def allocate(kernels: Kernels, shape: tuple[int, ...], like: QuantisedMatrix) -> "Quantised":
        """Return a weight of zeros that can hold blocks in the encoding of `like`."""
        *experts, num_outputs, num_inputs = shape
        if experts and like.input_order is not None:
            raise InputError("experts in activation order (desc_act, actorder) are not supported")
        num_groups = like.scales.shape[1]
        codes = like.codes.new_zeros(*experts, num_outputs, num_inputs * BITS[like.kind] // 8)
        scales = like.scales.new_zeros(*experts, num_groups, num_outputs)
        zeros = None if like.zeros is None else like.zeros.new_zeros(scales.shape)
        output_scales = None if like.output_scales is None else like.output_scales.new_zeros(*experts, num_outputs)
        return Quantised(kernels, like.form, PackedMatrix(codes, scales, zeros, output_scales), like.input_order)

    def multiply(self, x: Tensor, bias: Tensor | None, *routing: Any) -> Tensor:
        if self.input_order is not None:
            x = x.index_select(-1, self.input_order)
        form = self.form
        weight = (self.codes, self.scales, self.zeros)
        return self.product(x, *weight, bias, form.kind, form.group, *routing, self.output_scales)

    def holds(self, block: Block) -> bool:
        return block.is_encoded_as(self.form, self.scales.dtype, self.input_order)

    def copies(self, block: Block) -> list[Copy]:
        """Pack the block as the kernels read it, and return a copy for each of its tensors."""
        assert isinstance(block.values, QuantisedMatrix)
        packed = block.values.pack()
        copies = [
            Copy(block.of_expert(self.codes)[block.rows], packed.codes),
            Copy(block.of_expert(self.scales)[:, block.rows], packed.scales),
        ]
        if self.zeros is not None and packed.zeros is not None:
            copies.append(Copy(block.of_expert(self.zeros)[:, block.rows], packed.zeros))
        if self.output_scales is not None and packed.output_scales is not None:
            copies.append(Copy(block.of_expert(self.output_scales)[block.rows], packed.output_scales))
        return copies

    def describe(self) -> str:
        return describe_quantised(self.form, self.scales, self.input_order)

    def pack(self, family: str) -> WeightFormat:
        """Return the weight in the layout of the integer products, if the engine uses them and they take it."""
        if not self.kernels.int8_activations or not can_multiply(self.form, *self.shape[-2:]):
            return self
        tensors = PackedMatrix(self.codes, self.scales, self.zeros)
        return IntegerPanels(self.kernels, self.shape, self.form, tensors, self.input_order)
