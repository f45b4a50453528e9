#include "server/generate/completion.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/random.h>

#include "base/memory.h"
#include "text/chat/chat_grammar.h"

enum {
    /* A seed of our choosing survives a client whose numbers are doubles. */
    RANDOM_SEED_BITS = 53,
    USUAL_MAX_TOKENS = 1024,
};

struct completion completion_new(void) {
    return (struct completion){
        .n = 1,
        .add_special_tokens = true,
        .max_tokens = MAX_TOKENS_UNSTATED,
        .sampling = {.repetition_penalty = 1, .top_p = 1},
        .typical_p = 1,
        .n_beams = 1,
        .length_penalty = 1,
    };
}

void completion_free(struct completion *completion) {
    chat_free(&completion->chat);
    for (int i = 0; i < completion->n_prompts; i++) {
        buffer_free(&completion->prompts[i].text);
        free(completion->prompts[i].tokens.ids);
        free(completion->prompts[i].ranges);
    }
    free(completion->prompts);
    buffer_free(&completion->embedding.prompt);
    reply_parser_free(completion->parser);
    free(completion->cache_salt);
    adapter_release(completion->adapter);
    free(completion->biases);
    token_rules_free(&completion->token_rules);
    token_filter_free(completion->token_filter);
    constraint_free(&completion->constraint);
    grammar_release(completion->grammar);
    free(completion->stop_tokens.ids);
    for (int i = 0; i < completion->n_stops; i++) {
        buffer_free(&completion->stops[i]);
    }
    free(completion->stops);
}

void completion_expect_chat(struct completion *completion) {
    completion->add_special_tokens = false;
    completion->default_max_tokens = INT_MAX;
    completion->splits_reply = true;
}

bool completion_is_slow(const struct completion *completion) {
    return completion->chat.messages != NULL || completion->constraint.kind != CONSTRAINT_NONE ||
           completion->embedding.input != POOLING_TEXT;
}

/* ---- Rendering ---- */

/* The grammar holds for all of the text, and not only for its calls. */
static bool has_no_free_text(const struct completion *completion) {
    return completion->constraint.kind != CONSTRAINT_NONE ||
           completion->chat.tool_choice == TOOL_CHOICE_REQUIRED;
}

static bool has_grammar(const struct completion *completion) {
    struct tool_use use = chat_tool_use(&completion->chat);
    return has_no_free_text(completion) || chat_grammar_is_needed(&use);
}

/* The reply, and so its grammar, starts in the state that a continued message leaves. */
static bool start_parser(struct completion *completion, const struct chat_prompt *prompt,
                         struct error *error) {
    struct chat_format *format = &completion->format;
    *format = prompt->format;
    if (!completion->splits_reply && format->reasoning == REASONING_POSSIBLE &&
        has_no_free_text(completion)) {
        format->reasoning = REASONING_NONE; /* raw text must match its constraint from the start */
    }
    struct tool_use use = chat_tool_use(&completion->chat);
    completion->parser = reply_parser_new(*format, &use, prompt->continued);
    format->reasoning = reply_parser_reasoning(completion->parser);
    return !has_grammar(completion) || !reply_parser_is_in_call(completion->parser) ||
           error_set_param(error, "continue_final_message",
                           "a message that ends inside a tool call cannot be continued under a "
                           "constraint, a strict tool or a forced call; use tool_choice \"auto\"");
}

static bool fit_template(struct chat *chat, const struct served_model *model, struct error *error) {
    struct tool_use use = chat_tool_use(chat);
    bool ok = chat_template_fit(model->chat_template, chat->messages, &use, error);
    if (use.tools == NULL) {
        cJSON_Delete(chat->tools);
        chat->tools = NULL;
    }
    return ok;
}

static struct encode_options encode_options(const struct completion *completion) {
    return (struct encode_options){.add_special_tokens = completion->add_special_tokens,
                                   .with_ranges = completion->keeps_ranges,
                                   .cancel = completion->cancel};
}

struct token_list completion_take_ids(struct encoding *encoding) {
    struct token_list tokens = {memory_copy(encoding->ids, encoding->n_tokens, sizeof(int32_t)),
                                (int)encoding->n_tokens};
    encoding_free(encoding);
    return tokens;
}

/* Adds the server's variables that the request has not set. */
static void add_template_defaults(struct chat *chat, const cJSON *defaults) {
    for (const cJSON *item = defaults != NULL ? defaults->child : NULL; item != NULL;
         item = item->next) {
        if (chat->variables == NULL) {
            chat->variables = cJSON_CreateObject();
        }
        if (cJSON_GetObjectItemCaseSensitive(chat->variables, item->string) == NULL) {
            REQUIRE(
                cJSON_AddItemToObject(chat->variables, item->string, cJSON_Duplicate(item, true)));
        }
    }
}

