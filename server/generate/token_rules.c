#include "server/generate/token_rules.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

void token_rules_free(struct token_rules *rules) {
    free(rules->allowed_ids);
    for (int i = 0; i < rules->n_bad_words; i++) {
        buffer_free(&rules->bad_words[i]);
    }
    free(rules->bad_words);
    *rules = (struct token_rules){0};
}

static bool compile_allowed(const struct token_rules *rules, int vocabulary,
                            struct token_filter *filter, struct error *error) {
    filter->n_allowed_words = rules->n_allowed_ids > 0 ? mask_words(vocabulary) : 0;
    filter->allowed = memory_new((size_t)filter->n_allowed_words, sizeof(*filter->allowed));
    for (int i = 0; i < rules->n_allowed_ids; i++) {
        int32_t id = rules->allowed_ids[i];
        if (id >= vocabulary) {
            return error_set_param(
                error, "allowed_token_ids",
                "token id %d in allowed_token_ids is outside the model's vocabulary of %d", id,
                vocabulary);
        }
        filter->allowed[id / MASK_WORD_BITS] |= 1U << id % MASK_WORD_BITS;
    }
    return true;
}

/* A tokenizer can know more tokens than its model writes. */
static bool can_generate(const struct encoding *encoding, const struct served_model *model) {
    for (size_t i = 0; i < encoding->n_tokens; i++) {
        if (encoding->ids[i] >= model->info->vocabulary) {
            return false;
        }
    }
    return encoding->n_tokens > 0;
}

static bool add_bad_word(const char *text, size_t n_bytes, const struct served_model *model,
                         struct buffer *ints, struct error *error) {
    struct encoding encoding;
    if (!tokenizer_encode(model->tokenizer, text, n_bytes, (struct encode_options){0}, &encoding,
                          error)) {
        return error_within(error, "bad_words");
    }
    if (can_generate(&encoding, model)) {
        int32_t length = (int32_t)encoding.n_tokens;
        buffer_append(ints, &length, sizeof(length));
        buffer_append(ints, encoding.ids, encoding.n_tokens * sizeof(*encoding.ids));
    }
    encoding_free(&encoding);
    return true;
}

static bool compile_bad_words(const struct token_rules *rules, const struct served_model *model,
                              struct token_filter *filter, struct error *error) {
    struct buffer ints = {0};
    struct buffer spaced = {0};
    bool ok = true;
    for (int i = 0; ok && i < rules->n_bad_words; i++) {
        const struct buffer *word = &rules->bad_words[i];
        size_t n_spaces = strspn(word->data, " ");
        buffer_clear(&spaced);
        buffer_append_text(&spaced, " ");
        buffer_append(&spaced, word->data + n_spaces, word->length - n_spaces);
        ok = add_bad_word(spaced.data + 1, spaced.length - 1, model, &ints, error) &&
             add_bad_word(spaced.data, spaced.length, model, &ints, error);
    }
    filter->bad_words = memory_copy(ints.data, ints.length, 1);
    filter->n_bad_word_ints = (int)(ints.length / sizeof(int32_t));
    buffer_free(&ints);
    buffer_free(&spaced);
    return ok;
}

/* The engine knows a marker by its tokens, so it must be one that has no other tokenization. */
static bool encode_marker(const char *text, const struct served_model *model,
                          struct token_marker *marker) {
    struct encoding encoding;
    struct error unused;
    if (!tokenizer_encode(model->tokenizer, text, strlen(text), (struct encode_options){0},
                          &encoding, &unused)) {
        return false;
    }
    bool ok = can_generate(&encoding, model) &&
              encoding.n_tokens <= TOKEN_FILTER_MAX_MARKER_TOKENS &&
              (encoding.n_tokens == 1 || tokenizer_is_special(model->tokenizer, encoding.ids[0]));
    if (ok) {
        memcpy(marker->tokens, encoding.ids, encoding.n_tokens * sizeof(*encoding.ids));
        marker->count = (int)encoding.n_tokens;
    }
    encoding_free(&encoding);
    return ok;
}

static bool compile_budget(const struct token_rules *rules, const struct served_model *model,
                           struct chat_format format, struct token_filter *filter,
                           struct error *error) {
    if (!rules->has_reasoning_budget || format.reasoning == REASONING_NONE) {
        return true;
    }
    filter->reasoning_budget = rules->reasoning_budget;
    bool ok = (format.reasoning == REASONING_BEGUN ||
               encode_marker(format.markers->open, model, &filter->reasoning_start)) &&
              encode_marker(format.markers->close, model, &filter->reasoning_end);
    return ok || rules->is_budget_a_hint ||
           error_set_param(error, "thinking_token_budget",
                           "thinking_token_budget needs a model whose tokenizer has tokens for "
                           "the start and the end of reasoning");
}

bool token_rules_compile(const struct token_rules *rules, const struct served_model *model,
                         struct chat_format format, struct token_filter **filter,
                         struct error *error) {
    struct token_filter *made = memory_new(1, sizeof(*made));
    bool ok = compile_allowed(rules, model->info->vocabulary, made, error) &&
              compile_bad_words(rules, model, made, error) &&
              compile_budget(rules, model, format, made, error);
    if (made->n_allowed_words > 0 || made->n_bad_word_ints > 0 || made->reasoning_end.count > 0) {
        *filter = made;
    } else {
        token_filter_free(made);
    }
    return ok;
}
