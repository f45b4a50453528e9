#include "server/api/openai/openai_logprobs.h"

#include <string.h>

/* A token, and the likeliest ones that the client wants beside it. */
struct place {
    struct delta_token token;
    struct delta_token top[MAX_TOP_LOGPROBS + 1];
    int n_top;
    bool is_listed; /* the token is among them */
};

void openai_logprobs_free(struct openai_logprobs *logprobs) {
    buffer_free(&logprobs->content);
    buffer_free(&logprobs->tokens);
    buffer_free(&logprobs->token_logprobs);
    buffer_free(&logprobs->top_logprobs);
    buffer_free(&logprobs->text_offset);
    buffer_free(&logprobs->prompt_logprobs);
    text_stream_free(logprobs->prompt_text);
}

/* The token has one text and one logprob wherever it is shown, for clients compare them. */
static struct place find_place(const struct delta *delta, int n_wanted) {
    struct place place = {.token = delta->token};
    place.n_top = n_wanted < delta->n_top ? n_wanted : delta->n_top;
    for (int i = 0; i < place.n_top; i++) {
        bool is_token = delta->top[i].id == delta->token.id;
        place.top[i] = is_token ? delta->token : delta->top[i];
        place.is_listed |= is_token;
    }
    return place;
}

static void list_token(struct place *place) {
    if (!place->is_listed) {
        place->top[place->n_top++] = place->token;
    }
}

static struct buffer *next_item(struct buffer *items) {
    buffer_append_text(items, items->length > 0 ? "," : "");
    return items;
}

static void write_name(const struct delta_token *token, bool as_id, struct buffer *out) {
    if (as_id) {
        buffer_format(out, "\"token_id:%d\"", token->id);
    } else {
        json_write_string(out, token->text.data, token->text.length);
    }
}

/* ---- A chat's ---- */

/* Leaves the object open. */
static void begin_entry(const struct openai_logprobs *logprobs, const struct delta_token *token,
                        struct buffer *out) {
    size_t n_bytes = 0;
    const char *bytes = tokenizer_bytes(logprobs->tokenizer, token->id, &n_bytes);
    buffer_append_text(out, "{\"token\":");
    write_name(token, logprobs->wishes->tokens_as_ids, out);
    buffer_append_text(out, ",\"logprob\":");
    json_write_float(out, token->logprob);
    buffer_append_text(out, ",\"bytes\":[");
    for (size_t i = 0; i < n_bytes; i++) {
        buffer_format(out, i > 0 ? ",%d" : "%d", (unsigned char)bytes[i]);
    }
    buffer_append_text(out, "]");
}

static void add_content(struct openai_logprobs *logprobs, const struct delta *delta) {
    struct place place = find_place(delta, logprobs->wishes->logprobs);
    struct buffer *out = next_item(&logprobs->content);
    begin_entry(logprobs, &place.token, out);
    buffer_append_text(out, ",\"top_logprobs\":[");
    for (int i = 0; i < place.n_top; i++) {
        buffer_append_text(out, i > 0 ? "," : "");
        begin_entry(logprobs, &place.top[i], out);
        buffer_append_text(out, "}");
    }
    buffer_append_text(out, "]}");
}

/* ---- A text completion's ---- */

static bool are_alike(const struct buffer *first, const struct buffer *second) {
    return first->length == second->length && memcmp(first->data, second->data, first->length) == 0;
}

/* The keys are texts, which tokens can share: any part of a character reads U+FFFD. So that none
 * hides another, the text goes to the chosen token or else the likeliest, and the rest show ids. */
