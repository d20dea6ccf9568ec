// The kernels of recurrent layers: the causal convolution, the recurrence and the gated norm.
//
// They take a request's tokens one at a time, in prefill too, so a token's result does not depend on the chunks.
#pragma once
#include "common.h"

namespace families {

// The fields of `StateLayout`. kernels/recurrent/states.py explains them.
struct StateLayout {
    const int32_t *page_ids, *rows, *query_starts, *seq_lens, *tree, *path;
    Int tokens, requests, pages_stride, page_size, writes;
    Int nodes;  // the width of `tree` or of `path`
};

// One request's part of a step. An *offset* counts the run's tokens from 0. A page that there is none of is -1.
struct Run {
    Int first_token, length;
    Int source_page = -1, final_page = -1, snapshot_page = -1;
    Int snapshot_length = 0;  // the tokens before the snapshot
    const int32_t *tree = nullptr, *path = nullptr;
    Int nodes;

    __attribute__((noinline)) Run(const StateLayout &layout, Int request) {
        nodes = layout.nodes;
        first_token = layout.query_starts[request];
        length = layout.query_starts[request + 1] - first_token;
        const Int prefix_length = layout.seq_lens[request] - length;
        // Nothing is read past the end of the inputs, even if they have fewer rows than the step has tokens.
        if (first_token + length > layout.tokens || (layout.tree && length > nodes)) length = 0;
        if (!length) return;
        if (layout.tree) tree = layout.tree + first_token * nodes;
        if (layout.path) {  // its last token is repeated to fill the row
            path = layout.path + request * nodes;
            for (length = 1; length < nodes && path[length] > path[length - 1];) length++;
        }
        const int32_t *pages = layout.page_ids + layout.rows[request] * layout.pages_stride;
        if (prefix_length) source_page = pages[(prefix_length - 1) / layout.page_size];
        if (!layout.writes) return;
        const Int last_column = (prefix_length + length - 1) / layout.page_size;
        final_page = pages[last_column];
        snapshot_length = max(last_column * layout.page_size - prefix_length, 0);
        if (snapshot_length) snapshot_page = pages[last_column - 1];
    }

    // Returns the index in the step of the token at an offset.
    Int token(Int offset) const { return path ? path[offset] : first_token + offset; }

    // Returns the offset of the token that one follows: in a tree, its parent. Earlier steps' tokens have negative ones.
    Int previous(Int offset) const {
        if (!tree || offset <= 0) return offset - 1;
        Int parent = offset - 1;
        while (parent > 0 && tree[offset * nodes + parent] != 1) parent--;
        return parent;
    }
};

// Zeroes the output's rows that belong to no request. All threads call it, and one does the work.
static void clear_padding(const StateLayout &layout, Value *out, Int width) {
    const Int num_real = min(layout.query_starts[layout.requests], layout.tokens);
    if (out && !omp_get_thread_num())
        memset((void *)(out + num_real * width), 0, sizeof(Value) * (layout.tokens - num_real) * width);
}

// The arguments of `causal_convolution` (kernels/recurrent/convolution.py). With a path there is no `out`.
struct Convolution {
    const Value *x, *weight, *bias, *gate; Value *tails, *out;
    StateLayout layout;
    Int channels, taps, x_stride, gate_stride;
};

constexpr Int CHANNEL_BLOCK = 1024;

// Some neighbouring channels of one request's convolution.
struct ChannelBlock {
    const Convolution &a;
    const Run &run;
    Int first, count;

    Value *tail_row(Int page, Int row) const { return a.tails + (page * (a.taps - 1) + row) * a.channels + first; }

    // Returns the inputs at an offset, or null for those before the request began, which are zeros.
    const Value *inputs(Int offset) const {
        if (offset >= 0) return a.x + run.token(offset) * a.x_stride + first;
        return run.source_page < 0 ? nullptr : tail_row(run.source_page, a.taps - 1 + offset);
    }

