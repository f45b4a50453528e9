#include "text/tokenizer/split/nfc.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/error.h"
#include "base/memory.h"
#include "text/unicode/characters.h"

enum {
    /* Below U+0300, whose first byte this is, a character is in NFC and joins none before it. */
    FIRST_MARK_LEAD = 0xCC,
    MAX_DECOMPOSITION = 4,
    /* A vowel just below the trailing consonants, which utf8proc 2.8 takes for one and drops. */
    HANGUL_O_YAE = 0x11A7,
};

struct unit {
    int32_t code;
    uint32_t order;
    uint8_t combining_class;
    uint8_t n_sources; /* how many characters of the input it uses up */
};

struct units {
    struct unit *items;
    size_t count;
    size_t capacity;
};

static void decompose(struct piece piece, struct units *units) {
    units->count = 0;
    for (size_t at = 0; at < piece.length; at = character_stop(piece.data, at)) {
        int32_t codes[MAX_DECOMPOSITION];
        utf8proc_ssize_t n_codes = utf8proc_decompose_char(
            character_at(piece.data, at), codes, MAX_DECOMPOSITION, UTF8PROC_DECOMPOSE, NULL);
        REQUIRE(n_codes >= 1 && n_codes <= MAX_DECOMPOSITION);
        units->items = memory_grow(units->items, &units->capacity, units->count + (size_t)n_codes,
                                   sizeof *units->items);
        for (int i = 0; i < n_codes; i++) {
            uint8_t combining_class = (uint8_t)utf8proc_get_property(codes[i])->combining_class;
            units->items[units->count] =
                (struct unit){codes[i], (uint32_t)units->count, combining_class, i == 0};
            units->count++;
        }
    }
}

static int compare_marks(const void *left, const void *right) {
    const struct unit *a = left;
    const struct unit *b = right;
    if (a->combining_class != b->combining_class) {
        return a->combining_class - b->combining_class;
    }
    return (a->order > b->order) - (a->order < b->order);
}

static void sort_marks(struct units *units) {
    for (size_t start = 0; start < units->count;) {
        size_t stop = start;
        while (stop < units->count && units->items[stop].combining_class != 0) {
            stop++;
        }
        if (stop - start > 1) {
            qsort(units->items + start, stop - start, sizeof *units->items, compare_marks);
        }
        start = stop + 1;
    }
}

static bool absorb(struct unit *starter, struct unit unit) {
    int32_t pair[] = {starter->code, unit.code};
    if (unit.code == HANGUL_O_YAE ||
        utf8proc_normalize_utf32(pair, 2, UTF8PROC_COMPOSE | UTF8PROC_STABLE) != 1) {
        return false;
    }
    starter->code = pair[0];
    starter->n_sources += unit.n_sources;
    return true;
}

static void compose(struct units *units) {
    struct unit *starter = NULL;
    size_t n_kept = 0;
    for (size_t i = 0; i < units->count; i++) {
        struct unit unit = units->items[i];
        if (starter) {
            const struct unit *last = &units->items[n_kept - 1];
            bool in_reach = last == starter || last->combining_class < unit.combining_class;
            if (in_reach && absorb(starter, unit)) {
                continue;
            }
        }
        if (unit.combining_class == 0) {
            starter = &units->items[n_kept];
        }
        units->items[n_kept++] = unit;
    }
    units->count = n_kept;
}

/* As in `tokenizers`, origins go by position: reordered marks do not take theirs along. */
static void write_units(struct piece piece, const struct units *units, struct piece_buffer *out) {
    size_t at = 0;
    for (size_t i = 0; i < units->count; i++) {
        struct unit unit = units->items[i];
        size_t source = unit.n_sources == 0 && at > 0 ? at - 1 : at;
        uint8_t bytes[4];
        size_t n_bytes = (size_t)utf8proc_encode_char(unit.code, bytes);
        piece_buffer_insert(out, (const char *)bytes, n_bytes, piece_origin(piece, source));
        for (int n = 0; n < unit.n_sources; n++) {
            at = character_stop(piece.data, at);
        }
    }
}

static bool is_settled(struct piece piece, size_t at) {
    return (uint8_t)piece.data[at] < FIRST_MARK_LEAD;
}

void nfc_normalize(struct piece piece, struct piece_buffer *out) {
    struct units units = {0};
    size_t copied = 0;
    size_t at = 0;
    while (at < piece.length) {
        if (is_settled(piece, at)) {
            at++;
            continue;
        }
        size_t start = at > 0 ? character_start(piece.data, at - 1) : 0;
        while (at < piece.length && !is_settled(piece, at)) {
            at = character_stop(piece.data, at);
        }
        piece_buffer_copy(out, piece_slice(piece, copied, start));
        struct piece run = piece_slice(piece, start, at);
        decompose(run, &units);
        sort_marks(&units);
        compose(&units);
        write_units(run, &units, out);
        copied = at;
    }
    piece_buffer_copy(out, piece_slice(piece, copied, piece.length));
    free(units.items);
}
