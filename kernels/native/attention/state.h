// What a thread keeps of a work item from one block of keys to the next, and the steps that involve no product.
#pragma once
#include "operands.h"
#include "softmax.h"

namespace paged_attention {

// The arrays have an entry for each row in each KV head, at the place that `index` gives.
struct ItemState {
    const Attention &a;
    const Item &item;
    const Row *rows;
    Operand *queries;  // [entries, padded_dim]
    float *sums;       // [entries, padded_dim]: weights times values so far, in the order of `value_operands`

    alignas(64) float scores[MAX_ROWS][KEY_BLOCK];  // the block's scores, and then its weights
    Floats masses[MAX_ROWS];                        // the sum of the weights so far is the sum of these lanes
    float peaks[MAX_ROWS];                          // the highest score so far
    float decays[MAX_ROWS + LANES];                 // how much the block's peak shrinks the earlier weights
    Int visible_keys[MAX_ROWS];                     // by row alone: where in the block the keys that it sees end

    ItemState(const Attention &a, const Item &item, const Row *rows, Operand *queries, float *sums)
        : a(a), item(item), rows(rows), queries(queries), sums(sums) {}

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

    // Returns how many neighbouring bytes of each key the item reads.
    Int run_bytes() const { return item.num_kv_heads * a.head_bytes(); }
};

// Copies the queries, and starts each row with no keys but its sink.
static void begin_item(ItemState &state) {
    const Attention &a = state.a;
    const Int dim = a.dim;
    const Int padded_dim = a.padded_dim();
    for (Int row = 0; row < state.item.num_rows; row++)
        for (Int kv_head = 0; kv_head < state.item.num_kv_heads; kv_head++) {
            Int i = state.index(row, kv_head);
            const Value *query = a.q + state.place(row, kv_head);
            Operand *copy = state.queries + i * padded_dim;
            float *sums = state.sums + i * padded_dim;
            for (Int d = 0; d < padded_dim; d += LANES) {
                store(copy + d, load(query + d, dim - d));
                store(sums + d, Floats{});
            }
            state.peaks[i] = LOWEST_PEAK;
            state.masses[i] = Floats{};
            if (a.sinks) {
                float sink = a.sinks[state.query_head(row, kv_head)];
                state.peaks[i] = sink < LOWEST_PEAK ? LOWEST_PEAK : sink;
                state.masses[i][0] = 1;
            }
        }
}

// Fills `visible_keys`.
static void begin_block(ItemState &state, const Block &block) {
    for (Int row = block.first_row; row < block.end_row; row++) {
        bool is_before_window = block.start + KEY_BLOCK <= state.rows[row].first_key;
        Int end = min(state.rows[row].last_key + 1 - block.start, block.width);
        state.visible_keys[row] = is_before_window ? 0 : max(end, 0);
    }
}

// Turns `scores` into weights, and updates `peaks`, `decays` and `masses`. Each phase has its own loop over the rows,
// so that the processor can overlap the rows' long chains.
static void softmax_block(ItemState &state, const Block &block) {
    const Attention &a = state.a;
    const Int heads = state.item.num_kv_heads;
    const Int first_entry = state.index(block.first_row, 0);
    const Int end_entry = state.index(block.end_row, 0);

    if (a.soft_cap || a.bias || a.tree || a.window)
        for (Int row = block.first_row; row < block.end_row; row++)
            for (Int kv_head = 0; kv_head < heads; kv_head++) {
                float *scores = state.scores[state.index(row, kv_head)];
                Int head = state.query_head(row, kv_head);
                apply_variants(a, state.rows[row], head, block.start, state.visible_keys[row], scores);
            }

    for (Int row = block.first_row, i = first_entry; i < end_entry; row++)
        for (Int row_end = i + heads; i < row_end; i++) {
            float peak = raise_peak(state.peaks[i], state.scores[i], state.visible_keys[row]);
            state.decays[i] = state.peaks[i] - peak;
            state.peaks[i] = peak;
        }

    store(state.decays + end_entry, Floats{});
    for (Int i = first_entry; i < end_entry; i += LANES)
        store(state.decays + i, exp_below_zero(load(state.decays + i)));

    for (Int row = block.first_row, i = first_entry; i < end_entry; row++)
        for (Int row_end = i + heads; i < row_end; i++) {
            Floats decayed_mass = state.masses[i] * state.decays[i];
            state.masses[i] = weigh(state.scores[i], state.visible_keys[row], state.peaks[i], decayed_mass);
        }
}

// Writes the outputs: each row's sums over its mass, or zero if it saw no key.
static void finish_item(const ItemState &state) {
    const Attention &a = state.a;
    const Int dim = a.dim;
    const Int padded_dim = a.padded_dim();
    for (Int row = 0; row < state.item.num_rows; row++)
        for (Int kv_head = 0; kv_head < state.item.num_kv_heads; kv_head++) {
            Int i = state.index(row, kv_head);
            float mass = sum(state.masses[i]);
            Floats unit = all(mass == 0 ? 0 : 1 / mass);
            const float *sums = state.sums + i * padded_dim;
            Value *out = a.out + state.place(row, kv_head);
            for (Int d = 0; d < dim; d += COLUMN_STEP) {
                // Adding zero turns -0 into 0. The zeros that hidden keys add may or may not have done so already.
                Floats first = fma(load(sums + d), unit, Floats{});
                Floats second = fma(load(sums + d + LANES), unit, Floats{});
                store_in_order(out + d, first, second, dim - d);
            }
        }
}

}  // namespace paged_attention
