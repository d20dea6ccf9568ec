"""Turns 4-bit codes into 16-bit floats, two in each instruction.

A 32-bit register holds two 16-bit words of four codes each. Every step treats both halves alike, so the result does not
depend on which words the compiler puts together. The steps are PTX, because Triton would take the halves apart.

- An int4 code goes into the low bits of a mantissa. That makes 128 + code in bfloat16, and 1024 + code in float16.
- An E2M1 code's sign, exponent and mantissa go to the float's own. That makes its value times a small power of two.

One fused multiply-add then gives the exact value, and a second one applies the scale. Floats travel as int16 tiles of
their bits, since Triton converts all operands of inline assembly to one type.

Triton does all this in the registers that tensor cores read only if every tile that goes into it is loaded or is a
literal constant. Otherwise the floats pass through shared memory, which takes longer than making them.
"""

from tritium.kernels.runtime.language import jit, tl

_AND_THEN_OR = 0xEA  # the truth table of (a & b) | c


def _in_both_halves(bits: int) -> str:
    return hex(bits << 16 | bits)


def _int4_assembly(float_bits: int) -> str:
    """Return the PTX that puts each code of the words in $4 into the float `float_bits`, in $0 to $3."""
    insert = f"{_in_both_halves(15)}, {_in_both_halves(float_bits)}, {_AND_THEN_OR};"
    lines = ["{ .reg .b32 shifted;", f"lop3.b32 $0, $4, {insert}"]
    for code in (1, 2, 3):
        lines += [f"shr.u32 shifted, $4, {4 * code};", f"lop3.b32 ${code}, shifted, {insert}"]
    return " ".join([*lines, "}"])


def _fp4_assembly(factor: int, addend: int, kept_bits: int) -> str:
    """Return the PTX that makes `(code * factor + addend) & kept_bits` of each code of the words in $4, in $0 to $3."""
    lines = ["{ .reg .b32 upper, code;", "shr.u32 upper, $4, 8;"]
    for code, (source, shift) in enumerate([("$4", 0), ("$4", 4), ("upper", 0), ("upper", 4)]):
        lines += [
            f"and.b32 code, {source}, {_in_both_halves(15 << shift)};",
            f"mad.lo.u32 code, code, {factor >> shift}, {_in_both_halves(addend)};",
            f"and.b32 ${code}, code, {_in_both_halves(kept_bits)};",
        ]
    return " ".join([*lines, "}"])


_INT4_TO_BFLOAT16 = tl.constexpr(_int4_assembly(0x4300))  # 128
_INT4_TO_FLOAT16 = tl.constexpr(_int4_assembly(0x6400))  # 1024
# The factor makes two copies of the code: one with its magnitude in bits 6 to 8, and one with its sign in bit 15.
_FP4_TO_BFLOAT16 = tl.constexpr(_fp4_assembly(0x1040, 0, 0x81C0))
# Here the copies would overlap. The magnitude goes to bits 9 to 11, and the addend carries the sign on to bit 15.
_FP4_TO_FLOAT16 = tl.constexpr(_fp4_assembly(0x200, 0x7000, 0x8E00))
_SIGN = tl.constexpr(-0x8000)  # the sign bit, in int16


@jit()
def _literal(IN_BFLOAT16: tl.constexpr, IN_FLOAT16: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Return a tile of a number's bits in DTYPE."""
    return tl.full([1, 1, 1], IN_BFLOAT16 if DTYPE.is_bf16() else IN_FLOAT16, tl.int16)


@jit()
def fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return `a * b + c`, rounded once. All are the bits of floats in DTYPE."""
    text: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if DTYPE.is_bf16() else "fma.rn.f16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(text, "=r,r,r,r", [a, b, c], tl.int16, is_pure=True, pack=2)


@jit()
def multiply_pairs(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return `a * b`. Before sm_90 bfloat16 has no multiplication, so this adds a negative zero."""
    return fma_pairs(a, b, _literal(_SIGN, _SIGN, DTYPE), DTYPE)


@jit()
def bits_of(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the bits in DTYPE of float32 values. They are cut short for bfloat16, which is cheaper than rounding."""
    if DTYPE.is_bf16():
        bits = (values.to(tl.int32, bitcast=True) >> 16).to(tl.int16)
    else:
        bits = values.to(tl.float16).to(tl.int16, bitcast=True)
    return bits


@jit()
def unpack(
    words: tl.tensor, zeros: tl.tensor, KIND: tl.constexpr, DTYPE: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Return the bits in DTYPE of `code - zero`, which is exact, as [rows, inputs / STEP, STEP].

    words [rows, inputs / 4] is int16, in the interleaved order of `pack_nibbles`. zeros [rows, inputs / STEP, 1] is
    float32 or None, and only int4 has any.
    """
    rows: tl.constexpr = words.shape[0]
    inputs: tl.constexpr = 4 * words.shape[1]
    from_int4: tl.constexpr = _INT4_TO_BFLOAT16 if DTYPE.is_bf16() else _INT4_TO_FLOAT16
    from_fp4: tl.constexpr = _FP4_TO_BFLOAT16 if DTYPE.is_bf16() else _FP4_TO_FLOAT16
    text: tl.constexpr = from_int4 if KIND == "int4" else from_fp4
    first, second, third, fourth = tl.inline_asm_elementwise(
        text, "=r,=r,=r,=r,r", [words], (tl.int16, tl.int16, tl.int16, tl.int16), is_pure=True, pack=2
    )
    # These steps only rename registers: each value is already in the thread that the tensor cores take it from.
    bits = tl.join(tl.join(first, third), tl.join(second, fourth))
    bits = bits.reshape(rows, inputs // 32, 8, 4).permute(0, 1, 3, 2).reshape(rows, inputs // STEP, STEP)

    if KIND == "int4":
        if zeros is None:
            offsets = _literal(_SIGN + 0x4308, _SIGN + 0x6408, DTYPE)  # -(128 + 8) and -(1024 + 8)
        else:
            offsets = bits_of((-128.0 if DTYPE.is_bf16() else -1024.0) - zeros, DTYPE)
        bits = fma_pairs(bits, _literal(0x3F80, 0x3C00, DTYPE), offsets, DTYPE)  # times 1
    else:
        tl.static_assert(zeros is None)
        bits = multiply_pairs(bits, _literal(0x7E80, 0x7400, DTYPE), DTYPE)  # times 2**126 and 2**14
    return bits
