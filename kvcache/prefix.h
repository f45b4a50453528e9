/* The index of pages by what they hold. It is a search tree that compares the tokens themselves, so
 * a hit is never a collision. One thread at a time. */
#ifndef GANNET_KVCACHE_PREFIX_H
#define GANNET_KVCACHE_PREFIX_H

#include <stdint.h>

/* Sequences share pages only within one scope. */
struct prefix_scope {
    const char *salt; /* optional */
    uint64_t family;
};

struct prefix_key {
    uint64_t parent;           /* the serial of the page before, or 0 */
    struct prefix_scope scope; /* counts only for a first page, as a parent implies it */
    uint64_t name;             /* 0 for a full page; a partial one is found by this alone */
    const int32_t *tokens;
    int n_tokens;
};

struct prefix_entry {
    struct prefix_key key; /* points at its own copies */
    uint64_t serial;       /* never reused, so the children of a page that has gone match nothing */
    int32_t page;
    int32_t tokens[];
};

/* A zeroed one is empty. */
struct prefix_index {
    void *tree;
    uint64_t last_serial;
};

/* Zero if the two follow the same page, or begin the same scope. */
int prefix_compare_places(const struct prefix_key *one, const struct prefix_key *other);
/* Zero if the two name the same page. */
int prefix_compare(const struct prefix_key *one, const struct prefix_key *other);
/* NULL if there is none. */
struct prefix_entry *prefix_find(const struct prefix_index *index, const struct prefix_key *key);
/* The key is not in the index. */
struct prefix_entry *prefix_add(struct prefix_index *index, const struct prefix_key *key,
                                int32_t page);
void prefix_remove(struct prefix_index *index, struct prefix_entry *entry);

#endif
