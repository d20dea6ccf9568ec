// The kernels of multi-head latent attention (MLA): the cache write, the per-head products and both forms of attention.
#pragma once
#include "../fp8.h"
#include "row_products.h"

namespace families {

// Rotates `rope` columns in place, as kernels/mla/rope.py defines it.
static __attribute__((noinline)) void apply_rope(float *x, const float *cos_sin, Int rope, bool interleaved) {
    const Int pairs = rope / 2;
    for (Int pair = 0; pair < pairs; pair++) {
        float &first = x[interleaved ? 2 * pair : pair];
        float &second = x[interleaved ? 2 * pair + 1 : pairs + pair];
        const float cos = cos_sin[pair], sin = cos_sin[pairs + pair];
        const float rotated_first = first * cos - second * sin;
        second = second * cos + first * sin;
        first = rotated_first;
    }
}

// Applies RMSNorm in place, and then a gain. It rounds to the model's dtype wherever the op's reference does.
static __attribute__((noinline)) void norm_latent(float *x, const Value *weight, Int width, float eps, float gain) {
    const float factor = inverse_rms(sum_of_squares(x, width) / width, eps);
    for (Int i = 0; i < width; i += LANES) {
        Floats unit = rounded(load(x + i, width - i) * factor);
        store(x + i, rounded(unit * load(weight + i, width - i)) * gain, width - i);
    }
}

// The arguments of `latent_cache` (kernels/mla/cache_write.py).
struct LatentWrite {
    const Value *down; const float *cos_sin; const int32_t *slots; void *cache; const Value *q_norm, *kv_norm; Value *out;
    Int tokens, q_rank, kv_rank, rope, interleaved, fp8;
    double eps, gain;
};

KERNEL(latent_cache, LatentWrite) {
    const Int width = a.kv_rank + a.rope;
    Scratch<float> row(max(width, a.q_rank));
#pragma omp for nowait
    for (Int token = 0; token < a.tokens; token++) {
        const Value *down = a.down + token * (a.q_rank + width);
        if (a.q_norm) {
            convert<Value, float>(down, row, a.q_rank);
            norm_latent(row, a.q_norm, a.q_rank, a.eps, 1);
            convert<float, Value>(row, a.out + token * a.q_rank, a.q_rank);
        }
        const Int slot = a.slots[token];
        if (slot < 0) continue;
        convert<Value, float>(down + a.q_rank, row, width);
        norm_latent(row, a.kv_norm, a.kv_rank, a.eps, a.gain);
        apply_rope(row + a.kv_rank, a.cos_sin + token * a.rope, a.rope, a.interleaved);
        if (a.fp8) {
            for (Int i = 0; IS_BFLOAT16 && i < width; i++) row[i] = Value(row[i]);
            narrow<float>(row, (uint8_t *)a.cache + slot * width, width);
        } else convert<float, Value>(row, (Value *)a.cache + slot * width, width);
    }
}

// The arguments of `head_linear` (kernels/mla/head_linear.py). `row_stride` is that of the weight's second axis.
struct HeadLinear {
    const Value *x, *weight; const float *cos_sin; Value *out;
    Int tokens, heads, inputs, outputs, rope, interleaved, transposed, token_stride, head_stride, matrix_stride, row_stride;
};

constexpr Int TOKEN_BLOCK = 32;
// The rows of a transposed weight that are read side by side. Many more would evict each other from the L1 cache.
constexpr Int INPUT_BLOCK = 12;

// Computes out [tokens, outputs] = x [tokens, inputs] @ weight.
static void multiply_transposed(const HeadLinear &a, Matrix x, Int tokens, const Value *weight, Matrix out) {
    auto block_from = [&](Int input) {
        return RowBlock(weight + input * a.row_stride, a.row_stride, min(INPUT_BLOCK, a.inputs - input));
    };
    memset(out.data, 0, sizeof(float) * tokens * out.stride);
    for (Int input = 0; input < a.inputs; input += INPUT_BLOCK)
        add_weighted_rows(x.from(0, input), tokens, block_from(input), block_from(input + INPUT_BLOCK), a.outputs, out);
}

KERNEL(head_linear, HeadLinear) {
    const Int blocks = cdiv(a.tokens, TOKEN_BLOCK), most_tokens = min(a.tokens, TOKEN_BLOCK);
    const Int in_width = a.inputs + a.rope, out_width = a.outputs + a.rope;
    Scratch<float> inputs(most_tokens * in_width), outputs(most_tokens * out_width);
    const Matrix x = {inputs, in_width}, out = {outputs, out_width};
#pragma omp for schedule(dynamic) nowait
    for (Int item = 0; item < a.heads * blocks; item++) {
        const Int head = item / blocks, first = item % blocks * TOKEN_BLOCK;
        const Int tokens = min(TOKEN_BLOCK, a.tokens - first);
        for (Int i = 0; i < tokens; i++) convert(a.x + (first + i) * a.token_stride + head * a.head_stride, x[i], in_width);
        const Value *weight = a.weight + head * a.matrix_stride;
        if (a.transposed) multiply_transposed(a, x, tokens, weight, out);
        else dot_weight(x, tokens, weight, a.row_stride, a.outputs, a.inputs, out);
        for (Int i = 0; i < tokens; i++) {
            memcpy(out[i] + a.outputs, x[i] + a.inputs, sizeof(float) * a.rope);
            apply_rope(out[i] + a.outputs, a.cos_sin + (first + i) * a.rope, a.rope, a.interleaved);
            convert(out[i], a.out + ((first + i) * a.heads + head) * out_width, out_width);
        }
    }
}

constexpr Int QUERY_BLOCK = 16;
constexpr float LOWEST_PEAK = -1e30f;  // it is finite, which keeps a query that sees nothing free of NaN

// Queries that attend to one block of keys after another, with an online softmax.
struct Queries {
    Int key_width, value_width;
    Scratch<float> vectors;  // [queries, key_width], times the scale of the scores
    Scratch<float> sums;     // [queries, value_width]: the values so far, each times exp(score - peak)
    Scratch<float> peaks;    // the highest score so far
    Scratch<float> masses;   // the sum of exp(score - peak)