bool completion_render(struct completion *completion, const struct served_model *model,
                       struct error *error) {
    struct chat *chat = &completion->chat;
    add_template_defaults(chat, model->template_defaults);
    bool ok = fit_template(chat, model, error);
    struct conversation conversation = {
        .messages = chat->messages,
        .tools = chat->tools,
        .arguments = chat->variables,
        .add_generation_prompt = chat->add_generation_prompt,
        .continues_last = chat->continue_final_message,
        .cancel = completion->cancel,
    };
    completion->prompts = memory_new(1, sizeof(struct prompt));
    completion->n_prompts = 1;
    completion->is_chat = true;
    struct chat_prompt prompt = {0};
    struct encoding encoding;
    ok =
        ok && chat_template_render(model->chat_template, &conversation, &prompt, error) &&
        chat_prompt_encode(&prompt, model->tokenizer, encode_options(completion), &encoding, error);
    chat_drop_messages(chat);
    if (ok) {
        completion->prompts[0] =
            (struct prompt){.text = prompt.rendered.text, .ranges = encoding.ranges};
        encoding.ranges = NULL;
        completion->prompts[0].tokens = completion_take_ids(&encoding);
        prompt.rendered.text = (struct buffer){0};
        ok = start_parser(completion, &prompt, error);
    } else if (error->param[0] == '\0') {
        error_blame(error, "messages");
    }
    chat_prompt_free(&prompt);
    return ok;
}

/* ---- Preparing ---- */

static const char *input_param(const struct completion *completion) {
    return completion->is_chat ? "messages" : "prompt";
}

static bool check_token(int32_t id, const char *place, int vocabulary, struct error *error) {
    return id < vocabulary ||
           error_set_param(error, place,
                           "token id %d in %s is outside the model's vocabulary of %d", id, place,
                           vocabulary);
}

bool completion_check_tokens(struct token_list tokens, const char *place, int vocabulary,
                             struct error *error) {
    for (int i = 0; i < tokens.count; i++) {
        if (!check_token(tokens.ids[i], place, vocabulary, error)) {
            return false;
        }
    }
    return true;
}

