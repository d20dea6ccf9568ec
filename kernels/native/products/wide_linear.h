// The kernel of the op `wide_linear`: a product with a plain weight, whose results stay float32.
//
// A router's weight is small, like an adapter's first matrix, so lora.h's routine for that multiplies it.
#pragma once
#include "lora.h"

struct WideLinear {
    const Value *x, *weight, *bias;
    float *out;
    Int rows, outputs, inputs;
};

KERNEL(wide_linear, WideLinear) {
    constexpr Int WIDTH = 4 * DOWN_RANKS;  // the outputs of one item
    const Int parts = cdiv(a.outputs, WIDTH);
#pragma omp for nowait
    for (Int item = 0; item < cdiv(a.rows, LORA_ROWS) * parts; item++) {
        Int first_row = item / parts * LORA_ROWS;
        Int first_output = item % parts * WIDTH;
        Int num_rows = min(LORA_ROWS, a.rows - first_row);
        Int num_outputs = min(WIDTH, a.outputs - first_output);
        float sums[LORA_ROWS][WIDTH];

        LoraTile tile = {};
        tile.down = a.weight + first_output * a.inputs;
        tile.low_rank = sums[0];
        tile.rank = num_outputs;
        tile.stride = WIDTH;
        tile.inputs = a.inputs;
        for (Int r = 0; r < num_rows; r++) tile.x[r] = a.x + (first_row + r) * a.inputs;
        for (Int r = 0; r < num_rows; r += DOWN_ROWS) lora_down(tile, r, num_rows - r);

        for (Int r = 0; r < num_rows; r++) {
            float *out = a.out + (first_row + r) * a.outputs + first_output;
            for (Int j = 0; j < num_outputs; j++) out[j] = sums[r][j] + (a.bias ? (float)a.bias[first_output + j] : 0);
        }
    }
}
