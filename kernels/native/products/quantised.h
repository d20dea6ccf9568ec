// Products with quantised weights, read as linear/quantised/layout.py lays them out. A sum runs along a row, lane by lane.
//
// Weights are decoded in registers, unless that costs much and many tokens share them. Both give the same bits.
#pragma once
#include "product_work.h"

namespace quantised {
enum Kind { INT8, FP8, INT4, FP4, PLAIN_BFLOAT16, PLAIN_FLOAT16, DECODED };
enum ScaleType { SCALE_BFLOAT16, SCALE_FLOAT16, SCALE_FLOAT32, SCALE_FP8 };
constexpr int ROWS = LANES == 16 ? 4 : 3, TOKENS = LANES == 16 ? 6 : 4;  // whose sums fill the registers
constexpr Int CHUNK = 4 * ROWS, INPUT_BYTES = 256 << 10;  // rows of one piece of work; inputs that stay in the cache
constexpr int NIBBLE_RUN = 16;  // four-bit codes that one step of a sum takes from one load
typedef int8_t Bytes __attribute__((vector_size(LANES)));
typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

// For experts, `order`, `starts` and `sharing` are those of `ProductRows`.
struct Product {
    const Value *x;
    const uint8_t *codes;
    const void *scales;
    const int8_t *zeros;
    const float *output_scales;
    const Value *bias;
    Value *out;
    const int32_t *order, *starts;
    Int kind, scale_type, group, tokens, outputs, inputs, experts, sharing;

    ProductRows rows() const { return {order, starts, tokens, experts, sharing}; }
    Int groups() const { return group ? cdiv(inputs, group) : 1; }
    Int bytes(Int count) const { return kind >= PLAIN_BFLOAT16 ? 2 * count : kind >= INT4 ? count / 2 : count; }
    // A scale that the whole row shares comes after the sum.
    bool scales_weights() const { return group || zeros || kind == INT4 || kind == FP4; }
    // Four-bit codes in the order of `pack_nibbles`: of each 32, 16-bit word i has i, i + 8, i + 16 and i + 24.
    bool is_interleaved() const { return (kind == INT4 || kind == FP4) && inputs % 32 == 0; }
    bool is_aligned() const {
        if (kind == INT4 || kind == FP4) return is_interleaved() && group % NIBBLE_RUN == 0;
        return inputs % LANES == 0 && group % LANES == 0;
    }

    float scale(Int place) const {
        if (scale_type == SCALE_FLOAT32) return ((const float *)scales)[place];
        if (scale_type == SCALE_FP8) return 256 * _cvtsh_ss(((const int8_t *)scales)[place] * 128 & 0xbf80);
        uint32_t bits = ((const uint16_t *)scales)[place];
        if (scale_type == SCALE_FLOAT16) return _cvtsh_ss(bits);
        float found;
        memcpy(&found, &(bits <<= 16), 4);
        return found;
    }
};

template <int KIND> INLINE Int offset(Int k) { return KIND >= PLAIN_BFLOAT16 ? 2 * k : KIND >= INT4 ? k >> 1 : k; }

template <class Vector> INLINE Vector read(const void *from) {
    Vector x;
    memcpy(&x, from, sizeof x);
    return x;
}

// The compiler's own widening of vectors goes through their halves.
#if LANES == 8
INLINE Ints widen(Bytes x) { return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((Int)x)); }
INLINE Ints widen(Halves x) { return (Ints)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE Shorts shorts(Bytes x) { return (Shorts)_mm_cvtepi8_epi16(_mm_cvtsi64_si128((Int)x)); }
#else
#ifdef __AVX512F__
INLINE Ints widen(Bytes x) { return (Ints)_mm512_cvtepi8_epi32((__m128i)x); }
INLINE Ints widen(Halves x) { return (Ints)_mm512_cvtepu16_epi32((__m256i)x); }
#else
template <class Vector> INLINE Ints widen(Vector x) { return __builtin_convertvector(x, Ints); }
#endif
INLINE Shorts shorts(Bytes x) { return (Shorts)_mm256_cvtepi8_epi16((__m128i)x); }
#endif

// The eight words of 32 interleaved codes, repeated to fill the lanes.
INLINE Halves read_words(const uint8_t *block) {
#if LANES == 8
    return read<Halves>(block);
#else
    return (Halves)_mm256_broadcastsi128_si256(read<__m128i>(block));
#endif
}

static const int32_t LANE[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
static const float INTEGERS[16] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
static const float E2M1[16] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};

INLINE float total(Floats x) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) x += __builtin_shuffle(x, read<Ints>(LANE) ^ half);
    return x[0];
}

