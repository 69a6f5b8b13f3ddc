// A pass through a transformer of Llama's kind. `transformer.py` mirrors these structures.

#include <math.h>
#include <string.h>

#include "attention.h"
#include "matmul.h"

typedef struct {
    Matrix qkv[3], out, gate_up[2], down;
    const float *attention_norm, *mlp_norm, *q_norm, *k_norm;  // The last two may be NULL.
    int64_t window;
    double scale;
} Layer;

typedef struct {
    const Layer *layers;
    const float *final_norm;
    int64_t layer_count, heads, kv_heads, head_dim, first_length;
    double eps, sharpening;  // Queries are scaled by 1 + sharpening · ln(1 + ⌊position / first_length⌋).
} Model;

typedef struct {
    const float *embeddings, *frequencies;
    const int64_t *positions, *outputs, *taps;  // `outputs` is NULL for all tokens. `taps` are inner layers.
    float *states;                              // [output_count, tap_count + 1, width], the result
    float *activations;                         // see `lay_out`
    int64_t tokens, output_count, tap_count;
    double rotary_scale;
    Pages pages;  // all zero if the caller does the attention
} Pass;

typedef struct {
    const Model *model;
    const Pass *pass;
    int64_t first, last, width, query_width, qkv_width, mlp_width, scratch_stride;
    float *qkv, *attended, *hidden, *kept, *normed, *rotation, *gate_up, *activated, *scratch;
} Work;

// Places the activations of `tokens` tokens from `memory` on, and returns how many floats they take.
static int64_t lay_out(Work *w, const Model *m, int64_t tokens, float *memory) {
    w->width = m->layers->out.outputs, w->mlp_width = m->layers->down.inputs;
    w->query_width = m->heads * m->head_dim, w->qkv_width = w->query_width + 2 * m->kv_heads * m->head_dim;
    float **parts[] = {&w->qkv, &w->attended, &w->hidden, &w->kept, &w->normed, &w->rotation,
                       &w->gate_up, &w->activated};
    int64_t widths[] = {w->qkv_width, w->query_width, w->width, w->width, w->width, m->head_dim, 2 * w->mlp_width,
                        max(w->mlp_width, w->query_width)}, size = 0;
    for (int i = 0; i < 8; size += whole_lines(tokens * widths[i++])) *parts[i] = memory ? memory + size : NULL;
    return size;
}

static void rms_norm(const float *x, const float *weight, float *y, int64_t width, float eps) {
    Vector squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        Vector some = load_some(x + i, width - i, 0);
        squares += some * some;
    }
    float scale = 1 / sqrtf(total(squares) / width + eps);
    for (int64_t i = 0; i < width; i++) y[i] = x[i] * scale * weight[i];
}

static void norm_rows(const Work *w, const float *x, int64_t rows, const float *weight, Thread thread) {
    Range own = share(rows, thread);
    for (int64_t i = own.start; i < own.stop; i++)
        rms_norm(x + i * w->width, weight, w->normed + i * w->width, w->width, w->model->eps);
    wait_for_team(thread);
}

static void project(const Work *w, const float *x, int64_t rows, const Matrix *matrices, int count, float *y, int adds,
                    Thread thread) {
    matmul(x, rows, matrices, count, y, adds, w->scratch + thread.index * w->scratch_stride, thread);
    wait_for_team(thread);
}

// Copies the embeddings, and finds each token's cosines and sines.
static void start_pass(const Work *w, Thread thread) {
    const Pass *p = w->pass;
    int64_t half = w->model->head_dim / 2;
    Range own = share(p->tokens, thread);
    int64_t offset = own.start * w->width;
    memcpy(w->hidden + offset, p->embeddings + offset, 4 * (own.stop - own.start) * w->width);
    for (int64_t token = own.start; token < own.stop; token++)
        for (int64_t i = 0; i < half; i++) {
            float angle = (float)p->positions[token] * p->frequencies[i], *rotation = w->rotation + 2 * half * token;
            rotation[i] = cosf(angle) * (float)p->rotary_scale;
            rotation[half + i] = sinf(angle) * (float)p->rotary_scale;
        }
}

