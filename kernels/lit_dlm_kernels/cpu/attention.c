// A tile is up to LANES queries of one row that share a key head, with a query in each lane. It reads its keys in
// blocks, with a running softmax. When tiles are too few to go round, each thread takes a part of every tile's keys.

#include "attention.h"

#include <float.h>

enum {
    BLOCK = 32,  // keys. It divides a page
    SUMS = 8,    // vectors that stay in registers
    FEW_TILES = 4,  // for each thread
};

// Query q of a row is token q / group, and head q % group of those that share `kv_head`.
typedef struct { int64_t row, kv_head, first, count; } Tile;
// The softmax over some of a tile's keys: the largest score, Σ exp(score − largest), and the values weighted so.
typedef struct { Vector largest, total, values[]; } Partial;
typedef struct { Integers starts[2], ends[2]; Range hull; } Spans;

INLINE int64_t partial_size(int64_t head_dim) { return whole_lines((2 + head_dim) * LANES); }

// Each thread has room for a tile's queries, and for FEW_TILES partial results for each thread.
INLINE float *slot(float *scratch, int64_t head_dim, Thread thread, int64_t index) {
    return scratch + (thread.index * (1 + FEW_TILES * thread.count) + index) * partial_size(head_dim);
}

int64_t attention_scratch(int64_t head_dim, int threads) {
    return threads * (1 + FEW_TILES * threads) * partial_size(head_dim);
}

// Where each lane's head lies in a tensor whose tokens are `stride` apart, and which token it belongs to.
static void locate(const Attention *a, Tile tile, int64_t stride, int64_t *offsets, int64_t *tokens) {
    int64_t group = a->heads / a->kv_heads, head = tile.first % group;
    int64_t token = a->pages->row_starts[tile.row] + tile.first / group;
    for (int lane = 0; lane < tile.count; lane++) {
        offsets[lane] = token * stride + (tile.kv_head * group + head) * a->head_dim, tokens[lane] = token;
        if (++head == group) head = 0, token++;
    }
}

static Spans spans_of(const Attention *a, const int64_t *tokens, int count) {
    const Pages *pages = a->pages;
    Spans spans = {.hull = {INT32_MAX, 0}};
    for (int lane = 0; lane < count; lane++)
        for (int64_t i = 0, token = tokens[lane]; i < 2; i++) {
            int64_t start = pages->ranges[4 * token + 2 * i], end = pages->ranges[4 * token + 2 * i + 1];
            int64_t first_position = i ? pages->second_positions[token] : 0;
            if (a->window) start += max(0, a->positions[token] - a->window + 1 - first_position);
            start = max(start, 0), end = min(end, pages->table_width * PAGE);
            if (start >= end) continue;
            spans.starts[i][lane] = start, spans.ends[i][lane] = end;
            spans.hull = (Range){min(spans.hull.start, start), max(spans.hull.stop, end)};
        }
    return spans;
}

INLINE Integers overlaps(const Spans *s, int32_t start, int32_t stop) {
    return ((s->starts[0] < stop) & (s->ends[0] > start)) | ((s->starts[1] < stop) & (s->ends[1] > start));
}

INLINE int any(Integers mask) { return total(where(mask, splat(1), splat(0))) > 0; }

INLINE int64_t offset_of_key(const Attention *a, Tile tile, int64_t key) {
    int64_t page = a->pages->table[tile.row * a->pages->table_width + key / PAGE];
    return (tile.kv_head * a->pages->place_count + page * PAGE + key % PAGE) * a->head_dim;
}

// Adds `count` keys from `first` on to the running softmax, and requests the block at `next` from memory.
INLINE void read_block(const Attention *a, const Vector *queries, const Spans *spans, int64_t first, int count,
                       int64_t offset, int64_t next, Partial *partial) {
    const int64_t dim = a->head_dim;
    Vector scores[BLOCK], largest = partial->largest, sums[SUMS];
    for (int key = 0; key < count; key += SUMS) {
        const float *k = a->keys + offset + key * dim;
        const float *next_keys = a->keys + next + key * dim, *next_values = a->values + next + key * dim;
        UNROLLED (int j = 0; j < SUMS; j++) sums[j] = splat(0);
        for (int64_t d = 0; d < dim; d += 2) {  // A head's size is even.
            __builtin_prefetch(next_keys + d * SUMS, 0, 2), __builtin_prefetch(next_values + d * SUMS, 0, 2);
            UNROLLED (int j = 0; j < SUMS; j++) sums[j] += queries[d] * k[j * dim + d];
            UNROLLED (int j = 0; j < SUMS; j++) sums[j] += queries[d + 1] * k[j * dim + d + 1];
        }
        UNROLLED (int j = 0; j < SUMS; j++) {
            Integers is_seen = overlaps(spans, first + key + j, first + key + j + 1);
            scores[key + j] = where(is_seen, sums[j], splat(-__builtin_inff()));
            largest = larger(scores[key + j], largest);
        }
    }
    Vector decay = exponential(partial->largest - largest), total = splat(0);
    for (int key = 0; key < count; key++) total += scores[key] = exponential(scores[key] - largest);
    partial->largest = largest, partial->total = partial->total * decay + total;

    const float *v = a->values + offset;
    int64_t d = 0;
    for (; d + SUMS <= dim; d += SUMS) {
        UNROLLED (int j = 0; j < SUMS; j++) sums[j] = partial->values[d + j] * decay;
        for (int key = 0; key < count; key++)
            UNROLLED (int j = 0; j < SUMS; j++) sums[j] += scores[key] * v[key * dim + d + j];
        UNROLLED (int j = 0; j < SUMS; j++) partial->values[d + j] = sums[j];
    }
    for (; d < dim; d++) {
        partial->values[d] *= decay;
        for (int key = 0; key < count; key++) partial->values[d] += scores[key] * v[key * dim + d];
    }
}

