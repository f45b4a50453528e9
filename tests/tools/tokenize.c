/* Drives the tokenizer for tests: `tokenize FOLDER` answers each JSON line on standard input.
 *   {"text": T, "special": B}  ->  {"ids": [...], "ranges": [[start, stop], ...]}
 *   {"ids": [...], "special": B}  ->  {"text": decoded, "streamed": the deltas joined}
 * "special" says whether special tokens are added, or kept by the decoder. */
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/memory.h"
#include "text/tokenizer/detokenizer.h"

static const struct json_limits LIMITS = {.max_depth = 2, .max_values = 1 << 20};

static bool encode(const struct tokenizer *tokenizer, const cJSON *value, bool special,
                   struct buffer *reply, struct error *error) {
    struct buffer text = {0};
    struct encoding encoding = {0};
    struct encode_options options = {.add_special_tokens = special, .with_ranges = true};
    bool ok = json_text(value, &text, error) &&
              tokenizer_encode(tokenizer, text.data, text.length, options, &encoding, error);
    buffer_append_text(reply, "{\"ids\":[");
    for (size_t i = 0; i < encoding.n_tokens; i++) {
        buffer_format(reply, "%s%d", i > 0 ? "," : "", encoding.ids[i]);
    }
    buffer_append_text(reply, "],\"ranges\":[");
    for (size_t i = 0; i < encoding.n_tokens; i++) {
        struct token_range range = encoding.ranges[i];
        buffer_format(reply, "%s[%u,%u]", i > 0 ? "," : "", range.start, range.stop);
    }
    buffer_append_text(reply, "]}");
    encoding_free(&encoding);
    buffer_free(&text);
    return ok;
}

static void write_streamed(const struct tokenizer *tokenizer, const int32_t *ids, size_t n_ids,
                           struct buffer *reply) {
    struct detokenizer detokenizer = {.tokenizer = tokenizer};
    struct buffer text = {0};
    buffer_append_text(&text, "");
    for (size_t i = 0; i < n_ids; i++) {
        bool is_special = tokenizer_is_special(tokenizer, ids[i]);
        struct text_view delta =
            detokenizer_push(&detokenizer, ids[i], is_special, i + 1 == n_ids).text;
        buffer_append(&text, delta.data, delta.length);
    }
    json_write_string(reply, text.data, text.length);
    buffer_free(&text);
    detokenizer_free(&detokenizer);
}

static bool decode(const struct tokenizer *tokenizer, const cJSON *list, bool special,
                   struct buffer *reply, struct error *error) {
    int32_t *ids = memory_new((size_t)cJSON_GetArraySize(list), sizeof *ids);
    size_t n_ids = 0;
    bool ok = true;
    for (const cJSON *value = list->child; ok && value; value = value->next) {
        ok = json_int(value, 0, INT32_MAX, &ids[n_ids++], error);
    }
    struct buffer text = {0};
    tokenizer_decode(tokenizer, ids, n_ids, !special, &text);
    buffer_append_text(reply, "{\"text\":");
    json_write_string(reply, text.data, text.length);
    buffer_append_text(reply, ",\"streamed\":");
    write_streamed(tokenizer, ids, n_ids, reply);
    buffer_append_text(reply, "}");
    buffer_free(&text);
    free(ids);
    return ok;
}

static bool answer(const struct tokenizer *tokenizer, const char *line, size_t length,
                   struct error *error) {
    cJSON *request = json_parse(line, length, LIMITS, error);
    const cJSON *ids = json_get(request, "ids");
    struct buffer reply = {0};
    bool special = true;
    bool ok = request && json_bool(json_get(request, "special"), &special, error) &&
              (ids ? decode(tokenizer, ids, special, &reply, error)
                   : encode(tokenizer, json_get(request, "text"), special, &reply, error));
    if (ok) {
        puts(reply.data);
    }
    buffer_free(&reply);
    cJSON_Delete(request);
    return ok;
}

int main(int argc, char **argv) {
    struct error error = {.message = "usage: tokenize FOLDER"};
    struct tokenizer *tokenizer = argc == 2 ? tokenizer_open(argv[1], &error) : NULL;
    bool ok = tokenizer != NULL;
    char *line = NULL;
    size_t capacity = 0;
    while (ok) {
        ssize_t length = getline(&line, &capacity, stdin);
        if (length < 0) {
            break;
        }
        ok = answer(tokenizer, line, (size_t)length, &error);
    }
    if (!ok) {
        (void)fprintf(stderr, "%s\n", error.message);
    }
    free(line);
    tokenizer_close(tokenizer);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
