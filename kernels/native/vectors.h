// Vectors of float32, and the arithmetic that the kernels share.
//
// Every kernel sums in an order that its sizes fix, and never one that depends on a row's neighbours or on the
// threads. So a product and a sum are fused only where `fma` says so.
#pragma once
#include <immintrin.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

// The build defines these macros (instruction_sets.py and library.py):
//   LANES        the float32 values in a vector: 8 or 16
//   HAS_VNNI     whether `dot_bytes` is an instruction (dot_products.h)
//   HAS_BF16     whether `dot_pairs` is one
//   EMULATED     whether only AVX2 may be emitted, whatever those three say
//   IS_BFLOAT16  whether `Value` is bfloat16
#if EMULATED  // an emulated build serves tests, and would take several times longer with its loops unrolled
#define INLINE static inline
#define UNROLLED
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#endif
// Declares a kernel. All threads call it, and it shares its loop between them. Each field of its argument struct takes
// 8 bytes: pointers first, then integers, then doubles, as `call` in library.py packs them.
#define KERNEL(name, Arguments) extern "C" void name(const Arguments &a)

typedef int64_t Int;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t HalfWords __attribute__((vector_size(2 * LANES)));

// The upper half of a float32. It converts to and from `float` by itself, rounding to the nearest, ties to even.
struct BFloat16 {
    uint16_t bits;

    BFloat16() = default;
    BFloat16(float x) {
        uint32_t word;
        memcpy(&word, &x, 4);
        bits = x != x ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
    }
    operator float() const {
        uint32_t word = (uint32_t)bits << 16;
        float x;
        memcpy(&x, &word, 4);
        return x;
    }
};

// The model's dtype: that of activations, norm weights, biases and KV pages. Arithmetic is float32 with either.
#if IS_BFLOAT16
typedef BFloat16 Value;
#else
typedef float Value;
#endif

INLINE Int min(Int a, Int b) { return a < b ? a : b; }
INLINE Int max(Int a, Int b) { return a > b ? a : b; }
INLINE Int cdiv(Int count, Int size) { return (count + size - 1) / size; }
INLINE Floats all(float x) { return x - Floats{}; }

// `load_halves` reads float16. `zero_extend` widens 16-bit lanes to 32 bits, and `truncate` narrows those that fit back.
#if LANES == 8
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from)); }
INLINE Words zero_extend(HalfWords x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE HalfWords truncate(Words x) {
    return (HalfWords)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}
#elif !EMULATED
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from)); }
INLINE Words zero_extend(HalfWords x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE HalfWords truncate(Words x) { return (HalfWords)_mm512_cvtepi32_epi16((__m512i)x); }
#else
union Split { Floats whole; __m256 halves[2]; };

INLINE Floats fma(Floats a, Floats b, Floats c) {
    Split x = {a}, y = {b}, sums = {c};
    UNROLLED for (int i = 0; i < 2; i++) sums.halves[i] = _mm256_fmadd_ps(x.halves[i], y.halves[i], sums.halves[i]);
    return sums.whole;
}
INLINE Floats load_halves(const void *from) {
    Split x;
    UNROLLED for (int i = 0; i < 2; i++) x.halves[i] = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from + i));
    return x.whole;
}
INLINE Words zero_extend(HalfWords x) { return __builtin_convertvector(x, Words); }
INLINE HalfWords truncate(Words x) { return __builtin_convertvector(x, HalfWords); }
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

// Returns the bits of the bfloat16 nearest to each lane, in the lane's lower half.
INLINE Words bfloat16_bits(Floats x) {
    Words bits = (Words)x;
    Words nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return x != x ? Words{} + 0x7FC0 : nearest;
}

static __attribute__((noinline)) HalfWords load_some(const BFloat16 *from, Int count) {
    HalfWords bits = {};
    if (count > 0) memcpy(&bits, from, 2 * count);
    return bits;
}

INLINE Floats load(const BFloat16 *from, Int left = LANES) {
    HalfWords bits;
    if (__builtin_expect(left < LANES, 0)) bits = load_some(from, left);
    else memcpy(&bits, from, sizeof bits);
    return (Floats)(zero_extend(bits) << 16);
}

static __attribute__((noinline)) void store_some(BFloat16 *to, HalfWords bits, Int count) {
    if (count > 0) memcpy(to, &bits, 2 * count);
}

INLINE void store(BFloat16 *to, Floats x, Int left = LANES) {
    HalfWords bits = truncate(bfloat16_bits(x));
    if (__builtin_expect(left < LANES, 0)) store_some(to, bits, left);
    else memcpy(to, &bits, sizeof bits);
}

// Returns x as it would be after a store to `Value` and a load.
INLINE Floats rounded(Floats x) { return IS_BFLOAT16 ? (Floats)(bfloat16_bits(x) << 16) : x; }

INLINE Ints lane_numbers() {
    Ints lanes = {};
    UNROLLED for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    return lanes;
}

INLINE float sum(Floats x) {
    float total = 0;
    for (int i = 0; i < LANES; i++) total += x[i];
    return total;
}

// Returns the sums of the lanes of four vectors. Each is added up in the same order.
INLINE __m128 sum_each(const Floats *vectors) {
    __m256 narrowed[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        __m256 parts[LANES / 8];
        memcpy(parts, vectors + i, sizeof parts);
        narrowed[i] = LANES == 8 ? parts[0] : parts[0] + parts[LANES / 8 - 1];
    }
    __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(narrowed[0], narrowed[1]), _mm256_hadd_ps(narrowed[2], narrowed[3]));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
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
