// The two instructions that multiply narrow numbers and add the products to 32-bit sums.
//
// Each has a portable twin that gives the same bits, so that a processor without it can test the kernels that use it.
// The twins are slow: a kernel calls `dot_pairs` only if HAS_BF16, and `dot_bytes` only if HAS_VNNI.
#pragma once
#include "vectors.h"

// Each lane of `pairs` holds two bfloat16. These return the one at the lower address, and the one at the higher.
INLINE Floats first_of_pairs(Ints pairs) { return (Floats)(pairs << 16); }
INLINE Floats second_of_pairs(Ints pairs) { return (Floats)(pairs & -65536); }

// Returns x, with each subnormal number replaced by the zero of its sign.
INLINE Floats flush_subnormals(Floats x) {
    Ints bits = (Ints)x;
    Ints is_normal = -(bits & 0x7F800000) >> 31;  // all ones unless the exponent is zero
    return (Floats)(bits & (is_normal | INT32_MIN));
}

// vdpbf16ps. Each lane of `a` and `b` holds two bfloat16, and both of their products are added to the lane's sum.
// The second product is added first, each sum is rounded to float32, and subnormal numbers count as zero.
INLINE Floats dot_pairs(Floats sums, Ints a, Ints b) {
#if HAS_BF16 && !EMULATED
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#else
    sums = fma(flush_subnormals(second_of_pairs(a)), flush_subnormals(second_of_pairs(b)), flush_subnormals(sums));
    sums = fma(flush_subnormals(first_of_pairs(a)), flush_subnormals(first_of_pairs(b)), flush_subnormals(sums));
    return flush_subnormals(sums);
#endif
}

// vpdpbusd. Each lane of both inputs holds four bytes, and their four products are added to the lane's sum, which wraps.
INLINE Ints dot_bytes(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
#if HAS_VNNI && !EMULATED && LANES == 16
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
#elif HAS_VNNI && !EMULATED
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)unsigned_bytes, (__m256i)signed_bytes);
#else
    Words total = (Words)sums;
    UNROLLED for (int shift = 0; shift < 32; shift += 8) {
        Ints unsigned_byte = unsigned_bytes >> shift & 0xFF;
        Ints signed_byte = (Ints)((Words)signed_bytes << (24 - shift)) >> 24;
        total += (Words)(unsigned_byte * signed_byte);
    }
    return (Ints)total;
#endif
}
