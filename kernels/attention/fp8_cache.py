"""A cache in 8 bits: e4m3 with a scale of 1, rounded to the nearest even. Large values saturate, and a NaN stays one.

Triton kernels get such a cache as bytes, because before sm_89 the compiler refuses the type.
"""

import torch
from torch import Tensor

from tritium.kernels.runtime.language import jit, tl

FP8 = torch.float8_e4m3fn
_LARGEST = 448.0


def to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-_LARGEST, _LARGEST).to(FP8)


def as_bytes(cache: Tensor) -> Tensor:
    return cache.view(torch.uint8)


def assert_same_fp8(got: Tensor, want: Tensor, tolerance: float, name: str) -> None:
    """Two results within `tolerance` may lie on both sides of a tie, so a rare one may round to the next value."""
    got, want = got.float(), want.float()
    bounds = {"atol": tolerance + 2**-9, "rtol": tolerance + 2**-3}
    torch.testing.assert_close(got, want, **bounds, equal_nan=True, msg=lambda text: f"{name}: {text}")  # type: ignore[arg-type]
    if (count := int(((got - want).abs() > 0).sum())) > 1 + got.numel() // 1000:
        raise AssertionError(f"{name}: {count} of {got.numel()} values are rounded differently")


@jit()
def narrow(x: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """x as the cache holds it."""
    if cache.dtype.element_ty == tl.uint8:
        bits = x.to(tl.float32).to(tl.int32, bitcast=True)
        size = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # 448
        normal = ((size + 0x7FFFF + (size >> 20 & 1)) >> 20) - (120 << 3)
        # Beside 2**14, float32 has the subnormals' spacing of 2**-9, so the sum does the rounding.
        small = (size.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 15
        code = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7F, tl.where(size < (121 << 23), small, normal))
        x = (code | (bits >> 24 & 0x80)).to(tl.uint8)
    return x


@jit()
def widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """What was loaded from a cache, in the dtype of the arithmetic. It is exact."""
    if x.dtype == tl.uint8:
        if tl.target_info.cuda_capability_geq(8, 9):
            x = x.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(dtype)
        else:
            # These are the bits of a float16 that is 256 times too small, but for bit 14, which has a copy of the
            # sign. The sum carries into it only from a NaN, and so it ends up set for that alone.
            bits = x.to(tl.int8, bitcast=True).to(tl.int16) << 7
            x = ((bits ^ ((bits + 0x80) & 0x4000)).to(tl.float16, bitcast=True) * 256.0).to(dtype)
    return x
