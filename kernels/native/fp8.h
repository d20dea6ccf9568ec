// Conversions for an FP8 KV cache. kernels/attention/fp8_cache.py has the format, and says why these steps convert it.
#pragma once
#include "vectors.h"

constexpr Int FP8_RUN = 16;

template <class Number>
static void narrow(const Number *from, uint8_t *to, Int count) {
    for (Int i = 0; i < count; i += LANES) {
        Ints bits = (Ints)load(from + i, count - i), whole = bits & 0x7FFFFFFF;
        Ints size = whole < 0x43E00000 ? whole : Ints{} + 0x43E00000;
        Ints normal = ((size + 0x7FFFF + (size >> 20 & 1)) >> 20) - (120 << 3), small = (Ints)((Floats)size + 16384.f) & 15;
        Ints code = (whole > 0x7F800000 ? Ints{} + 0x7F : size < (121 << 23) ? small : normal) | (bits >> 24 & 0x80);
        for (Int lane = 0; lane < min(LANES, count - i); lane++) to[i + lane] = code[lane];
    }
}

// The length of `to` must be rounded up to whole runs.
template <class Number>
INLINE void widen(const char *from, Number *to, Int count) {
    typedef int16_t Shorts __attribute__((vector_size(2 * FP8_RUN)));
    for (Int i = 0; i < count; i += FP8_RUN) {
        __m128i codes = {};
        if (__builtin_expect(count - i < FP8_RUN, 0)) {
            char rest[FP8_RUN] = {};
            codes = _mm_loadu_si128((const __m128i *)memcpy(rest, from + i, count - i));
        } else codes = _mm_loadu_si128((const __m128i *)(from + i));
        Shorts bits = (Shorts)_mm256_cvtepi8_epi16(codes) << 7;
        bits ^= (bits + 0x80) & 0x4000;
        UNROLLED for (int lane = 0; lane < FP8_RUN; lane += LANES)
            store(to + i + lane, load_halves((const int16_t *)&bits + lane) * 256.f);
    }
}
