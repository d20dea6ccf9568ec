// How the threads share a matrix product, whatever the format of its weights.
#pragma once
#include <stdlib.h>

#include "../vectors.h"

// The rows of a product. A dense product has one matrix, and neither `order` nor `starts`.
struct ProductRows {
    const int32_t *order;   // the output rows, grouped by expert; those of padding come last
    const int32_t *starts;  // where each expert's group begins in `order`
    Int count;
    Int matrices;
    Int sharing;  // this many consecutive output rows read the same row of x

    Int output_row(Int place) const { return order ? order[place] : place; }
    Int input_row(Int place) const { return output_row(place) / sharing; }
};

// What one thread multiplies at a time: some rows by some outputs of one matrix.
struct ProductBlock {
    Int matrix;
    Int first, count;  // the rows, as places in `order`
    Int start, stop;   // the outputs
};

// The sizes of block that suit a kernel.
struct BlockSizes {
    Int tile_rows;    // the rows that it multiplies at once
    Int most_rows;    // a multiple of `tile_rows` whose inputs stay in the cache
    Int output_unit;  // a block's outputs begin at a multiple of this
};

// Calls `multiply(block)` for every block, each on one thread, and zeroes the rows of padding in out [rows, outputs].
// All threads call this, and none waits for the others. Blocks with the same rows follow each other.
template <class Output, class Multiply>
static void share_product(const ProductRows &rows, Output *out, Int outputs, BlockSizes sizes, Multiply multiply) {
    const Int threads = omp_get_num_threads();
    for (Int matrix = 0; matrix < rows.matrices; matrix++) {
        Int first = rows.order ? rows.starts[matrix] : 0;
        Int count = rows.order ? rows.starts[matrix + 1] - first : rows.count;
        if (count == 0) continue;

        // Few rows are limited by memory, which is fastest in long runs. With more, smaller parts even out the threads.
        Int wanted_parts = count > sizes.tile_rows ? 3 * threads : threads;
        Int width = cdiv(outputs, wanted_parts * sizes.output_unit) * sizes.output_unit;
        Int parts = cdiv(outputs, width);
        Int height = cdiv(count, cdiv(count, sizes.most_rows) * sizes.tile_rows) * sizes.tile_rows;
        if (rows.matrices == 1 && count <= sizes.tile_rows) {  // one part for each thread needs no scheduler
            Int start = omp_get_thread_num() * width;
            if (start < outputs) multiply(ProductBlock{matrix, first, count, start, min(start + width, outputs)});
            continue;
        }
#pragma omp for schedule(dynamic) nowait
        for (Int item = 0; item < cdiv(count, height) * parts; item++) {
            Int row = item / parts * height;
            Int start = item % parts * width;
            multiply(ProductBlock{matrix, first + row, min(height, count - row), start, min(start + width, outputs)});
        }
    }
    if (rows.order && omp_get_thread_num() == 0) {
        for (Int place = rows.starts[rows.matrices]; place < rows.count; place++) {
            memset(out + rows.order[place] * outputs, 0, outputs * sizeof(Output));
        }
    }
}

// Returns memory for `count` floats that belongs to the calling thread, until that calls this again.
static float *thread_scratch(Int count) {
    struct Scratch {
        float *values = nullptr;
        Int count = 0;
        ~Scratch() { free(values); }
    };
    static thread_local Scratch scratch;
    if (count > scratch.count) {
        free(scratch.values);
        scratch.values = (float *)aligned_alloc(64, cdiv(count, 16) * 64);
        scratch.count = count;
    }
    return scratch.values;
}
