// Paged attention that reads the KV cache in place, by the method of FlashAttention.
//
// A thread takes a work item (items.h) and goes through its keys in blocks (blocks.h). For each block it
//   1. packs the keys (packing.h) and multiplies the queries by them (product.h), which gives the scores;
//   2. turns the scores into weights (softmax.h);
//   3. packs the values, multiplies the weights by them, and adds that to the rows' float32 sums.
//
// Prefill, decode and shared prefixes all take this one path, with keys in the lanes of a vector. Blocks begin at fixed
// positions, and a key that a row does not see adds an exact zero. So a row's bits do not depend on the other rows.
#pragma once
#include "packing.h"
#include "product.h"
#include "softmax.h"

namespace paged_attention {

// The running state of an item. Its arrays have an entry for each row in each KV head, at the place that `index` gives.
struct ItemState {
    const Attention &a;
    const Item &item;
    const Row *rows;
    Operand *queries;  // [entries, padded_dim]
    float *sums;       // [entries, padded_dim]: weights times values, so far
    float *packed;     // [KEY_BLOCK * padded_dim]: one head of the block's keys or values
    Converted converted;
    Prefetcher prefetcher;
    Int visible_keys[MAX_ROWS];  // by row: where in the block the keys that it sees end
    alignas(64) float scores[MAX_ROWS][KEY_BLOCK];  // the block's scores, and then its weights
    float peaks[MAX_ROWS];                          // the highest score so far
    float decays[MAX_ROWS + LANES];                 // how much the block's peak shrinks the earlier weights
    Floats masses[MAX_ROWS];                        // the sum of the weights so far is the sum of these lanes

    ItemState(const Attention &a, const Item &item, const Row *rows) : a(a), item(item), rows(rows) {}

    Int index(Int row, Int kv_head) const { return row * item.num_kv_heads + kv_head; }
    Int query_head(Int row, Int kv_head) const {
        return (item.first_kv_head + kv_head) * a.group_size() + rows[row].head_in_group;
    }
    // Returns where a row begins in `q` and in `out`.
    Int place(Int row, Int kv_head) const { return (rows[row].token * a.heads + query_head(row, kv_head)) * a.dim; }
    // Returns where one of the item's heads begins in a cache's first slot.
    const char *head_in(const char *cache, Int kv_head) const {
        return cache + (item.first_kv_head + kv_head) * a.head_bytes();
    }

    void begin();
    void score(const Block &block);
    void softmax(const Block &block);
    void add_values(const Block &block);
    void finish();

