#include "text/chat/calls/call_reader.h"

#include <ctype.h>
#include <string.h>

#include "text/chat/calls/tool_types.h"

static const struct json_limits VALUE_LIMITS = {.max_depth = 64, .max_values = 1 << 20};

void call_reader_list_buffers(struct call_reader *reader,
                              struct buffer *buffers[CALL_READER_N_BUFFERS]) {
    struct buffer *all[CALL_READER_N_BUFFERS] = {
        &reader->types,     &reader->name,           &reader->arguments, &reader->word,
        &reader->json.name, &reader->json.arguments, &reader->json.word, &reader->literal.word,
    };
    memcpy((void *)buffers, (void *)all, sizeof all);
}

static bool is_tagged(enum reading reading) {
    return reading == READ_TAGS || reading == READ_KEY || reading == READ_VALUE;
}

static bool is_json(enum reading reading) {
    return reading == READ_JSON_CALL || reading == READ_BARE_CALL || reading == READ_JSON_ARGUMENTS;
}

/* ---- Arguments between tags ---- */

static void end_key(struct call_reader *reader) {
    buffer_append_text(&reader->arguments, reader->has_members ? ", " : "");
    json_write_string(&reader->arguments, reader->word.data, reader->word.length);
    buffer_append_text(&reader->arguments, ": ");
    reader->has_members = true;
}

/* False unless the text is one whole list or dictionary. */
static bool translate_container(const char *text, size_t n_bytes, struct buffer *out) {
    struct literal literal = {0};
    enum call_step step = CALL_MORE;
    size_t at = 1;
    literal_begin(&literal, text[0] == '{', out);
    while (at < n_bytes && step == CALL_MORE) {
        step = literal_push(&literal, text[at++], out);
    }
    buffer_free(&literal.word);
    return step == CALL_CLOSED && at == n_bytes;
}

/* Appends the word as JSON or Python reads it, if that gives a wanted type other than a string. */
static bool append_typed(const struct buffer *word, unsigned types, struct buffer *out) {
    const char *text = word->data;
    size_t n_bytes = word->length;
    for (; n_bytes > 0 && isspace((unsigned char)text[0]); n_bytes--) {
        text++;
    }
    while (n_bytes > 0 && isspace((unsigned char)text[n_bytes - 1])) {
        n_bytes--;
    }
    if (n_bytes == 0 || !isascii(text[0])) {
        return false;
    }
    struct buffer json = {0};
    struct error unused;
    const char *constant = literal_translate_word(text, n_bytes);
    buffer_append(&json, constant ? constant : text, constant ? strlen(constant) : n_bytes);
    cJSON *value = json_parse(json.data, json.length, VALUE_LIMITS, &unused);
    if (value == NULL && (text[0] == '[' || text[0] == '{')) {
        buffer_clear(&json);
        if (translate_container(text, n_bytes, &json)) {
            value = json_parse(json.data, json.length, VALUE_LIMITS, &unused);
        }
    }
    /* Where a string is not wanted, a value of the wrong type is still nearer than its text. */
    unsigned wanted = types & VALUE_TYPE_STRING ? types & ~VALUE_TYPE_STRING : VALUE_TYPE_ANY;
    bool is_typed = (value_type_of(value) & wanted) != 0;
    buffer_append(out, json.data, is_typed ? json.length : 0);
    cJSON_Delete(value);
    buffer_free(&json);
    return is_typed;
}

/* A value that can only be a string streams, and any other is held to its end. */
static bool streams_value(const struct call_reader *reader) {
    return reader->value_types == VALUE_TYPE_STRING;
}

static void end_value(struct call_reader *reader) {
    if (streams_value(reader)) {
        buffer_append_text(&reader->arguments, "\"");
    } else if (!append_typed(&reader->word, reader->value_types, &reader->arguments)) {
        json_write_string(&reader->arguments, reader->word.data, reader->word.length);
    }
}

static void move_among_tags(struct call_reader *reader, enum reading from, enum reading to) {
    if (!is_tagged(from)) {
        buffer_append_text(&reader->arguments, "{");
        reader->has_members = false;
    }
    if (from == READ_VALUE) {
        end_value(reader);
    }
    if (to == READ_VALUE) {
        reader->value_types = tool_types_find(&reader->types, &reader->name, &reader->word);
        end_key(reader);
        buffer_append_text(&reader->arguments, streams_value(reader) ? "\"" : "");
    }
    if (from != READ_KEY || to == READ_VALUE) {
        buffer_clear(&reader->word);
        buffer_append_text(&reader->word, "");
    }
    if (!is_tagged(to)) {
        buffer_append_text(&reader->arguments, "}");
    }
}