    void convolve(Int offset) const {
        Floats sums[CHANNEL_BLOCK / LANES];
        for (Int i = 0; i < count; i += LANES) sums[i / LANES] = a.bias ? load(a.bias + first + i, count - i) : Floats{};
        for (Int tap = a.taps - 1, source = offset; tap >= 0; tap--, source = run.previous(source)) {
            const Value *x = inputs(source);
            const Value *weight = a.weight + tap * a.channels + first;
            for (Int i = 0; x && i < count; i += LANES)
                sums[i / LANES] = fma(load(x + i, count - i), load(weight + i, count - i), sums[i / LANES]);
        }
        const Value *gate = a.gate ? a.gate + run.token(offset) * a.gate_stride + first : nullptr;
        Value *out = a.out + run.token(offset) * a.channels + first;
        for (Int i = 0; i < count; i += LANES) {
            Floats total = sums[i / LANES];
            store(out + i, gate ? total * load(gate + i, count - i) : total / (1.f + exp(-total)), count - i);
        }
    }

    // Writes the tail that follows `length` tokens. The page may be the source: a row is read before it is overwritten.
    __attribute__((noinline)) void write_tail(Int page, Int length) const {
        for (Int row = 0; page >= 0 && row < a.taps - 1; row++) {
            const Value *x = inputs(length - (a.taps - 1) + row);
            if (x) memcpy(tail_row(page, row), x, sizeof(Value) * count);
            else memset((void *)tail_row(page, row), 0, sizeof(Value) * count);
        }
    }
};

KERNEL(causal_convolution, Convolution) {
    const Int blocks = cdiv(a.channels, CHANNEL_BLOCK);
    clear_padding(a.layout, a.out, a.channels);
#pragma omp for schedule(dynamic) nowait
    for (Int item = 0; item < a.layout.requests * blocks; item++) {
        const Run run(a.layout, item / blocks);
        const Int first = item % blocks * CHANNEL_BLOCK;
        const ChannelBlock block = {a, run, first, min(CHANNEL_BLOCK, a.channels - first)};
        for (Int offset = 0; a.out && offset < run.length; offset++) block.convolve(offset);
        // The snapshot comes last, because its page may be the source, which the final tail may need.
        block.write_tail(run.final_page, run.length);
        block.write_tail(run.snapshot_page, run.snapshot_length);
    }
}

// The arguments of `recurrence` (kernels/recurrent/op.py). With `betas` it is the delta rule, and otherwise Mamba-2.
struct Recurrence {
    const Value *q, *k, *v, *steps, *betas; const float *log_rates, *step_bias, *skip; float *states; Value *out;
    StateLayout layout;
    Int heads, key_heads, key_dim, value_dim, channel_decay, q_stride, k_stride, v_stride, steps_stride, betas_stride;
    double least_step, most_step;
};

constexpr float L2_NORM_EPS = 1e-6f;
constexpr int STATE_ROWS = 4;  // the rows of a state that are advanced together
constexpr Int PREFETCHED_FLOATS = 1024;  // how far ahead of those rows the state is fetched

// What one token does to one head's state, in float32.
struct HeadUpdate {
    Scratch<float> query, key, decays, decayed_key;  // [key_dim]
    Scratch<float> value, output;                    // [value_dim]
    float gain = 0;                                  // the sigmoid of beta, or Mamba's time step

