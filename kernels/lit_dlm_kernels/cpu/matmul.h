// y = x Wᵀ + b, summed in fp32, with W as torch stores it.

#pragma once
#include "formats.h"
#include "team.h"

typedef struct {
    const char *weights;         // [outputs, inputs]
    const float *scales, *bias;  // [outputs], or NULL
    int64_t format, outputs, inputs;
} Matrix;

// How many floats of scratch memory each thread needs for this many rows of x.
int64_t matmul_scratch(int64_t rows);

// This thread's share of x [rows, inputs] times `count` matrices, whose outputs lie side by side in y.
// With `adds`, the result is added to y.
void matmul(const float *x, int64_t rows, const Matrix *matrices, int count, float *y, int adds, float *scratch,
            Thread thread);
