#include "engine/decode/token_filter.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "kernels/ops.h"

enum {
    MAX_TOKENS_BEFORE_REASONING = 2, /* white space */
    NO_REASONING = -1,
};

struct token_filter *token_filter_copy(const struct token_filter *filter) {
    if (filter == NULL) {
        return NULL;
    }
    struct token_filter *copy = memory_copy(filter, 1, sizeof(*filter));
    copy->allowed = memory_copy(filter->allowed, filter->n_allowed_words, sizeof(uint32_t));
    copy->bad_words = memory_copy(filter->bad_words, filter->n_bad_word_ints, sizeof(int32_t));
    return copy;
}

void token_filter_free(struct token_filter *filter) {
    if (filter != NULL) {
        free(filter->allowed);
        free(filter->bad_words);
        free(filter);
    }
}

size_t token_filter_count_bytes(const struct token_filter *filter) {
    if (filter == NULL) {
        return 0;
    }
    return sizeof(*filter) + (filter->n_allowed_words + filter->n_bad_word_ints) * sizeof(int32_t);
}

static bool are_equal(const int32_t *left, const int32_t *right, int count) {
    return memcmp(left, right, count * sizeof(*left)) == 0;
}

static void ban_bad_words(const struct token_filter *filter, const int32_t *generated,
                          int n_generated, uint32_t *mask) {
    for (int at = 0; at < filter->n_bad_word_ints; at += 1 + filter->bad_words[at]) {
        const int32_t *word = &filter->bad_words[at + 1];
        int n_before = filter->bad_words[at] - 1;
        if (n_before <= n_generated &&
            are_equal(generated + n_generated - n_before, word, n_before)) {
            mask[word[n_before] / MASK_WORD_BITS] &= ~(1U << word[n_before] % MASK_WORD_BITS);
        }
    }
}

/* The index of the first token of reasoning, or NO_REASONING. */
static int find_reasoning(const struct token_marker *start, const int32_t *generated,
                          int n_generated) {
    for (int i = 0; i <= MAX_TOKENS_BEFORE_REASONING && i + start->count <= n_generated; i++) {
        if (are_equal(generated + i, start->tokens, start->count)) {
            return i + start->count;
        }
    }
    return NO_REASONING;
}

static int32_t find_forced_token(const struct token_filter *filter, const int32_t *generated,
                                 int n_generated) {
    const struct token_marker *marker = &filter->reasoning_end;
    int start = find_reasoning(&filter->reasoning_start, generated, n_generated);
    if (marker->count == 0 || start == NO_REASONING ||
        n_generated - start < filter->reasoning_budget) {
        return NO_TOKEN;
    }
    int end = start;
    while (end < n_generated && generated[end] != marker->tokens[0]) {
        end++;
    }
    bool is_due = end - start >= filter->reasoning_budget && n_generated - end < marker->count;
    return is_due ? marker->tokens[n_generated - end] : NO_TOKEN;
}

void token_filter_apply(const struct token_filter *filter, const int32_t *generated,
                        int n_generated, uint32_t *mask, int n_words) {
    for (int i = 0; i < filter->n_allowed_words; i++) {
        mask[i] &= filter->allowed[i];
    }
    ban_bad_words(filter, generated, n_generated, mask);
    int32_t forced = find_forced_token(filter, generated, n_generated);
    if (forced == NO_TOKEN) {
        return;
    }
    uint32_t bit = 1U << forced % MASK_WORD_BITS;
    if (mask[forced / MASK_WORD_BITS] & bit) {
        memset(mask, 0, n_words * sizeof(*mask));
        mask[forced / MASK_WORD_BITS] = bit;
    }
}
