/* Bytes are taken one at a time, so the cuts between tokens cannot matter. Whatever may still turn
 * out to be a marker, the space before one or the head of a call is held, and becomes text if it
 * does not. A special token that is a marker is read as its spelling. */
#include "text/chat/reply_stream.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/chat/reply_call.h"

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
    [TOOL_FORM_NONE] = {0},
    [TOOL_FORM_HERMES] = {.anywhere = HERMES, .after_call = HERMES_END},
    [TOOL_FORM_LLAMA] = {.anywhere = LLAMA,
                         .before_content = OBJECT,
                         .after_call = OBJECT | COMMA | SEMICOLON},
    [TOOL_FORM_MISTRAL] = {.anywhere = MISTRAL,
                           .after_call = OBJECT | COMMA | ARRAY_END,
                           .in_head = MISTRAL_ID | MISTRAL_ARGUMENTS},
};

enum place {
    IN_TEXT,
    IN_HEAD, /* between the marker of a call and its brace */
    IN_CALL,
};

struct reply_stream {
    struct reply_form form;
    const struct tool_markers *markers;
    enum place place;
    enum reply_part text_part; /* reasoning or content */
    unsigned expected;         /* markers that count until some text comes */
    bool follows_marker;
    struct buffer held;
    size_t n_matched;   /* bytes at the end of `held` that begin a marker */
    struct buffer head; /* without its spaces */
    struct reply_call call;
    bool is_announced;

    struct buffer out; /* the pieces' texts, end to end */
    struct reply_piece *pieces;
    size_t n_pieces;
    size_t piece_capacity;
};

struct reply_stream *reply_stream_new(struct reply_form form) {
    struct reply_stream *stream = memory_new(1, sizeof *stream);
    stream->form = form;
    stream->markers = &TOOL_MARKERS[form.tools];
    stream->text_part = REPLY_CONTENT;
    /* Some models write <think> though the prompt has it already. */
    stream->expected = form.reasoning == REASONING_NONE ? 0 : THINK;
    if (form.reasoning == REASONING_BEGUN) {
        stream->text_part = REPLY_REASONING;
        stream->follows_marker = true;
    } else {
        stream->expected |= stream->markers->before_content;
    }
    return stream;
}

void reply_stream_free(struct reply_stream *stream) {
    if (stream == NULL) {
        return;
    }
    buffer_free(&stream->held);
    buffer_free(&stream->head);
    buffer_free(&stream->out);
    reply_call_free(&stream->call);
    free(stream->pieces);
    free(stream);
}

static void emit(struct reply_stream *stream, enum reply_part part, const struct buffer *text) {
    if (text->length == 0) {
        return;
    }
    if (stream->n_pieces == 0 || stream->pieces[stream->n_pieces - 1].part != part) {
        stream->pieces = memory_grow(stream->pieces, &stream->piece_capacity, stream->n_pieces + 1,
                                     sizeof *stream->pieces);
        stream->pieces[stream->n_pieces++] = (struct reply_piece){.part = part};
    }
    stream->pieces[stream->n_pieces - 1].text.length += text->length;
    buffer_append(&stream->out, text->data, text->length);
}

/* What was held is only text after all. */
static void release(struct reply_stream *stream) {
    emit(stream, stream->text_part, &stream->held);
    buffer_clear(&stream->held);
    stream->place = IN_TEXT;
    stream->n_matched = 0;
    stream->expected = 0;
    stream->follows_marker = false;
}

/* What was held is markup, and so is the space that comes next. */
static void resume(struct reply_stream *stream, enum reply_part part, unsigned expected) {
    buffer_clear(&stream->held);
    stream->place = IN_TEXT;
    stream->text_part = part;
    stream->expected = expected;
    stream->follows_marker = true;
}