// Decodes one group of a row. Four-bit codes index a table of their 16 weights. E4M3 comes out 256 times too small.
template <int KIND, bool SCALED> struct Decoder {
    Floats low, high;

    inline __attribute__((always_inline)) void start(const Product &a, Int place) {
        if (!SCALED) return;
        float scale = a.scale(place);
        if (KIND == INT4 || KIND == FP4) {
            const float *table = KIND == INT4 ? INTEGERS : E2M1;
            low = load(table), high = load(table + 16 - LANES);
            if (KIND == INT4 && a.zeros) {
                float zero = a.zeros[place] - 8;
                low -= zero, high -= zero;
            }
            low *= scale, high *= scale;
        } else {
            low = all(a.zeros ? a.zeros[place] : 0), high = all(KIND == FP8 ? 256 * scale : scale);
        }
    }

    // The weights from input `k + skip`. A constant `skip` within a run lets two calls share their load.
    inline __attribute__((always_inline)) Floats operator()(const uint8_t *row, Int k, int skip = 0) const {
        if (KIND == DECODED) return load((const float *)row + k);
        if (KIND == INT4 || KIND == FP4) {
            Ints shifts = (read<Ints>(LANE) >> 3 << 2) + (int32_t)(k >> 1 & 12);
            Ints codes = widen(read_words(row + (k >> 5 << 4))) >> shifts >> skip / 2;
            return LANES == 16 ? __builtin_shuffle(low, codes) : __builtin_shuffle(low, high, codes);
        }
        Floats x;
        if (KIND == INT8) x = __builtin_convertvector(widen(read<Bytes>(row + k)), Floats);
        else if (KIND == PLAIN_BFLOAT16) x = (Floats)(widen(read<Halves>(row + 2 * k)) << 16);
        else if (KIND == PLAIN_FLOAT16) x = load_halves(row + 2 * k);
        else {
            Shorts bits = shorts(read<Bytes>(row + k)) << 7 & (int16_t)0xbf80;
            x = load_halves(&bits);
        }
        return !SCALED ? x : KIND == INT8 ? (x - low) * high : x * high;
    }
};

// Some tokens and the rows from `column` of one matrix. Past the last row, that one again.
struct Tile {
    const Product &a; Int matrix, column; const float *x[TOKENS]; Value *out[TOKENS];

    Int own(int r) const { return min(column + r, a.outputs - 1); }
    const uint8_t *row(int r) const { return a.codes + (matrix * a.outputs + own(r)) * a.bytes(a.inputs); }
    Int place(int r) const { return matrix * a.groups() * a.outputs + own(r); }
};

