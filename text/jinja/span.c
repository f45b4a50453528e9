/* Reading and writing UTF-8. All text is copied by jinja_write, which carries its origins along. */
#include <stdint.h>
#include <string.h>
#include <sys/param.h>
#include <utf8proc.h>

#include "text/jinja/jinja.h"
#include "text/jinja/task.h"

enum {
    /* Tokenizing takes many times a text's size, and is rationed by the size of the request. */
    MAX_ADDED_MIB = 1,
    SEARCHED_BYTES_PER_STEP = 32
};

static void add_run(struct task *task, struct writer *out, struct origin_run run) {
    if (!out->origins) {
        out->origins = jinja_allocate(task, sizeof *out->origins);
        struct origin_run *first = jinja_allocate(task, sizeof *first);
        *first = run;
        *out->origins = (struct origin_map){out->data, {first, 1}};
        return;
    }
    struct origin_runs *runs = &out->origins->runs;
    struct origin_run *last = &runs->at[runs->count - 1];
    if (last->stop == run.start && last->origin == run.origin) {
        last->stop = run.stop;
        return;
    }
    /* The room doubles at each power of two. */
    if ((runs->count & (runs->count - 1)) == 0) {
        struct origin_run *grown = jinja_allocate(task, 2 * runs->count * sizeof *grown);
        for (size_t i = 0; i < runs->count; i++) {
            grown[i] = runs->at[i];
        }
        runs->at = grown;
    }
    runs->at[runs->count++] = run;
}

void jinja_mark(struct task *task, struct writer *out, size_t start, enum origin origin) {
    if (origin != ORIGIN_TEMPLATE && start < out->length) {
        add_run(task, out, (struct origin_run){(uint32_t)start, (uint32_t)out->length, origin});
    }
}

enum origin jinja_origin(struct span text) {
    if (!text.origins) {
        return ORIGIN_TEMPLATE;
    }
    size_t start = (size_t)(text.data - text.origins->base);
    return origin_of_range(text.origins->runs, start, start + text.length);
}

/* `text` has just been appended to `out`. */
static void copy_origins(struct task *task, struct writer *out, struct span text) {
    struct origin_runs runs = text.origins->runs;
    size_t start = (size_t)(text.data - text.origins->base);
    size_t stop = start + text.length;
    for (size_t i = origin_find_run(runs, start); i < runs.count && runs.at[i].start < stop; i++) {
        struct origin_run run = runs.at[i];
        run.start = (uint32_t)(out->length - (stop - MAX(run.start, start)));
        run.stop = (uint32_t)(out->length - (stop - MIN(run.stop, stop)));
        add_run(task, out, run);
    }
}

void jinja_write(struct task *task, struct writer *out, struct span text) {
    size_t needed = out->length + text.length;
    if (needed > task->n_input_bytes + ((size_t)MAX_ADDED_MIB << 20)) {
        jinja_fail(task, "the template adds more than %d MiB of text to its input", MAX_ADDED_MIB);
    }
    if (!out->data || needed > out->capacity) {
        struct span old = jinja_written(out);
        out->capacity = needed > 2 * out->capacity ? needed : 2 * out->capacity;
        out->data = jinja_allocate(task, out->capacity);
        memcpy(out->data, old.data, old.length);
        if (out->origins) {
            out->origins->base = out->data;
        }
    }
    memcpy(out->data + out->length, text.data, text.length);
    out->length = needed;
    if (text.origins && text.length > 0) {
        copy_origins(task, out, text);
    }
}

void jinja_write_text(struct task *task, struct writer *out, const char *text) {
    jinja_write(task, out, jinja_span(text));
}

void jinja_write_character(struct task *task, struct writer *out, int character) {
    utf8proc_uint8_t bytes[4];
    size_t n_bytes = (size_t)utf8proc_encode_char(character, bytes);
    jinja_write(task, out, (struct span){(const char *)bytes, n_bytes, NULL});
}

struct span jinja_written(const struct writer *writer) {
    return writer->data ? (struct span){writer->data, writer->length, writer->origins}
                        : jinja_span("");
}

struct span jinja_span(const char *text) {
    return (struct span){text, strlen(text), NULL};
}

struct span jinja_cut(struct span text, size_t start, size_t stop) {
    return (struct span){text.data + start, stop - start, text.origins};
}

bool jinja_spells(struct span text, const char *word) {
    return text.length == strlen(word) && memcmp(text.data, word, text.length) == 0;
}

int jinja_next_character(struct span text, size_t *offset) {
    utf8proc_int32_t character = -1;
    utf8proc_ssize_t n_bytes =
        utf8proc_iterate((const utf8proc_uint8_t *)text.data + *offset,
                         (utf8proc_ssize_t)(text.length - *offset), &character);
    *offset += n_bytes > 0 ? (size_t)n_bytes : 1;
    return n_bytes > 0 ? character : -1;
}

bool jinja_is_space(int character) {
    const utf8proc_property_t *property = utf8proc_get_property(character);
    return property->category == UTF8PROC_CATEGORY_ZS ||
           property->bidi_class == UTF8PROC_BIDI_CLASS_WS ||
           property->bidi_class == UTF8PROC_BIDI_CLASS_B ||
           property->bidi_class == UTF8PROC_BIDI_CLASS_S;
}

static bool is_stripped(struct span text, size_t *offset, const struct span *set) {
    size_t start = *offset;
    int character = jinja_next_character(text, offset);
    return set ? memmem(set->data, set->length, text.data + start, *offset - start) != NULL
               : jinja_is_space(character);
}

static size_t count_leading(struct span text, const struct span *set) {
    size_t n_bytes = 0;
    for (size_t offset = 0; offset < text.length && is_stripped(text, &offset, set);) {
        n_bytes = offset;
    }
    return n_bytes;
}

static size_t count_trailing(struct span text, const struct span *set) {
    size_t stop = text.length;
    while (stop > 0) {
        size_t last = stop - 1;
        while (last > 0 && (text.data[last] & 0xC0) == 0x80) {
            last--;
        }
        size_t offset = last;
        if (!is_stripped(text, &offset, set)) {
            break;
        }
        stop = last;
    }
    return text.length - stop;
}

size_t jinja_leading_space(const char *text, size_t n_bytes) {
    return count_leading((struct span){text, n_bytes, NULL}, NULL);
}

size_t jinja_trailing_space(const char *text, size_t n_bytes) {
    return count_trailing((struct span){text, n_bytes, NULL}, NULL);
}

struct span jinja_strip(struct task *task, struct span text, const struct span *set,
                        enum side side) {
    /* Each character may be sought in the whole set. */
    jinja_spend(task, set ? set->length / SEARCHED_BYTES_PER_STEP * text.length : 0);
    size_t start = side & SIDE_LEFT ? count_leading(text, set) : 0;
    text = jinja_cut(text, start, text.length);
    size_t n_trailing = side & SIDE_RIGHT ? count_trailing(text, set) : 0;
    jinja_spend(task, start + n_trailing);
    return jinja_cut(text, 0, text.length - n_trailing);
}

size_t jinja_find(struct task *task, struct span text, struct span part, size_t start) {
    const char *match = memmem(text.data + start, text.length - start, part.data, part.length);
    size_t offset = match ? (size_t)(match - text.data) : text.length;
    jinja_spend(task, 1 + (offset - start + part.length) / SEARCHED_BYTES_PER_STEP);
    return match ? offset : SIZE_MAX;
}
