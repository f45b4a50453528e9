/* Derivatives. A derivative is a choice of stacks, each a join of what comes next (its head) and
 * what comes after that (its tail), so entering a declared term pushes and finishing one pops.
 * Stacks with the same head become one, with a choice of tails: alternatives that look alike for
 * many levels then cost their sum and not their product. Only intersections recurse in C. */
#include <stdlib.h>

#include "base/memory.h"
#include "engine/grammar/terms.h"

enum {
    MAX_DERIVE_DEPTH = 200,
    DERIVE_WORK = 4,
    SORT_WORK = 8,
};

static void push(struct pair_stack *stack, term head, term tail) {
    if (stack->count == stack->capacity) {
        stack->pairs =
            memory_grow(stack->pairs, &stack->capacity, stack->count + 1, sizeof *stack->pairs);
    }
    stack->pairs[stack->count++] = (struct term_pair){head, tail};
}

static int compare_pairs(const void *one, const void *other) {
    const struct term_pair *a = one;
    const struct term_pair *b = other;
    return a->head != b->head ? a->head - b->head : a->tail - b->tail;
}

/* Replaces the tails that are pending above `base` by their alternatives, each once and as the
 * head and tail of a found pair, in order. */
static void spread(struct rules *rules, size_t base) {
    uint32_t visit = ++rules->n_visits;
    size_t first = rules->found.count;
    while (rules->pending.count > base) {
        term id = rules->pending.pairs[--rules->pending.count].tail;
        struct term_node *node = &rules->nodes[id];
        if (node->visit == visit || node->is_dead || !terms_charge(rules, SORT_WORK)) {
            continue;
        }
        node->visit = visit;
        if (node->kind == KIND_EITHER) {
            push(&rules->pending, TERM_EMPTY, node->left);
            push(&rules->pending, TERM_EMPTY, node->right);
        } else if (node->kind == KIND_JOIN) {
            push(&rules->found, node->left, node->right);
        } else {
            push(&rules->found, id, TERM_EMPTY);
        }
    }
    if (rules->found.count > first + 1) {
        qsort(rules->found.pairs + first, rules->found.count - first, sizeof(struct term_pair),
              compare_pairs);
    }
}

/* The choice of the tails of the found pairs in [first, stop). It is flat and in order, or a loop
 * in the grammar would give ever new terms for the same language. */
static term choose_tail(struct rules *rules, size_t first, size_t stop, bool merges_heads);

/* Pops the found pairs above `base`, which are in order, into a choice of stacks. */
static term gather(struct rules *rules, size_t base, bool merges_heads) {
    term choice = TERM_NOTHING;
    while (rules->found.count > base) {
        size_t stop = rules->found.count;
        size_t first = stop - 1;
        term head = rules->found.pairs[first].head;
        while (merges_heads && first > base && rules->found.pairs[first - 1].head == head) {
            first--;
        }
        term tail = choose_tail(rules, first, stop, false);
        choice = rules_either(rules, rules_join(rules, head, tail), choice);
    }
    return choice;
}

static term choose_tail(struct rules *rules, size_t first, size_t stop, bool merges_heads) {
    rules->found.count = first;
    if (stop == first + 1) {
        return rules->found.pairs[first].tail;
    }
    size_t base = rules->pending.count;
    for (size_t i = first; i < stop; i++) {
        push(&rules->pending, TERM_EMPTY, rules->found.pairs[i].tail);
    }
    spread(rules, base);
    return gather(rules, first, merges_heads);
}

static bool may_start(const struct rules *rules, term id, int symbol, struct byte_set *alike) {
    const struct term_node *node = &rules->nodes[id];
    if (symbol >= N_BYTES) {
        return node->may_start_with_token;
    }
    bool is_inside = byte_set_has(&node->first, symbol);
    byte_set_keep(alike, &node->first, is_inside);
    return is_inside;
}

static term repeat_once_less(struct rules *rules, const struct term_node *node) {
    return rules_repeat(rules, node->left, node->min_count - (node->min_count > 0),
                        node->max_count - (node->max_count > 0));
}