// The softmax over one part of a tile's keys.
static void read_keys(const Attention *a, Tile tile, Thread part, Vector *queries, Partial *partial) {
    int64_t offsets[LANES], tokens[LANES];
    locate(a, tile, a->query_stride, offsets, tokens);
    partial->largest = splat(-FLT_MAX), partial->total = splat(0);
    for (int64_t d = 0; d < a->head_dim; d++) queries[d] = partial->values[d] = splat(0);
    for (int lane = 0; lane < tile.count; lane++)
        for (int64_t d = 0; d < a->head_dim; d++) queries[d][lane] = a->queries[offsets[lane] + d];

    Spans spans = spans_of(a, tokens, tile.count);
    int64_t skipped = spans.hull.start / BLOCK;
    Range blocks = share(max(0, ceil_div(spans.hull.stop, BLOCK) - skipped), part);
    for (int64_t block = skipped + blocks.start; block < skipped + blocks.stop; block++) {
        int64_t first = block * BLOCK, stop = min(first + BLOCK, spans.hull.stop);
        if (!any(overlaps(&spans, first, stop))) continue;
        int64_t next = offset_of_key(a, tile, stop < spans.hull.stop ? stop : first);
        read_block(a, queries, &spans, first, stop - first, offset_of_key(a, tile, first), next, partial);
    }
}

static void merge(Partial *into, const Partial *other, int64_t head_dim) {
    Vector largest = larger(into->largest, other->largest);
    Vector own = exponential(into->largest - largest), theirs = exponential(other->largest - largest);
    into->largest = largest, into->total = into->total * own + other->total * theirs;
    for (int64_t d = 0; d < head_dim; d++) into->values[d] = into->values[d] * own + other->values[d] * theirs;
}

// A query that sees no key gets zeros.
static void write_out(const Attention *a, Tile tile, Partial *partial) {
    int64_t offsets[LANES], tokens[LANES];
    locate(a, tile, a->heads * a->head_dim, offsets, tokens);
    Vector inverse = where(partial->total == 0, splat(0), 1 / partial->total);
    for (int64_t d = 0; d < a->head_dim; d++) partial->values[d] *= inverse;
    for (int lane = 0; lane < tile.count; lane++)
        for (int64_t d = 0; d < a->head_dim; d++) a->out[offsets[lane] + d] = partial->values[d][lane];
}

// Steps to the next tile, from {.first = -LANES} on. Returns whether there is one.
static int advance(const Attention *a, Tile *tile) {
    const int64_t *starts = a->pages->row_starts;
    for (tile->first += LANES; tile->row < a->pages->rows; tile->first = 0) {
        int64_t queries = (starts[tile->row + 1] - starts[tile->row]) * (a->heads / a->kv_heads);
        tile->count = min(LANES, queries - tile->first);
        if (tile->count > 0) return 1;
        if (++tile->kv_head == a->kv_heads) tile->kv_head = 0, tile->row++;
    }
    return 0;
}

void attend(const Attention *a, float *scratch, Thread thread) {
    const Tile before_first = {.first = -LANES};
    int64_t dim = a->head_dim, tiles = 0, index = 0;
    for (Tile tile = before_first; tiles <= FEW_TILES * thread.count && advance(a, &tile);) tiles++;
    int splits_keys = thread.count > 1 && tiles <= FEW_TILES * thread.count;
    Vector *queries = (Vector *)slot(scratch, dim, thread, 0);

    for (Tile tile = before_first; advance(a, &tile); index++) {
        Partial *partial = (Partial *)slot(scratch, dim, thread, splits_keys ? 1 + index : 1);
        if (splits_keys) {
            read_keys(a, tile, thread, queries, partial);
        } else if (index % thread.count == thread.index) {
            read_keys(a, tile, (Thread){0, 1}, queries, partial);
            write_out(a, tile, partial);
        }
    }
    if (!splits_keys) return;
    wait_for_team(thread);
    index = 0;
    for (Tile tile = before_first; advance(a, &tile); index++) {
        if (index % thread.count != thread.index) continue;
        Partial *whole = (Partial *)slot(scratch, dim, (Thread){0, thread.count}, 1 + index);
        for (int other = 1; other < thread.count; other++)
            merge(whole, (Partial *)slot(scratch, dim, (Thread){other, thread.count}, 1 + index), dim);
        write_out(a, tile, whole);
    }
}
