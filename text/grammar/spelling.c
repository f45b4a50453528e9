/* Compiles ranges of code points to terms over UTF-8 bytes, with or without JSON's escapes. Each
 * character has exactly one spelling, so counts and differences of spellings are those of
 * characters. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/grammar/rules.h"
#include "text/grammar/terms.h"

enum {
    FIRST_SURROGATE = 0xD800,
    LAST_SURROGATE = 0xDFFF,
    TAIL_BITS = 6,
    TAIL_MARK = 0x80,
    N_TAILS = 1 << TAIL_BITS,
    N_ASCII = 0x80,
};

static const struct utf8_form {
    struct character_range characters;
    unsigned lead_mark;
    unsigned n_leads;
    int n_tails;
} FORMS[] = {
    {{0x80, 0x7FF}, 0xC0, 32, 1},
    {{0x800, FIRST_SURROGATE - 1}, 0xE0, 16, 2},
    {{LAST_SURROGATE + 1, 0xFFFF}, 0xE0, 16, 2},
    {{0x10000, LAST_CHARACTER}, 0xF0, 8, 3},
};

struct speller {
    struct rules *rules;
    struct character_range *ranges; /* in order, and apart */
    size_t n_ranges;
    struct character_range bounds; /* of the form that is being spelled */
};

static int compare_ranges(const void *one, const void *other) {
    uint32_t a = ((const struct character_range *)one)->first;
    uint32_t b = ((const struct character_range *)other)->first;
    return (a > b) - (a < b);
}

static size_t merge_ranges(struct character_range *ranges, size_t n_ranges) {
    qsort(ranges, n_ranges, sizeof *ranges, compare_ranges);
    size_t n_merged = 0;
    for (size_t i = 0; i < n_ranges; i++) {
        if (ranges[i].first > ranges[i].last) {
            continue;
        }
        if (n_merged == 0 || ranges[i].first > (uint64_t)ranges[n_merged - 1].last + 1) {
            ranges[n_merged++] = ranges[i];
        } else if (ranges[i].last > ranges[n_merged - 1].last) {
            ranges[n_merged - 1].last = ranges[i].last;
        }
    }
    return n_merged;
}

/* The first range that holds any of these characters, or NULL. */
static const struct character_range *find_range(const struct speller *speller, uint32_t first,
                                                uint32_t last) {
    size_t low = 0;
    size_t high = speller->n_ranges;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (speller->ranges[middle].last < first) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    bool is_found = low < speller->n_ranges && speller->ranges[low].first <= last;
    return is_found ? &speller->ranges[low] : NULL;
}

static term spell_blocks(const struct speller *speller, uint32_t first, unsigned mark,
                         unsigned n_blocks, int n_tails);

/* The last `n_tails` bytes of the characters that share all earlier bytes with `first`. */
static term spell_tails(const struct speller *speller, uint32_t first, int n_tails) {
    uint32_t last = first + (1U << TAIL_BITS * n_tails) - 1;
    const struct character_range *range = find_range(speller, first, last);
    if (!range || last < speller->bounds.first || first > speller->bounds.last) {
        return TERM_NOTHING;
    }
    if (range->first > first || range->last < last || speller->bounds.first > first ||
        speller->bounds.last < last) {
        return spell_blocks(speller, first, TAIL_MARK, N_TAILS, n_tails - 1);
    }
    term tails = TERM_EMPTY;
    for (int i = 0; i < n_tails; i++) {
        struct byte_set any_tail = {.words[TAIL_MARK / 64] = UINT64_MAX};
        tails = rules_join(speller->rules, terms_byte(speller->rules, any_tail), tails);
    }
    return tails;
}

/* A byte from `mark` on that picks a block of characters, and then the block's tails. */
static term spell_blocks(const struct speller *speller, uint32_t first, unsigned mark,
                         unsigned n_blocks, int n_tails) {
    struct rules *rules = speller->rules;
    if (!terms_charge(rules, n_blocks)) {
        return TERM_NOTHING;
    }
    term tails[N_TAILS];
    for (unsigned i = 0; i < n_blocks; i++) {
        tails[i] = spell_tails(speller, first + (i << TAIL_BITS * n_tails), n_tails);
    }
    term choice = TERM_NOTHING;
    for (unsigned i = 0; i < n_blocks; i++) {
        term shared = tails[i];
        struct byte_set bytes = {0};
        for (unsigned j = i; shared != TERM_NOTHING && j < n_blocks; j++) {
            if (tails[j] == shared) {
                byte_set_add(&bytes, mark + j);
                tails[j] = TERM_NOTHING;
            }
        }
        choice = rules_either(rules, choice, rules_join(rules, terms_byte(rules, bytes), shared));
    }
    return choice;
}

static term spell_ascii(const struct speller *speller, enum spelling spelling) {
    static const char NAMED[] = "\"\\\b\f\n\r\t";
    static const char NAMES[] = "\"\\bfnrt";
    struct rules *rules = speller->rules;
    struct byte_set bare = {0};
    struct byte_set names = {0};
    struct byte_set last_digits[2] = {0}; /* after u000 and u001 */
    for (size_t i = 0; i < speller->n_ranges; i++) {
        for (uint32_t c = speller->ranges[i].first; c <= speller->ranges[i].last && c < N_ASCII;
             c++) {
            const char *named = memchr(NAMED, c, sizeof NAMED - 1);
            if (spelling == SPELLING_PLAIN || (c >= ' ' && !named)) {
                byte_set_add(&bare, c);
            } else if (named) {
                byte_set_add(&names, NAMES[named - NAMED]);
            } else {
                byte_set_add(&last_digits[c / 16], "0123456789abcdef"[c % 16]);
            }
        }
    }
    term numbers = rules_either(
        rules, rules_join(rules, rules_bytes(rules, "0", 1), terms_byte(rules, last_digits[0])),
        rules_join(rules, rules_bytes(rules, "1", 1), terms_byte(rules, last_digits[1])));
    term escapes = rules_either(rules, terms_byte(rules, names),
                                rules_join(rules, rules_bytes(rules, "u00", 3), numbers));
    return rules_either(rules, terms_byte(rules, bare),
                        rules_join(rules, rules_bytes(rules, "\\", 1), escapes));
}

term rules_character(struct rules *rules, const struct character_range *ranges, size_t n_ranges,
                     enum spelling spelling) {
    if (n_ranges == 0 || !terms_charge(rules, n_ranges)) {
        return TERM_NOTHING;
    }
    uint32_t first = ranges[0].first;
    if (n_ranges == 1 && first == ranges[0].last && first >= ' ' && first < N_ASCII &&
        first != '"' && first != '\\') {
        /* Most characters of names and literals, which every spelling leaves as they are. */
        return rules_bytes(rules, &(char){(char)first}, 1);
    }
    struct speller speller = {.rules = rules};
    speller.ranges = memory_copy(ranges, n_ranges, sizeof *ranges);
    speller.n_ranges = merge_ranges(speller.ranges, n_ranges);
    term wide = TERM_NOTHING;
    for (size_t i = 0; i < COUNT_OF(FORMS); i++) {
        const struct utf8_form *form = &FORMS[i];
        speller.bounds = form->characters;
        if (find_range(&speller, speller.bounds.first, speller.bounds.last)) {
            wide = rules_either(
                rules, wide,
                spell_blocks(&speller, 0, form->lead_mark, form->n_leads, form->n_tails));
        }
    }
    term character = rules_either(rules, spell_ascii(&speller, spelling), wide);
    free(speller.ranges);
    return character;
}
