#include "text/grammar/terms.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum {
    FIRST_SLOTS = 1024,
    MAX_BUILT_TERMS = 250000,
    MAX_BUILD_WORK = 12000000,
    LOOKUP_WORK = 2,
    NEW_TERM_WORK = 8,
};

/* Makes room for `n_own` nodes, or shrinks to that. */
static void reserve_nodes(struct rules *rules, size_t n_own) {
    rules->node_capacity = n_own;
    rules->nodes = memory_resize(rules->nodes, n_own, sizeof *rules->nodes);
    rules->notes = memory_resize(rules->notes, rules->n_shared + n_own, sizeof *rules->notes);
}

static struct rules *new_store(size_t n_shared) {
    struct rules *rules = memory_new(1, sizeof *rules);
    rules->n_shared = rules->n_terms = n_shared;
    reserve_nodes(rules, FIRST_SLOTS / 2);
    rules->n_slots = FIRST_SLOTS;
    rules->slots = memory_new(rules->n_slots, sizeof *rules->slots);
    return rules;
}

static term append_node(struct rules *rules, const struct term_node *node) {
    size_t n_own = rules->n_terms - rules->n_shared;
    if (n_own == rules->node_capacity) {
        reserve_nodes(rules, 2 * n_own);
    }
    rules->nodes[n_own] = *node;
    rules->notes[rules->n_terms] = (struct term_note){0};
    return rules->n_terms++;
}

struct rules *terms_new(void) {
    struct rules *rules = new_store(0);
    append_node(rules, &(struct term_node){.kind = KIND_CONSTANT, .is_dead = true});
    append_node(rules, &(struct term_node){.kind = KIND_CONSTANT, .may_be_empty = true});
    rules->max_terms = MAX_BUILT_TERMS;
    rules->work_left = MAX_BUILD_WORK;
    return rules;
}

struct rules *terms_fork(struct rules *base, size_t max_own_terms) {
    struct rules *rules = new_store(base->n_terms);
    rules->base = base;
    rules->shared_nodes = base->nodes;
    memcpy(rules->notes, base->notes, base->n_terms * sizeof *rules->notes);
    rules->max_terms = base->n_terms + max_own_terms;
    rules->tokens = base->tokens;
    rules->n_tokens = base->n_tokens;
    rules->sets = base->sets;
    return rules;
}

size_t terms_count_bytes(const struct rules *rules) {
    size_t n_pairs = rules->pending.capacity + rules->found.capacity + rules->decided.capacity;
    size_t set_bytes = rules->set_capacity * sizeof *rules->sets;
    for (size_t i = 0; i < rules->n_sets; i++) {
        set_bytes += rules->sets[i].n_members * sizeof(struct set_member);
    }
    return set_bytes + rules->node_capacity * sizeof *rules->nodes +
           (rules->n_shared + rules->node_capacity) * sizeof *rules->notes +
           rules->n_slots * sizeof *rules->slots + rules->token_capacity * sizeof *rules->tokens +
           n_pairs * sizeof(struct term_pair);
}

void terms_free(struct rules *rules) {
    if (!rules) {
        return;
    }
    free(rules->nodes);
    free(rules->slots);
    free(rules->notes);
    if (!rules->base) {
        free(rules->tokens);
        for (size_t i = 0; i < rules->n_sets; i++) {
            free(rules->sets[i].members);
        }
        free(rules->sets);
    }
    free(rules->decided.pairs);
    free(rules->pending.pairs);
    free(rules->found.pairs);
    free(rules);
}

static void start_also_with(struct term_node *node, const struct term_node *part) {
    byte_set_unite(&node->first, &part->first);
    node->may_start_with_token |= part->may_start_with_token;
}

