// Paged attention that reads the KV cache in place.
//
// A row is a query head of one token. Rows that share a key head lie side by side in the lanes, whichever requests
// they belong to. Together they read the pages that their requests share; then each request's rows read its other pages.
// Key blocks begin at fixed positions, so a row's result does not depend on the other rows.
#pragma once
#include "fp8.h"
#include "vectors.h"

constexpr Int KEY_BLOCK = 32, MOST_ROWS = 3 * LANES, MOST_HEADS = 16, RUN_BYTES = 4096;

struct Attention {
    const float *q; const char *k, *v; const int32_t *page_ids, *rows, *query_starts, *seq_lens; float *out;
    const float *sinks; const int32_t *ahead; const float *bias; const int32_t *tree;
    Int tokens, requests, heads, kv_heads, dim, page_size, pages_stride, window, two_way, distances, nodes, fp8, chunked;
    double scale, soft_cap;

    Int head_bytes() const { return fp8 ? dim : 4 * dim; }
    // The first key that a query sees. A chunk is a window that does not slide.
    Int window_start(Int position) const {
        return !window ? 0 : chunked ? position / window * window : max(position - window + 1, 0);
    }
};

struct Row {
    const float *q; float *out; const int32_t *pages;
    Int head, position, first_key, last_key;
    float peak, mass;
    const int32_t *tree; Int root;  // in a draft tree, the row's distances to the keys from `root` on
};

// What one thread works on at a time: the same rows of some neighbouring key heads.
struct Item { Int kv_head, heads; Row (*rows)[MOST_ROWS]; };

// Decays the rows' sums, and adds weights [keys][stride] times the values, for VECTORS of columns.
template <int ROWS, int VECTORS>
INLINE void add_values(Row *rows, const float *decay, const float *weights, Int stride, const char *values,
                       const Int *offsets, Int keys, Int column, Int left) {
    Floats sums[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < VECTORS; v++)
        sums[r][v] = load(rows[r].out + column + v * LANES, left) * decay[r];
    for (Int j = 0; j < keys; j++, weights += stride)
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Floats value = load((const float *)(values + offsets[j]) + column + v * LANES, left);
            UNROLLED for (int r = 0; r < ROWS; r++) sums[r][v] = fma(all(weights[r]), value, sums[r][v]);
        }
    UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < VECTORS; v++)
        store(rows[r].out + column + v * LANES, sums[r][v], left);
}

template <int ROWS>
static void add_rows(Row *rows, const float *decay, const float *weights, Int stride, const char *values,
                       const Int *offsets, Int keys, Int dim) {
    Int column = 0;
    for (; column + 4 * LANES <= dim; column += 4 * LANES)
        add_values<ROWS, 4>(rows, decay, weights, stride, values, offsets, keys, column, LANES);
    for (; column < dim; column += LANES)
        add_values<ROWS, 1>(rows, decay, weights, stride, values, offsets, keys, column, dim - column);
}

// Fills `offsets` with the byte offsets of keys `start` to `stop` in a cache. The last one is repeated to fill the block.
static void locate(const Attention &a, const int32_t *pages, Int start, Int stop, Int *offsets) {
    Int page = start / a.page_size, place = start % a.page_size, slot_bytes = a.kv_heads * a.head_bytes();
    for (Int j = 0; j < KEY_BLOCK; j++) {
        offsets[j] = start + j < stop ? (pages[page] * a.page_size + place) * slot_bytes : offsets[j - 1];
        if (++place == a.page_size) page++, place = 0;
    }
}

// Prefetches the next block's keys or values, in the order that they have in memory.
struct Ahead {
    const char *from; const Int *offsets; Int bytes, key = 0, column = 0;

    void fetch(Int lines) {
        for (; lines && key < KEY_BLOCK; lines--) {
            __builtin_prefetch(from + offsets[key] + column, 0, 2);
            if ((column += 64) >= bytes) key++, column = 0;
        }
    }
};

// Converts one head's keys or values of a block from FP8 to float32 rows of `width`, which stay in the L1 cache.
static const char *widen_block(const char *from, const Int *offsets, Int keys, Int dim, float *to, Int width) {
    for (Int j = 0; j < keys; j++) widen(from + offsets[j], to + j * width, dim);
    return (const char *)to;
}

