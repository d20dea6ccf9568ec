"""AWQ's GEMM layout: `qweight` [inputs, outputs / 8], `scales` [groups, outputs] and `qzeros` [groups, outputs / 8]."""

from collections.abc import Mapping

import torch
from einops import rearrange
from torch import Tensor

from tritium.models.loading.quantised.layout import Layout, ReadPart, TensorNames, qweight_names, unpack_words
from tritium.models.loading.quantised.schemes import Scheme
from tritium.models.loading.quantised.window import COLUMNS, ROWS, AxesByRole, Axis
from tritium.models.loading.stored import Stored
from tritium.models.weights.quantised_matrix import QuantisedMatrix

_CODES_PER_WORD = 8


class AWQLayout(Layout):
    """AWQ's 4-bit values (codes) and their zero points, packed along the outputs."""

    @classmethod
    def find(cls, scheme: Scheme, codes: Stored, tensors: Mapping[str, Stored]) -> TensorNames | None:
        return qweight_names(codes) if scheme.method == "awq" else None

    def shape(self) -> tuple[int, ...]:
        num_inputs, num_words = self.parts["codes"].shape
        return num_words * _CODES_PER_WORD, num_inputs

    def num_groups(self, shape: tuple[int, ...]) -> int:
        scales_shape = self.parts["scales"].shape
        return scales_shape[0] if scales_shape else 1

    def axes(self, num_outputs: int, num_inputs: int) -> AxesByRole:
        groups = Axis(COLUMNS, self.block_size(COLUMNS, num_inputs, self.num_groups(self.shape())))
        words = Axis(ROWS, _CODES_PER_WORD)
        return {"codes": (Axis(COLUMNS, 1), words), "scales": (groups, Axis(ROWS, 1)), "zeros": (groups, words)}

    def decode(self, read: ReadPart, num_outputs: int, num_inputs: int) -> QuantisedMatrix:
        codes = _unpack(read("codes"))
        zeros = _unpack(read("zeros")).view(torch.int8)
        scales = read("scales").t()
        return QuantisedMatrix("int4", codes, scales, zeros, self.block_size(COLUMNS, num_inputs, scales.shape[1]))


def _unpack(words: Tensor) -> Tensor:
    """Return [outputs, rows] from words [rows, outputs / 8], each of which has its even outputs before its odd ones."""
    return rearrange(unpack_words(words, 4), "row (word parity pair) -> (word pair parity) row", parity=2, pair=4)
