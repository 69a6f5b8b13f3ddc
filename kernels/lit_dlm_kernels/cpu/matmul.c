// A thread takes the weights in strips of 12 outputs, and requests the next strip from memory while it computes.
//
// Whole panels of rows meet a strip as outer products, with a row in each lane. That reaches the processor's peak.
// The rows that are left, and so all rows of a small pass, meet it as dot products, which need no preparation.

#include "matmul.h"

enum {
    STRIP = 12,
    PANEL = 2 * LANES,
    DOT_ROWS = 4,
    DEPTH = 768,  // A block of DEPTH inputs of BLOCK_ROWS rows stays in the second-level cache.
    BLOCK_ROWS = 96,
    WIDENED_STRIDE = DEPTH + LINE / 4,  // so that a strip's rows fall into different sets of the cache
#if defined(__AVX512F__) || defined(__aarch64__)
    SUMS = 24,  // vectors that stay in registers
#else
    SUMS = 12,
#endif
};

// Outputs from `first` on, of which y holds row 0. A strip that overhangs the matrix repeats its last output.
typedef struct { const Matrix *matrix; int64_t first, count; float *y; int64_t y_stride; } Strip;

INLINE const char *weights_of(const Strip *s, int output, Format format) {
    return s->matrix->weights + (s->first + min(output, s->count - 1)) * s->matrix->inputs * size_of(format);
}