template <int KIND, bool SCALED, int COUNT>
static void multiply(const Tile &t, const float *decoded) {
    const Product &a = t.a;
    constexpr int RUN = KIND == INT4 || KIND == FP4 ? NIBBLE_RUN : LANES;
    const Int whole = a.inputs / LANES * LANES, padded = cdiv(a.inputs, LANES) * LANES;
    const Int span = SCALED && a.group ? a.group : whole, ahead = ROWS * a.bytes(a.inputs);
    const uint8_t *rows[ROWS];
    Int places[ROWS];
    Floats sums[COUNT][ROWS] = {};
    UNROLLED for (int r = 0; r < ROWS; r++) {
        rows[r] = KIND == DECODED ? (const uint8_t *)(decoded + r * padded) : t.row(r);
        if (SCALED) places[r] = t.place(r);
    }
    for (Int start = 0, place = 0; start < whole; start += span, place += a.outputs) {
        Decoder<KIND, SCALED> decode[ROWS];
        if (SCALED) UNROLLED for (int r = 0; r < ROWS; r++) decode[r].start(a, places[r] + place);
        for (Int k = start, stop = min(start + span, whole); k < stop; k += RUN) {
            if (KIND != DECODED) __builtin_prefetch(rows[0] + 2 * ahead + ROWS * offset<KIND>(k));
            if (KIND == PLAIN_BFLOAT16 || KIND == PLAIN_FLOAT16) __builtin_prefetch(rows[0] + 2 * ahead + 2 * ROWS * k + 64);
            UNROLLED for (int skip = 0; skip < RUN; skip += LANES) {
                Floats weights[ROWS];
                UNROLLED for (int r = 0; r < ROWS; r++) weights[r] = decode[r](rows[r], k, skip);
                UNROLLED for (int i = 0; i < COUNT; i++) {
                    Floats x = load(t.x[i] + k + skip);
#if LANES == 8 || defined __AVX512F__
                    asm("" : "+v"(x));  // or it is loaded again for each row
#endif
                    UNROLLED for (int r = 0; r < ROWS; r++) sums[i][r] = fma(x, weights[r], sums[i][r]);
                }
            }
        }
    }
    Floats found[COUNT][ROWS];
    UNROLLED for (int i = 0; i < COUNT; i++) UNROLLED for (int r = 0; r < ROWS; r++) found[i][r] = sums[i][r];
    asm("" : "+m"(found));  // the registers are for `sums`
    for (int r = 0; r < ROWS && t.column + r < a.outputs; r++) {
        float scale = a.scales_weights() ? 1 : a.scale(t.matrix * a.outputs + t.column + r) * (a.kind == FP8 ? 256 : 1);
        if (a.output_scales) scale *= a.output_scales[t.matrix * a.outputs + t.column + r];
        float bias = a.bias ? (float)a.bias[t.matrix * a.outputs + t.column + r] : 0;
        for (int i = 0; i < COUNT; i++) {
            if (KIND == DECODED && whole < padded)
                found[i][r] = fma(load(t.x[i] + whole, a.inputs - whole), load(decoded + r * padded + whole), found[i][r]);
            t.out[i][t.column + r] = total(found[i][r]) * scale + bias;
        }
    }
}

// Copies the codes of one vector from input k, as if they began a row. `to` holds zeros, and can be read past their end.
static void copy_codes(const Product &a, const uint8_t *row, Int k, uint8_t *to) {
    const Int count = min(LANES, a.inputs - k);
    if (a.kind != INT4 && a.kind != FP4) {
        memcpy(to, row + a.bytes(k), a.bytes(count));
        return;
    }
    for (Int i = 0; i < count; i++) {  // they are not interleaved, and the copy is
        int code = row[(k + i) / 2] >> i % 2 * 4 & 15;
        to[i % 8 * 2] |= code << i / 8 * 4;
    }
}

// Groups that end within a vector are taken one at a time.
template <int KIND, bool SCALED>
static void decode_rows(const Tile &t, float *to) {
    const Product &a = t.a;
    const Int inputs = a.inputs, padded = cdiv(inputs, LANES) * LANES, span = a.group ? a.group : inputs;
    const Int ahead = ROWS * a.bytes(inputs);
    for (int r = 0; r < ROWS; r++, to += padded) {
        const uint8_t *row = t.row(r);
        if (inputs < padded) store(to + padded - LANES, Floats{});
        for (Int start = 0, place = t.place(r); start < inputs; start += span, place += a.outputs) {
            Decoder<KIND, SCALED> decode;
            decode.start(a, place);
            Int stop = min(start + span, inputs);
            if (a.is_aligned()) for (Int k = start; k < stop; k += LANES) {
                __builtin_prefetch(row + ahead + offset<KIND>(k));
                store(to + k, decode(row, k));
            } else for (Int k = start / LANES * LANES; k < stop; k += LANES) {
                uint8_t copy[2 * LANES] = {};
                if (!a.is_interleaved()) copy_codes(a, row, k, copy);
                Floats weights = a.is_interleaved() ? decode(row, k) : decode(copy, 0);
                for (Int i = max(k, start); i < min(k + LANES, stop); i++) to[i] = weights[i - k];
            }
        }
    }
}