    Queries(Int count, Int key_width, Int value_width)
        : key_width(key_width), value_width(value_width), vectors(count * key_width), sums(count * value_width),
          peaks(count), masses(count) {}

    // Starts a query that has seen no key, and returns its vector, which is yet to be scaled.
    __attribute__((noinline)) float *start(Int query, const Value *vector) {
        convert(vector, vectors + query * key_width, key_width);
        memset(sums + query * value_width, 0, sizeof(float) * value_width);
        peaks[query] = LOWEST_PEAK;
        masses[query] = 0;
        return vectors + query * key_width;
    }

    // Turns a query's scores [BLOCK_ROWS], of which it sees the first `seen`, into the weights of their values.
    void weigh(Int query, float *scores, Int seen) {
        for (Int j = seen; j < BLOCK_ROWS; j++) scores[j] = -INFINITE;
        Floats highest = all(peaks[query]);
        for (Int j = 0; j < BLOCK_ROWS; j += LANES) highest = load(scores + j) > highest ? load(scores + j) : highest;
        float peak = highest[0];
        UNROLLED for (int lane = 1; lane < LANES; lane++) peak = highest[lane] > peak ? highest[lane] : peak;
        if (peak > peaks[query]) {
            const float gap = peaks[query] - peak;
            const float decay = gap < -80 ? 0 : __builtin_expf(gap);
            scale_row(sums + query * value_width, value_width, decay);
            masses[query] *= decay;
            peaks[query] = peak;
        }
        Floats totals = {};
        for (Int j = 0; j < BLOCK_ROWS; j += LANES) {
            Floats weights = exp(load(scores + j) - peak);
            store(scores + j, weights);
            totals += weights;
        }
        masses[query] += sum(totals);
    }

    // Lets up to QUERY_BLOCK queries attend to a block. The first sees `seen` keys, and each later query one more.
    __attribute__((noinline)) void attend(
        Int first, Int count, const RowBlock &keys, const RowBlock &values, Int seen, const RowBlock &next
    ) {
        alignas(64) float block_scores[QUERY_BLOCK * BLOCK_ROWS];
        const Matrix scores = {block_scores, BLOCK_ROWS};
        dot_rows({vectors + first * key_width, key_width}, count, keys, key_width, scores);
        for (Int i = 0; i < count; i++) weigh(first + i, scores[i], min(seen + i, keys.count));
        add_weighted_rows(scores, count, values, next, value_width, {sums + first * value_width, value_width});
    }

    // Writes a query's output, and returns the log-sum-exp of its scores.
    __attribute__((noinline)) float finish(Int query, Value *out) {
        const float mass = masses[query];
        if (mass != 0) scale_row(sums + query * value_width, value_width, 1 / mass);
        convert(sums + query * value_width, out, value_width);
        return peaks[query] + __builtin_logf(mass);
    }
};

// A paged cache of latents, and the requests of a step, as `attention` takes them.
struct LatentPages {
    const char *cache; const int32_t *page_ids, *rows, *query_starts, *seq_lens;
    Int requests, pages_stride, page_size, page_entries, width, fp8;

