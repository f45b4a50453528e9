#include "tests/support/exact_sampler.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/random.h"

/* The relative error allowed in a token's weight, or in a sum of weights. */
static const double SLACK = 1e-4;

static int compare_ranks(const void *left, const void *right) {
    const struct ranked_token *a = left;
    const struct ranked_token *b = right;
    if (a->value != b->value) {
        return a->value > b->value ? -1 : 1;
    }
    return a->token - b->token;
}

static void penalize(struct ranked_token *tokens, int vocabulary, const struct sample_row *row,
                     const int32_t *history) {
    const struct sampling *sampling = &row->sampling;
    bool *is_seen = memory_new(vocabulary, sizeof *is_seen);
    int *n_generated = memory_new(vocabulary, sizeof *n_generated);
    for (int i = 0; i <= row->position; i++) {
        is_seen[history[i]] = true;
        n_generated[history[i]] += i >= row->n_prompt;
    }
    for (int i = 0; i < vocabulary; i++) {
        if (is_seen[i]) {
            double penalty = sampling->repetition_penalty;
            tokens[i].value *= tokens[i].value > 0 ? 1 / penalty : penalty;
            tokens[i].value -= (double)sampling->frequency_penalty * n_generated[i];
            tokens[i].value -= n_generated[i] > 0 ? sampling->presence_penalty : 0;
        }
    }
    free(is_seen);
    free(n_generated);
}

static double log_weight(const struct exact_sampler *exact, const struct sampling *sampling,
                         int rank) {
    return (exact->ranked[rank].value - exact->ranked[0].value) / sampling->temperature;
}

/* How many of the best `count` top-p and min-p keep, with their limits eased by a factor. */
static int count_kept(const struct exact_sampler *exact, const struct sampling *sampling, int count,
                      double easing) {
    double total = 0;
    for (int i = 0; i < count; i++) {
        total += exp(log_weight(exact, sampling, i));
    }
    double above = 1;
    for (int i = 1; i < count; i++) {
        double weight = exp(log_weight(exact, sampling, i));
        /* A token that ties with the best has a weight of exactly 1 in any arithmetic. */
        if ((sampling->top_p < 1 && above >= sampling->top_p * total * easing) ||
            (weight < 1 && weight * easing < sampling->min_p)) {
            return i;
        }
        above += weight;
    }
    return count;
}

struct exact_sampler exact_sampler(const struct sample_row *row, const float *logits,
                                   int vocabulary, const struct token_bias *biases,
                                   const int32_t *history, const uint32_t *mask) {
    const struct sampling *sampling = &row->sampling;
    struct exact_sampler exact = {.ranked = memory_new(vocabulary, sizeof *exact.ranked)};
    for (int i = 0; i < vocabulary; i++) {
        exact.ranked[i] = (struct ranked_token){i, logits[i]};
        if (mask != NULL && (mask[i / MASK_WORD_BITS] & 1U << i % MASK_WORD_BITS) == 0) {
            exact.ranked[i].value = -INFINITY;
        }
    }
    penalize(exact.ranked, vocabulary, row, history);
    for (int i = 0; i < row->n_biases; i++) {
        exact.ranked[biases[i].token].value += biases[i].bias;
    }
    qsort(exact.ranked, vocabulary, sizeof *exact.ranked, compare_ranks);

    int limit = sampling->temperature == 0 ? 1 : sampling->top_k;
    int count = limit > 0 && limit < vocabulary ? limit : vocabulary;
    while (count > 0 && exact.ranked[count - 1].value == -INFINITY) {
        count--;
    }
    exact.n_sure = count > 1 ? count_kept(&exact, sampling, count, 1 - SLACK) : count;
    exact.n_possible = count > 1 ? count_kept(&exact, sampling, count, 1 + SLACK) : count;
    return exact;
}

static int compare_distances(const void *left, const void *right, void *mean) {
    double a = fabs(((const struct ranked_token *)left)->value - *(double *)mean);
    double b = fabs(((const struct ranked_token *)right)->value - *(double *)mean);
    return a != b ? (a > b) - (a < b) : compare_ranks(left, right);
}

/* How many of the first `count` it takes to hold this mass, with those that tie with the last. */
static int count_holding(const struct exact_sampler *exact, const struct sampling *sampling,
                         int count, double mass) {
    int n_kept = 0;
    for (; n_kept < count; n_kept++) {
        if (n_kept > 0 && mass <= 0 &&
            exact->ranked[n_kept].value != exact->ranked[n_kept - 1].value) {
            break;
        }
        mass -= exp(log_weight(exact, sampling, n_kept));
    }
    return n_kept;
}

void exact_keep_typical(struct exact_sampler *exact, const struct sampling *sampling,
                        double typical_p) {
    int count = exact->n_possible;
    if (count < 2) {
        return;
    }
    double total = 0;
    double mean = 0;
    for (int i = 0; i < count; i++) {
        total += exp(log_weight(exact, sampling, i));
        mean += exp(log_weight(exact, sampling, i)) * exact->ranked[i].value;
    }
    mean /= total;
    double best = exact->ranked[0].value;
    qsort_r(exact->ranked, count, sizeof *exact->ranked, compare_distances, &mean);
    total *= exp((best - exact->ranked[0].value) / sampling->temperature);
    const double slack = 10 * SLACK;
    exact->n_sure = count_holding(exact, sampling, count, total * typical_p * (1 - slack));
    exact->n_possible = count_holding(exact, sampling, count, total * typical_p * (1 + slack));
}

double exact_score(const struct exact_sampler *exact, const struct sample_row *row, int rank) {
    if (row->sampling.temperature == 0) {
        return 0;
    }
    uint64_t key = random_key(row->sampling.seed, row->position);
    double unit = random_unit(key, exact->ranked[rank].token);
    return log_weight(exact, &row->sampling, rank) - log(-log1p(-unit));
}

double exact_log_total(const float *logits, int vocabulary) {
    double peak = -INFINITY;
    for (int i = 0; i < vocabulary; i++) {
        peak = fmax(peak, logits[i]);
    }
    double total = 0;
    for (int i = 0; i < vocabulary; i++) {
        total += exp(logits[i] - peak);
    }
    return peak + log(total);
}
