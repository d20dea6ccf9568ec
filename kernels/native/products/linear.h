// Matrix products with packed weights, for dense layers and for experts. Sums are float32.
//
// A weight is cut into *panels* of 2 * LANES outputs. A panel is a list of *lines*, each with all of those outputs'
// weights for one *step* of the sum. A step is one input, or two where `dot_pairs` multiplies them.
#pragma once
#include "../dot_products.h"
#include "product_work.h"

// What a line holds, in the order of linear.py's numbers.
enum Format {
    BFLOAT16,  // word i has the weights of outputs i and LANES + i
    FLOAT16,
    FLOAT32,
    PAIRS,  // word i has output i's bfloat16 weights for two inputs
};
constexpr bool USES_PAIRS = IS_BFLOAT16 && HAS_BF16;
constexpr Int STEP_INPUTS = USES_PAIRS ? 2 : 1;
constexpr Int PANEL = 2 * LANES;
constexpr int TILE_ROWS = LANES == 16 ? 12 : 6;  // as many rows as the registers hold sums for
constexpr Int BLOCK_BYTES = 192 << 10;           // the bytes of x in one block, which stay in the L2 cache
// The steps in one partial sum. One long sum rounds enough to move a 1.7B model's logprobs by more than 1e-3.
constexpr Int SUM_BLOCK = 192;

constexpr Int line_bytes(Int format) { return PANEL * (format == FLOAT32 || format == PAIRS ? 4 : 2); }

struct Survey {
    const Value *weight;
    int32_t *misfits;
    Int count;
};

// Sets a bit of `misfits` for each 16-bit format that would change a weight.
KERNEL(survey, Survey) {
    Ints low_bits = {};
    Ints changed = {};
#pragma omp for nowait
    for (Int i = 0; i < a.count; i += LANES) {
        Floats x = load(a.weight + i, a.count - i);
        __m128i halves[LANES / 8];
        for (int j = 0; j < LANES / 8; j++) halves[j] = _mm256_cvtps_ph(_mm256_loadu_ps((float *)&x + 8 * j), 0);
        low_bits |= (Ints)x & 0xffff;
        changed |= load_halves(halves) != x;
    }
    for (int i = 0; i < LANES; i++) {
        __atomic_or_fetch(a.misfits, !!low_bits[i] << BFLOAT16 | !!changed[i] << FLOAT16, __ATOMIC_RELAXED);
    }
}

struct Pack {
    const Value *weight;
    char *panels;
    Int format, matrices, outputs, inputs;
};

// Returns the bits of a number that bfloat16 holds exactly.
INLINE uint32_t exact_bits(const Value &x) { return ((const uint16_t *)&x)[IS_BFLOAT16 ? 0 : 1]; }

// Writes the line that begins at input k of a panel's `rows`.
INLINE void pack_line(const Pack &a, const Value *const *rows, Int k, char *line) {
    uint32_t *words = (uint32_t *)line;
    if (a.format == PAIRS) {
        bool has_second = k + 1 < a.inputs;
        for (Int j = 0; j < PANEL; j++) {
            words[j] = exact_bits(rows[j][k]) | (has_second ? exact_bits(rows[j][k + 1]) << 16 : 0);
        }
    } else if (a.format == BFLOAT16) {
        for (Int j = 0; j < LANES; j++) words[j] = exact_bits(rows[j][k]) | exact_bits(rows[LANES + j][k]) << 16;
    } else if (a.format == FLOAT16) {
        for (Int j = 0; j < PANEL; j++) ((uint16_t *)line)[j] = _cvtss_sh(rows[j][k], 0);
    } else {
        for (Int j = 0; j < PANEL; j++) ((float *)line)[j] = rows[j][k];
    }
}

