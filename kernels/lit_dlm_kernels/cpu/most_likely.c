// Each row's first argmax and its probability.

#include "team.h"

typedef struct { float *logits, *probabilities; int64_t *tokens, rows, width, banned; } Call;

static void run_call(void *argument) {
    const Call *c = argument;
    const float none = -__builtin_inff();
    Range own = share(c->rows, this_thread());
    for (int64_t row = own.start, width = c->width; row < own.stop; row++) {
        float *logits = c->logits + row * width, largest = none;
        logits[c->banned] = none;
        Vector lanes = splat(none), sums = splat(0);
        for (int64_t i = 0; i < width; i += LANES) lanes = larger(load_some(logits + i, width - i, none), lanes);
        for (int lane = 0; lane < LANES; lane++) largest = lanes[lane] > largest ? lanes[lane] : largest;
        // In blocks, so that thousands of small terms are not each rounded against the largest.
        for (int64_t start = 0; start < width; start += 64 * LANES) {
            Vector block = splat(0);
            for (int64_t i = start; i < min(width, start + 64 * LANES); i += LANES)
                block += exponential(load_some(logits + i, width - i, none) - largest);
            sums += block;
        }
        float sum = total(sums);
        int64_t token = 0;
        if (sum != sum)  // As in torch, a NaN counts as the largest.
            while (token < width && logits[token] == logits[token]) token++;
        if (sum == sum || token == width)
            for (token = 0; logits[token] != largest;) token++;
        c->tokens[row] = token, c->probabilities[row] = 1 / sum;
    }
}

// The logit of `banned` is set to −∞.
Status most_likely(float *logits, int64_t rows, int64_t width, int64_t banned, int64_t *tokens, float *probabilities,
                   int threads) {
    if (banned < 0 || banned >= width) return OUT_OF_BOUNDS;
    Call call = {logits, probabilities, tokens, rows, width, banned};
    GOMP_parallel(run_call, &call, team_size(16 * rows * width, min(threads, rows)), 0);
    return DONE;
}
