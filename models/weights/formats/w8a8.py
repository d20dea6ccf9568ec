"""FP8 weights whose activations are rounded to FP8 too (W8A8), so that the product runs on FP8 tensor cores.

The codes and scales lie as in `Quantised`. The activations' scales follow the weight's: one for each group of inputs
if it has groups, and else one for each token, or the checkpoint's static scale.
"""

from typing import Any

import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.attention.fp8_cache import FP8
from tritium.kernels.fp8.experts import fp8_experts
from tritium.kernels.fp8.fused import add_rms_norm_fp8, silu_gate_fp8
from tritium.kernels.fp8.gemv import fp8_gemv
from tritium.kernels.fp8.linear import fp8_linear
from tritium.kernels.fp8.quantise import quantise_fp8
from tritium.kernels.fp8.tiles import share_scales
from tritium.kernels.layers.gated_activation import silu_gate
from tritium.kernels.linear.quantised import Form, PackedMatrix
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.weights.blocks import Block
from tritium.models.weights.formats.base import Copy, NormInputs
from tritium.models.weights.formats.quantised import Quantised
from tritium.models.weights.quantised_matrix import FP8Activations, QuantisedMatrix
from tritium.models.weights.shard import Shard
from tritium.models.weights.slots import frozen

_BLOCK_ROWS = 128  # the outputs that share their scales in a block-scaled checkpoint
_GROUP_SIZES = (0, 32, 64, 128)  # tensor cores take 32 inputs at a time
_ROW_ALIGNMENT = 16  # bytes, which asynchronous copies need


class _CopyLargest(Copy):
    """A copy of the largest value that the source has by then."""

    def run(self) -> None:
        self.target.copy_(self.source.amax())


class W8A8(Quantised):
    """The tensors of the op `fp8_linear`, or of `fp8_experts` with the experts as a first axis."""

    def __init__(self, kernels: Kernels, form: Form, tensors: PackedMatrix, activations: FP8Activations) -> None:
        super().__init__(kernels, form, tensors._replace(scales=tensors.scales.float()))
        is_dense = len(self.shape) == 2
        # So many outputs have equal scales, which saves the kernels work. Loading lowers it if the values differ.
        self.scale_rows = _BLOCK_ROWS if form.group else 1

        # The modules of a fused layer share their input, so it takes the largest of their static scales. Experts'
        # inputs are scaled by token instead, so that a result does not depend on which experts share a rank.
        self.declared_scales: Tensor | None = None  # [outputs]
        self.static_scale: Tensor | None = None  # [1]
        if activations.scale is not None and is_dense and not form.group:
            self.declared_scales = frozen(self.scales.new_zeros(self.shape[0]))
            self.static_scale = frozen(self.scales.new_full((1,), activations.scale))

        self.quantise = kernels.bind(quantise_fp8)
        self.product = kernels.bind(fp8_linear if is_dense else fp8_experts)
        self.gemv = kernels.bind(fp8_gemv)
        self.norm_and_quantise = kernels.bind(add_rms_norm_fp8)
        self.gate_and_quantise = kernels.bind(silu_gate_fp8)
        self.gate = kernels.bind(silu_gate)

    @staticmethod
    def can_hold(form: Form, num_inputs: int) -> bool:
        """Return whether the FP8 products take a weight of this form and width."""
        return form == Form("fp8", form.group) and form.group in _GROUP_SIZES and num_inputs % _ROW_ALIGNMENT == 0

    @staticmethod
    def of_random(
        kernels: Kernels, form: Form, tensors: PackedMatrix, activations: FP8Activations, shard: Shard
    ) -> "W8A8":
        """Return a weight of random values whose outputs share scales as a checkpoint's would on this rank."""
        weight = W8A8(kernels, form, tensors, activations)
        edges = [share.start for share in shard.rows] + [share.size for share in shard.rows[:-1]]
        if any(edge % _BLOCK_ROWS for edge in edges):
            weight.scale_rows = 1
        weight.scales.copy_(share_scales(weight.scales, weight.scale_rows))
        return weight

    def multiply(self, x: Tensor, bias: Tensor | None, *routing: Any) -> Tensor:
        if x.ndim == 2 and self._is_gemv(x):
            weight = self.codes.view(FP8), self.scales, bias, self.form.group, self.scale_rows
            return self.gemv(x, self.static_scale, *weight)
        x_codes, x_scales = self.quantise(x.flatten(0, -2), self.static_scale, self.form.group)
        if routing:
            return self._multiply_codes(x_codes.view(x.shape), x_scales, bias, *routing)
        return self._multiply_codes(x_codes, x_scales, bias).view(*x.shape[:-1], self.shape[0])

    def takes_norm(self, x: Tensor) -> bool:
        return self.kernels.fuses_products and not self._is_gemv(x)

    def multiply_normed(self, norm: NormInputs, bias: Tensor | None, gated: bool) -> tuple[Tensor, Tensor]:
        x_codes, x_scales, total = self.norm_and_quantise(*norm, self.static_scale, self.form.group)
        out = self._multiply_codes(x_codes, x_scales, bias)
        return self.gate(out) if gated else out, total

    def takes_gate(self, gate_up: Tensor) -> bool:
        return self.kernels.fuses_products and not self._is_gemv(gate_up)

    def multiply_gated(self, gate_up: Tensor, bias: Tensor | None) -> Tensor:
        x_codes, x_scales = self.gate_and_quantise(gate_up, self.static_scale, self.form.group)
        return self._multiply_codes(x_codes, x_scales, bias)

    def _is_gemv(self, x: Tensor) -> bool:
        # Compiled layers take any number of tokens, so they do not branch on it.
        return self.kernels.fuses_products and not torch.compiler.is_compiling() and len(x) == 1

    def _multiply_codes(self, x_codes: Tensor, x_scales: Tensor, bias: Tensor | None, *routing: Any) -> Tensor:
        weight = self.codes.view(FP8), self.scales, bias, self.form.group, self.scale_rows
        return self.product(x_codes, x_scales, *weight, self.kernels.dtype, *routing)

    def holds(self, block: Block) -> bool:
        matrix = block.values
        return isinstance(matrix, QuantisedMatrix) and matrix.form == self.form and matrix.input_order is None

    def write(self, block: Block) -> None:
        if not self._shares_scales(block):
            self.scale_rows = 1
        super().write(block)

    def copies(self, block: Block) -> list[Copy]:
        assert isinstance(block.values, QuantisedMatrix)
        if not self._shares_scales(block):
            raise InputError(
                f"tensor {block.name} has scales that differ within {self.scale_rows} outputs, and those of the model "
                "that is running do not; an update cannot change a weight's format"
            )
        copies = super().copies(block)
        activations = block.values.activations
        if self.declared_scales is not None and self.static_scale is not None and activations and activations.scale:
            copies.append(Copy(self.declared_scales[block.rows], self.static_scale.new_tensor(activations.scale)))
            copies.append(_CopyLargest(self.static_scale, self.declared_scales))
        return copies

    def _shares_scales(self, block: Block) -> bool:
        """Return whether each `scale_rows` outputs of the weight have equal scales within a block."""
        assert isinstance(block.values, QuantisedMatrix)
        if self.scale_rows == 1:
            return True
        scales = block.values.scales.t().float()
        return block.first_row % self.scale_rows == 0 and torch.equal(scales, share_scales(scales, self.scale_rows))
