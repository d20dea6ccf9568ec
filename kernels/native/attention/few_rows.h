// A block that few rows read, as in decode. Packing would cost more than the arithmetic, so these loops multiply
// straight from the cache. They add in the order of product.h, and so give the same bits.
//
// They take a few keys at a time through all the heads, which reads memory in a few sequential streams.
#pragma once
#include "state.h"

namespace paged_attention {

constexpr int FEW_ROWS = 4;
// Values are added this many keys at a time.
constexpr Int STRIP_KEYS = 16;
// How far the prefetches are ahead of the loads.
constexpr Int PREFETCH_KEYS = 2 * LANES;

// How keys and values get from memory into the processor's caches.
enum class Fetching {
    PREFETCHES,  // spread over the arithmetic. They hide it, but reach only about half of the memory's rate.
    PRELOAD,     // plain loads of the whole block before the arithmetic, at nearly the full rate
    HARDWARE,    // nothing, because the processor follows long runs by itself
};

// Returns what was fastest on a Zen 3 for this many neighbouring bytes of each key. A preload pays only in float32,
// which has half as much arithmetic to hide for each byte.
INLINE Fetching fetching_for(Int run_bytes) {
    if (run_bytes >= 2048) return Fetching::HARDWARE;
    return !IS_BFLOAT16 && run_bytes >= 512 ? Fetching::PRELOAD : Fetching::PREFETCHES;
}

// Loads a byte from each line of a block's keys or values. Four streams in turns keep more lines in flight than one.
static void preload(const ItemState &state, const char *cache, const Block &block) {
    constexpr Int STREAM_KEYS = KEY_BLOCK / 4;
    const volatile char *head = state.head_in(cache, 0);
    const Int run_bytes = state.run_bytes();
    for (Int first_key = 0; first_key < STREAM_KEYS; first_key++)
        for (Int byte = 0; byte + LINE_BYTES < run_bytes; byte += 2 * LINE_BYTES)
            for (Int key = first_key; key < block.width; key += STREAM_KEYS) {
                (void)head[block.offsets[key] + byte];
                (void)head[block.offsets[key] + byte + LINE_BYTES];
            }
}

// Where the item's first head lies in each of a block's keys or values, and then in the first of those read next.
struct Addresses {
    const char *of_key[KEY_BLOCK + PREFETCH_KEYS];
    bool prefetches;

