// Divides a step's attention into work items for the threads, and an item into segments of keys.
//
// A row is one query head of one token. The rows of a KV head are numbered by token, and then by query head.
#pragma once
#include "arguments.h"

namespace paged_attention {

// An item reads at most this many neighbouring bytes of each key. Longer runs gain nothing.
constexpr Int MAX_RUN_BYTES = 4096;
// Fewer rows than this are not worth splitting between threads, each of which would read the same keys.
constexpr Int MIN_SPLIT_ROWS = 6;

// What one thread works on at a time: the same rows of some neighbouring KV heads.
struct Item {
    Int first_request;  // no row belongs to an earlier one
    Int first_row, num_rows;
    Int first_kv_head, num_kv_heads;
};

// Neighbouring requests that begin with the same pages, or one request alone, and how their rows are cut into items.
struct Span {
    Int first_request;
    Int first_row, num_rows;
    Int rows_per_item, kv_heads_per_item;
    Int first_item, num_items;

    Item item(const Attention &a, Int number) const {
        Int row_parts = cdiv(num_rows, rows_per_item);
        Int head_part = (number - first_item) / row_parts;
        // Later rows see more keys. They go first, so that the threads end on short items.
        Int row_part = row_parts - 1 - (number - first_item) % row_parts;
        Int row = row_part * rows_per_item;
        Int kv_head = head_part * kv_heads_per_item;
        return {first_request, first_row + row, min(rows_per_item, num_rows - row),
                kv_head, min(kv_heads_per_item, a.kv_heads - kv_head)};
    }
};

// Returns the size of equal parts of `count` that are no larger than `limit`.
INLINE Int even_part(Int count, Int limit) { return cdiv(count, cdiv(count, limit)); }

// Returns whether two requests have the same page at the end of their first block, as they do if they share a prefix.
static bool begin_alike(const Attention &a, Int request, Int other) {
    if (a.window || min(a.seq_lens[request], a.seq_lens[other]) < KEY_BLOCK) return false;
    Int page = (KEY_BLOCK - 1) / a.page_size;
    return a.pages_of(request)[page] == a.pages_of(other)[page];
}

// Cuts a span into items of about `budget` rows over all their heads. More rows come first, because they share the work
// of reading a key. What is left of the budget goes to more heads, because memory is fastest in long runs.
static void cut_into_items(const Attention &a, Span &span, Int budget) {
    Int group_size = a.group_size();
    Int row_limit = max(budget, MIN_SPLIT_ROWS);
    Int row_step = group_size <= row_limit ? group_size : 1;  // a token's rows stay together if they can
    span.rows_per_item = row_step * even_part(span.num_rows / row_step, row_limit / row_step);

    Int head_limit = min(budget / span.rows_per_item, MAX_RUN_BYTES / a.head_bytes());
    span.kv_heads_per_item = even_part(a.kv_heads, max(head_limit, 1));
    span.num_items = cdiv(span.num_rows, span.rows_per_item) * cdiv(a.kv_heads, span.kv_heads_per_item);
}

// Fills `spans`, which has room for one for each request, and returns the number of items in all.
static Int list_spans(const Attention &a, Int threads, Span *spans) {
    Int all_rows = a.query_starts[a.requests] * a.heads;
    Int budget = min(cdiv(all_rows, 2 * threads), MAX_ROWS);
    Int num_items = 0;
    for (Int request = 0, end; request < a.requests; request = end) {
        end = request + 1;
        while (end < a.requests && begin_alike(a, request, end)) end++;
        Int tokens = a.query_starts[end] - a.query_starts[request];
        if (!tokens) continue;

        Span &span = *spans++;
        span.first_request = request;
        span.first_row = a.query_starts[request] * a.group_size();
        span.num_rows = tokens * a.group_size();
        span.first_item = num_items;
        cut_into_items(a, span, budget);
        num_items += span.num_items;
    }
    return num_items;
}

// What a row sees, which is the same in every KV head.
struct Row {
    Int token;
    Int head_in_group;
    const int32_t *pages;  // its request's
    Int position;
    Int first_key, last_key;
    Int tree_root;  // the first key of its request's draft tree, if there is one
};

// Fills `rows` with the item's rows.
static void list_rows(const Attention &a, const Item &item, Row *rows) {
    Int group_size = a.group_size();
    Int token = item.first_row / group_size;
    Int head_in_group = item.first_row % group_size;
    Int request = item.first_request;
    for (Row *row = rows; row < rows + item.num_rows; row++) {
        while (a.query_starts[request + 1] <= token) request++;
        Int seq_len = a.seq_lens[request];
        Int own_key = seq_len - (a.query_starts[request + 1] - token);
        Int keys_ahead = a.ahead ? a.ahead[token] : 0;

        row->token = token;
        row->head_in_group = head_in_group;
        row->pages = a.pages_of(request);
        row->tree_root = seq_len - a.tree_nodes;
        row->position = a.tree ? row->tree_root + a.tree[token * a.tree_nodes] : own_key;
        row->first_key = a.window_start(row->position);
        row->last_key = a.two_way ? seq_len - 1 : min(own_key + keys_ahead, seq_len - 1);
        if (++head_in_group == group_size) {
            head_in_group = 0;
            token++;
        }
    }
}

// Neighbouring rows of an item, and a range of keys that they all find in the same pages.
struct Segment {
    Int first_row, end_row;
    Int first_key, end_key;
};

// Returns the longest run of rows from `first_row` on that share a prefix, with the prefix's whole blocks as its keys.
// The run ends before a request that would cut the prefix to less than half. One request alone has no such keys.
static Segment shared_prefix(const Attention &a, const Row *rows, Int first_row, Int num_rows) {
    const Row &first = rows[first_row];
    Int shared_keys = 0;
    Int end_row = first_row + 1;
    for (; end_row < num_rows; end_row++) {
        const Row &row = rows[end_row];
        if (row.pages == rows[end_row - 1].pages) continue;
        if (a.window) break;
        Int limit = min(shared_keys ? shared_keys : first.last_key + 1, row.last_key + 1);
        Int same_pages = 0;
        while (same_pages * a.page_size < limit && row.pages[same_pages] == first.pages[same_pages]) same_pages++;
        Int same_keys = min(same_pages * a.page_size, limit) / KEY_BLOCK * KEY_BLOCK;
        if (!same_keys || 2 * same_keys < shared_keys) break;
        shared_keys = same_keys;
    }
    return {first_row, end_row, 0, shared_keys};
}

// Returns the rows from `first_row` on that belong to one request, with the keys that they see after a shared prefix.
static Segment own_keys(const Row *rows, Int first_row, const Segment &prefix) {
    Segment own = {first_row, first_row, rows[first_row].first_key, 0};
    for (; own.end_row < prefix.end_row && rows[own.end_row].pages == rows[first_row].pages; own.end_row++) {
        own.first_key = min(own.first_key, rows[own.end_row].first_key);
        own.end_key = max(own.end_key, rows[own.end_row].last_key + 1);
    }
    own.first_key = max(own.first_key, prefix.end_key);
    return own;
}

// Fills `segments`, which has room for two for each row, and returns their number. Each row meets its keys in order.
static Int list_segments(const Attention &a, const Row *rows, Int num_rows, Segment *segments) {
    Int count = 0;
    for (Int row = 0; row < num_rows;) {
        Segment prefix = shared_prefix(a, rows, row, num_rows);
        if (prefix.end_key > 0) segments[count++] = prefix;
        while (row < prefix.end_row) {
            Segment own = own_keys(rows, row, prefix);
            if (own.end_key > own.first_key) segments[count++] = own;
            row = own.end_row;
        }
    }
    return count;
}

}  // namespace paged_attention
