// Matrix products with packed weights. A panel holds 2 * LANES outputs' weights, input by input, in the narrowest
// format that keeps every weight exactly. Arithmetic is float32.
#pragma once
#include "vectors.h"

enum Format { BFLOAT16, FLOAT16, FLOAT32 };
constexpr Int PANEL = 2 * LANES;
constexpr int TILE_ROWS = LANES == 16 ? 12 : 6;  // as many rows as the registers hold sums for
constexpr Int BLOCK_BYTES = 192 << 10;           // the bytes of x in one block, which stay in the L2 cache
// The inputs in one partial sum. One long sum rounds enough to move a 1.7B model's logprobs by more than 1e-3.
constexpr Int SUM_BLOCK = 192;

constexpr Int line_bytes(Int format) { return PANEL * (format == FLOAT32 ? 4 : 2); }

struct Survey { const float *weight; int32_t *misfits; Int count; };

// Sets a bit of `misfits` for each 16-bit format that would change a weight.
KERNEL(survey, Survey) {
    Ints low_bits = {}, changed = {};
#pragma omp for nowait
    for (Int i = 0; i < a.count; i += LANES) {
        Floats x = load(a.weight + i, a.count - i);
        __m128i halves[LANES / 8];
        for (int j = 0; j < LANES / 8; j++) halves[j] = _mm256_cvtps_ph(_mm256_loadu_ps((float *)&x + 8 * j), 0);
        low_bits |= (Ints)x & 0xffff, changed |= load_halves(halves) != x;
    }
    for (int i = 0; i < LANES; i++)
        __atomic_or_fetch(a.misfits, !!low_bits[i] << BFLOAT16 | !!changed[i] << FLOAT16, __ATOMIC_RELAXED);
#pragma omp barrier
}

struct Pack { const float *weight; char *panels; Int format, matrices, outputs, inputs; };

KERNEL(pack, Pack) {
    Int each = cdiv(a.outputs, PANEL), line = line_bytes(a.format);
#pragma omp for
    for (Int panel = 0; panel < a.matrices * each; panel++) {
        const float *rows[PANEL];  // the last output's row is repeated to fill the panel
        for (Int j = 0; j < PANEL; j++)
            rows[j] = a.weight + (panel / each * a.outputs + min(panel % each * PANEL + j, a.outputs - 1)) * a.inputs;
        for (Int k = 0; k < a.inputs; k++) {
            char *to = a.panels + (panel * a.inputs + k) * line;
            if (a.format == BFLOAT16)
                for (Int j = 0; j < LANES; j++)
                    ((uint32_t *)to)[j] = ((const uint32_t *)rows[j])[k] >> 16 | ((const uint32_t *)rows[LANES + j])[k];
            else if (a.format == FLOAT16)
                for (Int j = 0; j < PANEL; j++) ((uint16_t *)to)[j] = _cvtss_sh(rows[j][k], 0);
            else
                for (Int j = 0; j < PANEL; j++) ((float *)to)[j] = rows[j][k];
        }
    }
}

// For experts, `order` lists the output rows grouped by expert, and `starts` says where each expert's group begins.
// Each `sharing` consecutive output rows read the same row of x.
struct Linear {
    const float *x; const char *panels; const float *bias; float *out; const int32_t *order, *starts;
    Int format, rows, outputs, inputs, experts, sharing;
};

// Up to TILE_ROWS rows of x and of the output, and the matrix that they are multiplied by.
struct Tile {
    const float *x[TILE_ROWS]; float *out[TILE_ROWS];
    const char *panels; const float *bias; Int outputs, inputs;
};

// Multiplies a tile's ROWS rows by PANELS panels. Meanwhile it prefetches from `ahead`, `step` bytes for each input.
template <int FORMAT, int ROWS, int PANELS>
static void multiply(const Tile &t, Int panel, const char *ahead, Int step) {
    const Int line = line_bytes(FORMAT), inputs = t.inputs;
    const char *from = t.panels + panel * inputs * line;
    Floats found[ROWS][2 * PANELS];
    UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < 2 * PANELS; v++) found[r][v] = Floats{};
    for (Int start = 0; start < inputs; start += SUM_BLOCK) {
        Floats sums[ROWS][2 * PANELS] = {};
#pragma GCC unroll 2
        for (Int k = start, stop = min(start + SUM_BLOCK, inputs); k < stop; k++, from += line, ahead += step) {
            if (PANELS == 1) __builtin_prefetch(ahead, 0, 2);
            UNROLLED for (int p = 0; p < PANELS; p++) {
                const char *own = from + p * inputs * line;
                if (PANELS > 1) __builtin_prefetch(own + 1024);
                Floats low, high;
                if (FORMAT == BFLOAT16) {
                    Ints pairs = (Ints)load((const float *)own);
                    low = (Floats)(pairs << 16), high = (Floats)(pairs & -65536);
                } else if (FORMAT == FLOAT16) low = load_halves(own), high = load_halves(own + line / 2);
                else low = load((const float *)own), high = load((const float *)own + LANES);
                UNROLLED for (int r = 0; r < ROWS; r++) {
                    Floats x = all(t.x[r][k]);
                    sums[r][2 * p] = fma(x, low, sums[r][2 * p]), sums[r][2 * p + 1] = fma(x, high, sums[r][2 * p + 1]);
                }
            }
        }
        UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < 2 * PANELS; v++) found[r][v] += sums[r][v];
        asm("" : "+m"(found));  // keeps this in memory, which leaves the registers to `sums`
    }
    for (int v = 0; v < 2 * PANELS; v++) {
        Int column = panel * PANEL + v * LANES, left = t.outputs - column;
        Floats bias = t.bias ? load(t.bias + column, left) : Floats{};
        for (int r = 0; r < ROWS; r++) store(t.out[r] + column, found[r][v] + bias, left);
    }
}