    // Returns the end of the keys that any of these rows sees in the block.
    Int visible_to_any(Int first_row, Int num_rows) const {
        Int keys = 0;
        for (Int row = first_row; row < first_row + num_rows; row++) keys = max(keys, visible_keys[row]);
        return keys;
    }
};

// Copies the queries, and starts each row with no keys but its sink.
inline void ItemState::begin() {
    const Int dim = a.dim;
    const Int padded_dim = a.padded_dim();
    for (Int row = 0; row < item.num_rows; row++)
        for (Int kv_head = 0; kv_head < item.num_kv_heads; kv_head++) {
            Int i = index(row, kv_head);
            const Value *query = a.q + place(row, kv_head);
            for (Int d = 0; d < padded_dim; d += LANES) {
                store(queries + i * padded_dim + d, load(query + d, dim - d));
                store(sums + i * padded_dim + d, Floats{});
            }
            peaks[i] = LOWEST_PEAK;
            masses[i] = Floats{};
            if (a.sinks) {
                float sink = a.sinks[query_head(row, kv_head)];
                peaks[i] = sink < LOWEST_PEAK ? LOWEST_PEAK : sink;
                masses[i][0] = 1;
            }
        }
}

// Fills `visible_keys` and `scores`.
inline void ItemState::score(const Block &block) {
    for (Int row = block.first_row; row < block.end_row; row++) {
        bool is_before_window = block.start + KEY_BLOCK <= rows[row].first_key;
        visible_keys[row] = is_before_window ? 0 : min(max(rows[row].last_key + 1 - block.start, 0), block.width);
    }
    const Int padded_dim = a.padded_dim();
    const Int depth = padded_dim / OPERANDS_PER_WORD;
    const Int heads = item.num_kv_heads;
    for (Int kv_head = 0; kv_head < heads; kv_head++) {
        HeadBlock keys = read_head(a, head_in(a.k_cache, kv_head), block, converted);
        pack_keys(keys, block.width, padded_dim, packed, prefetcher);
        Product product = {
            .left = (const float *)(queries + kv_head * padded_dim), .left_stride = heads * depth,
            .right = packed, .right_stride = KEY_BLOCK,
            .out = scores[kv_head], .out_stride = heads * KEY_BLOCK,
            .decays = nullptr, .decays_stride = 0,
            .scale = (float)a.scale,
        };
        for (Int row = block.first_row, num_rows; row < block.end_row; row += num_rows) {
            num_rows = tile_rows(block.end_row - row);
            Int columns = round_up(visible_to_any(row, num_rows), COLUMN_STEP);
            multiply(product, row, num_rows, columns, depth, prefetcher);
        }
    }
}

// Turns `scores` into weights, and updates `peaks`, `decays` and `masses`. Each phase has its own loop over the rows,
// so that the processor can overlap the rows' long chains.
inline void ItemState::softmax(const Block &block) {
    const Int heads = item.num_kv_heads;
    const bool has_variants = a.soft_cap || a.bias || a.tree || a.window;
    for (Int row = block.first_row; row < block.end_row; row++)
        for (Int kv_head = 0; kv_head < heads; kv_head++) {
            Int i = index(row, kv_head);
            if (has_variants) apply_variants(a, rows[row], query_head(row, kv_head), block.start, visible_keys[row], scores[i]);
            float peak = raise_peak(peaks[i], scores[i], visible_keys[row]);
            decays[i] = peaks[i] - peak;
            peaks[i] = peak;
        }

    const Int end = index(block.end_row, 0);
    store(decays + end, Floats{});
    for (Int i = index(block.first_row, 0); i < end; i += LANES) store(decays + i, exp_below_zero(load(decays + i)));

    for (Int row = block.first_row; row < block.end_row; row++)
        for (Int i = index(row, 0); i < index(row + 1, 0); i++) {
            prefetcher.step();
            masses[i] = weigh(scores[i], visible_keys[row], peaks[i], masses[i] * decays[i]);
        }
}

// Decays `sums`, and adds the weights times the block's values.
inline void ItemState::add_values(const Block &block) {
    const Int padded_dim = a.padded_dim();
    const Int heads = item.num_kv_heads;
    for (Int kv_head = 0; kv_head < heads; kv_head++) {
        HeadBlock values = read_head(a, head_in(a.v_cache, kv_head), block, converted);
        pack_values(values, block.width, padded_dim, packed, prefetcher);
        Product product = {
            .left = scores[kv_head], .left_stride = heads * KEY_BLOCK,
            .right = packed, .right_stride = padded_dim,
            .out = sums + kv_head * padded_dim, .out_stride = heads * padded_dim,
            .decays = decays + kv_head, .decays_stride = heads,
            .scale = 1,
        };
        for (Int row = block.first_row, num_rows; row < block.end_row; row += num_rows) {
            num_rows = tile_rows(block.end_row - row);
            Int depth = round_up(cdiv(visible_to_any(row, num_rows), OPERANDS_PER_WORD), DEPTH_STEP);
            if (depth) multiply(product, row, num_rows, padded_dim, depth, prefetcher);
        }
    }
}

// Writes the outputs: each row's sums over its mass, or zero if it saw no key.
inline void ItemState::finish() {
    const Int dim = a.dim;
    const Int padded_dim = a.padded_dim();
    for (Int row = 0; row < item.num_rows; row++)
        for (Int kv_head = 0; kv_head < item.num_kv_heads; kv_head++) {
            Int i = index(row, kv_head);
            float mass = sum(masses[i]);
            float unit = mass == 0 ? 0 : 1 / mass;
            Value *out = a.out + place(row, kv_head);
            // Adding zero turns -0 into 0: the zeros that hidden keys add may or may not have done so already.
            for (Int d = 0; d < dim; d += LANES)
                store(out + d, fma(load(sums + i * padded_dim + d), all(unit), Floats{}), dim - d);
        }
}

static void attend(const Attention &a, const Item &item) {
    Row rows[MAX_ROWS];
    list_rows(a, item, rows);
    Segment segments[2 * MAX_ROWS];
    Int num_segments = list_segments(a, rows, item.num_rows, segments);

    const Int num_entries = item.num_rows * item.num_kv_heads;
    alignas(64) Operand queries[num_entries * a.padded_dim()];
    alignas(64) float sums[num_entries * a.padded_dim()];
    alignas(64) float packed[KEY_BLOCK * a.padded_dim()];
    alignas(64) Value converted[KEY_BLOCK * a.padded_dim()];
    ItemState state(a, item, rows);
    state.queries = queries;
    state.sums = sums;
    state.packed = packed;
    state.converted.values = converted;
    state.prefetcher.run_bytes = item.num_kv_heads * a.head_bytes();

    // While a block's keys are used, its values are prefetched. While those are used, the next block's keys are.
    BlockWalk walk = {a, rows, segments, segments + num_segments};
    Block blocks[2];
    bool has_block = walk.next(blocks[0]);
    if (has_block) state.prefetcher.start(state.head_in(a.k_cache, 0), blocks[0]);
    state.prefetcher.finish();
    state.begin();
    for (Int number = 0; has_block; number++) {
        const Block &block = blocks[number % 2];
        Block &next_block = blocks[(number + 1) % 2];
        state.prefetcher.start(state.head_in(a.v_cache, 0), block);
        state.score(block);
        state.softmax(block);
        has_block = walk.next(next_block);
        state.prefetcher.finish();
        if (has_block) state.prefetcher.start(state.head_in(a.k_cache, 0), next_block);
        state.add_values(block);
        state.prefetcher.finish();
    }
    state.finish();
}

KERNEL(attention, Attention) {
    if (omp_get_thread_num() == 0) {  // padding tokens come out as zero
        Int real_tokens = a.query_starts[a.requests];
        memset(a.out + real_tokens * a.heads * a.dim, 0, (a.tokens - real_tokens) * a.heads * a.dim * sizeof(Value));
    }
    // Each thread lists the same spans, and then takes items in rising order.
    Span spans[a.requests + 1];
    Int num_items = list_spans(a, omp_get_num_threads(), spans);
    const Span *span = spans;
#pragma omp for schedule(monotonic : dynamic) nowait
    for (Int number = 0; number < num_items; number++) {
        while (number >= span->first_item + span->num_items) span++;
        attend(a, span->item(a, number));
    }
}

}  // namespace paged_attention
