"""`Layout`, the base class of the ways in which checkpoints store a quantised weight, and shared decoding steps.

The *codes* are the stored low-bit values, and the *zeros* their zero points. A `Scheme` is the parsed
`quantization_config`.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.linear.quantised import split_bytes
from tritium.kernels.runtime.language import cdiv
from tritium.models.loading.quantised.schemes import Scheme
from tritium.models.loading.quantised.window import COLUMNS, ROWS, AxesByRole, Window
from tritium.models.loading.stored import Stored
from tritium.models.weights.quantised_matrix import SPLIT_ORDER_REFUSAL, QuantisedMatrix

# Returns one of a weight's tensors, or one expert's part of it, by its role.
ReadPart = Callable[[str], Tensor]


@dataclass(frozen=True)
class TensorNames:
    """The names of one quantised weight's tensors, by their role, such as codes, scales or zeros."""

    weight: str  # what the weight is called when it is not quantised
    required: dict[str, str]
    optional: dict[str, str]
    transposed: bool = False  # the names show that experts are stacked as [experts, inputs, outputs]


class Layout:
    """One quantised weight, as the tensors in which a quantisation method stores it."""

    def __init__(self, scheme: Scheme, parts: Mapping[str, Stored]) -> None:
        """`parts` has the weight's tensors by their role."""
        self.scheme = scheme
        self.parts = parts
        self.window: Window | None = None  # the part that `decode` is given, unless that is the whole weight

    @classmethod
    def find(cls, scheme: Scheme, codes: Stored, tensors: Mapping[str, Stored]) -> TensorNames | None:
        """Return the names of a weight's tensors, or None if `codes` does not hold codes in this layout."""
        raise NotImplementedError

    def shape(self) -> tuple[int, ...]:
        """Return the shape of the weight: [outputs, inputs] or [experts, outputs, inputs]."""
        raise NotImplementedError

    def num_groups(self, shape: tuple[int, ...]) -> int:
        """Return how many scales a row of the weight has."""
        raise NotImplementedError

    def decode(self, read: ReadPart, num_outputs: int, num_inputs: int) -> QuantisedMatrix:
        """Return the weight, or one expert's, from the tensors that `read` gives."""
        raise NotImplementedError

    def axes(self, num_outputs: int, num_inputs: int) -> AxesByRole:
        """Return what the axes of the weight's tensors run along. Without any, every rank reads the weight whole."""
        return {}

    def within(self, window: Window) -> "Layout":
        """Return the layout that decodes only a window of the weight, from the window's parts of its tensors."""
        layout = copy.copy(self)
        layout.window = window
        return layout

    def block_size(self, axis: int, size: int, num_scales: int) -> int:
        """Return how many of `size` ROWS or COLUMNS share each of `num_scales` scales, or 0 if all share one."""
        if num_scales <= 1:
            return 0
        if self.window is not None:
            return self.window.block_size(axis)
        for block in self.scheme.blocks:
            # With a size that the config declares, the last block may be partial.
            if block[axis] and cdiv(size, block[axis]) == num_scales:
                return block[axis]
        if size % num_scales == 0:
            return size // num_scales
        raise ValueError(f"{num_scales} scales do not fit {size} {'rows' if axis == ROWS else 'columns'}")

    def in_activation_order(self, matrix: QuantisedMatrix, read: ReadPart) -> QuantisedMatrix:
        """Sort a matrix's columns by group, if a tensor gives each input's group (g_idx) and they are out of order."""
        if "groups" not in self.parts:
            return matrix
        groups = read("groups").long()
        num_inputs = matrix.codes.shape[1]
        usual_groups = torch.arange(num_inputs, device=groups.device) // (matrix.group_size or num_inputs)
        if self.window is not None and self.window.block_size(COLUMNS):
            usual_groups += self.window.columns.start // self.window.block_size(COLUMNS)
        is_unset = bool((groups == -1).all())
        if is_unset or torch.equal(groups, usual_groups):
            return matrix
        if self.window is not None and self.window.cuts_columns:
            raise InputError(SPLIT_ORDER_REFUSAL)
        sorted_groups, input_order = groups.sort(stable=True)
        if not torch.equal(sorted_groups, usual_groups):
            raise ValueError("its g_idx does not give each group as many inputs")
        return matrix._replace(codes=matrix.codes[:, input_order], input_order=input_order.int())


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Return a byte for each code of 4 or 8 bits in some int32 words, along the last axis, from each word's low end."""
    packed_bytes = words.contiguous().view(torch.uint8)
    return split_bytes(packed_bytes) if bits == 4 else packed_bytes


def from_unsigned(codes: Tensor, zeros: Tensor | None, bits: int) -> tuple[Tensor, Tensor | None]:
    """Convert unsigned codes and zeros, as all packed layouts have them, to the kernels' int4 or int8.

    Zeros that all lie at the middle of the range are dropped, since that is what the kernels assume without any.
    """
    midpoint = 1 << (bits - 1)
    if zeros is not None and bool((zeros == midpoint).all()):
        zeros = None
    if bits == 8:  # the kernels' int8 is signed
        codes = codes ^ midpoint
        zeros = None if zeros is None else zeros ^ midpoint
    return codes, None if zeros is None else zeros.view(torch.int8)


def qweight_names(codes: Stored) -> TensorNames | None:
    """Return the names of a matrix's tensors as AWQ and GPTQ both store them, or None if `codes` is no `qweight`."""
    module, _, leaf = codes.name.rpartition(".")
    if leaf != "qweight" or len(codes.shape) != 2:
        return None
    required = {"scales": f"{module}.scales", "zeros": f"{module}.qzeros"}
    return TensorNames(f"{module}.weight", required, {"groups": f"{module}.g_idx"})
