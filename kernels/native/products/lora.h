// The kernel of the op `add_lora`. One thread takes a tile of one slot's rows through both matrices of a part, so the
// low-rank product stays on its stack, and a decode step reads each weight from memory once.
#pragma once
#include "../vectors.h"

// The blocks whose sums fill the vector registers: rows by ranks on the way down, and rows by vectors on the way up.
constexpr int DOWN_ROWS = LANES == 16 ? 4 : 3;
constexpr int DOWN_RANKS = 4;
constexpr int UP_ROWS = LANES == 16 ? 6 : 4;
constexpr int UP_VECTORS = LANES == 16 ? 4 : 2;
// The most rows in one thread's tile.
constexpr Int LORA_ROWS = 24;
constexpr int LINE_VALUES = 64 / sizeof(Value);  // in a line of the cache

// The kernel's arguments, in the order in which lora.py passes them. `add_lora` gives their shapes.
struct Lora {
    const Value *x;
    Value *out;
    const Value *down, *up;
    const int32_t *ranks, *order, *starts;
    Int slots, parts, max_rank, inputs, outputs, rows_per_token;
    Int widths[];  // one for each part
};

// Some rows of one slot, with the matrices of one part.
struct LoraTile {
    const Value *x[LORA_ROWS];
    Value *out[LORA_ROWS];  // each row's first column of this part
    const Value *down, *up;
    float *low_rank;  // [rows, stride]: the rows times `down`
    Int rank, stride, inputs, outputs;
    Int width;  // of this part
};

// Multiplies up to ROWS of the tile's rows, from `row` on, by `down`. The tile has `rows_left` from there.
template <int ROWS = DOWN_ROWS>
static void lora_down(const LoraTile &tile, Int row, Int rows_left) {
    if constexpr (ROWS > 1) {
        if (rows_left < ROWS) return lora_down<ROWS - 1>(tile, row, rows_left);
    }
    const Int inputs = tile.inputs;
    for (Int first_rank = 0; first_rank < tile.rank; first_rank += DOWN_RANKS) {
        // Past the slot's rank, its last row is read again. Those sums are never used.
        const Value *weights[DOWN_RANKS];
        UNROLLED for (int j = 0; j < DOWN_RANKS; j++) {
            weights[j] = tile.down + min(first_rank + j, tile.rank - 1) * inputs;
        }

        Floats sums[ROWS][DOWN_RANKS] = {};
        auto accumulate = [&](Int k, Int num_values) __attribute__((always_inline)) {
            Floats x[ROWS];
            UNROLLED for (int r = 0; r < ROWS; r++) x[r] = load(tile.x[row + r] + k, num_values);
            UNROLLED for (int j = 0; j < DOWN_RANKS; j++) {
                Floats weight = load(weights[j] + k, num_values);
                UNROLLED for (int r = 0; r < ROWS; r++) sums[r][j] = fma(x[r], weight, sums[r][j]);
            }
        };

        Int k = 0;
        // The tile's first rows find the weights in memory, not in the cache, so they prefetch the next ranks.
        if (row == 0 && first_rank + DOWN_RANKS < tile.rank) {
            const Value *next_weights = tile.down + (first_rank + DOWN_RANKS) * inputs;
            for (; k + LANES <= inputs; k += LANES) {
                UNROLLED for (int j = 0; j < DOWN_RANKS * LANES; j += LINE_VALUES) {
                    __builtin_prefetch(next_weights + DOWN_RANKS * k + j);
                }
                accumulate(k, LANES);
            }
        }
        for (; k + LANES <= inputs; k += LANES) accumulate(k, LANES);
        if (k < inputs) accumulate(k, inputs - k);

        UNROLLED for (int r = 0; r < ROWS; r++) {
            _mm_storeu_ps(tile.low_rank + (row + r) * tile.stride + first_rank, sum_each(sums[r]));
        }
    }
}

