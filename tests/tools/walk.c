/* Drives JSON schemas for tests: `walk FOLDER` answers each JSON line on standard input. The
 * folder's tokenizer must give each byte its own value as an id.
 *   {"schema": S, "walks": N, "texts": [...]}  ->  {"error": message}, or
 *   {"walks": [N random texts, null if too long], "accepted": [...], "compile_us": CPU time}
 * "open": true allows unlisted properties. With "form", a schema_form, only S's `items` is read. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "text/grammar/grammar.h"
#include "text/grammar/schema/schema.h"
#include "text/tokenizer/tokenizer.h"

enum {
    N_BYTES = 256,
    MAX_WALK_BYTES = 3000,
};

static const struct json_limits LIMITS = {.max_depth = 900, .max_values = 1 << 20};

/* Each walk leans to one of these: to closing, to the ends of ranges, or to keys that collide. */
static const char *const LEANINGS[] = {"\"]}", "\"]},0", "\"]},9", "\",ab", "\"]},[{:.-1", "\"}\\"};

/* A byte that the mask allows, from `leaning` if it can be; -1 if there is none. */
static int pick(const uint32_t *mask, const char *leaning, unsigned *seed) {
    int allowed[N_BYTES];
    int n_allowed = 0;
    for (int byte = 0; byte < N_BYTES; byte++) {
        if (mask[byte / 32] >> byte % 32 & 1 && (!leaning || (byte && strchr(leaning, byte)))) {
            allowed[n_allowed++] = byte;
        }
    }
    if (n_allowed == 0) {
        return leaning ? pick(mask, NULL, seed) : -1;
    }
    return allowed[rand_r(seed) % n_allowed];
}

static void write_walk(struct grammar *grammar, unsigned seed, struct buffer *reply) {
    const char *leaning = LEANINGS[seed % (sizeof LEANINGS / sizeof *LEANINGS)];
    struct matcher matcher = matcher_start(grammar);
    char text[MAX_WALK_BYTES];
    for (size_t length = 0; length < sizeof text; length++) {
        if (matcher_is_complete(matcher) || (matcher_may_end(matcher) && rand_r(&seed) % 8 == 0)) {
            json_write_string(reply, text, length);
            return;
        }
        uint32_t mask[N_BYTES / 32];
        REQUIRE(matcher_fill_mask(matcher, mask));
        int byte = pick(mask, rand_r(&seed) % 3 > 0 ? leaning : NULL, &seed);
        REQUIRE(byte >= 0 && matcher_advance(&matcher, byte));
        text[length] = (char)byte;
    }
    buffer_append_text(reply, "null");
}

static bool accepts(struct grammar *grammar, const char *text) {
    struct matcher matcher = matcher_start(grammar);
    while (*text && matcher_advance(&matcher, (unsigned char)*text)) {
        text++;
    }
    return !*text && matcher_may_end(matcher);
}

static bool read_schema(struct rules *rules, const cJSON *request, term *out, struct error *error) {
    const cJSON *schema = json_get(request, "schema");
    const cJSON *form = json_get(request, "form");
    if (form) {
        return schema_read_part(rules, schema, json_get(schema, "items"), form->valueint, out,
                                error);
    }
    return cJSON_IsTrue(json_get(request, "open")) ? schema_read_open(rules, schema, out, error)
                                                   : schema_read(rules, schema, out, error);
}

static struct grammar *compile(const cJSON *request, const struct lexicon *lexicon,
                               struct error *error) {
    struct rules *rules = rules_new();
    term start;
    if (!read_schema(rules, request, &start, error)) {
        rules_free(rules);
        return NULL;
    }
    return grammar_new(rules, start, lexicon, error);
}

static void answer(const struct lexicon *lexicon, const cJSON *request, struct buffer *reply) {
    struct error error;
    clock_t start = clock();
    struct grammar *grammar = compile(request, lexicon, &error);
    buffer_format(reply, "{\"compile_us\":%.0f,", 1e6 * (clock() - start) / CLOCKS_PER_SEC);
    if (!grammar) {
        buffer_append_text(reply, "\"error\":");
        json_write_string(reply, error.message, strlen(error.message));
        buffer_append_text(reply, "}");
        return;
    }
    buffer_append_text(reply, "\"walks\":[");
    for (int i = 0; i < json_get(request, "walks")->valueint; i++) {
        buffer_append_text(reply, i > 0 ? "," : "");
        write_walk(grammar, (unsigned)i, reply);
    }
    buffer_append_text(reply, "],\"accepted\":[");
    for (const cJSON *text = json_get(request, "texts")->child; text; text = text->next) {
        buffer_format(reply, "%s%s", accepts(grammar, text->valuestring) ? "true" : "false",
                      text->next ? "," : "");
    }
    buffer_append_text(reply, "]}");
    grammar_release(grammar);
}

int main(int argc, char **argv) {
    struct error error = {.message = "usage: walk FOLDER"};
    struct tokenizer *tokenizer = argc == 2 ? tokenizer_open(argv[1], &error) : NULL;
    struct lexicon *lexicon = tokenizer ? lexicon_new(tokenizer, N_BYTES) : NULL;
    bool ok = lexicon != NULL;
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; ok && (length = getline(&line, &capacity, stdin)) >= 0;) {
        cJSON *request = json_parse(line, (size_t)length, LIMITS, &error);
        ok = request != NULL;
        if (ok) {
            struct buffer reply = {0};
            answer(lexicon, request, &reply);
            puts(reply.data);
            fflush(stdout);
            buffer_free(&reply);
        }
        cJSON_Delete(request);
    }
    if (!ok) {
        (void)fprintf(stderr, "%s\n", error.message);
    }
    free(line);
    if (lexicon) {
        lexicon_free(lexicon);
    }
    tokenizer_close(tokenizer);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
