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

struct rules *rules_new(void) {
    struct rules *rules = memory_new(1, sizeof *rules);
    rules->nodes = memory_grow(NULL, &rules->node_capacity, FIRST_SLOTS / 2, sizeof *rules->nodes);
    rules->nodes[TERM_NOTHING] = (struct term_node){.kind = KIND_CONSTANT, .is_dead = true};
    rules->nodes[TERM_EMPTY] = (struct term_node){.kind = KIND_CONSTANT, .may_be_empty = true};
    rules->n_nodes = rules->n_terms = TERM_EMPTY + 1;
    rules->n_slots = FIRST_SLOTS;
    rules->slots = memory_new(rules->n_slots, sizeof *rules->slots);
    rules->max_terms = MAX_BUILT_TERMS;
    rules->work_left = MAX_BUILD_WORK;
    return rules;
}

void rules_free(struct rules *rules) {
    if (!rules) {
        return;
    }
    free(rules->nodes);
    free(rules->slots);
    free(rules->tokens);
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
        return (int64_t)left->distance * node->min_count;
    case KIND_BOTH:
        byte_set_keep(&node->first, &right->first, true);
        node->may_be_empty = left->may_be_empty && right->may_be_empty;
        return left->distance + right->distance;
    case KIND_EXCEPT:
        node->may_be_empty = left->may_be_empty && !right->may_be_empty;
        return left->distance + !node->may_be_empty;
    default:
        node->may_be_empty = left->may_be_empty;
        node->is_dead = left->is_dead;
        return left->distance;
    }
}

void terms_summarize(struct rules *rules, term id) {
    struct term_node *node = &rules->nodes[id];
    if (node->kind == KIND_BYTE || node->kind == KIND_TOKEN) {
        node->may_start_with_token = node->kind == KIND_TOKEN;
        node->distance = 1;
        return;
    }
    const struct term_node *left = &rules->nodes[node->left];
    const struct term_node *right = &rules->nodes[node->right];
    node->first = left->first;
    node->may_start_with_token = left->may_start_with_token;
    node->is_open = node->kind == KIND_DECLARED || left->is_open || right->is_open;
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

static size_t home_slot(const struct rules *rules, const struct term_node *shape) {
    uint64_t hash = mix(shape->kind, (uint64_t)shape->left << 32 | (uint64_t)shape->right << 4);
    hash = mix(hash, (uint64_t)shape->min_count << 32 | (uint32_t)shape->max_count);
    for (int i = 0; shape->kind == KIND_BYTE && i < BYTE_SET_WORDS; i++) {
        hash = mix(hash, shape->first.words[i]);
    }
    return hash & (rules->n_slots - 1);
}

static void fill_slots(struct rules *rules, size_t n_slots) {
    free(rules->slots);
    rules->slots = memory_new(n_slots, sizeof *rules->slots);
    rules->n_slots = n_slots;
    for (size_t id = TERM_EMPTY + 1; id < rules->n_nodes; id++) {
        if (rules->nodes[id].kind == KIND_UNUSED) {
            continue;
        }
        size_t slot = home_slot(rules, &rules->nodes[id]);
        while (rules->slots[slot]) {
            slot = (slot + 1) & (n_slots - 1);
        }
        rules->slots[slot] = id;
    }
}

static term take_node(struct rules *rules) {
    rules->n_terms++;
    term id = rules->first_unused;
    if (id) {
        rules->first_unused = rules->nodes[id].left;
        return id;
    }
    rules->nodes =
        memory_grow(rules->nodes, &rules->node_capacity, rules->n_nodes + 1, sizeof *rules->nodes);
    return rules->n_nodes++;
}

term terms_intern(struct rules *rules, struct term_node shape) {
    size_t slot = home_slot(rules, &shape);
    for (; terms_charge(rules, LOOKUP_WORK) && rules->slots[slot];
         slot = (slot + 1) & (rules->n_slots - 1)) {
        if (has_shape(&rules->nodes[rules->slots[slot]], &shape)) {
            return rules->slots[slot];
        }
    }
    rules->is_spent |= rules->n_terms >= rules->max_terms;
    if (!terms_charge(rules, NEW_TERM_WORK)) {
        return TERM_NOTHING;
    }
    term id = take_node(rules);
    rules->nodes[id] = shape;
    rules->slots[slot] = id;
    terms_summarize(rules, id);
    if (rules->n_terms * 2 > rules->n_slots) {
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

void terms_collect(struct rules *rules, size_t n_kept) {
    struct term_node *nodes = rules->nodes;
    uint32_t reached = ++rules->n_visits;
    term *queue = memory_resize(NULL, rules->n_terms, sizeof *queue);
    size_t n_reached = 0;
    for (size_t id = n_kept; id < rules->n_nodes; id++) {
        if (nodes[id].is_held) {
            nodes[id].visit = reached;
            queue[n_reached++] = id;
        }
    }
    for (size_t i = 0; i < n_reached; i++) {
        term parts[] = {nodes[queue[i]].left, nodes[queue[i]].right};
        for (size_t j = 0; j < COUNT_OF(parts); j++) {
            if ((size_t)parts[j] >= n_kept && nodes[parts[j]].visit != reached) {
                nodes[parts[j]].visit = reached;
                queue[n_reached++] = parts[j];
            }
        }
    }
    free(queue);
    rules->first_unused = TERM_NOTHING;
    for (size_t id = rules->n_nodes - 1; id >= n_kept; id--) {
        if (nodes[id].visit != reached) {
            nodes[id] = (struct term_node){.kind = KIND_UNUSED, .left = rules->first_unused};
            rules->first_unused = id;
        }
    }
    rules->n_terms = n_kept + n_reached;
    fill_slots(rules, rules->n_slots);
}
