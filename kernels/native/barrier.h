// The barrier at which the threads meet between two kernels.
//
// A decode step has hundreds of these. OpenMP's barrier makes a system call each time, and stops spinning altogether
// once any other thread of the process has used torch's threads. This one makes a system call only after a long wait.
#pragma once
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vectors.h"

class alignas(64) Barrier {
    // Longer than the usual wait in a decode step. A thread that waits longer gives up its core, which the thread
    // that it waits for may need.
    static constexpr double SPIN_SECONDS = 100e-6;
    static constexpr int SPINS_BETWEEN_CLOCKS = 64;

    uint32_t arrivals = 0;  // of all threads, at all barriers so far
    uint32_t sleepers = 0;

    uint32_t arrivals_now() const { return __atomic_load_n(&arrivals, __ATOMIC_SEQ_CST); }

    // Returns whether the arrivals reached `target` soon enough.
    bool spin(uint32_t target) const {
        double deadline = 0;
        while (true) {
            for (int i = 0; i < SPINS_BETWEEN_CLOCKS; i++) {
                if (arrivals_now() >= target) return true;
                _mm_pause();
            }
            const double now = omp_get_wtime();
            if (!deadline) deadline = now + SPIN_SECONDS;
            if (now > deadline) return false;
        }
    }

    // The system puts the thread to sleep only if `arrivals` is still what it saw, so no wake-up is lost.
    void sleep(uint32_t target) {
        __atomic_add_fetch(&sleepers, 1, __ATOMIC_SEQ_CST);
        for (uint32_t seen = arrivals_now(); seen < target; seen = arrivals_now())
            syscall(SYS_futex, &arrivals, FUTEX_WAIT_PRIVATE, seen, nullptr, nullptr, 0);
        __atomic_sub_fetch(&sleepers, 1, __ATOMIC_SEQ_CST);
    }

public:
    // Returns once every thread of the team has called it `round` times, counting from 1.
    void wait(uint32_t round) {
        const uint32_t target = round * omp_get_num_threads();
        if (__atomic_add_fetch(&arrivals, 1, __ATOMIC_SEQ_CST) < target) {
            if (!spin(target)) sleep(target);
        } else if (__atomic_load_n(&sleepers, __ATOMIC_SEQ_CST)) {
            syscall(SYS_futex, &arrivals, FUTEX_WAKE_PRIVATE, INT32_MAX, nullptr, nullptr, 0);
        }
    }
};
