// Span attention over pages, which are read in place.

#pragma once
#include "team.h"

enum { PAGE = 64 };

// The tensors of a `PagedLayout`, and their sizes.
typedef struct {
    const int64_t *ranges, *second_positions, *places, *table, *row_starts;
    float *const *storage;  // each layer's keys and values, [kv_heads, place_count, head_dim]
    int64_t rows, table_width, place_count;
} Pages;

typedef struct {
    const Pages *pages;
    const int64_t *positions;
    const float *queries, *keys, *values;  // The queries are scaled, and `query_stride` apart from token to token.
    float *out;                            // [tokens, heads, head_dim]
    int64_t query_stride, heads, kv_heads, head_dim, window;  // A window of 0 is none.
} Attention;

// How many floats of scratch memory a team needs.
int64_t attention_scratch(int64_t head_dim, int threads);

// This thread's share. The whole team must call this.
void attend(const Attention *attention, float *scratch, Thread thread);
