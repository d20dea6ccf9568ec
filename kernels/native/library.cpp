// The CPU's kernels, as one library with one entry point, `run`.
#include "attention/kernel.h"
#include "attention/rotary_cache.h"
#include "barrier.h"
#include "dot_products.h"
#include "families/latent.h"
#include "families/recurrent.h"
#include "families/routing.h"
#include "generated.h"
#include "products/integer.h"
#include "products/linear.h"
#include "products/lora.h"
#include "products/quantised.h"
#include "products/wide_linear.h"
#include "read_rate.h"
#include "rowwise.h"
#include "sampling.h"
#include "step.h"

extern "C" int panel_outputs() { return PANEL; }

// A kernel's arguments follow its launch, in `bytes` bytes.
struct Launch {
    void (*kernel)(const void *);
    Int bytes;
};

// Runs launches in order on one team of threads. The threads meet after each, so a kernel needs no barrier at its end.
// Returns whether a kernel of generated.h has failed.
extern "C" bool run(const char *launches, Int bytes, Int threads) {
    Barrier barrier;
#pragma omp parallel num_threads(threads)
    {
        uint32_t round = 0;
        for (const char *next = launches; next < launches + bytes;) {
            if (next > launches) barrier.wait(++round);
            const Launch *launch = (const Launch *)next;
            launch->kernel(launch + 1);
            next += sizeof(Launch) + launch->bytes;
        }
    }
    return std::exchange(generated_kernel_failed, false);
}
