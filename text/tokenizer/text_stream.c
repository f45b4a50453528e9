/* Each stop string has a Knuth-Morris-Pratt matcher, whose state is also the count of bytes that
 * must be held back on its account. */
#include "text/tokenizer/text_stream.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/unicode/characters.h"

struct stop_matcher {
    char *string;
    size_t length;
    size_t *borders; /* [i]: the longest proper prefix of string[0..i] that is also its suffix */
    size_t n_matched;
};

struct text_stream {
    const struct tokenizer *tokenizer;
    struct stop_matcher *matchers;
    size_t n_matchers;
    int min_tokens;
    int n_tokens;
    bool keep_stop;
    bool has_ended;
    struct buffer unfinished; /* the first bytes of a character */
    struct buffer spelling;   /* of the last token that stayed out of the text */
    struct buffer text;       /* the generated text's tail */
    size_t n_released;        /* of `text` */
};

static size_t match_byte(const struct stop_matcher *matcher, size_t n_matched, char byte) {
    while (n_matched > 0 && matcher->string[n_matched] != byte) {
        n_matched = matcher->borders[n_matched - 1];
    }
    return n_matched + (matcher->string[n_matched] == byte);
}

static void matcher_init(struct stop_matcher *matcher, struct text_view string) {
    REQUIRE(string.length > 0);
    matcher->string = memory_copy(string.data, string.length, 1);
    matcher->length = string.length;
    matcher->borders = memory_new(string.length, sizeof *matcher->borders);
    for (size_t i = 1; i < string.length; i++) {
        matcher->borders[i] = match_byte(matcher, matcher->borders[i - 1], string.data[i]);
    }
}

struct text_stream *text_stream_new(const struct tokenizer *tokenizer, struct text_stops stops) {
    struct text_stream *stream = memory_new(1, sizeof *stream);
    stream->tokenizer = tokenizer;
    stream->matchers = memory_new(stops.n_strings, sizeof *stream->matchers);
    stream->n_matchers = stops.n_strings;
    stream->keep_stop = stops.keep;
    stream->min_tokens = stops.min_tokens;
    for (size_t i = 0; i < stops.n_strings; i++) {
        matcher_init(&stream->matchers[i], stops.strings[i]);
    }
    return stream;
}

void text_stream_free(struct text_stream *stream) {
    if (!stream) {
        return;
    }
    for (size_t i = 0; i < stream->n_matchers; i++) {
        free(stream->matchers[i].string);
        free(stream->matchers[i].borders);
    }
    free(stream->matchers);
    buffer_free(&stream->unfinished);
    buffer_free(&stream->spelling);
    buffer_free(&stream->text);
    free(stream);
}

/* Feeds the matchers the text from `start`. If a stop is completed, says where the text ends. */
static bool find_stop(struct text_stream *stream, size_t start, size_t *end) {
    for (size_t at = start; at < stream->text.length; at++) {
        size_t longest = 0;
        for (size_t i = 0; i < stream->n_matchers; i++) {
            struct stop_matcher *matcher = &stream->matchers[i];
            matcher->n_matched = match_byte(matcher, matcher->n_matched, stream->text.data[at]);
            if (matcher->n_matched == matcher->length) {
                longest = matcher->length > longest ? matcher->length : longest;
                matcher->n_matched = matcher->borders[matcher->length - 1];
            }
        }
        if (longest > 0 && stream->n_tokens >= stream->min_tokens) {
            *end = stream->keep_stop ? at + 1 : at + 1 - longest;
            return true;
        }
    }
    return false;
}

static bool spells_stop(const struct text_stream *stream, const char *bytes, size_t n_bytes) {
    for (size_t i = 0; i < stream->n_matchers; i++) {
        const struct stop_matcher *matcher = &stream->matchers[i];
        if (matcher->length == n_bytes && memcmp(matcher->string, bytes, n_bytes) == 0) {
            return stream->n_tokens >= stream->min_tokens;
        }
    }
    return false;
}

static size_t count_held_bytes(const struct text_stream *stream) {
    size_t n_held = 0;
    for (size_t i = 0; i < stream->n_matchers && !stream->keep_stop; i++) {
        if (stream->matchers[i].n_matched > n_held) {
            n_held = stream->matchers[i].n_matched;
        }
    }
    return n_held;
}

/* Waits until more goes than stays, so that a long stop string does not cost a long move a token.
 */
static void drop_released(struct text_stream *stream) {
    if (stream->n_released > stream->text.length / 2) {
        buffer_consume(&stream->text, stream->n_released);
        stream->n_released = 0;
    }
}

struct text_step text_stream_push(struct text_stream *stream, int32_t id,
                                  enum text_position position) {
    REQUIRE(!stream->has_ended);
    struct text_step step = {.is_special = tokenizer_is_special(stream->tokenizer, id)};
    bool stays_out = step.is_special || position == TEXT_EOS;
    size_t n_bytes = 0;
    const char *bytes = tokenizer_bytes(stream->tokenizer, id, &n_bytes);
    struct buffer *unfinished = &stream->unfinished;
    struct buffer *text = &stream->text;

    stream->n_tokens++;
    bool is_stop = step.is_special && position != TEXT_EOS && spells_stop(stream, bytes, n_bytes);
    bool is_last = position != TEXT_MORE || is_stop;
    drop_released(stream);
    size_t start = text->length;
    buffer_append(unfinished, bytes, stays_out ? 0 : n_bytes);
    buffer_consume(unfinished,
                   characters_mend(unfinished->data, unfinished->length, is_last, text));
    step.token_text = (struct text_view){text->data + start, text->length - start};
    if (stays_out) {
        buffer_clear(&stream->spelling);
        characters_mend(bytes, n_bytes, true, &stream->spelling);
        step.token_text = (struct text_view){stream->spelling.data, stream->spelling.length};
    }

    size_t end = text->length;
    step.hit_stop = find_stop(stream, start, &end) || is_stop;
    stream->has_ended = is_last || step.hit_stop;
    if (!stream->has_ended) {
        end -= count_held_bytes(stream);
    }
    step.delta = (struct text_view){text->data + stream->n_released, end - stream->n_released};
    stream->n_released = end;
    return step;
}