/* Returns the distance. */
static int64_t summarize_parts(struct term_node *node, const struct term_node *left,
                               const struct term_node *right) {
    switch (node->kind) {
    case KIND_JOIN:
        if (left->may_be_empty) {
            start_also_with(node, right);
        }
        node->may_be_empty = left->may_be_empty && right->may_be_empty;
        node->is_dead = left->is_dead || right->is_dead;
        return left->distance + right->distance;
    case KIND_EITHER:
        start_also_with(node, right);
        node->may_be_empty = left->may_be_empty || right->may_be_empty;
        node->is_dead = left->is_dead && right->is_dead;
        return left->distance < right->distance ? left->distance : right->distance;
    case KIND_REPEAT:
        node->may_be_empty = left->may_be_empty || node->min_count == 0;
        node->is_dead = left->is_dead && node->min_count > 0;
        node->may_loop |= node->max_count == REPEAT_UNBOUNDED;
        return (int64_t)left->distance * node->min_count;
    case KIND_BOTH:
        byte_set_keep(&node->first, &right->first, true);
        node->may_be_empty = left->may_be_empty && right->may_be_empty;
        return left->distance + right->distance;
    case KIND_EXCEPT:
        node->may_be_empty = left->may_be_empty && !right->may_be_empty;
        return left->distance + !node->may_be_empty;
    default:
        node->is_open |= node->kind == KIND_DECLARED || node->kind == KIND_SET;
        node->may_loop |= node->is_open;
        node->is_capturing = node->kind == KIND_CAPTURE;
        node->may_be_empty = left->may_be_empty;
        node->is_dead = left->is_dead;
        return left->distance;
    }
}

void terms_summarize(struct rules *rules, term id) {
    struct term_node *node = terms_node(rules, id);
    if (node->kind == KIND_BYTE || node->kind == KIND_TOKEN) {
        node->may_start_with_token = node->kind == KIND_TOKEN;
        node->distance = 1;
        return;
    }
    if (node->kind == KIND_MULTIPLE) {
        node->may_loop = true;
        terms_summarize_multiple(node);
        return;
    }
    const struct term_node *left = terms_node(rules, node->left);
    const struct term_node *right = terms_node(rules, node->right);
    node->first = left->first;
    node->may_start_with_token = left->may_start_with_token;
    node->is_open = left->is_open || right->is_open;
    node->may_loop = left->may_loop || right->may_loop;
    node->is_capturing = left->is_capturing || right->is_capturing;
    int64_t distance = summarize_parts(node, left, right);
    node->distance = distance < UINT16_MAX ? distance : UINT16_MAX;
    if (node->is_dead) {
        node->first = (struct byte_set){0};
        node->may_start_with_token = false;
    }
}

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * UINT64_C(0x9E3779B97F4A7C15);
    return hash ^ hash >> 32;
}

static bool has_shape(const struct term_node *node, const struct term_node *shape) {
    return node->left == shape->left && node->right == shape->right && node->kind == shape->kind &&
           node->min_count == shape->min_count && node->max_count == shape->max_count &&
           (node->kind != KIND_BYTE || !memcmp(&node->first, &shape->first, sizeof node->first));
}

static uint64_t hash_shape(const struct term_node *shape) {
    uint64_t hash = mix(shape->kind, (uint64_t)shape->left << 32 | (uint64_t)shape->right << 4);
    hash = mix(hash, (uint64_t)shape->min_count << 32 | (uint32_t)shape->max_count);
    for (int i = 0; shape->kind == KIND_BYTE && i < BYTE_SET_WORDS; i++) {
        hash = mix(hash, shape->first.words[i]);
    }
    return hash;
}

/* The slot that holds `sought`, or a free one for TERM_NOTHING, on the probe path of the term. */
static term *probe_for(const struct rules *rules, term id, term sought) {
    size_t slot = hash_shape(terms_node(rules, id)) & (rules->n_slots - 1);
    while (rules->slots[slot] != sought) {
        slot = (slot + 1) & (rules->n_slots - 1);
    }
    return &rules->slots[slot];
}

static void fill_slots(struct rules *rules, size_t n_slots) {
    free(rules->slots);
    rules->slots = memory_new(n_slots, sizeof *rules->slots);
    rules->n_slots = n_slots;
    for (size_t id = rules->base ? rules->n_shared : TERM_EMPTY + 1; id < rules->n_terms; id++) {
        *probe_for(rules, id, TERM_NOTHING) = id;
    }
}

/* The slot of the shape among the store's own nodes, or the free one where it belongs. */
static inline term *find_slot(const struct rules *store, const struct term_node *shape,
                              uint64_t hash, int64_t *work) {
    size_t slot = hash & (store->n_slots - 1);
    while (store->slots[slot] &&
           !has_shape(&store->nodes[store->slots[slot] - store->n_shared], shape)) {
        slot = (slot + 1) & (store->n_slots - 1);
        *work += LOOKUP_WORK;
    }
    return &store->slots[slot];
}

