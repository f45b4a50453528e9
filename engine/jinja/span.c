/* Reading and writing runs of UTF-8. */
#include <stdint.h>
#include <string.h>
#include <utf8proc.h>

#include "engine/jinja/task.h"

enum {
    MAX_TEXT_MIB = 32,
    SEARCHED_BYTES_PER_STEP = 32
};

void jinja_write(struct task *task, struct writer *out, struct span text) {
    size_t needed = out->length + text.length;
    if (needed > (size_t)MAX_TEXT_MIB << 20) {
        jinja_fail(task, "the template makes more than %d MiB of text", MAX_TEXT_MIB);
    }
    if (!out->data || needed > out->capacity) {
        struct span old = jinja_written(out);
        out->capacity = needed > 2 * out->capacity ? needed : 2 * out->capacity;
        out->data = jinja_allocate(task, out->capacity);
        memcpy(out->data, old.data, old.length);
    }
    memcpy(out->data + out->length, text.data, text.length);
    out->length = needed;
}

void jinja_write_text(struct task *task, struct writer *out, const char *text) {
    jinja_write(task, out, jinja_span(text));
}

void jinja_write_character(struct task *task, struct writer *out, int character) {
    utf8proc_uint8_t bytes[4];
    size_t n_bytes = (size_t)utf8proc_encode_char(character, bytes);
    jinja_write(task, out, (struct span){(const char *)bytes, n_bytes});
}

struct span jinja_written(const struct writer *writer) {
    return writer->data ? (struct span){writer->data, writer->length} : jinja_span("");
}

struct span jinja_span(const char *text) {
    return (struct span){text, strlen(text)};
}

struct span jinja_cut(struct span text, size_t start, size_t stop) {
    return (struct span){text.data + start, stop - start};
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

static bool is_stripped(struct task *task, struct span text, size_t *offset,
                        const struct span *set) {
    size_t start = *offset;
    int character = jinja_next_character(text, offset);
    jinja_spend(task, 1);
    return set ? jinja_find(task, *set, jinja_cut(text, start, *offset), 0) != SIZE_MAX
               : jinja_is_space(character);
}

struct span jinja_strip(struct task *task, struct span text, const struct span *set,
                        enum side side) {
    while ((side & SIDE_LEFT) && text.length > 0) {
        size_t offset = 0;
        if (!is_stripped(task, text, &offset, set)) {
            break;
        }
        text = jinja_cut(text, offset, text.length);
    }
    while ((side & SIDE_RIGHT) && text.length > 0) {
        size_t last = text.length - 1;
        while (last > 0 && (text.data[last] & 0xC0) == 0x80) {
            last--;
        }
        size_t offset = last;
        if (!is_stripped(task, text, &offset, set)) {
            break;
        }
        text.length = last;
    }
    return text;
}

size_t jinja_find(struct task *task, struct span text, struct span part, size_t start) {
    const char *match = memmem(text.data + start, text.length - start, part.data, part.length);
    size_t offset = match ? (size_t)(match - text.data) : text.length;
    jinja_spend(task, 1 + (offset - start + part.length) / SEARCHED_BYTES_PER_STEP);
    return match ? offset : SIZE_MAX;
}