    explicit HeadUpdate(const Recurrence &a)
        : query(a.key_dim), key(a.key_dim), decays(a.key_dim), decayed_key(a.key_dim), value(a.value_dim),
          output(a.value_dim) {}
};

static Floats time_steps(const Recurrence &a, Floats biased_steps) {
    Floats steps = softplus(biased_steps);
    steps = steps < (float)a.least_step ? all(a.least_step) : steps;
    return steps > (float)a.most_step ? all(a.most_step) : steps;
}

static void prepare_update(const Recurrence &a, Int token, Int head, HeadUpdate &update) {
    const Int dim = a.key_dim;
    const Int key_head = head / (a.heads / a.key_heads);
    convert<Value, float>(a.q + token * a.q_stride + key_head * dim, update.query, dim);
    convert<Value, float>(a.k + token * a.k_stride + key_head * dim, update.key, dim);
    convert<Value, float>(a.v + token * a.v_stride + head * a.value_dim, update.value, a.value_dim);

    const Value *steps = a.steps + token * a.steps_stride;
    const float rate = __builtin_expf(a.log_rates[head]);
    if (a.channel_decay) {
        for (Int i = 0; i < dim; i += LANES) {
            Floats biased = load(steps + head * dim + i, dim - i) + load(a.step_bias + head * dim + i, dim - i);
            store(update.decays + i, exp(time_steps(a, biased) * -rate), dim - i);
        }
    } else {
        Floats step = time_steps(a, all((float)steps[head] + a.step_bias[head]));
        Floats decay = exp(step * -rate);
        for (Int i = 0; i < dim; i += LANES) store(update.decays + i, decay, dim - i);
        update.gain = step[0];
    }
    if (!a.betas) return;

    update.gain = logistic(all(a.betas[token * a.betas_stride + head]))[0];
    scale_row(update.query, dim, 1 / __builtin_sqrtf((sum_of_squares(update.query, dim) + L2_NORM_EPS) * dim));
    scale_row(update.key, dim, 1 / __builtin_sqrtf(sum_of_squares(update.key, dim) + L2_NORM_EPS));
    for (Int i = 0; i < dim; i += LANES)
        store(update.decayed_key + i, load(update.key + i, dim - i) * load(update.decays + i, dim - i), dim - i);
}

// Advances ROWS rows of a state, from `row` on, and writes their outputs. `from` and `to` may be the same state.
// WHOLE says that a row is a whole number of vectors, which spares the loops their tests.
template <int ROWS, bool WHOLE>
static void advance_rows(const Recurrence &a, const HeadUpdate &update, const float *from, float *to, Int row) {
    const Int dim = a.key_dim;
    const float *query = update.query, *key = update.key, *decays = update.decays, *decayed_key = update.decayed_key;
    from += row * dim;
    to += row * dim;

    // The delta rule corrects the value by what the decayed state already recalls for the key.
    Floats recalled[4] = {};
    for (Int i = 0; a.betas && i < dim; i += LANES) {
        const Int left = WHOLE ? LANES : dim - i;
        Floats keys = load(decayed_key + i, left);
        UNROLLED for (int r = 0; r < ROWS; r++) recalled[r] = fma(load(from + r * dim + i, left), keys, recalled[r]);
    }
    const __m128 recalled_values = sum_each(recalled);
    Floats changes[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) changes[r] = all(update.gain * (update.value[row + r] - recalled_values[r]));

    Floats products[4] = {};
    for (Int i = 0; i < dim; i += LANES) {
        const Int left = WHOLE ? LANES : dim - i;
        Floats queries = load(query + i, left), keys = load(key + i, left), decay = load(decays + i, left);
        for (int line = 0; line < ROWS * LANES; line += 16) __builtin_prefetch(from + PREFETCHED_FLOATS + ROWS * i + line);
        Floats states[ROWS];
        UNROLLED for (int r = 0; r < ROWS; r++) states[r] = fma(changes[r], keys, load(from + r * dim + i, left) * decay);
        UNROLLED for (int r = 0; r < ROWS; r++) {
            store(to + r * dim + i, states[r], left);
            products[r] = fma(states[r], queries, products[r]);
        }
    }
    const __m128 outputs = sum_each(products);
    memcpy(update.output + row, &outputs, sizeof(float) * ROWS);
}

static void advance_head(const Recurrence &a, Int token, Int head, const float *from, float *to, HeadUpdate &update) {
    prepare_update(a, token, head, update);
    Int row = 0;
    for (; a.key_dim % LANES == 0 && row + STATE_ROWS <= a.value_dim; row += STATE_ROWS)
        advance_rows<STATE_ROWS, true>(a, update, from, to, row);
    for (; row < a.value_dim; row++) advance_rows<1, false>(a, update, from, to, row);
    if (!a.out) return;

    Value *out = a.out + (token * a.heads + head) * a.value_dim;
    for (Int i = 0; i < a.value_dim; i += LANES) {
        const Int left = a.value_dim - i;
        Floats output = load(update.output + i, left);
        store(out + i, a.skip ? fma(all(a.skip[head]), load(update.value + i, left), output) : output, left);
    }
}

KERNEL(recurrence, Recurrence) {
    const Int state_size = a.value_dim * a.key_dim;
    HeadUpdate update(a);
    // Draft tokens leave the pool as it is. A chain of them needs one state of its own, and a tree one for each node.
    Scratch<float> draft_states(a.layout.writes ? 0 : state_size * (a.layout.tree ? a.layout.nodes : 1));
    clear_padding(a.layout, a.out, a.heads * a.value_dim);
#pragma omp for schedule(dynamic) nowait
    for (Int item = 0; item < a.layout.requests * a.heads; item++) {
        const Run run(a.layout, item / a.heads);
        const Int head = item % a.heads;
        auto pooled_state = [&](Int page) { return a.states + (page * a.heads + head) * state_size; };
        auto state_after = [&](Int offset) {
            return a.layout.writes ? pooled_state(run.final_page) : draft_states + (run.tree ? offset * state_size : 0);
        };
        for (Int offset = 0; offset < run.length; offset++) {
            float *state = state_after(offset);
            const float *before = state;
            if (offset > 0) before = state_after(run.previous(offset));
            else if (run.source_page >= 0) before = pooled_state(run.source_page);
            else memset(state, 0, sizeof(float) * state_size);
            advance_head(a, run.token(offset), head, before, state, update);
            if (offset + 1 == run.snapshot_length)
                memmove(pooled_state(run.snapshot_page), state, sizeof(float) * state_size);
        }
    }
}

// The arguments of `gated_rms_norm` (kernels/layers/gated_norm.py). The weight repeats after `weighted_groups`.
struct GatedNorm {
    const Value *x, *gate, *weight; const float *mean_squares; Value *out;
    Int tokens, groups, size, weighted_groups, gate_stride, gate_first, sigmoid;
    double eps;
};

KERNEL(gated_rms_norm, GatedNorm) {
    const Int size = a.size;
    Scratch<float> norm_inputs(size), gated(size);
#pragma omp for nowait
    for (Int item = 0; item < a.tokens * a.groups; item++) {
        const Int token = item / a.groups, group = item % a.groups;
        const Value *gate = a.gate + token * a.gate_stride + group * size;
        for (Int i = 0; i < size; i += LANES) {
            Floats x = load(a.x + item * size + i, size - i);
            Floats logits = load(gate + i, size - i);
            Floats product = x * ((a.sigmoid ? all(1) : logits) / (1.f + exp(-logits)));
            store(gated + i, product, size - i);
            store(norm_inputs + i, a.gate_first ? product : x, size - i);
        }
        if (!a.weight) {
            convert<float, Value>(gated, a.out + item * size, size);
            continue;
        }
        const float mean_square = a.mean_squares ? a.mean_squares[token] : sum_of_squares(norm_inputs, size) / size;
        const float factor = inverse_rms(mean_square, a.eps);
        const Value *weight = a.weight + group % a.weighted_groups * size;
        for (Int i = 0; i < size; i += LANES)
            store(a.out + item * size + i, load(gated + i, size - i) * factor * load(weight + i, size - i), size - i);
    }
}

}  // namespace families