// Adds ROWS rows of the low-rank product, times VECTORS vectors of `up`'s columns, to the output. Each vector has
// `num_values` values.
template <int ROWS, int VECTORS>
INLINE void lora_columns(const LoraTile &tile, Int row, Int column, Int num_values) {
    const Int stride = tile.stride;
    const Int outputs = tile.outputs;
    const Int rank = tile.rank;
    const float *low_rank = tile.low_rank + row * stride;
    const Value *up_row = tile.up + column;

    Floats sums[ROWS][VECTORS] = {};
    for (Int j = 0; j < rank; j++, up_row += outputs) {
        Floats weights[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) weights[v] = load(up_row + v * LANES, num_values);
        if (row == 0) {
            UNROLLED for (int i = 0; i < VECTORS * LANES; i += LINE_VALUES) {
                __builtin_prefetch(up_row + 8 * LINE_VALUES + i, 0, 2);
            }
        }
        UNROLLED for (int r = 0; r < ROWS; r++) {
            Floats x = all(low_rank[r * stride + j]);
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = fma(x, weights[v], sums[r][v]);
        }
    }

    UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Value *target = tile.out[row + r] + column + v * LANES;
            store(target, load(target, num_values) + sums[r][v], num_values);
        }
    }
}

// Adds up to ROWS of the low-rank rows, from `row` on, times `up` to the output. The tile has `rows_left` from there.
template <int ROWS = UP_ROWS>
static void lora_up(const LoraTile &tile, Int row, Int rows_left) {
    if constexpr (ROWS > 1) {
        if (rows_left < ROWS) return lora_up<ROWS - 1>(tile, row, rows_left);
    }
    Int column = 0;
    for (; column + UP_VECTORS * LANES <= tile.width; column += UP_VECTORS * LANES) {
        lora_columns<ROWS, UP_VECTORS>(tile, row, column, LANES);
    }
    for (; column < tile.width; column += LANES) lora_columns<ROWS, 1>(tile, row, column, tile.width - column);
}

// Applies one part of a slot's adapter to the `num_rows` rows that `row_ids` lists.
static void lora_tile(const Lora &a, Int slot, Int part, const int32_t *row_ids, Int num_rows) {
    Int rank = a.ranks[slot * a.parts + part];
    if (rank == 0) return;
    Int first_column = 0;
    for (Int i = 0; i < part; i++) first_column += a.widths[i];
    Int stride = cdiv(rank, DOWN_RANKS) * DOWN_RANKS;
    float low_rank[num_rows * stride];

    LoraTile tile = {};
    tile.down = a.down + (slot * a.parts + part) * a.max_rank * a.inputs;
    tile.up = a.up + slot * a.max_rank * a.outputs + first_column;
    tile.low_rank = low_rank;
    tile.rank = rank;
    tile.stride = stride;
    tile.inputs = a.inputs;
    tile.outputs = a.outputs;
    tile.width = a.widths[part];
    for (Int r = 0; r < num_rows; r++) {
        tile.x[r] = a.x + row_ids[r] / a.rows_per_token * a.inputs;
        tile.out[r] = a.out + row_ids[r] * a.outputs + first_column;
    }

    for (Int row = 0; row < num_rows; row += DOWN_ROWS) lora_down(tile, row, num_rows - row);
    for (Int row = 0; row < num_rows; row += UP_ROWS) lora_up(tile, row, num_rows - row);
}

KERNEL(add_lora, Lora) {
    auto tiles_of = [&](Int slot) { return cdiv(a.starts[slot + 1] - a.starts[slot], LORA_ROWS); };
    Int num_tiles = 0;
    for (Int slot = 0; slot < a.slots; slot++) num_tiles += tiles_of(slot);

    // A thread gets its items in ascending order, so its search for a tile's slot goes on from where it last ended.
    // That matters for experts, which have thousands of slots.
    Int slot = 0;
    Int tiles_before_slot = 0;
#pragma omp for schedule(monotonic : dynamic) nowait
    for (Int item = 0; item < num_tiles * a.parts; item++) {
        Int tile = item / a.parts;
        while (tile >= tiles_before_slot + tiles_of(slot)) {
            tiles_before_slot += tiles_of(slot);
            slot++;
        }
        Int first = a.starts[slot] + (tile - tiles_before_slot) * LORA_ROWS;
        lora_tile(a, slot, item % a.parts, a.order + first, min(LORA_ROWS, a.starts[slot + 1] - first));
    }
}
