// Turns keys and values, as the cache holds them, into vectors that a multiply-add takes.
//
// A lane of such a vector is a 32-bit word: one float32, or with MULTIPLIES_PAIRS two bfloat16.
#pragma once
#include "../dot_products.h"
#include "arguments.h"

namespace paged_attention {

// An emulated instruction is long. Unrolled copies of it would only slow the build.
#if EMULATED
#define INSTRUCTION static __attribute__((noinline))
#else
#define INSTRUCTION INLINE
#endif

// Returns `sums` plus the product of the word at `left` with each lane of `right`.
INSTRUCTION Floats multiply_add(const float *left, Floats right, Floats sums) {
#if MULTIPLIES_PAIRS
    return dot_pairs(sums, Ints{} + *(const int32_t *)left, (Ints)right);
#else
    return fma(all(*left), right, sums);
#endif
}

// `transpose` reads TRANSPOSED_WORDS words of each of LANES keys, from `byte` on, and gives one vector for each word.
#if LANES == 8
constexpr int TRANSPOSED_WORDS = 4;

INLINE void transpose(const char *const *keys, Int byte, Floats *columns) {
    // Each half of a vector has a 4 x 4 matrix of its own, because shuffles within halves are the cheapest.
    __m256 rows[4];
    UNROLLED for (int i = 0; i < 4; i++)
        rows[i] = _mm256_loadu2_m128((const float *)(keys[i + 4] + byte), (const float *)(keys[i] + byte));
    __m256 low_even = _mm256_unpacklo_ps(rows[0], rows[2]);
    __m256 low_odd = _mm256_unpacklo_ps(rows[1], rows[3]);
    __m256 high_even = _mm256_unpackhi_ps(rows[0], rows[2]);
    __m256 high_odd = _mm256_unpackhi_ps(rows[1], rows[3]);
    columns[0] = _mm256_unpacklo_ps(low_even, low_odd);
    columns[1] = _mm256_unpackhi_ps(low_even, low_odd);
    columns[2] = _mm256_unpacklo_ps(high_even, high_odd);
    columns[3] = _mm256_unpackhi_ps(high_even, high_odd);
}
#else
constexpr int TRANSPOSED_WORDS = 16;

// Returns the given lanes of x and y, where those of y are numbered from LANES on.
INSTRUCTION Floats pick_lanes(Floats x, Floats y, Ints lanes) {
#if EMULATED
    Floats both[2] = {x, y};
    Floats picked;
    for (int i = 0; i < LANES; i++) picked[i] = ((const float *)both)[lanes[i]];
    return picked;
#else
    return _mm512_permutex2var_ps(x, (__m512i)lanes, y);
#endif
}

INLINE void transpose(const char *const *keys, Int byte, Floats *columns) {
    const Ints first_halves = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    UNROLLED for (int i = 0; i < 16; i++) columns[i] = load((const float *)(keys[i] + byte));
    // A round interleaves the matrix's upper half with its lower half. Four rounds transpose it.
    UNROLLED for (int round = 0; round < 4; round++) {
        Floats mixed[16];
        UNROLLED for (int i = 0; i < 8; i++) {
            mixed[2 * i] = pick_lanes(columns[i], columns[i + 8], first_halves);
            mixed[2 * i + 1] = pick_lanes(columns[i], columns[i + 8], first_halves + 8);
        }
        UNROLLED for (int i = 0; i < 16; i++) columns[i] = mixed[i];
    }
}
#endif

// A word of the cache becomes two words of operands if its two bfloat16 have to be widened, and otherwise one.
constexpr int PARTS_PER_WORD = sizeof(Operand) / sizeof(Value);

// Returns one of the PARTS_PER_WORD operands in a vector of transposed words.
INLINE Floats key_operand(Floats words, int part) {
    if (PARTS_PER_WORD == 1) return words;
    return part == 0 ? first_of_pairs((Ints)words) : second_of_pairs((Ints)words);
}

// Fills two operands from COLUMN_STEP dimensions of a value. With MULTIPLIES_PAIRS, each is paired with the same
// dimension of `next_value`. From bfloat16 the first operand has the even dimensions and the second the odd ones,
// because that takes no shuffle.
INLINE void value_operands(const char *value, const char *next_value, Floats *operands) {
    Words words = (Words)load((const float *)value);
    if (MULTIPLIES_PAIRS) {
        Words next_words = (Words)load((const float *)next_value);
        operands[0] = (Floats)((words & 0xFFFF) | next_words << 16);
        operands[1] = (Floats)(words >> 16 | (next_words & 0xFFFF0000));
    } else if (IS_BFLOAT16) {
        operands[0] = first_of_pairs((Ints)words);
        operands[1] = second_of_pairs((Ints)words);
    } else {
        operands[0] = (Floats)words;
        operands[1] = load((const float *)value + LANES);
    }
}

// Stores COLUMN_STEP dimensions that are in the order of `value_operands`. `left` is how many exist from `to` on.
INLINE void store_in_order(Value *to, Floats first, Floats second, Int left) {
    if (IS_BFLOAT16) {
        Words words = bfloat16_bits(first) | bfloat16_bits(second) << 16;
        if (left >= COLUMN_STEP) memcpy(to, &words, sizeof words);
        else memcpy(to, &words, left * sizeof(Value));
    } else {
        store(to, first, left);
        store(to + LANES, second, left - LANES);
    }
}

}  // namespace paged_attention
