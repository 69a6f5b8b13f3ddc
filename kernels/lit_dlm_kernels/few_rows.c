// y = x Wᵀ in fp32 for a few rows of x, with W as torch stores it.
//
// Such a product waits for memory. The libraries' kernels fetch a tile of W and then compute on it, which takes the
// sum of both times. This one fetches the next tile while it computes.

#include <stdint.h>

#if defined(__AVX512F__)
enum { LANES = 16, W_TILE = 6 };
#elif defined(__AVX__)
enum { LANES = 8, W_TILE = 3 };
#else
enum { LANES = 4, W_TILE = 3 };
#endif
enum { X_TILE = 4, LINE = 16 };  // The X_TILE × W_TILE sums stay in registers. A cache line has 16 floats.

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Quad __attribute__((vector_size(16)));
typedef struct { const float *x, *w; float *y; int64_t rows, inputs, outputs; } Product;

// From torch's own OpenMP library, found when this is loaded. A second pool of threads would spin against the first.
void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);
int omp_get_thread_num(void), omp_get_num_threads(void);

static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

static inline Quad fold(Vector v) {
    union { Vector whole; Quad parts[LANES / 4]; } split = {v};
    Quad sum = split.parts[0];
    for (int i = 1; i < LANES / 4; i++) sum += split.parts[i];
    return sum;
}

static inline Quad add_pairs(Quad a, Quad b) { return (Quad){a[0], a[2], b[0], b[2]} + (Quad){a[1], a[3], b[1], b[3]}; }

// A tile that overhangs the last row or output repeats it. `fetched` lines are requested in each step.
static inline const float *tile(const Product *p, int64_t row, int64_t output, const float *ahead, int fetched) {
    const float *x[X_TILE], *w[W_TILE];
    for (int i = 0; i < X_TILE; i++) x[i] = p->x + min(row + i, p->rows - 1) * p->inputs;
    for (int j = 0; j < W_TILE; j++) w[j] = p->w + min(output + j, p->outputs - 1) * p->inputs;
    Vector sums[X_TILE][W_TILE] = {0};
    for (int64_t k = 0; k < p->inputs; k += LANES) {
        for (int line = 0; line < fetched; line++, ahead += LINE) __builtin_prefetch(ahead, 0, 2);
        for (int j = 0; j < W_TILE; j++) {
            Vector weights = *(const Vector *)(w[j] + k);
#if defined(__AVX__)
            __asm__("" : "+v"(weights));  // or gcc loads it again for each row
#endif
            for (int i = 0; i < X_TILE; i++) sums[i][j] += *(const Vector *)(x[i] + k) * weights;
        }
    }
#pragma GCC unroll 6
    for (int j = 0; j < W_TILE; j++) {
        Quad first = add_pairs(fold(sums[0][j]), fold(sums[1][j]));
        Quad y = add_pairs(first, add_pairs(fold(sums[2][j]), fold(sums[3][j])));
        for (int i = 0; i < X_TILE; i++)
            p->y[min(row + i, p->rows - 1) * p->outputs + min(output + j, p->outputs - 1)] = y[i];
    }
    return ahead;
}

static void one_threads_share(void *product) {
    const Product *p = product;
    int64_t tiles = (p->outputs + W_TILE - 1) / W_TILE, passes = (p->rows + X_TILE - 1) / X_TILE;
    int thread = omp_get_thread_num(), threads = omp_get_num_threads();
    int fetched = (W_TILE * LANES + LINE * passes - 1) / (LINE * passes);
    for (int64_t t = tiles * thread / threads; t < tiles * (thread + 1) / threads; t++) {
        const float *ahead = p->w + (t + 1) * W_TILE * p->inputs;
        for (int64_t row = 0; row < p->rows; row += X_TILE) ahead = tile(p, row, t * W_TILE, ahead, fetched);
    }
}

// `inputs` is a multiple of 16, and `rows` at least 1.
void few_rows(const float *x, const float *w, float *y, int64_t rows, int64_t inputs, int64_t outputs, int threads) {
    Product product = {x, w, y, rows, inputs, outputs};
    GOMP_parallel(one_threads_share, &product, threads, 0);
}
