"""The loop that the dense kernel and the experts' kernel share: load codes, decode them, and multiply.

The weight is the left operand, which tensor cores take from registers, so a decoded tile never passes through shared
memory, and a few tokens waste little of an instruction's tile. Sums are therefore [outputs, tokens].
"""

from math import gcd
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.linear.quantised.layout import BITS, PackedMatrix, is_interleaved
from tritium.kernels.linear.quantised.unpack import bits_of, fma_pairs, multiply_pairs, unpack
from tritium.kernels.runtime.language import jit, tl
from tritium.kernels.runtime.registry import Config
from tritium.kernels.runtime.target import Target

MANY_TOKENS = 512  # from here on, tensor cores are the limit


def tile_config(block_m: int, block_n: int, block_k: int, num_warps: int, num_stages: int) -> dict[str, int]:
    """Return the configuration for tiles of `block_m` tokens, `block_n` outputs and `block_k` inputs."""
    sizes = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k}
    return {**sizes, "num_warps": num_warps, "num_stages": num_stages}


def tile_for(target: Target, dtype: torch.dtype, kind: str, tokens: int) -> dict[str, int]:
    """Return the tile that suits this many tokens for each matrix, a power of two, if they make enough programs."""
    if dtype == torch.float32:
        return tile_config(16, 32, 32 if target.capability else 128, num_warps=4, num_stages=3)
    if tokens <= 16:  # bound by reading the weights, so each step takes a whole cache line of each row
        return tile_config(16, 64, 8 * 128 // BITS[kind], num_warps=4, num_stages=4)
    if target.capability != 90:  # others have less shared memory, or no products that overlap with decoding
        return tile_config(min(tokens, 128), 128, 64, num_warps=8, num_stages=3)
    if tokens < MANY_TOKENS:
        return tile_config(min(tokens, 128), 128, 128, num_warps=8, num_stages=4)
    return tile_config(128, 256 if BITS[kind] == 4 else 128, 64, num_warps=8, num_stages=4)


def kernel_tensors(weight: PackedMatrix, kind: str, inputs: int) -> PackedMatrix:
    """Return views of a weight in the types that the kernels read. Before sm_89, Triton has no FP8 type."""
    if BITS[kind] == 4 and is_interleaved(inputs):
        weight = weight._replace(codes=weight.codes.view(torch.int16))
    if weight.scales.dtype == torch.float8_e4m3fn:
        weight = weight._replace(scales=weight.scales.view(torch.int8))
    return weight


def weight_constants(
    x: Tensor, weight: PackedMatrix, kind: str, group: int, tile_rows: int, config: Config
) -> dict[str, Any]:
    """Return the constexprs that describe a weight. STEP is the run of a tile's inputs that never spans two groups."""
    codes = weight.codes
    outputs = codes.shape[-2]
    inputs = x.shape[-1]
    assert inputs * BITS[kind] == 8 * codes.shape[-1] * codes.element_size()
    step = gcd(group, config["BLOCK_K"])
    values_per_thread = tile_rows * config["BLOCK_K"] / step / (32 * config["num_warps"])

    def loads_words(table: Tensor | None) -> bool:
        """Return whether a table needs `_word_shifts`, and is aligned for it."""
        if table is None or not group or table.element_size() == 4 or outputs % 4:
            return False
        return values_per_thread * table.element_size() < 4

    sizes = {"OUTPUTS": outputs, "INPUTS": inputs, "ROW_ELEMENTS": codes.shape[-1]}
    word_loads = {"SCALE_WORDS": loads_words(weight.scales), "ZERO_WORDS": loads_words(weight.zeros)}
    return {**sizes, "KIND": kind, "GROUP": group, "STEP": step, **word_loads}


@jit()
def _e4m3_to_float(bits: tl.tensor) -> tl.tensor:
    """Return the float32 values of FP8 codes in int8. A GPU moves bits several times faster than it converts."""
    return ((bits.to(tl.int32) << 20) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120


@jit()
def _int8_to_float(bits: tl.tensor) -> tl.tensor:
    """Return the float32 values of signed bytes, by way of the mantissa of 2**23."""
    return (bits.to(tl.uint8, bitcast=True).to(tl.int32) ^ 0x4B000080).to(tl.float32, bitcast=True) - (2.0**23 + 128)


@jit()
def _to_float(scales: tl.tensor) -> tl.tensor:
    return _e4m3_to_float(scales) if scales.dtype.is_int8() else scales.to(tl.float32)


@jit()
def clamp_rows(first: tl.tensor, offsets: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Return `first + offsets`, with other rows for those from COUNT on. Runs of 8 stay whole, for vector loads."""
    run: tl.constexpr = 8 if COUNT % 8 == 0 else 1
    rows = tl.minimum(first + offsets // run * run, COUNT - run) + offsets % run
    return tl.max_contiguous(tl.multiple_of(rows, run), run)


@jit()
def _load_by_group(
    table: tl.tensor, places: tl.tensor, groups: tl.tensor, shifts: tl.tensor, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """Return the scales or zeros [rows, groups, 1] from a table [all groups, OUTPUTS]. See `_word_shifts`."""
    dtype: tl.constexpr = table.dtype.element_ty
    if shifts is None:
        values = tl.load(table + groups[None, :] * OUTPUTS + places[:, None])
    else:
        per_word: tl.constexpr = 32 // dtype.primitive_bitwidth
        words = groups[None, :] * (OUTPUTS // per_word) + (places // per_word)[:, None]
        shifted = tl.load(table.to(tl.pointer_type(tl.int32)) + words) >> shifts[:, None]
        values = shifted.to(tl.int8) if per_word == 4 else shifted.to(tl.int16).to(dtype, bitcast=True)
    return values[:, :, None]


@jit()
def _word_shifts(table: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Return the bit at which each row's value begins in its 32-bit word of a table.

    Triton prefetches a load only if each thread takes 4 bytes or more, and any other load stalls each step of a loop.
    So a small tile of scales or zeros is loaded as the words that its values lie in.
    """
    width: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
    # This load reads nothing. It makes the shifts count as loaded, which decoding in registers needs: see unpack.py.
    return tl.load(table.to(tl.pointer_type(tl.int32)) + places, mask=places < 0, other=places % 4 * width % 32)


@jit()
def _decode_singly(codes: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Return the float32 values of codes that are not interleaved."""
    if KIND == "int4" or KIND == "fp4":
        codes = tl.interleave(codes & 15, codes >> 4)
    if KIND == "int4":
        values = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - 2.0**23
    elif KIND == "int8":
        values = _int8_to_float(codes)
    elif KIND == "fp8":
        values = _e4m3_to_float(codes.to(tl.int8, bitcast=True))
    elif KIND == "fp4":
        bits = codes.to(tl.int32)
        values = ((bits & 7) << 22 | (bits & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126
    else:
        values = codes.to(tl.float32)
    return values


@jit()
def _scale_pairs(bits: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the products in DTYPE of unpacked codes and their scales, rounded once, as the reference rounds them."""
    if scales.dtype == DTYPE:
        weights = multiply_pairs(bits, scales.to(tl.int16, bitcast=True), DTYPE).to(DTYPE, bitcast=True)
    elif scales.dtype.is_int8():  # both 16-bit types hold every FP8 value
        weights = multiply_pairs(bits, bits_of(_e4m3_to_float(scales), DTYPE), DTYPE).to(DTYPE, bitcast=True)
    elif scales.dtype.is_fp16():
        # It is the sum of two bfloat16 values, and the smaller has so few bits that its product with a code is exact.
        wide = scales.to(tl.float32)
        leading = bits_of(wide, DTYPE)
        rest = bits_of(wide - leading.to(DTYPE, bitcast=True).to(tl.float32), DTYPE)
        weights = fma_pairs(bits, leading, multiply_pairs(bits, rest, DTYPE), DTYPE).to(DTYPE, bitcast=True)
    else:
        weights = (bits.to(DTYPE, bitcast=True).to(tl.float32) * scales.to(tl.float32)).to(DTYPE)
    return weights


@jit()
def _decode(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, KIND: tl.constexpr, DTYPE: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Return the weights [rows, inputs / STEP, STEP] in DTYPE. Scales and zeros (in float32) may be None."""
    if codes.dtype.is_int16() and not DTYPE.is_fp32():
        bits = unpack(codes, zeros, KIND, DTYPE, STEP)
        weights = bits.to(DTYPE, bitcast=True) if scales is None else _scale_pairs(bits, scales, DTYPE)
    else:
        if codes.dtype.is_int16():
            values = unpack(codes, zeros, KIND, tl.bfloat16, STEP).to(tl.bfloat16, bitcast=True).to(tl.float32)
        else:
            values = _decode_singly(codes, KIND)
            values = values.reshape(values.shape[0], values.shape[1] // STEP, STEP)
            if zeros is not None:
                values -= zeros
            elif KIND == "int4":
                values -= 8.0
        if scales is not None:
            values *= _to_float(scales)
        weights = values.to(DTYPE)
    return weights


@jit()
def multiply_rows(
    x_rows: tl.tensor, is_token: tl.tensor, code_rows: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    places: tl.tensor, SPAN: tl.constexpr, OUTPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    STEP: tl.constexpr, SCALE_WORDS: tl.constexpr, ZERO_WORDS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the float32 sums [rows, tokens] over SPAN inputs. A scale that a whole row shares is left out.

    x_rows [tokens] points to each token's first input, and is_token [tokens] says which exist. code_rows [rows] points
    to each row's first code, which begins a group. places [rows] is where that group is in `scales` and `zeros`.
    """
    dtype: tl.constexpr = x_rows.dtype.element_ty
    element_bits: tl.constexpr = code_rows.dtype.element_ty.primitive_bitwidth
    per_element: tl.constexpr = element_bits // 4 if KIND == "int4" or KIND == "fp4" else 1
    inputs = tl.arange(0, BLOCK_K)[:, None]
    elements = tl.arange(0, BLOCK_K // per_element)[None, :]
    x_pointers = x_rows[None, :] + inputs
    code_pointers = code_rows[:, None] + elements
    row_zeros = tl.load(zeros + places).to(tl.float32)[:, None, None] if zeros is not None and not GROUP else None
    scale_shifts = _word_shifts(scales, places) if SCALE_WORDS else None
    zero_shifts = _word_shifts(zeros, places) if ZERO_WORDS else None

    sums = tl.zeros([places.shape[0], x_rows.shape[0]], tl.float32)
    for base in range(0, SPAN, BLOCK_K):
        run_starts = base + tl.arange(0, BLOCK_K // STEP) * STEP
        if SPAN % BLOCK_K == 0:
            x_tile = tl.load(x_pointers, mask=is_token[None, :], other=0.0)
            code_tile = tl.load(code_pointers)
        else:
            x_tile = tl.load(x_pointers, mask=is_token[None, :] & (inputs < SPAN - base), other=0.0)
            elements_done = tl.multiple_of(base // per_element, BLOCK_K // per_element)
            code_tile = tl.load(code_pointers, mask=elements < SPAN // per_element - elements_done, other=0)
            run_starts = tl.minimum(run_starts, SPAN - 1)
        x_pointers += BLOCK_K
        code_pointers += BLOCK_K // per_element

        if GROUP:
            groups = run_starts // GROUP
            tile_scales = _load_by_group(scales, places, groups, scale_shifts, OUTPUTS)
            if zeros is None:
                tile_zeros = None
            else:
                tile_zeros = _int8_to_float(_load_by_group(zeros, places, groups, zero_shifts, OUTPUTS))
            weights = _decode(code_tile, tile_scales, tile_zeros, KIND, dtype, STEP)
        else:
            weights = _decode(code_tile, None, row_zeros, KIND, dtype, STEP)
        sums = tl.dot(weights.reshape(places.shape[0], BLOCK_K), x_tile, sums, input_precision="ieee")
    return sums


@jit()
def finish_sums(
    sums: tl.tensor, scales: tl.tensor, output_scales: tl.tensor, bias: tl.tensor, rows: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """Apply the scales that whole rows share, and the bias. `rows` has as many axes as `sums`."""
    if not GROUP:
        sums *= _to_float(tl.load(scales + rows))
    if output_scales is not None:
        sums *= tl.load(output_scales + rows)
    if bias is not None:
        sums += tl.load(bias + rows).to(tl.float32)
    return sums