static void pass_marker(struct reply_stream *stream, enum marker marker) {
    stream->n_matched = 0;
    switch (marker) {
    case THINK:
        resume(stream, REPLY_REASONING, 0);
        break;
    case THINK_END:
        resume(stream, REPLY_CONTENT, stream->markers->before_content);
        break;
    case HERMES_END:
    case ARRAY_END:
        resume(stream, REPLY_CONTENT, 0);
        break;
    case COMMA:
    case SEMICOLON:
        resume(stream, REPLY_CONTENT, stream->markers->after_call);
        break;
    case OBJECT:
        reply_call_begin(&stream->call, stream->form.tools == TOOL_FORM_LLAMA);
        stream->place = IN_CALL;
        break;
    default:
        buffer_clear(&stream->head);
        stream->place = IN_HEAD;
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

static unsigned live_markers(const struct reply_stream *stream) {
    bool is_reasoning = stream->text_part == REPLY_REASONING;
    return stream->expected | (is_reasoning ? THINK_END : stream->markers->anywhere);
}

/* Each step function is false if the byte is left for the place that it has moved to. */
static bool step_text(struct reply_stream *stream, char byte) {
    unsigned markers = live_markers(stream);
    struct buffer *held = &stream->held;
    bool is_space = stream->n_matched == 0 && isspace((unsigned char)byte);
    if (is_space && stream->follows_marker) {
        return true;
    }
    buffer_append(held, &byte, 1);
    if (is_space && markers != 0) {
        return true;
    }
    size_t length = stream->n_matched + 1;
    bool is_whole;
    unsigned marker = find_marker(markers, held->data + held->length - length, length, &is_whole);
    if (is_whole) {
        pass_marker(stream, marker);
    } else if (marker != 0) {
        stream->n_matched = length;
    } else if (length == 1) {
        release(stream);
    } else {
        held->length--;
        release(stream);
        return false;
    }
    return true;
}

/* Mistral's head is [ for an array, or else name, name[ARGS] or name[CALL_ID]id[ARGS]. */
static bool begin_call(struct reply_stream *stream) {
    const struct buffer *head = &stream->head;
    if (head->length == 0 || strcmp(head->data, "[") == 0) {
        reply_call_begin(&stream->call, false);
        return true;
    }
    size_t name_bytes = strcspn(head->data, "[");
    bool is_call = name_bytes == head->length || strstr(head->data, MARKER_MISTRAL_ARGUMENTS);
    if (name_bytes == 0 || !is_call) {
        return false;
    }
    reply_call_begin_named(&stream->call, head->data, name_bytes);
    return true;
}

static void emit_call(struct reply_stream *stream) {
    struct reply_call *call = &stream->call;
    if (!reply_call_is_certain(call)) {
        return;
    }
    if (!stream->is_announced) {
        emit(stream, REPLY_CALL, &call->name);
        stream->is_announced = true;
    }
    emit(stream, REPLY_ARGUMENTS, &call->arguments);
    buffer_clear(&call->arguments);
    buffer_clear(&stream->held);
}

static bool step_head(struct reply_stream *stream, char byte) {
    struct buffer *head = &stream->head;
    bool is_space = isspace((unsigned char)byte);
    bool fits;
    if (byte == '{') {
        fits = begin_call(stream);
    } else if (is_space) {
        fits = head->length == 0 || strchr("[]", head->data[head->length - 1]) != NULL;
    } else {
        fits = stream->form.tools == TOOL_FORM_MISTRAL && byte != '\0';
    }
    if (!fits) {
        release(stream);
        return false;
    }
    buffer_append(&stream->held, &byte, 1);
    if (byte == '{') {
        stream->place = IN_CALL;
        emit_call(stream);
    } else if (!is_space) {
        buffer_append(head, &byte, 1);
    }
    return true;
}

static bool step_call(struct reply_stream *stream, char byte) {
    enum call_step step = reply_call_push(&stream->call, byte);
    if (step != CALL_STOPPED) {
        buffer_append(&stream->held, &byte, 1);
    }
    emit_call(stream);
    if (step != CALL_MORE && stream->is_announced) {
        stream->is_announced = false;
        resume(stream, REPLY_CONTENT, stream->markers->after_call);
    } else if (step != CALL_MORE) {
        release(stream);
    }
    return step != CALL_STOPPED;
}

static void feed(struct reply_stream *stream, struct text_view text) {
    for (size_t i = 0; i < text.length;) {
        char byte = text.data[i];
        if (stream->place == IN_TEXT) {
            i += step_text(stream, byte);
        } else if (stream->place == IN_HEAD) {
            i += step_head(stream, byte);
        } else {
            i += step_call(stream, byte);
        }
    }
}

/* A special token stays out of the text unless it can be a marker where it stands. */
static bool is_live_marker(const struct reply_stream *stream, struct text_view special) {
    unsigned markers = live_markers(stream);
    if (stream->place == IN_HEAD) {
        markers |= stream->markers->in_head;
    } else if (stream->place == IN_CALL) {
        markers |= stream->markers->after_call;
    }
    bool is_whole;
    find_marker(markers, special.data, special.length, &is_whole);
    return is_whole;
}

bool reply_stream_is_marker(struct text_view special) {
    bool is_whole;
    find_marker(~0U, special.data, special.length, &is_whole);
    return is_whole;
}

static void finish(struct reply_stream *stream) {
    if (stream->place == IN_CALL) {
        reply_call_cut(&stream->call);
        emit_call(stream);
    } else if (stream->place == IN_TEXT && stream->held.length > 0) {
        /* The closing tag of a whole call, cut short, is not content. */
        bool is_whole;
        struct buffer *held = &stream->held;
        if (find_marker(stream->expected & HERMES_END, held->data, held->length, &is_whole) != 0) {
            buffer_clear(held);
        }
    }
    release(stream);
}

struct reply_pieces reply_stream_push(struct reply_stream *stream, struct text_view text,
                                      struct text_view special, bool is_last) {
    buffer_clear(&stream->out);
    stream->n_pieces = 0;
    feed(stream, text);
    if (special.length > 0 && is_live_marker(stream, special)) {
        feed(stream, special);
    }
    if (is_last) {
        finish(stream);
    }
    size_t offset = 0;
    for (size_t i = 0; i < stream->n_pieces; i++) {
        stream->pieces[i].text.data = stream->out.data + offset;
        offset += stream->pieces[i].text.length;
    }
    return (struct reply_pieces){stream->pieces, stream->n_pieces};
}
