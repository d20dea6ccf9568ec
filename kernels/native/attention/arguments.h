// The arguments of attention, and the sizes that its parts agree on. kernels/attention/op.py defines what they mean.
#pragma once
#include "../vectors.h"

namespace paged_attention {

// Keys are handled in blocks of this many, which begin at multiples of it.
constexpr Int KEY_BLOCK = 64;
// The most rows of a work item, counted over all of its KV heads.
constexpr Int MAX_ROWS = 96;
// The matrix product computes at least this many columns at a time, so heads and blocks are padded to a multiple.
constexpr Int COLUMN_STEP = 2 * LANES;
constexpr Int LINE_BYTES = 64;

// What the matrix product multiplies. With a bfloat16 model and the instruction for it, that is pairs of bfloat16.
#define MULTIPLIES_PAIRS (IS_BFLOAT16 && HAS_BF16)
#if MULTIPLIES_PAIRS
typedef BFloat16 Operand;
#else
typedef float Operand;
#endif
constexpr Int OPERANDS_PER_WORD = 4 / sizeof(Operand);

INLINE Int round_up(Int count, Int step) { return cdiv(count, step) * step; }

struct Attention {
    const Value *q;               // [tokens, heads, dim]
    const char *k_cache;          // [pages, page_size, kv_heads, dim], of `Value` or of FP8
    const char *v_cache;          // the same
    const int32_t *page_ids;      // [table rows, pages_stride]
    const int32_t *table_rows;    // [requests]
    const int32_t *query_starts;  // [requests + 1]
    const int32_t *seq_lens;      // [requests]
    Value *out;                   // [tokens, heads, dim]
    const Value *sinks;           // [heads], or null
    const int32_t *ahead;         // [tokens], or null
    const Value *bias;            // [heads, bias_width], or null
    const int32_t *tree;          // [tokens, tree_nodes], or null
    Int tokens, requests, heads, kv_heads, dim, page_size, pages_stride;
    Int window, two_way, bias_width, tree_nodes, fp8, chunked;
    double scale, soft_cap;

    // Returns how many query heads share a KV head.
    Int group_size() const { return heads / kv_heads; }
    Int padded_dim() const { return round_up(dim, COLUMN_STEP); }
    // Returns whether whole vectors of `Value` can be loaded from the cache.
    bool is_read_in_place() const { return !fp8 && dim == padded_dim(); }
    // Returns the size of one head of one key in the cache.
    Int head_bytes() const { return fp8 ? dim : dim * sizeof(Value); }
    const int32_t *pages_of(Int request) const { return page_ids + table_rows[request] * pages_stride; }

    // Returns the first key that a query sees. A chunk is a window that does not slide.
    Int window_start(Int position) const {
        if (!window) return 0;
        if (chunked) return position / window * window;
        return max(position - window + 1, 0);
    }
};

}  // namespace paged_attention
