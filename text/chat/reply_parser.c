/* Bytes are taken one at a time, so the cuts between tokens cannot matter. Whatever may still turn
 * out to be a marker, the space before one or the head of a call is held, and becomes text if it
 * does not. */
#include "text/chat/reply_parser.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/chat/tool_call_parser.h"

enum marker {
    THINK = 1 << 0,
    THINK_END = 1 << 1,
    HERMES = 1 << 2,
    HERMES_END = 1 << 3,
    LLAMA = 1 << 4,
    MISTRAL = 1 << 5,
    MISTRAL_ID = 1 << 6,
    MISTRAL_ARGUMENTS = 1 << 7,
    OBJECT = 1 << 8,
    COMMA = 1 << 9,
    SEMICOLON = 1 << 10,
    ARRAY_END = 1 << 11,
};

/* None has its first byte in it again, so a match that fails hides the start of no other. */
static const struct {
    enum marker marker;
    const char *text;
} SPELLINGS[] = {
    {THINK, MARKER_THINK},
    {THINK_END, MARKER_THINK_END},
    {HERMES, MARKER_HERMES},
    {HERMES_END, MARKER_HERMES_END},
    {LLAMA, MARKER_LLAMA},
    {MISTRAL, MARKER_MISTRAL},
    {MISTRAL_ID, MARKER_MISTRAL_ID},
    {MISTRAL_ARGUMENTS, MARKER_MISTRAL_ARGUMENTS},
    {OBJECT, "{"},
    {COMMA, ","},
    {SEMICOLON, ";"},
    {ARRAY_END, "]"},
};

/* Sets of markers, by where they count. */
static const struct tool_markers {
    unsigned anywhere;
    unsigned before_content;
    unsigned after_call;
    unsigned in_head;
} TOOL_MARKERS[] = {
    [TOOL_CALLS_NONE] = {0},
    [TOOL_CALLS_HERMES] = {.anywhere = HERMES, .after_call = HERMES_END},
    [TOOL_CALLS_LLAMA] = {.anywhere = LLAMA,
                          .before_content = OBJECT,
                          .after_call = OBJECT | COMMA | SEMICOLON},
    [TOOL_CALLS_MISTRAL] = {.anywhere = MISTRAL,
                            .after_call = OBJECT | COMMA | ARRAY_END,
                            .in_head = MISTRAL_ID | MISTRAL_ARGUMENTS},
};

enum place {
    IN_TEXT,
    IN_HEAD, /* between the marker of a call and its brace */
    IN_CALL,
};

struct reply_parser {
    struct chat_format format;
    const struct tool_markers *markers;
    enum place place;
    enum reply_part text_part; /* reasoning or content */
    unsigned expected;         /* markers that count until some text comes */
    bool follows_marker;
    struct buffer held;
    size_t n_matched;   /* bytes at the end of `held` that begin a marker */
    struct buffer head; /* without its spaces */
    struct tool_call_parser call;
    bool is_announced;
    size_t n_prefix_held;   /* bytes at the start of `held` that the client has already */
    struct reply_sink sink; /* during a push; zeroed while the prefix is read */
};

static void feed(struct reply_parser *parser, struct text_view text);

struct reply_parser *reply_parser_new(struct chat_format format, struct text_view prefix) {
    struct reply_parser *parser = memory_new(1, sizeof *parser);
    parser->format = format;
    parser->markers = &TOOL_MARKERS[format.tools];
    parser->text_part = REPLY_CONTENT;
    /* Some models write <think> though the prompt has it already. */
    parser->expected = format.reasoning == REASONING_NONE ? 0 : THINK;
    if (format.reasoning == REASONING_BEGUN) {
        parser->text_part = REPLY_REASONING;
        parser->follows_marker = true;
    } else {
        parser->expected |= parser->markers->before_content;
    }
    feed(parser, prefix);
    parser->n_prefix_held = parser->held.length;
    return parser;
}

struct reply_parser *reply_parser_copy(const struct reply_parser *parser) {
    struct reply_parser *copy = memory_copy(parser, 1, sizeof *parser);
    struct buffer *buffers[] = {&copy->held, &copy->head, &copy->call.name, &copy->call.arguments,
                                &copy->call.word};
    for (size_t i = 0; i < COUNT_OF(buffers); i++) {
        struct buffer shared = *buffers[i];
        *buffers[i] = (struct buffer){0};
        if (shared.length > 0) {
            buffer_append(buffers[i], shared.data, shared.length);
        }
    }
    return copy;
}

