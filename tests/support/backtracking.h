/* A matcher of small expressions that shares nothing with the grammar's derivatives. */
#ifndef GANNET_TESTS_SUPPORT_BACKTRACKING_H
#define GANNET_TESTS_SUPPORT_BACKTRACKING_H

#include <stddef.h>
#include <stdint.h>

enum operation {
    OP_LETTER,
    OP_ANY_LETTER,
    OP_SELF, /* the whole expression, after a letter */
    OP_JOIN,
    OP_EITHER,
    OP_REPEAT,
    OP_BOTH,
    OP_EXCEPT,
    N_OPERATIONS,
};

/* In a tree, the parts of expression i are 2i and 2i + 1; the whole is 1. */
struct expression {
    enum operation operation;
    int32_t letter;
    int min_count;
    int max_count;
};

/* A bit for each place where a match that starts at `from` can end. The word ends with 0. */
unsigned find_ends(const struct expression *tree, size_t at, const int32_t *word, int from);

#endif
