#include "kvcache/pages.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"

/* ---- The pool ---- */

static void unindex(struct page_pool *pool, struct page *page) {
    prefix_remove(&pool->index, page->entry);
    page->entry = NULL;
}

static void uncache(struct page_pool *pool, struct page *page) {
    TAILQ_REMOVE(&pool->cached, page, link);
    pool->n_cached--;
}

static void push_free(struct page_pool *pool, const struct page *page) {
    pool->free_pages[pool->n_free++] = (int32_t)(page - pool->pages);
}

static void evict(struct page_pool *pool, struct page *page) {
    uncache(pool, page);
    unindex(pool, page);
    push_free(pool, page);
}

void page_pool_init(struct page_pool *pool, int n_pages, int page_tokens) {
    *pool = (struct page_pool){
        .page_tokens = page_tokens,
        .n_pages = n_pages,
        .n_free = n_pages,
        .free_pages = memory_new(n_pages, sizeof(int32_t)),
        .pages = memory_new(n_pages, sizeof(struct page)),
    };
    TAILQ_INIT(&pool->cached);
    for (int i = 0; i < n_pages; i++) {
        pool->free_pages[i] = n_pages - 1 - i;
    }
}

void page_pool_free(struct page_pool *pool) {
    while (pool->n_cached > 0) {
        evict(pool, TAILQ_FIRST(&pool->cached));
    }
    REQUIRE(pool->n_free == pool->n_pages);
    free(pool->free_pages);
    free(pool->pages);
}

/* ---- Tables ---- */

static void hold(struct page_table *table, struct page_pool *pool, int32_t number) {
    struct page *page = &pool->pages[number];
    if (page->n_holders == 0 && page->entry != NULL) {
        uncache(pool, page);
    }
    pool->n_held += page->n_holders++ == 0;
    table->pages = memory_grow(table->pages, &table->capacity, table->n_pages + 1, sizeof(int32_t));
    table->pages[table->n_pages++] = number;
}

bool page_table_reserve(struct page_table *table, struct page_pool *pool, int n_pages) {
    if (n_pages - table->n_pages > pool->n_free + pool->n_cached) {
        return false;
    }
    while (table->n_pages < n_pages) {
        if (pool->n_free == 0) {
            evict(pool, TAILQ_FIRST(&pool->cached));
        }
        hold(table, pool, pool->free_pages[--pool->n_free]);
    }
    return true;
}

void page_table_release(struct page_table *table, struct page_pool *pool) {
    /* Last page first, so that a cached prefix is evicted from its end. */
    while (table->n_pages > 0) {
        struct page *page = &pool->pages[table->pages[--table->n_pages]];
        REQUIRE(page->n_holders > 0);
        if (--page->n_holders > 0) {
            continue;
        }
        pool->n_held--;
        if (page->entry != NULL) {
            TAILQ_INSERT_TAIL(&pool->cached, page, link);
            pool->n_cached++;
        } else {
            push_free(pool, page);
        }
    }
    free(table->pages);
    *table = (struct page_table){.tokens = table->tokens, .scope = table->scope};
}

/* ---- Sharing ---- */

static struct prefix_key next_key(const struct page_table *table, const struct page_pool *pool) {
    return (struct prefix_key){
        .parent = table->last_serial,
        .scope = table->scope,
        .tokens = table->tokens + (size_t)table->n_indexed * pool->page_tokens,
        .n_tokens = pool->page_tokens,
    };
}

void page_table_match(struct page_table *table, struct page_pool *pool, int max_tokens) {
    for (; table->n_indexed < max_tokens / pool->page_tokens; table->n_indexed++) {
        struct prefix_key key = next_key(table, pool);
        const struct prefix_entry *entry = prefix_find(&pool->index, &key);
        if (entry == NULL) {
            return;
        }
        hold(table, pool, entry->page);
        table->last_serial = entry->serial;
    }
}

/* Indexes the table's next page. A cached twin makes way, or it would be evicted before the pages
 * that follow it. */
static uint64_t index_page(const struct page_table *table, struct page_pool *pool,
                           const struct prefix_key *key) {
    int32_t number = table->pages[table->n_indexed];
    struct prefix_entry *entry = prefix_find(&pool->index, key);
    if (entry == NULL) {
        entry = pool->pages[number].entry = prefix_add(&pool->index, key, number);
    } else if (pool->pages[entry->page].n_holders == 0) {
        struct page *twin = &pool->pages[entry->page];
        uncache(pool, twin);
        twin->entry = NULL;
        push_free(pool, twin);
        entry->page = number;
        pool->pages[number].entry = entry;
    }
    return entry->serial;
}

void page_table_publish(struct page_table *table, struct page_pool *pool, int n_tokens) {
    for (; (table->n_indexed + 1) * pool->page_tokens <= n_tokens; table->n_indexed++) {
        struct prefix_key key = next_key(table, pool);
        table->last_serial = index_page(table, pool, &key);
    }
}

bool page_table_is_twin(const struct page_table *one, const struct page_table *other,
                        const struct page_pool *pool) {
    struct prefix_key keys[2] = {next_key(one, pool), next_key(other, pool)};
    return prefix_compare(&keys[0], &keys[1]) == 0;
}

void page_table_leave(struct page_table *table, struct page_pool *pool, int n_tokens,
                      uint64_t name) {
    struct prefix_key key = next_key(table, pool);
    key.name = name;
    key.n_tokens = n_tokens - table->n_indexed * pool->page_tokens;
    if (name == 0 || key.n_tokens <= 0) {
        return;
    }
    const struct prefix_entry *earlier = prefix_find(&pool->index, &key);
    if (earlier != NULL) {
        evict(pool, &pool->pages[earlier->page]);
    }
    index_page(table, pool, &key);
}

int page_table_resume(struct page_table *table, struct page_pool *pool, int max_tokens,
                      uint64_t name) {
    int n_found = table->n_indexed * pool->page_tokens;
    struct prefix_key key = next_key(table, pool);
    key.name = name;
    const struct prefix_entry *entry = name != 0 ? prefix_find(&pool->index, &key) : NULL;
    if (entry == NULL || prefix_compare_places(&entry->key, &key) != 0) {
        return n_found;
    }
    for (int i = 0;
         i < entry->key.n_tokens && n_found < max_tokens && entry->tokens[i] == key.tokens[i];
         i++) {
        n_found++;
    }
    hold(table, pool, entry->page);
    unindex(pool, &pool->pages[entry->page]);
    return n_found;
}
