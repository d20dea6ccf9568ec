// Reads memory as fast as the cores can, which gives the benchmarks their ceiling.
#pragma once
#include "vectors.h"

struct ReadAll {
    const float *values;
    float *totals;  // [threads], so that the loads are not optimised away
    Int count;
};

// Each thread sums its share of the values in several streams, since a core reads those faster than one.
KERNEL(read_all, ReadAll) {
    constexpr int STREAMS = 4;
    constexpr int LINE_VALUES = 16;
    const Int length = a.count / (omp_get_num_threads() * STREAMS * LINE_VALUES) * LINE_VALUES;
    const float *own = a.values + omp_get_thread_num() * STREAMS * length;
    Floats sums[STREAMS] = {};
    for (Int line = 0; line < length; line += LINE_VALUES)
        UNROLLED for (int stream = 0; stream < STREAMS; stream++)
            UNROLLED for (int i = 0; i < LINE_VALUES; i += LANES) sums[stream] += load(own + stream * length + line + i);
    float total = 0;
    for (Floats stream_sums : sums) total += sum(stream_sums);
    a.totals[omp_get_thread_num()] = total;
}
