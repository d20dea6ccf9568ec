// The sampler, whose meaning kernels/sampling/op.py gives. One thread samples one request.
//
// Nothing is sorted. A filter's threshold is selected among the few scores near the peak, and a token's noise is
// computed only if a cheap bound says that it could win.
#pragma once
#include "vectors.h"

namespace sampling {
// A request's rows of `ints` and `floats`, with the columns that op.py names.
struct IntSettings {
    int32_t top_k;
    uint32_t seed_low, seed_high;
    int32_t prompt_len, min_new_tokens, adjusted, unused[2];
};

struct FloatSettings {
    float temperature, top_p, min_p, frequency, presence, repetition, unused[2];
};

// `logits` are float32 or, if `is_bfloat16`, bfloat16.
struct Sample {
    const void *logits;
    const int32_t *rows, *lengths;
    int32_t *tokens;
    const IntSettings *ints;
    const FloatSettings *floats;
    int32_t *history;
    const float *bias;
    int32_t *sampled;
    Int requests, vocab, tokens_stride, is_bfloat16;
};

constexpr int32_t STOPS = 2, GENERATED = 4;  // the fields of a word of `history`
constexpr int32_t NO_TOKEN = -1;
constexpr float LOGIT_LIMIT = 1e30f;
constexpr float BANNED = -__builtin_inff();  // the score of a token that cannot be sampled
constexpr float MAX_NOISE = 23;              // the noise of the smallest uniform number is 32 * log(2)

// Returns whether a comparison held in any lane.
INLINE bool any(Ints mask) {
    __m256i parts[LANES / 8];
    memcpy(parts, &mask, sizeof mask);
    return _mm256_movemask_ps((__m256)(parts[0] | parts[LANES / 8 - 1]));
}

// MurmurHash3's finaliser, for one word or a vector of them.
template <class Word> INLINE Word mix(Word word) {
    word = (word ^ word >> 16) * 0x85EBCA6Bu;
    word = (word ^ word >> 13) * 0xC2B2AE35u;
    return word ^ word >> 16;
}

// One request's scores. They fill whole vectors: those past the vocabulary are BANNED.
struct Scores {
    float *values;
    Int count;
    float peak;
};

// Returns the logits of the tokens from `first` on, after the bias and the penalties of table row `row`.
INLINE Floats adjust(const Sample &a, Int row, Int first, Floats logits) {
    const FloatSettings &floats = a.floats[row];
    const Int left = a.vocab - first;
    const Ints history = (Ints)load((const float *)a.history + row * a.vocab + first, left);
    const Floats times_generated = __builtin_convertvector(history / GENERATED, Floats);

    Floats scores = logits + load(a.bias + row * a.vocab + first, left);
    const Floats penalised = scores > 0.f ? scores / floats.repetition : scores * floats.repetition;
    scores = (history & ~STOPS) != 0 ? penalised : scores;
    scores -= floats.frequency * times_generated;
    scores -= floats.presence * (times_generated > 0.f ? all(1) : all(0));
    const bool may_stop = a.lengths[row] - a.ints[row].prompt_len >= a.ints[row].min_new_tokens;
    return may_stop ? scores : (history & STOPS) != 0 ? all(BANNED) : scores;
}

// Computes a request's scores into `values`, as `scale_logits` does.
static Scores scale_logits(const Sample &a, Int request, float *values) {
    const Int row = a.rows[request];
    const Int vocab = a.vocab;
    const float temperature = a.floats[row].temperature;
    const bool is_adjusted = a.ints[row].adjusted;
    const bool is_bfloat16 = a.is_bfloat16;
    const void *logits = a.logits;
    Floats peaks = all(BANNED);
    for (Int first = 0; first < vocab; first += LANES) {
        const Int place = request * vocab + first;
        const Int left = vocab - first;
        Floats x = is_bfloat16 ? load((const BFloat16 *)logits + place, left) : load((const float *)logits + place, left);
        if (is_adjusted) x = adjust(a, row, first, x);
        if (temperature != 0) x /= temperature;
        if (left < LANES) x = lane_numbers() < (int32_t)left ? x : all(BANNED);
        x = x == x ? x : all(BANNED);
        x = x < LOGIT_LIMIT ? x : all(LOGIT_LIMIT);
        store(values + first, x);
        peaks = x > peaks ? x : peaks;
    }
    float peak = BANNED;
    for (int lane = 0; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    return {values, cdiv(vocab, LANES) * LANES, peak};
}

// Returns the first token whose score is the peak.
static int32_t argmax(const Scores &scores) {
    Int token = 0;
    while (!any(load(scores.values + token) == scores.peak)) token += LANES;
    while (scores.values[token] != scores.peak) token++;
    return token;
}

// Returns the softmax's denominator over the scores that are at least `floor`.
static double total_mass(const Scores &scores, float floor) {
    constexpr Int BLOCK = 16 * LANES;  // few enough terms to sum in float32
    double total = 0;
    for (Int start = 0; start < scores.count; start += BLOCK) {
        Floats masses = {};
        for (Int first = start; first < min(start + BLOCK, scores.count); first += LANES) {
            const Floats x = load(scores.values + first);
            if (any(x >= floor)) masses += x >= floor ? exp(x - scores.peak) : Floats{};
        }
        for (int lane = 0; lane < LANES; lane++) total += masses[lane];
    }
    return total;
}

// Top-k and top-p both keep the best tokens until their weights reach a target. A token weighs one, or its mass.
enum Weighing { BY_COUNT, BY_MASS };

struct Candidate {
    float score, weight;
};

struct Candidates {
    Candidate *items;  // with room for the whole vocabulary
    Int count;
    double weight;
};

// Lists the scores that are at least `bound` and not BANNED.
static Candidates collect(const Scores &scores, float bound, Weighing weighing, Candidate *items) {
    Candidates found = {items, 0, 0};
    for (Int first = 0; first < scores.count; first += LANES) {
        const Floats x = load(scores.values + first);
        const Ints is_kept = (x >= bound) & (x > BANNED);
        if (!any(is_kept)) continue;
        const Floats weights = weighing == BY_MASS ? exp(x - scores.peak) : all(1);
        for (int lane = 0; lane < LANES; lane++) {
            items[found.count] = {x[lane], weights[lane]};
            found.count += is_kept[lane] != 0;  // otherwise the next lane overwrites it, which saves a branch
        }
    }
    for (Int i = 0; i < found.count; i++) found.weight += items[i].weight;
    return found;
}

// Returns the highest score at which the weights of the candidates from the best down reach `target`, by quickselect.
static float select(Candidates candidates, double target) {
    Candidate *items = candidates.items;
    for (Int count = candidates.count;;) {
        const float pivot = items[mix((uint32_t)count) % count].score;  // from no place that a pattern would favour
        double weight_above = 0;
        double weight_at = 0;
        Int num_above = 0;
        Int num_below = 0;
        for (Int i = 0; i < count; i++) {
            weight_above += items[i].weight * (items[i].score > pivot);
            weight_at += items[i].weight * (items[i].score == pivot);
            num_above += items[i].score > pivot;
            num_below += items[i].score < pivot;
        }
        const bool is_above = num_above && weight_above >= target;
        if (!is_above && (weight_above + weight_at >= target || !num_below)) return pivot;
        if (!is_above) target -= weight_above + weight_at;

        Int num_kept = 0;
        for (Int i = 0; i < count; i++) {
            const Candidate item = items[i];
            items[num_kept] = item;
            num_kept += is_above ? item.score > pivot : item.score < pivot;
        }
        count = num_kept;
    }
}

// Returns the lowest score that a filter keeps of those that are at least `floor`.
static float lowest_kept(const Scores &scores, float floor, Weighing weighing, double target, Candidate *items) {
    // The bound falls until enough tokens lie above it, which few of the vocabulary's usually do.
    constexpr float GAPS[] = {3, 6, 9, 12, 16, 32};
    for (float gap : GAPS) {
        if (scores.peak - gap <= floor) break;
        const Candidates near_peak = collect(scores, scores.peak - gap, weighing, items);
        if (near_peak.weight >= target) return select(near_peak, target);
    }
    return select(collect(scores, floor, weighing, items), target);
}

// Returns the lowest score that top-k, top-p and min-p keep, as `filter_threshold` does.
static float filter_threshold(const Sample &a, Int row, const Scores &scores, Candidate *items) {
    const int32_t top_k = a.ints[row].top_k;
    const FloatSettings &floats = a.floats[row];
    float threshold = BANNED;
    if (0 < top_k && top_k < a.vocab) threshold = lowest_kept(scores, threshold, BY_COUNT, top_k, items);
    if (floats.top_p < 1) {
        const double target = floats.top_p * total_mass(scores, threshold);
        threshold = lowest_kept(scores, threshold, BY_MASS, target, items);
    }
    return __builtin_fmaxf(threshold, scores.peak + __builtin_logf(floats.min_p));
}

// Returns the first token with the largest score plus noise, of those whose score is at least `threshold`.
static int32_t gumbel_max(const Scores &scores, float threshold, const IntSettings &ints, uint32_t output_index) {
    const uint32_t first_key = mix(mix(output_index) ^ ints.seed_low);
    const uint32_t second_key = mix(first_key + ints.seed_high);
    // No noise is below -3, so the peak's token beats all that are this far below it.
    threshold = __builtin_fmaxf(threshold, scores.peak - MAX_NOISE - 3);
    float best = BANNED;
    int32_t best_token = NO_TOKEN;
    for (Int first = 0; first < scores.count; first += LANES) {
        const Floats x = load(scores.values + first);
        if (!any(x >= threshold)) continue;
        const Words ids = (Words)(lane_numbers() + (int32_t)first);
        const Ints bits = (Ints)(mix(mix(ids ^ first_key) + second_key) & 0x7FFFFFFFu);
        Floats uniform = (__builtin_convertvector(bits, Floats) + 0.5f) * 0x1p-31f;
        uniform = uniform < 1 - 0x1p-24f ? uniform : all(1 - 0x1p-24f);

        // The noise is at most -log(uniform). The factor leaves room for rounding.
        const Ints may_win = (x >= threshold) & (uniform <= 1.001f * exp(x - best));
        if (!any(may_win)) continue;
        for (int lane = 0; lane < LANES; lane++) {
            if (!may_win[lane]) continue;
            const float noisy = x[lane] - __builtin_logf(-__builtin_log1pf(-uniform[lane]));
            if (noisy > best) {
                best = noisy;
                best_token = first + lane;
            }
        }
    }
    return best_token;
}

// Returns a request's token. `values` and `items` are working memory.
static int32_t choose_token(const Sample &a, Int request, float *values, Candidate *items) {
    const Int row = a.rows[request];
    const Scores scores = scale_logits(a, request, values);
    if (scores.peak == BANNED) return NO_TOKEN;
    if (!(a.floats[row].temperature > 0)) return argmax(scores);
    const float threshold = filter_threshold(a, row, scores, items);
    return gumbel_max(scores, threshold, a.ints[row], a.lengths[row] - a.ints[row].prompt_len);
}

// Writes a token to its table row, as `append_tokens` does.
static void append(const Sample &a, Int row, int32_t token) {
    const int32_t stored = max(token, 0);
    a.tokens[row * a.tokens_stride + a.lengths[row]] = stored;
    if (a.ints[row].adjusted) a.history[row * a.vocab + stored] += GENERATED;
}
}  // namespace sampling

KERNEL(sample, sampling::Sample) {
    using namespace sampling;
    const Int capacity = a.vocab + 2 * LANES;
    float *values = (float *)_mm_malloc(capacity * (sizeof(float) + sizeof(Candidate)), 64);
    Candidate *items = (Candidate *)(values + capacity);
#pragma omp for schedule(static, 1) nowait
    for (Int request = 0; request < a.requests; request++) {
        const Int row = a.rows[request];
        a.sampled[request] = row < 0 ? NO_TOKEN : choose_token(a, request, values, items);
        if (row >= 0) append(a, row, a.sampled[request]);
    }
    _mm_free(values);
}
