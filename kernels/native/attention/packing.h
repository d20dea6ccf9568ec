// Copies one head of a block's keys or values out of the cache, into the layout that product.h reads.
//
// The copy stays in the L1 cache, whatever the pages' strides.
#pragma once
#include "../fp8.h"
#include "blocks.h"
#include "operands.h"

namespace paged_attention {

// One head of a block's keys or values, each as `padded_dim` of `Value`.
struct HeadBlock {
    const char *base;
    const Int *offsets;

    const char *operator[](Int key) const { return base + offsets[key]; }
};

// Room for a head that cannot be read where it lies, because it is FP8 or its size is no multiple of COLUMN_STEP.
struct Converted {
    Value *values;  // [KEY_BLOCK, padded_dim]
    Int offsets[KEY_BLOCK];
};

// Returns the block's keys or values of the head that begins at `head` in a cache's first slot.
static HeadBlock read_head(const Attention &a, const char *head, const Block &block, Converted &converted) {
    const Int dim = a.dim;
    const Int padded_dim = a.padded_dim();
    if (a.is_read_in_place()) return {head, block.offsets};

    for (Int key = 0; key < round_up(block.width, COLUMN_STEP); key++) {
        const char *from = head + block.offsets[key];
        Value *to = converted.values + key * padded_dim;
        converted.offsets[key] = key * padded_dim * sizeof(Value);
        if (dim < padded_dim) memset(to + padded_dim - COLUMN_STEP, 0, COLUMN_STEP * sizeof(Value));
        if (a.fp8) widen(from, to, dim);
        else memcpy(to, from, dim * sizeof(Value));
    }
    return {(const char *)converted.values, converted.offsets};
}

// Packs keys as [padded_dim / OPERANDS_PER_WORD, KEY_BLOCK] words: each key becomes a column.
static void pack_keys(HeadBlock keys, Int num_keys, Int padded_dim, float *packed, Prefetcher &shared_prefetcher) {
    Prefetcher prefetcher = shared_prefetcher;  // a local copy stays in registers
    const Int head_bytes = padded_dim * sizeof(Value);
    for (Int key = 0; key < round_up(num_keys, COLUMN_STEP); key += LANES) {
        const char *sources[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) sources[i] = keys[key + i];
        float *to = packed + key;
        for (Int byte = 0; byte < head_bytes; byte += 4 * TRANSPOSED_WORDS) {
            Floats columns[TRANSPOSED_WORDS];
            transpose(sources, byte, columns);
            UNROLLED for (int i = 0; i < TRANSPOSED_WORDS; i++)
                UNROLLED for (int part = 0; part < PARTS_PER_WORD; part++)
                    store(to + (i * PARTS_PER_WORD + part) * KEY_BLOCK, key_operand(columns[i], part));
            to += TRANSPOSED_WORDS * PARTS_PER_WORD * KEY_BLOCK;
            if (byte % 32 == 0) prefetcher.step();
        }
    }
    shared_prefetcher = prefetcher;
}

// Packs values as [KEY_BLOCK / OPERANDS_PER_WORD, padded_dim] words.
static void pack_values(HeadBlock values, Int num_keys, Int padded_dim, float *packed, Prefetcher &shared_prefetcher) {
    Prefetcher prefetcher = shared_prefetcher;
    const Int head_bytes = padded_dim * sizeof(Value);
    for (Int key = 0; key < round_up(num_keys, LANES); key += OPERANDS_PER_WORD) {
        const char *value = values[key];
        const char *next_value = values[key + OPERANDS_PER_WORD - 1];
        for (Int byte = 0; byte < head_bytes; byte += COLUMN_STEP * sizeof(Value)) {
            Floats operands[2];
            value_operands(value + byte, next_value + byte, operands);
            store(packed, operands[0]);
            store(packed + LANES, operands[1]);
            packed += COLUMN_STEP;
        }
        if (key % 2 == 0) prefetcher.step();
    }
    shared_prefetcher = prefetcher;
}

}  // namespace paged_attention
