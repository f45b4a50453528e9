/* The text that is held back is a prefix of the stop string that has matched furthest, so it needs
 * no buffer of its own. */
#include "text/tokenizer/stop_strings.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/memory.h"

struct stop_matcher {
    char *string;
    size_t length;
    size_t *borders; /* [i]: the longest proper prefix of string[0..i] that is also its suffix */
    size_t n_matched;
};

struct stop_strings {
    struct stop_matcher *matchers;
    size_t n_matchers;
    size_t last_match;
    bool keeps_stop;
};

static size_t match_byte(const struct stop_matcher *matcher, size_t n_matched, char byte) {
    while (n_matched > 0 && matcher->string[n_matched] != byte) {
        n_matched = matcher->borders[n_matched - 1];
    }
    return n_matched + (matcher->string[n_matched] == byte);
}

static void matcher_init(struct stop_matcher *matcher, const struct buffer *string) {
    REQUIRE(string->length > 0);
    matcher->string = memory_copy(string->data, string->length, 1);
    matcher->length = string->length;
    matcher->borders = memory_new(string->length, sizeof *matcher->borders);
    for (size_t i = 1; i < string->length; i++) {
        matcher->borders[i] = match_byte(matcher, matcher->borders[i - 1], string->data[i]);
    }
}

struct stop_strings *stop_strings_new(const struct buffer *strings, size_t n_strings,
                                      bool keeps_stop) {
    struct stop_strings *stops = memory_new(1, sizeof *stops);
    stops->matchers = memory_new(n_strings, sizeof *stops->matchers);
    stops->n_matchers = n_strings;
    stops->keeps_stop = keeps_stop;
    for (size_t i = 0; i < n_strings; i++) {
        matcher_init(&stops->matchers[i], &strings[i]);
    }
    return stops;
}

void stop_strings_free(struct stop_strings *stops) {
    for (size_t i = 0; i < stops->n_matchers; i++) {
        free(stops->matchers[i].string);
        free(stops->matchers[i].borders);
    }
    free(stops->matchers);
    free(stops);
}

bool stop_strings_has(struct stop_strings *stops, struct text_view text) {
    for (size_t i = 0; i < stops->n_matchers; i++) {
        const struct stop_matcher *matcher = &stops->matchers[i];
        if (matcher->length == text.length &&
            memcmp(matcher->string, text.data, text.length) == 0) {
            stops->last_match = i;
            return true;
        }
    }
    return false;
}

static struct text_view find_held(const struct stop_strings *stops) {
    struct text_view held = {"", 0};
    for (size_t i = 0; i < stops->n_matchers && !stops->keeps_stop; i++) {
        if (stops->matchers[i].n_matched > held.length) {
            held = (struct text_view){stops->matchers[i].string, stops->matchers[i].n_matched};
        }
    }
    return held;
}

static void reset(struct stop_strings *stops) {
    for (size_t i = 0; i < stops->n_matchers; i++) {
        stops->matchers[i].n_matched = 0;
    }
}

/* The length of the longest stop string that the byte completes, or 0. */
static size_t advance(struct stop_strings *stops, char byte) {
    size_t longest = 0;
    for (size_t i = 0; i < stops->n_matchers; i++) {
        struct stop_matcher *matcher = &stops->matchers[i];
        matcher->n_matched = match_byte(matcher, matcher->n_matched, byte);
        if (matcher->n_matched == matcher->length) {
            stops->last_match = matcher->length > longest ? i : stops->last_match;
            longest = MAX(matcher->length, longest);
            matcher->n_matched = matcher->borders[matcher->length - 1];
        }
    }
    return longest;
}

/* Appends the first `n_bytes` of `held` followed by `text`. */
static void release(struct text_view held, struct text_view text, size_t n_bytes,
                    struct buffer *out) {
    size_t n_held = MIN(n_bytes, held.length);
    buffer_append(out, held.data, n_held);
    buffer_append(out, text.data, n_bytes - n_held);
}

bool stop_strings_push(struct stop_strings *stops, struct text_view text, bool may_stop,
                       struct buffer *out) {
    struct text_view held = find_held(stops);
    for (size_t at = 0; at < text.length; at++) {
        size_t n_stop_bytes = advance(stops, text.data[at]);
        if (n_stop_bytes > 0 && may_stop) {
            release(held, text, held.length + at + 1 - (stops->keeps_stop ? 0 : n_stop_bytes), out);
            reset(stops);
            return true;
        }
    }
    release(held, text, held.length + text.length - find_held(stops).length, out);
    return false;
}

size_t stop_strings_last_match(const struct stop_strings *stops) {
    return stops->last_match;
}

void stop_strings_flush(struct stop_strings *stops, struct buffer *out) {
    struct text_view held = find_held(stops);
    buffer_append(out, held.data, held.length);
    reset(stops);
}
