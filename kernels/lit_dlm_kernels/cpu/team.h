// The threads that share a kernel's work. Each runs the whole kernel, and takes its own share of every loop.

#pragma once
#include <stdlib.h>

#include "vectors.h"

// From torch's own OpenMP library, found when this is loaded. A second pool of threads would spin against the first.
void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned), GOMP_barrier(void);
int omp_get_thread_num(void), omp_get_num_threads(void);

typedef enum { DONE, OUT_OF_MEMORY, OUT_OF_BOUNDS } Status;
typedef struct { int index, count; } Thread;
typedef struct { int64_t start, stop; } Range;

INLINE Thread this_thread(void) { return (Thread){omp_get_thread_num(), omp_get_num_threads()}; }

INLINE Range share(int64_t items, Thread thread) {
    return (Range){items * thread.index / thread.count, items * (thread.index + 1) / thread.count};
}

INLINE void wait_for_team(Thread thread) {
    if (thread.count > 1) GOMP_barrier();
}

// No more threads than have enough multiplications to make up for waking them and waiting for them.
INLINE int team_size(int64_t multiplications, int most) { return max(1, min(most, multiplications >> 16)); }

INLINE int64_t whole_lines(int64_t floats) { return ceil_div(floats, LINE / 4) * (LINE / 4); }

// `count` floats at the start of a cache line, or NULL.
INLINE float *allocate(int64_t count) { return aligned_alloc(LINE, 4 * whole_lines(count + 1)); }