KERNEL(pack, Pack) {
    const Int matrix_panels = cdiv(a.outputs, PANEL);
    const Int steps = cdiv(a.inputs, STEP_INPUTS);
#pragma omp for nowait
    for (Int panel = 0; panel < a.matrices * matrix_panels; panel++) {
        const Value *rows[PANEL];  // the last output's row is repeated to fill the panel
        for (Int j = 0; j < PANEL; j++) {
            Int output = min(panel % matrix_panels * PANEL + j, a.outputs - 1);
            rows[j] = a.weight + (panel / matrix_panels * a.outputs + output) * a.inputs;
        }
        for (Int step = 0; step < steps; step++) {
            pack_line(a, rows, step * STEP_INPUTS, a.panels + (panel * steps + step) * line_bytes(a.format));
        }
    }
}

struct Linear {
    const Value *x;
    const char *panels;
    const Value *bias;
    char *out;  // of `Value`, or of float32 if `is_wide`, which experts never are
    ProductRows rows;
    Int format, outputs, inputs, is_wide;

    Int out_row_bytes() const { return outputs * (is_wide ? sizeof(float) : sizeof(Value)); }
    Int steps() const { return cdiv(inputs, STEP_INPUTS); }
};

// Up to TILE_ROWS rows of x and of the output, and the matrix that they are multiplied by.
struct Tile {
    // [sum blocks, rows, SUM_BLOCK]: for each step a float32, or a pair of bfloat16. So one register addresses all the
    // rows, and they never compete for the same sets of the cache, as rows of 2,048 inputs would.
    const float *x;
    char *out[TILE_ROWS];
    const char *panels;
    const Value *bias;
    Int rows, outputs, steps, is_wide;
};

// Copies a row of x to its place in a tile of `tile_rows` rows.
static void stage_row(const Value *x, Int inputs, Int tile_rows, float *to) {
    constexpr Int BLOCK_INPUTS = SUM_BLOCK * STEP_INPUTS;
    for (Int start = 0; start < inputs; start += BLOCK_INPUTS, to += tile_rows * SUM_BLOCK) {
        Int count = min(BLOCK_INPUTS, inputs - start);
        if (USES_PAIRS) {
            to[(count - 1) / 2] = 0;  // an odd input's partner
            memcpy(to, x + start, count * sizeof(Value));
        } else {
            for (Int i = 0; i < count; i += LANES) store(to + i, load(x + start + i, count - i));
        }
    }
}

// A line's weights, for the panel's first LANES outputs and for its last.
struct Line { Floats low, high; };

template <int FORMAT>
INLINE Line load_line(const char *line) {
    const float *words = (const float *)line;
    if (FORMAT == BFLOAT16) return {first_of_pairs((Ints)load(words)), second_of_pairs((Ints)load(words))};
    if (FORMAT == FLOAT16) return {load_halves(line), load_halves(line + 2 * LANES)};
    return {load(words), load(words + LANES)};
}

struct Unpack {
    const char *panels;
    Value *columns;  // [inputs, outputs]
    Int first_output, outputs, inputs;
};

// Unpacks some outputs of a bfloat16 weight, from the start of a panel on, for another library's product.
KERNEL(unpack, Unpack) {
    constexpr int FORMAT = USES_PAIRS ? PAIRS : BFLOAT16;
    constexpr Int RUN = 32;  // the steps of one item, whose rows of `columns` stay in the cache
    const Int steps = cdiv(a.inputs, STEP_INPUTS);
#pragma omp for nowait
    for (Int start = 0; start < steps; start += RUN) {
        for (Int column = 0; column < a.outputs; column += PANEL) {
            const char *panel = a.panels + (a.first_output + column) / PANEL * steps * line_bytes(FORMAT);
            auto put = [&](Int input, Floats low, Floats high) {
                store(a.columns + input * a.outputs + column, low, a.outputs - column);
                store(a.columns + input * a.outputs + column + LANES, high, a.outputs - column - LANES);
            };
            for (Int step = start; step < min(start + RUN, steps); step++) {
                const char *line = panel + step * line_bytes(FORMAT);
                __builtin_prefetch(line + steps * line_bytes(FORMAT));
                auto [low, high] = load_line<FORMAT>(line);
                if (!USES_PAIRS) {
                    put(step, low, high);
                    continue;
                }
                put(2 * step, first_of_pairs((Ints)low), first_of_pairs((Ints)high));
                if (2 * step + 1 < a.inputs) put(2 * step + 1, second_of_pairs((Ints)low), second_of_pairs((Ints)high));
            }
        }
    }
}

