// Low-rank adapters. One thread takes some tokens of one slot through both matrices of a part, so the narrow product
// stays on its stack, and a decode step reads each weight from memory once.
#pragma once
#include "vectors.h"

constexpr int DOWN_ROWS = LANES == 16 ? 4 : 3, DOWN_RANKS = 4;  // whose sums fill the registers
constexpr int UP_ROWS = LANES == 16 ? 6 : 4, UP_VECTORS = LANES == 16 ? 4 : 2;
constexpr Int LORA_ROWS = 24;  // of one thread's turn

struct Lora {
    const float *x; float *out; const float *down, *up; const int32_t *ranks, *order, *starts;
    Int slots, parts, most_rank, inputs, outputs, widths[];
};

// Some tokens with one part's matrices. `narrow` has `stride` values for each.
struct Turn {
    const float *x[LORA_ROWS]; float *out[LORA_ROWS];
    const float *down, *up; float *narrow; Int rank, stride, inputs, outputs, width;
};

// The sums of four vectors' lanes.
INLINE __m128 four_sums(const Floats *x) {
    __m256 halves[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        __m256 parts[LANES / 8];
        memcpy(parts, x + i, sizeof parts);
        halves[i] = LANES == 8 ? parts[0] : parts[0] + parts[LANES / 8 - 1];
    }
    __m256 both = _mm256_hadd_ps(_mm256_hadd_ps(halves[0], halves[1]), _mm256_hadd_ps(halves[2], halves[3]));
    return _mm256_castps256_ps128(both) + _mm256_extractf128_ps(both, 1);
}

template <int ROWS = DOWN_ROWS>
static void lora_down(const Turn &t, Int row, Int count) {
    if constexpr (ROWS > 1) if (count < ROWS) return lora_down<ROWS - 1>(t, row, count);
    const Int inputs = t.inputs;
    for (Int first = 0; first < t.rank; first += DOWN_RANKS) {
        const float *weights[DOWN_RANKS], *ahead = t.down + (first + DOWN_RANKS) * inputs;
        UNROLLED for (int j = 0; j < DOWN_RANKS; j++) weights[j] = t.down + min(first + j, t.rank - 1) * inputs;
        Floats sums[ROWS][DOWN_RANKS] = {};
        auto add = [&](Int k, Int left) __attribute__((always_inline)) {
            Floats x[ROWS];
            UNROLLED for (int r = 0; r < ROWS; r++) x[r] = load(t.x[row + r] + k, left);
            UNROLLED for (int j = 0; j < DOWN_RANKS; j++) {
                Floats weight = load(weights[j] + k, left);
                UNROLLED for (int r = 0; r < ROWS; r++) sums[r][j] = fma(x[r], weight, sums[r][j]);
            }
        };
        Int k = 0;
        if (!row && first + DOWN_RANKS < t.rank)  // the first tokens find the weights in memory
            for (; k + LANES <= inputs; k += LANES) {
                UNROLLED for (int j = 0; j < DOWN_RANKS * LANES; j += 16) __builtin_prefetch(ahead + DOWN_RANKS * k + j);
                add(k, LANES);
            }
        for (; k + LANES <= inputs; k += LANES) add(k, LANES);
        if (k < inputs) add(k, inputs - k);
        UNROLLED for (int r = 0; r < ROWS; r++) _mm_storeu_ps(t.narrow + (row + r) * t.stride + first, four_sums(sums[r]));
    }
}

// VECTORS of the outputs from `column` on, of which the last has `left` values.
template <int ROWS, int VECTORS>
INLINE void lora_columns(const Turn &t, Int row, Int column, Int left) {
    const float *from = t.up + column, *narrow = t.narrow + row * t.stride;
    const Int stride = t.stride, outputs = t.outputs;
    Floats sums[ROWS][VECTORS] = {};
    for (Int j = 0, rank = t.rank; j < rank; j++, from += outputs) {
        Floats weights[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) weights[v] = load(from + v * LANES, left);
        if (!row) UNROLLED for (int i = 0; i < VECTORS * LANES; i += 16) __builtin_prefetch(from + 128 + i, 0, 2);
        UNROLLED for (int r = 0; r < ROWS; r++) {
            Floats x = all(narrow[r * stride + j]);
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = fma(x, weights[v], sums[r][v]);
        }
    }
    UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < VECTORS; v++) {
        float *to = t.out[row + r] + column + v * LANES;
        store(to, load(to, left) + sums[r][v], left);
    }
}

template <int ROWS = UP_ROWS>
static void lora_up(const Turn &t, Int row, Int count) {
    if constexpr (ROWS > 1) if (count < ROWS) return lora_up<ROWS - 1>(t, row, count);
    Int column = 0;
    for (; column + UP_VECTORS * LANES <= t.width; column += UP_VECTORS * LANES)
        lora_columns<ROWS, UP_VECTORS>(t, row, column, LANES);
    for (; column < t.width; column += LANES) lora_columns<ROWS, 1>(t, row, column, t.width - column);
}

static void lora_turn(const Lora &a, Int slot, Int part, const int32_t *tokens, Int count) {
    Int rank = a.ranks[slot * a.parts + part], stride = cdiv(rank, DOWN_RANKS) * DOWN_RANKS, column = 0;
    if (!rank) return;
    for (Int i = 0; i < part; i++) column += a.widths[i];
    float narrow[count * stride];
    Turn t = {
        {}, {}, a.down + (slot * a.parts + part) * a.most_rank * a.inputs, a.up + slot * a.most_rank * a.outputs + column,
        narrow, rank, stride, a.inputs, a.outputs, a.widths[part],
    };
    for (Int r = 0; r < count; r++) t.x[r] = a.x + tokens[r] * a.inputs, t.out[r] = a.out + tokens[r] * a.outputs + column;
    for (Int row = 0; row < count; row += DOWN_ROWS) lora_down(t, row, count - row);
    for (Int row = 0; row < count; row += UP_ROWS) lora_up(t, row, count - row);
}

KERNEL(add_lora, Lora) {
    Int turns = 0;
    for (Int slot = 0; slot < a.slots; slot++) turns += cdiv(a.starts[slot + 1] - a.starts[slot], LORA_ROWS);
#pragma omp for schedule(dynamic)
    for (Int item = 0; item < turns * a.parts; item++) {
        Int slot = 0, first = item / a.parts * LORA_ROWS;
        for (Int own; first >= (own = a.starts[slot + 1] - a.starts[slot]); slot++) first -= cdiv(own, LORA_ROWS) * LORA_ROWS;
        first += a.starts[slot];
        lora_turn(a, slot, item % a.parts, a.order + first, min(LORA_ROWS, a.starts[slot + 1] - first));
    }
}
