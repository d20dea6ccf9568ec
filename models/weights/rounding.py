"""Quantisation at load: rounds a matrix of floats to the nearest codes, without calibration.

The *codes* are the quantised values. A `Form` is the quantisation type, such as int4 in groups of 32.
"""

import torch
from einops import rearrange
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.linear.quantised import Form
from tritium.models.weights.quantised_matrix import FP8Activations, QuantisedMatrix

# The type of the scales that `quantise` gives for each kind of code.
SCALE_DTYPES = {"int8": torch.float32, "fp8": torch.float32, "int4": torch.bfloat16}
# Stored KV pages are named after this, so it must change whenever int4 rounds differently.
INT4_ROUNDING = "searched symmetric scales"
_MAX_CODES = {"int8": 127, "fp8": 448}
_LOWEST_LEVEL = -8
_HIGHEST_LEVEL = 7
# Where a group's largest value may land. The first is the one that llama.cpp's Q4_0 always takes.
_PEAK_LEVELS = -8.0, -7.0, -7.35, -7.7, -8.35
_MIN_SCALE = 1e-30
_CACHED_ELEMENTS = 1 << 18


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
    activations = FP8Activations("token") if kind == "fp8" else None
    return QuantisedMatrix(kind, codes.view(torch.uint8), scales, activations=activations)


def _quantise_int4(values: Tensor, group_size: int) -> QuantisedMatrix:
    """Give each group the 16 levels from -8 to 7 times a scale, which may be negative."""
    groups = rearrange(values, "row (group column) -> row group column", column=group_size or values.shape[1])
    # The search passes over its values many times, so a CPU takes as many rows at once as its cache holds.
    rows_at_once = max(_CACHED_ELEMENTS // values.shape[1] if values.is_cpu else len(values), 1)
    scales = torch.cat([_search_int4_scales(rows) for rows in groups.split(rows_at_once)])
    levels = (groups / scales).round_().clamp_(_LOWEST_LEVEL, _HIGHEST_LEVEL)
    codes = rearrange(levels.sub_(_LOWEST_LEVEL), "row group column -> row (group column)").to(torch.uint8)
    return QuantisedMatrix("int4", codes, scales.squeeze(2), group_size=group_size)


def _search_int4_scales(groups: Tensor) -> Tensor:
    """Return the candidate scale [rows, groups, 1] at which each of the groups [rows, groups, columns] loses least.

    A group's *peak* is its value of the largest magnitude. Each candidate puts that near level -8, which has no
    positive twin. The errors of large weights count for more, since clipping those hurts a model most.
    """
    low = groups.amin(2, keepdim=True)
    high = groups.amax(2, keepdim=True).clamp_(min=_MIN_SCALE)
    peaks = torch.where(high > -low, high, low)
    # Everything is relative to the peak, so that no square overflows or vanishes.
    squares = (groups / peaks).square_()
    importance = squares.add_(squares.mean(2, keepdim=True)).sqrt_()

    candidates = torch.stack([peaks / level for level in _PEAK_LEVELS]).to(SCALE_DTYPES["int4"])
    scaled = torch.empty_like(groups)
    levels = torch.empty_like(groups)
    losses = []
    for scales in candidates.float():
        torch.div(groups, scales, out=scaled)
        torch.round(scaled, out=levels).clamp_(_LOWEST_LEVEL, _HIGHEST_LEVEL)
        errors = scaled.sub_(levels).square_().mul_(importance)
        losses.append(errors.sum(2, keepdim=True) * (scales / peaks).square())
    best = torch.stack(losses).min(0, keepdim=True).indices
    return candidates.gather(0, best)[0]
