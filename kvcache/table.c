#include "kvcache/table.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/error.h"
#include "base/memory.h"

/* ---- Growing and shrinking ---- */

/* The caller fills the new entries. */
static void lengthen(struct page_table *table, const struct page_pool *pool, int n_pages) {
    table->n_pages = n_pages;
    for (int i = 0; i < pool->groups.count; i++) {
        struct group_table *group = &table->groups[i];
        group->pages = memory_grow(group->pages, &group->capacity, n_pages, sizeof(int32_t));
    }
}

static void append_new_page(struct page_table *table, struct page_pool *pool) {
    lengthen(table, pool, table->n_pages + 1);
    for (int i = 0; i < pool->groups.count; i++) {
        table->groups[i].pages[table->n_pages - 1] = page_pool_allocate(pool);
    }
    table->n_held += pool->groups.count;
}

int page_table_grow(struct page_table *table, struct page_pool *pool, int n_tokens) {
    int page_tokens = pool->groups.page_tokens;
    while (table->n_pages * page_tokens < n_tokens) {
        if (page_pool_count_available(pool) < pool->groups.count) {
            return table->n_pages * page_tokens;
        }
        append_new_page(table, pool);
    }
    return n_tokens;
}

void page_table_trim(struct page_table *table, struct page_pool *pool, int position) {
    for (int i = 0; i < pool->groups.count; i++) {
        struct group_table *group = &table->groups[i];
        int first = groups_first_needed(&pool->groups, i, position / pool->groups.page_tokens);
        for (; group->first < first; group->first++) {
            page_pool_release(pool, group->pages[group->first]);
            table->n_held--;
        }
    }
}

void page_table_release(struct page_table *table, struct page_pool *pool) {
    /* Last page first, so that a cached prefix is evicted from its end. */
    for (int index = table->n_pages - 1; index >= 0; index--) {
        for (int i = 0; i < pool->groups.count; i++) {
            if (index >= table->groups[i].first) {
                page_pool_release(pool, table->groups[i].pages[index]);
            }
        }
    }
    for (int i = 0; i < pool->groups.count; i++) {
        free(table->groups[i].pages);
    }
    prefix_release(&pool->index, table->last_node);
    *table = (struct page_table){.tokens = table->tokens, .scope = table->scope};
}

/* ---- Full pages ---- */

static struct prefix_key key_at(const struct page_table *table, const struct page_pool *pool,
                                struct prefix_node *parent, int index) {
    return (struct prefix_key){
        .parent = parent,
        .scope = table->scope,
        .tokens = table->tokens + (size_t)index * pool->groups.page_tokens,
        .n_tokens = pool->groups.page_tokens,
    };
}

static struct prefix_key next_key(const struct page_table *table, const struct page_pool *pool) {
    return key_at(table, pool, table->last_node, table->n_indexed);
}

struct hit {
    int n_pages;
    struct prefix_node *last_node;
};

static struct hit find_hit(const struct page_table *table, const struct page_pool *pool,
                           int max_tokens) {
    const struct cache_groups *groups = &pool->groups;
    int first_present[KV_MAX_GROUPS] = {0}; /* of each group's latest unbroken run of pages */
    struct hit hit = {0};
    struct prefix_node *node = NULL;
    for (int n_pages = 1; n_pages <= max_tokens / groups->page_tokens; n_pages++) {
        struct prefix_key key = key_at(table, pool, node, n_pages - 1);
        node = prefix_find(&pool->index, &key);
        if (node == NULL) {
            break;
        }
        bool can_resume = true;
        for (int i = 0; i < groups->count; i++) {
            first_present[i] = node->pages[i] == NO_PAGE ? n_pages : first_present[i];
            can_resume &= first_present[i] <= groups_first_needed(groups, i, n_pages);
        }
        if (can_resume) {
            hit = (struct hit){n_pages, node};
        }
    }
    return hit;
}

int page_table_peek(const struct page_table *table, const struct page_pool *pool, int max_tokens) {
    return find_hit(table, pool, max_tokens).n_pages * pool->groups.page_tokens;
}

static void hold_node(struct page_table *table, struct page_pool *pool,
                      const struct prefix_node *node, int index) {
    for (int i = 0; i < pool->groups.count; i++) {
        if (index >= table->groups[i].first) {
            table->groups[i].pages[index] = node->pages[i];
            page_pool_hold(pool, node->pages[i]);
            table->n_held++;
        }
    }
}