    Addresses(const ItemState &state, const char *cache, const Block &block,
              const char *next_cache, const Block &next) {
        const char *head = state.head_in(cache, 0);
        const char *next_head = state.head_in(next_cache, 0);
        const Int width = round_up(block.width, COLUMN_STEP);
        for (Int key = 0; key < width; key++) of_key[key] = head + block.offsets[key];
        for (Int key = 0; key < PREFETCH_KEYS; key++) of_key[width + key] = next_head + next.offsets[key];
        prefetches = fetching_for(state.run_bytes()) == Fetching::PREFETCHES;
    }
};

// Prefetches a line of the key that comes PREFETCH_KEYS after this one of `Addresses::of_key`.
INLINE void prefetch_ahead(const char *const *key, Int byte) { __builtin_prefetch(key[PREFETCH_KEYS] + byte, 0, 2); }

// One head of LANES keys, which gives each row one vector of scores.
struct ScoreTile {
    Int first_key;
    Int kv_head;
};

// Scores two tiles in turns, so that there are enough chains to hide the latency of a multiply-add.
// With several rows the tiles have the same head, and share the loads of the queries.
template <int ROWS>
INLINE void score_tiles(ItemState &state, Int first_row, const Addresses &addresses, const ScoreTile *tiles) {
    constexpr int STEPS = TRANSPOSED_WORDS * PARTS_PER_WORD;
    constexpr int LINES_PER_TRANSPOSE = LANES * 4 * TRANSPOSED_WORDS / LINE_BYTES;
    const Int dim = state.a.dim;
    const Int head_bytes = dim * sizeof(Value);
    const bool prefetches = addresses.prefetches;
    const float *queries[2][ROWS];
    Floats sums[2][ROWS];
    UNROLLED for (int t = 0; t < 2; t++)
        UNROLLED for (int r = 0; r < ROWS; r++) {
            queries[t][r] = (const float *)(state.queries + state.index(first_row + r, tiles[t].kv_head) * dim);
            sums[t][r] = Floats{};
        }

    size_t line = 0;  // counts a tile's prefetches, which go key by key and then line by line
    for (Int byte = 0; byte < head_bytes; byte += 4 * TRANSPOSED_WORDS) {
        Floats columns[2][TRANSPOSED_WORDS];
        UNROLLED for (int t = 0; t < 2; t++) {
            const char *const *keys = addresses.of_key + tiles[t].first_key;
            const Int head_offset = tiles[t].kv_head * head_bytes;
            if (prefetches)
                UNROLLED for (int i = 0; i < LINES_PER_TRANSPOSE; i++)
                    prefetch_ahead(keys + line % LANES + i, head_offset + line / LANES * LINE_BYTES);
            transpose(keys, head_offset + byte, columns[t]);
        }
        line += LINES_PER_TRANSPOSE;

        UNROLLED for (int step = 0; step < STEPS; step++)
            UNROLLED for (int r = 0; r < ROWS; r++)
                UNROLLED for (int t = 0; t < 2; t++) {
                    Floats operand = key_operand(columns[t][step / PARTS_PER_WORD], step % PARTS_PER_WORD);
                    sums[t][r] = multiply_add(queries[t][r] + step, operand, sums[t][r]);
                }
        UNROLLED for (int t = 0; t < 2; t++)
            UNROLLED for (int r = 0; r < ROWS; r++) queries[t][r] += STEPS;
    }

    const float scale = state.a.scale;
    UNROLLED for (int t = 0; t < 2; t++)
        UNROLLED for (int r = 0; r < ROWS; r++) {
            float *scores = state.scores[state.index(first_row + r, tiles[t].kv_head)];
            store(scores + tiles[t].first_key, sums[t][r] * scale);
        }
}

// Fills the rows' `scores`.
template <int ROWS>
static void score_in_place(ItemState &state, const Block &block, const Addresses &keys) {
    const Int heads = state.item.num_kv_heads;
    if (ROWS > 1) {
        for (Int key = 0; key < block.width; key += 2 * LANES)
            for (Int kv_head = 0; kv_head < heads; kv_head++) {
                ScoreTile tiles[2] = {{key, kv_head}, {key + LANES, kv_head}};
                score_tiles<ROWS>(state, block.first_row, keys, tiles);
            }
        return;
    }
    // A lone row means many KV heads, whose keys often lie a multiple of 4096 bytes apart. A set of the L1 cache holds
    // only 8 of those. So here the two tiles are the same keys in two heads, for as long as there are two.
    auto after = [heads](ScoreTile tile) -> ScoreTile {
        if (tile.kv_head + 1 < heads) return {tile.first_key, tile.kv_head + 1};
        return {tile.first_key + LANES, 0};
    };
    for (ScoreTile first = {0, 0}; first.first_key < block.width; first = after(after(first))) {
        bool is_last = after(first).first_key >= block.width;
        ScoreTile tiles[2] = {first, is_last ? first : after(first)};
        score_tiles<ROWS>(state, block.first_row, keys, tiles);
    }
}

// One head of up to STRIP_KEYS values.
struct Strip {
    const Addresses &values;
    Int first_key, num_keys;
    Int kv_head;
    Int entry;  // the first row's
};

// Adds a strip's weighted values to the rows' sums, in STEPS times COLUMN_STEP dimensions from `column` on.
template <int ROWS, int STEPS>
INLINE void add_strip(ItemState &state, const Strip &strip, Int column) {
    constexpr int STEP_BYTES = COLUMN_STEP * sizeof(Value);
    const Int heads = state.item.num_kv_heads;
    const Int sums_stride = heads * state.a.dim;
    float *out = state.sums + strip.entry * state.a.dim + column;
    Floats sums[ROWS][2 * STEPS];
    UNROLLED for (int r = 0; r < ROWS; r++) {
        float decay = strip.first_key == 0 ? state.decays[strip.entry + r * heads] : 1;
        UNROLLED for (int v = 0; v < 2 * STEPS; v++) sums[r][v] = load(out + r * sums_stride + v * LANES) * decay;
    }

    const Int byte = (strip.kv_head * state.a.dim + column) * sizeof(Value);
    const bool prefetches = strip.values.prefetches;
    const char *const *value = strip.values.of_key + strip.first_key;
    const float *weights = state.scores[strip.entry] + strip.first_key / OPERANDS_PER_WORD;
    for (const char *const *end = value + strip.num_keys; value < end; value += OPERANDS_PER_WORD, weights++) {
        if (prefetches)
            UNROLLED for (int i = 0; i < OPERANDS_PER_WORD; i++)
                UNROLLED for (int line = 0; line < STEPS * STEP_BYTES; line += LINE_BYTES)
                    prefetch_ahead(value + i, byte + line);
        UNROLLED for (int step = 0; step < STEPS; step++) {
            Floats operands[2];
            Int offset = byte + step * STEP_BYTES;
            value_operands(value[0] + offset, value[OPERANDS_PER_WORD - 1] + offset, operands);
            UNROLLED for (int half = 0; half < 2; half++)
                UNROLLED for (int r = 0; r < ROWS; r++) {
                    Floats &sum = sums[r][2 * step + half];
                    sum = multiply_add(weights + r * heads * KEY_BLOCK, operands[half], sum);
                }
        }
    }

    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < 2 * STEPS; v++) store(out + r * sums_stride + v * LANES, sums[r][v]);
}

