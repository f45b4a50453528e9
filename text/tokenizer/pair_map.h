/* A hash table with linear probing, keyed by a pair of non-negative integers: BPE's merge ranks,
 * and the edges of a trie. Any number of threads may read one. */
#ifndef GANNET_TEXT_TOKENIZER_PAIR_MAP_H
#define GANNET_TEXT_TOKENIZER_PAIR_MAP_H

#include <stddef.h>
#include <stdint.h>

enum {
    PAIR_ABSENT = -1
};

struct pair_slot {
    int32_t left;
    int32_t right;
    int32_t value;
};

struct pair_map {
    struct pair_slot *slots;
    size_t mask;
};

/* It never grows past `max_pairs`. */
void pair_map_init(struct pair_map *map, size_t max_pairs);
void pair_map_free(struct pair_map *map);

/* The pair's slot, or the free one where it belongs, whose value is PAIR_ABSENT. */
static inline struct pair_slot *pair_map_slot(const struct pair_map *map, int32_t left,
                                              int32_t right) {
    uint64_t key = (uint64_t)left << 32 | (uint32_t)right;
    size_t index = (key * UINT64_C(0x9E3779B97F4A7C15)) >> 36;
    for (;; index++) {
        struct pair_slot *slot = &map->slots[index & map->mask];
        if (slot->value == PAIR_ABSENT || (slot->left == left && slot->right == right)) {
            return slot;
        }
    }
}

static inline int32_t pair_map_get(const struct pair_map *map, int32_t left, int32_t right) {
    return pair_map_slot(map, left, right)->value;
}

static inline void pair_map_set(struct pair_map *map, int32_t left, int32_t right, int32_t value) {
    *pair_map_slot(map, left, right) = (struct pair_slot){left, right, value};
}

#endif
