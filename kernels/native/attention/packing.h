// Copies one head of a block's keys or values out of the cache, into the layout that the matrix product reads.
//
// The copy is made of 32-bit words, each one float32 or two bfloat16. It stays in the L1 cache, whatever the pages' strides.
#pragma once
#include "../dot_products.h"
#include "../fp8.h"
#include "blocks.h"

namespace paged_attention {

// One head of a block's keys or values, each as `padded_dim` of `Value`.
struct HeadBlock {
    const char *base;
    const Int *offsets;

    const Value *operator[](Int key) const { return (const Value *)(base + offsets[key]); }
};

// Room for a head that cannot be read where it lies, because it is FP8 or its size is no multiple of COLUMN_STEP.
struct Converted {
    Value *values;  // [KEY_BLOCK, padded_dim]
    Int offsets[KEY_BLOCK];
};

// Returns the block's keys or values of the head that begins at `head` in a cache's first slot.
static HeadBlock read_head(const Attention &a, const char *head, const Block &block, Converted &converted) {
    const Int dim = a.dim;
    const Int padded_dim = a.padded_dim();
    if (!a.fp8 && dim == padded_dim) return {head, block.offsets};

    for (Int key = 0; key < round_up(block.width, COLUMN_STEP); key++) {
        const char *from = head + block.offsets[key];
        Value *to = converted.values + key * padded_dim;
        converted.offsets[key] = key * padded_dim * sizeof(Value);
        if (dim < padded_dim) memset(to + padded_dim - COLUMN_STEP, 0, COLUMN_STEP * sizeof(Value));
        if (a.fp8) widen(from, to, dim);
        else memcpy(to, from, dim * sizeof(Value));
    }
    return {(const char *)converted.values, converted.offsets};
}

// `transpose` reads TRANSPOSED_WORDS words of each of LANES keys, from `word` on, and gives one vector for each word.
#if LANES == 8
constexpr int TRANSPOSED_WORDS = 4;

INLINE void transpose(const Value *const *keys, Int word, Floats *columns) {
    // Each half of a vector has a 4 x 4 matrix of its own, because shuffles within halves are the cheapest.
    __m256 rows[4];
    UNROLLED for (int i = 0; i < 4; i++)
        rows[i] = _mm256_loadu2_m128((const float *)keys[i + 4] + word, (const float *)keys[i] + word);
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
INLINE Floats pick_lanes(Floats x, Floats y, Ints lanes) {
#if EMULATED
    Floats both[2] = {x, y};
    Floats picked;
    for (int i = 0; i < LANES; i++) picked[i] = ((const float *)both)[lanes[i]];
    return picked;
#else
    return _mm512_permutex2var_ps(x, (__m512i)lanes, y);
#endif
}

INLINE void transpose(const Value *const *keys, Int word, Floats *columns) {
    const Ints first_halves = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    UNROLLED for (int i = 0; i < 16; i++) columns[i] = load((const float *)keys[i] + word);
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

// Packs keys as [padded_dim / OPERANDS_PER_WORD, KEY_BLOCK] words: each key becomes a column.
static void pack_keys(HeadBlock keys, Int num_keys, Int padded_dim, float *packed, Prefetcher &shared_prefetcher) {
    Prefetcher prefetcher = shared_prefetcher;  // a local copy stays in registers
    const Int num_words = padded_dim * sizeof(Value) / 4;
    for (Int key = 0; key < round_up(num_keys, COLUMN_STEP); key += LANES) {
        const Value *sources[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) sources[i] = keys[key + i];
        float *to = packed + key;
        for (Int word = 0; word < num_words; word += TRANSPOSED_WORDS) {
            Floats columns[TRANSPOSED_WORDS];
            transpose(sources, word, columns);
            UNROLLED for (int i = 0; i < TRANSPOSED_WORDS; i++) {
                if (i % 4 == 0) prefetcher.step();
                if (sizeof(Value) == sizeof(Operand)) {
                    store(to, columns[i]);
                    to += KEY_BLOCK;
                } else {  // the word's two bfloat16 become two float32
                    store(to, first_of_pairs((Ints)columns[i]));
                    store(to + KEY_BLOCK, second_of_pairs((Ints)columns[i]));
                    to += 2 * KEY_BLOCK;
                }
            }
        }
    }
    shared_prefetcher = prefetcher;
}

// Packs values as [KEY_BLOCK / OPERANDS_PER_WORD, padded_dim] words. A pair is the same dimension of two neighbouring keys.
static void pack_values(HeadBlock values, Int num_keys, Int padded_dim, float *packed, Prefetcher &shared_prefetcher) {
    Prefetcher prefetcher = shared_prefetcher;
    for (Int key = 0; key < round_up(num_keys, LANES); key += 2) {
        const Value *even = values[key];
        const Value *odd = values[key + 1];
        float *to = packed + key / OPERANDS_PER_WORD * padded_dim;
        prefetcher.step();
        for (Int column = 0; column < padded_dim; column += COLUMN_STEP)
            UNROLLED for (int lane = 0; lane < COLUMN_STEP; lane += LANES) {
                Int d = column + lane;
                if (MULTIPLIES_PAIRS) {
                    store(to + d, (Floats)((Words)load(even + d) >> 16 | (Words)load(odd + d)));
                } else {
                    store(to + d, load(even + d));
                    store(to + padded_dim + d, load(odd + d));
                }
            }
    }
    shared_prefetcher = prefetcher;
}

}  // namespace paged_attention
