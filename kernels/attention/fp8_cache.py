"""The FP8 KV cache: e4m3 with a scale of 1, rounded to the nearest even. Large values saturate, and a NaN stays one.

Triton kernels get such a cache as bytes, because before sm_89 the compiler refuses the type.
"""

from typing import Any

import torch
from torch import Tensor

from tritium.kernels.runtime.language import jit, tl

FP8 = torch.float8_e4m3fn
_FP8_MAX = 448.0


def to_fp8(x: Tensor) -> Tensor:
    """Return `x` as an FP8 cache stores it."""
    return x.clamp(-_FP8_MAX, _FP8_MAX).to(FP8)


def as_bytes(cache: Tensor) -> Tensor:
    """Return the view of an FP8 cache that Triton kernels take."""
    return cache.view(torch.uint8)


def as_pairs(cache: Tensor) -> Tensor:
    """Return the view of an FP8 cache in which an element is two neighbouring values of a head.

    A product with values needs their tile transposed, and a GPU's `ldmatrix` transposes only 16-bit elements.
    """
    return cache.view(torch.int16)


def assert_same_fp8(got: Tensor, want: Tensor, tolerance: float, name: str) -> None:
    """Assert that two FP8 tensors are equal, but for a rare value that is one step away.

    Two results within `tolerance` of each other may lie on both sides of a tie, and so round to neighbouring values.
    """
    got = got.float()
    want = want.float()
    atol = tolerance + 2**-9  # the spacing of subnormals
    rtol = tolerance + 2**-3  # the spacing of other values
    torch.testing.assert_close(got, want, atol=atol, rtol=rtol, equal_nan=True, msg=lambda text: f"{name}: {text}")
    num_different = int(((got - want).abs() > 0).sum())
    if num_different > 1 + got.numel() // 1000:
        raise AssertionError(f"{name}: {num_different} of {got.numel()} values are rounded differently")


@jit()
def narrow(x: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """Return `x` as `cache` stores it: the bytes of `to_fp8(x)` for an FP8 cache, and unchanged for any other."""
    if cache.dtype.element_ty == tl.uint8:
        bits = x.to(tl.float32).to(tl.int32, bitcast=True)
        magnitude = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # the bits of 448.0
        # Round the mantissa from 23 bits to 3, with ties to even, and move the exponent's bias from 127 to 7.
        normal = ((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - (120 << 3)
        # Beside 2**14, float32 has the subnormals' spacing of 2**-9, so the sum does the rounding.
        subnormal = (magnitude.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 15
        is_nan = (bits & 0x7FFFFFFF) > 0x7F800000
        is_subnormal = magnitude < (121 << 23)
        code = tl.where(is_subnormal, subnormal, normal)
        code = tl.where(is_nan, 0x7F, code)
        sign = bits >> 24 & 0x80
        x = (code | sign).to(tl.uint8)
    return x


@jit()
def widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert bytes from an FP8 cache to `dtype`, exactly. Values from any other cache are returned unchanged."""
    if x.dtype == tl.uint8:
        if tl.target_info.cuda_capability_geq(8, 9):
            x = x.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(dtype)
        else:
            # These are the bits of a float16 that is 256 times too small, but for bit 14, which has a copy of the
            # sign. The sum carries into that bit only from a NaN, and so it ends up set for a NaN alone.
            bits = x.to(tl.int8, bitcast=True).to(tl.int16) << 7
            bits = bits ^ ((bits + 0x80) & 0x4000)
            x = (bits.to(tl.float16, bitcast=True) * 256.0).to(dtype)
    return x


@jit()
def widen_pairs(pairs: tl.tensor, dtype: tl.constexpr) -> Any:
    """Convert elements of `as_pairs` to `dtype`, exactly. Return the first values of the pairs, and the second."""
    return widen(pairs.to(tl.uint8), dtype), widen((pairs >> 8).to(tl.uint8), dtype)


@jit()
def narrow_queries(queries: tl.tensor) -> Any:
    """Return queries [rows, dim] in the dtype in which they multiply FP8 keys, and the factor [rows] for their scores.

    A GPU widens two FP8 values to float16 in one instruction, and to bfloat16 in four. So bfloat16 queries become
    float16. Each row is divided by a power of two first, so that it errs by at most 2**-25 of its largest value.
    """
    factors = tl.full([queries.shape[0]], 1.0, tl.float32)
    if queries.dtype == tl.bfloat16:
        wide = queries.to(tl.float32)
        largest = tl.minimum(tl.maximum(tl.max(tl.abs(wide), 1), 2.0**-100), 2.0**126)
        exponents = largest.to(tl.int32, bitcast=True) & 0x7F800000
        factors = exponents.to(tl.float32, bitcast=True)
        inverses = ((254 << 23) - exponents).to(tl.float32, bitcast=True)
        queries = (wide * inverses[:, None]).to(tl.float16)
    return queries, factors
