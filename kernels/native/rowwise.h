// Kernels that treat each token alone: norms, activations and the sum of its experts.
#pragma once
#include "vectors.h"

// Returns the sum of a row's squared distances from `mean`.
INLINE float sum_of_squares(const Value *x, Int width, float mean) {
    const Int whole = width / LANES * LANES;
    Floats squares = {};
    for (Int i = 0; i < whole; i += LANES) {
        const Floats centred = load(x + i) - mean;
        squares = fma(centred, centred, squares);
    }
    if (whole < width) {
        const Floats centred = lane_numbers() < (int32_t)(width - whole) ? load(x + whole, width - whole) - mean : Floats{};
        squares = fma(centred, centred, squares);
    }
    return sum(squares);
}

// Normalises one row: by LayerNorm if there is a bias, and otherwise by RMSNorm.
// transformers' RMSNorm ROUNDS_TWICE, before the weight too. Rounding only the result keeps logprobs nearer to float32's.
template <bool ROUNDS_TWICE = false, class Weight, class Output>
static void normalise(const Value *x, const Weight *weight, const Value *bias, Output *out, Int width, float eps) {
    Floats sums = {};
    for (Int i = 0; bias && i < width; i += LANES) sums += load(x + i, width - i);
    const float mean = sum(sums) / width;
    const float unit = 1 / __builtin_sqrtf(sum_of_squares(x, width, mean) / width + eps);
    for (Int i = 0; i < width; i += LANES) {
        const Int left = width - i;
        Floats standard = (load(x + i, left) - mean) * unit;
        if (ROUNDS_TWICE) standard = rounded(standard);
        const Floats scaled = standard * load(weight + i, left);
        store(out + i, bias ? scaled + load(bias + i, left) : scaled, left);
    }
}

static void add_rows(const Value *x, const Value *y, Value *total, Int width) {
    for (Int i = 0; i < width; i += LANES) store(total + i, load(x + i, width - i) + load(y + i, width - i), width - i);
}

// With a `residual`, its sum with x goes to `total`, and that is what is normalised.
struct Norm {
    const Value *x, *residual;
    const char *weight;  // float32 if `weight_size` is 4, as Gemma's is in any model, and otherwise `Value`
    const Value *bias;
    Value *normed, *total;
    Int tokens, width, weight_size;
    double eps;
};

KERNEL(norm, Norm) {
    // The weight has left the caches since the last step, and is needed only in the last pass over a row.
    if (omp_get_thread_num() < a.tokens)
        for (Int i = 0; i < a.width * a.weight_size; i += 64) __builtin_prefetch(a.weight + i);
#pragma omp for nowait
    for (Int token = 0; token < a.tokens; token++) {
        const Int start = token * a.width;
        if (a.residual) add_rows(a.x + start, a.residual + start, a.total + start, a.width);
        const Value *row = (a.residual ? a.total : a.x) + start;
        if (a.weight_size == 4) normalise(row, (const float *)a.weight, a.bias, a.normed + start, a.width, a.eps);
        else normalise(row, (const Value *)a.weight, a.bias, a.normed + start, a.width, a.eps);
    }
}

enum Kind { SILU, GELU, GELU_TANH, RELU, RELU2, CLAMPED };

// Returns the standard normal CDF, which GELU needs, by Abramowitz and Stegun's 7.1.26.
INLINE Floats normal_share(Floats x) {
    const Floats t = 1.f / fma(x < 0.f ? -x : x, all(0.3275911f * 0.70710678f), all(1));
    const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    Floats series = all(1.061405429f);
    UNROLLED for (int i = 0; i < 4; i++) series = fma(series, t, all(terms[i]));
    const Floats tail = 0.5f * t * series * exp(-0.5f * x * x);
    return x < 0.f ? tail : 1.f - tail;
}

// If `gated`, a row of x is twice `width`: the values to activate, and then the factors.
struct Activation {
    const Value *x;
    Value *out;
    Int tokens, width, kind, gated;
    double limit, alpha;
};

// Returns the activation of x, times `up`.
INLINE Floats activate(Int kind, Floats x, Floats up, float alpha) {
    if (kind == SILU) return x / (1.f + exp(-x)) * up;
    if (kind == GELU) return x * normal_share(x) * up;
    if (kind == GELU_TANH) return x / (1.f + exp(-1.59576912f * fma(0.044715f * x * x, x, x))) * up;
    if (kind == CLAMPED) return x / (1.f + exp(-alpha * x)) * (up + 1.f);
    if (kind == RELU2) return (x < 0.f ? Floats{} : x * x) * up;
    return (x < 0.f ? Floats{} : x) * up;
}

// Activates any number of a row's values.
static void activate_any(const Activation &a, const Value *from, Value *to, Int count) {
    const Floats limit = all(a.limit);
    for (Int i = 0; i < count; i += LANES) {
        Floats x = load(from + i, count - i);
        Floats up = a.gated ? load(from + a.width + i, count - i) : all(1);
        if (a.gated && a.limit > 0) {
            x = x > limit ? limit : x;
            up = up > limit ? limit : up < -limit ? -limit : up;
        }
        store(to + i, activate(a.kind, x, up, a.alpha), count - i);
    }
}

// The usual case, SwiGLU on whole vectors, has a loop without branches, whose constants stay in registers.
static void activate_swiglu(const Value *gate, const Value *up, Value *to, Int count) {
    for (Int i = 0; i < count; i += LANES) store(to + i, activate(SILU, load(gate + i), load(up + i), 0));
}

KERNEL(activation, Activation) {
    constexpr Int PIECE = 256;  // so that the threads can share a single token
    const Int pieces = cdiv(a.width, PIECE);
    const bool is_swiglu = a.kind == SILU && a.gated && !(a.limit > 0) && a.width % LANES == 0;
#pragma omp for nowait
    for (Int item = 0; item < a.tokens * pieces; item++) {
        const Int token = item / pieces;
        const Int start = item % pieces * PIECE;
        const Int count = min(PIECE, a.width - start);
        const Value *from = a.x + token * a.width * (a.gated ? 2 : 1) + start;
        Value *to = a.out + token * a.width + start;
        if (is_swiglu) activate_swiglu(from, from + a.width, to, count);
        else activate_any(a, from, to, count);
    }
}

struct Combine {
    const Value *x;
    const float *weights;
    Value *out;
    Int tokens, top_k, width;
};

KERNEL(combine, Combine) {
#pragma omp for nowait
    for (Int token = 0; token < a.tokens; token++)
        for (Int i = 0; i < a.width; i += LANES) {
            Floats total = {};
            for (Int pair = token * a.top_k; pair < (token + 1) * a.top_k; pair++)
                total = fma(all(a.weights[pair]), load(a.x + pair * a.width + i, a.width - i), total);
            store(a.out + token * a.width + i, total, a.width - i);
        }
}

struct Copy {
    const int32_t *from, *from_ids;
    int32_t *to;
    const int32_t *to_ids;
    Int count, words, from_stride, to_stride;
};

KERNEL(copy_pages, Copy) {
#pragma omp for nowait
    for (Int i = 0; i < a.count; i++)
        memcpy(a.to + a.to_ids[i] * a.to_stride, a.from + a.from_ids[i] * a.from_stride, 4 * a.words);
}