// Decays the rows' `sums`, and adds their weights times the block's values.
template <int ROWS>
static void add_in_place(ItemState &state, const Block &block, const Addresses &values) {
    // Take as many dimensions at a time as the registers hold.
    constexpr int STEPS = LANES == 16 ? 2 : FEW_ROWS / ROWS;
    const Int dim = state.a.dim;
    for (Int key = 0; key < block.width; key += STRIP_KEYS)
        for (Int kv_head = 0; kv_head < state.item.num_kv_heads; kv_head++) {
            Int num_keys = min(STRIP_KEYS, block.width - key);
            Strip strip = {values, key, num_keys, kv_head, state.index(block.first_row, kv_head)};
            Int column = 0;
            for (; column + STEPS * COLUMN_STEP <= dim; column += STEPS * COLUMN_STEP)
                add_strip<ROWS, STEPS>(state, strip, column);
            for (; STEPS > 1 && column < dim; column += COLUMN_STEP) add_strip<ROWS, 1>(state, strip, column);
        }
}

// Takes a block through all three steps. The prefetches run on from its keys to its values, and to the next keys.
static void attend_few_rows(ItemState &state, const Block &block, const Block *next_block) {
    typedef void (*Phase)(ItemState &, const Block &, const Addresses &);
    static constexpr Phase score[] = {score_in_place<1>, score_in_place<2>, score_in_place<3>, score_in_place<4>};
    static constexpr Phase add[] = {add_in_place<1>, add_in_place<2>, add_in_place<3>, add_in_place<4>};
    const Attention &a = state.a;
    const Int num_rows = block.end_row - block.first_row;
    const bool preloads = fetching_for(state.run_bytes()) == Fetching::PRELOAD;

    if (preloads) preload(state, a.k_cache, block);
    Addresses keys(state, a.k_cache, block, a.v_cache, block);
    score[num_rows - 1](state, block, keys);
    softmax_block(state, block);

    if (preloads) preload(state, a.v_cache, block);
    Addresses values(state, a.v_cache, block, a.k_cache, next_block ? *next_block : block);
    add[num_rows - 1](state, block, values);
}

}  // namespace paged_attention