size_t reply_parser_count_bytes(const struct reply_parser *parser) {
    if (parser == NULL) {
        return 0;
    }
    return sizeof *parser + parser->held.length + parser->head.length + parser->call.name.length +
           parser->call.arguments.length + parser->call.word.length;
}

void reply_parser_free(struct reply_parser *parser) {
    if (parser == NULL) {
        return;
    }
    buffer_free(&parser->held);
    buffer_free(&parser->head);
    tool_call_free(&parser->call);
    free(parser);
}

static bool is_in_prefix(const struct reply_parser *parser) {
    return parser->sink.on_text == NULL;
}

static void emit(struct reply_parser *parser, enum reply_part part, const struct buffer *text,
                 size_t start) {
    if (text->length > start && !is_in_prefix(parser)) {
        parser->sink.on_text(parser->sink.context, part,
                             (struct text_view){text->data + start, text->length - start});
    }
}

static void drop_held(struct reply_parser *parser) {
    buffer_clear(&parser->held);
    parser->n_prefix_held = 0;
}

/* What was held is only text after all. */
static void release(struct reply_parser *parser) {
    emit(parser, parser->text_part, &parser->held, parser->n_prefix_held);
    drop_held(parser);
    parser->place = IN_TEXT;
    parser->n_matched = 0;
    parser->expected = 0;
    parser->follows_marker = false;
}

/* What was held is markup, and so is the space that comes next. */
static void resume(struct reply_parser *parser, enum reply_part part, unsigned expected) {
    drop_held(parser);
    parser->place = IN_TEXT;
    parser->text_part = part;
    parser->expected = expected;
    parser->follows_marker = true;
}

static void pass_marker(struct reply_parser *parser, enum marker marker) {
    parser->n_matched = 0;
    switch (marker) {
    case THINK:
        resume(parser, REPLY_REASONING, 0);
        break;
    case THINK_END:
        resume(parser, REPLY_CONTENT, parser->markers->before_content);
        break;
    case HERMES_END:
    case ARRAY_END:
        resume(parser, REPLY_CONTENT, 0);
        break;
    case COMMA:
    case SEMICOLON:
        resume(parser, REPLY_CONTENT, parser->markers->after_call);
        break;
    case OBJECT:
        tool_call_begin(&parser->call, parser->format.tools == TOOL_CALLS_LLAMA);
        parser->place = IN_CALL;
        break;
    default:
        buffer_clear(&parser->head);
        parser->place = IN_HEAD;
    }
}

/* The one of `markers` that the text begins, or 0. */
static unsigned find_marker(unsigned markers, const char *text, size_t length, bool *is_whole) {
    for (size_t i = 0; i < COUNT_OF(SPELLINGS); i++) {
        const char *spelling = SPELLINGS[i].text;
        if ((markers & SPELLINGS[i].marker) != 0 && length <= strlen(spelling) &&
            memcmp(text, spelling, length) == 0) {
            *is_whole = length == strlen(spelling);
            return SPELLINGS[i].marker;
        }
    }
    *is_whole = false;
    return 0;
}

static unsigned live_markers(const struct reply_parser *parser) {
    bool is_reasoning = parser->text_part == REPLY_REASONING;
    return parser->expected | (is_reasoning ? THINK_END : parser->markers->anywhere);
}

/* Each step function is false if the byte is left for the place that it has moved to. */
static bool step_text(struct reply_parser *parser, char byte) {
    unsigned markers = live_markers(parser);
    struct buffer *held = &parser->held;
    bool is_space = parser->n_matched == 0 && isspace((unsigned char)byte);
    if (is_space && parser->follows_marker) {
        return true;
    }
    buffer_append(held, &byte, 1);
    if (is_space && markers != 0) {
        return true;
    }
    size_t length = parser->n_matched + 1;
    bool is_whole;
    unsigned marker = find_marker(markers, held->data + held->length - length, length, &is_whole);
    if (is_whole) {
        if (length > 1 && !is_in_prefix(parser)) {
            parser->sink.on_marker(parser->sink.context,
                                   (struct text_view){held->data + held->length - length, length});
        }
        pass_marker(parser, marker);
    } else if (marker != 0) {
        parser->n_matched = length;
    } else if (length == 1) {
        release(parser);
    } else {
        held->length--;
        release(parser);
        return false;
    }
    return true;
}

