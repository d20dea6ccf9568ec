"""Joins the codes, scales and zeros of each quantised weight into one `Stored`, under the weight's usual name.

The *codes* are the stored low-bit values, and the *zeros* their zero points. A `Scheme` is the parsed
`quantization_config`, and a `Layout` decodes the tensors of one quantisation method.
"""

import re
from collections.abc import Iterable
from functools import partial
from math import prod

import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.runtime.language import cdiv
from tritium.models.loading.files import reading
from tritium.models.loading.kv_scales import is_kv_scale
from tritium.models.loading.quantised.awq import AWQLayout
from tritium.models.loading.quantised.gptq import GPTQLayout
from tritium.models.loading.quantised.layout import Layout, TensorNames
from tritium.models.loading.quantised.scaled import ScaledLayout
from tritium.models.loading.quantised.schemes import Scheme
from tritium.models.loading.stored import Stored
from tritium.models.weights.quantised_matrix import QuantisedMatrix

# The first layout that recognises a tensor as codes decodes its weight.
LAYOUTS: tuple[type[Layout], ...] = AWQLayout, GPTQLayout, ScaledLayout
# Scales for activations that no layout takes are of no use. The cache's scales are among the matches.
_UNUSED = re.compile(r"[._]((input|output|activation|[qkv]|kv|prob)_(scale|zero_point)|input_(scale_ub|global_scale))$")
_E4M3_NAN = 0x7F  # with either sign


def join_quantised(scheme: Scheme, tensors: Iterable[Stored]) -> list[Stored]:
    """Return all tensors, with those of each quantised weight as one."""
    remaining = {tensor.name: tensor for tensor in tensors}
    weights = []
    for tensor in list(remaining.values()):
        if tensor.name not in remaining or _is_scale(tensor.name):  # it is a part of another weight
            continue
        for layout_class in LAYOUTS:
            names = layout_class.find(scheme, tensor, remaining)
            if names is not None:
                layout = layout_class(scheme, _take_parts(tensor, names, remaining))
                weights.append(_as_stored(names.weight, layout))
                break
    others = [tensor for name, tensor in remaining.items() if is_kv_scale(name) or not _UNUSED.search(name)]
    return [*others, *weights]


def _is_scale(name: str) -> bool:
    """Return whether a tensor holds scales or zeros, which may be of the same dtype as codes."""
    return name.endswith(("_scale", "_scale_inv", ".scale", "_zero_point"))


def _take_parts(codes: Stored, names: TensorNames, remaining: dict[str, Stored]) -> dict[str, Stored]:
    """Remove a weight's tensors from `remaining`, and return them by their role."""
    if codes.dtype == "F8_E5M2":
        raise InputError(f"tensor {codes.name} is E5M2; FP8 weights must be E4M3")
    for name in names.required.values():
        if name not in remaining:
            raise InputError(f"the quantised tensor {codes.name} lacks its {name}")
    names_by_role = {"codes": codes.name} | names.required | names.optional
    return {role: remaining.pop(name) for role, name in names_by_role.items() if name in remaining}


def _as_stored(name: str, layout: Layout) -> Stored:
    """Return a quantised weight as a tensor of the shape that it would have unquantised."""
    codes = layout.parts["codes"]
    with reading(f"the quantised tensor {codes.name}"):
        shape = layout.shape()

    # Shared experts are fused with the routed ones only if `quant_type` is equal for both.
    num_groups = layout.num_groups(shape)
    group_size = cdiv(shape[-1], num_groups) if num_groups > 1 else 0
    codes_per_element = prod(shape) // prod(codes.shape)
    quant_type = codes.dtype, codes_per_element, group_size, layout.parts["scales"].dtype, "zeros" in layout.parts

    is_transposed = len(codes.shape) == 4  # as GPT-OSS has its experts when they are not quantised
    stored_shape = (shape[0], shape[2], shape[1]) if is_transposed else shape
    read_matrix = partial(_read_matrix, layout, shape[-2], shape[-1])
    return Stored(name, stored_shape, dtype=str(quant_type), read_matrix=read_matrix, transposed=is_transposed)


def _read_matrix(
    layout: Layout, num_outputs: int, num_inputs: int, expert: int | None, device: torch.device
) -> QuantisedMatrix:
    """Read, decode and check a weight, or one of its stacked experts."""

    def read_part(role: str) -> Tensor:
        part = layout.parts[role]
        if expert is None or not part.shape:  # a scalar serves all experts
            return part.raw().to(device)
        return part.raw((slice(expert, expert + 1),))[0].to(device)

    with reading(f"the quantised tensor {layout.parts['codes'].name}"):
        matrix = layout.decode(read_part, num_outputs, num_inputs)
        _check_matrix(matrix, num_outputs, num_inputs)
    return matrix


def _check_matrix(matrix: QuantisedMatrix, num_outputs: int, num_inputs: int) -> None:
    """Raise if the sizes disagree or a value is NaN or infinite, since the kernels check neither."""
    scales_shape = num_outputs, matrix.form.groups(num_inputs)
    codes_fit = matrix.codes.shape == (num_outputs, num_inputs)
    zeros_fit = matrix.zeros is None or matrix.zeros.shape == scales_shape
    if not codes_fit or not zeros_fit or matrix.scales.shape != scales_shape:
        raise ValueError(f"its codes, scales and zeros do not fit a weight of shape {[num_outputs, num_inputs]}")
    float_scales = matrix.scales
    if matrix.output_scales is not None:  # NVFP4, whose other scales are E4M3
        if (matrix.scales.view(torch.uint8) >= _E4M3_NAN).any():
            raise ValueError("it has a scale that is NaN or negative")
        float_scales = matrix.output_scales
    if float_scales.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"its scales are {float_scales.dtype}")
    has_nan_codes = matrix.kind == "fp8" and bool((matrix.codes & _E4M3_NAN == _E4M3_NAN).any())
    if has_nan_codes or not float_scales.isfinite().all():
        raise ValueError("it holds NaN or infinity")