/* ---- JSON ---- */

static void take_json(struct call_reader *reader) {
    struct json_call *json = &reader->json;
    if (!json_call_is_certain(json)) {
        return;
    }
    if (!reader->is_open) {
        buffer_clear(&reader->name);
        buffer_append(&reader->name, json->name.data, json->name.length);
        reader->is_open = true;
    }
    if (json->arguments.length > 0) {
        buffer_append(&reader->arguments, json->arguments.data, json->arguments.length);
        buffer_clear(&json->arguments);
    }
}

static enum call_step push_json(struct call_reader *reader, enum reading reading, char byte) {
    bool had_name = reader->json.name.length > 0;
    enum call_step step = json_call_push(&reader->json, byte);
    if (reading == READ_BARE_CALL && !had_name && reader->json.name.length > 0 &&
        !tool_types_has(&reader->types, &reader->json.name)) {
        return CALL_STOPPED;
    }
    take_json(reader);
    return step;
}

/* ---- Any format ---- */

bool call_reader_move(struct call_reader *reader, enum reading from, enum reading to) {
    if (from == READ_RAW_STRING) {
        literal_close_string(&reader->literal, &reader->arguments);
        return true;
    }
    if (to == READ_RAW_STRING) {
        return literal_open_string(&reader->literal, &reader->arguments);
    }
    if (is_tagged(to) || to == READ_JSON_ARGUMENTS || to == READ_LITERAL ||
        to == READ_NO_ARGUMENTS) {
        reader->is_open = reader->name.length > 0;
        if (!reader->is_open) {
            return false;
        }
    }
    if (is_tagged(from) || is_tagged(to)) {
        move_among_tags(reader, from, to);
    } else if (to == READ_NAME) {
        buffer_clear(&reader->name);
        reader->has_space = false;
    } else if (to == READ_JSON_ARGUMENTS) {
        json_call_begin_named(&reader->json, reader->name.data, reader->name.length);
        take_json(reader);
    } else if (is_json(to)) {
        json_call_begin(&reader->json, to == READ_BARE_CALL);
    } else if (to == READ_LITERAL) {
        literal_begin(&reader->literal, true, &reader->arguments);
    } else if (to == READ_NO_ARGUMENTS) {
        buffer_append_text(&reader->arguments, "{}");
    }
    return true;
}

static enum call_step push_name(struct call_reader *reader, char byte) {
    if (isspace((unsigned char)byte)) {
        reader->has_space = reader->name.length > 0;
        return CALL_MORE;
    }
    if (reader->has_space || strchr(TOOL_NAME_BRACKETS, byte) != NULL) {
        return CALL_STOPPED;
    }
    buffer_append(&reader->name, &byte, 1);
    return CALL_MORE;
}

enum call_step call_reader_push(struct call_reader *reader, enum reading reading, char byte) {
    if (is_json(reading)) {
        return push_json(reader, reading, byte);
    }
    if (reading == READ_NAME) {
        return push_name(reader, byte);
    }
    if (reading == READ_LITERAL) {
        return literal_push(&reader->literal, byte, &reader->arguments);
    }
    if (reading == READ_RAW_STRING || (reading == READ_VALUE && streams_value(reader))) {
        literal_append_escaped(&reader->arguments, byte);
    } else if (reading == READ_KEY || reading == READ_VALUE) {
        buffer_append(&reader->word, &byte, 1);
    } else if (reading != READ_SKIPPED && !isspace((unsigned char)byte)) {
        return CALL_STOPPED;
    }
    return CALL_MORE;
}

bool call_reader_is_quoted(const struct call_reader *reader, enum reading reading) {
    return reading == READ_LITERAL && reader->literal.quote != 0;
}

void call_reader_stop(struct call_reader *reader, enum reading reading, bool is_cut) {
    if (is_tagged(reading) && !is_cut) {
        move_among_tags(reader, reading, READ_CONTENT);
    } else if (reading == READ_VALUE && !streams_value(reader)) {
        buffer_append(&reader->arguments, reader->word.data, reader->word.length);
    } else if (is_json(reading) && reader->is_open) {
        json_call_cut(&reader->json);
        take_json(reader);
    }
}
