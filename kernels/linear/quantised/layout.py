"""How a quantised weight lies in memory. Every checkpoint is brought to this one layout.

A weight [outputs, inputs] is `(code - zero) * scale * output_scale`. Each `group` inputs of an output share a scale and
a zero. Experts have one more axis in front of every tensor.

The kinds of code: "int8" is signed and "fp8" is E4M3. "int4" is unsigned and "fp4" is E2M1. "plain" codes are 16-bit
floats, which a float32 model reads without widening them in memory.
"""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from tritium.kernels.runtime.language import cdiv
from tritium.kernels.runtime.registry import Inputs

BITS = {"int8": 8, "fp8": 8, "int4": 4, "fp4": 4, "plain": 16}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_BYTE_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
# The standard deviation of each kind's random codes.
_SPREAD = {"int8": 74.0, "fp8": 100.0, "int4": 4.6, "fp4": 2.9, "plain": 1.0}


class Form(NamedTuple):
    """A quantisation type."""

    kind: str  # of the codes
    group: int = 0  # the inputs that share a scale; 0 is all of them
    has_zeros: bool = False
    has_output_scales: bool = False  # as NVFP4 does, whose groups' scales are FP8

    def __str__(self) -> str:
        words = [f"{self.kind}/{self.group}" if self.group else self.kind]
        if self.has_zeros:
            words.append("zeros")
        if self.has_output_scales:
            words.append("two-level")
        return " ".join(words)

    def groups(self, inputs: int) -> int:
        """Return the number of groups in a row of this many inputs."""
        return cdiv(inputs, self.group or inputs)


class PackedMatrix(NamedTuple):
    """The tensors of a quantised weight, as the ops read them."""

    codes: Tensor  # [outputs, bytes], uint8; see `pack_nibbles` for the order of 4-bit codes
    scales: Tensor  # [groups, outputs], in float32, float16, bfloat16 or float8_e4m3fn
    zeros: Tensor | None  # [groups, outputs], int8, for integer codes; None means 8 for "int4", and else 0
    output_scales: Tensor | None = None  # [outputs], float32; a product applies them after its sum


def split_bytes(packed: Tensor) -> Tensor:
    """Return the halves [..., 2 * bytes] of each byte, the low one first."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def is_interleaved(inputs: int) -> bool:
    """Return whether rows of this many 4-bit codes are stored in the order that is fast to unpack."""
    return inputs % 32 == 0


def pack_nibbles(codes: Tensor) -> Tensor:
    """Return 4-bit codes [..., inputs] two to a byte, the low half first.

    If they are interleaved, each 32 codes make eight 16-bit words, and word i holds codes i, i + 8, i + 16 and i + 24.
    One shift and one mask then take neighbouring codes out of neighbouring words: two on a GPU, and eight on a CPU.
    """
    if is_interleaved(codes.shape[-1]):
        codes = rearrange(codes, "... (block nibble word) -> ... (block word nibble)", nibble=4, word=8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    """Return the codes [..., inputs] that `pack_nibbles` packed."""
    codes = split_bytes(packed)
    if is_interleaved(codes.shape[-1]):
        return rearrange(codes, "... (block word nibble) -> ... (block nibble word)", nibble=4, word=8)
    return codes


def dequantise(codes: Tensor, scales: Tensor, zeros: Tensor | None, kind: str, group: int) -> Tensor:
    """Return `(code - zero) * scale` [..., outputs, inputs] in float32."""
    if kind == "fp4":
        values = scales.new_tensor(_E2M1, dtype=torch.float32)[unpack_nibbles(codes).int()]
    elif kind == "int4":
        values = unpack_nibbles(codes).float() - (8 if zeros is None else 0)
    else:
        values = codes.view(_BYTE_TYPES.get(kind, codes.dtype)).float()

    def for_each_input(by_group: Tensor) -> Tensor:
        by_output = by_group.float().mT
        return by_output.repeat_interleave(group, -1)[..., : values.shape[-1]] if group else by_output

    if zeros is not None:
        values = values - for_each_input(zeros)
    return values * for_each_input(scales)


def random_weight(make: Inputs, form: Form, *shape: int) -> PackedMatrix:
    """Return a random weight of `shape`, [outputs, inputs] or [experts, outputs, inputs], that keeps sums in range."""
    *experts, outputs, inputs = shape
    kind = form.kind
    scale_dtype = torch.bfloat16 if form.group else torch.float32
    scales = make.normal(*experts, form.groups(inputs), outputs, dtype=scale_dtype)
    zeros = torch.empty_like(scales, dtype=torch.int8) if form.has_zeros else None
    output_scales = make.normal(*experts, outputs, dtype=torch.float32) if form.has_output_scales else None
    if kind == "plain":
        codes = make.normal(*shape, dtype=make.stored_dtype)
    else:
        codes = torch.empty(*experts, outputs, inputs * BITS[kind] // 8, dtype=torch.uint8, device=make.device)

    if not make.shapes_only:
        _fill_randomly(make, kind, PackedMatrix(codes, scales, zeros, output_scales), inputs)
    if form.has_output_scales:
        scales = scales.to(torch.float8_e4m3fn)
    return PackedMatrix(codes, scales, zeros, output_scales)


def _fill_randomly(make: Inputs, kind: str, weight: PackedMatrix, inputs: int) -> None:
    """Draw the codes and zeros, and bring the scales, which are standard normal, near to the size that suits them."""
    if kind != "plain":
        weight.codes.random_(generator=make.generator)
    if kind == "fp8":
        weight.codes.masked_fill_(weight.codes & 127 == 127, 1)  # those are NaN
    if weight.zeros is not None:
        low, high = (6, 10) if kind == "int4" else (-20, 20)
        weight.zeros.random_(low, high, generator=make.generator)

    size = inputs**-0.5 / _SPREAD[kind]
    weight.scales.mul_(0.1).add_(1)
    if weight.output_scales is None:
        weight.scales.mul_(size)
    else:
        weight.output_scales.mul_(0.1).add_(1).mul_(size)