// Returns `sums` plus the products of one step.
INLINE Floats add_step(Floats sums, const float *x, Floats weights) {
    if (USES_PAIRS) return dot_pairs(sums, *(const int32_t *)x + Ints{}, (Ints)weights);
    return fma(all(*x), weights, sums);
}

// Multiplies a tile's ROWS rows by PANELS panels, which are `stride` panels apart.
// With one panel, it instead prefetches `stride` bytes a step from `ahead`.
template <int FORMAT, int ROWS, int PANELS>
static void multiply(const Tile &tile, Int panel, const char *ahead, Int stride) {
    constexpr Int LINE = line_bytes(FORMAT);
    constexpr int VECTORS = 2 * PANELS;
    const Int steps = tile.steps;
    const char *line = tile.panels + panel * steps * LINE;

    Floats totals[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) totals[r][v] = Floats{};
    }
    for (Int start = 0; start < steps; start += SUM_BLOCK) {
        Floats sums[ROWS][VECTORS] = {};
        const float *x = tile.x + start * ROWS;
        const float *stop = x + min(SUM_BLOCK, steps - start);
#pragma GCC unroll 2
        for (; x < stop; x++, line += LINE, ahead += stride) {
            UNROLLED for (int p = 0; p < PANELS; p++) {
                const char *own = line + p * stride * steps * LINE;
                UNROLLED for (int offset = 0; offset < LINE; offset += 64) {
                    if (PANELS == 1) __builtin_prefetch(ahead + offset, 0, 2);
                    else __builtin_prefetch(own + 512 + offset);
                }
                Line weights = load_line<FORMAT>(own);
                UNROLLED for (int r = 0; r < ROWS; r++) {
                    sums[r][2 * p] = add_step(sums[r][2 * p], x + r * SUM_BLOCK, weights.low);
                    sums[r][2 * p + 1] = add_step(sums[r][2 * p + 1], x + r * SUM_BLOCK, weights.high);
                }
            }
        }
        UNROLLED for (int r = 0; r < ROWS; r++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) totals[r][v] += sums[r][v];
        }
        asm("" : "+m"(totals));  // keeps these in memory, which leaves the registers to `sums`
    }

    for (int v = 0; v < VECTORS; v++) {
        Int column = (panel + v / 2 * stride) * PANEL + v % 2 * LANES;
        Int left = tile.outputs - column;
        Floats bias = tile.bias ? load(tile.bias + column, left) : Floats{};
        for (int r = 0; r < ROWS; r++) {
            if (IS_BFLOAT16 && tile.is_wide) store((float *)tile.out[r] + column, totals[r][v] + bias, left);
            else store((Value *)tile.out[r] + column, totals[r][v] + bias, left);
        }
    }
}

// Returns how many panels to multiply at once. Few rows need several, or each product would wait for the one before.
constexpr int panels_for(Int rows) { return rows == 1 ? 4 : rows <= TILE_ROWS / 2 ? 2 : 1; }

typedef void Multiply(const Tile &, Int, const char *, Int);

template <int FORMAT, int ROWS = TILE_ROWS>
static Multiply *routine(Int rows, bool takes_several) {
    if constexpr (ROWS > 1) {
        if (rows < ROWS) return routine<FORMAT, ROWS - 1>(rows, takes_several);
    }
    return takes_several ? multiply<FORMAT, ROWS, panels_for(ROWS)> : multiply<FORMAT, ROWS, 1>;
}

