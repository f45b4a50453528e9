/* Runs a tool-call format's state machine, with the reasoning markers added. Bytes are taken one at
 * a time, so the cuts between tokens cannot matter. White space before a marker and the head of a
 * call are held, and become text if no call follows.
 *
 * A call inside reasoning is a draft: it is read in silence and held whole, and counts only if the
 * reply ends with it. */
#include "text/chat/reply_parser.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/memory.h"
#include "text/chat/calls/call_reader.h"
#include "text/chat/calls/tool_types.h"

enum {
    N_OWN_BUFFERS = 4,
    N_BUFFERS = N_OWN_BUFFERS + CALL_READER_N_BUFFERS,
    MAX_LIVE_EDGES = 2 * MAX_EDGES + 2,
    CLOSES_REASONING = -1, /* as an edge's `to` */
};

static const struct parse_state NO_STATES[FIRST_OWN_STATE];

struct reply_parser {
    const struct parse_state *states;
    int n_states;
    const struct reasoning_markers *markers;
    bool reads_calls;
    bool has_channels;

    int state;
    bool in_reasoning; /* with another state than STATE_REASONING, in a draft */
    bool may_open_reasoning;
    bool is_at_start;    /* no text since the last marker or call */
    bool follows_marker; /* so white space is markup */
    bool has_content;
    bool has_drafted_call;
    bool keeps_thoughts;

    struct buffer pending;  /* what may begin a marker */
    struct buffer held;     /* the bytes before that, if they may yet be text */
    size_t n_prefix_bytes;  /* at the start of those two, which the client has already */
    struct buffer gap;      /* the white space about calls, for content that goes on after them */
    struct buffer thoughts; /* the reasoning so far, if the prompt opened it */
    struct call_reader call;
    bool is_announced;
    struct reply_sink sink; /* during a push; zeroed while the prefix is read */
};

/* ---- Output ---- */

static enum reading reading_of(const struct reply_parser *parser, int state) {
    return state == STATE_REASONING ? READ_REASONING : parser->states[state].reading;
}

static bool is_in_text(const struct reply_parser *parser) {
    return parser->state < FIRST_OWN_STATE;
}

static bool is_in_draft(const struct reply_parser *parser) {
    return parser->in_reasoning && parser->state != STATE_REASONING;
}

static bool is_in_prefix(const struct reply_parser *parser) {
    return parser->sink.on_text == NULL;
}

static void emit(struct reply_parser *parser, enum reply_part part, const struct buffer *text,
                 size_t start) {
    if (text->length <= start || is_in_prefix(parser)) {
        return;
    }
    struct text_view view = {text->data + start, text->length - start};
    parser->sink.on_text(parser->sink.context, part, view);
    if (part == REPLY_REASONING && parser->keeps_thoughts) {
        buffer_append(&parser->thoughts, view.data, view.length);
    }
}

static void forget_held(struct reply_parser *parser) {
    parser->n_prefix_bytes -= MIN(parser->n_prefix_bytes, parser->held.length);
    buffer_clear(&parser->held);
}

/* What was held is markup. */
static void drop_held(struct reply_parser *parser) {
    if (!is_in_draft(parser)) {
        forget_held(parser);
    }
}

static void end_call(struct reply_parser *parser) {
    buffer_clear(&parser->call.arguments);
    parser->call.is_open = false;
    parser->is_announced = false;
}

/* What was held is only text after all. */
static void release(struct reply_parser *parser) {
    if (parser->in_reasoning) {
        emit(parser, REPLY_REASONING, &parser->held, parser->n_prefix_bytes);
    } else if (parser->held.length > 0) {
        emit(parser, REPLY_CONTENT, &parser->gap, 0);
        emit(parser, REPLY_CONTENT, &parser->held, parser->n_prefix_bytes);
        buffer_clear(&parser->gap);
        parser->has_content = true;
    }
    forget_held(parser);
    end_call(parser);
    parser->state = parser->in_reasoning ? STATE_REASONING : STATE_CONTENT;
    parser->may_open_reasoning = false;
    parser->is_at_start = false;
    parser->follows_marker = false;
    parser->has_drafted_call = false;
}

/* Keeps the white space that `held` begins with, unless some is kept already. */
static void keep_gap(struct reply_parser *parser) {
    const struct buffer *held = &parser->held;
    if (parser->has_content && parser->gap.length == 0 && held->length > 0 &&
        parser->n_prefix_bytes == 0 && !is_in_prefix(parser) && !parser->in_reasoning) {
        buffer_append(&parser->gap, held->data, strspn(held->data, " \t\r\n"));
    }
}

