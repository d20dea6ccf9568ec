// Finds blocks of keys in the paged cache, and prefetches them.
#pragma once
#include "items.h"

namespace paged_attention {

// The part of a segment that lies in one block of keys.
struct Block {
    Int first_row, end_row;
    Int start;  // the position of the block's first key: a multiple of KEY_BLOCK
    Int width;  // how many keys from there on the rows may see
    // Each key's byte offset in a cache. A key outside the segment may have no page or hold NaN, so the nearest one
    // inside stands in for it. Its weight will be zero.
    Int offsets[KEY_BLOCK];
};

// Goes through the blocks of an item's segments.
struct BlockWalk {
    const Attention &a;
    const Row *rows;
    const Segment *segment, *end_segment;
    Int next_key = 0;

    // Fills in the next block, or returns false if there is none.
    bool next(Block &block) {
        if (segment == end_segment) return false;
        Int first_key = max(next_key, segment->first_key);
        block.first_row = segment->first_row;
        block.end_row = segment->end_row;
        block.start = first_key / KEY_BLOCK * KEY_BLOCK;
        block.width = min(segment->end_key - block.start, KEY_BLOCK);
        locate(block, first_key);

        next_key = block.start + KEY_BLOCK;
        if (next_key >= segment->end_key) {
            segment++;
            next_key = 0;
        }
        return true;
    }

    void locate(Block &block, Int first_key) const {
        const Int page_size = a.page_size;
        const Int slot_bytes = a.kv_heads * a.head_bytes();
        const Int first = first_key - block.start;
        const int32_t *page = rows[block.first_row].pages + first_key / page_size;
        Int place = first_key % page_size;
        for (Int key = first; key < block.width; page++, place = 0) {
            Int offset = (*page * page_size + place) * slot_bytes;
            Int page_end = min(key + page_size - place, block.width);
            for (; key < page_end; key++, offset += slot_bytes) block.offsets[key] = offset;
        }
        for (Int key = 0; key < first; key++) block.offsets[key] = block.offsets[first];
        for (Int key = block.width; key < KEY_BLOCK; key++) block.offsets[key] = block.offsets[block.width - 1];
    }
};

// Prefetches a block's keys or values in the order that they have in memory. The loops that compute call `step` often,
// so that memory and arithmetic are busy at the same time. Prefetches that come in a burst would be dropped.
struct Prefetcher {
    static constexpr Int STEP_LINES = sizeof(Value);

    Int run_bytes;  // the item's heads of one key
    const char *cache = nullptr;
    const Int *offset = nullptr, *end_offset = nullptr;
    Int column = 0;

    void start(const char *new_cache, const Block &block) {
        cache = new_cache;
        offset = block.offsets;
        end_offset = block.offsets + block.width;
        column = 0;
    }

    __attribute__((always_inline)) void step() {
        if (offset == end_offset) return;
        const char *from = cache + *offset + column;
        UNROLLED for (int line = 0; line < STEP_LINES; line++) __builtin_prefetch(from + line * LINE_BYTES, 0, 2);
        column += STEP_LINES * LINE_BYTES;
        if (column >= run_bytes) {
            column = 0;
            offset++;
        }
    }
};

}  // namespace paged_attention