static bool prepare_tokens(const struct completion *completion, struct buffer *text,
                           struct token_list *prompt, const struct served_model *model,
                           struct error *error) {
    if (text->length > 0 && !completion->is_chat) {
        struct encoding encoding;
        if (!tokenizer_encode(model->tokenizer, text->data, text->length,
                              encode_options(completion), &encoding, error)) {
            return false;
        }
        *prompt = completion_take_ids(&encoding);
    }
    if (prompt->count == 0) {
        return error_set(error, "the prompt is empty");
    }
    if (!completion_check_tokens(*prompt, "the prompt", model->info->vocabulary, error)) {
        return false;
    }
    if (!completion->echo) {
        buffer_free(text);
    } else if (text->length == 0) {
        tokenizer_decode(model->tokenizer, prompt->ids, (size_t)prompt->count,
                         !completion->keeps_special_tokens, text);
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

/* For a request that states no limit. */
static int choose_max_tokens(const struct completion *completion,
                             const struct served_model *model) {
    int of_route = completion->default_max_tokens;
    int of_server = model->default_max_tokens;
    if (of_route == 0) {
        return of_server > 0 ? of_server : USUAL_MAX_TOKENS;
    }
    return of_server > 0 ? MIN(of_route, of_server) : of_route;
}

/* The context is a limit like max_tokens: a reply that reaches either ends with "length". */
static bool prepare_length(struct completion *completion, struct prompt *prompt,
                           const struct served_model *model, struct error *error) {
    int max_tokens = completion->max_tokens;
    if (max_tokens == MAX_TOKENS_UNSTATED) {
        max_tokens = MAX(choose_max_tokens(completion, model), completion->min_tokens);
    }
    if (completion->min_tokens > max_tokens) {
        return error_set_param(error, "min_tokens",
                               "min_tokens is %d, but at most %d new tokens are asked for",
                               completion->min_tokens, max_tokens);
    }
    int context = model->info->max_context;
    int room = context - prompt->tokens.count;
    int n_needed = MAX(completion->min_tokens, 1);
    if (room < n_needed) {
        completion->overflows_context = true;
        /* Clients match the first sentence, which is OpenAI's, and then shorten their prompt. */
        return error_set_param(error, input_param(completion),
                               "This model's maximum context length is %d tokens. However, the "
                               "prompt has %d tokens, and %s at least %d more",
                               context, prompt->tokens.count,
                               n_needed > 1 ? "min_tokens asks for" : "the reply needs", n_needed);
    }
    if (prompt->tokens.count > served_model_max_prompt(model, n_needed)) {
        completion->overflows_context = true;
        return error_set_param(error, input_param(completion),
                               "This model's maximum context length is %d tokens of input "
                               "(--max-input-tokens). However, the prompt has %d tokens",
                               model->max_input_tokens, prompt->tokens.count);
    }
    prompt->max_tokens = MIN(max_tokens, room);
    return true;
}

static bool prepare_prompts(struct completion *completion, const struct served_model *model,
                            struct error *error) {
    if (completion->max_tokens == 0 && !completion->echo) {
        return error_set_param(error, "max_tokens",
                               "max_tokens must be at least 1, unless the prompt is echoed");
    }
    for (int i = 0; i < completion->n_prompts; i++) {
        struct prompt *prompt = &completion->prompts[i];
        bool ok = prepare_tokens(completion, &prompt->text, &prompt->tokens, model, error) ||
                  error_blame(error, input_param(completion));
        if (!ok || !prepare_length(completion, prompt, model, error)) {
            return completion->n_prompts > 1 && error_prefix(error, "prompt[%d]", i);
        }
        if (completion->is_chat) {
            struct token_list tokens = prompt->tokens;
            prompt->n_transient = chat_count_transient(tokens.ids, tokens.count, model->info);
            prompt->anchors =
                chat_find_anchors(&completion->chat, tokens.ids, tokens.count, model->info);
        }
    }
    return true;
}

/* Waiting would not help one that is larger than the whole queue. */
static bool check_choices(const struct completion *completion, const struct engine_info *info,
                          struct error *error) {
    int n_choices = completion_count_choices(completion);
    int limit = MIN(info->max_batch + info->max_queue, COMPLETION_MAX_CHOICES);
    if (n_choices == 0) {
        return error_set_param(error, "prompt", "the prompt is missing");
    }
    return n_choices <= limit ||
           error_set_param(error, completion->n > 1 ? "n" : "prompt",
                           "the request asks for %d sequences, %d for each prompt, and this server "
                           "takes at most %d at once",
                           n_choices, completion->n, limit);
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
            return error_set_param(error, "logit_bias", "logit_bias gives token %d two values",
                                   biases[i].token);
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
    if (!completion_check_tokens(asked, "stop_token_ids", info->vocabulary, error)) {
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

static bool check_beams(const struct completion *completion, struct error *error) {
    if (completion->n_beams > 1 && has_grammar(completion)) {
        return error_set_param(
            error, "num_beams",
            "num_beams cannot be used with tools that are strict or may not be called");
    }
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

/* The key's number comes first and ends at the colon, so no salt can spell another key's. */
static void scope_salt_to_key(struct completion *completion) {
    if (completion->key_number > 0) {
        char *salt = completion->cache_salt;
        completion->cache_salt =
            memory_format("%d:%s", completion->key_number, salt != NULL ? salt : "");
        free(salt);
    }
}

static bool prepare_grammar(struct completion *completion, const struct served_model *model,
                            struct error *error) {
    if (!has_grammar(completion)) {
        return true;
    }
    completion->grammar = constraint_compile(&completion->constraint, &completion->chat,
                                             completion->format, model, completion->cancel, error);
    return completion->grammar != NULL;
}

static bool prepare_filter(struct completion *completion, const struct served_model *model,
                           struct error *error) {
    struct token_rules *rules = &completion->token_rules;
    /* A filter costs each step a mask, which a budget that is never reached should not. */
    rules->has_reasoning_budget &= rules->reasoning_budget < completion->prompts[0].max_tokens;
    bool ok =
        token_rules_compile(rules, model, completion->format, &completion->token_filter, error);
    token_rules_free(rules);
    return ok && (completion->n_beams == 1 || completion->token_filter == NULL ||
                  error_set_param(error, "num_beams",
                                  "num_beams cannot be used with allowed_token_ids, bad_words or "
                                  "thinking_token_budget"));
}

static bool check_generates(const struct served_model *model, struct error *error) {
    return model->info->pooling.mode == POOLING_NONE ||
           error_set(error, "this is an embedding model, which generates no text; use "
                            "/v1/embeddings");
}

bool completion_prepare(struct completion *completion, const struct served_model *model,
                        struct error *error) {
    prepare_sampling(completion, model->info->vocabulary);
    scope_salt_to_key(completion);
    if (completion->embedding.dimensions > 0) {
        return check_choices(completion, model->info, error) &&
               completion_prepare_inputs(completion, model, error);
    }
    return check_generates(model, error) && check_choices(completion, model->info, error) &&
           prepare_biases(completion, model->info->vocabulary, error) &&
           prepare_stop_tokens(completion, model->info, error) && check_beams(completion, error) &&
           prepare_prompts(completion, model, error) && prepare_filter(completion, model, error) &&
           prepare_grammar(completion, model, error) &&
           completion_prepare_logprobs(completion, model, error);
}

void completion_drop_trees(struct completion *completion) {
    cJSON **trees[] = {&completion->chat.callable, &completion->chat.tools,
                       &completion->chat.variables, &completion->constraint.value};
    for (size_t i = 0; i < COUNT_OF(trees); i++) {
        cJSON_Delete(*trees[i]);
        *trees[i] = NULL;
    }
}

size_t completion_count_bytes(const struct completion *completion) {
    size_t n_bytes =
        grammar_count_bytes(completion->grammar) + reply_parser_count_bytes(completion->parser);
    for (int i = 0; i < completion->n_prompts; i++) {
        const struct prompt *prompt = &completion->prompts[i];
        size_t n_copied_bytes = (size_t)prompt->tokens.count * sizeof(int32_t) +
                                (size_t)completion->n_biases * sizeof(struct token_bias) +
                                token_filter_count_bytes(completion->token_filter);
        n_bytes += prompt->text.length + n_copied_bytes * ((size_t)completion->n + 1);
    }
    return n_bytes;
}

/* ---- Choices ---- */

const char *completion_model_name(const struct completion *completion,
                                  const struct served_model *model) {
    return completion->adapter != NULL ? completion->adapter->name : model->name;
}

int completion_count_choices(const struct completion *completion) {
    return completion->n_prompts * completion->n;
}

const struct prompt *completion_prompt(const struct completion *completion, int choice) {
    return &completion->prompts[choice / completion->n];
}

struct output_options completion_output_options(const struct completion *completion) {
    return (struct output_options){
        .stops = completion->stops,
        /* Where no text is free, a cut would break what the grammar promises. */
        .n_stops = has_no_free_text(completion) ? 0 : (size_t)completion->n_stops,
        .keeps_stop = completion->keep_stop,
        .min_tokens = completion->min_tokens,
        .keeps_special_tokens = completion->keeps_special_tokens,
        .parser = completion->parser,
        .splits_reply = completion->splits_reply,
    };
}

/* SplitMix64's output function, so that requests with neighbouring seeds share no choice. */
static uint64_t derive_seed(uint64_t seed, int rank) {
    if (rank == 0) {
        return seed;
    }
    uint64_t bits = seed + (uint64_t)rank * 0x9E3779B97F4A7C15U;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
    return (bits ^ (bits >> 31)) >> (64 - RANDOM_SEED_BITS);
}

struct request completion_request(const struct completion *completion, int choice, uint64_t id) {
    const struct prompt *prompt = completion_prompt(completion, choice);
    struct request request = {
        .id = id,
        .prompt = prompt->tokens.ids,
        .n_prompt = prompt->tokens.count,
        .n_transient = prompt->n_transient,
        .anchors = prompt->anchors,
        .max_tokens = MAX(prompt->max_tokens, 1), /* a token that nobody asked for is dropped */
        .min_tokens = completion->min_tokens,
        .score_prompt = completion->score_prompt && choice % completion->n == 0,
        .sampling = completion->sampling,
        .typical_p = completion->typical_p < 1 ? completion->typical_p : 0,
        .reports_processed = completion->reports_processed,
        .is_embedding = completion->embedding.dimensions > 0,
        .n_unpooled = prompt->n_unpooled,
        .grammar = completion->grammar,
        .filter = completion->token_filter,
        .priority = completion->priority,
        .biases = completion->biases,
        .n_biases = completion->n_biases,
        .stop_tokens = completion->stop_tokens.ids,
        .n_stop_tokens = completion->stop_tokens.count,
        .cache_salt = completion->cache_salt,
        .adapter = completion->adapter,
        .n_beams = completion->n_beams,
        .length_penalty = completion->length_penalty,
    };
    request.sampling.seed = derive_seed(completion->sampling.seed, choice % completion->n);
    return request;
}
