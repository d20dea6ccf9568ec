"""The interpreter's narrow floating-point types, against torch's."""

import pytest
import torch
import triton
import triton.language as tl

from tritium.kernels.runtime.interpreter import interpret
from tritium.kernels.runtime.launch import Launch

FP8_TYPES = [torch.float8_e4m3fn, torch.float8_e5m2]


def run(kernel, *args, programs=1, **constants):
    interpret(Launch(kernel, (programs,), args, constants))


def assert_same(got, want):
    torch.testing.assert_close(got.float(), want.float(), atol=0, rtol=0, equal_nan=True)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@triton.jit
def convert(x, out, SIZE: tl.constexpr, ROUNDING: tl.constexpr = None):
    at = tl.arange(0, SIZE)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty, fp_downcast_rounding=ROUNDING))


def converted(x, dtype, **constants):
    out = torch.empty(len(x), dtype=dtype)
    run(convert, x, out, SIZE=len(x), **constants)
    return out


@pytest.mark.parametrize("low_bits", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
@pytest.mark.parametrize("dtype", [torch.bfloat16, *FP8_TYPES])
def test_narrowing_rounds_to_the_nearest_even_and_fp8_saturates(dtype, low_bits):
    x = (torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16 | low_bits).view(torch.float32)
    largest = torch.inf if dtype == torch.bfloat16 else torch.finfo(dtype).max
    assert_same(converted(x, dtype), x.clamp(-largest, largest).to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, *FP8_TYPES])
def test_widening_is_exact_for_every_bit_pattern(dtype):
    bits = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype == torch.bfloat16 else torch.uint8)
    assert_same(converted(bits.view(dtype), torch.float32), bits.view(dtype))


def test_rounding_toward_zero_drops_the_low_bits():
    x = normal(256)
    assert_same(converted(x, torch.bfloat16, ROUNDING="rtz"), (x.view(torch.int32) & -65536).view(torch.float32))


def test_integers_convert_to_and_from_bfloat16():
    numbers = torch.arange(-512, 512, dtype=torch.int32)
    assert_same(converted(numbers, torch.bfloat16), numbers.bfloat16())
    assert_same(converted(numbers.bfloat16() / 3, torch.int32), (numbers.bfloat16() / 3).int())


@triton.jit
def elementwise(x, y, out, scale):
    at = tl.arange(0, 64)
    a = tl.load(x + at)
    b = tl.load(y + at, mask=at < 60, other=-1.5)
    tl.store(out + at, a * b + a)
    tl.store(out + 64 + at, tl.where(a < b, tl.abs(a), -b))
    tl.store(out + 128 + at, a * 0.3 + tl.full([64], 0.7, tl.bfloat16))
    tl.store(out + 192 + at, a * scale)
    tl.store(out + 256 + at, (a.to(tl.int16, bitcast=True) ^ 1).to(tl.bfloat16, bitcast=True))
    tl.store(out + 320 + at, tl.max(a, 0) + tl.argmin(a, 0).to(tl.float32))


def test_bfloat16_arithmetic_rounds_after_each_operation():
    a = normal(64).bfloat16()
    b = normal(64, seed=1).bfloat16()
    out = torch.empty(6, 64)
    for _ in range(2):  # the second launch takes the conversions that the first one remembered
        run(elementwise, a, b, out, 0.3)
        b[60:] = -1.5
        assert_same(out[0], a * b + a)
        assert_same(out[1], torch.where(a < b, a.abs(), -b))
        assert_same(out[2], a * torch.tensor(0.3).bfloat16() + torch.tensor(0.7).bfloat16())
        assert_same(out[3], a.float() * 0.3)  # an argument is a float32, where a literal takes the tile's type
        assert_same(out[4], (a.view(torch.int16) ^ 1).view(torch.bfloat16))
        assert_same(out[5], (a.max().float() + a.argmin()).expand(64))


@triton.jit
def product(a, b, out):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, *FP8_TYPES])
def test_a_dot_accumulates_in_float32(dtype):
    a = normal(32, 32).to(dtype)
    b = normal(32, 32, seed=1).to(dtype)
    out = torch.empty(32, 32)
    run(product, a, b, out)
    torch.testing.assert_close(out, a.float() @ b.float())


@triton.jit
def sums(x, out):
    values = tl.load(x + tl.arange(0, 4))
    tl.store(out, tl.sum(values, 0))
    tl.store(out + 1, tl.sum(values.to(tl.float32), 0))


@pytest.mark.parametrize(("dtype", "large"), [(torch.bfloat16, 256), (torch.float16, 2048)])
def test_a_sum_of_a_narrow_tile_rounds_on_the_way(dtype, large):
    out = torch.empty(2)
    run(sums, torch.tensor([large, 0.5, 1, 0.5], dtype=dtype), out)
    assert out.tolist() == [large, large + 2]


@triton.jit
def count(totals):
    tl.atomic_add(totals + tl.arange(0, 64) // 63, tl.full([64], 1, totals.dtype.element_ty))


@pytest.mark.parametrize(("dtype", "total"), [(torch.bfloat16, 256), (torch.float16, 315), (torch.float32, 315)])
def test_atomic_additions_round_one_by_one(dtype, total):
    totals = torch.zeros(2, dtype=dtype)
    run(count, totals, programs=5)
    assert totals.tolist() == [total, 5]


def test_an_atomic_outside_the_arguments_is_refused():
    with pytest.raises(Exception, match="outside its arguments"):
        run(count, torch.zeros(1))


@triton.jit
def assembly(a, b, c, out, TEXT: tl.constexpr, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    operands = [tl.load(a + at), tl.load(b + at), tl.load(c + at)]
    tl.store(out + at, tl.inline_asm_elementwise(TEXT, "=r,r,r,r", operands, out.dtype.element_ty, True, 2))


@pytest.mark.parametrize(("dtype", "suffix"), [(torch.bfloat16, "bf16x2"), (torch.float16, "f16x2")])
def test_inline_assembly_multiplies_and_adds_pairs_with_one_rounding(dtype, suffix):
    a, b = normal(1024).to(dtype), normal(1024, seed=1).to(dtype)
    c = -(a * b)  # so that only the product's rounding error is left, which float32 holds exactly
    out = torch.empty_like(a)
    run(assembly, a, b, c, out, TEXT=f"fma.rn.{suffix} $0, $1, $2, $3;", SIZE=1024)
    assert out.any()
    assert_same(out, (a.float() * b.float() + c.float()).to(dtype))


def test_an_instruction_that_is_not_emulated_is_named():
    x = torch.ones(2, dtype=torch.float16)
    with pytest.raises(Exception, match=r"no PTX instruction prmt\.b32"):
        run(assembly, x, x, x, x, TEXT="prmt.b32 $0, $1, $2, $3;", SIZE=2)
