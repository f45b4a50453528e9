/* The frames are a stack. Reading a json_repeat's note pushes a frame for one step, reads that to
 * its end and pops it, so only one step of each nested repeat exists at a time. */
#include "base/json_writer.h"

#include <math.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "base/escape.h"
#include "base/json.h"
#include "base/memory.h"

enum {
    SHORT_SLICE_BYTES = 256, /* escaped at once */
    SLICE_STEP_BYTES = 1024, /* of a longer one, escaped at a time */
    MAX_CONTINUATION_BYTES = 3,
    /* A float's 24 bits times 5^12 fit a double, so scaling by up to 10^12 is exact. */
    MAX_EXACT_DECIMALS = 12,
};

static const char QUOTED[] = "\"\\";

/* A repeat or, without `step`, what is left of a slice. */
struct json_note {
    size_t offset; /* in its frame's bytes */
    struct json_slice slice;
    bool is_serialized; /* the slice needs no escapes */
    json_step *step;
    size_t index;
    size_t count;
    bool needs_comma;
    alignas(max_align_t) char state[JSON_MAX_REPEAT_STATE_BYTES];
};

/* ---- Writing ---- */

static struct buffer *current_bytes(struct json_writer *json) {
    return &json->frames[json->depth].bytes;
}

static struct buffer *begin_value(struct json_writer *json, const char *key) {
    struct buffer *out = current_bytes(json);
    if (json->needs_comma) {
        buffer_append(out, ",", 1);
    }
    if (key != NULL) {
        buffer_append(out, "\"", 1);
        buffer_append_text(out, key);
        buffer_append(out, "\":", 2);
    }
    json->needs_comma = true;
    return out;
}

static void open_with(struct json_writer *json, const char *key, char mark) {
    buffer_append(begin_value(json, key), &mark, 1);
    json->needs_comma = false;
}

static void close_with(struct json_writer *json, char mark) {
    buffer_append(current_bytes(json), &mark, 1);
    json->needs_comma = true;
}

void json_open_object(struct json_writer *json, const char *key) {
    open_with(json, key, '{');
}

void json_close_object(struct json_writer *json) {
    close_with(json, '}');
}

void json_open_array(struct json_writer *json, const char *key) {
    open_with(json, key, '[');
}

void json_close_array(struct json_writer *json) {
    close_with(json, ']');
}

void json_open_string(struct json_writer *json, const char *key) {
    open_with(json, key, '"');
}

void json_close_string(struct json_writer *json) {
    close_with(json, '"');
}

void json_put_framing(struct json_writer *json, const char *text) {
    buffer_append_text(current_bytes(json), text);
    json->needs_comma = false;
}

void json_put_key(struct json_writer *json, const char *text, size_t n_bytes) {
    json_put_text(json, NULL, text, n_bytes);
    json_put_framing(json, ":");
}

void json_put_null(struct json_writer *json, const char *key) {
    buffer_append_text(begin_value(json, key), "null");
}

void json_put_bool(struct json_writer *json, const char *key, bool value) {
    buffer_append_text(begin_value(json, key), value ? "true" : "false");
}

void json_put_count(struct json_writer *json, const char *key, uint64_t value) {
    buffer_append_number(begin_value(json, key), value, 0);
}

/* Logprobs are most of a large reply, and printf would take most of its time. This covers their
 * usual range with the fewest decimals that read back. */
static bool append_plain_float(struct buffer *out, float value) {
    double size = fabsf(value);
    if (size < 1e-4 || size >= 1e6) {
        return false;
    }
    double scale = 10;
    for (int n_decimals = 1; n_decimals <= MAX_EXACT_DECIMALS; n_decimals++) {
        double digits = rint(size * scale);
        if ((float)(digits / scale) == (float)size) {
            buffer_append_text(out, value < 0 ? "-" : "");
            buffer_append_number(out, (uint64_t)digits, n_decimals);
            return true;
        }
        scale *= 10;
    }
    return false;
}

void json_put_float(struct json_writer *json, const char *key, float value) {
    struct buffer *out = begin_value(json, key);
    if (!append_plain_float(out, value)) {
        json_write_float(out, value);
    }
}

void json_put_text(struct json_writer *json, const char *key, const char *text, size_t n_bytes) {
    json_write_string(begin_value(json, key), text, n_bytes);
}

void json_put_string(struct json_writer *json, const char *key, const char *text) {
    if (text != NULL) {
        json_put_text(json, key, text, strlen(text));
    } else {
        json_put_null(json, key);
    }
}

