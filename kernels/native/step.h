// Kernels that come before a step's layers: they patch the request tables, lower the plan and gather rows.
// kernels/step/ gives their meaning and the shapes of their tensors.
#pragma once
#include "vectors.h"

namespace step {
// The first words of a packet.
struct Counts {
    int32_t requests, tokens, patches;
};

// One request's part of the step.
struct Entry {
    int32_t row, query_start, query_len, needs_logits;
};

struct Patch {
    int32_t address, value;
};

struct PatchTables {
    int32_t *arena;
    const Patch *patches;
    const Counts *counts;
};

struct Lower {
    const Counts *counts;
    const Entry *entries;
    const int32_t *tokens, *page_ids;
    int32_t *lengths;
    const int32_t *mrope_deltas;
    int32_t *input_ids, *positions, *slots;
    int32_t *query_starts, *seq_lens, *rows, *logit_tokens, *logit_rows;
    Int padded_tokens, padded_requests, groups, page_size;
    Int tokens_stride, group_stride, pages_stride, positions_stride, slots_stride;
};

constexpr int POSITION_AXES = 3;

static void set_position(const Lower &a, Int token, int32_t position) {
    for (int axis = 0; axis < POSITION_AXES; axis++) a.positions[axis * a.positions_stride + token] = position;
}

// Fills the buffers for one request and its tokens, and advances its length.
static void lower_request(const Lower &a, Int request) {
    const Entry entry = a.entries[request];
    const Int cached_len = a.lengths[entry.row];
    for (Int i = 0; i < entry.query_len; i++) {
        const Int token = entry.query_start + i;
        const Int index = cached_len + i;
        a.input_ids[token] = a.tokens[entry.row * a.tokens_stride + index];
        set_position(a, token, index + a.mrope_deltas[entry.row]);
        for (Int group = 0; group < a.groups; group++) {
            const Int page = a.page_ids[group * a.group_stride + entry.row * a.pages_stride + index / a.page_size];
            a.slots[group * a.slots_stride + token] = page * a.page_size + index % a.page_size;
        }
    }
    a.lengths[entry.row] = cached_len + entry.query_len;
    a.query_starts[request] = entry.query_start;
    a.seq_lens[request] = cached_len + entry.query_len;
    a.rows[request] = entry.row;
    a.logit_tokens[request] = entry.query_start + entry.query_len - 1;
    a.logit_rows[request] = entry.needs_logits > 0 ? entry.row : -1;
}

// Fills the buffers past the last request and the last token.
static void lower_padding(const Lower &a) {
    for (Int token = a.counts->tokens; token < a.padded_tokens; token++) {
        a.input_ids[token] = 0;
        set_position(a, token, 0);
        for (Int group = 0; group < a.groups; group++) a.slots[group * a.slots_stride + token] = -1;
    }
    for (Int request = a.counts->requests; request < a.padded_requests; request++) {
        a.query_starts[request] = a.counts->tokens;
        a.seq_lens[request] = 0;
        a.rows[request] = 0;
        a.logit_tokens[request] = 0;
        a.logit_rows[request] = -1;
    }
    a.query_starts[a.padded_requests] = a.counts->tokens;
}

struct Fill {
    char *out;
    Int bytes;
};

// How a table's values become the output's.
enum Widening { UNCHANGED, FROM_BFLOAT16, FROM_FLOAT16 };

// `row_bytes` is the size of a row of `out` and of `supplied`. `table_stride` is in bytes too.
struct Gather {
    const char *table;
    const int32_t *index;
    const char *supplied;
    char *out;
    Int count, table_rows, table_stride, row_bytes, widening;
};

static void widen(const char *from, float *to, Int width, Int widening) {
    for (Int i = 0; i < width; i++)
        to[i] = widening == FROM_BFLOAT16 ? (float)((const BFloat16 *)from)[i] : _cvtsh_ss(((const uint16_t *)from)[i]);
}
}  // namespace step

KERNEL(patch_tables, step::PatchTables) {
    if (omp_get_thread_num() != 0) return;
    for (Int i = 0; i < a.counts->patches; i++) a.arena[a.patches[i].address] = a.patches[i].value;
}

KERNEL(fill_zeros, step::Fill) {
    if (omp_get_thread_num() == 0) memset(a.out, 0, a.bytes);
}

KERNEL(lower, step::Lower) {
    if (omp_get_thread_num() != 0) return;
    for (Int request = 0; request < a.counts->requests; request++) step::lower_request(a, request);
    step::lower_padding(a);
}

// An index outside the table gives a row with every bit set, which is NaN in each type of float.
KERNEL(gather_rows, step::Gather) {
#pragma omp for nowait
    for (Int i = 0; i < a.count; i++) {
        const Int row = a.index[i];
        char *to = a.out + i * a.row_bytes;
        if (row < 0 && a.supplied) memcpy(to, a.supplied + i * a.row_bytes, a.row_bytes);
        else if (row < 0 || row >= a.table_rows) memset(to, 0xFF, a.row_bytes);
        else if (a.widening == step::UNCHANGED) memcpy(to, a.table + row * a.table_stride, a.row_bytes);
        else step::widen(a.table + row * a.table_stride, (float *)to, a.row_bytes / 4, a.widening);
    }
}