int page_table_match(struct page_table *table, struct page_pool *pool, int max_tokens) {
    struct hit hit = find_hit(table, pool, max_tokens);
    if (hit.last_node == NULL) {
        return 0;
    }
    lengthen(table, pool, hit.n_pages);
    for (int i = 0; i < pool->groups.count; i++) {
        table->groups[i].first = groups_first_needed(&pool->groups, i, hit.n_pages);
    }
    int index = hit.n_pages;
    for (const struct prefix_node *node = hit.last_node; node != NULL; node = node->key.parent) {
        hold_node(table, pool, node, --index);
    }
    table->n_indexed = hit.n_pages;
    table->last_node = hit.last_node;
    hit.last_node->n_references++;
    return hit.n_pages * pool->groups.page_tokens;
}

/* Indexes the table's next page, and returns a reference to its node. */
static struct prefix_node *index_next(const struct page_table *table, struct page_pool *pool,
                                      const struct prefix_key *key) {
    struct prefix_node *node = prefix_acquire(&pool->index, key);
    for (int i = 0; i < pool->groups.count; i++) {
        REQUIRE(table->n_indexed >= table->groups[i].first);
        page_pool_index(pool, table->groups[i].pages[table->n_indexed], node, i);
    }
    return node;
}

void page_table_publish(struct page_table *table, struct page_pool *pool, int n_tokens) {
    for (; (table->n_indexed + 1) * pool->groups.page_tokens <= n_tokens; table->n_indexed++) {
        struct prefix_key key = next_key(table, pool);
        table->last_node = index_next(table, pool, &key);
        prefix_release(&pool->index, key.parent);
    }
}

bool page_table_is_twin(const struct page_table *one, const struct page_table *other,
                        const struct page_pool *pool) {
    struct prefix_key keys[2] = {next_key(one, pool), next_key(other, pool)};
    return prefix_compare(&keys[0], &keys[1]) == 0;
}

/* ---- Partial pages ---- */

void page_table_leave(struct page_table *table, struct page_pool *pool, int n_tokens,
                      uint64_t name) {
    struct prefix_key key = next_key(table, pool);
    key.name = name;
    key.n_tokens = n_tokens - table->n_indexed * pool->groups.page_tokens;
    if (name == 0 || key.n_tokens <= 0) {
        return;
    }
    struct prefix_node *earlier = prefix_find(&pool->index, &key);
    if (earlier != NULL) {
        page_pool_unindex(pool, earlier);
    }
    prefix_release(&pool->index, index_next(table, pool, &key));
}

/* How many of the table's next `max_tokens` the node has in every group. */
static int count_usable(const struct prefix_node *node, const struct page_pool *pool,
                        const struct prefix_key *next, int max_tokens) {
    if (node == NULL || prefix_compare_parents(&node->key, next) != 0) {
        return 0;
    }
    for (int i = 0; i < pool->groups.count; i++) {
        if (node->pages[i] == NO_PAGE) {
            return 0;
        }
    }
    int count = 0;
    while (count < MIN(node->key.n_tokens, max_tokens) &&
           node->tokens[count] == next->tokens[count]) {
        count++;
    }
    return count;
}

/* Swaps the table's last pages for new ones. The old ones are held meanwhile, lest the new ones be
 * found by evicting them. */
static void fork_last_page(struct page_table *table, struct page_pool *pool) {
    for (int i = 0; i < pool->groups.count; i++) {
        struct group_table *group = &table->groups[i];
        group->copied = group->pages[table->n_pages - 1];
        group->pages[table->n_pages - 1] = page_pool_allocate(pool);
    }
    for (int i = 0; i < pool->groups.count; i++) {
        page_pool_release(pool, table->groups[i].copied);
    }
}

struct resumption page_table_resume(struct page_table *table, struct page_pool *pool,
                                    int max_tokens, uint64_t name, bool forks) {
    int n_matched = table->n_indexed * pool->groups.page_tokens;
    struct prefix_key key = next_key(table, pool);
    key.name = name;
    struct prefix_node *node = name != 0 ? prefix_find(&pool->index, &key) : NULL;
    int n_usable = count_usable(node, pool, &key, max_tokens - n_matched);
    if (n_usable == 0) {
        return (struct resumption){n_matched, false};
    }
    lengthen(table, pool, table->n_pages + 1);
    hold_node(table, pool, node, table->n_pages - 1);
    bool is_fork = forks && page_pool_count_available(pool) >= pool->groups.count;
    if (is_fork) {
        fork_last_page(table, pool);
    } else {
        page_pool_unindex(pool, node);
    }
    return (struct resumption){n_matched + n_usable, is_fork};
}
