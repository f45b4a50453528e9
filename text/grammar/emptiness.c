/* The emptiness check for an intersection or difference: a best-first search of its derivatives for
 * one that is nullable. It expands the term that seems nearest to an end, one class of bytes at a
 * time, so a large repeat count costs one path and not the whole product automaton. */
#include <stdlib.h>

#include "base/memory.h"
#include "text/grammar/terms.h"

enum {
    PLACE_WORK = 8
};

struct place {
    term id;
    int32_t parent;
    struct symbols untried;
};

struct search {
    struct place *places;
    size_t n_places;
    size_t place_capacity;
    uint64_t *heap; /* a distance above the index of a place */
    size_t n_queued;
    size_t heap_capacity;
};

static bool is_undecided(const struct rules *rules, term id) {
    const struct term_node *node = terms_node(rules, id);
    return (node->kind == KIND_BOTH || node->kind == KIND_EXCEPT) && !node->may_be_empty &&
           rules->notes[id].emptiness == EMPTINESS_UNKNOWN;
}

static bool is_dead(const struct rules *rules, term id) {
    return id == TERM_NOTHING || rules->notes[id].emptiness == EMPTINESS_DEAD;
}

static void decide(struct rules *rules, term id, enum emptiness emptiness) {
    rules->notes[id].emptiness = emptiness;
    if (rules->has_checkpoints) {
        pair_push(&rules->decided, id, TERM_EMPTY);
    }
}

static void enqueue(struct search *search, struct rules *rules, term id, int32_t parent) {
    const struct term_node *node = terms_node(rules, id);
    search->places = memory_grow(search->places, &search->place_capacity, search->n_places + 1,
                                 sizeof *search->places);
    search->heap = memory_grow(search->heap, &search->heap_capacity, search->n_queued + 1,
                               sizeof *search->heap);
    uint64_t key = (uint64_t)node->distance << 32 | search->n_places;
    search->places[search->n_places++] = (struct place){id, parent, terms_first_symbols(rules, id)};
    size_t at = search->n_queued++;
    for (; at > 0 && search->heap[(at - 1) / 2] > key; at = (at - 1) / 2) {
        search->heap[at] = search->heap[(at - 1) / 2];
    }
    search->heap[at] = key;
}

static void dequeue(struct search *search) {
    uint64_t *heap = search->heap;
    uint64_t key = heap[--search->n_queued];
    size_t at = 0;
    for (size_t child = 1; child < search->n_queued; child = 2 * at + 1) {
        child += child + 1 < search->n_queued && heap[child + 1] < heap[child];
        if (heap[child] > key) {
            break;
        }
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = key;
}

/* The index of a place that leads to an end, or -1. */
static int32_t find_end(struct search *search, struct rules *rules, term from) {
    uint32_t visit = terms_new_visit(rules);
    terms_node(rules, from)->visit = visit;
    enqueue(search, rules, from, -1);
    while (search->n_queued > 0 && terms_charge(rules, PLACE_WORK)) {
        int32_t index = (uint32_t)search->heap[0];
        term next = TERM_NOTHING;
        struct place *place = &search->places[index];
        if (!terms_try_symbol(rules, place->id, terms_derive_sides, &place->untried, &next)) {
            dequeue(search);
            continue;
        }
        struct term_node *node = terms_node(rules, next);
        if (is_dead(rules, next) || node->visit == visit) {
            continue;
        }
        if (!is_undecided(rules, next)) {
            return index;
        }
        node->visit = visit;
        enqueue(search, rules, next, index);
    }
    return -1;
}

term terms_prune(struct rules *rules, term combined) {
    if (is_undecided(rules, combined)) {
        struct search search = {0};
        int32_t end = find_end(&search, rules, combined);
        for (int32_t i = end; i >= 0 && !rules->is_spent; i = search.places[i].parent) {
            decide(rules, search.places[i].id, EMPTINESS_LIVE);
        }
        for (size_t i = 0; end < 0 && !rules->is_spent && i < search.n_places; i++) {
            decide(rules, search.places[i].id, EMPTINESS_DEAD);
        }
        free(search.places);
        free(search.heap);
    }
    return rules->is_spent || is_dead(rules, combined) ? TERM_NOTHING : combined;
}