INLINE void rotate(float *head, const float *rotation, int64_t half, float scale) {
    for (int64_t i = 0; i < half; i += LANES) {
        Vector a = load_some(head + i, half - i, 0), b = load_some(head + half + i, half - i, 0);
        Vector cos = load_some(rotation + i, half - i, 0), sin = load_some(rotation + half + i, half - i, 0);
        store_some(head + i, (a * cos - b * sin) * scale, half - i);
        store_some(head + half + i, (b * cos + a * sin) * scale, half - i);
    }
}

// Leaves scaled queries, keys and values in `qkv`, and the last two also in their pages.
static void before_attention(const Work *w, int64_t index, Thread thread) {
    const Model *m = w->model;
    const Pass *p = w->pass;
    const Layer *layer = m->layers + index;
    norm_rows(w, w->hidden, p->tokens, layer->attention_norm, thread);
    project(w, w->normed, p->tokens, layer->qkv, 3, w->qkv, 0, thread);
    Range own = share(p->tokens, thread);
    for (int64_t token = own.start, dim = m->head_dim; token < own.stop; token++) {
        float *head = w->qkv + token * w->qkv_width, scale = layer->scale;
        if (m->sharpening) scale *= 1 + m->sharpening * log1p(p->positions[token] / m->first_length);
        for (int64_t h = 0; h < m->heads + m->kv_heads; h++, head += dim) {
            if (layer->q_norm) rms_norm(head, h < m->heads ? layer->q_norm : layer->k_norm, head, dim, m->eps);
            rotate(head, w->rotation + token * dim, dim / 2, h < m->heads ? scale : 1);
        }
        if (!p->pages.storage) continue;
        head = w->qkv + token * w->qkv_width + w->query_width;
        for (int i = 0; i < 2; i++) {
            float *place = p->pages.storage[2 * index + i] + p->pages.places[token] * dim;
            for (int64_t h = 0; h < m->kv_heads; h++, head += dim)
                memcpy(place + h * p->pages.place_count * dim, head, 4 * dim);
        }
    }
    wait_for_team(thread);
}

static void attend_to_pages(const Work *w, int64_t index, Thread thread) {
    const Model *m = w->model;
    const Pages *pages = &w->pass->pages;
    Attention attention = {
        pages, w->pass->positions, w->qkv, pages->storage[2 * index], pages->storage[2 * index + 1], w->attended,
        w->qkv_width, m->heads, m->kv_heads, m->head_dim, m->layers[index].window,
    };
    int64_t in_rows = pages->row_starts[pages->rows], padding = w->pass->tokens - in_rows;
    if (thread.index == 0) memset(w->attended + in_rows * w->query_width, 0, 4 * padding * w->query_width);
    attend(&attention, w->scratch + thread.count * w->scratch_stride, thread);
    wait_for_team(thread);
}

// Copies the rows `outputs` of x. A negative one counts from the end.
static void gather(const Pass *p, const float *x, int64_t width, float *to, int64_t stride, Thread thread) {
    Range own = share(p->output_count, thread);
    for (int64_t i = own.start; i < own.stop; i++) {
        int64_t token = p->outputs ? (p->outputs[i] + p->tokens) % p->tokens : i;
        memcpy(to + i * stride, x + token * width, 4 * width);
    }
}

// SiLU(gate) · up
static void activate(const Work *w, int64_t rows, Thread thread) {
    Range own = share(rows, thread);
    for (int64_t row = own.start, width = w->mlp_width; row < own.stop; row++)
        for (int64_t i = 0; i < width; i += LANES) {
            const float *at = w->gate_up + 2 * row * width + i;
            Vector gate = load_some(at, width - i, 0), up = load_some(at + width, width - i, 0);
            Vector small = exponential(where(gate < 0, gate, -gate));
            Vector silu = where(gate < 0, gate * small, gate) / (1 + small);
            store_some(w->activated + row * width + i, silu * up, width - i);
        }
    wait_for_team(thread);
}

