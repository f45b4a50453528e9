#include "text/chat/calls/markup.h"

#include <string.h>

#include "base/json.h"

term markup_bytes(struct rules *rules, const char *text) {
    return rules_bytes(rules, text, strlen(text));
}

term markup_json_string(struct rules *rules, const char *text, size_t n_bytes) {
    struct buffer quoted = {0};
    json_write_string(&quoted, text, n_bytes);
    term string = rules_bytes(rules, quoted.data, quoted.length);
    buffer_free(&quoted);
    return string;
}

static term spell_line(struct rules *rules, const struct tokenizer *tokenizer, const char *text,
                       size_t length) {
    struct encoding encoding;
    struct error error;
    if (!tokenizer_encode(tokenizer, text, length, (struct encode_options){0}, &encoding, &error)) {
        return rules_bytes(rules, text, length);
    }
    term spelled = TERM_EMPTY;
    const char *end = text + length;
    for (size_t i = 0; i < encoding.n_tokens; i++) {
        size_t n_bytes;
        const char *bytes = tokenizer_bytes(tokenizer, encoding.ids[i], &n_bytes);
        const char *found = tokenizer_is_special(tokenizer, encoding.ids[i]) && n_bytes > 0
                                ? memmem(text, (size_t)(end - text), bytes, n_bytes)
                                : NULL;
        if (found != NULL) {
            spelled =
                markup_enclose(rules, spelled, rules_bytes(rules, text, (size_t)(found - text)),
                               rules_token(rules, encoding.ids[i]));
            text = found + n_bytes;
        }
    }
    encoding_free(&encoding);
    return rules_join(rules, spelled, rules_bytes(rules, text, (size_t)(end - text)));
}

term markup_tokens(struct rules *rules, const struct tokenizer *tokenizer, const char *text) {
    return text != NULL ? spell_line(rules, tokenizer, text, strlen(text)) : TERM_EMPTY;
}

term markup_loose_tokens(struct rules *rules, const struct tokenizer *tokenizer, const char *text) {
    const char *end = text != NULL ? strchr(text, '\n') : NULL;
    if (end == NULL) {
        return markup_tokens(rules, tokenizer, text);
    }
    term line = spell_line(rules, tokenizer, text, (size_t)(end - text));
    term line_feed = markup_optional(rules, markup_bytes(rules, "\n"));
    return markup_enclose(rules, line, line_feed, markup_loose_tokens(rules, tokenizer, end + 1));
}

term markup_optional(struct rules *rules, term item) {
    return rules_either(rules, TERM_EMPTY, item);
}

term markup_enclose(struct rules *rules, term before, term inside, term after) {
    return rules_join(rules, before, rules_join(rules, inside, after));
}

term markup_series(struct rules *rules, term item, term separator) {
    term next = rules_join(rules, separator, item);
    return rules_join(rules, item, rules_repeat(rules, next, 0, REPEAT_UNBOUNDED));
}

term markup_any_text(struct rules *rules) {
    struct character_range all = {0, LAST_CHARACTER};
    return rules_repeat(rules, rules_character(rules, &all, 1, SPELLING_PLAIN), 0,
                        REPEAT_UNBOUNDED);
}

term markup_text_without(struct rules *rules, term banned) {
    term text = markup_any_text(rules);
    return rules_except(rules, text, markup_enclose(rules, text, banned, text));
}