    // Returns the entry at a position. An entry stands for `ratio` tokens.
    const char *entry(Int request, Int position, Int ratio) const {
        const Int page = page_ids[rows[request] * pages_stride + position / page_size];
        return cache + (page * page_entries + position % page_size / ratio) * width * (fp8 ? 1 : sizeof(Value));
    }

    // Converts an entry to float32. `to` needs room for FP8_RUN numbers more.
    __attribute__((noinline)) void read(const char *entry, float *to) const {
        if (fp8) widen(entry, to, width);
        else convert((const Value *)entry, to, width);
    }

    // Returns the request that a token belongs to, or `requests` for padding.
    Int request_of(Int token) const {
        Int low = 0, high = requests;
        while (low < high) {
            const Int middle = (low + high) / 2;
            if (query_starts[middle + 1] <= token) low = middle + 1;
            else high = middle;
        }
        return low;
    }
};

// The arguments of `latent_attention` (kernels/mla/op.py).
struct LatentAttention {
    const Value *q; const int32_t *selected, *tree; const float *sinks; Value *out; float *lse;
    LatentPages pages;
    Int tokens, heads, value_width, window, ratio, num_selected, nodes;
    double scale;
};

// Lists the entries that one token sees, a block at a time.
class VisibleEntries {
    const LatentAttention &a;
    const int32_t *selected, *tree;
    Int request, tree_root;
    Int last_position;   // where the token lies in the cache
    Int query_position;  // where it lies in its text, which in a tree may be earlier
    Int next, end;       // the candidates that are left: entries, or with `selected` places in that list

    bool sees(Int position) const {
        if (position < 0 || position > last_position) return false;
        const Int distance = position < tree_root ? query_position - position : tree[position - tree_root];
        return distance >= 0 && (!a.window || distance < a.window);
    }

  public:
    VisibleEntries(const LatentAttention &a, Int token, Int request) : a(a), request(request) {
        const Int seq_len = a.pages.seq_lens[request];
        selected = a.selected ? a.selected + token * a.num_selected : nullptr;
        tree = a.tree ? a.tree + token * a.nodes : nullptr;
        tree_root = seq_len - a.nodes;
        last_position = seq_len - (a.pages.query_starts[request + 1] - token);
        query_position = tree ? tree_root + tree[0] : last_position;
        next = selected || !a.window ? 0 : max(query_position - a.window + 1, 0) / a.ratio;
        end = selected ? a.num_selected : (last_position + 1) / a.ratio;
    }

    // Returns the next block, which is empty after the last. With an FP8 cache, its rows are not yet of type `Value`.
    __attribute__((noinline)) RowBlock take() {
        RowBlock block;
        for (; next < end && block.count < BLOCK_ROWS; next++) {
            const Int position = ((selected ? selected[next] : next) + 1) * a.ratio - 1;
            if (sees(position)) block.rows[block.count++] = (const Value *)a.pages.entry(request, position, a.ratio);
        }
        return block;
    }
};

// Lets the first `heads` queries attend to all that a token sees.
static void attend_latents(const LatentAttention &a, Int token, Int request, Queries &queries, Int heads) {
    const Int width = a.pages.width;
    Scratch<float> entry(a.pages.fp8 ? width + FP8_RUN : 0);
    Scratch<Value> widened(a.pages.fp8 ? BLOCK_ROWS * width : 0);
    VisibleEntries entries(a, token, request);
    for (RowBlock block = entries.take(), next; block.count; block = next) {
        next = entries.take();
        for (Int j = 0; a.pages.fp8 && j < block.count; j++) {
            a.pages.read((const char *)block.rows[j], entry);
            convert<float, Value>(entry, widened + j * width, width);
            block.rows[j] = widened + j * width;
        }
        queries.attend(0, heads, block, block, block.count, next);
    }
}

KERNEL(latent_attention, LatentAttention) {
    // Heads in one item share their reads of the cache, so it takes as many as leave every thread work.
    Int item_heads = QUERY_BLOCK;
    while (item_heads > 4 && a.tokens * cdiv(a.heads, item_heads) < omp_get_num_threads()) item_heads /= 2;
    const Int parts = cdiv(a.heads, item_heads), width = a.pages.width;
    Queries queries(item_heads, width, a.value_width);
#pragma omp for schedule(dynamic) nowait
    for (Int item = 0; item < a.tokens * parts; item++) {
        const Int token = item / parts, first_head = item % parts * item_heads;
        const Int heads = min(item_heads, a.heads - first_head);
        const Int first_row = token * a.heads + first_head;
        const Int request = a.pages.request_of(token);
        const bool is_real = request < a.pages.requests;
        for (Int i = 0; i < heads; i++) {
            scale_row(queries.start(i, a.q + (first_row + i) * width), width, a.scale);
            if (is_real && a.sinks && !(a.sinks[first_head + i] < LOWEST_PEAK)) {
                queries.peaks[i] = a.sinks[first_head + i];
                queries.masses[i] = 1;
            }
        }
        if (is_real) attend_latents(a, token, request, queries, heads);
        for (Int i = 0; i < heads; i++) a.lse[first_row + i] = queries.finish(i, a.out + (first_row + i) * a.value_width);
    }
}

// The arguments of `expanded_attention` (kernels/mla/prefill.py).
struct ExpandedAttention {
    const Value *q; const float *cos_sin; const Value *weight; Value *out;
    LatentPages pages;
    Int tokens, heads, nope, rope, value, first_request, interleaved, token_stride;
    double scale;
};

// One head's keys and values at a block of positions.
class Expansion {
    const ExpandedAttention &a;
    const Int latent_stride, row_width;
    Scratch<float> latents, products;
    Scratch<Value> rows;  // each has a key and then its value