static struct json_note *add_note(struct json_writer *json) {
    struct json_frame *frame = &json->frames[json->depth];
    if (frame->n_notes == frame->note_capacity) {
        frame->note_capacity = 2 * frame->note_capacity + 1;
        frame->notes = memory_resize(frame->notes, frame->note_capacity, sizeof(*frame->notes));
    }
    struct json_note *note = &frame->notes[frame->n_notes++];
    *note = (struct json_note){.offset = frame->bytes.length, .needs_comma = json->needs_comma};
    return note;
}

void json_add_slice(struct json_writer *json, struct json_slice slice) {
    size_t n_bytes = slice.end - slice.start;
    if (n_bytes > SHORT_SLICE_BYTES) {
        add_note(json)->slice = slice;
    } else if (n_bytes > 0) {
        escape_append(current_bytes(json), slice.buffer->data + slice.start, n_bytes, QUOTED);
    }
}

void json_put_slice(struct json_writer *json, const char *key, struct json_slice slice) {
    json_open_string(json, key);
    json_add_slice(json, slice);
    json_close_string(json);
}

void json_put_serialized(struct json_writer *json, const char *key, const struct buffer *value) {
    begin_value(json, key);
    struct json_note *note = add_note(json);
    note->slice = (struct json_slice){value, 0, value->length};
    note->is_serialized = true;
}

void json_repeat(struct json_writer *json, size_t count, json_step *step, const void *state,
                 size_t n_state_bytes) {
    REQUIRE(n_state_bytes <= JSON_MAX_REPEAT_STATE_BYTES);
    if (count == 0) {
        return;
    }
    struct json_note *note = add_note(json);
    note->step = step;
    note->count = count;
    memcpy(note->state, state, n_state_bytes);
}

/* ---- Reading ---- */

/* Never cuts inside a character: one has at most three bytes after its first. */
static void read_slice(struct json_note *note, struct buffer *out) {
    struct json_slice *slice = &note->slice;
    const char *text = slice->buffer->data;
    size_t end = slice->end;
    if (end - slice->start > SLICE_STEP_BYTES + MAX_CONTINUATION_BYTES) {
        end = slice->start + SLICE_STEP_BYTES;
        for (int i = 0; i < MAX_CONTINUATION_BYTES && (text[end] & 0xC0) == 0x80; i++) {
            end++;
        }
    }
    if (note->is_serialized) {
        buffer_append(out, text + slice->start, end - slice->start);
    } else {
        escape_append(out, text + slice->start, end - slice->start, QUOTED);
    }
    slice->start = end;
}

static void run_step(struct json_writer *json, struct json_note *note) {
    REQUIRE(json->depth < JSON_MAX_REPEAT_DEPTH);
    json->depth++;
    json->needs_comma = note->needs_comma;
    note->step(json, note->state, note->index++);
    note->needs_comma = json->needs_comma;
}

static void read_bytes(struct json_frame *frame, size_t end, struct buffer *out) {
    if (end > frame->n_read_bytes) {
        buffer_append(out, frame->bytes.data + frame->n_read_bytes, end - frame->n_read_bytes);
        frame->n_read_bytes = end;
    }
}

bool json_writer_read(struct json_writer *json, size_t n_wanted, struct buffer *out) {
    size_t start = out->length;
    while (out->length - start < n_wanted) {
        struct json_frame *frame = &json->frames[json->depth];
        if (frame->n_read_notes < frame->n_notes) {
            struct json_note *note = &frame->notes[frame->n_read_notes];
            read_bytes(frame, note->offset, out);
            if (note->slice.start < note->slice.end) {
                read_slice(note, out);
            } else if (note->index < note->count) {
                run_step(json, note);
            } else {
                frame->n_read_notes++;
            }
            continue;
        }
        read_bytes(frame, frame->bytes.length, out);
        buffer_clear(&frame->bytes);
        frame->n_read_bytes = 0;
        frame->n_notes = 0;
        frame->n_read_notes = 0;
        if (json->depth == 0) {
            json->needs_comma = false;
            return true;
        }
        json->depth--;
    }
    return false;
}

size_t json_writer_count_bytes(const struct json_writer *json) {
    size_t n_bytes = 0;
    for (size_t i = 0; i < COUNT_OF(json->frames); i++) {
        const struct json_frame *frame = &json->frames[i];
        n_bytes += frame->bytes.capacity + frame->note_capacity * sizeof(*frame->notes);
    }
    return n_bytes;
}

void json_writer_free(struct json_writer *json) {
    for (size_t i = 0; i < COUNT_OF(json->frames); i++) {
        buffer_free(&json->frames[i].bytes);
        free(json->frames[i].notes);
    }
    *json = (struct json_writer){0};
}