static void write_top_object(const struct place *place, bool as_ids, struct buffer *out) {
    struct buffer names[MAX_TOP_LOGPROBS + 1] = {0};
    for (int i = 0; i < place->n_top; i++) {
        write_name(&place->top[i], as_ids, &names[i]);
    }
    for (int i = 0; i < place->n_top; i++) {
        bool is_taken = false;
        for (int other = 0; other < place->n_top && place->top[i].id != place->token.id; other++) {
            bool comes_first = other < i || place->top[other].id == place->token.id;
            is_taken |= comes_first && are_alike(&names[other], &names[i]);
        }
        buffer_append_text(out, i > 0 ? "," : "{");
        write_name(&place->top[i], as_ids || is_taken, out);
        buffer_append_text(out, ":");
        json_write_float(out, place->top[i].logprob);
    }
    buffer_append_text(out, "}");
    for (int i = 0; i < place->n_top; i++) {
        buffer_free(&names[i]);
    }
}

static void add_columns(struct openai_logprobs *logprobs, const struct delta *delta) {
    bool as_ids = logprobs->wishes->tokens_as_ids;
    write_name(&delta->token, as_ids, next_item(&logprobs->tokens));
    buffer_format(next_item(&logprobs->text_offset), "%zu", logprobs->n_characters);
    if (delta->kind == DELTA_PROMPT && delta->index == 0) {
        buffer_append_text(&logprobs->token_logprobs, "null");
        buffer_append_text(&logprobs->top_logprobs, "null");
        return;
    }
    struct place place = find_place(delta, logprobs->wishes->logprobs);
    list_token(&place);
    json_write_float(next_item(&logprobs->token_logprobs), delta->token.logprob);
    write_top_object(&place, as_ids, next_item(&logprobs->top_logprobs));
}

static size_t count_characters(const char *text, size_t n_bytes) {
    size_t count = 0;
    for (size_t i = 0; i < n_bytes; i++) {
        count += ((unsigned char)text[i] & 0xC0) != 0x80;
    }
    return count;
}

static bool starts_with(struct text_view text, const char *start, size_t n_bytes) {
    return n_bytes <= text.length && memcmp(text.data, start, n_bytes) == 0;
}

/* How many bytes of `rest` the token stands for. A tokenizer may add special tokens, and a space
 * before a word; where it has normalized the text, the token's own length is the best guess. */
static size_t measure_echo(struct text_view rest, const struct delta_token *token) {
    struct text_view text = token->text;
    if (starts_with(rest, text.data, text.length)) {
        return text.length;
    }
    if (token->is_special) {
        return 0;
    }
    if (text.data[0] == ' ' && starts_with(rest, text.data + 1, text.length - 1)) {
        return text.length - 1;
    }
    return text.length < rest.length ? text.length : rest.length;
}

static void pass_echo(struct openai_logprobs *logprobs, const struct buffer *echo,
                      const struct delta_token *token, bool is_last) {
    size_t start = logprobs->n_echoed_bytes;
    if (start == echo->length) {
        return;
    }
    struct text_view rest = {echo->data + start, echo->length - start};
    size_t n_bytes = is_last ? rest.length : measure_echo(rest, token);
    logprobs->n_echoed_bytes += n_bytes;
    logprobs->n_characters += count_characters(rest.data, n_bytes);
}

/* The echo is the whole prompt, even if the model read only its end. */
static void pass_truncated(struct openai_logprobs *logprobs, const struct prompt *prompt) {
    size_t n_kept_bytes = 0;
    for (int i = 0; i < prompt->tokens.count; i++) {
        size_t n_bytes = 0;
        tokenizer_bytes(logprobs->tokenizer, prompt->tokens.ids[i], &n_bytes);
        n_kept_bytes += n_bytes;
    }
    if (n_kept_bytes < prompt->text.length) {
        logprobs->n_echoed_bytes = prompt->text.length - n_kept_bytes;
        logprobs->n_characters = count_characters(prompt->text.data, logprobs->n_echoed_bytes);
    }
}

/* ---- A prompt's ---- */

