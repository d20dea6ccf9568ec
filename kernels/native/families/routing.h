// The router of a mixture of experts, and the grouping of its choices by expert.
//
// These kernels use no `Value`, so the library of either dtype runs them alike.
#pragma once
#include "common.h"

namespace families {

enum Score { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };
constexpr int32_t NO_EXPERT = -1;
constexpr float LOWEST_RANK = -3e38f;  // where a NaN ranks

// The arguments of `route_experts` (kernels/moe/router.py). A row of the logits has `columns` numbers.
struct Routing {
    const void *logits; const int32_t *slots; int64_t *load; int32_t *log;
    const float *correction; const int32_t *table, *token_ids; int32_t *ids; float *weights;
    Int tokens, columns, is_bfloat16, experts, top_k, normalise, score, groups, kept, best, identities, shared, vocabulary;
    double scale;
};

// Writes the indices of the `count` highest of `length` ranks, the highest first and the lower index first on a tie.
static __attribute__((noinline)) void find_best(const float *ranks, Int length, Int count, int32_t *indices) {
    for (Int index = 0; index < length; index++) {
        if (index >= count && !(ranks[index] > ranks[indices[count - 1]])) continue;
        Int place = min(index, count - 1);
        for (; place > 0 && ranks[index] > ranks[indices[place - 1]]; place--) indices[place] = indices[place - 1];
        indices[place] = index;
    }
}

static void score_experts(const float *logits, float *scores, Int experts, Int score) {
    float peak = -INFINITE;
    for (Int i = 0; score == SOFTMAX && i < experts; i++) peak = logits[i] > peak ? logits[i] : peak;
    for (Int i = 0; i < experts; i += LANES) {
        Floats x = load(logits + i, experts - i);
        store(scores + i, score == SOFTMAX ? exp(x - peak) : score == SIGMOID ? logistic(x) : softplus(x), experts - i);
    }
    if (score == SQRT_SOFTPLUS)
        for (Int i = 0; i < experts; i++) scores[i] = __builtin_sqrtf(scores[i]);
    if (score == SOFTMAX) {
        Floats totals = {};
        for (Int i = 0; i < experts; i += LANES) totals += load(scores + i, experts - i);
        scale_row(scores, experts, 1 / sum(totals));
    }
}

// Sets the ranks outside the best groups to minus infinity. `merits` and `best_groups` have room for every group.
static void keep_best_groups(const Routing &a, float *ranks, float *merits, int32_t *best_groups) {
    const Int group_size = a.experts / a.groups;
    for (Int group = 0; group < a.groups; group++) {
        const float *members = ranks + group * group_size;
        int32_t leaders[2];
        find_best(members, group_size, a.best, leaders);
        merits[group] = members[leaders[0]] + (a.best > 1 ? members[leaders[1]] : 0);
    }
    find_best(merits, a.groups, a.groups, best_groups);
    for (Int place = a.kept; place < a.groups; place++)
        for (Int i = 0; i < group_size; i++) ranks[best_groups[place] * group_size + i] = -INFINITE;
}

static void rank_experts(const Routing &a, const float *logits, const float *scores, float *ranks) {
    for (Int i = 0; i < a.experts; i++) {
        // The logits have the scores' order, with fewer ties.
        float rank = a.correction ? scores[i] + a.correction[i] : a.best > 1 ? scores[i] : logits[i];
        if (__builtin_isinf(rank)) rank = rank > 0 ? __FLT_MAX__ : -__FLT_MAX__;
        ranks[i] = rank == rank ? rank : LOWEST_RANK;
    }
}

// Given a token's chosen `ids`, writes their weights, counts and logs them, and appends the shared experts.
static void weigh_choices(const Routing &a, Int token, const float *logits, const float *scores) {
    int32_t *ids = a.ids + token * (a.top_k + a.shared);
    float *weights = a.weights + token * (a.top_k + a.shared);
    const Int num_routed = a.experts - a.identities;
    float total = 0;
    for (Int choice = 0; choice < a.top_k; choice++) total += scores[ids[choice]];
    const float divisor = a.normalise ? total + 1e-20f : 1;
    for (Int choice = 0; choice < a.top_k; choice++) {
        const int32_t expert = ids[choice];
        weights[choice] = scores[expert] / divisor * (float)a.scale;
        __atomic_add_fetch(a.load + expert, 1, __ATOMIC_RELAXED);
        a.log[token * a.top_k + choice] = expert;
        if (expert >= num_routed) ids[choice] = NO_EXPERT;
    }
    for (Int i = 0; i < a.shared; i++) {
        ids[a.top_k + i] = num_routed + i;
        weights[a.top_k + i] = a.columns > a.experts ? logistic(all(logits[a.experts]))[0] : 1;
    }
}

KERNEL(route_experts, Routing) {
    const Int choices = a.top_k + a.shared;
    Scratch<float> logits(a.columns), scores(a.experts), ranks(a.experts), merits(a.groups);
    Scratch<int32_t> best_groups(a.groups);
#pragma omp for nowait
    for (Int token = 0; token < a.tokens; token++) {
        int32_t *ids = a.ids + token * choices;
        if (a.slots[token] < 0) {  // padding
            for (Int choice = 0; choice < choices; choice++) ids[choice] = NO_EXPERT;
            for (Int choice = 0; choice < a.top_k; choice++) a.log[token * a.top_k + choice] = NO_EXPERT;
            memset(a.weights + token * choices, 0, sizeof(float) * choices);
            continue;
        }
        if (a.is_bfloat16) convert<BFloat16, float>((const BFloat16 *)a.logits + token * a.columns, logits, a.columns);
        else memcpy(logits, (const float *)a.logits + token * a.columns, sizeof(float) * a.columns);
        score_experts(logits, scores, a.experts, a.score);
        if (a.table) {
            const int32_t *listed = a.table + min(max(a.token_ids[token], 0), a.vocabulary - 1) * a.top_k;
            // The loader refuses a table with other ids.
            for (Int choice = 0; choice < a.top_k; choice++) ids[choice] = min(max(listed[choice], 0), a.experts - 1);
        } else {
            rank_experts(a, logits, scores, ranks);
            if (a.groups > 1) keep_best_groups(a, ranks, merits, best_groups);
            find_best(ranks, a.experts, a.top_k, ids);
        }
        weigh_choices(a, token, logits, scores);
    }
}

struct Grouping { const int32_t *ids; int32_t *order, *starts; Int pairs, experts; };

// A counting sort, on one thread. Padding counts as one more expert.
KERNEL(group_by_expert, Grouping) {
    auto owner = [&](Int pair) { return a.ids[pair] < 0 ? a.experts : min(a.ids[pair], a.experts); };
#pragma omp single nowait
    {
        memset(a.starts, 0, sizeof(int32_t) * (a.experts + 2));
        for (Int pair = 0; pair < a.pairs; pair++) a.starts[owner(pair)]++;
        // Each entry first becomes the end of its expert's pairs. Placing them, from the last, moves it to their start.
        for (Int expert = 1; expert < a.experts + 2; expert++) a.starts[expert] += a.starts[expert - 1];
        for (Int pair = a.pairs - 1; pair >= 0; pair--) a.order[--a.starts[owner(pair)]] = pair;
    }
}

}  // namespace families
