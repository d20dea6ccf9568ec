"""Joins the codes, scales and zeros of each quantised weight into one `Stored`, under the weight's usual name.

The *codes* are the stored low-bit values, and the *zeros* their zero points. A `Scheme` is the parsed
`quantization_config`, and a `Layout` decodes the tensors of one quantisation method.
"""

import copy
import re
from collections.abc import Iterable
from math import prod
from typing import Any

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
from tritium.models.loading.quantised.window import COLUMNS, ROWS, Window, axes_fit
from tritium.models.loading.stored import Fetch, Stored
from tritium.models.loading.tensor_file import Extent
from tritium.models.weights.blocks import MatrixPart
from tritium.models.weights.quantised_matrix import QuantisedMatrix

# The first layout that recognises a tensor as codes decodes its weight.
LAYOUTS: tuple[type[Layout], ...] = AWQLayout, GPTQLayout, ScaledLayout
# Scales for activations that no layout takes are of no use. The cache's scales are among the matches.
_UNUSED = re.compile(r"[._]((input|output|activation|[qkv]|kv|prob)_(scale|zero_point)|input_(scale_ub|global_scale))$")
_E4M3_NAN = 0x7F  # with either sign


def join_quantised(scheme: Scheme, tensors: Iterable[Stored]) -> list[Stored]:
    """Return all tensors, with those of each quantised weight as one."""
    remaining = {tensor.name: tensor for tensor in tensors}
    _give_shards_their_table_scale(remaining)
    weights = []
    for tensor in list(remaining.values()):
        if tensor.name not in remaining or _is_scale(tensor.name):  # it is a part of another weight
            continue
        for layout_class in LAYOUTS:
            names = layout_class.find(scheme, tensor, remaining)
            if names is not None:
                layout = layout_class(scheme, _take_parts(tensor, names, remaining))
                weights.append(_as_stored(names, layout))
                break
    others = [tensor for name, tensor in remaining.items() if is_kv_scale(name) or not _UNUSED.search(name)]
    return [*others, *weights]


def _give_shards_their_table_scale(tensors: dict[str, Stored]) -> None:
    """Where an FP8 table is cut into `shard_N.weight` and has one `weight_scale`, list that scale for each shard."""
    table_scales = set()
    for name in list(tensors):
        shard = re.fullmatch(r"(.*)\.shard_\d+\.weight", name)
        if shard and (scale_name := f"{shard[1]}.weight_scale") in tensors:
            tensors.setdefault(f"{name}_scale", tensors[scale_name])
            table_scales.add(scale_name)
    for scale_name in table_scales:
        del tensors[scale_name]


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


def _as_stored(names: TensorNames, layout: Layout) -> Stored:
    """Return a quantised weight as a tensor of the shape that it would have unquantised."""
    codes = layout.parts["codes"]
    with reading(f"the quantised tensor {codes.name}"):
        shape = layout.shape()
        tensors = JoinedTensors(layout, (shape[-2], shape[-1]))
        if names.transposed:
            tensors = _TransposedTensors(tensors)
            layout = tensors.layout
            shape = layout.shape()

    # Shared experts are fused with the routed ones only if `quant_type` is equal for both.
    num_groups = layout.num_groups(shape)
    group_size = cdiv(shape[-1], num_groups) if num_groups > 1 else 0
    codes_per_element = prod(shape) // prod(codes.shape)
    quant_type = codes.dtype, codes_per_element, group_size, layout.parts["scales"].dtype, "zeros" in layout.parts

    is_transposed = names.transposed or len(codes.shape) == 4  # as GPT-OSS's experts are when not quantised
    stored_shape = (shape[0], shape[2], shape[1]) if is_transposed else shape
    return Stored(names.weight, stored_shape, dtype=str(quant_type), quantised=tensors, transposed=is_transposed)