  public:
    RowBlock keys, values;

    explicit Expansion(const ExpandedAttention &a)
        : a(a), latent_stride(a.pages.width + FP8_RUN), row_width(a.nope + a.rope + a.value),
          latents(BLOCK_ROWS * latent_stride), products(BLOCK_ROWS * (a.nope + a.value)), rows(BLOCK_ROWS * row_width) {}

    void expand(Int request, Int head, Int first_position, Int count) {
        const Int rank = a.pages.width - a.rope, outputs = a.nope + a.value;
        const Matrix x = {latents, latent_stride}, out = {products, outputs};
        for (Int j = 0; j < count; j++) a.pages.read(a.pages.entry(request, first_position + j, 1), x[j]);
        dot_weight(x, count, a.weight + head * outputs * rank, rank, outputs, rank, out);
        for (Int j = 0; j < count; j++) {
            Value *row = rows + j * row_width;
            convert(out[j], row, a.nope);
            convert(x[j] + rank, row + a.nope, a.rope);
            convert(out[j] + a.nope, row + a.nope + a.rope, a.value);
        }
        keys = RowBlock(rows, row_width, count);
        values = RowBlock(rows + a.nope + a.rope, row_width, count);
    }
};

// Computes one head of one request. Each block of keys is expanded once, and all later queries then attend to it.
static void attend_expanded(const ExpandedAttention &a, Int request, Int head, Expansion &expansion) {
    const Int first_token = a.pages.query_starts[request], seq_len = a.pages.seq_lens[request];
    const Int query_len = a.pages.query_starts[request + 1] - first_token;
    const Int prefix_len = seq_len - query_len, key_width = a.nope + a.rope;
    if (!query_len || first_token + query_len > a.tokens) return;
    Queries queries(query_len, key_width, a.value);
    for (Int i = 0; i < query_len; i++) {
        float *query = queries.start(i, a.q + (first_token + i) * a.token_stride + head * key_width);
        apply_rope(query + a.nope, a.cos_sin + (first_token + i) * a.rope, a.rope, a.interleaved);
        scale_row(query, key_width, a.scale);
    }
    const RowBlock nothing;
    for (Int position = 0; position < seq_len; position += BLOCK_ROWS) {
        expansion.expand(request, head, position, min(BLOCK_ROWS, seq_len - position));
        for (Int first = max(position - prefix_len, 0); first < query_len; first += QUERY_BLOCK) {
            const Int seen = prefix_len + first - position + 1;
            queries.attend(first, min(QUERY_BLOCK, query_len - first), expansion.keys, expansion.values, seen, nothing);
        }
    }
    for (Int i = 0; i < query_len; i++) queries.finish(i, a.out + ((first_token + i) * a.heads + head) * a.value);
}

KERNEL(expanded_attention, ExpandedAttention) {
    if (!omp_get_thread_num()) {  // zeros for the earlier requests, and for padding
        const Int start = min(a.pages.query_starts[a.first_request], a.tokens);
        const Int stop = min(a.pages.query_starts[a.pages.requests], a.tokens);
        const Int token_bytes = sizeof(Value) * a.heads * a.value;
        memset((char *)a.out, 0, start * token_bytes);
        memset((char *)a.out + stop * token_bytes, 0, (a.tokens - stop) * token_bytes);
    }
    Expansion expansion(a);
#pragma omp for schedule(dynamic) nowait
    for (Int item = a.first_request * a.heads; item < a.pages.requests * a.heads; item++)
        attend_expanded(a, item / a.heads, item % a.heads, expansion);
}

}  // namespace families