static void emit_call(struct reply_parser *parser) {
    struct call_reader *call = &parser->call;
    if (!call->is_open) {
        return;
    }
    if (is_in_draft(parser)) {
        parser->has_drafted_call = true;
        return;
    }
    if (!parser->is_announced) {
        keep_gap(parser);
    }
    forget_held(parser);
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

/* ---- Moving between states ---- */

static void settle(struct reply_parser *parser, int state) {
    end_call(parser);
    drop_held(parser);
    parser->state = state;
    parser->is_at_start = true;
    parser->follows_marker = true;
}

static void give_up(struct reply_parser *parser) {
    if (!parser->call.is_open || is_in_draft(parser)) {
        release(parser);
        return;
    }
    call_reader_stop(&parser->call, reading_of(parser, parser->state), false);
    emit_call(parser);
    int next = parser->states[parser->state].next;
    settle(parser, next);
}

static void move(struct reply_parser *parser, int to) {
    enum reading reading = reading_of(parser, to);
    if (!call_reader_move(&parser->call, reading_of(parser, parser->state), reading)) {
        give_up(parser);
        return;
    }
    parser->may_open_reasoning = false;
    parser->state = to;
    emit_call(parser);
    if (reading == READ_NO_ARGUMENTS) {
        settle(parser, parser->states[to].next);
    } else if (to < FIRST_OWN_STATE || reading == READ_AFTER_CALL) {
        parser->in_reasoning |= to == STATE_REASONING;
        settle(parser, to);
    }
}

static void close_reasoning(struct reply_parser *parser, size_t n_marker_bytes) {
    struct buffer *held = &parser->held;
    if (is_in_draft(parser)) {
        struct buffer draft = {held->data, held->length - n_marker_bytes, 0};
        while (draft.length > 0 && isspace((unsigned char)draft.data[draft.length - 1])) {
            draft.length--;
        }
        emit(parser, REPLY_REASONING, &draft, parser->n_prefix_bytes);
    }
    parser->in_reasoning = false;
    parser->may_open_reasoning = false;
    parser->has_drafted_call = false;
    parser->keeps_thoughts = false;
    buffer_free(&parser->thoughts);
    settle(parser, STATE_CONTENT);
}

static void pass_marker(struct reply_parser *parser, struct edge edge) {
    size_t length = strlen(edge.marker);
    bool was_outside = !reply_parser_is_in_call(parser);
    buffer_append(&parser->held, edge.marker, length);
    buffer_consume(&parser->pending, length);
    if (edge.to == CLOSES_REASONING) {
        close_reasoning(parser, length);
    } else {
        move(parser, edge.to);
    }
    if (length > 1 && strchr("<[", edge.marker[0]) != NULL && !is_in_prefix(parser) &&
        !is_in_draft(parser) && (was_outside || is_in_text(parser))) {
        parser->sink.on_marker(parser->sink.context, (struct text_view){edge.marker, length});
    }
}

/* ---- Finding markers ---- */

struct edges {
    struct edge at[MAX_LIVE_EDGES];
    int count;
};

static void add_edges(const struct reply_parser *parser, int state, struct edges *edges) {
    const struct edge *all = parser->states[state].edges;
    for (int i = 0; i < MAX_EDGES && all[i].marker != NULL; i++) {
        if (parser->reads_calls || reading_of(parser, all[i].to) != READ_NAME) {
            edges->at[edges->count++] = all[i];
        }
    }
}

static struct edges live_edges(const struct reply_parser *parser) {
    struct edges edges = {.count = 0};
    if (parser->may_open_reasoning) {
        edges.at[edges.count++] = (struct edge){parser->markers->open, STATE_REASONING};
    }
    if (parser->in_reasoning && parser->markers != NULL) {
        edges.at[edges.count++] = (struct edge){parser->markers->close, CLOSES_REASONING};
    }
    if (parser->state == STATE_REASONING) {
        if (!parser->has_channels) {
            add_edges(parser, STATE_CONTENT, &edges);
        }
    } else if (!call_reader_is_quoted(&parser->call, reading_of(parser, parser->state))) {
        add_edges(parser, parser->state, &edges);
    }
    if (parser->state == STATE_CONTENT && parser->is_at_start) {
        add_edges(parser, STATE_START, &edges);
    }
    return edges;
}

static bool begins(const char *marker, struct text_view text) {
    return text.length <= strlen(marker) && memcmp(marker, text.data, text.length) == 0;
}

/* The longest marker that `pending` begins with, if any. `may_grow` says that a longer may come. */
static struct edge match(const struct reply_parser *parser, const struct edges *edges,
                         bool *may_grow) {
    struct text_view pending = {parser->pending.data, parser->pending.length};
    struct edge found = {0};
    for (int i = 0; i < edges->count; i++) {
        const char *marker = edges->at[i].marker;
        if (marker[0] != pending.data[0]) {
            continue;
        }
        size_t length = strlen(marker);
        if (length > pending.length) {
            *may_grow |= begins(marker, pending);
        } else if (memcmp(marker, pending.data, length) == 0 &&
                   (found.marker == NULL || length > strlen(found.marker))) {
            found = edges->at[i];
        }
    }
    return found;
}

static void hold_byte(struct reply_parser *parser) {
    buffer_append(&parser->held, parser->pending.data, 1);
    buffer_consume(&parser->pending, 1);
}

/* The first pending byte begins no marker. It stays pending if it only ends the state. */
static void take_byte(struct reply_parser *parser, bool has_markers) {
    char byte = parser->pending.data[0];
    if (is_in_text(parser)) {
        hold_byte(parser);
        if (!isspace((unsigned char)byte) || !has_markers) {
            release(parser);
        }
        return;
    }
    const struct parse_state *state = &parser->states[parser->state];
    enum call_step step = call_reader_push(&parser->call, state->reading, byte);
    if (step != CALL_STOPPED) {
        hold_byte(parser);
    }
    emit_call(parser);
    bool hands_on = state->reading == READ_AFTER_CALL ||
                    (state->reading == READ_SPACE && state->next != STATE_CONTENT);
    if (step == CALL_CLOSED || (step == CALL_STOPPED && hands_on)) {
        move(parser, state->next);
    } else if (step == CALL_STOPPED) {
        give_up(parser);
    }
}

static bool skips_space(const struct reply_parser *parser) {
    return is_in_text(parser) ? parser->follows_marker
                              : reading_of(parser, parser->state) == READ_AFTER_CALL;
}

static void drain(struct reply_parser *parser, bool is_end) {
    while (parser->pending.length > 0) {
        if (isspace((unsigned char)parser->pending.data[0]) && skips_space(parser)) {
            hold_byte(parser);
            keep_gap(parser);
            drop_held(parser);
            continue;
        }
        struct edges edges = live_edges(parser);
        bool may_grow = false;
        struct edge edge = match(parser, &edges, &may_grow);
        /* A closing tag that is cut short is not content. */
        if (may_grow && (!is_end || (reading_of(parser, parser->state) == READ_AFTER_CALL &&
                                     !parser->in_reasoning))) {
            return;
        }
        if (edge.marker != NULL) {
            pass_marker(parser, edge);
        } else {
            take_byte(parser, edges.count > 0);
        }
    }
}

static void feed(struct reply_parser *parser, struct text_view text) {
    for (size_t i = 0; i < text.length; i++) {
        buffer_append(&parser->pending, text.data + i, 1);
        drain(parser, false);
    }
}

/* ---- The parser ---- */

struct reply_parser *reply_parser_new(struct chat_format format, const struct tool_use *use,
                                      struct text_view prefix) {
    bool reads_calls = format.tools != NULL && use->choice != TOOL_CHOICE_NONE;
    bool has_channels = format.tools != NULL && format.tools->channels != NULL;
    bool is_begun = format.reasoning == REASONING_BEGUN;
    struct reply_parser *parser = memory_new(1, sizeof *parser);
    *parser = (struct reply_parser){
        .states = reads_calls || has_channels ? format.tools->states : NO_STATES,
        .n_states = reads_calls || has_channels ? format.tools->n_states : FIRST_OWN_STATE,
        .markers = format.markers,
        .reads_calls = reads_calls,
        .has_channels = has_channels,
        .state = is_begun ? STATE_REASONING : STATE_CONTENT,
        .in_reasoning = is_begun,
        /* Some models write <think> though the prompt has it already. */
        .may_open_reasoning = format.reasoning != REASONING_NONE,
        .is_at_start = true,
        .follows_marker = is_begun,
        .keeps_thoughts = is_begun && prefix.length == 0,
    };
    tool_types_build(reads_calls ? use->tools : NULL, &parser->call.types);
    feed(parser, prefix);
    parser->n_prefix_bytes = parser->held.length + parser->pending.length;
    return parser;
}

static void list_buffers(struct reply_parser *parser, struct buffer *buffers[N_BUFFERS]) {
    buffers[0] = &parser->pending;
    buffers[1] = &parser->held;
    buffers[2] = &parser->gap;
    buffers[3] = &parser->thoughts;
    call_reader_list_buffers(&parser->call, buffers + N_OWN_BUFFERS);
}

struct reply_parser *reply_parser_copy(const struct reply_parser *parser) {
    struct reply_parser *copy = memory_copy(parser, 1, sizeof *parser);
    struct buffer *buffers[N_BUFFERS];
    list_buffers(copy, buffers);
    for (size_t i = 0; i < N_BUFFERS; i++) {
        struct buffer shared = *buffers[i];
        *buffers[i] = (struct buffer){0};
        if (shared.data != NULL) {
            buffer_append(buffers[i], shared.data, shared.length);
        }
    }
    return copy;
}

size_t reply_parser_count_bytes(const struct reply_parser *parser) {
    if (parser == NULL) {
        return 0;
    }
    struct reply_parser view = *parser;
    struct buffer *buffers[N_BUFFERS];
    list_buffers(&view, buffers);
    size_t n_bytes = sizeof *parser;
    for (size_t i = 0; i < N_BUFFERS; i++) {
        n_bytes += buffers[i]->length;
    }
    return n_bytes;
}

void reply_parser_free(struct reply_parser *parser) {
    if (parser == NULL) {
        return;
    }
    struct buffer *buffers[N_BUFFERS];
    list_buffers(parser, buffers);
    for (size_t i = 0; i < N_BUFFERS; i++) {
        buffer_free(buffers[i]);
    }
    free(parser);
}

void reply_parser_push(struct reply_parser *parser, struct text_view text, struct reply_sink sink) {
    parser->sink = sink;
    feed(parser, text);
}

static bool begins_any(const struct edges *edges, struct text_view text) {
    for (int i = 0; i < edges->count; i++) {
        if (begins(edges->at[i].marker, text)) {
            return true;
        }
    }
    return false;
}

bool reply_parser_expects(const struct reply_parser *parser, struct text_view special) {
    if (special.length == 0) {
        return false;
    }
    struct edges edges = live_edges(parser);
    bool is_expected = begins_any(&edges, special);
    /* In markup, the token may itself be what ends the state. */
    bool in_markup = !is_in_text(parser) || parser->pending.length > 0;
    for (int state = 0; in_markup && !is_expected && state < parser->n_states; state++) {
        edges.count = 0;
        add_edges(parser, state, &edges);
        is_expected = begins_any(&edges, special);
    }
    return is_expected;
}

bool reply_parser_is_in_call(const struct reply_parser *parser) {
    return !is_in_text(parser) && reading_of(parser, parser->state) != READ_AFTER_CALL;
}

enum reasoning reply_parser_reasoning(const struct reply_parser *parser) {
    if (parser->in_reasoning) {
        return REASONING_BEGUN;
    }
    return parser->may_open_reasoning ? REASONING_POSSIBLE : REASONING_NONE;
}

/* Reads the draft again, as what follows the reasoning. */
static void accept_draft(struct reply_parser *parser) {
    struct buffer draft = parser->held;
    parser->held = (struct buffer){0};
    parser->in_reasoning = false;
    settle(parser, STATE_CONTENT);
    feed(parser, (struct text_view){draft.data, draft.length});
    drain(parser, true);
    buffer_free(&draft);
}

void reply_parser_finish(struct reply_parser *parser, bool is_cut, struct reply_sink sink) {
    parser->sink = sink;
    drain(parser, true);
    if (parser->has_drafted_call && !is_cut) {
        accept_draft(parser);
    }
    if (parser->call.is_open && !parser->in_reasoning) {
        call_reader_stop(&parser->call, reading_of(parser, parser->state), is_cut);
        emit_call(parser);
    } else if (parser->has_channels && !is_in_text(parser)) {
        forget_held(parser); /* a header without its message */
    }
    release(parser);
    if (parser->in_reasoning && !is_cut) {
        emit(parser, REPLY_CONTENT, &parser->thoughts, 0);
    }
}