term terms_intern(struct rules *rules, struct term_node shape) {
    if (rules->is_spent) {
        return TERM_NOTHING;
    }
    uint64_t hash = hash_shape(&shape);
    int64_t work = LOOKUP_WORK;
    term *slot = NULL;
    if ((size_t)shape.left < rules->n_shared && (size_t)shape.right < rules->n_shared) {
        slot = find_slot(rules->base, &shape, hash, &work);
    }
    if (!slot || !*slot) {
        slot = find_slot(rules, &shape, hash, &work);
    }
    if (*slot) {
        return terms_charge(rules, work) ? *slot : TERM_NOTHING;
    }
    rules->is_spent = rules->n_terms >= rules->max_terms;
    if (!terms_charge(rules, work + NEW_TERM_WORK)) {
        return TERM_NOTHING;
    }
    term id = append_node(rules, &shape);
    *slot = id;
    terms_summarize(rules, id);
    if ((rules->n_terms - rules->n_shared) * 2 > rules->n_slots) {
        fill_slots(rules, rules->n_slots * 2);
    }
    return id;
}

term terms_byte(struct rules *rules, struct byte_set bytes) {
    if (byte_set_lowest(&bytes) == N_BYTES) {
        return TERM_NOTHING;
    }
    return terms_intern(rules, (struct term_node){.kind = KIND_BYTE, .first = bytes});
}

/* `moves` has an entry for each of the store's own terms. */
static term moved_id(const struct rules *rules, const term *moves, term id) {
    return (size_t)id < rules->n_shared ? id : moves[id - rules->n_shared];
}

static void keep_term(const struct rules *rules, term *moves, term id) {
    if ((size_t)id >= rules->n_shared) {
        moves[id - rules->n_shared] = id;
    }
}

/* Mark and compact. A term comes after its parts, so each takes one pass. */
void terms_compact(struct rules *rules, term *roots, size_t n_roots) {
    size_t n_own = rules->n_terms - rules->n_shared;
    term *moves = memory_new(n_own + 1, sizeof *moves);
    for (size_t i = 0; i < n_roots; i++) {
        keep_term(rules, moves, roots[i]);
    }
    for (size_t i = n_own; i-- > 0;) {
        if (moves[i]) {
            keep_term(rules, moves, rules->nodes[i].left);
            keep_term(rules, moves, rules->nodes[i].right);
        }
    }
    size_t n_kept = 0;
    for (size_t i = 0; i < n_own; i++) {
        if (moves[i]) {
            struct term_node *node = &rules->nodes[n_kept];
            *node = rules->nodes[i];
            node->left = moved_id(rules, moves, node->left);
            node->right = moved_id(rules, moves, node->right);
            moves[i] = rules->n_shared + n_kept++;
            rules->notes[moves[i]] = rules->notes[rules->n_shared + i];
        }
    }
    for (size_t i = 0; i < n_roots; i++) {
        roots[i] = moved_id(rules, moves, roots[i]);
    }
    free(moves);
    rules->n_terms = rules->n_shared + n_kept;
    size_t n_slots = FIRST_SLOTS;
    while (n_slots < 2 * n_kept) {
        n_slots *= 2;
    }
    reserve_nodes(rules, n_slots / 2);
    fill_slots(rules, n_slots);
}

struct terms_checkpoint terms_checkpoint(const struct rules *rules) {
    return (struct terms_checkpoint){rules->n_terms, rules->n_slots, rules->decided.count,
                                     rules->work_left};
}

void terms_roll_back(struct rules *rules, const struct terms_checkpoint *checkpoint) {
    while (rules->decided.count > checkpoint->n_decided) {
        term id = rules->decided.pairs[--rules->decided.count].head;
        rules->notes[id].emptiness = EMPTINESS_UNKNOWN;
    }
    if (rules->n_slots != checkpoint->n_slots) {
        rules->n_terms = checkpoint->n_terms;
        fill_slots(rules, checkpoint->n_slots);
    }
    while (rules->n_terms > checkpoint->n_terms) {
        term id = --rules->n_terms;
        *probe_for(rules, id, id) = TERM_NOTHING;
    }
    rules->work_left = checkpoint->work_left;
}
