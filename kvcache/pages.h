/* The KV cache's page numbers; the back end owns the bytes. Free and held pages always add up to
 * the pool. The most recently freed page goes out first and an untouched one last, lowest first, so
 * memory that costs nothing until it is written follows the peak in use. One thread at a time. */
#ifndef GANNET_KVCACHE_PAGES_H
#define GANNET_KVCACHE_PAGES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct page_pool {
    int n_pages;
    int n_free;
    int32_t *free_pages; /* a stack */
};

/* One sequence's pages, in the order of its positions. A zeroed struct is empty. */
struct page_table {
    int32_t *pages;
    int n_pages;
    size_t capacity;
};

void page_pool_init(struct page_pool *pool, int n_pages);
/* Every table has been released. */
void page_pool_free(struct page_pool *pool);

/* Grows the table to at least `n_pages`. If the pool has too few, it takes none and fails. */
bool page_table_reserve(struct page_table *table, struct page_pool *pool, int n_pages);
/* Gives every page back and leaves the table empty. */
void page_table_release(struct page_table *table, struct page_pool *pool);

#endif
