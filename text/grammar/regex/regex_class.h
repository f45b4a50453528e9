/* Classes of characters. Python's re and ECMA-262 differ on \d, \w, \s, the dot and case, so a
 * class is kept as each of them reads it, and only what both accept becomes a term. Any thread. */
#ifndef GANNET_TEXT_GRAMMAR_REGEX_REGEX_CLASS_H
#define GANNET_TEXT_GRAMMAR_REGEX_REGEX_CLASS_H

#include "text/grammar/rules.h"

enum regex_dialect {
    REGEX_PYTHON,
    REGEX_ECMA,
    N_REGEX_DIALECTS,
};

struct range_list {
    struct character_range *at;
    size_t count;
    size_t capacity;
};

/* A zeroed struct is empty. */
struct regex_class {
    struct range_list readings[N_REGEX_DIALECTS];
};

void regex_class_free(struct regex_class *class);
size_t regex_class_size(const struct regex_class *class);

void regex_class_add_range(struct regex_class *class, uint32_t first, uint32_t last);
void regex_class_add_dot(struct regex_class *class);
/* `letter` is one of d, w and s. */
void regex_class_add_shorthand(struct regex_class *class, char letter);
/* False unless `name` is a general category, such as L or Nd. */
bool regex_class_add_category(struct regex_class *class, const char *name, size_t n_bytes);
/* Adds each member's other cases. */
void regex_class_ignore_case(struct regex_class *class);
void regex_class_negate(struct regex_class *class);
/* Makes both dialects accept what either does. */
void regex_class_widen(struct regex_class *class);
/* Moves all of `other` into `class`. */
void regex_class_absorb(struct regex_class *class, struct regex_class *other);

/* Uses the class up: it can only be freed afterwards. */
term regex_class_term(struct regex_class *class, struct rules *rules, enum spelling spelling);

#endif