// Rows `first` to `first + count` of each of the item's key heads attend to keys `start` to `stop`, which they all
// find through the first row's pages.
template <int VECTORS>
static void attend(const Attention &a, const Item &item, Int first_row, Int count, Int start, Int stop) {
    constexpr int KEYS = VECTORS == 1 ? 8 : 4;
    const Int dim = a.dim, heads = item.heads, bytes = a.head_bytes(), width = a.fp8 ? cdiv(dim, FP8_RUN) * FP8_RUN : 1;
    const char *keys_from = a.k + item.kv_head * bytes, *values_from = a.v + item.kv_head * bytes;
    alignas(64) float wide[KEY_BLOCK * width];
    Int wide_offsets[KEY_BLOCK];
    for (Int j = 0; a.fp8 && j < KEY_BLOCK; j++) wide_offsets[j] = 4 * j * width;
    Floats queries[heads][dim][VECTORS], peak[heads][VECTORS], mass[heads][VECTORS];
    Floats scores[KEY_BLOCK][VECTORS], decay[VECTORS];
    Ints first[VECTORS] = {}, last[VECTORS] = {};
    memset(queries, 0, sizeof queries), memset(peak, 0, sizeof peak), memset(mass, 0, sizeof mass);
    for (Int h = 0; h < heads; h++) for (Int r = 0; r < count; r++) {
        const Row &row = item.rows[h][first_row + r];
        for (Int d = 0; d < dim; d++) ((float *)queries[h][d])[r] = row.q[d];
        ((float *)peak[h])[r] = row.peak, ((float *)mass[h])[r] = row.mass;
        ((int32_t *)first)[r] = row.first_key, ((int32_t *)last)[r] = row.last_key;
    }
    const int32_t *pages = item.rows[0][first_row].pages;
    Int offsets[KEY_BLOCK], next[KEY_BLOCK], end = min((start / KEY_BLOCK + 1) * KEY_BLOCK, stop);
    const Int *places = a.fp8 ? wide_offsets : offsets;
    locate(a, pages, start, end, next);
    for (; start < stop; start = end, end = min(end + KEY_BLOCK, stop)) {
        Int keys = end - start;
        memcpy(offsets, next, sizeof next);
        if (end < stop) locate(a, pages, end, min(end + KEY_BLOCK, stop), next);
        Ahead next_keys = {keys_from, next, heads * bytes}, next_values = {values_from, next, heads * bytes};
        for (Int h = 0; h < heads; h++) {
            Row *rows = item.rows[h] + first_row;
            const char *block = keys_from + h * bytes, *values = values_from + h * bytes;
            if (a.fp8) block = widen_block(block, offsets, cdiv(keys, KEYS) * KEYS, dim, wide, width);
            for (Int j = 0; j < keys; j += KEYS) {
                Floats sums[KEYS][VECTORS] = {};
                const float *own[KEYS];
                UNROLLED for (int n = 0; n < KEYS; n++) own[n] = (const float *)(block + places[j + n]);
                for (Int line = 0; line < dim; line += 16) {
                    next_keys.fetch(KEYS), next_values.fetch(KEYS);
                    for (Int d = line, line_end = min(line + 16, dim); d < line_end; d++)
                        UNROLLED for (int n = 0; n < KEYS; n++) UNROLLED for (int i = 0; i < VECTORS; i++)
                            sums[n][i] = fma(all(own[n][d]), queries[h][d][i], sums[n][i]);
                }
                UNROLLED for (int n = 0; n < KEYS; n++) UNROLLED for (int i = 0; i < VECTORS; i++)
                    scores[j + n][i] = sums[n][i] * (float)a.scale;
            }
            if (float cap = a.soft_cap)
                for (Floats *each = scores[0]; each < scores[keys]; each++) *each = tanh(*each / cap) * cap;
            if (a.bias)
                for (Int j = 0; j < keys; j++) for (Int r = 0; r < count; r++) {
                    Int distance = min(max(rows[r].position - start - j, 0), a.distances - 1);
                    ((float *)scores[j])[r] += a.bias[rows[r].head * a.distances + distance];
                }
            if (a.tree)
                for (Int r = 0; r < count; r++)
                    for (Int key = max(start, rows[r].root); key < min(end, rows[r].last_key + 1); key++) {
                        Int distance = rows[r].tree[key - rows[r].root];
                        if (distance < 0 || (a.window && rows[r].position - distance < rows[r].first_key))
                            ((float *)scores[key - start])[r] = -__builtin_inff();
                    }
            for (int i = 0; i < VECTORS; i++) {
                Floats highest = peak[h][i];
                for (Int j = 0; j < keys; j++) {
                    int32_t key = start + j;
                    scores[j][i] = (first[i] > key) | (last[i] < key) ? all(-__builtin_inff()) : scores[j][i];
                    highest = scores[j][i] > highest ? scores[j][i] : highest;
                }
                decay[i] = exp(peak[h][i] - highest), peak[h][i] = highest;
                Floats total = mass[h][i] * decay[i];
                for (Int j = 0; j < keys; j++) total += scores[j][i] = exp(scores[j][i] - highest);
                mass[h][i] = total;
            }
            if (a.fp8) values = widen_block(values, offsets, keys, dim, wide, width);
            for (Int r = 0; r < count; r += 3) {
                auto add = count - r == 1 ? add_rows<1> : count - r == 2 ? add_rows<2> : add_rows<3>;
                add(rows + r, (float *)decay + r, (float *)scores + r, VECTORS * LANES, values, places, keys, dim);
            }
        }
    }
    for (Int h = 0; h < heads; h++) for (Int r = 0; r < count; r++) {
        Row &row = item.rows[h][first_row + r];
        row.peak = ((float *)peak[h])[r], row.mass = ((float *)mass[h])[r];
    }
}