/* The rank of a token that is not among the likeliest is not known. */
static void add_ranked(struct openai_logprobs *logprobs, const struct delta *delta) {
    struct buffer *out = next_item(&logprobs->prompt_logprobs);
    if (delta->index == 0) {
        buffer_append_text(out, "null");
        return;
    }
    struct place place = find_place(delta, logprobs->wishes->prompt_logprobs);
    int n_ranked = place.n_top;
    list_token(&place);
    for (int i = 0; i < place.n_top; i++) {
        buffer_format(out, "%s\"%d\":{\"logprob\":", i > 0 ? "," : "{", place.top[i].id);
        json_write_float(out, place.top[i].logprob);
        if (i < n_ranked) {
            buffer_format(out, ",\"rank\":%d", i + 1);
        } else {
            buffer_append_text(out, ",\"rank\":null");
        }
        buffer_append_text(out, ",\"decoded_token\":");
        write_name(&place.top[i], false, out);
        buffer_append_text(out, "}");
    }
    buffer_append_text(out, "}");
}

static void take_prompt_token(struct openai_logprobs *logprobs, const struct completion *completion,
                              struct delta delta) {
    const struct prompt *prompt = completion_prompt(completion, delta.choice);
    bool is_last = delta.index == prompt->tokens.count - 1;
    if (delta.index == 0) {
        logprobs->prompt_text = text_stream_new(logprobs->tokenizer, (struct text_stops){0});
        if (prompt->tokens.count == completion->truncate) {
            pass_truncated(logprobs, prompt);
        }
    }
    delta.token.text =
        text_stream_push(logprobs->prompt_text, delta.token.id, is_last ? TEXT_LAST : TEXT_MORE)
            .token_text;
    if (logprobs->wishes->prompt_logprobs != OPENAI_NO_LOGPROBS) {
        add_ranked(logprobs, &delta);
    }
    if (logprobs->wishes->logprobs != OPENAI_NO_LOGPROBS && completion->echo) {
        add_columns(logprobs, &delta);
        pass_echo(logprobs, &prompt->text, &delta.token, is_last);
    }
}

/* ---- All of them ---- */

void openai_logprobs_take(struct openai_logprobs *logprobs, const struct completion *completion,
                          const struct delta *delta) {
    if (delta->kind == DELTA_PROMPT) {
        take_prompt_token(logprobs, completion, *delta);
    }
    if (delta->kind != DELTA_TOKEN || logprobs->wishes->logprobs == OPENAI_NO_LOGPROBS) {
        return;
    }
    if (logprobs->wishes->is_chat) {
        add_content(logprobs, delta);
        return;
    }
    add_columns(logprobs, delta);
    if (!delta->token.is_special) {
        logprobs->n_characters +=
            count_characters(delta->token.text.data, delta->token.text.length);
    }
}

static void flush_array(const char *before, struct buffer *items, struct buffer *out) {
    buffer_format(out, "%s:[", before);
    buffer_append(out, items->data, items->length);
    buffer_append_text(out, "]");
    buffer_free(items);
}

void openai_logprobs_flush(struct openai_logprobs *logprobs, struct buffer *out) {
    buffer_append_text(out, ",\"logprobs\":");
    if (logprobs->wishes->logprobs == OPENAI_NO_LOGPROBS) {
        buffer_append_text(out, "null");
    } else if (logprobs->wishes->is_chat) {
        flush_array("{\"content\"", &logprobs->content, out);
        buffer_append_text(out, ",\"refusal\":null}");
    } else {
        flush_array("{\"tokens\"", &logprobs->tokens, out);
        flush_array(",\"token_logprobs\"", &logprobs->token_logprobs, out);
        flush_array(",\"top_logprobs\"", &logprobs->top_logprobs, out);
        flush_array(",\"text_offset\"", &logprobs->text_offset, out);
        buffer_append_text(out, "}");
    }
}

void openai_logprobs_flush_prompt(struct openai_logprobs *logprobs, struct buffer *out) {
    if (logprobs->wishes->prompt_logprobs != OPENAI_NO_LOGPROBS) {
        flush_array(",\"prompt_logprobs\"", &logprobs->prompt_logprobs, out);
    }
}
