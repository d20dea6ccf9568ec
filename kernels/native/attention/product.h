// The matrix product that gives both the scores (queries times keys) and the sums (weights times values).
//
// Each result is one chain of multiply-adds along the depth, in order. So its bits are the same in a tile of any shape.
#pragma once
#include "blocks.h"
#include "operands.h"

namespace paged_attention {

// A tile's sums fill most of the vector registers: 12 of 16, or 24 of 32.
constexpr int TILE_ROWS = LANES == 8 ? 3 : 6;
constexpr int TILE_VECTORS = 4;
// A depth is a multiple of this many words.
constexpr int DEPTH_STEP = 4;

// With `decays`, out = out * decays + left @ right. Without, out = left @ right * scale.
// The factors are 32-bit words, and each stride is the number of words from a row to the next.
struct Product {
    const float *left;  // [rows, depth]
    Int left_stride;
    const float *right;  // [depth, columns]
    Int right_stride;
    float *out;  // [rows, columns]
    Int out_stride;
    const float *decays;  // [rows]
    Int decays_stride;
    float scale;
};

// Computes ROWS rows and VECTORS vectors of columns, with the sums in registers.
template <int ROWS, int VECTORS>
INLINE void multiply_tile(const Product &product, Int row, Int column, Int depth, Prefetcher &prefetcher) {
    const Int left_stride = product.left_stride;
    const Int right_stride = product.right_stride;
    const Int out_stride = product.out_stride;
    const float *left = product.left + row * left_stride;
    const float *right = product.right + column;
    float *out = product.out + row * out_stride + column;

    Floats sums[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = Floats{};
    if (product.decays)
        UNROLLED for (int r = 0; r < ROWS; r++) {
            float decay = product.decays[(row + r) * product.decays_stride];
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = load(out + r * out_stride + v * LANES) * decay;
        }

    for (const float *end = left + depth; left < end;) {
        prefetcher.step();
        UNROLLED for (int step = 0; step < DEPTH_STEP; step++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                Floats factors = load(right + v * LANES);
                UNROLLED for (int r = 0; r < ROWS; r++)
                    sums[r][v] = multiply_add(left + r * left_stride, factors, sums[r][v]);
            }
            left++;
            right += right_stride;
        }
    }

    if (!product.decays)
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] *= product.scale;
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) store(out + r * out_stride + v * LANES, sums[r][v]);
}

template <int ROWS>
static void multiply_rows(const Product &product, Int row, Int columns, Int depth, Prefetcher &shared_prefetcher) {
    Prefetcher prefetcher = shared_prefetcher;  // a local copy stays in registers
    Int column = 0;
    for (; column + TILE_VECTORS * LANES <= columns; column += TILE_VECTORS * LANES)
        multiply_tile<ROWS, TILE_VECTORS>(product, row, column, depth, prefetcher);
    if (column < columns) multiply_tile<ROWS, COLUMN_STEP / LANES>(product, row, column, depth, prefetcher);
    shared_prefetcher = prefetcher;
}

// Returns how many rows the next tile takes, when this many are left.
INLINE Int tile_rows(Int rows_left) {
    if (rows_left == 4) return 2;  // a lone row has too few chains to hide the latency of a multiply-add
    return rows_left >= TILE_ROWS ? TILE_ROWS : min(rows_left, 3);
}

// Multiplies `num_rows` rows, as many as `tile_rows` gave. `columns` is a multiple of COLUMN_STEP.
INLINE void multiply(const Product &product, Int row, Int num_rows, Int columns, Int depth, Prefetcher &prefetcher) {
    if (num_rows == 1) multiply_rows<1>(product, row, columns, depth, prefetcher);
    else if (num_rows == 2) multiply_rows<2>(product, row, columns, depth, prefetcher);
    else if (num_rows == 3) multiply_rows<3>(product, row, columns, depth, prefetcher);
    else multiply_rows<TILE_ROWS>(product, row, columns, depth, prefetcher);
}

}  // namespace paged_attention
