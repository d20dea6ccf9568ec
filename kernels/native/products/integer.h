// Products of 8-bit or 4-bit weights with inputs that are rounded to int8. linear/integer.py has the layout.
//
// The kernel first rounds all inputs, block by block. Then each lane of a vector sums one output: a block's products
// exactly, as integers, and the blocks in order, as floats. So every instruction set gives the same bits.
#pragma once
#include "../dot_products.h"
#include "../vectors.h"
#include "product_work.h"

namespace integer {
constexpr Int BLOCK = 32;  // the inputs that share a scale
constexpr Int QUADS = BLOCK / 4;  // one instruction multiplies four neighbouring inputs, a quad
constexpr Int PANEL = 16;
constexpr Int WORD_BYTES = 4 * PANEL;  // from a word of an output to its next

// A column is the outputs of one vector. A tile of rows is multiplied by a strip of columns, and its sums fill the registers.
constexpr int STRIP_COLUMNS = 2;
constexpr Int STRIP = STRIP_COLUMNS * LANES;
constexpr int STREAMS = 4;  // the panels that a single row is multiplied by at once
constexpr int STREAM_COLUMNS = STREAMS * PANEL / LANES;
constexpr int TILE_ROWS = LANES == 16 ? 6 : 5;
constexpr Int CACHED_BYTES = 160 << 10;  // of rounded inputs, which stay in the L2 cache while the weights pass by

enum ScaleType { SCALE_BFLOAT16, SCALE_FLOAT16, SCALE_FLOAT32 };

// 32 inputs of one token.
struct RoundedBlock {
    int32_t quads[QUADS];
    float scale;
    float sum;  // of the rounded values
    int32_t start;  // where a sum starts, so that it cancels the middle that was added to each weight's code
};

// `ProductRows` describes `order`, `starts` and `sharing`.
struct Product {
    const Value *x;
    const char *codes, *scales;
    const int8_t *zeros;
    const Value *bias;
    Value *out;
    RoundedBlock *rounded;  // [rows of x, blocks], for the kernel to fill
    const int32_t *order, *starts;
    Int bits, scale_type, group, groups, rows, outputs, inputs, experts, sharing;

    ProductRows product_rows() const { return {order, starts, rows, experts, sharing}; }
    Int blocks() const { return inputs / BLOCK; }
    Int panel_bytes() const { return PANEL * inputs * bits / 8; }
};

// Rounding the inputs.

INLINE __m256i largest_lane(__m256i x) {
    x = _mm256_max_epi32(x, _mm256_permute2x128_si256(x, x, 1));
    x = _mm256_max_epi32(x, _mm256_shuffle_epi32(x, 0x4E));
    return _mm256_max_epi32(x, _mm256_shuffle_epi32(x, 0xB1));
}

INLINE int32_t sum_of_lanes(__m256i x) {
    __m128i half = _mm_add_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    half = _mm_add_epi32(half, _mm_shuffle_epi32(half, 0x4E));
    return _mm_cvtsi128_si32(_mm_add_epi32(half, _mm_shuffle_epi32(half, 0xB1)));
}

// Returns the bits of |x|. As integers they order like the magnitudes, with NaN above all, so that it reaches the outputs.
INLINE __m256i magnitude_bits(__m256 x) { return _mm256_and_si256((__m256i)x, _mm256_set1_epi32(INT32_MAX)); }

// Without VNNI, the sums of 4-bit codes stay in the two 16-bit halves of a lane until their block ends.
constexpr bool sums_in_halves(Int bits) { return !HAS_VNNI && bits == 4; }

// Does what `round_inputs` does in linear/integer.py.
INLINE void round_block(const Value *x, Int bits, RoundedBlock &to) {
    union { Floats vectors[BLOCK / LANES]; __m256 eights[4]; } values;
    UNROLLED for (int i = 0; i < BLOCK / LANES; i++) values.vectors[i] = load(x + i * LANES);

    __m256i peaks = {};
    UNROLLED for (__m256 eight : values.eights) {
        __m256 pair_sums = eight + _mm256_permute_ps(eight, 0xB1);
        peaks = _mm256_max_epi32(peaks, _mm256_max_epi32(magnitude_bits(eight), magnitude_bits(pair_sums)));
    }
    __m256 scale = _mm256_max_ps(_mm256_set1_ps(1e-30f), (__m256)largest_lane(peaks) / 127.f);

    __m256i codes[4];
    __m256i code_sums = {};
    UNROLLED for (int i = 0; i < 4; i++) {
        codes[i] = _mm256_cvtps_epi32(values.eights[i] / scale);
        code_sums = _mm256_add_epi32(code_sums, codes[i]);
    }
    // Packing works within each half of a vector, so the quads are put back in order afterwards.
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]), _mm256_packs_epi32(codes[2], codes[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((__m256i *)to.quads, bytes);

    int32_t code_sum = sum_of_lanes(code_sums);
    uint32_t start = -((uint32_t)code_sum << (bits - 1));
    to.scale = scale[0];
    to.sum = code_sum * scale[0];
    to.start = sums_in_halves(bits) ? start & 0xFFFF : start;
}

// Integer arithmetic without VNNI. `multiply_bytes` gives each half of a lane the sum of two products of bytes.

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

#if LANES == 8
INLINE Shorts multiply_bytes(Ints codes, Ints x) { return (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x); }
INLINE Ints add_halves(Shorts x) { return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }
#elif !EMULATED
INLINE Shorts multiply_bytes(Ints codes, Ints x) { return (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x); }
INLINE Ints add_halves(Shorts x) { return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1)); }
#else
INLINE Shorts multiply_bytes(Ints codes, Ints x) {
    Shorts sums;
    for (int i = 0; i < 2; i++) ((__m256i *)&sums)[i] = _mm256_maddubs_epi16(((__m256i *)&codes)[i], ((__m256i *)&x)[i]);
    return sums;
}
INLINE Ints add_halves(Shorts x) { return ((Ints)x << 16 >> 16) + ((Ints)x >> 16); }
#endif

