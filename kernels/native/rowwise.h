// Kernels that treat each token alone: norms, activations and the sum of its experts.
#pragma once
#include "vectors.h"

// Normalises one row: by LayerNorm if there is a bias, and otherwise by RMSNorm.
template <class Weight, class Output>
static void normalise(const Value *x, const Weight *weight, const Value *bias, Output *out, Int width, float eps) {
    Floats sums = {}, squares = {}, lanes = {};
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    for (Int i = 0; bias && i < width; i += LANES) sums += load(x + i, width - i);
    float mean = sum(sums) / width;
    for (Int i = 0; i < width; i += LANES) {
        Floats centred = lanes < (float)(width - i) ? load(x + i, width - i) - mean : Floats{};
        squares = fma(centred, centred, squares);
    }
    float unit = 1 / __builtin_sqrtf(sum(squares) / width + eps);
    for (Int i = 0; i < width; i += LANES) {
        Floats standard = (load(x + i, width - i) - mean) * unit;
        if (!bias && sizeof(Weight) == 2) standard = rounded(standard);  // as transformers' RMSNorm does
        Floats scaled = standard * load(weight + i, width - i);
        store(out + i, bias ? scaled + load(bias + i, width - i) : scaled, width - i);
    }
}

struct Norm { const Value *x, *residual, *weight, *bias; Value *normed, *total; Int tokens, width; double eps; };

KERNEL(norm, Norm) {
#pragma omp for
    for (Int token = 0; token < a.tokens; token++) {
        Int start = token * a.width, stop = start + a.width;
        for (Int i = start; a.residual && i < stop; i += LANES)
            store(a.total + i, load(a.x + i, stop - i) + load(a.residual + i, stop - i), stop - i);
        normalise((a.residual ? a.total : a.x) + start, a.weight, a.bias, a.normed + start, a.width, a.eps);
    }
}

enum Kind { SILU, GELU, GELU_TANH, RELU, RELU2, CLAMPED };

// Returns the standard normal CDF, which GELU needs, by Abramowitz and Stegun's 7.1.26.
INLINE Floats normal_share(Floats x) {
    Floats t = 1.f / fma(x < 0.f ? -x : x, all(0.3275911f * 0.70710678f), all(1)), series = all(1.061405429f);
    const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    UNROLLED for (int i = 0; i < 4; i++) series = fma(series, t, all(terms[i]));
    Floats tail = 0.5f * t * series * exp(-0.5f * x * x);
    return x < 0.f ? tail : 1.f - tail;
}

struct Activation { const Value *x; Value *out; Int tokens, width, kind, gated; double limit, alpha; };

KERNEL(activation, Activation) {
    const Int piece = 256, pieces = cdiv(a.width, piece);
    const Floats limit = all(a.limit);
#pragma omp for
    for (Int item = 0; item < a.tokens * pieces; item++) {
        Int token = item / pieces, start = item % pieces * piece, stop = min(start + piece, a.width);
        const Value *row = a.x + (token * a.width << a.gated);
        for (Int i = start; i < stop; i += LANES) {
            Floats x = load(row + i, stop - i), up = a.gated ? load(row + a.width + i, stop - i) : all(1);
            if (a.gated && a.limit > 0) x = x > limit ? limit : x, up = up > limit ? limit : up < -limit ? -limit : up;
            if (a.kind == SILU) x /= 1.f + exp(-x);
            else if (a.kind == GELU) x *= normal_share(x);
            else if (a.kind == GELU_TANH) x /= 1.f + exp(-1.59576912f * fma(0.044715f * x * x, x, x));
            else if (a.kind == CLAMPED) x /= 1.f + exp(-(float)a.alpha * x), up += 1.f;
            else x = x < 0.f ? Floats{} : a.kind == RELU2 ? x * x : x;
            store(a.out + token * a.width + i, x * up, stop - i);
        }
    }
}

struct Combine { const Value *x; const float *weights; Value *out; Int tokens, top_k, width; };

KERNEL(combine, Combine) {
#pragma omp for
    for (Int token = 0; token < a.tokens; token++)
        for (Int i = 0; i < a.width; i += LANES) {
            Floats total = {};
            for (Int pair = token * a.top_k; pair < (token + 1) * a.top_k; pair++)
                total = fma(all(a.weights[pair]), load(a.x + pair * a.width + i, a.width - i), total);
            store(a.out + token * a.width + i, total, a.width - i);
        }
}

struct Copy { const int32_t *from, *from_ids; int32_t *to; const int32_t *to_ids; Int count, words, from_stride, to_stride; };

KERNEL(copy_pages, Copy) {
#pragma omp for
    for (Int i = 0; i < a.count; i++)
        memcpy(a.to + a.to_ids[i] * a.to_stride, a.from + a.from_ids[i] * a.from_stride, 4 * a.words);
}