static void attend(const Attention &a, const Item &item, Int first_row, Int count, Int start, Int stop) {
    if (start >= stop) return;
    if (count <= LANES) return attend<1>(a, item, first_row, count, start, stop);
    // Take one head at a time: with this many rows arithmetic is the limit, and one head's queries fill the L1 cache.
    for (Int h = 0; h < item.heads; h++)
        (count <= 2 * LANES ? attend<2> : attend<3>)(a, {item.kv_head + h, 1, item.rows + h}, first_row, count, start, stop);
}

// Returns how many rows, from the first on, share a prefix of keys. Sets `shared` to its length, in whole key blocks.
static Int sharers(const Attention &a, const Row *rows, Int count, Int &shared) {
    Int taken = 1;
    for (shared = 0; taken < count; taken++) {
        const Row &row = rows[taken];
        if (row.pages == rows[taken - 1].pages) continue;
        Int most = a.window ? 0 : min(shared ? shared : rows->last_key + 1, row.last_key + 1), page = 0;
        while (page * a.page_size < most && row.pages[page] == rows->pages[page]) page++;
        Int common = min(page * a.page_size, most) / KEY_BLOCK * KEY_BLOCK;
        if (!common || 2 * common < shared) break;
        shared = common;
    }
    return taken;
}

// Fills `rows` with the rows `start` to `stop` of a key head, numbered by token and then by query head, and returns how
// many there are. Padding is left out.
static Int list_rows(const Attention &a, Int kv_head, Int start, Int stop, Row *rows) {
    Int group = a.heads / a.kv_heads, count = 0, request = 0;
    for (Int i = start; i < stop; i++) {
        Int token = i / group, head = kv_head * group + i % group, place = (token * a.heads + head) * a.dim;
        memset(a.out + place, 0, 4 * a.dim);
        while (request < a.requests && a.query_starts[request + 1] <= token) request++;
        if (request == a.requests) continue;
        Int length = a.seq_lens[request], position = length - (a.query_starts[request + 1] - token);
        Int last = a.two_way ? length - 1 : min(position + (a.ahead ? a.ahead[token] : 0), length - 1);
        const int32_t *tree = a.tree ? a.tree + token * a.nodes : nullptr;
        if (tree) position = length - a.nodes + tree[0];
        // A finite peak keeps a row that sees no key of a block free of NaN.
        float peak = a.sinks && !(a.sinks[head] < -1e30f) ? a.sinks[head] : -1e30f;
        rows[count++] = {a.q + place, a.out + place, a.page_ids + a.rows[request] * a.pages_stride, head, position,
                         a.window_start(position), last, peak, a.sinks ? 1.f : 0.f,
                         tree, length - a.nodes};
    }
    return count;
}

static void attend_item(const Attention &a, Int kv_head, Int heads, Int start, Int stop) {
    Row all_rows[MOST_HEADS][MOST_ROWS], *rows = all_rows[0];
    Item item = {kv_head, heads, all_rows};
    Int count = 0;
    for (Int h = 0; h < heads; h++) count = list_rows(a, kv_head + h, start, stop, all_rows[h]);
    for (Int r = 0, shared; r < count;) {
        Int end = r + sharers(a, rows + r, count - r, shared);
        attend(a, item, r, end - r, 0, shared);
        for (Int own; r < end; r = own) {
            Int oldest = rows[r].first_key, keys = 0;
            for (own = r; own < end && rows[own].pages == rows[r].pages; own++)
                oldest = min(oldest, rows[own].first_key), keys = max(keys, rows[own].last_key + 1);
            attend(a, item, r, own - r, max(shared, oldest), keys);
        }
    }
    for (Int h = 0; h < heads; h++) for (Row *row = all_rows[h]; row < all_rows[h] + count; row++)
        for (Int d = 0; d < a.dim && row->mass != 0; d += LANES)
            store(row->out + d, load(row->out + d, a.dim - d) / row->mass, a.dim - d);
}

KERNEL(attention, Attention) {
    Int group = a.heads / a.kv_heads, total = a.tokens * group, wanted = 2 * omp_get_num_threads();
    // Decode is limited by memory, which is fastest in long runs. So an item takes as many heads as leave every thread work.
    Int heads = min(min(max(RUN_BYTES / a.head_bytes(), 1), MOST_HEADS), min(a.kv_heads, cdiv(a.tokens * a.kv_heads, wanted)));
    if (a.tokens > 4 * a.requests) heads = 1;
    Int teams = cdiv(a.kv_heads, heads), tokens_each = min(MOST_ROWS / group, cdiv(a.tokens * teams, wanted));
    Int span = tokens_each ? tokens_each * group : MOST_ROWS, parts = cdiv(total, span);
    // Later tokens see more keys, so they go first.
#pragma omp for schedule(dynamic)
    for (Int item = 0; item < parts * teams; item++) {
        Int start = (parts - 1 - item % parts) * span, kv_head = item / parts * heads;
        attend_item(a, kv_head, min(heads, a.kv_heads - kv_head), start, min(start + span, total));
    }
}
