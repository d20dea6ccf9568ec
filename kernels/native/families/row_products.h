// Products with rows that are neither packed nor evenly spaced, such as the entries of a paged cache.
//
// Each result is summed in the same order whichever tile it falls in, so it does not depend on its neighbours.
#pragma once
#include "common.h"

namespace families {

constexpr Int BLOCK_ROWS = 48;

// Up to BLOCK_ROWS rows, each anywhere in memory.
struct RowBlock {
    const Value *rows[BLOCK_ROWS];
    Int count = 0;

    RowBlock() {}

    // Takes `num_rows` evenly spaced rows, or as many of them as fit.
    __attribute__((noinline)) RowBlock(const Value *first, Int stride, Int num_rows) {
        for (; count < min(num_rows, BLOCK_ROWS); count++) rows[count] = first + count * stride;
    }

    // Returns a row, or the last one in place of those after it.
    const Value *clamped(Int index) const { return rows[min(index, count - 1)]; }
};

// A float32 matrix, whose rows are `stride` apart.
struct Matrix {
    float *data;
    Int stride;

    float *operator[](Int row) const { return data + row * stride; }
    Matrix from(Int row, Int column = 0) const { return {data + row * stride + column, stride}; }
};

// Writes the dot products of ROWS rows of x with COLUMNS rows of the block, from `first` on.
// WHOLE says that `width` is a whole number of vectors.
template <int ROWS, int COLUMNS, bool WHOLE>
static void dot_tile(Matrix x, const RowBlock &block, Int first, Int width, Matrix out) {
    const Value *others[COLUMNS];
    UNROLLED for (int c = 0; c < COLUMNS; c++) others[c] = block.clamped(first + c);
    Floats sums[COLUMNS * ROWS];
    UNROLLED for (int i = 0; i < COLUMNS * ROWS; i++) sums[i] = Floats{};
    for (Int i = 0; i < width; i += LANES) {
        const Int left = WHOLE ? LANES : width - i;
        Floats loaded[COLUMNS];
        UNROLLED for (int c = 0; c < COLUMNS; c++) {
            loaded[c] = load(others[c] + i, left);
            // One row is limited by memory. The rows of a weight's next tile follow this one's.
            if (ROWS == 1) __builtin_prefetch(others[c] + COLUMNS * width + i);
        }
        UNROLLED for (int r = 0; r < ROWS; r++) {
            Floats own = load(x[r] + i, left);
            UNROLLED for (int c = 0; c < COLUMNS; c++) sums[c * ROWS + r] = fma(own, loaded[c], sums[c * ROWS + r]);
        }
    }
    __m128 totals[COLUMNS * ROWS / 4];
    UNROLLED for (int i = 0; i < COLUMNS * ROWS / 4; i++) totals[i] = sum_each(sums + 4 * i);
    UNROLLED for (int c = 0; c < COLUMNS; c++)
        if (first + c < block.count)
            UNROLLED for (int r = 0; r < ROWS; r++) out[r][first + c] = ((const float *)totals)[c * ROWS + r];
}

// Computes out [rows, block.count] = x [rows, width] @ block.T.
static __attribute__((noinline)) void dot_rows(Matrix x, Int rows, const RowBlock &block, Int width, Matrix out) {
    Int row = 0;
    for (; width % LANES == 0 && row + 4 <= rows; row += 4)
        for (Int first = 0; first < block.count; first += 3)
            dot_tile<4, 3, true>(x.from(row), block, first, width, out.from(row));
    for (; row < rows; row++)
        for (Int first = 0; first < block.count; first += 4)
            dot_tile<1, 4, false>(x.from(row), block, first, width, out.from(row));
}

// Computes out [rows, outputs] = x [rows, width] @ weight.T, for a weight whose rows are `stride` apart.
static void dot_weight(Matrix x, Int rows, const Value *weight, Int stride, Int outputs, Int width, Matrix out) {
    for (Int first = 0; first < outputs; first += BLOCK_ROWS)
        dot_rows(x, rows, RowBlock(weight + first * stride, stride, outputs - first), width, out.from(0, first));
}

// Adds the weighted rows of the block to ROWS rows of `out`, for VECTORS vectors of columns from `column` on.
// A tile of one vector may be cut short by `width`. Meanwhile it prefetches the same columns of `next`.
template <int ROWS, int VECTORS>
static void add_tile(Matrix weights, const RowBlock &block, const RowBlock &next, Int column, Int width, Matrix out) {
    const Int left = VECTORS > 1 ? LANES : width - column;
    Floats sums[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = load(out[r] + column + v * LANES, left);
    for (Int j = 0; j < block.count; j++) {
        if (j < next.count)
            UNROLLED for (int line = 0; line < VECTORS * LANES; line += 64 / sizeof(Value))
                __builtin_prefetch(next.rows[j] + column + line, 0, 2);
        Floats loaded[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) loaded[v] = load(block.rows[j] + column + v * LANES, left);
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = fma(all(weights[r][j]), loaded[v], sums[r][v]);
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) store(out[r] + column + v * LANES, sums[r][v], left);
}

// Computes out [rows, width] += weights [rows, block.count] @ block. `next` is the block to prefetch, and may be empty.
static __attribute__((noinline)) void add_weighted_rows(
    Matrix weights, Int rows, const RowBlock &block, const RowBlock &next, Int width, Matrix out
) {
    const RowBlock nothing;
    for (Int column = 0; column < width;) {
        const bool is_wide = column + 3 * LANES <= width;
        for (Int row = 0; row < rows;) {
            const bool is_tall = row + 4 <= rows;
            auto add = is_tall ? (is_wide ? add_tile<4, 3> : add_tile<4, 1>) : (is_wide ? add_tile<1, 3> : add_tile<1, 1>);
            add(weights.from(row), block, row ? nothing : next, column, width, out.from(row));
            row += is_tall ? 4 : 1;
        }
        column += is_wide ? 3 * LANES : LANES;
    }
}

}  // namespace families
