#include "kvcache/prefix.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"

static int compare_numbers(uint64_t one, uint64_t other) {
    return (one > other) - (one < other);
}

static int compare_scopes(struct prefix_scope one, struct prefix_scope other) {
    if (one.family != other.family) {
        return compare_numbers(one.family, other.family);
    }
    if (one.salt == NULL || other.salt == NULL) {
        return compare_numbers(one.salt != NULL, other.salt != NULL);
    }
    return strcmp(one.salt, other.salt);
}

int prefix_compare_places(const struct prefix_key *one, const struct prefix_key *other) {
    int order = compare_numbers(one->parent, other->parent);
    return order == 0 && one->parent == 0 ? compare_scopes(one->scope, other->scope) : order;
}

int prefix_compare(const struct prefix_key *one, const struct prefix_key *other) {
    if (one->name != 0 || other->name != 0) {
        return compare_numbers(one->name, other->name);
    }
    int order = prefix_compare_places(one, other);
    if (order == 0) {
        order = memcmp(one->tokens, other->tokens, one->n_tokens * sizeof(int32_t));
    }
    return order;
}

/* An entry starts with its key. */
static int compare_entries(const void *one, const void *other) {
    return prefix_compare(one, other);
}

struct prefix_entry *prefix_find(const struct prefix_index *index, const struct prefix_key *key) {
    struct prefix_entry **found = tfind(key, &index->tree, compare_entries);
    return found != NULL ? *found : NULL;
}

struct prefix_entry *prefix_add(struct prefix_index *index, const struct prefix_key *key,
                                int32_t page) {
    size_t token_bytes = key->n_tokens * sizeof(int32_t);
    struct prefix_entry *entry = memory_new(1, sizeof(*entry) + token_bytes);
    entry->key = *key;
    entry->key.tokens = memcpy(entry->tokens, key->tokens, token_bytes);
    bool has_salt = key->parent == 0 && key->scope.salt != NULL;
    entry->key.scope.salt = has_salt ? memory_format("%s", key->scope.salt) : NULL;
    entry->serial = ++index->last_serial;
    entry->page = page;
    struct prefix_entry **added = tsearch(entry, &index->tree, compare_entries);
    REQUIRE(added != NULL && *added == entry);
    return entry;
}

void prefix_remove(struct prefix_index *index, struct prefix_entry *entry) {
    tdelete(entry, &index->tree, compare_entries);
    free((void *)entry->key.scope.salt);
    free(entry);
}
