#include "tests/support/backtracking.h"

static unsigned find_ends_from_all(const struct expression *tree, size_t at, const int32_t *word,
                                   unsigned starts) {
    unsigned ends = 0;
    for (int from = 0; starts >> from; from++) {
        ends |= starts >> from & 1 ? find_ends(tree, at, word, from) : 0;
    }
    return ends;
}

unsigned find_ends(const struct expression *tree, size_t at, const int32_t *word, int from) {
    const struct expression *e = &tree[at];
    switch (e->operation) {
    case OP_LETTER:
        return word[from] == e->letter ? 2U << from : 0;
    case OP_ANY_LETTER:
        return word[from] == 'a' || word[from] == 'b' ? 2U << from : 0;
    case OP_SELF:
        return word[from] == e->letter ? find_ends(tree, 1, word, from + 1) : 0;
    case OP_JOIN:
        return find_ends_from_all(tree, 2 * at + 1, word, find_ends(tree, 2 * at, word, from));
    case OP_EITHER:
        return find_ends(tree, 2 * at, word, from) | find_ends(tree, 2 * at + 1, word, from);
    case OP_BOTH:
        return find_ends(tree, 2 * at, word, from) & find_ends(tree, 2 * at + 1, word, from);
    case OP_EXCEPT:
        return find_ends(tree, 2 * at, word, from) & ~find_ends(tree, 2 * at + 1, word, from);
    default:
        break;
    }
    unsigned ends = 0;
    for (unsigned count = 0, last = 1U << from; last && count <= (unsigned)e->max_count; count++) {
        ends |= (int)count >= e->min_count ? last : 0;
        last = find_ends_from_all(tree, 2 * at, word, last) & ~ends;
    }
    return ends;
}
