"""Quantisation at load: rounds a matrix of floats to the nearest codes, without calibration.

The *codes* are the quantised values. A `Form` is the quantisation type, such as int4 in groups of 128.
"""

import torch
from einops import rearrange
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.linear.quantised import Form
from tritium.models.weights.quantised_matrix import QuantisedMatrix

# The type of the scales that `quantise` gives for each kind of code.
SCALE_DTYPES = {"int8": torch.float32, "fp8": torch.float32, "int4": torch.bfloat16}
_MAX_CODES = {"int8": 127, "fp8": 448, "int4": 15}
_MIN_SCALE = 1e-30


def quantise(values: Tensor, form: Form) -> QuantisedMatrix:
    """Round values [outputs, inputs] to the nearest codes of a form. Each row is rounded on its own."""
    values = values.float()
    if not values.isfinite().all():
        raise InputError("it holds NaN or infinity")
    if form.kind == "int4":
        return _quantise_int4(values, form.group)
    return _quantise_symmetric(values, form.kind)


def _quantise_symmetric(values: Tensor, kind: str) -> QuantisedMatrix:
    """Give each row the scale at which its largest magnitude is the largest code."""
    magnitudes = values.abs().amax(1, keepdim=True)
    scales = magnitudes.div_(_MAX_CODES[kind]).clamp_(min=_MIN_SCALE)
    scaled = values / scales
    codes = scaled.to(torch.float8_e4m3fn) if kind == "fp8" else scaled.round_().to(torch.int8)
    return QuantisedMatrix(kind, codes.view(torch.uint8), scales)


def _quantise_int4(values: Tensor, group_size: int) -> QuantisedMatrix:
    """Give each group 16 levels that span its values and zero."""
    max_code = _MAX_CODES["int4"]
    groups = rearrange(values, "row (group column) -> row group column", column=group_size or values.shape[1])
    low = groups.amin(2, keepdim=True).clamp_(max=0)
    high = groups.amax(2, keepdim=True).clamp_(min=0)
    scales = ((high - low) / max_code).clamp_(min=_MIN_SCALE).to(SCALE_DTYPES["int4"])
    zeros = (-low / scales).round_().clamp_(0, max_code)
    codes = (groups / scales).round_().add_(zeros).clamp_(0, max_code)
    codes = rearrange(codes, "row group column -> row (group column)").to(torch.uint8)
    return QuantisedMatrix("int4", codes, scales.squeeze(2), zeros.squeeze(2).to(torch.int8), group_size)
