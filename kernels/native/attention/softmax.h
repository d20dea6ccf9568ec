// The online softmax: turns a block's scores into weights, relative to the highest score that a row has met so far.
#pragma once
#include "blocks.h"

namespace paged_attention {

constexpr float HIDDEN = -__builtin_inff();
// A row's peak before its first key. It is finite, so that a row that sees no key of a block gets no NaN.
constexpr float LOWEST_PEAK = -1e30f;

INLINE Floats larger(Floats x, Floats y) { return x > y ? x : y; }

INLINE float largest_lane(Floats x) {
    const __m128 *quarters = (const __m128 *)&x;
    __m128 four = quarters[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) four = _mm_max_ps(four, quarters[i]);
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

// Returns exp(x) for x <= 0, in fewer steps than `exp` takes. It is exactly 1 at 0, and 0 below -80. A NaN stays NaN.
INLINE Floats exp_below_zero(Floats x) {
    // x * log2(e) = whole + fraction. Adding `shift` rounds it, and leaves the exponent of 2^whole in the lowest bits.
    const Floats log2_e = all(1.44269504f);
    const Floats shift = all(0x1.8p23f + 127);
    Floats shifted = fma(x, log2_e, shift);
    Floats fraction = fma(x, log2_e, shift - shifted);
    // A polynomial for 2^fraction, with a relative error below 2e-7.
    const float terms[] = {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1};
    Floats series = all(0.00132647273f);
    UNROLLED for (float term : terms) series = fma(series, fraction, all(term));
    Floats power = series * (Floats)((Words)shifted << 23);
    return (Floats)((Ints)power & ~(x < -80.f));
}

// Applies the soft cap and the bias to a row's scores, and hides the keys that its window or tree leaves out.
static void apply_variants(const Attention &a, const Row &row, Int head, Int start, Int num_keys, float *scores) {
    if (float cap = a.soft_cap)
        for (Int key = 0; key < num_keys; key += LANES) store(scores + key, tanh(load(scores + key) / cap) * cap);
    if (a.bias)
        for (Int key = 0; key < num_keys; key++) {
            Int distance = min(max(row.position - start - key, 0), a.bias_width - 1);
            scores[key] += a.bias[head * a.bias_width + distance];
        }
    if (a.tree)
        for (Int key = max(row.tree_root - start, 0); key < num_keys; key++) {
            Int distance = a.tree[row.token * a.tree_nodes + start + key - row.tree_root];
            if (distance < 0 || (a.window && row.position - distance < row.first_key)) scores[key] = HIDDEN;
        }
    for (Int key = 0; key < min(row.first_key - start, num_keys); key++) scores[key] = HIDDEN;
}

// Returns the highest of `peak` and the first `num_keys` scores, and hides the rest of the last vector.
INLINE float raise_peak(float peak, float *scores, Int num_keys) {
    Floats highest = all(peak);
    Int key = 0;
    for (; key + LANES <= num_keys; key += LANES) highest = larger(load(scores + key), highest);
    if (key < num_keys) {
        Floats last = lane_numbers() < (int32_t)(num_keys - key) ? load(scores + key) : all(HIDDEN);
        store(scores + key, last);
        highest = larger(last, highest);
    }
    return largest_lane(highest);
}

// Stores weights as the left factor of the second product.
INLINE void store_weights(Operand *to, Floats weights) {
#if MULTIPLIES_PAIRS && !EMULATED
    // This instruction differs from `store` only for subnormal numbers, and a weight is never one.
    _mm256_storeu_si256((__m256i *)to, (__m256i)_mm512_cvtneps_pbh(weights));
#else
    store(to, weights);
#endif
}

// Overwrites a row's scores with its weights, which are zero from `num_keys` to the end of the block.
// Returns `mass` plus the weights, lane by lane.
INLINE Floats weigh(float *scores, Int num_keys, float peak, Floats mass) {
    Operand *weights = (Operand *)scores;
    Int key = 0;
    for (; key < num_keys; key += LANES) {
        Floats weight = exp_below_zero(load(scores + key) - peak);
        mass += weight;
        store_weights(weights + key, weight);
    }
    for (; key < KEY_BLOCK; key += LANES) store_weights(weights + key, Floats{});
    return mass;
}

}  // namespace paged_attention
