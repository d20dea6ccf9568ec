// Launches a kernel that Inductor has generated, so that a compiled layer need not leave the team of threads.
#pragma once
#include <utility>

#include "vectors.h"

constexpr int GENERATED_ARGUMENTS = 48;  // generated.py has the same number

// Whether such a kernel has thrown an error, which cannot leave the team. `run` reports it to the thread that called.
static thread_local bool generated_kernel_failed = false;

struct Generated {
    void *kernel;
    Int arguments[GENERATED_ARGUMENTS];  // addresses and integers, then padding
};

// On x86-64 addresses and integers are passed alike, and a function ignores arguments beyond its own.
template <int... PLACES>
static void call_generated(const Generated &a, std::integer_sequence<int, PLACES...>) {
    using Kernel = void (*)(decltype(Int{PLACES})...);
    ((Kernel)a.kernel)(a.arguments[PLACES]...);
}

// The thread that called `run` runs all of it. A parallel region in the kernel is nested in ours, so it gets no others.
KERNEL(generated, Generated) {
    if (omp_get_thread_num() == 0) {
        try {
            call_generated(a, std::make_integer_sequence<int, GENERATED_ARGUMENTS>());
        } catch (...) {
            generated_kernel_failed = true;
        }
    }
}