typedef void Multiply(const Tile &, const float *);
struct Routines { Multiply *(*direct)(Int); void (*decode)(const Tile &, float *); };

template <int KIND, bool SCALED, int COUNT = TOKENS> static Multiply *routine(Int count) {
    if constexpr (COUNT > 1) if (count < COUNT) return routine<KIND, SCALED, COUNT - 1>(count);
    return multiply<KIND, SCALED, COUNT>;
}

template <int KIND, bool SCALED> constexpr Routines ROUTINES = {routine<KIND, SCALED>, decode_rows<KIND, SCALED>};

static Routines routines(const Product &a) {
    switch (a.kind) {
        case INT8: return a.scales_weights() ? ROUTINES<INT8, true> : ROUTINES<INT8, false>;
        case FP8: return a.scales_weights() ? ROUTINES<FP8, true> : ROUTINES<FP8, false>;
        case INT4: return ROUTINES<INT4, true>;
        case FP4: return ROUTINES<FP4, true>;
        case PLAIN_BFLOAT16: return ROUTINES<PLAIN_BFLOAT16, false>;
        default: return ROUTINES<PLAIN_FLOAT16, false>;
    }
}

// Widens a block's rows of x to float32 [rows, inputs], so that the products need not do so again and again.
static void widen_rows(const Product &a, const ProductBlock &block, float *to) {
    for (Int r = 0; r < block.count; r++, to += a.inputs) {
        const Value *x = a.x + a.rows().input_row(block.first + r) * a.inputs;
        for (Int k = 0; k < a.inputs; k += LANES) store(to + k, load(x + k, a.inputs - k), a.inputs - k);
    }
}

// Multiplies a block. `decoded` has room for CHUNK rows of weights. In bfloat16, `widened` has the block's rows of x.
static void multiply_block(const Product &a, const ProductBlock &block, const float *widened, float *decoded) {
    const Routines own = routines(a);
    const Int tile_size = ROWS * cdiv(a.inputs, LANES) * LANES;
    const bool is_direct = (block.count <= 3 * TOKENS || !a.scales_weights()) && a.is_aligned();
    Tile tile{a, block.matrix};
    for (Int column = block.start; column < block.stop; column += CHUNK) {
        Int num_tiles = cdiv(min(CHUNK, block.stop - column), ROWS);
        for (Int j = 0; j < num_tiles && !is_direct; j++) {
            tile.column = column + j * ROWS;
            own.decode(tile, decoded + j * tile_size);
        }
        for (Int start = 0; start < block.count; start += TOKENS) {
            Int num_tokens = min(TOKENS, block.count - start);
            for (Int i = 0; i < num_tokens; i++) {
                Int place = block.first + start + i;
                if (IS_BFLOAT16) tile.x[i] = widened + (start + i) * a.inputs;
                else tile.x[i] = (const float *)a.x + a.rows().input_row(place) * a.inputs;
                tile.out[i] = a.out + a.rows().output_row(place) * a.outputs;
            }
            Multiply *run = is_direct ? own.direct(num_tokens) : routine<DECODED, false>(num_tokens);
            for (Int j = 0; j < num_tiles; j++) {
                tile.column = column + j * ROWS;
                run(tile, decoded + j * tile_size);
            }
        }
    }
}
}  // namespace quantised

KERNEL(quantised_product, quantised::Product) {
    using namespace quantised;
    const BlockSizes sizes = {TOKENS, max(INPUT_BYTES / (4 * a.inputs * TOKENS), 8) * TOKENS, CHUNK};
    const Int decoded_size = CHUNK * cdiv(a.inputs, LANES) * LANES;
    const Int widened_size = IS_BFLOAT16 ? min(a.tokens, sizes.most_rows) * a.inputs : 0;
    float *decoded = thread_scratch(decoded_size + widened_size);
    float *widened = decoded + decoded_size;

    Int widened_first = -1;  // the first row of the block that `widened` holds
    share_product(a.rows(), a.out, a.outputs, sizes, [&](const ProductBlock &block) {
        if (IS_BFLOAT16 && block.first != widened_first) widen_rows(a, block, widened);
        widened_first = block.first;
        multiply_block(a, block, widened, decoded);
    });
}
