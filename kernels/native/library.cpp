// The CPU's kernels, as one library with one entry point, `run`.
#include "attention/kernel.h"
#include "attention/rotary_cache.h"
#include "dot_products.h"
#include "integer.h"
#include "linear.h"
#include "lora.h"
#include "quantised.h"
#include "rowwise.h"

extern "C" int panel_outputs() { return PANEL; }

struct Launch { void (*kernel)(const void *); Int bytes; };  // the kernel's arguments follow, in `bytes` bytes

// Runs launches in order on one team of threads. Each kernel ends with a barrier.
extern "C" void run(const char *launches, Int bytes, Int threads) {
#pragma omp parallel num_threads(threads)
    for (const char *next = launches; next < launches + bytes;) {
        const Launch *launch = (const Launch *)next;
        launch->kernel(launch + 1);
        next += sizeof(Launch) + launch->bytes;
    }
}
