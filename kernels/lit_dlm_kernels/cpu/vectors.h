// The widest vectors of the processor that this is compiled on, through the vector extensions of gcc and clang.

#pragma once
#include <stdint.h>

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX2__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
enum { LINE = 64 };  // bytes in a cache line

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

// Both let the compiler keep a tile's sums in registers.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16") for

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE Vector load(const float *from) { return *(const Vector *)from; }
INLINE void store(float *to, Vector v) { *(Vector *)to = v; }
INLINE Vector splat(float x) { return x - (Vector){0}; }
INLINE Vector where(Integers is, Vector a, Vector b) { return (Vector)((is & (Integers)a) | (~is & (Integers)b)); }
INLINE Vector larger(Vector a, Vector b) { return where(a > b, a, b); }

// The first `count` floats, or LANES if there are more. The other lanes get `fill`.
INLINE Vector load_some(const float *from, int64_t count, float fill) {
    if (count >= LANES) return load(from);
    Vector v = splat(fill);
    for (int i = 0; i < count; i++) v[i] = from[i];
    return v;
}

INLINE void store_some(float *to, Vector v, int64_t count) {
    if (count >= LANES) store(to, v);
    else for (int i = 0; i < count; i++) to[i] = v[i];
}

INLINE Quad fold(Vector v) {
    union { Vector whole; Quad parts[LANES / 4]; } split = {v};
    Quad sum = split.parts[0];
    UNROLLED (int i = 1; i < LANES / 4; i++) sum += split.parts[i];
    return sum;
}

INLINE Quad add_pairs(Quad a, Quad b) { return (Quad){a[0], a[2], b[0], b[2]} + (Quad){a[1], a[3], b[1], b[3]}; }

// The sum over the lanes of each of four vectors.
INLINE Quad totals(Vector a, Vector b, Vector c, Vector d) {
    return add_pairs(add_pairs(fold(a), fold(b)), add_pairs(fold(c), fold(d)));
}

INLINE float total(Vector v) { return totals(v, v, v, v)[0]; }

// Lanes of a and then b, by number. gcc wants the numbers as an integer vector of the type `Mask`.
#if defined(__clang__)
#define SHUFFLE(Mask, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Mask, a, b, ...) __builtin_shuffle(a, b, (Mask){__VA_ARGS__})
#endif

// The columns of the 4 × 4 block at `from`, whose rows are `stride` apart.
INLINE void load_transposed(const float *from, int64_t stride, Quad columns[4]) {
    typedef int32_t Mask __attribute__((vector_size(16), unused));
    Quad rows[4];
    UNROLLED (int i = 0; i < 4; i++) rows[i] = *(const Quad *)(from + i * stride);
    Quad a = SHUFFLE(Mask, rows[0], rows[1], 0, 4, 1, 5), b = SHUFFLE(Mask, rows[2], rows[3], 0, 4, 1, 5);
    Quad c = SHUFFLE(Mask, rows[0], rows[1], 2, 6, 3, 7), d = SHUFFLE(Mask, rows[2], rows[3], 2, 6, 3, 7);
    columns[0] = SHUFFLE(Mask, a, b, 0, 1, 4, 5), columns[1] = SHUFFLE(Mask, a, b, 2, 3, 6, 7);
    columns[2] = SHUFFLE(Mask, c, d, 0, 1, 4, 5), columns[3] = SHUFFLE(Mask, c, d, 2, 3, 6, 7);
}

// eˣ for x ≤ 0, as 2ⁿ times the Taylor series of the remainder. It is 0 below e⁻⁶⁰: subnormal products are slow.
INLINE Vector exponential(Vector x) {
    const float rounder = 12582912.f;  // 1.5 · 2²³, whose last bit is worth 1
    Vector shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first with an exact product
    Vector series = r * (1.f / 5040) + 1.f / 720;
    series = ((series * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6;
    series = ((series * r + 0.5f) * r + 1.f) * r + 1.f;
    return where(x < -60.f, splat(0), series * (Vector)(((Bits)shifted + 127) << 23));
}
