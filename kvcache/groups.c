#include "kvcache/groups.h"

#include <sys/param.h>

static int count_pages(const struct cache_groups *groups, int n_tokens) {
    return n_tokens / groups->page_tokens + (n_tokens % groups->page_tokens > 0);
}

int groups_first_needed(const struct cache_groups *groups, int group, int page_index) {
    int window = groups->items[group].window;
    return window > 0 ? MAX(page_index - count_pages(groups, window - 1), 0) : 0;
}

int groups_count_peak(const struct cache_groups *groups, int position, int end, int max_rows) {
    int n_pages = 0;
    for (int group = 0; group < groups->count; group++) {
        int window = groups->items[group].window;
        int n_held = count_pages(groups, end) -
                     groups_first_needed(groups, group, position / groups->page_tokens);
        if (window > 0) {
            /* The window, the page in which a chunk begins, and the chunk. */
            n_held =
                MIN(n_held, count_pages(groups, window - 1) + 1 + count_pages(groups, max_rows));
        }
        n_pages += n_held;
    }
    return n_pages;
}

int groups_fit_tokens(const struct cache_groups *groups, int n_pages, int max_tokens,
                      int max_rows) {
    int n_fitting = 0;
    while (n_fitting < max_tokens) {
        int n_tokens = n_fitting + MIN(groups->page_tokens, max_tokens - n_fitting);
        if (groups_count_peak(groups, 0, n_tokens, max_rows) > n_pages) {
            break;
        }
        n_fitting = n_tokens;
    }
    return n_fitting;
}
