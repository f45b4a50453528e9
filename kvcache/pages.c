#include "kvcache/pages.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"

void page_pool_init(struct page_pool *pool, int n_pages) {
    pool->n_pages = n_pages;
    pool->n_free = n_pages;
    pool->free_pages = memory_new(n_pages, sizeof(int32_t));
    for (int i = 0; i < n_pages; i++) {
        pool->free_pages[i] = n_pages - 1 - i;
    }
}

void page_pool_free(struct page_pool *pool) {
    REQUIRE(pool->n_free == pool->n_pages);
    free(pool->free_pages);
}

bool page_table_reserve(struct page_table *table, struct page_pool *pool, int n_pages) {
    if (n_pages <= table->n_pages) {
        return true;
    }
    if (n_pages - table->n_pages > pool->n_free) {
        return false;
    }
    table->pages = memory_grow(table->pages, &table->capacity, n_pages, sizeof(int32_t));
    while (table->n_pages < n_pages) {
        table->pages[table->n_pages++] = pool->free_pages[--pool->n_free];
    }
    return true;
}

void page_table_release(struct page_table *table, struct page_pool *pool) {
    REQUIRE(pool->n_free + table->n_pages <= pool->n_pages);
    /* Last page first, so that the next table gets them in the same order. */
    while (table->n_pages > 0) {
        pool->free_pages[pool->n_free++] = table->pages[--table->n_pages];
    }
    free(table->pages);
    *table = (struct page_table){0};
}
