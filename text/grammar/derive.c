/* Brzozowski derivatives. A derivative is an alternation of parser stacks, each the concatenation
 * of what comes next (its head) and what follows that (its tail), so entering a declared term
 * pushes and finishing one pops. Only intersections recurse in C. */
#include "text/grammar/rules.h"
#include "text/grammar/terms.h"

enum {
    MAX_DERIVE_DEPTH = 200,
    DERIVE_WORK = 4,
};

static bool may_start(const struct rules *rules, term id, int symbol, struct byte_set *alike) {
    const struct term_node *node = terms_node(rules, id);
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
    struct term_node node = *terms_node(rules, at.head);
    switch (node.kind) {
    case KIND_BYTE:
    case KIND_TOKEN:
        if (node.kind == KIND_BYTE || node.token == symbol - N_BYTES) {
            pair_push(&rules->found, TERM_EMPTY, at.tail);
        }
        break;
    case KIND_JOIN:
        if (terms_node(rules, node.left)->may_be_empty &&
            may_start(rules, node.right, symbol, alike)) {
            pair_push(&rules->pending, node.right, at.tail);
        }
        if (may_start(rules, node.left, symbol, alike)) {
            pair_push(&rules->pending, node.left, rules_join(rules, node.right, at.tail));
        }
        break;
    case KIND_EITHER:
        if (may_start(rules, node.right, symbol, alike)) {
            pair_push(&rules->pending, node.right, at.tail);
        }
        if (may_start(rules, node.left, symbol, alike)) {
            pair_push(&rules->pending, node.left, at.tail);
        }
        break;
    case KIND_REPEAT:
        pair_push(&rules->pending, node.left,
                  rules_join(rules, repeat_once_less(rules, &node), at.tail));
        break;
    case KIND_DECLARED:
    case KIND_ALIAS:
        pair_push(&rules->pending, node.left, at.tail);
        break;
    case KIND_SET:
    case KIND_CAPTURE: {
        term expanded = node.kind == KIND_SET ? terms_expand_set(rules, at.head)
                                              : terms_expand_capture(rules, at.head);
        if (may_start(rules, expanded, symbol, alike)) {
            pair_push(&rules->pending, expanded, at.tail);
        }
        break;
    }
    case KIND_MULTIPLE: {
        term rest = terms_derive_multiple(rules, at.head, symbol, alike);
        pair_push(&rules->found, TERM_EMPTY, rules_join(rules, rest, at.tail));
        break;
    }
    default: {
        term rest = terms_prune(rules, terms_derive_sides(rules, at.head, symbol, alike));
        pair_push(&rules->found, TERM_EMPTY, rules_join(rules, rest, at.tail));
    }
    }
}

term terms_derive(struct rules *rules, term from, int symbol, struct byte_set *alike) {
    rules->is_spent |= rules->derive_depth == MAX_DERIVE_DEPTH || terms_are_cancelled(rules);
    if (!terms_charge(rules, DERIVE_WORK) || !may_start(rules, from, symbol, alike)) {
        return TERM_NOTHING;
    }
    rules->derive_depth++;
    uint32_t visit = terms_new_visit(rules);
    size_t pending_base = rules->pending.count;
    size_t found_base = rules->found.count;
    pair_push(&rules->pending, from, TERM_EMPTY);
    while (rules->pending.count > pending_base && terms_charge(rules, 2)) {
        struct term_pair at = rules->pending.pairs[--rules->pending.count];
        struct term_node *node = terms_node(rules, at.head);
        if (node->visit != visit || node->visited_with != at.tail) {
            node->visit = visit;
            node->visited_with = at.tail;
            descend(rules, at, symbol, alike);
        }
    }
    rules->pending.count = pending_base;
    rules->derive_depth--;
    term rest = terms_choose(rules, found_base, DERIVED_LEVELS);
    return rules->is_spent ? TERM_NOTHING : rest;
}

term terms_derive_sides(struct rules *rules, term from, int symbol, struct byte_set *alike) {
    term left = terms_derive(rules, terms_node(rules, from)->left, symbol, alike);
    if (left == TERM_NOTHING) {
        return TERM_NOTHING;
    }
    term right = terms_derive(rules, terms_node(rules, from)->right, symbol, alike);
    return terms_combine(rules, terms_node(rules, from)->kind, left, right);
}

struct symbols terms_first_symbols(const struct rules *rules, term id) {
    const struct term_node *node = terms_node(rules, id);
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
