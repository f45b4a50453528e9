#include "server/completion.h"

#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "base/memory.h"

enum {
    /* A seed of our choosing survives a client whose numbers are doubles. */
    RANDOM_SEED_BITS = 53
};

struct completion completion_new(void) {
    return (struct completion){.sampling = {.repetition_penalty = 1, .top_p = 1}};
}

void completion_free(struct completion *completion) {
    cJSON_Delete(completion->messages);
    buffer_free(&completion->text);
    free(completion->prompt.ids);
    free(completion->biases);
    free(completion->stop_tokens.ids);
    for (int i = 0; i < completion->n_stops; i++) {
        buffer_free(&completion->stops[i]);
    }
    free(completion->stops);
}

bool completion_render(struct completion *completion, const struct served_model *model,
                       struct error *error) {
    bool ok =
        chat_template_render(model->chat_template, completion->messages, &completion->text, error);
    cJSON_Delete(completion->messages);
    completion->messages = NULL;
    completion->is_rendered = true;
    return ok;
}

static bool check_token(int32_t id, const char *place, int vocabulary, struct error *error) {
    return id < vocabulary ||
           error_set(error, "token id %d in %s is outside the model's vocabulary of %d", id, place,
                     vocabulary);
}

static bool check_tokens(struct token_list tokens, const char *place, int vocabulary,
                         struct error *error) {
    for (int i = 0; i < tokens.count; i++) {
        if (!check_token(tokens.ids[i], place, vocabulary, error)) {
            return false;
        }
    }
    return true;
}

static bool prepare_prompt(struct completion *completion, const struct served_model *model,
                           struct error *error) {
    struct token_list *prompt = &completion->prompt;
    struct buffer *text = &completion->text;
    if (text->length > 0) {
        struct encode_options options = {.add_special_tokens = !completion->is_rendered};
        struct encoding encoding;
        if (!tokenizer_encode(model->tokenizer, text->data, text->length, options, &encoding,
                              error)) {
            return false;
        }
        prompt->ids = memory_copy(encoding.ids, encoding.n_tokens, sizeof(int32_t));
        prompt->count = (int)encoding.n_tokens;
        encoding_free(&encoding);
    }
    if (prompt->count == 0) {
        return error_set(error, "the prompt is empty");
    }
    if (!check_tokens(*prompt, "the prompt", model->info->vocabulary, error)) {
        return false;
    }
    if (!completion->echo) {
        buffer_free(text);
    } else if (text->length == 0) {
        tokenizer_decode(model->tokenizer, prompt->ids, (size_t)prompt->count, true, text);
    }
    int n_kept = completion->truncate;
    if (n_kept > 0 && n_kept < prompt->count) {
        int32_t *kept =
            memory_copy(prompt->ids + prompt->count - n_kept, (size_t)n_kept, sizeof(int32_t));
        free(prompt->ids);
        *prompt = (struct token_list){kept, n_kept};
    }
    return true;
}

static bool prepare_lengths(struct completion *completion, const struct served_model *model,
                            struct error *error) {
    int context = model->info->max_context;
    int n_prompt = completion->prompt.count;
    int room = context - n_prompt;
    if (room < 1) {
        return error_set(error,
                         "the prompt has %d tokens, but a context of %d tokens allows at most %d",
                         n_prompt, context, context - 1);
    }
    if (completion->max_tokens == 0) {
        int usual = model->default_max_tokens < room ? model->default_max_tokens : room;
        completion->max_tokens = usual > completion->min_tokens ? usual : completion->min_tokens;
    }
    if (completion->max_tokens > room) {
        return error_set(error,
                         "the prompt's %d tokens and %d new tokens exceed the context of %d "
                         "tokens; ask for at most %d",
                         n_prompt, completion->max_tokens, context, room);
    }
    if (completion->min_tokens > completion->max_tokens) {
        return error_set(error, "min_tokens is %d, but at most %d new tokens are asked for",
                         completion->min_tokens, completion->max_tokens);
    }
    return true;
}

static int compare_biases(const void *left, const void *right) {
    return ((const struct token_bias *)left)->token - ((const struct token_bias *)right)->token;
}

static bool prepare_biases(struct completion *completion, int vocabulary, struct error *error) {
    struct token_bias *biases = completion->biases;
    if (completion->n_biases == 0) {
        return true;
    }
    qsort(biases, (size_t)completion->n_biases, sizeof(*biases), compare_biases);
    int n_kept = 1;
    for (int i = 1; i < completion->n_biases; i++) {
        if (biases[i].token != biases[n_kept - 1].token) {
            biases[n_kept++] = biases[i];
        } else if (biases[i].bias != biases[n_kept - 1].bias) {
            return error_set(error, "logit_bias gives token %d two values", biases[i].token);
        }
    }
    completion->n_biases = n_kept;
    return check_token(biases[n_kept - 1].token, "logit_bias", vocabulary, error);
}

static void add_once(struct token_list *list, int32_t id) {
    for (int i = 0; i < list->count; i++) {
        if (list->ids[i] == id) {
            return;
        }
    }
    REQUIRE(list->count < REQUEST_MAX_STOP_TOKENS);
    list->ids[list->count++] = id;
}

static bool prepare_stop_tokens(struct completion *completion, const struct engine_info *info,
                                struct error *error) {
    struct token_list asked = completion->stop_tokens;
    if (!check_tokens(asked, "stop_token_ids", info->vocabulary, error)) {
        return false;
    }
    struct token_list all = {memory_new(REQUEST_MAX_STOP_TOKENS, sizeof(int32_t)), 0};
    for (int i = 0; i < asked.count; i++) {
        add_once(&all, asked.ids[i]);
    }
    for (int i = 0; i < info->n_eos_tokens && !completion->ignore_eos; i++) {
        if (info->eos_tokens[i] < info->vocabulary) {
            add_once(&all, info->eos_tokens[i]);
        }
    }
    free(asked.ids);
    completion->stop_tokens = all;
    return true;
}

static void prepare_sampling(struct completion *completion, int vocabulary) {
    struct sampling *sampling = &completion->sampling;
    if (sampling->top_k >= vocabulary) {
        sampling->top_k = 0;
    }
    if (sampling->n_top_logprobs > vocabulary) {
        sampling->n_top_logprobs = vocabulary;
    }
    if (sampling->temperature > 0 && !completion->has_seed) {
        uint64_t bits = 0;
        REQUIRE(getrandom(&bits, sizeof(bits), 0) == sizeof(bits));
        sampling->seed = bits >> (64 - RANDOM_SEED_BITS);
    }
}

bool completion_prepare(struct completion *completion, const struct served_model *model,
                        struct error *error) {
    prepare_sampling(completion, model->info->vocabulary);
    return prepare_biases(completion, model->info->vocabulary, error) &&
           prepare_stop_tokens(completion, model->info, error) &&
           prepare_prompt(completion, model, error) && prepare_lengths(completion, model, error);
}

struct request completion_request(const struct completion *completion, uint64_t id) {
    return (struct request){
        .id = id,
        .prompt = completion->prompt.ids,
        .n_prompt = completion->prompt.count,
        .max_tokens = completion->max_tokens,
        .min_tokens = completion->min_tokens,
        .score_prompt = completion->score_prompt,
        .sampling = completion->sampling,
        .biases = completion->biases,
        .n_biases = completion->n_biases,
        .stop_tokens = completion->stop_tokens.ids,
        .n_stop_tokens = completion->stop_tokens.count,
    };
}
