/* Limits on the next token that need no grammar: vLLM's allowed_token_ids, bad_words and
 * thinking_token_budget. Each is a function of the tokens generated so far and keeps no state, so
 * draft tokens and preemption change nothing. Any thread. */
#ifndef GANNET_ENGINE_DECODE_TOKEN_FILTER_H
#define GANNET_ENGINE_DECODE_TOKEN_FILTER_H

#include <stddef.h>
#include <stdint.h>

enum {
    TOKEN_FILTER_MAX_MARKER_TOKENS = 16
};

struct token_marker {
    int32_t tokens[TOKEN_FILTER_MAX_MARKER_TOKENS];
    int count;
};

/* Owns what it points to. Every id is in the vocabulary. */
struct token_filter {
    uint32_t *allowed; /* a token mask of `n_allowed_words`; with none, all tokens are allowed */
    int n_allowed_words;
    int32_t *bad_words; /* each is its length, from 1, and then its tokens */
    int n_bad_word_ints;

    /* After `reasoning_budget` tokens of reasoning, `reasoning_end` is forced. Its first token ends
     * reasoning wherever it comes, and without one there is no budget. An empty `reasoning_start`
     * means that the prompt has opened the reasoning. */
    int reasoning_budget;
    struct token_marker reasoning_start;
    struct token_marker reasoning_end;
};

/* These three are harmless for NULL. */
struct token_filter *token_filter_copy(const struct token_filter *filter);
void token_filter_free(struct token_filter *filter);
size_t token_filter_count_bytes(const struct token_filter *filter);

/* Clears the bits of the tokens that may not follow `generated`. It never sets one, so the end of
 * reasoning waits until the mask allows it. */
void token_filter_apply(const struct token_filter *filter, const int32_t *generated,
                        int n_generated, uint32_t *mask, int n_words);

#endif
