#include "text/tokenizer/split/normalizer.h"

#include <string.h>

#include "base/memory.h"
#include "text/tokenizer/split/nfc.h"

enum {
    MAX_GROWTH = 4
};

static struct replacement *add_step(struct normalizer *normalizer, enum normalizer_kind kind) {
    struct normalizer_step *step = &normalizer->steps[normalizer->n_steps++];
    step->kind = kind;
    return &step->replacement;
}

static bool read_nfc(void *target, const cJSON *step, struct error *error) {
    (void)step;
    (void)error;
    add_step(target, NORMALIZE_NFC);
    return true;
}

static bool read_prepend(void *target, const cJSON *step, struct error *error) {
    return section_short_string(step, "prepend", &add_step(target, NORMALIZE_PREPEND)->content,
                                error);
}

static bool read_replace(void *target, const cJSON *step, struct error *error) {
    struct normalizer *normalizer = target;
    struct replacement *replacement = add_step(normalizer, NORMALIZE_REPLACE);
    if (!section_replacement(step, replacement, error)) {
        return false;
    }
    size_t n_pattern = strlen(replacement->pattern.text);
    size_t n_content = strlen(replacement->content.text);
    if (n_content > n_pattern) {
        normalizer->growth *= (n_content + n_pattern - 1) / n_pattern;
    }
    return normalizer->growth <= MAX_GROWTH ||
           error_set(error, "making a text over %d times as long is not supported", MAX_GROWTH);
}

bool normalizer_read(struct normalizer *normalizer, const cJSON *root, struct error *error) {
    static const struct section_step_type types[] = {
        {"NFC", read_nfc},
        {"Prepend", read_prepend},
        {"Replace", read_replace},
    };
    static const struct section section = {"normalizer", "normalizers", types, COUNT_OF(types)};
    *normalizer = (struct normalizer){.growth = 1};
    return section_read(&section, root, normalizer, error);
}

struct piece normalizer_apply(const struct normalizer *normalizer, struct piece piece,
                              struct piece_buffer buffers[2]) {
    for (int i = 0; i < normalizer->n_steps && piece.length > 0; i++) {
        const struct normalizer_step *step = &normalizer->steps[i];
        const char *content = step->replacement.content.text;
        struct piece_buffer *out = &buffers[i % 2];
        piece_buffer_clear(out);
        switch (step->kind) {
        case NORMALIZE_NFC:
            nfc_normalize(piece, out);
            break;
        case NORMALIZE_PREPEND:
            piece_buffer_insert(out, content, strlen(content), piece_origin(piece, 0));
            piece_buffer_copy(out, piece);
            break;
        case NORMALIZE_REPLACE:
            piece_buffer_replace(out, piece, step->replacement.pattern.text, content);
            break;
        }
        piece = piece_buffer_view(out);
    }
    return piece;
}
