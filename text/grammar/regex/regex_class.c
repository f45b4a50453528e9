#include "text/grammar/regex/regex_class.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/error.h"
#include "base/memory.h"

enum {
    MAX_RUNS = 8192,
    MAX_FOLDS = 4096,
    LAST_CASED = 0x1FFFF,
    DOTTED_CAPITAL_I = 0x130,
    DOTLESS_SMALL_I = 0x131,
};

struct fold {
    uint32_t character;
    uint32_t folded;
};

/* Asking utf8proc about every character takes milliseconds, so it is done once. */
static struct {
    /* Each run of one category lasts until the next begins. */
    struct {
        uint32_t first;
        const char *category;
    } runs[MAX_RUNS];
    size_t n_runs;
    struct fold folds[MAX_FOLDS];
    size_t n_folds;
    struct range_list digits; /* Python's \d */
    struct range_list word;   /* and \w */
} unicode;
static pthread_once_t unicode_once = PTHREAD_ONCE_INIT;

/* Alike only by their upper cases, which have several characters. */
static const struct fold LONG_FOLDS[] = {{0x1FD3, 0x390}, {0x1FE3, 0x3B0}, {0xFB05, 0xFB06}};

static const struct character_range SHARED_SPACES[] = {
    {'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
    {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000},
};

static void read_tables(void) {
    int previous = -1;
    for (int32_t character = 0; character <= LAST_CHARACTER; character++) {
        int category = (int)utf8proc_category(character);
        if (category != previous) {
            REQUIRE(unicode.n_runs < MAX_RUNS);
            unicode.runs[unicode.n_runs].first = (uint32_t)character;
            unicode.runs[unicode.n_runs++].category = utf8proc_category_string(character);
            previous = category;
        }
    }
    memcpy(unicode.folds, LONG_FOLDS, sizeof LONG_FOLDS);
    unicode.n_folds = COUNT_OF(LONG_FOLDS);
    for (int32_t character = 0; character <= LAST_CASED; character++) {
        int32_t folded = utf8proc_tolower(utf8proc_toupper(character));
        if (folded != character) {
            REQUIRE(unicode.n_folds < MAX_FOLDS);
            unicode.folds[unicode.n_folds++] = (struct fold){(uint32_t)character, (uint32_t)folded};
        }
    }
}

static void add(struct range_list *list, uint32_t first, uint32_t last) {
    if (list->count > 0 && list->at[list->count - 1].last + 1 == first) {
        list->at[list->count - 1].last = last;
        return;
    }
    list->at = memory_grow(list->at, &list->capacity, list->count + 1, sizeof *list->at);
    list->at[list->count++] = (struct character_range){first, last};
}

static void absorb(struct range_list *list, struct range_list *other) {
    for (size_t i = 0; i < other->count; i++) {
        add(list, other->at[i].first, other->at[i].last);
    }
    free(other->at);
    *other = (struct range_list){0};
}

static int compare_starts(const void *one, const void *other) {
    return (int)((const struct character_range *)one)->first -
           (int)((const struct character_range *)other)->first;
}

/* Leaves the ranges in order and apart. */
static void tidy(struct range_list *list) {
    if (list->count < 2) {
        return;
    }
    qsort(list->at, list->count, sizeof *list->at, compare_starts);
    struct character_range *kept = list->at;
    for (size_t i = 1; i < list->count; i++) {
        if (list->at[i].first > kept->last + 1) {
            *++kept = list->at[i];
        } else if (list->at[i].last > kept->last) {
            kept->last = list->at[i].last;
        }
    }
    list->count = (size_t)(kept - list->at) + 1;
}

static void negate(struct range_list *list) {
    tidy(list);
    struct range_list gaps = {0};
    uint32_t next = 0;
    for (size_t i = 0; i < list->count; i++) {
        if (list->at[i].first > next) {
            add(&gaps, next, list->at[i].first - 1);
        }
        next = list->at[i].last + 1;
    }
    if (next <= LAST_CHARACTER) {
        add(&gaps, next, LAST_CHARACTER);
    }
    free(list->at);
    *list = gaps;
}

static int compare_with_range(const void *character, const void *range) {
    uint32_t code = *(const uint32_t *)character;
    const struct character_range *bounds = range;
    return code < bounds->first ? -1 : code > bounds->last;
}

/* `list` is tidy. */
static bool holds(const struct range_list *list, uint32_t character) {
    return list->count > 0 &&
           bsearch(&character, list->at, list->count, sizeof *list->at, compare_with_range) != NULL;
}

/* Adds the categories whose names start with `prefix`; false if there are none. */
static bool add_category(struct range_list *list, const char *prefix, size_t n_bytes) {
    bool found = false;
    for (size_t i = 0; i < unicode.n_runs; i++) {
        if (memcmp(unicode.runs[i].category, prefix, n_bytes) == 0) {
            add(list, unicode.runs[i].first,
                i + 1 < unicode.n_runs ? unicode.runs[i + 1].first - 1 : LAST_CHARACTER);
            found = true;
        }
    }
    return found;
}

static void read_unicode(void) {
    read_tables();
    add_category(&unicode.digits, "Nd", 2);
    add_category(&unicode.word, "L", 1);
    add_category(&unicode.word, "N", 1);
    add(&unicode.word, '_', '_');
    /* A validator with a later Unicode may know an unassigned character as a letter or digit. */
    add_category(&unicode.digits, "Cn", 2);
    add_category(&unicode.word, "Cn", 2);
    tidy(&unicode.digits);
    tidy(&unicode.word);
}

void regex_class_free(struct regex_class *class) {
    free(class->readings[REGEX_PYTHON].at);
    free(class->readings[REGEX_ECMA].at);
    *class = (struct regex_class){0};
}

size_t regex_class_size(const struct regex_class *class) {
    return class->readings[REGEX_PYTHON].count + class->readings[REGEX_ECMA].count;
}

void regex_class_add_range(struct regex_class *class, uint32_t first, uint32_t last) {
    add(&class->readings[REGEX_PYTHON], first, last);
    add(&class->readings[REGEX_ECMA], first, last);
}

void regex_class_add_dot(struct regex_class *class) {
    struct regex_class breaks = {0};
    regex_class_add_range(&breaks, '\n', '\n');
    add(&breaks.readings[REGEX_ECMA], '\r', '\r');
    add(&breaks.readings[REGEX_ECMA], 0x2028, 0x2029);
    regex_class_negate(&breaks);
    regex_class_absorb(class, &breaks);
}

void regex_class_add_shorthand(struct regex_class *class, char letter) {
    struct range_list *python = &class->readings[REGEX_PYTHON];
    struct range_list *ecma = &class->readings[REGEX_ECMA];
    if (letter == 's') {
        for (size_t i = 0; i < COUNT_OF(SHARED_SPACES); i++) {
            regex_class_add_range(class, SHARED_SPACES[i].first, SHARED_SPACES[i].last);
        }
        add(python, 0x1C, 0x1F);
        add(python, 0x85, 0x85);
        add(ecma, 0xFEFF, 0xFEFF);
        return;
    }
    add(ecma, '0', '9');
    if (letter == 'w') {
        add(ecma, 'A', 'Z');
        add(ecma, '_', '_');
        add(ecma, 'a', 'z');
    }
    pthread_once(&unicode_once, read_unicode);
    const struct range_list *ranges = letter == 'd' ? &unicode.digits : &unicode.word;
    for (size_t i = 0; i < ranges->count; i++) {
        add(python, ranges->at[i].first, ranges->at[i].last);
    }
}

bool regex_class_add_category(struct regex_class *class, const char *name, size_t n_bytes) {
    pthread_once(&unicode_once, read_unicode);
    return (n_bytes == 1 || n_bytes == 2) &&
           add_category(&class->readings[REGEX_PYTHON], name, n_bytes) &&
           add_category(&class->readings[REGEX_ECMA], name, n_bytes);
}

static void follow_folds(struct range_list *list, enum regex_dialect dialect, bool backwards) {
    tidy(list);
    struct range_list reached = {0};
    for (size_t i = 0; i < unicode.n_folds; i++) {
        struct fold fold = unicode.folds[i];
        bool is_turkish = fold.character == DOTTED_CAPITAL_I || fold.character == DOTLESS_SMALL_I;
        uint32_t to = backwards ? fold.character : fold.folded;
        if ((dialect == REGEX_PYTHON || !is_turkish) &&
            holds(list, backwards ? fold.folded : fold.character)) {
            add(&reached, to, to);
        }
    }
    absorb(list, &reached);
}

void regex_class_ignore_case(struct regex_class *class) {
    pthread_once(&unicode_once, read_unicode);
    for (enum regex_dialect dialect = 0; dialect < N_REGEX_DIALECTS; dialect++) {
        follow_folds(&class->readings[dialect], dialect, false);
        follow_folds(&class->readings[dialect], dialect, true);
    }
}

void regex_class_negate(struct regex_class *class) {
    negate(&class->readings[REGEX_PYTHON]);
    negate(&class->readings[REGEX_ECMA]);
}

void regex_class_widen(struct regex_class *class) {
    struct range_list *either = &class->readings[REGEX_PYTHON];
    absorb(either, &class->readings[REGEX_ECMA]);
    for (size_t i = 0; i < either->count; i++) {
        add(&class->readings[REGEX_ECMA], either->at[i].first, either->at[i].last);
    }
}

void regex_class_absorb(struct regex_class *class, struct regex_class *other) {
    absorb(&class->readings[REGEX_PYTHON], &other->readings[REGEX_PYTHON]);
    absorb(&class->readings[REGEX_ECMA], &other->readings[REGEX_ECMA]);
}

term regex_class_term(struct regex_class *class, struct rules *rules, enum spelling spelling) {
    /* Both accept what neither refuses. */
    struct range_list *list = &class->readings[REGEX_PYTHON];
    regex_class_negate(class);
    absorb(list, &class->readings[REGEX_ECMA]);
    negate(list);
    return list->count > 0 ? rules_character(rules, list->at, list->count, spelling) : TERM_NOTHING;
}
