/* The loss of `hmm` in programs/recurrences.py. The compiler is given BATCH, STATES, SYMBOLS and STEPS. */

#include <math.h>
#include <stdint.h>
#include <string.h>

static inline float logsumexp(const float *x, int count, int stride) {
    float largest = x[0], sum = 0;
    for (int i = 1; i < count; i++) largest = x[i * stride] > largest ? x[i * stride] : largest;
    for (int i = 0; i < count; i++) sum += expf(x[i * stride] - largest);
    return largest + logf(sum);
}

static void log_softmax(float *out, const float *x, int count, int stride) {
    float total = logsumexp(x, count, stride);
    for (int i = 0; i < count; i++) out[i * stride] = x[i * stride] - total;
}

float loss(const float *first, const float *moves, const float *emits, const int64_t observed[STEPS][BATCH]) {
    float start[STATES], transitions[STATES * STATES], emissions[SYMBOLS * STATES], alpha[BATCH][STATES];
    log_softmax(start, first, STATES, 1);
    for (int i = 0; i < STATES; i++) {
        log_softmax(transitions + i * STATES, moves + i * STATES, STATES, 1);
        log_softmax(emissions + i, emits + i, SYMBOLS, STATES);
    }
    for (int b = 0; b < BATCH; b++)
        for (int j = 0; j < STATES; j++) alpha[b][j] = start[j] + emissions[observed[0][b] * STATES + j];

    for (int t = 1; t < STEPS; t++)
        for (int b = 0; b < BATCH; b++) {
            float next[STATES], paths[STATES];
            for (int j = 0; j < STATES; j++) {
                for (int i = 0; i < STATES; i++) paths[i] = alpha[b][i] + transitions[i * STATES + j];
                next[j] = logsumexp(paths, STATES, 1) + emissions[observed[t][b] * STATES + j];
            }
            memcpy(alpha[b], next, sizeof next);
        }

    float total = 0;
    for (int b = 0; b < BATCH; b++) total += logsumexp(alpha[b], STATES, 1);
    return -total / BATCH / STEPS;
}
