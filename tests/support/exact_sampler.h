/* The sampler's rules in FP64, by sorting the vocabulary. */
#ifndef GANNET_TESTS_SUPPORT_EXACT_SAMPLER_H
#define GANNET_TESTS_SUPPORT_EXACT_SAMPLER_H

#include "kernels/ops.h"

struct ranked_token {
    int32_t token;
    double value;
};

/* Rounding may move the edge of top-p or min-p: the first `n_sure` tokens must stay candidates,
 * and those from `n_possible` on must not. Both are 0 if no token is allowed. */
struct exact_sampler {
    struct ranked_token *ranked; /* best first; the caller frees it */
    int n_sure;
    int n_possible;
};

/* `biases`, `history` and `mask` are the row's own; the mask is optional. */
struct exact_sampler exact_sampler(const struct sample_row *row, const float *logits,
                                   int vocabulary, const struct token_bias *biases,
                                   const int32_t *history, const uint32_t *mask);
/* Narrows the candidates by typical-p, and ranks its tokens from the most typical on. */
void exact_keep_typical(struct exact_sampler *exact, const struct sampling *sampling,
                        double typical_p);
/* The Gumbel score of the token at a rank: the largest wins. */
double exact_score(const struct exact_sampler *exact, const struct sample_row *row, int rank);
/* NaN for a row that must fail. */
double exact_log_total(const float *logits, int vocabulary);

#endif
