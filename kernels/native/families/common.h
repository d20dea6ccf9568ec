// What the kernels of this folder share: working memory, sums and a few functions of vectors.
#pragma once
#include <stdlib.h>

#include "../vectors.h"

namespace families {

constexpr float INFINITE = __builtin_inff();

// Uninitialised working memory of one thread. It is on the heap, because a model may have any sizes.
template <class Element>
class Scratch {
    Element *elements;

  public:
    explicit Scratch(Int count) : elements((Element *)aligned_alloc(64, (count * sizeof(Element) / 64 + 1) * 64)) {
        if (!elements) abort();
    }
    Scratch(const Scratch &) = delete;
    ~Scratch() { free(elements); }
    operator Element *() const { return elements; }
};

// Copies `count` numbers, and converts them if the types differ.
template <class From, class To>
static __attribute__((noinline)) void convert(const From *from, To *to, Int count) {
    for (Int i = 0; i < count; i += LANES) store(to + i, load(from + i, count - i), count - i);
}

// Multiplies `count` numbers by a factor, in place.
static __attribute__((noinline)) void scale_row(float *x, Int count, float factor) {
    for (Int i = 0; i < count; i += LANES) store(x + i, load(x + i, count - i) * factor, count - i);
}

static __attribute__((noinline)) float sum_of_squares(const float *x, Int count) {
    Floats squares = {};
    for (Int i = 0; i < count; i += LANES) {
        Floats values = load(x + i, count - i);
        squares = fma(values, values, squares);
    }
    return sum(squares);
}

// Returns the factor by which RMSNorm multiplies a row with this mean square.
INLINE float inverse_rms(float mean_square, float eps) { return 1 / __builtin_sqrtf(mean_square + eps); }

static __attribute__((noinline)) Floats logistic(Floats x) { return 1.f / (1.f + exp(-x)); }

// Returns log(1 + exp(x)), as max(x, 0) + log(1 + small). That logarithm is 2 * atanh(small / (2 + small)).
static __attribute__((noinline)) Floats softplus(Floats x) {
    Floats small = exp(x > 0.f ? -x : x);
    Floats ratio = small / (2.f + small);
    Floats series = {};
    for (int power = 15; power > 0; power -= 2) series = fma(series, ratio * ratio, all(2.f / power));
    return fma(series, ratio, x > 0.f ? x : Floats{});
}

}  // namespace families
