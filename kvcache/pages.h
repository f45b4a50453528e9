/* The KV cache's page numbers; the back end owns the bytes. A page is free, held by one or more
 * tables, or cached: held by none, but still in the index. The three always add up to the pool.
 *
 * The most recently freed page goes out first, then an untouched one, and last the cached page that
 * was used least recently. Only full pages are shared, so none is ever copied. One thread at a
 * time. */
#ifndef GANNET_KVCACHE_PAGES_H
#define GANNET_KVCACHE_PAGES_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/queue.h>

#include "kvcache/prefix.h"

struct page {
    int n_holders;
    struct prefix_entry *entry; /* NULL unless it is in the index */
    TAILQ_ENTRY(page) link;     /* while it is cached */
};

/* It is not moved once initialised. */
struct page_pool {
    int page_tokens;
    int n_pages;
    int n_free;
    int n_cached;
    int n_held;
    int32_t *free_pages; /* a stack */
    struct page *pages;
    TAILQ_HEAD(page_list, page) cached; /* the least recently used first */
    struct prefix_index index;
};

/* One sequence's pages, in the order of its positions. One that is zeroed but for `tokens` and
 * `scope`, which only the index needs, is empty. */
struct page_table {
    const int32_t *tokens;
    struct prefix_scope scope;
    int32_t *pages;
    int n_pages;
    size_t capacity;
    int n_indexed;        /* the index has this many of its first pages, or their twins */
    uint64_t last_serial; /* of the last of those */
};

void page_pool_init(struct page_pool *pool, int n_pages, int page_tokens);
/* Every table has been released. */
void page_pool_free(struct page_pool *pool);

/* Grows the table to at least `n_pages`. If the pool has too few, it takes none and fails. */
bool page_table_reserve(struct page_table *table, struct page_pool *pool, int n_pages);
/* Gives every page back and leaves the table empty. */
void page_table_release(struct page_table *table, struct page_pool *pool);

/* Fills an empty table with the indexed pages that hold its first tokens, up to `max_tokens`. */
void page_table_match(struct page_table *table, struct page_pool *pool, int max_tokens);
/* Indexes the full pages among its first `n_tokens`, which have been computed. */
void page_table_publish(struct page_table *table, struct page_pool *pool, int n_tokens);
/* Whether the next page that each would index is the same. Both have the tokens to fill it. */
bool page_table_is_twin(const struct page_table *one, const struct page_table *other,
                        const struct page_pool *pool);

/* Between publishing and releasing, keeps the partial page that ends the `n_tokens` under a name,
 * and frees the page that had it. */
void page_table_leave(struct page_table *table, struct page_pool *pool, int n_tokens,
                      uint64_t name);
/* After matching, takes over the partial page of that name if it comes next. Returns how many of
 * the table's first `max_tokens` its pages hold. */
int page_table_resume(struct page_table *table, struct page_pool *pool, int max_tokens,
                      uint64_t name);

#endif