/* Looks for the symbol at the start of `at.head`, which may start with it. */
static void descend(struct rules *rules, struct term_pair at, int symbol, struct byte_set *alike) {
    struct term_node node = rules->nodes[at.head];
    switch (node.kind) {
    case KIND_BYTE:
    case KIND_TOKEN:
        if (node.kind == KIND_BYTE || node.token == symbol - N_BYTES) {
            push(&rules->found, TERM_EMPTY, at.tail);
        }
        break;
    case KIND_JOIN:
        if (rules->nodes[node.left].may_be_empty && may_start(rules, node.right, symbol, alike)) {
            push(&rules->pending, node.right, at.tail);
        }
        if (may_start(rules, node.left, symbol, alike)) {
            push(&rules->pending, node.left, rules_join(rules, node.right, at.tail));
        }
        break;
    case KIND_EITHER:
        if (may_start(rules, node.right, symbol, alike)) {
            push(&rules->pending, node.right, at.tail);
        }
        if (may_start(rules, node.left, symbol, alike)) {
            push(&rules->pending, node.left, at.tail);
        }
        break;
    case KIND_REPEAT:
        push(&rules->pending, node.left,
             rules_join(rules, repeat_once_less(rules, &node), at.tail));
        break;
    case KIND_DECLARED:
        push(&rules->pending, node.left, at.tail);
        break;
    default: {
        term rest = terms_prune(rules, terms_derive_sides(rules, at.head, symbol, alike));
        push(&rules->found, TERM_EMPTY, rules_join(rules, rest, at.tail));
    }
    }
}

term terms_derive(struct rules *rules, term from, int symbol, struct byte_set *alike) {
    rules->is_spent |= rules->derive_depth == MAX_DERIVE_DEPTH;
    if (!terms_charge(rules, DERIVE_WORK) || !may_start(rules, from, symbol, alike)) {
        return TERM_NOTHING;
    }
    rules->derive_depth++;
    uint32_t visit = ++rules->n_visits;
    size_t pending_base = rules->pending.count;
    size_t found_base = rules->found.count;
    push(&rules->pending, from, TERM_EMPTY);
    while (rules->pending.count > pending_base && terms_charge(rules, 2)) {
        struct term_pair at = rules->pending.pairs[--rules->pending.count];
        struct term_node *node = &rules->nodes[at.head];
        if (node->visit != visit || node->visited_with != at.tail) {
            node->visit = visit;
            node->visited_with = at.tail;
            descend(rules, at, symbol, alike);
        }
    }
    rules->pending.count = pending_base;
    rules->derive_depth--;
    term rest = choose_tail(rules, found_base, rules->found.count, true);
    return rules->is_spent ? TERM_NOTHING : rest;
}

term terms_derive_sides(struct rules *rules, term from, int symbol, struct byte_set *alike) {
    term left = terms_derive(rules, rules->nodes[from].left, symbol, alike);
    if (left == TERM_NOTHING) {
        return TERM_NOTHING;
    }
    term right = terms_derive(rules, rules->nodes[from].right, symbol, alike);
    return terms_combine(rules, rules->nodes[from].kind, left, right);
}

struct symbols terms_first_symbols(const struct rules *rules, term id) {
    const struct term_node *node = &rules->nodes[id];
    return (struct symbols){node->first, node->may_start_with_token ? rules->n_tokens : 0};
}

bool terms_try_symbol(struct rules *rules, term from, derive_function *derive,
                      struct symbols *untried, term *next) {
    int symbol = byte_set_lowest(&untried->bytes);
    if (symbol == N_BYTES) {
        if (untried->n_tokens == 0) {
            return false;
        }
        symbol += rules->tokens[--untried->n_tokens];
    }
    struct byte_set alike = byte_set_all();
    *next = derive(rules, from, symbol, &alike);
    byte_set_keep(&untried->bytes, &alike, false);
    return true;
}