// Adds the products of four unsigned codes and a quad to each lane's sum.
template <int BITS> INLINE Ints add_products(Ints sums, Ints codes, Ints quad) {
    if (HAS_VNNI) return dot_bytes(sums, codes, quad);
    if (sums_in_halves(BITS)) return (Ints)((Shorts)sums + multiply_bytes(codes, quad));
    return sums + add_halves(multiply_bytes(codes, quad));
}

// Stops the compiler from reordering a chain of integer sums, after which it would run out of registers.
INLINE void keep_in_register(Ints &sums) {
#if LANES == 8 || !EMULATED
    asm("" : "+v"(sums));
#endif
}

// Returns the codes that multiply one quad of a block, a byte each.
template <int BITS> INLINE Ints load_codes(const char *block, int quad) {
    if (BITS == 8) return (Ints)load((const float *)(block + quad * WORD_BYTES));
    Words words = (Words)load((const float *)(block + quad % 4 * WORD_BYTES));
    return (Ints)(words >> quad / 4 * 4 & 0x0F0F0F0F);
}

// The products.

// The weights of LANES neighbouring outputs. All tiles share their scales and zeros, which are converted once.
struct Column {
    const char *codes;
    Floats *scales, *zeros;  // for each block, or only once if the weight has no groups
    Floats bias;
    Int first_output;
};

struct Tile {
    const RoundedBlock *x[TILE_ROWS];
    Value *out[TILE_ROWS];
    Int rows;
};

// What a tile prefetches: `step` more bytes for each block, from `next` on.
struct Prefetch {
    const char *next;
    Int step;
};

INLINE Floats load_zeros(const int8_t *from) {
    Floats zeros;
    UNROLLED for (int eight = 0; eight < LANES / 8; eight++) {
        __m256i widened = _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(from + 8 * eight)));
        ((__m256 *)&zeros)[eight] = _mm256_cvtepi32_ps(widened);
    }
    return zeros;
}

// Fills `to` with a vector for each block, which is `load_at` of its group's place.
template <class Load> INLINE void expand_groups(const Product &a, Int place, Floats *to, Load load_at) {
    const Int group_blocks = a.group ? a.group / BLOCK : 1;
    const Int blocks = a.group ? a.blocks() : 1;
    for (Int block = 0, left_in_group = group_blocks; block < blocks; block++) {
        to[block] = load_at(place);
        if (--left_in_group == 0) {
            place += PANEL;
            left_in_group = group_blocks;
        }
    }
}