/* Mistral's head is [ for an array, or else name, name[ARGS] or name[CALL_ID]id[ARGS]. */
static bool begin_call(struct reply_parser *parser) {
    const struct buffer *head = &parser->head;
    if (head->length == 0 || strcmp(head->data, "[") == 0) {
        tool_call_begin(&parser->call, false);
        return true;
    }
    size_t name_bytes = strcspn(head->data, "[");
    bool is_call = name_bytes == head->length || strstr(head->data, MARKER_MISTRAL_ARGUMENTS);
    if (name_bytes == 0 || !is_call) {
        return false;
    }
    tool_call_begin_named(&parser->call, head->data, name_bytes);
    return true;
}

static void emit_call(struct reply_parser *parser) {
    struct tool_call_parser *call = &parser->call;
    if (!tool_call_is_certain(call)) {
        return;
    }
    drop_held(parser);
    if (is_in_prefix(parser)) {
        return; /* the arguments gather, in case the call is left open */
    }
    if (!parser->is_announced) {
        emit(parser, REPLY_CALL, &call->name, 0);
        parser->is_announced = true;
    }
    emit(parser, REPLY_ARGUMENTS, &call->arguments, 0);
    buffer_clear(&call->arguments);
}

static bool step_head(struct reply_parser *parser, char byte) {
    struct buffer *head = &parser->head;
    bool is_space = isspace((unsigned char)byte);
    bool fits;
    if (byte == '{') {
        fits = begin_call(parser);
    } else if (is_space) {
        fits = head->length == 0 || strchr("[]", head->data[head->length - 1]) != NULL;
    } else {
        fits = parser->format.tools == TOOL_CALLS_MISTRAL && byte != '\0';
    }
    if (!fits) {
        release(parser);
        return false;
    }
    buffer_append(&parser->held, &byte, 1);
    if (byte == '{') {
        parser->place = IN_CALL;
        emit_call(parser);
    } else if (!is_space) {
        buffer_append(head, &byte, 1);
    }
    return true;
}

static bool step_call(struct reply_parser *parser, char byte) {
    enum call_step step = tool_call_push(&parser->call, byte);
    if (step != CALL_STOPPED) {
        buffer_append(&parser->held, &byte, 1);
    }
    emit_call(parser);
    if (step != CALL_MORE && tool_call_is_certain(&parser->call)) {
        parser->is_announced = false;
        resume(parser, REPLY_CONTENT, parser->markers->after_call);
    } else if (step != CALL_MORE) {
        release(parser);
    }
    return step != CALL_STOPPED;
}

static void feed(struct reply_parser *parser, struct text_view text) {
    for (size_t i = 0; i < text.length;) {
        char byte = text.data[i];
        if (parser->place == IN_TEXT) {
            i += step_text(parser, byte);
        } else if (parser->place == IN_HEAD) {
            i += step_head(parser, byte);
        } else {
            i += step_call(parser, byte);
        }
    }
}

void reply_parser_push(struct reply_parser *parser, struct text_view text, struct reply_sink sink) {
    parser->sink = sink;
    feed(parser, text);
}

bool reply_parser_expects(const struct reply_parser *parser, struct text_view special) {
    unsigned markers = live_markers(parser);
    if (parser->place == IN_HEAD) {
        markers |= parser->markers->in_head;
    } else if (parser->place == IN_CALL) {
        markers |= parser->markers->after_call;
    }
    bool is_whole;
    find_marker(markers, special.data, special.length, &is_whole);
    return is_whole;
}

bool reply_parser_is_in_call(const struct reply_parser *parser) {
    return parser->place != IN_TEXT;
}

enum reasoning reply_parser_reasoning(const struct reply_parser *parser) {
    if (parser->text_part == REPLY_REASONING) {
        return REASONING_BEGUN;
    }
    return parser->expected & THINK ? REASONING_POSSIBLE : REASONING_NONE;
}

void reply_parser_finish(struct reply_parser *parser, struct reply_sink sink) {
    parser->sink = sink;
    if (parser->place == IN_CALL) {
        tool_call_cut(&parser->call);
        emit_call(parser);
    } else if (parser->place == IN_TEXT && parser->held.length > 0) {
        /* The closing tag of a whole call, cut short, is not content. */
        bool is_whole;
        struct buffer *held = &parser->held;
        if (find_marker(parser->expected & HERMES_END, held->data, held->length, &is_whole) != 0) {
            drop_held(parser);
        }
    }
    release(parser);
}