class JoinedTensors:
    """The tensors of one quantised weight, of which only the `Window` around the wanted part is read."""

    def __init__(self, layout: Layout, shape: tuple[int, int]) -> None:
        """`shape` is [outputs, inputs], of the weight or of each of its stacked experts."""
        self.layout = layout
        self.shape = shape
        self.parts = {role: tensor for role, tensor in layout.parts.items() if role != "shape"}

    def extents(self, part: MatrixPart) -> list[Extent]:
        """Return what `read` fetches for a part, in its order."""
        regions = self._regions(self._window(part), part.expert)
        return [extent for role, region in regions.items() for extent in self._extents(role, region)]

    def read(self, fetch: Fetch, part: MatrixPart, device: torch.device) -> QuantisedMatrix:
        """Read, decode and check a part of the weight."""
        window = self._window(part)
        layout = self.layout.within(window) if window.axes else self.layout
        with reading(f"the quantised tensor {self.parts['codes'].name}"):
            regions = self._regions(window, part.expert)
            values = {role: self._fetch(fetch, role, region) for role, region in regions.items()}

            def read_part(role: str) -> Tensor:
                tensor = values[role][0] if self._is_stacked(role, part.expert) else values[role]
                return tensor.to(device)

            matrix = layout.decode(read_part, len(window.rows), len(window.columns))
            _check_matrix(matrix, len(window.rows), len(window.columns))
        matrix = matrix.select_rows(_relative(part.rows, self.shape[ROWS], window.rows))
        return matrix.select_columns(_relative(part.columns, self.shape[COLUMNS], window.columns))

    def transposed(self) -> "JoinedTensors":
        """Return the weight that these tensors hold if they stack experts as [experts, inputs, outputs]."""
        codes = self.parts["codes"]
        if codes.dtype != "F8_E4M3":
            raise InputError(f"tensor {codes.name} is stored transposed, which among quantised types only FP8 may be")
        return _TransposedTensors(self)

    def _extents(self, role: str, region: tuple[slice, ...]) -> list[Extent]:
        return self.parts[role].extents(region)

    def _fetch(self, fetch: Fetch, role: str, region: tuple[slice, ...]) -> Tensor:
        return self.parts[role]._replace(fetch=fetch).raw(region)

    def _window(self, part: MatrixPart) -> Window:
        """Return the window around a part. If the tensors' shapes are odd, `decode` gets them whole, to judge them."""
        all_rows = range(self.shape[ROWS])
        all_columns = range(self.shape[COLUMNS])
        whole = Window(all_rows, all_columns, {})
        rows = all_rows[part.rows]
        columns = all_columns[part.columns]
        if rows == all_rows and columns == all_columns:
            return whole
        try:
            axes = {role: axes for role, axes in self.layout.axes(*self.shape).items() if role in self.parts}
        except ValueError:
            return whole
        first_axis = 0 if part.expert is None else 1
        if not axes or not all(axes_fit(axes[role], self.parts[role].shape[first_axis:], self.shape) for role in axes):
            return whole
        return Window.around(rows, columns, self.shape, axes)

    def _regions(self, window: Window, expert: int | None) -> dict[str, tuple[slice, ...]]:
        """Return the part to read of each tensor, by its role."""
        regions = {role: window.region(role) for role in self.parts}
        for role, region in regions.items():
            if expert is not None and self._is_stacked(role, expert):
                regions[role] = slice(expert, expert + 1), *region
        return regions

    def _is_stacked(self, role: str, expert: int | None) -> bool:
        """Return whether a tensor's first axis counts experts. A single number serves all of them."""
        return expert is not None and prod(self.parts[role].shape) > 1


class _TransposedTensors(JoinedTensors):
    """Stacked experts whose codes and scales end in [inputs, outputs]. The layout sees them the usual way round."""

    def __init__(self, stored: JoinedTensors) -> None:
        self.stored = stored
        layout = copy.copy(stored.layout)
        layout.parts = {role: part._replace(shape=_swapped(part.shape)) for role, part in stored.layout.parts.items()}
        *_, num_outputs, num_inputs = layout.shape()
        super().__init__(layout, (num_outputs, num_inputs))

    def _extents(self, role: str, region: tuple[slice, ...]) -> list[Extent]:
        return self.stored._extents(role, self._stored_region(role, region))

    def _fetch(self, fetch: Fetch, role: str, region: tuple[slice, ...]) -> Tensor:
        values = self.stored._fetch(fetch, role, self._stored_region(role, region))
        return values.mT.contiguous() if values.ndim == 3 else values

    def _stored_region(self, role: str, region: tuple[slice, ...]) -> tuple[slice, ...]:
        whole_axes = [slice(None)] * (len(self.parts[role].shape) - len(region))
        return _swapped((*region, *whole_axes))


def _swapped(axes: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return a stack's shape or region with its last two axes swapped. Those of other tensors stay as they are."""
    return (axes[0], axes[2], axes[1]) if len(axes) == 3 else axes


def _relative(wanted: slice, size: int, window: range) -> slice:
    """Return a slice of an axis of `size`, counted from the start of the window that holds it."""
    start, stop, _ = wanted.indices(size)
    return slice(start - window.start, stop - window.start)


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
