// A block that many rows read, as in prefill or a shared prefix. Each head is packed once, for all of the rows.
// Few rows come here too if the cache has to be converted.
#pragma once
#include "packing.h"
#include "product.h"
#include "state.h"

namespace paged_attention {

// Room for one head of a block's keys or values.
struct PackingSpace {
    float *packed;  // [KEY_BLOCK * padded_dim]
    Converted converted;
};

// Returns where in the block the keys end that any of these rows sees.
INLINE Int visible_to_any(const ItemState &state, Int first_row, Int num_rows) {
    Int num_keys = 0;
    for (Int row = first_row; row < first_row + num_rows; row++) num_keys = max(num_keys, state.visible_keys[row]);
    return num_keys;
}

// Fills the rows' `scores`.
static void score_packed(ItemState &state, const Block &block, PackingSpace &space, Prefetcher &prefetcher) {
    const Attention &a = state.a;
    const Int padded_dim = a.padded_dim();
    const Int depth = padded_dim / OPERANDS_PER_WORD;
    const Int heads = state.item.num_kv_heads;
    for (Int kv_head = 0; kv_head < heads; kv_head++) {
        HeadBlock keys = read_head(a, state.head_in(a.k_cache, kv_head), block, space.converted);
        pack_keys(keys, block.width, padded_dim, space.packed, prefetcher);
        Product product = {
            .left = (const float *)(state.queries + kv_head * padded_dim), .left_stride = heads * depth,
            .right = space.packed, .right_stride = KEY_BLOCK,
            .out = state.scores[kv_head], .out_stride = heads * KEY_BLOCK,
            .decays = nullptr, .decays_stride = 0,
            .scale = (float)a.scale,
        };
        for (Int row = block.first_row, num_rows; row < block.end_row; row += num_rows) {
            num_rows = tile_rows(block.end_row - row);
            Int columns = round_up(visible_to_any(state, row, num_rows), COLUMN_STEP);
            multiply(product, row, num_rows, columns, depth, prefetcher);
        }
    }
}

// Decays the rows' `sums`, and adds their weights times the block's values.
static void add_packed(ItemState &state, const Block &block, PackingSpace &space, Prefetcher &prefetcher) {
    const Attention &a = state.a;
    const Int padded_dim = a.padded_dim();
    const Int heads = state.item.num_kv_heads;
    for (Int kv_head = 0; kv_head < heads; kv_head++) {
        HeadBlock values = read_head(a, state.head_in(a.v_cache, kv_head), block, space.converted);
        pack_values(values, block.width, padded_dim, space.packed, prefetcher);
        Product product = {
            .left = state.scores[kv_head], .left_stride = heads * KEY_BLOCK,
            .right = space.packed, .right_stride = padded_dim,
            .out = state.sums + kv_head * padded_dim, .out_stride = heads * padded_dim,
            .decays = state.decays + kv_head, .decays_stride = heads,
            .scale = 1,
        };
        for (Int row = block.first_row, num_rows; row < block.end_row; row += num_rows) {
            num_rows = tile_rows(block.end_row - row);
            Int depth = round_up(cdiv(visible_to_any(state, row, num_rows), OPERANDS_PER_WORD), DEPTH_STEP);
            if (depth) multiply(product, row, num_rows, padded_dim, depth, prefetcher);
        }
    }
}

// Takes a block through all three steps. Its values are prefetched during the first, and the next keys during the last.
static void attend_many_rows(ItemState &state, const Block &block, const Block *next_block, PackingSpace &space) {
    Prefetcher prefetcher = {state.run_bytes()};
    prefetcher.start(state.head_in(state.a.v_cache, 0), block);
    score_packed(state, block, space, prefetcher);
    softmax_block(state, block);
    if (next_block) prefetcher.start(state.head_in(state.a.k_cache, 0), *next_block);
    add_packed(state, block, space, prefetcher);
}

}  // namespace paged_attention
