#include "text/chat/chat_prompt.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum token_class {
    TOKEN_UNSEEN,
    TOKEN_CONTROL,      /* only the template may spell it */
    TOKEN_REPLY_MARKER, /* an assistant may too */
    TOKEN_HARMLESS,     /* anyone may */
};

/* What models write inside their own turn. None opens or closes a turn, or a tool's result. */
static const char *const REPLY_MARKERS[] = {
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_calls>", "</tool_calls>",
    /* Llama, Mistral */
    "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]",
    /* GLM */
    "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>",
    /* DeepSeek */
    "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>", "<｜tool▁sep｜>",
    /* Gemma 4 */
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>",
    /* LFM, Granite */
    "<|tool_call_start|>", "<|tool_call_end|>", "<|tool_call|>"};

/* Gemma's tokenizers add these for web pages. <s> is left out: elsewhere it is BOS. */
static const char *const HTML_ELEMENTS[] = {
    "a",      "b",     "blockquote", "body",  "br", "caption", "code",   "div",  "em",
    "footer", "h1",    "h2",         "h3",    "h4", "h5",      "h6",     "html", "i",
    "iframe", "img",   "li",         "ol",    "p",  "span",    "strong", "sub",  "sup",
    "table",  "tbody", "td",         "tfoot", "th", "thead",   "tr",     "u",    "ul"};

struct guard {
    const struct chat_prompt *prompt;
    const struct tokenizer *tokenizer;
    uint8_t *classes; /* by id; NULL until a client's bytes spell an added token */
};

static bool is_among(struct text_view text, const char *const *words, size_t n_words) {
    for (size_t i = 0; i < n_words; i++) {
        if (strlen(words[i]) == text.length && memcmp(words[i], text.data, text.length) == 0) {
            return true;
        }
    }
    return false;
}

static struct text_view trim(struct text_view text) {
    size_t n_leading = jinja_leading_space(text.data, text.length);
    text = (struct text_view){text.data + n_leading, text.length - n_leading};
    text.length -= jinja_trailing_space(text.data, text.length);
    return text;
}

/* A name with signs about it, as against a word, a number or a run of signs. */
static bool is_markup(struct text_view text) {
    bool has_name = false;
    bool has_sign = false;
    bool has_other = false; /* non-ASCII, which can be either */
    for (size_t i = 0; i < text.length; i++) {
        unsigned char byte = (unsigned char)text.data[i];
        has_name |= isalpha(byte) != 0;
        has_sign |= ispunct(byte) != 0;
        has_other |= !isascii(byte);
    }
    return has_name + has_sign + has_other >= 2;
}

static bool is_bracketed(struct text_view text) {
    char first = text.data[0];
    char last = text.data[text.length - 1];
    return (first == '<' && last == '>') || (first == '[' && last == ']');
}

static bool is_html_tag(struct text_view bracketed) {
    size_t start = bracketed.data[1] == '/' ? 2 : 1;
    struct text_view name = {bracketed.data + start, bracketed.length - start - 1};
    return bracketed.data[0] == '<' && is_among(name, HTML_ELEMENTS, COUNT_OF(HTML_ELEMENTS));
}

static enum token_class classify(const struct guard *guard, int32_t id) {
    struct text_view text;
    text.data = tokenizer_bytes(guard->tokenizer, id, &text.length);
    text = trim(text);
    if (is_among(text, REPLY_MARKERS, COUNT_OF(REPLY_MARKERS))) {
        return TOKEN_REPLY_MARKER;
    }
    if (tokenizer_is_special(guard->tokenizer, id)) {
        return TOKEN_CONTROL;
    }
    struct text_view source = guard->prompt->source;
    bool is_control =
        is_markup(text) && ((is_bracketed(text) && !is_html_tag(text)) ||
                            memmem(source.data, source.length, text.data, text.length) != NULL);
    return is_control ? TOKEN_CONTROL : TOKEN_HARMLESS;
}

static bool allows(void *context, int32_t id, struct token_range range) {
    struct guard *guard = context;
    const struct rendered *rendered = &guard->prompt->rendered;
    /* A normalized SentencePiece token takes in the space before it, whoever wrote that. */
    range.start += range.stop - range.start > 1 && rendered->text.data[range.start] == ' ';
    enum origin origin = origin_of_range(rendered->origins, range.start, range.stop);
    if (origin == ORIGIN_TEMPLATE) {
        return true;
    }
    if (guard->classes == NULL) {
        guard->classes = memory_new((size_t)tokenizer_size(guard->tokenizer), 1);
    }
    if (guard->classes[id] == TOKEN_UNSEEN) {
        guard->classes[id] = (uint8_t)classify(guard, id);
    }
    return guard->classes[id] == TOKEN_HARMLESS ||
           (guard->classes[id] == TOKEN_REPLY_MARKER && origin != ORIGIN_REQUEST);
}

bool chat_prompt_encode(const struct chat_prompt *prompt, const struct tokenizer *tokenizer,
                        struct encode_options options, struct encoding *encoding,
                        struct error *error) {
    struct guard guard = {prompt, tokenizer, NULL};
    options.filter = (struct added_filter){allows, &guard};
    const struct buffer *text = &prompt->rendered.text;
    bool ok = tokenizer_encode(tokenizer, text->data, text->length, options, encoding, error);
    free(guard.classes);
    return ok;
}

bool chat_prompt_begins_with_marker(const char *text) {
    for (size_t i = 0; (text[0] == '<' || text[0] == '[') && i < COUNT_OF(REPLY_MARKERS); i++) {
        if (strncmp(text, REPLY_MARKERS[i], strlen(REPLY_MARKERS[i])) == 0) {
            return true;
        }
    }
    return false;
}

void chat_prompt_free(struct chat_prompt *prompt) {
    rendered_free(&prompt->rendered);
}