// Returns how many panels to multiply at once. Few rows need several, or each FMA would wait for the one before.
constexpr int panels_for(Int rows) { return rows == 1 ? 4 : rows <= 3 ? 2 : 1; }

typedef void Multiply(const Tile &, Int, const char *, Int);

template <int FORMAT, int ROWS = TILE_ROWS>
static Multiply *routine(Int rows, bool wide) {
    if constexpr (ROWS > 1) if (rows < ROWS) return routine<FORMAT, ROWS - 1>(rows, wide);
    return wide ? multiply<FORMAT, ROWS, panels_for(ROWS)> : multiply<FORMAT, ROWS, 1>;
}

static Multiply *routine(Int format, Int rows, bool wide) {
    if (format == BFLOAT16) return routine<BFLOAT16>(rows, wide);
    return format == FLOAT16 ? routine<FLOAT16>(rows, wide) : routine<FLOAT32>(rows, wide);
}

// Multiplies `count` rows from `first` by the panels `panel` to `stop` of one matrix.
static void multiply_block(const Linear &a, Int matrix, Int first, Int count, Int panel, Int stop) {
    Int tiles = cdiv(count, TILE_ROWS), line = line_bytes(a.format), panel_bytes = a.inputs * line;
    const char *panels = a.panels + matrix * cdiv(a.outputs, PANEL) * panel_bytes;
    Tile tile[tiles];
    Multiply *run[tiles];
    for (Int i = 0; i < tiles; i++) {
        Int start = first + i * count / tiles, rows = first + (i + 1) * count / tiles - start;
        tile[i] = {{}, {}, panels, a.bias ? a.bias + matrix * a.outputs : nullptr, a.outputs, a.inputs};
        for (Int r = 0; r < rows; r++) {
            Int row = a.order ? a.order[start + r] : start + r;
            tile[i].x[r] = a.x + row / a.sharing * a.inputs, tile[i].out[r] = a.out + row * a.outputs;
        }
        run[i] = routine(a.format, rows, false);
    }
    if (Int wide = panels_for(count); wide > 1)
        for (; panel + wide <= stop; panel += wide) routine(a.format, count, true)(tile[0], panel, nullptr, 0);
    // Each tile fetches its share of the next panel, so that memory is read at an even rate.
    for (Int step = cdiv(line, tiles); panel < stop; panel++)
        for (Int i = 0; i < tiles; i++)
            run[i](tile[i], panel, panels + (panel + 1) * panel_bytes + i * panel_bytes / tiles, step);
}

KERNEL(linear, Linear) {
    Int panels = cdiv(a.outputs, PANEL), threads = omp_get_num_threads();
    Int most = min(max(BLOCK_BYTES / (4 * a.inputs * TILE_ROWS), 8), 32) * TILE_ROWS;
    for (Int matrix = 0; matrix < a.experts; matrix++) {
        Int first = a.order ? a.starts[matrix] : 0, rows = a.order ? a.starts[matrix + 1] - first : a.rows;
        if (!rows) continue;
        Int blocks = cdiv(rows, most), width = cdiv(cdiv(panels, threads * (rows > TILE_ROWS ? 3 : 1)), 2) * 2;
        Int parts = cdiv(panels, width), height = cdiv(cdiv(rows, blocks), TILE_ROWS) * TILE_ROWS;
#pragma omp for schedule(dynamic) nowait
        for (Int item = 0; item < cdiv(rows, height) * parts; item++) {
            Int start = item / parts * height, panel = item % parts * width;
            multiply_block(a, matrix, first + start, min(height, rows - start), panel, min(panel + width, panels));
        }
    }
    if (a.order && !omp_get_thread_num())
        for (Int i = a.starts[a.experts]; i < a.rows; i++) memset(a.out + a.order[i] * a.outputs, 0, 4 * a.outputs);
#pragma omp barrier
}