// sum + a · b. Left to itself, gcc loads a and b again for each use, and moves the sums between registers.
INLINE Vector add_product(Vector sum, Vector a, Vector b) {
#if defined(__AVX2__) && defined(__FMA__)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

// Scales sums [STRIP][width], and puts them into `rows` rows of y. A matmul's first block of inputs brings the bias.
static void write_sums(const Strip *s, const float *sums, int width, int64_t row, int rows, int is_first, int adds) {
    const float *scales = s->matrix->scales, *bias = is_first ? s->matrix->bias : NULL;
    int j = 0;
    for (; j + 4 <= s->count; j += 4) {
        Quad scale = scales ? *(const Quad *)(scales + s->first + j) : (Quad){1, 1, 1, 1};
        Quad offset = bias ? *(const Quad *)(bias + s->first + j) : (Quad){0};
        for (int i = 0; i < rows; i += 4) {
            Quad found[4];
            load_transposed(sums + j * width + i, width, found);
            UNROLLED (int r = 0; r < 4; r++) {
                if (i + r >= rows) break;
                Quad *y = (Quad *)(s->y + (row + i + r) * s->y_stride + j), value = found[r] * scale + offset;
                if (adds) value += *y;
                *y = value;
            }
        }
    }
    for (; j < s->count; j++)
        for (int i = 0; i < rows; i++) {
            float *y = s->y + (row + i) * s->y_stride + j;
            float value = sums[j * width + i] * (scales ? scales[s->first + j] : 1) + (bias ? bias[s->first + j] : 0);
            *y = adds ? *y + value : value;
        }
}

// Dot products of up to DOT_ROWS rows with a strip. Each step requests `pace` bytes at `ahead`, which is returned.
INLINE const char *dot_tile(const Strip *s, const float *x, float found[STRIP][DOT_ROWS], const char *ahead,
                            int64_t pace, const int rows, const Format format) {
    const int outputs = min(6, SUMS / max(2, rows) / 3 * 3);
    const int64_t inputs = s->matrix->inputs, whole = inputs - inputs % LANES;
    pace *= outputs;
    for (int first = 0; first < STRIP; first += outputs) {
        const char *w[6];
        Vector sums[6][DOT_ROWS];
        UNROLLED (int j = 0; j < outputs; j++) {
            w[j] = weights_of(s, first + j, format);
            UNROLLED (int i = 0; i < DOT_ROWS; i++) sums[j][i] = splat(0);
        }
        for (int64_t k = 0; k < whole; k += LANES, ahead += pace) {
            UNROLLED (int at = 0; at < outputs * LANES * size_of(format); at += LINE)
                __builtin_prefetch(ahead + at, 0, 2);
            if (rows < outputs || format == INT8) {
                UNROLLED (int j = 0; j < outputs; j++) {
                    Vector weights = load_weights(w[j], k, format);
                    UNROLLED (int i = 0; i < rows; i++) sums[j][i] += load(x + i * inputs + k) * weights;
                }
            } else {  // x does not fit into the registers, but the weights just do. With int8, gcc would spill a sum.
                Vector held[DOT_ROWS];
                UNROLLED (int j = 0; j < outputs; j++) held[j] = load_weights(w[j], k, format);
                UNROLLED (int i = 0; i < rows; i++) {
                    Vector some = load(x + i * inputs + k);
                    UNROLLED (int j = 0; j < outputs; j++) sums[j][i] = add_product(sums[j][i], some, held[j]);
                }
            }
        }
        UNROLLED (int j = 0; j < outputs; j++)
            *(Quad *)found[first + j] = totals(sums[j][0], sums[j][1], sums[j][2], sums[j][3]);
    }
    for (int64_t k = whole; k < inputs; k++)
        for (int j = 0; j < STRIP; j++)
            for (int i = 0; i < rows; i++)
                found[j][i] += x[i * inputs + k] * one_weight(weights_of(s, j, format), k, format);
    return ahead;
}

INLINE void dot_rows(const Strip *s, const float *x, Range rows, int adds, const Format format) {
    const char *ahead = weights_of(s, 0, format) + STRIP * s->matrix->inputs * size_of(format);
    int64_t pace = ceil_div(LANES * size_of(format), ceil_div(rows.stop - rows.start, DOT_ROWS));
    for (int64_t row = rows.start; row < rows.stop; row += DOT_ROWS) {
        const float *own = x + row * s->matrix->inputs;
        float found[STRIP][DOT_ROWS];
        int count = min(DOT_ROWS, rows.stop - row);
        if (count == 1) ahead = dot_tile(s, own, found, ahead, pace, 1, format);
        else if (count == 2) ahead = dot_tile(s, own, found, ahead, pace, 2, format);
        else if (count == 3) ahead = dot_tile(s, own, found, ahead, pace, 3, format);
        else ahead = dot_tile(s, own, found, ahead, pace, 4, format);
        write_sums(s, found[0], DOT_ROWS, row, count, 1, adds);
    }
}

static void multiply_rows(const Strip *s, const float *x, Range rows, int adds) {
    if (s->matrix->format == FP32) dot_rows(s, x, rows, adds, FP32);
    else if (s->matrix->format == BF16) dot_rows(s, x, rows, adds, BF16);
    else dot_rows(s, x, rows, adds, INT8);
}

// x [rows, depth] → panels [rows / PANEL][depth][PANEL]
static void pack_panels(const float *x, int64_t stride, int64_t rows, int64_t depth, float *panels) {
    for (int64_t row = 0; row < rows; row += 4) {
        float *to = panels + (row - row % PANEL) * depth + row % PANEL;
        int64_t k = 0;
        for (; k + 4 <= depth; k += 4) {
            Quad columns[4];
            load_transposed(x + row * stride + k, stride, columns);
            UNROLLED (int i = 0; i < 4; i++) *(Quad *)(to + (k + i) * PANEL) = columns[i];
        }
        for (; k < depth; k++)
            for (int i = 0; i < 4; i++) to[k * PANEL + i] = x[(row + i) * stride + k];
    }
}

INLINE void widen_strip(const Strip *s, int64_t start, int64_t depth, float *to, const Format format) {
    for (int j = 0; j < STRIP; j++, to += WIDENED_STRIDE) {
        const char *row = weights_of(s, j, format) + start * size_of(format);
        int64_t k = 0;
        _Pragma("GCC unroll 4")
        for (; k < depth - depth % LANES; k += LANES) store(to + k, load_weights(row, k, format));
        for (; k < depth; k++) to[k] = one_weight(row, k, format);
    }
}

// Outer products of a panel with SUMS / 2 widened outputs. The same outputs of the next strip are at `ahead`.
INLINE void panel_tile(const float *panel, const float *w, int64_t depth, float *found, const char *ahead,
                       int64_t row_bytes, int64_t size) {
    Vector sums[SUMS / 2][2];
    UNROLLED (int j = 0; j < SUMS / 2; j++) sums[j][0] = sums[j][1] = splat(0);
    for (int64_t start = 0, step = ahead ? LINE / size : depth; start < depth; start += step) {
        if (ahead)
            UNROLLED (int j = 0; j < SUMS / 2; j++) __builtin_prefetch(ahead + j * row_bytes + start * size, 0, 2);
        for (int64_t k = start, stop = min(depth, start + step); k < stop; k++) {
            Vector low = load(panel + k * PANEL), high = load(panel + k * PANEL + LANES);
            UNROLLED (int j = 0; j < SUMS / 2; j++) {
                Vector weight = splat(w[j * WIDENED_STRIDE + k]);
                sums[j][0] += low * weight, sums[j][1] += high * weight;
            }
        }
    }
    UNROLLED (int j = 0; j < SUMS / 2; j++)
        store(found + j * PANEL, sums[j][0]), store(found + j * PANEL + LANES, sums[j][1]);
}

static void multiply_panels(const Strip *s, const float *panels, Range rows, Range inputs, int adds, float *widened) {
    int64_t depth = inputs.stop - inputs.start, format = s->matrix->format, size = size_of(format);
    if (format == FP32) widen_strip(s, inputs.start, depth, widened, FP32);
    else if (format == BF16) widen_strip(s, inputs.start, depth, widened, BF16);
    else widen_strip(s, inputs.start, depth, widened, INT8);
    int64_t row_bytes = s->matrix->inputs * size;
    const char *next = weights_of(s, 0, format) + STRIP * row_bytes + inputs.start * size;
    for (int64_t row = rows.start; row < rows.stop; row += PANEL, panels += PANEL * depth) {
        float found[STRIP * PANEL] __attribute__((aligned(LINE)));
        for (int j = 0; j < s->count; j += SUMS / 2) {
            const char *ahead = row == rows.start ? next + j * row_bytes : NULL;
            panel_tile(panels, widened + j * WIDENED_STRIDE, depth, found + j * PANEL, ahead, row_bytes, size);
        }
        write_sums(s, found, PANEL, row, PANEL, inputs.start == 0, adds || inputs.start > 0);
    }
}

// Strip `index` of the matrices side by side.
INLINE Strip strip_at(int64_t index, const Matrix *matrix, float *y, int64_t y_stride) {
    for (; index * STRIP >= matrix->outputs; y += matrix->outputs, matrix++) index -= ceil_div(matrix->outputs, STRIP);
    return (Strip){matrix, index * STRIP, min(STRIP, matrix->outputs - index * STRIP), y + index * STRIP, y_stride};
}

int64_t matmul_scratch(int64_t rows) { return rows < PANEL ? 0 : STRIP * WIDENED_STRIDE + BLOCK_ROWS * DEPTH; }

void matmul(const float *x, int64_t rows, const Matrix *matrices, int count, float *y, int adds, float *scratch,
            Thread thread) {
    int64_t inputs = matrices->inputs, y_stride = 0, all_strips = 0;
    for (int m = 0; m < count; m++) y_stride += matrices[m].outputs, all_strips += ceil_div(matrices[m].outputs, STRIP);

    // Threads with the same rows each pack them, so a wide pass is also split by rows.
    int groups = max(1, min(thread.count, rows / (2 * BLOCK_ROWS)));
    while (thread.count % groups) groups--;
    Range strips = share(all_strips, (Thread){thread.index / groups, thread.count / groups});
    Range panels = share(rows / PANEL, (Thread){thread.index % groups, groups});
    Range rest = {rows - rows % PANEL, thread.index % groups ? 0 : rows};

    int blocks = ceil_div(panels.stop - panels.start, BLOCK_ROWS / PANEL), depths = ceil_div(inputs, DEPTH);
    int64_t depth = whole_lines(ceil_div(inputs, depths));
    for (int b = 0; b < blocks; b++) {
        Range part = share(panels.stop - panels.start, (Thread){b, blocks});
        Range block = {(panels.start + part.start) * PANEL, (panels.start + part.stop) * PANEL};
        for (int64_t k = 0; k < inputs; k += depth) {
            Range some = {k, min(inputs, k + depth)};
            float *packed = scratch + STRIP * WIDENED_STRIDE;
            pack_panels(x + block.start * inputs + k, inputs, block.stop - block.start, some.stop - k, packed);
            for (int64_t index = strips.start; index < strips.stop; index++) {
                Strip strip = strip_at(index, matrices, y, y_stride);
                multiply_panels(&strip, packed, block, some, adds, scratch);
            }
        }
    }
    for (int64_t index = strips.start; index < strips.stop && rest.start < rest.stop; index++) {
        Strip strip = strip_at(index, matrices, y, y_stride);
        multiply_rows(&strip, x, rest, adds);
    }
}

typedef struct { const Matrix *matrix; const float *x; float *y, *scratch; int64_t rows; } Call;

static void run_call(void *argument) {
    const Call *c = argument;
    Thread thread = this_thread();
    matmul(c->x, c->rows, c->matrix, 1, c->y, 0, c->scratch + thread.index * matmul_scratch(c->rows), thread);
}

Status linear(const Matrix *matrix, const float *x, float *y, int64_t rows, int threads) {
    threads = team_size(rows * matrix->outputs * matrix->inputs, threads);
    Call call = {matrix, x, y, allocate(threads * matmul_scratch(rows)), rows};
    if (!call.scratch) return OUT_OF_MEMORY;
    GOMP_parallel(run_call, &call, threads, 0);
    free(call.scratch);
    return DONE;
}
