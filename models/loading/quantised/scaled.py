"""The layout of FP8, compressed-tensors, ModelOpt and MXFP4: codes along the inputs, and a scale for each block.

The *codes* are the stored low-bit values, and the *zeros* their zero points. A *block* is a rectangle of the weight
with one scale. NVFP4's scales are FP8, so it has a *global* scale for the whole weight too.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.linear.quantised import split_bytes
from tritium.kernels.runtime.language import cdiv
from tritium.models.loading.quantised.layout import (
    Layout,
    ReadPart,
    TensorNames,
    from_unsigned,
    unpack_words,
)
from tritium.models.loading.quantised.schemes import NVFP4, PER_TOKEN, Scheme
from tritium.models.loading.quantised.window import COLUMNS, ROWS, AxesByRole, Axis
from tritium.models.loading.stored import Stored
from tritium.models.weights.quantised_matrix import FP8Activations, QuantisedMatrix

_BYTE_CODE_DTYPES = "F8_E4M3", "F8_E5M2", "I8"
_MXFP4_GROUP_SIZE = 32


class ScaledLayout(Layout):
    """Codes [outputs, inputs], or packed into bytes or int32 words along the inputs, perhaps with experts stacked.

    GPT-OSS's `_blocks` are [experts, outputs, groups, bytes]. ModelOpt stacks Llama 4's experts transposed, and
    puts `_weight` into the names of their scales.
    """

    @classmethod
    def find(cls, scheme: Scheme, codes: Stored, tensors: Mapping[str, Stored]) -> TensorNames | None:
        """Recognise codes by the suffix `_blocks` or `_packed`, by a dtype of one byte, or by NVFP4's scales."""
        if codes.name.endswith("_blocks") and len(codes.shape) == 4:
            weight = codes.name.removesuffix("_blocks")
            return TensorNames(weight, {"scales": f"{weight}_scales"}, {})

        weight = codes.name.removesuffix("_packed")
        is_packed = weight != codes.name
        is_transposed = len(codes.shape) == 3 and f"{weight}_weight_scale" in tensors
        scale = f"{weight}_weight_scale" if is_transposed else f"{weight}_scale"
        is_nvfp4 = scale in tensors and tensors[scale].dtype == "F8_E4M3"
        holds_codes = is_packed or is_nvfp4 or codes.dtype in _BYTE_CODE_DTYPES
        if not holds_codes or len(codes.shape) not in (2, 3):
            return None
        module = codes.name.rpartition(".")[0]
        scale_names = f"{weight}_scale_inv", scale, f"{module}.scale"
        required = {"scales": next((name for name in scale_names if name in tensors), scale)}
        optional = {"zeros": f"{weight}_zero_point", "groups": f"{weight}_g_idx"}
        if is_nvfp4 and is_packed:  # as compressed-tensors has it
            required["inverse global scale"] = f"{weight}_global_scale"
        elif is_nvfp4:  # as ModelOpt has it
            required["global scale"] = f"{scale}_2"
        stem = f"{module}." if len(codes.shape) == 2 else f"{weight}_"
        is_input_scale = f"{stem}input_scale" in tensors
        optional["input scale"] = f"{stem}input_scale" if is_input_scale else f"{stem}activation_scale"
        # Packed int32 words do not show how many codes they hold, so they need the tensor of the shape.
        shape_roles = required if codes.dtype == "I32" else optional
        shape_roles["shape"] = f"{weight}_shape"
        return TensorNames(weight, required, optional, is_transposed)

    def shape(self) -> tuple[int, ...]:
        """Return the shape of the codes, with the last axis counted in codes."""
        codes = self.parts["codes"]
        if codes.dtype == "I32":
            return *codes.shape[:-1], int(self.parts["shape"].raw().flatten()[-1])
        if len(codes.shape) == 4:
            num_experts, num_outputs, num_groups, group_bytes = codes.shape
            return num_experts, num_outputs, 2 * num_groups * group_bytes
        return *codes.shape[:-1], codes.shape[-1] * (2 if self._is_fp4 else 1)

    def num_groups(self, shape: tuple[int, ...]) -> int:
        scales_shape = self.parts["scales"].shape
        return scales_shape[-1] if len(scales_shape) >= len(shape) else 1

    def axes(self, num_outputs: int, num_inputs: int) -> AxesByRole:
        codes = self.parts["codes"]
        num_stack_axes = 1 if len(codes.shape) > 2 else 0
        if codes.dtype == "I32":
            codes_per_entry = 8 if codes.shape[-1] == cdiv(num_inputs, 8) else 4
        else:
            codes_per_entry = num_inputs // codes.shape[num_stack_axes + 1]
        axes = {"codes": (Axis(ROWS, 1), Axis(COLUMNS, codes_per_entry)), "groups": (Axis(COLUMNS, 1),)}

        scales_shape = self.parts["scales"].shape[num_stack_axes:]
        if len(scales_shape) > 2:
            return {}
        sizes = num_outputs, num_inputs
        blocks = [Axis(axis, self.block_size(axis, sizes[axis], count)) for axis, count in enumerate(scales_shape)]
        zero_blocks = list(blocks)
        if blocks and "zeros" in self.parts and self.parts["zeros"].dtype == "I32":  # packed along the outputs
            zero_blocks[ROWS] = Axis(ROWS, blocks[ROWS].span * codes_per_entry)
        return axes | {"scales": tuple(blocks), "zeros": tuple(zero_blocks)}

    def decode(self, read: ReadPart, num_outputs: int, num_inputs: int) -> QuantisedMatrix:
        """Unpack the codes by their dtype, and give each row the scales and zeros of its blocks."""
        scales = self._decode_scales(read("scales"))
        stored_zeros = read("zeros") if "zeros" in self.parts else None
        stored_codes = read("codes").flatten(1)
        if stored_codes.dtype == torch.int32:
            matrix = _decode_words(stored_codes, scales, stored_zeros, num_inputs)
        elif stored_codes.dtype == torch.int8 and not self._is_fp4:
            has_zeros = stored_zeros is not None and bool(stored_zeros.any())
            matrix = QuantisedMatrix(
                "int8", stored_codes.view(torch.uint8), scales, stored_zeros if has_zeros else None
            )
        else:
            matrix = self._decode_floats(stored_codes, scales, stored_zeros)

        # A block may span several rows, and each row gets a copy of its block's scales.
        block_rows = self.block_size(ROWS, num_outputs, len(scales)) or num_outputs
        blocks = torch.arange(num_outputs, device=scales.device) // block_rows
        zeros = None if matrix.zeros is None else matrix.zeros.to(torch.int8).reshape(scales.shape)[blocks]
        output_scales = self._decode_global_scale(read, num_outputs)
        if output_scales is not None:
            group_size = NVFP4.group if num_inputs > NVFP4.group else 0
        elif matrix.kind == "fp4" and num_inputs > _MXFP4_GROUP_SIZE:
            group_size = _MXFP4_GROUP_SIZE
        else:
            group_size = self.block_size(COLUMNS, num_inputs, scales.shape[1])
        matrix = matrix._replace(scales=scales[blocks], zeros=zeros, group_size=group_size, output_scales=output_scales)
        if matrix.kind == "fp8":
            matrix = matrix._replace(activations=self._decode_activations(read))
        return self.in_activation_order(matrix, read)

    @property
    def _is_fp4(self) -> bool:
        """Whether the codes are FP4. DeepSeek V4's config says fp8, but stores its FP4 experts as int8."""
        dtype = self.parts["codes"].dtype
        return dtype == "U8" or (dtype == "I8" and self.scheme.method == "fp8")

    def _decode_scales(self, scales: Tensor) -> Tensor:
        """Return the scales as floats [row blocks, column blocks]. A one-byte scale is NVFP4's or a power of two."""
        is_nvfp4 = self._is_fp4 and scales.dtype == torch.float8_e4m3fn
        if scales.element_size() == 1 and not is_nvfp4:
            if scales.dtype not in (torch.uint8, torch.float8_e8m0fnu):
                name = self.parts["scales"].name
                raise InputError(f"tensor {name} is {scales.dtype}, which is not supported as a scale of these codes")
            scales = scales.view(torch.float8_e8m0fnu).to(torch.bfloat16)
        return scales if scales.ndim == 2 else scales.reshape(-1, 1)

    def _decode_global_scale(self, read: ReadPart, num_outputs: int) -> Tensor | None:
        """Return NVFP4's global scale for each of the outputs, or None if the weight has none."""
        if "global scale" in self.parts:
            scale = read("global scale").float()
        elif "inverse global scale" in self.parts:
            scale = read("inverse global scale").float().reciprocal()
        else:
            return None
        if scale.numel() != 1:
            raise ValueError(f"its global scale must be one number, and has the shape {list(scale.shape)}")
        return scale.reshape(1).repeat(num_outputs)

    def _decode_activations(self, read: ReadPart) -> FP8Activations | None:
        """Return how the inputs of an FP8 weight are rounded, with the checkpoint's scale if that is static."""
        declared = self.scheme.activations_if_fp8(self.parts["codes"].name.rpartition(".")[0])
        if declared is None or declared.per != "tensor":
            return declared
        scale = float(read("input scale").max()) if "input scale" in self.parts else 0.0
        # An expert that no token reached during calibration has no usable scale, and a dynamic one is always right.
        return declared._replace(scale=scale) if 0 < scale < math.inf else PER_TOKEN

    def _decode_floats(self, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> QuantisedMatrix:
        """Return FP8 or FP4 codes with the scales of their blocks."""
        if zeros is not None and zeros.float().any():
            name = self.parts["zeros"].name
            raise InputError(f"tensor {name} gives floating-point codes a zero, which is not supported")
        if self._is_fp4:
            return QuantisedMatrix("fp4", split_bytes(codes.view(torch.uint8)), scales)
        return QuantisedMatrix("fp8", codes.view(torch.uint8), scales)


def _decode_words(words: Tensor, scales: Tensor, zeros: Tensor | None, num_inputs: int) -> QuantisedMatrix:
    """Return integer codes that are packed into int32 words, with the scales and zeros of their blocks."""
    bits = 4 if words.shape[1] == cdiv(num_inputs, 8) else 8
    if zeros is not None and zeros.dtype == torch.int32:  # packed along the outputs
        zeros = unpack_words(zeros.t(), bits).t()[: len(scales)]
    elif zeros is not None:  # signed
        zeros = (zeros.int() + (1 << (bits - 1))).byte()
    codes, zeros = from_unsigned(unpack_words(words, bits)[:, :num_inputs], zeros, bits)
    return QuantisedMatrix(f"int{bits}", codes, scales, zeros)
