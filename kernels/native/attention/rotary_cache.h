// Everything between the QKV product and attention: QK-norm, rotary embedding and the cache write.
// kernels/layers/rotary.py defines the op.
#pragma once
#include "../fp8.h"
#include "../rowwise.h"

struct RotaryCache {
    const Value *qkv;      // [tokens, heads + 2 * kv_heads, dim]
    const float *cos_sin;  // [tokens, rotary_dim], cosines first
    const int32_t *slots;  // [tokens]; -1 for padding
    void *k_cache;         // [slots, kv_heads, dim], of `Value` or of FP8
    void *v_cache;         // the same
    const void *q_norm;    // [dim], or null; of float32 with `float32_norms`, and otherwise of `Value`
    const void *k_norm, *v_norm;
    Value *q;  // [tokens, heads, dim]
    Int tokens, heads, kv_heads, dim, rotary_dim, interleaved, fp8, float32_norms;
    double eps;
};

// Rotates the first `2 * num_pairs` dimensions of a head, each with the one that lies `num_pairs` further on.
INLINE void rotate_halves(const Value *from, Value *to, const float *cos_sin, Int num_pairs) {
    for (Int i = 0; i < num_pairs; i += LANES) {
        Int left = num_pairs - i;
        Floats x = load(from + i, left);
        Floats y = load(from + num_pairs + i, left);
        Floats cos = load(cos_sin + i, left);
        Floats sin = load(cos_sin + num_pairs + i, left);
        store(to + i, x * cos - y * sin, left);
        store(to + num_pairs + i, y * cos + x * sin, left);
    }
}

// Rotates the first `2 * num_pairs` dimensions of a head, each with its neighbour.
INLINE void rotate_neighbours(const Value *from, Value *to, const float *cos_sin, Int num_pairs) {
    for (Int i = 0; i < num_pairs; i++) {
        float x = from[2 * i];
        float y = from[2 * i + 1];
        float cos = cos_sin[i];
        float sin = cos_sin[num_pairs + i];
        to[2 * i] = x * cos - y * sin;
        to[2 * i + 1] = y * cos + x * sin;
    }
}

// Copies a head to `to`, normalised if there is a `norm`, and with its first `rotary_dim` dimensions rotated.
static void write_head(const RotaryCache &a, Int token, const Value *from, const void *norm, Int rotary_dim,
                       Value *to) {
    if (norm) {
        if (a.float32_norms) normalise(from, (const float *)norm, nullptr, to, a.dim, a.eps);
        else normalise<true>(from, (const Value *)norm, nullptr, to, a.dim, a.eps);
        from = to;
    } else if (rotary_dim < a.dim) {
        memcpy(to + rotary_dim, from + rotary_dim, (a.dim - rotary_dim) * sizeof(Value));
    }
    const float *cos_sin = a.cos_sin + token * rotary_dim;
    if (a.interleaved) rotate_neighbours(from, to, cos_sin, rotary_dim / 2);
    else rotate_halves(from, to, cos_sin, rotary_dim / 2);
}

KERNEL(rotary_cache, RotaryCache) {
    const Int all_heads = a.heads + 2 * a.kv_heads;
    Value before_fp8[a.dim];
#pragma omp for collapse(2) nowait
    for (Int token = 0; token < a.tokens; token++)
        for (Int head = 0; head < all_heads; head++) {
            const Value *from = a.qkv + (token * all_heads + head) * a.dim;
            if (head < a.heads) {
                write_head(a, token, from, a.q_norm, a.rotary_dim, a.q + (token * a.heads + head) * a.dim);
                continue;
            }
            if (a.slots[token] < 0) continue;

            bool is_key = head < a.heads + a.kv_heads;
            Int kv_head = head - a.heads - (is_key ? 0 : a.kv_heads);
            Int place = (a.slots[token] * a.kv_heads + kv_head) * a.dim;
            void *cache = is_key ? a.k_cache : a.v_cache;
            Value *to = a.fp8 ? before_fp8 : (Value *)cache + place;
            write_head(a, token, from, is_key ? a.k_norm : a.v_norm, is_key ? a.rotary_dim : 0, to);
            if (a.fp8) narrow(before_fp8, (uint8_t *)cache + place, a.dim);
        }
}
