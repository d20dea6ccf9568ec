// Paged attention that reads the KV cache in place, by the method of FlashAttention.
//
// A thread takes a work item (items.h) and goes through its keys in blocks (blocks.h). For each block it
//   1. multiplies the queries by the keys, which gives the scores;
//   2. turns the scores into weights (softmax.h, state.h);
//   3. multiplies the weights by the values, and adds that to the rows' float32 sums.
// The two products have one form for decode (few_rows.h), and one for prefill and shared prefixes (many_rows.h).
//
// A row's bits do not depend on the other rows. In both forms the lanes of a score vector are keys, a score is one
// chain of multiply-adds over the dimensions, and a sum is one chain over the keys. Blocks begin at fixed positions,
// and a key that a row does not see adds an exact zero.
#pragma once
#include "few_rows.h"
#include "many_rows.h"

namespace paged_attention {

static void attend(const Attention &a, const Item &item) {
    Row rows[MAX_ROWS];
    list_rows(a, item, rows);
    Segment segments[2 * MAX_ROWS];
    Int num_segments = list_segments(a, rows, item.num_rows, segments);

    const Int num_entries = item.num_rows * item.num_kv_heads;
    alignas(64) Operand queries[num_entries * a.padded_dim()];
    alignas(64) float sums[num_entries * a.padded_dim()];
    ItemState state(a, item, rows, queries, sums);

    alignas(64) float packed[KEY_BLOCK * a.padded_dim()];
    alignas(64) Value converted[KEY_BLOCK * a.padded_dim()];
    PackingSpace space;
    space.packed = packed;
    space.converted.values = converted;

    // The walk is one block ahead, so that the next block can be prefetched.
    BlockWalk walk = {a, rows, segments, segments + num_segments};
    Block blocks[2];
    const Block *block = walk.next(blocks[0]) ? &blocks[0] : nullptr;
    begin_item(state);
    while (block) {
        Block &spare = block == &blocks[0] ? blocks[1] : blocks[0];
        const Block *next_block = walk.next(spare) ? &spare : nullptr;
        begin_block(state, *block);
        bool has_few_rows = block->end_row - block->first_row <= FEW_ROWS;
        if (has_few_rows && a.is_read_in_place()) attend_few_rows(state, *block, next_block);
        else attend_many_rows(state, *block, next_block, space);
        block = next_block;
    }
    finish_item(state);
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