// Points `column` at the outputs of one matrix from `first_output` on.
static void locate(const Product &a, Int matrix, Int first_output, Column &column) {
    const Int output = matrix * a.outputs + first_output;
    const Int panel = output / PANEL;
    const Int lane = output % PANEL;
    column.codes = a.codes + panel * a.panel_bytes() + 4 * lane;
    column.bias = a.bias ? load(a.bias + output) : Floats{};
    column.first_output = first_output;

    const Int place = panel * a.groups * PANEL + lane;
    const Int ahead = 2 * a.groups * PANEL;
    auto load_scales = [ahead](auto *scale) {
        __builtin_prefetch(scale + ahead);
        return load(scale);
    };
    if (a.scale_type == SCALE_BFLOAT16)
        expand_groups(a, place, column.scales, [&](Int at) { return load_scales((const BFloat16 *)a.scales + at); });
    else if (a.scale_type == SCALE_FLOAT32)
        expand_groups(a, place, column.scales, [&](Int at) { return load_scales((const float *)a.scales + at); });
    else
        expand_groups(a, place, column.scales, [&](Int at) { return load_halves((const uint16_t *)a.scales + at); });
    if (a.zeros) expand_groups(a, place, column.zeros, [&](Int at) { return load_zeros(a.zeros + at); });
}

// Returns the part of a row's products that the weight's zeros account for.
static Floats zeros_share(const Product &a, const RoundedBlock *x, const Column &column) {
    Floats share = {};
    for (Int block = 0, blocks = a.blocks(); block < blocks; block++) {
        Int scaled = a.group ? block : 0;
        share = fma(column.zeros[scaled] * column.scales[scaled], all(-x[block].sum), share);
    }
    return share;
}

// Multiplies a tile of ROWS rows by COLUMNS columns.
template <int BITS, int ROWS, int COLUMNS>
static void multiply(const Product &a, const Tile &tile, const Column *columns, Prefetch prefetch) {
    constexpr Int BLOCK_BYTES = PANEL * BLOCK * BITS / 8;
    Floats total_storage[ROWS][COLUMNS];
    Floats (*totals)[COLUMNS] = total_storage;
    if (LANES == 8) asm("" : "+r"(totals));  // keeps them in memory, and the 16 registers for `sums`
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int c = 0; c < COLUMNS; c++) totals[r][c] = Floats{};

    const Int blocks = a.blocks();
    const Int scale_step = a.group != 0;
    for (Int block = 0, scaled = 0; block < blocks; block++, scaled += scale_step) {
        if (COLUMNS == STRIP_COLUMNS) {
            for (Int line = 0; line < prefetch.step; line += 64) __builtin_prefetch(prefetch.next + line, 0, 2);
            prefetch.next += prefetch.step;
        }

        Ints sums[ROWS][COLUMNS];
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int c = 0; c < COLUMNS; c++) sums[r][c] = Ints{} + tile.x[r][block].start;
        UNROLLED for (int quad = 0; quad < QUADS; quad++)
            UNROLLED for (int r = 0; r < ROWS; r++)
                UNROLLED for (int c = 0; c < COLUMNS; c++) {
                    Ints codes = load_codes<BITS>(columns[c].codes + block * BLOCK_BYTES, quad);
                    sums[r][c] = add_products<BITS>(sums[r][c], codes, Ints{} + tile.x[r][block].quads[quad]);
                    keep_in_register(sums[r][c]);
                }

        Floats scales[COLUMNS];
        UNROLLED for (int c = 0; c < COLUMNS; c++) scales[c] = columns[c].scales[scaled];
        UNROLLED for (int r = 0; r < ROWS; r++) {
            const float x_scale = tile.x[r][block].scale;
            UNROLLED for (int c = 0; c < COLUMNS; c++) {
                Ints sum = sums_in_halves(BITS) ? add_halves((Shorts)sums[r][c]) : sums[r][c];
                totals[r][c] = fma(__builtin_convertvector(sum, Floats), scales[c] * x_scale, totals[r][c]);
            }
        }
    }

    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int c = 0; c < COLUMNS; c++) {
            Floats total = totals[r][c];
            if (a.zeros) total += zeros_share(a, tile.x[r], columns[c]);
            store(tile.out[r] + columns[c].first_output, total + columns[c].bias);
        }
}

typedef void Multiply(const Product &, const Tile &, const Column *, Prefetch);

template <int ROWS = TILE_ROWS> static Multiply *strip_routine(Int bits, Int rows) {
    if constexpr (ROWS > 1)
        if (rows < ROWS) return strip_routine<ROWS - 1>(bits, rows);
    return bits == 8 ? multiply<8, ROWS, STRIP_COLUMNS> : multiply<4, ROWS, STRIP_COLUMNS>;
}