static void after_attention(const Work *w, int64_t index, Thread thread) {
    const Pass *p = w->pass;
    const Layer *layer = w->model->layers + index;
    int is_last = index == w->model->layer_count - 1;
    int64_t rows = p->tokens, stride = (p->tap_count + 1) * w->width;
    float *hidden = w->hidden, *attended = w->attended;
    if (is_last && p->outputs) {  // The other tokens were needed only for their keys.
        rows = p->output_count, hidden = w->kept, attended = w->activated;
        gather(p, w->hidden, w->width, hidden, w->width, thread);
        gather(p, w->attended, w->query_width, attended, w->query_width, thread);
        wait_for_team(thread);
    }
    project(w, attended, rows, &layer->out, 1, hidden, 1, thread);
    norm_rows(w, hidden, rows, layer->mlp_norm, thread);
    project(w, w->normed, rows, layer->gate_up, 2, w->gate_up, 0, thread);
    activate(w, rows, thread);
    project(w, w->activated, rows, &layer->down, 1, hidden, 1, thread);
    for (int64_t tap = 0; tap < p->tap_count; tap++)
        if (p->taps[tap] == index) gather(p, hidden, w->width, p->states + tap * w->width, stride, thread);
    Range own = share(is_last ? rows : 0, thread);
    for (int64_t i = own.start; i < own.stop; i++) {
        float *state = p->states + i * stride + p->tap_count * w->width;
        rms_norm(hidden + i * w->width, w->model->final_norm, state, w->width, w->model->eps);
    }
}

static void run_stages(void *argument) {
    const Work *w = argument;
    Thread thread = this_thread();
    for (int64_t stage = w->first, layers = w->model->layer_count; stage <= w->last; stage++) {
        if (stage == 0) start_pass(w, thread);
        else after_attention(w, stage - 1, thread);
        if (stage == layers) break;
        before_attention(w, stage, thread);
        if (stage == layers - 1 && w->pass->output_count == 0) break;
        if (w->pass->pages.storage) attend_to_pages(w, stage, thread);
    }
}

static int are_within(const int64_t *values, int64_t count, int64_t start, int64_t stop) {
    for (int64_t i = 0; i < count; i++)
        if (values[i] < start || values[i] >= stop) return 0;
    return 1;
}

static int is_in_bounds(const Model *m, const Pass *p) {
    const Pages *pages = &p->pages;
    if (p->outputs && !are_within(p->outputs, p->output_count, -p->tokens, p->tokens)) return 0;
    if (!are_within(p->taps, p->tap_count, 0, m->layer_count - 1)) return 0;
    return !pages->storage ||
           (are_within(pages->places, p->tokens, 0, pages->place_count) &&
            are_within(pages->table, pages->rows * pages->table_width, 0, pages->place_count / PAGE) &&
            are_within(pages->row_starts, pages->rows + 1, 0, p->tokens + 1));
}

// The floats that `activations` needs for `rows`, which is the larger of the counts of tokens and outputs.
int64_t activations_size(const Model *model, int64_t rows) { return lay_out(&(Work){0}, model, rows, NULL); }

// Stage i runs from the attention of layer i − 1 up to that of layer i, and through it if the pass has pages.
// Otherwise the caller reads `qkv` and writes `attended` between stages, which are the first two activations.
Status run_pass(const Model *model, const Pass *pass, int64_t first, int64_t last, int threads) {
    if (!is_in_bounds(model, pass)) return OUT_OF_BOUNDS;
    int64_t rows = max(pass->tokens, pass->output_count);
    Work w = {model, pass, first, last, .scratch_stride = matmul_scratch(rows)};
    lay_out(&w, model, rows, pass->activations);
    // A team waits ten times in a layer, so a thread needs more work here than in one matmul.
    int64_t keys = pass->pages.table_width * PAGE;
    threads = team_size(rows * (w.width * (w.qkv_width + 3 * w.mlp_width) + 8 * keys * w.query_width) / 4, threads);
    w.scratch = allocate(threads * w.scratch_stride + attention_scratch(model->head_dim, threads));
    if (!w.scratch) return OUT_OF_MEMORY;
    GOMP_parallel(run_stages, &w, threads, 0);
    free(w.scratch);
    return DONE;
}