// Returns the instance of `multiply` for this many rows, and for one panel or, if `takes_several`, for `panels_for(rows)`.
static Multiply *routine(Int format, Int rows, bool takes_several) {
#if IS_BFLOAT16
    return routine<USES_PAIRS ? PAIRS : BFLOAT16>(rows, takes_several);
#else
    if (format == BFLOAT16) return routine<BFLOAT16>(rows, takes_several);
    return format == FLOAT16 ? routine<FLOAT16>(rows, takes_several) : routine<FLOAT32>(rows, takes_several);
#endif
}

// Cuts a block's rows into tiles of about the same size, and copies their inputs to the thread's own memory.
static void stage_tiles(const Linear &a, const ProductBlock &block, Tile *tiles) {
    const Int num_tiles = cdiv(block.count, TILE_ROWS);
    const Int row_words = cdiv(a.steps(), SUM_BLOCK) * SUM_BLOCK;
    const char *panels = a.panels + block.matrix * cdiv(a.outputs, PANEL) * a.steps() * line_bytes(a.format);
    const Value *bias = a.bias ? a.bias + block.matrix * a.outputs : nullptr;
    float *staged = thread_scratch(block.count * row_words);
    for (Int i = 0; i < num_tiles; i++) {
        Int start = i * block.count / num_tiles;
        Int rows = (i + 1) * block.count / num_tiles - start;
        float *x = staged + start * row_words;
        tiles[i] = {x, {}, panels, bias, rows, a.outputs, a.steps(), a.is_wide};
        for (Int r = 0; r < rows; r++) {
            Int place = block.first + start + r;
            stage_row(a.x + a.rows.input_row(place) * a.inputs, a.inputs, rows, x + r * SUM_BLOCK);
            tiles[i].out[r] = a.out + a.rows.output_row(place) * a.out_row_bytes();
        }
    }
}

// Multiplies a block's tiles by its panels.
static void multiply_block(const Linear &a, const ProductBlock &block, const Tile *tiles) {
    const Int num_tiles = cdiv(block.count, TILE_ROWS);
    const Int panel_bytes = a.steps() * line_bytes(a.format);
    const Int stop = cdiv(block.stop, PANEL);
    Int panel = block.start / PANEL;
    if (Int wide = panels_for(block.count); wide > 1) {
        // Equal runs of panels are read side by side, since a core reads a few long streams fastest.
        const Int run = (stop - panel) / wide;
        for (Int i = 0; i < run; i++) routine(a.format, block.count, true)(tiles[0], panel + i, nullptr, run);
        panel += wide * run;
    }

    // Each tile fetches its share of the next panel, so that memory is read at an even rate.
    const Int stride = cdiv(line_bytes(a.format), num_tiles);
    const Int share = panel_bytes / num_tiles;
    for (; panel < stop; panel++) {
        const char *next_panel = tiles[0].panels + (panel + 1) * panel_bytes;
        for (Int i = 0; i < num_tiles; i++) {
            routine(a.format, tiles[i].rows, false)(tiles[i], panel, next_panel + i * share, stride);
        }
    }
}

KERNEL(linear, Linear) {
    constexpr Int FEWEST_TILES = 48 / TILE_ROWS;  // with fewer rows, reading the weights again would take longer
    constexpr Int MOST_TILES = 32;
    const Int block_tiles = min(max(BLOCK_BYTES / (4 * a.steps() * TILE_ROWS), FEWEST_TILES), MOST_TILES);
    const BlockSizes sizes = {TILE_ROWS, block_tiles * TILE_ROWS, 2 * PANEL};

    Tile tiles[MOST_TILES];
    Int staged_first = -1;  // the first row of the block that `tiles` holds
    share_product(a.rows, (Value *)a.out, a.outputs, sizes, [&](const ProductBlock &block) {
        if (block.first != staged_first) stage_tiles(a, block, tiles);
        staged_first = block.first;
        multiply_block(a, block, tiles);
    });
}
