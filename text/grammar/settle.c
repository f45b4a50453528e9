/* Computes, for recursive terms, the fixed point of productivity, nullability and FIRST sets, with
 * a worklist in linear time. A declared term starts as matching nothing. One that can only recurse
 * stays so, and no derivative enters it. Left recursion is refused. */
#include <stdlib.h>

#include "base/memory.h"
#include "text/grammar/terms.h"

/* A use is twice the id of the term that uses an open part, plus 1 for its right part. */
struct uses {
    int32_t *first; /* by part; 0 ends a list */
    int32_t *next;  /* by use */
    term *queue;
};

static term used_part(const struct rules *rules, int32_t use) {
    return use % 2 ? terms_node(rules, use / 2)->right : terms_node(rules, use / 2)->left;
}

/* Whether the user's texts may start in this part. */
static bool is_leading(const struct rules *rules, int32_t use) {
    const struct term_node *user = terms_node(rules, use / 2);
    return use % 2 == 0 || user->kind != KIND_JOIN || terms_node(rules, user->left)->may_be_empty;
}

/* Whether that changed its being dead or its matching the empty text: at most twice a term. */
static bool update(struct rules *rules, term id) {
    struct term_node before = *terms_node(rules, id);
    terms_summarize(rules, id);
    return before.is_dead != terms_node(rules, id)->is_dead ||
           before.may_be_empty != terms_node(rules, id)->may_be_empty;
}

static void spread_life(struct rules *rules, const struct uses *uses) {
    size_t n_queued = 0;
    for (size_t id = 0; id < rules->n_terms; id++) {
        if (terms_node(rules, id)->kind == KIND_DECLARED && update(rules, id)) {
            uses->queue[n_queued++] = id;
        }
    }
    while (n_queued > 0) {
        for (int32_t use = uses->first[uses->queue[--n_queued]]; use; use = uses->next[use]) {
            if (update(rules, use / 2)) {
                uses->queue[n_queued++] = use / 2;
            }
        }
    }
}

/* Summarizes each open term after its leading parts. False if they form a cycle. */
static bool spread_first_bytes(struct rules *rules, const struct uses *uses) {
    uint8_t *n_awaited = memory_new(rules->n_terms, sizeof *n_awaited);
    size_t n_open = 0;
    size_t n_queued = 0;
    for (size_t id = 0; id < rules->n_terms; id++) {
        for (size_t use = 2 * id; use < 2 * id + 2; use++) {
            n_awaited[id] +=
                terms_node(rules, used_part(rules, use))->is_open && is_leading(rules, use);
        }
        n_open += terms_node(rules, id)->is_open;
        if (terms_node(rules, id)->is_open && n_awaited[id] == 0) {
            uses->queue[n_queued++] = id;
        }
    }
    for (size_t i = 0; i < n_queued; i++) {
        terms_summarize(rules, uses->queue[i]);
        for (int32_t use = uses->first[uses->queue[i]]; use; use = uses->next[use]) {
            if (is_leading(rules, use) && --n_awaited[use / 2] == 0) {
                uses->queue[n_queued++] = use / 2;
            }
        }
    }
    free(n_awaited);
    return n_queued == n_open;
}

bool terms_settle(struct rules *rules, struct error *error) {
    struct uses uses = {
        .first = memory_new(rules->n_terms, sizeof *uses.first),
        .next = memory_new(2 * rules->n_terms, sizeof *uses.next),
        .queue = memory_new(2 * rules->n_terms, sizeof *uses.queue),
    };
    for (size_t use = 0; use < 2 * rules->n_terms; use++) {
        term part = used_part(rules, use);
        if (terms_node(rules, part)->is_open) {
            uses.next[use] = uses.first[part];
            uses.first[part] = use;
        }
    }
    spread_life(rules, &uses);
    bool is_settled = spread_first_bytes(rules, &uses);
    free(uses.first);
    free(uses.next);
    free(uses.queue);
    return is_settled || error_set(error, "the grammar refers to itself before any text");
}