// Multiplies one row by STREAMS equal runs of panels, side by side, since a core reads several streams faster than one.
// Returns the first output that is left.
static Int multiply_streams(const Product &a, Int matrix, const Tile &tile, Column *columns, Int start, Int stop) {
    constexpr int PANEL_COLUMNS = PANEL / LANES;
    const Int run = (stop - start) / (STREAMS * PANEL) * PANEL;
    Multiply *routine = a.bits == 8 ? multiply<8, 1, STREAM_COLUMNS> : multiply<4, 1, STREAM_COLUMNS>;
    for (Int output = start; output < start + run; output += PANEL) {
        for (int c = 0; c < STREAM_COLUMNS; c++)
            locate(a, matrix, output + c / PANEL_COLUMNS * run + c % PANEL_COLUMNS * LANES, columns[c]);
        routine(a, tile, columns, {});
    }
    return start + STREAMS * run;
}

// Multiplies some rows by some outputs of one matrix.
static void multiply_part(const Product &a, ProductBlock part) {
    auto [matrix, first, count, start, stop] = part;
    const Int blocks = a.blocks();
    const Int num_tiles = cdiv(count, TILE_ROWS);
    Tile tiles[num_tiles];
    for (Int i = 0; i < num_tiles; i++) {
        Int first_row = first + i * count / num_tiles;
        tiles[i].rows = first + (i + 1) * count / num_tiles - first_row;
        for (Int r = 0; r < tiles[i].rows; r++) {
            Int row = a.product_rows().output_row(first_row + r);
            tiles[i].x[r] = a.rounded + row / a.sharing * blocks;
            tiles[i].out[r] = a.out + row * a.outputs;
        }
    }

    Floats scales[STREAM_COLUMNS][blocks], zeros[STREAM_COLUMNS][blocks];
    Column columns[STREAM_COLUMNS];
    for (int c = 0; c < STREAM_COLUMNS; c++) {
        columns[c].scales = scales[c];
        columns[c].zeros = zeros[c];
    }
    if (count == 1) start = multiply_streams(a, matrix, tiles[0], columns, start, stop);

    // Each tile fetches its share of the next strip, so that memory is read at an even rate.
    const Int strip_bytes = STRIP / PANEL * a.panel_bytes();
    const Int step = cdiv(strip_bytes, blocks * num_tiles);
    for (; start < stop; start += STRIP) {
        for (int c = 0; c < STRIP_COLUMNS; c++) locate(a, matrix, start + c * LANES, columns[c]);
        const char *next_strip = columns[0].codes + strip_bytes;
        for (Int i = 0; i < num_tiles; i++)
            strip_routine(a.bits, tiles[i].rows)(a, tiles[i], columns, {next_strip + i * blocks * step, step});
    }
}

// Multiplies a dense product's only row by this thread's share of the outputs. Each thread rounds the row for itself,
// which is quicker than waiting for the others.
static void multiply_only_row(Product a) {
    const Int width = cdiv(a.outputs, STRIP * omp_get_num_threads()) * STRIP;
    const Int start = omp_get_thread_num() * width;
    if (start >= a.outputs) return;
    RoundedBlock rounded[a.blocks()];
    for (Int i = 0; i < a.blocks(); i++) round_block(a.x + i * BLOCK, a.bits, rounded[i]);
    a.rounded = rounded;
    multiply_part(a, {0, 0, 1, start, min(start + width, a.outputs)});
}

static void multiply_all(const Product &a) {
    if (a.rows == 1 && !a.order) return multiply_only_row(a);
    const Int blocks = a.blocks();
#pragma omp for
    for (Int i = 0; i < a.rows / a.sharing * blocks; i++) round_block(a.x + i * BLOCK, a.bits, a.rounded[i]);

    const Int cached_tiles = CACHED_BYTES / (TILE_ROWS * blocks * sizeof(RoundedBlock));
    const BlockSizes sizes = {TILE_ROWS, min(max(cached_tiles, 8), 32) * TILE_ROWS, STRIP};
    share_product(a.product_rows(), a.out, a.outputs, sizes, [&](const ProductBlock &part) { multiply_part(a, part); });
}
}  // namespace integer

KERNEL(integer_product, integer::Product) { integer::multiply_all(a); }
