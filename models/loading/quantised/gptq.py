"""GPTQ's layout: `qweight` [words, outputs], `scales` [groups, outputs], `qzeros` [groups, words] and `g_idx`.

The *codes* are the stored low-bit values, the *zeros* their zero points, and a *word* is an int32 of several codes.
"""

from collections.abc import Mapping

import torch

from tritium.models.loading.quantised.layout import (
    Layout,
    ReadPart,
    TensorNames,
    from_unsigned,
    qweight_names,
    unpack_words,
)
from tritium.models.loading.quantised.schemes import Scheme
from tritium.models.loading.quantised.window import COLUMNS, ROWS, AxesByRole, Axis
from tritium.models.loading.stored import Stored
from tritium.models.weights.quantised_matrix import QuantisedMatrix

# A word with a one in each of its codes, by the bits of a code.
_ONES = {4: 0x11111111, 8: 0x01010101}


class GPTQLayout(Layout):
    """Codes of 4 or 8 bits, packed along the inputs, with zeros that are packed along the outputs."""

    @classmethod
    def find(cls, scheme: Scheme, codes: Stored, tensors: Mapping[str, Stored]) -> TensorNames | None:
        return qweight_names(codes) if scheme.method == "gptq" else None

    def shape(self) -> tuple[int, ...]:
        num_words, num_outputs = self.parts["codes"].shape
        # The scales have a column for each output and the zeros one for each word, so their ratio is a word's codes.
        return num_outputs, num_words * self.parts["scales"].shape[1] // self.parts["zeros"].shape[1]

    def num_groups(self, shape: tuple[int, ...]) -> int:
        return self.parts["scales"].shape[0]

    def axes(self, num_outputs: int, num_inputs: int) -> AxesByRole:
        codes_per_word = num_inputs // self.parts["codes"].shape[0]
        groups = Axis(COLUMNS, self.block_size(COLUMNS, num_inputs, self.num_groups(self.shape())))
        return {
            "codes": (Axis(COLUMNS, codes_per_word), Axis(ROWS, 1)),
            "scales": (groups, Axis(ROWS, 1)),
            "zeros": (groups, Axis(ROWS, codes_per_word)),
            "groups": (Axis(COLUMNS, 1),),
        }

    def decode(self, read: ReadPart, num_outputs: int, num_inputs: int) -> QuantisedMatrix:
        """Unpack the codes and zeros, and sort the columns if they are in activation order."""
        bits = 32 * len(read("codes")) // num_inputs
        if bits not in _ONES:
            raise ValueError(f"its codes have {bits} bits")
        scales = read("scales").t()
        # GPTQ v1 subtracts one from each zero of a whole word, so a zero of 0 borrows from its neighbour.
        stored_zeros = unpack_words(read("zeros") + self.scheme.zero_offset * _ONES[bits], bits).t()
        codes, zeros = from_unsigned(unpack_words(read("codes").t(), bits), stored_zeros, bits)
        if bits == 4 and self.scheme.dense and self.scheme.dense.has_zeros:
            # All weights of an asymmetric checkpoint keep their zeros, so that they have one quantisation type.
            zeros = stored_zeros.view(torch.int8)
        group_size = self.block_size(COLUMNS, num_inputs, scales.shape[1])
        return self.in_activation_order(QuantisedMatrix(f"int{bits}", codes, scales, zeros, group_size), read)
