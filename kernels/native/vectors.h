// Vectors of float32, and the arithmetic that the kernels share.
//
// Every kernel sums in an order that its sizes fix, and never one that depends on a row's neighbours or on the
// threads. So a product and a sum are fused only where `fma` says so.
#pragma once
#include <immintrin.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#define LANES 8
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
// Declares a kernel. All threads call it, and it shares its loop between them. Each field of its argument struct takes
// 8 bytes: pointers first, then integers, then doubles, as `call` in library.py packs them.
#define KERNEL(name, Arguments) extern "C" void name(const Arguments &a)

typedef int64_t Int;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

INLINE Int min(Int a, Int b) { return a < b ? a : b; }
INLINE Int max(Int a, Int b) { return a > b ? a : b; }
INLINE Int cdiv(Int count, Int size) { return (count + size - 1) / size; }
INLINE Floats all(float x) { return x - Floats{}; }

#if LANES == 8
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from)); }
#elif defined __AVX512F__
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from)); }
#else  // lets a processor without AVX-512 test that width
INLINE Floats fma(Floats a, Floats b, Floats c) {
    for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
}
INLINE Floats load_halves(const void *from) {
    Floats x = {};
    for (int i = 0; i < LANES; i++) x[i] = _cvtsh_ss(((const uint16_t *)from)[i]);
    return x;
}
#endif

static __attribute__((noinline)) Floats load_some(const float *from, Int count) {
    Floats x = {};
    if (count > 0) memcpy(&x, from, 4 * count);
    return x;
}

// Partial loads and stores. `left` is how many values exist from the address on; lanes beyond load as zero and are not stored.
INLINE Floats load(const float *from, Int left = LANES) {
    if (__builtin_expect(left < LANES, 0)) return load_some(from, left);
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

static __attribute__((noinline)) void store_some(float *to, Floats x, Int count) {
    if (count > 0) memcpy(to, &x, 4 * count);
}

INLINE void store(float *to, Floats x, Int left = LANES) {
    if (__builtin_expect(left < LANES, 0)) store_some(to, x, left);
    else memcpy(to, &x, sizeof x);
}

INLINE float sum(Floats x) {
    float total = 0;
    for (int i = 0; i < LANES; i++) total += x[i];
    return total;
}

// Returns exp(x), but zero below -80, so that later arithmetic meets no slow subnormal number. A NaN stays NaN.
INLINE Floats exp(Floats x) {
    Floats held = x > 88.f ? all(88.f) : x, shifted = fma(held, all(1.44269504f), all(0x1.8p23f));
    Floats twos = shifted - 0x1.8p23f, rest = fma(twos, all(2.12194440e-4f), fma(twos, all(-0.693359375f), held));
    const float terms[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1, 1};
    Floats series = all(1 / 5040.f);
    UNROLLED for (int i = 0; i < 7; i++) series = fma(series, rest, all(terms[i]));
    return x < -80.f ? Floats{} : series * (Floats)(((Ints)shifted + 127) << 23);
}

// Returns tanh(x). Near zero it avoids the quotient, whose cancellation error a soft cap would multiply.
INLINE Floats tanh(Floats x) {
    Floats square = x * x, series = all(62 / 2835.f);
    const float terms[] = {-17 / 315.f, 2 / 15.f, -1 / 3.f, 1};
    UNROLLED for (int i = 0; i < 4; i++) series = fma(series, square, all(terms[i]));
    return square < 0.09f ? x * series : 1.f - 2.f / (exp(x + x) + 1.f);
}
