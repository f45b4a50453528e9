/* Normalizes an alternation: flat, sorted and without repeats, or a loop in the grammar would give
 * ever new derivatives for one language. Alternatives with the same head are left-factored, so
 * those that look alike for many levels cost their sum and not their product. Those that differ
 * only in a repeat count become one with a range of counts. */
#include <stdlib.h>

#include "base/memory.h"
#include "text/grammar/rules.h"
#include "text/grammar/terms.h"

enum {
    SORT_WORK = 8,
    MIN_FACTORED = 24, /* alternatives */
    FACTORED_LEVELS = 64,
};

static int compare_pairs(const void *one, const void *other) {
    const struct term_pair *a = one;
    const struct term_pair *b = other;
    return a->head != b->head ? a->head - b->head : a->tail - b->tail;
}

/* Brings together the repeats of one item before one tail, by their least count. */
static int compare_counts(const void *one, const void *other, void *rules) {
    const struct term_pair *a = one;
    const struct term_pair *b = other;
    const struct term_node *a_head = terms_node(rules, a->head);
    const struct term_node *b_head = terms_node(rules, b->head);
    if (a->tail != b->tail) {
        return a->tail - b->tail;
    }
    if (a_head->left != b_head->left) {
        return a_head->left - b_head->left;
    }
    return a_head->min_count - b_head->min_count;
}

/* The repeat that matches what these two do, or TERM_NOTHING if there is none. */
static term unite_counts(struct rules *rules, term fewer, term more) {
    const struct term_node *a = terms_node(rules, fewer);
    const struct term_node *b = terms_node(rules, more);
    if (a->left != b->left || (uint64_t)b->min_count > (uint64_t)(uint32_t)a->max_count + 1) {
        return TERM_NOTHING;
    }
    int max_count = (uint32_t)a->max_count > (uint32_t)b->max_count ? a->max_count : b->max_count;
    return rules_repeat(rules, a->left, a->min_count, max_count);
}

static void merge_counts(struct rules *rules, size_t first) {
    struct term_pair *pairs = rules->found.pairs;
    size_t stop = rules->found.count;
    size_t first_repeat = stop;
    for (size_t i = stop; i-- > first;) {
        struct term_pair pair = pairs[i];
        if (terms_node(rules, pair.head)->kind == KIND_REPEAT) {
            pairs[i] = pairs[--first_repeat];
            pairs[first_repeat] = pair;
        }
    }
    qsort_r(pairs + first_repeat, stop - first_repeat, sizeof *pairs, compare_counts, rules);
    rules->found.count = first_repeat;
    for (size_t i = first_repeat; i < stop;) {
        struct term_pair merged = pairs[i++];
        for (; i < stop && pairs[i].tail == merged.tail; i++) {
            term united = unite_counts(rules, merged.head, pairs[i].head);
            if (united == TERM_NOTHING) {
                break;
            }
            merged.head = united;
        }
        pairs[rules->found.count++] = merged;
    }
}

/* Replaces the found pairs from `first` on by the alternatives in their tails, each split into its
 * own head and tail. */
static void spread(struct rules *rules, size_t first) {
    size_t base = rules->pending.count;
    while (rules->found.count > first) {
        pair_push(&rules->pending, TERM_EMPTY, rules->found.pairs[--rules->found.count].tail);
    }
    uint32_t visit = terms_new_visit(rules);
    while (rules->pending.count > base) {
        term id = rules->pending.pairs[--rules->pending.count].tail;
        struct term_node *node = terms_node(rules, id);
        if (node->visit == visit || node->is_dead || !terms_charge(rules, SORT_WORK)) {
            continue;
        }
        node->visit = visit;
        if (node->kind == KIND_EITHER) {
            pair_push(&rules->pending, TERM_EMPTY, node->left);
            pair_push(&rules->pending, TERM_EMPTY, node->right);
        } else if (node->kind == KIND_JOIN) {
            pair_push(&rules->found, node->left, node->right);
        } else {
            pair_push(&rules->found, id, TERM_EMPTY);
        }
    }
}

/* Moves all but the first part of each head into its tail, so that like beginnings show. */
static void shorten_heads(struct rules *rules, size_t first) {
    for (size_t i = first; i < rules->found.count; i++) {
        struct term_pair *pair = &rules->found.pairs[i];
        while (terms_node(rules, pair->head)->kind == KIND_JOIN && !rules->is_spent) {
            pair->tail = rules_join(rules, terms_node(rules, pair->head)->right, pair->tail);
            pair->head = terms_node(rules, pair->head)->left;
        }
    }
}

/* Pops the found pairs from `first` on into a choice of stacks. */
static term gather(struct rules *rules, size_t first, int n_levels) {
    if (rules->found.count > first + 1) {
        rules->is_spent |= terms_are_cancelled(rules);
        if (n_levels > DERIVED_LEVELS) {
            shorten_heads(rules, first);
        }
        merge_counts(rules, first);
        qsort(rules->found.pairs + first, rules->found.count - first, sizeof(struct term_pair),
              compare_pairs);
    }
    term choice = TERM_NOTHING;
    while (rules->found.count > first) {
        size_t alike = rules->found.count - 1;
        term head = rules->found.pairs[alike].head;
        while (n_levels > 0 && alike > first && rules->found.pairs[alike - 1].head == head) {
            alike--;
        }
        term tail = terms_choose(rules, alike, n_levels - 1);
        choice = rules_either(rules, rules_join(rules, head, tail), choice);
    }
    return choice;
}

term terms_choose(struct rules *rules, size_t first, int n_levels) {
    if (rules->found.count == first + 1) {
        return rules->found.pairs[--rules->found.count].tail;
    }
    spread(rules, first);
    return gather(rules, first, n_levels);
}

/* Makes the term another name for its factored form. */
static void factor(struct rules *rules, term id) {
    size_t n_terms = rules->n_terms;
    pair_push(&rules->found, TERM_EMPTY, id);
    spread(rules, 0);
    term factored = gather(rules, 0, FACTORED_LEVELS);
    /* Only a new term is sure not to lead back here. */
    if (!rules->is_spent && (size_t)factored >= n_terms) {
        terms_node(rules, id)->kind = KIND_ALIAS;
        terms_node(rules, id)->left = factored;
        terms_node(rules, id)->right = TERM_NOTHING;
    }
}

void terms_factor(struct rules *rules, term start) {
    size_t n_terms = rules->n_terms;
    bool *is_whole = memory_new(n_terms, sizeof *is_whole); /* used other than in a wider choice */
    uint8_t *widths = memory_new(n_terms, sizeof *widths);
    is_whole[start] = true;
    for (size_t id = 0; id < n_terms; id++) {
        const struct term_node *node = terms_node(rules, id);
        bool is_choice = node->kind == KIND_EITHER && !node->is_open;
        is_whole[node->left] |= !is_choice;
        is_whole[node->right] |= !is_choice;
    }
    for (size_t id = 0; id < n_terms; id++) {
        const struct term_node *node = terms_node(rules, id);
        bool is_choice = node->kind == KIND_EITHER && !node->is_open;
        int width = is_choice ? widths[node->left] + widths[node->right] : 1;
        widths[id] = is_whole[id] ? 1 : width < MIN_FACTORED ? width : MIN_FACTORED;
        if (is_whole[id] && width >= MIN_FACTORED && !rules->is_spent) {
            factor(rules, id);
        }
    }
    free(is_whole);
    free(widths);
}
